"""Reads the records that Ray keeps of its nodes: their chips, their labels, and the slices that they form."""

import importlib.util
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cluster.chips import CHIPS, GPU_TFLOPS, SLICE_HOST_CHIPS, Chip, Slice, counted, gpu_slice, sides, slice_of
from policy.base.errors import PacelineError

log = logging.getLogger("paceline")

type Node = Mapping[str, Any]

# Ray gives a TPU host these labels.
ACCELERATOR = "ray.io/accelerator-type"
TOPOLOGY = "ray.io/tpu-topology"
SLICE_NAME = "ray.io/tpu-slice-name"
WORKER_ID = "ray.io/tpu-worker-id"

ROLE = "paceline/role"
"""paceline's manifests add this label to a host, to keep it for the `learner`, `samplers` or `environments`."""
ENVIRONMENTS = "environments"
NOT_FOR_ENVIRONMENTS = {ROLE: f"!{ENVIRONMENTS}"}
"""This selector keeps all other work off the environments' nodes, which lack the run's credentials."""
OFFERS = {
    name: f"paceline/{name}" for name in ("accelerator", "topology", "sampler_topology", "sampler_hosts", ENVIRONMENTS)
}
"""The manifests add these labels to the head, to say which hosts the cluster can grow to."""


def peak_tflops(chip: Chip, nodes: Sequence[Node]) -> float | None:
    """Returns the peak speed of one chip, or None if it is unknown."""
    kinds = {node["Labels"].get(ACCELERATOR) for node in nodes if node["Resources"].get("GPU")}
    return GPU_TFLOPS.get(kinds.pop()) if chip.platform == "gpu" and len(kinds) == 1 else chip.tflops


def describe(nodes: Sequence[Node]) -> str:
    """Lists the nodes' accelerators for a message."""
    kinds = Counter(_describe_chips(node) for node in nodes if chips_of(node))
    return ", ".join(f"{counted(count, 'host')} with {name}" for name, count in kinds.items()) or "no TPU or GPU"


def name_of(node: Node) -> str:
    labels = node["Labels"]
    within = f", worker {labels.get(WORKER_ID)} of {labels[SLICE_NAME]}" if SLICE_NAME in labels else ""
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}{within})"


def offered(nodes: Sequence[Node]) -> dict[str, str]:
    """Returns the head's `OFFERS` labels by their short names. A cluster without paceline's manifests has none."""
    return {name: node["Labels"][label] for node in nodes for name, label in OFFERS.items() if label in node["Labels"]}


def most_environments(nodes: Sequence[Node]) -> int | None:
    """Returns how many pods for environments the cluster may have, or None if its head does not say."""
    most = offered(nodes).get(ENVIRONMENTS)
    return int(most) if most else None


def is_for_environments(node: Node) -> bool:
    return node["Labels"].get(ROLE) == ENVIRONMENTS


def chips_of(node: Node) -> int:
    return int(node["Resources"].get("TPU") or node["Resources"].get("GPU", 0))


def suits(node: Node, wanted: Slice) -> bool:
    """Returns whether the node could be one of the hosts of that slice."""
    chip, labels = wanted.chip, node["Labels"]
    if node["Resources"].get(chip.resource, 0) < wanted.chips_per_host:
        return False
    if chip.platform == "gpu":
        return True
    return labels.get(ACCELERATOR) == chip.ray_label and labels.get(TOPOLOGY) == wanted.topology


def whole_slices(nodes: Sequence[Node]) -> list[tuple[Slice, str | None]]:
    """Returns each slice whose hosts have all joined, with the role that it is kept for, if any.

    The GPU hosts that have the most GPUs count as one slice.
    """
    found: list[tuple[Slice, str | None]] = []
    gpus = [int(node["Resources"].get("GPU", 0)) for node in nodes]
    if any(gpus):
        most = max(gpus)
        found.append((gpu_slice(gpus.count(most), most), None))
    hosts = Counter[tuple[Slice, str | None, str | None]]()
    for node in nodes:
        whole = _tpu_slice_of(node)
        if whole and suits(node, whole):
            hosts[whole, node["Labels"].get(ROLE), node["Labels"].get(SLICE_NAME)] += 1
    for (whole, role, _), count in hosts.items():
        found += [(whole, role)] * (count // whole.hosts)
    return found


def detect_chip(nodes: Sequence[Node]) -> Chip:
    """Returns the chip that `cluster.accelerator=auto` means: a TPU if there is one, else a GPU, else the CPU."""
    for node in nodes:
        if node["Resources"].get("TPU"):
            if chip := _labelled_tpu(node):
                return chip
            known = ", ".join(chip.name for chip in CHIPS.values() if chip.platform == "tpu")
            raise PacelineError(
                f"Ray reports TPUs of type {node['Labels'].get(ACCELERATOR)}, and paceline knows {known}. "
                "Check TPU_ACCELERATOR_TYPE on those hosts, or use cluster.accelerator=cpu."
            )
    if any(node["Resources"].get("GPU") for node in nodes):
        if importlib.util.find_spec("jax_plugins"):
            return CHIPS["gpu"]
        log.warning(
            "There is a GPU, but JAX has no plugin for it, so the CPU is used. For CUDA, install the cuda extra."
        )
    return CHIPS["cpu"]


def _describe_chips(node: Node) -> str:
    labels = node["Labels"]
    kind = labels.get(ACCELERATOR, "unlabelled")
    if node["Resources"].get("TPU"):
        return f"TPU: {chips_of(node)} ({kind}, of a {labels.get(TOPOLOGY, 'shapeless')} slice)"
    return f"GPU: {chips_of(node)} ({kind})"


def _labelled_tpu(node: Node) -> Chip | None:
    label = node["Labels"].get(ACCELERATOR)
    return next((chip for chip in CHIPS.values() if chip.platform == "tpu" and chip.ray_label == label), None)


def _tpu_slice_of(node: Node) -> Slice | None:
    """Returns the slice that the node's labels say it belongs to, or None if they describe no TPU slice."""
    chip, topology = _labelled_tpu(node), node["Labels"].get(TOPOLOGY)
    if not (chip and topology and node["Resources"].get("TPU")) or len(sides(topology)) != chip.axes:
        return None
    whole = slice_of(chip, topology, "The nodes' topology")
    # A 2x4 slice is either one host of eight chips or two hosts of four.
    if whole.chips_per_host == 2 * SLICE_HOST_CHIPS and chips_of(node) == SLICE_HOST_CHIPS:
        return replace(whole, hosts=2, chips_per_host=SLICE_HOST_CHIPS)
    return whole
