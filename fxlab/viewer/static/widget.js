// The workbench in a notebook. This is the app's host: it sends requests to the kernel and reads the answers.
import { mount } from "./app.js";

const TRAITS = ["outline", "scene", "status", "index", "shown", "done", "saved_picture"];
const PATIENCE_MS = 8000;

export function render({ model, el }) {
  let [lastId, asked, actions, closed, overdue, timer, onIndex] = [0, null, [], false, false, null, null];

  function send(request) {
    lastId = Math.max(lastId + 1, Date.now()); // rises across reloads too
    const sent = { ...request, id: lastId };
    try {
      if (!host.disconnected) model.send(sent);
    } catch (error) {
      console.warn("fxlab cannot reach the kernel", error);
      closed = true;
    }
    timer ??= setTimeout(() => {
      overdue = true;
      app.draw();
    }, PATIENCE_MS);
    return sent;
  }

  function onAnswer() {
    clearTimeout(timer);
    [timer, overdue] = [null, false];
    if (asked?.id <= model.get("shown")) asked = null;
    actions = actions.filter((action) => action.id > model.get("done"));
    if (onIndex && model.get("index").length) {
      onIndex(model.get("index"));
      onIndex = null;
    }
    // A live widget stands in for the picture that is saved beside it.
    hidden.textContent = model.get("saved_picture") ? `.${model.get("saved_picture")} { display: none }` : "";
    app.draw();
  }

  const host = {
    get outline() { return model.get("outline"); },
    get scene() { return model.get("scene"); },
    get status() { return model.get("status"); },
    // What was asked for and is not answered yet. The app shows it at once, so that a quick second click builds on it.
    get asked() { return host.disconnected ? null : asked?.address; },
    get actions() { return host.disconnected ? [] : actions; },
    get overdue() { return overdue; },
    get disconnected() { return closed || Boolean(el.closest(".jupyter-widgets-disconnected")); },
    show(address) { asked = send({ action: "show", address }); },
    act(request) { actions.push(send(request)); },
    tell: (action) => host.disconnected || model.send({ action }),
    remember() {},
    index() {
      if (model.get("index").length) return Promise.resolve(model.get("index"));
      send({ action: "index" });
      return new Promise((resolve) => (onIndex = resolve));
    },
  };

  const hidden = document.createElement("style");
  el.append(hidden);
  const app = mount(el, host);
  const onClose = () => {
    closed = true;
    app.draw();
  };
  const listeners = [...TRAITS.map((name) => [`change:${name}`, onAnswer]), ["comm_live_update", app.draw], ["comm:close", onClose]];
  listeners.forEach(([event, listener]) => model.on(event, listener));
  onAnswer();
  return () => {
    listeners.forEach(([event, listener]) => model.off(event, listener));
    clearTimeout(timer);
    app.unmount();
  };
}
