"""Decides whether a command resumes the experiment that a run folder holds, or is another experiment.

A resume compares some settings by their values, and the model, the rows and the rewards by digests of their content.
run.json keeps both, so what goes into a digest is part of the run folder's format.
"""

import hashlib
import io
import logging
import shlex
import sysconfig
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from etils import epath

from paceline.runs.stored import StoredRun
from paceline.settings.config import Config
from paceline.settings.keys import RENAMED, SETTINGS, flatten
from policy.base.errors import PacelineError
from policy.base.storage import Mirror, is_remote
from policy.files.adapter import adapter_digest
from policy.files.maxtext import find_checkpoint
from policy.files.source import SMALL_FILES, TOKENIZER_FILES, ModelSource
from rollout.config import parse_reward
from rollout.environments.kinds import EnvironmentCode
from rollout.user_code import Kind, UserCode

log = logging.getLogger("paceline")

BY_CONTENT = "model.name", "data.train", "rewards.functions", "env.tools", "env.factory", "teacher.name"
"""These settings are compared by a digest. Their paths may change: Ray gives each upload of a folder a new one."""
CHANGED_CONTENT = {
    "model.name": "another model",
    "data.train": "other rows",
    "rewards.functions": "other code",
    "env.tools": "other code",
    "env.factory": "other code",
    "teacher.name": "another model, or none,",
}
FREE = ("data.eval", "data.eval_split", "data.transform", "rl.max_lag", "rl.max_policy_gap")
"""These settings may change in a resume, although the others of their sections may not."""
BY_VALUE = (
    "seed",
    "model.lora_rank",
    "model.lora_alpha",
    "model.lora_targets",
    *(key for key in SETTINGS if key.startswith(("data.", "rl.", "optimizer.")) and key not in BY_CONTENT + FREE),
    "rewards.weights",
    "rewards.kwargs",
    "rewards.sources",
    "rewards.marked_only",
    "rewards.format_pattern",
    "rewards.length_buffer",
    "teacher.weight",
    "env.max_turns",
    "env.call_format",
    "rollout.max_new_tokens",
    "rollout.temperature",
    "rollout.stop_strings",
    "compat.settings",
)
EARLIER_QUICKSTART_ROWS = ["shipped:sums/train.jsonl"]
QUICKSTART_ROWS = ["shipped:people/train.jsonl"]
SAMPLES = 256
"""A file of weights is read in this many places. Training changes a model all over, and the whole may be 100 GB."""
SAMPLE_BYTES = 1 << 16
LAST_BYTECODE_FORMAT = 1
"""Up to this format, the rewards' digest covered the bytecode of a script's own functions."""


def settings_of(config: Config) -> dict[str, Any]:
    """Returns the settings that run.json keeps for a resume to compare."""
    values = flatten(config.model_dump(mode="json"))
    return {key: values[key] for key in (*BY_CONTENT, *BY_VALUE)}


def changed_settings(saved: Mapping[str, Any], config: Config) -> dict[str, str]:
    """Describes each setting whose value differs from the saved one, by its key."""
    saved = {RENAMED.get(key, key): value for key, value in saved.items()}
    current = settings_of(config)
    changes = {}
    for key in BY_VALUE:
        # A setting that is newer than the run had its default.
        old = saved.get(key, SETTINGS[key].default)
        if current[key] != old:
            changes[key] = f"{key}={old}, not {current[key]}"
    return changes


def changed_contents(saved: Mapping[str, str], contents: Mapping[str, str]) -> dict[str, str]:
    """Describes each digest that differs from the saved one, by its setting's key."""
    # A run without tools, a factory or a teacher has no digest for them.
    before = {key: saved.get(key) if key.startswith(("env.", "teacher.")) else saved[key] for key in BY_CONTENT}
    changed = [key for key in BY_CONTENT if contents.get(key) != before[key]]
    return {key: f"{CHANGED_CONTENT[key]} in {key}" for key in changed}


def rewards_match_by_name_only(record: Mapping[str, Any], config: Config) -> bool:
    """Returns whether run.json holds a digest of bytecode, and the rewards still have the names that it lists.

    Such a digest cannot be made again. It covers all of the run's rewards at once, so their files go unchecked too.
    """
    if record["format"] > LAST_BYTECODE_FORMAT:
        return False
    saved = [parse_reward(entry) for entry in record["settings"]["rewards.functions"]]
    if not any(code.kind is Kind.OBJECT for code in saved):
        return False
    return list(map(_name_without_path, saved)) == list(map(_name_without_path, config.rewards.parsed_functions))


def check_allowed(config: Config) -> None:
    """Refuses an `allow_changes` that names a setting which no resume compares."""
    if unknown := set(config.allow_changes) - {*BY_CONTENT, *BY_VALUE}:
        raise PacelineError(
            f"allow_changes names {min(unknown)}, which no resume compares. "
            f"It takes: {', '.join(BY_CONTENT + BY_VALUE)}."
        )


def refuse_changes(changes: Mapping[str, str], config: Config, folder: epath.Path, corrected: str = "") -> None:
    """Raises unless `allow_changes` names each of the changes.

    `corrected` says what paceline itself reads differently since the run began, if anything.
    """
    refused = [key for key in changes if key not in config.allow_changes]
    if not refused:
        return
    _refuse_earlier_quickstart(config, folder)
    trained = f"{folder} was trained with {'; and with '.join(changes[key] for key in refused)}."
    allow = f"allow_changes={','.join(config.allow_changes + refused)}"
    if corrected:
        raise PacelineError(
            f"{trained} {corrected} To go on with what is read now, add {allow}. For a new run, use another run_name."
        )
    raise PacelineError(f"{trained} For a new run, use another run_name. To resume, undo the change, or add {allow}.")


def say_what_is_not_compared(config: Config, folder: epath.Path, by_name_only: bool) -> None:
    """Tells the owner of a resumed run which edits to its rewards would go unnoticed."""
    functions = config.rewards.parsed_functions
    of_script = [code.name for code in functions if code.kind is Kind.OBJECT]
    of_files = [code.name for code in functions if code.kind is Kind.FILE]
    if by_name_only:
        log.warning(
            f"{folder} was written by an earlier paceline, which identified a script's own reward by its "
            "bytecode. Only the names of the reward functions are compared this time, so an edit to their code "
            "goes unnoticed. Once training has resumed, later resumes compare their source."
        )
    elif of_script:
        log.warning(
            f"A resume compares the name, the source and the numbers of {', '.join(of_script)}. The code that a reward "
            "calls is not compared, nor are the strings and other objects that it uses. If you have changed those, "
            "the run goes on with other rewards."
        )
    elif of_files:
        log.info(f"A resume compares the file of {', '.join(of_files)}. The modules that it imports are not compared.")


def _refuse_earlier_quickstart(config: Config, folder: epath.Path) -> None:
    """Gives a run of the earlier quickstart a message of its own.

    Its owner has changed no setting, so the advice to undo or allow a change would mislead.
    """
    saved_rows = StoredRun(folder).record["settings"].get("data.train")
    if saved_rows != EARLIER_QUICKSTART_ROWS or config.data.train != QUICKSTART_ROWS:
        return
    new_name = f"run_name={config.run_name}-json"
    # The message gives the whole path, since whoever uses make has not activated the environment.
    program = Path(sysconfig.get_path("scripts"), "paceline")
    resume = shlex.join([str(program), "train", str(folder / "config.yaml"), f"output_dir={folder.parent}"])
    raise PacelineError(
        f"{folder} holds a run of the earlier quickstart, which trained on sums. The quickstart now trains on JSON.\n"
        f"To start the new one beside it, add {new_name} to your command, or type:\n"
        f"  make quickstart ARGS={new_name}\n"
        "To go on with the old one, in which a sum that is cut off now earns nothing, type:\n"
        f"  {resume}"
    )


def prompts_digest(rows_digest: str, model: ModelSource) -> str:
    """Adds to the rows' digest a chat template or a tokenizer that is not the one that the model's files name."""
    if not model.edited_files:
        return rows_digest
    return hashlib.sha256(repr([rows_digest, sorted(model.edited_files.items())]).encode()).hexdigest()


def model_digest(model: ModelSource) -> str:
    """Returns a hub model's commit, or else a digest of the model's small files, its weights and its adapters."""
    if model.saved:
        base = replace(model, saved=())
        if model.is_wholly_saved:
            before = model.revision or hashlib.sha256(_small_files(base)).hexdigest()
        else:
            before = model_digest(base)
        return hashlib.sha256(repr([before, *(saved.digest for saved in model.saved)]).encode()).hexdigest()
    if model.adapters:
        adapters = [adapter_digest(location, TOKENIZER_FILES) for location in model.adapters]
        return hashlib.sha256(repr([model_digest(replace(model, adapters=())), *adapters]).encode()).hexdigest()
    if model.revision and not model.weights:
        return model.revision
    digest = hashlib.sha256(_small_files(model))
    for part in _parts_of_weights(model):
        digest.update(part)
    return digest.hexdigest()


def _small_files(model: ModelSource) -> bytes:
    folder = model.folder(weights=False)
    files = sorted({file for pattern in SMALL_FILES for file in folder.glob(pattern) if file.is_file()})
    return b"".join(file.read_bytes() for file in files)


def _parts_of_weights(model: ModelSource) -> Iterator[bytes]:
    """Yields the checksums of weights in a bucket, or evenly spaced samples of weights on a disk."""
    checkpoint = find_checkpoint(model.weights) if model.weights else None
    place = str(checkpoint or model.weights or model.name)
    if is_remote(place):
        pattern = "*" if checkpoint else "*.safetensors"
        checksums = Mirror("model.name", place, deep=bool(checkpoint)).checksums
        yield repr([checksums[name] for name in sorted(checksums) if fnmatch(name, pattern)]).encode()
        return
    pattern = "**/*" if checkpoint else "*.safetensors"
    for file in sorted(filter(Path.is_file, Path(place).glob(pattern))):
        size = file.stat().st_size
        with file.open("rb") as weights:
            for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
                weights.seek(offset)
                yield weights.read(SAMPLE_BYTES)


def environment_digests(code: EnvironmentCode) -> dict[str, str]:
    """Returns the digests of `env.tools` and `env.factory`, for those that are set."""
    by_setting = {"env.tools": code.tools, "env.factory": (code.factory,) if code.factory else ()}
    return {setting: code_digest(functions) for setting, functions in by_setting.items() if functions}


def code_digest(functions: Sequence[UserCode]) -> str:
    """Returns a digest of each function's name, with its file's text or the description of a script's own function."""
    digest = hashlib.sha256()
    for code in functions:
        digest.update(f"{_name_without_path(code)}\n".encode())
        if code.kind is Kind.FILE:
            digest.update(_decode_source(code.file_content()).encode())
        elif code.kind is Kind.OBJECT:
            digest.update(code.description.encode())
    return digest.hexdigest()


def _name_without_path(code: UserCode) -> str:
    return code.name if code.kind is Kind.FILE else str(code)


def _decode_source(content: bytes) -> str:
    """Decodes a file as Python does, so that line endings and a byte-order mark do not count."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    return io.TextIOWrapper(io.BytesIO(content), encoding).read()
