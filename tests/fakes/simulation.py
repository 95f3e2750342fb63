"""Whole runs by the real driver, on in-process roles and in simulated time."""

import asyncio
from contextlib import closing
from dataclasses import replace

from cluster.plan.remedy import checked_plan
from paceline import load_config
from paceline.driver.live_plan import LivePlan
from paceline.driver.planning import paper_hardware, workload_for
from paceline.driver.recorder import Outputs
from paceline.driver.run import Driver
from paceline.driver.watchdog import Watchdog
from paceline.runs.folder import RunFolder
from paceline.runs.log import RunLog
from rollout.environments.kinds import EnvironmentCode
from rollout.environments.setup import EnvironmentSetup
from tests.fakes.in_process import ROLES, InProcessRuntime
from tests.fakes.simulated_time import run_simulated
from tests.runs import metrics


def _environment_setup(config, workload):
    """It has the limits that the driver reads, and no code, since the fake role runs none."""
    return EnvironmentSetup(
        env=config.env,
        rewards=config.rewards,
        compat=None,
        code=EnvironmentCode(),
        kinds={},
        dialect=None,
        tokenizer="",
        longest_prompt=workload.longest_prompt,
        steps=config.steps,
        group_size=config.rl.group_size,
        eval_samples=config.eval.samples,
        open_episodes=max(workload.open_episodes, config.eval.samples),
    )


class Simulation:
    def __init__(self, task, inputs, folder):
        self._task, self._inputs = task, inputs
        self.runtime = InProcessRuntime()
        self.notes = self.runtime.notes
        self.folder = folder / "run"
        self.has_async = False
        self.render_report = lambda runs: b""

    def run(self, *settings, beside=None, **roles):
        """`beside` is an async function that runs meanwhile. Returns the signal that stopped the run, if one did."""
        usual = f"output_dir={self.folder.parent}", "eval.prompts=0", "cluster.placement=split", "checkpoint.every=0"
        config = load_config(*self._task, *usual, *settings)
        held_out = self._inputs.held_out.where(slice(config.eval.prompts)) if config.eval.prompts else None
        scorer_setup = replace(self._inputs.scorer_setup, rewards=config.rewards, has_async=self.has_async)
        inputs = replace(self._inputs, config=config, scorer_setup=scorer_setup, held_out=held_out)
        teacher = inputs.teacher and inputs.teacher.architecture
        workload = workload_for(config, inputs.model.architecture, inputs.longest_prompt, teacher)
        if config.has_environments:
            inputs = replace(inputs, environment_setup=_environment_setup(config, workload))
        plan = LivePlan(workload, checked_plan(workload, paper_hardware(config)), self.runtime)

        async def main():
            meanwhile = beside and asyncio.create_task(beside())
            stopped_by = await self._driver.run(start, watchdog)
            if meanwhile:
                meanwhile.result()
            return stopped_by

        with Watchdog(3600) as watchdog, closing(RunFolder(config)) as folder, RunLog() as run_log:
            folder.hold()
            start = folder.resume_step()
            self._driver = Driver(
                inputs, plan, Outputs(folder, run_log, self.render_report), self.runtime, ROLES | roles
            )
            try:
                return run_simulated(main())
            finally:
                assert all(actor.is_dead for actor in self.runtime.actors)

    def ask(self, **counts):
        """Returns what `paceline status` or `paceline scale` would be told."""
        return self._driver._answer(counts)

    async def until_step(self, step):
        while len(self.notes["learned"]) < step:
            await asyncio.sleep(0.05)

    @property
    def steps(self):
        return [row for row in metrics(self.folder) if row["step"]]
