"""Makes the plot of where a run's time went."""

from typing import Any

from paceline.report.series import Row, Rows, points_of, rows_with
from policy.base.metric_names import Metric

MOST_BARS = 250
"""The most bars, over all runs together. A longer run shows the means of neighbouring steps."""
OTHER, OVERLAP = "other", "overlap"
BARS = {
    Metric.SAMPLE_TIME: "waiting for answers",
    Metric.SCORE_TIME: "waiting for rewards",
    Metric.LEARN_TIME: "learning",
    Metric.SYNC_TIME: "sending weights",
    Metric.EVAL_TIME: "evaluation",
    Metric.TEACHER_TIME: "waiting for the teacher",
    OTHER: "other",
}
"""The parts of a bar from the bottom up, with their labels."""
PHASES = [name for name in BARS if name not in (Metric.EVAL_TIME, OTHER)]
"""The parts that a step's own time includes."""


def time_plot(rows: Rows, label: str, runs: int, run: int) -> dict[str, Any] | None:
    """Returns stacked bars of the loop's phases. If sampling ran ahead of the learner, a line shows the overlap.

    `runs` is the number of runs in the report, and `run` is this one's position among them.
    """
    parts = [_parts(row) for row in rows if Metric.STEP_TIME in row or Metric.EVAL_TIME in row]
    totals = {name: sum(row[name] for row in parts) for name in (*BARS, OVERLAP)}
    total_s = sum(totals[name] for name in BARS)
    if not total_s:
        return None
    bars = MOST_BARS // runs
    series = [
        points_of(parts, name, bars)
        | {"kind": "bar", "label": f"{text} ({totals[name] / total_s:.0%})", "style": style}
        for style, (name, text) in enumerate(BARS.items())
        if totals[name]
    ]
    note = ""
    lag = max((row[Metric.MAX_LAG] for row in rows_with(rows, Metric.MAX_LAG)), default=0)
    if lag and rows_with(rows, Metric.SAMPLERS_BUSY_TIME):
        overlap = {"kind": "line", "label": "overlap: sampling during other phases", "style": len(BARS)}
        series.append(points_of(parts, OVERLAP, bars) | overlap)
        note = (
            f"With a lag of up to {lag}, the samplers work while the loop does something else. That overlap was "
            f"{totals[OVERLAP]:,.1f} s in all, beside {totals[Metric.SAMPLE_TIME]:,.1f} s of waiting for answers."
        )
    return {
        "section": "speed",
        "title": "Where the seconds went" + (f", in {label}" if runs > 1 else ""),
        "note": note,
        "series": [one | {"run": run} for one in series],
        "hasLegend": True,
        "isHeldOut": False,
        "marksKeptSteps": False,
    }


def _parts(row: Row) -> Row:
    """Returns the seconds of every part of a step, and of the evaluation after it. Those that it lacks are 0."""
    parts: Row = {name: row.get(name) or 0 for name in (*PHASES, Metric.EVAL_TIME)}
    parts[OTHER] = max(0, (row.get(Metric.STEP_TIME) or 0) - sum(parts[name] for name in PHASES))
    parts[OVERLAP] = max(0, (row.get(Metric.SAMPLERS_BUSY_TIME) or 0) - parts[Metric.SAMPLE_TIME])
    return parts | {"step": row["step"]}
