// Two runs side by side: the workbench with other lists on the left, and with tabs that only show.
import { dropdown, h, link, message, stepper } from "./dom.js";
import { picturePanes } from "./panes.js";
import { line, stepLines } from "./sidebar.js";
import { codeTab } from "./tabs/code.js";
import { graphTab } from "./tabs/graph.js";
import { account } from "./tabs/why.js";
import { render } from "./widget.js";

const MOST_LISTED = 4; // above the steps; the Summary tab has all

const whyTab = { title: "Why not?", views: ["why"], showsSteps: false, open: (app) => ({ view: "why", pattern: app.state.pattern }), render: renderWhy };
const summaryTab = { title: "Summary", views: ["summary"], showsSteps: false, open: () => ({ view: "summary" }), render: renderSummary };

export function renderComparison(context) {
  return render(context, { tabs: [graphTab, codeTab, whyTab, summaryTab], lines });
}

function lines(app, lists) {
  const { settings, rewrites } = app.outline;
  return [
    ...listLines(app, "Settings that differ", settings, settingRow),
    ...listLines(app, "Rewrites that differ", rewrites, rewriteRow),
    ...stepLines(app, lists),
  ];
}

function listLines(app, title, rows, build) {
  const rest = rows.length - MOST_LISTED;
  return [
    line(title, () => h(".heading", {}, title), rows.length > 0),
    ...rows.slice(0, MOST_LISTED).map((row, index) => line(`${title} ${index}`, () => build(app, row))),
    line(`${title} rest`, () => h(".row.fold", {}, link(`${rest} more in the summary`, () => app.go({ view: "summary" }))), rest > 0),
  ];
}

function settingRow(app, [name, first, second]) {
  const values = `${first} → ${second}`;
  return h(".setting", { "data-setting": name, title: `${name}: ${values}` }, h("span", {}, name), " ", h("span.figure", {}, values));
}

function rewriteRow(app, [name, first, second]) {
  const ask = () => app.go({ view: "why", pattern: name });
  const isCurrent = app.address.view === "why" && app.address.pattern === name;
  const figure = h("span.figure", {}, link(`×${first} → ×${second} why?`, ask));
  return h(`.row.${isCurrent ? "current" : ""}`, { "data-pattern": name }, link(name, ask, { title: name }), figure);
}

function renderWhy(app, scene) {
  const { content, address } = scene;
  const names = app.outline.rewrites.map(([name]) => name);
  if (!names.length) return message(scene.message);
  app.state.pattern = address.pattern;
  const number = (app.address.pattern === address.pattern ? app.address : address).number ?? 0;
  const toolbar = h(
    ".toolbar",
    {},
    dropdown("pattern", names, names.indexOf(address.pattern), (index) => app.go({ view: "why", pattern: names[index] })),
    content.misses && stepper("miss", content.misses, number, (next) => app.go({ ...address, number: next })),
  );
  if (scene.message) return [toolbar, message(scene.message)];
  const picks = content.differences?.[0]?.node ? [[1, content.differences[0].node]] : [];
  return [toolbar, h(".account", {}, h("b", {}, content.heading), account(content)), scene.panes.length > 0 && picturePanes(app, scene, { picks })];
}

function renderSummary(app, { content: { sentences, tables }, message: text }) {
  if (text) return message(text);
  const table = ({ columns, rows }) =>
    h("table", {}, h("tr", {}, columns.map((name) => h("th", {}, name))), rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))));
  const card = (listing) => h("section.card", {}, h(".card-title", {}, listing.title), listing.rows.length ? table(listing) : h(".soft", {}, "None differ."));
  return h(".cards", {}, h("section.card", {}, sentences.map((sentence) => h(".sentence", {}, sentence))), tables.map(card));
}
