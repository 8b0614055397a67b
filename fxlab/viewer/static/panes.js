// Pictures side by side. Pan, zoom, hover and selection all happen here, so they work while the kernel is busy.
import { button, h, link } from "./dom.js";
import { parseView } from "./views.js";

const SMALLEST_FIT = 0.72; // below this the text is too small to read, so the user pans instead
const DRAG_PIXELS = 4;

const namesOf = (box) => box.dataset.nodes?.split(" ") ?? [];

export function picturePanes(app, scene) {
  const details = h(".details", { "aria-live": "polite" });
  const panes = scene.panes.map((pane) => makePane(pane));
  const camera = { scale: 1, x: 0, y: 0, moved: false };
  const partners = new Map((scene.links ?? []).flatMap(([a, b]) => [[a, b], [b, a]]));

  function place() {
    for (const { data, canvas, layer } of panes) {
      const x = (canvas.clientWidth - data.width * camera.scale) / 2 + camera.x;
      const y = Math.max((canvas.clientHeight - data.height * camera.scale) / 2, 0) + camera.y;
      layer.setAttribute("transform", `translate(${x} ${y}) scale(${camera.scale})`);
      canvas.classList.toggle("fx-more", y + data.height * camera.scale > canvas.clientHeight + 8);
    }
  }

  function fit(smallest) {
    const fits = panes.map(({ data, canvas }) => Math.min(canvas.clientWidth / data.width, canvas.clientHeight / data.height));
    Object.assign(camera, { scale: Math.max(Math.min(1.15, ...fits), smallest), x: 0, y: 0 });
    place();
  }

  function zoom(factor) {
    const scale = Math.min(Math.max(camera.scale * factor, 0.1), 3);
    const ratio = scale / camera.scale;
    const overflows = panes.some(({ data, canvas }) => data.height * camera.scale > canvas.clientHeight);
    const middle = overflows ? panes[0].canvas.clientHeight / 2 : 0;
    Object.assign(camera, { scale, x: camera.x * ratio, y: middle + (camera.y - middle) * ratio, moved: true });
    place();
  }

  function mark(name, names) {
    const all = names.flatMap((node) => [node, partners.get(node)]);
    for (const { layer } of panes)
      for (const box of layer.querySelectorAll(".fx-box"))
        box.classList.toggle(name, namesOf(box).some((node) => all.includes(node)));
  }

  function select(names, pane) {
    app.local.selected = names;
    const owner = pane ?? panes.findLast(({ data }) => names.some((name) => name in data.nodes));
    const name = names.findLast((node) => owner && node in owner.data.nodes);
    mark("fx-selected", names);
    details.replaceChildren(...(name ? describe(app, name, owner.data.nodes[name]) : hint(app, scene)));
  }

  function reveal() {
    const box = panes.map(({ layer }) => layer.querySelector(".fx-selected, .fx-differs")).findLast(Boolean);
    if (!box) return;
    const [inner, outer] = [box, box.closest(".fx-canvas")].map((element) => element.getBoundingClientRect());
    if (inner.bottom > outer.bottom) camera.y -= inner.top - (outer.top + outer.height / 2);
    if (inner.right > outer.right || inner.left < outer.left) camera.x -= inner.left - (outer.left + outer.width / 3);
    place();
  }

  for (const pane of panes) {
    const activate = (box) => {
      if (box && "opens" in box.dataset) app.go(`whole/${app.local.step}/0/${box.dataset.opens}`);
      else select(box ? namesOf(box) : [], pane);
    };
    listen(pane.canvas, { camera, place, zoom, activate, hover: (box) => mark("fx-hover", box ? namesOf(box) : []) });
  }

  const zoomButtons = h(
    ".zoom",
    {},
    button("−", () => zoom(1 / 1.25), { "aria-label": "Zoom out" }),
    button("+", () => zoom(1.25), { "aria-label": "Zoom in" }),
    button("fit", () => fit(0.05), { "aria-label": "Fit" }),
  );
  const area = h(".panes", {}, panes.map((pane) => pane.element), zoomButtons);
  const resizes = new ResizeObserver(() => {
    if (camera.moved) return place();
    fit(SMALLEST_FIT);
    reveal();
  });
  resizes.observe(area);
  app.onClear(() => resizes.disconnect());
  select(app.local.selected);
  return [area, details];
}

function makePane(data) {
  const canvas = h(".canvas");
  // The kernel escaped all text in this markup.
  canvas.innerHTML = `<svg width="100%" height="100%"><g>${data.body}</g></svg>`;
  for (const box of canvas.querySelectorAll(".fx-box")) box.setAttribute("tabindex", "0");
  const element = h(".pane", { "data-title": data.title, style: `flex-grow: ${Math.max(data.width, 200)}` }, h(".pane-title", {}, data.title), canvas);
  return { data, canvas, element, layer: canvas.querySelector("g") };
}

function listen(canvas, { camera, place, zoom, activate, hover }) {
  const boxAt = (event) => event.target.closest(".fx-box");
  let drag = null;
  canvas.addEventListener("pointerdown", (event) => {
    if (event.button === 0) drag = { x: event.clientX - camera.x, y: event.clientY - camera.y, box: boxAt(event) };
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!drag || !event.buttons) return hover(boxAt(event));
    const [x, y] = [event.clientX - drag.x, event.clientY - drag.y];
    if (!drag.started && Math.hypot(x - camera.x, y - camera.y) < DRAG_PIXELS) return;
    drag.started = true;
    canvas.setPointerCapture(event.pointerId);
    Object.assign(camera, { x, y, moved: true });
    place();
  });
  canvas.addEventListener("pointerup", () => {
    if (drag && !drag.started) activate(drag.box);
    drag = null;
  });
  canvas.addEventListener("pointerleave", () => hover(null));
  canvas.addEventListener("keydown", (event) => event.key === "Enter" && activate(boxAt(event)));
  const onWheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the notebook
    event.preventDefault();
    zoom(Math.exp(-event.deltaY / 400));
  };
  canvas.addEventListener("wheel", onWheel, { passive: false });
}

function describe(app, name, node) {
  const follow = (event) => () => {
    app.local.selected = [name, ...event.nodes];
    app.go(event.view);
  };
  const facts = [node.type, node.module, node.partition, node.model_name, node.transfer, node.note].filter(Boolean).join("  ·  ");
  const call = node.target === name ? "" : ` = ${node.target}(${node.args})`;
  return [
    h(".line", { title: name + call }, h("b", {}, name), call),
    h(".line", { title: facts }, facts),
    h(".line.soft", { title: node.source }, node.source.split("/").pop(), "  ", node.source_text),
    h(".line", {}, node.story.map((event) => link(event.text, follow(event)))),
  ];
}

function hint(app, scene) {
  const doc = scene.doc || (parseView(scene.view).tab === "Graph" && app.outline.steps[app.local.step]?.doc);
  const text = doc || "Click a node for its details. Drag to pan, and hold Ctrl and scroll to zoom.";
  const spans = text.replace(/\s+/g, " ").split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
  return [h(".prose", {}, spans)];
}
