"""Translates verl's settings. Both trainers count a batch in prompts, and a step as one batch with all its updates."""

import math
from collections.abc import Mapping
from typing import Any

from paceline.importers.lora import translate_targets
from paceline.importers.table import Translation
from paceline.importers.verl_keys import ACTOR, FILTER, KEYS, MODEL, OPTIM, ROLLOUT, VALIDATION, rule_for
from paceline.importers.verl_task import Rows, translate_data, translate_rewards
from paceline.importers.verl_teacher import learns_from_teacher_alone, translate_teacher
from policy.base.config import as_list

BASELINES = {"grpo": "mean", "grpo_vectorized": "mean", "rloo": "leave_one_out", "rloo_vectorized": "leave_one_out"}
LOSSES = {name: name for name in ("vanilla", "gspo", "cispo")}
AGGREGATIONS = {
    "token-mean": "token_mean",
    "seq-mean-token-mean": "sequence_mean",
    "seq-mean-token-sum-norm": "fixed_length",
    "seq-mean-token-sum": "fixed_length",
    "token-sum": "fixed_length",
}
WITH_K3_GRADIENT = ("low_var_kl", "k3")
WITH_K2_GRADIENT = ("mse", "k2", "low_var_kl+", "k3+", "k2+", "mse+", "k1+", "kl+")
"""While the ratio is 1, the gradient of these estimators is that of k3 times the ratio."""
ENGINES = {name: name for name in ("dp", "fsdp", "fsdp2", "fsdp_turbo", "megatron", "veomni")}
SCHEDULES = {name: name for name in ("constant", "cosine", "linear")}
FILTER_METRICS = dict.fromkeys(("acc", "score", "seq_reward", "seq_final_reward"))
UNLIMITED_DRAWS = 32
"""`rl.max_draws` needs a limit, where verl may draw for ever."""
ALL_ROWS = 1_000_000


def translate(given: Mapping[str, Any]) -> Translation:
    """Translates verl's keys, which are given by their dotted names. The result's `check` raises its objections."""
    rules = {key: rule for key in given if (rule := rule_for(key))}
    verl = Translation("verl", KEYS | rules, given)
    _translate_model(verl)
    rows = translate_data(verl)
    translate_rewards(verl, rows)
    updates_per_step = _translate_batch(verl)
    _translate_advantages(verl)
    _translate_dynamic_sampling(verl)
    _translate_clipping(verl)
    _translate_kl(verl, updates_per_step)
    translate_teacher(verl, updates_per_step)
    _translate_run_length(verl, rows)
    _translate_optimizer(verl, loss_scale=_translate_aggregation(verl))
    _translate_schedule(verl)
    _translate_evaluation(verl)
    _translate_output(verl)
    if verl["algorithm.rollout_correction.rollout_is"] is None:
        verl.differences.append("The sampler's logprobs are corrected for, as with rollout_is=token and a cap of 2.")
    return verl


def _translate_model(verl: Translation) -> None:
    if verl[MODEL + "lora_rank"]:
        verl.set("model.lora_rank", verl[MODEL + "lora_rank"], MODEL + "lora_rank")
        verl.set("model.lora_alpha", verl[MODEL + "lora_alpha"], MODEL + "lora_alpha")
        translate_targets(verl, MODEL + "target_modules", default=["all-linear"])
    else:
        verl.mark_ignored([MODEL + "lora_alpha", MODEL + "target_modules"], "lora_rank is 0")


def _translate_batch(verl: Translation) -> int:
    """Sets the size of a group and the number of mini-batches, and returns the number of updates in a step."""
    if verl.positive(ROLLOUT + "n") > 1 or learns_from_teacher_alone(verl):
        verl.set("rl.group_size", verl[ROLLOUT + "n"], ROLLOUT + "n")
    elif verl["algorithm.adv_estimator"] in BASELINES:
        verl.refuse_job(f"{ROLLOUT}n=1", "An advantage compares an answer with the others to the same prompt")
    prompts = verl.positive("data.train_batch_size")
    per_update = verl.positive(ACTOR + "ppo_mini_batch_size")
    if prompts % per_update:
        verl.objections.append(
            f"{ACTOR}ppo_mini_batch_size={per_update} does not divide data.train_batch_size={prompts}, and updates of "
            "unequal sizes are unsupported. Both count prompts. Check them."
        )
        return 1
    mini_batches = prompts // per_update
    verl.set("rl.mini_batches", mini_batches, f"train_batch_size {prompts} ÷ ppo_mini_batch_size {per_update}")
    if mini_batches > 1:
        verl.differences.append("A mini-batch has whole groups, where verl may sort a group's answers into several.")
    return mini_batches * int(verl.positive(ACTOR + "ppo_epochs"))


def _translate_advantages(verl: Translation) -> None:
    key = "algorithm.adv_estimator"
    if verl[key] == "gae":
        verl.refuse_job(f"{key}=gae, which is verl's default,", "It is PPO with a critic, and paceline has no critic")
        return
    baseline = verl.choose(key, BASELINES)
    verl.set("rl.baseline", baseline, key)
    scaling_key = "algorithm.norm_adv_by_std_in_grpo"
    if baseline == "leave_one_out":
        verl.set("rl.advantage_scaling", "none", key)
        verl.mark_ignored([scaling_key], "RLOO never divides by the standard deviation")
    else:
        verl.set("rl.advantage_scaling", "group" if verl[scaling_key] else "none", scaling_key)


def _translate_dynamic_sampling(verl: Translation) -> None:
    prompts = verl.positive("data.train_batch_size")
    generated = verl.positive("data.gen_batch_size") or prompts
    if not verl[FILTER + "enable"]:
        keys = [FILTER + "metric", FILTER + "max_num_gen_batches", "data.gen_batch_size"]
        verl.mark_ignored(keys, "filter_groups is not enabled")
        return
    if verl[FILTER + "metric"]:
        verl.choose(FILTER + "metric", FILTER_METRICS)
    batches = verl[FILTER + "max_num_gen_batches"]
    if batches > 0:
        verl.set(
            "rl.max_draws", math.ceil(batches * generated / prompts), "max_num_gen_batches × gen ÷ train batch size"
        )
    else:
        verl.set("rl.max_draws", UNLIMITED_DRAWS, "filter_groups, for which verl has no limit")
    verl.differences.append(
        "A group is replaced if its rewards are equal, any length penalty included, whatever filter_groups.metric is. "
        "After rl.max_draws tries it is kept. Replacements do not count towards an epoch, so it has more steps."
    )


def _translate_clipping(verl: Translation) -> None:
    loss_key = ACTOR + "policy_loss.loss_mode"
    loss = verl.choose(loss_key, LOSSES)
    if loss == "vanilla":
        verl.set("rl.dual_clip", verl[ACTOR + "clip_ratio_c"], ACTOR + "clip_ratio_c")
    else:
        verl.mark_ignored([ACTOR + "clip_ratio_c"], "Only the vanilla loss has a dual clip")
    if loss == "gspo":
        verl.set("rl.ratio_level", "sequence", loss_key)
    if loss == "cispo":
        verl.set("rl.clipping", "weight", loss_key)

    # Each side has a default of its own, so clip_ratio counts only for a side that is set to null.
    sides = [ACTOR + "clip_ratio_low", ACTOR + "clip_ratio_high"]
    low, high = [ACTOR + "clip_ratio" if verl.given.get(side, 0) is None else side for side in sides]
    # A ratio is never negative, so every bound from 0 down is the same.
    verl.set("rl.clip_low", min(verl[low], 1.0), low)
    verl.set("rl.clip_high", verl[high], high)
    if [low, high] == sides:
        verl.mark_ignored([ACTOR + "clip_ratio"], "verl reads it only where clip_ratio_low or clip_ratio_high is null")


def _translate_kl(verl: Translation, updates_per_step: int) -> None:
    key = ACTOR + "kl_loss_type"
    if not (verl[ACTOR + "use_kl_loss"] and verl[ACTOR + "kl_loss_coef"]):
        verl.mark_ignored([ACTOR + "kl_loss_coef", key], "The loss has no KL term")
        return
    verl.set("rl.kl_weight", verl[ACTOR + "kl_loss_coef"], ACTOR + "kl_loss_coef")
    if verl[key] in WITH_K3_GRADIENT:
        verl.differences.append("A token's KL estimate has no upper bound, where verl cuts it off at 10.")
    elif verl[key] in WITH_K2_GRADIENT and updates_per_step == 1:
        verl.set("rl.kl_times_ratio", True, key)
    else:
        verl.refuse_job(
            f"{key}={verl[key]}", "paceline has low_var_kl and, with one update in a step, the gradient of mse and k3+"
        )


def _translate_aggregation(verl: Translation) -> float:
    """Sets `rl.aggregation`, and returns how many times larger verl's loss is than paceline's."""
    key = ACTOR + "loss_agg_mode"
    aggregation = verl.choose(key, AGGREGATIONS)
    if verl[key] != "seq-mean-token-sum-norm":
        verl.mark_ignored([ACTOR + "loss_scale_factor"], "Only seq-mean-token-sum-norm reads it")
    if verl[ACTOR + "policy_loss.loss_mode"] == "gspo":
        if aggregation != "sequence_mean" and "rl.kl_weight" in verl.settings:
            verl.refuse_job(
                f"{key}={verl[key]} with gspo", "verl applies it to the KL term alone, and paceline averages both alike"
            )
        verl.set("rl.aggregation", "sequence_mean", "verl's gspo always averages within each answer first")
        return 1
    verl.set("rl.aggregation", aggregation, key)
    length = max(1, verl.settings["rollout.max_new_tokens"])
    scales = {
        "seq-mean-token-sum-norm": length / (verl.positive(ACTOR + "loss_scale_factor") or length),
        "seq-mean-token-sum": length,
        "token-sum": length * verl.positive(ACTOR + "ppo_mini_batch_size") * verl.positive(ROLLOUT + "n"),
    }
    return float(scales.get(verl[key], 1))


def _translate_optimizer(verl: Translation, loss_scale: float) -> None:
    engines = {verl.choose(key, ENGINES) for key in ("model_engine", ACTOR + "strategy")}
    if verl[OPTIM + "weight_decay"] and "megatron" not in engines:
        verl.set("optimizer.decay_all", True, "verl decays norms and biases too")
    match verl[OPTIM + "betas"]:
        case [first, second]:
            verl.set("optimizer.beta1", first, OPTIM + "betas")
            verl.set("optimizer.beta2", second, OPTIM + "betas")
        case None:
            pass
        case _:
            verl.refuse_value(OPTIM + "betas", "It should be two numbers, such as [0.9,0.999].")

    # Up to version 0.7, verl read actor.grad_clip. Its later versions accept that key and read the other.
    clip_key = OPTIM + "clip_grad"
    if verl[clip_key] == verl.default(clip_key) and verl[ACTOR + "grad_clip"] != verl[clip_key]:
        clip_key = ACTOR + "grad_clip"
        verl.differences.append(
            "actor.grad_clip is applied, although newer versions of verl read only optim.clip_grad."
        )
    # AdamW's update does not change if the gradient, its clip and epsilon are all divided by the same number.
    for setting, key in ("max_grad_norm", clip_key), ("epsilon", OPTIM + "override_optimizer_config.eps"):
        reason = key if loss_scale == 1 else f"{key} ÷ {loss_scale:g}, since the loss is that much smaller here"
        verl.set(f"optimizer.{setting}", verl[key] / loss_scale, reason)


def _translate_schedule(verl: Translation) -> None:
    is_megatron = "megatron" in (verl["model_engine"], verl[ACTOR + "strategy"])
    if is_megatron:
        key = OPTIM + "lr_decay_style"
    else:
        key = OPTIM + ("warmup_style" if verl[OPTIM + "warmup_style"] else "lr_scheduler_type")
    schedule = verl.choose(key, SCHEDULES)
    verl.set("optimizer.schedule", schedule, key)
    shape_keys = [OPTIM + name for name in ("min_lr_ratio", "min_lr", "lr_min", "num_cycles")]
    if schedule == "constant":
        verl.mark_ignored(shape_keys, "The learning rate does not decay")
    for shape_key in shape_keys:
        if schedule != "constant" and verl[shape_key] != verl.default(shape_key):
            verl.refuse_job(shape_key, "The learning rate falls once, to 0")

    ratio_key = OPTIM + "lr_warmup_steps_ratio"
    if verl[OPTIM + "lr_warmup_steps"] > 0:
        verl.set("optimizer.warmup_steps", verl[OPTIM + "lr_warmup_steps"], OPTIM + "lr_warmup_steps")
    elif verl[ratio_key] and "steps" in verl.settings:
        verl.set("optimizer.warmup_steps", int(verl[ratio_key] * verl.settings["steps"]), ratio_key)
    elif verl[ratio_key] >= 1:
        verl.refuse_job(f"{ratio_key}={verl[ratio_key]:g}", "For the same job, give lr_warmup_steps")
    elif verl[ratio_key]:
        verl.set("optimizer.warmup_steps", verl[ratio_key], ratio_key)
    if verl.settings.get("optimizer.warmup_steps"):
        verl.differences.append("The warm-up begins one step further on: verl's first step has a learning rate of 0.")


def _translate_run_length(verl: Translation, rows: Rows | None) -> None:
    """verl stops at its last step or at the end of its last epoch, whichever comes first."""
    steps = verl.positive("trainer.total_training_steps")
    epochs = verl.positive("trainer.total_epochs")
    if steps and not (rows and rows.total // verl.positive("data.train_batch_size") * epochs < steps):
        verl.set("steps", steps, "trainer.total_training_steps")
        if not rows:
            verl.differences.append(f"The run has all its steps, where verl stops early after {epochs} epochs.")
        return
    verl.set("epochs", epochs, "trainer.total_epochs")
    verl.mark_ignored(["trainer.total_training_steps"], "total_epochs ends the run first")
    verl.differences.append("An epoch has every row, where verl leaves out those that do not fill a last batch.")


def _translate_evaluation(verl: Translation) -> None:
    every = max(0, verl["trainer.test_freq"])
    if not every and not verl["trainer.val_before_train"]:
        verl.set("eval.prompts", 0, "verl never validates with this test_freq and val_before_train")
        return
    verl.set("eval.every", every, "trainer.test_freq")
    if verl["data.val_max_samples"] > 0:
        verl.set("eval.prompts", verl["data.val_max_samples"], "data.val_max_samples")
        verl.differences.append(
            "Evaluation takes the first eval.prompts rows of each data_source, where verl draws as many from them all."
        )
    else:
        verl.set("eval.prompts", ALL_ROWS, "verl validates on every row")
    verl.set("eval.temperature", verl[VALIDATION + "temperature"], VALIDATION + "temperature")
    if verl[VALIDATION + "temperature"]:
        verl.set("eval.samples", verl[VALIDATION + "n"], VALIDATION + "n")
        verl.set("eval.top_k", max(0, verl[VALIDATION + "top_k"]), VALIDATION + "top_k")
        verl.set("eval.top_p", verl[VALIDATION + "top_p"], VALIDATION + "top_p")
    else:
        verl.mark_ignored([VALIDATION + name for name in ("n", "top_k", "top_p")], "Validation is greedy")
    if not (every and verl["trainer.val_before_train"]):
        verl.differences.append("Evaluation runs both before and after training.")


def _translate_output(verl: Translation) -> None:
    verl.set("run_name", verl["trainer.experiment_name"].replace("/", "-"), "trainer.experiment_name")
    if folder := verl["trainer.default_local_dir"]:
        verl.set("output_dir", folder, "trainer.default_local_dir")
        verl.differences.append("The run gets a folder of its own inside output_dir, named after run_name.")
    if verl["trainer.resume_mode"] == "disable":
        verl.differences.append("The same command resumes the run. For a new run, change run_name.")
    verl.set("checkpoint.every", max(0, verl["trainer.save_freq"]), "trainer.save_freq")
    keep_key = "trainer.max_actor_ckpt_to_keep"
    verl.set("checkpoint.keep", max(0, verl[keep_key] or 0) or "all", keep_key)

    listed = as_list(["wandb"] if verl["trainer.logger"] is None else verl["trainer.logger"])
    loggers = set(map(str, listed)) if isinstance(listed, list) else {str(listed)}
    if "wandb" in loggers:
        verl.set("wandb_project", verl["trainer.project_name"], "trainer.project_name")
    else:
        verl.mark_ignored(["trainer.project_name"], "trainer.logger does not list wandb")
    if others := loggers - {"console", "wandb", "tensorboard", "file"}:
        verl.differences.append(
            f"Metrics go to the run folder and TensorBoard, and not to {', '.join(sorted(others))}."
        )
