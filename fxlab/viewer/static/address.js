// Addresses, as fxlab/viewer/address.py defines them, and their form as text.

const FIELDS = { view: String, step: String, number: Number, site: Number, scope: String, page: Number, shading: String, pattern: String };

// Without the fields that have their default, so that one place has one address.
export function tidy(address) {
  const given = Object.keys(FIELDS).filter((name) => address[name]);
  return Object.fromEntries(given.map((name) => [name, address[name]]));
}

export function toText(address, pick) {
  const words = new URLSearchParams(tidy(address));
  if (pick) words.set(pick[0] === 0 ? "left" : "node", pick[1]);
  return words.toString();
}

export function fromText(text) {
  const words = new URLSearchParams(text);
  const given = Object.entries(FIELDS).filter(([name]) => words.has(name));
  const address = tidy({ view: "change", ...Object.fromEntries(given.map(([name, type]) => [name, type(words.get(name))])) });
  const picks = [[0, words.get("left")], [-1, words.get("node")]].filter(([, name]) => name);
  return { address, picks };
}
