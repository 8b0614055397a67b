// Writing a pattern by a click: the nodes that are selected for one, and the strip that shows one that was written.
import { button, h, link } from "./dom.js";
import { timeIt } from "./frame.js";

export const takesPatterns = (/** @type {App} */ app) => Boolean(app.outline.lab?.takes_patterns);

// The selection stays while modules are opened, since a chain often runs through several. Another step, or a change of
// the lab, starts anew.
export function nodeChoice(/** @type {App} */ app, step) {
  const isCurrent = (chosen) => chosen?.key === step.key && chosen.outline === app.outline;
  const names = () => (isCurrent(app.state.chosen) ? app.state.chosen.names : []);
  function choose(name, adds) {
    const others = adds ? names().filter((other) => other !== name) : [];
    const isDropped = !name || (adds && names().includes(name));
    app.state.chosen = { key: step.key, outline: app.outline, names: isDropped ? others : [...others, name] };
  }
  return { names, choose };
}

export function makePatternControls(/** @type {App} */ app, address, names) {
  if (!names.length) return null;
  const make = () => app.act({ action: "make_pattern", address, nodes: names });
  const count = names.length > 1 ? `${names.length} selected` : "Shift+click adds nodes";
  const title = `Fuse ${names.join(", ")} into one generated kernel`;
  const counter = h("span.soft.chosen-count", { "data-key": "chosen", title: names.join(", ") }, count);
  return [counter, button("make a pattern", make, { "data-key": "make", disabled: app.busy, title })];
}

// In a lab the pattern has been added, and the code is there to keep it. Otherwise the code is all that the user gets.
export function writtenPattern(/** @type {App} */ app, { name, code }, isAdded) {
  const showsCode = !isAdded || app.state.showsCodeOf === name;
  const toggle = link(`${showsCode ? "hide" : "show"} its code`, () => app.set({ showsCodeOf: showsCode ? "" : name }));
  const text = isAdded ? "was written and added here." : "fires here and keeps the results on sample values. Paste it:";
  const actions = isAdded && [toggle, button("Time it now", () => timeIt(app), { disabled: app.busy })];
  const banner = h(".banner", h("span", `${name} ${text}`), actions);
  return h(".written", { "data-key": "written" }, banner, showsCode && h(".code", code));
}
