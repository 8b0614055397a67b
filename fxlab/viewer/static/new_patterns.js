// Writing a pattern by a click: the nodes that are selected for one, and the strip that shows one that was written.
import { actionButton, h, link } from "./dom.js";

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

export function makePatternControls(/** @type {App} */ app, address, nodes) {
  if (!nodes.length) return null;
  const count = nodes.length > 1 ? `${nodes.length} selected` : "Shift+click adds nodes";
  const attributes = { "data-key": "make", title: `Fuse ${nodes.join(", ")} into one generated kernel` };
  const counter = h("span.soft.chosen-count", { "data-key": "chosen", title: nodes.join(", ") }, count);
  return [counter, actionButton(app, "make a pattern", { action: "make_pattern", address, nodes }, attributes)];
}

// In a lab the pattern has been added, and the code is there to keep it. Otherwise the code is all that the user gets.
export function writtenPattern(/** @type {App} */ app, { name, code }, isAdded) {
  const showsCode = !isAdded || app.state.showsCodeOf === name;
  const toggle = link(`${showsCode ? "hide" : "show"} its code`, () => app.set({ showsCodeOf: showsCode ? "" : name }));
  const text = isAdded ? "was written and added here." : "fires here and keeps the results on sample values. Paste it:";
  const actions = isAdded && [toggle, actionButton(app, "Time it now", { action: "benchmark", ...app.state.race })];
  const banner = h(".banner", h("span", `${name} ${text}`), actions);
  return h(".written", { "data-key": "written" }, banner, showsCode && h(".code", code));
}
