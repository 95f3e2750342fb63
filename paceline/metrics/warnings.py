"""Reads a run's metrics, row by row, and warns of the ways in which RL fails quietly.

The log and the report both take their warnings from here, so they always agree.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import Any, NamedTuple

from policy.base.metric_names import (
    Metric,
    figures_of_set,
    in_evaluation,
    of_source,
    separate_sets,
    training_sources,
)

type Row = dict[str, Any]
type Rows = Sequence[Row]

FEW_STEPS = 3
"""The fewest steps that are ever judged together. It is also how many steps stand for the start of a run."""
MOSTLY_CUT_OFF = 0.5
"""A step's answers count as mostly cut off if more than this share of them are."""
MOSTLY_FAILING = 0.9
"""A tool counts as broken if more than this share of the calls give an error."""
COLLAPSED_ENTROPY = 0.05
COLLAPSE_FACTOR = 10
"""Entropy has collapsed if it is under `COLLAPSED_ENTROPY` nats a token, and has fallen by more than this factor."""
IDLE_SHARE = 0.1
"""A role counts as idle if it works for less than this share of a step."""
SHORTEST_IDLE_STEP_S = 1
"""No role counts as idle in steps that are shorter than this."""
SOURCE_STEPS = 20
"""One source teaches nothing if its groups had no variance in this many of its steps. A step may have only one."""


class Check(NamedTuple):
    """A test of the latest steps for one kind of trouble."""

    find: Callable[[Rows, Rows], str | None]
    """Takes the rows of the run's first steps and of its latest, and returns a warning or None."""
    window: int
    """The number of latest steps over which the trouble must last."""


class RunWarnings:
    def __init__(self, steps: int) -> None:
        """`steps` is the run's length. A run too short for a check's window is judged on the steps that it had."""
        self._longest_window = max(FEW_STEPS, steps)
        self._steps: list[Row] = []
        self._best: dict[str | None, tuple[Row, int]] = {}
        """The best evaluation so far and the number of steps before it, for each held-out set and, under None, all."""
        self._steps_without_variance: dict[str, int] = defaultdict(int)
        """For each source, the number of its latest steps in which none of its groups had any variance."""
        self.found: dict[str, str] = {}
        """The warnings so far, by their kind. Each kind is given only once."""

    def add(self, step: int, row: Row) -> list[str]:
        """Takes the next row, and returns the new warnings. A step and its evaluation may come in one row or in two."""
        seen: dict[str, str | None] = {}
        is_training_step = Metric.ZERO_VARIANCE in row
        if is_training_step:
            self._steps.append(row)
            for kind, check in CHECKS.items():
                window = min(check.window, self._longest_window)
                if len(self._steps) >= window:
                    seen[kind] = check.find(self._steps[:FEW_STEPS], self._steps[-window:])
            seen["idle source"] = self._idle_source(row)
        seen["timeouts"] = _timeouts(row)
        seen["slow calls"] = _slow_calls(row)
        evaluations: dict[str | None, Row] = {None: row}
        evaluations |= {name: figures_of_set(row, name) for name in separate_sets(row)}
        for name, evaluation in evaluations.items():
            if evaluation.get(Metric.EVAL_ACCURACY) is not None:
                kind = "worse set" if name else "gamed reward"
                seen[kind] = self._fallen_accuracy(evaluation, name) or seen.get(kind)
        new = {kind: f"At step {step}: {text}" for kind, text in seen.items() if text and kind not in self.found}
        self.found |= new
        return list(new.values())

    def _fallen_accuracy(self, evaluation: Row, held_out_set: str | None) -> str | None:
        """Warns if the reward has risen since the best evaluation so far, while held-out accuracy has fallen."""
        accuracy = evaluation[Metric.EVAL_ACCURACY]
        best, steps_before_best = self._best.get(held_out_set, (evaluation, 0))
        if accuracy >= best[Metric.EVAL_ACCURACY]:
            self._best[held_out_set] = evaluation, len(self._steps)
            return None
        since_best = self._steps[max(0, steps_before_best - 1) :]
        reward_then = _mean(since_best[:FEW_STEPS], Metric.REWARD)
        reward_now = _mean(self._steps[-FEW_STEPS:], Metric.REWARD)
        if not (reward_now > reward_then and _is_clearly_worse(evaluation, best)):
            return None
        rose = f"the reward rose from {reward_then:.2f} to {reward_now:.2f}"
        fell = f"fell from {best[Metric.EVAL_ACCURACY]:.2f} to {accuracy:.2f}"
        if held_out_set:
            return (
                f"{rose} while the accuracy on {held_out_set} {fell}. The model may be giving up that task for "
                "another, or gaming a reward. Read its answers, and change data.weights or raise rl.kl_weight."
            )
        return (
            f"{rose} while held-out accuracy {fell}. The model is probably gaming a reward. Read its answers, and "
            "mend rewards.functions or rewards.weights, or raise rl.kl_weight."
        )

    def _idle_source(self, row: Row) -> str | None:
        """Warns of a source that teaches nothing, which the others would hide in the whole step's figures."""
        counts = self._steps_without_variance
        for source in training_sources(row):
            has_variance = row.get(of_source(Metric.ZERO_VARIANCE, source), 0) < 1
            counts[source] = 0 if has_variance else counts[source] + 1
        idle = [source for source, steps in counts.items() if steps >= SOURCE_STEPS]
        if not idle or all(counts.values()) or _has_teacher(row):
            return None
        return (
            f"no group of {idle[0]} had any reward variance in its last {counts[idle[0]]} steps, so that source "
            "teaches nothing. It may be too hard or too easy, or its rewards may give None or not find the answer: "
            "try them with `paceline score`. Or lower its share in data.weights."
        )


def _is_clearly_worse(evaluation: Row, best: Row) -> bool:
    """Returns whether each accuracy lies outside the other's interval, which chance alone seldom causes."""
    return (
        evaluation[Metric.EVAL_ACCURACY] < best[Metric.EVAL_ACCURACY_LOW]
        and evaluation[Metric.EVAL_ACCURACY_HIGH] < best[Metric.EVAL_ACCURACY]
    )


def _has_teacher(row: Row) -> bool:
    """With a teacher, every answer has something to teach, whatever its reward is."""
    return Metric.TEACHER_KL in row


def _nothing_scored(first: Rows, latest: Rows) -> str | None:
    if _has_teacher(latest[-1]) or any(row.get(Metric.REWARD) is not None for row in latest):
        return None
    return (
        "nothing was scored: the rewards gave None or NaN for every answer, so there was nothing to learn from. "
        "Try them with `paceline score`."
    )


def _skipped_updates(first: Rows, latest: Rows) -> str | None:
    if not all(row.get(Metric.UPDATE_SKIPPED) for row in latest):
        return None
    return (
        f"updates were skipped in {len(latest)} steps in a row, because their gradients were not finite. The run is "
        "probably diverging. Lower optimizer.learning_rate."
    )


def _no_variance(first: Rows, latest: Rows) -> str | None:
    if _has_teacher(latest[-1]):
        return None
    if any(row[Metric.ZERO_VARIANCE] < 1 for row in latest) or _nothing_scored(first, latest):
        return None
    return (
        f"no group had any reward variance for {len(latest)} steps, so there was nothing to learn from. The task may "
        "be too hard or too easy, or the reward may not find the answer: try it with `paceline score`. Raise "
        "rl.group_size, rl.max_draws or rollout.max_new_tokens."
    )


def _cut_off(first: Rows, latest: Rows) -> str | None:
    if any(row[Metric.CUT_OFF] <= MOSTLY_CUT_OFF for row in latest):
        return None
    return (
        f"most answers ({_mean(latest, Metric.CUT_OFF):.0%}) were cut off for {len(latest)} steps, and are scored "
        "unfinished. Raise rollout.max_new_tokens, or add the length_penalty reward."
    )


def _out_of_turns(first: Rows, latest: Rows) -> str | None:
    if any(row.get(Metric.OUT_OF_TURNS, 0) <= MOSTLY_CUT_OFF for row in latest):
        return None
    return (
        f"most episodes ({_mean(latest, Metric.OUT_OF_TURNS):.0%}) ran out of turns for {len(latest)} steps, and are "
        "scored unfinished. Raise env.max_turns."
    )


def _no_calls(first: Rows, latest: Rows) -> str | None:
    if any(row.get(Metric.CALL_FREQUENCY) != 0 for row in latest):
        return None
    return (
        f"no tool was called for {len(latest)} steps. Read the answers in the report: the model may write its calls "
        "in a form that is not read. Show it a call in the prompt, and check env.call_format."
    )


def _failing_calls(first: Rows, latest: Rows) -> str | None:
    if any(row.get(Metric.FAILURE_FREQUENCY, 0) <= MOSTLY_FAILING for row in latest):
        return None
    return (
        f"{_mean(latest, Metric.FAILURE_FREQUENCY):.0%} of the tool calls gave an error for {len(latest)} steps. The "
        "model reads each error and goes on, so a broken tool stops nothing. Read the results in the report."
    )


def _collapsed_entropy(first: Rows, latest: Rows) -> str | None:
    then, now = _mean(first, Metric.ENTROPY), _mean(latest, Metric.ENTROPY)
    if now >= min(COLLAPSED_ENTROPY, then / COLLAPSE_FACTOR):
        return None
    # A student that comes closer to a confident teacher is meant to lose its entropy.
    if _mean(latest, Metric.TEACHER_KL) < _mean(first, Metric.TEACHER_KL):
        return None
    sign = f"entropy has collapsed from {then:.2f} to {now:.3f} nats a token, so a group's answers are nearly alike."
    remedy = "optimizer.learning_rate, or raise rl.kl_weight or rollout.temperature."
    reward_then, reward_now = _mean(first, Metric.REWARD), _mean(latest, Metric.REWARD)
    if reward_now > reward_then:
        return (
            f"{sign} The reward has risen from {reward_then:.2f} to {reward_now:.2f}. If that is near its best, the "
            f"model has mastered these prompts. If not, lower {remedy}"
        )
    return f"{sign} The steps are probably too large. Lower {remedy}"


def _timeouts(row: Row) -> str | None:
    count = row.get(Metric.REWARD_TIMEOUTS, 0) + row.get(in_evaluation(Metric.REWARD_TIMEOUTS), 0)
    if not count:
        return None
    return (
        f"{count} of the reward calls timed out, and left their episodes unscored. A judge may be overloaded. "
        "Raise rewards.timeout_s, or lower rewards.max_concurrency."
    )


def _slow_calls(row: Row) -> str | None:
    count = row.get(Metric.ENV_TIMEOUTS, 0) + row.get(in_evaluation(Metric.ENV_TIMEOUTS), 0)
    if not count:
        return None
    return (
        f"{count} of the episodes ended at a call that was still computing at env.timeout_s, and are scored as they "
        "stood. If the calls were reasonable, raise env.timeout_s or cluster.environments."
    )


def _idle_role(first: Rows, latest: Rows) -> str | None:
    def typical_s(name: Metric) -> float:
        # This takes the median, since one stall, as when a sampler is replaced, says nothing about the layout.
        return median(row.get(name, 0) for row in latest)

    step_s = typical_s(Metric.STEP_TIME)
    if step_s < SHORTEST_IDLE_STEP_S:
        return None
    is_fused = Metric.SAMPLERS_BUSY_TIME not in latest[-1]

    learner_busy_s = typical_s(Metric.LEARN_TIME)
    if is_fused:
        # The learner's chips also do the sampling.
        learner_busy_s += typical_s(Metric.SAMPLE_TIME)
    if learner_busy_s < IDLE_SHARE * step_s:
        idles = f"the learner idles {1 - learner_busy_s / step_s:.0%} of the time"
        if typical_s(Metric.TEACHER_TIME) > max(typical_s(Metric.SAMPLE_TIME), typical_s(Metric.SCORE_TIME)):
            return f"{idles}, waiting for the teacher. Raise cluster.teacher_chips."
        if typical_s(Metric.SCORE_TIME) > typical_s(Metric.SAMPLE_TIME):
            return f"{idles}, waiting for the rewards. Raise cluster.scorers."
        if Metric.TURNS in latest[-1]:
            return f"{idles}, waiting for episodes. Raise cluster.samplers, or rl.max_lag if the tools are slow."
        return f"{idles}, waiting for the samplers. Raise cluster.samplers, or give it fewer chips."

    samplers_busy_s = typical_s(Metric.SAMPLERS_BUSY_TIME)
    if not is_fused and samplers_busy_s < IDLE_SHARE * step_s:
        idle = 1 - samplers_busy_s / step_s
        idles = f"the samplers idle {idle:.0%} of the time, waiting for the learner or the rewards"
        if typical_s(Metric.TEACHER_TIME) > max(typical_s(Metric.LEARN_TIME), typical_s(Metric.SCORE_TIME)):
            return f"the samplers idle {idle:.0%} of the time, waiting for the teacher. Raise cluster.teacher_chips."
        if typical_s(Metric.SAMPLERS) > 1:
            return f"{idles}. Lower cluster.samplers, and raise cluster.learner_chips or cluster.scorers."
        return f"{idles}. Raise cluster.learner_chips or cluster.scorers."
    return None


CHECKS = {
    "nothing scored": Check(_nothing_scored, window=1),
    "skipped updates": Check(_skipped_updates, window=2),
    "no variance": Check(_no_variance, window=5),
    "cut off": Check(_cut_off, window=10),
    "out of turns": Check(_out_of_turns, window=10),
    "no calls": Check(_no_calls, window=FEW_STEPS),
    "failing calls": Check(_failing_calls, window=FEW_STEPS),
    "collapsed entropy": Check(_collapsed_entropy, window=FEW_STEPS),
    "idle role": Check(_idle_role, window=5),
}


def _mean(rows: Rows, name: Metric) -> float:
    """Returns a metric's mean over the rows that have it, or 0 if none has."""
    values = [row[name] for row in rows if row.get(name) is not None]
    return fmean(values) if values else 0.0
