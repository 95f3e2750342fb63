"""Applies the rotary position embedding, RoPE (Su et al. 2021), to queries and keys."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from policy.families.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling
from policy.layer import Heads

type Rotation = tuple[jax.Array, jax.Array]


def rotation(rope: Rope, head_size: int, positions: Int[Array, "rows tokens"]) -> Rotation:
    """Returns the cosines and sines by which RoPE rotates the queries and keys at these positions."""
    angles = positions[..., None, None].astype(jnp.float32) * _frequencies(rope, int(head_size * rope.head_share))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    if isinstance(rope.scaling, YarnScaling):
        cos, sin = cos * rope.scaling.amplitude, sin * rope.scaling.amplitude
    # XLA would otherwise compute both again for every head of every layer that is not scanned.
    return jax.lax.optimization_barrier((cos, sin))


def rotate(x: Heads, by: Rotation, factor: jax.Array | float | None = None) -> Heads:
    """Rotates as much of each head as `by` covers. It multiplies by `factor` before it rounds the result."""
    cos, sin = by
    wide = x.astype(jnp.float32)
    if factor is not None:
        wide *= factor
    half = cos.shape[-1]
    first, second, *rest = jnp.split(wide, [half] if 2 * half == x.shape[-1] else [half, 2 * half], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, *rest], axis=-1).astype(x.dtype)


def _frequencies(rope: Rope, size: int) -> np.ndarray:
    # The frequencies are rounded to float32 as in transformers, because at long positions their last bit matters.
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    wavelengths = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    frequency = 1 / wavelengths
    frequency[int(rope.frequency_share * len(frequency)) :] = 0
    match rope.scaling:
        case LinearScaling(factor):
            return frequency / factor
        case Llama3Scaling(factor, low, high, original_context):
            cycles = original_context / (2 * np.pi / frequency)
            kept = np.clip((cycles - low) / (high - low), 0, 1)
            return (1 - kept) * frequency / factor + kept * frequency
        case YarnScaling() as yarn:
            kept = 1 - _yarn_ramp(yarn, rope.theta, size)
            return 1 / (yarn.factor * wavelengths) * (1 - kept) + frequency * kept
    return frequency


def _yarn_ramp(yarn: YarnScaling, theta: float, size: int) -> np.ndarray:
    """Returns how far each frequency is stretched, from 0 for the highest to 1 for the lowest."""

    def index_with(cycles: float) -> float:
        """Returns the index of the frequency that has so many cycles in the original context."""
        return size * math.log(yarn.original_context / (2 * math.pi * cycles)) / (2 * math.log(theta))

    start, end = index_with(yarn.fast_cycles), index_with(yarn.slow_cycles)
    if yarn.truncate:
        start, end = math.floor(start), math.ceil(end)
    start, end = max(start, 0), min(end, size - 1)
    # A ramp of no length is a step.
    length = end - start or 0.001
    return np.clip((np.arange(size // 2, dtype=np.float32) - start) / length, 0, 1)
