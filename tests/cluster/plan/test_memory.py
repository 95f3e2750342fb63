"""Compares the estimate with real arrays, and with what the TPU compiler reported for whole models."""

import jax
import pytest

from cluster.chips import CHIPS, GIB
from cluster.plan.memory import checkpoint_memory, learner_memory, model_memory
from learner.config import OptimizerConfig
from learner.gradient import Program
from learner.objective import GRPO
from learner.programs import Programs
from policy.attention import row_shape
from policy.base.config import Lora
from policy.base.errors import PacelineError
from policy.families.known import KNOWN
from policy.families.registry import read_architecture
from policy.sharding import make_mesh
from rollout.engines.limits import SamplerShape
from rollout.engines.registry import engine_limits, make_engine
from tests.plans import plan, tpus
from tests.tiny import make_learner, reference_model, sampler_setup, snapshot_of


def on_first_device(tree):
    return sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(tree))


@pytest.mark.parametrize("lora", [None, Lora(4, 8), Lora(4, 8, ("q_proj", "v_proj"))])
@pytest.mark.parametrize(("family", "tied", "devices", "tensor"), [("qwen2", True, 4, 2), ("llama", False, 3, 1)])
def test_the_learners_arrays_are_counted_exactly(tiny, tmp_path, family, tied, devices, tensor, lora):
    options = {
        "devices": devices,
        "tensor_parallel": tensor,
        "dtype": "bfloat16",
        "rl": {"kl_weight": 0.1, "max_lag": 2},
    }
    learner = make_learner(tiny(family, tied), tmp_path, lora=lora, **options)
    mesh = {"fsdp": devices // tensor, "tensor": tensor}
    sizes = {"tokens": 64, "remat": True, "reference": not lora, "lora": lora, "max_lag": 2}
    used = learner_memory(learner.arch, "cpu", "bfloat16", **mesh, **sizes)
    for learner.version in range(4):
        learner._keep_this_version()
    assert used.earlier_versions == on_first_device(learner._earlier)
    assert used.weights == on_first_device(learner.state["weights"])
    assert used.optimizer == on_first_device([learner.state["mu"], learner.state["nu"]])
    assert used.reference == on_first_device(learner.reference)
    assert used.sync > on_first_device(learner.snapshot().tensors) == used.reference


@pytest.mark.parametrize("lora", [None, Lora(4, 8), Lora(4, 8, ("q_proj", "v_proj"))])
def test_a_learner_that_evaluates_a_checkpoint_is_counted_exactly(tiny, tmp_path, lora):
    options = {"devices": 4, "tensor_parallel": 2, "dtype": "bfloat16", "lora": lora, "rl": {"kl_weight": 0.1}}
    trained = make_learner(tiny("qwen2", True), tmp_path, **options)
    trained.version = 1
    trained.save()
    trained.checkpoints.wait()
    learner = make_learner(tiny("qwen2", True), tmp_path, start=1, steps=1, **options)
    used = checkpoint_memory(learner.arch, "bfloat16", fsdp=2, tensor=2, lora=lora)
    assert used.weights == on_first_device(learner.state)
    assert used.reference == on_first_device(learner.reference)
    assert used.sync > on_first_device(learner.snapshot().tensors)
    assert used.peak == used.weights + used.reference + used.sync


def test_a_learner_that_evaluates_a_model_is_counted_exactly(tiny, tmp_path):
    options = {"devices": 4, "tensor_parallel": 2, "dtype": "bfloat16", "rl": {"kl_weight": 0.1}}
    learner = make_learner(tiny("qwen2", True), tmp_path, steps=0, **options)
    used = model_memory(learner.arch, "bfloat16", fsdp=2, tensor=2)
    assert used.weights == on_first_device([learner.state, learner.reference])
    assert used.sync > on_first_device(learner.snapshot().tensors)
    assert used.peak == used.weights + used.sync


@pytest.mark.parametrize("devices", [2, 4])
def test_the_embedded_engines_arrays_are_counted_exactly(tiny, devices):
    setup = sampler_setup(tiny("qwen3"), concurrent_episodes=40, group_size=6)
    engine = make_engine(setup, jax.devices()[:devices])
    engine.load_weights(snapshot_of(reference_model(tiny("qwen3"))))
    sizes = {"episodes": 40, "group_size": 6, "longest_prompt": 48, "max_new_tokens": 32}
    used = engine_limits("jax").memory(
        SamplerShape(setup.model.architecture, element_bytes=4, devices=devices, **sizes)
    )
    assert used.weights == on_first_device(engine._weights)
    assert used.kv_cache == on_first_device([engine._answers, engine._prompts, engine._scratch])


@pytest.mark.parametrize(
    ("model", "fsdp", "tensor", "tokens", "remat", "reference", "compiled_gib"),
    [
        # libtpu 0.0.48's peak for the gradient, plus the optimizer's arrays.
        ("meta-llama/Llama-3.1-8B-Instruct", 4, 1, 4096, True, False, 41.77),
        ("meta-llama/Llama-3.1-8B-Instruct", 4, 1, 16384, True, False, 46.95),
        ("meta-llama/Llama-3.1-8B-Instruct", 4, 2, 8192, True, True, 25.96),
        ("meta-llama/Llama-3.1-8B-Instruct", 16, 1, 2048, True, False, 13.07),
        ("meta-llama/Llama-3.1-8B-Instruct", 8, 1, 4096, False, False, 57.9),
        ("meta-llama/Llama-3.1-70B-Instruct", 32, 1, 4096, True, False, 56.46),
        ("Qwen/Qwen3-4B", 4, 1, 4096, True, False, 21.68),
        ("Qwen/Qwen3-0.6B", 1, 1, 8192, True, False, 12.51),
        ("Qwen/Qwen3-0.6B", 2, 1, 4096, False, False, 17.47),
    ],
)
def test_the_peak_is_near_the_compilers(model, fsdp, tensor, tokens, remat, reference, compiled_gib):
    options = {"fsdp": fsdp, "tensor": tensor, "tokens": tokens, "remat": remat, "reference": reference}
    assert learner_memory(KNOWN[model], "tpu", "bfloat16", **options).peak / GIB == pytest.approx(compiled_gib, rel=0.1)


@pytest.mark.parametrize(
    ("fsdp", "tokens", "remat"),
    # The weights make up most of the first peak, and the activations most of the second.
    [(2, 128, True), (1, 1024, False)],
)
def test_the_peak_is_near_that_of_todays_learner_compiled_for_the_cpu(fsdp, tokens, remat):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 4096}
    arch = read_architecture({"model_type": "llama", "num_hidden_layers": 12, "num_key_value_heads": 2} | sizes, "m")
    mesh = make_mesh(jax.devices()[:fsdp], 1)
    program = Program(arch, mesh, "float32", row_shape("xla", tokens, tokens, tokens), 1.0, GRPO, remat)
    compiled = Programs(arch, mesh, "float32", OptimizerConfig(), None).lower_gradient(program).compile()
    report = compiled.memory_analysis()
    # The new sum of the gradients takes the place of the old one.
    held = report.argument_size_in_bytes + report.output_size_in_bytes - report.alias_size_in_bytes
    used = learner_memory(arch, "cpu", "float32", fsdp=fsdp, tensor=1, tokens=tokens, remat=remat, reference=False)
    # The gradient's program does not take the optimizer's moments.
    assert used.peak - used.optimizer == pytest.approx(held + report.temp_size_in_bytes, rel=0.15)


@pytest.mark.families
def test_what_a_pattern_of_layers_adds_is_near_what_the_cpus_compiler_reports():
    def estimated_and_compiled(layer_types):
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 64, "vocab_size": 128, "sliding_window": 8}
        arch = read_architecture({"model_type": "gemma3_text", "layer_types": layer_types} | sizes, "m")
        mesh = make_mesh(jax.devices()[:1], 1)
        program = Program(arch, mesh, "float32", row_shape("xla", 64, 64, 64), 1.0, GRPO, remat=True)
        compiled = Programs(arch, mesh, "float32", OptimizerConfig(), None).lower_gradient(program).compile()
        used = learner_memory(arch, "cpu", "float32", fsdp=1, tensor=1, tokens=64, remat=True, reference=False)
        return used.gradients + used.activations, compiled.memory_analysis().temp_size_in_bytes

    with_pattern, uniform = estimated_and_compiled(None), estimated_and_compiled(["full_attention"] * 26)
    assert with_pattern[0] - uniform[0] == pytest.approx(with_pattern[1] - uniform[1], rel=0.2)


def test_a_cache_that_holds_one_episode_but_would_not_start_vllm_is_refused():
    """On v7x, the engine rounds 1,280 tokens up to 15 pages of 128, and vLLM keeps one more page empty."""
    arch, nodes = KNOWN["meta-llama/Llama-3.1-8B-Instruct"], tpus("tpu7x", "2x2x1")
    sizes = {"devices": 2, "episodes": 1, "group_size": 1, "longest_prompt": 512, "max_new_tokens": 768}
    episode = engine_limits("vllm").memory(SamplerShape(arch, element_bytes=2, **sizes))

    def plan_with_cache_for(tokens):
        fraction = (episode.weights + episode.kv_cache * tokens / 1280) / (CHIPS["tpu7x"].device_gib * GIB)
        return plan(nodes, "rollout.max_new_tokens=768", f"rollout.vllm_memory_fraction={fraction}", arch=arch)

    with pytest.raises(PacelineError, match="no KV cache"):
        plan_with_cache_for(16 * 128 - 1)
    assert plan_with_cache_for(2200).sizes.cache.episodes == 1
