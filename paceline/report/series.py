"""Finds metrics in a run's rows, and reduces each to a bounded number of points."""

import math
from collections.abc import Sequence
from itertools import batched
from statistics import fmean
from typing import Any

from policy.base.metric_names import Metric

type Row = dict[str, Any]
type Rows = Sequence[Row]


def metric_names(rows: Rows) -> set[str]:
    return set().union(*rows)


def rows_with(rows: Rows, name: str) -> list[Row]:
    """Returns the rows in which a metric has a value."""
    return [row for row in rows if row.get(name) is not None]


def learns_only_from_teacher(rows: Rows) -> bool:
    """Returns whether there is a teacher and no reward. A function with the weight 0 may still judge the answers."""
    return bool(rows_with(rows, Metric.TEACHER_KL)) and not any(row.get(Metric.REWARD) for row in rows)


def points_of(rows: Rows, name: str, most: int) -> dict[str, list[float]]:
    """Returns at most `most` points of a metric. Each is the mean of some steps, and lies at the last of them."""
    present = rows_with(rows, name)
    steps_per_point = max(1, math.ceil(len(present) / most))
    steps, means = [], []
    for neighbours in batched(present, steps_per_point):
        steps.append(neighbours[-1]["step"])
        means.append(rounded(fmean(row[name] for row in neighbours)))
    return {"x": steps, "y": means}


def rounded(value: float) -> float:
    """Keeps four significant digits, since the rest would only make the file larger."""
    return float(f"{value:.4g}")
