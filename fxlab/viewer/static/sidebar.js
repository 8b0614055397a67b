// The lists of steps and patterns, with their switches. No row moves while the pointer or the keyboard is at them.
import { h, link, patch, scrollTo } from "./dom.js";
import { graphTab } from "./tabs/graph.js";
import { noAnswer } from "./tabs/why.js";

const MOST_DIFFERENCES = 4; // of a comparison, above the steps; the Summary tab has all

export function makeSidebar(/** @type {App} */ app) {
  const element = h("nav.side");
  // A row that was once worth showing stays, so that switching to and fro settles the list.
  const lists = { listed: new Set(), unfolded: new Set(), redraw: () => draw(false) };
  let [shown, chosenKey] = [[], ""];
  const reveal = () => scrollTo(element, element.querySelector(".fx-current"));

  // While the list holds still, a step that the trace no longer has keeps its line.
  function draw(holdStill = element.matches(":hover, :has(input:focus-visible)")) {
    for (const step of app.outline.steps) if (step.notable) lists.listed.add(`step ${step.key}`);
    for (const pattern of app.outline.patterns) if (pattern.notable) lists.listed.add(`pattern ${pattern.name}`);
    const lines = [...differenceLines(app), ...stepLines(app, lists), ...patternLines(app, lists)];
    const byKey = new Map(lines.map((each) => [each.key, each]));
    const isStill = holdStill && shown.length > 0;
    shown = isStill ? shown.map((old) => byKey.get(old.key) ?? old) : lines.filter((each) => each.visible);
    const rows = shown.map((each) => each.build());
    for (const [index, row] of rows.entries()) row.dataset.key = shown[index].key;
    patch(element, rows);
    const key = element.querySelector(".fx-current")?.getAttribute("data-key");
    if (key !== chosenKey && !isStill) reveal();
    chosenKey = key;
  }

  for (const event of ["pointerleave", "focusout"]) element.addEventListener(event, () => setTimeout(app.draw));
  new ResizeObserver(reveal).observe(element); // it has no size until it is on the page
  return { element, draw };
}

const line = (key, build, visible = true) => ({ key, build, visible });

function switchFor(/** @type {App} */ app, kind, row) {
  if (!app.outline.lab || row.on === null) return h("span.no-switch");
  const isThis = (request) => request.action === "switch" && request.kind === kind && request.name === row.name;
  const checked = app.host.actions.findLast(isThis)?.on ?? row.on;
  const onchange = (event) => app.act({ action: "switch", kind, name: row.name, on: event.target.checked });
  const disabled = app.host.disconnected;
  return h("input", { type: "checkbox", checked, disabled, onchange, "aria-label": `${kind} ${row.name}` });
}

function foldLine({ unfolded, redraw }, key, text, visible) {
  const open = unfolded.has(key);
  const toggle = () => {
    unfolded[open ? "delete" : "add"](key);
    redraw();
  };
  const control = () => link(`${text} ${open ? "▾" : "▸"}`, toggle, { "aria-expanded": `${open}` });
  return line(key, () => h(".row.fold", h("span.no-switch"), control()), visible);
}

function stepLines(/** @type {App} */ app, lists) {
  const { graphs, steps } = app.outline;
  const severalStages = new Set(steps.map((step) => step.stage)).size > 1;
  const current = app.step;
  const lines = [line("steps", () => h(".heading", "Passes"))];
  for (const graph of graphs) {
    const own = steps.filter((step) => step.graph === graph.label);
    const folded = own.filter((step) => !lists.listed.has(`step ${step.key}`));
    const foldKey = `fold ${graph.label}`;
    const words = folded.some((step) => step.notable) ? "more" : "unchanged";
    lines.push(line(`graph ${graph.label}`, () => graphHeading(graph), graphs.length > 1 || graph.reasons.length > 0));
    const isVisible = (step) => !folded.includes(step) || step === current || lists.unfolded.has(foldKey);
    let stageAbove = null;
    for (const entry of nested(own)) {
      const [visible, { stage }] = [entry.steps.some(isVisible), entry.steps[0]];
      const row = () => (entry.step ? stepRow(app, entry) : outerRow(app, entry));
      const isNewStage = visible && severalStages && stage !== stageAbove;
      lines.push(line(`stage ${entry.key}`, () => h(".stage", stage), isNewStage));
      lines.push(line(entry.key, row, visible));
      if (visible) stageAbove = stage;
    }
    lines.push(foldLine(lists, foldKey, `${folded.length} ${words}`, folded.length > 0));
  }
  return lines;
}

const nameAt = (step, depth) => [...step.within, step.name][depth];

// A graph's steps with each pass above those that ran inside it. The trace has such a pass in pieces, which hold what it
// did between the others and after the last.
// Each entry is a step, or a heading with the `name` of a pass and the `steps` under it.
function nested(steps, depth = 0) {
  return runs(steps, depth).flatMap((run) => {
    const name = nameAt(run[0], depth);
    if (run.every((step) => step.within.length <= depth)) {
      const isPiece = name === undefined;
      const kind = isPiece ? "piece" : "step";
      return run.map((step) => ({ key: `${kind} ${step.key}`, steps: [step], step, depth, isPiece }));
    }
    // Switched off, the pass is a plain step. With that step's key, its switch stays under the pointer.
    const piece = run.find((step) => step.within.length === depth);
    const key = piece ? `step ${piece.key}` : `around ${depth} ${run[0].key}`;
    return [{ key, steps: run, name, on: piece?.on ?? null, depth }, ...nested(run, depth + 1)];
  });
}

function runs(steps, depth) {
  const found = [];
  for (const step of steps) {
    const last = found.at(-1);
    if (last && nameAt(last[0], depth) === nameAt(step, depth)) last.push(step);
    else found.push([step]);
  }
  return found;
}

function graphHeading({ label, origin, reasons }) {
  const notes = reasons.map((reason) => h(".reason", { title: reason }, reason));
  return h(".graph-name", h("b", label), origin && h(".origin", { title: origin }, origin), notes);
}

const indent = (depth) => depth > 0 && h("span.indent", { style: `--fx-depth: ${depth}` });

function outerRow(/** @type {App} */ app, { name, on, depth }) {
  const cells = [switchFor(app, "pass", { name, on }), h("span.number"), indent(depth)];
  return h(".row.quiet", { "data-outer": name }, cells, h("span.name", { title: name }, name));
}

function stepRow(/** @type {App} */ app, { step: listed, depth, isPiece }) {
  const [{ showsSteps }, { steps }] = [app.tab(), app.outline];
  const present = steps.includes(listed);
  // The switch of a step that is gone still works, as its pass may run elsewhere.
  const { on = null } = steps.find(({ name }) => name === listed.name) ?? {};
  const step = present ? listed : { ...listed, number: null, figure: "", on };
  const mark = !present ? "gone" : step === app.step && showsSteps ? "current" : "";
  const open = () => app.go((showsSteps ? app.tab() : graphTab).open(app, step));
  const title = `${[...step.within, step.name].join(" › ")}\n\n${step.doc}`.trim();
  return h(
    `.row.${mark}.${step.notable && step.on !== false ? "" : "quiet"}`,
    { "data-pass": step.name },
    isPiece ? h("span.no-switch") : switchFor(app, "pass", step),
    h("span.number", { title: step.number === null ? null : `trace.steps[${step.number}]` }, step.number),
    indent(depth),
    link(isPiece ? `rest of ${step.name}` : step.name, open, { title, disabled: !present }),
    h(`span.figure.${step.error ? "bad" : ""}`, step.on === false ? "off" : step.figure),
  );
}

function patternLines(/** @type {App} */ app, lists) {
  const { patterns } = app.outline;
  const isListed = (pattern) => lists.listed.has(`pattern ${pattern.name}`);
  const folded = patterns.filter((pattern) => !isListed(pattern));
  const lineOf = (pattern, visible) => line(`pattern ${pattern.name}`, () => patternRow(app, pattern), visible);
  return [
    line("patterns", () => h(".heading", "Patterns"), patterns.length > 0),
    ...patterns.filter(isListed).map((pattern) => lineOf(pattern, true)),
    foldLine(lists, "fold", `${folded.length} more`, folded.length > 0),
    ...folded.map((pattern) => lineOf(pattern, lists.unfolded.has("fold"))),
  ];
}

const currentIfAsked = (/** @type {App} */ app, name) =>
  app.address.view === "why" && app.address.pattern === name ? "current" : "";

function patternRow(/** @type {App} */ app, /** @type {py.PatternRow} */ pattern) {
  const { name, fired, why } = pattern;
  const title = `${name}\n\n${pattern.doc}`;
  return h(
    `.row.${pattern.count ? "" : "quiet"}.${currentIfAsked(app, name)}`,
    { "data-pattern": name },
    switchFor(app, "pattern", pattern),
    fired || why ? link(name, () => app.go({ address: fired ?? why }), { title }) : h("span.name", { title }, name),
    patternFigure(app, pattern),
  );
}

function patternFigure(/** @type {App} */ app, { name, on, count, why }) {
  if (!on || count) return h("span.figure", on ? `×${count}` : "off");
  const ask = why && link("×0 why?", () => app.go({ address: why }));
  return h("span.figure", { title: !why && noAnswer(name) }, ask || "×0");
}

function differenceLines(/** @type {App} */ app) {
  const { settings = [], rewrites = [] } = app.outline.compared ?? {};
  const more = (count) => link(`${count} more in the summary`, () => app.go({ address: { view: "summary" } }));
  const list = (title, rows, build) => [
    line(title, () => h(".heading", title), rows.length > 0),
    ...rows.slice(0, MOST_DIFFERENCES).map((row, index) => line(`${title} ${index}`, () => build(row, app))),
    line(`${title} rest`, () => h(".row.fold", more(rows.length - MOST_DIFFERENCES)), rows.length > MOST_DIFFERENCES),
  ];
  return [...list("Settings that differ", settings, settingRow), ...list("Rewrites that differ", rewrites, rewriteRow)];
}

function settingRow([name, first, second]) {
  const values = `${first} → ${second}`;
  const attributes = { "data-setting": name, title: `${name}: ${values}` };
  return h(".setting", attributes, h("span", name), " ", h("span.figure", values));
}

function rewriteRow([name, first, second], /** @type {App} */ app) {
  const ask = () => app.go({ address: { view: "why", pattern: name } });
  const figure = h("span.figure", link(`×${first} → ×${second} why?`, ask));
  return h(`.row.${currentIfAsked(app, name)}`, { "data-pattern": name }, link(name, ask, { title: name }), figure);
}
