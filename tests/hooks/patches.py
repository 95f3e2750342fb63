"""Changes to a sampler's process: what vLLM needs to run on a CPU, and ways to sabotage a weight swap."""

import gc
import importlib
import os
import signal
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from rollout.engines.vllm.start import prepare_for_vllm

# A test imports this folder as a package. An actor has the folder itself on its path.
kernel_stand_ins = importlib.import_module(__name__.replace("patches", "kernel_stand_ins"))

VLLM_BYTES = 4 << 20
"""The memory that vLLM is told of. A small figure keeps its KV cache small, and so the tests quick."""
WRONG_FROM = None
"""The position from which the stand-in for vLLM's attention is sabotaged."""


@cache
def vllm_on_cpu():
    """The scheduler, prefix cache, runner, models, sharding, sampler and update hooks all stay real."""
    os.environ["SKIP_JAX_PRECOMPILE"] = "1"
    # For a test's own process. An actor has imported vLLM by now, with the help of tpu_platform.py.
    sys.modules.setdefault("libtpu", ModuleType("libtpu"))
    prepare_for_vllm()
    # First, since later imports bind these: XLA's CPU backend refuses the TPU's compiler options.
    from tpu_inference.models.common import compiler_options

    for name in ("get_step_fn_compiler_options", "get_sampling_compiler_options"):
        setattr(compiler_options, name, dict)

    from vllm.model_executor.models import registry

    # vLLM inspects each model class in a new process, which spends 25 s on importing vLLM again.
    registry._run_in_subprocess = lambda inspect: inspect()

    from tpu_inference import utils

    # A CPU device has no memory statistics.
    utils.hbm_usage_bytes = lambda devices: [(0, VLLM_BYTES // len(devices))] * len(devices)

    # On a CPU a device array can alias the runner's input buffer, which it refills while the step is queued.
    device_put = utils.general_device_put

    def device_put_a_copy(tree, *arguments, **options):
        tree = jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, np.ndarray) else leaf, tree)
        return device_put(tree, *arguments, **options)

    utils.general_device_put = device_put_a_copy

    from tpu_inference.kernels.gdn.v3 import wrapper as deltanet
    from tpu_inference.kernels.sparse_core import dense_gather_reduce
    from tpu_inference.layers.common import attention_interface, fused_moe_gmm

    attention_interface.ragged_paged_attention = attention_interface.ragged_paged_attention_hd64 = _attention
    fused_moe_gmm.gmm_v2 = kernel_stand_ins.grouped_product
    deltanet.fused_conv1d_gdn = kernel_stand_ins.convolution_and_delta_rule
    # A CPU has no SparseCore. tpu-inference then adds up the experts' outputs in plain JAX, as it does on a v5e.
    dense_gather_reduce.is_compatible = lambda *arguments: False

    # vLLM collects garbage while it starts, and would go through everything that has been imported.
    gc.freeze()


def _attention(*arguments, **options):
    return kernel_stand_ins.ragged_attention(*arguments, **options, wrong_from=WRONG_FROM)


def jax_keeps_old_weights():
    from rollout.engines.embedded.engine import JaxEngine

    load = JaxEngine.load_weights
    JaxEngine.load_weights = lambda engine, snapshot: None if snapshot.version else load(engine, snapshot)


def vllm_keeps_old_weights():
    """The runner's state changes, but not the leaves that it executes."""
    from tpu_inference.worker.tpu_worker import TPUWorker

    refresh, first = TPUWorker.refresh_model_state_leaves, []

    def refresh_once(worker):
        refresh(worker)
        first.append(worker.model_runner.state_leaves)
        worker.model_runner.state_leaves = first[0]

    TPUWorker.refresh_model_state_leaves = refresh_once


def wrong_layout(first_version=0):
    """Reverses the rows of the output head, which no checksum sees."""
    from policy.transfer.assembly import HostSnapshot

    tensor = HostSnapshot.tensor

    def reversed_head(snapshot, name, sharding):
        value = tensor(snapshot, name, sharding)
        is_wrong = name == "lm_head.weight" and snapshot.version >= first_version
        return jax.device_put(value[::-1], sharding) if is_wrong else value

    HostSnapshot.tensor = reversed_head


def wrong_layout_from_step_five():
    wrong_layout(first_version=4)


def jax_attends_wrongly_past_600():
    from rollout.engines.embedded import kv_cache

    attend = kv_cache._attend

    def attend_wrongly(q, places, at, *arguments):
        out = attend(q, places, at, *arguments)
        return jnp.where((places.prompt_length + at >= 600)[:, None, None, None], -5 * out, out)

    kv_cache._attend = attend_wrongly


def vllm_attends_wrongly_past_600():
    global WRONG_FROM
    WRONG_FROM = 600


def first_sampler_dies():
    """At version 2, with answers open."""
    from rollout.sampler import Sampler

    step, death = Sampler.step, Path(os.environ["TEST_NOTES"], "death")

    def step_or_die(sampler):
        if sampler.version == 2 and not death.exists():
            death.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return step(sampler)

    Sampler.step = step_or_die
