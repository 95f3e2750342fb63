"""The names in metrics.jsonl. Whatever writes or reads a metric takes its name from here.

docs/runs.md says what each one means. Users' scripts and stored runs depend on the names, so none may change. Those
of a named source come from `of_source`.

To add a metric:

1. Add its name to `Metric`.
2. Put its value in the row where the facts are at hand: in `paceline/metrics/figures.py` if it is about scored
   episodes, in `learner/update.py` if it is about the update, and in `paceline/driver/recorder.py` if it is a time.
   From there it reaches metrics.jsonl, TensorBoard and Weights & Biases with no more code.
3. Describe it in the table of metrics in docs/runs.md. A test fails until you do.
4. If the report should plot it, add it to `PLOTS` in `paceline/report/plots.py`.
"""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum


class Metric(StrEnum):
    """A member equals its string, so it also finds its value in a row that was read from a file."""

    # The scored episodes of a step.
    REWARD = "reward/mean"
    ZERO_VARIANCE = "reward/zero_variance"
    UNSCORED = "reward/unscored"
    REWARD_RETRIES = "reward/retries"
    REWARD_TIMEOUTS = "reward/timeouts"
    REWARD_ERRORS = "reward/errors"
    REDRAWS = "redraws"
    FIRST_DRAW_REWARD = "reward/first_draw"
    ENTROPY = "entropy"
    TEACHER_KL = "teacher_kl"
    MAX_LAG = "lag/max"
    GENERATED_TOKENS = "tokens/generated"
    TOKENS_PER_EPISODE = "tokens/per_episode"
    CUT_OFF = "cut_off"

    # Episodes with several turns.
    TURNS = "turns"
    OUT_OF_TURNS = "out_of_turns"
    CALL_FREQUENCY = "tools/call_frequency"
    FAILURE_FREQUENCY = "tools/failure_frequency"
    ENV_TIMEOUTS = "env/timeouts"
    ENV_RESTARTS = "env/restarts"
    ENV_FAULTS = "env/faults"

    # The learner's update.
    LOSS = "loss"
    GRAD_NORM = "grad_norm"
    UPDATE_SKIPPED = "update_skipped"
    CLIPPED = "clipped"
    LEARNING_RATE = "learning_rate"
    KL = "kl"
    POLICY_GAP = "policy_gap"
    CHECKED_GAP = "policy_gap/checked"
    CHECKED_TOKENS = "policy_gap/tokens"
    TRAINED_TOKENS = "tokens/trained"
    LEARNER_MEMORY = "memory/learner"
    EXPERTS_MAX_LOAD = "experts/max_load"
    EXPERTS_UNUSED = "experts/unused"
    EXPERTS_OVERRULED = "experts/overruled"

    # Where the time went, in seconds.
    STEP_TIME = "time/step"
    SAMPLE_TIME = "time/sample"
    SCORE_TIME = "time/score"
    SAMPLERS_BUSY_TIME = "time/samplers_busy"
    SLOTS_BUSY_TIME = "time/slots_busy"
    SLOT_WAIT_TIME = "time/slot_wait"
    TEACHER_TIME = "time/teacher"
    LEARN_TIME = "time/learn"
    OPTIMIZER_TIME = "time/optimizer"
    SYNC_TIME = "time/sync"
    SWAP_TIME = "time/swap"
    EVAL_TIME = "time/eval"

    # The hardware, and how well it was used.
    SAMPLERS = "samplers"
    SYNC_BYTES = "sync/bytes"
    CHIPS = "chips"
    LEARNER_CHIPS = "chips/learner"
    CHIP_TFLOPS = "chip_tflops"
    SAMPLE_FLOPS = "flops/sample"
    LEARN_FLOPS = "flops/learn"
    TEACHER_FLOPS = "flops/teacher"
    TEN_N_T_FLOPS = "flops/10nt"
    MFU = "mfu"
    LEARNER_MFU = "mfu/learner"

    # An evaluation. It also has the figures of its scored episodes, under the names that `in_evaluation` gives.
    EVAL_REWARD = "eval/reward"
    EVAL_ACCURACY = "eval/accuracy"
    EVAL_ACCURACY_LOW = "eval/accuracy_low"
    EVAL_ACCURACY_HIGH = "eval/accuracy_high"
    EVAL_MAJORITY = "eval/majority"
    EVAL_FORMAT_RATE = "eval/format_rate"
    EVAL_PROMPTS = "eval/prompts"
    EVAL_UNJUDGED = "eval/unjudged"


EVAL_PREFIX = "eval/"
PASS_AT_PREFIX = "eval/pass@"
"""In a name, k follows this prefix."""
REWARD_FUNCTION_PREFIX = "rewards/"
"""In a name, the name of a reward function follows this prefix."""
LOGGED_PREFIX = "logged/"
"""In a name, whatever a reward function passed to `log_metric` follows this prefix."""


def in_evaluation(name: str) -> str:
    """Returns the name that a figure of scored episodes has in an evaluation."""
    return EVAL_PREFIX + name.removesuffix("/mean")


def of_source(name: str, source: str) -> str:
    """Returns the name that a figure has for one named source, such as `eval/math/accuracy` or `reward/math/mean`."""
    family, _, rest = name.partition("/")
    return f"{family}/{source}/{rest}"


def can_name_a_source(source: str) -> bool:
    """Returns whether the figures of a source with this name can be told from those of a reward function.

    `eval/rewards/accuracy` is the mean of a function called accuracy, so no source may be called rewards.
    """
    return not any(f"{part}/" in (REWARD_FUNCTION_PREFIX, LOGGED_PREFIX) for part in source.split("/"))


def training_sources(names: Iterable[str]) -> list[str]:
    """Returns the named sources that have a reward curve among these names of metrics."""
    return _sources_with(Metric.REWARD, names)


def held_out_sets(names: Iterable[str]) -> list[str]:
    """Returns the named held-out sets that have figures among these names of metrics."""
    return _sources_with(Metric.EVAL_PROMPTS, names)


def separate_sets(row: Mapping[str, object]) -> list[str]:
    """Returns an evaluation's named sets, unless its only one is the whole evaluation and so has the same figures."""
    whole = row.get(Metric.EVAL_PROMPTS)
    return [name for name in held_out_sets(row) if row[of_source(Metric.EVAL_PROMPTS, name)] != whole]


def figures_of_set[T](row: Mapping[str, T], source: str) -> dict[str, T]:
    """Returns one held-out set's figures, under the names that a whole evaluation's have."""
    prefix = of_source(EVAL_PREFIX, source)
    return {EVAL_PREFIX + name.removeprefix(prefix): value for name, value in row.items() if name.startswith(prefix)}


def _sources_with(metric: Metric, names: Iterable[str]) -> list[str]:
    family, _, rest = metric.partition("/")
    matches = (re.fullmatch(f"{family}/(.+)/{rest}", name) for name in names)
    return sorted({match[1] for match in matches if match and can_name_a_source(match[1])})
