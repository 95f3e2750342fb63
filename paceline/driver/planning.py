"""Makes the plan for a run's settings: either on paper, with no data and no cluster, or for the nodes that Ray has."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import psutil

from cluster.chips import counted
from cluster.hosts.connect import on_kubernetes
from cluster.hosts.object_store import check_object_store
from cluster.nodes import Node, most_environments
from cluster.plan.environments import ACTOR_BYTES
from cluster.plan.hardware import Hardware, check_available, declared_hardware, find_hardware
from cluster.plan.planner import Plan, check_fit, gib, make_plan
from cluster.plan.remedy import checked_plan
from cluster.plan.search import faster_layouts
from cluster.plan.speed_description import about
from cluster.plan.timing.step import step_time
from cluster.plan.workload import Workload
from paceline.settings.config import Config
from policy.base.errors import PacelineError
from policy.families.architecture import Architecture
from policy.files.source import find_architecture
from policy.files.teacher import find_teachers_architecture
from policy.parameters import check_lora_targets
from rollout.engines.registry import engine_limits

log = logging.getLogger("paceline")

WARNED_SPEEDUP = 2
"""A run warns if another layout is at least this many times as fast as its own."""


def workload_for(
    config: Config, arch: Architecture, longest_prompt: int, teacher: Architecture | None = None
) -> Workload:
    env = config.env if config.has_environments else None
    sections = config.model, config.cluster, config.rl, config.learner, config.rollout
    return Workload(
        arch,
        longest_prompt,
        *sections,
        env=env,
        teacher=teacher,
        eval_new_tokens=config.eval.max_new_tokens if config.evaluates else None,
    )


def paper_workload(config: Config) -> Workload:
    """Returns the workload with the longest prompt that the settings allow. It reads no data."""
    arch = find_architecture(config.model.name)
    check_lora_targets(arch, config.model.lora)
    setting, most = config.longest_answer()
    if most >= arch.context:
        raise PacelineError(f"{setting}={most} fills the model's context of {arch.context}. Lower it.")
    longest_prompt = min(config.data.max_prompt_tokens, arch.context - most)
    if not config.teacher.name:
        return workload_for(config, arch, longest_prompt)
    teacher, answer = find_teachers_architecture(config.teacher.name), config.rollout.max_new_tokens
    if answer >= teacher.context:
        raise PacelineError(
            f"rollout.max_new_tokens={answer} fills the teacher's context of {teacher.context}. Lower it."
        )
    return workload_for(config, arch, min(longest_prompt, teacher.context - answer), teacher)


def paper_hardware(config: Config) -> Hardware:
    return _on_this_machine(declared_hardware(config.cluster))


def plan_for_nodes(workload: Workload, nodes: Sequence[Node], private: bool, grows: bool = False) -> Plan:
    """Returns a plan that fits the cluster, or raises with a change that would.

    `private` says that the cluster is this machine and was started for this run. `grows` says that it autoscales.
    """
    plan = plan_for_chips(workload, nodes, private, grows)
    check_object_store(plan, nodes, strict=workload.cluster.check_memory)
    return plan


def plan_for_chips(workload: Workload, nodes: Sequence[Node], private: bool, grows: bool) -> Plan:
    """Does what `plan_for_nodes` does, but does not check the object store."""
    hardware = find_hardware(workload.cluster, nodes)
    plan = checked_plan(workload, _on_this_machine(hardware) if private else hardware)
    try:
        check_available(hardware, plan.layout.sampler_hosts, nodes, not private and _may_join(workload, grows))
    except PacelineError as error:
        if not plan.layout.teacher_hosts:
            raise
        raise PacelineError(
            f"{error} One of the samplers' hosts is for the teacher, unless cluster.learner_chips or "
            "cluster.learner_hosts leaves it room in the learner's slice."
        ) from None
    _check_environment_pods(plan, nodes)
    engine_limits(plan.engine).check_installed()
    return plan


def warn_if_slow(workload: Workload, plan: Plan) -> None:
    """Warns if another layout of the same chips is far faster by estimate."""
    time = step_time(workload, plan)
    if time and (faster := faster_layouts(workload, plan.hardware, time.seconds / WARNED_SPEEDUP)):
        log.warning(
            f"By estimate a step takes {about(time.seconds)} in this layout, if every answer runs to "
            f"rollout.max_new_tokens. On the same chips it would take {about(faster[0].step_seconds)} with: "
            f"{' '.join(faster[0].settings)}"
        )


def rescaled(workload: Workload, old: Plan, nodes: Sequence[Node], grows: bool) -> Plan:
    """Returns a live run's plan with other numbers of actors. It refuses those that could never come."""
    if not workload.env and workload.cluster.environments != "auto":
        raise PacelineError("This run has no environments, since it has no env.tools, env.factory or unit_tests.")
    if workload.rollout.preferred_tensor_parallel:
        # The running samplers keep their size, even if more of them would fit at a smaller one.
        workload = workload.changed({"rollout.tensor_parallel": old.layout.sampler_devices})
    plan = make_plan(workload, old.hardware)
    _check_environment_pods(plan, nodes)
    has_more_samplers = len(plan.layout.samplers) > len(old.layout.samplers)
    if has_more_samplers or plan.scorers > old.scorers or plan.environments > old.environments:
        check_available(plan.hardware, plan.layout.sampler_hosts, nodes, _may_join(workload, grows))
        if workload.cluster.check_memory:
            check_fit(workload, plan)
            needed = sum(host.memory for host in plan.needs) + plan.environments * ACTOR_BYTES
            held = sum(node["Resources"].get(kind, 0) for node in nodes for kind in ("memory", "object_store_memory"))
            if plan.chip.platform == "cpu" and not grows and needed > held:
                raise PacelineError(
                    f"So many processes need about {gib(needed)} of memory, and Ray has {gib(held)}. Ask for fewer."
                )
    return plan


def _check_environment_pods(plan: Plan, nodes: Sequence[Node]) -> None:
    most = most_environments(nodes)
    if most and plan.environments > most:
        raise PacelineError(
            f"{plan.environments} environments need a pod each, and this cluster can have {counted(most, 'such pod')}. "
            f"Use cluster.environments={most}, or make the manifests again with more cluster.environments."
        )


def _may_join(workload: Workload, grows: bool) -> bool:
    """Returns whether more hosts may still join the cluster, so that it is worth waiting for them."""
    return grows or on_kubernetes() or workload.cluster.wait_minutes != "auto"


def _on_this_machine(hardware: Hardware) -> Hardware:
    return replace(hardware, host_bytes=psutil.virtual_memory().total)
