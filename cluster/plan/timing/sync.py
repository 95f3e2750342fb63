"""Estimates how long a new version takes from the learner to the samplers.

`actors/publisher.py` and `policy/transfer/` do the real work. Chunks pass through its stages one after another, so the
slowest stage sets the pace.
"""

from dataclasses import dataclass

from cluster.plan.memory import BYTES, MASTER_BYTES
from cluster.plan.planner import Plan
from cluster.plan.rates import Rates
from cluster.plan.timing.device import learner_device, sampler_device
from cluster.plan.workload import Workload
from policy.parameters import elements

CHANGES_SHARE = 0.1
"""The share of a bfloat16 snapshot's bytes that its changes are assumed to take, as at a learning rate of 1e-6."""


@dataclass(frozen=True)
class SyncTime:
    """The seconds of a sync, and of its three stages, which overlap."""

    total: float
    learner: float
    """The learner makes the snapshot, and in `split` puts it in the object store."""
    background: float
    """The snapshot or its changes reach a sampler's host and are assembled there, while the sampler still generates."""
    sampler: float
    """A sampler stands still for its share of the weights to reach its devices, and for their checksums."""


def sync_time(workload: Workload, plan: Plan) -> SyncTime:
    layout, size, tensor = plan.layout, BYTES[plan.dtype], workload.learner.tensor_parallel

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
        loading = checksums + (share / rates.link if crosses_links else 0)
        return SyncTime(casting + loading, casting, 0, loading)

    snapshot = elements(workload.arch) * size
    storing = shard * size / rates.host_link + snapshot / len(layout.learner) / rates.host_copy
    background = max(_between_hosts(workload, plan, snapshot, rates), snapshot / rates.host_copy)
    uploading = share / sampler.rates.host_link
    if plan.chip.platform == "cpu":
        # All stages take their time from the same cores.
        moving = storing + background + uploading
    elif workload.rl.max_lag:
        # A busy sampler begins its upload once every tensor is ready.
        moving = max(storing, background) + uploading
    else:
        moving = max(storing, background, uploading)
    return SyncTime(casting + moving + checksums, casting + storing, background, uploading + checksums)


def _between_hosts(workload: Workload, plan: Plan, snapshot: int, rates: Rates) -> float:
    """Returns the seconds in which a snapshot of this many bytes reaches the samplers on other hosts."""
    ranks = len(plan.layout.learner)
    remote_hosts = sum(1 for host in plan.layout.samplers_by_host if host > 0 or ranks > 1)
    if not remote_hosts:
        return 0
    # A host fetches a chunk once for all its samplers, and each of the learner's hosts serves its part to all.
    whole = snapshot * max(1, remote_hosts / ranks) / rates.network
    # In float32, and at the learning rates that are usual for LoRA, so many elements change that chunks go whole.
    if plan.dtype == "float32" or workload.model.lora:
        return whole
    # To find the changes, each rank reads its part of both versions.
    comparing = 2 * snapshot / ranks / rates.host_copy
    return max(comparing, CHANGES_SHARE * whole)
