"""Translates the keys that define the task in TRL and in Open R1: the rows, prompts, rewards and tools."""

import os
import re
from typing import Any

from pydantic import ValidationError

from paceline.importers.table import Translation
from policy.base.config import Section, as_list
from rollout.user_code import Kind, UserCode

ONE_DATA_SET = {
    "dataset_name": "data.train",
    "dataset_config": "data.subset",
    "dataset_train_split": "data.train_split",
    "dataset_test_split": "data.eval_split",
}
FILE_LOADERS = "json", "csv", "parquet"
"""As a data set's path, each of these says only what format its `data_files` have."""
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
REWARDS = {"accuracy_reward": "math", "reasoning_accuracy_reward": "math", "think_format_reward": "format"}
OPEN_R1_REWARDS = {"accuracy": "math", "format": "format"}
OPEN_R1_FORMAT = r"<think>\n.*\n</think>\n<answer>\n.*\n</answer>(\n.*)?"
OPEN_R1_KEYS = "dataset_prompt_column", "system_prompt", "chat_template"
OVERLONG = "get_soft_overlong_punishment"
OVERLONG_LIMIT = 1280
OVERLONG_BUFFER = 256
"""TRL's command line gives its length penalty this limit and this buffer, whatever `max_completion_length` is."""


class Source(Section):
    """One entry of `datasets`, which holds the arguments of `load_dataset`."""

    path: str
    name: str | None = None
    split: str = "train"
    data_dir: str | None = None
    data_files: str | list[str] | dict[str, str | list[str]] | None = None
    columns: list[str] | None = None
    fraction: float | None = None


def translate_data(trl: Translation) -> None:
    if not trl["datasets"]:
        for key, setting in ONE_DATA_SET.items():
            trl.set(setting, trl[key], key)
        trl.mark_ignored(["test_split_size"], "TRL reads it only with `datasets`")
        return
    trl.mark_ignored(list(ONE_DATA_SET), "`datasets` takes its place")
    sources = _read_sources(trl)
    choices = {(source.name, source.split) for source in sources if not source.data_files}
    are_alike = len(choices) == 1
    if are_alike:
        ((subset, split),) = choices
        trl.set("data.subset", subset, "datasets")
        trl.set("data.train_split", split, "datasets")
    trl.set("data.train", [entry for source in sources for entry in _entries(trl, source, are_alike)], "datasets")
    held_out = trl["test_split_size"]
    if held_out and held_out >= 1:
        trl.objections.append(
            "test_split_size as a number of rows is unsupported. For the same job, give it as a fraction of the rows."
        )
    else:
        trl.set("data.eval_fraction", held_out, "test_split_size")


def _read_sources(trl: Translation) -> list[Source]:
    listed = trl["datasets"]
    try:
        return [Source.model_validate(entry) for entry in (listed if isinstance(listed, list) else [None])]
    except ValidationError:
        trl.objections.append(
            "datasets should list entries such as '- path: lab/rows', whose keys are among "
            f"{', '.join(Source.model_fields)}. Correct it."
        )
        return []


def _entries(trl: Translation, source: Source, are_alike: bool) -> list[str]:
    """Returns the source as entries of `data.train`. If all sources are alike, other settings name their split."""
    if source.fraction is not None:
        trl.refuse_job(
            "fraction in datasets",
            "TRL keeps only the first rows of each source. data.weights also sets a ratio, but draws from all rows",
        )
    if source.columns:
        trl.differences.append(f"All columns of {source.path} are kept, where `columns` chooses some.")
    if source.path in FILE_LOADERS and source.data_files:
        files = source.data_files.get(source.split, []) if isinstance(source.data_files, dict) else source.data_files
        names = [files] if isinstance(files, str) else files
        if not names or (source.split != "train" and not isinstance(source.data_files, dict)):
            trl.refuse_job(f"split={source.split} of the data_files in datasets", "paceline reads each file whole")
        return [os.path.join(source.data_dir or "", name) for name in names]
    if source.data_files or source.data_dir:
        trl.objections.append(
            f"Choosing some files of {source.path} in datasets is unsupported. For the same job, download them and "
            "list them under data_files, with path: json, csv or parquet."
        )
    if are_alike:
        return [source.path]
    if os.path.exists(source.path) or not HUB_ID.fullmatch(source.path):
        if (source.name, source.split) != (None, "train"):
            trl.objections.append(
                f"A name or a split for the folder {source.path} alone in datasets is unsupported. For the same job, "
                "list its files under data_files, with path: json, csv or parquet."
            )
        return [source.path]
    return [f"{source.path}:{source.name or ''}:{source.split}"]


def translate_prompts(trl: Translation) -> None:
    trl.set("data.max_prompt_tokens", trl["max_prompt_length"], "max_prompt_length")
    names = _reward_names(trl)
    is_open_r1 = any(key in trl.given for key in OPEN_R1_KEYS) or any(name in names for name in OPEN_R1_REWARDS)
    if not is_open_r1:
        trl.set("data.raw_prompts", True, "TRL applies the chat template only to lists of messages")
        return
    trl.set("data.raw_prompts", False, "Open R1 makes each prompt a user's message, with the chat template")
    if any(isinstance(name, str) and "." in name for name in names):
        trl.differences.append(
            "Where a row's prompt is a string, your rewards get strings, and Open R1 gives them lists of messages."
        )


def translate_rewards(trl: Translation) -> None:
    names = _reward_names(trl)
    functions = [_reward_entry(trl, name, number) for number, name in enumerate(names, 1)]
    weights = trl["reward_weights"]
    if functions:
        trl.set("rewards.functions", functions, "reward_funcs")
    elif isinstance(weights, list):
        # The weights need as many functions, so placeholders stand in for those that a script will pass.
        trl.set("rewards.functions", [_placeholder(n + 1) for n in range(len(weights))], "TO DO: name them")
    if "math" in functions:
        trl.set("rewards.marked_only", True, "TRL's accuracy reward pays only for a marked answer")
    if "format" in names:
        trl.set("rewards.format_pattern", OPEN_R1_FORMAT, "Open R1's format reward")
    if "length_penalty" in functions:
        trl.set("rewards.length_buffer", OVERLONG_BUFFER, OVERLONG)
    if "math" in functions or "format" in functions:
        trl.differences.append("math and format are paceline's own, and read answers a little differently from TRL's.")


def _reward_names(trl: Translation) -> list[Any]:
    names = as_list(trl["reward_funcs"] or [])
    return list(names) if isinstance(names, list | tuple) else [names]


def _placeholder(number: int) -> str:
    return f"python:reward_{number}"


def _reward_entry(trl: Translation, name: Any, number: int) -> str:
    """Returns the entry of `rewards.functions` for one entry of `reward_funcs`, or objects and returns a stand-in."""
    if not isinstance(name, str):
        trl.objections.append("reward_funcs takes names. Pass functions as paceline.train(config, rewards=[...]).")
        return _placeholder(number)
    if built_in := (REWARDS | OPEN_R1_REWARDS).get(name):
        return built_in
    if name == OVERLONG and trl["max_completion_length"] == OVERLONG_LIMIT:
        return "length_penalty"
    if entry := _code_entry(name):
        return entry
    trl.objections.append(
        f"reward_funcs has {name}, which is unsupported as a bare name. Write module.function, for a function that "
        "gives the same scores."
    )
    return _placeholder(number)


def translate_environment(trl: Translation) -> None:
    listed = as_list(trl["tools"] or [])
    tools = list(listed) if isinstance(listed, list | tuple) else [listed]
    factories = [trl["environment_factory"]] if trl["environment_factory"] else []
    if entries := _environment_entries(trl, "tools", tools):
        trl.set("env.tools", entries, "tools")
    if entries := _environment_entries(trl, "environment_factory", factories):
        trl.set("env.factory", entries[0], "environment_factory")
    iterations = trl["max_tool_calling_iterations"]
    if iterations is not None:
        # TRL counts the turns whose calls it runs, and the model has one more turn after the last of them.
        trl.set("env.max_turns", max(0, iterations) + 1, "max_tool_calling_iterations, plus the last turn")
    if tools or factories or iterations is not None:
        trl.differences.append(
            "With tools or an environment, each open episode has a process of its own, which shares no state with "
            "the others, and a call may take at most env.timeout_s."
        )


def _environment_entries(trl: Translation, key: str, names: list[Any]) -> list[str]:
    """Returns a setting's entries for the names in `key`, or objects and returns none."""
    entries = [entry for name in names if isinstance(name, str) and (entry := _code_entry(name))]
    if len(entries) < len(names):
        trl.objections.append(
            f"{key} takes only names, written as module.name. Pass a script's own objects as "
            f"paceline.train(config, {key}=...)."
        )
        return []
    return entries


def _code_entry(name: str) -> str | None:
    """Returns how a setting spells `module.name` or `file.py:name`. A name of any other form gives None."""
    if UserCode.parse("", name).kind is Kind.FILE:
        return name
    if not re.fullmatch(r"\w+(\.\w+)+", name):
        return None
    module, _, function = name.rpartition(".")
    file = f"{module.replace('.', '/')}.py"
    is_installed_package = "." in module and not os.path.exists(file)
    return f"{module if is_installed_package else file}:{function}"
