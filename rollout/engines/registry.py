"""The engines, by their names in `rollout.engine`. Importing this module imports neither JAX nor vLLM.

To add an engine, give it a folder beside `embedded/` and `vllm/`, with three files:

- `engine.py` implements `Engine`, from `interface.py`.
- `limits.py` implements `EngineLimits`, from `limits.py`.
- `start.py` makes the engine, and imports `engine.py` only then.

Then add a row to `ENGINES`, and add its name to the choices of `rollout.engine` in `rollout/config/sampling.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollout.engines.embedded.limits import EmbeddedLimits
from rollout.engines.embedded.start import make_embedded_engine
from rollout.engines.limits import EngineLimits
from rollout.engines.vllm.limits import VllmLimits
from rollout.engines.vllm.start import make_vllm_engine, prepare_for_vllm
from rollout.setup import SamplerSetup

if TYPE_CHECKING:
    import jax

    from rollout.engines.interface import Engine


@dataclass(frozen=True)
class EngineKind:
    limits: EngineLimits
    make: "Callable[[SamplerSetup, Sequence[jax.Device]], Engine]"
    prepare: Callable[[], None] | None = None
    """What the sampler's process must call before it imports JAX."""
    default_on: tuple[str, ...] = ()
    """The platforms on which `rollout.engine=auto` means this engine."""


ENGINES = {
    "jax": EngineKind(EmbeddedLimits(), make_embedded_engine, default_on=("cpu", "gpu")),
    "vllm": EngineKind(VllmLimits(), make_vllm_engine, prepare=prepare_for_vllm, default_on=("tpu",)),
}
FALLBACK_ENGINE = "jax"
"""This engine loads every model on every platform, so the planner suggests it where the default one cannot."""


def default_engine(platform: str) -> str:
    """Returns the name of the engine that `rollout.engine=auto` means on this platform."""
    return next(name for name, kind in ENGINES.items() if platform in kind.default_on)


def engine_limits(name: str) -> EngineLimits:
    return ENGINES[name].limits


def prepare_process(setup: SamplerSetup) -> None:
    """Does what the engine needs done before its process imports JAX."""
    if prepare := ENGINES[setup.engine].prepare:
        prepare()


def make_engine(setup: SamplerSetup, devices: "Sequence[jax.Device]") -> "Engine":
    return ENGINES[setup.engine].make(setup, devices)
