// Where the user is, and has been. Back and Forward walk along this trail, and a tab opens where it was left.

/** @type {(keyof py.AddressJson)[]} */
const FIELDS = ["view", "step", "number", "site", "scope", "page", "shading", "pattern"];
export const STEP_VIEWS = /** @type {py.View[]} */ (["change", "whole", "code"]);

// An address without the fields that have their default, so that one place has one address.
export const tidy = (address) => Object.fromEntries(FIELDS.filter((f) => address[f]).map((f) => [f, address[f]]));

export function makeTrail(/** @type {Host} */ host, draw) {
  /** @type {Place[]} */
  const places = [];
  let [at, seen, isAsked] = [-1, null, false];

  const keyAt = (address) => host.outline.steps.find((step) => step.id === address.step)?.key;
  const exists = (/** @type {Place} */ place) => !place.key || Boolean(place.address.step);
  const isHere = (address) => at >= 0 && JSON.stringify(tidy(places[at].address)) === JSON.stringify(tidy(address));

  function visit(index) {
    [at, isAsked] = [index, true];
    host.show(tidy(places[at].address));
    draw();
  }

  const visitor = (index) => index >= 0 && (() => visit(index));

  return {
    here: () => places[at],
    last: (/** @type {py.View[]} */ views) =>
      places.findLast((place, index) => index <= at && views.includes(place.address.view) && exists(place)),
    go(/** @type {Place} */ { address, picks }) {
      if (!isHere(address)) places.length = ++at;
      places[at] = { address, picks, key: keyAt(address) };
      visit(at);
    },
    // Each gives the function that goes there, if there is such a place.
    back: () => visitor(places.findLastIndex((place, index) => index < at && exists(place))),
    forward: () => visitor(places.findIndex((place, index) => index > at && exists(place))),
    // The scene says where a request has led. A switch, or another view of the widget, moves it unasked.
    follow() {
      const { scene, outline } = host;
      const ids = new Map(outline.steps.map((step) => [step.key, step.id]));
      for (const place of places) place.address = { ...place.address, step: ids.get(place.key) };
      // In another trace, a name may mean another node.
      for (const place of places) if (place.outline && place.outline !== outline) place.picks = place.site = undefined;
      if (host.asked || !scene.address || (scene === seen && !isAsked)) return;
      const { address, content } = scene;
      const isRenumbered =
        places[at]?.outline !== outline && isHere({ ...address, number: places[at]?.address.number });
      if (!isAsked && !isRenumbered && !isHere(address)) places.splice(++at, Infinity, { address });
      Object.assign(places[at], { address, key: keyAt(address), site: content.whole, outline });
      [seen, isAsked] = [scene, false];
    },
  };
}
