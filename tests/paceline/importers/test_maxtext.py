import copy
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

from paceline import PacelineError, load_config
from paceline.cli import app
from paceline.driver.inputs import load_inputs
from paceline.importers import maxtext_task
from paceline.importers.maxtext_keys import KEYS
from rollout.rewards.calls import call_reward
from tests.hub import hub
from tests.manifests import IMAGE
from tests.runs import HOOKS, ROOT, episodes, metrics, weights
from tests.tiny import make_tokenizer

TOKEN, STOCK = "hf_onlyfortests", "maxtext/configs/post_train/rl.yml"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
# Of rl.yml, and those that are in force without standing in it.
DOCUMENTED = """
trainer_devices_fraction sampler_devices_fraction chips_per_vm use_pathways num_trainer_slices num_samplers_slices
rollout_data_parallelism rollout_tensor_parallelism rollout_expert_parallelism skip_jax_distributed_system
logical_axis_rules num_generations num_iterations grpo_beta grpo_epsilon epsilon_high loss_algo loss_agg_mode
use_agentic_rollout max_concurrency off_policy_steps system_prompt reshard_chunk_size batch_size num_batches
train_fraction num_epoch train_micro_batch_size rollout_micro_batch_size data_shuffle_seed learning_rate adam_b1 adam_b2
gradient_clipping_threshold weight_dtype attention remat_policy decoder_layer_input query_proj key_proj value_proj
log_period debug enable_tunix_perf_metrics warmup_steps_fraction adam_weight_decay learning_rate_schedule_steps
scan_layers enable_prefix_caching load_checkpoint_only_once hf_train_files hf_eval_files chat_template
chat_template_path vllm_hf_overrides vllm_additional_config profiler adam_eps lr_schedule_type
learning_rate_final_fraction optimizer_memory_host_offload num_vocab_tiling max_prefill_predict_length
max_target_length kv_cache_buffer hbm_utilization_vllm swap_space_vllm_gb decode_sampling_temperature
decode_sampling_top_k decode_sampling_nucleus_p enable_dp_attention max_num_batched_tokens max_num_seqs
async_scheduling stop_strings num_test_batches eval_batch_size test_batch_start_index eval_interval
eval_sampling_strategy generation_configs num_eval_passes eval_mode eval_make_lst eval_corr_lst enable_checkpointing
checkpoint_period max_num_checkpoints_to_keep async_checkpointing checkpoint_storage_use_ocdbt
checkpoint_storage_use_zarr3 convert_checkpoint_if_possible vllm_load_format debug_converter gcs_debug_path
reward_exact_answer reward_white_space_format_match reward_exact_format_match reward_partial_format_match
penalty_incorrect_format penalty_incorrect_answer reward_ratio_guess_to_answer_high reward_ratio_guess_to_answer_low
math_verify_timeout math_verify_num_procs reward_functions_path reward_functions dataset_name eval_dataset_name
hf_subset train_split eval_split dataset_processor_path data_template_path reasoning_start_token reasoning_end_token
solution_start_token solution_end_token reasoning_start_token_in_prompt
""".split()
OWN = """
import json

def like_the_template(prompts, completions, tmvp_config=None, **kwargs):
    found = [text.rpartition("<answer>")[2].partition("</answer>")[0].strip() for text in completions]
    return [2.0 * (mine.lower() == str(gold).strip().lower()) for mine, gold in zip(found, kwargs["answer"])]

def like_maxtexts(prompts, completions, tmvp_config, answer, question, **kwargs):
    assert prompts[0].startswith("<s>u:") and question[0] in prompts[0] and kwargs["mode"] == "train"
    score = tmvp_config.reward_exact_answer * tmvp_config.rl.num_generations
    return [score * (json.loads(a)[1] in c) for c, a in zip(completions, answer)]

def process_data(dataset_name, model_tokenizer, template_config, tmvp_config, x):
    text = template_config["TEMPLATE"].format(system_prompt=tmvp_config.solution_start_token, question=x["q"])
    prompt = model_tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False)
    return {"prompts": prompt, "question": x["q"], "answer": json.dumps([x["a"], x["a"]])}
"""


def typed(*arguments):
    return load_config(STOCK, "model_name=llama3.1-8b-Instruct", *arguments)


def test_every_key_has_a_row():
    assert set(DOCUMENTED) <= KEYS.keys()


def test_maxtexts_defaults_apply_and_one_notice_says_so(caplog):
    config = typed()
    rl, optimizer = config.rl, config.optimizer
    assert (config.model.name, config.steps, config.seed, config.data.train) == (LLAMA, 4, 42, ["openai/gsm8k"])
    assert (rl.prompts_per_step, rl.group_size, rl.kl_weight, rl.aggregation) == (1, 2, 0.08, "sequence_mean")
    assert (optimizer.learning_rate, optimizer.beta2, optimizer.max_grad_norm, optimizer.decay_all) == (
        3e-6,
        0.99,
        0.1,
        True,
    )
    assert (config.data.max_prompt_tokens, config.rollout.max_new_tokens, config.rollout.temperature) == (256, 768, 0.9)
    assert (config.eval.prompts, config.eval.every, config.eval.temperature) == (5, 10, 0)
    (notice,) = caplog.messages
    assert "rl.group_size=2" in notice and "top-k" in notice and "float32" in notice


def test_file_then_environment_then_arguments_and_our_own_keys_last(tmp_path, monkeypatch, caplog):
    (tmp_path / "parent.yml").write_text("base_config: base.yml\nbatch_size: 3\nnum_batches: 10\nnum_epoch: 2")
    text = "base_config: parent.yml\nmodel_name: qwen3-4b\nrl: {num_generations: 4, grpo_beta: 0}\ndebug: {rl: true}\n"
    (tmp_path / "mine.yml").write_text(text + "micro_batch_size: 1\nlearning_rate: 1e-5\ncluster: {scorers: 3}")
    monkeypatch.setenv("M_ADAM_B1", "0.8")
    arguments = "num_generations=6", "rl.num_generations=5", "run_name=007", "rl.kl_weight=0.5", "stop_strings=None"
    arguments += "eval_sampling_strategy=standard", "generation_configs.standard.eval_top_k=7", "num_eval_passes=4"
    old = "dataset_name=huggingface:lab/rows", "chat_template_path=src/MaxText/examples/chat_templates/gsm8k_rl.json"
    config = load_config(str(tmp_path / "mine.yml"), *arguments, *old, "ici_fsdp_parallelism=4")
    assert (config.model.name, config.run_name, config.steps, config.data.max_rows) == ("Qwen/Qwen3-4B", "007", 20, 30)
    assert (config.rl.group_size, config.rl.kl_weight, config.optimizer.beta1, config.cluster.scorers) == (
        6,
        0.5,
        0.8,
        3,
    )
    assert (config.eval.temperature, config.eval.top_k, config.eval.samples, config.data.train) == (
        0.7,
        7,
        4,
        ["lab/rows"],
    )
    assert sum("is deprecated" in message for message in caplog.messages) == 4

    printed = CliRunner().invoke(app, ["convert", "--from", "maxtext", str(tmp_path / "mine.yml")]).stdout
    (tmp_path / "recipe.yaml").write_text(printed)
    assert load_config(str(tmp_path / "recipe.yaml")) == load_config(str(tmp_path / "mine.yml"))
    assert "train_micro_batch_size: Episodes are packed" in printed


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("batch_sise=2", "Did you mean batch_size?"),
        ("model_name=gpt-oss-20b", "needs tokenizer_path"),
        ("use_random_routing=true", "use_random_routing is unsupported"),
        ("use_multimodal=true", "Only the language model is trained"),
        ("max_target_length=256", "leaves no room"),
        ("reward_functions=f", "go together"),
        ("loss_algo=ppo", "paceline has only grpo, gspo-token"),
        ("learning_rate_schedule_steps=100", "would change what is trained"),
        ("data_template_path=gone.json", "Cannot read gone.json"),
        ("tokenizer_path=Qwen/Qwen3-4B", "whose weights would be trained"),
        ("generation_configs=greedy", "use eval_sampling_strategy"),
        ("rl.group_size=1", "rl.group_size=1 is not allowed"),
    ],
)
def test_bad_commands(argument, message):
    with pytest.raises(PacelineError, match=message):
        typed(*argument.split())


@pytest.mark.parametrize(
    ("completion", "scores"),
    [
        ("<reasoning>a</reasoning> so <answer>1000</answer>", [3, 2, 5, 1, 1, 1]),
        ("<answer>7</answer><answer>x = \\boxed{1,000.0}</answer>", [0, -2, 5, 1, 1, 0]),
        ("\\boxed{ 1000 }", [0, -2, 1.5, 1, 1, 0]),
        ("<reasoning></reasoning><answer>1090</answer>", [3, 2, -1, 0, 1, 1]),
        ("<reasoning>1000</reasoning><answer></answer>", [0, 2, -0.5, 0, 0, 0]),
    ],
)
def test_the_tag_rewards_and_evaluation_figures(completion, scores):
    values = "reward_exact_answer=5 reward_white_space_format_match=1.5 reward_exact_format_match=3 "
    values += "reward_partial_format_match=0.5 penalty_incorrect_format=-0.5 penalty_incorrect_answer=-1"
    config, arguments = typed(*values.split()), {"prompts": ["q"], "completions": [completion], "answer": ["1000"]}
    functions = config.rewards.parsed_functions
    assert [call_reward(code, [arguments], 1, 9, config.compat)[0].values[0] for code in functions] == scores


@pytest.mark.parametrize("name", ["llama2-7b", "qwen3-30b-a3b", "qwen3.5-35b-a3b", "gemma4-e4b", "mistral-7b"])
def test_another_models_checkpoint_is_refused_and_its_hugging_face_folder_is_not(tmp_path, name):
    arguments = f"model_name={name}", "tokenizer_path=t", f"load_parameters_path={tmp_path}"
    assert typed(*arguments).model.weights == str(tmp_path)
    (tmp_path / "_METADATA").touch()
    with pytest.raises(PacelineError, match=rf"only Llama 3\.1's can be read, and model_name is {name}"):
        typed(*arguments)


def test_a_mixture_of_experts_is_known_by_name_and_its_keys_are_explained(caplog):
    keys = "ici_expert_parallelism=4", "ici_fsdp_parallelism=2", "wi_tile_fwd_mlp_dim=512", "use_tokamax_gmm=true"
    assert typed("model_name=qwen3-30b-a3b-base", *keys).model.name == "Qwen/Qwen3-30B-A3B-Base"
    (notice,) = caplog.messages
    assert "ici_expert_parallelism: learner.expert_parallel divides" in notice.replace("`", "")
    assert "ici_*" in notice and "wi_tile_*" in notice


def test_maxtexts_gemma_is_planned():
    hardware = "cluster.accelerator=v6e", "cluster.topology=4x4"
    result = CliRunner().invoke(app, ["plan", STOCK, "model_name=gemma3-4b", *hardware])
    assert result.exit_code == 0 and "google/gemma-3-4b-it, 3.88B parameters" in result.stdout, result.output


def test_a_token_from_the_environment_template_keywords_and_tmvp_config(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", TOKEN)
    monkeypatch.setenv("HF_TOKEN", "")
    (tmp_path / "rows.csv").write_text("question,answer\nq,4")
    rows = (
        f"hf_train_files={tmp_path}/rows.csv",
        "num_test_batches=0",
        f"tokenizer_path={tiny()}",
        "kv_cache_buffer=512",
    )
    config = typed(*rows, "hf_access_token=${oc.env:MINE}", "data.chat_template_kwargs.enable_thinking=true")
    assert os.environ["HF_TOKEN"] == TOKEN not in config.model_dump_json()
    assert load_inputs(config).train[0].text.endswith("a:<think>")
    assert config.compat.context["kv_cache_buffer"] == 512
    assert json.loads(copy.deepcopy(maxtext_task.Answer(["4", "B"]))) == ["4", "B"]


def test_both_the_letter_and_the_value_answer_a_multiple_choice_question():
    row = {"problem": "Which? (A) 10 (B) 11", "answer": "B", "question_type": "MCQ"}
    assert set(maxtext_task.transform(maxtext_task.process_data, make_tokenizer(), {}, False)(row)["answers"]) == {
        "B",
        "11",
    }


def test_a_users_hook_template_and_rewards_work_unedited(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "rows.jsonl").write_text('{"q": "Where?", "a": "Oslo"}')
    (tmp_path / "t.json").write_text('{"SYSTEM_PROMPT": "", "TEMPLATE": "{question} {system_prompt}"}')
    arguments = (
        "hf_train_files=rows.jsonl",
        "num_test_batches=0",
        "data_template_path=t.json",
        f"tokenizer_path={tiny()}",
    )
    arguments += (
        "dataset_processor_path=own.py",
        "reward_functions_path=own.py",
        "reward_functions=like_the_template,like_maxtexts",
    )
    config = typed(*arguments, "solution_start_token=<a>", "reward_exact_answer=3")
    (prompt,) = load_inputs(config).train
    assert prompt.text == "<s>u:Where? <a><end>" and prompt.tokens.count(1) == 1
    given = {name: [value] * 2 for name, value in (prompt.columns | {"prompts": prompt.content}).items()}
    given["completions"] = ["<answer> Oslo</answer>", "<answer>Bergen</answer>"]
    assert [call_reward(e, [given], 1, 9, config.compat)[0].values for e in config.rewards.parsed_functions[:2]] == [
        [2, 0],
        [6, 0],
    ]

    monkeypatch.setenv("HF_TOKEN", "")
    where = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1", "rollout.engine=jax"
    flags = "--image", IMAGE, "--volume", f"claim:{tiny().parent}", f"base_output_directory={tiny().parent}/runs"
    command = STOCK, "model_name=llama3.1-8b", *arguments, *where, f"hf_access_token={TOKEN}"
    planned, printed = (
        CliRunner().invoke(app, ["plan", *command]),
        CliRunner().invoke(app, ["manifests", *command, *flags]),
    )
    assert "It fits" in planned.stdout and "def process_data" in printed.stdout, printed.output
    assert TOKEN not in planned.output + printed.output


@pytest.mark.parametrize(
    "from_checkpoint",
    [True, False],
    ids=["the move's command", "the GKE sample's"],
)
def test_commands_train_as_typed(ray_head, tmp_path, from_checkpoint):
    with tarfile.open(ROOT / "tests" / "policy" / "files" / "maxtext" / "checkpoints.tar.gz") as tar:
        tar.extractall(tmp_path, filter="data")
    make_tokenizer().save_pretrained(tmp_path / "original")
    if from_checkpoint:
        (tmp_path / "original" / "model.safetensors").unlink()
    (rows := tmp_path / "gsm8k").mkdir()
    (rows / "README.md").write_text(
        "---\nconfigs:\n- config_name: main\n  data_files: "
        "[{split: train, path: a.jsonl}, {split: test, path: a.jsonl}]\n---"
    )
    (rows / "a.jsonl").write_text(
        "\n".join(json.dumps({"question": f"{n}+1?", "answer": f"So.\n#### {n + 1}"}) for n in range(6))
    )
    shutil.copy(ROOT / "run.py", tmp_path)
    move = "rl.yml model_name=llama3.1-8b load_parameters_path=scanned/0/items dataset_name=gsm8k steps=4"
    sample = f"{STOCK} model_name=llama3.1-8b-Instruct chips_per_vm=4"
    common = f" tokenizer_path={LLAMA} run_name=NAME base_output_directory=out hf_access_token={TOKEN}"

    # The cluster was started without the token, so only the command can give it to the learner.
    with hub({f"models/{LLAMA}": tmp_path / "original", "datasets/openai/gsm8k": rows}, TOKEN) as endpoint:
        variables = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_OFFLINE": "0"}
        program = f"import ray; ray.init('{ray_head.address}', runtime_env={{'env_vars': {variables}}}); import run"
        environment = (
            os.environ | variables | {"PYTHONPATH": str(HOOKS), "TEST_OUTSIDE_HOSTS": str(tmp_path / "outside")}
        )
        command = [sys.executable, "-c", program, *((move if from_checkpoint else sample) + common).split()]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
    assert result.returncode == 0, result.stdout
    assert "step 4/4  reward" in result.stdout and "partial_accuracy 0.000  format_accuracy 0.000" in result.stdout
    assert ("dataset_name=gsm8k is deprecated" in result.stdout) == from_checkpoint

    run = tmp_path / "out" / "NAME"
    assert [row["step"] for row in metrics(run) if "eval/accuracy" in row] == [0, 4] and weights(run)
    assert max(row["policy_gap"] for row in metrics(run)[1:]) < 1e-4
    assert "<reasoning>" in episodes(run, "episodes/1")[0]["prompt"]
    logs = [*run.rglob("*"), *Path(ray_head.environment["RAY_TMPDIR"], "ray").rglob("*.*")]
    assert TOKEN not in result.stdout and not [f for f in logs if f.is_file() and TOKEN.encode() in f.read_bytes()]
