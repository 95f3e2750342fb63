"""Names what a live run waits for longest, and the way to shorten it."""

import math
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from cluster.plan.layout import EPISODES_PER_ENVIRONMENT
from cluster.plan.workload import episodes_within_lag
from paceline.metrics.figures import Metrics
from paceline.settings.config import Config
from policy.base.metric_names import Metric

PHASES = {
    Metric.SAMPLE_TIME: "sampling",
    Metric.SCORE_TIME: "scoring",
    Metric.TEACHER_TIME: "the teacher",
    Metric.LEARN_TIME: "the learner",
    Metric.SYNC_TIME: "weight sync",
}

type CouldHave = Callable[[str, int], bool]
"""Returns whether `paceline scale` would accept this many `samplers`, `max_samplers`, `scorers` or `environments`."""


def bottleneck(
    config: Config, rows: Sequence[Metrics], is_fused: bool, counts: Mapping[str, int], could_have: CouldHave
) -> str | None:
    """Judges by the metrics of the recent steps. `counts` has the present number of each role that can be scaled."""
    if not rows:
        return None
    waits = {phase: median(row.get(phase) or 0 for row in rows) for phase in PHASES}
    slowest = max(waits, key=lambda phase: waits[phase])
    advice = _Adviser(config, is_fused, counts, could_have).advice(slowest)
    return f"{PHASES[slowest]}, {waits[slowest] / sum(waits.values()):.0%} of a step. {advice}"


@dataclass(frozen=True)
class _Adviser:
    config: Config
    is_fused: bool
    counts: Mapping[str, int]
    could_have: CouldHave

    def advice(self, slowest: Metric) -> str:
        if slowest == Metric.SCORE_TIME:
            more_scorers = self._scale_up("scorers", 2 * self.counts["scorers"])
            return more_scorers or "Resume on larger hosts, with more cluster.scorers"
        if slowest == Metric.TEACHER_TIME:
            return "Resume with more cluster.teacher_chips"
        if slowest == Metric.LEARN_TIME:
            return "Resume with more cluster.learner_chips or cluster.learner_hosts"
        if slowest == Metric.SAMPLE_TIME and self.config.has_environments:
            return self._for_environments()
        if slowest == Metric.SAMPLE_TIME or self.is_fused:
            return self._for_samplers()
        if self.config.rl.max_lag:
            return "Resume with more cluster.learner_hosts"
        return "Resume with rl.max_lag=1, which hides it"

    def _for_samplers(self) -> str:
        if self.is_fused:
            return "Resume with cluster.placement=split, and more cluster.samplers"
        rl, samplers = self.config.rl, self.counts["samplers"]
        groups_at_once = rl.prompts_per_step * (rl.max_lag + 1)
        if samplers >= groups_at_once:
            return f"Each group already has a sampler to itself. Resume with rl.max_lag={rl.max_lag + 1}"
        most = self.counts.get("max_samplers")
        if most and samplers < most:
            return f"The run adds samplers by itself, up to {most}, if its prompts wait for slots"
        return self._scale_up("max_samplers" if most else "samplers", min(groups_at_once, 2 * samplers)) or (
            "No more samplers fit. Resume on more hardware: on TPUs, see cluster.topology and cluster.sampler_topology"
        )

    def _for_environments(self) -> str:
        """The time of sampling includes that of the environments, and the metrics do not tell the two apart."""
        rl, limit, actors = self.config.rl, self.config.env.concurrent_episodes, self.counts["environments"]
        allowed = episodes_within_lag(rl)
        if limit != "auto" and limit < allowed:
            return f"Episodes wait for env.concurrent_episodes={limit}. Resume with up to {allowed}"
        enough = math.ceil(allowed / EPISODES_PER_ENVIRONMENT)
        if limit == "auto" and actors < enough and (more := self._scale_up("environments", enough)):
            return f"Episodes wait for room in an environment. {more}"

        lines = ["That includes the time in environments.", f"If the model is slow: {self._for_samplers()}"]
        longer_lag = f"rl.max_lag={rl.max_lag + 1}"
        if self.is_fused:
            longer_lag = f"cluster.placement=split {longer_lag}"
        if limit != "auto":
            longer_lag += " and more env.concurrent_episodes"
        lines.append(f"If tools wait, as for a server: Resume with {longer_lag}, so that more episodes are open")
        groups_at_once = allowed // rl.group_size
        if actors < groups_at_once and (more := self._scale_up("environments", min(groups_at_once, 2 * actors))):
            lines.append(f"If tools or the sandbox compute: {more}")
        return "\n  ".join(lines)

    def _scale_up(self, setting: str, wanted: int) -> str | None:
        """Returns the command for the wanted count, or else for one more. It is None if neither would be accepted."""
        for count in (wanted, self.counts[setting] + 1):
            if self.could_have(setting, count):
                action = "Allow more samplers" if setting == "max_samplers" else f"Add {setting}"
                return f"{action}: paceline scale {shlex.quote(self.config.run_name)} {setting}={count}"
        return None
