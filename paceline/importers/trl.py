"""Translates TRL's settings. TRL counts completions and optimizer updates, and paceline prompts and steps."""

import math
import os
from collections.abc import Mapping
from typing import Any

from paceline.importers.lora import translate_targets
from paceline.importers.table import Rule, Translation
from paceline.importers.trl_batch import count_processes, translate_batch
from paceline.importers.trl_keys import KEYS
from paceline.importers.trl_task import translate_data, translate_environment, translate_prompts, translate_rewards
from policy.base.config import as_list
from policy.base.metric_names import Metric
from policy.base.storage import is_remote

AGGREGATIONS = {
    "dapo": "token_mean",
    "grpo": "sequence_mean",
    "dr_grpo": "fixed_length",
    "cispo": "token_mean",
    "bnpo": "token_mean",
}
SCALINGS = {None: "group", True: "group", False: "none", "group": "group", "batch": "batch", "none": "none"}
SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}
OPTIMIZERS = dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_hf"))
PEFTS_DEFAULT_TARGETS = ["q_proj", "v_proj"]
DEFAULT_CLIP = 0.2
"""Both trainers clip the ratio this far on each side by default."""


def takes_text(path: tuple[str, ...]) -> bool:
    """Returns whether the keys, which may begin with a section's name, lead to a value that TRL takes as text."""
    keys = path if not path or path[0] in KEYS else path[1:]
    if keys[:1] == ("datasets",):
        return keys[-1] != "fraction"
    return len(keys) == 1 and keys[0] in KEYS and KEYS[keys[0]].takes_text


def translate(given: Mapping[str, Any], processes: int | None) -> Translation:
    """Translates TRL's keys, which may stand in sections such as `training:`. TRL ran on `processes` GPUs.

    The result may hold objections, which its `check` raises.
    """
    flat: dict[str, Any] = {}
    for key, value in given.items():
        is_section = key not in KEYS and isinstance(value, dict)
        if is_section:
            flat.update(value)
        else:
            flat[key] = value
    trl = Translation("TRL", KEYS, {str(key): value for key, value in flat.items()})
    processes = count_processes(trl, processes)
    updates_per_step = translate_batch(trl, processes)
    _translate_objective(trl, processes)
    _translate_optimizer(trl, updates_per_step)
    _translate_model(trl)
    translate_data(trl)
    translate_prompts(trl)
    translate_rewards(trl)
    translate_environment(trl)
    _refuse_what_would_be_lost(trl)
    _translate_run_length(trl, updates_per_step)
    _translate_folder(trl)
    _translate_reporting(trl)
    _translate_checkpoints(trl, updates_per_step)
    _translate_evaluation(trl, updates_per_step)
    _translate_best_model(trl)
    trl.differences += [
        "The sampler's logprobs are corrected for token by token, with a cap of 2; TRL with vLLM masks sequences.",
        "Prompts over data.max_prompt_tokens are dropped and counted.",
    ]
    return trl


def _translate_objective(trl: Translation, processes: int | None) -> None:
    trl.set("rl.aggregation", trl.choose("loss_type", AGGREGATIONS), "loss_type")
    if trl["loss_type"] == "bnpo" and (processes or 1) * trl["gradient_accumulation_steps"] > 1:
        trl.refuse_job(
            "loss_type=bnpo over several micro-batches",
            "It averages the tokens of each micro-batch, and paceline those of the whole update, as dapo does",
        )
    trl.set("rl.advantage_scaling", trl.choose("scale_rewards", SCALINGS), "scale_rewards")
    low = trl["epsilon"]
    high = low if trl["epsilon_high"] is None else trl["epsilon_high"]
    if trl["loss_type"] == "cispo":
        if high < 1:
            trl.refuse_job(
                f"loss_type=cispo with epsilon_high={high:g}",
                "With this loss, epsilon_high is the cap on the ratio itself, and paceline has no cap below 1. TRL's "
                "documentation suggests 5",
            )
        trl.set("rl.clipping", "weight", "loss_type")
        # paceline clips at 1 - low and 1 + high, and TRL's CISPO has no lower bound.
        low = 1.0
        high = max(0.0, high - 1)
    if low != DEFAULT_CLIP or high != DEFAULT_CLIP:
        # A ratio is never negative, so every bound from 0 down is the same.
        trl.set("rl.clip_low", min(low, 1.0), "epsilon")
        trl.set("rl.clip_high", high, "epsilon_high")
    if trl["beta"]:
        trl.set("rl.kl_times_ratio", trl["use_bias_correction_kl"], "use_bias_correction_kl")
    if trl["router_aux_loss_coef"] is None:
        trl.differences.append("A mixture of experts gets no load-balancing loss; TRL adds the one in its config.json.")


def _translate_optimizer(trl: Translation, updates_per_step: int) -> None:
    # This call only refuses optimizers other than AdamW.
    trl.choose("optim", OPTIMIZERS)
    trl.set("optimizer.schedule", trl.choose("lr_scheduler_type", SCHEDULES), "lr_scheduler_type")
    trl.set("optimizer.max_grad_norm", max(0, trl["max_grad_norm"]), "max_grad_norm")
    key = "warmup_steps" if trl["warmup_steps"] else "warmup_ratio"
    warmup = trl[key]
    # TRL's constant schedule ignores a warm-up.
    if warmup and trl["lr_scheduler_type"] != "constant":
        # In both trainers, a value below 1 is a fraction of the run.
        trl.set("optimizer.warmup_steps", warmup if warmup < 1 else math.ceil(warmup / updates_per_step), key)
        trl.differences.append("The warm-up begins one step further on: TRL's first update has a learning rate of 0.")


def _translate_model(trl: Translation) -> None:
    if not (trl["bf16"] or trl["fp16"]):
        trl.set("model.dtype", "float32", "bf16")
    if trl["use_peft"]:
        trl.set("model.lora_rank", trl.positive("lora_r"), "lora_r")
        trl.set("model.lora_alpha", trl["lora_alpha"], "lora_alpha")
        translate_targets(trl, "lora_target_modules", PEFTS_DEFAULT_TARGETS)


def _refuse_what_would_be_lost(trl: Translation) -> None:
    if "max_completion_length" in trl.given and trl.given["max_completion_length"] is None:
        trl.objections.append(
            "max_completion_length is unset, and an answer without a limit is unsupported. For the same job, give a "
            "limit that no answer reaches."
        )
    options = trl["model_init_kwargs"]
    if not isinstance(options, dict):
        return
    for key, value in options.items():
        if key == "revision" and value and value != "main":
            trl.refuse_job("revision in model_init_kwargs", KEYS["model_revision"].note)
        elif str(key).startswith(("quantization", "load_in")) and value:
            trl.refuse_job(f"{key} in model_init_kwargs", "paceline trains only unquantised models")


def _translate_run_length(trl: Translation, updates_per_step: int) -> None:
    if trl["max_steps"] > 0:
        trl.set("steps", math.ceil(trl["max_steps"] / updates_per_step), "max_steps")
    else:
        trl.set("epochs", trl["num_train_epochs"], "num_train_epochs")


def _translate_folder(trl: Translation) -> None:
    """Makes TRL's `output_dir` the run's own folder, unless the run has another name or the folder is in use."""
    folder = trl["output_dir"] or ""
    parent, name = os.path.split(folder.rstrip("/"))
    # TRL fills in a missing run_name with output_dir.
    has_own_name = trl["run_name"] not in (None, "", folder, name)
    has_parent = name not in ("", ".", "..", "~")
    # An earlier run may lie inside the folder. A bucket cannot be looked into here, so there it is always assumed.
    may_be_in_use = is_remote(folder) or _holds_other_files(folder)
    if has_parent and not has_own_name and not may_be_in_use:
        trl.set("run_name", name, "output_dir")
        trl.set("output_dir", parent or ".", "output_dir")
        return
    if trl["run_name"]:
        trl.set("run_name", trl["run_name"].replace("/", "-"), "run_name")
    elif name not in (".", ".."):
        trl.set("run_name", name, "output_dir")
    trl.set("output_dir", folder, "output_dir")
    if folder:
        trl.differences.append("The run gets a folder of its own inside output_dir, named after run_name.")


def _holds_other_files(folder: str) -> bool:
    """Returns whether a local folder has files and is not itself a run. They may be TRL's, or an earlier run."""
    try:
        names = os.listdir(os.path.expanduser(folder))
    except (OSError, ValueError):
        return False
    return "run.json" not in names and any(not name.startswith(".") for name in names)


def _translate_reporting(trl: Translation) -> None:
    listed = as_list(trl["report_to"] or [])
    services = set(map(str, listed)) if isinstance(listed, list | tuple) else {str(listed)}
    variables = trl["env"] if isinstance(trl["env"], dict) else {}
    if services & {"wandb", "all"}:
        trl.set("wandb_project", variables.get("WANDB_PROJECT"), "WANDB_PROJECT in env")
        trl.set("wandb_project", trl["wandb_project"], "wandb_project")
        if "wandb_project" not in trl.settings:
            trl.differences.append(
                "report_to asks for Weights & Biases, which gets nothing until you set wandb_project."
            )
    elif "wandb_project" in trl.given:
        trl.applied_rules["wandb_project"] = Rule("no effect", "report_to does not list wandb")
    if services - {"wandb", "all", "tensorboard", "none"}:
        trl.applied_rules["report_to"] = Rule("unsupported", "Metrics go only to TensorBoard and to `wandb_project`")


def _translate_checkpoints(trl: Translation, updates_per_step: int) -> None:
    # YAML reads a bare `no` as false.
    if trl["save_strategy"] in ("no", False):
        trl.set("checkpoint.every", 0, "save_strategy")
    else:
        _translate_interval(trl, "checkpoint.every", "save_strategy", "save_steps", updates_per_step)
    # TRL deletes nothing unless the limit is above 0.
    trl.set("checkpoint.keep", max(0, trl["save_total_limit"] or 0) or "all", "save_total_limit")


def _translate_evaluation(trl: Translation, updates_per_step: int) -> None:
    is_periodic = trl["eval_strategy"] not in (None, "no", False)
    if is_periodic or trl["do_eval"]:
        if not trl["datasets"]:
            trl.set("data.eval", trl["dataset_name"], "dataset_name")
        trl.set("eval.temperature", trl["temperature"], "TRL evaluates at the training temperature")
        trl.set("eval.samples", trl["num_generations_eval"] or trl["num_generations"], "num_generations_eval")
    if is_periodic:
        key = "eval_steps" if trl["eval_steps"] else "logging_steps"
        _translate_interval(trl, "eval.every", "eval_strategy", key, updates_per_step)


def _translate_best_model(trl: Translation) -> None:
    if not trl["load_best_model_at_end"]:
        keys = ["load_best_model_at_end", "metric_for_best_model", "greater_is_better"]
        trl.mark_ignored(keys, "No best model is asked for")
    elif trl["metric_for_best_model"] in ("reward", "eval_reward") and trl["greater_is_better"]:
        trl.set("checkpoint.best", Metric.EVAL_REWARD.value, "metric_for_best_model")
        trl.differences.append("The best version is in the run's best/, and its model/ is always the last.")
    else:
        trl.applied_rules["load_best_model_at_end"] = Rule(
            "unsupported", "Of TRL's metrics, only eval_reward is read. Name one of paceline's in `checkpoint.best`"
        )


def _translate_interval(trl: Translation, setting: str, strategy_key: str, key: str, updates_per_step: int) -> None:
    """Sets `setting` to the number of steps that the updates in `key` come to, where TRL counts in updates."""
    if trl[strategy_key] == "epoch" or 0 < (trl[key] or 0) < 1:
        trl.differences.append(f"{setting} is a number of steps, not a share of the run or an epoch. Set it.")
    elif trl[key]:
        trl.set(setting, math.ceil(trl[key] / updates_per_step), key)
