// The viewer: its frame, and the state that its parts share.
import { asWhole, button, h, message, patch } from "./dom.js";
import { followTheme, header, statusBanner } from "./frame.js";
import { makeSidebar } from "./sidebar.js";
import { codeTab } from "./tabs/code.js";
import { graphTab } from "./tabs/graph.js";
import { kernelsTab } from "./tabs/kernels.js";
import { summaryTab, timingTab } from "./tabs/timing.js";
import { whyTab } from "./tabs/why.js";
import { makeTrail, STEP_VIEWS } from "./trail.js";

const TABS = [graphTab, kernelsTab, codeTab, whyTab, timingTab];
const COMPARISON_TABS = [graphTab, codeTab, whyTab, summaryTab];
const VIEW_AFTER_ACTION = { benchmark: "timing", force_fusion: "timing", generate: "generated" };

export function mount(/** @type {HTMLElement} */ el, /** @type {Host} */ host) {
  const ownTabs = host.outline.compared ? COMPARISON_TABS : TABS;
  /** @type {(address: py.AddressJson) => Tab} */
  const tabOf = (address) => ownTabs.find((tab) => tab.views.includes(address?.view)) ?? graphTab;
  const trail = makeTrail(host, () => app.draw());
  let [scheduled, kept] = [false, null];

  const app = {
    host,
    trail,
    /** @type {State} */
    state: { race: { against: [], baseline: "eager" } },
    get outline() {
      return host.outline;
    },
    // From the click on, so that a double click starts one measurement.
    get busy() {
      const isSlow = (request) => !["switch", "target"].includes(request.action);
      return Boolean(host.status.busy || host.disconnected) || host.actions.some(isSlow);
    },
    get place() {
      return trail.here();
    },
    get address() {
      return app.place?.address ?? {};
    },
    tab: () => tabOf(app.address),
    stepAt: (/** @type {py.AddressJson} */ address) => host.outline.steps.find((step) => step.id === address?.step),
    // The step that is chosen, also while a tab without steps is open.
    get step() {
      return app.stepAt(trail.last(STEP_VIEWS)?.address) ?? app.stepAt(app.address) ?? host.outline.steps[0];
    },
    go: trail.go,
    // To the same place, but for these fields of its address.
    move: (/** @type {py.AddressJson} */ changes) => app.go({ address: { ...app.address, ...changes } }),
    pick(/** @type {NodePick[]} */ picks) {
      app.place.picks = picks;
      app.draw();
    },
    act(/** @type {py.Request} */ request) {
      if (request.action in VIEW_AFTER_ACTION) app.go({ address: { view: VIEW_AFTER_ACTION[request.action] } });
      host.act?.(request);
      app.draw();
    },
    set(/** @type {Partial<State>} */ changes) {
      Object.assign(app.state, changes);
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
    unmount() {
      stopFollowingTheme();
      kept?.dispose?.();
    },
  };

  const [top, tabs, content, status] = [h(".header"), h(".tabs", { role: "tablist" }), h(".content"), h(".status")];
  const sidebar = makeSidebar(app);
  const body = h(".body", sidebar.element, h(".main", tabs, content, status));
  // The attribute keeps the notebook's shortcuts from taking keys that are typed in here.
  const root = h(".app", { "data-lm-suppress-shortcuts": true }, top, body);
  // A frame, as in Colab or VS Code, takes its own height from ours, so ours cannot come from it.
  root.classList.toggle("fx-framed", window.top !== window);
  top.ondblclick = () => root.style.removeProperty("height"); // which a drag has set

  function drawNow() {
    scheduled = false;
    patch(status, statusBanner(app));
    if (!host.outline.steps) return;
    const { scene } = host;
    trail.follow();
    host.remember?.(app.place);
    root.classList.toggle("fx-waiting", Boolean(host.asked) || (host.actions.length > 0 && !host.status.busy));
    patch(top, header(app));
    sidebar.draw();
    patch(tabs, [travelButtons(app), ownTabs.map((tab) => tabButton(app, tab)), graphName(app, scene)]);
    if (host.outline.steps.length && scene.address) patch(content, tabOf(scene.address).render(app, scene));
    else patch(content, message("Nothing was compiled, and no pass ran."));
  }

  el.append(root);
  const stopFollowingTheme = followTheme(root);
  app.draw();
  return app;
}

function travelButtons(/** @type {App} */ app) {
  if (app.host.remember) return null; // a page of its own has the browser's
  const arrow = (sign, title, go) => button(sign, go, { title, "aria-label": title, disabled: !go }, "tab");
  return [arrow("←", "Back", app.trail.back()), arrow("→", "Forward", app.trail.forward())];
}

function tabButton(/** @type {App} */ app, /** @type {Tab} */ tab) {
  const attributes = { role: "tab", "aria-selected": `${tab === app.tab()}`, disabled: !app.step };
  const open = () =>
    app.go(tab.open?.(app, app.step) ?? app.trail.last(tab.views) ?? { address: { view: tab.views[0] } });
  return button(tab.title, open, attributes, "tab");
}

function graphName(/** @type {App} */ app, /** @type {Scene} */ scene) {
  const label = scene.content?.graph ?? app.stepAt(scene.address)?.graph;
  const graph = app.outline.graphs.find((row) => row.label === label);
  if (!graph) return null;
  const text = [graph.origin, ...graph.reasons].filter(Boolean);
  return h(".place", { title: [label, ...text].join("\n") }, h("b", label), ["", ...text].join(" · "));
}
