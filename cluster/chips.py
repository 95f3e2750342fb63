"""The accelerators that paceline knows, and the slices that they come in."""

import itertools
import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

from policy.base.errors import PacelineError

GIB = 1 << 30
CHIP_BOUNDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}
"""The shape of a whole TPU host, by its number of chips."""
POD_CHIPS = 9216
"""The number of chips in the largest TPU slice."""
SLICE_HOST_CHIPS = 4
"""The number of chips on each host of a TPU slice that has several hosts."""
CUBE_SIDE = 4
"""Large slices with three axes are built from cubes of chips with this side."""
LISTED_TOPOLOGIES = 8
"""The number of a chip's smallest topologies that messages and suggestions consider."""

type Platform = Literal["cpu", "gpu", "tpu"]


@dataclass(frozen=True)
class Machine:
    """A kind of host, as Google Cloud sells it."""

    name: str
    chips: int
    cpus: int
    memory_gb: int


@dataclass(frozen=True)
class Bandwidths:
    """A chip's published bandwidths, in GB/s. Those of its links are for one direction."""

    memory: float
    link: float
    """To one neighbouring TPU, or to all the other GPUs of its host."""
    host: float
    """To its host's memory, over PCIe."""


@dataclass(frozen=True)
class Chip:
    name: str
    platform: Platform
    devices: int = 1
    """The number of JAX devices on one chip."""
    device_gib: float | None = None
    """The memory that the TPU compiler lets a program use on one device."""
    tflops: float | None = None
    """A chip's peak speed in bfloat16."""
    axes: int = 2
    """The number of sides in a topology, such as three in `2x2x1`."""
    ray_name: str = ""
    cores: int = 1
    """The number of cores on one chip. Ray counts cores in the name of a slice's type."""
    gke_name: str = ""
    machines: tuple[Machine, ...] = ()

    @property
    def resource(self) -> str:
        return self.platform.upper()

    @property
    def ray_label(self) -> str:
        return f"TPU-{self.ray_name.upper()}"

    @cached_property
    def topologies(self) -> list[str]:
        """The chip's topologies, from small to large. GPUs allow any hosts × GPUs, so this lists the usual ones."""
        if self.platform == "gpu":
            return ["1x1", "1x2", "1x4", "1x8", "2x8", "4x8", "8x8"]
        if self.axes == 2:
            return ["1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16"]
        cubes = sorted(itertools.combinations_with_replacement((4, 8, 12, 16), 3), key=math.prod)
        return ["2x2x1", "2x2x2", "2x2x4", "2x4x4", *("x".join(map(str, cube)) for cube in cubes)]


def _machines(name: str, *sizes: tuple[int, int, int]) -> tuple[Machine, ...]:
    return tuple(Machine(f"{name}-{chips}t", chips, cpus, memory) for chips, cpus, memory in sizes)


# fmt: off
CHIPS = {chip.name: chip for chip in (
    Chip("cpu", "cpu"),
    Chip("gpu", "gpu"),
    #                devices  GiB  TFLOP/s  axes  Ray's name  cores  GKE's name      machines: chips, CPUs, GB of memory
    Chip("v5e",   "tpu", 1, 15.75,  197, 2, "v5litepod", 1, "tpu-v5-lite-podslice",
         _machines("ct5lp-hightpu", (1, 24, 48), (4, 112, 192), (8, 224, 384))),
    Chip("v5p",   "tpu", 1, 95.73,  459, 3, "v5p",       2, "tpu-v5p-slice",
         _machines("ct5p-hightpu", (4, 208, 448))),
    Chip("v6e",   "tpu", 1, 31.24,  918, 2, "v6e",       1, "tpu-v6e-slice",
         _machines("ct6e-standard", (1, 44, 176), (4, 180, 720), (8, 180, 1440))),
    Chip("tpu7x", "tpu", 2, 94.74, 2307, 3, "v7x",       2, "tpu7x",
         _machines("tpu7x-standard", (4, 224, 960))),
)}
# fmt: on

GPU_GIB = {"T4": 15, "L4": 22, "A10G": 22, "L40S": 45, "H100": 79, "H200": 140, "B200": 179}
"""A GPU's memory, by Ray's label. The A100 and V100 are absent, since each comes in two sizes under one label."""
GPU_TFLOPS = {"L4": 121.0, "A100": 312.0, "L40S": 362.0, "H100": 989.0, "H200": 989.0, "B200": 2250.0}
"""A GPU's peak speed for dense bfloat16. The figures for the H100 and H200 are those of the SXM boards."""
# Google gives the sum of a TPU's links in both directions. A chip has two links for each axis of its topology.
BANDWIDTHS = {
    "v5e": Bandwidths(memory=800, link=50, host=16),
    "v5p": Bandwidths(memory=2765, link=100, host=16),
    "v6e": Bandwidths(memory=1638, link=100, host=32),
    # No figure for its PCIe is known, so it has that of v6e.
    "tpu7x": Bandwidths(memory=7380, link=100, host=32),
    # These two have no NVLink, and reach each other over PCIe.
    "L4": Bandwidths(memory=300, link=32, host=32),
    "L40S": Bandwidths(memory=864, link=32, host=32),
    "A100": Bandwidths(memory=2039, link=300, host=32),
    "H100": Bandwidths(memory=3350, link=450, host=64),
    "H200": Bandwidths(memory=4800, link=450, host=64),
    "B200": Bandwidths(memory=8000, link=900, host=64),
}
"""The bandwidths of each TPU, and of each GPU in `GPU_TFLOPS`. The A100's are those of the 80 GB board."""
GPU_FRACTION = 0.92
"""The fraction of a GPU's memory that JAX may use. CUDA's own libraries need the rest."""


@dataclass(frozen=True)
class Slice:
    """A set of hosts of one kind whose chips can form one mesh."""

    chip: Chip
    topology: str
    hosts: int
    chips_per_host: int

    @property
    def chips(self) -> int:
        return self.hosts * self.chips_per_host

    @cached_property
    def machine(self) -> Machine | None:
        return next((machine for machine in self.chip.machines if machine.chips == self.chips_per_host), None)

    @property
    def host_grid(self) -> tuple[int, ...]:
        """The number of hosts along x, y and z. A host of a larger slice holds 2x2x1 chips."""
        if self.hosts == 1:
            return (1, 1, 1)
        x, y, *rest = sides(self.topology)
        z = rest[0] if rest else 1
        return (x // 2, y // 2, z)

    def parts(self) -> dict[int, "Slice"]:
        """Returns the blocks of neighbouring hosts that can work as a slice of their own, by their number of hosts."""
        if self.chip.platform != "tpu":
            return {n: gpu_slice(n, self.chips_per_host) for n in range(1, self.hosts + 1)}
        if self.hosts == 1:
            return {1: self}
        found = {}
        for topology in self.chip.topologies:
            shape = sides(topology)
            hosts = math.prod(shape) // SLICE_HOST_CHIPS
            if hosts and all(whole % part == 0 for whole, part in zip(sides(self.topology), shape, strict=True)):
                found[hosts] = Slice(self.chip, topology, hosts, SLICE_HOST_CHIPS)
        found[self.hosts] = self
        return found

    def __str__(self) -> str:
        if self.chip.platform == "gpu":
            return f"{counted(self.hosts, 'host')} of {counted(self.chips_per_host, 'GPU')}"
        hosts = f"{counted(self.hosts, 'host')} of {counted(self.chips_per_host, 'chip')}"
        return f"a {self.chip.name} {self.topology} slice ({hosts})"


def slice_of(chip: Chip, topology: str, setting: str = "cluster.topology") -> Slice:
    """Returns the slice with this topology. If there is none, the error names `setting` as the cause."""
    shape = sides(topology)
    if chip.platform == "gpu" and len(shape) == 2:
        return gpu_slice(*shape)
    if chip.platform != "tpu":
        raise PacelineError(
            f"{setting}={topology} describes TPUs, or GPUs as hosts x GPUs such as 1x8, but the accelerator is "
            f"{chip.name}. Set cluster.accelerator, or {setting}=null."
        )
    chips = math.prod(shape)
    is_of_cubes = chip.axes == len(shape) == 3 and all(side % CUBE_SIDE == 0 for side in shape) and chips <= POD_CHIPS
    if topology not in chip.topologies and not is_of_cubes:
        choices = ", ".join(chip.topologies[:LISTED_TOPOLOGIES])
        if chip.axes == 3:
            choices += " or another of 4x4x4 cubes"
        raise PacelineError(f"{setting}={topology} is not a shape that {chip.name} comes in. Use {choices}.")
    largest_host = chip.machines[-1].chips
    per_host = chips if chips <= largest_host else SLICE_HOST_CHIPS
    return Slice(chip, topology, chips // per_host, per_host)


def gpu_slice(hosts: int, gpus: int) -> Slice:
    return Slice(CHIPS["gpu"], f"{hosts}x{gpus}", hosts, gpus)


@cache
def sides(topology: str) -> tuple[int, ...]:
    return tuple(map(int, topology.split("x")))


def counted(number: int, noun: str) -> str:
    """Returns the number with its noun, such as "1 host" or "2 hosts"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
