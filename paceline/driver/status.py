"""What a live driver tells `paceline status` about its run. Released clients read it, so no key may change."""

from typing import Any

from actors.pipeline import Pipeline
from actors.runtime import Runtime
from actors.supervised import SupervisedActor
from paceline.driver.attempt import Attempt
from paceline.driver.bottleneck import bottleneck
from paceline.driver.live_plan import LivePlan
from paceline.settings.config import Config


def status_of(config: Config, folder: str, attempt: Attempt, plan: LivePlan, runtime: Runtime) -> dict[str, Any]:
    layout, progress, pipeline = plan.current.layout, attempt.recorder.progress, attempt.pipeline
    counts = {
        "samplers": len(layout.samplers),
        "scorers": plan.current.scorers,
        "environments": plan.current.environments,
    }
    if plan.max_samplers:
        counts["max_samplers"] = plan.max_samplers
    return {
        **counts,
        "min_samplers": plan.sampler_counts[0],
        "last_scaling": attempt.scaling.last_change,
        "name": config.run_name,
        "folder": folder,
        "step": progress.done,
        "steps": config.steps,
        "left_s": progress.left_s,
        "activity": progress.activity,
        "actors": _describe_actors(pipeline, runtime) if pipeline else [],
        "bottleneck": bottleneck(config, progress.recent, layout.placement == "fused", counts, plan.could_have),
    }


def _describe_actors(pipeline: Pipeline, runtime: Runtime) -> list[dict[str, Any]]:
    host_names = {node["NodeID"]: node["NodeManagerHostname"] for node in runtime.live_nodes()}
    return [
        {
            "name": actor.name,
            "state": _state_of(actor),
            "host": host_names.get(actor.node),
            "node": actor.node,
            "pid": actor.pid,
            "version": pipeline.version_of(actor),
            "episodes": pipeline.load_of(actor),
        }
        for actor in pipeline.team.actors
    ]


def _state_of(actor: SupervisedActor[Any]) -> str:
    if actor.fault:
        return "lost"
    if actor.is_leaving:
        return "leaving"
    if actor.is_ready:
        return "ready"
    return "starting" if actor.node else "pending"
