"""Reserves a plan's hosts with Ray's placement groups, and says what each actor claims and is granted there.

A TPU host is reserved whole, even if the plan leaves chips idle. Then no other job can hold any of them, and we
may give each process the very chips that the plan names.
"""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from textwrap import shorten
from typing import Any, Self

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from cluster.chips import Slice
from cluster.config import WAIT_MINUTES, ClusterConfig, chips_in
from cluster.hosts.connect import autoscaled, draining_nodes, live_nodes
from cluster.hosts.devices import CANDIDATE_BOUNDS, Grant, Rank, host_corner, libtpu_environment
from cluster.hosts.environment_hosts import EnvironmentHosts
from cluster.hosts.object_store import check_object_store
from cluster.nodes import (
    ACCELERATOR,
    NOT_FOR_ENVIRONMENTS,
    ROLE,
    SLICE_NAME,
    TOPOLOGY,
    WORKER_ID,
    Node,
    chips_of,
    describe,
    is_for_environments,
    name_of,
    suits,
)
from cluster.plan.layout import AWAY_FROM_CHIPS, Seat, divides_a_host
from cluster.plan.planner import Plan
from policy.base.config import unless_auto
from policy.base.errors import GivenUp, PacelineError

log = logging.getLogger("paceline")

FIRST_NOTICE_S, NOTICE_EVERY_S = 5, 60
JOIN_S = 600
"""The time that processes on their hosts get to find each other and open their chips."""
HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""On a CPU, XLA maps its buffers anew for each call. In small pages, the faults take a third of a step."""


class HostsFailed(PacelineError):
    """Hosts failed before the learner's ranks had started on them. If one of `nodes` is gone, it was a preemption."""

    def __init__(self, cause: str, hosts: "list[_Host]") -> None:
        super().__init__(cause)
        self.nodes = [host.node["NodeID"] for host in hosts]


@dataclass(frozen=True)
class _Host:
    group: PlacementGroup
    bundle: int
    node: Node


class Reservation:
    """Holds the hosts for as long as its context is open."""

    def __init__(self, plan: Plan, config: ClusterConfig) -> None:
        self._plan = plan
        """The plan that the attempt began with. Scaling changes neither its hardware nor the learner's seats."""
        self._config = config
        self._wait_minutes = unless_auto(config.wait_minutes, WAIT_MINUTES)
        self._groups: list[PlacementGroup] = []
        self._hosts: list[_Host] = []
        self._sampler_hosts: list[PlacementGroup] = []
        """The hosts of the samplers' own worker group. If one is lost, Ray looks for another by itself."""
        self._environment_hosts = EnvironmentHosts()
        self._autoscaled = False

    async def __aenter__(self) -> Self:
        try:
            await self.reserve()
        except BaseException:
            self.release()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.release()

    async def reserve(self) -> None:
        """Returns once the learner, a sampler and any teacher have hosts. An autoscaler adds hosts to meet this."""
        hardware, layout = self._plan.hardware, self._plan.layout
        main = hardware.slice
        ranks = len(layout.learner)
        self._autoscaled = autoscaled()
        if not main:
            if ranks > 1:
                usable = [
                    node for node in live_nodes() if node["Resources"].get("CPU") and not is_for_environments(node)
                ]
                strategy = "STRICT_SPREAD" if len(usable) >= ranks else "PACK"
                asked = self._ask([{"CPU": 0.01}] * ranks, [NOT_FOR_ENVIRONMENTS] * ranks, strategy)
                self._hosts = await self._receive(asked, f"a free CPU for each of {ranks} learner ranks")
        elif main.chip.platform == "gpu":
            seats = [layout.both] if layout.placement == "fused" else layout.learner
            asked = self._ask([{"GPU": len(seat.chips)} for seat in seats], [NOT_FOR_ENVIRONMENTS] * len(seats))
            self._hosts = await self._receive(asked, str(main))
        else:
            # The learner's hosts come first, so that no sampler's host is paid for while it waits.
            self._hosts = await self._reserve_slice(main)
            if hardware.sampler_host:
                self.resize(layout.sampler_hosts)
                if layout.teacher_hosts:
                    wanted = f"{hardware.sampler_host} for the teacher"
                    await self.wait(lambda: _is_placed(self._sampler_hosts[0]), wanted)
                wanted = f"{hardware.sampler_host} for samplers"
                await self.wait(lambda: any(map(_is_placed, self._sampler_hosts[layout.teacher_hosts :])), wanted)
        # Before the run began, some of these hosts may not have been there to look at.
        if self._config.check_memory and hardware.chip.platform != "cpu":
            check_object_store(self._plan, live_nodes(), strict=True)

    def resize(self, sampler_hosts: int) -> None:
        """Asks for more of the samplers' own hosts, without waiting for them, or lets the last ones go."""
        group = self._plan.hardware.sampler_host
        while group and len(self._sampler_hosts) < sampler_hosts:
            # While no such host has joined, the learner's shows how Ray counts these chips.
            bundle = {"TPU": _tpus_reported(group, default=group.chips_per_host * self._tpus_for_each_chip())}
            self._sampler_hosts.append(self._ask([bundle], [_selector(group, "learner")]))
        while len(self._sampler_hosts) > sampler_hosts:
            dropped = self._sampler_hosts.pop()
            self._groups.remove(dropped)
            remove_placement_group(dropped)

    def chips_held(self, sampler_nodes: list[str]) -> int:
        """Returns how many chips the run holds. `sampler_nodes` has an entry for each sampler that has a host."""
        plan, layout = self._plan, self._plan.layout
        if plan.hardware.sampler_host:
            return plan.hardware.chips(layout.teacher_hosts + len(set(sampler_nodes)))
        if layout.placement == "fused" or plan.chip.platform == "tpu":
            return plan.chips_held
        return layout.learner_chips + layout.teacher_chips + len(sampler_nodes) * len(layout.samplers[0].chips)

    def claim(self, seat: Seat, *, in_gang: bool) -> dict[str, Any]:
        """Returns Ray's options for an actor on this seat."""
        if seat == AWAY_FROM_CHIPS:
            learner_nodes = [host.node["NodeID"] for host in self._hosts[: len(self._plan.layout.learner)]]
            return self._environment_hosts.claim(self._staying_nodes(), learner_nodes, self._autoscaled)
        chips = len(seat.chips)
        platform = self._plan.chip.platform
        # A sampler or a teacher on GPUs or CPUs may sit wherever there is room.
        sits_anywhere = chips > 0 and not in_gang and platform != "tpu"
        # A run must fit a laptop with few cores, so CPUs are claimed only where that makes an autoscaler add a node.
        options: dict[str, Any] = {"num_cpus": 0}
        if chips and platform == "tpu":
            options["resources"] = {"TPU": chips}
        elif chips and platform == "gpu":
            options["num_gpus"] = chips
        elif chips:
            options["runtime_env"] = {"env_vars": {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", HUGE_PAGES)}}
            if sits_anywhere and self._autoscaled:
                options["num_cpus"] = chips
        if self._hosts and not sits_anywhere:
            bundles = [(host.group, host.bundle) for host in self._hosts] + [(own, 0) for own in self._sampler_hosts]
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(*bundles[seat.host])
        else:
            options["label_selector"] = NOT_FOR_ENVIRONMENTS
        return options

    def grant(self, seat: Seat, rank: Rank | None = None) -> Grant:
        """Returns what an actor on this seat needs to know in order to open its chips."""
        chip, whole = self._plan.chip, self._plan.hardware.slice_of_host(seat.host)
        if chip.platform != "tpu":
            return Grant(chip, len(seat.chips), rank=rank)
        assert whole
        peers = [peer.node["NodeManagerAddress"] for peer in self._hosts[: rank.ranks]] if rank else ["localhost"]
        environment = libtpu_environment(whole, seat.chips, peers, rank.index if rank else 0)
        bounds: tuple[str, ...] = ()
        if divides_a_host(self._plan.hardware, seat):
            given = tuple(shape for shape in self._config.chip_bounds if chips_in(shape) == len(seat.chips))
            bounds = given or CANDIDATE_BOUNDS[len(seat.chips)]
        return Grant(chip, len(seat.chips), environment, rank, bounds)

    def describe(self) -> list[str]:
        return [f"Host {index} is {name_of(host.node)}" for index, host in enumerate(self._hosts)]

    def release(self) -> None:
        while self._groups:
            remove_placement_group(self._groups.pop())

    async def wait(self, granted: Callable[[], bool], wanted: str, least_s: float = FIRST_NOTICE_S) -> None:
        """Waits until `granted` is true, and logs now and then what is `wanted`.

        It gives up after `cluster.wait_minutes`, or after `least_s` seconds if that is longer.
        """
        clock = asyncio.get_running_loop().time
        began = clock()
        next_notice = began + FIRST_NOTICE_S
        deadline = began + max(least_s, 60 * self._wait_minutes)
        while not granted():
            now = clock()
            if now > min(next_notice, deadline):
                next_notice = now + NOTICE_EVERY_S
                state = self._describe_cluster()
                if now > deadline:
                    raise GivenUp(
                        f"Waited {self._wait_minutes:g} minutes for {wanted}. The cluster has {state}. Check that the "
                        "hosts can start and that no other job holds them, or raise cluster.wait_minutes."
                    )
                log.info(f"Waiting for {wanted}, for {now - began:.0f} s so far. The cluster has {state}")
            await asyncio.sleep(min(1, 0.05 + (now - began) / 10))

    async def watch(self, until: Callable[[], bool]) -> None:
        """Raises if a host goes before `until` is true. Ray would leave work that has not started there pending."""
        while self._hosts and not until():
            alive = {node["NodeID"] for node in live_nodes()}
            if gone := [host for host in self._hosts if host.node["NodeID"] not in alive]:
                raise HostsFailed(f"{name_of(gone[0].node)} went before the learner had started.", gone)
            await asyncio.sleep(0.2)

    def _staying_nodes(self) -> list[Node]:
        """Returns the live nodes that have had no notice, or all of them if every one has."""
        nodes: list[Node] = list(live_nodes())
        draining = draining_nodes()
        return [node for node in nodes if node["NodeID"] not in draining] or nodes

    def _describe_cluster(self) -> str:
        nodes, resource = live_nodes(), self._plan.chip.resource
        state = f"{describe(nodes)}; {ray.available_resources().get(resource, 0):g} {resource}s are free"
        if self._plan.environments:
            state += f"; nodes that are labelled for environments: {sum(map(is_for_environments, nodes))}"
        return state

    async def _reserve_slice(self, whole: Slice) -> list[_Host]:
        selector = _selector(whole, "samplers")
        if whole.hosts == 1:
            return [await self._reserve_host(whole, selector)]
        # By Ray's convention, whoever holds this resource of a slice's first host has the slice.
        key = f"TPU-{whole.chip.ray_name}-{whole.chips * whole.chip.cores}-head"
        hosts: list[_Host] = []
        while not hosts:
            (first,) = await self._receive(self._ask([{key: 1}], [selector]), str(whole))
            hosts = await self._rest_of_slice(first, whole)
        ranks = len(self._plan.layout.learner)
        if ranks in (1, whole.hosts):
            return hosts
        self._hosts = hosts
        ordering = asyncio.create_task(_neighbours_first(hosts, whole, ranks))
        try:
            await self.watch(until=ordering.done)
            return ordering.result()
        finally:
            ordering.cancel()

    async def _reserve_host(self, whole: Slice, selector: dict[str, str]) -> _Host:
        tpus = _tpus_reported(whole, default=whole.chips_per_host)
        while True:
            (host,) = await self._receive(self._ask([{"TPU": tpus}], [selector]), str(whole))
            if chips_of(host.node) <= tpus:
                return host
            # The host joined after we asked, and has more chips than we asked for. Another run could take the rest.
            self.release()
            tpus = chips_of(host.node)

    def _tpus_for_each_chip(self) -> int:
        assert self._plan.hardware.slice
        return chips_of(self._hosts[0].node) // self._plan.hardware.slice.chips_per_host

    async def _rest_of_slice(self, first: _Host, whole: Slice) -> list[_Host]:
        """Returns the slice's hosts, or none if the first goes meanwhile. A preempted slice gets another name."""
        name = first.node["Labels"][SLICE_NAME]
        selectors = [{SLICE_NAME: name, WORKER_ID: str(worker)} for worker in range(whole.hosts)]
        asked = self._ask([{"TPU": chips_of(first.node)}] * whole.hosts, selectors)

        def is_gone() -> bool:
            return first.node["NodeID"] not in {node["NodeID"] for node in live_nodes()}

        await self.wait(lambda: _is_placed(asked) or is_gone(), f"all hosts of {name}")
        if is_gone():
            self.release()
            return []
        return await self._receive(asked, f"all hosts of {name}")

    def _ask(
        self, bundles: list[Any], selectors: list[dict[str, str]], strategy: str = "STRICT_SPREAD"
    ) -> PlacementGroup:
        self._groups.append(placement_group(bundles, strategy, bundle_label_selector=selectors))
        return self._groups[-1]

    async def _receive(self, group: PlacementGroup, wanted: str) -> list[_Host]:
        await self.wait(lambda: _is_placed(group), wanted)
        nodes = {node["NodeID"]: node for node in ray.nodes()}
        placed = placement_group_table(group)["bundles_to_node_id"]
        return [_Host(group, bundle, nodes[node]) for bundle, node in sorted(placed.items())]


def _is_placed(group: PlacementGroup) -> bool:
    # Asking the table starts no worker, as `ready()` would.
    return placement_group_table(group)["state"] == "CREATED"


def _tpus_reported(whole: Slice, default: int) -> int:
    """Returns the `TPU` resource of such a host. A plain `ray start` counts each v7x chip twice, and KubeRay once."""
    return min((chips_of(node) for node in live_nodes() if suits(node, whole)), default=default)


def _selector(whole: Slice, not_for: str) -> dict[str, str]:
    """Selects hosts of this kind that are not labelled for the role `not_for`. One without a label may serve any."""
    return {ACCELERATOR: whole.chip.ray_label, TOPOLOGY: whole.topology, ROLE: f"!{not_for}"}


async def _neighbours_first(hosts: list[_Host], whole: Slice, ranks: int) -> list[_Host]:
    """Puts a block of `ranks` hosts first, x varying fastest. Worker ids need not follow the cables, so we ask."""
    ask = ray.remote(num_cpus=0, resources={"TPU": whole.chips_per_host}, max_calls=1, max_retries=0)(host_corner)
    calls = [
        ask.options(scheduling_strategy=PlacementGroupSchedulingStrategy(host.group, host.bundle)).remote(whole.chip)
        for host in hosts
    ]
    try:
        corners = await joined(calls, f"The {len(hosts)} hosts of {whole}")
    except RayError as error:
        cause = shorten(str(getattr(error, "cause", error)), 400).rstrip(".")
        raise HostsFailed(f"A host of {whole} could not open its chips: {cause}.", hosts) from error
    block = whole.parts()[ranks].host_grid

    def order(index: int) -> tuple[bool, int, int, int]:
        x, y, z = corners[index]
        return x // 2 >= block[0] or y // 2 >= block[1] or z >= block[2], z, y, x

    return [hosts[index] for index in sorted(range(len(hosts)), key=order)]


async def joined(calls: list[Any], who: str) -> list[Any]:
    """Awaits calls that open chips, with a time limit. If a peer is missing, libtpu would wait for ever."""
    try:
        return await asyncio.wait_for(asyncio.gather(*calls), JOIN_S)
    except TimeoutError:
        raise PacelineError(
            f"{who} did not open their chips within {JOIN_S} seconds. A host may be gone, or unable to reach the "
            "others. The same command starts them all again."
        ) from None
