// Says how much of a run the view shows, and how much the report leaves out.
import { questionCount } from "report/controls.js";
import { ALL_STEPS, askedStep, HELD_OUT } from "report/selection.js";
import { counted, when, whole } from "report/words.js";
/** @import { Scope } from "report/selection.js" */

/** @param {Group[]} groups */
export function answerCount(groups) {
  return groups.reduce((sum, group) => sum + group.episodes.length, 0);
}

/**
 * Returns a sentence if the view is not the one that the address asks for.
 * @param {View} view
 * @param {Scope} scope
 */
export function substitution(view, { key, steps }) {
  const asked = askedStep(view);
  if (view.step === HELD_OUT && key !== HELD_OUT) return "This run has had no evaluation.";
  if (asked === null || steps.length !== 1 || steps[0].step === asked) return "";
  return `Step ${asked} is not in this report. Step ${steps[0].step} is the nearest that is.`;
}

/**
 * @param {View} view
 * @param {Scope} scope
 * @param {Group[]} selected
 */
export function coverage(view, scope, selected) {
  const sentences = scope.heldOut ? ofHeldOut(view, scope.heldOut, selected) : ofTraining(view, scope, selected);
  return sentences.join(" ");
}

/**
 * @param {View} view
 * @param {HeldOut} heldOut
 * @param {Group[]} selected
 */
function ofHeldOut(view, heldOut, selected) {
  const all = questionCount(heldOut, "", "");
  const files = heldOut.versions.map((version) => `eval/${version}.msgpack`).join(" and ");
  const sentences = [
    `The report holds ${whole(heldOut.groups.length)} of the ${counted(all, "question")},`,
    `as answered ${heldOut.versions.map(when).join(" and ")}.`,
  ];
  if (view.search || view.filter || view.source) sentences.unshift(`Found: ${counted(selected.length, "question")}.`);
  if (heldOut.groups.length < all) sentences.push(`The menu counts them all, and the rest are in ${files}.`);
  if (heldOut.unpaired) sentences.push(`The first evaluation lacked ${counted(heldOut.unpaired, "other question")}.`);
  return sentences;
}

/**
 * @param {View} view
 * @param {Scope} scope
 * @param {Group[]} selected
 */
function ofTraining(view, { run, key, steps, groups }, selected) {
  if (!steps.length) return ["The run has not finished a step yet."];
  const held = answerCount(groups);
  const all = steps.reduce((sum, step) => sum + step.answers, 0);
  const heldPrompts = new Set(groups.map((group) => group.ticket)).size;
  const allPrompts = steps.length * run.promptsPerStep;
  const [whose, files] = key === ALL_STEPS ? ["these steps'", "episodes/"] : ["this step's", `episodes/${key}.msgpack`];
  const sentences = [
    `The report keeps ${whole(run.steps.length)} of the run's ${counted(run.stepCount, "step")},`,
    `and ${whole(held)} of ${whose} ${counted(all, "answer")},`,
    `to ${whole(heldPrompts)} of ${key === ALL_STEPS ? "their" : "its"} ${counted(allPrompts, "prompt")}.`,
  ];
  if (view.search || view.filter || view.source) {
    sentences.unshift(`Found: ${counted(answerCount(selected), "answer")}.`);
  }
  if (groups.some((group) => (group.size ?? 0) > group.episodes.length)) {
    sentences.push("Of a large group it keeps the answers with the strongest advantages.");
  }
  if (held < all) sentences.push(`The rest are in ${files}.`);
  return sentences;
}
