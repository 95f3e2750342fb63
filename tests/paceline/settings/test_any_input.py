"""Whatever a recipe or a command line holds, the result is settings that can be saved, or a message."""

import json
import os
import re
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline import PacelineError, load_config
from paceline.commands.convert import convert
from paceline.importers import maxtext_keys, trl_keys
from paceline.settings.keys import GROUPS, SETTINGS
from paceline.settings.yaml_files import as_yaml

ODD = r"""0 1 -1 2 8 64 0.5 1e308 1e-320 .nan -.inf 007 12:30 0x_ 1:2.5 99999999999999999999999 no true null ~ auto none
a a.b a,b a.py:f ~nobody/x ${x} {{prompt}} = << [] {} [1,2] [[a]] [null] [{}] {a:1} {1:2} {a:{b:1}} [{path:a/b}] {[a]:b}
*a &a !!set{} !!int'' !!bool'a' !!binary'/w==' !!python/object/apply:pathlib.Path[1] "\0" "\x85" "\ud800" '' ' " (
all-linear
""".split()
# Each is also tried with a space after its colons and its tag.
VALUES = st.sampled_from(sorted({*ODD, *(re.sub(r":(?=[\w{])|!![\w/:.]+", r"\g<0> ", odd) for odd in ODD)}))
VALUES |= st.text(max_size=8) | st.just("x" * 5000)
NATIVE = [*SETTINGS, *sorted(GROUPS), "data.chat_template_kwargs.a", "compat.context.a.b", "no", "<<"]
NATIVE += ["data.train.a", "data.eval.a/b.c", "data.weights.a", "rewards.sources.math"]
MAXTEXT = [key for key, rule in maxtext_keys.KEYS.items() if rule.fate == "translated"]
MAXTEXT += ["base_config", "generation_configs.greedy.a", "rl", "debug", "rl.kl_weight", "data.train"]
TRL = [key for key, rule in trl_keys.KEYS.items() if rule.fate != "no effect"] + ["report_to", "model_init_kwargs"]
EXAMPLES = 60


def entries(keys):
    return st.dictionaries(st.sampled_from(keys), VALUES, min_size=1, max_size=3)


def as_lines(given_entries):
    return "".join(f"{key}: {text}\n" for key, text in given_entries.items())


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("any") / "recipe.yaml"


def check_loads_or_is_refused(file, *arguments):
    try:
        # A MaxText command sets HF_TOKEN.
        with patch.dict(os.environ):
            config = load_config(*arguments)
    except PacelineError as error:
        assert all(line.isprintable() and len(line) < 2000 for line in str(error).split("\n"))
        return
    file.write_text(as_yaml(config.model_dump()))
    assert json.dumps(load_config(str(file)).model_dump(mode="json")) == json.dumps(config.model_dump(mode="json"))


@settings(max_examples=EXAMPLES)
@given(st.tuples(st.just("model.name"), entries(NATIVE)) | st.tuples(st.just("model_name"), entries(MAXTEXT)))
def test_keys_and_values_in_a_recipe_and_on_the_command_line(file, case):
    model_key, given_entries = case
    given_entries = {model_key: "qwen3-4b"} | given_entries
    check_loads_or_is_refused(file, *(f"{key}={text}" for key, text in given_entries.items()))
    file.write_text(as_lines(given_entries))
    check_loads_or_is_refused(file, str(file))


@settings(max_examples=EXAMPLES)
@given(
    st.lists(
        st.sampled_from([*ODD, *NATIVE[:12], ": ", "\n", "\n  ", "- ", "? ", " ", "\t", "---"]) | st.text(max_size=3)
    )
)
def test_any_text_as_a_recipe_and_as_arguments(file, pieces):
    file.write_text("".join(pieces))
    check_loads_or_is_refused(file, str(file), "model.name=m")
    check_loads_or_is_refused(file, *pieces[:2])


@settings(max_examples=EXAMPLES)
@given(entries(TRL))
def test_what_convert_prints_for_trl_can_be_loaded(file, given_entries):
    file.write_text(
        as_lines({"use_peft": "true", "lora_target_modules": "all-linear", "do_eval": "true"} | given_entries)
    )
    recipe = None
    with suppress(PacelineError):
        recipe = convert("trl", str(file), None)
    if recipe:
        file.write_text(recipe)
        assert load_config(str(file), "model.name=m").model.name == "m"
