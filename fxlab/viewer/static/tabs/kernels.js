// The Kernels tab: what runs a graph in the end, and why two kernels are not one.
import { button, dropdown, h, link, message, withCode } from "../dom.js";
import { picturePanes } from "../panes.js";
import { crumbs, wholeControls } from "./graph.js";

const HINT = "Click a kernel for its code, or the dot on an arrow for why the two are apart. These boundaries move the most bytes:";

export const kernelsTab = { title: "Kernels", views: ["kernels"], showsSteps: false, open, render };

const graphsWithKernels = (app) => app.outline.graphs.filter((graph) => graph.kernels);

function open(app, step) {
  const graphs = graphsWithKernels(app);
  return (graphs.find((graph) => graph.label === step.graph) ?? graphs[0])?.kernels ?? { view: "kernels" };
}

function render(app, scene) {
  const { content, address } = scene;
  const timing = (label) => app.outline.lab && button(label, () => app.act({ action: "kernels" }), { disabled: app.busy });
  if (scene.message) return message(scene.message, " ", timing("Generate and time them"));
  const graphs = graphsWithKernels(app);
  const labels = graphs.map((graph) => graph.label);
  const menu = graphs.length > 1 && dropdown("graph", labels, labels.indexOf(content.graph), (index) => app.go(graphs[index].kernels));
  return [
    h(".toolbar", {}, menu, crumbs(app, address, content), timing("Time the kernels")),
    h(".subbar", {}, wholeControls(app, address, { pages: content.pages }), h(".caption", {}, content.caption)),
    picturePanes(app, scene, { detailsOf: (name) => details(app, content, name), smallestFit: 0.95 }), // the nodes inside are small
  ];
}

function details(app, { kernels, arrows, costliest }, name) {
  if (name in arrows) return boundary(app, arrows[name]);
  if (name in kernels) return kernel(app, kernels[name]);
  const hint = costliest.length ? HINT : "Click a kernel for its code.";
  return h("div", {}, h(".prose", {}, hint), costliest.map((data) => boundary(app, data)));
}

function kernel(app, { name, facts, sources, code, boundaries }) {
  const lines = sources.map(([place, text]) => h(".source", {}, h(".line.soft", { title: place }, place), h(".line.links", {}, text)));
  const apart = boundaries.length > 0 && [h(".heading", {}, "Apart from"), boundaries.map((data) => boundary(app, data))];
  const sides = h(".sides", {}, h(".model", {}, lines, apart), h(".code", {}, code));
  return h(".kernel-details", {}, h(".line.links", {}, h("b", {}, name), `  ${facts}`), sides);
}

function boundary(app, { kernels, cause, reason, size, can_force, link: target }) {
  const force = () => {
    if (app.busy) return;
    app.go({ view: "timing" });
    app.act({ action: "force_fusion", kernels });
  };
  const heading = [h("span.cause", {}, cause), link(target.text, () => app.follow(target)), h("span.soft", {}, ` · ${size} `)];
  return h(".apart", {}, h("div", {}, heading, can_force && app.outline.lab && button("Fuse them, and time it", force)), withCode(reason));
}
