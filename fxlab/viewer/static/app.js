// The viewer: its frame, and the state that its parts share. `host` is the kernel (widget.js) or the page (page.js).
import { tidy } from "./address.js";
import { asWhole, button, h, message, patch } from "./dom.js";
import { followTheme, heightGrip } from "./frame.js";
import { header, statusBanner } from "./header.js";
import { makeSidebar, traceLines } from "./sidebar.js";
import { TABS } from "./tabs/index.js";

const isSlow = (request) => !["switch", "target"].includes(request.action);

// `parts` are the tabs, and the function that gives the lines on the left.
export function mount(el, host, parts = { tabs: TABS, lines: traceLines }) {
  const tabOf = (address) => parts.tabs.find((tab) => tab.views.includes(address?.view)) ?? parts.tabs[0];
  let [scheduled, stepKey, kept] = [false, null, null];

  const app = {
    host,
    state: { picks: [], remark: "" }, // each tab adds what it needs
    get outline() { return host.outline; },
    // From the click on, so that a double click starts one measurement.
    get busy() { return Boolean(host.status.busy || host.disconnected) || host.actions.some(isSlow); },
    get address() { return host.asked ?? host.scene.address ?? {}; },
    get tab() { return tabOf(app.address); },
    // The step that is chosen, also while a tab without steps is open.
    get step() {
      const { steps } = host.outline;
      return steps.find((step) => step.id === app.address.step) ?? steps.find((step) => step.key === stepKey) ?? steps[0];
    },
    go(address, { picks = [], remark = "" } = {}) {
      host.show(tidy(address));
      app.pick(picks);
      app.state.remark = remark;
    },
    follow: (link) => app.go(link.address, { picks: link.picks }),
    pick(picks) {
      app.state.picks = picks;
      host.remember(picks);
      app.draw();
    },
    arrive(picks) {
      Object.assign(app.state, { picks, remark: "" });
      app.draw();
    },
    act(request) {
      host.act(request);
      app.state.picks = [];
      app.draw();
    },
    // A part that is costly or has state of its own, such as a picture, is built once for each scene.
    once(scene, build) {
      if (kept?.scene !== scene) {
        kept?.dispose?.();
        kept = { scene, ...build() };
        asWhole(kept.element);
      }
      if (!host.asked) kept.update?.();
      return kept.element;
    },
    draw() {
      // Several traits change in one message: draw once, when all have.
      if (!scheduled) queueMicrotask(drawNow);
      scheduled = true;
    },
  };

  const [top, tabs, content, status] = [h(".header"), h(".tabs", { role: "tablist" }), h(".content"), h(".status")];
  const sidebar = makeSidebar(app, parts.lines);
  const body = h(".body", {}, sidebar.element, h(".main", {}, tabs, content, status));
  // The attribute keeps the notebook's shortcuts from taking keys that are typed in here.
  const root = h(".app", { "data-lm-suppress-shortcuts": true }, top, body);
  root.append(heightGrip(root));

  function drawNow() {
    scheduled = false;
    patch(status, statusBanner(app));
    if (!host.outline.steps) return;
    const { scene } = host;
    stepKey = app.step?.key;
    root.classList.toggle("fx-waiting", Boolean(host.asked) || (host.actions.length > 0 && !host.status.busy));
    patch(top, header(app));
    sidebar.draw();
    patch(tabs, [parts.tabs.map((tab) => tabButton(app, tab)), graphName(app, scene)]);
    const isEmpty = !host.outline.steps.length || !scene.address;
    patch(content, isEmpty ? message("Nothing was compiled, and no pass ran.") : tabOf(scene.address).render(app, scene));
  }

  el.append(root);
  const stopFollowingTheme = followTheme(root);
  app.draw();
  app.unmount = () => {
    stopFollowingTheme();
    kept?.dispose?.();
  };
  return app;
}

function tabButton(app, tab) {
  const attributes = { role: "tab", "aria-selected": `${tab === app.tab}`, disabled: !app.step };
  return button(tab.title, () => app.go(tab.open(app, app.step)), attributes, "tab");
}

function graphName(app, scene) {
  const label = scene.content?.graph ?? app.outline.steps.find((step) => step.id === scene.address?.step)?.graph;
  const graph = app.outline.graphs.find((row) => row.label === label);
  if (!graph) return null;
  const text = [graph.origin, ...graph.reasons].filter(Boolean);
  return h(".place", { title: [graph.label, ...text].join("\n") }, h("b", {}, graph.label), text.map((part) => ` · ${part}`));
}
