"""Turns FLOPs and bytes into seconds, for one device of the learner or of a sampler."""

import math
from dataclasses import dataclass, replace

from cluster.chips import Chip
from cluster.plan.planner import Plan
from cluster.plan.rates import COLLECTIVE_LATENCY_S, Rates

WITHIN_CHIP_SPEEDUP = 6
"""The two devices of a tpu7x chip reach each other this many times as fast as a link reaches another chip."""


@dataclass(frozen=True)
class Device:
    chip: Chip
    rates: Rates
    slowdown: float
    """How many times as long a product takes in `model.dtype` as in bfloat16."""
    chips_per_host: int
    """The number of chips that the device's actor has."""

    def product(self, flops: float, moved_bytes: float) -> float:
        """Returns the seconds of matrix products, which may be bound by their arithmetic or by their memory."""
        return self.rates.seconds(self.slowdown * flops / self.rates.product_flops, moved_bytes)

    def attention(self, flops: float, moved_bytes: float) -> float:
        return self.rates.seconds(self.slowdown * flops / self.rates.attention_flops, moved_bytes)

    def move(self, moved_bytes: float) -> float:
        """Returns the seconds of work that only reads and writes memory, such as a norm or a cast."""
        return moved_bytes / self.rates.memory

    def gather(self, size_bytes: float, devices: int, stride: int = 1, parts: int = 1) -> float:
        """Returns the seconds of an all-gather that ends with `size_bytes` on each device, or of a reduce-scatter.

        The devices lie `stride` apart in the mesh. The bytes travel in `parts` collectives.
        """
        if devices == 1:
            return 0
        return parts * COLLECTIVE_LATENCY_S + size_bytes * self._seconds_per_gathered_byte(devices, stride)

    def all_reduce(self, size_bytes: float, devices: int) -> float:
        """Returns the seconds of one sum over neighbouring devices, which is a reduce-scatter and an all-gather."""
        return self.gather(2 * size_bytes, devices)

    def _seconds_per_gathered_byte(self, devices: int, stride: int) -> float:
        chip, link = self.chip, self.rates.link
        if chip.platform != "tpu":
            within_host = (1 - 1 / devices) / link
            hosts = math.ceil(devices * stride / self.chips_per_host)
            # Each of a host's `stride` groups gets the other hosts' parts over the one network.
            return max(within_host, min(stride, self.chips_per_host) * (1 - 1 / hosts) / self.rates.network)
        groups_on_chip = min(stride, chip.devices)
        chips = math.ceil(devices * groups_on_chip / chip.devices)
        if chips == 1:
            return (1 - 1 / devices) / (WITHIN_CHIP_SPEEDUP * link)
        # A block of chips has a link along each axis on which it is two chips wide. No link that wraps round counts.
        links = min(chip.axes, int(math.log2(chips)))
        return groups_on_chip * (1 - 1 / chips) / (links * link)


def learner_device(plan: Plan) -> Device:
    return _device(plan, len(plan.layout.learner[0].chips), busy_at_once=plan.learner_devices)


def sampler_device(plan: Plan) -> Device:
    layout = plan.layout
    return _device(plan, len(layout.samplers[0].chips), busy_at_once=len(layout.samplers) * layout.sampler_devices)


def _device(plan: Plan, chips_per_host: int, busy_at_once: int) -> Device:
    rates = plan.hardware.rates
    assert rates
    if plan.chip.platform == "cpu":
        # A CPU's devices are virtual, so those that are busy share the machine's rates.
        shared = ("product_flops", "attention_flops", "memory", "link", "host_link")
        rates = replace(rates, **{name: getattr(rates, name) / busy_at_once for name in shared})
    return Device(plan.chip, rates, rates.float32_slowdown if plan.dtype == "float32" else 1, chips_per_host)
