"""A run as Kubernetes sees it: a head, one or two groups of TPU pods, and perhaps CPU pods for environments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from cluster.chips import Slice
from cluster.manifests.options import Capacity, Options, short_hash
from cluster.nodes import ACCELERATOR, ENVIRONMENTS, OFFERS, ROLE, TOPOLOGY
from cluster.plan.growth import samplers_per_host
from cluster.plan.hardware import Hardware
from cluster.plan.layout import Layout
from cluster.plan.needs import HostNeeds
from policy.base.errors import PacelineError

type Object = dict[str, Any]

RECIPE = "paceline-recipe.yaml"
"""The job's settings, among the files in its working folder."""
RETRIES = 5
LEASE_HOURS = 168
"""The default of `--lease-hours`. It is seven days, the longest that GKE grants."""
SAMPLER_GROWTH = 4
"""Without `--max-samplers` or `cluster.max_samplers`, the samplers' group may grow to this many times its hosts."""
ENVIRONMENT_GROWTH = 4
"""The same for the environments' group, without `--max-environments`."""


@dataclass(frozen=True)
class Workers:
    """A group of TPU pods, for either the learner or the samplers."""

    role: str
    slice: Slice
    slices: int
    most: int
    """The number of slices that the group may grow to."""
    capacity: Capacity
    needs: HostNeeds
    reservation: str | None = None
    essential: int = 1
    """The number of slices without which the run cannot train. A teacher's host is one of them."""

    @property
    def capacity_name(self) -> str:
        """The capacity, as a part of an object's name. A reservation's own name could make that too long."""
        if self.reservation:
            return f"reserved-{short_hash(self.reservation)}"
        return self.capacity

    @property
    def labels(self) -> dict[str, str]:
        """The labels by which a run selects hosts. Until a pod exists, Ray's autoscaler knows no others."""
        return {ROLE: self.role, ACCELERATOR: self.slice.chip.ray_label, TOPOLOGY: self.slice.topology}


@dataclass(frozen=True)
class EnvironmentPods:
    """The group of CPU pods for the environment role. Each pod holds one actor."""

    count: int
    most: int
    """The number of pods that the group may grow to."""
    needs: HostNeeds

    @property
    def labels(self) -> dict[str, str]:
        return {ROLE: ENVIRONMENTS}


@dataclass(frozen=True)
class Job:
    name: str
    options: Options
    workers: tuple[Workers, ...]
    wait_minutes: float = 0
    output_dir: str = ""
    files: Mapping[str, bytes] = field(default_factory=dict)
    requirements: str | None = None
    """The name of the file in `files` that lists packages to install."""
    environments: EnvironmentPods | None = None

    @property
    def environment_account(self) -> str:
        """The name of the service account that the manifest makes for the environments' pods."""
        return f"{self.name}-{ENVIRONMENTS}"

    @property
    def entrypoint(self) -> str:
        return f"paceline doctor {RECIPE}" if self.options.doctor else "python run.py"

    @property
    def queue(self) -> str | None:
        """The name of the Kueue queue that the job waits in, if it waits in one."""
        if self.options.queue or not self.options.queued:
            return self.options.queue
        # Jobs of different sizes need different quotas, and one that exceeds its queue's would wait for ever.
        main, *samplers = self.workers
        name = f"{main.slice.chip.name}-{main.slice.topology}-{main.capacity_name}"
        for group in samplers:
            name += f"-and-{group.slices}-{group.slice.topology}-{group.capacity_name}"
        return name

    @property
    def retries(self) -> int:
        if self.options.retries is not None:
            return self.options.retries
        # A retry of the doctor would only repeat its report. Outside a queue, a retry would restart --max-hours.
        if self.options.doctor or (self.max_seconds and not self.queue):
            return 0
        return RETRIES

    @property
    def max_seconds(self) -> int | None:
        hours = self.options.max_hours
        return None if hours is None else max(1, round(3600 * hours))

    @property
    def head_labels(self) -> dict[str, str]:
        """The labels that tell a driver which hosts this cluster can have, before any TPU host has joined."""
        main, *samplers = self.workers
        offers = {"accelerator": main.slice.chip.name, "topology": main.slice.topology}
        for group in samplers:
            offers |= {"sampler_topology": group.slice.topology, "sampler_hosts": str(group.most)}
        if self.environments:
            offers[ENVIRONMENTS] = str(self.environments.most)
        return {OFFERS[name]: value for name, value in offers.items()}

    def metadata(self, name: str | None = None) -> Object:
        metadata: Object = {"name": name or self.name}
        if self.options.namespace:
            metadata["namespace"] = self.options.namespace
        metadata["labels"] = {"app.kubernetes.io/name": "paceline", "app.kubernetes.io/instance": self.name}
        return metadata

    def queued_metadata(self) -> Object:
        """Returns the metadata of the RayJob, RayCluster or JobSet. If there is a queue, it has what Kueue reads."""
        metadata = self.metadata()
        if self.queue:
            metadata["labels"]["kueue.x-k8s.io/queue-name"] = self.queue
        if self.queue and self.max_seconds:
            # Kueue counts from admission, and goes on counting through retries and evictions.
            metadata["labels"]["kueue.x-k8s.io/max-exec-time-seconds"] = str(self.max_seconds)
        if self.options.capacity == "flex-queued":
            seconds = 3600 * (self.options.lease_hours or LEASE_HOURS)
            metadata["annotations"] = {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": str(seconds)}
        return metadata


def worker_groups(
    hardware: Hardware, layout: Layout, needs: Sequence[HostNeeds], options: Options, scales_to: int
) -> list[Workers]:
    """Returns the learner's group of pods, and then the samplers' if they have hosts of their own.

    `scales_to` is the largest number of samplers that the run may ask for by itself.
    """
    main, group = hardware.slice, hardware.sampler_host
    assert main
    learner_needs = _largest(needs[: main.hosts])
    learner = Workers("learner", main, 1, 1, options.capacity, learner_needs, _reservation(options, options.capacity))
    if not group:
        if options.sampler_capacity or options.max_samplers:
            flag = "--sampler-capacity" if options.sampler_capacity else "--max-samplers"
            raise PacelineError(f"{flag} is for samplers on hosts of their own. Set cluster.sampler_topology.")
        return [learner]

    hosts, most = layout.sampler_hosts, _most_sampler_hosts(hardware, layout, options, scales_to)
    capacity = options.sampler_capacity or options.capacity
    sampler_needs = _largest(needs[main.hosts :])
    reservation, essential = _reservation(options, capacity), 1 + layout.teacher_hosts
    samplers = Workers("samplers", group, hosts, most, capacity, sampler_needs, reservation, essential)
    if "flex-queued" not in (learner.capacity, capacity):
        return [learner, samplers]
    if (main, learner.capacity) != (group, capacity):
        raise PacelineError(
            "GKE queues only one kind of pod for a job, so with flex-queued the learner and the samplers need the same "
            "topology and capacity. Use --capacity flex, which has no such limit."
        )
    # Kueue merges the two into one request only if they ask for exactly the same.
    both = _largest([learner.needs, samplers.needs])
    return [replace(learner, needs=both), replace(samplers, needs=both)]


def environment_pods(count: int, needs: HostNeeds, options: Options) -> EnvironmentPods:
    if options.max_environments and (options.has_fixed_size or options.max_environments < count):
        raise PacelineError(
            f"--max-environments must be at least cluster.environments ({count}), and needs a RayJob or RayCluster "
            "outside a queue. Raise it, or leave it out."
        )
    if options.has_fixed_size:
        return EnvironmentPods(count, count, needs)
    return EnvironmentPods(count, options.max_environments or ENVIRONMENT_GROWTH * count, needs)


def _most_sampler_hosts(hardware: Hardware, layout: Layout, options: Options, scales_to: int) -> int:
    is_self_scaling = scales_to > len(layout.samplers)
    if is_self_scaling and options.has_fixed_size:
        raise PacelineError(
            f"cluster.max_samplers={scales_to} needs a RayJob or RayCluster outside a queue, since no other job can "
            "gain hosts. Use one of those, or set cluster.max_samplers=null."
        )
    if options.max_samplers and (options.has_fixed_size or options.max_samplers < scales_to):
        setting = "cluster.max_samplers" if is_self_scaling else "cluster.samplers"
        raise PacelineError(
            f"--max-samplers must be at least {setting} ({scales_to}), and needs a RayJob or RayCluster outside "
            "a queue. Raise it, or leave it out."
        )
    if options.has_fixed_size:
        return layout.sampler_hosts
    if options.max_samplers or is_self_scaling:
        hosts = math.ceil((options.max_samplers or scales_to) / samplers_per_host(hardware, layout))
    else:
        hosts = SAMPLER_GROWTH * (layout.sampler_hosts - layout.teacher_hosts)
    return layout.teacher_hosts + hosts


def _reservation(options: Options, capacity: Capacity) -> str | None:
    return options.reservation if capacity == "on-demand" else None


def _largest(needs: Sequence[HostNeeds]) -> HostNeeds:
    return HostNeeds(max(n.memory for n in needs), max(n.object_store for n in needs), max(n.disk for n in needs))
