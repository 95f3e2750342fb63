"""Reads a run folder. This takes no lease, so the run may be live."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgpack
from etils import epath

from learner.checksums import check_files
from learner.saves import survey, whole_steps
from paceline.runs.metrics_file import FILE as METRICS_FILE
from paceline.runs.metrics_file import read_metrics
from paceline.runs.record import FORMAT as FORMAT
from paceline.runs.record import read_record
from paceline.settings.config import Config
from policy.base.errors import PacelineError
from policy.base.storage import check_bucket, is_remote, open_path, using

log = logging.getLogger("paceline")

EPISODE_KEYS = {"ticket", "prompt", "text", "tokens", "finish", "reward", "rewards", "advantage"}
"""The episodes of every format have these."""


class StoredRun:
    def __init__(self, path: epath.Path) -> None:
        self.path = path
        self.episode_counts: dict[tuple[str, int], int] = {}
        """How many episodes each file holds, by its kind and number, once `episodes` has begun to read it."""
        self._lost_episodes: list[str] = []

    @cached_property
    def record(self) -> dict[str, Any]:
        """The content of run.json."""
        with self._reading():
            return read_record(self.path)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        rows, _ = self._metrics_and_damage
        return rows

    def losses(self) -> list[str]:
        """Returns sentences about what is missing from the metrics, and from the episodes that have been read."""
        _, damage = self._metrics_and_damage
        with self._reading():
            last_saved = max([self.record.get("exported") or 0, *whole_steps(self.path / "checkpoints")])
        steps = {row["step"] for row in self.metrics}
        # A checkpoint never gets ahead of its steps' rows.
        missing = last_saved - sum(1 <= step <= last_saved for step in steps)
        gaps = []
        if missing:
            first = next(step for step in range(1, last_saved + 1) if step not in steps)
            later = f", nor for {missing - 1:,} more" if missing > 1 else ""
            gaps.append(f"{self.path / METRICS_FILE} has no row for step {first}{later}.")
        return [*damage, *gaps, *self._lost_episodes[:1]]

    def settings_file(self) -> str:
        """Returns the path of config.yaml. It raises if the file has lost settings, which would get their defaults."""
        if damage := self.settings_damage():
            raise PacelineError(f'{damage} Copy it again, or write to it the text that run.json has under "config".')
        return str(self.path / "config.yaml")

    def settings_damage(self) -> str | None:
        """Returns a sentence if config.yaml is missing or cut short. Its owner is free to edit it."""
        file, written = self.path / "config.yaml", self.record.get("config", "").encode().rstrip()
        if not written:
            return None
        with self._reading():
            if not file.exists():
                return f"{file} is missing."
            content = file.read_bytes().rstrip()
        return f"{file} is cut short." if content != written and written.startswith(content) else None

    def revision_for(self, config: Config) -> str | None:
        """Returns the hub commit that the run began with, or None if `config` names another model."""
        return self.record["model_revision"] if self.record["settings"]["model.name"] == config.model.name else None

    def episodes(self, kind: str, number: int) -> Iterator[dict[str, Any]]:
        """Yields one file's episodes as it reads them. If it is missing or damaged, `losses` says so afterwards."""
        file = self.path / kind / f"{number}.msgpack"
        if not file.exists():
            self._lost_episodes.append(f"{file} is missing.")
            return
        try:
            with file.open("rb") as stream:
                unpacker = msgpack.Unpacker(stream, strict_map_key=False)
                count = self.episode_counts[kind, number] = unpacker.read_array_header()
                for _ in range(count):
                    yield _checked_episode(unpacker.unpack())
        except (ValueError, TypeError, msgpack.UnpackException):
            self._lost_episodes.append(f"{file} is cut short or garbled, so some of its episodes are left out.")

    def checkpoint(self, step: int | None) -> int:
        """Returns `step` if that step has a whole checkpoint. For None, it returns the newest step that has one.

        It raises `DamagedCheckpoint` if that checkpoint's files are not those that were saved.
        """
        folder = self.path / "checkpoints"
        steps = whole_steps(folder)
        if step is None:
            self._warn_if_a_later_one_is_lost(steps)
        if not steps:
            raise PacelineError(f"{self.path} has no checkpoint yet. Wait for one: see checkpoint.every.")
        if step is not None and step not in steps:
            raise PacelineError(
                f"{self.path} has no checkpoint of step {step}. Use --step {' or '.join(map(str, steps))}."
            )
        step = step or steps[-1]
        with self._reading():
            check_files(folder / str(step))
        return step

    def _warn_if_a_later_one_is_lost(self, steps: list[int]) -> None:
        folder = self.path / "checkpoints"
        saving, exported = self.record["saving"], self.record["exported"] or 0
        try:
            survey(folder, saving)
        except PacelineError as unmarked:
            if not steps:
                raise
            log.warning(f"{unmarked} Step {steps[-1]} is used in its place.")
            return
        if steps and exported > steps[-1]:
            log.warning(f"{folder / str(exported)} is gone. Step {steps[-1]} is used in its place.")

    @cached_property
    def _metrics_and_damage(self) -> tuple[list[dict[str, Any]], list[str]]:
        with self._reading():
            return read_metrics(self.path)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with using(self.path):
            try:
                yield
            except OSError as error:
                raise PacelineError(f"Cannot read the run in {self.path}: {error}. Check the path.") from None


def _checked_episode(episode: Any) -> dict[str, Any]:
    if not (isinstance(episode, dict) and episode.keys() >= EPISODE_KEYS):
        raise ValueError("This is no episode.")
    return episode


def open_run(name: str) -> StoredRun:
    if not is_run(name):
        raise PacelineError(f"{name} is not a run's folder: it has no run.json. Name <output_dir>/<run_name>.")
    run = StoredRun(open_path(name).expanduser())
    if not (run.path / "run.json").exists():
        raise PacelineError(
            f"{run.path / 'run.json'} is missing, and the run cannot be read without it. Copy it again."
        )
    # A later format is refused before anything else is read.
    _ = run.record
    return run


def is_run(name: str) -> bool:
    """Returns whether the folder holds a run, even one that has lost its run.json."""
    if is_remote(name):
        check_bucket("RUN_FOLDER", name)
    folder = open_path(name).expanduser()
    return (folder / "run.json").exists() or all((folder / entry).exists() for entry in ("config.yaml", "episodes"))
