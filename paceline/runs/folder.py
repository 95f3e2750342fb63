"""The run folder: what lies where, and what a resume keeps. docs/runs.md describes the files."""

import json
import os
from pathlib import Path
from typing import Any

import msgpack
from etils import epath
from omegaconf import OmegaConf

from cluster.connect import in_ray_job
from paceline.config import Config
from paceline.recipe import flatten, load_config
from policy.errors import PacelineError

FORMAT = 1

# A run with another value for one of these is another experiment, and must not pass for a resume.
DEFINING = (
    "seed",
    "model.name",
    "data.train",
    "data.subset",
    "data.max_prompt_tokens",
    "data.chat_template_kwargs",
    "data.raw_prompts",
    "rewards.functions",
    "rewards.weights",
    "rl.algorithm",
    "rl.prompts_per_step",
    "rl.group_size",
    "rl.kl_weight",
    "optimizer.",
    "rollout.max_new_tokens",
    "rollout.temperature",
)


class RunFolder:
    """Nothing is written before `begin_attempt`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        # A job's working folder is temporary.
        root = (
            config.output_dir
            or os.environ.get("PACELINE_OUTPUT_DIR")
            or ("~/paceline-runs" if in_ray_job() else "runs")
        )
        self._remote = "://" in root
        if self._remote and not root.startswith("gs://"):
            raise PacelineError(f"output_dir={root} is neither a folder nor a gs:// path. Use one of those.")
        self.path = epath.Path(root if self._remote else Path(root).expanduser().absolute()) / config.run_name
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.tensorboard = self.path / "tensorboard"
        try:
            self._record = self._read_record()
            file = self.path / "metrics.jsonl"
            lines = file.read_text().splitlines() if file.exists() else []
            self._rows: dict[int, dict[str, Any]] = {row["step"]: row for row in map(json.loads, filter(None, lines))}
        except ImportError:
            raise PacelineError(f"output_dir={root} needs the gcsfs package. Install it, or the tpu extra.") from None
        except (OSError, ValueError) as error:
            raise PacelineError(
                f"Cannot read the run in {self.path}: {error}. Check output_dir and run_name."
            ) from None

    @property
    def attempt(self) -> int:
        return self._record["attempts"]

    @property
    def exported(self) -> int | None:
        """The version in `model/`."""
        return self._record["exported"]

    @property
    def log_file(self) -> epath.Path:
        return self.path / "logs" / f"attempt-{self.attempt}.log"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        return [self._rows[step] for step in sorted(self._rows)]

    def row(self, step: int) -> dict[str, Any]:
        return self._rows.get(step, {})

    def resume_step(self) -> int:
        """The newest checkpoint's step, or 0. Refuses settings that do not belong to this run."""
        start = 0
        if self.checkpoints.exists():
            from learner.checkpoint import saved_steps

            start = max(saved_steps(self.checkpoints), default=0)
        if start or max(self._rows, default=0):
            self._check_same_experiment()
        if (self.exported or 0) > start and self.exported != self._config.steps:
            raise PacelineError(
                f"{self.path} reached step {self.exported}, but that checkpoint is gone, and to go on would overwrite "
                "its results. Use another run_name."
            )
        start = max(start, self.exported or 0)
        if start > self._config.steps:
            raise PacelineError(
                f"steps={self._config.steps}, but {self.path} is already at step {start}. Raise steps, or use another "
                "run_name."
            )
        return start

    def check_writable(self) -> None:
        if self._remote:
            return
        existing = next(folder for folder in (Path(self.path), *Path(self.path).parents) if folder.exists())
        if not (existing.is_dir() and os.access(existing, os.W_OK)):
            raise PacelineError(f"Cannot write {self.path}: {existing} is not a writable folder. Change output_dir.")

    def begin_attempt(self, start: int) -> None:
        """Removes what came after the checkpoint. Those steps are done again."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._update_record(attempts=self.attempt + 1)
        for name in ("episodes", "eval", "logs"):
            (self.path / name).mkdir(exist_ok=True)
        # Without a checkpoint all begins again, the first evaluation too: the model may be another.
        last_kept = start or -1
        for name in ("episodes", "eval"):
            for file in list((self.path / name).glob("*.msgpack")):
                if file.stem.isdecimal() and int(file.stem) > last_kept:
                    file.unlink()
        self._rows = {step: row for step, row in self._rows.items() if step <= last_kept}
        self._write_metrics()
        self._write(self.path / "config.yaml", OmegaConf.to_yaml(self._config.model_dump()).encode())

    def write_episodes(self, kind: str, number: int, episodes: list[dict[str, Any]]) -> None:
        self._write(self.path / kind / f"{number}.msgpack", msgpack.packb(episodes))

    def add_metrics(self, step: int, values: dict[str, Any]) -> None:
        self._rows[step] = {"step": step} | self.row(step) | values
        self._write_metrics()

    def mark_exported(self, version: int) -> None:
        self._update_record(exported=version)

    def _read_record(self) -> dict[str, Any]:
        file = self.path / "run.json"
        if not file.exists():
            if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise PacelineError(f"{self.path} holds files that are not a paceline run. Use another run_name.")
            return {"format": FORMAT, "attempts": 0, "exported": None}
        record = json.loads(file.read_text())
        if record["format"] > FORMAT:
            raise PacelineError(
                f"{self.path} has format {record['format']}, and this paceline reads up to {FORMAT}. Upgrade paceline."
            )
        return record

    def _check_same_experiment(self) -> None:
        saved = flatten(load_config(str(self.path / "config.yaml")).model_dump())
        for key, value in flatten(self._config.model_dump()).items():
            if key.startswith(DEFINING) and value != saved[key]:
                raise PacelineError(
                    f"{self.path} was trained with {key}={saved[key]}, not {value}. "
                    "Use another run_name for a new run, or the old value to resume."
                )

    def _update_record(self, **changes: Any) -> None:
        self._record |= changes
        self._write(self.path / "run.json", json.dumps(self._record).encode())

    def _write_metrics(self) -> None:
        self._write(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in self.metrics).encode())

    def _write(self, file: epath.Path, content: bytes) -> None:
        """Whole or not at all. An object store does that by itself, and cannot rename."""
        if self._remote:
            file.write_bytes(content)
        else:
            partial = file.with_name(f".{file.name}.partial")
            partial.write_bytes(content)
            os.replace(partial, file)
