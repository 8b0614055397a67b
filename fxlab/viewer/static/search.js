// The search box of the tabs that show a graph, as a picture or as code.
import { textBox } from "./dom.js";

// `find` takes the query, and gives the places to visit. By default it looks through all graphs and kernels.
export function searchBox(/** @type {App} */ app, find = findNodes) {
  const attributes = { placeholder: "search", title: "An op, a module, a kernel, or the name of a node or a weight" };
  return textBox("Search", app.state.search?.typed ?? "", (typed) => search(app, typed, find), attributes);
}

// A search holds for as long as the user stays where it led, and the lab stays as it was.
export function currentSearch(/** @type {App} */ { state: { search }, place, outline }) {
  return search?.place === place && search.outline === outline ? search : null;
}

async function search(/** @type {App} */ app, typed, find) {
  const query = typed.trim().toLowerCase();
  if (!query) return;
  // The hits keep their order while Enter walks through them, although the chosen step changes.
  const [last, from] = [currentSearch(app), app.place];
  const goesOn = last?.typed === typed;
  const hits = goesOn ? last.hits : await find(app, query);
  if (app.place !== from) return; // the user has not waited
  const at = goesOn ? (last.at + 1) % hits.length : 0;
  if (hits.length) app.go(hits[at]);
  const nothing = `No ${find === findNodes ? "node in any graph" : "line here"} has “${query}”`;
  const remark = hits.length ? `“${query}”: ${at + 1} of ${hits.length}, Enter for the next` : nothing;
  app.set({ search: { typed, hits, at, remark, place: app.place, outline: app.outline } });
}

// The nearer the better: in the chosen step, in its graph, anywhere. In each, whole words come first.
async function findNodes(/** @type {App} */ app, query) {
  const index = await app.host.index(); // which fxlab/viewer/outline.py makes
  const { steps, graphs } = app.outline;
  const here = steps.indexOf(app.step);
  const words = (text) => ` ${text.toLowerCase().replaceAll(".", " ")} `;
  const hits = [];
  const isPart = (text) => !words(text).includes(words(query));
  const consider = (text, distance, hit) =>
    text.toLowerCase().includes(query) && hits.push({ ...hit, rank: distance + (isPart(text) ? 1 : 0) });
  for (const [name, text, spans] of index) {
    const now = spans.find(([first, last]) => first <= here && here <= last);
    const [, last, scope, page] = now ?? spans.at(-1);
    const isInGraph = steps[last].graph === app.step.graph;
    const isRemovedHere = isInGraph && last === here - 1 && app.step.opens === "change";
    const step = steps[now || isRemovedHere ? here : last];
    const address = { view: "whole", step: step.id, scope, page, shading: isRemovedHere ? "none" : "" };
    const distance = now ? 2 : isRemovedHere ? 2.5 : isInGraph ? 4 : 6;
    consider(`${name} ${text}`, distance, { address, picks: [[isRemovedHere ? 0 : -1, name]] });
  }
  const areKernelsNear = app.address.view === "kernels" || /^k\d+$/.test(query);
  for (const link of graphs.flatMap((graph) => graph.kernels)) consider(link.text, areKernelsNear ? 0 : 8, link);
  return hits.sort((a, b) => a.rank - b.rank);
}
