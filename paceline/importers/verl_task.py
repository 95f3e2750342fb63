"""Translates the keys that define the task in verl: the rows and the rewards."""

import os
import re
from typing import NamedTuple

from paceline.importers.table import Translation
from paceline.importers.verl_keys import FUNCTION, OVERLONG

REWARD_MANAGERS = dict.fromkeys(("naive", "dapo", "batch", "prime", "remote"))
SCORED_FROM_ZERO = re.compile(
    r"openai/gsm8k|lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500|numina_\w+"
)
"""Without a custom function, verl gives a mathematical answer from these data sources 0 or 1."""
SCORED_FROM_MINUS_ONE = re.compile(r"math|math_dapo|math_dapo_reasoning|aime.*")
"""These get -1 or 1."""


class Rows(NamedTuple):
    """What the training files hold."""

    total: int
    data_sources: set[str]


def translate_data(verl: Translation) -> Rows | None:
    """Sets the rows, and returns what the training files hold if they are on this machine."""
    for setting, key in ("data.train", "data.train_files"), ("data.eval", "data.val_files"):
        files = verl[key]
        if files is not None:
            verl.set(setting, files if isinstance(files, list) else [files], key)
    limit = verl["data.train_max_samples"]
    if limit > 0:
        verl.set("data.max_rows", limit, "data.train_max_samples")
    if not verl["data.filter_overlong_prompts"]:
        verl.differences.append("Prompts over data.max_prompt_tokens are dropped and counted.")
    rows = _read_rows(verl.settings.get("data.train", []))
    return rows._replace(total=min(rows.total, limit)) if rows and limit > 0 else rows


def translate_rewards(verl: Translation, rows: Rows | None) -> None:
    verl.choose("reward.reward_manager.name", REWARD_MANAGERS)
    weights = _own_function(verl) if verl[FUNCTION + "path"] else _default_function(verl, rows)
    reason = FUNCTION + "path"
    if _translate_overlong_buffer(verl):
        weights["length_penalty"] = verl[OVERLONG + "penalty_factor"]
    verl.set("rewards.functions", list(weights), reason if verl[reason] else "in place of verl's default function")
    if set(weights.values()) != {1}:
        verl.set("rewards.weights", list(weights.values()), "the range of verl's scores, and any penalty_factor")


def _own_function(verl: Translation) -> dict[str, float]:
    """Sets what the user's function needs, and returns its entry of `rewards.functions` with its weight."""
    place, name = verl[FUNCTION + "path"].removeprefix("file://"), verl[FUNCTION + "name"]
    if place.startswith("pkg://"):
        place = place.removeprefix("pkg://").replace("/", ".")
    verl.set("rewards.kwargs", verl[FUNCTION + "reward_kwargs"], FUNCTION + "reward_kwargs")
    verl.set("rewards.correctness", name, FUNCTION + "name")
    verl.differences += [
        f"eval/accuracy counts the answers that {name} scores exactly 1. If it returns a dict, verl's acc is "
        "eval/logged/acc.",
        "A scorer makes one call of a plain function at a time, where verl uses threads. For a slow function, raise "
        "cluster.scorers. A call may take rewards.timeout_s.",
    ]
    return {f"{place}:{name}": 1.0}


def _default_function(verl: Translation, rows: Rows | None) -> dict[str, float]:
    """Does the same for the function that verl would choose by each row's `data_source`."""
    verl.mark_ignored([FUNCTION + "name", FUNCTION + "reward_kwargs"], "No path names a custom function")
    own_way = f"give verl's file for it as {FUNCTION}path"
    sources = rows.data_sources if rows else set()
    signed = {source for source in sources if SCORED_FROM_MINUS_ONE.fullmatch(source)}
    if others := [source for source in sources - signed if not SCORED_FROM_ZERO.fullmatch(source)]:
        verl.refuse_job(f"verl's default function for data_source={min(others)}", f"For the same job, {own_way}")
    verl.set("data.answer_column", "reward_model.ground_truth", "verl's rows keep the answer there")
    verl.set("rewards.marked_only", True, "verl's functions pay only for a marked answer")
    verl.differences.append(
        "math takes the place of verl's default function. It accepts any of ####, \\boxed{} and Answer:, and compares "
        f"values rather than text. For the very same scores, {own_way}, such as verl/utils/reward_score/gsm8k.py."
    )
    if not rows:
        verl.differences.append("data.train could not be read here. Check that all its rows are mathematics.")
    if signed == sources and rows:
        # An advantage does not change if the same number is added to all rewards.
        return {"math": 2.0}
    if signed or not rows:
        verl.differences.append("A wrong answer scores 0, where verl gives -1 for the sources math_dapo and aime.")
    return {"math": 1.0}


def _translate_overlong_buffer(verl: Translation) -> bool:
    """Sets the buffer of DAPO's length penalty, and returns whether there is one."""
    limit_key = "reward.reward_kwargs.max_resp_len"
    if not (verl[OVERLONG + "enable"] and verl["reward.reward_manager.name"] == "dapo"):
        keys = [OVERLONG + "enable", OVERLONG + "len", OVERLONG + "penalty_factor", limit_key]
        verl.mark_ignored(keys, "The length penalty needs both the dapo reward manager and its own enable")
        return False
    if verl[limit_key] not in (None, verl.settings["rollout.max_new_tokens"]):
        verl.refuse_job(f"{limit_key}={verl[limit_key]}", "The length penalty always ends at max_response_length")
    if not verl.positive(OVERLONG + "len"):
        verl.objections.append(f"{OVERLONG}enable needs {OVERLONG}len, as in verl. Add it.")
    verl.set("rewards.length_buffer", verl[OVERLONG + "len"], OVERLONG + "len")
    return True


def _read_rows(files: list[object]) -> Rows | None:
    """Reads the column `data_source` of Parquet files, unless any of them cannot be read from this disk."""
    import pyarrow
    import pyarrow.parquet

    count = 0
    sources = set()
    for file in files:
        try:
            with open(os.path.expanduser(str(file)), "rb") as stream:
                column = pyarrow.parquet.ParquetFile(stream).read(columns=["data_source"]).column("data_source")
        except (OSError, KeyError, pyarrow.ArrowException):
            return None
        count += len(column)
        sources |= set(map(str, column.unique().to_pylist()))
    return Rows(count, sources) if count else None
