// A stand-in for the widget's model, which answers from the scenes stored in the page.

async function showOffline(packed, el) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const { outline, view, scenes } = await new Response(stream).json();

  function sceneFor(wanted) {
    const [kind, step, ...rest] = wanted.split("/");
    const like = kind === "why" ? step : outline.steps[step]?.like;
    const stored = scenes[wanted] ?? scenes[[kind, like, ...rest].join("/")];
    // A module that only holds layers is drawn open inside its parent.
    if (!stored && kind === "whole" && rest[1]) return { ...sceneFor(`whole/${step}/0/${rest[1].split(".").slice(0, -1).join(".")}`), view: wanted };
    const message = kind === "why" ? "This page holds no explanation of that pattern. Write it again with to_html(path, explain=[name])." : "This page holds no such view.";
    return { ...(stored ?? { message }), view: wanted };
  }

  const traits = { outline, view, scene: sceneFor(view), status: {} };
  const model = {
    get: (name) => traits[name],
    set: (_, wanted) => Object.assign(traits, { view: wanted, scene: sceneFor(wanted) }),
    save_changes() {},
    on() {},
    off() {},
  };
  render({ model, el });
}
