"""Compares the first evaluation with the last, question by question.

It reads each of the two files twice, so that no file's texts are ever all in memory. The first reading judges every
question, and the second takes the answers to those that were chosen.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

from paceline.report.fitting import fitting
from paceline.report.shown import Record, ShownGroup, is_right, judge_among, shown_episode, shown_group
from paceline.runs.stored import StoredRun
from policy.base.metric_names import Metric

MOST_QUESTIONS = 500
FEW_QUESTIONS = 24
"""Texts are shortened until about this many questions fit."""
BY_CORRECTNESS = {
    (True,): "right",
    (False,): "wrong",
    (False, True): "fixed",
    (True, False): "broken",
    (False, False): "still wrong",
    (True, True): "still right",
}
"""A question's outcome, by whether it was answered rightly in each of the evaluations."""


class Question(NamedTuple):
    """Identifies a question in every evaluation. Its position would not, since the held-out rows may have changed."""

    source: str | None
    prompt_hash: int
    copy: int
    """The number of earlier questions with the same source and prompt."""


@dataclass(frozen=True)
class Verdict:
    """How one evaluation's answers to one question did."""

    is_right: bool | None
    """Whether more than half of them were right. It is None if the correctness reward does not apply."""
    reward: float | None


def held_out(run: StoredRun, judges: Sequence[str], size: int) -> dict[str, Any] | None:
    """Returns the number of questions with each outcome, and as many of the questions as fit in `size` bytes."""
    evaluated = [row["step"] for row in run.metrics if Metric.EVAL_REWARD in row or Metric.EVAL_PROMPTS in row]
    if not evaluated:
        return None
    versions = sorted({evaluated[0], evaluated[-1]})
    verdicts = [
        {question: _verdict(records, judges) for question, records in _questions(run, version)} for version in versions
    ]
    # A run that has had its held-out rows replaced still shows its latest answers.
    if verdicts[-1] and not verdicts[0].keys() & verdicts[-1].keys():
        versions, verdicts = versions[-1:], verdicts[-1:]
    outcomes = {
        question: _outcome([of_version[question] for of_version in verdicts])
        for question in verdicts[-1]
        if question in verdicts[0]
    }
    chosen = _in_turns(outcomes)[:MOST_QUESTIONS]
    groups = _groups(run, versions, set(chosen), judges)
    positions = {question: position for position, question in enumerate(outcomes)}
    shown = (groups[one] | {"outcome": outcomes[one], "ticket": positions[one]} for one in chosen if one in groups)
    counts = Counter((question.source, outcome) for question, outcome in outcomes.items())
    return {
        "versions": versions,
        "counts": [
            {"source": source, "outcome": outcome, "count": count} for (source, outcome), count in counts.items()
        ],
        "unpaired": len(verdicts[-1]) - len(outcomes),
        "groups": sorted(fitting(shown, size, at_least=min(len(chosen), FEW_QUESTIONS)), key=itemgetter("ticket")),
    }


def _questions(run: StoredRun, version: int) -> Iterator[tuple[Question, list[Record]]]:
    copies: Counter[tuple[str | None, int]] = Counter()
    for _, of_ticket in groupby(run.episodes("eval", version), itemgetter("ticket")):
        records = list(of_ticket)
        text = records[0].get("source"), hash(records[0]["prompt"])
        yield Question(*text, copies[text]), records
        copies[text] += 1


def _verdict(records: Sequence[Record], judges: Sequence[str]) -> Verdict:
    judge = judge_among(judges, records)
    right = [record for record in records if is_right(record, judge)]
    rewards = [record["reward"] for record in records if record["reward"] is not None]
    return Verdict(len(right) > len(records) / 2 if judge else None, fmean(rewards) if rewards else None)


def _outcome(verdicts: Sequence[Verdict]) -> str:
    """Correctness decides wherever it can, since the sum of the rewards may rise while an answer turns wrong."""
    if all(verdict.is_right is not None for verdict in verdicts):
        return BY_CORRECTNESS[tuple(bool(verdict.is_right) for verdict in verdicts)]
    before, after = verdicts[0].reward, verdicts[-1].reward
    if len(verdicts) == 1 or before is None or after is None:
        return "not judged"
    if after == before:
        return "same reward"
    return "higher reward" if after > before else "lower reward"


def _in_turns(outcomes: dict[Question, str]) -> list[Question]:
    """Orders the questions so that each outcome of each set has its turn. The few broken ones then always fit."""
    kinds = defaultdict(list)
    for question, outcome in outcomes.items():
        kinds[question.source, outcome].append(question)
    return [question for turn in zip_longest(*kinds.values()) for question in turn if question]


def _groups(
    run: StoredRun, versions: Sequence[int], chosen: set[Question], judges: Sequence[str]
) -> dict[Question, ShownGroup]:
    """Returns each chosen question with one answer from each evaluation, which is one that agrees with its verdict."""
    groups: dict[Question, ShownGroup] = {}
    for version in versions:
        for question, records in _questions(run, version):
            if question not in chosen:
                continue
            verdict, judge = _verdict(records, judges), judge_among(judges, records)
            right = [record for record in records if is_right(record, judge)]
            wrong = [record for record in records if not is_right(record, judge)]
            typical = right[0] if verdict.is_right else wrong[0]
            episode = shown_episode(typical, judge) | {"version": version}
            if len(records) > 1:
                episode |= {"samples": len(records), "rightSamples": len(right)}
            earlier = groups[question]["episodes"] if question in groups else []
            groups[question] = shown_group(typical, [*earlier, episode])
    return groups
