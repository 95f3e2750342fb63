import copy
import json
from dataclasses import replace

import jax
import pytest
import transformers

from learner.experts_check import experts_error
from learner.kernel_check import attention_error
from learner.setup import LearnerSetup
from paceline import PacelineError, load_config
from paceline.doctor.credentials import check_tokens
from paceline.doctor.setups import ROUNDED_LIMIT
from policy import attention, splash
from policy.experts import mixture
from policy.families.known import KNOWN
from policy.families.registry import read_architecture
from policy.files.random_model import RandomModel, with_few_layers
from rollout.engines.vllm.model_options import language_model_config
from tests.families import MODELS, WINDOW, family_shape
from tests.plans import LLAMA


@pytest.mark.parametrize("name", KNOWN)
def test_a_random_models_config_is_read_back_as_its_shape(name):
    folder = RandomModel(name, None, KNOWN[name]).folder(weights=False)
    assert read_architecture(json.loads((folder / "config.json").read_text()), name) == KNOWN[name]
    # vLLM reads it through transformers.
    assert read_architecture(transformers.AutoConfig.from_pretrained(folder).to_dict(), name) == KNOWN[name]


@pytest.mark.parametrize("name", [*KNOWN, *MODELS])
def test_the_trial_model_keeps_every_kind_of_layer(name):
    whole = KNOWN[name] if name in KNOWN else family_shape(name)
    trial = with_few_layers(whole, name)
    assert set(trial.kinds) == set(whole.kinds) and trial.layers == max(2, len(set(whole.kinds)))
    assert (trial.tied, trial.multimodal) == (whole.tied, whole.multimodal)
    for_vllm = transformers.AutoConfig.for_model(**copy.deepcopy(language_model_config(trial)))
    assert read_architecture(for_vllm.to_dict(), name).kinds == trial.kinds


@pytest.mark.parametrize("recipe", ["llama3.1-8b-v7x", "gemma3-4b-v6e"])
def test_a_gated_model_needs_the_variable_on_a_cluster(monkeypatch, recipe):
    config = load_config(recipe)
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with pytest.raises(PacelineError, match="is gated, and HF_TOKEN is not set"):
        check_tokens(config)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert check_tokens(config) == "HF_TOKEN is set"


def test_the_kernel_check_passes_splash_and_fails_it_if_a_distant_answer_gives_its_prompt_no_gradient(monkeypatch):
    monkeypatch.setattr("learner.kernel_check.choose_kernel", lambda *_: "splash")
    monkeypatch.setattr(splash, "BLOCK", 128)
    model = RandomModel("m", None, replace(LLAMA, heads=2, kv_heads=1, head_size=16))
    setup = LearnerSetup(model, "float32", max_new_tokens=64, longest_episode=200, micro_batch_tokens=512)
    assert attention_error(setup, jax.devices()[:1])[1] < 1e-4

    plan_passes = splash.plan_passes
    monkeypatch.setattr(splash, "plan_passes", lambda limits, row: plan_passes(replace(limits, longest_group=128), row))
    # Another seed, so that it is compiled again.
    assert attention_error(replace(setup, seed=1), jax.devices()[:1])[1] > 0.05


@pytest.mark.parametrize("broken_head_size", [16, 32], ids=["sliding", "full"])
def test_the_kernel_check_tries_every_kind_of_attention(monkeypatch, broken_head_size):
    model = RandomModel("m", None, family_shape("gemma4-experts"))
    setup = LearnerSetup(model, "float32", max_new_tokens=8, longest_episode=24, micro_batch_tokens=32)
    assert attention_error(setup, jax.devices()[:1])[1] < 1e-4

    def with_a_wrong_window(*arguments):
        attend = attention.packed_attention(*arguments)

        def attend_wrongly(q, k, v, cache, window):
            if q.shape[-1] == broken_head_size:
                window = None if window else WINDOW
            return attend(q, k, v, cache, window)

        return attend_wrongly

    monkeypatch.setattr("learner.kernel_check.packed_attention", with_a_wrong_window)
    assert attention_error(replace(setup, seed=broken_head_size), jax.devices()[:1])[1] > 0.05


def test_the_experts_check_passes_a_tpus_products_and_fails_a_gradient_for_the_wrong_expert(monkeypatch):
    monkeypatch.setattr(mixture, "has_grouped_product", lambda _: True)
    model = RandomModel("m", None, family_shape("qwen3-moe"))
    setup = LearnerSetup(model, "bfloat16", expert_parallel=2, longest_episode=24, micro_batch_tokens=32)
    assert 0 < experts_error(setup, jax.devices()) < ROUNDED_LIMIT

    @jax.custom_vjp
    def misplace_gradient(weights):
        return weights

    misplace_gradient.defvjp(lambda weights: (weights, None), lambda _, slope: (slope[::-1],))
    ragged = mixture._ragged_mlps
    monkeypatch.setattr(mixture, "_ragged_mlps", lambda *given: ragged(*given[:-1], misplace_gradient(given[-1])))
    assert experts_error(replace(setup, seed=1), jax.devices()) > 2 * ROUNDED_LIMIT
