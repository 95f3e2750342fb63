"""`train`: checks everything that it can, then starts or resumes the run."""

import asyncio
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.driver.shadowing import find_shadowing
from paceline.driver.watchdog import Watchdog
from paceline.runs.log import RunLog
from paceline.settings.config import Config
from policy.base.errors import DiskFull, GivenUp, PacelineError, is_full_disk

if TYPE_CHECKING:
    from paceline.driver.script_objects import Factory, NamedRows, Reward, Rows, ScriptObjects, Tool

log = logging.getLogger("paceline")


def check_working_folder() -> None:
    """Raises if a file here would hide one of paceline's packages from the actors, whose path Ray begins with it."""
    if problem := find_shadowing([str(Path.cwd())]):
        raise PacelineError(problem)


def keep_quiet() -> None:
    """Switches off the advice and the telemetry of Hugging Face's libraries, unless the user has chosen otherwise."""
    for name in ("TRANSFORMERS_NO_ADVISORY_WARNINGS", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ.setdefault(name, "1")


@dataclass(frozen=True)
class Result:
    folder: str
    """The run folder."""
    model: str
    """The final policy, as a Hugging Face folder."""
    metrics: list[dict[str, Any]]
    """The rows of metrics.jsonl."""
    best: str | None = None
    """The version that `checkpoint.best` chose, as a Hugging Face folder, if there is one."""


def train(
    config: Config,
    *,
    rewards: "Reward | Sequence[Reward] | None" = None,
    reward_weights: Sequence[float] | None = None,
    correctness: "Reward | Sequence[Reward] | None" = None,
    dataset: "Rows | NamedRows | None" = None,
    eval_dataset: "Rows | NamedRows | None" = None,
    tools: "Tool | Sequence[Tool] | None" = None,
    environment_factory: "Factory | None" = None,
) -> Result:
    """Trains to `config.steps`, from the run's last checkpoint if it has one. Bad input raises `PacelineError`.

    Each keyword replaces a setting. `rewards` are functions, or entries of `rewards.functions`, and `correctness` is
    one or several of them. A data set is a `datasets.Dataset`, or any other finite iterable of dicts. A dict of data
    sets gives each a name. `tools` and `environment_factory` are as in TRL, and replace `env.tools` and `env.factory`.

    Ctrl-C and SIGTERM save the last finished step, and then raise `KeyboardInterrupt` and `SystemExit`.
    """
    keep_quiet()
    # Imports are late here, so that a mistyped key is reported before the seconds that they take.
    from paceline.driver.script_objects import take_objects

    rows = {"data.train": dataset, "data.eval": eval_dataset}
    config, objects = take_objects(config, rewards, reward_weights, correctness, rows, tools, environment_factory)
    return run_training(config, objects, actor_classes={})


def run_training(config: Config, objects: "ScriptObjects", actor_classes: Mapping[str, type]) -> Result:
    """Does the work of `train`. `actor_classes` replaces the usual classes of the roles that it names."""
    from paceline.runs.folder import RunFolder

    check_working_folder()
    with (
        Watchdog(config.cluster.hang_s) as watchdog,
        closing(RunFolder(config)) as folder,
        RunLog() as run_log,
        _callers_loop_aside(),
    ):
        from paceline.driver.endings import add_advice
        from paceline.driver.launch import launch
        from paceline.driver.recorder import Outputs
        from paceline.report.page import render

        earlier_attempts = folder.attempt
        try:
            launch(config, objects, Outputs(folder, run_log, render), watchdog, actor_classes)
        except Exception as error:
            log.debug(f"error: {error}", exc_info=error.__cause__ if isinstance(error, PacelineError) else error)
            # A `GivenUp` may quote a reward's error, which is about some other disk.
            if is_full_disk(error) and not isinstance(error, DiskFull | GivenUp):
                full = DiskFull(f"The disk of {folder.path} is full.")
                add_advice(full, folder)
                raise full from error
            # Before an attempt has begun, an error is about the input, and nothing has happened to the run.
            if folder.attempt > earlier_attempts:
                add_advice(error, folder)
            raise
        log.info(f"The model is in {folder.model}, and the report in {folder.path / 'report.html'}")
    best = str(folder.best.path) if folder.best.read() else None
    return Result(str(folder.path), str(folder.model), folder.metrics, best)


@contextmanager
def _callers_loop_aside() -> Iterator[None]:
    """Sets aside the event loop that a notebook's cells run in, so that the driver can run its own on this thread.

    On another thread, the driver would not get the notebook's interrupts.
    """
    outer = asyncio._get_running_loop()
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        if outer:
            asyncio._set_running_loop(outer)
            asyncio.set_event_loop(outer)
