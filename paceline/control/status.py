"""What a live driver says of its run."""

import shlex
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from cluster.connect import live_nodes
from paceline.config import Config
from paceline.runs.metrics import Metrics

if TYPE_CHECKING:
    from actors.member import Member
    from paceline.attempt import Attempt

PHASES = {"sample": "sampling", "score": "scoring", "learn": "the learner", "sync": "weight sync"}


def status_of(config: Config, folder: str, attempt: "Attempt") -> dict[str, Any]:
    progress, plan = attempt.recorder.progress, attempt.plan
    hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in live_nodes()}
    counts = {"samplers": len(plan.layout.samplers), "scorers": plan.scorers}
    return counts | {
        "name": config.run_name,
        "folder": folder,
        "step": progress.done,
        "steps": config.steps,
        "left_s": progress.left_s,
        "activity": progress.activity,
        "actors": [_about(member, hosts) for member in (attempt.team.members if attempt.team else ())],
        "bottleneck": bottleneck(config, progress.recent, plan.layout.placement == "fused", **counts),
    }


def bottleneck(config: Config, rows: Sequence[Metrics], fused: bool, samplers: int, scorers: int) -> str | None:
    """What the loop has waited for longest in the recent steps, and the way to shorten it."""
    if not rows:
        return None
    waits = {phase: median(row[f"time/{phase}"] or 0 for row in rows) for phase in PHASES}
    phase, rl = max(waits, key=waits.__getitem__), config.rl
    scale = f"paceline scale {shlex.quote(config.run_name)}"
    if phase == "score":
        fix = f"Add scorers: {scale} scorers={2 * scorers}"
    elif phase == "learn":
        fix = "Resume with more cluster.learner_chips or cluster.learner_hosts"
    elif fused:
        fix = "Resume with cluster.placement=split, and more cluster.samplers"
    elif phase == "sync":
        fix = "Resume with rl.max_lag=1, which hides it" if not rl.max_lag else "Resume with more cluster.learner_hosts"
    elif samplers < (groups := rl.prompts_per_step * (rl.max_lag + 1)):
        fix = f"Add samplers: {scale} samplers={min(groups, 2 * samplers)}"
    else:
        fix = f"Each group already has a sampler to itself. Resume with rl.max_lag={rl.max_lag + 1}"
    return f"{PHASES[phase]}, {waits[phase] / sum(waits.values()):.0%} of a step. {fix}"


def _about(member: "Member", hosts: dict[str, str]) -> dict[str, Any]:
    state = "lost" if member.fault else "ready" if member.ready else "starting" if member.node else "pending"
    return {
        "name": member.name,
        "state": state,
        "host": hosts.get(member.node or ""),
        "node": member.node,
        "pid": member.pid,
        "version": member.version,
        "episodes": member.episodes,
    }
