"""Saves checkpoints beside the loop, every so many steps or minutes, and removes those that are no longer needed.

A save is one task. It waits until its steps' episodes and metrics are written, has the learner copy its state to the
host, and waits for the files. The loop waits only for that copy, and only when it is ready to learn again.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from actors.clock import now
from actors.gang import Gang
from learner.config import CheckpointConfig
from learner.saves import whole_steps
from paceline.driver.divergence import way_back
from paceline.driver.recorder import Recorder
from paceline.runs.folder import RunFolder
from paceline.runs.retention import surplus
from policy.base.errors import PacelineError
from policy.base.storage import using

log = logging.getLogger("paceline")


class Saver:
    def __init__(
        self, config: CheckpointConfig, learner: Gang, recorder: Recorder, folder: RunFolder, start: int
    ) -> None:
        self._config = config
        self._learner = learner
        self._recorder = recorder
        self._folder = folder
        self._start = start
        self._newest = start
        """The newest step that has been saved, or is being saved."""
        self._saved_at = now()
        self._task: asyncio.Task[None] | None = None
        """The last of the saves and removals, each of which waits for the one before."""
        self._copied = asyncio.Event()
        self._copied.set()
        self._holds_a_spare = False
        """Whether an older checkpoint is kept only until a newer one has given a finite gradient."""

    def after_step(self, step: int, is_last: bool) -> None:
        """Begins a save if one is due, or else removes a checkpoint that this step has made needless."""
        if is_last or self._is_due(step):
            self.save()
        elif self._holds_a_spare and not self._recorder.divergence.is_skipping:
            self._holds_a_spare = False
            self._queue(self.remove_surplus)

    def save(self) -> None:
        """Begins to save the learner's newest version, unless that has been saved."""
        step = self._learner.version
        if step > self._newest:
            self._newest = step
            self._copied.clear()
            self._queue(lambda: self._save(step)).add_done_callback(self._release_loop_if_failed)

    async def wait_for_copy(self) -> None:
        """Returns once the learner may change its weights again. Raises if the last save has failed."""
        await self._copied.wait()
        if self._task and self._task.done():
            self._task.result()

    async def finish(self) -> None:
        """Returns once every checkpoint that was begun is whole."""
        if self._task:
            await self._task

    async def remove_surplus(self, *, has_finished: bool = False) -> None:
        """Removes the checkpoints beyond `checkpoint.keep`. A run that has finished well needs no spare one."""
        keep = self._config.keep
        if keep == "all":
            return
        divergence = self._recorder.divergence
        steps = await asyncio.to_thread(self._whole_steps)
        needs_spare = divergence.is_skipping or not has_finished
        removed = surplus(steps, keep, divergence.last_finite_step if needs_spare else 0)
        try:
            await asyncio.to_thread(self._folder.remove_checkpoints, removed)
        except (OSError, PacelineError) as error:
            # If the run folder itself is lost, the next write says so.
            log.warning(f"An old checkpoint could not be removed, and the run goes on: {error}")
        self._holds_a_spare = len(steps) - len(removed) > keep

    async def roll_back(self) -> str:
        """Removes the broken checkpoints of a run that has diverged, and returns advice on how to go on.

        Only this attempt's own are removed, and only if a sound one is left.
        """
        await self.finish()
        last_finite_step = self._recorder.divergence.last_finite_step
        steps = await asyncio.to_thread(self._whole_steps)
        if any(step < last_finite_step for step in steps):
            broken = [step for step in steps if step >= last_finite_step and step > self._start]
            await asyncio.to_thread(self._folder.remove_checkpoints, broken)
            steps = [step for step in steps if step not in broken]
        return way_back(steps, last_finite_step, str(self._folder.checkpoints))

    def abandon(self) -> None:
        """Gives up on a save that is under way, because the attempt has ended."""
        if not self._task:
            return
        if not self._task.done():
            self._task.cancel()
        elif not self._task.cancelled():
            # Reading the exception keeps asyncio from reporting it a second time.
            self._task.exception()

    def _is_due(self, step: int) -> bool:
        if self._config.every and step % self._config.every == 0:
            return True
        if not self._config.every_minutes or (self._task and not self._task.done()):
            return False
        # The clock runs from the end of the last save, so that a slow bucket never holds the learner up.
        return now() - self._saved_at >= 60 * self._config.every_minutes

    def _queue(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        earlier = self._task

        async def after_the_earlier() -> None:
            if earlier:
                await earlier
            await work()

        self._task = asyncio.create_task(after_the_earlier())
        return self._task

    def _release_loop_if_failed(self, task: asyncio.Task[None]) -> None:
        """Lets the loop go on to meet the error, if a save has failed before it made its copy."""
        if task is self._task:
            self._copied.set()

    async def _save(self, step: int) -> None:
        # This comes first, so that the disk needs room for only one checkpoint more than are kept.
        await self.remove_surplus()
        # This tells a resume that an unfinished checkpoint of this step is ours, and may be removed.
        await self._recorder.mark(saving=step)
        await self._learner.save()
        self._copied.set()
        await self._learner.finish_saving()
        await self._recorder.mark(saving=None)
        self._saved_at = now()
        log.debug(f"The checkpoint of step {step} is whole.")
        await self.remove_surplus()

    def _whole_steps(self) -> list[int]:
        with using(self._folder.path):
            return whole_steps(self._folder.checkpoints)
