// The Timing tab: a card for each measurement.
import { asWhole, button, h, link, message } from "../dom.js";

const MEASURES = [
  ["Ablate", "ablate", "Time all patterns on against each one off"],
  ["Verify", "verify", "Compare the results with eager's"],
  ["Profile", "profile", "Time each node"],
];

export const timingTab = { title: "Timing", views: ["timing"], showsSteps: false, open: () => ({ view: "timing" }), render };

function render(app, scene) {
  const { lab } = app.outline;
  const { cards = [], reproducer } = scene.content;
  const onchange = (event) => (app.state.timeStock = event.target.checked);
  const toolbar = h(
    ".toolbar",
    {},
    MEASURES.map(([label, action, title]) => button(label, () => app.act({ action }), { disabled: app.busy, title })),
    h("label.soft", {}, h("input", { type: "checkbox", checked: app.state.timeStock, onchange }), " also time stock torch.compile"),
  );
  const empty = lab ? "Press “Time it” to time the compiled model against eager." : "This trace holds no timings.";
  const list = h(".cards", {}, cards.map((data) => card(app, data, reproducer)));
  return [lab && toolbar, cards.length ? list : message(scene.message || (app.busy ? "" : empty))];
}

function chart(svg) {
  const element = h(".chart");
  element.innerHTML = svg; // matplotlib escaped its text
  return asWhole(element);
}

function card(app, data, reproducer) {
  const canReproduce = app.outline.lab && data.kind === "verify" && data.wrong && !data.stale;
  const write = button("Write a reproducer", () => app.act({ action: "reproducer" }), { disabled: app.busy });
  const table = h(
    "table",
    {},
    h("tr", {}, data.columns.map((name) => h("th", {}, name))),
    data.rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))),
  );
  return h(
    `section.card.${data.stale ? "stale" : ""}`,
    { "data-kind": data.kind },
    h(".card-title", {}, data.title, data.stale && h("span.chip", {}, "stale: from other switches")),
    data.setup && h(".soft.setup", {}, data.setup),
    data.notes.map((note) => h(data.wrong ? ".bad" : ".soft", {}, note)),
    h(".actions", {}, data.links.map((target) => link(target.text, () => app.follow(target))), canReproduce && write),
    canReproduce && reproducer && h(".reproducer", {}, "Wrote ", h("b", {}, reproducer[0]), h(".code", {}, reproducer[1])),
    data.chart && chart(data.chart),
    table,
    data.more_rows > 0 && h(".soft", {}, `${data.more_rows} more rows are in the result's .table`),
  );
}
