"""verl's commands convert to the same job. The scripts, rows and functions here are written in the form of verl's."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from paceline import PacelineError, load_config
from paceline.cli import app
from paceline.commands.convert import convert

A = "actor_rollout_ref."
BASE = ["algorithm.adv_estimator=grpo", A + "rollout.n=4", A + "model.path=m", "data.train_files=rows.parquet"]
SCRIPT = r"""#!/usr/bin/env bash
set -xeuo pipefail
CHIP=${CHIP:-$(python3 -c 'import torch_npu' 2>/dev/null && echo npu || echo gpu)}
MODEL=${MODEL:-lab/base-1B}
prompts=${PROMPTS:-64}
rate=3e-6
cards=$(nvidia-smi -L | wc -l)
case "$CHIP" in
    npu) rate=1e-7 ;;
    gpu) tuning=(+actor_rollout_ref.rollout.engine_kwargs.vllm.swap_space=8) ;;
esac
files="['$PWD/rows.parquet', '$PWD/more.parquet']"
rows=(
    data.train_files="$files" data.val_files=held_out.parquet  # One file for each task.
    data.train_batch_size=$prompts
    data.max_response_length=$((4 * 2))
    '+data.apply_chat_template_kwargs={enable_thinking: false}'
)
ray job submit --no-wait -- env PYTHONUNBUFFERED=1 python3 -m verl.trainer.main_ppo "${rows[@]}" "${tuning[@]}" \
    algorithm.adv_estimator=grpo \
    actor_rollout_ref.model.path="$MODEL" \
    actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.actor.optim.lr=$rate \
    actor_rollout_ref.actor.ppo_mini_batch_size=$((prompts / 2)) \
    actor_rollout_ref.actor.use_kl_loss=True \
    actor_rollout_ref.actor.fsdp_config.param_offload=False \
    custom_reward_function.path=score.py \
    +custom_reward_function.reward_kwargs.per_digit=0.125 \
    trainer.logger='["console"]' \
    trainer.n_gpus_per_node=$cards \
    trainer.experiment_name=sums_$(date +%m%d) \
    "$@" 2>&1 | tee "train_$(date +%s).log"
"""
FUNCTION = """
def compute_score(data_source, solution_str, ground_truth, extra_info, per_digit):
    assert data_source.startswith("lab/") and ground_truth == str(2 * extra_info["index"])
    digits = sum(map(str.isdigit, solution_str))
    return {"score": per_digit * digits, "digits": digits, "pred": solution_str}
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.sh").write_text(SCRIPT)


def write_rows(file, *sources):
    rows = [
        {
            "data_source": source,
            "prompt": [{"role": "user", "content": f"{n} + {n} = ?"}],
            "reward_model": {"style": "rule", "ground_truth": str(2 * n)},
            "extra_info": {"index": n},
        }
        for n, source in enumerate(sources)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)


def recipe_of(*words):
    return convert("verl", words[0], None, words[1:])


def config_of(*words):
    with open("recipe.yaml", "w") as file:
        file.write(recipe_of(*words))
    return load_config("recipe.yaml")


def job(*overrides):
    return config_of(*BASE, *overrides)


def test_a_launch_script_converts_and_accounts_for_every_key(tmp_path):
    config = config_of("train.sh", "data.seed=5")
    assert config.data.train == [f"{tmp_path}/rows.parquet", f"{tmp_path}/more.parquet"]
    assert (config.model.name, config.run_name, config.seed, config.wandb_project) == ("lab/base-1B", "sums", 5, None)
    assert (config.rl.prompts_per_step, config.rl.mini_batches, config.rl.group_size) == (64, 2, 8)
    assert (config.optimizer.learning_rate, config.rollout.max_new_tokens, config.rl.kl_weight) == (3e-6, 8, 0.001)
    assert (config.rewards.functions, config.rewards.kwargs) == (["score.py:compute_score"], {"per_digit": 0.125})
    assert config.data.chat_template_kwargs == {"enable_thinking": False}
    recipe = recipe_of("train.sh")
    keys = re.findall(r"(\w+(?:\.\w+)+)=", SCRIPT.replace(".per_digit", ""))
    assert len(keys) > 15 and all(re.search(rf"#.*{key}\b", recipe) for key in keys)


def test_verls_defaults_are_carried_over():
    config = job()
    rl, optimizer = config.rl.objective, config.optimizer
    assert (rl.aggregation, rl.advantage_scaling, rl.dual_clip, rl.kl_weight) == ("token_mean", "group", 3, 0)
    assert (config.rl.prompts_per_step, config.rl.mini_batches, config.rl.passes, config.epochs) == (1024, 4, 1, 30)
    assert (optimizer.weight_decay, optimizer.decay_all, optimizer.schedule) == (0.01, True, "constant")
    assert (config.data.max_prompt_tokens, config.checkpoint.keep, config.wandb_project) == (
        512,
        "all",
        "verl_examples",
    )
    assert config.eval.prompts > 100_000


def test_a_command_is_the_same_job_however_it_is_given(tmp_path):
    words = ["python3", "-m", "verl.trainer.main_ppo", *BASE, "++trainer.total_epochs=2"]
    pasted = "$ VLLM_USE_V1=1 " + " \\ \r\n  ".join(words) + "\r\n"
    (tmp_path / "pasted.txt").write_bytes(b"\xef\xbb\xbf" + pasted.encode())
    (tmp_path / "lines.txt").write_text("\n".join(words[3:]))
    (tmp_path / "docker.sh").write_text(f"docker run image bash -lc '{' '.join(words)}'")
    expected = recipe_of(*words[3:])
    for arguments in words, [pasted], ["-"], ["pasted.txt"], ["lines.txt"], ["bash", "docker.sh"]:
        result = CliRunner().invoke(app, ["convert", "--from", "verl", *arguments], input=pasted)
        assert result.stdout == expected, result.output


def test_hydras_values_references_and_configs(tmp_path, monkeypatch):
    monkeypatch.setenv("ROWS", "/rows")
    (tmp_path / "own.yaml").write_text("defaults: [ppo_megatron_trainer, _self_]\ndata: {max_prompt_length: 99}")
    config = job(
        "--config-path=.",
        "--config-name",
        "own",
        "data.train_files=[${oc.env:ROWS}/a.parquet, 'b, c.parquet']",
        "data.max_response_length=${data.max_prompt_length}",
        "trainer.experiment_name=007",
        A + "actor.optim={betas: [0.8, .9], weight_decay: 1e-1}",
        "trainer.total_training_steps=5",
        "~trainer.total_training_steps",
        "reward.custom_reward_function={path: 'pkg://lab.rewards', name: f}",
        "+reward.custom_reward_function.reward_kwargs={a: {b: [1, null]}, c: '1'}",
    )
    assert config.data.train == ["/rows/a.parquet", "b, c.parquet"]
    assert (config.rollout.max_new_tokens, config.run_name, config.epochs) == (99, "007", 30)
    assert (config.optimizer.beta2, config.optimizer.weight_decay, config.optimizer.decay_all) == (0.9, 0.1, False)
    assert (config.rewards.functions, config.rewards.kwargs) == (["lab.rewards:f"], {"a": {"b": [1, None]}, "c": "1"})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("algorithm.adv_estimator=rloo", "rl.baseline=leave_one_out rl.advantage_scaling=none"),
        ("algorithm.norm_adv_by_std_in_grpo=False", "rl.advantage_scaling=none"),
        ("@actor.loss_agg_mode=seq-mean-token-mean", "rl.aggregation=sequence_mean"),
        ("@actor.loss_agg_mode=seq-mean-token-sum-norm", "rl.aggregation=fixed_length"),
        (
            "@actor.loss_agg_mode=seq-mean-token-sum data.max_response_length=100",
            "rl.aggregation=fixed_length rollout.max_new_tokens=100 "
            "optimizer.max_grad_norm=0.01 optimizer.epsilon=1e-10",
        ),
        (
            "@actor.policy_loss.loss_mode=gspo",
            "rl.ratio_level=sequence rl.aggregation=sequence_mean rl.dual_clip=null",
        ),
        (
            "@actor.policy_loss.loss_mode=cispo @actor.clip_ratio_low=10",
            "rl.clipping=weight rl.clip_low=1 rl.dual_clip=null",
        ),
        ("@actor.clip_ratio=0.1 @actor.kl_loss_coef=0.5 @actor.optim.min_lr_ratio=0.1 @model.lora_alpha=1", ""),
        (
            "@actor.clip_ratio=0.1 @actor.clip_ratio_high=null @actor.clip_ratio_c=10",
            "rl.clip_high=0.1 rl.dual_clip=10",
        ),
        (
            "@actor.use_kl_loss=True @actor.kl_loss_type=mse @actor.ppo_mini_batch_size=1024",
            "rl.kl_weight=0.001 rl.kl_times_ratio=true rl.mini_batches=1",
        ),
        ("@actor.ppo_epochs=2 @actor.grad_clip=0.5", "rl.passes=2 optimizer.max_grad_norm=0.5"),
        (
            "@actor.optim.warmup_style=cosine @actor.optim.lr_warmup_steps_ratio=0.25 trainer.total_training_steps=10",
            "optimizer.schedule=cosine optimizer.warmup_steps=2 steps=10",
        ),
        (
            "@model.lora_rank=8 @model.target_modules=[v_proj,q_proj]",
            "model.lora_rank=8 model.lora_alpha=16 model.lora_targets=q_proj,v_proj",
        ),
        (
            "algorithm.filter_groups={enable:True,metric:acc,max_num_gen_batches:4} data.gen_batch_size=3072",
            "rl.max_draws=12",
        ),
        (
            "reward_model.reward_manager=dapo +reward_model.overlong_buffer={enable:True,len:64,penalty_factor:0.5}",
            "rewards.functions=math,length_penalty rewards.weights=1,0.5 rewards.length_buffer=64",
        ),
        ("reward_model.overlong_buffer.enable=True @rollout.val_kwargs.n=4", ""),
        (
            "@rollout.val_kwargs={n:4,temperature:0.6,top_p:0.7} trainer.test_freq=5 data.val_max_samples=9",
            "eval.samples=4 eval.temperature=0.6 eval.top_p=0.7 eval.every=5 eval.prompts=9",
        ),
        ("trainer.val_before_train=False", "eval.prompts=0"),
        ("trainer.save_freq=20 trainer.max_actor_ckpt_to_keep=3", "checkpoint.every=20 checkpoint.keep=3"),
    ],
)
def test_a_key_changes_exactly_the_settings_that_do_the_same(overrides, expected):
    converted = job(*overrides.replace("@", A).split())
    job()
    assert converted.model_dump() == load_config("recipe.yaml", *expected.split()).model_dump()


def test_the_rows_decide_the_default_reward_and_whether_the_epochs_end_first():
    write_rows("rows.parquet", *["math_dapo", "aime2024"] * 5)
    sizes = "data.train_batch_size=4", A + "actor.ppo_mini_batch_size=4", "trainer.total_epochs=3"
    config = job(*sizes, "trainer.total_training_steps=7")
    assert (config.rewards.functions, config.rewards.weights, config.epochs) == (["math"], [2], 3)
    assert job(*sizes, "trainer.total_training_steps=6").steps == 6
    write_rows("rows.parquet", "openai/gsm8k", "codeforces")
    with pytest.raises(PacelineError, match="data_source=codeforces is unsupported"):
        job()


def test_distillation_converts_where_its_gradient_is_the_same():
    loss = "distillation.distillation_loss."
    keys = [
        "distillation.enabled=True",
        "distillation.teacher_models.teacher_model.model_path=big",
        "distillation.nnodes=1",
    ]
    keys += [loss + "loss_mode=k1", loss + "use_policy_gradient=True", loss + "distillation_loss_coef=0.5"]
    keys += ["data.train_batch_size=256", A + "actor.use_kl_loss=True"]
    both = job(*keys)
    assert (both.teacher.name, both.teacher.weight, both.rewards.weights, both.rl.kl_weight) == (
        "big",
        0.5,
        None,
        0.001,
    )
    alone = job(*keys, loss + "use_task_rewards=False", A + "rollout.n=1")
    assert (alone.teacher.weight, alone.rewards.weights, alone.rl.kl_weight, alone.rl.group_size) == (1, [0], 0, 1)
    assert job(*keys, "distillation.enabled=False").teacher.name is None
    for other in loss + "loss_mode=k3", loss + "loss_max_clamp=10", "+distillation.teacher_models.code.model_path=c":
        with pytest.raises(PacelineError, match=other.lstrip("+").partition("=")[0]):
            job(*keys, other)
    with pytest.raises(PacelineError, match=r"temperature=0\.7 with distillation.*\n.*several updates"):
        job(*keys, A + "rollout.temperature=0.7", A + "actor.ppo_epochs=2")


def test_all_that_would_change_the_job_is_refused_by_name_in_one_message():
    overrides = """algorithm.adv_estimator=gae algorithm.use_kl_in_reward=True @actor.entropy_coeff=0.001
    @rollout.top_p=0.9 @actor.policy_loss.loss_mode=sapo @actor.ppo_mini_batch_size=1000 data.shuffle=False
    @rollout.multi_turn={enable:True} reward_model.enable=True @ref.model.path=other @actor.kl_loss_type=abs
    +@model.override_config.tie_word_embeddings=False @actor.fsdp_config.qat.enable=True trainer.save_freq=often
    data.val_files=[a,b @actor.optim.learning_rate=1 +trainer.my_option=1 --multirun --config-name=gone"""
    words = overrides.replace("@", A).split()
    with pytest.raises(PacelineError) as error:
        job(*words, A + "actor.use_kl_loss=True")
    heading, *lines = str(error.value).splitlines()
    assert heading == f"The settings have {len(words)} problems:"
    assert all(any(word.lstrip("+").partition("=")[0] in line for line in lines) for word in words)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rate=3e-6", "rate=$(cat rate.txt)", r"optim\.lr depends on the output of cat"),
        ("$PWD/more", "$NEVER_SET/more", r"train_files depends on \$NEVER_SET, which is not set"),
        ("rate=3e-6", "[ -f x ] && tuning=(a.b=1); CHIP=other; rate=1", "arguments depend on the condition in line 6"),
        ("rollout.n=8 \\", "rollout.n=8", "line 23, begins with a setting"),
        ("verl.trainer.main_ppo", "lab.own_trainer", r"starts lab\.own_trainer"),
        ("rate=3e-6", "exit 1", "ends in line 6 without starting"),
        ("rate=3e-6", "rate=1; python -m verl.trainer.main_ppo data.seed=1", "may start verl 2 times"),
        ("per_digit=0.125", "url=https://judge/$JUDGE_KEY", "reward_kwargs holds a secret"),
    ],
)
def test_a_script_that_does_not_say_what_to_train_is_refused(tmp_path, monkeypatch, old, new, message):
    monkeypatch.setenv("JUDGE_KEY", "made-up-52f0c8d1e97b")
    (tmp_path / "train.sh").write_text(SCRIPT.replace(old, new))
    with pytest.raises(PacelineError, match=message) as error:
        recipe_of("train.sh")
    assert "made-up" not in str(error.value)


@pytest.mark.runs
def test_a_script_with_its_rows_and_its_function_trains(ray_head, tiny, tmp_path, monkeypatch):
    write_rows("rows.parquet", *["lab/sums"] * 4)
    write_rows("more.parquet", *["lab/more"] * 4)
    write_rows("held_out.parquet", "lab/sums", "lab/more")
    (tmp_path / "score.py").write_text(FUNCTION)
    monkeypatch.setenv("MODEL", str(tiny()))
    monkeypatch.setenv("PROMPTS", "4")
    places = f"custom_reward_function.path={tmp_path}/score.py", f"data.val_files={tmp_path}/held_out.parquet"
    config_of("train.sh", *places, A + "actor.optim.lr=0.01", "trainer.total_epochs=4")
    result = ray_head.train(
        f"{tmp_path}/recipe.yaml", f"output_dir={tmp_path}", "cluster.accelerator=cpu", "cluster.placement=fused"
    )
    with open(f"{result.folder}/metrics.jsonl") as file:
        rows = list(map(json.loads, file))
    steps = [row for row in rows if "reward/mean" in row]
    assert len(steps) == 8 and steps[-1]["reward/mean"] > 2 * steps[0]["reward/mean"]
    assert all(row["logged/digits"] == pytest.approx(8 * row["reward/mean"]) for row in steps)
    assert {"eval/lab/sums/accuracy", "eval/lab/more/accuracy"} <= {name for row in rows for name in row}
