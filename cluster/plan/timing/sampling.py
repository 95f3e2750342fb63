"""Estimates how long the samplers take over their prompts, if every answer runs to the greatest length.

The engine says which passes through the model it makes. A pass reads the weights once for all its tokens, so it is
bound by memory while it has few tokens, and by arithmetic when it has many. It also reads every answer's KV cache.
"""

import math
from dataclasses import replace
from functools import cache

from cluster.plan.memory import FLOAT32_BYTES, SAMPLER_LOGIT_BUFFERS, layer_bytes
from cluster.plan.planner import Plan
from cluster.plan.sizing import sampler_shape
from cluster.plan.timing.device import sampler_device
from cluster.plan.workload import Workload
from policy.families.architecture import Architecture
from policy.flops import head_flops, layer_flops
from policy.parameters import parameters
from rollout.engines.limits import Passes
from rollout.engines.registry import engine_limits

SUMS_PER_LAYER = 2
"""With tensor parallelism, the outputs of a layer's mixer and of its feed-forward are summed over the devices."""


class SamplingTime:
    """Describes the sampler that gets the most prompts, since a step waits for it."""

    def __init__(self, workload: Workload, plan: Plan) -> None:
        layout, samplers = plan.layout, len(plan.layout.samplers)
        self._arch = workload.arch
        self._engine = engine_limits(plan.engine)
        largest = sampler_shape(workload, plan.dtype, layout.sampler_devices, plan.sizes.concurrent_episodes)
        # The engine has room for an evaluation's answers, which may be longer than a step's.
        self._shape = replace(largest, max_new_tokens=workload.rollout.max_new_tokens)
        self._device = sampler_device(plan)
        self._on_cpu = plan.chip.platform == "cpu"
        self._prompts_per_step = workload.episodes // workload.group_size
        self._samplers = samplers
        self._room = self._engine.answers_at_once(self._shape, plan.sizes.cache, self._on_cpu)

    def answers_at_once(self, steps: int = 1) -> int:
        """Returns how many answers the sampler decodes side by side, if it has the prompts of this many steps."""
        return min(self._room, self._prompts(steps) * self._shape.group_size)

    def seconds(self, steps: int = 1) -> float:
        """Returns the time for the prompts of this many steps, if they may all start at once."""
        prompts = self._prompts(steps)
        full_batches, rest = divmod(prompts * self._shape.group_size, self._room)
        total = self._prefill(prompts, self._shape.longest_prompt)
        if full_batches:
            total += full_batches * self._decode(self._room)
        if rest:
            total += self._decode(rest)
        return total

    def swap_seconds(self, steps: int) -> float:
        """Returns the time to compute the running answers again with new weights. On average they are half done."""
        length = self._shape.longest_prompt + self._shape.max_new_tokens // 2
        return self._prefill(self.answers_at_once(steps), length)

    def _prompts(self, steps: int) -> int:
        return math.ceil(steps * self._prompts_per_step / self._samplers)

    def _prefill(self, sequences: int, length: int) -> float:
        passes = self._engine.prefilling(self._shape, sequences, length)
        return passes.count * self._one_pass(passes, draws=0)

    def _decode(self, answers: int) -> float:
        passes = self._engine.decoding(self._shape, answers, self._on_cpu)
        return passes.count * self._one_pass(passes, draws=passes.tokens)

    def _one_pass(self, passes: Passes, draws: int) -> float:
        """Returns the seconds of a pass in which `draws` tokens get logits."""
        arch, device, tokens = self._arch, self._device, passes.tokens
        devices, size = self._shape.devices, self._shape.element_bytes

        flops = (tokens * layer_flops(arch) + draws * head_flops(arch)) / devices
        unread = _unused_expert_elements(arch, tokens) * size / devices
        products = device.product(flops, passes.weight_bytes - unread)
        mixing = device.attention(passes.mixing_flops / devices, passes.cache_bytes)

        activations = tokens * arch.layers * layer_bytes(arch, size, devices, spread=1)
        logits = draws * arch.vocab * FLOAT32_BYTES
        # Each is written, and then read.
        elementwise = device.move(2 * (activations + SAMPLER_LOGIT_BUFFERS * logits))

        sums = SUMS_PER_LAYER * arch.layers * device.all_reduce(tokens * arch.hidden * size, devices)
        links = sums + device.gather(logits, devices)
        return products + mixing + elementwise + links + passes.host_s


def _unused_expert_elements(arch: Architecture, tokens: int) -> float:
    """Returns the size of the experts that none of the tokens chooses, if they choose evenly and independently."""
    if not arch.experts:
        return 0
    return _expert_elements(arch) * (1 - arch.experts.chosen / arch.experts.count) ** tokens


@cache
def _expert_elements(arch: Architecture) -> int:
    return sum(p.elements() * p.layers for p in parameters(arch) if "experts" in p.axes)
