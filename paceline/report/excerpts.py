"""Chooses the training episodes that the report shows, and counts those that it leaves out."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from paceline.report.fitting import fitting
from paceline.report.series import rounded
from paceline.report.shown import ShownGroup, judge_among, shown_episode, shown_group
from paceline.runs.stored import StoredRun
from policy.base.metric_names import Metric


def training_steps(run: StoredRun, steps: Mapping[int, str], judges: Sequence[str], size: int) -> list[dict[str, Any]]:
    """Returns the first groups of each of `steps`, in at most `size` bytes. `steps` has a note for each."""
    rewards = {row["step"]: row.get(Metric.REWARD) for row in run.metrics}
    excerpts = []
    for step, note in steps.items():
        groups = fitting(_groups(run, step, judges), size // len(steps))
        answers = run.episode_counts.get(("episodes", step), 0)
        reward = rewards[step]
        excerpts.append(
            {
                "step": step,
                "note": note,
                "reward": None if reward is None else rounded(reward),
                "answers": answers,
                "groups": groups,
            }
        )
    return excerpts


def _groups(run: StoredRun, step: int, judges: Sequence[str]) -> Iterator[ShownGroup]:
    # An environment may give each episode of a ticket a prompt of its own.
    for (ticket, _), same_prompt in groupby(run.episodes("episodes", step), itemgetter("ticket", "prompt")):
        records = list(same_prompt)
        judge = judge_among(judges, records)
        episodes = [shown_episode(record, judge) for record in records]
        yield shown_group(records[0], episodes) | {"ticket": ticket, "size": len(records)}
