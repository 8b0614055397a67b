// Where the user is, and has been. Back and Forward walk along this trail, and a tab opens where it was left.

/** @type {(keyof py.AddressJson)[]} */
const FIELDS = ["view", "step", "number", "site", "scope", "page", "shading", "pattern"];

// An address without the fields that have their default, so that one place has one address.
export const tidy = (address) => Object.fromEntries(FIELDS.filter((f) => address[f]).map((f) => [f, address[f]]));
export const isSame = (a, b) => JSON.stringify(tidy(a)) === JSON.stringify(tidy(b));

export function makeTrail(/** @type {Host} */ host, draw) {
  /** @type {Place[]} */
  const places = [];
  let [at, seen, isAsked] = [-1, null, false];

  // A switch gives the steps other ids, so a place has its step's key.
  const keyAt = (address) => host.outline.steps.find((step) => step.id === address.step)?.key;
  const stepOf = (/** @type {Place} */ place) => host.outline.steps.find((step) => step.key === place?.key);
  const addressOf = (/** @type {Place} */ place) => tidy({ ...place.address, step: stepOf(place)?.id });
  const exists = (/** @type {Place} */ place) => !place.key || Boolean(stepOf(place));
  const isHere = (address) => at >= 0 && exists(places[at]) && isSame(addressOf(places[at]), address);
  const before = () => places.slice(0, Math.max(at, 0)).findLastIndex(exists);
  const after = () => places.findIndex((place, index) => index > at && exists(place));

  function arrive(address, changes) {
    if (!isHere(address)) places.splice(++at, Infinity, { address });
    Object.assign(places[at], { key: keyAt(address) }, changes);
  }

  function ask(address) {
    isAsked = true;
    host.show(address);
    draw();
  }

  const travel = (index) => index >= 0 && (() => ask(addressOf(places[(at = index)])));

  return {
    here: () => places[at],
    stepOf,
    again: (/** @type {Place} */ place) => ({ address: addressOf(place), picks: place.picks }),
    last: (/** @type {py.View[]} */ views) =>
      places.findLast((place, index) => index <= at && views.includes(place.address.view) && exists(place)),
    go(/** @type {Destination} */ { address, picks }) {
      arrive(address, { picks });
      ask(tidy(address));
    },
    // Each gives the function that goes there, if there is such a place.
    back: () => travel(before()),
    forward: () => travel(after()),
    // The scene says where a request has led. A switch, or another view of the widget, moves it unasked.
    follow() {
      const { scene, outline } = host;
      if (host.asked || !scene.address || (scene === seen && !isAsked)) return;
      const hasStayed = at >= 0 && isHere({ ...scene.address, number: places[at].address.number });
      const isRenumbered = hasStayed && places[at].outline !== outline;
      if (!isAsked && !isRenumbered) arrive(scene.address);
      Object.assign(places[at], {
        address: scene.address,
        key: keyAt(scene.address),
        site: scene.content.whole,
        outline,
      });
      [seen, isAsked] = [scene, false];
    },
  };
}
