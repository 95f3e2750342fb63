"""Reports failing reward functions and environments, and stops a run in which they go on failing."""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NoReturn

from policy.base.episodes import Failure, Group
from policy.base.errors import GivenUp
from policy.base.metric_names import Metric

log = logging.getLogger("paceline")

RECENT_EPISODES = 100
"""`rewards.max_failure_rate` applies to this many of the latest episodes, of the whole run and of each named source."""
COUNTED_BY = {"timeout": Metric.REWARD_TIMEOUTS, "error": Metric.REWARD_ERRORS}
"""The metric that counts each kind of failure."""


class RewardWatch:
    def __init__(self, max_failure_rate: float) -> None:
        self._max_failure_rate = max_failure_rate
        self._failed: dict[str | None, deque[bool]] = defaultdict(lambda: deque(maxlen=RECENT_EPISODES))
        """Which recent episodes have failed, for each named source, and under None for all."""
        self._reported: set[tuple[str, str]] = set()

    def check_group(self, group: Group) -> None:
        """Warns of new kinds of failure, and stops the run if too many recent episodes could not be scored.

        Call it as soon as the group is scored, so that a large step does not go on failing to its end.
        """
        for failure in group.failures:
            self._report_once(failure)
        self._check_rate(group, None)
        if group.prompt.source:
            # Among all episodes, a small source could fail every time and stay under the limit.
            self._check_rate(group, group.prompt.source)

    def _check_rate(self, group: Group, source: str | None) -> None:
        recent = self._failed[source]
        recent.extend(episode.failed for episode in group.episodes)
        failed = recent.count(True)
        if group.failures and failed > self._max_failure_rate * RECENT_EPISODES:
            episodes = f"episodes of {source}" if source else "episodes"
            limit = f"rewards.max_failure_rate={self._max_failure_rate:g}"
            _stop(f"{failed} of the last {len(recent)} {episodes} could not be scored, over {limit}", group)

    def check_batch(self, groups: Sequence[Group]) -> None:
        """Stops the run if no episode of a whole step or evaluation could be scored."""
        episodes = [episode for group in groups for episode in group.episodes]
        if all(episode.failed for episode in episodes):
            _stop(f"None of {len(episodes)} episodes could be scored", groups[0])

    def _report_once(self, failure: Failure) -> None:
        if (failure.function, failure.kind) in self._reported:
            return
        self._reported.add((failure.function, failure.kind))
        log.debug(failure.traceback)
        if failure.kind == "environment":
            outcome = f"Such episodes are left out of training, and {Metric.ENV_FAULTS} counts them."
        else:
            outcome = f"Such episodes are left unscored, and {COUNTED_BY[failure.kind]} counts the calls."
        log.warning(f"{_what_failed(failure)} {outcome}")


def _what_failed(failure: Failure) -> str:
    if failure.kind == "environment":
        return f"In the environment, {failure.function} failed: {failure.summary}"
    return f"The reward {failure.function} failed: {failure.summary}"


def _stop(reason: str, group: Group) -> NoReturn:
    last = group.failures[-1]
    log.debug(last.traceback)
    setting = "env.factory or env.tools" if last.kind == "environment" else "rewards.functions"
    raise GivenUp(
        f"{reason}. {_what_failed(last)} Once it works, the same command resumes; "
        f"after an edit of its file, add allow_changes={setting}."
    )
