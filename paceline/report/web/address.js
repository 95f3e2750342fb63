// Keeps the reader's choices in the address, and nowhere else. So a reload, Back and a copied link all restore them.

/** @type {(keyof View)[]} */
export const CHOICES = ["run", "step", "filter", "source", "sort", "search", "within"];
const CHANGE = "viewchange";

/** @returns {View} */
export function currentView() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const view = { run: "", step: "", filter: "", source: "", sort: "", search: "", within: "" };
  for (const choice of CHOICES) view[choice] = parameters.get(choice) ?? "";
  return view;
}

/**
 * Changes some of the choices. With `replace`, Back skips the view that this one takes the place of.
 * @param {Partial<View>} changes
 */
export function go(changes, replace = false) {
  const chosen = Object.entries({ ...currentView(), ...changes }).filter(([, value]) => value);
  const address = `#${new URLSearchParams(chosen)}`;
  if (address !== (location.hash || "#")) {
    if (replace) history.replaceState(null, "", address);
    else history.pushState(null, "", address);
  }
  dispatchEvent(new Event(CHANGE));
}

/**
 * Calls `listener` now, and whenever the view changes.
 * @param {(view: View) => void} listener
 */
export function followView(listener) {
  const call = () => listener(currentView());
  addEventListener(CHANGE, call);
  addEventListener("hashchange", call);
  call();
}
