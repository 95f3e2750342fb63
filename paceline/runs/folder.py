"""Writes the run folder, and decides what a resume keeps of it. docs/runs.md describes the files."""

import json
import logging
import os
import secrets
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack
from etils import epath

from cluster.hosts.connect import in_ray_job
from learner.saves import DamagedCheckpoint
from paceline.runs.best_model import BestModel
from paceline.runs.final_model import changed_files, find_loss
from paceline.runs.first_release import explain_inputs, explain_settings, refuse_if_named_otherwise
from paceline.runs.identity import (
    changed_contents,
    changed_settings,
    check_allowed,
    refuse_changes,
    rewards_match_by_name_only,
    say_what_is_not_compared,
    settings_of,
)
from paceline.runs.lease import Lease
from paceline.runs.metrics_file import MetricsFile
from paceline.runs.resume_point import ResumePoint, find_resume_point
from paceline.runs.retention import remove_checkpoints
from paceline.runs.stored import FORMAT, StoredRun
from paceline.settings.config import Config
from paceline.settings.yaml_files import as_yaml
from policy.base.corrections import Corrections
from policy.base.errors import PacelineError
from policy.base.storage import (
    check_bucket,
    explain_storage_errors,
    file_sizes,
    is_remote,
    make_all_durable,
    make_durable,
    open_path,
    using,
    warn_of_soft_delete,
    write_whole,
)

log = logging.getLogger("paceline")

COMPILED = ".compiled"
FOLDERS = "best", "checkpoints", "episodes", "eval", "logs", "model", "start", "tensorboard"


@dataclass(frozen=True)
class Origin:
    """What an attempt is trained from. A resume compares this with what run.json holds."""

    contents: dict[str, str]
    """A digest for each setting that names files."""
    model_revision: str | None
    """The model's commit on the hub, if it comes from there."""
    parameters: int
    """The number of the model's parameters, which shows whether a checkpoint can fit it."""
    teacher_revision: str | None = None
    """The teacher's commit on the hub, if it comes from there."""


class RunFolder:
    """A run's folder, as its driver uses it.

    Opening it only reads. `hold` takes the lease, and nothing else is written before `begin_attempt`.
    """

    def __init__(self, config: Config) -> None:
        check_allowed(config)
        self.config = config
        root = output_root(config)
        self._remote = is_remote(root)
        self._lease: Lease | None = None
        self._resume_point: ResumePoint | None = None
        self._found_by_learner: dict[int, DamagedCheckpoint] = {}
        if self._remote:
            check_bucket("output_dir", root, for_checkpoints=True)
        self.path = _path_of(config)
        self.checkpoints = self.path / "checkpoints"
        self.model = self.path / "model"
        self.best = BestModel(self.path)
        self.tensorboard = self.path / "tensorboard"
        # The compilation cache lies beside the runs, so that all of them use it.
        self.compiled = open_path(root) / COMPILED
        self._read()

    @property
    def attempt(self) -> int:
        return self._record["attempts"]

    @property
    def id(self) -> str:
        """A random id, which tells this run from an earlier one in the same place and stays with it if it moves."""
        return self._record["id"]

    @property
    def revision(self) -> str | None:
        """The hub commit that the run began with. A resume keeps to it, and so to the same reference model."""
        return StoredRun(self.path).revision_for(self.config) if self._has_results else None

    @property
    def teacher_revision(self) -> str | None:
        """The hub commit of the teacher that the run began with, unless the settings name another teacher now."""
        if self._has_results and self._record["settings"].get("teacher.name") == self.config.teacher.name:
            return self._record.get("teacher_revision")
        return None

    @property
    def log_file(self) -> epath.Path:
        return self.path / "logs" / f"attempt-{self.attempt}.log"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return [self.row(step) for step in self._metrics.steps]

    @property
    def is_finished(self) -> bool:
        """Whether the last step's model is there. A damaged checkpoint is no reason to train that model again."""
        return self._record["exported"] == self.config.steps and not self._loss_in_model()

    @property
    def is_saving(self) -> bool:
        """Whether a save has begun and not ended."""
        return self._record["saving"] is not None

    def row(self, step: int) -> dict[str, Any]:
        return self._metrics.row(step)

    def hold(self) -> None:
        """Takes the lease of an existing run, or raises if that run is live.

        A new run takes its lease only in `begin_attempt`, so that bad input leaves no folder behind.
        """
        self._check_writable()
        if self._remote:
            warn_of_soft_delete("output_dir", str(self.path))
        if self.attempt:
            self._lease = Lease(self.path)
            self._read()

    def resume_step(self) -> int:
        """Returns the step of the newest undamaged checkpoint, or 0. It refuses settings of another run."""
        if not self.attempt:
            refuse_if_named_otherwise(self.config, _path_of)
        point = self._resume_point = self._find_resume_point()
        if point.step or point.damaged:
            self._has_results = True
        if self._has_results:
            self._warn_of_losses()
            changes = changed_settings(self._record["settings"], self.config)
            current = {key: value for key, value in settings_of(self.config).items() if key in changes}
            refuse_changes(changes, self.config, self.path, explain_settings(self._record, current))
        exported = self._record["exported"] or 0
        reached = max(point.step, exported)
        if reached > self.config.steps:
            raise PacelineError(
                f"steps={self.config.steps}, but {self.path} is already at step {reached}. Raise steps, or use another "
                "run_name."
            )
        if self.is_finished:
            self._warn_of_damage_in_finished_run(point)
            return reached
        point.check()
        if exported > point.step and not point.damaged:
            gone = f"{self.path} reached step {exported}, but that checkpoint is gone from {self.checkpoints}"
            if not point.step:
                raise PacelineError(f"{gone}, and to start over would overwrite its results. Use another run_name.")
            log.warning(f"{gone}. The run goes on from step {point.step}.")
        return point.step

    def note_damage(self, damage: DamagedCheckpoint) -> None:
        """Makes the next `resume_step` pass over a checkpoint that the learner could not restore."""
        self._found_by_learner[damage.step] = damage

    def check_same_origin(self, origin: Origin, corrections: Corrections | None = None) -> None:
        """Refuses to resume with another model, other rows or other rewards, unless `allow_changes` names them.

        `corrections` are those that were noted while the inputs were loaded.
        """
        if not self._has_results:
            return
        corrected = explain_inputs(self._record, corrections or {})
        # Adapters on other projections may have just as many parameters.
        has_other_targets = "model.lora_targets" in changed_settings(self._record["settings"], self.config)
        if origin.parameters != self._record["parameters"] or has_other_targets:
            advice = "Use another run_name."
            if corrected:
                advice = f"{corrected} Finish the run with that paceline, or use another run_name."
            raise PacelineError(
                f"{self.path} was trained with model.name={self._record['settings']['model.name']}, and "
                f"{self.config.model.name}, or its LoRA adapter, has another shape. {advice}"
            )
        changes = changed_contents(self._record["contents"], origin.contents)
        by_name_only = rewards_match_by_name_only(self._record, self.config)
        if by_name_only:
            changes.pop("rewards.functions", None)
        refuse_changes(changes, self.config, self.path, corrected)
        if corrected:
            log.warning(f"{corrected} Any further steps are trained with the correction.")
        say_what_is_not_compared(self.config, self.path, by_name_only)

    def begin_attempt(self, start: int, origin: Origin) -> None:
        """Records a new attempt, and removes what came after the checkpoint of step `start`, to be done again."""
        with using(self.path):
            self._begin_attempt(start, origin)

    def _begin_attempt(self, start: int, origin: Origin) -> None:
        if not self._lease:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lease = Lease(self.path)
            if self._read_record() != self._record:
                raise PacelineError(f"Another driver has just used {self.path}. Run the command again.")
        self._lease.confirm()
        # This comes before any write, since an unfinished save may be what filled the disk.
        if self._resume_point:
            self._resume_point.clear_the_way()
        self._resume_point = None
        self._found_by_learner.clear()
        settings = as_yaml(self.config.model_dump(exclude={"allow_changes"}))
        exported = self._record["exported"]
        self.mark(
            # The digests in `origin` have the meaning of the current format, whichever the run began with.
            format=FORMAT,
            first_format=self._record.get("first_format", self._record["format"]),
            id=self._record.get("id") or secrets.token_hex(8),
            attempts=self.attempt + 1,
            saving=None,
            settings=settings_of(self.config),
            config=settings,
            steps=self.config.steps,
            **vars(origin),
        )
        if exported and exported > start:
            # The run has gone back to an earlier checkpoint, and has to reach that step again.
            self.mark(exported=None)
        for name in ("episodes", "eval", "logs"):
            (self.path / name).mkdir(exist_ok=True)
        make_durable(self.path.parent)
        if not self._remote:
            # Users try a task here and then send its folder to a cluster. Ray would refuse an upload with a run in it.
            self._write(self.path / ".rayignore", b"*\n")
        # Without a checkpoint, even the evaluation of step 0 is made again, since the model may have changed.
        self._remove_results_after(start or -1)
        self._write(self.path / "config.yaml", settings.encode())

    def _remove_results_after(self, last_kept: int) -> None:
        for name in ("episodes", "eval"):
            for file in list((self.path / name).glob("*.msgpack")):
                if file.stem.isdecimal() and int(file.stem) > last_kept:
                    file.unlink()
        self._confirm_lease()
        self._metrics.keep_up_to(last_kept)

    def write_episodes(self, kind: str, number: int, episodes: list[dict[str, Any]]) -> None:
        self._write(self.path / kind / f"{number}.msgpack", msgpack.packb(episodes, default=array.tolist))

    def add_metrics(self, step: int, values: dict[str, Any]) -> None:
        self._confirm_lease()
        self._metrics.add(step, values)

    def complete_metrics(self) -> None:
        """Brings metrics.jsonl up to date in a bucket, for those who read only that file."""
        self._confirm_lease()
        self._metrics.take_in_recent()

    def remove_checkpoints(self, steps: list[int]) -> None:
        if steps:
            self._confirm_lease()
            with using(self.path):
                remove_checkpoints(self.checkpoints, steps)

    def change_best(self, change: Callable[[BestModel], None]) -> None:
        self._confirm_lease()
        with using(self.path):
            change(self.best)

    def write_report(self, page: bytes) -> None:
        self._write(self.path / "report.html", page)

    def mark(self, **changes: Any) -> None:
        """Changes these fields of run.json. An export is recorded with its files, once they are on the disk."""
        if changes.get("exported"):
            make_all_durable(self.model)
            changes["model_files"] = file_sizes(self.model)
        self._write(self.path / "run.json", json.dumps(self._record | changes).encode())
        self._record |= changes

    def close(self) -> None:
        if self._lease:
            self._lease.release()

    def _find_resume_point(self) -> ResumePoint:
        with using(self.path):
            return find_resume_point(self.checkpoints, self._record["saving"], self._found_by_learner)

    def _loss_in_model(self) -> str | None:
        return find_loss(self.model, self._record.get("model_files", {}))

    def _warn_of_losses(self) -> None:
        """Names the damaged files that the run can do without."""
        stored = StoredRun(self.path)
        for loss in stored.losses():
            log.warning(loss)
        if damage := stored.settings_damage():
            log.warning(damage)
        if self._record["exported"] == self.config.steps and (loss_in_model := self._loss_in_model()):
            log.warning(f"{loss_in_model} The model has to be exported again.")

    def _warn_of_damage_in_finished_run(self, point: ResumePoint) -> None:
        for damage in point.damaged:
            log.warning(damage.finding)
        for file in changed_files(self.model, self._record.get("model_files", {})):
            log.warning(f"{file} has changed since the export. Remove it, and the same command writes it again.")

    def _check_writable(self) -> None:
        if self._remote:
            with explain_storage_errors("output_dir", str(self.path)):
                (self.path / ".probe").write_text("")
                (self.path / ".probe").unlink(missing_ok=True)
            return
        existing = next(folder for folder in (Path(self.path), *Path(self.path).parents) if folder.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise PacelineError(f"Cannot write {self.path}: {existing} is not a writable folder. Change output_dir.")
        for name in FOLDERS:
            if Path(self.path, name).is_file():
                raise PacelineError(f"{self.path / name} is a file, where the run needs a folder. Move it away.")

    def _read(self) -> None:
        with using(self.path):
            self._record = self._read_record()
        self._metrics = MetricsFile(self.path, StoredRun(self.path).metrics)
        self._has_results = bool(self._record["exported"] or any(self._metrics.steps))

    def _read_record(self) -> dict[str, Any]:
        try:
            if (self.path / "run.json").exists():
                return StoredRun(self.path).record
            if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise PacelineError(
                    f"{self.path} holds files, but no run.json, so it is not a paceline run. Use another run_name, or "
                    "copy that file again."
                )
        except OSError as error:
            raise PacelineError(
                f"Cannot read the run in {self.path}: {error}. Check output_dir and run_name."
            ) from None
        return {"format": FORMAT, "attempts": 0, "exported": None, "saving": None}

    def _confirm_lease(self) -> None:
        assert self._lease
        self._lease.confirm()

    def _write(self, file: epath.Path, content: bytes) -> None:
        self._confirm_lease()
        write_whole(file, content)


def _path_of(config: Config) -> epath.Path:
    return open_path(output_root(config)) / config.run_name


def output_root(config: Config) -> str:
    """Returns the folder that holds the runs, as an absolute path or a gs:// path."""
    default = "~/paceline-runs" if in_ray_job() else "runs"
    given = config.output_dir or os.environ.get("PACELINE_OUTPUT_DIR") or default
    if is_remote(given):
        return given
    if "://" in given:
        raise PacelineError(f"output_dir={given} is neither a folder nor a gs:// path. Use one of those.")
    folder = Path(os.path.expanduser(given)).absolute()
    if in_ray_job() and "working_dir_files" in folder.resolve().parts:
        raise PacelineError(
            f"output_dir={given} lies in the job's working folder, which Ray deletes. Use an absolute path."
        )
    return str(folder)
