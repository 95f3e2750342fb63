"""Estimates how long a new version takes from the learner to the samplers. Every byte counts, changed or not."""

from dataclasses import dataclass

from cluster.plan.memory import BYTES, MASTER_BYTES
from cluster.plan.planner import Plan
from cluster.plan.timing.device import learner_device, sampler_device
from cluster.plan.workload import Workload
from policy.parameters import elements


@dataclass(frozen=True)
class SyncTime:
    """The seconds of a sync's three stages."""

    learner: float
    """The learner makes the snapshot, and in `split` puts it in the object store."""
    background: float
    """A sampler fetches the snapshot and assembles it on its host, while it still generates."""
    sampler: float
    """A sampler stands still for its share of the weights to reach its devices, and for their checksums."""

    @property
    def total(self) -> float:
        return self.learner + self.background + self.sampler


def sync_time(workload: Workload, plan: Plan) -> SyncTime:
    layout, size, tensor = plan.layout, BYTES[plan.dtype], workload.learner.tensor_parallel
    snapshot = elements(workload.arch) * size

    learner = learner_device(plan)
    shard = elements(workload.arch, plan.learner_devices // tensor, tensor)
    # The cast reads the master weights and writes the snapshot, which the checksums then read.
    casting = learner.move(shard * (MASTER_BYTES + 2 * size))

    sampler = sampler_device(plan)
    share = elements(workload.arch, tensor=layout.sampler_devices) * size
    checksums = sampler.move(share)

    rates = learner.rates
    if layout.placement == "fused":
        crosses_links = plan.learner_devices > 1 or not layout.shared
        return SyncTime(casting, 0, checksums + (share / rates.link if crosses_links else 0))

    ranks = len(layout.learner)
    storing = shard * size / rates.host_link + snapshot / ranks / rates.host_copy
    # A host fetches the snapshot once for all its samplers, and each of the learner's hosts serves its part to all.
    remote_hosts = sum(1 for host in layout.samplers_by_host if host > 0 or ranks > 1)
    fetching = snapshot * max(1, remote_hosts / ranks) / rates.network if remote_hosts else 0
    # The chunks are assembled while later ones still travel.
    background = max(fetching, snapshot / rates.host_copy)
    return SyncTime(casting + storing, background, share / sampler.rates.host_link + checksums)
