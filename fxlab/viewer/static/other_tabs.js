// The Code, Why not? and Timing tabs.
import { button, dropdown, h, link, stepper } from "./dom.js";
import { picturePanes } from "./panes.js";

const LINE_STYLES = { "+": "plus", "-": "minus", "@": "hunk" };

export function codeTab(app, scene) {
  const generated = scene.view === "generated";
  const modes = h(
    ".modes",
    {},
    button("graph", () => app.go(`code/${app.local.step}`), { "aria-pressed": `${!generated}` }),
    app.outline.lab && button("generated code", () => app.act("generate"), { "aria-pressed": `${generated}`, disabled: Boolean(app.status.busy) }),
  );
  if (!generated) {
    const row = app.outline.steps[app.local.step];
    const lines = (scene.lines ?? []).map((line) => h(`.${LINE_STYLES[line[0]] ?? ""}`, {}, line));
    const caption = row.changed ? `what ${row.name} changed` : `${row.graph} after ${row.name}`;
    return [h(".toolbar", {}, modes, h("span.soft", {}, caption)), h(".code", {}, h("div", {}, lines))];
  }
  const titles = Object.keys(scene.code);
  if (!titles.length) return [h(".toolbar", {}, modes), h(".message", {}, "No code is generated: every op here runs a kernel of torch's own.")];
  const code = h(".code", {}, scene.code[titles[0]]);
  const choose = (index) => code.replaceChildren(scene.code[titles[index]]);
  return [h(".toolbar", {}, modes, dropdown("kernel", titles, 0, choose)), code];
}

export function whyTab(app, scene) {
  const { pattern } = app.local;
  const ask = (event) => event.key === "Enter" && app.go(`why/0/${event.target.value.trim()}`);
  const attributes = { type: "search", value: pattern, placeholder: "pattern or glob", "aria-label": "Pattern", onkeydown: ask };
  const misses = scene.misses ?? [];
  const toolbar = h(
    ".toolbar",
    {},
    h("input.search", attributes),
    misses.length > 0 && stepper("miss", misses, scene.number, (number) => app.go(`why/${number}/${pattern}`)),
  );
  if (scene.message) return [toolbar, h(".message", {}, scene.message)];
  const differences = scene.differences ?? [];
  const advice = [...new Set(differences.map((difference) => difference.advice))].filter(Boolean).join(" ");
  const account = h(
    ".account",
    {},
    scene.summary && h("div", {}, scene.summary),
    scene.warnings.slice(0, 2).map((warning) => h(".bad", {}, `Warning: ${warning}`)),
    differences.map((difference) => h(".sentence", {}, h("span.cause", {}, difference.cause), difference.text)),
    advice && h(".soft", {}, `To fix: ${advice}`),
    scene.proof && h(scene.verified ? ".good" : ".soft", {}, `${scene.verified ? "✓ Verified" : "Not verified"}: ${scene.proof}`),
  );
  if (differences[0]?.node) app.local.selected = [differences[0].node];
  return [toolbar, account, scene.panes.length > 0 && picturePanes(app, scene)];
}

export function timingTab(app, scene) {
  const disabled = Boolean(app.status.busy);
  const stock = h("input", { type: "checkbox", checked: app.local.stock, onchange: (event) => (app.local.stock = event.target.checked) });
  const toolbar = h(
    ".toolbar",
    {},
    button("Ablate", () => app.act("ablate"), { disabled, title: "Time all patterns on against each one off" }),
    button("Verify", () => app.act("verify"), { disabled, title: "Compare the results with eager's" }),
    button("Profile", () => app.act("profile"), { disabled, title: "Time each node" }),
    h("label.soft", {}, stock, " also time stock torch.compile"),
  );
  const empty = app.outline.lab ? "Press “Time it” to time the compiled model against eager." : "This trace holds no timings.";
  const cards = scene.cards.map((data) => card(app, data, scene.fault));
  return [app.outline.lab && toolbar, cards.length ? h(".cards", {}, cards) : h(".message", {}, disabled ? "" : empty)];
}

function card(app, data, fault) {
  const chart = h(".chart");
  chart.innerHTML = data.chart ?? ""; // matplotlib escaped its text
  const table = h(
    "table",
    {},
    h("tr", {}, data.columns.map((name) => h("th", {}, name))),
    data.rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))),
  );
  const last = app.outline.steps.length - 1;
  return h(
    `section.card.${data.stale ? "stale" : ""}`,
    { "data-kind": data.kind },
    h(".card-title", {}, data.title, data.stale && h("span.chip", {}, "stale: from other switches")),
    data.notes.map((note) => h(data.wrong ? ".bad" : ".soft", {}, note)),
    data.kind === "verify" && fault && link("Show it in the graph", () => app.go(fault)),
    data.kind === "profile" && !data.stale && data.columns.includes("node") && link("Show as heat on the graph", () => app.go(`whole/${last}/0/`)),
    chart,
    table,
  );
}
