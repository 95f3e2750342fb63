"""`train`: checks everything that it can, then starts or resumes the run."""

import logging
import os
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from paceline.config import Config
from paceline.runs.log import RunLog
from policy.errors import PacelineError

log = logging.getLogger("paceline")

QUIET = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class Result:
    folder: str
    """The run folder."""
    model: str
    """The final policy, as a Hugging Face folder."""
    metrics: list[dict[str, Any]]
    """The rows of metrics.jsonl."""


def train(config: Config) -> Result:
    """Trains to `config.steps`, from the run's last checkpoint if it has one. Bad input raises `PacelineError`."""
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    # Imported late, so that a mistyped key is reported before seconds of imports.
    from paceline.runs.folder import RunFolder

    with closing(RunFolder(config)) as folder, RunLog() as run_log:
        start = folder.resume_step()
        if start == config.steps and folder.has_model(start):
            log.info(f"{folder.path} has finished its {start} steps. Raise steps to go on, or change run_name.")
        else:
            from paceline.attempt import run_attempt

            try:
                run_attempt(config, folder, start, run_log)
            except PacelineError as error:
                log.debug(f"error: {error}", exc_info=error.__cause__)
                raise
            except Exception:
                log.debug("The driver failed.", exc_info=True)
                raise
        log.info(f"The model is in {folder.model}")
    return Result(str(folder.path), str(folder.model), folder.metrics)
