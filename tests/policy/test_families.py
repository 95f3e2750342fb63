"""Compares every family with transformers, in the learner, the export and the jax engine.

The tests of one model run together, and share its learner's and its engine's compiled programs.
"""

from dataclasses import replace
from functools import cached_property

import jax
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.numpy import load_file

from learner.examples import Example
from learner.gradient import accumulate
from learner.packing import pack
from policy.attention import choose_kernel, packed_attention, packed_lineage, row_shape
from policy.base.config import Lora
from policy.base.episodes import Group, Prompt
from policy.decoder import Decoder
from policy.deltanet import packed_recurrence
from policy.files.source import find_model
from policy.parameters import adapters
from rollout.engines.interface import Request
from rollout.engines.registry import make_engine
from rollout.sampler import Sampler
from rollout.setup import Order, Sampling
from tests.families import MODELS, WINDOW, load_family, text_name, write_family
from tests.tiny import (
    VOCAB,
    by_name,
    gradient_of,
    make_learner,
    naive_loss,
    random_groups,
    reference_logprobs,
    sampler_setup,
)

pytestmark = pytest.mark.families

MOST_STEPS = 60
DIGITS = range(4, 14)
STOP = (64, 80, 96, 112)
PROMPT = tuple(range(10, 29))
TOKENS = tuple(np.random.default_rng(0).integers(0, VOCAB, 24).tolist())


class Family:
    def __init__(self, name, scratch):
        self.scratch = scratch
        self.folder = write_family(scratch / "start", name)
        self.reference = load_family(self.folder)

    def learner(self, devices=1, **options):
        # Remat is slow to compile, so only the tests on four devices have it.
        return make_learner(self.folder, self.scratch / "checkpoints", devices, remat=devices > 1, **options)

    @cached_property
    def untrained(self):
        """A learner for the tests that take no step."""
        return self.learner()

    @cached_property
    def engine(self):
        setup = sampler_setup(self.folder, longest_prompt=24, max_new_tokens=24, stop_tokens=STOP, has_turns=True)
        setup = replace(setup, returns_routing=setup.model.architecture.experts is not None)
        return make_engine(setup, jax.devices()[:1])

    @cached_property
    def expected_gradient(self):
        """PyTorch computes it one episode at a time, so whatever equals it does not depend on the packing."""
        naive_loss(self.reference, random_groups(0)).backward()
        return gradients_in(self.reference)

    @cached_property
    def logits(self):
        """A function from stacked weights to the learner's logits for `TOKENS`."""
        learner = self.untrained
        shape = row_shape("xla", len(TOKENS), len(TOKENS), len(TOKENS))
        episode = replace(random_groups(0)[0].episodes[1], tokens=(0,))
        (batch,) = pack([Example(Group(0, Prompt(TOKENS, "", ""), (episode,)), episode, 1.0)], shape, rows=1)

        @jax.jit
        def logits(weights):
            decoder = Decoder(learner.arch, learner.mesh, "float32", weights)
            attend = packed_attention(batch.spans, shape, learner.mesh)
            recur = packed_recurrence(packed_lineage(batch.spans, shape.tokens), learner.mesh)
            return decoder.logits(decoder(batch.tokens, batch.positions, attend, recur=recur).hidden)[0]

        return logits


@pytest.fixture(scope="module", params=MODELS)
def family(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # Prompts and answers then cross the borders of DeltaNet's chunks.
        patch.setattr("policy.delta_rule.DELTA_CHUNK", 8)
        yield Family(request.param, tmp_path_factory.mktemp(request.param))
    jax.clear_caches()


def logits_of(model):
    return model(input_ids=torch.tensor([TOKENS])).logits[0].detach().numpy()


def gradients_in(model):
    return {text_name(name): value.grad.numpy() for name, value in model.named_parameters() if value.grad is not None}


def assert_same_gradient(actual, expected):
    """A tensor that PyTorch does not train must have a gradient of 0."""
    assert actual.keys() >= expected.keys()
    assert min(np.abs(value).max() for value in expected.values()) > 1e-5
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected.get(name, 0), atol=2e-5, rtol=1e-4, err_msg=name)


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    outputs = []
    while len(outputs) < len(requests):
        outputs += engine.step()
    return sorted(outputs, key=lambda output: output.id)


def test_logits_match_transformers(family):
    expected = logits_of(family.reference)
    assert expected.std() > 0.5
    assert np.abs(family.logits(family.untrained.state["weights"]) - expected).max() < 1e-4


@pytest.mark.parametrize(("devices", "tensor_parallel"), [(1, 1), (4, 2)])
def test_the_packed_gradient_is_pytorchs_for_each_episode_alone(family, devices, tensor_parallel):
    learner = family.learner(devices, tensor_parallel=tensor_parallel)
    assert_same_gradient(by_name(learner, gradient_of(learner, random_groups(0)).arrays), family.expected_gradient)


@pytest.mark.parametrize("family", ["gemma4-small", "qwen3.5-multimodal"], indirect=True)
def test_the_gradient_through_splash_is_pytorchs_with_windows_shared_keys_and_recurrent_layers(family):
    learner = family.learner()
    learner.kernel = "splash"
    assert_same_gradient(by_name(learner, gradient_of(learner, random_groups(0)).arrays), family.expected_gradient)


def test_the_export_has_the_learners_logits_and_keeps_all_other_tensors(family, tmp_path):
    learner = family.learner()
    learner.learn(random_groups(0))
    learner.export(str(tmp_path))
    exported = logits_of(load_family(tmp_path))
    assert np.abs(exported - family.logits(learner.state["weights"])).max() < 1e-4
    assert np.abs(exported - logits_of(family.reference)).max() > 0.05
    assert find_model(str(tmp_path)).architecture == learner.arch

    before, after = stored_tensors(family.folder), stored_tensors(tmp_path)
    assert before.keys() == after.keys()
    of_language_model = {tensor.name for tensor in learner.setup.model.tensors().values()}
    others = before.keys() - of_language_model
    assert others or not learner.arch.multimodal
    for name in others:
        np.testing.assert_array_equal(after[name], before[name], strict=True)


def test_the_engines_logprobs_match_transformers_on_a_first_and_a_later_turn(family):
    engine = family.engine
    engine.load_weights(family.untrained.snapshot())

    def assert_matches(request, output):
        expected = reference_logprobs(family.reference, request.prompt + request.sampled, output.tokens).detach()
        np.testing.assert_allclose(output.logprobs, expected, atol=1e-4)

    # Two answers share a long prompt, and one has a prompt of a single token.
    requests = [Request(i, prompt, Sampling(24, 1.0), (i,)) for i, prompt in enumerate([PROMPT, PROMPT, (7,)])]
    outputs = finish(engine, *requests)
    assert max(len(output.tokens) for output in outputs) > 2 * WINDOW
    for request, output in zip(requests, outputs, strict=True):
        assert_matches(request, output)

    # Only a turn that stops is kept, so each turn is taken again until a stop token ends it early.
    first_turns = (Request(0, PROMPT, Sampling(12, 1.0), (seed,), conversation="talk") for seed in range(100))
    first = next(output for turn in first_turns for output in finish(engine, turn) if output.finish == "stop")
    finish(engine, Request(0, PROMPT[::-1], Sampling(4, 1.0), (0,)))
    history, before = (*first.tokens, 40, 41, 42), engine.prefilled_tokens
    second = Request(0, PROMPT, Sampling(24, 1.0), (1,), history, conversation="talk", turn_start=len(history))
    assert_matches(second, *finish(engine, second))
    assert engine.prefilled_tokens - before == 3


def test_lora_gives_pefts_logits_and_gradient(family, tmp_path):
    lora = Lora(rank=4, alpha=6)
    learner = family.learner(lora=lora)
    learner.learn(random_groups(0))
    learner.export(str(tmp_path))
    adapted = PeftModel.from_pretrained(load_family(family.folder), tmp_path / "adapter", is_trainable=True)
    merged = logits_of(load_family(tmp_path))
    assert np.abs(logits_of(adapted) - merged).max() < 1e-4 < 0.05 < np.abs(merged - logits_of(family.reference)).max()

    groups = random_groups(1, version=1)
    naive_loss(adapted, groups).backward()
    expected = {name.replace(".default", ""): value for name, value in gradients_in(adapted).items()}
    arrays = gradient_of(learner, groups).arrays
    ours = {name: np.asarray(arrays[p.key])[i] for p in adapters(learner.arch, lora) for i, name in enumerate(p.names)}
    assert ours.keys() == expected.keys()
    assert_same_gradient(ours, expected)


@pytest.mark.parametrize("targets", [("q_proj", "v_proj"), ("self_attn.o_proj",)])
def test_lora_targets_choose_the_matrices_that_peft_chooses(family, targets):
    config = LoraConfig(r=4, target_modules=list(targets), exclude_modules=".*(vision|visual|audio).*")
    adapted = get_peft_model(load_family(family.folder), config)
    arch = find_model(str(family.folder)).architecture
    expected = {
        name.replace(".default", "").replace("language_model.", ""): tuple(p.shape)
        for name, p in adapted.named_parameters()
        if p.requires_grad
    }
    assert {name: p.shape for p in adapters(arch, Lora(4, 8, targets)) for name in p.names} == expected


def test_it_learns_the_toy_task(family):
    """The reward is the share of digits in the answer. The learner also checks the engine's logprobs at each step."""
    learner = family.learner(rl={"max_policy_gap": 1e-3}, steps=MOST_STEPS)
    sampler = Sampler(family.engine)

    def scored(episode):
        return replace(episode, reward=np.mean([token in DIGITS for token in episode.tokens]))

    rewards = []
    for step in range(MOST_STEPS):
        sampler.load(learner.snapshot())
        for ticket in (2 * step, 2 * step + 1):
            sampler.add(Order(ticket, Prompt(PROMPT[: 3 + ticket % 5], "", ""), 8, Sampling(8, 0.7), (ticket,)))
        groups = []
        while len(groups) < 2:
            groups += [replace(group, episodes=tuple(map(scored, group.episodes))) for _, group in sampler.step()]
        rewards.append(np.mean([episode.reward for group in groups for episode in group.episodes]))
        if rewards[-1] > 0.7:
            break
        learner.learn(groups)
    assert rewards[0] < 0.3 and rewards[-1] > 0.7, np.round(rewards, 2).tolist()


def test_the_gradient_lowers_for_a_tpu_with_its_kernels(family, monkeypatch):
    learner = family.learner(4, tensor_parallel=2, dtype="bfloat16")
    with monkeypatch.context() as patch:
        # Every choice of a kernel goes by the platform of the mesh's devices.
        patch.setattr(jax.Device, "platform", "tpu")
        learner.kernel = choose_kernel(learner.mesh, learner.arch, "bfloat16")
        program, programs = learner._program(24), learner._programs
        traced = accumulate.trace(program, programs.state_like()["weights"], *programs._inputs(program), 1)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    for kernel in ("splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"):
        assert kernel in text
    assert ("chlo.ragged_dot" in text) == (learner.arch.experts is not None)
