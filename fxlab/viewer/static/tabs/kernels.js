// The Kernels tab: what runs a graph in the end, and why two kernels are not one.
import { actionButton, button, dropdown, h, linkTo, message, stepper, withCode } from "../dom.js";
import { picturePanes } from "../panes.js";
import { currentSearch, searchBox } from "../search.js";
import { crumbs, wholeControls } from "./graph.js";

const SMALLEST_FIT = 0.95; // the nodes inside a kernel are small
const HINT = "Click a kernel for its code, or an arrow's dot for why two are apart. These move the most bytes:";

/** @type {Tab<py.KernelsContent>} */
export const kernelsTab = { title: "Kernels", views: ["kernels"], open, render };

const graphsWithKernels = (/** @type {App} */ app) => app.outline.graphs.filter((graph) => graph.kernels.length);

/** @type {Tab["open"]} */
function open(app, step) {
  const last = app.trail.last(["kernels"]);
  const graphs = graphsWithKernels(app);
  const [opening] = (graphs.find((graph) => graph.label === step.graph) ?? graphs[0])?.kernels ?? [];
  if (last?.outline === app.outline) return last;
  return app.outline.slowest_kernels[0] ?? { address: opening?.address ?? { view: "kernels" } };
}

function render(/** @type {App} */ app, /** @type {Scene<py.KernelsContent>} */ scene) {
  const { content } = scene;
  const time = (text) => app.outline.lab && actionButton(app, text, { action: "kernels" });
  if (scene.message) return message(scene.message, " ", time("Generate and time them"));
  const graphs = graphsWithKernels(app);
  const labels = graphs.map((graph) => graph.label);
  const menu = dropdown("graph", labels, labels.indexOf(content.graph), (index) => app.go(graphs[index].kernels[0]));
  const slowest = app.outline.slowest_kernels;
  const picks = slowest[0]?.picks;
  const chosen = slowest.findIndex((link) => link.picks[0][1] === (app.place.picks ?? picks)[0]?.[1]);
  const ranks = ["kernels by time", ...slowest.map((link, index) => `#${index + 1} · ${link.text}`)];
  const byTime = stepper("kernel", ranks, chosen + 1, (index) => (index ? app.go(slowest[index - 1]) : app.pick([])));
  const caption = h(".caption", currentSearch(app)?.remark ?? content.caption);
  return [
    h(".toolbar", graphs.length > 1 && menu, crumbs(app, content), time("Time the kernels"), searchBox(app)),
    h(".subbar", slowest.length > 0 && byTime, wholeControls(app, { pages: content.pages }), caption),
    picturePanes(app, scene, { picks, detailsOf: (name) => details(app, content, name), smallestFit: SMALLEST_FIT }),
  ];
}

function details(/** @type {App} */ app, /** @type {py.KernelsContent} */ { kernels, arrows, costliest }, name) {
  if (name in arrows) return boundary(app, arrows[name]);
  if (name in kernels) return kernel(app, kernels[name]);
  const hint = costliest.length ? HINT : "Click a kernel for its code.";
  return h("div", h(".prose", hint), ...costliest.map((data) => boundary(app, data)));
}

function kernel(/** @type {App} */ app, /** @type {py.KernelDetails} */ data) {
  const { name, facts, sources, nodes, code, boundaries } = data;
  const lines = sources.map(([title, text]) => h(".source", h(".line.soft", title), h(".line", text)));
  const apart = boundaries.length > 0 && [h(".heading", "Apart from"), boundaries.map((each) => boundary(app, each))];
  const members = [h(".heading", "Nodes"), h(".line.members", ...nodes.map((node) => linkTo(app, node)))];
  const sides = h(".sides", h(".model", lines, members, apart), h(".code", code));
  return h(".kernel-details", h(".line", h("b", name), `  ${facts}`), sides);
}

function boundary(/** @type {App} */ app, /** @type {py.BoundaryDetails} */ data) {
  // The details are not drawn again when the lab gets busy, so this button cannot be disabled.
  const fuse = () => !app.busy && app.act({ action: "force_fusion", kernels: data.kernels });
  const force = button("Fuse them, and time it", fuse);
  const heading = [h("span.cause", data.cause), linkTo(app, data.link), h("span.soft", ` · ${data.size} `)];
  return h(".apart", h("div", heading, data.can_force && app.outline.lab && force), withCode(data.reason));
}
