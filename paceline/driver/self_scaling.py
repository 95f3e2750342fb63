"""Shows each finished step to the scaling policy, and carries out what it decides."""

import logging

from actors.clock import now
from actors.ledger import Collected
from actors.pipeline import Pipeline
from actors.scaling_policy import Decision, ScalingPolicy, Situation
from actors.step_estimate import MeasuredStep
from cluster.chips import counted
from cluster.config import WAIT_MINUTES
from paceline.driver.live_plan import LivePlan
from paceline.settings.config import Config
from policy.base.config import unless_auto
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")


class SelfScaling:
    def __init__(self, config: Config, plan: LivePlan) -> None:
        self._config = config
        self._plan = plan
        self.restart()

    def restart(self) -> None:
        """Forgets the steps so far. Call it when the user has changed the number of samplers, or its limit."""
        self.last_change: str | None = None
        """The log's line about the latest change that the run made by itself."""
        self._policy = ScalingPolicy(self._plan.sampler_counts)
        self._changed_at: float | None = None
        """When the latest change was made, until it is known whether its samplers have got hosts in time."""
        self._has_been_refused = False

    def after_step(self, step: int, seconds: float, collected: Collected, pipeline: Pipeline) -> None:
        if len(self._plan.sampler_counts) == 1 or step == self._config.steps or pipeline.stop.reason:
            return
        assert collected.usage
        pool, environments = pipeline.team.pools["sampler"], pipeline.environments
        measured = MeasuredStep(
            collected.usage,
            seconds,
            collected.sampling_s,
            collected.scoring_s,
            self._config.rl.max_lag,
            environments.most_open_groups if environments else None,
        )
        ready = sum(sampler.is_ready for sampler in pool.staying)
        situation = Situation(self._plan.samplers, ready, pool.start_s, steps_left=self._config.steps - step)
        if decision := self._policy.decide(measured, situation):
            self._carry_out(decision, step, pipeline)
        self._warn_of_missing_hosts(sum(not sampler.node for sampler in pool.staying))

    def _carry_out(self, decision: Decision, step: int, pipeline: Pipeline) -> None:
        before = self._plan.samplers
        change = f"from {before} to {counted(decision.samplers, 'sampler')}"
        # The last seats are the ones to go, and after a preemption they may be the only ones that have a host.
        samplers = pipeline.team.pools["sampler"].staying
        staying, leaving = samplers[: decision.samplers], samplers[decision.samplers :]
        if any(sampler.is_ready for sampler in leaving) and not all(sampler.is_ready for sampler in staying):
            log.debug(f"Not scaling {change}, because some of those that would stay are not ready.")
            return
        try:
            self._plan.choose_samplers(decision.samplers)
        except PacelineError as error:
            if not self._has_been_refused:
                log.warning(f"The run cannot scale {change}, and goes on as it is. {error}")
            self._has_been_refused = True
            return
        self.last_change = f"Scaling {change} after step {step}: {decision.reason}."
        log.info(self.last_change)
        self._changed_at = now()
        pipeline.team.resize(self._plan.current)

    def _warn_of_missing_hosts(self, missing: int) -> None:
        minutes = unless_auto(self._config.cluster.wait_minutes, WAIT_MINUTES)
        if self._changed_at is None or now() - self._changed_at <= 60 * minutes:
            return
        self._changed_at = None
        if missing:
            log.warning(
                f"After {minutes:g} minutes, {missing} of the {self._plan.samplers} samplers still have no host. The "
                "run trains with the others, and keeps asking for as long as it needs them. Check the cluster's quota "
                "and its autoscaler's limit."
            )
