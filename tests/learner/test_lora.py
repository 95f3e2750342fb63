"""Compares the learner's adapters with PEFT's."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from paceline import PacelineError, load_config
from paceline.driver.planning import paper_workload
from policy.base.config import Lora
from policy.parameters import adapters, elements
from policy.snapshot import checksums
from tests.tiny import (
    assert_trees_close,
    gradient_of,
    make_learner,
    naive_loss,
    random_groups,
    reference_logprobs,
    reference_model,
)

LORA = Lora(rank=4, alpha=6)
TWO_PROJECTIONS = Lora(rank=4, alpha=6, targets=("q_proj", "v_proj"))


@pytest.mark.parametrize(
    ("family", "tied", "tensor", "lora"),
    [("llama", False, 1, LORA), ("qwen2", True, 2, LORA), ("llama", False, 1, TWO_PROJECTIONS)],
)
def test_the_adapter_loads_in_peft_with_the_learners_logits_and_gradient(tiny, tmp_path, family, tied, tensor, lora):
    base, out = tiny(family, tied), tmp_path / "model"
    learner = make_learner(base, tmp_path, 4, {"kl_weight": 0.3}, lora=lora, tensor_parallel=tensor)
    assert learner.learn(random_groups(0)).metrics["kl"] == pytest.approx(0, abs=1e-9)
    learner.learn(random_groups(1, version=1))
    learner.export(str(out))
    adapted = PeftModel.from_pretrained(reference_model(base), out / "adapter", is_trainable=True)

    ids = torch.arange(5, 25)[None]
    with_adapter, merged, before = (
        model(ids).logits.detach() for model in (adapted, reference_model(out), reference_model(base))
    )
    assert (with_adapter - merged).abs().max() < 1e-4 < 0.05 < (merged - before).abs().max()
    groups = random_groups(2, rewards=[(1, 0)], version=2)
    (part,) = learner.mini_batches(groups, [[1, 0]])
    (ours,) = (one for one in learner._measure_part(part, lambda: None) if one.advantage)
    expected = reference_logprobs(adapted, groups[0].prompt.tokens, groups[0].episodes[0].tokens, 0.7).detach()
    np.testing.assert_allclose(ours.measured, expected, atol=1e-4)

    naive_loss(adapted, groups := random_groups(3, version=2), reference_model(base), 0.3).backward()
    expected = {
        name.replace(".default", ""): p.grad.numpy() for name, p in adapted.named_parameters() if p.requires_grad
    }
    arrays = gradient_of(learner, groups).arrays
    ours = {name: np.asarray(arrays[p.key])[i] for p in adapters(learner.arch, lora) for i, name in enumerate(p.names)}
    assert_trees_close(ours, expected, 1e-5)


def test_the_base_stays_frozen_in_bfloat16_and_a_checkpoint_holds_only_adapters(tiny, tmp_path):
    options = {"lora": LORA, "dtype": "bfloat16"}
    learner = make_learner(tiny(), tmp_path / "lora", **options)
    assert (
        learner.snapshot().checksums == make_learner(tiny(), tmp_path / "full", dtype="bfloat16").snapshot().checksums
    )
    before = checksums(learner.reference)
    learner.learn(random_groups(0))
    learner.save()
    learner.checkpoints.wait()
    assert checksums(learner.reference) == before
    assert {str(value.dtype) for value in learner.reference.values()} == {"bfloat16"}
    assert all(key.endswith(("_a", "_b")) for key in learner.state["weights"])
    restored = make_learner(tiny(), tmp_path / "lora", 2, start=1, **options).snapshot()
    assert restored.checksums == checksums(restored.tensors) == learner.snapshot().checksums


def test_the_seed_decides_the_start_and_the_mesh_does_not(tiny, tmp_path):
    first, wider, other = (
        make_learner(tiny(), tmp_path, n, lora=LORA, seed=seed) for n, seed in ((1, 0), (4, 0), (1, 1))
    )
    assert checksums(first.state["weights"]) == checksums(wider.state["weights"]) != checksums(other.state["weights"])


def test_two_targets_train_as_many_parameters_as_pefts_default(tiny):
    config = load_config(f"model.name={tiny()}", "model.lora_rank=4", "model.lora_targets=v_proj, q_proj")
    assert config.model.lora_targets == ["q_proj", "v_proj"]
    trainable, _ = get_peft_model(reference_model(tiny()), LoraConfig(r=4)).get_nb_trainable_parameters()
    assert elements(paper_workload(config).arch, lora=config.model.lora) == trainable


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.lora_targets=q_proj"], "does nothing without adapters"),
        (["model.lora_rank=4", "model.lora_targets=[]"], "lacks a name"),
        (["model.lora_rank=4", "model.lora_targets=q_proj,proj"], "has proj, which .* some of: q_proj, k_proj, v_proj"),
        (["model.lora_rank=4", "model.lora_targets=lm_head"], "has lm_head, which names no projection"),
    ],
)
def test_targets_that_would_adapt_nothing_are_refused(tiny, settings, message):
    with pytest.raises(PacelineError, match=message):
        paper_workload(load_config(f"model.name={tiny()}", *settings))
