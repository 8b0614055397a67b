// Views are the paths that fxlab/view/scenes.py describes.

const TAB_OF = { why: "Why not?", timing: "Timing", code: "Code", generated: "Code" };

export function parseView(view) {
  const [kind, ...parts] = view.split("/");
  const hasStep = !["why", "timing", "generated"].includes(kind);
  return { kind, tab: TAB_OF[kind] ?? "Graph", step: hasStep ? Number(parts[0]) : null };
}

export function graphView(app, step) {
  const row = app.outline.steps[step];
  const whole = app.local.whole || !row.changed || row.partitioned;
  return whole ? `whole/${step}/0/${row.partitioned ? "" : app.local.scope}` : `change/${step}/0`;
}

export function tabView(app, tab) {
  if (tab === "Timing") return "timing";
  if (tab === "Why not?") return `why/0/${app.local.pattern}`;
  return tab === "Code" ? `code/${app.local.step}` : graphView(app, app.local.step);
}
