"""Shows how far the run is: with a bar on a terminal, and with one plain line for each step in a log."""

import logging
import sys
from collections import deque
from statistics import median

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bar

from paceline.metrics.figures import Metrics
from paceline.metrics.formatting import duration, figure
from policy.base.metric_names import (
    EVAL_PREFIX,
    PASS_AT_PREFIX,
    REWARD_FUNCTION_PREFIX,
    Metric,
    figures_of_set,
    in_evaluation,
    of_source,
    separate_sets,
    training_sources,
)

log = logging.getLogger("paceline")

RECENT_STEPS = 10
"""The time that is left is estimated from this many of the latest steps."""
SHOWN_SOURCES = 6
"""A step's line shows each source's reward, unless the run has more sources than this."""


class Progress:
    def __init__(self, start: int, steps: int) -> None:
        self._steps = steps
        self.done = start
        self.recent: deque[Metrics] = deque(maxlen=RECENT_STEPS)
        self.activity: str | None = "starting"
        self._status = "first step"
        self._sources: set[str] = set()
        self._on_terminal = sys.stdout.isatty()
        self._bar = Bar(
            SpinnerColumn(),
            BarColumn(bar_width=30),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(),
            disable=not self._on_terminal,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("starting", total=steps, completed=start)
        if self._on_terminal:
            self._bar.start()

    @property
    def left_s(self) -> float | None:
        """An estimate of the seconds that the remaining steps will take. It is None until a step has ended."""
        if not self.recent:
            return None
        step_s = median(row[Metric.STEP_TIME] or 0 for row in self.recent)
        return step_s * (self._steps - self.done)

    def show(self, activity: str | None) -> None:
        """Shows what the run is doing between steps, such as evaluating. None means that it is taking steps again."""
        self.activity = activity
        self._bar.update(self._task, description=activity or self._status)

    def step(self, step: int, row: Metrics) -> None:
        """Moves the bar to a finished step, and logs the step's line. On a terminal only the log file gets the line."""
        self.done = step
        self.recent.append(row)
        reward = f"reward {figure(row[Metric.REWARD], '.3f')}{self._rewards_by_source(row)}"
        signals = _signals(row, reward)
        left = f"{duration(self.left_s or 0)} left"
        self._status = f"{signals}  {left}"
        self._bar.update(self._task, completed=step, description=self._status)

        parts = [
            f"step {step}/{self._steps}",
            signals,
            f"length {figure(row[Metric.TOKENS_PER_EPISODE], '.1f')}",
            f"grad_norm {figure(row[Metric.GRAD_NORM], '.3g')}",
            f"policy_gap {figure(row[Metric.POLICY_GAP], '.1e')}",
            f"{figure(row[Metric.STEP_TIME], '.1f')} s",
        ]
        if Metric.TURNS in row:
            parts.insert(3, f"turns {figure(row[Metric.TURNS], '.1f')}")
        if mfu := row.get(Metric.MFU):
            parts.append(f"mfu {mfu:.1%}")
        parts.append(left)
        log.log(logging.DEBUG if self._on_terminal else logging.INFO, "  ".join(parts))

    def _rewards_by_source(self, row: Metrics) -> str:
        sources = training_sources(row)
        self._sources.update(sources)
        if not (sources and 1 < len(self._sources) <= SHOWN_SOURCES):
            return ""
        rewards = (f"{source} {figure(row[of_source(Metric.REWARD, source)], '.3f')}" for source in sources)
        return f" ({', '.join(rewards)})"

    def close(self) -> None:
        if self._on_terminal:
            self._bar.stop()


def _signals(row: Metrics, reward: str) -> str:
    """Returns the figures that a step learns from: its reward, its distance from the teacher, or both."""
    if Metric.TEACHER_KL not in row:
        return reward
    distance = f"teacher_kl {figure(row[Metric.TEACHER_KL], '.3f')}"
    return distance if row[Metric.REWARD] is None else f"{reward}  {distance}"


def evaluation_line(row: Metrics) -> str:
    """Returns the line that sums up an evaluation. With several held-out sets, a line for each one follows."""
    lines = [_figures_line(row)]
    lines += [f"  {name}: {_figures_line(figures_of_set(row, name))}" for name in separate_sets(row)]
    return "\n".join(lines)


def _figures_line(row: Metrics) -> str:

    def labelled(name: str) -> str:
        label = name.removeprefix(EVAL_PREFIX).removeprefix(REWARD_FUNCTION_PREFIX)
        return f"{label} {figure(row[name], '.3f')}"

    parts = []
    if Metric.EVAL_ACCURACY in row:
        low, high = figure(row[Metric.EVAL_ACCURACY_LOW], ".3f"), figure(row[Metric.EVAL_ACCURACY_HIGH], ".3f")
        parts.append(f"{labelled(Metric.EVAL_ACCURACY)} (95%: {low} to {high})")
    parts += [labelled(name) for name in row if name.startswith(PASS_AT_PREFIX)]
    if Metric.EVAL_MAJORITY in row:
        parts.append(labelled(Metric.EVAL_MAJORITY))
    parts.append(labelled(Metric.EVAL_REWARD))
    functions = [name for name in row if name.startswith(in_evaluation(REWARD_FUNCTION_PREFIX))]
    if len(functions) > 1:
        parts += map(labelled, functions)
    # A task without a format reward may ask for no format at all, and a rate of 0 would look like a fault.
    if any(name.startswith(in_evaluation(f"{REWARD_FUNCTION_PREFIX}format")) for name in functions):
        parts.append(labelled(Metric.EVAL_FORMAT_RATE))
    parts.append(f"on {row[Metric.EVAL_PROMPTS]} held-out prompts")
    if Metric.EVAL_UNJUDGED in row:
        parts.append(f"({row[Metric.EVAL_UNJUDGED]} left out of the accuracy, since no correctness reward applies)")
    return "  ".join(parts)
