"""What a live driver tells `paceline status` about its run. Released clients read it, so no key may change."""

from typing import Any

from actors.pipeline import Pipeline
from actors.runtime import Runtime
from actors.supervised import SupervisedActor
from paceline.driver.bottleneck import bottleneck
from paceline.driver.live_plan import LivePlan
from paceline.metrics.progress import Progress
from paceline.settings.config import Config


def status_of(
    config: Config, folder: str, progress: Progress, plan: LivePlan, pipeline: Pipeline | None, runtime: Runtime
) -> dict[str, Any]:
    layout = plan.current.layout
    counts = {
        "samplers": len(layout.samplers),
        "scorers": plan.current.scorers,
        "environments": plan.current.environments,
    }
    return {
        **counts,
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
    if actor.is_ready:
        return "ready"
    return "starting" if actor.node else "pending"
