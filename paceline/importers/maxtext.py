"""Translates MaxText's settings. Its prompts and rewards are in `maxtext_task.py`."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.importers.maxtext_keys import KEYS, STRATEGIES, TASK
from paceline.importers.table import Translation
from paceline.settings.yaml_files import read_text
from policy.base.config import as_list
from policy.base.errors import PacelineError
from policy.base.storage import is_remote
from policy.files.maxtext import find_checkpoint

MODULE = "paceline.importers.maxtext_task"
REWARDS = "match_format_exactly", "match_format_approximately", "check_numbers"
FIGURES = "corr", "partial_accuracy", "format_accuracy"
"""MaxText's evaluation figures run as reward functions with a weight of 0."""
MODELS = {
    **{f"llama3.1-{n}b{kind}": f"meta-llama/Llama-3.1-{n}B{kind}" for n in (8, 70, 405) for kind in ("", "-Instruct")},
    **{f"qwen2.5-{n}b": f"Qwen/Qwen2.5-{n}B-Instruct" for n in (1.5, 7, 14)},
    **{f"qwen3-{n}b": f"Qwen/Qwen3-{n}B" for n in (0.6, 1.7, 4, 8, 14, 32)},
    "qwen3-30b-a3b": "Qwen/Qwen3-30B-A3B-Thinking-2507",
    "qwen3-30b-a3b-base": "Qwen/Qwen3-30B-A3B-Base",
    "qwen3-235b-a22b": "Qwen/Qwen3-235B-A22B-Thinking-2507",
    "qwen3-480b-a35b": "Qwen/Qwen3-Coder-480B-A35B-Instruct",
    "qwen3.5-35b-a3b": "Qwen/Qwen3.5-35B-A3B",
    "qwen3.5-397b-a17b": "Qwen/Qwen3.5-397B-A17B",
    **{f"gemma3-{n}b": f"google/gemma-3-{n}b-it" for n in (4, 12, 27)},
    **{f"gemma4-e{n}b": f"google/gemma-4-E{n}B-it" for n in (2, 4)},
    "gemma4-26b": "google/gemma-4-26b-a4b-it",
    "gemma4-31b": "google/gemma-4-31b-it",
    "mistral-7b": "mistralai/Mistral-7B-v0.1",
}
"""The model on the hub that MaxText takes for each `model_name`."""
UNREADABLE_CHECKPOINTS = re.compile(r"llama(?!3\.1)|qwen|gemma|mistral")
"""MaxText orders the other Llamas' heads in another way than Llama 3.1's, which the checkpoint does not record."""
AGGREGATIONS = {
    "sequence-mean-token-mean": "sequence_mean",
    "sequence-mean": "sequence_mean",
    "token-mean": "token_mean",
    "sequence-mean-token-scale": "fixed_length",
}
RATIO_LEVELS = {"grpo": "token", "gspo-token": "sequence"}
WITHOUT_TEST_SPLIT = (
    "nvidia/OpenMathInstruct-2",
    "nvidia/OpenMathReasoning",
    "open-r1/OpenR1-Math-220k",
    "bethgelab/CuratedThoughts",
)
STOCK_TEMPLATES = "gsm8k_rl.json", "openmathinstruct2_rl.json"
DIFFERENCES = [
    "steps, epsilon_high, loss_agg_mode and num_iterations always apply; MaxText ignores or fails on each somewhere.",
    "Training samples from the whole distribution, without top-k or top-p, which would bias the gradient.",
    "Master weights are float32; in bfloat16, small updates are rounded away.",
    "The KL term is k3. MaxText's k1 has a gradient that does not depend on the reference.",
    "The warm-up is rounded up to whole steps, and never has a learning rate of 0.",
    "A wrong answer gets penalty_incorrect_answer and a missing one penalty_incorrect_format; MaxText swaps them.",
    "The sampler's logprobs are corrected for, and an advantage's epsilon is 1e-4, not 1e-6.",
]
DEFAULT_CLIP = 0.2
"""Both trainers clip the ratio this far on each side by default."""
HELD_OUT_FRACTION = 0.05


def translate(given: Mapping[str, Any]) -> Translation:
    """Translates MaxText's keys, which are given under the names that `KEYS` has.

    The result may hold objections, which its `check` raises.
    """
    maxtext = Translation("MaxText", KEYS, given, differences=list(DIFFERENCES))
    _translate_model(maxtext)
    with maxtext.collecting_errors():
        _check_checkpoint(maxtext)
    _translate_rollout(maxtext)
    _translate_run_length(maxtext)
    _translate_objective(maxtext)
    _translate_optimizer(maxtext)
    _translate_data(maxtext)
    _translate_evaluation(maxtext)
    _translate_rewards(maxtext)
    _translate_task(maxtext)
    if maxtext["enable_wandb"]:
        maxtext.set("wandb_project", maxtext["wandb_project_name"], "wandb_project_name")
    return maxtext


def _translate_model(maxtext: Translation) -> None:
    name = maxtext["model_name"]
    if maxtext["tokenizer_path"]:
        maxtext.set("model.name", maxtext["tokenizer_path"], "tokenizer_path")
    elif name in MODELS:
        maxtext.set("model.name", MODELS[name], "model_name")
    elif name:
        maxtext.objections.append(
            f"model_name={name} needs tokenizer_path: its hub id or folder. paceline's own key is model.name."
        )
    if maxtext["load_parameters_path"] or name not in MODELS:
        return
    source = maxtext.settings["model.name"]
    if source in MODELS.values() and source.removesuffix("-Instruct") != MODELS[name].removesuffix("-Instruct"):
        maxtext.objections.append(
            f"model_name={name}, but tokenizer_path={source}, whose weights would be trained. To train the model "
            f"that MaxText would, set tokenizer_path={MODELS[name]}."
        )
    elif source != MODELS[name]:
        maxtext.differences.append(f"The weights are those of {source}; MaxText would take {MODELS[name]}.")


def _check_checkpoint(maxtext: Translation) -> None:
    name = maxtext["model_name"]
    weights = maxtext["load_parameters_path"]
    if not (weights and UNREADABLE_CHECKPOINTS.match(name or "")):
        return
    if (is_remote(weights) or os.path.isdir(os.path.expanduser(weights))) and find_checkpoint(
        os.path.expanduser(weights)
    ):
        maxtext.objections.append(
            f"Of MaxText's checkpoints only Llama 3.1's can be read, and model_name is {name}. "
            "Convert it to a Hugging Face folder. If it holds the published weights unchanged, leave "
            "load_parameters_path out instead."
        )


def _translate_rollout(maxtext: Translation) -> None:
    devices = maxtext["rollout_tensor_parallelism"]
    if devices > 1:
        # MaxText's samplers may span hosts and paceline's cannot, so the plan must be free to use fewer devices.
        maxtext.set("rollout.preferred_tensor_parallel", devices, "rollout_tensor_parallelism")
    answer_tokens = maxtext["max_target_length"] - maxtext["max_prefill_predict_length"]
    if answer_tokens < 1:
        maxtext.objections.append(
            "max_target_length counts the prompt too, and leaves no room after max_prefill_predict_length. Raise it."
        )
    else:
        maxtext.set("rollout.max_new_tokens", answer_tokens, "max_target_length - max_prefill_predict_length")


def _translate_run_length(maxtext: Translation) -> None:
    batches = maxtext.positive("num_batches") * maxtext.positive("train_fraction")
    epochs = maxtext.positive("num_epoch")
    # MaxText's `steps` and `checkpoint_period` count optimizer updates.
    updates_per_step = maxtext.positive("num_iterations")
    updates = maxtext.positive("steps")
    if updates is None:
        maxtext.set("steps", max(1, int(batches * epochs)), "num_batches × train_fraction × num_epoch")
    else:
        maxtext.set("steps", math.ceil(updates / updates_per_step), "steps")
    schedule = maxtext["learning_rate_schedule_steps"]
    run_updates = maxtext.settings["steps"] * updates_per_step
    if schedule > 0 and schedule not in (run_updates, updates):
        maxtext.refuse_job(
            f"learning_rate_schedule_steps={schedule}",
            f"The schedule is as long as the run, which has {run_updates} updates",
        )
    if epochs > 1:
        rows = max(1, int(batches * maxtext["batch_size"]))
        maxtext.set("data.max_rows", rows, "num_batches × train_fraction × batch_size")
    every = math.ceil(maxtext["checkpoint_period"] / updates_per_step)
    maxtext.set("checkpoint.every", every if maxtext["enable_checkpointing"] else 0, "checkpoint_period")


def _translate_objective(maxtext: Translation) -> None:
    maxtext.set("rl.aggregation", maxtext.choose("loss_agg_mode", AGGREGATIONS), "loss_agg_mode")
    maxtext.set("rl.ratio_level", maxtext.choose("loss_algo", RATIO_LEVELS), "loss_algo")
    low = maxtext["grpo_epsilon"]
    high = low if maxtext["epsilon_high"] is None else maxtext["epsilon_high"]
    if low != DEFAULT_CLIP or high != DEFAULT_CLIP:
        # A ratio is never negative, so every bound from 0 down is the same.
        maxtext.set("rl.clip_low", min(low, 1.0), "grpo_epsilon")
        maxtext.set("rl.clip_high", high, "epsilon_high")
    if maxtext["use_agentic_rollout"]:
        maxtext.set("rl.max_lag", maxtext["off_policy_steps"], "off_policy_steps")


def _translate_optimizer(maxtext: Translation) -> None:
    fraction = maxtext["warmup_steps_fraction"]
    # paceline would read a value of 1 or more as a number of steps.
    warmup = fraction if fraction < 1 else maxtext.settings["steps"]
    maxtext.set("optimizer.warmup_steps", warmup, "warmup_steps_fraction")
    maxtext.set("optimizer.schedule", "cosine", "MaxText's only schedule")
    maxtext.set("optimizer.decay_all", maxtext["adam_weight_decay"] > 0, "MaxText decays norms too")


def _translate_data(maxtext: Translation) -> None:
    name = maxtext["dataset_name"]
    eval_name = maxtext["eval_dataset_name"]
    if maxtext["hf_train_files"]:
        maxtext.set("data.train", maxtext["hf_train_files"], "hf_train_files")
    else:
        maxtext.set("data.train", name, "dataset_name")
    if maxtext["hf_eval_files"]:
        maxtext.set("data.eval", maxtext["hf_eval_files"], "hf_eval_files")
    elif name == eval_name and name in WITHOUT_TEST_SPLIT:
        maxtext.set("data.eval_fraction", HELD_OUT_FRACTION, "MaxText holds out 5% of this data set")
    elif os.path.isdir(name) and not maxtext.given.get("eval_dataset_name"):
        maxtext.set("data.eval", name, "dataset_name")
    else:
        maxtext.set("data.eval", eval_name, "eval_dataset_name")
    processor = maxtext["dataset_processor_path"] or MODULE
    maxtext.set("data.transform", f"{processor}:process_data", "dataset_processor_path")
    maxtext.set("data.raw_prompts", True, "process_data applies the chat template")


def _translate_evaluation(maxtext: Translation) -> None:
    batch_size = maxtext["eval_batch_size"] if maxtext["eval_batch_size"] > 0 else maxtext["batch_size"]
    batches = maxtext["num_test_batches"]
    maxtext.set("eval.prompts", batches * batch_size, "num_test_batches × eval_batch_size")
    maxtext.set("eval.every", max(0, maxtext["eval_interval"]) if batches else 0, "eval_interval")

    given = maxtext["generation_configs"]
    if not (isinstance(given, dict) and all(isinstance(options, dict) for options in given.values())):
        maxtext.objections.append(
            "generation_configs maps names to settings. To choose one, use eval_sampling_strategy."
        )
        return
    strategies = dict(STRATEGIES)
    for name, options in given.items():
        strategies[name] = STRATEGIES.get(name, STRATEGIES["greedy"]) | options
    chosen = maxtext.choose("eval_sampling_strategy", strategies)
    is_greedy = chosen["eval_top_k"] == 1 or not chosen["eval_temperature"]
    if not is_greedy:
        for name, value in chosen.items():
            # For example, eval_top_k becomes eval.top_k.
            maxtext.set(str(name).replace("_", ".", 1), value, "eval_sampling_strategy")
        maxtext.set("eval.samples", maxtext["num_eval_passes"], "num_eval_passes")


def _translate_rewards(maxtext: Translation) -> None:
    file = maxtext["reward_functions_path"]
    names = as_list(maxtext["reward_functions"] or [])
    if not isinstance(names, list):
        maxtext.refuse_value("reward_functions", "It should list names, with commas between them.")
        names = []
    elif bool(file) != bool(names):
        maxtext.objections.append(
            "reward_functions_path and reward_functions go together. With only one, MaxText trains on its stock "
            "rewards. For that job leave both out, and for your own rewards set both."
        )
        names = []
    rewards = [f"{file}:{name}" for name in names] or [f"{MODULE}:{name}" for name in REWARDS]
    figures = [f"{MODULE}:{name}" for name in FIGURES]
    weights = [1] * len(rewards) + [0] * len(figures)
    maxtext.set("rewards.functions", rewards + figures, "reward_functions")
    maxtext.set("rewards.weights", weights, "the last three are MaxText's evaluation figures")
    maxtext.set("rewards.correctness", "corr", "MaxText's accuracy")


def _translate_task(maxtext: Translation) -> None:
    """Sets the `compat` group, from which `maxtext_task.py` builds the `tmvp_config` that users' functions get."""
    settings = {key: maxtext[key] for key in TASK if maxtext[key] != maxtext.default(key)}
    template = maxtext["data_template_path"]
    if Path(template).name in STOCK_TEMPLATES and not os.path.exists(template):
        maxtext.differences.append(
            "The stock prompt asks for the same tags in other words, and without Gemma's turn markers."
        )
    else:
        with maxtext.collecting_errors():
            settings["template"] = _read_prompt_template(template)
    chat_template = maxtext["chat_template"]
    if not chat_template and maxtext["chat_template_path"]:
        with maxtext.collecting_errors():
            chat_template = _read_chat_template(maxtext["chat_template_path"])
    if chat_template:
        settings["chat_template"] = chat_template
    left_out = (*TASK, "hf_access_token", "chat_template")
    context = {key: maxtext[key] for key in maxtext.given if key in KEYS and key not in left_out}
    maxtext.set("compat.module", MODULE, "calls process_data and the rewards as MaxText does")
    maxtext.set("compat.settings", settings or None, "the tags, scores and templates")
    maxtext.set("compat.context", context or None, "the rest of tmvp_config")


def is_prompt_template(path: str) -> bool:
    """Returns whether a file holds the prompt's template. A tokenizer's template has other keys, or is Jinja."""
    if path.endswith("_rl.json"):
        return True
    try:
        return path.endswith(".json") and "TEMPLATE" in json.loads(read_text(path))
    except (PacelineError, ValueError, TypeError, RecursionError):
        # The translation reads the file again, and reports this among its other objections.
        return False


def _read_prompt_template(path: str) -> dict[str, str]:
    try:
        template = json.loads(read_text(path))
        return {key: str(template[key]) for key in ("SYSTEM_PROMPT", "TEMPLATE")}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise PacelineError(
            f"data_template_path={path} must be JSON with SYSTEM_PROMPT and TEMPLATE. Correct it."
        ) from None


def _read_chat_template(path: str) -> str:
    try:
        return str(json.loads(read_text(path))["chat_template"]) if path.endswith(".json") else read_text(path)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise PacelineError(
            f"chat_template_path={path} must be Jinja, or JSON with chat_template. Correct it."
        ) from None
