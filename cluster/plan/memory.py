"""Estimates how much of each device's memory a role takes, by arithmetic alone.

The weights, optimizer, reference and KV cache follow exactly from the parameter table. The other parts count the large
buffers that a compiled program holds at its peak. docs/plan.md compares the sums with the TPU compiler's own figures.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

from cluster.chips import Platform
from learner.setup import head_chunk, keeps_logits
from policy.base.config import Dtype, Lora
from policy.cudnn import fits_cudnn
from policy.families.architecture import Architecture
from policy.families.kinds import DELTA_CHUNK, DeltaNet, Mlp
from policy.families.pattern import blocks
from policy.parameters import elements, largest_tensor, parameters
from rollout.engines.limits import EngineLimits, SamplerShape

BYTES = {"float32": 4, "bfloat16": 2}
FLOAT32_BYTES = BYTES["float32"]
MASTER_BYTES = FLOAT32_BYTES
"""The trained weights, their gradients and the optimizer's moments are float32, whatever `model.dtype` is."""
ADAM_MOMENTS = 2

ATTENTION_SPREAD = {"cpu": 1, "tpu": 1, "gpu": 4}
"""How many times as long as a packed row the learner's attention works on, because it repeats each prompt."""

# These count the buffers of each kind that are alive at a program's peak. Those for the learner on a TPU were fitted to
# the compiler's figures.
HIDDEN_BUFFERS = 4
MLP_BUFFERS = 4
HEAD_BUFFERS = 2
DENSE_SCORE_BUFFERS = 3
KEPT_SCORE_BUFFERS = 1
CPU_KEPT_MLP_BUFFERS = 2
HEAD_NORM_BUFFERS = 3
GATHERED_WEIGHT_BUFFERS = {"cpu": 2, "tpu": 3, "gpu": 3}
LEARNER_LOGIT_BUFFERS = 2
SAMPLER_LOGIT_BUFFERS = 4
PAIR_BUFFERS = 2
"""Each of a token's experts has its own copy of the input, and its own output. No compiler has confirmed this one."""
# These are what DeltaNet keeps for its backward pass: the convolution's input and output; the recurrence's output, its
# gate and their product; and the states between chunks.
DELTA_CHANNEL_BUFFERS = 2
DELTA_VALUE_BUFFERS = 3
DELTA_STATES_PER_CHUNK = 2


@dataclass(frozen=True)
class DeviceMemory:
    """The parts of one device's memory, in bytes."""

    weights: int = 0
    optimizer: int = 0
    gradients: int = 0
    activations: int = 0
    reference: int = 0
    earlier_versions: int = 0
    kv_cache: int = 0
    sync: int = 0

    @property
    def peak(self) -> int:
        """The most that is in use at once. Gradients and activations are freed before the weight sync begins."""
        resident = self.weights + self.optimizer + self.reference + self.earlier_versions + self.kv_cache
        return resident + max(self.gradients + self.activations, self.sync)

    def beside(self, sampler: "DeviceMemory") -> "DeviceMemory":
        """Returns the memory of this learner and of a sampler that alternates with it on the same devices."""
        return replace(
            self,
            weights=self.weights + sampler.weights,
            # While the sampler runs, its activations can use the room of the learner's gradients and activations.
            activations=max(self.activations, sampler.activations - self.gradients),
            kv_cache=sampler.kv_cache,
            sync=self.sync + sampler.sync,
        )


def learner_memory(
    arch: Architecture,
    platform: Platform,
    dtype: Dtype,
    *,
    fsdp: int,
    tensor: int,
    tokens: int,
    remat: bool,
    reference: bool,
    lora: Lora | None = None,
    max_lag: int = 0,
    expert: int = 1,
    rows: int = 1,
) -> DeviceMemory:
    """Estimates the memory of a learner that trains on micro-batches of `tokens` for each FSDP shard.

    `expert` is `learner.expert_parallel`, which is a part of `fsdp`. A shard's tokens lie in `rows` rows.
    """
    size = BYTES[dtype]
    whole_model = elements(arch, fsdp, tensor)
    trained = elements(arch, fsdp, tensor, lora)
    trained_in_layers = trained if lora else sum(layer_elements(arch, fsdp, tensor))

    layer_work = learner_layer_bytes(arch, platform, dtype, tensor, expert, tokens // rows)
    # FSDP gathers one whole layer at a time, and the whole output head, which has the embedding's shape.
    gathered_layer = max(layer_elements(arch, 1, tensor, expert)) if fsdp > 1 else 0
    head = parameters(arch)[0].elements(1, tensor)
    trained_head = 0 if lora else head

    if remat:
        kept_by_each_layer = tokens * arch.hidden * size
    else:
        # A layer then keeps most of what it computed, and its gathered weights, for the backward pass.
        kept = layer_work - _not_kept_bytes(arch, platform, dtype, tensor, tokens // rows)
        kept_by_each_layer = tokens * (kept + _head_norm_work(arch, tensor)) + gathered_layer * size

    # The backward pass goes through the head, with a float32 gradient and a chunk of logits, and then the layers.
    not_yet_added = trained_in_layers
    if platform == "cpu":
        # A layer adds its gradient to the step's sum at once, unless it is in a pattern, whose stacks are reshaped.
        not_yet_added = trained_in_layers * _layers_in_patterns(arch) // arch.layers
    layer_gradients = not_yet_added * MASTER_BYTES
    logits = min(tokens, rows * head_chunk(platform)) * arch.vocab // tensor
    kept_logits = tokens * arch.vocab // tensor if keeps_logits(arch, platform, tokens) else 0
    at_head = (
        head * size
        + trained_head * MASTER_BYTES
        + FLOAT32_BYTES * (LEARNER_LOGIT_BUFFERS * logits + kept_logits)
        + not_yet_added * (MASTER_BYTES - size)
    )
    gathered = GATHERED_WEIGHT_BUFFERS[platform] * size * (trained_head + gathered_layer)
    at_layers = layer_gradients + tokens * layer_work + gathered
    if platform == "tpu":
        # Splash's second pass has results of its own, which no layer keeps once they are merged with the first's.
        at_layers += tokens * HEAD_BUFFERS * size * _widest_heads(arch) // tensor
    # Where layers repeat in a pattern, the outer scan copies one repeat's weights, and collects their gradients.
    at_layers += _largest_repeat(arch, fsdp, tensor) * (size if lora else 2 * MASTER_BYTES)

    # The export gathers one whole tensor at a time, which may be larger than any shard.
    in_transit = max(_largest_stacked_shard(arch, fsdp, tensor), largest_tensor(arch))
    return DeviceMemory(
        weights=trained * MASTER_BYTES,
        optimizer=ADAM_MOMENTS * trained * MASTER_BYTES,
        # The learner holds the step's sum, and one micro-batch's gradients before they are added to it.
        gradients=trained * MASTER_BYTES + layer_gradients,
        # The layers' gradients are counted in the line above.
        activations=arch.layers * kept_by_each_layer + max(at_head, at_layers) - layer_gradients,
        # With LoRA, the frozen base is the reference.
        reference=whole_model * size if reference or lora else 0,
        earlier_versions=max_lag * trained * size,
        sync=_snapshot_bytes(whole_model, in_transit, dtype, lora),
    )


def checkpoint_memory(arch: Architecture, dtype: Dtype, *, fsdp: int, tensor: int, lora: Lora | None) -> DeviceMemory:
    """Estimates the memory of a learner that only restores a checkpoint's weights and passes them to the samplers."""
    if not lora:
        # The float32 weights are cast as soon as they are restored. They take no more than the cast and its snapshot.
        return model_memory(arch, dtype, fsdp=fsdp, tensor=tensor)
    whole_model = elements(arch, fsdp, tensor)
    return DeviceMemory(
        weights=elements(arch, fsdp, tensor, lora) * MASTER_BYTES,
        # With LoRA, the checkpoint holds only the adapters, and the frozen base is loaded beside them.
        reference=whole_model * BYTES[dtype],
        sync=_snapshot_bytes(whole_model, _largest_stacked_shard(arch, fsdp, tensor), dtype, lora),
    )


def model_memory(arch: Architecture, dtype: Dtype, *, fsdp: int, tensor: int) -> DeviceMemory:
    """Estimates the memory of a learner that only loads a model's own weights and passes them to the samplers."""
    whole_model = elements(arch, fsdp, tensor)
    return DeviceMemory(
        weights=whole_model * BYTES[dtype],
        sync=_snapshot_bytes(whole_model, _largest_stacked_shard(arch, fsdp, tensor), dtype, lora=None),
    )


def teacher_memory(
    arch: Architecture, platform: Platform, dtype: Dtype, *, devices: int, tokens: int, rows: int
) -> DeviceMemory:
    """Estimates the memory of a teacher whose devices each take `tokens` at once, which lie in `rows` rows.

    It runs only forwards, so it holds one layer's work at a time, and then the head's.
    """
    size = BYTES[dtype]
    # The scan takes a layer's weights out of their stack, and FSDP gathers them whole.
    layer = GATHERED_WEIGHT_BUFFERS[platform] * size * max(layer_elements(arch, 1, 1))
    at_layers = layer + tokens * learner_layer_bytes(arch, platform, dtype, 1, 1, tokens // rows)
    logits = min(tokens, rows * head_chunk(platform)) * arch.vocab
    head = arch.vocab * arch.hidden
    at_head = size * (head + HIDDEN_BUFFERS * tokens * arch.hidden) + LEARNER_LOGIT_BUFFERS * FLOAT32_BYTES * logits
    return DeviceMemory(weights=elements(arch, devices) * size, activations=max(at_layers, at_head))


def sampler_memory(engine: EngineLimits, shape: SamplerShape) -> DeviceMemory:
    """Estimates the memory of a sampler whose KV cache holds all the shape's episodes at their greatest length."""
    needs = engine.memory(shape)
    tokens = max(shape.episodes, needs.prefill_tokens)
    layer_work = layer_bytes(shape.arch, shape.element_bytes, shape.devices, spread=1)
    logits = SAMPLER_LOGIT_BUFFERS * FLOAT32_BYTES * shape.episodes * shape.arch.vocab
    return DeviceMemory(
        weights=needs.weights,
        kv_cache=needs.kv_cache,
        activations=tokens * layer_work + needs.attention_scores + logits,
        sync=needs.sync,
    )


@cache
def layer_elements(arch: Architecture, fsdp: int, tensor: int, expert: int = 1) -> tuple[int, ...]:
    """Returns, for each layer, the number of its weights that each device of such a mesh holds."""
    counts = [0] * arch.layers
    for parameter in parameters(arch):
        held = parameter.elements(fsdp, tensor * expert if "experts" in parameter.axes else tensor)
        for layer in parameter.layer_numbers:
            counts[layer] += held
    return tuple(counts)


@cache
def _largest_repeat(arch: Architecture, fsdp: int, tensor: int) -> int:
    """Returns how many weights of one repeat of the layers' pattern a device holds, or 0 if no pattern repeats."""
    by_layer = layer_elements(arch, fsdp, tensor)
    repeats = [
        sum(by_layer[layer] for stack in block.stacks for layer in stack.layers) // block.repeats
        for block in blocks(arch)
        if block.repeats > 1
    ]
    return max(repeats, default=0)


@cache
def _layers_in_patterns(arch: Architecture) -> int:
    return sum(len(stack.layers) for block in blocks(arch) if block.repeats > 1 for stack in block.stacks)


def _widest_heads(arch: Architecture) -> int:
    """Returns the size of one token's queries and keys, in the layer where that is largest."""
    return max(((one.heads + one.kv_heads) * one.head_size for one in arch.attentions), default=0)


@cache
def _largest_stacked_shard(arch: Architecture, fsdp: int, tensor: int) -> int:
    """Returns the number of elements in the learner's largest array on a device. It stacks a parameter's layers."""
    return max(parameter.elements(fsdp, tensor) * (parameter.layers or 1) for parameter in parameters(arch))


def _snapshot_bytes(whole_model: int, in_transit: int, dtype: Dtype, lora: Lora | None) -> int:
    """Returns the bytes of a snapshot of `whole_model` elements, with `in_transit` more on their way into it."""
    total = (whole_model + in_transit) * BYTES[dtype]
    if lora:
        # Adapters are merged into the base in float32.
        total += in_transit * FLOAT32_BYTES
    return total


@cache
def layer_bytes(arch: Architecture, element_bytes: int, tensor: int, spread: int, expert: int = 1) -> int:
    """Returns the bytes that one layer computes for each token. `spread` is as in `ATTENTION_SPREAD`."""
    mixer = HEAD_BUFFERS * spread * _widest_heads(arch)
    if deltanet := _deltanet(arch):
        values = deltanet.heads * deltanet.value_size
        mixer = max(mixer, DELTA_CHANNEL_BUFFERS * deltanet.channels + DELTA_VALUE_BUFFERS * values)
    mlp = _widest_mlp(arch)
    routed = 0
    if experts := arch.experts:
        mlp = experts.shared_width
        # A device has room for every choice of every token along its expert axis, since all could be for its experts.
        routed = expert * experts.chosen * (PAIR_BUFFERS * arch.hidden + MLP_BUFFERS * experts.width)
    return element_bytes * (HIDDEN_BUFFERS * arch.hidden + (MLP_BUFFERS * mlp + mixer) // tensor + routed)


def learner_layer_bytes(
    arch: Architecture, platform: Platform, dtype: Dtype, tensor: int, expert: int, tokens: int
) -> int:
    """Returns the bytes that one of the learner's layers computes for each token in a row of `tokens`."""
    work = layer_bytes(arch, BYTES[dtype], tensor, ATTENTION_SPREAD[platform], expert)
    if _has_dense_attention(arch, platform, dtype):
        work += DENSE_SCORE_BUFFERS * FLOAT32_BYTES * tokens * arch.heads // tensor
    if deltanet := _deltanet(arch):
        work += DELTA_STATES_PER_CHUNK * FLOAT32_BYTES * math.prod(deltanet.state_shape) // DELTA_CHUNK // tensor
    return work


def _not_kept_bytes(arch: Architecture, platform: Platform, dtype: Dtype, tensor: int, tokens: int) -> int:
    """Returns the part of `learner_layer_bytes` that a layer does not keep for the backward pass."""
    total = 0
    if _has_dense_attention(arch, platform, dtype):
        total += (DENSE_SCORE_BUFFERS - KEPT_SCORE_BUFFERS) * FLOAT32_BYTES * tokens * arch.heads // tensor
    if platform == "cpu" and not arch.experts:
        total += (MLP_BUFFERS - CPU_KEPT_MLP_BUFFERS) * BYTES[dtype] * _widest_mlp(arch) // tensor
    return total


def _has_dense_attention(arch: Architecture, platform: Platform, dtype: Dtype) -> bool:
    return platform == "cpu" or (platform == "gpu" and not fits_cudnn(arch, dtype))


@cache
def _widest_mlp(arch: Architecture) -> int:
    return max((kind.feed_forward.width for kind in arch.kinds if isinstance(kind.feed_forward, Mlp)), default=0)


@cache
def _deltanet(arch: Architecture) -> DeltaNet | None:
    return next((kind.mixer for kind in arch.kinds if isinstance(kind.mixer, DeltaNet)), None)


@cache
def _head_norm_work(arch: Architecture, tensor: int) -> int:
    """Returns the bytes that the norms of a layer's queries and keys compute for each token, in float32."""
    if not any(parameter.row.key == "q_norm" for parameter in parameters(arch)):
        return 0
    return HEAD_NORM_BUFFERS * FLOAT32_BYTES * _widest_heads(arch) // tensor
