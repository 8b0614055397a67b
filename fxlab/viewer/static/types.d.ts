// The types that the scripts share. `py` has those of the kernel's payloads, which `make lint` writes from Python's.

/** A node to select: the index of its pane (-1 for the last), and its name. */
type NodePick = [number, string];
type Scene<Content = Record<string, any>> = Omit<py.Scene, "content"> & { content: Content };

/** Where the user is: the tab, graph, step and site are in the address, and the node in the picks. */
interface Place {
  address: py.AddressJson;
  picks?: NodePick[]; // without them, the view selects what it leads with
  key?: string; // of the address's step, whose id a switch may change
  site?: py.Link; // to this change in the whole graph
  outline?: py.Outline; // with which it was last shown
  suggested?: string[]; // the patterns that the question which led here could have meant
}

/** What else only the browser knows. */
interface State {
  prefersWhole?: boolean; // a click on a step opens the whole graph, and not its changes
  search?: { typed: string; hits: Place[]; at: number; remark: string; place: Place; outline: py.Outline };
  copied?: string; // the link that is on the clipboard
  chosen?: { key: string; outline: py.Outline; names: string[] }; // the nodes for a new pattern
  showsCodeOf?: string; // a pattern that the workbench wrote
  kernel?: string; // whose generated code is shown
  race: { against: string[]; baseline: string }; // what "Time it" times
}

/** Where scenes come from: the kernel (widget.js), or the offline page (page.js), which has no lab to act on. */
interface Host {
  outline: py.Outline;
  scene: Scene;
  status: py.Status;
  asked?: boolean; // a scene was requested, and has not come yet
  actions: py.Request[]; // the other requests that are not carried out yet
  disconnected?: boolean;
  show(address: py.AddressJson): void;
  index(): Promise<py.SearchEntry[]>;
  act?(request: py.Request): void;
  tell?(request: py.Request): void; // without waiting for an answer
  remember?(place: Place): void; // in the URL
}

interface Tab<Content = any> {
  title: string;
  views: py.View[];
  showsSteps?: boolean;
  open?(app: App, step: py.StepRow): Place; // by default, where the tab was left
  render(app: App, scene: Scene<Content>): unknown;
}

type App = ReturnType<typeof import("./app.js").mount>;
