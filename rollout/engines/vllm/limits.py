"""What vLLM can do and how much memory it needs. The planner reads this, so it must import neither JAX nor vLLM."""

import importlib.util
import math
from dataclasses import replace
from functools import lru_cache

from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.families.kinds import Attention, DeltaNet, Experts, ExpertsBesideMlp, LayerKind, Mlp
from policy.families.pattern import stacks
from policy.families.rope import Llama3Scaling, YarnScaling
from policy.flops import mixing_flops, next_token_mixing_flops
from policy.parameters import Parameter, looked_up_elements, parameters
from rollout.config import RolloutConfig
from rollout.engines.limits import CacheBudget, EngineMemory, KvCache, Passes, SamplerShape
from rollout.engines.vllm.cache_size import (
    UNPADDED_HEAD_SIZE,
    attention_layers,
    episode_bytes,
    kv_heads_on_device,
    least_bytes,
    least_cached_tokens,
    one_state_bytes,
    padded_head_size,
    recurrent_layers,
    state_bytes,
)

MOST_BATCHED_TOKENS = 2048
"""The most tokens that vLLM prefills in one step."""

FLAX_FAMILIES = ("llama", "qwen2", "qwen3")
"""These run on tpu-inference's own Flax models. Every other family runs on vLLM's PyTorch model, through torchax."""
VOCAB_STEP = 64
"""vLLM pads the vocabulary to a multiple of this size."""
EXPERT_WIDTH_STEP = 128
"""tpu-inference pads a device's share of an expert's gate and up projections to a multiple of this width."""

FRACTION_ALONE = 0.9
"""The fraction of a device that vLLM's weights and KV cache fill by default. The rest is for its activations."""
FRACTION_BESIDE_LEARNER = 0.3
"""The default on devices whose size is unknown, if the learner runs on them too."""
FRACTION_STEPS = 1000
"""A fraction that the planner chooses is rounded up to thousandths, so that a user can read it and type it."""
ROUNDING_SLACK = 1e-6
"""This keeps a floating-point error from rounding 0.9 up to 0.901."""

SMALLEST_PASS = 16
"""tpu-inference pads the tokens of a pass to a power of two, and to at least this many."""
HOST_S_PER_PASS = 2e-3
HOST_S_PER_ANSWER = 20e-6
"""These two are assumed for vLLM's scheduling and its outputs. It is not asynchronous, so the devices wait for both."""


def runs_on_torchax(arch: Architecture) -> bool:
    # The Flax models take any scaling of RoPE for Llama 3's, so they would compute YaRN wrongly, with no error.
    return arch.family not in FLAX_FAMILIES or not isinstance(arch.rope.scaling, Llama3Scaling | None)


class VllmLimits:
    def caches_every_episode(self, arch: Architecture) -> bool:
        """An episode can wait for pages, but DeltaNet's states are set aside for all episodes at the start."""
        return bool(recurrent_layers(arch))

    def check_installed(self) -> None:
        if not importlib.util.find_spec("tpu_inference"):
            raise PacelineError(
                "The vllm engine is not installed. Install the tpu extra (pip install '.[tpu]'), or use "
                "rollout.engine=jax."
            )

    def check_platform(self, platform: str) -> None:
        # A CPU is allowed, because the tests run tpu-inference there.
        if platform == "gpu":
            raise PacelineError(
                "rollout.engine=vllm is vLLM for TPUs, and the accelerator is a GPU. Use rollout.engine=jax."
            )

    def check_model(self, arch: Architecture, name: str, devices: int) -> None:
        if runs_on_torchax(arch):
            _check_torchax_model(arch, name, devices)
        else:
            _check_flax_model(arch, name)

    def check_settings(self, settings: RolloutConfig) -> None:
        """Every `rollout` setting applies to vLLM."""

    def can_repeat_kv_heads(self, arch: Architecture) -> bool:
        """Of tpu-inference's Flax models, only Llama repeats KV heads across devices."""
        return arch.family == "llama" or runs_on_torchax(arch)

    def memory(self, shape: SamplerShape) -> EngineMemory:
        weights, largest_tensor = _weight_bytes(shape)
        return EngineMemory(
            weights=weights,
            kv_cache=shape.episodes * episode_bytes(shape) + state_bytes(shape),
            attention_scores=0,
            # New tensors replace the old ones one by one. Each arrives, and is then copied into vLLM's layout.
            sync=2 * largest_tensor,
            prefill_tokens=MOST_BATCHED_TOKENS,
        )

    def paused_bytes(self, shape: SamplerShape, samplers: int, conversations: int, on_cpu: bool) -> int:
        """vLLM keeps a conversation's history in the KV cache on its devices."""
        return 0

    def choose_cache(self, shape: SamplerShape, budget: CacheBudget, settings: RolloutConfig) -> KvCache:
        """vLLM is given a fraction of the device, and fills all that its weights leave of that with KV cache."""
        needs = self.memory(shape)
        if not budget.device_bytes:
            default = FRACTION_BESIDE_LEARNER if budget.beside_learner else FRACTION_ALONE
            return KvCache(needs.kv_cache, shape.episodes, settings.vllm_memory_fraction or default)

        least_tokens = least_cached_tokens(shape.longest_episode, shape.episodes)
        least = least_bytes(shape)
        fraction = settings.vllm_memory_fraction
        if not fraction:
            # Beside a learner, vLLM takes only what its episodes can fill, and leaves the rest for micro-batches.
            wanted = needs.kv_cache if budget.beside_learner else FRACTION_ALONE * budget.device_bytes - needs.weights
            chosen = max(least, min(budget.free_bytes, wanted))
            steps = math.ceil(FRACTION_STEPS * (needs.weights + chosen) / budget.device_bytes - ROUNDING_SLACK)
            fraction = steps / FRACTION_STEPS

        size = max(0, int(fraction * budget.device_bytes) - needs.weights)
        if size < least:
            problem = (
                f"With rollout.vllm_memory_fraction={fraction}, the weights leave vLLM no KV cache that it can start "
                f"with. For episodes of {shape.longest_episode} tokens, it may need room for {least_tokens} tokens."
            )
            if states := state_bytes(shape):
                problem += (
                    f" It also sets aside {states / 2**30:.1f} GiB of recurrent states for "
                    f"rollout.concurrent_episodes={shape.episodes}."
                )
            return KvCache(size, episodes=0, memory_fraction=fraction, problem=problem)
        episodes = (size - state_bytes(shape)) // episode_bytes(shape)
        return KvCache(size, episodes, memory_fraction=fraction)

    def answers_at_once(self, shape: SamplerShape, cache: KvCache, on_cpu: bool) -> int:
        """Answers wait while the cache is full. With prefix caching, those of a group share their prompt's pages."""
        prompt = episode_bytes(replace(shape, max_new_tokens=0))
        # A window forgets the prompt, and then each answer has as many pages of its own as without sharing.
        if any(attention.window for attention in shape.arch.attentions):
            prompt = 0
        answer = episode_bytes(shape) - prompt
        groups, rest = divmod(cache.size_bytes - state_bytes(shape), prompt + shape.group_size * answer)
        held = groups * shape.group_size + max(0, rest - prompt) // answer
        return max(1, min(shape.episodes, held))

    def decoding(self, shape: SamplerShape, answers: int, on_cpu: bool) -> Passes:
        halfway = replace(shape, max_new_tokens=math.ceil(shape.max_new_tokens / 2))
        return Passes(
            count=shape.max_new_tokens,
            tokens=_padded(answers),
            mixing_flops=answers * next_token_mixing_flops(shape.arch, halfway.longest_episode),
            weight_bytes=_read_weight_bytes(shape),
            # Each answer reads its prompt's pages for itself. A recurrent state is read and written.
            cache_bytes=answers * (episode_bytes(halfway) + 2 * one_state_bytes(shape)),
            host_s=HOST_S_PER_PASS + answers * HOST_S_PER_ANSWER,
        )

    def prefilling(self, shape: SamplerShape, sequences: int, length: int) -> Passes:
        tokens = min(MOST_BATCHED_TOKENS, _padded(sequences * length))
        count = math.ceil(sequences * length / tokens)
        cached = sequences * episode_bytes(replace(shape, longest_prompt=length, max_new_tokens=0))
        mixing = sequences * mixing_flops(shape.arch, length)
        return Passes(count, tokens, mixing / count, _read_weight_bytes(shape), cached / count, HOST_S_PER_PASS)


def _padded(tokens: int) -> int:
    return max(SMALLEST_PASS, 1 << (tokens - 1).bit_length())


@lru_cache(maxsize=1024)
def _weight_bytes(shape: SamplerShape) -> tuple[int, int]:
    """Returns the size of all the weights on a device, and that of the largest array among them."""
    on_torchax = runs_on_torchax(shape.arch)
    elements_on_device = _torchax_elements if on_torchax else _flax_elements
    weights = largest_tensor = 0
    for parameter in parameters(shape.arch):
        tensor = shape.element_bytes * elements_on_device(parameter, shape)
        weights += tensor * (parameter.layers or 1)
        if on_torchax and shape.arch.tied and parameter.key == "embedding":
            # The tied head is a second copy.
            weights += tensor
        # An MLP's gate and up projections become one array.
        joined = 2 if on_torchax and parameter.row.key == "gate" else 1
        largest_tensor = max(largest_tensor, joined * tensor)
    return weights, largest_tensor


def _read_weight_bytes(shape: SamplerShape) -> int:
    """Returns the size of a device's weights without the embedding, of which a pass reads only its tokens' rows."""
    arch = shape.arch
    unread = looked_up_elements(arch, shape.devices)
    if runs_on_torchax(arch) and arch.tied:
        unread += arch.vocab * arch.hidden // shape.devices
    weights, _ = _weight_bytes(shape)
    return weights - unread * shape.element_bytes


def _check_flax_model(arch: Architecture, name: str) -> None:
    if arch.family == "qwen2" and not arch.tied:
        raise PacelineError(f"tpu-inference cannot load {name}, a Qwen2 with an untied head. Use rollout.engine=jax.")
    if arch.family != "llama" and padded_head_size(arch.head_size) != arch.head_size:
        raise PacelineError(
            f"tpu-inference cannot load {name}, a Qwen with heads of size {arch.head_size}. Use rollout.engine=jax."
        )


def _check_torchax_model(arch: Architecture, name: str, devices: int) -> None:
    if arch.family == "qwen2" and arch.heads * arch.head_size != arch.hidden:
        raise PacelineError(f"vLLM's Qwen2 would ignore the head_dim of {name}. Use rollout.engine=jax.")
    if not attention_layers(arch):
        raise PacelineError(
            f"tpu-inference cannot run {name}, which has no layer with attention. Use rollout.engine=jax."
        )
    if any(deltanet.key_size != deltanet.value_size for deltanet in recurrent_layers(arch)):
        # vLLM would allocate each state transposed.
        raise PacelineError(
            f"tpu-inference cannot run {name}, whose DeltaNet has keys and values of different sizes. "
            "Use rollout.engine=jax."
        )
    if isinstance(arch.experts, ExpertsBesideMlp):
        raise PacelineError(
            f"tpu-inference would compute {name}, a Gemma 4 with experts, without its experts' scales. "
            "Use rollout.engine=jax."
        )
    for attention in arch.attentions:
        if attention.kv_sharing and attention.head_size == UNPADDED_HEAD_SIZE:
            raise PacelineError(
                f"In {name}, layers share keys and values, which tpu-inference cannot do with heads of size "
                f"{UNPADDED_HEAD_SIZE}. Use rollout.engine=jax."
            )
        scaling = attention.rope.scaling
        if isinstance(scaling, YarnScaling) and (reach := scaling.factor * scaling.original_context) < arch.context:
            raise PacelineError(
                f"vLLM's YaRN would cover only {reach:.0f} of the {arch.context} positions of {name}. Lower "
                "max_position_embeddings in its config.json, or use rollout.engine=jax."
            )
    for kind in (stack.kind for stack in stacks(arch)):
        sizes = {"its vocabulary's size": arch.vocab} | _split_sizes(kind, devices)
        for what, size in sizes.items():
            if size % devices:
                raise PacelineError(
                    f"vLLM cannot split {name} over rollout.tensor_parallel={devices} devices, since {what} is "
                    f"{size}. Use a number that divides it, or rollout.engine=jax."
                )


def _split_sizes(kind: LayerKind, devices: int) -> dict[str, int]:
    """Returns the sizes of a layer that tpu-inference divides among the devices, by their names in messages."""
    sizes = {}
    match kind.mixer:
        case Attention(kv_heads=kv_heads) if devices % kv_heads:
            sizes["a layer's number of KV heads"] = kv_heads
        case DeltaNet(key_heads=key_heads):
            sizes["its DeltaNet's number of key heads"] = key_heads
    match kind.feed_forward:
        case Mlp(width=width):
            sizes["its MLP's width"] = width
        case Experts(width=width, shared_width=shared_width):
            sizes["its experts' width"] = width
            sizes["its shared expert's width"] = shared_width
    return sizes


def _flax_elements(parameter: Parameter, shape: SamplerShape) -> int:
    """Returns how many numbers of one tensor each device holds, with the Flax models' padding and repeated heads."""
    arch = shape.arch
    if parameter.key == "head" and arch.family != "llama":
        # tpu-inference does not shard a Qwen's output head.
        return parameter.elements()
    held = _elements_with_repeated_heads(parameter, shape)
    if "heads" in parameter.axes or "kv_heads" in parameter.axes:
        return held * padded_head_size(arch.head_size) // arch.head_size
    return held


def _torchax_elements(parameter: Parameter, shape: SamplerShape) -> int:
    """Returns how many numbers of one tensor each device holds in a model that runs through torchax."""
    if "vocab" in parameter.axes:
        vocab, width = parameter.shape
        return math.ceil(vocab / VOCAB_STEP) * VOCAB_STEP * width // shape.devices
    if parameter.row.key == "experts_gate_up":
        experts, outputs, inputs = parameter.shape
        share = math.ceil(outputs / 2 / shape.devices / EXPERT_WIDTH_STEP) * EXPERT_WIDTH_STEP
        return experts * 2 * share * inputs
    if parameter.row.key == "delta_taps":
        # Every device holds the whole convolution.
        return parameter.elements()
    if parameter.row.key == "experts_down":
        # Each device holds a slice of every expert.
        return parameter.elements() // shape.devices
    return _elements_with_repeated_heads(parameter, shape)


def _elements_with_repeated_heads(parameter: Parameter, shape: SamplerShape) -> int:
    if "kv_heads" not in parameter.axes:
        return parameter.elements(tensor=shape.devices)
    attention = shape.arch.kind(parameter.layer_numbers[0]).mixer
    assert isinstance(attention, Attention)
    held = parameter.elements() * kv_heads_on_device(attention, shape.devices) // attention.kv_heads
    # Where the keys' projection gives the values too, vLLM holds it twice.
    return 2 * held if attention.key_as_value else held
