"""`paceline manifests` turns settings and flags into the YAML of a Kubernetes job."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from cluster.config import WAIT_MINUTES
from cluster.manifests.job import EnvironmentPods, Job, environment_pods, worker_groups
from cluster.manifests.options import Options, object_name
from cluster.manifests.render import render
from cluster.plan.description import idle_devices
from cluster.plan.environments import count_environments, environment_needs, episodes_of_each
from cluster.plan.growth import sampler_counts
from cluster.plan.hardware import Hardware, declared_hardware
from cluster.plan.layout import Layout, lay_out_without_model
from cluster.plan.needs import HostNeeds, unknown_needs
from cluster.plan.remedy import checked_plan
from cluster.plan.workload import most_open_episodes
from learner.config import CheckpointConfig
from paceline.deploy.bundle import Bundle
from paceline.deploy.reminders import remind
from paceline.driver.planning import paper_workload
from paceline.settings.config import Config
from policy.base.config import unless_auto
from policy.base.errors import PacelineError, Unreachable
from policy.base.storage import bucket_of, is_remote

log = logging.getLogger("paceline")

FLEX_WAIT_MINUTES = 24 * 60.0
CHECKPOINT_MINUTES = 10.0


def make_manifests(config: Config, options: Options, includes: Sequence[str], requirements: str | None) -> str:
    """Returns the YAML, once the job has passed the checks that this machine can make."""
    if config.cluster.accelerator in ("auto", "cpu", "gpu"):
        raise PacelineError(
            f"Manifests are for TPUs, and cluster.accelerator={config.cluster.accelerator}. Add, for instance, "
            "cluster.accelerator=tpu7x cluster.topology=2x2x1."
        )
    hardware = declared_hardware(config.cluster)
    layout, needs = _layout_and_needs(config, hardware, options)
    if idle := idle_devices(hardware, layout):
        log.warning(f"{idle}. You pay for them too: `paceline plan` shows which role runs on which host.")
    scales_to = sampler_counts(hardware, config.cluster, layout)[-1]
    workers = tuple(worker_groups(hardware, layout, needs, options, scales_to))
    name = f"{config.run_name}-doctor" if options.doctor else config.run_name
    job = Job(object_name(name), options, workers, environments=_environment_pods(config, options))
    if options.kind == "kueue":
        if not (options.queue or options.capacity == "flex-queued"):
            log.warning(f"A job goes through this queue only with --queue {job.queue}.")
        return render(job)

    # Flex-start nodes can take hours to come. Behind a queue, the job starts only once they have.
    flex = any(group.capacity == "flex" for group in workers)
    wait = unless_auto(config.cluster.wait_minutes, FLEX_WAIT_MINUTES if flex else WAIT_MINUTES)
    cluster = config.cluster.model_copy(update={"wait_minutes": wait})
    output_dir = _lasting_output(config, options)
    checkpoint = _timed_checkpoints(config.checkpoint, options)
    config = config.model_copy(update={"output_dir": output_dir, "cluster": cluster, "checkpoint": checkpoint})
    bundle = Bundle(config, options, includes, requirements)
    job = replace(job, wait_minutes=wait, output_dir=output_dir, files=bundle.files, requirements=bundle.requirements)
    text = render(job)
    # This is imported late, so that a missing flag is reported before seconds of imports.
    from paceline.deploy.preflight import check_job

    check_job(bundle, options)
    remind(job, config)
    return text


def _layout_and_needs(config: Config, hardware: Hardware, options: Options) -> tuple[Layout, Sequence[HostNeeds]]:
    """Plans the job. If the model or the teacher cannot be reached from here, the pods are sized by their hosts."""
    try:
        for name in (config.model.name, config.teacher.name):
            if name and options.out_of_sight(name):
                raise Unreachable(f"{name} is on the --volume.")
        plan = checked_plan(paper_workload(config), hardware)
    except Unreachable as error:
        log.warning(f"Whether the job fits is unchecked, and its pods are sized by their hosts. {error}")
        layout = lay_out_without_model(
            hardware, config.cluster, config.learner.tensor_parallel, config.rollout, bool(config.teacher.name)
        )
        kinds = map(hardware.slice_of_host, range(layout.hosts))
        return layout, [unknown_needs(kind.machine) for kind in kinds if kind and kind.machine]
    return plan.layout, plan.needs


def _environment_pods(config: Config, options: Options) -> EnvironmentPods | None:
    if not config.has_environments:
        if flags := options.environment_flags:
            raise PacelineError(f"{flags[0]} is for a run with env.tools, env.factory or unit_tests. Leave it out.")
        return None
    open_episodes = most_open_episodes(config.env, config.rl, config.rl.group_size)
    count = count_environments(config.cluster, open_episodes, "tpu")
    return environment_pods(count, environment_needs(episodes_of_each(config.env, open_episodes, count)), options)


def _lasting_output(config: Config, options: Options) -> str:
    """Returns `output_dir`, and refuses one that would not outlast the pod."""
    given = config.output_dir or os.environ.get("PACELINE_OUTPUT_DIR") or ""
    if is_remote(given):
        bucket_of("output_dir", given)
    elif not options.on_volume(given):
        fault = f"output_dir={given} would die with the pod" if given else "output_dir is not set"
        raise PacelineError(
            f"{fault}. Add output_dir=gs://my-bucket/runs, or mount a claim with --volume my-claim:/mnt/data and add "
            "output_dir=/mnt/data/runs."
        )
    return given


def _timed_checkpoints(checkpoint: CheckpointConfig, options: Options) -> CheckpointConfig:
    """Turns on timed checkpoints for a job that may end abruptly, unless the user has set `every_minutes`."""
    if options.may_end_abruptly and "every_minutes" not in checkpoint.model_fields_set:
        return checkpoint.model_copy(update={"every_minutes": CHECKPOINT_MINUTES})
    return checkpoint
