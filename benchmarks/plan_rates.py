"""Measures this machine's rates, and prints them as JSON: `python -m benchmarks.plan_rates`.

The arrays have round sizes that belong to no model, and nothing here runs paceline's own programs.
"""

import json
import time
from collections.abc import Callable
from statistics import fmean, median

import jax
import jax.numpy as jnp
import numpy as np

SECONDS_FOR_EACH = 2.0
PAUSES, PAUSE_S = 3, 1.0
MATRIX_SIDE = 1024
HEADS, TOKENS, HEAD_SIZE = 16, 256, 64
LARGE_ELEMENTS = 1 << 26
"""An array of this many float32 numbers is far larger than the processor's caches."""


def measure() -> dict[str, float]:
    """Returns FLOPs or bytes a second, under the names of the fields of `Rates`."""
    matrix = jnp.ones((MATRIX_SIDE, MATRIX_SIDE))
    multiply = jax.jit(jnp.matmul)

    heads = jnp.ones((HEADS, TOKENS, HEAD_SIZE))
    attend = jax.jit(lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v)

    total, addition = jnp.zeros(LARGE_ELEMENTS), jnp.ones(LARGE_ELEMENTS)
    add = jax.jit(jnp.add, donate_argnums=0)

    def accumulate() -> jax.Array:
        nonlocal total
        total = add(total, addition)
        return total

    on_host = np.ones(LARGE_ELEMENTS, np.float32)
    return {
        "product_flops": 2 * MATRIX_SIDE**3 / _seconds(lambda: multiply(matrix, matrix)),
        "attention_flops": 4 * HEADS * TOKENS**2 * HEAD_SIZE / _seconds(lambda: attend(heads, heads, heads)),
        # The sum reads two arrays, and writes one.
        "memory": 3 * addition.nbytes / _seconds(accumulate),
        "host_copy": on_host.nbytes / _seconds(on_host.copy),
        "new_memory": on_host.nbytes / median(_seconds_for_new_memory() for _ in range(PAUSES)),
    }


def _seconds_for_new_memory() -> float:
    """The pause stands for sampling. Meanwhile, a virtual machine may give its free pages back to its host."""
    time.sleep(PAUSE_S)
    began = time.perf_counter()
    np.ones(LARGE_ELEMENTS, np.float32)
    return time.perf_counter() - began


def _seconds(work: Callable[[], object]) -> float:
    """Returns the mean time of a call, after one that compiles. Interruptions count, as they do in a step."""
    jax.block_until_ready(work())
    times: list[float] = []
    while sum(times) < SECONDS_FOR_EACH:
        began = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - began)
    return fmean(times)


if __name__ == "__main__":
    print(json.dumps(measure()))
