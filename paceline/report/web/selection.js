// Works out which answers a view shows. An address may hold anything, so a choice that does not apply is ignored.
import { data } from "report/data.js";

export const ALL_STEPS = "all";
export const HELD_OUT = "held-out";

/** @type {Map<string, (episode: Episode) => boolean>} */
const TRAINING_FILTERS = new Map([
  ["right", (episode) => episode.isRight === true],
  ["wrong", (episode) => episode.isRight === false],
  ["pushed up", (episode) => (episode.advantage ?? 0) > 0],
  ["pushed down", (episode) => (episode.advantage ?? 0) < 0],
  ["cut off", (episode) => ["length", "turns", "timeout"].includes(episode.finish)],
  ["unscored", (episode) => episode.reward === null],
]);
const CHANGES_IN_CORRECTNESS = ["fixed", "broken", "still wrong", "still right"];
const OTHER_OUTCOMES = ["right", "wrong", "higher reward", "lower reward", "same reward", "not judged"];

/** @type {Map<string, (episode: Episode) => number | null>} The answer with the lowest key comes first. */
export const SORTS = new Map([
  ["highest reward", (episode) => episode.reward === null ? null : -episode.reward],
  ["lowest reward", (episode) => episode.reward],
  ["longest", (episode) => -episode.tokens],
  ["shortest", (episode) => episode.tokens],
]);

/**
 * @typedef {object} Scope What a view looks at, before any filter or search.
 * @property {number} runIndex
 * @property {Run} run
 * @property {string} key A kept step's number, ALL_STEPS or HELD_OUT.
 * @property {Step[]} steps
 * @property {HeldOut | null} heldOut It is null unless the view is of the held-out questions.
 * @property {Group[]} groups
 */

/**
 * @param {View} view
 * @returns {Scope}
 */
export function scopeOf(view) {
  const runIndex = Math.max(0, data.runs.findIndex((_, index) => String(index) === view.run));
  const run = data.runs[runIndex];
  if (run.heldOut && (view.step === HELD_OUT || !run.steps.length)) {
    return { runIndex, run, key: HELD_OUT, steps: [], heldOut: run.heldOut, groups: run.heldOut.groups };
  }
  const isAll = view.step === ALL_STEPS || !run.steps.length;
  const steps = isAll ? run.steps : [nearestStep(run.steps, askedStep(view))];
  const groups = steps.flatMap(({ step, groups }) => groups.map((group) => ({ ...group, step })));
  return { runIndex, run, key: isAll ? ALL_STEPS : String(steps[0].step), steps, heldOut: null, groups };
}

/**
 * Returns the number of the step in the address, if it has one.
 * @param {View} view
 */
export function askedStep(view) {
  return /^\d{1,9}$/.test(view.step) ? Number(view.step) : null;
}

/**
 * @param {Step[]} steps
 * @param {number | null} asked Without one, the last step is taken.
 */
function nearestStep(steps, asked) {
  if (asked === null) return steps[steps.length - 1];
  return steps.reduce((nearest, one) => Math.abs(one.step - asked) < Math.abs(nearest.step - asked) ? one : nearest);
}

/** @param {Scope} scope */
export function filtersOf({ run, heldOut }) {
  if (!heldOut) {
    return [...TRAINING_FILTERS.keys()].filter((name) => run.judges.length || !["right", "wrong"].includes(name));
  }
  const occurs = (/** @type {string} */ outcome) => heldOut.counts.some((one) => one.outcome === outcome);
  // "Broken (0)" is an answer too, so these four are listed together.
  const changes = CHANGES_IN_CORRECTNESS.some(occurs) ? CHANGES_IN_CORRECTNESS : [];
  return [...changes, ...OTHER_OUTCOMES.filter(occurs)];
}

/** @param {Scope} scope */
export function sourcesOf({ run, heldOut }) {
  const named = heldOut ? heldOut.counts : run.steps.flatMap((step) => step.groups);
  return [...new Set(named.flatMap(({ source }) => source ? [source] : []))].sort();
}

/**
 * Returns the view without the choices that its scope does not offer.
 * @param {View} view
 * @param {Scope} scope
 * @returns {View}
 */
export function applicable(view, scope) {
  return {
    ...view,
    filter: filtersOf(scope).includes(view.filter) ? view.filter : "",
    source: sourcesOf(scope).includes(view.source) ? view.source : "",
    sort: SORTS.has(view.sort) ? view.sort : "",
    within: view.within === "questions" ? view.within : "",
  };
}

/**
 * Returns a pattern that finds the search's text as it was typed, in upper or lower case.
 * @param {View} view
 */
export function patternOf({ search }) {
  return search ? new RegExp(`(${search.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "iu") : null;
}

/**
 * Returns the groups to show, in order, each with those of its answers that the view lets through.
 * @param {View} view
 * @param {Scope} scope
 */
export function selectedGroups(view, scope) {
  const pattern = patternOf(view);
  /** @type {(group: Group, episode: Episode) => boolean} */
  const isFound = (group, episode) => {
    const texts = view.within ? [group.question] : episode.parts?.flatMap((one) => [one.label, one.text]);
    return !pattern || (texts ?? [episode.text]).some((text) => pattern.test(text));
  };
  const groups = scope.groups.filter((group) => !view.source || group.source === view.source);
  if (scope.heldOut) {
    // A question's answers from before and after training stay together.
    const withOutcome = groups.filter((group) => !view.filter || group.outcome === view.filter);
    return sorted(withOutcome.filter((group) => group.episodes.some((one) => isFound(group, one))), view.sort);
  }
  const passes = TRAINING_FILTERS.get(view.filter) ?? (() => true);
  const found = groups
    .map((group) => ({ ...group, episodes: group.episodes.filter((one) => passes(one) && isFound(group, one)) }))
    .filter((group) => group.episodes.length);
  if (!view.sort) return found;
  return sorted(found.flatMap((group) => group.episodes.map((one) => ({ ...group, episodes: [one] }))), view.sort);
}

/**
 * Sorts groups by their last answers. Those without a reward go to the end.
 * @param {Group[]} groups
 * @param {string} sort
 */
function sorted(groups, sort) {
  const keyOf = SORTS.get(sort);
  if (!keyOf) return groups;
  const key = (/** @type {Group} */ { episodes }) => keyOf(episodes[episodes.length - 1]) ?? Number.MAX_VALUE;
  return groups.toSorted((one, other) => key(one) - key(other));
}
