"""Takes what the loop reports, and passes it to the run folder, the trackers and the terminal.

One thread writes the files, in order, while the next step runs. The loop waits for it only if it falls a step behind.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from actors.clock import now
from actors.ledger import Collected
from actors.roles.sync import Loaded
from learner.setup import Update
from paceline.driver.divergence import DivergenceWatch
from paceline.metrics.figures import Metrics, draw_metrics, episode_records, evaluation_metrics, finite, step_metrics
from paceline.metrics.progress import Progress, evaluation_line
from paceline.metrics.reward_watch import RewardWatch
from paceline.metrics.tensorboard import TensorBoard
from paceline.metrics.utilisation import FlopsMeter
from paceline.metrics.wandb import WandB
from paceline.metrics.warnings import RunWarnings
from paceline.runs.folder import RunFolder
from paceline.runs.log import RunLog
from paceline.runs.stored import StoredRun
from paceline.settings.config import Config
from policy.base.errors import PacelineError, is_full_disk
from policy.base.metric_names import Metric
from policy.base.storage import using, write_whole

log = logging.getLogger("paceline")

# The report has up to 10 MB, so it is written less often as the attempt grows older.
REPORT_AT_MOST_EVERY_S = 60
REPORT_AT_LEAST_EVERY_S = 1800
REPORT_AGE_FRACTION = 1 / 20
"""Between those two limits, the report is written again when the attempt has grown older by this fraction."""
REPORT_TIME_FRACTION = 1 / 100
"""However long the run is, the report takes at most this fraction of the writing thread's time."""


@dataclass(frozen=True)
class Outputs:
    """Where a run's results go."""

    folder: RunFolder
    run_log: RunLog
    render_report: Callable[[Sequence[StoredRun]], bytes]
    """Returns the report's page. It is handed in, so that the training path does not depend on the report."""


class Recorder:
    def __init__(self, config: Config, outputs: Outputs, start: int, meter: FlopsMeter) -> None:
        self.reward_watch = RewardWatch(config.rewards.max_failure_rate)
        self.divergence = DivergenceWatch(config, outputs.folder.metrics)
        self.last_step = start
        """The last step whose episodes and metrics are written, or on their way."""
        self.step_s = 0.0
        """How long the latest step took."""
        self.model_folder = str(outputs.folder.model)
        self._config = config
        self._outputs = outputs
        self._folder = outputs.folder
        self._meter = meter
        self._trackers: list[TensorBoard | WandB] = []
        if config.wandb_project:
            self._trackers.append(WandB(config, str(self._folder.path), self._folder.id))
        self._trackers.append(TensorBoard(self._folder.tensorboard, start))
        self.progress = Progress(start, config.steps)
        self._warnings = RunWarnings(config.steps)
        for row in self._folder.metrics:
            self._warnings.add(row["step"], row)
        self._writer = ThreadPoolExecutor(max_workers=1)
        self._writing: asyncio.Future[None] | None = None
        self._times: Metrics = {}
        self._sync: Metrics = {}
        self._step_began: float | None = None
        self._attempt_began = time.monotonic()
        self._next_report_at = 0.0
        self._failed_extras: set[str] = set()

    @contextmanager
    def timing(self, metric: Metric) -> Iterator[None]:
        began = now()
        yield
        self._times[metric] = now() - began

    def synced(self, load: Loaded) -> None:
        self._sync = {Metric.SYNC_BYTES: load.fetched_bytes, Metric.SWAP_TIME: load.swap_s}

    def begin_step(self) -> None:
        """Starts the next step's clock. Call it after anything whose time belongs to no step."""
        self._step_began = now()
        self.progress.show(None)

    async def step(self, step: int, collected: Collected, update: Update, samplers: int, chips: int) -> None:
        """Records a finished step. The next one begins at this moment."""
        groups = collected.groups
        times = self._times_of_step(collected, update)
        row = step_metrics(step, groups, update.advantages) | update.metrics | self._sync
        row[Metric.SAMPLERS] = samplers
        if self._config.max_draws > 1:
            row |= draw_metrics(groups)
        row = finite(row | times | replace(self._meter, chips=chips).of_groups(groups, update.computed, times))
        self.progress.step(step, row)
        self.divergence.add(step, row)
        if row[Metric.UPDATE_SKIPPED]:
            log.warning(f"A gradient of step {step} was not finite, so it left the weights as they were.")
        for warning in self._warnings.add(step, row):
            log.warning(warning)
        await self._write(lambda: self._add("episodes", step, episode_records(groups, update.advantages), row))
        self.last_step = step

    async def traces(self, step: int, by_actor: dict[str, bytes]) -> None:
        """Writes a step's traces where TensorBoard's profile plugin and XProf look for them."""
        folder = self._folder.tensorboard / "plugins" / "profile" / f"step-{step}"

        def write() -> None:
            folder.mkdir(parents=True, exist_ok=True)
            for name, trace in by_actor.items():
                write_whole(folder / f"{name}.xplane.pb", trace)

        await self._write(write)
        log.info(f"The trace of step {step} is in {folder}")
        self.begin_step()

    def has_evaluation(self, version: int) -> bool:
        return Metric.EVAL_REWARD in self._folder.row(version)

    @contextmanager
    def evaluating(self, version: int) -> Iterator[None]:
        """Surrounds an evaluation, whose time belongs to no step."""
        self.progress.show(f"evaluating version {version}")
        yield
        self.begin_step()

    async def evaluation(self, version: int, collected: Collected) -> Metrics:
        self.reward_watch.check_batch(collected.groups)
        row = finite(evaluation_metrics(collected.groups, self._config.rewards))
        log.info(f"eval at step {version}  {evaluation_line(row)}")
        for warning in self._warnings.add(version, row):
            log.warning(warning)
        row[Metric.EVAL_TIME.value] = collected.sampling_s + collected.scoring_s
        await self._write(lambda: self._add("eval", version, episode_records(collected.groups, None), row))
        return row

    async def mark(self, **changes: int | None) -> None:
        """Changes entries of run.json. Returns once they, and all records before them, are written."""

        def write() -> None:
            # A checkpoint waits for a mark, so it never gets ahead of metrics.jsonl.
            if changes.get("saving") or changes.get("exported"):
                self._folder.complete_metrics()
            self._folder.mark(**changes)

        await self.write(write)

    async def write(self, work: Callable[[], None]) -> None:
        """Has the writing thread do the work after all earlier records, and returns once it is done."""
        await self._write(work)
        await self._written()

    def close(self) -> None:
        self._writer.shutdown()
        self.progress.close()
        # A full disk, a failing bucket or a lost lease has been reported already.
        with suppress(OSError, PacelineError):
            self._folder.complete_metrics()
        with self._not_essential("the report"):
            self._write_report()
        for tracker in self._trackers:
            with self._not_essential(type(tracker).__name__):
                tracker.close()

    @contextmanager
    def _not_essential(self, what: str) -> Iterator[None]:
        """Surrounds writing that a resume does not need. If it fails, the run warns once and goes on."""
        try:
            yield
        except Exception as error:
            # These errors come from the run folder itself, and its essential files report them.
            is_reported = isinstance(error, PacelineError) or is_full_disk(error)
            if not is_reported and what not in self._failed_extras:
                self._failed_extras.add(what)
                log.debug(f"Writing {what} failed.", exc_info=True)
                log.warning(f"Writing {what} failed, and the run goes on without it: {type(error).__name__}: {error}")

    def _times_of_step(self, collected: Collected, update: Update) -> Metrics:
        assert self._step_began is not None
        began, self._step_began = self._step_began, now()
        self.step_s = self._step_began - began
        times = self._times | {
            Metric.STEP_TIME: self.step_s,
            Metric.SAMPLE_TIME: collected.sampling_s,
            Metric.SCORE_TIME: collected.scoring_s,
            Metric.OPTIMIZER_TIME: update.optimizer_s,
        }
        if collected.teaching_s is not None:
            times[Metric.TEACHER_TIME] = collected.teaching_s
        if collected.busy_s is not None:
            times[Metric.SAMPLERS_BUSY_TIME] = collected.busy_s
        if usage := collected.usage:
            times[Metric.SLOTS_BUSY_TIME] = usage.sampler_s
            times[Metric.SLOT_WAIT_TIME] = usage.wait_s / len(usage.tickets)
        return times

    async def _write(self, work: Callable[[], None]) -> None:
        """Hands work to the writing thread.

        Once a write has failed, every later one raises its error. So no checkpoint gets ahead of its steps' files.
        """
        await self._written()
        self._writing = asyncio.get_running_loop().run_in_executor(self._writer, work)
        # If the attempt ends before the next write, asyncio should not report this one's error beside the attempt's.
        self._writing.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _written(self) -> None:
        while self._writing and not self._writing.done():
            await asyncio.shield(self._writing)
        if self._writing:
            self._writing.result()

    def _add(self, kind: str, step: int, episodes: list[dict[str, Any]], row: Metrics) -> None:
        self._folder.write_episodes(kind, step, episodes)
        self._folder.add_metrics(step, row)
        for tracker in self._trackers:
            with self._not_essential(type(tracker).__name__):
                tracker.add(step, row)
        with self._not_essential("the log"):
            self._outputs.run_log.save()
        if time.monotonic() > self._next_report_at:
            self._next_report_at = time.monotonic() + REPORT_AT_MOST_EVERY_S
            with self._not_essential("the report"):
                self._write_report()

    def _write_report(self) -> None:
        began = time.monotonic()
        with using(self._folder.path):
            page = self._outputs.render_report([StoredRun(self._folder.path)])
        self._folder.write_report(page)
        by_age_s = min(REPORT_AGE_FRACTION * (began - self._attempt_began), REPORT_AT_LEAST_EVERY_S)
        by_cost_s = (time.monotonic() - began) / REPORT_TIME_FRACTION
        self._next_report_at = began + max(REPORT_AT_MOST_EVERY_S, by_age_s, by_cost_s)
