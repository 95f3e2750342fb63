"""Says how fast one device works in practice, for the estimate of a step's time.

An accelerator's rates are shares of its published peaks. The shares and the fixed times here are assumptions: none has
been measured on a TPU or a GPU. docs/plan.md lists them.
"""

import math
from dataclasses import dataclass

from cluster.chips import BANDWIDTHS, GPU_GIB, GPU_TFLOPS, Chip

GIGA = 1e9
TERA = 1e12

PRODUCT_SHARE = 0.7
"""The share of the peak that a large matrix product reaches."""
ATTENTION_SHARE = 0.35
"""The same for an attention kernel, whose products are small and wait for a softmax."""
BANDWIDTH_SHARE = 0.8
"""The share of a published bandwidth that a transfer reaches."""
FLOAT32_SLOWDOWN = {"tpu": 6, "gpu": 15}
"""A TPU makes a float32 product of six in bfloat16. A GPU computes it without its tensor cores."""
COLLECTIVE_LATENCY_S = 10e-6
"""The time that a collective takes however small it is."""
HOST_COPY_RATE = 10 * GIGA
"""The bytes a second that a process copies within its host's memory, on several threads."""
NETWORK_RATE = 5 * GIGA
"""The bytes a second that a host sends to others, through Ray's object store or in a collective of GPUs."""


@dataclass(frozen=True)
class Rates:
    """What one device does in a second. All but the FLOPs are in bytes."""

    name: str
    """The kind of chip that these rates describe."""
    product_flops: float
    attention_flops: float
    memory: float
    link: float
    """What a chip sends over one of its links. The devices of a chip share them."""
    host_link: float
    """What a device takes from its host's memory, or gives to it."""
    host_copy: float = HOST_COPY_RATE
    network: float = NETWORK_RATE
    float32_slowdown: float = 1
    """The FLOPs are those of bfloat16, and float32 takes this many times as long."""
    new_memory: float = math.inf
    """How fast a device gets memory that it has not used lately. Only a CPU must ask the operating system for it."""
    overlaps: bool = True
    """Whether the device computes while it waits for its memory. A CPU's core mostly does one or the other."""

    def seconds(self, arithmetic_s: float, moved_bytes: float) -> float:
        """Returns the time of an operation that computes for so long, and moves so many bytes through memory."""
        memory_s = moved_bytes / self.memory
        return max(arithmetic_s, memory_s) if self.overlaps else arithmetic_s + memory_s


def tpu_rates(chip: Chip) -> Rates:
    assert chip.tflops
    return _from_peaks(chip.name, chip.tflops, chip.devices, FLOAT32_SLOWDOWN["tpu"])


def gpu_rates(kind: str | None, memory_gib: float | None) -> Rates | None:
    """Returns the rates of this kind of GPU. If the kind is unknown, that with the nearest memory stands in for it."""
    if kind not in GPU_TFLOPS:
        if not memory_gib:
            return None
        kind = min((name for name in GPU_GIB if name in GPU_TFLOPS), key=lambda name: abs(GPU_GIB[name] - memory_gib))
    return _from_peaks(kind, GPU_TFLOPS[kind], devices=1, float32_slowdown=FLOAT32_SLOWDOWN["gpu"])


def _from_peaks(name: str, tflops: float, devices: int, float32_slowdown: float) -> Rates:
    """Returns the rates of one of a chip's devices."""
    flops, bandwidths, reached = tflops * TERA / devices, BANDWIDTHS[name], BANDWIDTH_SHARE * GIGA
    return Rates(
        name,
        product_flops=PRODUCT_SHARE * flops,
        attention_flops=ATTENTION_SHARE * flops,
        memory=reached * bandwidths.memory / devices,
        link=reached * bandwidths.link,
        host_link=reached * bandwidths.host / devices,
        float32_slowdown=float32_slowdown,
    )
