import dataclasses
import re

import numpy as np
import pytest
import trl
import yaml
from typer.testing import CliRunner

from paceline import PacelineError, from_trl, load_config
from paceline.cli import app
from paceline.importers.trl_keys import KEYS
from tests.runs import toy_task
from tests.tiny import by_name, make_learner, reference_model
from tests.trl_peer import LONGEST, on_policy_groups, train_trl

# The values of the example in Google's guide from TRL to MaxText.
GUIDE = {"num_train_epochs": 3, "learning_rate": 0.000001, "warmup_ratio": 0.03, "lr_scheduler_type": "cosine"}
GUIDE |= {"max_grad_norm": 1.0, "save_steps": 100, "logging_steps": 10, "per_device_train_batch_size": 16}
GUIDE |= {"gradient_accumulation_steps": 6, "gradient_checkpointing": True, "max_completion_length": 512}
GUIDE |= {"num_generations": 8, "beta": 0.001, "bf16": True, "do_eval": False, "eval_steps": 50, "epsilon_high": 0.2}


def convert(folder, keys, *flags):
    (folder / "trl.yaml").write_text(yaml.safe_dump(keys))
    result = CliRunner().invoke(app, ["convert", "--from", "trl", str(folder / "trl.yaml"), *flags])
    assert result.exit_code == 0, result.output
    (folder / "recipe.yaml").write_text(result.stdout)
    return result.stdout


def settings(**keys):
    return from_trl(model_name_or_path="m", **keys)


def test_every_field_of_real_trl_has_a_row_with_its_default():
    fields = [f for kind in (trl.GRPOConfig, trl.ModelConfig, trl.ScriptArguments) for f in dataclasses.fields(kind)]
    assert {field.name for field in fields} | {"max_prompt_length"} <= KEYS.keys()
    for field in fields:
        rule = KEYS[field.name]
        if (
            rule.fate != "no effect"
            and None not in (rule.default, field.default)
            and not isinstance(rule.default, type)
        ):
            assert rule.default == field.default, field.name


def test_a_whole_saved_config_converts(tmp_path):
    saved = yaml.safe_load(trl.GRPOConfig("out/my-run", use_cpu=True, bf16=False, hub_token="s3cret").to_json_string())
    recipe = convert(tmp_path, saved | {"hub_token": "s3cret"})
    assert all(re.search(rf"#.*\b{key}\b", recipe) for key in saved) and "s3cret" not in recipe
    assert load_config(str(tmp_path / "recipe.yaml"), "model.name=m").run_name == "my-run"


def test_the_guides_config_converts_and_trains(ray_head, tiny, tmp_path):
    recipe = convert(tmp_path, {"training": GUIDE}, "--processes", "4")
    assert "prompts_per_step: 48  # 16 per device × 6 accumulation × 4 processes ÷ 8 generations" in recipe
    assert "TO DO: set model.name" in recipe and all(key in recipe for key in GUIDE)
    task = [argument for argument in toy_task(tmp_path, tiny()) if not argument.startswith(("rl.", "optimizer."))]
    result = ray_head.train(
        str(tmp_path / "recipe.yaml"), *task, "epochs=16", "eval.prompts=0", "cluster.placement=fused"
    )
    config = load_config(f"{result.folder}/config.yaml")
    assert (config.rl.algorithm, config.rl.aggregation, config.data.raw_prompts, config.seed) == (
        "grpo",
        "token_mean",
        True,
        42,
    )
    assert (config.optimizer.schedule, config.optimizer.warmup_steps, config.checkpoint.every) == ("cosine", 0.03, 100)
    assert [(row["learning_rate"], row["grad_norm"] > 0, "kl" in row) for row in result.metrics] == [
        (1e-6, True, True)
    ] * 2


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"loss_type": "grpo", "beta": 0.1, "weight_decay": 0.3, "max_grad_norm": 0.05, "adam_epsilon": 1e-4},
        {"loss_type": "dr_grpo", "scale_rewards": False, "num_iterations": 2, "adam_beta1": 0.5, "adam_beta2": 0.6},
    ],
    ids=str,
)
def test_the_first_step_is_real_trls(tiny, tmp_path, keys):
    keys = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 4,
        "num_generations": 4,
        "temperature": 0.7,
    } | keys
    keys |= {
        "learning_rate": 1e-3,
        "max_completion_length": LONGEST,
        "max_steps": keys.get("num_iterations", 1),
        "lr_scheduler_type": "constant",
    }
    groups, config = on_policy_groups(tiny()), settings(**keys)
    assert (config.rl.prompts_per_step, config.steps) == (len(groups), 1)
    *_, theirs = train_trl(tiny(), groups, tmp_path / "trl", **keys)
    converted = {"temperature": config.rollout.temperature, "max_new_tokens": config.rollout.max_new_tokens}
    learner = make_learner(tiny(), tmp_path, 1, config.rl.model_dump(), config.optimizer.model_dump(), **converted)
    learner.learn(groups)
    ours, before = by_name(learner, learner.state["weights"]), reference_model(tiny()).state_dict()
    gap, move = (
        np.concatenate([(one[n] - theirs[n]).ravel() for n in theirs])
        for one in (ours, {n: before[n].numpy() for n in theirs})
    )
    assert np.linalg.norm(gap) < 1e-3 * np.linalg.norm(move)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (1, 1, 1, 12)),
        (
            {"processes": 2, "gradient_accumulation_steps": 2, "steps_per_generation": 4, "num_iterations": 3},
            (8, 2, 3, 2),
        ),
        ({"generation_batch_size": 32}, (4, 4, 1, 3)),
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 2}, (4, 1, 1, 12)),
    ],
)
def test_batch_arithmetic(keys, expected):
    config = settings(max_steps=12, **keys)
    assert (config.rl.prompts_per_step, config.rl.mini_batches, config.rl.passes, config.steps) == expected


def test_loss_types_become_settings_and_never_presets():
    dapo, cispo, dr = (settings(loss_type=kind, epsilon_high=5).rl for kind in ("dapo", "cispo", "dr_grpo"))
    assert {dapo.algorithm, cispo.algorithm, dr.algorithm} == {"grpo"}
    assert (dapo.objective.max_draws, dapo.objective.mask_cut_off, dapo.objective.clip_high) == (1, False, 5)
    assert (cispo.clipping, cispo.clip_low, cispo.clip_high, dr.advantage_scaling) == ("weight", 1, 4, "group")


def test_rewards_lora_and_evaluation():
    keys = {"reward_funcs": ["accuracy_reward", "own.f", "trl.rewards.think_format_reward"], "dataset_name": "lab/rows"}
    config = settings(use_peft=True, lora_target_modules="all-linear", eval_strategy="steps", eval_steps=5, **keys)
    assert config.rewards.functions == ["math", "own.py:f", "trl.rewards:think_format_reward"]
    assert (config.model.lora.scale, config.data.eval, config.eval.every, config.eval.samples) == (
        2,
        ["lab/rows"],
        5,
        8,
    )
    assert settings(eval_strategy="steps").eval.every == 10


def test_peft_adapts_its_default_projections_unless_others_are_named():
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    for family in "llama", "mistral", "qwen2", "qwen3", "gemma3_text":
        assert settings(use_peft=True).model.lora_targets == defaults[family]
    assert settings(use_peft=True, lora_target_modules=["up_proj", "k_proj"]).model.lora_targets == [
        "k_proj",
        "up_proj",
    ]


def test_the_best_model_is_chosen_by_the_held_out_reward():
    keys = {"load_best_model_at_end": True, "eval_strategy": "steps", "dataset_name": "lab/rows"}
    assert settings(metric_for_best_model="eval_reward", **keys).checkpoint.best == "eval/reward"
    assert settings(metric_for_best_model="eval_loss", **keys).checkpoint.best is None


def test_all_checkpoints_are_kept_without_a_limit():
    assert [settings(save_total_limit=limit).checkpoint.keep for limit in (None, 0, 3)] == ["all", "all", 3]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"top_p": 0.9, "entropy_coef": 0.1}, "top_p is unsupported.*\n- entropy_coef is unsupported"),
        ({"loss_type": "sapo"}, "loss_type=sapo is unsupported"),
        ({"loss_type": "bnpo", "processes": 2}, "bnpo over several micro-batches is unsupported"),
        ({"loss_type": "cispo"}, "the cap on the ratio itself"),
        ({"lr_scheduler_type": "polynomial"}, "paceline has only linear, cosine"),
        ({"optim": "sgd"}, "optim=sgd is unsupported"),
        ({"use_peft": True, "lora_target_modules": ["q_proj", "lm_head"]}, "lm_head in lora_target_modules"),
        ({"per_device_train_batch_size": 6}, "whole groups of 8.*--processes"),
        ({"per_device_train_batch_size": 0}, "greater than 0"),
        ({"num_generations": "many"}, "num_generations=many is not allowed"),
        ({"reward_funcs": len}, "rewards=\\[...\\]"),
        ({"reward_funcs": ["lab/judge-3.1-8B"]}, "Write module.function"),
        ({"model_init_kwargs": {"load_in_4bit": True}}, "load_in_4bit in model_init_kwargs is unsupported"),
        ({"hub_token:s3cret": None}, "TRL's hub_token\\. "),
        ({"num_generation": 4}, "Did you mean num_generations?"),
    ],
)
def test_what_cannot_be_carried_over_is_an_error(keys, message):
    with pytest.raises(PacelineError, match=message):
        settings(**keys)
