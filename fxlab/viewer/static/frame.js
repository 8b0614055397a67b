// What surrounds the tabs: the header, the status line, and the viewer's theme.
import { actionButton, button, dropdown, h, link, linkTo } from "./dom.js";

const DISCONNECTED = "The kernel was restarted or shut down. Run this cell again for the live workbench.";

export function header(/** @type {App} */ app) {
  const { title, sizes, lab, headline, note, unseen, totals } = app.outline;
  const facts = [lab?.device, sizes].filter(Boolean).map((fact) => ` · ${fact}`);
  return [
    h(".title", h("b", title), h("span.soft", facts)),
    note && h("span.chip", { "data-key": "note", title: note }, note.split(/[:,]/)[0].toLowerCase()),
    unseen && h("span.chip.slow", { "data-key": "unseen", title: unseen }, "not all was seen"),
    totals.map((total) => linkTo(app, total, { "data-key": total.address.view, class: "fx-link fx-total" })),
    headline && h(`span.chip.${headline.tone}`, { "data-key": "headline", title: headline.setup }, headline.text),
    lab && labControls(app, lab),
    app.host.remember && copyLink(app),
  ];
}

function copyLink(/** @type {App} */ app) {
  const copy = () => navigator.clipboard.writeText(location.href).then(() => app.set({ copied: location.href }));
  // A page that is served without HTTPS has no clipboard.
  const onclick = navigator.clipboard ? copy : () => prompt("The link to this place:", location.href);
  return button(app.state.copied === location.href ? "copied" : "copy link", onclick, { "data-key": "copy" });
}

function labControls(/** @type {App} */ app, lab) {
  const targets = [...new Set([...lab.targets, lab.target])];
  const chosen = app.host.actions.findLast((request) => request.action === "target")?.name ?? lab.target;
  const chooseTarget = (index) => app.act({ action: "target", name: targets[index] });
  const disabled = app.busy || !lab.targets.length;
  const menu = dropdown("target", targets, targets.indexOf(chosen), chooseTarget, { disabled });
  return [
    h("label.soft", { "data-key": "target" }, lab.targets.length ? "target " : "backend ", menu),
    actionButton(app, "Time it", { action: "benchmark", ...app.state.race }, { "data-key": "time" }, "primary"),
  ];
}

export function statusBanner(/** @type {App} */ { host }) {
  const { busy, stoppable, error, notice } = host.status;
  const warn = (style, text, action) => h(`.banner.${style}`, { role: "alert" }, h("span", text), action);
  if (host.disconnected) return warn("slow", DISCONNECTED);
  if (busy) {
    const [, value, max] = busy.match(/(\d+) of (\d+)/) ?? [];
    const stop = button("Stop", () => host.tell({ action: "stop" }), { disabled: !stoppable });
    const progress = h("progress", { value, max });
    return h(".banner", { role: "status", "data-key": "busy" }, progress, h("span", `${busy}…`), stop);
  }
  const dismiss = link("dismiss", () => host.tell({ action: "dismiss" }));
  return (error || notice) && warn(error ? "bad" : "", error ?? notice, dismiss);
}

export function followTheme(root) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const update = () => root.classList.toggle("fx-dark", hostIsDark() ?? system.matches);
  const observer = new MutationObserver(update);
  for (const element of [document.documentElement, document.body]) observer.observe(element, { attributes: true });
  system.addEventListener("change", update);
  update();
  return () => {
    observer.disconnect();
    system.removeEventListener("change", update);
  };
}

function hostIsDark() {
  const { jpThemeLight, vscodeThemeKind, theme } = document.body.dataset;
  if (jpThemeLight) return jpThemeLight === "false";
  // VS Code, marimo and Colab, in that order.
  return (vscodeThemeKind ?? theme ?? document.documentElement.getAttribute("theme"))?.includes("dark");
}
