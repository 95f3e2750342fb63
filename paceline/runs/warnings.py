"""Says when a run is not learning from its rewards, and stops one that cannot."""

import logging
from collections.abc import Sequence

from paceline.runs.metrics import Row
from policy.episodes import Group
from policy.errors import PacelineError

log = logging.getLogger("paceline")

FLAT_STEPS = 3


class Watch:
    def __init__(self, steps: int) -> None:
        self._patience = min(FLAT_STEPS, steps)
        self._flat_steps = 0
        self._reported: set[tuple[str, str]] = set()

    def scores(self, groups: Sequence[Group]) -> None:
        failures = [failure for group in groups for failure in group.failures]
        episodes = [episode for group in groups for episode in group.episodes]
        if failures and all(episode.reward is None for episode in episodes):
            first = failures[0]
            log.debug(first.traceback)
            raise PacelineError(
                f"None of {len(episodes)} episodes could be scored, because the reward {first.function} failed: "
                f"{first.summary}"
            )
        for failure in failures:
            if (failure.function, failure.kind) not in self._reported:
                self._reported.add((failure.function, failure.kind))
                log.debug(failure.traceback)
                log.warning(
                    f"The reward {failure.function} failed: {failure.summary} Such episodes are left unscored, and "
                    f"reward/{failure.kind}s counts the calls."
                )

    def step(self, step: int, row: Row) -> None:
        if row["update_skipped"]:
            log.warning(f"The gradient of step {step} was not finite, so the weights were left as they were.")
        self._flat_steps = self._flat_steps + 1 if row["reward/zero_variance"] == 1 else 0
        if self._flat_steps == self._patience and ("", "flat") not in self._reported:
            self._reported.add(("", "flat"))
            log.warning(
                f"Up to step {step}, all answers to each prompt got the same reward for {self._patience} steps, so "
                "there was nothing to learn from. Likely causes: the task is too hard or too easy, answers are cut "
                "off (rollout.max_new_tokens), or the reward does not find the answer. Read episodes/ to see which."
            )
