"""An evaluation by itself, for `paceline eval`. It runs on the same pipeline as training, and takes no step."""

from contextlib import closing

from actors.faults import Lost
from actors.launcher import Launcher
from actors.ledger import Ledger
from actors.pipeline import Work, open_pipeline
from actors.retry_budget import RetryBudget
from actors.role_table import roles_for
from actors.runtime import Runtime
from actors.stop import Stop
from cluster.plan.planner import Plan
from paceline.driver.inputs import Inputs
from paceline.driver.setups import evaluation_setups
from paceline.metrics.figures import Metrics, evaluation_metrics, finite
from paceline.metrics.reward_watch import RewardWatch
from policy.base.errors import PacelineError


async def measure(inputs: Inputs, plan: Plan, checkpoints: str | None, version: int, compiled: str) -> Metrics:
    """Evaluates the checkpoint of step `version`, or the starting model if that is 0."""
    config = inputs.config
    runtime, stop = Runtime(), Stop()
    watch = RewardWatch(config.rewards.max_failure_rate)
    roles = roles_for(plan, evaluation_setups(inputs, plan, checkpoints, version), actor_classes={})
    no_training = Ledger(start=0, steps=0, prompts_per_step=1, max_lag=0)
    work = Work(version, no_training, inputs.order_for, watch.check_group)
    try:
        async with stop.scope(), runtime.reservation(plan, config.cluster) as hosts:
            with closing(Launcher(runtime, hosts, compiled, config.cluster.hang_s)) as launcher:
                async with open_pipeline(plan, roles, work, launcher, RetryBudget(runtime, stop), stop) as pipeline:
                    await pipeline.start(plan)
                    collected = await pipeline.dispatcher.evaluate(len(inputs.held_out or ()))
                    await pipeline.end_users_code()
    except Lost as lost:
        raise PacelineError(f"{lost} Run the command again.") from None
    watch.check_batch(collected.groups)
    return finite(evaluation_metrics(collected.groups, config.rewards))
