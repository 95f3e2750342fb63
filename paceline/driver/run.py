"""Sees a run through. It begins a new attempt each time that the learner is lost, and answers signals and commands."""

import asyncio
import logging
import signal
from contextlib import closing
from dataclasses import replace
from typing import Any

from actors.faults import Fault, Lost
from actors.retry_budget import RetryBudget
from actors.role_table import ActorClasses
from actors.runtime import Runtime
from actors.stop import Drained, Stop, Stopped
from actors.trial import score_once
from cluster.nodes import peak_tflops
from cluster.plan.description import seating
from cluster.plan.growth import describe_growth
from learner.saves import DamagedCheckpoint
from paceline.control.channel import listening
from paceline.driver.attempt import Attempt
from paceline.driver.inputs import Inputs
from paceline.driver.live_plan import LivePlan
from paceline.driver.recorder import Outputs, Recorder
from paceline.driver.signals import forwarding_signals
from paceline.driver.status import status_of
from paceline.driver.watchdog import Watchdog
from paceline.metrics.utilisation import FlopsMeter, forward_passes
from paceline.runs.start import as_copied, copy_start
from rollout.rewards.trial import judge_trial, trial_groups

log = logging.getLogger("paceline")

PAUSE_BETWEEN_ATTEMPTS_S = 1
"""The time that killed ranks get to stop writing, before the next attempt looks at their checkpoints."""


class Driver:
    def __init__(
        self, inputs: Inputs, plan: LivePlan, outputs: Outputs, runtime: Runtime, actor_classes: ActorClasses
    ) -> None:
        self._model_as_named = inputs.model
        # A branch's actors read its starting weights from its own folder, where the first attempt puts them.
        self._inputs = replace(inputs, model=as_copied(inputs.model, outputs.folder.path))
        self._config = inputs.config
        self._plan = plan
        self._outputs = outputs
        self._folder = outputs.folder
        self._runtime = runtime
        self._actor_classes = actor_classes
        self._attempt: Attempt | None = None

    async def run(self, start: int, watchdog: Watchdog) -> signal.Signals | None:
        """Trains on from the checkpoint of step `start`. Returns the signal that stopped the run early, if one did."""
        stop = Stop()
        budget = RetryBudget(self._runtime, stop)
        with forwarding_signals(stop), watchdog.watching(self._is_moving, stop):
            try:
                async with stop.scope(), listening(self._answer):
                    while fault := await self._attempt_from(start, budget, stop):
                        if isinstance(fault, DamagedCheckpoint):
                            self._folder.note_damage(fault)
                        else:
                            await self._prepare_to_retry(fault, budget, stop)
                        start = self._folder.resume_step()
            except (Stopped, asyncio.CancelledError):
                if not stop.signal:
                    raise
                return stop.signal
        return None

    async def _attempt_from(self, start: int, budget: RetryBudget, stop: Stop) -> Fault | DamagedCheckpoint | None:
        """Returns None if the run has finished, and otherwise why the learner had to leave its hosts."""
        is_first = self._attempt is None
        with closing(self._begin_recording(start)) as recorder:
            self._attempt = Attempt(
                self._inputs, self._plan, self._folder, recorder, start, runtime=self._runtime, budget=budget, stop=stop
            )
            if is_first:
                self._announce()
                if self._model_as_named.saved:
                    await asyncio.to_thread(copy_start, self._config, self._model_as_named, self._folder.path)
                await self._try_rewards()
            try:
                await self._attempt.run(self._actor_classes)
            except Lost as lost:
                if stop.signal:
                    log.warning(f"There was no time to save: {lost}")
                    raise Stopped from lost
                return lost.fault
            except DamagedCheckpoint as damage:
                return damage
            except Drained:
                if stop.signal:
                    raise
                return Fault("a host of the learner was taken away.", had_notice=True)
        return None

    async def _prepare_to_retry(self, fault: Fault, budget: RetryBudget, stop: Stop) -> None:
        """Raises if the step that the fault undid has failed too often."""
        assert self._attempt
        stop.reset()
        step = min(self._attempt.recorder.progress.done + 1, self._config.steps)
        await budget.charge(f"step {step}", fault)
        stop.check()
        if fault.had_notice:
            log.warning("The run goes on from its last checkpoint, as soon as it has other hosts.")
        else:
            log.warning(f"{fault.cause} The run goes back to its last checkpoint.")
        await asyncio.sleep(PAUSE_BETWEEN_ATTEMPTS_S)

    def _begin_recording(self, start: int) -> Recorder:
        config, plan, folder = self._config, self._plan.current, self._folder
        folder.begin_attempt(start, self._inputs.origin)
        folder.mark(dtype=plan.dtype)
        self._outputs.run_log.write_to(folder.log_file)
        log.info(f"Resuming {folder.path} after step {start}" if start else f"Writing to {folder.path}")
        meter = FlopsMeter(
            self._inputs.model.architecture,
            forward_passes(config.rl, bool(config.model.lora)),
            plan.chips_held,
            plan.layout.learner_chips,
            peak_tflops(plan.chip, self._runtime.live_nodes()),
            self._inputs.teacher.architecture if self._inputs.teacher else None,
        )
        return Recorder(config, self._outputs, start, meter)

    def _announce(self) -> None:
        config, rl, plan = self._config, self._config.rl, self._plan.current
        log.info(
            f"{config.steps} steps of {rl.prompts_per_step} prompts × {rl.group_size} answers = "
            f"{rl.prompts_per_step * rl.group_size} episodes"
        )
        log.info(f"Starting {config.model.name} in {plan.dtype} on {plan.chip.name}, {plan.layout.placement}")
        if config.model.weights:
            log.info(f"Version 0 has the weights of {config.model.weights}")
        for line in *seating(plan), *describe_growth(plan.hardware, plan.layout, config.cluster.max_samplers):
            log.info(line)

    async def _try_rewards(self) -> None:
        """Calls the rewards once on the cluster, so that a broken one shows before any accelerator is paid for."""
        if self._plan.current.chip.platform == "cpu":
            return
        trials = trial_groups(self._inputs.trial_prompts, self._inputs.tokenizer, self._config.env.has_turns)
        hang_s = self._config.cluster.hang_s
        for scored in await score_once(self._runtime, self._inputs.scorer_setup, trials, hang_s):
            # Without data.train, an environment makes each prompt, and the trial's is empty.
            judge_trial(scored, real_row=bool(self._config.data.train or scored.prompt.source))

    def _is_moving(self) -> bool:
        return self._attempt is None or self._attempt.is_moving()

    def _answer(self, counts: dict[str, int]) -> dict[str, Any]:
        """Answers `paceline scale`, which sends counts, and `paceline status`, which sends none."""
        assert self._attempt
        pipeline = self._attempt.pipeline
        if counts:
            self._plan.scale(counts)
            log.info(f"Scaling to {' '.join(f'{setting}={count}' for setting, count in counts.items())}")
            if "samplers" in counts or "max_samplers" in counts:
                self._attempt.scaling.restart()
            if pipeline:
                pipeline.team.resize(self._plan.current)
        return status_of(self._config, str(self._folder.path), self._attempt, self._plan, self._runtime)
