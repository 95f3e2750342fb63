"""The `cluster` settings."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from policy.base.config import MAX_TIME, Auto, Devices, Section

WAIT_MINUTES = 60.0
"""The value of `cluster.wait_minutes=auto`."""


def chips_in(bounds: str) -> int:
    """Returns the number of chips in libtpu's bounds, such as 4 for `1,4,1`."""
    return math.prod(map(int, bounds.split(",")))


class ClusterConfig(Section):
    placement: Literal["auto", "split", "fused"] = "auto"
    """`split` gives learner and samplers an actor each; `fused` puts the learner and one sampler in one actor."""
    accelerator: Literal["auto", "cpu", "gpu", "v5e", "v5p", "v6e", "tpu7x"] = "auto"
    """The kind of chip. `auto` takes what Ray's nodes report. `v7x` means `tpu7x`."""
    topology: str | None = None
    """The shape of the TPU slice, such as `2x2x1`. For GPUs it is hosts x GPUs on each, such as `1x8`. If it is unset,
    the run takes what the nodes report."""
    sampler_topology: str | None = None
    """Gives the samplers hosts of their own, each a slice of this shape. The learner then has all of `topology`."""
    samplers: Auto | Devices = "auto"
    """The number of samplers. `auto` fills the chips that the learner leaves, or the samplers' own hosts. On a CPU it
    is 1."""
    max_samplers: Devices | None = None
    """If this is set, the run adds samplers up to this number while they would shorten its steps, and lets them go
    again, down to `samplers`. On TPUs it needs `sampler_topology`."""
    scorers: Devices = 1
    """The number of scorers. Each runs one call of a plain reward function at a time, or many of an `async` one."""
    environments: Auto | Devices = "auto"
    """The number of environment actors, which run tools, environments and the sandbox on CPUs. `auto` is one for each
    256 episodes that may be open at once, and one on a CPU."""
    learner_hosts: Auto | Devices = "auto"
    """The number of hosts that the learner spans. `auto` is half of a TPU slice, or all of it if `sampler_topology` is
    set. Elsewhere it is 1."""
    learner_chips: Auto | Devices = "auto"
    """The number of chips that the learner has on each of its hosts. On a CPU these are virtual devices. `auto` is the
    whole host, or half of it if samplers run there too."""
    teacher_chips: Auto | Devices = "auto"
    """The number of chips that the teacher has, all on one host. `auto` is the fewest that hold it, or a whole host if
    it takes one of those of `sampler_topology`."""
    chip_bounds: list[str] = []
    """The shape in which libtpu opens part of a TPU host, such as `1,4,1`. A list gives one shape for each number
    of chips. If it is unset, the usual shapes are tried one after another."""
    gpu_memory_gib: float | None = Field(None, gt=0, le=1e6)
    """The memory of one GPU, for the plan. If it is unset, it follows from the kind of GPU that Ray reports, where
    paceline knows that kind."""
    check_memory: bool = True
    """`false` starts a run even if the estimate says that it does not fit."""
    wait_minutes: Auto | Annotated[float, Field(ge=0, le=MAX_TIME)] = "auto"
    """How long to wait for chips. `auto` is 60, but then the run waits for missing hosts only on Kubernetes or under an
    autoscaler."""
    hang_minutes: float = Field(15.0, gt=0, le=MAX_TIME)
    """An actor is replaced if its work stalls for this long, or if it does not answer for a tenth of that. A driver
    that makes no progress for this long, and is not waiting for anything known, saves and exits."""

    @property
    def hang_s(self) -> float:
        return 60 * self.hang_minutes

    @field_validator("accelerator", mode="before")
    @classmethod
    def _as_google_also_calls_it(cls, accelerator: Any) -> Any:
        return "tpu7x" if accelerator == "v7x" else accelerator

    @field_validator("chip_bounds", mode="before")
    @classmethod
    def _as_libtpu_writes_them(cls, given: Any) -> list[str]:
        if not given:
            return []
        is_one_shape = not isinstance(given, list) or all(str(side).isdigit() for side in given)
        written = [given] if is_one_shape else given
        shapes = []
        for shape in written:
            sides = ",".join(map(str, shape)) if isinstance(shape, list) else str(shape)
            text = re.sub(r"[\[\] ]", "", sides).replace("x", ",")
            if not re.fullmatch(r"[1248](,[1248]){2}", text):
                raise ValueError(
                    f"cluster.chip_bounds={given} is not a shape of chips. Write it as 1,4,1, or several as "
                    "[1x4x1,2x1x1]."
                )
            shapes.append(text)
        if len(set(map(chips_in, shapes))) < len(shapes):
            raise ValueError(f"cluster.chip_bounds={given} has two shapes for the same number of chips. Keep one.")
        return shapes

    @field_validator("topology", "sampler_topology")
    @classmethod
    def _is_a_shape(cls, topology: str | None, about: ValidationInfo) -> str | None:
        if topology is not None and not re.fullmatch(r"[1-9][0-9]?(x[1-9][0-9]?){1,2}", topology):
            raise ValueError(f"cluster.{about.field_name}={topology} is not a slice's shape. Write it as 2x2 or 2x2x1.")
        return topology
