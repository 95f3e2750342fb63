"""The accelerators that paceline knows, and which of them a cluster has."""

import importlib.util
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cluster.config import ClusterConfig
from policy.errors import PacelineError

log = logging.getLogger("paceline")

type Platform = Literal["cpu", "gpu", "tpu"]


@dataclass(frozen=True)
class Chip:
    name: str
    platform: Platform
    devices: int = 1
    """JAX devices on one chip."""
    most_per_host: int = 8
    ray_label: str | None = None

    @property
    def resource(self) -> str:
        return self.platform.upper()


CHIPS = {
    chip.name: chip
    for chip in (
        Chip("cpu", "cpu"),
        Chip("gpu", "gpu"),
        Chip("v5e", "tpu", ray_label="TPU-V5LITEPOD"),
        Chip("v5p", "tpu", most_per_host=4, ray_label="TPU-V5P"),
        Chip("v6e", "tpu", ray_label="TPU-V6E"),
        Chip("tpu7x", "tpu", devices=2, most_per_host=4, ray_label="TPU-V7X"),
    )
}


@dataclass(frozen=True)
class Hardware:
    chip: Chip
    hosts: tuple[int, ...] = ()
    """The chips of each host, most first. Empty for CPUs, whose devices are virtual."""


def find_hardware(config: ClusterConfig, nodes: Sequence[Mapping[str, Any]], can_grow: bool) -> Hardware:
    """`nodes` are Ray's. A cluster that `can_grow` may not have its accelerator hosts yet."""
    chip = _detect(nodes) if config.accelerator == "auto" else CHIPS[config.accelerator]
    if config.topology and chip.platform != "tpu":
        raise PacelineError(
            f"cluster.topology={config.topology} describes TPUs, but the accelerator is {chip.name}. "
            "Set cluster.accelerator, or unset the topology."
        )
    if chip.platform == "cpu":
        return Hardware(chip)
    hosts = sorted((n for node in nodes if (n := int(node["Resources"].get(chip.resource, 0)))), reverse=True)
    if config.topology:
        wanted = math.prod(map(int, config.topology.split("x")))
        if wanted > chip.most_per_host:
            raise PacelineError(
                f"cluster.topology={config.topology} spans several hosts, which is not supported. "
                f"Use a shape of at most {chip.most_per_host} chips."
            )
        if hosts[:1] >= [wanted] or (can_grow and not hosts):
            return Hardware(chip, (wanted,))
        raise PacelineError(
            f"cluster.topology={config.topology} asks for {wanted} {chip.name} chips on one host, and the largest "
            f"host has {max(hosts, default=0)}. Correct it, or run where the chips are."
        )
    if not hosts:
        raise PacelineError(
            f"cluster.accelerator={chip.name}, but Ray sees no {chip.resource}. Use cluster.accelerator=cpu"
            + (", or set cluster.topology to wait for the autoscaler." if can_grow and chip.platform == "tpu" else ".")
        )
    return Hardware(chip, tuple(hosts))


def _detect(nodes: Sequence[Mapping[str, Any]]) -> Chip:
    for node in nodes:
        if node["Resources"].get("TPU"):
            label = node.get("Labels", {}).get("ray.io/accelerator-type")
            tpus = [chip for chip in CHIPS.values() if chip.platform == "tpu"]
            for chip in tpus:
                if chip.ray_label == label:
                    return chip
            raise PacelineError(
                f"Ray reports TPUs of type {label}, which paceline does not know. "
                f"Set cluster.accelerator to one of {', '.join(chip.name for chip in tpus)}."
            )
    if any(node["Resources"].get("GPU") for node in nodes):
        if importlib.util.find_spec("jax_plugins"):
            return CHIPS["gpu"]
        log.warning(
            "There is a GPU, but JAX has no plugin for it, so the CPU is used. For CUDA, install the cuda extra."
        )
    return CHIPS["cpu"]
