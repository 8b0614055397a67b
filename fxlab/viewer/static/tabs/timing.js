// The Timing tab, with a card for each measurement, and the Summary tab of a comparison, which is cards too.
import { actionButton, asWhole, dropdown, h, linkTo, message } from "../dom.js";

const MEASURES = /** @type {const} */ ([
  ["Ablate", "ablate", "Time all patterns on against each one off"],
  ["Verify", "verify", "Compare the results with eager's"],
  ["Profile", "profile", "Time each node"],
]);
const STOCK_VARIANTS = ["torch.compile", "reduce-overhead", "max-autotune"];

/** @type {Tab<py.TimingContent>} */
export const timingTab = { title: "Timing", views: ["timing"], render };
export const summaryTab = { ...timingTab, title: "Summary", views: /** @type {py.View[]} */ (["summary"]) };

function render(/** @type {App} */ app, /** @type {Scene<py.TimingContent>} */ scene) {
  const { lab } = app.outline;
  const { cards = [], reproducer } = scene.content;
  const measure = ([label, action, title]) => actionButton(app, label, { action }, { title });
  const empty = lab ? "Press “Time it” to time the compiled model against eager." : "This trace holds no timings.";
  const list = h(".cards", ...cards.map((data) => card(app, data, reproducer)));
  const controls = lab && [h(".toolbar", MEASURES.map(measure)), raceControls(app)];
  return [controls, cards.length ? list : message(scene.message || (app.busy ? "" : empty))];
}

function raceControls(/** @type {App} */ app) {
  const { against, baseline } = app.state.race;
  const baselines = ["eager", ...STOCK_VARIANTS];
  const set = (variants, over) =>
    app.set({ race: { against: STOCK_VARIANTS.filter((name) => variants.includes(name)), baseline: over } });
  const box = (name) => {
    const others = against.filter((other) => other !== name);
    const onchange = (event) =>
      event.target.checked ? set([...others, name], baseline) : set(others, baseline === name ? "eager" : baseline);
    return h("label.soft", h("input", { type: "checkbox", checked: against.includes(name), onchange }), ` ${name}`);
  };
  const chooseBaseline = (index) => set([...against, baselines[index]], baselines[index]);
  const menu = dropdown("baseline", baselines, baselines.indexOf(baseline), chooseBaseline);
  const variants = [h("span.soft", "Also time"), STOCK_VARIANTS.map(box)];
  return h(".toolbar.race", variants, h("label.soft", "speed-ups over ", menu));
}

function chart(svg) {
  const element = h(".chart");
  element.innerHTML = svg; // matplotlib escaped its text
  return asWhole(element);
}

function card(/** @type {App} */ app, /** @type {py.Card} */ data, reproducer) {
  const canReproduce = app.outline.lab && data.kind === "verify" && data.wrong;
  const write = actionButton(app, "Write a reproducer", { action: "reproducer" });
  const row = (tag, cells) => h("tr", ...cells.map((cell) => h(tag, cell)));
  return h(
    `section.card.${data.stale ? "stale" : ""}`,
    { "data-kind": data.kind },
    h(".card-title", data.title, data.stale && h("span.chip", "stale: the lab has changed")),
    data.setup && h(".soft.setup", data.setup),
    data.notes?.map((note) => h(data.wrong ? ".bad" : ".soft", note)),
    h(".actions", [data.links?.map((target) => linkTo(app, target)), canReproduce && write]),
    canReproduce && reproducer && h(".reproducer", "Wrote ", h("b", reproducer[0]), h(".code", reproducer[1])),
    data.chart && chart(data.chart),
    data.rows?.length > 0 && h("table", row("th", data.columns), ...data.rows.map((cells) => row("td", cells))),
    data.more_rows > 0 && h(".soft", `${data.more_rows} more rows are in the result's .table`),
  );
}
