"""Makes the report's plots, as traces for Plotly. To plot another metric, add it to `PLOTS`."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched, cycle
from statistics import fmean
from typing import Any

from policy.base.metric_names import PHASE_TIMES, REWARD_FUNCTION_PREFIX, Metric

type Rows = Sequence[dict[str, Any]]
type Trace = dict[str, Any]

MOST_POINTS = 1000
"""The most points of one metric, over all runs together. A longer run shows the means of neighbouring steps."""
POINTS_PER_BAR = 5
"""A bar is wider than a point on a line, so a plot of bars has this many times fewer."""
MARKERS_BELOW = 40
"""A line with fewer points than this has a marker on each."""
MOST_REWARD_FUNCTIONS = 12
LONGEST_LABEL = 80

GREY = "#6b7280"
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", GREY
"""Colour-blind readers can tell these apart. They are from the palette of Okabe and Ito."""
DASHES = "solid", "dot", "dash", "dashdot", "longdash"

EACH_REWARD_FUNCTION = "Each reward function"
PLOTS: dict[str, list[Metric]] = {
    "Reward": [Metric.REWARD, Metric.FIRST_DRAW_REWARD],
    "Held-out accuracy, with its 95% interval": [Metric.EVAL_ACCURACY],
    # The metrics of this plot are named after the runs' own reward functions.
    EACH_REWARD_FUNCTION: [],
    "Held-out reward": [Metric.EVAL_REWARD],
    "Answer length, in tokens": [Metric.TOKENS_PER_EPISODE],
    "Share of answers cut off": [Metric.CUT_OFF],
    "Turns and tool calls in an episode": [Metric.TURNS, Metric.CALL_FREQUENCY],
    "Share of tool calls that gave an error": [Metric.FAILURE_FREQUENCY],
    "Episodes that the environment failed or timed out": [Metric.ENV_RESTARTS, Metric.ENV_FAULTS, Metric.ENV_TIMEOUTS],
    "Entropy, in nats a token": [Metric.ENTROPY],
    "KL from the starting model": [Metric.KL],
    "policy_gap, sampler against learner": [Metric.POLICY_GAP, Metric.CHECKED_GAP],
    "Gradient norm, before clipping": [Metric.GRAD_NORM],
}
"""The title of each plot, and the metrics in it. A plot is left out if no run has any of its metrics."""
OTHER_TIME = "other"
"""The part of a step that belongs to none of its phases."""


def plots(runs: Mapping[str, Rows]) -> list[dict[str, Any]]:
    """Returns the title and the traces of each plot. `runs` has the rows of metrics of each run, by its name."""
    points = MOST_POINTS // len(runs)
    figures = []
    for title, metrics in PLOTS.items():
        names = _reward_functions(runs) if title == EACH_REWARD_FUNCTION else metrics
        if traces := _lines(runs, names, points):
            figures.append({"title": title, "traces": traces})
    for run, rows in runs.items():
        if steps := [row for row in rows if Metric.STEP_TIME in row]:
            title = "Where a step's seconds went"
            if len(runs) > 1:
                title += f", in {run}"
            figures.append({"title": title, "traces": _time_bars(steps, points // POINTS_PER_BAR)})
    return figures


def _reward_functions(runs: Mapping[str, Rows]) -> list[str]:
    """Returns the metrics of the runs' reward functions. A single function needs no plot beside the reward's."""
    last_rows = [rows[-1] for rows in runs.values() if rows]
    names = sorted({name for row in last_rows for name in row if name.startswith(REWARD_FUNCTION_PREFIX)})
    return names[:MOST_REWARD_FUNCTIONS] if len(names) > 1 else []


def _lines(runs: Mapping[str, Rows], names: Sequence[str], points: int) -> list[Trace]:
    """Returns a line for each metric of each run.

    Colours tell the metrics of a single run apart. With several runs, colours stand for runs and dashes for metrics.
    """
    traces = []
    for (run, rows), run_colour in zip(runs.items(), cycle(COLOURS)):
        for name, metric_colour, dash in zip(names, cycle(COLOURS), cycle(DASHES)):
            line = _series(rows, name, points)
            if not line["x"]:
                continue
            if len(runs) == 1:
                label, style = _short_name(name), {"color": metric_colour}
            else:
                # The plot's title already names its first metric, unless it shows reward functions.
                is_in_title = name == names[0] and not name.startswith(REWARD_FUNCTION_PREFIX)
                label = run if is_in_title else f"{run} {_short_name(name)}"
                style = {"color": run_colour, "dash": dash}
            if name == Metric.EVAL_ACCURACY:
                traces.append(_accuracy_interval(rows, points, style["color"]))
            mode = "lines+markers" if len(line["x"]) < MARKERS_BELOW else "lines"
            traces.append(line | {"name": _as_text(label), "line": style, "mode": mode})
    return traces


def _series(rows: Rows, name: str, points: int) -> Trace:
    """Returns at most `points` points of a metric. Each is the mean of some steps, and lies at the last of them."""
    present = [row for row in rows if row.get(name) is not None]
    steps_per_point = max(1, math.ceil(len(present) / points))
    steps, means = [], []
    for neighbours in batched(present, steps_per_point):
        mean = fmean(row[name] for row in neighbours)
        steps.append(neighbours[-1]["step"])
        means.append(float(f"{mean:.4g}"))
    return {"x": steps, "y": means}


def _accuracy_interval(rows: Rows, points: int, colour: str) -> Trace:
    """Returns the interval as a filled shape, whose outline runs along the low ends and back along the high ones."""
    low = _series(rows, Metric.EVAL_ACCURACY_LOW, points)
    high = _series(rows, Metric.EVAL_ACCURACY_HIGH, points)
    return {
        "x": low["x"] + high["x"][::-1],
        "y": low["y"] + high["y"][::-1],
        "fill": "toself",
        "fillcolor": colour,
        "opacity": 0.18,
        "mode": "none",
        "hoverinfo": "skip",
        "showlegend": False,
    }


def _time_bars(steps: Rows, bars: int) -> list[Trace]:
    """Returns a trace of stacked bars for each phase of a step, and a grey one for the rest of its time."""
    rows = []
    for row in steps:
        in_phases_s = sum(row[phase] for phase in PHASE_TIMES)
        rows.append(row | {OTHER_TIME: max(0, row[Metric.STEP_TIME] - in_phases_s)})
    traces = []
    for name, colour in [*zip(PHASE_TIMES, cycle(COLOURS)), (OTHER_TIME, GREY)]:
        marker = {"color": colour, "line": {"width": 0}}
        traces.append(_series(rows, name, bars) | {"type": "bar", "name": _short_name(name), "marker": marker})
    return traces


def _short_name(name: str) -> str:
    """Returns the part of a metric's name after its last slash."""
    return name.rpartition("/")[2]


def _as_text(label: str) -> str:
    """Shortens a label, and escapes it, since Plotly would read tags in it as markup."""
    return label[:LONGEST_LABEL].replace("&", "&amp;").replace("<", "&lt;")
