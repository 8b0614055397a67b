// The Why not? tab: a pattern beside the place where it came nearest to matching.
import { actionButton, dropdown, h, link, message, stepper, textBox, withCode } from "../dom.js";
import { takesPatterns, writtenPattern } from "../new_patterns.js";
import { picturePanes } from "../panes.js";

const MOST_SUGGESTIONS = 40;
const VERDICTS = { Verified: [".good", "✓ "], Repairable: [".good", "✓ "], "Not a fix": [".slow", "✗ "] };

/** @type {Tab<py.WhyContent>} */
export const whyTab = { title: "Why not?", views: ["why"], render };

export function noAnswer(name) {
  return (
    `This trace was saved without an explanation of ${name}, and only a live trace can work one out. ` +
    `Record again with “fxlab record --explain '${name}'”, or pass explain=['${name}'] to save() or to_html() of the live trace.`
  );
}

function containing(/** @type {App} */ app, text) {
  const part = text.replaceAll("*", "").toLowerCase();
  return app.outline.patterns.filter(({ name, file }) => `${name} ${file}`.toLowerCase().includes(part));
}

// A whole name is that pattern. A part of a name, or of its file's name, stands for all that have it.
function ask(/** @type {App} */ app, typed) {
  const text = typed.trim();
  const saved = app.outline.saved_answers;
  const exact = app.outline.patterns.find(({ name }) => name === text);
  const found = !text || exact ? [] : containing(app, text);
  const answered = (exact ? [exact] : found).filter((pattern) => pattern.why);
  /** @type {py.AddressJson} */
  let address = { view: "why", pattern: text };
  if (!saved?.includes(text) && answered.length) {
    const isGlob = /[*?[]/.test(text);
    if (saved || (answered.length === 1 && !isGlob)) address = answered[0].why;
    else if (!isGlob) address.pattern = `*${text}*`;
  }
  app.go({ address });
  app.place.suggested = answered.length > 1 ? answered.map(({ name }) => name) : [];
}

function render(/** @type {App} */ app, /** @type {Scene<py.WhyContent>} */ scene) {
  const { content, address } = scene;
  const toolbar = h(
    ".toolbar",
    patternChooser(app, address.pattern ?? ""),
    content.misses && stepper("miss", content.misses, app.address.number ?? 0, (number) => app.move({ number })),
    content.may_repair && !app.outline.saved_answers && repairButton(app, address),
  );
  if (scene.message) return [toolbar, app.outline.compared ? message(scene.message) : refusal(app, scene)];
  const picks = content.differences?.[0]?.node ? [[1, content.differences[0].node]] : [];
  const suggested = suggestions(app, "Or one of:", app.place.suggested ?? []);
  const written = content.written && writtenPattern(app, content.written, false);
  const pictures = scene.panes.length > 0 && picturePanes(app, scene, { picks });
  return [toolbar, h(".account", suggested, account(content)), written, pictures];
}

// A comparison explains only the patterns that differ.
function patternChooser(/** @type {App} */ app, pattern) {
  const names = app.outline.compared?.rewrites.map(([name]) => name);
  if (!names) return textBox("Pattern", pattern, (typed) => ask(app, typed), { placeholder: "pattern or glob" });
  const choose = (index) => app.move({ pattern: names[index], number: 0 });
  return names.length > 0 && dropdown("pattern", names, names.indexOf(pattern), choose);
}

function repairButton(/** @type {App} */ app, address) {
  const title = "Write a pattern for this site with the same replacement, and check it on sample values";
  const label = takesPatterns(app) ? "Apply a repair" : "Write a repair";
  return actionButton(app, label, { action: "repair", address }, { "data-key": "repair", title }, "primary");
}

function refusal(/** @type {App} */ app, { address: { pattern = "" }, content, message: text }) {
  const { patterns, saved_answers: saved } = app.outline;
  if (!saved) return message(text, suggestions(app, "Try:", content.suggestions ?? []));
  const exact = patterns.some(({ name }) => name === pattern);
  const isKnown = exact || containing(app, pattern).length > 0;
  const selector = exact || pattern.includes("*") ? pattern : `*${pattern}*`;
  const answered = patterns.filter(({ why }) => why).map(({ name }) => name);
  const reason = isKnown ? noAnswer(selector) : `No pattern's name has “${pattern}”.`;
  return message(reason, suggestions(app, "It explains:", answered));
}

function suggestions(/** @type {App} */ app, lead, names) {
  const offered = app.outline.patterns.filter(({ name, why }) => why && names.includes(name));
  const links = offered.slice(0, MOST_SUGGESTIONS).map(({ name, why }) => link(name, () => app.go({ address: why })));
  return links.length > 0 && h(".suggestions", h("span.soft", lead), links);
}

function account(/** @type {py.WhyContent} */ { heading, summary, warnings, differences = [], verdict, proof }) {
  const advice = [...new Set(differences.map((difference) => difference.advice))].filter(Boolean).join(" ");
  const [style, mark] = VERDICTS[verdict] ?? [".soft", ""];
  return [
    heading && h("b", heading),
    summary && h("div", summary),
    warnings.map((warning) => h(".bad", `Warning: ${warning}`)),
    differences.map(({ cause, text }) => h(".sentence", h("span.cause", cause), withCode(text))),
    advice && h(".soft", withCode(`To fix: ${advice}`)),
    proof && h(style, `${mark}${verdict}: ${proof}`),
  ];
}
