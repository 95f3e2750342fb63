"""Takes a run from its settings to a running driver: checks the inputs, joins the cluster, and plans for it."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence

from cluster.hosts.connect import autoscaled, connect, has_cluster
from cluster.plan.hardware import declared_hardware
from cluster.plan.remedy import checked_plan
from paceline.driver.best import check_stored_best, describe_best
from paceline.driver.inputs import Inputs, load_inputs
from paceline.driver.planning import paper_workload, plan_for_nodes, warn_if_slow, workload_for
from paceline.driver.recorder import Outputs
from paceline.driver.script_objects import ScriptObjects
from paceline.driver.signals import exit_for
from paceline.driver.watchdog import Watchdog
from paceline.metrics.figures import Metrics
from paceline.metrics.formatting import duration, figure
from paceline.runs.folder import RunFolder
from paceline.settings.config import Config
from policy.base.corrections import collecting_corrections
from policy.base.metric_names import EVAL_PREFIX, Metric, figures_of_set, separate_sets
from policy.files.teacher import naming_the_teacher

log = logging.getLogger("paceline")


def launch(
    config: Config, objects: ScriptObjects, outputs: Outputs, watchdog: Watchdog, actor_classes: Mapping[str, type]
) -> None:
    began = time.monotonic()
    folder = outputs.folder
    if config.cluster.topology and config.cluster.accelerator != "auto":
        checked_plan(paper_workload(config), declared_hardware(config.cluster))

    # The folder's checks are quicker than the data's and go first, unless the number of steps depends on the data.
    with collecting_corrections() as corrections:
        inputs = None
        if config.epochs:
            inputs = _load_inputs(config, objects, folder)
            config = folder.config = inputs.config
        is_finished = folder.is_finished
        if not is_finished:
            folder.hold()
        start = folder.resume_step()
        inputs = inputs or _load_inputs(config, objects, folder)
    folder.check_same_origin(inputs.origin, corrections)
    if is_finished:
        log.info(f"{folder.path} has finished its {start} steps. Raise steps to go on, or change run_name.")
        describe_best(folder)
        return
    check_stored_best(inputs, folder)

    is_private = not has_cluster()
    with connect() as nodes:
        # These import Ray, which reads its settings when it is first imported, so `connect` must come first.
        from actors.runtime import Runtime
        from paceline.driver.live_plan import LivePlan
        from paceline.driver.run import Driver

        teacher = inputs.teacher.architecture if inputs.teacher else None
        workload = workload_for(config, inputs.model.architecture, inputs.longest_prompt, teacher)
        runtime = Runtime()
        plan = LivePlan(workload, plan_for_nodes(workload, nodes, is_private, autoscaled()), runtime)
        warn_if_slow(workload, plan.current)
        # On a cluster, the weights are fetched by the hosts that need them, and the driver's host does not.
        if is_private:
            _fetch_weights(inputs, start)
        stopped_by = asyncio.run(Driver(inputs, plan, outputs, runtime, actor_classes).run(start, watchdog))
    if stopped_by:
        exit_for(stopped_by)

    # An earlier command may have evaluated on other rows, so the figures of a resumed run are not compared.
    change = "" if start else _held_out_changes(folder.metrics)
    log.info(f"Finished in {duration(time.monotonic() - began)}.{change}")
    describe_best(folder)


def _load_inputs(config: Config, objects: ScriptObjects, folder: RunFolder) -> Inputs:
    """Loads the inputs with the commits and the starting weights that the run began with, if it has begun."""
    return load_inputs(config, folder.revision, objects, teacher_revision=folder.teacher_revision, run=folder.path)


def _fetch_weights(inputs: Inputs, start: int) -> None:
    """Downloads the starting model's weights and the teacher's in the driver, where the user can see the progress."""
    config, model = inputs.config, inputs.model
    needs_them = not start or config.rl.kl_weight or config.model.lora
    if needs_them and not (model.is_local or model.weights or model.is_wholly_saved):
        log.info(f"Fetching the weights of {model.name}, unless they are in the cache")
        model.tensors()
    if inputs.teacher and not inputs.teacher.is_local:
        log.info(f"Fetching the weights of {inputs.teacher.name}, unless they are in the cache")
        with naming_the_teacher():
            inputs.teacher.tensors()


def _held_out_changes(rows: Sequence[Metrics]) -> str:
    """Says how the whole evaluation has changed from first to last, and how each of several held-out sets has."""
    evaluations = [row for row in rows if Metric.EVAL_PROMPTS in row]
    # A run that learns from a teacher alone may have no reward to measure.
    if all(row.get(Metric.EVAL_REWARD) is None for row in evaluations):
        return ""
    first, last = evaluations[0], evaluations[-1]
    lines = [f" Held-out {_change(first, last)}."]
    for name in separate_sets(last):
        lines.append(f"  {name}, {_change(figures_of_set(first, name), figures_of_set(last, name))}")
    return "\n".join(lines)


def _change(first: Metrics, last: Metrics) -> str:
    name = Metric.EVAL_ACCURACY if Metric.EVAL_ACCURACY in last else Metric.EVAL_REWARD
    return f"{name.removeprefix(EVAL_PREFIX)}: {figure(first.get(name), '.3f')} → {figure(last.get(name), '.3f')}"
