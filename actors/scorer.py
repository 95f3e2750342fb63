"""A scorer as an actor."""

from cluster.placement import keep_off_accelerators
from policy.episodes import Group
from rollout.setup import ScorerSetup


class ScorerActor:
    def start(self, setup: ScorerSetup) -> None:
        keep_off_accelerators()
        from rollout.scorer import Scorer

        self._scorer = Scorer(setup)

    def score(self, group: Group, step: int) -> Group:
        return self._scorer.score(group, step)
