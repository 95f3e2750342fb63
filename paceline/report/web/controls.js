// The menus and the search box. They only change the address, and are then filled in from it.
import { CHOICES, currentView, go } from "report/address.js";
import { data } from "report/data.js";
import { byId } from "report/dom.js";
import { ALL_STEPS, filtersOf, HELD_OUT, scopeOf, SORTS, sourcesOf } from "report/selection.js";
import { capitalised, figure, whole } from "report/words.js";
/** @import { Scope } from "report/selection.js" */

/** @param {keyof View} choice */
function control(choice) {
  return /** @type {HTMLSelectElement | HTMLInputElement} */ (byId(choice));
}

export function listenToControls() {
  for (const choice of CHOICES) control(choice).addEventListener("input", () => choose(choice, control(choice).value));
  byId("earlier").addEventListener("click", () => go({ step: neighbour(scopeOf(currentView()), -1) }));
  byId("later").addEventListener("click", () => go({ step: neighbour(scopeOf(currentView()), 1) }));
}

/**
 * @param {keyof View} choice
 * @param {string} value
 */
function choose(choice, value) {
  const view = currentView();
  const scope = scopeOf(view);
  const changes = { [choice]: value };
  // A new search looks in every kept step. So does sorting, unless the reader has picked a step.
  const widens = (choice === "search" && !view.search) || (choice === "sort" && !view.step);
  if (widens && !scope.heldOut) changes.step = ALL_STEPS;
  if (choice === "run" && !view.step) changes.step = scope.key;
  // Back undoes a whole search, and not its last letter.
  go(changes, choice === "search" && view.search !== "" && value !== "");
}

/**
 * Returns the kept step before or after the one that is shown, if there is one.
 * @param {Scope} scope
 * @param {number} direction
 */
function neighbour({ run, key }, direction) {
  const index = run.steps.findIndex(({ step }) => String(step) === key);
  return index < 0 ? undefined : run.steps[index + direction]?.step.toString();
}

/**
 * @param {View} view
 * @param {Scope} scope
 */
export function fillControls(view, scope) {
  const sources = sourcesOf(scope);
  fill("run", String(scope.runIndex), data.runs.map((run, index) => [String(index), run.label]));
  fill("step", scope.key, stepOptions(scope.run));
  fill("filter", view.filter, ["", ...filtersOf(scope)].map((name) => [name, filterLabel(name, view, scope)]));
  fill("source", view.source, ["", ...sources].map((name) => [name, name || "All"]));
  fill("sort", view.sort, ["", ...SORTS.keys()].map((name) => [name, capitalised(name || "step")]));
  fill("within", view.within, [["", "Answers"], ["questions", "Questions"]]);
  // Setting the value that it already has would move the caret.
  if (control("search").value !== view.search) control("search").value = view.search;
  byId("run-choice").hidden = data.runs.length < 2;
  byId("source-choice").hidden = sources.length < 2;
  byId("earlier").toggleAttribute("disabled", !neighbour(scope, -1));
  byId("later").toggleAttribute("disabled", !neighbour(scope, 1));
}

/**
 * @param {keyof View} choice
 * @param {string} chosen
 * @param {string[][]} options The value and the label of each.
 */
function fill(choice, chosen, options) {
  control(choice).replaceChildren(...options.map(([value, label]) => new Option(label, value)));
  control(choice).value = chosen;
}

/** @param {Run} run */
function stepOptions(run) {
  const options = run.steps.map(({ step, reward, note }) => {
    const facts = [`Step ${step}`, reward === null ? "" : `mean ${figure(reward)}`, note];
    return [String(step), facts.filter(Boolean).join(" · ")];
  });
  if (run.steps.length) options.unshift([ALL_STEPS, "All kept steps"]);
  if (run.heldOut) options.unshift([HELD_OUT, "Held-out questions"]);
  return options;
}

/**
 * @param {string} filter
 * @param {View} view
 * @param {Scope} scope
 */
function filterLabel(filter, view, { heldOut }) {
  const label = capitalised(filter || "all");
  return heldOut ? `${label} (${whole(questionCount(heldOut, view.source, filter))})` : label;
}

/**
 * Counts the held-out questions of a source that have an outcome. An empty text stands for any.
 * @param {HeldOut} heldOut
 * @param {string} source
 * @param {string} outcome
 */
export function questionCount({ counts }, source, outcome) {
  const matching = counts.filter((one) => (!source || one.source === source) && (!outcome || one.outcome === outcome));
  return matching.reduce((sum, one) => sum + one.count, 0);
}
