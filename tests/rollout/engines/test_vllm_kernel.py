"""tpu-inference's real attention kernels, at the lengths and blocks that the engine asks for on each chip."""

import itertools
import logging
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from policy.base.environment import temporary_environment
from policy.families.known import KNOWN
from rollout.engines.interface import Request
from rollout.engines.limits import SamplerShape
from rollout.engines.registry import make_engine
from rollout.engines.vllm.cache_size import least_cached_tokens
from rollout.engines.vllm.limits import VllmLimits
from rollout.setup import SamplerSetup, Sampling
from tests.hooks import patches
from tests.tiny import VOCAB, reference_logprobs, reference_model, sampler_setup, snapshot_of
from tests.tpu_kernel import DEVICE_KINDS, on_chip

pytestmark = pytest.mark.vllm

CHIPS = list(DEVICE_KINDS)
LLAMA_8B, LLAMA_70B = "meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-70B-Instruct"
QWEN_4B, QWEN_SMALL, SMOL = "Qwen/Qwen3-4B", "Qwen/Qwen3-0.6B", "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST = 32768
# The largest error of any token's attention, as a share of its size. In bfloat16 the kernel also sums in bfloat16.
TOLERANCE = {"float32": 1e-5, "bfloat16": 0.015}


@pytest.fixture(scope="module")
def sizes():
    """The module under test, which can be imported only where vLLM is installed and prepared."""
    patches.vllm_on_cpu()
    from rollout.engines.vllm import kernel as vllm_kernel

    return vllm_kernel


@pytest.fixture(autouse=True)
def own_environment():
    """An engine leaves its block sizes in the environment, where they must not reach the next test."""
    with temporary_environment():
        yield


def shape_for(sizes, model, length, devices=1, dtype="bfloat16", episodes=256):
    source = SimpleNamespace(architecture=KNOWN[model])
    setup = SamplerSetup("vllm", source, dtype, (), 1, length - 1, 8, episodes, 0.9, 0)
    (shape,) = sizes.unrounded_shapes(setup, devices)
    return shape


def planned_cache_bytes(arch, dtype, devices, tokens):
    lengths = {"longest_prompt": tokens - 1, "max_new_tokens": 1}
    shape = SamplerShape(arch, jnp.dtype(dtype).itemsize, devices, episodes=1, group_size=1, **lengths)
    return VllmLimits().memory(shape).kv_cache


def plain_attention(queries, keys, values, window):
    """Causal attention of a sequence's last tokens, in float64."""
    count, heads, size = queries.shape
    queries, keys, values = (array.astype(np.float64).swapaxes(0, 1) for array in (queries, keys, values))
    visible = np.tri(count, keys.shape[1], keys.shape[1] - count, dtype=bool)
    if window:
        visible &= ~np.tri(count, keys.shape[1], keys.shape[1] - count - window, dtype=bool)
    outputs = []
    for head, query in enumerate(queries):
        kv_head = head * len(keys) // heads
        weights = np.exp(query @ keys[kv_head].T / size**0.5) * visible
        outputs.append(weights @ values[kv_head] / weights.sum(1, keepdims=True))
    return np.stack(outputs, axis=1)


def attention_errors(shape, steps, window=None):
    """Runs batches through tpu-inference's attention layer, and returns the relative error of each token.

    A step lists how many new tokens each request brings. As in vLLM, the requests that decode come first.
    """
    from tpu_inference.layers.common import attention_interface
    from tpu_inference.layers.common.attention_backend import RPAAttentionBackend
    from tpu_inference.layers.common.sharding import MESH_AXIS_NAMES_2D
    from tpu_inference.runner.utils import build_token_paddings, get_padded_token_len

    random, dtype = np.random.default_rng(0), jnp.dtype(shape.dtype)
    totals = [sum(counts) for counts in itertools.zip_longest(*steps, fillvalue=0)]
    assert max(totals) <= shape.max_model_len
    head_counts = (shape.heads, shape.kv_heads, shape.kv_heads)
    sequences = [
        [random.standard_normal((total, heads, shape.head_size), np.float32).astype(dtype) for heads in head_counts]
        for total in totals
    ]
    page_table = np.zeros((shape.max_num_seqs, shape.pages), np.int32)
    page_table[: len(totals)] = 1 + random.permutation(len(totals) * shape.pages).reshape(len(totals), -1)
    cache_shape = RPAAttentionBackend().get_kv_cache_shape(
        1 + len(totals) * shape.pages, shape.page_size, shape.kv_heads, shape.head_size, dtype
    )
    # A page that vLLM hands out still holds the keys and values of an earlier request.
    cache = jnp.full(cache_shape, 3, dtype)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), MESH_AXIS_NAMES_2D)
    paddings = build_token_paddings(16, shape.max_num_batched_tokens, 0)

    @jax.jit
    def attend(*arrays):
        return attention_interface.sharded_ragged_paged_attention(mesh, *arrays, None, shape.head_size**-0.5, window)

    lengths, errors = np.zeros(shape.max_num_seqs, np.int32), []
    for counts in steps:
        lengths[: len(counts)] += counts
        ends = np.cumsum([0, *counts, *[0] * (shape.max_num_seqs - len(counts))], dtype=np.int32)
        padded = get_padded_token_len(paddings, sum(counts))
        batch = [np.zeros((padded, heads, shape.head_size), dtype) for heads in head_counts]
        for request, count in enumerate(counts):
            for packed, whole in zip(batch, sequences[request], strict=True):
                packed[ends[request] : ends[request + 1]] = whole[lengths[request] - count : lengths[request]]
        distribution = np.array([counts.count(1), counts.count(1), len(counts)], np.int32)
        output, cache = attend(*batch, cache, lengths, page_table.ravel(), ends, distribution)
        output = np.asarray(output, np.float64)
        for request, count in enumerate(counts):
            queries, keys, values = (whole[: lengths[request]] for whole in sequences[request])
            expected = plain_attention(queries[-count:], keys, values, window)
            difference = output[ends[request] : ends[request + 1]] - expected
            errors.append(np.linalg.norm(difference, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2)))
    return np.concatenate(errors)


def whole_episode(length):
    """One request is prefilled in chunks and decodes up to `length`, while two shorter ones join it."""
    chunks = [min(2048, length - 2 - start) for start in range(0, length - 2, 2048)]
    return [*([chunk] for chunk in chunks), [1, min(150, length // 2)], [1, 1, 7]]


@pytest.mark.parametrize("length", [1280, 2100])
def test_at_an_unrounded_length_the_kernel_is_wrong_on_v7x(sizes, length):
    with on_chip("v7x") as trace:
        shape = shape_for(sizes, LLAMA_8B, length, devices=8, dtype="float32")
        errors = attention_errors(shape, whole_episode(length))
        block = shape.default_blocks(sizes.kernel.RpaCase.MIXED).keys
    assert trace.overruns
    # Tokens that attend to one block of keys are right. Later ones are not.
    assert errors[:block].max() < TOLERANCE["float32"]
    assert np.median(errors[block:length]) > 0.05


@pytest.mark.parametrize("chip", ["v5e", "v5p", "v6e"])
def test_at_an_unrounded_length_the_kernel_reads_past_its_buffer_on_older_chips(sizes, chip):
    with on_chip(chip) as trace:
        attention_errors(shape_for(sizes, LLAMA_8B, 700, devices=8), [[700]])
    assert trace.overruns


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("model", "devices", "dtype", "length"),
    [
        # The shipped recipes, at their longest.
        (QWEN_SMALL, 1, "bfloat16", 768),
        (LLAMA_8B, 1, "bfloat16", 1024),
        (LLAMA_70B, 8, "bfloat16", 1024),
        (SMOL, 1, "bfloat16", 114),
        # Lengths that some chip needs rounded.
        (LLAMA_8B, 8, "float32", 700),
        (LLAMA_8B, 8, "float32", 1280),
        (QWEN_SMALL, 8, "float32", 2100),
        # The kernel for heads of size 64, with more keys than one of its blocks holds on the chips before v7x.
        (SMOL, 3, "float32", 2100),
    ],
)
def test_the_kernel_is_right_as_the_engine_sets_it_up(sizes, chip, model, devices, dtype, length):
    with on_chip(chip) as trace:
        shape = sizes.round_length(shape_for(sizes, model, length, devices, dtype))
        os.environ.update(sizes.block_overrides(shape))
        errors = attention_errors(shape, whole_episode(length))
    assert errors.max() < TOLERANCE[dtype]
    assert trace.names and not trace.overruns


@pytest.mark.parametrize("chip", ["v6e", "v7x"])
@pytest.mark.parametrize(("head_size", "window"), [(256, 1024), (128, 300), (64, 300), (512, None)])
def test_the_kernel_is_right_with_gemmas_windows_and_wide_heads(sizes, chip, head_size, window):
    with on_chip(chip) as trace:
        shape = sizes.round_length(sizes.KernelShape("float32", 2, 1, head_size, 2300, 256, 2048))
        os.environ.update(sizes.block_overrides(shape))
        errors = attention_errors(shape, whole_episode(2300), window)
    assert errors.max() < TOLERANCE["float32"]
    assert trace.names and not trace.overruns


@pytest.mark.parametrize("chip", CHIPS)
def test_one_override_fits_both_of_gemma_4s_kinds_of_layer_in_vmem(sizes, chip):
    overridden = 0
    with on_chip(chip):
        room = sizes.VMEM_SHARE * pltpu.get_tpu_info().vmem_capacity_bytes
        for length, devices in itertools.product([700, 1280, 8192, LONGEST], [1, 4]):
            # These are the heads of Gemma 4 31B.
            shapes = sizes.round_lengths(
                [
                    sizes.KernelShape("bfloat16", 32 // devices, kv_heads // devices, head_size, length, 256, 2048)
                    for kv_heads, head_size in [(16, 256), (4, 512)]
                ]
            )
            overrides = sizes.block_overrides(*shapes)
            overridden += len(overrides)
            for shape, (case, variable) in itertools.product(shapes, sizes.OVERRIDES.items()):
                blocks = shape.default_blocks(case)
                if variable in overrides:
                    blocks = sizes.Blocks(*map(int, overrides[variable].split(",")))
                    assert blocks.queries % blocks.query_tile == 0
                assert blocks.keys % blocks.key_tile == blocks.key_tile % shape.page_size == 0
                assert shape.vmem_bytes(blocks) <= room
    assert overridden


def test_the_kernel_for_heads_of_size_64_is_right_across_its_longer_blocks_on_v7x(sizes):
    with on_chip("v7x") as trace:
        shape = sizes.round_length(shape_for(sizes, SMOL, 4200, devices=3, dtype="float32"))
        errors = attention_errors(shape, whole_episode(4200))
    assert errors.max() < TOLERANCE["float32"]
    assert "RPA-HD_64-bq_32-bkvp_16-p_256" in trace.names and not trace.overruns


@pytest.mark.parametrize("chip", CHIPS)
def test_tiles_divide_blocks_at_every_length_and_the_planner_allows_for_it(sizes, chip):
    with on_chip(chip):
        first = shape_for(sizes, LLAMA_8B, 2)
        for length in range(2, LONGEST + 1):
            shape = sizes.round_length(replace(first, max_model_len=length))
            assert length <= shape.max_model_len
            assert (shape.pages + 1) * shape.page_size <= least_cached_tokens(length, shape.max_num_seqs)
            for blocks in map(shape.default_blocks, sizes.kernel.RpaCase):
                assert blocks.keys % blocks.key_tile == 0


@pytest.mark.parametrize("chip", CHIPS)
def test_the_blocks_of_every_shipped_model_divide_and_fit_in_vmem(sizes, chip):
    lengths = [17, 100, 700, 768, 1024, 1025, 1280, 2049, 3073, 4097, 8192, 8193, 20000, LONGEST]
    models = [name for name in KNOWN if name != SMOL]
    with on_chip(chip):
        room = sizes.VMEM_SHARE * pltpu.get_tpu_info().vmem_capacity_bytes
        for model, length, *options in itertools.product(
            models, lengths, (1, 2, 4, 8), ("bfloat16", "float32"), (1, 256, 4096)
        ):
            shape = sizes.round_length(shape_for(sizes, model, length, *options))
            assert (shape.pages + 1) * shape.page_size <= least_cached_tokens(length, shape.max_num_seqs)
            overrides = sizes.block_overrides(shape)
            for case, variable in sizes.OVERRIDES.items():
                blocks = shape.default_blocks(case)
                assert (variable in overrides) == (shape.vmem_bytes(blocks) > room)
                if variable in overrides:
                    blocks = sizes.Blocks(*map(int, overrides[variable].split(",")))
                    assert blocks.queries % blocks.query_tile == 0
                assert blocks.keys % blocks.key_tile == blocks.key_tile % shape.page_size == 0
                assert shape.vmem_bytes(blocks) <= room


@pytest.mark.parametrize(
    ("chip", "model", "devices", "length", "expected"),
    [
        ("v7x", LLAMA_8B, 1, 1024, {"RPA_V3_MIXED_BLOCK_SIZES": "256,512,256,512"}),
        ("v7x", LLAMA_8B, 1, 8192, {"RPA_V3_MIXED_BLOCK_SIZES": "256,2048,256,512"}),
        ("v7x", LLAMA_8B, 2, 8192, {}),
        ("v7x", LLAMA_70B, 8, 1024, {}),
        ("v6e", QWEN_4B, 1, 8192, {}),
        ("v5p", LLAMA_8B, 1, 8192, {}),
    ],
)
def test_blocks_shrink_only_for_a_whole_model_on_one_v7x_device(sizes, chip, model, devices, length, expected):
    with on_chip(chip):
        assert sizes.block_overrides(shape_for(sizes, model, length, devices)) == expected


@pytest.mark.parametrize("chip", CHIPS)
def test_the_kernel_for_heads_of_size_64_fits_in_vmem_at_every_length(sizes, chip):
    """tpu-inference has no override for this kernel's blocks, so its own choice has to fit."""
    from tpu_inference.kernels.ragged_paged_attention.v3 import kernel_hd64

    with on_chip(chip):
        room = sizes.VMEM_SHARE * pltpu.get_tpu_info().vmem_capacity_bytes
        first, dtype = shape_for(sizes, SMOL, 2), jnp.bfloat16
        shapes = (sizes.round_length(replace(first, max_model_len=length)) for length in range(2, LONGEST + 1))
        for page_size, pages in {(shape.page_size, shape.pages) for shape in shapes}:
            block_pages, queries = kernel_hd64.get_tuned_block_sizes(dtype, dtype, 9, 3, 64, page_size, 2048, pages)
            assert 0 < block_pages <= pages
            assert kernel_hd64.get_vmem_estimate_bytes(3, 3, 64, queries, block_pages * page_size, dtype, dtype) < room


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("model", "devices"), [(SMOL, 1), (SMOL, 3), (QWEN_4B, 1), (LLAMA_70B, 8)])
def test_the_planner_counts_a_cached_token_as_tpu_inference_stores_it(sizes, model, devices, dtype):
    from tpu_inference.layers.common.attention_backend import RPAAttentionBackend

    arch = KNOWN[model]
    stored = RPAAttentionBackend().get_kv_cache_shape(1, 2, arch.kv_heads // devices, arch.head_size, jnp.dtype(dtype))
    planned = planned_cache_bytes(arch, dtype, devices, tokens=2)
    assert planned == arch.layers * np.prod(stored) * jnp.dtype(dtype).itemsize


def test_the_engine_is_right_with_the_real_kernel_on_v7x(sizes, tiny, monkeypatch):
    """This model needs its length rounded past its context, and its blocks shrunk. It gets the least KV cache."""
    from tpu_inference import utils

    folder = tiny(num_attention_heads=32, num_key_value_heads=8, head_dim=16, max_position_embeddings=1280)
    setup = sampler_setup(folder, "vllm", longest_prompt=1274, max_new_tokens=6, vllm_memory_fraction=1.0)
    tokens = least_cached_tokens(1280, setup.concurrent_episodes)
    least = planned_cache_bytes(setup.model.architecture, "float32", devices=1, tokens=tokens)
    monkeypatch.setattr(utils, "hbm_usage_bytes", lambda devices: [(0, least)])
    # vLLM replaces the handlers when it starts, so this listens one step before them.
    warnings = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda logger, record: warnings.append(record))
    model, prompt = reference_model(folder), tuple(np.random.default_rng(0).integers(0, VOCAB, 1274).tolist())

    with on_chip("v7x") as trace:
        engine = make_engine(setup, jax.devices()[:1])
        engine.load_weights(snapshot_of(model))
        engine.add(Request(0, prompt, Sampling(6, 1.0), (0,)))
        while not (outputs := engine.step()):
            pass
    (output,) = outputs
    expected = reference_logprobs(model, prompt, output.tokens).detach()
    np.testing.assert_allclose(output.logprobs, expected, atol=1e-4)
    assert (len(output.tokens), trace.overruns) == (6, 0)
    assert trace.names == {"RPAd-p_128-bq_1_1-bkv_1920_1920", "RPAm-p_128-bq_128_128-bkv_1024_512"}

    # The start raises no false alarm.
    assert not [record for record in warnings if record.exc_info]
    assert not [record for record in warnings if "tpu_info" in record.getMessage() or "caution" in record.getMessage()]
    assert not [name for name in sys.modules if name.startswith("tpu_info.")]
