// The workbench in a notebook. This is the app's host: it sends requests to the kernel and reads the answers.
import { mount } from "./app.js";

const TRAITS = ["outline", "scene", "status", "index", "shown", "done", "saved_picture"];
const CHECK_MS = 3000;
const GRACE_MS = 1000; // a cell that is moved loses its view, and gets a new one

export function render({ model, el }) {
  let lastId = 0;
  let asked = null; // the request for a view that is not answered yet
  let actions = []; // the other requests that are not carried out yet
  let onIndex = null;
  let closed = false;

  const traits = () => ({ outline: model.get("outline"), scene: model.get("scene"), status: model.get("status") });

  function tell(/** @type {py.Request} */ request) {
    try {
      if (!host.disconnected) model.send(request);
    } catch {
      // JupyterLab tells a widget of a restart or a shutdown in no other way.
      onClose();
    }
  }

  function send(/** @type {py.Request} */ request) {
    lastId = Math.max(lastId + 1, Date.now()); // rises across reloads too
    const sent = { ...request, id: lastId };
    tell(sent);
    return sent;
  }

  // A kernel that ends while we wait for it would leave us waiting for ever.
  function checkKernel() {
    if (host.disconnected || !(asked || actions.length || onIndex || host.status.busy)) return;
    tell({ action: "ping" });
    app.draw();
  }

  function onClose() {
    closed = true;
    app.draw();
  }

  function onAnswer() {
    Object.assign(host, traits());
    if (asked?.id <= model.get("shown")) asked = null;
    actions = actions.filter((action) => action.id > model.get("done"));
    if (onIndex && model.get("index").length) {
      onIndex(model.get("index"));
      onIndex = null;
    }
    // A live widget stands in for the picture that is saved beside it.
    hidden.textContent = model.get("saved_picture") ? `.${model.get("saved_picture")} { display: none }` : "";
    app.draw();
  }

  /** @type {Host} */
  const host = {
    ...traits(),
    get asked() {
      return !host.disconnected && asked !== null;
    },
    get actions() {
      return host.disconnected ? [] : actions;
    },
    get disconnected() {
      return closed || Boolean(el.closest(".jupyter-widgets-disconnected"));
    },
    show: (address) => (asked = send({ action: "show", address })),
    act: (request) => actions.push(send(request)),
    tell,
    index() {
      if (model.get("index").length) return Promise.resolve(model.get("index"));
      send({ action: "index" });
      return new Promise((resolve) => (onIndex = resolve));
    },
  };

  const hidden = document.createElement("style");
  el.append(hidden);
  const app = mount(el, host);
  const checks = setInterval(checkKernel, CHECK_MS);
  const listeners = TRAITS.map((name) => [`change:${name}`, onAnswer]);
  listeners.push(["comm_live_update", app.draw], ["comm:close", onClose]);
  for (const [event, listener] of listeners) model.on(event, listener);
  onAnswer();

  // The kernel frees the lab when its last view has closed.
  const view = Math.random().toString(36).slice(2);
  const report = (action) => () => tell({ action, view });
  const pageEvents = Object.entries({ pagehide: report("unloaded"), pageshow: report("opened") });
  for (const [event, listener] of pageEvents) window.addEventListener(event, listener);
  report("opened")();
  return () => {
    for (const [event, listener] of pageEvents) window.removeEventListener(event, listener);
    report("unloaded")(); // now, as a notebook that is being closed can say nothing later
    setTimeout(report("closed"), GRACE_MS);
    for (const [event, listener] of listeners) model.off(event, listener);
    clearInterval(checks);
    app.unmount();
  };
}
