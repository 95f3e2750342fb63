"""Tries the rewards on the cluster, before any chip is claimed."""

from actors.faults import Lost
from actors.roles.scorer import ScorerActor
from actors.runtime import Runtime
from actors.supervised import SupervisedActor
from cluster.nodes import NOT_FOR_ENVIRONMENTS
from policy.base.episodes import Group
from policy.base.errors import PacelineError
from rollout.setup import ScorerSetup


async def score_once(runtime: Runtime, setup: ScorerSetup, groups: list[Group], hang_s: float) -> list[Group]:
    """Scores the groups on a scorer of its own. That sits wherever there is room, and needs none of the run's hosts."""
    options = {"num_cpus": 0, "label_selector": NOT_FOR_ENVIRONMENTS}
    scorer = SupervisedActor("the scorer that tries the rewards", ScorerActor, runtime, options, hang_s)
    try:
        await scorer.call(ScorerActor.start, setup, serial=0)
        scored = await scorer.call(ScorerActor.score, groups, steps_done=0, max_calls=1)
        await scorer.call(ScorerActor.close)
        return scored
    except Lost as lost:
        raise PacelineError(f"Before any chip was claimed, {lost} Check rewards.functions.") from None
    finally:
        scorer.end()
