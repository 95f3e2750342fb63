"""Decides which chips the learner, each sampler and the teacher get."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from cluster.chips import Slice, counted
from cluster.config import ClusterConfig, chips_in
from cluster.plan.hardware import Hardware
from policy.base.config import Auto, unless_auto
from policy.base.errors import PacelineError
from rollout.config import RolloutConfig

MOST_SAMPLERS = 4096
TPU_CLAIMS = (1, 2, 4, 8)
"""The numbers of TPU chips that Ray gives to one actor."""


@dataclass(frozen=True)
class Seat:
    """An actor's place: a host, and its chips there."""

    host: int
    """Hosts are numbered in this order: the learner's, the rest of its slice, and then the samplers' own group."""
    chips: range


AWAY_FROM_CHIPS = Seat(-1, range(0))
"""The seat of an environment actor, which is on none of the hosts that the run reserves."""
EPISODES_PER_ENVIRONMENT = 256
"""The most episodes that an environment actor has open, unless `env.concurrent_episodes` is set. Each is a process."""


@dataclass(frozen=True)
class Layout:
    placement: Literal["split", "fused"]
    learner: tuple[Seat, ...]
    """The learner has one seat for each rank."""
    samplers: tuple[Seat, ...]
    sampler_devices: int
    """The number of devices that each sampler has."""
    sampler_hosts: int = 0
    """The number of hosts in the samplers' own group."""
    teacher: Seat | None = None
    teacher_hosts: int = 0
    """It is 1 if the first host of the samplers' own group is the teacher's. `sampler_hosts` counts that host too."""

    @property
    def teacher_chips(self) -> int:
        return len(self.teacher.chips) if self.teacher else 0

    def has_teacher_on(self, host: int) -> bool:
        return self.teacher is not None and self.teacher.host == host

    @property
    def shared(self) -> bool:
        """Whether the sampler runs on the learner's own chips."""
        return self.placement == "fused" and self.samplers[0].chips.start == 0

    @property
    def learner_chips(self) -> int:
        """The number of chips that all the learner's ranks have together."""
        return sum(len(seat.chips) for seat in self.learner)

    @property
    def hosts(self) -> int:
        return 1 + max(seat.host for seat in (*self.learner, *self.samplers, self.teacher) if seat)

    @property
    def both(self) -> Seat:
        """The seat of the fused actor, which covers the chips of both the learner and the sampler."""
        return Seat(0, range(self.chips_used(0)))

    @cached_property
    def samplers_by_host(self) -> Counter[int]:
        return Counter(seat.host for seat in self.samplers)

    def scorers_on(self, host: int, scorers: int) -> int:
        """Returns how many of the run's scorers sit on one of the learner's hosts, over which they are spread."""
        return len(range(host, scorers, len(self.learner)))

    def chips_used(self, host: int) -> int:
        """Returns how many of the host's chips the learner and the samplers span."""
        return max((seat.chips.stop for seat in (*self.learner, *self.samplers) if seat.host == host), default=0)


def lay_out(
    hardware: Hardware, cluster: ClusterConfig, learner_parallel: int, sampler_parallel: Auto | int, teacher_chips: int
) -> Layout:
    """Returns the layout for these values of `learner.tensor_parallel` and `rollout.tensor_parallel`.

    `teacher_chips` is the number of chips that the teacher needs, or 0 if the run has none.
    """
    layout = _choose_layout(hardware, cluster, learner_parallel, sampler_parallel, teacher_chips)
    seats = [layout.both] if layout.placement == "fused" else [*layout.learner, *layout.samplers]
    if layout.teacher:
        seats.append(layout.teacher)
    sizes = {len(seat.chips) for seat in seats if divides_a_host(hardware, seat)}
    for bounds in cluster.chip_bounds:
        if chips_in(bounds) not in sizes:
            raise PacelineError(
                f"cluster.chip_bounds={bounds} is for a process that has {chips_in(bounds)} chips of a larger TPU "
                "host, and this layout has none. Leave it out, or see the layout with `paceline plan`."
            )
    return layout


def preferred_sampler_sizes(rollout: RolloutConfig) -> list[int]:
    """Returns the numbers of devices to try for a sampler, in order, before `rollout.tensor_parallel` decides."""
    preferred = rollout.preferred_tensor_parallel
    if not preferred or rollout.tensor_parallel != "auto":
        return []
    return [devices for devices in range(preferred, 1, -1) if preferred % devices == 0]


def lay_out_without_model(
    hardware: Hardware, cluster: ClusterConfig, learner_parallel: int, rollout: RolloutConfig, has_teacher: bool
) -> Layout:
    """Returns the layout for a model that cannot be looked at, so that only the hosts limit a sampler's size."""
    teacher_chips = unless_auto(cluster.teacher_chips, 1) if has_teacher else 0
    for devices in preferred_sampler_sizes(rollout):
        with suppress(PacelineError):
            return lay_out(hardware, cluster, learner_parallel, devices, teacher_chips)
    return lay_out(hardware, cluster, learner_parallel, rollout.tensor_parallel, teacher_chips)


def divides_a_host(hardware: Hardware, seat: Seat) -> bool:
    """Returns whether the seat has only some of a TPU host's chips."""
    whole = hardware.slice_of_host(seat.host)
    return whole is not None and whole.chip.platform == "tpu" and len(seat.chips) < whole.chips_per_host


def _choose_layout(
    hardware: Hardware, cluster: ClusterConfig, learner_parallel: int, sampler_parallel: Auto | int, teacher_chips: int
) -> Layout:
    if unless_auto(cluster.samplers, 1) > MOST_SAMPLERS:
        raise PacelineError(f"cluster.samplers={cluster.samplers} is too many. Use at most {MOST_SAMPLERS}.")
    main = hardware.slice
    one_chip = main and main.chips - teacher_chips <= 1 and not hardware.sampler_host
    devices = unless_auto(sampler_parallel, hardware.chip.devices)
    if cluster.placement == "fused" or (cluster.placement == "auto" and one_chip):
        layout = _fused(hardware, cluster, learner_parallel, sampler_parallel, has_teacher=teacher_chips > 0)
    elif main:
        return _split(hardware, main, cluster, devices, teacher_chips)
    else:
        layout = _split_on_cpu(cluster, learner_parallel, devices)
    if not teacher_chips:
        return layout
    taken = layout.chips_used(0)
    if not main:
        return replace(layout, teacher=Seat(0, range(taken, taken + teacher_chips)))
    return replace(layout, teacher=_seat_teacher(hardware, main, [layout.both], teacher_chips, cluster))


def _split_on_cpu(cluster: ClusterConfig, learner_parallel: int, sampler_devices: int) -> Layout:
    """A CPU has as many virtual devices as are asked for, so every layout fits."""
    chips = unless_auto(cluster.learner_chips, learner_parallel)
    learner = tuple(Seat(host, range(chips)) for host in range(unless_auto(cluster.learner_hosts, 1)))
    starts = (chips + index * sampler_devices for index in range(unless_auto(cluster.samplers, 1)))
    samplers = tuple(Seat(0, range(start, start + sampler_devices)) for start in starts)
    return Layout("split", learner, samplers, sampler_devices)


def _split(hardware: Hardware, main: Slice, cluster: ClusterConfig, sampler_devices: int, teacher_chips: int) -> Layout:
    """The samplers fill their own group of hosts if they have one, and otherwise what the others leave of `main`."""
    group = hardware.sampler_host
    learner_hosts, learner_chips = _learner_extent(hardware, main, cluster)
    sampler_chips = math.ceil(sampler_devices / hardware.chip.devices)
    _check_claims(hardware, learner_chips, sampler_chips)
    learner = tuple(Seat(host, range(learner_chips)) for host in range(learner_hosts))
    teacher = _seat_teacher(hardware, main, learner, teacher_chips, cluster) if teacher_chips else None
    teacher_hosts = 1 if teacher and teacher.host >= main.hosts else 0

    free: list[Seat] = []
    if group:
        per_host = group.chips_per_host // sampler_chips
        present_hosts = max(1, hardware.sampler_hosts - teacher_hosts)
        samplers = unless_auto(cluster.samplers, max(1, present_hosts * per_host))
        group_hosts = teacher_hosts + math.ceil(samplers / max(1, per_host))
        for host in range(main.hosts + teacher_hosts, main.hosts + group_hosts):
            free += _free_seats(group, host, sampler_chips, taken=0)
    else:
        for host in range(main.hosts):
            free += _free_seats(main, host, sampler_chips, taken=learner_chips if host < learner_hosts else 0)
        if teacher:
            free = [seat for seat in free if not _overlap(seat, teacher)]
        samplers = unless_auto(cluster.samplers, max(1, len(free)))
        group_hosts = 0
    if samplers > len(free) or learner_chips > main.chips_per_host:
        where = f"{main} and sampler hosts of {group.chips_per_host}" if group else str(main)
        if teacher:
            where += f", beside a teacher on {counted(len(teacher.chips), 'chip')}"
        raise PacelineError(
            f"A learner on {counted(learner_hosts * learner_chips, 'chip')} and {counted(samplers, 'sampler')} on "
            f"{sampler_chips} each do not fit {where}. Lower cluster.learner_chips, cluster.samplers or "
            "rollout.tensor_parallel."
        )
    return Layout("split", learner, tuple(free[:samplers]), sampler_devices, group_hosts, teacher, teacher_hosts)


def _seat_teacher(hardware: Hardware, main: Slice, learner: Sequence[Seat], chips: int, cluster: ClusterConfig) -> Seat:
    """Returns the last chips of the first host on which the learner leaves room, or else a host of the samplers' group.

    The seat does not depend on the number of samplers, so scaling never moves it.
    """
    if hardware.chip.platform == "tpu" and chips not in TPU_CLAIMS:
        raise PacelineError(f"cluster.teacher_chips={chips}, and Ray gives out only 1, 2, 4 or 8 TPU chips. Change it.")
    for host in range(main.hosts):
        taken = len(learner[host].chips) if host < len(learner) else 0
        if free := _free_seats(main, host, chips, taken):
            return free[-1]
    group = hardware.sampler_host
    if group and chips <= group.chips_per_host:
        return Seat(main.hosts, range(unless_auto(cluster.teacher_chips, group.chips_per_host)))
    raise PacelineError(
        f"The teacher needs {counted(chips, 'chip')} of its own on one host, and the learner leaves no such room in "
        f"{main}. Use more chips, or lower cluster.learner_chips or cluster.teacher_chips."
    )


def _overlap(first: Seat, second: Seat) -> bool:
    return first.host == second.host and bool(set(first.chips) & set(second.chips))


def _learner_extent(hardware: Hardware, main: Slice, cluster: ClusterConfig) -> tuple[int, int]:
    """Returns the number of hosts that the learner spans in `split`, and the number of chips that it has on each."""
    on_tpu = hardware.chip.platform == "tpu"
    possible_hosts = sorted(main.parts())
    if hardware.sampler_host:
        default_hosts = main.hosts
    elif on_tpu:
        default_hosts = max((hosts for hosts in possible_hosts if 2 * hosts <= main.hosts), default=1)
    else:
        default_hosts = 1
    hosts = unless_auto(cluster.learner_hosts, default_hosts)
    if hosts not in possible_hosts:
        raise PacelineError(
            f"cluster.learner_hosts={hosts}, but in {main} a learner can span {' or '.join(map(str, possible_hosts))}."
        )

    host_chips = main.chips_per_host
    samplers_have_other_hosts = hardware.sampler_host or hosts < main.hosts
    chips = unless_auto(cluster.learner_chips, host_chips if samplers_have_other_hosts else max(1, host_chips // 2))
    if hosts > 1 and on_tpu and chips != host_chips:
        raise PacelineError(
            f"A learner on {hosts} hosts needs all {host_chips} chips of each, and the samplers need hosts of their "
            "own. Lower cluster.learner_hosts, or set cluster.sampler_topology; leave cluster.learner_chips at auto."
        )
    return hosts, chips


def _free_seats(whole: Slice, host: int, chips: int, taken: int) -> list[Seat]:
    """Returns the seats of `chips` each that fit on a host of `whole`, after its first `taken` chips."""
    first = taken
    if whole.chip.platform == "tpu":
        # TPU chips work together only as an aligned block.
        first = math.ceil(taken / chips) * chips
    return [Seat(host, range(start, start + chips)) for start in range(first, whole.chips_per_host - chips + 1, chips)]


def _fused(
    hardware: Hardware, cluster: ClusterConfig, learner_parallel: int, sampler_parallel: Auto | int, has_teacher: bool
) -> Layout:
    chip, main = hardware.chip, hardware.slice
    if cluster.samplers not in ("auto", 1):
        raise PacelineError(
            f"cluster.samplers={cluster.samplers} needs cluster.placement=split and a chip for each sampler. The fused "
            "placement, which a single chip implies, has one sampler. Use 1."
        )
    if cluster.learner_hosts not in ("auto", 1) or hardware.sampler_host:
        setting = "cluster.sampler_topology" if hardware.sampler_host else "cluster.learner_hosts"
        raise PacelineError(f"{setting} needs cluster.placement=split: fused is one actor on one host.")
    if cluster.learner_chips == "auto":
        chips = main.chips_per_host if main else math.lcm(learner_parallel, unless_auto(sampler_parallel, 1))
        if has_teacher and main and main.hosts == 1:
            chips = max(1, chips // 2)
        devices = unless_auto(sampler_parallel, chips * chip.devices)
        # The sampler runs on the learner's own chips.
        first = 0
    else:
        chips = cluster.learner_chips
        devices = unless_auto(sampler_parallel, chip.devices)
        # The sampler's chips follow the learner's.
        first = chips
    sampler = Seat(0, range(first, first + math.ceil(devices / chip.devices)))
    layout = Layout("fused", (Seat(0, range(chips)),), (sampler,), devices)
    if main and layout.chips_used(0) > main.chips_per_host:
        raise PacelineError(
            f"The fused learner and sampler ask for {layout.chips_used(0)} {chip.name} chips, and a host has "
            f"{main.chips_per_host}. Lower rollout.tensor_parallel, or use cluster.learner_chips=auto to share them."
        )
    _check_claims(hardware, layout.chips_used(0))
    return layout


def _check_claims(hardware: Hardware, *claims: int) -> None:
    for chips in claims:
        if hardware.chip.platform == "tpu" and chips not in TPU_CLAIMS:
            raise PacelineError(
                f"An actor would hold {chips} TPU chips, and Ray gives out only 1, 2, 4 or 8. "
                "Change cluster.learner_chips or rollout.tensor_parallel."
            )
