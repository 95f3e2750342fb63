// Draws the section of answers for a view.
import { go } from "report/address.js";
import { drawColourLegend, drawGroup } from "report/cards.js";
import { fillControls } from "report/controls.js";
import { answerCount, coverage, substitution } from "report/coverage.js";
import { add, byId } from "report/dom.js";
import { ALL_STEPS, applicable, patternOf, scopeOf, selectedGroups } from "report/selection.js";
import { whole } from "report/words.js";
/** @import { Highlights } from "report/cards.js" */
/** @import { Scope } from "report/selection.js" */

/** Thousands of answers may match, and drawing them all at each letter of a search would be slow. */
const GROUPS_AT_A_TIME = 40;

/** @param {View} asked */
export function drawAnswers(asked) {
  const scope = scopeOf(asked);
  const view = applicable(asked, scope);
  const groups = selectedGroups(view, scope);
  const pattern = patternOf(view);
  fillControls(view, scope);
  drawColourLegend(byId("colours"), scope);
  byId("substitution").textContent = substitution(view, scope);
  byId("count").textContent = coverage(view, scope, groups);
  byId("by-step").replaceChildren();
  if (scope.key === ALL_STEPS && (view.search || view.filter)) drawCountsByStep(scope, groups);
  byId("groups").replaceChildren();
  drawMore(groups, { questions: view.within ? pattern : null, answers: view.within ? null : pattern });
}

/**
 * Shows how many answers were found in each step, which tells when the model took up a habit.
 * @param {Scope} scope
 * @param {Group[]} groups
 */
function drawCountsByStep({ steps }, groups) {
  for (const { step, groups: all } of steps) {
    const found = answerCount(groups.filter((group) => group.step === step));
    if (!found) continue;
    const button = add(byId("by-step"), "button", "", `Step ${step}: ${found} of ${answerCount(all)}`);
    button.style.setProperty("--share", `${100 * found / answerCount(all)}%`);
    button.addEventListener("click", () => go({ step: String(step) }));
  }
}

/**
 * Draws the first of the groups, and a button for the rest. Returns the cards that it drew.
 * @param {Group[]} groups
 * @param {Highlights} highlights
 */
function drawMore(groups, highlights) {
  const rest = groups.slice(GROUPS_AT_A_TIME);
  const cards = groups.slice(0, GROUPS_AT_A_TIME).map((group) => drawGroup(byId("groups"), group, highlights));
  for (const card of cards) card.querySelectorAll("pre").forEach(scrollToFirstMatch);
  if (rest.length) {
    const button = add(byId("groups"), "button", "more", `Show more (${whole(rest.length)} left)`);
    button.addEventListener("click", () => {
      button.remove();
      const [first] = drawMore(rest, highlights);
      first.tabIndex = -1;
      first.focus({ preventScroll: true });
    });
  }
  return cards;
}

/** @param {HTMLElement} block A long text scrolls within its block, where a match could be out of sight. */
function scrollToFirstMatch(block) {
  const match = block.querySelector("mark");
  if (match) block.scrollTop = match.offsetTop - block.clientHeight / 2;
}
