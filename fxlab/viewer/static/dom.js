// Building elements. Strings always become text nodes, so no text of a graph is ever parsed as HTML.

export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name || "div");
  element.classList.add(...classes.filter(Boolean).map((c) => `fx-${c}`));
  for (const [key, value] of Object.entries(attributes)) {
    if (value === undefined || value === null || value === false) continue;
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value === true ? "" : value);
  }
  element.append(...children.flat(3).filter((child) => child || child === 0));
  return element;
}

export function button(label, onclick, attributes = {}, style = "button") {
  return h(`button.${style}`, { type: "button", onclick, ...attributes }, label);
}

export function link(label, onclick, attributes = {}) {
  return button(label, onclick, attributes, "link");
}

export function dropdown(label, options, chosen, choose, attributes = {}) {
  const items = options.map((text, index) => h("option", { selected: index === chosen }, text));
  const onchange = (event) => choose(event.target.selectedIndex);
  return h("select", { "aria-label": label, onchange, ...attributes }, items);
}

export function stepper(noun, options, chosen, choose) {
  return h(
    ".stepper",
    {},
    button("◀", () => choose(chosen - 1), { disabled: chosen <= 0, "aria-label": `Previous ${noun}` }),
    dropdown(noun, options, chosen, choose, { title: options[chosen] }),
    button("▶", () => choose(chosen + 1), { disabled: chosen >= options.length - 1, "aria-label": `Next ${noun}` }),
  );
}
