// The Why not? tab: a pattern beside the place where it came nearest to matching.
import { button, h, link, message, stepper, textBox, withCode } from "../dom.js";
import { takesPatterns, writtenPattern } from "../new_patterns.js";
import { picturePanes } from "../panes.js";

const MOST_SUGGESTIONS = 40;
const VERDICTS = { Verified: [".good", "✓ "], "Not a fix": [".slow", "✗ "] };

export const whyTab = { title: "Why not?", views: ["why"], showsSteps: false, open, render };

export function noAnswer(name) {
  return (
    `This trace was saved without an explanation of ${name}, and only a live trace can work one out. ` +
    `Record again with “fxlab record --explain '${name}'”, or pass explain=['${name}'] to save() or to_html() of the live trace.`
  );
}

function open(app) {
  return { view: "why", pattern: app.state.pattern };
}

function containing(app, text) {
  const part = text.replaceAll("*", "").toLowerCase();
  return app.outline.patterns.filter(({ name, file }) => `${name} ${file}`.toLowerCase().includes(part));
}

// A whole name is that pattern. A part of a name, or of its file's name, stands for all that have it.
function ask(app, typed) {
  const text = typed.trim();
  const saved = app.outline.saved_answers;
  const exact = app.outline.patterns.find(({ name }) => name === text);
  const found = !text || exact ? [] : containing(app, text);
  const answered = (exact ? [exact] : found).filter((pattern) => pattern.why);
  let address = { view: "why", pattern: text };
  if (!saved?.includes(text) && answered.length) {
    const isGlob = /[*?[]/.test(text);
    if (saved || (answered.length === 1 && !isGlob)) address = answered[0].why;
    else if (!isGlob) address.pattern = `*${text}*`;
  }
  app.state.suggested = answered.length > 1 ? answered.map(({ name }) => name) : [];
  app.go(address);
}

function render(app, scene) {
  const { content, address } = scene;
  const pattern = (app.state.pattern = address.pattern ?? "");
  const number = (app.address.pattern === address.pattern ? app.address : address).number ?? 0;
  const toolbar = h(
    ".toolbar",
    {},
    textBox("Pattern", pattern, (typed) => ask(app, typed), { placeholder: "pattern or glob" }),
    content.misses && stepper("miss", content.misses, number, (next) => app.go({ ...address, number: next })),
    content.may_repair && !app.outline.saved_answers && repairButton(app, address),
  );
  if (scene.message) return [toolbar, refusal(app, scene)];
  const picks = content.differences?.[0]?.node ? [[1, content.differences[0].node]] : [];
  const suggested = suggestionsApply(app, pattern) ? suggestions(app, "Or one of:", app.state.suggested) : null;
  const written = content.written && writtenPattern(app, content.written, false);
  return [toolbar, h(".account", {}, suggested, account(content)), written, scene.panes.length > 0 && picturePanes(app, scene, { picks })];
}

function repairButton(app, address) {
  const title = "Write a pattern for this site with the same replacement, and check it on sample values";
  const repair = () => app.act({ action: "repair", address });
  return button(takesPatterns(app) ? "Apply a repair" : "Write a repair", repair, { "data-key": "repair", disabled: app.busy, title }, "primary");
}

// Whether the last question's suggestions still belong to what is shown.
function suggestionsApply(app, pattern) {
  return Boolean(app.state.suggested?.length) && (app.state.suggested.includes(pattern) || /[*?[]|^$/.test(pattern));
}

function refusal(app, { address: { pattern = "" }, content, message: text }) {
  const { patterns, saved_answers: saved } = app.outline;
  if (!saved) return message(text, suggestions(app, "Try:", content.suggestions ?? []));
  const exact = patterns.some(({ name }) => name === pattern);
  const isKnown = exact || containing(app, pattern).length > 0;
  const selector = exact || pattern.includes("*") ? pattern : `*${pattern}*`;
  const answered = patterns.filter(({ why }) => why).map(({ name }) => name);
  return message(isKnown ? noAnswer(selector) : `No pattern's name has “${pattern}”.`, suggestions(app, "It explains:", answered));
}

function suggestions(app, lead, names) {
  const offered = app.outline.patterns.filter(({ name, why }) => why && names.includes(name)).slice(0, MOST_SUGGESTIONS);
  return offered.length > 0 && h(".suggestions", {}, h("span.soft", {}, lead), offered.map(({ name, why }) => link(name, () => app.go(why))));
}

export function account({ summary, warnings, differences = [], verdict, proof }) {
  const advice = [...new Set(differences.map((difference) => difference.advice))].filter(Boolean).join(" ");
  const [style, mark] = VERDICTS[verdict] ?? [".soft", ""];
  return [
    summary && h("div", {}, summary),
    warnings.map((warning) => h(".bad", {}, `Warning: ${warning}`)),
    differences.map(({ cause, text }) => h(".sentence", {}, h("span.cause", {}, cause), withCode(text))),
    advice && h(".soft", {}, withCode(`To fix: ${advice}`)),
    proof && h(style, {}, `${mark}${verdict}: ${proof}`),
  ];
}
