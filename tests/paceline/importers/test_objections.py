"""Real configs convert to the same job, and what cannot is reported at once, with no advice that changes the job."""

import re

import pytest

from paceline import PacelineError, from_trl, load_config
from paceline.commands.convert import convert
from paceline.driver.planning import rescaled
from tests.plans import LAPTOP, plan, tpus, workload


@pytest.fixture
def converted(tmp_path, monkeypatch):
    """Converts a config's text, and returns the recipe's text and its settings."""
    monkeypatch.chdir(tmp_path)

    def run(text, trainer="trl", processes=None):
        (tmp_path / "theirs.yml").write_text(text)
        recipe = convert(trainer, "theirs.yml", processes)
        (tmp_path / "recipe.yaml").write_text(recipe)
        return recipe, load_config("recipe.yaml", "model.name=m")

    return run


def objections(call, *arguments, **keywords):
    with pytest.raises(PacelineError) as error:
        call(*arguments, **keywords)
    assert not re.search(r"Remove|Use one of|Use dapo", str(error.value))
    return str(error.value)


def test_every_kind_of_objection_to_trl_comes_in_one_message(converted):
    keys = "my_option: 1\nlearning_rat: 1\ntop_p: 0.9\nloss_type: sapo\nseed: many\nuse_peft: true\ntemperature: 0\n"
    keys += "lora_target_modules: .*_proj\nper_device_train_batch_size: 3\nreward_funcs: [tag_count]\nadam_beta1: 2\n"
    heading, *lines = objections(converted, keys).splitlines()
    expected = "my_option", "Did you mean learning_rate", "top_p is unsupported", "sapo is unsupported", "seed=many"
    expected += "in lora_target_modules", "comes from temperature", "groups of 8", "tag_count", "comes from adam_beta1"
    assert heading == "The settings have 10 problems:"
    assert all(sum(part in line for line in lines) == 1 for part in expected)


def test_every_kind_of_objection_to_maxtext_comes_in_one_message():
    command = "model_name=gpt-oss-20b batch_sise=2 quantization=int8 loss_algo=ppo data_template_path=gone.json "
    command += "num_generations=1 stop_strings=[a rollout.engin=jax"
    assert objections(load_config, *command.split()).startswith("The settings have 8 problems:")


def test_a_batch_that_unsloth_would_enlarge_is_told_its_size(converted):
    message = objections(converted, "per_device_train_batch_size: 1\nnum_generations: 6", processes=1)
    assert "per_device_train_batch_size: 6, which works" in message and "generation_batch_size" not in message
    assert converted("per_device_train_batch_size: 6\nnum_generations: 6")[1].rl.prompts_per_step == 1
    assert "groups" not in objections(converted, "per_device_train_batch_size: 6\nnum_generations: six")


@pytest.mark.parametrize(
    ("keys", "stated", "processes"),
    [
        ("num_processes: 4", None, 4),
        ("num_processes: 4", 2, 2),
        ("nproc_per_node: 4\nnnodes: 3", None, 12),
        ("accelerate_config: zero3", None, 8),
        ("accelerate_config: single_gpu", None, 1),
        ("accelerate_config: launch.yaml", None, 5),
        ("accelerate_config: launch.yaml\nnum_processes: 3", None, 3),
        ("accelerate_config: elsewhere.yaml", 6, 6),
    ],
)
def test_the_launchers_keys_give_the_number_of_processes(converted, tmp_path, keys, stated, processes):
    (tmp_path / "launch.yaml").write_text("distributed_type: DEEPSPEED\nnum_processes: 5")
    assert converted(keys, processes=stated)[1].rl.prompts_per_step == processes


@pytest.mark.parametrize("keys", ["accelerate_config: elsewhere.yaml", "nproc_per_node: gpu", "num_processes: 0"])
def test_an_unknown_number_of_processes_is_asked_for(converted, keys):
    assert "with --processes" in objections(converted, keys)


def test_mixtures(converted):
    data = converted("datasets: [{path: lab/a}, {path: lab/b}]\nstreaming: true\ndataset_name: x/y")[1].data
    assert (data.train, data.subset, data.train_split) == (["lab/a", "lab/b"], None, "train")
    mixed = "datasets:\n- {path: lab/a, name: 1.10}\n- {path: lab/b, split: hard}\n- {path: json, data_files: c.jsonl}"
    data = converted(mixed + "\ntest_split_size: 0.1")[1].data
    assert (data.train, data.eval_fraction) == (["lab/a:1.10:train", "lab/b::hard", "c.jsonl"], 0.1)
    assert "fraction in datasets is unsupported" in objections(converted, "datasets: [{path: lab/a, fraction: 0.5}]")


def test_open_r1s_prompts_keep_their_template(converted):
    keys = "dataset_prompt_column: task\nsystem_prompt: 'Costs ${x}: think.'\nreward_funcs: [accuracy, format]\n"
    config = converted(keys + 'chat_template: "{{ messages }}\\n"')[1]
    data = config.data
    assert (data.prompt_column, data.system_prompt, data.raw_prompts) == ("task", "Costs ${x}: think.", False)
    assert data.chat_template == "{{ messages }}\n"
    assert (config.rewards.functions, config.rewards.marked_only) == (["math", "format"], True)
    texts = "<think>\na\n</think>\n<answer>\n4\n</answer>", "<think>a</think>4"
    assert [bool(re.fullmatch(config.rewards.format_pattern, text, re.DOTALL)) for text in texts] == [True, False]


def test_a_chat_template_on_the_command_line_is_text():
    assert load_config("data.chat_template={{ messages }}").data.chat_template == "{{ messages }}"


def test_trls_own_rewards(converted):
    keys = "reward_funcs: [accuracy_reward, get_soft_overlong_punishment]\nmax_completion_length: "
    rewards = converted(keys + "1280")[1].rewards
    assert (rewards.functions, rewards.marked_only, rewards.length_buffer) == (["math", "length_penalty"], True, 256)
    assert "unsupported" in objections(converted, keys + "512")


def test_a_lower_bound_below_0_is_no_bound(converted):
    for config in converted("epsilon: 10")[1], load_config("model_name=qwen3-4b", "grpo_epsilon=10"):
        assert (config.rl.clip_low, config.rl.clip_high) == (1, 10)


def test_weights_and_biases(converted):
    assert "set wandb_project" in converted("report_to: wandb")[0]
    assert converted("report_to: [wandb]\nenv: {WANDB_PROJECT: sums}")[1].wandb_project == "sums"
    assert converted("enable_wandb: true\nwandb_project_name: 007", "maxtext")[1].wandb_project == "007"
    assert converted("wandb_project_name: sums", "maxtext")[1].wandb_project is None


@pytest.mark.parametrize(
    ("keys", "folder"),
    [
        ({"output_dir": "x"}, "./x"),
        ({"output_dir": "/data/x/", "run_name": "/data/x/"}, "/data/x"),
        ({"output_dir": "gs://bucket/x"}, "gs://bucket/x/x"),
        ({"output_dir": "x", "run_name": "first"}, "x/first"),
        ({"output_dir": "."}, "./run"),
        ({"output_dir": "earlier"}, "earlier/earlier"),
        ({"output_dir": "ours"}, "./ours"),
    ],
)
def test_output_dir_is_the_runs_folder_unless_it_holds_something_else(tmp_path, monkeypatch, keys, folder):
    monkeypatch.chdir(tmp_path)
    for run in (tmp_path / "earlier" / "earlier", tmp_path / "ours"):
        run.mkdir(parents=True)
        (run / "run.json").touch()
    config = from_trl(model_name_or_path="m", **keys)
    assert f"{config.output_dir}/{config.run_name}" == folder


@pytest.mark.parametrize(
    ("trainer", "key", "asking", "harmless"),
    [
        ("trl", "lora_dropout", "0.05", "0.0"),
        ("trl", "report_to", "mlflow", "tensorboard"),
        ("trl", "resume_from_checkpoint", "out/checkpoint-5", "true"),
        ("trl", "vllm_importance_sampling_correction", "false", "true"),
        ("trl", "router_aux_loss_coef", "0.001", "0.0"),
        ("maxtext", "capacity_factor", "1.25", "-1"),
        ("maxtext", "decode_sampling_top_k", "50", "-1"),
        ("maxtext", "use_vertex_tensorboard", "true", "false"),
    ],
)
def test_a_key_that_asks_for_what_paceline_lacks_is_called_unsupported(converted, trainer, key, asking, harmless):
    assert f"# Unsupported:\n#   {key}:" in converted(f"{key}: {asking}", trainer)[0]
    assert f"# Without effect here:\n#   {key}:" in converted(f"{key}: {harmless}", trainer)[0]


def test_trls_default_for_the_load_balancing_loss_is_named_as_a_difference(converted):
    assert "TRL adds the one in its config.json" in converted("beta: 0")[0]
    assert "load-balancing" not in converted("router_aux_loss_coef: 0")[0]


def test_maxtexts_own_machinery_has_no_effect(converted):
    keys = """log_config enable_single_controller enable_tensorboard jax_cache_dir gcs_metrics save_config_to_gcs
    metrics_file use_pathways_reshard vllm_hf_config_path enable_expert_parallel use_standalone_converter
    use_weight_converter enable_nnx pure_nnx pure_nnx_decoder data_sharding return_log_prob opt_type hf_name""".split()
    recipe, config = converted("".join(f"{key}: true\n" for key in keys), "maxtext")
    listed = recipe.partition("Without effect here:")[2].partition("Different on purpose:")[0]
    assert set(keys) <= set(re.findall(r"\w+", listed)) and "Unsupported" not in recipe
    assert config.model_dump(exclude={"compat"}) == converted("", "maxtext")[1].model_dump(exclude={"compat"})


def test_text_stays_text_in_both_trainers_files(converted):
    config = converted("training: {run_name: 1.10, dataset_config: no}")[1]
    assert (config.run_name, config.data.subset) == ("1.10", "no")
    config = converted("run_name: 1.10\nstop_strings: [no]\ndata: {train_split: 1.50}", "maxtext")[1]
    assert (config.run_name, config.rollout.stop_strings, config.data.train_split) == ("1.10", ["no"], "1.50")


def test_a_schedule_as_long_as_the_run_is_accepted():
    assert load_config("model_name=qwen3-4b", "num_batches=50", "learning_rate_schedule_steps=50").steps == 50


def test_maxtexts_sampler_size_is_a_hint():
    assert load_config("model_name=qwen3-4b", "rollout_tensor_parallelism=8").rollout.preferred_tensor_parallel == 8
    hint = "rollout.preferred_tensor_parallel=8", "rollout.engine=jax"
    v5p, v7x = LAPTOP + tpus("v5p", "4x4x4"), LAPTOP + tpus("tpu7x", "2x2x2")
    assert [plan(nodes, *hint).layout.sampler_devices for nodes in (v5p, v7x)] == [4, 8]
    assert plan(v7x, *hint, "rollout.tensor_parallel=2").layout.sampler_devices == 2
    with pytest.raises(PacelineError, match="do not fit"):
        rescaled(workload(*hint, "cluster.samplers=2"), plan(v7x, *hint), v7x, grows=False)
