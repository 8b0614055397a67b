// Pictures side by side. Pan, zoom, hover and selection all happen here, so they work while the kernel is busy.
import { makeCamera } from "./camera.js";
import { button, h, link, linkTo, patch, withCode } from "./dom.js";

const HINT = "Click a node for its details. Drag to pan, and hold Ctrl and scroll to zoom.";
const MOST_NAMES = 40;

// `untitled` names a pane that has no title, `doc` stands in for a node's details, and `picks` hold until a click.
// With a `choice`, the nodes that are clicked are also gathered for a new pattern. `detailsOf` takes the selected name,
// if there is one, and replaces the usual details.
export function picturePanes(/** @type {App} */ app, /** @type {Scene} */ scene, options) {
  const { untitled = "", doc = "", picks: usual = [], choice, detailsOf, smallestFit } = options;
  return app.once(scene, () => {
    const panes = scene.panes.map((data) => makePane(data, data.title || untitled));
    const camera = makeCamera(panes, smallestFit);
    const details = h(`.details.${detailsOf ? "tall" : ""}`, { "aria-live": "polite" });
    let [drawnPicks, clickedPicks] = [null, null];

    const boxOf = ([pane, name]) => panes.at(pane)?.boxes.get(name);
    // A pick names its pane. Where a name means the same node in both, either will do.
    const located = (pick) => (scene.pairs ? [pick] : [pick, [-1, pick[1]], [0, pick[1]]]).find(boxOf);
    const selection = () => (app.place.picks ?? usual).map(located).filter(Boolean);
    const focus = () => selection().map(boxOf)[0] ?? panes.at(-1).canvas.querySelector(".fx-differs");

    function counterparts([pane, name]) {
      const own = panes.indexOf(panes.at(pane));
      if (!scene.pairs) return panes.map((_, index) => [index, name]);
      const pairs = scene.pairs.filter((pair) => pair[own] === name);
      return [[own, name], ...pairs.map((pair) => [1 - own, pair[1 - own]])];
    }

    function mark(style, picks) {
      for (const box of element.querySelectorAll(`.${style}`)) box.classList.remove(style);
      for (const pick of picks) boxOf(pick)?.classList.add(style);
    }

    function update() {
      if (drawnPicks === app.place.picks) return;
      drawnPicks = app.place.picks;
      const picks = selection();
      mark("fx-selected", scene.pairs ? picks : picks.flatMap(counterparts));
      const chosen = choice?.names().flatMap((name) => counterparts([0, name]));
      mark("fx-chosen", chosen ?? []);
      if (detailsOf) details.replaceChildren(detailsOf(picks[0]?.[1]));
      else if (picks.length) patch(details, describe(app, picks[0], scene.panes.at(picks[0][0])));
      else patch(details, h(".prose", withCode(doc || HINT)));
      if (drawnPicks !== clickedPicks) camera.reveal(focus()); // what was clicked must not move
    }

    panes.forEach((pane, index) => {
      const boxAt = (target) => pane.targets.get(target.closest(".fx-box"));
      const picksAt = (target) => (boxAt(target)?.names ?? []).map((name) => [index, name]);
      const activate = (target, adds) => {
        const scope = boxAt(target)?.opens;
        if (scope) return app.move({ scope, page: 0 });
        clickedPicks = picksAt(target).slice(-1);
        choice?.choose(clickedPicks[0]?.[1], adds);
        app.pick(clickedPicks);
      };
      camera.listen(pane, activate);
      pane.canvas.onkeydown = (event) => void (event.key === "Enter" && activate(event.target, event.shiftKey));
      pane.canvas.onpointerover = (event) => mark("fx-hover", picksAt(event.target).flatMap(counterparts));
      pane.canvas.onpointerleave = () => mark("fx-hover", []);
    });

    const zoomButtons = h(
      ".zoom",
      button("−", () => camera.zoom(1 / 1.25), { "aria-label": "Zoom out" }),
      button("+", () => camera.zoom(1.25), { "aria-label": "Zoom in" }),
      button("fit", camera.fitAll, { "aria-label": "Fit" }),
    );
    const area = h(".panes", ...panes.map((pane) => pane.element), zoomButtons, legend(scene.content.legend));
    const element = h(".pictures", area, details);
    const resizes = new ResizeObserver(() => camera.resized(focus()));
    resizes.observe(area);
    return { element, update, dispose: () => resizes.disconnect() };
  });
}

function makePane(/** @type {py.Pane} */ data, title) {
  const canvas = h(".canvas");
  // The kernel escaped all text in this markup.
  canvas.innerHTML = `<svg width="100%" height="100%"><g>${data.body}</g></svg>`;
  const [boxes, targets] = [new Map(), new Map()];
  canvas.querySelectorAll(".fx-box").forEach((/** @type {SVGElement} */ box, index) => {
    const names = data.boxes[index];
    box.setAttribute("tabindex", "0");
    box.dataset.nodes = names.join(" ");
    targets.set(box, { names, opens: data.opens[index] });
    for (const name of names) boxes.set(name, box);
  });
  const nothing = !data.boxes.length && h(".nothing", title === "after" ? "nothing is left here" : "no nodes here");
  const style = `--fx-width: ${Math.max(data.width, 200)}; --fx-height: ${Math.max(data.height, 60)}`;
  const element = h(".pane", { "data-title": title, style }, title && h(".pane-title", title), canvas, nothing);
  return { size: [data.width, data.height], canvas, element, boxes, targets, layer: canvas.querySelector("g") };
}

function legend(/** @type {py.Legend} */ data) {
  if (!data) return null;
  const stops = data.stops.map(([opacity, label]) => h("span.stop", { style: `--fx-strength: ${opacity}` }, label));
  return h(".legend", stops, h("span", data.meaning));
}

function describe(/** @type {App} */ app, [pane, name], /** @type {py.Pane} */ data) {
  const { call, facts, source, source_text, story } = data.nodes[name];
  const mates = data.boxes.find((names) => names.includes(name)).filter((other) => other !== name);
  const pickers = mates.slice(0, MOST_NAMES).map((other) => link(other, () => app.pick([[pane, other]])));
  return [
    h(".line.clipped", { title: call }, h("b", name), call && ` = ${call}`),
    h(".line.clipped", { title: facts }, facts),
    h(".line.soft", { title: source }, source.split("/").pop(), "  ", source_text),
    h(".line.story", ...story.map((event) => linkTo(app, event))),
    mates.length > 0 && h(".line.soft", "also in this box: ", pickers, mates.length > MOST_NAMES && "…"),
  ];
}
