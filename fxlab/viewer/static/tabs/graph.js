// The Graph tab: one change at a time, or the whole graph folded by module.
import { button, dropdown, h, link, message, stepper } from "../dom.js";
import { makePatternControls, nodeChoice, takesPatterns, writtenPattern } from "../new_patterns.js";
import { picturePanes } from "../panes.js";
import { currentSearch, searchBox } from "../search.js";

/** @type {Tab<py.GraphContent>} */
export const graphTab = { title: "Graph", views: ["change", "whole"], showsSteps: true, open, render };

/** @type {Tab["open"]} */
function open(app, step) {
  const last = app.trail.last(graphTab.views);
  return last?.key === step.key ? last : inMode(app, step, app.state.prefersWhole ? "whole" : step.opens);
}

// The site and the module stay as they were, but another graph starts from its top.
function inMode(/** @type {App} */ app, step, view) {
  const last = app.trail.last(view === "change" ? [view] : graphTab.views);
  if (view === "change") return last?.key === step.key ? last : { address: { view, step: step.id } };
  if (last?.key === step.key && last.site) return last.site;
  const scope = app.stepAt(last?.address)?.graph === step.graph ? last.address.scope : "";
  return { address: { view, step: step.id, scope } };
}

function render(/** @type {App} */ app, /** @type {Scene<py.GraphContent>} */ scene) {
  const { content } = scene;
  const step = app.stepAt(scene.address);
  if (!step) return message(scene.message);
  const isWhole = "crumbs" in content;
  const remarks = [currentSearch(app)?.remark, content.caption, step.summary && `${step.name}: ${step.summary}`];
  const caption = remarks.filter(Boolean).join("  ·  ");
  const untitled = `${step.graph} ${step.name === "capture" ? "as captured" : `after ${step.name}`}`;
  const doc = content.doc || step.doc;
  const choice = takesPatterns(app) && !scene.pairs ? nodeChoice(app, step) : null;
  const making = choice && makePatternControls(app, scene.address, choice.names());
  const [upper, lower] = isWhole ? [crumbs, wholeControls] : [changeStepper, siteStepper];
  return [
    h(".toolbar", modes(app, step, isWhole), upper(app, content), !app.outline.compared && searchBox(app)),
    h(".subbar", lower(app, content), h(".caption", { title: caption }, caption), making),
    content.written && writtenPattern(app, content.written, true),
    step.error && h(".banner.bad", { role: "alert" }, `${step.name} failed: ${step.error}`),
    scene.message ? message(scene.message) : picturePanes(app, scene, { untitled, doc, choice }),
  ];
}

function modes(/** @type {App} */ app, step, isWhole) {
  const choose = (view) => () => {
    app.state.prefersWhole = view === "whole";
    app.go(inMode(app, step, view));
  };
  const label = app.outline.compared ? "differences" : "changes";
  const disabled = isWhole && !step.changed;
  const changes = button(label, choose("change"), { "aria-pressed": `${!isWhole}`, disabled });
  return h(".modes", changes, button("whole graph", choose("whole"), { "aria-pressed": `${isWhole}` }));
}

// While the kernel draws, further clicks count from what was asked for.
function changeStepper(/** @type {App} */ app, /** @type {py.GraphContent} */ { changes }) {
  if (!changes) return h(".stepper");
  return stepper("change", changes, app.address.number ?? 0, (number) => app.move({ number, site: 0, pattern: "" }));
}

function siteStepper(/** @type {App} */ app, /** @type {py.GraphContent} */ { sites }) {
  const names = sites?.map((site, index) => `${index + 1} of ${sites.length} · ${site}`);
  return sites && stepper("site", names, app.address.site ?? 0, (site) => app.move({ site }));
}

export function crumbs(/** @type {App} */ app, /** @type {py.GraphContent} */ { crumbs: path = [] }) {
  const go = (scope) => app.move({ scope, page: 0 });
  const crumb = ({ title, scope, layers }) => {
    // The same module stays open in the other layer.
    const choose = (index) => go(layers[index] + path.at(-1).scope.slice(scope.length));
    const numbers = layers.map((layer) => layer.split(".").pop());
    const menu = layers.length > 1 && dropdown("layer", numbers, layers.indexOf(scope), choose);
    return [" › ", link(title, () => go(scope)), menu];
  };
  const top = link("all", () => go(""));
  return h(".crumbs", top, path.map(crumb));
}

export function wholeControls(/** @type {App} */ app, /** @type {py.GraphContent} */ content) {
  const { pages = 1, shadings = [], legend } = content;
  const names = Array.from({ length: pages }, (_, index) => `page ${index + 1} of ${pages}`);
  const choices = [...shadings, "none"];
  const labels = [...shadings.map((name) => `shade by ${name}`), "no shading"];
  const shade = (index) =>
    app.go({ address: { ...app.address, shading: index ? choices[index] : "" }, picks: app.place.picks });
  return [
    shadings.length > 0 && dropdown("shading", labels, choices.indexOf(legend?.name ?? "none"), shade),
    pages > 1 && stepper("page", names, app.address.page ?? 0, (page) => app.move({ page })),
  ];
}
