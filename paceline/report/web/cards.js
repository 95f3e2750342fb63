// Draws a question with its answers, and the legend of their colours. Every colour comes with a sign and a word.
import { go } from "report/address.js";
import { add, addText } from "report/dom.js";
import { capitalised, counted, figure, when } from "report/words.js";
/** @import { Scope } from "report/selection.js" */

/** @typedef {{ questions: RegExp | null, answers: RegExp | null }} Highlights */

const BADGES = { right: "✓ right", wrong: "✗ wrong", up: "▲ pushed up", down: "▼ pushed down" };
/** @type {Record<string, string>} */
const ENDINGS = {
  length: "cut off",
  turns: "out of turns",
  timeout: "its call timed out",
  fault: "the environment failed",
};

/**
 * @param {Element} parent
 * @param {keyof BADGES} kind
 */
function addBadge(parent, kind) {
  add(parent, "span", `badge ${kind}`, BADGES[kind]);
}

/**
 * @param {Element} parent
 * @param {Scope} scope
 */
export function drawColourLegend(parent, { run, heldOut }) {
  /** @type {(kind: keyof BADGES, meaning: string) => void} */
  const explain = (kind, meaning) => {
    const item = add(parent, "li");
    addBadge(item, kind);
    item.append(meaning);
  };
  parent.replaceChildren();
  if (run.judges.length) {
    explain("right", `${run.judges.join(" or ")} gave it 1`);
    explain("wrong", "any other score");
  }
  if (!heldOut) {
    explain("up", "its advantage is above 0");
    explain("down", "below 0");
  }
}

/**
 * @param {Element} parent
 * @param {Group} group
 * @param {Highlights} highlights
 */
export function drawGroup(parent, group, highlights) {
  const card = add(parent, "article", "group");
  const tags = add(card, "p", "tags");
  if (group.outcome) add(tags, "b", "outcome", capitalised(group.outcome));
  if (group.step !== undefined) {
    const button = add(tags, "button", "link", `Step ${group.step}`);
    button.title = "Show all of this step's answers";
    button.addEventListener("click", () => go({ step: String(group.step), filter: "", sort: "", search: "" }));
  }
  if (group.source) add(tags, "span", "source", group.source);
  addText(card, "question", group.question, highlights.questions);
  if (group.answer !== null) {
    const gold = add(card, "div", "gold");
    add(gold, "b", "", "Gold answer");
    addText(gold, "", group.answer, null);
  }
  if (group.prompt !== null) {
    const details = add(card, "details");
    add(details, "summary", "", "The whole prompt, as the model read it");
    addText(details, "prompt", group.prompt, null);
  }
  const answers = add(card, "div", "answers");
  for (const episode of group.episodes) drawEpisode(answers, episode, group, highlights.answers);
  return card;
}

/**
 * @param {Element} parent
 * @param {Episode} episode
 * @param {Group} group
 * @param {RegExp | null} pattern
 */
function drawEpisode(parent, episode, group, pattern) {
  const verdict = episode.isRight === null ? null : episode.isRight ? "right" : "wrong";
  const push = !episode.advantage ? null : episode.advantage > 0 ? "up" : "down";
  const card = add(parent, "div", `answer ${(group.outcome ? verdict : push) ?? ""}`);
  const heading = add(card, "p", "heading");
  if (group.outcome) add(heading, "b", "", capitalised(when(episode.version)));
  add(heading, "b", "reward", episode.reward === null ? "no reward" : `reward ${figure(episode.reward)}`);
  if (verdict) addBadge(heading, verdict);
  if (push) addBadge(heading, push);
  add(card, "p", "facts", factsOf(episode, group).join(" · "));
  if (!episode.parts) addText(card, "text", episode.text, pattern);
  for (const { kind, label, text } of episode.parts ?? []) {
    const part = add(card, "div", `part ${kind}`);
    addText(part, "speaker", label, pattern);
    addText(part, "text", text, pattern);
  }
}

/**
 * @param {Episode} episode
 * @param {Group} group
 */
function factsOf(episode, { step }) {
  const facts = [];
  if (episode.samples) {
    const right = episode.isRight === null ? "" : `, of which ${episode.rightSamples} right`;
    facts.push(`one of ${episode.samples} answers${right}`);
  }
  if (episode.advantage !== null) facts.push(`advantage ${figure(episode.advantage)}`);
  const rewards = Object.entries(episode.rewards);
  const scores = rewards.filter(([, value]) => value !== null).map(([name, value]) => `${name} ${figure(value)}`);
  if (rewards.length > 1 || rewards.some(([, value]) => value !== episode.reward)) facts.push(...scores);
  facts.push(...(episode.failed ?? []).map((name) => `${name} failed`));
  if (episode.teacherKl !== undefined) facts.push(`KL from the teacher ${figure(episode.teacherKl)}`);
  const lag = step === undefined || episode.version === null ? 0 : step - 1 - episode.version;
  if (lag > 0) facts.push(`lag ${lag}`);
  const ending = ENDINGS[episode.finish];
  facts.push(counted(episode.tokens, "token") + (ending ? `, ${ending}` : ""));
  return facts;
}
