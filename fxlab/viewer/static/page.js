// The app's host in a page of its own: it answers from the stored scenes, and keeps the place in the URL's hash.
import { mount } from "./app.js";
import { tidy } from "./trail.js";

function toText(address, pick) {
  // No switch renumbers a page's changes, so they need no name.
  const words = new URLSearchParams(tidy({ ...address, pattern: address.view === "why" && address.pattern }));
  if (pick) words.set(pick[0] === 0 ? "left" : "node", pick[1]);
  return words.toString();
}

function fromText(text) {
  const { left, node, ...words } = Object.fromEntries(new URLSearchParams(text));
  const numbers = Object.fromEntries(["number", "site", "page"].map((name) => [name, Number(words[name])]));
  /** @type {NodePick[]} */
  const picks = left ? [[0, left]] : node && [[-1, node]];
  return { address: tidy({ view: "change", ...words, ...numbers }), picks };
}

async function unpack(packed) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

// This undoes `_with_shared_parts` in page.py.
function expand(scene, parts) {
  const lookUp = (indices) => Object.fromEntries(Object.entries(indices).map(([name, index]) => [name, parts[index]]));
  const panes = scene.panes.map((pane) => ({ ...pane, body: parts[pane.body], nodes: lookUp(pane.nodes) }));
  return { ...scene, content: lookUp(scene.content), panes };
}

// The next address to try when a page has none like this. These are the choices that a kernel makes.
function nearer(address, step) {
  if (address.view === "change" && !step.changed) return { view: "whole", step: address.step };
  if (address.shading) return { ...address, shading: "" };
  if (address.page) return { ...address, page: 0 };
  return address.scope ? { ...address, scope: address.scope.split(".").slice(0, -1).join(".") } : null;
}

export async function showPage(packed, el) {
  const { outline, first, scenes, index, parts } = await unpack(packed);
  const stored = new Map(scenes.map((scene) => [toText(scene.address), scene]));
  const inHash = () => fromText(location.hash.slice(1) || toText(first));

  function sceneAt(wanted) {
    const step = outline.steps.find((row) => row.id === wanted.step);
    for (let address = wanted; address; address = step && nearer(address, step)) {
      const scene = stored.get(toText({ ...address, step: step?.like ?? address.step }));
      if (scene) return { ...expand(scene, parts), address: tidy(address) };
    }
    const message = "This page has no such view. Choose a step on the left.";
    return { address: wanted, content: {}, panes: [], pairs: null, message };
  }

  /** @type {Host} */
  const host = {
    outline,
    scene: sceneAt(first),
    status: {},
    actions: [],
    show: (address) => (host.scene = sceneAt(address)),
    remember({ address, picks }) {
      const hasMoved = toText(address) !== toText(sceneAt(inHash().address).address);
      history[hasMoved ? "pushState" : "replaceState"](null, "", `#${toText(address, picks?.[0])}`);
    },
    index: async () => index,
  };

  const app = mount(el, host);
  addEventListener("popstate", () => app.go(inHash()));
  app.go(inHash());
}
