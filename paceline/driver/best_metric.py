"""Checks at the start that `checkpoint.best` names a score which this run will measure."""

import logging
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches

from paceline.metrics.accuracy import pass_at_sizes
from paceline.settings.config import Config
from paceline.settings.messages import one_line
from policy.base.errors import PacelineError
from policy.base.metric_names import (
    EVAL_PREFIX,
    LOGGED_PREFIX,
    PASS_AT_PREFIX,
    REWARD_FUNCTION_PREFIX,
    Metric,
    in_evaluation,
    of_source,
)
from rollout.data.prompts import Prompts

log = logging.getLogger("paceline")

OF_ACCURACY = Metric.EVAL_ACCURACY, Metric.EVAL_ACCURACY_LOW, Metric.EVAL_ACCURACY_HIGH
MOST_LISTED = 12


def check_best_metric(config: Config, prompts: Mapping[str, Prompts], of_environments: Sequence[str]) -> None:
    """`prompts` are by setting. `of_environments` are the names of the rewards that the environment role gives."""
    metric = config.checkpoint.best
    if not metric:
        return
    held_out = prompts.get("data.eval")
    if metric.startswith(EVAL_PREFIX) and not held_out:
        raise PacelineError(
            one_line(f"checkpoint.best={metric} needs evaluations. Set data.eval, and leave eval.prompts above 0.")
        )

    functions = list(dict.fromkeys([*config.rewards.names, *of_environments]))
    scores = _of_steps(config, functions, prompts["data.train"])
    # What a reward function will log is known only once it runs.
    logged = [LOGGED_PREFIX]
    if held_out:
        scores = _of_evaluations(config, functions, held_out) + scores
        logged.append(in_evaluation(LOGGED_PREFIX))
        logged += [of_source(in_evaluation(LOGGED_PREFIX), source) for source in held_out.names]
    if metric not in scores and not metric.startswith(tuple(logged)):
        raise PacelineError(
            one_line(f"checkpoint.best={metric} is not a score that this run measures. {_advice(metric, scores)}")
        )

    if not metric.startswith(EVAL_PREFIX) and config.rl.max_lag:
        raise PacelineError(
            f"checkpoint.best={metric} describes no single version at rl.max_lag={config.rl.max_lag}, since a step's "
            "answers come from several older ones. Name an evaluation's score, such as eval/reward, or set "
            "rl.max_lag=0."
        )
    if metric.startswith(EVAL_PREFIX) and not config.eval.every:
        log.warning(f"checkpoint.best={metric} will compare only the first and the last version. Set eval.every too.")


def _of_steps(config: Config, functions: Sequence[str], train: Prompts) -> list[str]:
    functions = _applied(config, functions, train.counts)
    if not functions:
        return []
    scores = [Metric.REWARD.value, *(of_source(Metric.REWARD, source) for source in train.names)]
    if config.max_draws > 1:
        scores.append(Metric.FIRST_DRAW_REWARD)
    return scores + [REWARD_FUNCTION_PREFIX + function for function in functions]


def _of_evaluations(config: Config, functions: Sequence[str], held_out: Prompts) -> list[str]:
    """Returns the scores of all the prompts together, and then those of each named set."""
    scores = _of_held_out(config, functions, held_out.counts)
    for source in held_out.names:
        scores += [of_source(name, source) for name in _of_held_out(config, functions, [source])]
    return scores


def _of_held_out(config: Config, functions: Sequence[str], sources: Collection[str | None]) -> list[str]:
    scores: list[str] = []
    if _applied(config, config.rewards.correctness_names, sources):
        scores += OF_ACCURACY
        if config.eval.samples > 1:
            scores += [*(f"{PASS_AT_PREFIX}{k}" for k in pass_at_sizes(config.eval.samples)), Metric.EVAL_MAJORITY]
    if functions := _applied(config, functions, sources):
        scores += [Metric.EVAL_REWARD, *(in_evaluation(REWARD_FUNCTION_PREFIX + function) for function in functions)]
    return [*scores, Metric.EVAL_FORMAT_RATE]


def _applied(config: Config, functions: Sequence[str], sources: Collection[str | None]) -> list[str]:
    """Returns the functions that score any of these sources."""
    return [name for name in functions if any(config.rewards.applies(name, source) for source in sources)]


def _advice(metric: str, scores: Sequence[str]) -> str:
    # The advice is the same for one named set's figure as for the whole evaluation's.
    evaluation, _, figure = metric.rpartition("/")
    is_measured = f"{evaluation}/{Metric.EVAL_FORMAT_RATE.removeprefix(EVAL_PREFIX)}" in scores
    name = EVAL_PREFIX + figure
    if is_measured and name in OF_ACCURACY:
        return f"Set rewards.correctness to the reward that says which answers are right, or use {evaluation}/reward."
    if is_measured and (name == Metric.EVAL_MAJORITY or name.startswith(PASS_AT_PREFIX)):
        return "It needs an accuracy and eval.samples above 1, and a k that is eval.samples or a smaller power of two."
    # A real metric, such as the loss, is no slip of the pen. It is refused because higher is not better.
    near = [] if metric in Metric else get_close_matches(metric, scores, n=1)
    if near:
        return f"Did you mean {near[0]}?"
    return f"The best version is the one with the highest value. Name one such as: {', '.join(scores[:MOST_LISTED])}."
