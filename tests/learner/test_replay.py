"""Follows the choice of experts from the embedded engine, through the sampler, into the learner."""

import copy
import pickle
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

from learner.examples import Example
from learner.recheck import worth_rechecking
from policy.base.episodes import Episode, Prompt
from policy.base.routing import Routing, choice_dtype, split_routing
from rollout.engines.embedded.engine import JaxEngine
from rollout.environments.transcript import Transcript
from rollout.sampler import Sampler
from rollout.setup import Order, Sampling, Turn
from tests.tiny import (
    VOCAB,
    assert_trees_close,
    by_name,
    gradient_of,
    make_learner,
    naive_loss,
    perturb,
    random_groups,
    reference_logprobs,
    reference_model,
    sampler_setup,
    snapshot_of,
)

pytestmark = pytest.mark.families

EXPERTS, CHOSEN, LAYERS = 8, 2, 2
PROMPT = Prompt(tuple(range(20, 31)), "", "")
STOPS = tuple(range(100, VOCAB))
LENGTHS = {"max_new_tokens": 40, "longest_episode": 52}


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny("qwen3_moe", num_experts=EXPERTS, num_experts_per_tok=CHOSEN, moe_intermediate_size=24)


@pytest.fixture(scope="module")
def models(folder):
    return reference_model(folder), perturb(reference_model(folder))


@pytest.fixture(scope="module")
def engine(folder):
    changes = {"longest_prompt": 12, "max_new_tokens": 40, "concurrent_episodes": 4, "stop_tokens": STOPS}
    return JaxEngine(sampler_setup(folder, returns_routing=True, has_turns=True, **changes), jax.devices()[:1])


@pytest.fixture
def sampler(engine, models):
    sampler = Sampler(engine)
    sampler.load(snapshot_of(models[0]))
    return sampler


def finish(sampler):
    while not (done := sampler.step()):
        pass
    ((_, group),) = done
    return group


def order(answers, turn=None, seed=0):
    return Order(0, PROMPT, answers, Sampling(40, 0.7), (seed,), turn)


def transformers_choices(model, tokens):
    logits = model(torch.tensor([tokens]), output_router_logits=True).router_logits
    return torch.stack(logits, dim=1).topk(CHOSEN).indices.numpy()


def assert_routed_by(model, episode):
    expected = transformers_choices(model, [*PROMPT.tokens, *episode.tokens[:-1]])
    np.testing.assert_array_equal(episode.routing.answer, expected[len(PROMPT.tokens) :])
    assert episode.routing.answer.dtype == np.int8


def scored(group):
    return replace(group, episodes=tuple(replace(one, reward=float(n % 3)) for n, one in enumerate(group.episodes)))


@pytest.mark.parametrize("preempts", [False, True])
def test_the_engine_reports_the_experts_that_transformers_chooses(sampler, models, preempts):
    sampler.add(order(8))
    if preempts:
        sampler.step(), sampler.step()
        assert sampler.preempt()
    group = pickle.loads(pickle.dumps(finish(sampler)))
    for episode in group.episodes:
        assert_routed_by(models[0], episode)
        assert episode.routing.prompt is group.episodes[0].routing.prompt
    np.testing.assert_array_equal(episode.routing.prompt, transformers_choices(models[0], PROMPT.tokens))


def test_an_answers_bits_do_not_depend_on_its_neighbours(sampler):
    sampler.add(order(8))
    together = finish(sampler).episodes[0]
    sampler.add(order(1))
    assert finish(sampler).episodes[0].logprobs == together.logprobs


@pytest.mark.parametrize("swaps", [False, True])
def test_the_routing_of_turns_joins_into_that_of_the_episode(sampler, models, swaps):
    # This conversation leaves the prompt's pages behind, from which the next one starts.
    for waiting in (order(1, Turn("other"), seed=9), replace(order(1), prompt=Prompt((4, 5), "", ""))):
        sampler.add(waiting)
        finish(sampler)
    history, transcript, starts = (), Transcript(PROMPT, has_tools=True), []
    for number in range(3):
        if swaps and number == 1:
            sampler.load(snapshot_of(models[1], version=1))
        history += (7, 8) if history else ()
        sampler.add(order(1, Turn("talk", history), seed=number))
        (turn,) = finish(sampler).episodes
        history += tuple(turn.tokens)
        transcript.add_turn(turn, "")
        starts.append(turn.routing.start)
    assert starts[2] > 0
    routing = transcript.as_episode("stop").routing
    assert routing.version == routing.prompt_version == swaps
    assert_routed_by(models[swaps], Episode(history, [0] * len(history), 0, "stop", routing=routing))
    np.testing.assert_array_equal(routing.prompt, transformers_choices(models[swaps], PROMPT.tokens))


def test_the_gap_check_stays_exact_across_a_weight_swap(sampler, folder, tmp_path):
    rl = {"max_lag": 1, "max_policy_gap": 1e-4}
    learner = make_learner(folder, tmp_path, rl=rl, optimizer={"learning_rate": 0.03}, **LENGTHS)
    sampler.add(order(8))
    first = learner.learn([scored(finish(sampler))]).metrics
    assert first["experts/overruled"] == 0

    sampler.add(order(8, seed=1))
    sampler.step(), sampler.step()
    sampler.load(learner.snapshot())
    group = finish(sampler)
    assert {tuple(one.version for one in episode.segments) for episode in group.episodes} == {(0,), (0, 1), (1,)}
    second = learner.learn([scored(group)]).metrics
    assert second["policy_gap/checked"] < 1e-5
    assert second["experts/overruled"] > 0


def with_random_routing(groups):
    rng = np.random.default_rng(0)

    def choices(tokens):
        return rng.random((tokens, LAYERS, EXPERTS - 1)).argsort()[..., :CHOSEN].astype(np.int8)

    def routed(group, episode):
        return replace(
            episode, routing=Routing(choices(len(group.prompt.tokens)), 0, choices(len(episode.tokens) - 1), 0)
        )

    return [replace(group, episodes=tuple(routed(group, one) for one in group.episodes)) for group in groups]


def forced(model, groups):
    """Returns a copy of the model whose routers take each episode's recorded experts, and compute their own weights."""
    recorded = {
        (*group.prompt.tokens, *one.tokens): np.concatenate(
            [one.routing.prompt, one.routing.answer, one.routing.prompt[:1]]
        )
        for group in groups
        for one in group.episodes
    }
    model, present = copy.deepcopy(model), {}
    model.register_forward_pre_hook(lambda _, inputs: present.update(choices=recorded[tuple(inputs[0][0].tolist())]))
    for number, layer in enumerate(model.model.layers):

        def overrule(_, inputs, outputs, number=number):
            chosen = torch.tensor(present["choices"][:, number]).long()
            return outputs[0], outputs[0].softmax(-1).gather(-1, chosen), chosen

        layer.mlp.gate.register_forward_hook(overrule)
    return model


@pytest.mark.parametrize(
    "changes", [{"micro_batch_tokens": 512}, {"devices": 4, "tensor_parallel": 2, "expert_parallel": 2}]
)
def test_the_policy_replays_and_its_router_learns_while_the_reference_routes_itself(folder, models, tmp_path, changes):
    groups = with_random_routing(random_groups(0))
    learner = make_learner(folder, tmp_path, rl={"kl_weight": 0.5}, **changes)
    model = forced(models[0], groups)
    naive_loss(model, groups, models[0], kl_weight=0.5).backward()
    expected = {name: parameter.grad.numpy() for name, parameter in model.named_parameters()}
    assert np.abs(expected["model.layers.0.mlp.gate.weight"]).max() > 1e-3
    assert_trees_close(by_name(learner, gradient_of(learner, groups).arrays), expected, 1e-5)


def test_the_gap_check_prefers_episodes_whose_experts_are_those_of_the_checked_version():
    (group,) = with_random_routing(random_groups(0, [(1, 0, 0, 0.5)]))
    examples = [Example(group, one, 1.0, measured=np.asarray(one.logprobs)) for one in group.episodes]
    longest, *others = worth_rechecking(examples, version=0, limit=1)
    rerouted = replace(longest.episode, routing=replace(longest.episode.routing, version=1))
    swapped = replace(longest, episode=rerouted)
    assert {id(one) for one in worth_rechecking([swapped, *others], version=0, limit=1)} == set(map(id, others))
    assert worth_rechecking([swapped], version=0, limit=1)[0] is swapped


def test_the_load_counts_real_tokens_and_a_shared_prompt_once(folder, tmp_path):
    (group,) = groups = with_random_routing(random_groups(0, [(1, 0, 0, 0.5)]))
    choices = np.concatenate([group.episodes[0].routing.prompt, *(one.routing.answer for one in group.episodes)])
    counts = np.array([np.bincount(choices[:, layer].ravel(), minlength=EXPERTS) for layer in range(LAYERS)])
    metrics = make_learner(folder, tmp_path, rl={"kl_weight": 0.5}, micro_batch_tokens=512).learn(groups).metrics
    assert metrics["experts/max_load"] == pytest.approx(np.mean(counts.max(axis=1) / counts.mean(axis=1)))
    assert metrics["experts/unused"] == 1 / EXPERTS
    assert 0.8 < metrics["experts/overruled"] <= 1


def test_with_replay_off_the_learner_chooses_its_own_experts(folder, models, tmp_path):
    groups = with_random_routing(random_groups(0))
    learner = make_learner(folder, tmp_path, replay_routing=False)
    (whole,) = learner.mini_batches(groups, [[1] * 4] * len(groups))
    measured = learner._measure_part(whole, lambda: None)
    assert len(measured) == 12
    for example in measured:
        own = reference_logprobs(models[0], example.prompt, example.episode.tokens, 0.7)
        np.testing.assert_allclose(example.measured, own.detach(), atol=1e-4)


def test_choices_take_the_smallest_integers_that_hold_them():
    assert [choice_dtype(experts) for experts in (8, 128, 129, 512)] == [np.int8, np.int8, np.int16, np.int16]


@pytest.mark.parametrize("rows", [5, 8])
def test_an_engine_must_report_the_whole_prompt_or_none_of_it(rows):
    with pytest.raises(ValueError, match=f"routed {rows} tokens"):
        split_routing(np.zeros((rows, LAYERS, CHOSEN), np.int8), prompt_length=4, answer_length=4, version=0)
