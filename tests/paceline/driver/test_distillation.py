"""A run with a teacher: what is checked before it starts, and whole runs on real Ray."""

import json
import re
import shutil
from statistics import fmean

import numpy as np
import pytest

from paceline import PacelineError, load_config
from paceline.commands.eval import evaluate
from paceline.driver.inputs import load_inputs
from paceline.runs.identity import changed_contents, changed_settings, settings_of
from tests.agents import lookup_task
from tests.runs import episodes, toy_task
from tests.storage import upload
from tests.tiny import VOCAB, reference_logprobs, reference_model

OTHER_SHAPE = {"hidden_size": 48, "num_hidden_layers": 3, "vocab_size": VOCAB - 8}


@pytest.fixture
def teacher(tiny, tmp_path):
    """A teacher of another family and size, whose embedding is padded less than the student's."""
    return shutil.copytree(tiny("qwen3", True, **OTHER_SHAPE), tmp_path / "teacher")


@pytest.fixture
def task(tiny, teacher, tmp_path):
    return *toy_task(tmp_path, tiny()), f"teacher.name={teacher}"


def edit_json(file, edit):
    content = json.loads(file.read_text())
    edit(content)
    file.write_text(json.dumps(content))


def rename_token(folder, old, new):
    for file in folder.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace(f'"{old}"', f'"{new}"'))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["teacher.weight=2"], "teacher.weight does nothing without a teacher"),
        (["cluster.teacher_chips=2"], "cluster.teacher_chips does nothing without a teacher"),
        (["teacher.name=t", "teacher.weight=0"], "teacher.weight=0 is not allowed"),
        (["teacher.name=t", "rl.group_size=1", "rl.max_draws=2"], "learns from its teacher alone"),
        (["teacher.name=t", "rewards.weights=0", "rl.max_draws=2"], "learns from its teacher alone"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(PacelineError, match=message):
        load_config("quickstart", *settings)


def test_a_tokenizer_of_the_same_size_with_two_ids_swapped_is_refused(task, teacher):
    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]

    edit_json(teacher / "tokenizer.json", swap)
    with pytest.raises(PacelineError, match=r"another tokenizer.* 2 of .*'x' to the student, and 'y' to the teacher"):
        load_inputs(load_config(*task))


def test_a_special_token_may_differ_only_if_the_run_does_not_use_it(task, teacher, caplog):
    rename_token(teacher, "<unk>", "<spare>")
    assert load_inputs(load_config(*task)).teacher
    assert "differs in 1 of the student's added tokens" in caplog.text
    rename_token(teacher, "<end>", "<stop>")
    with pytest.raises(PacelineError, match="id 3 is '<end>' to the student, and '<stop>' to the teacher"):
        load_inputs(load_config(*task))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_position_embeddings": 16}, "exceed the context of teacher.name=.*, which is 16"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "^teacher.name=.* is a GPT2LMHeadModel"),
        ({"hidden_size": 64}, "^teacher.name="),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused_by_its_own_setting(task, teacher, change, message):
    edit_json(teacher / "config.json", lambda config: config.update(change))
    with pytest.raises(PacelineError, match=message):
        load_inputs(load_config(*task))


def test_a_resume_compares_the_teachers_content_and_weight(task, tiny, teacher, tmp_path):
    def contents(name):
        return load_inputs(load_config(*task, f"teacher.name={name}")).origin.contents

    first = contents(teacher)
    assert not changed_contents(first, contents(shutil.copytree(teacher, tmp_path / "moved")))
    for other in (contents(tiny()), contents("null")):
        assert list(changed_contents(first, other)) == list(changed_contents(other, first)) == ["teacher.name"]
    saved = settings_of(load_config(*task))
    assert list(changed_settings(saved, load_config(*task, "teacher.weight=2"))) == ["teacher.weight"]


def test_with_a_teacher_a_source_needs_no_reward(task, tmp_path):
    (tmp_path / "chat.jsonl").write_text('{"question": "hello"}')
    settings = [setting for setting in task if not setting.startswith("data.")]
    sources = f"data.train.rows={tmp_path}/rows.jsonl", f"data.train.chat={tmp_path}/chat.jsonl"
    assert len(load_inputs(load_config(*settings, *sources, "rewards.sources.digits=rows")).train) == 7
    with pytest.raises(PacelineError, match="No reward applies to the source chat"):
        load_inputs(load_config(*settings, *sources, "rewards.sources.digits=rows", "teacher.name=null"))


def test_with_a_teacher_an_environment_needs_no_reward(task, tmp_path):
    (tmp_path / "world.py").write_text("class World:\n    def reset(self, **row): return 'Go.'")
    settings = *task, f"env.factory={tmp_path}/world.py:World", "rewards.functions=[]", "data.max_prompt_tokens=40"
    assert load_inputs(load_config(*settings)).environment_setup


def test_a_teacher_may_lie_in_a_bucket(task, teacher, bucket):
    upload(teacher, f"{bucket}/teacher")
    inputs = load_inputs(load_config(*task, f"teacher.name={bucket}/teacher"))
    inputs.check_teacher_is_unchanged()
    assert inputs.teacher.architecture.hidden == 48 and inputs.teacher.tensors()


def test_an_evaluation_needs_no_teacher_but_a_reward(task, teacher):
    shutil.rmtree(teacher)
    assert load_inputs(load_config(*task), training=False).teacher is None
    with pytest.raises(PacelineError, match="no reward to measure"):
        evaluate([*task, "rewards.functions=[]"], step=None)


def test_it_learns_from_another_family_with_no_reward_and_groups_of_one(ray_head, task, teacher, capsys):
    alone = "rewards.functions=[]", "rl.group_size=1", "rl.prompts_per_step=24", "rollout.temperature=0.8"
    layout = "cluster.placement=fused", "cluster.teacher_chips=2", "eval.prompts=2", "optimizer.learning_rate=3e-3"
    result = ray_head.train(*task, *alone, *layout, "steps=20")
    distances = [row["teacher_kl"] for row in result.metrics[1:]]
    assert fmean(distances[-3:]) < 0.5 * fmean(distances[:3])

    model, recorded = reference_model(teacher), episodes(result.folder, "episodes/1")
    readable = [one for one in recorded if max(one["tokens"]) < OTHER_SHAPE["vocab_size"]]
    assert 0 < len(readable) < len(recorded)
    for one in readable:
        expected = reference_logprobs(model, one["prompt_tokens"], one["tokens"], 0.8).detach()
        np.testing.assert_allclose(one["teacher_logprobs"], expected, atol=1e-4)
    gaps = np.concatenate([np.subtract(one["logprobs"], one["teacher_logprobs"]) for one in recorded])
    assert distances[0] == pytest.approx(gaps.mean())

    printed = capsys.readouterr().out
    assert "teacher on devices 1-2" in printed and "step 20/20  teacher_kl" in printed
    assert not re.search("nothing was scored|reward variance|the report failed", printed)


@pytest.mark.vllm
def test_a_teacher_that_is_the_student_gives_vllms_logprobs_on_every_turn(ray_head, tool_caller, tmp_path):
    task = *lookup_task(tmp_path, tool_caller), f"teacher.name={tool_caller}", "model.lora_rank=4"
    sizes = "steps=2", "rl.max_lag=1", "eval.prompts=0"
    result = ray_head.train(*task, *sizes, "rollout.engine=vllm", patches="vllm_on_cpu")
    first_step = episodes(result.folder, "episodes/1")
    assert max(len(episode["segments"]) for episode in first_step) > 1
    for episode in first_step:
        assert episode["teacher_logprobs"] == pytest.approx(episode["logprobs"], abs=1e-3)
