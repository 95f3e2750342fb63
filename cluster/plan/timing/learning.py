"""Estimates how long the learner takes over a step, if every answer has the greatest length and adds to the gradient.

All its devices do the same work, so this follows one of them through a micro-batch. A collective is taken to overlap
with nothing.
"""

import math

from cluster.plan.memory import (
    ADAM_MOMENTS,
    BYTES,
    FLOAT32_BYTES,
    LEARNER_LOGIT_BUFFERS,
    MASTER_BYTES,
    layer_elements,
    learner_layer_bytes,
)
from cluster.plan.planner import Plan
from cluster.plan.timing.device import learner_device
from cluster.plan.timing.rows import rows_of_update
from cluster.plan.timing.sampling import SUMS_PER_LAYER
from cluster.plan.workload import Workload
from learner.setup import head_chunk, keeps_logits, rows_per_shard
from policy.flops import head_flops, layer_flops
from policy.parameters import elements

ACCUMULATION_MOVES = 3
"""Adding a gradient to the step's sum reads both, and writes the sum."""
OPTIMIZER_MOVES = 3 + 2 * (1 + ADAM_MOMENTS)
"""The gradient is zeroed, and read for its norm and for the update. The weights and moments are read and written."""


class LearningTime:
    def __init__(self, workload: Workload, plan: Plan) -> None:
        arch, rl, platform = workload.arch, workload.rl, plan.chip.platform
        self._workload, self._plan, self._arch = workload, plan, arch
        self._device = learner_device(plan)
        self._size = BYTES[plan.dtype]
        self._tensor, self._expert = workload.learner.tensor_parallel, workload.learner.expert_parallel
        self._fsdp = plan.learner_devices // self._tensor
        self._lora = workload.model.lora
        self._trained = elements(arch, self._fsdp, self._tensor, self._lora)

        longest = workload.longest_episode
        self._rows_at_once = rows_per_shard(arch, platform, plan.sizes.micro_batch_tokens, longest)
        self._row_tokens = max(plan.sizes.micro_batch_tokens // self._rows_at_once, longest)
        self._tokens = self._rows_at_once * self._row_tokens
        self._rows = rows_of_update(
            arch,
            platform,
            plan.dtype,
            tokens=self._row_tokens,
            groups=rl.prompts_per_step // rl.mini_batches,
            group_size=rl.group_size,
            prompt=workload.longest_prompt,
            answer=workload.rollout.max_new_tokens,
        )

    def seconds(self) -> float:
        rl = self._workload.rl
        micro_batches, layers, forward = self._micro_batches, self._layers_forward(), self._forward()
        gradient = forward + self._head_backward() + self._layers_backward()
        gradient += self._device.move(ACCUMULATION_MOVES * MASTER_BYTES * self._trained)
        if self._plan.sizes.remat:
            gradient += layers + self._weights_gather()
        if rl.kl_weight:
            gradient += forward

        update = micro_batches * gradient + self._device.move(OPTIMIZER_MOVES * MASTER_BYTES * self._trained)
        # Every mini-batch but the first needs a forward pass that measures π_old.
        measuring = (rl.mini_batches - 1) * micro_batches * forward
        # The gap check runs a row of one episode with each earlier version.
        checking = rl.max_lag * forward * self._workload.longest_episode / self._tokens
        return rl.passes * rl.mini_batches * update + measuring + checking + self._new_memory()

    def forward_seconds(self) -> float:
        """Returns the time of one forward pass over all of a step's episodes."""
        return self._workload.rl.mini_batches * self._micro_batches * self._forward()

    @property
    def _micro_batches(self) -> int:
        """The number of micro-batches in one update."""
        return math.ceil(self._rows.count / (self._fsdp * self._rows_at_once))

    def _forward(self) -> float:
        return self._layers_forward() + self._weights_gather() + self._head_forward()

    def _new_memory(self) -> float:
        """Returns the seconds in which the learner gets the memory back that it gave up during sampling."""
        memory = self._plan.sizes.memory
        used = memory.get("learner") or memory["both"]
        return self._plan.learner_devices * (used.gradients + used.activations) / self._device.rates.new_memory

    def _layers_forward(self) -> float:
        # The scan takes each layer's weights out of their stack, and casts them.
        stored = self._size if self._lora else MASTER_BYTES
        shard = sum(layer_elements(self._arch, self._fsdp, self._tensor))
        casting = self._device.move(shard * (stored + self._size))
        return casting + self._products() + self._mixing() + self._elementwise() + self._activation_collectives()

    def _layers_backward(self) -> float:
        total = self._products() + self._rows.mixing_backward * self._mixing() + self._activation_collectives()
        # It reads what the forward pass kept, and moves gradients of the same size.
        total += 2 * self._elementwise()
        if not self._lora:
            # The weights' gradients cost the products again, and are scattered as the weights were gathered.
            total += self._products() + self._weights_gather()
            shard = sum(layer_elements(self._arch, self._fsdp, self._tensor))
            total += self._device.move(shard * (self._size + MASTER_BYTES))
        return total

    def _products(self) -> float:
        """Returns the seconds of one product of the tokens with every weight of the layers."""
        gathered = sum(layer_elements(self._arch, 1, self._tensor, self._expert))
        return self._device.product(self._tokens * layer_flops(self._arch) / self._tensor, gathered * self._size)

    def _mixing(self) -> float:
        # Attention's memory is a part of `_elementwise`.
        return self._device.attention(self._rows_at_once * self._rows.mixing_flops / self._tensor, moved_bytes=0)

    def _elementwise(self) -> float:
        """Returns the seconds in which a forward pass writes the layers' activations, and reads them again."""
        plan = self._plan
        of_token = learner_layer_bytes(
            self._arch, plan.chip.platform, plan.dtype, self._tensor, self._expert, self._row_tokens
        )
        return self._device.move(2 * self._tokens * self._arch.layers * of_token)

    def _weights_gather(self) -> float:
        """Returns the seconds in which FSDP gathers the layers' weights."""
        arch, tensor, expert, device = self._arch, self._tensor, self._expert, self._device
        gathered = sum(layer_elements(arch, 1, tensor, expert))
        # Experts stay where they are along the expert axis, so they are gathered from fewer devices.
        of_experts = 0
        if expert > 1:
            of_experts = (sum(layer_elements(arch, 1, tensor)) - gathered) // (expert - 1)
        others = device.gather((gathered - of_experts) * self._size, self._fsdp, tensor, parts=arch.layers)
        return others + device.gather(of_experts * self._size, self._fsdp // expert, tensor * expert)

    def _activation_collectives(self) -> float:
        """Returns the seconds of one pass's collectives along the tensor and expert axes."""
        arch, device = self._arch, self._device
        hidden = self._tokens * arch.hidden
        of_layer = SUMS_PER_LAYER * device.all_reduce(hidden * self._size, self._tensor)
        # The devices along the expert axis gather each other's rows, and scatter the sums of the results in float32.
        exchanged = self._expert * hidden * (self._size + FLOAT32_BYTES)
        of_layer += device.gather(exchanged, self._expert, self._tensor, parts=2)
        return arch.layers * of_layer

    def _head_forward(self) -> float:
        gathering = self._device.gather(self._head_elements * self._size, self._fsdp, self._tensor)
        return gathering + self._head_chunks * self._chunk_of_logits()

    def _head_backward(self) -> float:
        """The backward pass computes each chunk's logits again, unless it kept them, and then their gradients."""
        chunk = self._chunk_of_logits()
        if not keeps_logits(self._arch, self._plan.chip.platform, self._rows_at_once * self._row_tokens):
            chunk += self._head_product()
        if self._lora:
            return self._head_chunks * chunk
        gradient = self._head_elements * FLOAT32_BYTES
        chunk += self._head_product() + self._device.move(ACCUMULATION_MOVES * gradient)
        return self._head_chunks * chunk + self._device.gather(gradient, self._fsdp, self._tensor)

    def _chunk_of_logits(self) -> float:
        logits = self._chunk_tokens * self._arch.vocab * FLOAT32_BYTES / self._tensor
        return self._head_product() + self._device.move(2 * LEARNER_LOGIT_BUFFERS * logits)

    def _head_product(self) -> float:
        flops = self._chunk_tokens * head_flops(self._arch) / self._tensor
        return self._device.product(flops, self._head_elements * self._size)

    @property
    def _head_elements(self) -> int:
        return self._arch.vocab * self._arch.hidden // self._tensor

    @property
    def _chunk_tokens(self) -> int:
        """The tokens of all a device's rows whose logits are computed at once."""
        return self._rows_at_once * min(self._row_tokens, head_chunk(self._plan.chip.platform))

    @property
    def _head_chunks(self) -> int:
        """The head runs on sampled tokens only."""
        targets = self._rows_at_once * self._rows.answers_in_each * self._workload.rollout.max_new_tokens
        return math.ceil(targets / self._chunk_tokens)
