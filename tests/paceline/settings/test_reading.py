import json
import re

import pytest
from pydantic import TypeAdapter

from paceline import PacelineError, load_config
from paceline.settings.keys import SETTINGS
from paceline.settings.yaml_files import as_yaml
from paceline.settings.yaml_limits import MAX_CHARACTERS, MAX_DEPTH


@pytest.fixture
def load(tmp_path):
    def from_recipe(text, *overrides):
        (tmp_path / "r.yaml").write_text(text)
        return load_config(str(tmp_path / "r.yaml"), "model.name=m", *overrides)

    return from_recipe


@pytest.mark.parametrize("text", ["007", "1.10", "12:30", "no", "ON", "1e3", "0x1F", "0x_", "1_000", ".inf", "+5", "="])
def test_text_is_as_typed_in_a_recipe_and_on_the_command_line_and_once_saved(load, text):
    config = load(f"run_name: {text}\ndata:\n  system_prompt: {text}\nrollout.stop_strings:\n- {text}")
    assert (config.run_name, config.data.system_prompt, config.rollout.stop_strings) == (text, text, [text])
    typed = f"run_name={text}", f"data.system_prompt={text}", f"rollout.stop_strings=[{text}]"
    assert load_config("model.name=m", *typed) == config == load(as_yaml(config.model_dump()))


def test_an_alias_is_text_in_one_place_and_a_number_in_another(load):
    config = load("optimizer: {learning_rate: &rate 1.0e-5}\nrun_name: *rate")
    assert (config.optimizer.learning_rate, config.run_name) == (1e-5, "1.0e-5")


def test_numbers_are_never_in_base_8_or_60(load):
    config = load("steps: 010\ndata.chat_template_kwargs: {at: 12:30, id: 007, think: no, effort: 3, by: {1: a}}")
    assert config.steps == 10
    assert config.data.chat_template_kwargs == {"at": "12:30", "id": "007", "think": False, "effort": 3, "by": {1: "a"}}
    with pytest.raises(PacelineError, match="hang_minutes=1:30 is not allowed"):
        load("cluster.hang_minutes: 1:30")


@pytest.mark.parametrize("text", ["It costs ${{price}}", r"Find ${}^nC_r$: {{prompt}}", "${oc.env:HOME} {{prompt}}"])
def test_a_dollar_and_a_brace_are_text_in_a_prompt(load, text):
    config = load(f"data: {{template: '{text}', system_prompt: '{text}'}}")
    assert config.data.template == config.data.system_prompt == text
    assert load_config("model.name=m", f"data.template={text}", f"data.system_prompt={text}") == config


@pytest.mark.parametrize(
    ("written", "warning"),
    [(r'"Use \boxed{}."', "control character"), ("End with #### and a number", "ends before '####'")],
)
def test_a_prompt_that_yaml_has_changed_gets_a_warning(load, caplog, written, warning):
    load(f"data.system_prompt: '{written}'")
    assert not caplog.messages
    load(f"data.system_prompt: {written}")
    assert warning in caplog.text


@pytest.mark.parametrize("others", ["", "data: {train: d}\n", "learning_rate: 1e-5\n"])
def test_a_stray_batch_size_is_an_unknown_key(load, others):
    with pytest.raises(PacelineError, match=r"Unknown setting batch_size in .* Did you mean rl\.prompts_per_step"):
        load("batch_size: 16\n" + others)


def test_only_a_maxtext_parent_makes_a_recipe_maxtexts(load, tmp_path):
    (tmp_path / "parent.yaml").write_text("steps: 3")
    with pytest.raises(PacelineError, match="Unknown setting base_config"):
        load("base_config: parent.yaml")
    (tmp_path / "parent.yaml").write_text("model_name: qwen3-4b")
    assert load("base_config: parent.yaml").compat.module
    assert load("batch_size: 16\ntokenizer_path: t").rl.prompts_per_step == 16


def numbers_in(schema):
    if isinstance(schema, dict):
        if schema.get("type") in ("integer", "number"):
            yield schema
        for inner in schema.values():
            yield from numbers_in(inner)
    elif isinstance(schema, list):
        for inner in schema:
            yield from numbers_in(inner)


def test_every_number_has_an_upper_bound():
    numeric = [key for key, field in SETTINGS.items() if any(numbers_in(TypeAdapter(field.annotation).json_schema()))]
    assert {"steps", "trace_steps", "cluster.samplers", "rewards.weights"} <= set(numeric)
    for setting in numeric:
        key = "data.weights.math" if setting == "data.weights" else setting
        with pytest.raises(PacelineError, match=f"{key}=.* (at most|less than)"):
            load_config(f"{key}={10**40}")


def test_large_runs_are_allowed_and_impossible_ones_are_not():
    large = "rl.prompts_per_step=16384", "rl.group_size=256", "rollout.max_new_tokens=1000000", f"steps={10**18}"
    assert load_config(*large, f"seed={2**100}", "cluster.hang_minutes=1e9").rl.group_size == 256
    with pytest.raises(PacelineError, match=r"group_size=1000000000 is not allowed\. It should be at most 100,000\.$"):
        load_config("rl.group_size=1000000000")
    with pytest.raises(PacelineError, match="answers that a step can hold"):
        load_config("rl.group_size=50000", "rl.prompts_per_step=50000")


def chain(count, shape):
    """Returns lines of YAML in which each value has the given shape, with `@` for an alias of the one before."""
    return "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} {shape.replace('@', f'*a{n}')}\n" for n in range(count))


PAST_A_LIMIT = {
    "lists": ("steps: " + "[" * 400_000, "nested more than 64"),
    "JSON": ('{"a":' * 100_000 + "1" + "}" * 100_000, "nested more than 64"),
    "dashes": ("steps:\n" + "- " * 400_000, "nested more than 64"),
    "nested aliases": (chain(2000, "[@]"), "nested more than 64"),
    "many aliases": (chain(20, "[@, @, @, @]"), "over 100,000 keys and values"),
    "long aliases": (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 50_000}]", "over 1,000,000 characters"),
    "a long file": ("#" * (MAX_CHARACTERS + 1), "over 1,000,000 characters"),
    "a long key": ("? compat.context" + ".a" * 5000 + "\n: 1", "nested more than 64"),
    "commas": ("trace_steps: x" + "," * 400_000, "too many entries"),
    "digits": ("steps: 0x" + "f" * 100_000, "is not allowed"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_recipe_past_a_limit_gets_one_short_line(load, name):
    text, message = PAST_A_LIMIT[name]
    with pytest.raises(PacelineError, match=message) as error:
        load(text)
    assert len(str(error.value)) < 400 and "\n" not in str(error.value)


def test_the_deepest_value_that_is_allowed_can_be_saved_and_read_again(load):
    def nested(depth):
        return "data.chat_template_kwargs.a=" + "[" * depth + "]" * depth

    config = load_config("model.name=m", nested(MAX_DEPTH - 3))
    assert load(as_yaml(config.model_dump())) == config == load(json.dumps(config.model_dump()))
    for depth in (MAX_DEPTH - 2, 60_000):
        with pytest.raises(PacelineError, match="nested more than 64"):
            load_config(nested(depth))


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        *((f"compat.module={name}", "is not installed") for name in ("a.b", ".a", "json.a.b", "os.path.join")),
        *(
            (f"rewards.format_pattern={pattern}", "is no regular expression")
            for pattern in ("a{99999999999999999999}", "(?a)(?u)a", "(" * 3000 + ")" * 3000, "(?<=a*)")
        ),
        ("steps=1\n\x1b[2J", r"steps=1\n\x1b[2J is not allowed"),
        ("run_name=\udcff", "not UTF-8"),
        ("output_dir=a\0b", "null character"),
        ("data.template={{" + " " * 50_000, "would make every prompt the same"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_odd_values_get_one_line(argument, message):
    with pytest.raises(PacelineError, match=re.escape(message)):
        load_config("rewards.functions=format", argument)


def test_a_compat_module_without_the_wrapper_is_named():
    with pytest.raises(PacelineError, match=r"compat\.module=json gives no function `reward`"):
        load_config("compat.module=json").compat.wrap("reward", len)
