"""What start-up makes of tools and environments, before any chip is claimed."""

import json
import pickle
import sys
from functools import partial
from unittest import mock

import pytest

from paceline import PacelineError, load_config
from paceline.driver.inputs import load_inputs
from paceline.driver.script_objects import take_objects
from paceline.recipe import RECIPES
from paceline.recipes.lookup.generate import generate
from paceline.runs.function_identity import describe_for_model
from paceline.runs.identity import changed_contents
from rollout.config import DataConfig
from rollout.data.columns import NO_PROMPT, content_of
from rollout.data.formats import Row
from rollout.environments.instance import Instance
from rollout.environments.kinds import EnvironmentCode, describe_kind
from tests.rollout.environments.worlds import Desk, Guess
from tests.templates import template_tokenizer
from tests.tiny import write_model

WORLDS = "tests.rollout.environments.worlds"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("qwen"), "qwen2", tied=True, vocab_size=320)
    template_tokenizer("qwen2_5").save_pretrained(folder)
    return folder


@pytest.fixture
def load(model, tmp_path):
    def load(*settings, rows=({"prompt": "Go.", "answer": "1"},), tools=None, factory=None):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data = [f"data.train={tmp_path / 'rows.jsonl'}"] if rows else []
        config = load_config(f"model.name={model}", "data.max_prompt_tokens=2000", *data, *settings)
        config, objects = take_objects(config, None, None, None, {}, tools, factory)
        return load_inputs(config, objects=objects)

    return load


def test_the_prompt_shows_the_tools(load):
    inputs = load("env.tools=python")
    assert '"name": "python"' in inputs.train[0].text
    assert inputs.longest_prompt == len(inputs.train[0].tokens)


def test_tools_that_the_template_would_drop_are_refused_unless_the_format_is_given(load, tiny):
    with pytest.raises(PacelineError, match=r"does not show tools.*env\.call_format=hermes"):
        load("env.tools=python", f"model.name={tiny()}")
    assert load("env.tools=python", f"model.name={tiny()}", "env.call_format=hermes").environment_setup.dialect


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["env.tools=pyton"], "neither the built-in python"),
        (["env.tools=missing.py:f"], "there is no file"),
        (["env.call_format=hermes"], "env.call_format does nothing"),
        (["cluster.environments=2"], "cluster.environments does nothing"),
        (["rewards.correctness=right"], "names no function"),
        (["rewards.functions=[]"], "rewards.functions is empty"),
        (["env.tools=python", "data.raw_prompts=true"], "gets no chat template"),
        (["env.tools=python", "env.concurrent_episodes=4"], "less than one group of 8"),
        ([f"rewards.functions={WORLDS}:knows_its_world"], "the run has no env.factory"),
        (["rewards.functions=unit_tests"], "line 1 of .*: it has no tests"),
    ],
)
def test_a_bad_setting_is_named(load, settings, message):
    with pytest.raises(PacelineError, match=message):
        load(*settings)


class NoReset:
    def act(self): ...


class Undocumented:
    def reset(self): ...

    def close(self): ...


class StepAsTool:
    def reset(self): ...

    def step(self, move: str) -> str:
        """Moves.

        Args:
            move: Where to.
        """


class DocumentedGame(StepAsTool):
    def step(self, move: str) -> tuple[str, float, bool]:
        """Moves.

        Args:
            move: Where to.
        """


class MisspeltStep(StepAsTool):
    def step(self, move: str) -> str:
        """Moves.

        Args:
            mvoe: Where to.
        """


def test_a_class_has_trls_form_unless_its_step_is_no_tool():
    kinds = [describe_kind(EnvironmentCode(), one) for one in (Desk, StepAsTool, Guess, DocumentedGame)]
    assert [kind.takes_text for kind in kinds] == [False, False, True, True]
    assert [kind.tool_names for kind in kinds] == [["do", "echo", "later"], ["step"], [], []]
    assert [kind.reward_name for kind in kinds] == ["Desk", None, "Guess", "DocumentedGame"]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [(NoReset, "no method reset"), (MisspeltStep, r"step.*'move'"), (Undocumented, r"close.*begin with _")],
)
def test_a_class_that_cannot_be_an_environment_is_told_why(wrong, message):
    with pytest.raises(PacelineError, match=message):
        describe_kind(EnvironmentCode(), wrong)


@pytest.mark.runs
def test_an_environment_needs_neither_rows_nor_reward_functions(load):
    inputs = load("rewards.correctness=Guess", rows=(), factory=Guess)
    assert (inputs.config.rewards.functions, len(inputs.train), inputs.longest_prompt) == ([], 1, 2000)
    without_factory = {key: value for key, value in inputs.origin.contents.items() if key != "env.factory"}
    assert list(changed_contents(without_factory, inputs.origin.contents)) == ["env.factory"]


@pytest.mark.runs
def test_a_row_must_name_one_of_the_factories(load):
    with pytest.raises(PacelineError, match=r"line 2 of .*: its column environment is 'dsk'.*desk or guess or own"):
        load(f"env.factory={WORLDS}:WORLDS", rows=[{"environment": "desk"}, {"environment": "dsk"}])


@pytest.mark.runs
def test_a_reset_that_fails_on_the_first_row_is_refused(load):
    with pytest.raises(PacelineError, match=r"reset failed in a trial episode.*'person'"):
        load("env.factory=paceline.recipes.lookup.task:Directory", "rewards.functions=exact")


def test_with_a_factory_only_the_column_prompt_is_the_prompt():
    row = Row({"question": "Why?"}, "rows.jsonl", "line", 1)
    assert content_of(row, DataConfig(), may_be_empty=True) == NO_PROMPT
    assert content_of(row, DataConfig(prompt_column="question"), may_be_empty=True) == "Why?"


SCRIPT = '''
from functools import lru_cache

STATE = {}


class World:
    def reset(self, number):
        STATE["number"] = number


def peek() -> int:
    """Returns the number."""
    return STATE["number"]


def knows(environments):
    return [STATE["number"]]


@lru_cache
def cached() -> int:
    """Returns 1."""
    return 1
'''


def test_a_scripts_tools_environment_and_rewards_share_its_variables():
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    config = load_config("model.name=any")
    _, objects = take_objects(config, script["knows"], None, None, {}, script["peek"], script["World"])
    reward, tool, factory = pickle.loads(pickle.dumps(objects.functions))
    instance = Instance(EnvironmentCode((tool,), factory, (reward,)))
    instance.reset(None, {"number": 7}, seed=0, longest=100)
    assert instance.call("peek", {}, longest=100).content == "7"
    assert instance.reward("knows", {"completions": [""]}, 10, None).values == [7]
    assert script["STATE"] == {}


def test_a_scripts_tool_that_only_its_own_process_can_unpickle_names_the_fix():
    script = {"__name__": "__main__"}
    exec(SCRIPT, script)
    with mock.patch.object(sys.modules["__main__"], "cached", script["cached"], create=True):
        _, objects = take_objects(load_config("model.name=any"), None, None, None, {}, script["cached"])
    with pytest.raises(PacelineError, match=r"python:cached cannot be used outside.*'file\.py:cached'"):
        objects.functions[0].load()


def test_a_resume_sees_an_edit_to_a_scripts_method_docstring_or_number():
    class Longer(StepAsTool):
        LIMIT = 3

    versions = [StepAsTool, DocumentedGame, Longer, partial(Longer, 1), partial(Longer, 2), {"a": Longer}]
    assert len(set(map(describe_for_model, versions))) == len(versions)


def test_the_lookup_rows_are_what_the_script_writes_and_hide_their_numbers():
    files = generate()
    assert files == {file.name: file.read_text() for file in (RECIPES / "lookup").glob("*.jsonl")}
    rows = [[json.loads(line) for line in text.splitlines()] for text in files.values()]
    names = [{row["person"] for row in part} for part in rows]
    assert len(set().union(*names)) == sum(map(len, names))
    assert not any(str(row["number"]) in row["prompt"][-1]["content"] for part in rows for row in part)


def test_a_held_out_task_is_found_among_the_training_rows_whatever_its_set_is_called(load, tmp_path, caplog):
    load(f"data.eval.again={tmp_path / 'rows.jsonl'}", "rewards.functions=[]", factory=Guess)
    assert "1 of the 1 held-out prompts are also in data.train" in caplog.text
