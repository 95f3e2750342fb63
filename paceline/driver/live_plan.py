"""The plan of a live run. This is its one owner, and `paceline scale` and the run's own scaling change it here."""

from collections.abc import Mapping

from actors.runtime import Runtime
from cluster.plan.growth import sampler_counts
from cluster.plan.planner import Plan
from cluster.plan.workload import Workload
from paceline.driver.planning import rescaled
from policy.base.errors import PacelineError

type Counts = Mapping[str, int]
"""Numbers of actors, by the names of their settings in `cluster`, such as `{"samplers": 4}`."""


class LivePlan:
    def __init__(self, workload: Workload, plan: Plan, runtime: Runtime) -> None:
        """It raises if the cluster could never hold `cluster.max_samplers`."""
        self.current = plan
        self._workload = workload
        """Its `cluster.samplers` is what the user asked for, even while the run has more."""
        self._runtime = runtime
        self.sampler_counts = sampler_counts(plan.hardware, workload.cluster, plan.layout)
        """The numbers of samplers that the run may choose among by itself. If there is only one, it does not scale."""
        self._check_reachable(workload, self.sampler_counts)

    @property
    def samplers(self) -> int:
        return len(self.current.layout.samplers)

    @property
    def max_samplers(self) -> int | None:
        return self._workload.cluster.max_samplers

    def scale(self, counts: Counts) -> None:
        """Changes the plan to these counts. If the cluster could never hold them, it raises and changes nothing."""
        self._workload, self.current, self.sampler_counts = self._with(counts)

    def choose_samplers(self, samplers: int) -> None:
        """Changes the plan to one of `sampler_counts`. It raises if the cluster can no longer hold that many."""
        self.current = self._plan_for(self._workload.changed({"cluster.samplers": samplers}))

    def could_have(self, setting: str, count: int) -> bool:
        """Returns whether `scale` would accept this count."""
        try:
            self._with({setting: count})
        except PacelineError:
            return False
        return True

    def _with(self, counts: Counts) -> tuple[Workload, Plan, tuple[int, ...]]:
        workload = self._workload.changed({f"cluster.{setting}": count for setting, count in counts.items()})
        most = workload.cluster.max_samplers
        if most and counts.get("samplers", 0) > most:
            raise PacelineError(
                f"samplers={counts['samplers']} is above this run's max_samplers={most}. To raise both, add "
                f"max_samplers={counts['samplers']} or more."
            )
        plan = self._plan_for(workload)
        allowed = sampler_counts(plan.hardware, workload.cluster, plan.layout)
        if "max_samplers" in counts:
            self._check_reachable(workload, allowed)
        # Unless the user has named a number, the run keeps the samplers that it has added, as far as it may.
        if "samplers" not in counts and self.samplers > allowed[0]:
            kept = max(count for count in allowed if count <= self.samplers)
            plan = self._plan_for(workload.changed({"cluster.samplers": kept}))
        return workload, plan, allowed

    def _check_reachable(self, workload: Workload, counts: tuple[int, ...]) -> None:
        if len(counts) == 1:
            return
        try:
            self._plan_for(workload.changed({"cluster.samplers": counts[-1]}))
        except PacelineError as error:
            raise PacelineError(f"cluster.max_samplers={counts[-1]} is out of reach, so lower it. {error}") from None

    def _plan_for(self, workload: Workload) -> Plan:
        return rescaled(workload, self.current, self._runtime.live_nodes(), self._runtime.is_autoscaled())
