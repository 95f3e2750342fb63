"""One attempt at a run: from a checkpoint, on hosts and actors of its own, until the last step or a fault."""

import asyncio
import logging
from contextlib import suppress

from actors.dispatch import Dispatcher
from actors.faults import Fault, Lost, Strikes
from actors.ledger import Ledger
from actors.team import Team, working_team
from cluster.connect import draining_nodes
from cluster.placement import HostsFailed, Reservation
from cluster.plan import Plan
from paceline.inputs import Inputs
from paceline.loop import run_loop
from paceline.runs.folder import RunFolder
from paceline.runs.recorder import Recorder
from paceline.saving import Saver
from paceline.setups import setups_for
from paceline.stopping import Stop, Stopped
from policy.errors import GivenUp

log = logging.getLogger("paceline")

LOOK_EVERY_S = 0.5


class Attempt:
    def __init__(self, inputs: Inputs, plan: Plan, folder: RunFolder, recorder: Recorder, start: int) -> None:
        self._inputs, self._folder, self._start = inputs, folder, start
        self.recorder = recorder
        self.plan = plan
        """May be replaced at any time, by one with other counts of samplers and scorers."""
        self.team: Team | None = None
        self._dispatcher: Dispatcher | None = None
        self._saver: Saver | None = None

    async def run(self, strikes: Strikes, stop: Stop) -> None:
        """Raises `Lost` if the learner was."""
        folder = self._folder
        setups = setups_for(
            self._inputs,
            self.plan,
            checkpoints=str(folder.checkpoints),
            start=self._start,
            compiled=str(folder.compiled),
            attempt=folder.attempt,
        )
        strikes.stop_gently = self.interrupt
        self.recorder.progress.show("waiting for hosts")
        try:
            async with Reservation(self.plan, self._inputs.config.cluster.wait_minutes) as hosts:
                for line in hosts.describe():
                    log.info(line)
                self.recorder.progress.show("starting")
                async with working_team(self.plan, hosts, setups, strikes, self._before_the_end) as (tasks, self.team):
                    tasks.create_task(self._follow_cluster(self.team, stop))
                    await self._train(tasks, self.team, strikes)
        except HostsFailed as error:
            raise Lost(Fault(str(error), error.nodes)) from error
        finally:
            self._dispatcher = None
            if self._saver:
                self._saver.abandon()

    def interrupt(self, error: Stopped | GivenUp) -> bool:
        """Has the loop save and raise it. False if it has not begun, and so has nothing to save."""
        if begun := self._dispatcher is not None and self._dispatcher.version is not None:
            assert self._dispatcher
            self._dispatcher.interrupt(error)
        return begun

    async def _train(self, tasks: asyncio.TaskGroup, team: Team, strikes: Strikes) -> None:
        inputs, config, rl = self._inputs, self._inputs.config, self._inputs.config.rl
        ledger = Ledger(
            start=self._start,
            steps=config.steps,
            prompts_per_step=rl.prompts_per_step,
            max_lag=rl.max_lag,
            max_draws=rl.objective.max_draws,
        )
        dispatcher = Dispatcher(
            tasks, team, ledger, strikes, inputs.order_for, self.recorder.check_group, config.rewards.max_concurrency
        )
        await team.start(shared=str(self._folder.path))
        self._dispatcher, self._saver = dispatcher, Saver(config.checkpoint, team.learner, self.recorder, self._start)
        try:
            await run_loop(config, team, dispatcher, self.recorder, self._saver, len(inputs.held_out or ()))
        except (Stopped, GivenUp):
            self._saver.save()
            await self._saver.finish()
            if team.learner.version:
                log.info(f"Step {team.learner.version} is saved.")
            await team.close_scorers()
            raise
        await team.close_scorers()

    async def _before_the_end(self, fault: Exception) -> None:
        if isinstance(fault, Lost) and self.team:
            # The rank that fails first need not be the one whose host went.
            fault.fault.nodes = self.team.learner.nodes
        elif self._saver:
            # A checkpoint that is being written is good, whatever went wrong after it.
            with suppress(Exception):
                await self._saver.finish()

    async def _follow_cluster(self, team: Team, stop: Stop) -> None:
        while True:
            await asyncio.sleep(LOOK_EVERY_S)
            if team.plan is not self.plan:
                team.resize(self.plan)
            if not stop.requested and draining_nodes() & set(team.learner.nodes):
                stop.request("A host of the learner is about to be taken away")
