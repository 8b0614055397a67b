// The lists of passes and patterns, with their switches.
import { h, link } from "./dom.js";
import { graphView } from "./views.js";

export function sidebar(app) {
  const patterns = patternRows(app);
  return [h(".heading", {}, "Passes"), passRows(app), patterns.length > 0 && h(".heading", {}, "Patterns"), patterns].flat();
}

function switchFor(app, kind, row) {
  if (!app.outline.lab || row.on === null) return h("span.no-switch");
  const onchange = (event) => app.act("switch", { kind, name: row.name, on: event.target.checked });
  const disabled = Boolean(app.status.busy);
  return h("input", { type: "checkbox", checked: row.on, disabled, onchange, "aria-label": `${kind} ${row.name}` });
}

function fold(app, key, text) {
  const open = app.local.unfolded.has(key);
  const toggle = () => {
    app.local.unfolded[open ? "delete" : "add"](key);
    app.draw();
  };
  return h(".row.fold", {}, h("span.no-switch"), link(`${text} ${open ? "▾" : "▸"}`, toggle, { "aria-expanded": `${open}` }));
}

function passRows(app) {
  const { steps } = app.outline;
  const graphs = [...new Set(steps.map((step) => step.graph))];
  const severalStages = new Set(steps.map((step) => step.stage)).size > 1;
  return graphs.flatMap((graph) => {
    const own = steps.map((step, index) => ({ ...step, index })).filter((step) => step.graph === graph);
    const quiet = own.filter((step) => !step.notable);
    const shown = own.filter((step) => step.notable || step.index === app.local.step || app.local.unfolded.has(graph));
    const rows = shown.flatMap((step, place) => [
      severalStages && step.stage !== shown[place - 1]?.stage && h(".stage", {}, step.stage),
      passRow(app, step),
    ]);
    return [graphs.length > 1 && h(".graph-name", {}, graph), ...rows, quiet.length > 0 && fold(app, graph, `${quiet.length} unchanged`)];
  });
}

function passRow(app, step) {
  const open = () => app.go(app.tab === "Code" ? `code/${step.index}` : graphView(app, step.index));
  const current = step.index === app.local.step && ["Graph", "Code"].includes(app.tab);
  return h(
    `.row.${current ? "current" : ""}.${step.notable && step.on !== false ? "" : "quiet"}`,
    { "data-pass": step.name },
    switchFor(app, "pass", step),
    link(step.name, open, { title: `${step.name}\n\n${step.doc}`.trim() }),
    h(`span.figure.${step.error ? "bad" : ""}`, {}, step.on === false ? "off" : step.figure),
  );
}

function patternRows(app) {
  const { patterns } = app.outline;
  const quiet = patterns.filter((pattern) => !pattern.notable);
  const rows = [...patterns.filter((pattern) => pattern.notable), ...(app.local.unfolded.has("patterns") ? quiet : [])];
  const elements = rows.map((pattern) => {
    const why = () => app.go(`why/0/${pattern.name}`);
    const figure = !pattern.on ? "off" : pattern.count ? `×${pattern.count}` : link("×0 why?", why);
    return h(
      `.row.${pattern.count ? "" : "quiet"}.${app.tab === "Why not?" && app.local.pattern === pattern.name ? "current" : ""}`,
      { "data-pattern": pattern.name },
      switchFor(app, "pattern", pattern),
      link(pattern.name, pattern.view ? () => app.go(pattern.view) : why, { title: `${pattern.name}\n\n${pattern.doc}` }),
      h("span.figure", {}, figure),
    );
  });
  if (quiet.length) elements.splice(patterns.length - quiet.length, 0, fold(app, "patterns", `${quiet.length} more`));
  return elements;
}
