import re
import subprocess
import sys

import pytest

from paceline import PacelineError, RLConfig, load_config
from paceline.recipe import RECIPES
from paceline.settings import keys
from paceline.settings.yaml_files import as_yaml, read_value, read_yaml


def test_defaults_then_the_recipe_then_overrides(tmp_path):
    (tmp_path / "r.yaml").write_text("steps: 5\nseed: 3\nmodel: {name: m}\ndata.train: d\nrl:\neval:\n  prompts: 7\n")
    config = load_config(str(tmp_path / "r.yaml"), "steps=6", "rl.group_size=4", "steps=9")
    assert (config.steps, config.seed, config.eval.prompts) == (9, 3, 7)
    assert config.rl == RLConfig(group_size=4)


def test_the_quickstart_is_implied_unless_a_recipe_or_a_model_is_named():
    assert load_config("steps=2") == load_config("quickstart", "steps=2")
    assert load_config() == load_config("quickstart")
    assert load_config("model.name=m").data.train == []


def test_values_as_people_type_them():
    config = load_config(
        "gsm8k",
        "run_name=007",
        "optimizer.learning_rate=1e-5",
        "rewards.functions=math,my rewards.py:f",
        "rewards.weights=[1, 5e-1]",
        "learner.remat=False",
        "cluster.samplers=2",
        "data.subset=null",
        "data.chat_template_kwargs.effort=3",
    )
    assert (config.run_name, config.optimizer.learning_rate, config.learner.remat) == ("007", 1e-5, False)
    assert (config.rewards.functions, config.rewards.weights) == (["math", "my rewards.py:f"], [1, 0.5])
    assert (config.cluster.samplers, config.data.subset) == (2, None)
    assert config.data.chat_template_kwargs == {"enable_thinking": False, "effort": 3}
    assert load_config("gsm8k", "data.chat_template_kwargs={}").data.chat_template_kwargs == {}


def test_text_that_looks_like_yaml_stays_text():
    config = load_config("data.template={{question}}, then \\boxed{}", "rollout.stop_strings=a, b", "data.train=a,b")
    assert (config.data.template, config.rollout.stop_strings) == ("{{question}}, then \\boxed{}", ["a, b"])
    assert config.data.train == ["a", "b"]


def test_one_of_two_alternatives_replaces_the_recipes_other():
    config = load_config("quickstart", "epochs=2", "data.eval_fraction=0.1")
    assert (config.for_rows(10).steps, config.data.eval) == (5, [])


def test_a_recipe_saved_on_windows(tmp_path):
    text = "\ufeffrun_name: 2026\r\nmodel:\r\n  name: m\r\ndata: {train: d}\r\n"
    text += "optimizer: {learning_rate: 1e-6}"
    (tmp_path / "r.yaml").write_bytes(text.encode())
    config = load_config(str(tmp_path / "r.yaml"))
    assert (config.run_name, config.optimizer.learning_rate) == ("2026", 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rl.grop_size=4", "Unknown setting rl.grop_size. Did you mean rl.group_size?"),
        ("learning_rate=1", "Did you mean optimizer.learning_rate?"),
        ("rollout.top_p=0.9", "Did you mean eval.top_p?"),
        ("--steps=3", "without dashes"),
        ("model=m", "such as model.name"),
        ("quickstart steps 3", "Argument 3 is not key=value"),
        ("quikstart", "There is no recipe quikstart. Name a YAML file, or one of: gemma3-4b-v6e, gsm8k, "),
        ("steps=ten", "steps=ten is not allowed. It should be a valid integer."),
        ("rl.group_size=1", "rl.group_size=1 is not allowed without a teacher"),
        ("rl.group_size=0", "rl.group_size=0 is not allowed. It should be greater than or equal to 1."),
        ("cluster.samplers=0", "It should be 'auto' or greater than 0."),
        ("rollout.engine=sglang", "'auto', 'jax' or 'vllm'"),
        ("rollout.temperature=0", "rollout.temperature=0 is not allowed"),
        ("optimizer.learning_rate=nan", "a finite number"),
        ("rewards.weights=[1,2]", "2 entries for 1 functions"),
        ("rewards.weights=[1", "not valid YAML"),
        ("rewards.functions=[a.py:f,b.py:f]", "two functions named f"),
        ("eval.top_k=5", "do nothing in greedy decoding"),
        ("steps=2 epochs=1", "steps and epochs both"),
        ("data.eval=a data.eval_fraction=0.1", "both give held-out rows"),
        ("data.template={question}", "with double braces"),
        ("data.template={question}\\boxed{{answer}}", "as a Python format string would"),
        ("data.system_prompt=Hi data.raw_prompts=true", "needs the chat template"),
        ("rl.algorithm=ppo", "'grpo', 'dapo', 'dr_grpo', 'gspo', 'cispo' or 'rloo'"),
        ("rl.mini_batches=3", "does not divide rl.prompts_per_step=4"),
        ("rl.kl_times_ratio=true", "Set rl.kl_weight too"),
        ("model.lora_alpha=8", "Set model.lora_rank too"),
        ("rewards.length_buffer=4", "is for the length_penalty reward"),
        ("rewards.length_buffer=41 rewards.functions=length_penalty", "is over rollout.max_new_tokens=40"),
        ("rewards.format_pattern=( rewards.functions=format", "is no regular expression"),
        ("run_name=../x", "cannot name a folder"),
        ("cluster.topology=4", "not a slice's shape"),
        ("cluster.sampler_topology=four", "cluster.sampler_topology=four is not a slice's shape"),
    ],
)
def test_bad_settings_name_the_key_and_the_fix(arguments, message):
    with pytest.raises(PacelineError, match=re.escape(message)):
        load_config(*arguments.split())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"rl:\n  groupsize: 4", "Unknown setting rl.groupsize in .*r.yaml"),
        (b"steps: 1\nsteps: 2", "line 2.*duplicate key"),
        (b"rl:\n\tgroup_size: 4", "line 2.*not tabs"),
        (b"```yaml\nsteps: 1\n```", "backticks"),
        (b"run_name:\xc2\xa0a\nsteps: 1", "no-break spaces"),
        (b"model.name: m\nrun_name:", "run_name has no value"),
        (b"- steps", "is a list"),
        (b"data: {template: {{prompt}}}", "single quotes"),
        (b"model.name: m\ndata.system_prompt: [Be brief]", "should be text"),
        (b"model:\n\xc2\xa0 name: m", "no-break space"),
        (b"rl: {group_size:4}", "rl.group_size in .* Put a space after the colon"),
        (b"steps:20", "cannot be read as settings"),
        (b"steps: \x01", "control characters"),
        (b"data: {train: a, train: b}", "duplicate key train"),
        (b"data: &loop {train: [*loop]}", "an alias that contains itself"),
        (b"output_dir: ${HOME}/runs", "settings are not expanded"),
        (b"model: {name: m}\nbatch_size: 4", "Unknown setting batch_size in"),
        (b"run_name: ${oc.env:HF_TOKEN}", "settings are not expanded"),
        (b"steps: yes\nmodel.name: m\ndata.train: d", "steps=True is not allowed"),
        ("steps: 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_recipes(tmp_path, content, message):
    (tmp_path / "r.yaml").write_bytes(content)
    with pytest.raises(PacelineError, match=message):
        load_config(str(tmp_path / "r.yaml"))


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-5", 1e-5), ("-1.5E3", -1500.0), ("'1e5'", "1e5"), ("1e", "1e"), ("2026-01-02", "2026-01-02"), ("~", None)],
)
def test_yaml_values_are_read_and_written_back(tmp_path, text, value):
    assert read_value("key", text) == value
    (tmp_path / "r.yaml").write_text(as_yaml({"key": value}))
    assert read_yaml(str(tmp_path / "r.yaml")) == {"key": value}


def test_an_override_changes_only_one_use_of_an_alias(tmp_path):
    text = "model.name: m\ncompat.context: &both {a: 1}\ndata.chat_template_kwargs: *both\n"
    (tmp_path / "r.yaml").write_text(text + "compat.settings: {<<: *both, a: 3}")
    config = load_config(str(tmp_path / "r.yaml"), "data.chat_template_kwargs.a=2", "compat.module=json")
    assert config.compat.context == {"a": 1}
    assert config.data.chat_template_kwargs == {"a": 2}
    assert config.compat.settings == {"a": 3}


def test_a_recipe_with_model_name_is_maxtexts_only_if_the_file_has_maxtexts_keys(tmp_path):
    file = tmp_path / "r.yaml"
    file.write_text("model: {name: m}\n")
    with pytest.raises(PacelineError, match=r"Unknown setting model_name\. Did you mean model\.name"):
        load_config(str(file), "model_name=qwen3-4b")
    for line, arguments in [
        ("model_name: qwen3-4b", []),
        ("base_config: rl.yml", []),
        ("num_batches: 2", ["model_name=qwen3-4b"]),
    ]:
        file.write_text("model: {name: m}\n" + line)
        config = load_config(str(file), *arguments)
        assert (config.model.name, config.compat.module) == ("m", "paceline.importers.maxtext_task")


def test_a_native_recipe_imports_no_importer():
    program = f"import sys, paceline; paceline.load_config('{RECIPES}/gsm8k.yaml'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "paceline.recipe" in modules and "paceline.importers" not in modules


def test_a_token_given_as_a_setting_is_not_shown():
    with pytest.raises(PacelineError, match="HF_TOKEN") as error:
        load_config("hf_token=hf_abcdefgh")
    assert "abcdefgh" not in str(error.value)


def test_a_renamed_key_warns_and_works(monkeypatch, caplog):
    monkeypatch.setitem(keys.RENAMED, "rl.answers", "rl.group_size")
    assert load_config("rl.answers=5").rl.group_size == 5
    assert "rl.answers is now called rl.group_size" in caplog.text
