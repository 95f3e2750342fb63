"""The real gradient, compiled by the TPU compiler with no TPU present. libtpu comes with the vLLM environment."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from learner.gradient import Program, accumulate
from learner.packing import Example, pack
from policy.architecture import Architecture
from policy.attention import choose_kernel, row_shape
from policy.parameters import parameters
from policy.sharding import make_mesh, sharding, stacked_shardings
from tests.tiny import random_groups


@pytest.mark.vllm
def test_the_gradient_compiles_for_v7x_with_splash_attention():
    arch = Architecture("qwen3", 2, 256, 4, 2, 128, 512, 1024, 4096, False, 1e-6, 1e6, None)
    mesh = make_mesh(topologies.get_topology_desc("tpu7x:2x2x1", "tpu").devices, tensor_parallel=2)
    shape, shardings = row_shape(choose_kernel(mesh, arch, "bfloat16"), 512, 300, 300), stacked_shardings(arch, mesh)
    weights = {
        p.key: jax.ShapeDtypeStruct(p.stacked_shape, jnp.float32, sharding=shardings[p.key]) for p in parameters(arch)
    }
    group = random_groups(0)[0]
    (batch,) = pack([Example(group, group.episodes[0], 1.0, 0)], shape, rows=4)
    batch = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(mesh, ["rows"], [4])), batch
    )

    program = Program(arch, mesh, "bfloat16", shape, temperature=1.0, kl_weight=0.0, remat=True)
    compiled = accumulate.lower(program, weights, weights, None, batch, 100).compile()
    text = compiled.as_text()
    assert "tpu_custom_call" in text and "splash_mha_dkv" in text and "all-gather" in text
    assert compiled.memory_analysis().alias_size_in_bytes > 0
