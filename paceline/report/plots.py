"""Chooses the report's plots of lines. To plot another metric, add it to `PLOTS`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any, Literal

from paceline.report.series import Rows, learns_only_from_teacher, metric_names, points_of
from policy.base.metric_names import (
    EVAL_PREFIX,
    LOGGED_PREFIX,
    REWARD_FUNCTION_PREFIX,
    Metric,
    held_out_sets,
    of_source,
    training_sources,
)

STYLES = 7
"""The number of lines that a plot can tell apart. `web/styles.js` has a colour and a dash for each."""
MOST_POINTS = 1000
"""The most points of one metric, over all runs together. A longer run shows the means of neighbouring steps."""
MOST_NAMES = 2 * STYLES
"""The most sources, held-out sets, reward functions or logged metrics that are plotted."""


@dataclass(frozen=True)
class Plot:
    section: Literal["learning", "health", "speed"]
    title: str
    lines: Mapping[str, str]
    """The label of each metric in the plot, by the metric's name. The label is empty if the title says it all."""
    note: str = ""


REWARD = Plot("learning", "Reward", {Metric.REWARD: "", Metric.FIRST_DRAW_REWARD: "first draws"})
ACCURACY_TITLE = "Held-out accuracy, with its 95% interval"
PLOTS = [
    Plot("learning", "KL from the teacher", {Metric.TEACHER_KL: ""}),
    Plot("health", "Answer length, in tokens", {Metric.TOKENS_PER_EPISODE: ""}),
    Plot("health", "Share of answers cut off", {Metric.CUT_OFF: ""}),
    Plot("health", "Share of groups whose rewards are all equal", {Metric.ZERO_VARIANCE: ""}),
    Plot("health", "Turns and tool calls in an episode", {Metric.TURNS: "turns", Metric.CALL_FREQUENCY: "tool calls"}),
    Plot("health", "Share of tool calls that gave an error", {Metric.FAILURE_FREQUENCY: ""}),
    Plot(
        "health",
        "Episodes that the environment failed or timed out",
        {Metric.ENV_RESTARTS: "begun again", Metric.ENV_FAULTS: "left out", Metric.ENV_TIMEOUTS: "timed out"},
    ),
    Plot("health", "Entropy, in nats a token", {Metric.ENTROPY: ""}),
    Plot("health", "KL from the starting model", {Metric.KL: ""}),
    Plot(
        "health",
        "policy_gap, sampler against learner",
        {Metric.POLICY_GAP: "newest weights", Metric.CHECKED_GAP: "same weights"},
    ),
    Plot("health", "Gradient norm, before clipping", {Metric.GRAD_NORM: ""}),
    Plot("speed", "Largest lag, in versions", {Metric.MAX_LAG: ""}),
    Plot("speed", "Samplers", {Metric.SAMPLERS: ""}),
    Plot("speed", "Seconds that a sampler stood still for new weights", {Metric.SWAP_TIME: ""}),
    Plot("speed", "Bytes of weights that a sampler fetched", {Metric.SYNC_BYTES: ""}),
    Plot("speed", "Model FLOPs utilisation", {Metric.MFU: "all chips", Metric.LEARNER_MFU: "learner"}),
]
"""A plot is left out if no run has any of its metrics."""
USUAL_VALUES: dict[str, float] = {Metric.MAX_LAG: 0, Metric.SAMPLERS: 1, Metric.SYNC_BYTES: 0}
"""A metric is left out if it has this value in every step of every run."""


def line_plots(runs: Mapping[str, Rows]) -> list[dict[str, Any]]:
    """Returns the plots in the form that the page reads. `runs` has the rows of metrics of each run, by its label."""
    names = _names_worth_plotting([row for rows in runs.values() for row in rows])
    if all(map(learns_only_from_teacher, runs.values())):
        names -= _sums_of_rewards(names)
    plots: list[dict[str, Any]] = []
    for plot in [REWARD, *_plots_of_own_names(names), *PLOTS]:
        present = [name for name in plot.lines if name in names]
        if len(runs) == 1:
            plots += _plots_of_one_run(plot, present, *runs.values())
        else:
            plots += [_plot_of_runs(plot, name, runs) for name in present]
    return plots


def _names_worth_plotting(rows: Rows) -> set[str]:
    return {
        name for name in metric_names(rows) if any(row.get(name) not in (None, USUAL_VALUES.get(name)) for row in rows)
    }


def _sums_of_rewards(names: set[str]) -> set[str]:
    """Returns the metrics that depend on the weighted sum of the reward functions."""
    of_sources = {of_source(Metric.REWARD, name) for name in training_sources(names)}
    of_sets = {of_source(Metric.EVAL_REWARD, name) for name in held_out_sets(names)}
    return {Metric.REWARD, Metric.EVAL_REWARD, Metric.ZERO_VARIANCE, *of_sources, *of_sets}


def _plots_of_own_names(names: set[str]) -> Iterator[Plot]:
    """Yields the plots that depend on what the runs call their held-out sets, sources, rewards and logged metrics."""
    sets, sources = held_out_sets(names), training_sources(names)
    functions, logged = _after(REWARD_FUNCTION_PREFIX, names), _after(LOGGED_PREFIX, names)

    def of_sets(metric: Metric) -> dict[str, str]:
        # Several sets are never pooled into one line, which would hide that one of them got worse.
        if len(sets) < 2:
            return {metric: ""}
        return {of_source(metric, name): name for name in sets}

    yield _bounded(ACCURACY_TITLE, of_sets(Metric.EVAL_ACCURACY))
    if len(sources) > 1:
        yield _bounded("Reward of each source", {of_source(Metric.REWARD, name): name for name in sources})
    if len(functions) > 1 or Metric.REWARD not in names:
        yield _bounded("Each reward function", {REWARD_FUNCTION_PREFIX + name: name for name in functions})
    yield _bounded("Held-out reward", of_sets(Metric.EVAL_REWARD))
    # Logged metrics have no scale in common, so each gets a plot.
    for name in logged[:MOST_NAMES]:
        yield Plot("health", LOGGED_PREFIX + name, {LOGGED_PREFIX + name: ""}, _left_out(len(logged)))


def _after(prefix: str, names: set[str]) -> list[str]:
    return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))


def _bounded(title: str, lines: dict[str, str]) -> Plot:
    return Plot("learning", title, dict(list(lines.items())[:MOST_NAMES]), _left_out(len(lines)))


def _left_out(count: int) -> str:
    return f"The first {MOST_NAMES} of {count:,} are plotted. metrics.jsonl has them all." if count > MOST_NAMES else ""


def _plots_of_one_run(plot: Plot, names: Sequence[str], rows: Rows) -> Iterator[dict[str, Any]]:
    """Yields a plot with a line for each metric, or several if there are more metrics than styles."""
    for some in batched(names, STYLES):
        series = [
            _line(rows, name, MOST_POINTS) | {"label": plot.lines[name] or name, "style": style, "run": 0}
            for style, name in enumerate(some)
        ]
        has_legend = any(plot.lines[name] for name in some)
        yield _described(plot, some[0]) | {"title": plot.title, "series": series, "hasLegend": has_legend}


def _plot_of_runs(plot: Plot, name: str, runs: Mapping[str, Rows]) -> dict[str, Any]:
    """Returns a plot of one metric, with a line for each run. A run has the same style in every plot."""
    lines = [
        _line(rows, name, MOST_POINTS // len(runs)) | {"label": label, "style": index, "run": index}
        for index, (label, rows) in enumerate(runs.items())
    ]
    title = f"{plot.title}: {plot.lines[name]}" if plot.lines[name] else plot.title
    return _described(plot, name) | {"title": title, "series": [one for one in lines if one["x"]], "hasLegend": True}


def _described(plot: Plot, name: str) -> dict[str, Any]:
    return {
        "section": plot.section,
        "note": plot.note,
        "isHeldOut": name.startswith(EVAL_PREFIX),
        "marksKeptSteps": name in (Metric.REWARD, Metric.TEACHER_KL),
    }


def _line(rows: Rows, name: str, points: int) -> dict[str, Any]:
    line: dict[str, Any] = {"kind": "line", **points_of(rows, name, points)}
    # The ends of an accuracy's interval have its name, with a suffix.
    if name.startswith(EVAL_PREFIX) and name.endswith("/accuracy"):
        line["low"] = points_of(rows, f"{name}_low", points)["y"]
        line["high"] = points_of(rows, f"{name}_high", points)["y"]
    return line
