"""Compiles the learner's real programs for a plan's chips, to measure their memory. It needs libtpu, but no TPU."""

import importlib.util
import multiprocessing
import os
import tempfile
from dataclasses import dataclass

from pebble import ProcessExpired, ProcessPool

from cluster.chips import CHIP_BOUNDS
from cluster.plan.memory import ADAM_MOMENTS
from cluster.plan.planner import Plan
from cluster.plan.workload import Workload
from learner.config import OptimizerConfig
from policy.base.environment import keep_off_accelerators
from policy.base.errors import PacelineError

QUOTED_CHARACTERS = 400


@dataclass(frozen=True)
class Compiled:
    peaks: dict[str, int]
    """The most bytes on one device while each program runs. This includes arrays that the program does not take."""
    splash: bool
    """Whether the gradient's program uses splash attention."""

    @property
    def peak(self) -> int:
        return max(self.peaks.values())


def check_compiler(plan: Plan) -> None:
    if plan.chip.platform != "tpu":
        raise PacelineError(f"--compile is for TPUs, and the accelerator is {plan.chip.name}. Leave it out.")
    if not importlib.util.find_spec("libtpu"):
        raise PacelineError("--compile needs libtpu, which exists for Linux on x86. Run pip install '.[compile]'.")


def compile_step(workload: Workload, plan: Plan, optimizer: OptimizerConfig) -> Compiled:
    """Compiles in a process of its own, because the compiler aborts on a program that it cannot handle."""
    with tempfile.TemporaryDirectory() as logs, ProcessPool(1, context=multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.schedule(_compile, [workload, plan, optimizer, logs]).result()
        except ProcessExpired as error:
            raise PacelineError(
                f"The TPU compiler crashed (exit code {error.exitcode}), as it would on the chips. Try another "
                "learner.micro_batch_tokens or learner.tensor_parallel."
            ) from None
        finally:
            pool.stop()


def _compile(workload: Workload, plan: Plan, optimizer: OptimizerConfig, logs: str) -> Compiled:
    keep_off_accelerators()
    # With these, libtpu asks no metadata server, and takes no lock from a run on this machine.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1", TPU_LOG_DIR=logs)
    os.environ.update(TPU_ACCELERATOR_TYPE="tpu7x-8", TPU_WORKER_HOSTNAMES="localhost")
    # A cached program would have to be loaded, which takes a real device.
    os.environ.update(ENABLE_RUNTIME_UPTIME_TELEMETRY="0", JAX_ENABLE_COMPILATION_CACHE="false")
    import jax
    from jax.experimental import topologies

    from learner.gradient import Program
    from learner.programs import Programs
    from policy.attention import choose_kernel, row_shape
    from policy.sharding import make_mesh

    assert plan.hardware.slice
    part = plan.hardware.slice.parts()[len(plan.layout.learner)]
    bounds = CHIP_BOUNDS[len(plan.layout.learner[0].chips)]
    shape = part.topology if part.hosts > 1 else "x".join(map(str, bounds[: plan.chip.axes]))
    described = topologies.get_topology_desc(f"{plan.chip.name}:{shape}", "tpu", chips_per_host_bounds=bounds)
    mesh = make_mesh(described.devices, workload.learner.tensor_parallel, workload.learner.expert_parallel)

    arch = workload.arch
    lora = workload.model.lora
    longest = workload.longest_episode
    kernel = choose_kernel(mesh, arch, plan.dtype)
    row = row_shape(kernel, plan.sizes.micro_batch_tokens, longest, longest, workload.longest_group)
    temperature = workload.rollout.temperature
    replays = workload.learner.replay_routing and arch.experts is not None
    program = Program(
        arch,
        mesh,
        plan.dtype,
        row,
        temperature,
        workload.rl.objective,
        plan.sizes.remat,
        lora,
        replays,
        has_teacher=bool(workload.teacher),
    )
    programs = Programs(arch, mesh, plan.dtype, optimizer, lora)
    try:
        gradient = programs.lower_gradient(program).compile()
        update = programs.lower_update().compile()
        snapshot = programs.lower_snapshot().compile()
    except jax.errors.JaxRuntimeError as error:
        raise PacelineError(
            f"The TPU compiler refuses the step: {' '.join(str(error).split())[:QUOTED_CHARACTERS]} "
            "Lower learner.micro_batch_tokens, or give the learner more chips."
        ) from None

    def peak(compiled: jax.stages.Compiled) -> int:
        return compiled.memory_analysis().peak_memory_in_bytes  # type: ignore[union-attr]

    own = plan.sizes.learner_device
    peaks = {
        "gradient": peak(gradient) + own.optimizer,
        "update": peak(update) + own.reference,
        "snapshot": peak(snapshot) + own.optimizer + (0 if lora else own.reference),
    }
    # A sampler on the same devices adds its weights and KV cache. The learner's weights are as large as one moment.
    sampler_weights = own.weights - own.optimizer // ADAM_MOMENTS
    beside = sampler_weights + own.kv_cache
    # No program takes the versions that are kept for the gap check.
    beside += own.earlier_versions
    return Compiled({name: size + beside for name, size in peaks.items()}, "splash_mha" in (gradient.as_text() or ""))
