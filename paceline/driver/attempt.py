"""One attempt at a run: from a checkpoint, on hosts and actors of its own, until the last step or a fault."""

import asyncio
import logging
import signal
from contextlib import closing

from actors.faults import Fault, Lost
from actors.launcher import Launcher
from actors.ledger import Ledger
from actors.pipeline import Pipeline, Work, open_pipeline
from actors.retry_budget import RetryBudget
from actors.role_table import ActorClasses, roles_for
from actors.runtime import Runtime
from actors.stop import Drained, Stop, Stopped
from cluster.hosts.reservation import HostsFailed
from paceline.driver.best import BestKeeper
from paceline.driver.divergence import Diverged
from paceline.driver.inputs import Inputs
from paceline.driver.live_plan import LivePlan
from paceline.driver.loop import run_loop
from paceline.driver.recorder import Recorder
from paceline.driver.saving import Saver
from paceline.driver.self_scaling import SelfScaling
from paceline.driver.setups import training_setups
from paceline.runs.folder import RunFolder

log = logging.getLogger("paceline")

DRAIN_POLL_S = 0.5
"""How often Ray is asked whether a host has had notice. It has no way to tell us."""


class Attempt:
    def __init__(
        self,
        inputs: Inputs,
        plan: LivePlan,
        folder: RunFolder,
        recorder: Recorder,
        start: int,
        *,
        runtime: Runtime,
        budget: RetryBudget,
        stop: Stop,
    ) -> None:
        """`start` is the step of the checkpoint that the attempt begins from, or 0."""
        self.recorder = recorder
        self.pipeline: Pipeline | None = None
        """It is None while the attempt waits for its hosts."""
        self.scaling = SelfScaling(inputs.config, plan)
        self._inputs = inputs
        self._config = inputs.config
        self._plan = plan
        self._folder = folder
        self._start = start
        self._runtime = runtime
        self._budget = budget
        self._stop = stop
        self._saver: Saver | None = None
        self._done_when_last_asked = start

    def is_moving(self) -> bool:
        """Returns whether a step has ended since the last call, or the run waits for something with its own limit."""
        has_stepped = self.recorder.progress.done != self._done_when_last_asked
        self._done_when_last_asked = self.recorder.progress.done
        return has_stepped or self.pipeline is None or self.pipeline.team.is_waited_for

    async def run(self, actor_classes: ActorClasses) -> None:
        """Raises `Lost` if the learner was lost, and otherwise the reason of any stop that was requested."""
        self.recorder.progress.show("waiting for hosts")
        try:
            async with self._stop.scope(), self._runtime.reservation(self._plan.current, self._config.cluster) as hosts:
                for line in hosts.describe():
                    log.info(line)
                self.recorder.progress.show("starting")
                hang_s = self._config.cluster.hang_s
                with closing(Launcher(self._runtime, hosts, str(self._folder.compiled), hang_s)) as launcher:
                    await self._run_on(launcher, actor_classes)
        except HostsFailed as error:
            raise Lost(Fault(str(error), error.nodes)) from error
        finally:
            if self._saver:
                self._saver.abandon()

    async def _run_on(self, launcher: Launcher, actor_classes: ActorClasses) -> None:
        # The run may have been scaled while it waited for its hosts, so the plan is read only now.
        plan = self._plan.current
        setups = training_setups(self._inputs, plan, str(self._folder.checkpoints), self._start, self._folder.attempt)
        roles = roles_for(plan, setups, actor_classes)
        async with open_pipeline(plan, roles, self._work(), launcher, self._budget, self._stop) as pipeline:
            self.pipeline = pipeline
            pipeline.tasks.start(self._watch_for_drains(pipeline))
            await pipeline.start(plan, shared_folder=str(self._folder.path))
            await self._train(pipeline)

    def _work(self) -> Work:
        rl = self._config.rl
        ledger = Ledger(
            start=self._start,
            steps=self._config.steps,
            prompts_per_step=rl.prompts_per_step,
            max_lag=rl.max_lag,
            max_draws=self._config.max_draws,
        )
        inputs, check_group = self._inputs, self.recorder.reward_watch.check_group
        return Work(self._start, ledger, inputs.order_for, check_group, inputs.check_teacher_is_unchanged)

    async def _train(self, pipeline: Pipeline) -> None:
        """Runs the loop. Whatever ends it early, its last good step is saved, unless that cannot or must not be."""
        saver = Saver(self._config.checkpoint, pipeline.learner, self.recorder, self._folder, self._start)
        self._saver = saver
        # If checkpoint.keep was lowered because the disk is full, the room is needed before the first step.
        await saver.remove_surplus()
        best = BestKeeper(self._inputs, pipeline.learner, self.recorder, saver, self._folder)
        await best.begin()
        self._stop.defer()
        try:
            async with self._stop.scope():
                held_out = len(self._inputs.held_out or ())
                await run_loop(self._config, pipeline, self.recorder, saver, best, self.scaling, held_out)
        except Lost:
            raise
        except Exception as ending:
            # No more tickets should start while the run saves.
            self._stop.request(ending)
            await self._save_what_is_good(ending, saver, pipeline.learner.version)
            await pipeline.end_users_code()
            raise
        await pipeline.end_users_code()

    async def _save_what_is_good(self, ending: Exception, saver: Saver, version: int) -> None:
        if isinstance(ending, Diverged):
            raise Diverged(f"{ending} {await saver.roll_back()}") from None
        # A checkpoint must not get ahead of its steps' records, and the loop may have ended between the two.
        can_save = self.recorder.last_step == version
        if can_save:
            saver.save()
        else:
            log.warning(f"Step {version} is not saved, because its episodes and metrics were not written.")
        try:
            # A checkpoint that is already being written is good, whatever went wrong after it.
            await saver.finish()
        except Exception as error:
            # The user must hear of the first error. A request to stop is none, so then this is the first.
            if isinstance(ending, Stopped):
                raise
            if error is not ending:
                log.warning(f"Step {version} could not be saved: {error}")
            return
        if can_save and version:
            log.info(f"Step {version} is saved.")

    async def _watch_for_drains(self, pipeline: Pipeline) -> None:
        """Asks for a stop when the driver's host, or one of the learner's, is told that it will be taken away."""
        while not self._stop.signal:
            draining = self._runtime.draining_nodes()
            if self._runtime.own_node() in draining:
                self._stop.shut_down("The driver's host is about to be taken away", signal.SIGTERM)
            elif not self._stop.reason and draining.intersection(pipeline.learner.nodes):
                log.warning("A host of the learner is about to be taken away.")
                self._stop.request(Drained())
            await asyncio.sleep(DRAIN_POLL_S)
