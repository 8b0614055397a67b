// The Graph tab: one change at a time, or the whole graph folded by module, and search.
import { button, h, link, stepper } from "./dom.js";
import { picturePanes } from "./panes.js";

export function graphTab(app, scene) {
  const { step } = app.local;
  const row = app.outline.steps[step];
  const whole = "scope" in scene;
  const choose = (wantsWhole) => () => {
    app.local.whole = wantsWhole;
    app.go(wantsWhole ? `whole/${step}/0/` : `change/${step}/0`);
  };
  const modes = h(
    ".modes",
    {},
    button("changes", choose(false), { "aria-pressed": `${!whole}`, disabled: !row.changed }),
    button("whole graph", choose(true), { "aria-pressed": `${whole}` }),
  );
  const middle = whole
    ? breadcrumbs(app, scene)
    : scene.changes
      ? stepper("change", scene.changes, scene.number, (number) => app.go(`change/${step}/${number}`))
      : h(".stepper");
  const caption = [app.local.searched, scene.caption, row.summary && `${row.name}: ${row.summary}`].filter(Boolean).join("  ·  ");
  return [
    h(".toolbar", {}, modes, middle, searchBox(app)),
    row.error && h(".banner.bad", { role: "alert" }, `${row.name} failed: ${row.error}`),
    h(".caption", { title: caption }, caption),
    scene.message ? h(".message", {}, scene.message) : picturePanes(app, scene),
  ];
}

function breadcrumbs(app, { scope = "", page = 0, pages = 1 }) {
  const open = (path, number = 0) => app.go(`whole/${app.local.step}/${number}/${path}`);
  const parts = scope ? scope.split(".") : [];
  const crumbs = parts.map((part, index) => [" › ", link(part, () => open(parts.slice(0, index + 1).join(".")))]);
  const names = Array.from({ length: pages }, (_, index) => `page ${index + 1} of ${pages}`);
  return [h(".crumbs", {}, link("all", () => open("")), crumbs), pages > 1 && stepper("page", names, page, (number) => open(scope, number))];
}

function searchBox(app) {
  const onkeydown = async (event) => {
    const query = event.target.value.trim().toLowerCase();
    if (event.key !== "Enter" || !query) return;
    const { step } = app.local;
    const previous = app.view;
    const { rows = [] } = await app.fetch(`index/${step}`);
    const hits = rows.filter((row) => row.slice(0, 3).some((text) => text.toLowerCase().includes(query)));
    hits.sort((a, b) => (b[0] === query) - (a[0] === query));
    app.local.hit = query === app.local.query ? (app.local.hit + 1) % Math.max(hits.length, 1) : 0;
    const hit = hits[app.local.hit];
    Object.assign(app.local, { query, selected: hit ? [hit[4]] : [] });
    const twin = hit && hit[0] !== hit[4] ? ` (${hit[0]} is in ${hit[2]}, which is like this)` : "";
    const found = hit ? `“${query}”: ${app.local.hit + 1} of ${hits.length}${twin}, Enter for the next` : `No node has “${query}”`;
    app.go(hit ? `whole/${step}/${hit[3]}` : previous.startsWith("toggled") ? `change/${step}/0` : previous, found);
  };
  const attributes = { type: "search", placeholder: "search", title: "An op, a node's name or a module", "aria-label": "Search", value: app.local.query };
  return h("input.search", { ...attributes, onkeydown });
}
