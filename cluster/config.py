"""The `cluster` settings."""

from typing import Literal

from pydantic import Field, PositiveInt, field_validator

from policy.config import Auto, Section


class ClusterConfig(Section):
    placement: Literal["auto", "split", "fused"] = "auto"
    """`split` gives learner and samplers an actor each; `fused` puts the learner and one sampler in one actor."""
    accelerator: Literal["auto", "cpu", "gpu", "v5e", "v5p", "v6e", "tpu7x"] = "auto"
    """`auto` takes what Ray's nodes report."""
    topology: str | None = None
    """The chips of one TPU host, such as `2x2x1`, to plan for before Ray has them. Unset, what the nodes report."""
    samplers: Auto | PositiveInt = "auto"
    """`auto` fills the chips that the learner leaves; on a CPU it is 1."""
    scorers: int = Field(1, ge=1)
    """Each runs one reward call at a time."""
    learner_hosts: int = Field(1, ge=1)
    """Hosts that the learner spans. Only 1 is supported."""
    learner_chips: Auto | PositiveInt = "auto"
    """On a CPU, virtual devices. `auto` is up to half of a host in `split`; in `fused` all, shared with the sampler."""

    @field_validator("topology")
    @classmethod
    def _is_a_shape(cls, topology: str | None) -> str | None:
        sides = topology.split("x") if topology is not None else ["1", "1"]
        if len(sides) not in (2, 3) or not all(side.isdecimal() and int(side) for side in sides):
            raise ValueError(f"cluster.topology={topology} is not a slice's shape. Write it as 2x2 or 2x2x1.")
        return topology

    @field_validator("learner_hosts")
    @classmethod
    def _one_host(cls, hosts: int) -> int:
        if hosts > 1:
            raise ValueError(f"cluster.learner_hosts={hosts}: the learner cannot span hosts. Use 1.")
        return hosts
