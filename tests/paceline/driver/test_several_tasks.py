"""Named sources, from the settings to a whole run."""

import json
import logging
import re
from collections import Counter
from contextlib import closing
from dataclasses import replace
from statistics import fmean

import pytest

from actors.ledger import Ticket
from cluster.plan.timing.sampling import SamplingTime
from paceline import PacelineError, load_config
from paceline.commands.score import score_file
from paceline.driver.inputs import load_inputs
from paceline.driver.script_objects import take_objects
from paceline.driver.setups import evaluation_setups, training_setups
from paceline.runs.identity import changed_settings, settings_of
from policy.base.episodes import Episode, Group
from rollout.rewards.scorer import Scorer
from tests.plans import LAPTOP, LLAMA, plan, tpus, workload
from tests.runs import episodes, weights
from tests.tiny import assert_trees_close

REWARDS = """
from pathlib import Path

def lower_case(completions, letter, trainer_state):
    assert all(letter), "This row is of another task."
    if trainer_state.global_step == 3 and Path(__file__).with_name("broken").exists():
        raise SystemError("broken")
    return [float(text[:1].islower()) for text in completions]
"""
SUMS = [{"question": f"{n}+1=?", "answer": str(n + 1)} for n in range(7)]
WORDS = [{"prompt": f"say {letter}", "letter": letter} for letter in "uvwxy"]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def task(tiny, tmp_path):
    """The arguments of a run on two tasks, without its rows."""
    (tmp_path / "own.py").write_text(REWARDS)
    return (
        *(f"model.name={tiny()}", f"output_dir={tmp_path}", "cluster.accelerator=cpu", "rollout.max_new_tokens=8"),
        f"rewards.functions=math,{tmp_path}/own.py:lower_case",
        *("rewards.sources.math=sums", "rewards.sources.lower_case=words", "data.weights.sums=3"),
    )


@pytest.fixture
def named(task, tmp_path):
    sums, words = write(tmp_path / "sums.jsonl", SUMS), write(tmp_path / "words.jsonl", WORDS)
    return *task, f"data.train.sums={sums}", f"data.train.words={words}"


@pytest.fixture
def held_out(tmp_path):
    return f"data.eval.sums={tmp_path}/sums.jsonl", f"data.eval.words={tmp_path}/words.jsonl"


def load(*arguments, **options):
    return load_inputs(load_config(*arguments), **options)


def drawn(inputs, tickets, draw=0):
    return [inputs.order_for(Ticket(number), draw).prompt for number in tickets]


def test_two_tasks_are_drawn_in_their_ratio_reported_apart_and_resumed_bit_for_bit(
    ray_head, named, held_out, tmp_path, capsys
):
    task = *named, *held_out, "rewards.correctness=math,lower_case", "rl.prompts_per_step=4", "steps=5"
    task += "eval.samples=4", "eval.temperature=1", "eval.max_new_tokens=12", "optimizer.learning_rate=0.01"
    task += "cluster.placement=fused", "rewards.retries=0"
    unbroken = ray_head.train(*task, "run_name=unbroken")
    shown = capsys.readouterr().out
    assert re.search(r"step 5/5  reward \S+ \(sums \S+, words \S+\)", shown)
    assert re.search(r"Held-out accuracy: .*\n  sums, accuracy: .*\n  words, accuracy: ", shown)

    own_reward = {"sums": "math", "words": "lower_case"}
    for step in range(1, 6):
        recorded = episodes(unbroken.folder, f"episodes/{step}")
        assert Counter(e["source"] for e in recorded) == {"sums": 24, "words": 8}
        assert max(len(e["tokens"]) for e in recorded) == 8
        for source, function in own_reward.items():
            own = [e for e in recorded if e["source"] == source]
            assert all(e["rewards"] == {"math": None, "lower_case": None, function: e["reward"]} for e in own)
            assert unbroken.metrics[step][f"reward/{source}/mean"] == fmean(e["reward"] for e in own)
    assert any(row.get("grad_norm") for row in unbroken.metrics)
    for version in (0, 5):
        recorded, row = episodes(unbroken.folder, f"eval/{version}"), unbroken.metrics[version]
        assert max(len(e["tokens"]) for e in recorded) == 12
        assert [e["answer"] for e in recorded[::4]] == [sum_row["answer"] for sum_row in SUMS] + [None] * 5
        for source, rows in ("sums", SUMS), ("words", WORDS):
            right = fmean(e["reward"] == 1 for e in recorded if e["source"] == source)
            assert (row[f"eval/{source}/accuracy"], row[f"eval/{source}/prompts"]) == (pytest.approx(right), len(rows))

    (tmp_path / "broken").touch()
    with pytest.raises(PacelineError, match="lower_case failed"):
        ray_head.train(*task, "rewards.max_failure_rate=0")
    (tmp_path / "broken").unlink()
    with pytest.raises(PacelineError, match=r"trained with data\.weights="):
        ray_head.train(*task, "data.weights.sums=2")
    resumed = ray_head.train(*task)
    assert "after step 3" in capsys.readouterr().out
    assert_trees_close(weights(resumed.folder), weights(unbroken.folder), 0)
    for name in (*(f"episodes/{step}" for step in range(1, 6)), "eval/0", "eval/5"):
        assert episodes(resumed.folder, name) == episodes(unbroken.folder, name)


def test_each_source_goes_through_its_own_rows_and_a_redraw_stays_in_it(named, caplog):
    caplog.set_level(logging.INFO)
    inputs = load(*named, "steps=10", "rl.prompts_per_step=4")
    assert "words: 25.0% of the prompts, or 2.00 epochs of its 5 rows; rewarded by lower_case" in caplog.messages
    prompts = drawn(inputs, range(40))
    letters = [prompt.columns["letter"] for prompt in prompts if prompt.source == "words"]
    assert sorted(letters[:5]) == sorted(letters[5:]) == list("uvwxy") and letters[:5] != letters[5:]
    assert drawn(load(*named), reversed(range(40))) == prompts[::-1] != drawn(load(*named, "seed=1"), range(40))[::-1]
    redrawn = drawn(inputs, range(40), draw=1)
    assert redrawn != prompts and [one.source for one in redrawn] == [one.source for one in prompts]
    assert {prompt.source for prompt in drawn(load(*named, "data.weights.sums=0"), range(8))} == {"words"}
    unweighted = drawn(load(*named, "data.weights.sums=null"), range(12))
    assert Counter(prompt.source for prompt in unweighted) == {"sums": 7, "words": 5}


def test_verls_column_names_the_rows_of_one_file(task, named, tmp_path):
    rows = [row | {"data_source": "sums"} for row in SUMS] + [row | {"data_source": "words"} for row in WORDS]
    file = write(tmp_path / "all.jsonl", rows)
    inputs = load(*task, f"data.train={file}", f"data.eval={file}", "eval.prompts=2")
    assert drawn(inputs, range(20)) == drawn(load(*named), range(20))
    assert [prompt.source for prompt in inputs.held_out] == ["sums", "sums", "words", "words"]
    assert [prompt.source for prompt in inputs.trial_prompts] == ["sums", "words"]


def test_the_column_alone_changes_neither_the_draws_nor_the_identity_of_a_run(tiny, tmp_path, caplog):
    names = ["openai/gsm8k", "rewards", 7, None, "a\nb", "openai/gsm8k", "other"]
    marked = [row | {"data_source": name} for row, name in zip(SUMS, names, strict=True)]
    plain, with_column = (
        load(f"model.name={tiny()}", f"data.train={write(tmp_path / 'a.jsonl', rows)}") for rows in (SUMS, marked)
    )
    assert plain.origin == with_column.origin
    assert drawn(plain, range(14)) == [replace(prompt, source=None) for prompt in drawn(with_column, range(14))]
    assert with_column.train.names == ["7", "openai/gsm8k", "other"]
    assert "the data_source of 2 rows" in caplog.text


def test_a_resume_minds_the_names_and_not_their_order(task, named, tmp_path):
    sums, words = named[-2:]
    assert load(*task, words, sums).origin == load(*named).origin
    renamed = words.replace("train.words", "train.wordy"), "rewards.sources.lower_case=wordy"
    assert load(*task, sums, *renamed).origin != load(*named).origin
    saved = json.loads(json.dumps(settings_of(load_config(*named, "rewards.sources.math=sums,words"))))
    assert not changed_settings(saved, load_config(*named, "rewards.sources.math=words,sums", "eval.max_new_tokens=9"))
    assert list(changed_settings(saved, load_config(*named))) == ["rewards.sources"]


def test_each_source_holds_out_its_own_fraction_and_no_copy_is_trained_on(named, tmp_path):
    copy = f"data.train.copy={write(tmp_path / 'copy.jsonl', SUMS[:4])}", "rewards.sources.math=sums,copy"
    inputs = load(*named, *copy, "data.eval_fraction=0.4", "data.drop_duplicates=true")
    assert inputs.held_out.counts == {"copy": 2, "sums": 3, "words": 2}
    assert not {prompt.content for prompt in inputs.held_out} & {prompt.content for prompt in inputs.train}


def test_a_transform_sees_the_name_and_any_answer_column_is_shown(named, tmp_path):
    (tmp_path / "t.py").write_text("def f(row):\n    return {'answer': [row['data_source'], 'é']} | row")
    (word,) = load(*named, f"data.transform={tmp_path}/t.py:f").train.of_source("words").first_of_each_source(1)
    assert (word.gold, word.answer, word.columns["data_source"]) == (None, '["words", "é"]', "words")


def test_only_the_sources_of_math_need_the_answer_column(named, tmp_path):
    write(tmp_path / "sums.jsonl", [{"question": "1+1=?", "final": "2"}])
    assert [prompt.gold for prompt in load(*named, "data.answer_column=final").train] == ["2"] + [None] * len(WORDS)
    with pytest.raises(PacelineError, match=r"data\.train\.sums: .* no column called fnal"):
        load(*named, "data.answer_column=fnal")
    answers = {"completion": "2", "final": "2", "data_source": "sums"}, {"completion": "u", "data_source": "words"}
    file = write(tmp_path / "answers.jsonl", [answer | WORDS[0] for answer in answers])
    assert [line["reward"] for line in score_file(str(file), [*named, "data.answer_column=final"])] == [1, 1]


def test_a_script_passes_its_data_sets_by_name(task, named):
    rows = {"data.train": {"words": WORDS, "sums": iter(SUMS)}, "data.eval": {"words": WORDS[:2]}}
    config, objects = take_objects(load_config(*task), None, None, ["math", "lower_case"], rows)
    inputs = load_inputs(config, objects=objects)
    assert inputs.origin == load(*named).origin and inputs.held_out.counts == {"words": 2}
    assert config.rewards.correctness_for("words") == ["lower_case"]
    with pytest.raises(PacelineError, match="Pass one split"):
        take_objects(config, None, None, None, {"data.train": {"prompt": ["a"], "answer": ["1"]}})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("rewards.sources.math=null", r"data.train.words: line 1 .* no column called answer.*rewards.sources.math\."),
        ("rewards.sources.math=sum", "rewards.sources.math names sum, which is no source.*Use sums or words"),
        ("rewards.sources.maths=sums", "rewards.sources.maths names none of rewards.functions. Use math or lower"),
        ("rewards.sources.lower_case=sums,words", "needs an argument 'letter', but the source sums in data.train has"),
        ("data.eval.hard=sums.jsonl", "No reward applies to the source hard in data.eval. Add hard to rewards.sources"),
        ("data.eval=sums.jsonl", r"data.eval has rows without one. Write data.eval.NAME="),
        ("data.weights.word=2", "data.weights.word names no source.*Use sums or words"),
        ("data.weights.sums=0 data.weights.words=0", "every source the weight 0"),
        ("data.max_rows=1", "data.max_rows=1 leaves no row of"),
        ("data.eval_fraction=0.08", "of 5 different prompts in data.train.words is 0"),
        ("data.eval.sums=sums.jsonl eval.max_new_tokens=4096", "eval.max_new_tokens=4096 exceed the model's context"),
    ],
)
def test_mistakes_are_named_at_start_up(named, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PacelineError, match=message):
        load(*named, *settings.split())


def test_an_evaluation_by_itself_may_use_only_some_of_the_sets(named, held_out):
    inputs = load(*named, held_out[1], training=False)
    assert [prompt.source for prompt in inputs.held_out] == ["words"] * 5


def test_only_the_samplers_get_room_for_a_longer_evaluation(named, held_out, tmp_path):
    for limit, in_training, alone in (20, 20, 20), (3, 8, 3):
        inputs = load(*named, *held_out, f"eval.max_new_tokens={limit}")
        planned = plan(LAPTOP, arch=inputs.model.architecture)
        setups = training_setups(inputs, planned, str(tmp_path), start=0, attempt=0)
        assert (setups.learner.max_new_tokens, setups.sampler.max_new_tokens) == (8, in_training)
        assert evaluation_setups(inputs, planned, None, version=0).sampler.max_new_tokens == alone

    settings = "cluster.accelerator=v6e", "rollout.engine=jax", "rollout.concurrent_episodes=64", "data.eval=e"
    longer = *settings, "eval.max_new_tokens=2048"
    usual, roomy = plan(tpus("v6e", "2x2"), *settings), plan(tpus("v6e", "2x2"), *longer)
    assert roomy.sizes.memory["sampler"].peak > usual.sizes.memory["sampler"].peak
    assert roomy.sizes.learner_device == usual.sizes.learner_device
    assert SamplingTime(workload(*longer), roomy).seconds() == SamplingTime(workload(*settings), usual).seconds()
    assert plan(tpus("v6e", "2x2"), *longer, "eval.prompts=0").sizes == usual.sizes
    with pytest.raises(PacelineError, match=r"This change alone works: eval.max_new_tokens=\d+"):
        plan(tpus("v6e", "2x2"), *settings, f"eval.max_new_tokens={2**22}", arch=replace(LLAMA, context=2**23))


def test_a_one_token_task_does_not_excuse_an_evaluations_longer_answers(named, held_out):
    inputs = load(*named, *held_out, "rollout.max_new_tokens=1", "eval.max_new_tokens=2")
    one, space = inputs.train.chat.tokenizer.convert_tokens_to_ids(["1", " "])
    answers = Episode((one,), (0,), 0, "length"), Episode((space, one), (0, 0), 0, "length")
    with closing(Scorer(inputs.scorer_setup)) as scorer:
        (scored,) = scorer.score([Group(0, inputs.held_out[0], answers)], step=0)
    assert [episode.reward for episode in scored.episodes] == [1, 0]
