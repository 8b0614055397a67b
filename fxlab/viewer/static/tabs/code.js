// The Code tab: a step as a diff, the code that a lab generates, and the lines that make its backend.
import { actionButton, button, dropdown, h, message, scrollTo } from "../dom.js";
import { currentSearch, searchBox } from "../search.js";
import { STEP_VIEWS } from "../trail.js";

const LINE_STYLES = { "+": "plus", "-": "minus", "@": "hunk" };

/** @type {Tab<py.CodeContent>} */
export const codeTab = {
  title: "Code",
  views: ["code", "generated", "backend"],
  showsSteps: true,
  open(app, step) {
    const last = app.trail.last(STEP_VIEWS);
    const picks = last?.key === step.key ? (last.picks?.length ? last.picks : last.site?.picks) : undefined;
    return { address: { view: "code", step: step.id }, picks };
  },
  render(app, scene) {
    const { view } = scene.address;
    const mode = (label, own, go, disabled) => button(label, go, { "aria-pressed": `${view === own}`, disabled });
    const modes = h(
      ".modes",
      mode("graph", "code", () => app.go(codeTab.open(app, app.step))),
      app.outline.lab && mode("generated code", "generated", () => app.act({ action: "generate" }), app.busy),
      app.outline.lab && mode("backend", "backend", () => app.go({ address: { view: "backend" } })),
    );
    const backendCode = () => [h(".code", scene.content.backend), h("span.soft", "this lab as it is now")];
    const show = { code: graphCode, generated: generatedCode, backend: backendCode }[view];
    const [body, control] = scene.message ? [message(scene.message)] : show(app, scene);
    return [h(".toolbar", modes, control), body];
  },
};

function graphCode(/** @type {App} */ app, /** @type {Scene<py.CodeContent>} */ scene) {
  const { name, graph } = app.stepAt(scene.address);
  const sides = app.outline.compared?.names;
  const diffCaption = sides ? `after ${name}: − is “${sides[0]}”, + is “${sides[1]}”` : `what ${name} changed`;
  const { lines, is_diff: isDiff } = scene.content;
  const body = app.once(scene, () => {
    const rows = lines.map((line) => h(`.${LINE_STYLES[line[0]] ?? ""}`, line));
    const element = h(".code", h("div", rows));
    let drawnPicks = null;
    function update() {
      if (drawnPicks === app.place.picks) return;
      drawnPicks = app.place.picks;
      // A pick is a node's name, or else a whole line that a search has found.
      const name = drawnPicks?.[0]?.[1];
      const index = lines.findIndex((line) => line === name || line.slice(1).split(/[: ]/)[0] === name);
      for (const [at, row] of rows.entries()) row.classList.toggle("fx-found", at === index);
      requestAnimationFrame(() => scrollTo(element, rows[index]));
    }
    return { element, update };
  });
  const hit = (line) => ({ address: scene.address, picks: [[-1, line]] });
  const find = async (_app, query) => lines.filter((line) => line.toLowerCase().includes(query)).map(hit);
  const caption = currentSearch(app)?.remark ?? (isDiff ? diffCaption : `${graph} after ${name}`);
  return [body, [h(".caption", caption), searchBox(app, find)]];
}

function generatedCode(/** @type {App} */ app, /** @type {Scene<py.CodeContent>} */ { content: { code } }) {
  if (!code) {
    if (app.host.actions.some((request) => request.action === "generate")) return [message("Generating…")];
    const offer = actionButton(app, "Generate it", { action: "generate" });
    return [message("No code has been generated for the switches as they are now. ", offer)];
  }
  const titles = Object.keys(code);
  if (!titles.length) return [message("No code is generated: every op here runs a kernel of torch's own.")];
  const chosen = Math.max(titles.indexOf(app.state.kernel), 0);
  const menu = dropdown("kernel", titles, chosen, (index) => app.set({ kernel: titles[index] }));
  return [h(".code", code[titles[chosen]]), menu];
}
