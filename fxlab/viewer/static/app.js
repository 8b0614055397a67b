// The workbench: its header, its tabs, and the traffic with the model.
import { button, dropdown, h, link } from "./dom.js";
import { graphTab } from "./graph_tab.js";
import { codeTab, timingTab, whyTab } from "./other_tabs.js";
import { sidebar } from "./sidebar.js";
import { parseView, tabView } from "./views.js";

const TABS = { Graph: graphTab, Code: codeTab, "Why not?": whyTab, Timing: timingTab };

export function render({ model, el }) {
  const [header, banner, side, tabs, content] = [h(".header"), h("div"), h("nav.side"), h(".tabs", { role: "tablist" }), h(".content")];
  // The attributes keep the notebook's shortcuts from taking keys that are typed in here.
  const root = h(".app", { "data-lm-suppress-shortcuts": true }, header, banner, h(".body", {}, side, h(".main", {}, tabs, content)));
  let [cleanUps, answer, drawn, pending] = [[], null, null, false];

  const app = {
    local: { step: 0, whole: false, scope: "", pattern: "", selected: [], unfolded: new Set(), query: "", searched: "" },
    get outline() { return model.get("outline"); },
    get status() { return model.get("status"); },
    get view() { return model.get("view"); },
    tab: "Graph",
    onClear: (cleanUp) => cleanUps.push(cleanUp),
    go(view, searched = "") {
      app.local.searched = searched;
      drawn = null;
      model.set("view", view);
      model.save_changes();
      app.draw();
    },
    fetch(view) {
      return new Promise((resolve) => {
        answer = resolve;
        app.go(view);
      });
    },
    act(action, details = {}) {
      root.classList.add("fx-waiting");
      model.send({ action, ...details });
    },
    draw() {
      // Several traits change in one message: draw once, when all have.
      if (!pending) queueMicrotask(drawNow);
      pending = true;
    },
  };

  function drawNow() {
    pending = false;
    const scene = model.get("scene");
    const ready = scene.view === app.view && !scene.waiting;
    root.classList.toggle("fx-waiting", !ready);
    if (!app.outline.steps) return banner.replaceChildren(...statusBanner(app));
    const { kind, tab, step } = parseView(app.view);
    if (kind === "index") return ready && answer?.(scene);
    app.tab = tab;
    app.local.step = Math.min(step ?? app.local.step, app.outline.steps.length - 1);
    if (kind === "why") app.local.pattern = app.view.split("/").slice(2).join("/");
    if (kind === "whole" && ready) app.local.scope = scene.scope ?? "";
    keepingFocus(root, () => {
      header.replaceChildren(...headerOf(app).filter(Boolean));
      banner.replaceChildren(...statusBanner(app));
      side.replaceChildren(...sidebar(app).filter(Boolean));
      tabs.replaceChildren(...tabButtons(app));
      const busy = ["Timing", "Code"].includes(tab) && Boolean(app.status.busy);
      if (!ready || (drawn?.scene === scene && drawn.busy === busy)) return;
      drawn = { scene, busy };
      cleanUps.splice(0).forEach((cleanUp) => cleanUp());
      const empty = h(".message", {}, "Nothing was compiled, and no pass ran.");
      content.replaceChildren(...(app.outline.steps.length ? TABS[tab](app, scene).flat() : [empty]).filter(Boolean));
    });
  }

  const traits = ["outline", "scene", "status", "view"];
  traits.forEach((name) => model.on(`change:${name}`, app.draw));
  el.append(root);
  const theme = followTheme(root);
  drawNow();
  return () => {
    traits.forEach((name) => model.off(`change:${name}`, app.draw));
    theme.disconnect();
    cleanUps.forEach((cleanUp) => cleanUp());
  };
}

function headerOf(app) {
  const { title, sizes, lab, headline } = app.outline;
  const disabled = Boolean(app.status.busy);
  const targets = lab && [...new Set([...lab.targets, lab.target])];
  const timeIt = () => {
    app.go("timing");
    app.act("benchmark", { against: app.local.stock ? ["torch.compile"] : [] });
  };
  const chooseTarget = (index) => app.act("target", { name: targets[index] });
  return [
    h(".title", {}, h("b", {}, title), h("span.soft", {}, [lab?.device, sizes].filter(Boolean).map((fact) => ` · ${fact}`))),
    headline && h(`span.chip.${headline.wrong ? "bad" : headline.stale ? "" : "good"}`, {}, headline.text),
    lab && h("label.soft", {}, lab.targets.length ? "target " : "backend ", dropdown("target", targets, targets.indexOf(lab.target), chooseTarget, { disabled: disabled || !lab.targets.length })),
    lab && button("Time it", timeIt, { disabled }, "primary"),
  ];
}

function tabButtons(app) {
  return Object.keys(TABS).map((tab) => {
    const attributes = { role: "tab", "aria-selected": `${tab === app.tab}`, disabled: !app.outline.steps.length };
    return button(tab, () => app.go(tabView(app, tab)), attributes, "tab");
  });
}

function statusBanner(app) {
  const { busy, error, notice } = app.status;
  if (busy) {
    const [, done, total] = busy.match(/(\d+) of (\d+)/) ?? [];
    const stop = h("button.button", { type: "button", onpointerdown: () => app.act("stop"), onkeydown: (event) => event.key === "Enter" && app.act("stop") }, "Stop");
    return [h(".banner", { role: "status" }, h("progress", { value: done, max: total }), h("span", {}, `${busy}…`), stop)];
  }
  if (!error && !notice) return [];
  return [h(`.banner.${error ? "bad" : ""}`, { role: "alert" }, h("span", {}, error ?? notice), link("dismiss", () => app.act("dismiss")))];
}

function keepingFocus(root, redraw) {
  const nameOf = (element) => element.getAttribute("aria-label") ?? element.textContent;
  const focused = root.contains(document.activeElement) ? nameOf(document.activeElement) : null;
  redraw();
  if (!focused || root.contains(document.activeElement)) return;
  [...root.querySelectorAll("button, input, select")].find((element) => nameOf(element) === focused)?.focus({ preventScroll: true });
}

function followTheme(root) {
  const update = () => {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const byHost = jpThemeLight ? jpThemeLight === "false" : vscodeThemeKind?.includes("dark");
    root.classList.toggle("fx-dark", byHost ?? matchMedia("(prefers-color-scheme: dark)").matches);
  };
  const observer = new MutationObserver(update);
  observer.observe(document.body, { attributes: true });
  update();
  return observer;
}
