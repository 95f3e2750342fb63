"""Compares the teacher's logprobs with transformers', and the distillation gradient with plain PyTorch's."""

import statistics
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from learner.examined import ExaminedTeacher
from learner.objective import PRESETS
from learner.setup import TeacherSetup
from learner.teacher import UNKNOWN_ID_LOGPROB, Teacher
from policy.base.episodes import Episode, Segment
from policy.base.errors import PacelineError
from policy.files.source import find_model
from tests.families import load_family, write_family
from tests.tiny import (
    VOCAB,
    assert_trees_close,
    by_name,
    gradient_of,
    make_learner,
    note_gradients,
    random_groups,
    reference_logprobs,
    reference_model,
)

TEMPERATURE, WEIGHT, LONGEST_ANSWER = 0.7, 0.4, 12
LARGER = {"hidden_size": 48, "num_hidden_layers": 3, "vocab_size": VOCAB + 8}


def make_teacher(folder, devices=1, kind=Teacher):
    setup = TeacherSetup(find_model(str(folder)), "float32", TEMPERATURE, 24, 60, micro_batch_tokens=64)
    return kind(setup, jax.devices()[:devices])


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3", True, **LARGER)


@pytest.fixture(scope="module")
def teacher(folder):
    return make_teacher(folder)


def with_episodes(groups, change):
    return [replace(group, episodes=tuple(change(group, one) for one in group.episodes)) for group in groups]


def conversations(**options):
    """Returns groups in which the environment wrote two tokens of each longer episode, and some were cut off."""

    def with_a_reply(group, episode):
        length = len(episode.tokens)
        episode = replace(episode, finish="stop" if length % 3 else "length")
        if length < 4:
            return episode
        logprobs = (episode.logprobs[0], 0, 0, *episode.logprobs[3:])
        return replace(episode, logprobs=logprobs, segments=(Segment(1, 0), Segment(2, None), Segment(length - 3, 0)))

    return with_episodes(random_groups(0, **options), with_a_reply)


def taught_by(teacher, groups):
    logprobs = iter([one for of_group in teacher.logprobs(groups) for one in of_group])
    return with_episodes(groups, lambda group, episode: replace(episode, teacher_logprobs=next(logprobs)))


def sampled_logprobs(model, group, episode):
    return reference_logprobs(model, group.prompt.tokens, episode.tokens, TEMPERATURE)[torch.tensor(episode.mask)]


def plain_gradient(student, at_start, teacher, groups, algorithm="grpo"):
    """Computes an update's gradient one episode at a time, with the teacher in transformers too."""
    preset = PRESETS[algorithm]
    student.zero_grad()
    sums, lengths = [], []
    for group in groups:
        rewards = [episode.reward for episode in group.episodes if episode.reward is not None]
        for episode in group.episodes:
            if algorithm == "dapo" and episode.finish == "length":
                continue
            advantage = 0
            if episode.reward is not None and len(set(rewards)) > 1:
                advantage = episode.reward - statistics.mean(rewards)
                if algorithm == "rloo":
                    advantage *= len(rewards) / (len(rewards) - 1)
                elif algorithm != "dr_grpo":
                    advantage /= statistics.stdev(rewards) + 1e-4
            of_sampler = torch.tensor(episode.logprobs)[torch.tensor(episode.mask)]
            advantage = advantage + WEIGHT * (sampled_logprobs(teacher, group, episode).detach() - of_sampler)

            now, old = sampled_logprobs(student, group, episode), sampled_logprobs(at_start, group, episode).detach()
            ratio = (now - old).exp()
            if algorithm == "gspo":
                ratio = (now - old).mean().exp().detach() * (now - now.detach()).exp()
            if algorithm == "rloo":
                ratio = (now - old).sum().exp().detach() * (len(now) * (now - now.detach())).exp()
            clipped = ratio.clamp(1 - preset.clip_low, 1 + preset.clip_high)
            gain = torch.minimum(ratio * advantage, clipped * advantage)
            if algorithm == "cispo":
                gain = clipped.detach() * advantage * now
            sums.append(-((old - of_sampler).exp().clamp(max=2) * gain).sum())
            lengths.append(len(now))
    if algorithm in ("gspo", "rloo"):
        loss = sum(total / length for total, length in zip(sums, lengths, strict=True)) / len(sums)
    else:
        loss = sum(sums) / (len(sums) * LONGEST_ANSWER if algorithm == "dr_grpo" else sum(lengths))
    loss.backward()
    return {name: value.grad.numpy().copy() for name, value in student.named_parameters()}


def assert_reads_as_transformers(teacher, model):
    groups = conversations()
    for group in taught_by(teacher, groups):
        for episode in group.episodes:
            expected = reference_logprobs(model, group.prompt.tokens, episode.tokens, TEMPERATURE).detach().numpy()
            np.testing.assert_allclose(episode.teacher_logprobs, expected * episode.mask, atol=1e-4)


def test_its_logprobs_are_transformers_on_one_device_and_on_several(teacher, folder):
    assert_reads_as_transformers(teacher, reference_model(folder))
    assert_reads_as_transformers(make_teacher(folder, devices=2), reference_model(folder))


@pytest.mark.families
@pytest.mark.parametrize("family", ["gemma4-experts", "qwen3.5-multimodal"])
def test_a_teacher_may_have_experts_windows_or_a_recurrence(tmp_path, family):
    write_family(tmp_path, family)
    assert_reads_as_transformers(make_teacher(tmp_path), load_family(tmp_path))


@pytest.mark.parametrize("algorithm", PRESETS)
def test_two_updates_have_plain_pytorchs_gradients(tiny, tmp_path, teacher, folder, algorithm):
    # One group's rewards are all equal, and one episode has none. The teacher's term must reach those too.
    groups = conversations()
    optimizer = {"learning_rate": 1e-3, "max_grad_norm": 1e6, "epsilon": 1e-4}
    learner = make_learner(tiny(), tmp_path, 1, {"algorithm": algorithm, "passes": 2}, optimizer, teacher_weight=WEIGHT)
    gradients = note_gradients(learner)
    learner.learn(taught_by(teacher, groups))

    student, at_start = reference_model(tiny()), reference_model(tiny())
    adamw = torch.optim.AdamW(student.parameters(), 1e-3, eps=1e-4, weight_decay=0)
    for gradient, tolerance in zip(gradients, (1e-5, 1e-4), strict=True):
        expected = plain_gradient(student, at_start, reference_model(folder), groups, algorithm)
        largest = max(np.abs(value).max() for value in expected.values())
        assert largest > 0.01
        assert_trees_close(by_name(learner, gradient), expected, tolerance * largest)
        adamw.step()


def test_groups_of_one_with_no_reward_have_plain_pytorchs_gradient(tiny, tmp_path, teacher, folder):
    groups = conversations(rewards=[(None,)] * 5)
    learner = make_learner(tiny(), tmp_path, rl={"group_size": 1}, teacher_weight=WEIGHT)
    expected = plain_gradient(reference_model(tiny()), reference_model(tiny()), reference_model(folder), groups)
    assert min(np.abs(value).max() for value in expected.values()) > 1e-3
    assert_trees_close(by_name(learner, gradient_of(learner, taught_by(teacher, groups)).arrays), expected, 1e-5)


def test_an_id_that_the_teacher_lacks_is_unlikely_and_spoils_no_other_logprob(teacher):
    (group,) = random_groups(0, rewards=[(1,)])
    known, unknown = (Episode((5, token, 7), (-1.0,) * 3, 0, "stop") for token in (6, LARGER["vocab_size"] + 3))
    fault = Episode((), (), 0, "fault")
    ((of_known, of_unknown, of_fault),) = teacher.logprobs([replace(group, episodes=(known, unknown, fault))])
    assert of_unknown[:2].tolist() == [of_known[0], UNKNOWN_ID_LOGPROB]
    assert UNKNOWN_ID_LOGPROB < of_unknown[2] < 0 and not of_fault


def test_damaged_weights_stop_the_run(folder):
    teacher = make_teacher(folder)
    teacher._weights = {key: value * np.nan for key, value in teacher._weights.items()}
    with pytest.raises(PacelineError, match=r"teacher.name=.* not finite"):
        teacher.warm_up()


def test_the_doctor_notices_answers_that_see_each_other(folder, monkeypatch):
    teacher = make_teacher(folder, kind=ExaminedTeacher)
    assert teacher.packing_gap(LONGEST_ANSWER) < 1e-5
    monkeypatch.setattr("policy.attention._dense_mask", lambda spans, owner, *_: jax.numpy.tri(len(owner), dtype=bool))
    # Another temperature makes another program, which is traced with the faulty mask.
    teacher.setup = replace(teacher.setup, temperature=0.71)
    assert teacher.packing_gap(LONGEST_ANSWER) > 0.01
