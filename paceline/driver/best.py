"""Exports the version at which `checkpoint.best` is highest.

The learner holds only its newest version, so a version is judged before the next step changes it. An evaluation
measures that version, at any `rl.max_lag`. A step's rewards do so only at `rl.max_lag=0`, and before the step learns.
"""

import asyncio
import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from actors.clock import now
from actors.gang import Gang
from paceline.driver.inputs import Inputs
from paceline.driver.recorder import Recorder
from paceline.driver.saving import Saver
from paceline.metrics.figures import finite, score_metrics
from paceline.runs.best_model import Best, BestModel
from paceline.runs.folder import RunFolder
from paceline.runs.identity import BY_VALUE, settings_of
from policy.base.episodes import Group
from policy.base.errors import PacelineError
from policy.base.metric_names import EVAL_PREFIX

log = logging.getLogger("paceline")

BEARS_ON_SCORES = "data.weights", "env.", "rewards.", "rollout."
"""Of the settings that a resume compares, those that begin so change the score that the same weights get."""


class BestKeeper:
    def __init__(self, inputs: Inputs, learner: Gang, recorder: Recorder, saver: Saver, folder: RunFolder) -> None:
        self._metric = inputs.config.checkpoint.best or ""
        self._measured_with = _measured_with(inputs)
        self._learner = learner
        self._recorder = recorder
        self._saver = saver
        self._folder = folder
        self._best: Best | None = None
        self._has_warned = False

    async def begin(self) -> None:
        """Finds out what an earlier attempt has left. Its best version stays, even if this one goes back before it."""
        if not self._metric:
            return
        await self._change(BestModel.tidy)
        best = self._best = await asyncio.to_thread(self._folder.best.read)
        # A run that starts over measures the starting model again, and may do so with other settings, such as LoRA's.
        starts_over = self._learner.version == 0
        if best and best.version == 0 and (starts_over or best.measured_with != self._measured_with):
            await self._change(BestModel.remove)
            self._best = None
        elif best and best.version > self._learner.version:
            log.info(f"The best version is still {best.version} of attempt {best.attempt}, until another beats it.")

    def has_missed(self, version: int) -> bool:
        """Returns whether an earlier attempt found this version to be the best, and did not get to export it."""
        return self._metric.startswith(EVAL_PREFIX) and self._is_better(self._folder.row(version).get(self._metric))

    async def after_evaluation(self, row: Mapping[str, float | None]) -> None:
        if self._metric.startswith(EVAL_PREFIX):
            await self._judge(row)

    async def before_learning(self, groups: Sequence[Group]) -> None:
        if self._metric and not self._metric.startswith(EVAL_PREFIX):
            await self._judge(finite(score_metrics(groups)))

    def _is_better(self, value: float | None) -> bool:
        """In a tie the earlier version stays."""
        return value is not None and (self._best is None or value > self._best.value)

    async def _judge(self, row: Mapping[str, float | None]) -> None:
        value, version = row.get(self._metric), self._learner.version
        if value is None and not (self._best or self._has_warned):
            self._has_warned = True
            log.warning(f"checkpoint.best={self._metric} has no value for version {version}, so there is no best yet.")
        if value is not None and self._is_better(value):
            began = now()
            await self._export(Best(version, self._folder.attempt, self._metric, value, self._measured_with))
            log.info(
                f"Version {version} has the highest {self._metric} so far, {value:.4g}. "
                f"Its export to {self._folder.best.path} took {now() - began:.1f} s."
            )

    async def _export(self, best: Best) -> None:
        # A save that is still to make its copy could reach one rank before the export, and another after it.
        await self._saver.wait_for_copy()
        try:
            await self._learner.export(str(self._folder.best.staging_for(best)))
        except Exception:
            # If the export has filled the disk, the last step's checkpoint needs that room.
            with suppress(OSError, PacelineError):
                self._folder.change_best(BestModel.tidy)
            raise
        await self._change(lambda model: model.replace_with(best))
        self._best = best

    async def _change(self, change: Callable[[BestModel], None]) -> None:
        """The recorder's thread does the work, since an attempt waits for that thread however it ends."""
        await self._recorder.write(lambda: self._folder.change_best(change))


def check_stored_best(inputs: Inputs, folder: RunFolder) -> None:
    """Refuses a resume whose figures could not be compared with that of `best/`, and warns if it is damaged."""
    metric = inputs.config.checkpoint.best
    if not metric:
        return
    if foreign := folder.best.foreign_weights():
        raise PacelineError(
            f"{folder.best.path} holds {foreign[0]}, which checkpoint.best did not write, and which could be loaded in "
            "place of the best version. Move that folder away."
        )
    best = folder.best.read()
    if folder.best.is_damaged():
        log.warning(f"{folder.best.path} is damaged. The next version that is measured takes its place.")
    # Version 0 is only the starting model, so nothing is lost when it is replaced.
    if best and best.version:
        for setting, value in _measured_with(inputs).items():
            # The run folder compares the model itself, and allows for one that has only moved.
            if setting != "model.name" and best.measured_with.get(setting, value) != value:
                raise PacelineError(
                    f"{folder.best.path} holds version {best.version}, which was chosen with another {setting}, so "
                    "later ones cannot be compared with it. Undo the change, or move that folder away to choose anew."
                )


def describe_best(folder: RunFolder) -> None:
    """Says which version `best/` holds when the run has finished, and whether metrics.jsonl shows a better one."""
    metric = folder.config.checkpoint.best
    if not metric:
        return
    best = folder.best.read()
    if best:
        log.info(f"The best version is {best.version}, with {best.metric} {best.value:.4g}, in {folder.best.path}")
    measured = [row for row in folder.metrics if row.get(metric) is not None]
    if not measured:
        log.warning(f"checkpoint.best={metric} never had a value. The names are in {folder.path / 'metrics.jsonl'}")
        return
    top = max(measured, key=lambda row: row[metric])
    if not best or best.metric != metric or top[metric] > best.value:
        version = top["step"] if metric.startswith(EVAL_PREFIX) else top["step"] - 1
        log.warning(
            f"Version {version} has the highest {metric} in metrics.jsonl, but checkpoint.best chooses only among the "
            "versions that are measured while it is set. If that checkpoint is kept, `paceline export` writes it."
        )


def _measured_with(inputs: Inputs) -> dict[str, Any]:
    config = inputs.config
    metric = config.checkpoint.best or ""
    contents = {setting: digest for setting, digest in inputs.origin.contents.items() if setting != "teacher.name"}
    values = settings_of(config)
    settings = {setting: values[setting] for setting in BY_VALUE if setting.startswith(BEARS_ON_SCORES)}
    settings["checkpoint.best"] = metric
    # The record is published with the model, and these arguments may name private servers.
    kwargs = json.dumps(settings["rewards.kwargs"], sort_keys=True)
    settings["rewards.kwargs"] = hashlib.sha256(kwargs.encode()).hexdigest()
    if metric.startswith(EVAL_PREFIX) and inputs.held_out:
        del contents["data.train"], settings["data.weights"], settings["rollout.temperature"]
        settings |= {f"eval.{name}": value for name, value in config.eval if name != "every"}
        settings |= {
            "eval.prompts": len(inputs.held_out),
            "data.eval": inputs.held_out.digest,
            "rewards.correctness": config.rewards.correctness_names,
        }
    return settings | contents
