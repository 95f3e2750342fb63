"""Finds a run's hardware, from the settings or from Ray's nodes, and checks that the cluster can provide it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cluster.chips import CHIPS, GIB, GPU_FRACTION, GPU_GIB, Chip, Slice, slice_of
from cluster.config import ClusterConfig
from cluster.nodes import ACCELERATOR, Node, chips_of, describe, detect_chip, offered, suits, whole_slices
from cluster.plan.rates import Rates, gpu_rates, tpu_rates
from policy.base.errors import PacelineError


@dataclass(frozen=True)
class Hardware:
    chip: Chip
    slice: Slice | None = None
    """The slice that the learner runs on. It is None for a CPU, whose devices are virtual."""
    sampler_host: Slice | None = None
    """The shape of each host in the samplers' own group, if they have one."""
    sampler_hosts: int = 1
    """The number of such hosts that `cluster.samplers=auto` fills."""
    device_bytes: int | None = None
    """The memory of one device, if it is known."""
    host_bytes: int | None = None
    """This machine's memory, if the whole run is on it."""
    rates: Rates | None = field(default=None, compare=False)
    """How fast a device is. That is unknown for a CPU, and for a GPU of unknown kind and size."""

    def chips(self, sampler_hosts: int) -> int:
        """Returns the number of chips in the slice and in this many hosts of the samplers' group."""
        chips = self.slice.chips if self.slice else 0
        if self.sampler_host:
            chips += sampler_hosts * self.sampler_host.chips
        return chips

    def slice_of_host(self, host: int) -> Slice | None:
        return self.sampler_host if self.slice and host >= self.slice.hosts else self.slice


def declared_hardware(config: ClusterConfig) -> Hardware:
    """Returns the hardware that the settings name. No accelerator means a CPU, and `gpu` without a topology one GPU."""
    chip = CHIPS["cpu" if config.accelerator == "auto" else config.accelerator]
    if chip.platform == "tpu" and not config.topology:
        raise PacelineError(
            f"cluster.accelerator={chip.name} needs a slice. Set cluster.topology, such as "
            f"{' or '.join(chip.topologies[:3])}."
        )
    topology = config.topology or ("1x1" if chip.platform == "gpu" else None)
    return _complete(config, chip, slice_of(chip, topology) if topology else None, config.gpu_memory_gib)


def find_hardware(config: ClusterConfig, nodes: Sequence[Node]) -> Hardware:
    """Returns the hardware for a run on these nodes.

    What the settings leave open comes from the head's labels, if they describe the cluster, or else from the nodes.
    """
    if (offers := offered(nodes)) and config.accelerator in ("auto", offers["accelerator"]):
        chosen: dict[str, Any] = {
            "accelerator": offers["accelerator"],
            "topology": config.topology or offers["topology"],
        }
        if config.placement != "fused":
            chosen["sampler_topology"] = config.sampler_topology or offers.get("sampler_topology")
        return declared_hardware(config.model_copy(update=chosen))
    chip = detect_chip(nodes) if config.accelerator == "auto" else CHIPS[config.accelerator]
    labels = [node["Labels"].get(ACCELERATOR) for node in nodes if node["Resources"].get("GPU")]
    gpu_gib = config.gpu_memory_gib or min((GPU_GIB.get(label, 0) for label in labels), default=0)
    gpu_kind = labels[0] if len(set(labels)) == 1 else None
    if config.topology or chip.platform == "cpu":
        return _complete(config, chip, slice_of(chip, config.topology) if config.topology else None, gpu_gib, gpu_kind)

    present = [(found, role) for found, role in whole_slices(nodes) if found.chip == chip]
    main = max((found for found, role in present if role != "samplers"), key=lambda s: s.chips, default=None)
    if not main:
        raise PacelineError(
            f"The accelerator is {chip.name}, but the cluster has {describe(nodes)}. Use cluster.accelerator=cpu, "
            "or set cluster.topology for hosts that are still to join."
        )
    return _with_spare_hosts(_complete(config, chip, main, gpu_gib, gpu_kind), config, present)


def check_available(hardware: Hardware, sampler_hosts: int, nodes: Sequence[Node], may_join: bool) -> None:
    """Raises if no wait would bring the hardware. `may_join` says whether the cluster can still gain hosts."""
    main, group = hardware.slice, hardware.sampler_host
    if not main:
        return
    request = f"The run asks for {asked(main, group, sampler_hosts)}"
    fix = "Correct cluster.accelerator, cluster.topology and cluster.samplers"
    if offers := offered(nodes):
        chip = CHIPS[offers["accelerator"]]
        most_hosts = int(offers.get("sampler_hosts", 0))
        offered_main = slice_of(chip, offers["topology"])
        offered_group = slice_of(chip, offers["sampler_topology"]) if most_hosts else None
        if main != offered_main or (group and (group != offered_group or sampler_hosts > most_hosts)):
            raise PacelineError(
                f"{request}, and this cluster can grow to no more than "
                f"{asked(offered_main, offered_group, most_hosts)}. {fix}, or make the cluster again with "
                "`paceline manifests`."
            )
    elif not _have_joined(main, group, sampler_hosts, nodes):
        refusal = f"{request}, and the cluster has {describe(nodes)}. {fix}"
        if _are_of_another_kind(main, group, nodes):
            raise PacelineError(f"{refusal}.")
        if not may_join:
            raise PacelineError(f"{refusal}, or set cluster.wait_minutes if hosts are still to join.")


def asked(main: Slice, group: Slice | None, sampler_hosts: int) -> str:
    """Describes a slice and the samplers' own hosts for a message."""
    return f"{main} and, for samplers, {sampler_hosts} × {group}" if group else str(main)


def _with_spare_hosts(hardware: Hardware, config: ClusterConfig, present: list[tuple[Slice, str | None]]) -> Hardware:
    """Gives the samplers the single hosts among the `present` slices that the learner does not need."""
    spare = Counter(found for found, role in present if found.hosts == 1 and role != "learner")
    if hardware.slice and (hardware.slice, "learner") not in present:
        # No slice is kept for the learner, so it takes one of these.
        spare[hardware.slice] -= 1
    group = hardware.sampler_host
    # Settings that divide the learner's slice keep their meaning, so the samplers get a group only without those.
    if not group and config.placement != "fused" and config.learner_chips == config.learner_hosts == "auto":
        kinds = [kind for kind, count in spare.items() if count > 0]
        group = max(kinds, key=lambda kind: kind.chips * spare[kind], default=None)
    if not group:
        return hardware
    return replace(hardware, sampler_host=group, sampler_hosts=max(1, spare[group]))


def _have_joined(main: Slice, group: Slice | None, sampler_hosts: int, nodes: Sequence[Node]) -> bool:
    """Returns whether all the hosts that the run asks for are among the nodes."""
    if main.chip.platform == "gpu":
        return len([node for node in nodes if suits(node, main)]) >= main.hosts
    # Each role first takes the slices that are kept for it, and then those that are open to both.
    present = Counter[Any](whole_slices(nodes))
    wanted = Counter[Any]({(main, "learner"): 1, (group, "samplers"): sampler_hosts})
    still_wanted = Counter((whole, None) for whole, _ in (wanted - present).elements())
    return still_wanted <= present


def _are_of_another_kind(main: Slice, group: Slice | None, nodes: Sequence[Node]) -> bool:
    """Returns whether the cluster has hosts that the run cannot use, and none for its learner.

    That points to a mistake in the settings, and not to hosts that are late.
    """
    if any(suits(node, main) for node in nodes):
        return False
    return any(chips_of(node) and not (group and suits(node, group)) for node in nodes)


def _complete(
    config: ClusterConfig, chip: Chip, main: Slice | None, gpu_gib: float | None, gpu_kind: str | None = None
) -> Hardware:
    """Returns the hardware for this slice, with the samplers' own group and a device's size and speed added."""
    if config.gpu_memory_gib and chip.platform != "gpu":
        raise PacelineError(f"cluster.gpu_memory_gib is set, but the accelerator is {chip.name}. Set it to null.")
    group = _sampler_host(chip, config.sampler_topology) if config.sampler_topology else None
    gib = (gpu_gib or 0) * GPU_FRACTION if chip.platform == "gpu" else chip.device_gib
    rates = None
    if chip.platform == "tpu":
        rates = tpu_rates(chip)
    elif chip.platform == "gpu":
        rates = gpu_rates(gpu_kind, gpu_gib)
    return Hardware(chip, main, group, device_bytes=int(gib * GIB) if gib else None, rates=rates)


def _sampler_host(chip: Chip, topology: str) -> Slice:
    if chip.platform != "tpu":
        raise PacelineError(
            f"cluster.sampler_topology describes TPU hosts, but the accelerator is {chip.name}. Set it to null."
        )
    host = slice_of(chip, topology, "cluster.sampler_topology")
    if host.hosts > 1:
        one_host = "2x2" if chip.axes == 2 else "2x2x1"
        raise PacelineError(
            f"cluster.sampler_topology={host.topology} spans {host.hosts} hosts, and a sampler stays on one. "
            f"Use {one_host}, and raise cluster.samplers for more hosts."
        )
    return host
