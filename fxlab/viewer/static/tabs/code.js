// The Code tab: a step as a diff, the code that a lab generates, and the lines that make its backend.
import { button, dropdown, h, message } from "../dom.js";

const LINE_STYLES = { "+": "plus", "-": "minus", "@": "hunk" };

export const codeTab = { title: "Code", views: ["code", "generated", "backend"], showsSteps: true, open, render };

function open(app, step) {
  return { view: "code", step: step.id };
}

function render(app, scene) {
  const isGenerated = scene.address.view === "generated";
  const isBackend = scene.address.view === "backend";
  const generate = () => {
    app.go({ view: "generated" });
    app.act({ action: "generate" });
  };
  const modes = h(
    ".modes",
    {},
    button("graph", () => app.go(open(app, app.step)), { "aria-pressed": `${!isGenerated && !isBackend}` }),
    app.outline.lab && button("generated code", generate, { "aria-pressed": `${isGenerated}`, disabled: app.busy }),
    app.outline.lab && button("backend", () => app.go({ view: "backend" }), { "aria-pressed": `${isBackend}` }),
  );
  if (scene.message) return [h(".toolbar", {}, modes), message(scene.message)];
  if (isBackend) {
    const caption = h("span.soft", {}, "this lab as it is now, for your own script");
    return [h(".toolbar", {}, modes, caption), h(".code", {}, scene.content.code)];
  }
  return isGenerated ? generatedCode(app, scene, modes, generate) : graphCode(app, scene, modes);
}

function graphCode(app, scene, modes) {
  const step = app.outline.steps.find((row) => row.id === scene.address.step);
  const { sides } = app.outline;
  const diffCaption = sides ? `after ${step.name}: − is “${sides[0]}”, + is “${sides[1]}”` : `what ${step.name} changed`;
  const caption = scene.content.is_diff ? diffCaption : `${step.graph} after ${step.name}`;
  const lines = () => scene.content.lines.map((line) => h(`.${LINE_STYLES[line[0]] ?? ""}`, {}, line));
  return [h(".toolbar", {}, modes, h("span.soft", {}, caption)), app.once(scene, () => ({ element: h(".code", {}, h("div", {}, lines())) }))];
}

function generatedCode(app, { content: { code } }, modes, generate) {
  if (!code) {
    const isComing = app.host.actions.some((request) => request.action === "generate");
    const offer = ["No code has been generated for the switches as they are now. ", button("Generate it", generate, { disabled: app.busy })];
    return [h(".toolbar", {}, modes), message(isComing ? "Generating…" : offer)];
  }
  const titles = Object.keys(code);
  if (!titles.length) return [h(".toolbar", {}, modes), message("No code is generated: every op here runs a kernel of torch's own.")];
  const title = titles.includes(app.state.kernel) ? app.state.kernel : titles[0];
  const choose = (index) => {
    app.state.kernel = titles[index];
    app.draw();
  };
  return [h(".toolbar", {}, modes, dropdown("kernel", titles, titles.indexOf(title), choose)), h(".code", {}, code[title])];
}
