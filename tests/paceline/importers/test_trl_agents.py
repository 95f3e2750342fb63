"""TRL's scripts with tools and environments run under both trainers, and their settings are carried over."""

import runpy
from collections import Counter

import pytest

from paceline import PacelineError, from_trl, load_config
from paceline.commands.convert import convert
from paceline.driver.inputs import load_inputs
from paceline.driver.script_objects import take_objects
from tests.agents import lookup
from tests.runs import episodes, metrics

WITH_TOOLS = '''
def lookup(name: str) -> str:
    """Returns a person's number.

    Args:
        name: The person's first name.
    """
    note_call(name)
    return str(NUMBERS[name])

def is_right(completions, person, **columns):
    return [float(messages[-1]["content"] == str(NUMBERS[name])) for messages, name in zip(completions, person)]

rows = Dataset.from_list(
    [{"prompt": [{"role": "user", "content": f"What is {name}'s number?"}], "person": name} for name in NUMBERS]
)
'''
WITH_AN_ENVIRONMENT = '''
class Directory:
    def reset(self, **row):
        self.asked = []
        return "What is Ann's number?"

    def lookup(self, name: str) -> str:
        """Returns a person's number.

        Args:
            name: The person's first name.
        """
        note_call(name)
        self.asked.append(name)
        return str(NUMBERS[name])

    def get_reward(self):
        return float(self.asked == ["Ann"])
'''
SCRIPT = """
from datasets import Dataset
{imports}

NUMBERS = {{"Ann": 3, "Bob": 7}}

def note_call(name):
    with open(FOLDER / "calls", "a") as file:
        print(name, file=file)

{task}

args = {config}
    output_dir=str(FOLDER / "out"), max_steps=2, per_device_train_batch_size=8, num_generations=4, use_cpu=True,
    bf16=False, max_completion_length=48, max_tool_calling_iterations=1, report_to="none", save_strategy="no",
)
{training}
"""
TRL = {"imports": "from trl import GRPOConfig, GRPOTrainer", "config": "GRPOConfig("}
PACELINE = {"imports": "import paceline", "config": "paceline.from_trl(model_name_or_path=MODEL,"}


def run_script(folder, model, **parts):
    """Runs the script as the main program, and returns how often its tool was called with each name."""
    (folder / "script.py").write_text(SCRIPT.format(**parts))
    runpy.run_path(str(folder / "script.py"), {"FOLDER": folder, "MODEL": str(model)}, "__main__")
    return Counter((folder / "calls").read_text().split())


@pytest.mark.parametrize(
    ("task", "keywords"),
    [
        (WITH_TOOLS, "reward_funcs=is_right, train_dataset=rows, tools=[lookup]"),
        (WITH_AN_ENVIRONMENT, "environment_factory=Directory"),
    ],
    ids=["tools", "environment"],
)
def test_the_script_runs_under_trl(tool_caller, tmp_path, task, keywords):
    training = f"GRPOTrainer(MODEL, args=args, {keywords}).train()"
    # Each of the 16 episodes may make one call, and a few garble it.
    assert 8 < run_script(tmp_path, tool_caller, task=task, training=training, **TRL).total() <= 16


@pytest.mark.parametrize(
    ("task", "keywords", "reward"),
    [
        (WITH_TOOLS, "rewards=is_right, dataset=rows, tools=[lookup]", "is_right"),
        (WITH_AN_ENVIRONMENT, "environment_factory=Directory", "Directory"),
    ],
    ids=["tools", "environment"],
)
def test_the_script_runs_with_only_the_trainers_lines_changed(ray_head, tool_caller, tmp_path, task, keywords, reward):
    import ray

    with ray.init(ray_head.address, logging_level="ERROR"):
        calls = run_script(tmp_path, tool_caller, task=task, training=f"paceline.train(args, {keywords})", **PACELINE)
    assert 8 < calls.total() <= 16

    rows = metrics(tmp_path / "out")
    assert [row["step"] for row in rows] == [1, 2] and any(row["grad_norm"] > 0 for row in rows)
    recorded = [episode for step in (1, 2) for episode in episodes(tmp_path / "out", f"episodes/{step}")]
    results = [m["content"] for episode in recorded for m in episode["messages"] if m["role"] == "tool"]
    assert (results.count("3"), results.count("7")) == (calls["Ann"], calls["Bob"])
    assert {episode["rewards"][reward] for episode in recorded} == {0, 1}
    assert "turns" in {episode["finish"] for episode in recorded}


@pytest.mark.parametrize(("iterations", "turns"), [(None, None), (0, 1), (4, 5)])
def test_a_limit_on_calls_becomes_one_on_turns_and_needs_no_tools(iterations, turns):
    config = from_trl(model_name_or_path="m", max_tool_calling_iterations=iterations)
    assert config.env.max_turns == turns
    config.check_complete()


def test_convert_carries_over_named_tools_and_environments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trl.yaml").write_text("tools: [own.f, lab.tools.g, own.py:h]\nenvironment_factory: own.World\n")
    recipe = convert("trl", "trl.yaml", None)
    (tmp_path / "recipe.yaml").write_text(recipe)
    config = load_config("recipe.yaml", "model.name=m")
    entries = [entry.removeprefix(f"{tmp_path}/") for entry in (*config.env.tools, config.env.factory)]
    assert entries == ["own.py:f", "lab.tools:g", "own.py:h", "own.py:World"]
    assert config.rewards.functions == [] and recipe.count("TO DO") == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rollout_func": print}, "rollout_func is unsupported.*samples through TRL's PyTorch trainer"),
        ({"tools": [lookup]}, r"paceline.train\(config, tools=...\)"),
        ({"tools": ["lookup"]}, "written as module.name"),
        ({"environment_factory": {"a": "own.World"}}, r"paceline.train\(config, environment_factory=...\)"),
    ],
)
def test_what_settings_cannot_hold_is_refused(keys, message):
    with pytest.raises(PacelineError, match=message):
        from_trl(model_name_or_path="m", **keys)


def test_a_prompt_without_the_template_cannot_have_tools(tool_caller):
    config = from_trl(model_name_or_path=str(tool_caller))
    config, objects = take_objects(config, "format", None, None, {"data.train": [{"prompt": "Hello"}]}, [lookup])
    with pytest.raises(PacelineError, match=r"row 1.*gets no chat template"):
        load_inputs(config, objects=objects)
