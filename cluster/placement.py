"""Gives an actor its chips: the claim that it makes on Ray, and the devices that it then opens."""

import os
import sys
from typing import TYPE_CHECKING, Any

from cluster.chips import Chip
from policy.errors import PacelineError

if TYPE_CHECKING:
    import jax

JAX_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}


def claim(chip: Chip, chips: int) -> dict[str, Any]:
    """An actor's options. None claims a CPU, so that a run fits a laptop with fewer cores than actors."""
    by_platform: dict[str, dict[str, Any]] = {
        "cpu": {},
        "gpu": {"num_gpus": chips},
        "tpu": {"resources": {"TPU": chips}},
    }
    return {"num_cpus": 0} | by_platform[chip.platform]


def open_devices(chip: Chip, chips: int) -> "list[jax.Device]":
    """Starts JAX in an actor. It fails where JAX would fall back to the CPU."""
    os.environ["JAX_PLATFORMS"] = JAX_PLATFORMS[chip.platform]
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")
    import jax

    jax.config.update("jax_platforms", JAX_PLATFORMS[chip.platform])
    if chip.platform == "cpu":
        jax.config.update("jax_num_cpu_devices", chips)
    try:
        devices = jax.local_devices(backend=chip.platform)
    except RuntimeError as error:
        extra = "tpu" if chip.platform == "tpu" else "cuda"
        raise PacelineError(
            f"An actor was given {chips} {chip.name} chips, but JAX cannot open them: {error} "
            f"Check that the {extra} extra is installed and that no other process holds the chips."
        ) from None
    if len(devices) < chips * chip.devices:
        raise PacelineError(
            f"An actor was given {chips} {chip.name} chips, but JAX sees {len(devices)} of their "
            f"{chips * chip.devices} devices. Check cluster.accelerator."
        )
    return devices[: chips * chip.devices]


def keep_off_accelerators() -> None:
    """For a process that runs users' code. Two processes cannot share a TPU chip, and the first would keep it."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    # JAX reads the variable once, on import.
    if jax := sys.modules.get("jax"):
        jax.config.update("jax_platforms", "cpu")
