"""The numbers of samplers that a run may choose among by itself, up to `cluster.max_samplers`."""

from collections.abc import Iterator

from cluster.config import ClusterConfig
from cluster.plan.hardware import Hardware
from cluster.plan.layout import Layout, lay_out
from policy.base.errors import PacelineError


def sampler_counts(hardware: Hardware, cluster: ClusterConfig, layout: Layout) -> tuple[int, ...]:
    """Returns the numbers in ascending order, from the layout's own. It raises if the maximum cannot be reached."""
    least, most = len(layout.samplers), cluster.max_samplers
    if most is None or most == least:
        return (least,)
    setting = f"cluster.max_samplers={most}"
    if layout.placement == "fused":
        raise PacelineError(
            f"{setting} needs cluster.placement=split. The fused placement, which a single chip implies, has one "
            "sampler. Set cluster.max_samplers=null."
        )
    if most < least:
        comes_to = f", which comes to {least} here" if cluster.samplers == "auto" else ""
        raise PacelineError(
            f"{setting} is below cluster.samplers={cluster.samplers}{comes_to}. A run never has fewer samplers than "
            "that. Raise cluster.max_samplers, or lower cluster.samplers."
        )
    if hardware.chip.platform == "tpu":
        return _whole_hosts(hardware, layout, most)
    if hardware.slice:
        try:
            lay_out(
                hardware, cluster.model_copy(update={"samplers": most}), 1, layout.sampler_devices, layout.teacher_chips
            )
        except PacelineError:
            raise PacelineError(
                f"{setting} is more than fit beside the learner on {hardware.slice}. Lower it, or name more hosts in "
                "cluster.topology."
            ) from None
    # On GPUs and CPUs, the run reserves no hosts for its samplers, and each claims its own devices.
    return tuple(range(least, most + 1))


def describe_growth(hardware: Hardware, layout: Layout, most: int | None) -> Iterator[str]:
    """Yields a line for the list of hosts, if the run scales its samplers by itself."""
    least = len(layout.samplers)
    if most is None or most <= least:
        return
    line = f"  The samplers scale by themselves, from {least} to {most}"
    if hardware.sampler_host:
        hosts = layout.teacher_hosts + most // samplers_per_host(hardware, layout)
        line += f", in whole hosts. The run then holds up to {hardware.chips(hosts)} chips"
    yield line


def samplers_per_host(hardware: Hardware, layout: Layout) -> int:
    """Returns how many samplers fit on each host of their own group."""
    assert hardware.sampler_host
    return hardware.sampler_host.chips_per_host // len(layout.samplers[0].chips)


def _whole_hosts(hardware: Hardware, layout: Layout, most: int) -> tuple[int, ...]:
    """A TPU host is rented whole, so samplers come and go a host at a time."""
    if not hardware.sampler_host:
        raise PacelineError(
            f"cluster.max_samplers={most} needs samplers on hosts of their own, because a run holds all of its slice "
            "however few samplers it has. Set cluster.sampler_topology, or cluster.max_samplers=null."
        )
    least = len(layout.samplers)
    per_host = samplers_per_host(hardware, layout)
    if most % per_host:
        below = most - most % per_host
        choices = " or ".join(str(count) for count in (below, below + per_host) if count > least)
        raise PacelineError(
            f"cluster.max_samplers={most} would leave part of a host idle, since each holds {per_host} samplers. "
            f"Use {choices}."
        )
    return least, *(count for count in range(per_host, most + 1, per_host) if count > least)
