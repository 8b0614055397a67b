// Building elements. Strings always become text nodes, so no text of a graph is ever parsed as HTML.

const HANDLERS = ["onclick", "onchange", "onkeydown"];
const whole = new WeakSet(); // elements that `patch` never looks into

const flatten = (children) => [children].flat(Infinity).filter((child) => child || child === 0);

// `h("span.soft", { title }, "text")` is a span of the class fx-soft. The attributes may be left out.
export function h(/** @type {string} */ tag, ...children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name || "div");
  element.classList.add(...classes.filter(Boolean).map((c) => `fx-${c}`));
  for (const [key, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    // A handler that returned false would cancel the event.
    if (HANDLERS.includes(key)) element[key] = (event) => void value(event);
    else element.setAttribute(key, value === true ? "" : value);
  }
  for (const child of flatten(children)) element.append(child);
  return element;
}

export function asWhole(element) {
  whole.add(element);
  return element;
}

// Make `parent` hold `children`, keeping the elements that it has. A control that is replaced between the press and
// the release of a button loses that click, and a text box loses its caret.
export function patch(parent, children) {
  const wanted = flatten(children).map((child) => (child instanceof Node ? child : document.createTextNode(child)));
  const keys = new Set(wanted.map(keyOf));
  for (const child of [...parent.children]) if (keyOf(child) && !keys.has(keyOf(child))) child.remove();
  wanted.forEach((next, index) => {
    const current = parent.childNodes[index];
    if (current === next) return;
    if (!current) parent.append(next);
    else if (isAlike(current, next)) update(current, next);
    else if (keyOf(current)) current.before(next);
    else current.replaceWith(next);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const keyOf = (node) => node.dataset?.key;

function isAlike(current, next) {
  if (whole.has(current) || whole.has(next)) return false;
  return current.nodeName === next.nodeName && keyOf(current) === keyOf(next);
}

function update(current, next) {
  if (current.nodeType === Node.TEXT_NODE) {
    if (current.data !== next.data) current.data = next.data;
    return;
  }
  const { checked, selectedIndex } = next;
  // What is being typed stays, and so does what was typed until the box is given another text.
  const hasNewText = !current.matches(":focus") && current.getAttribute("value") !== next.getAttribute("value");
  for (const { name } of [...current.attributes]) if (!next.hasAttribute(name)) current.removeAttribute(name);
  for (const { name, value } of next.attributes)
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  for (const name of HANDLERS) current[name] = next[name];
  patch(current, [...next.childNodes]);
  if (current.nodeName === "SELECT") current.selectedIndex = selectedIndex;
  if (current.type === "checkbox") current.checked = checked;
  else if (current.nodeName === "INPUT" && hasNewText && current.value !== next.value) current.value = next.value;
}

export function button(label, onclick, attributes = {}, style = "button") {
  return h(`button.${style}`, { type: "button", onclick, ...attributes }, label);
}

export const actionButton = (app, label, /** @type {py.Request} */ request, attributes = {}, style = "button") =>
  button(label, () => app.act(request), { disabled: app.busy, ...attributes }, style);
export const link = (label, onclick, attributes = {}) => button(label, onclick, attributes, "link");
export const linkTo = (/** @type {App} */ app, /** @type {py.Link} */ to, attributes = {}) =>
  link(to.text, () => app.go(to), attributes);

export function dropdown(label, options, chosen, choose, attributes = {}) {
  const items = options.map((text, index) => h("option", { selected: index === chosen }, text));
  const onchange = (event) => choose(event.target.selectedIndex);
  return h("select", { "aria-label": label, onchange, ...attributes }, items);
}

export function stepper(noun, options, chosen, choose) {
  const arrow = (sign, to, word) => button(sign, () => choose(to), { disabled: !(to in options), "aria-label": word });
  const menu = dropdown(noun, options, chosen, choose, { title: options[chosen] });
  return h(".stepper", arrow("◀", chosen - 1, `Previous ${noun}`), menu, arrow("▶", chosen + 1, `Next ${noun}`));
}

export function textBox(label, value, submit, attributes = {}) {
  const onkeydown = (event) => event.key === "Enter" && !event.isComposing && submit(event.target.value);
  return h("input.search", { type: "search", "aria-label": label, "data-key": label, value, onkeydown, ...attributes });
}

// Unlike `scrollIntoView`, this leaves the notebook where it is.
export function scrollTo(list, item) {
  if (!item) return;
  const [outer, inner] = [list, item].map((element) => element.getBoundingClientRect());
  if (inner.top < outer.top || inner.bottom > outer.bottom) list.scrollTop += inner.top - outer.top - outer.height / 3;
}

export const message = (...text) => h(".message", text);

// Text in which `this` is code.
export function withCode(text) {
  const parts = text.replace(/\s+/g, " ").split(/`([^`]+)`/);
  return parts.map((part, index) => (index % 2 ? h("code", part) : part));
}
