"""The settings that map names to values, in a recipe and on the command line."""

import pytest

from paceline import PacelineError, load_config
from paceline.settings.yaml_files import as_yaml

RECIPE = """
model: {name: m}
data:
  train: {sums: a.jsonl, 1.10: [b.jsonl, 007]}
  eval: {sums: c.jsonl}
  weights: {sums: 3}
rewards:
  sources: {math: [sums, 1.10]}
"""


@pytest.fixture
def load(tmp_path):
    def load(*overrides, recipe=RECIPE):
        (tmp_path / "r.yaml").write_text(recipe)
        return load_config(str(tmp_path / "r.yaml"), *overrides)

    return load


def test_a_recipe_the_command_line_and_the_saved_settings_agree(load):
    typed = "data.train.sums=a.jsonl", "data.train.1.10=b.jsonl,007", "data.eval={sums: c.jsonl}", "data.weights.sums=3"
    config = load()
    assert config.data.train == {"sums": ["a.jsonl"], "1.10": ["b.jsonl", "007"]}
    assert config == load_config("model.name=m", *typed, "rewards.sources.math=1.10,sums")
    assert config == load(recipe=as_yaml(config.model_dump()))


def test_a_weight_names_its_source_as_it_was_typed(load):
    config = load(recipe="model.name: m\ndata: {train: {no: a, 1.10: b}, weights: {no: 3, 1.10: 1e-1}}")
    assert config.data.weights == {"no": 3, "1.10": 0.1} and config.data.weights.keys() == config.data.train.keys()


def test_an_override_adds_removes_or_replaces(load):
    assert load("data.train.1.10=null", "data.train.code=*.csv").data.train == {"sums": ["a.jsonl"], "code": ["*.csv"]}
    assert load("data.eval.hard=d.jsonl").data.eval == {"sums": ["c.jsonl"], "hard": ["d.jsonl"]}
    assert load("data.weights.lab/set-v1.5=0.5").data.weights == {"sums": 3, "lab/set-v1.5": 0.5}
    plain = load("data.train=x", "data.weights=null", "rewards.sources.math=null", "data.eval_fraction=0.1")
    assert (plain.data.train, plain.data.eval, plain.data.weights, plain.rewards.sources) == (["x"], [], {}, {})
    dotted = "model.name: m\ndata.train.v1.5: a\ndata.eval_fraction: 0.1"
    assert load("data.train=x", recipe=dotted).data.train == ["x"]
    assert load("data.eval.hard=x", recipe=dotted).data.eval_fraction == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train=a data.train.code=b", "data.train.code would replace data.train"),
        ("data.train.rewards=a", "cannot have a source called 'rewards'"),
        ("data.eval.lab/logged=a", "cannot have a source called 'lab/logged'"),
        ("data.train.code=", "data.train.code should name files"),
        ("data.train.code=${HOME}/a", "settings are not expanded"),
        ("data.weights={sums:3}", "Put a space after the colon"),
        ("data.weights=3,1", r"Write data.weights.NAME=3"),
        ("data.weights.sums=-1", r"data.weights.sums=-1 is not allowed"),
        ("data.weights.sums=yes", r"data.weights.sums=yes is not allowed"),
        ("rewards.sources=sums", "Write rewards.sources.FUNCTION="),
        ("rewards.sources.math=[]", r"rewards.sources.math=\[\] is not allowed"),
        ("rewards.functions=math,json rewards.sources.json=sums", "json beside math.*rewards.sources"),
    ],
)
def test_mistakes_are_named(load, overrides, message):
    with pytest.raises(PacelineError, match=message):
        load(*overrides.split())
