"""Describes a model's rotary position embedding (RoPE), and reads it from config.json."""

import math
from dataclasses import dataclass

from policy.base.errors import PacelineError
from policy.families.config_file import ConfigFile

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class LinearScaling:
    """Divides every frequency by one factor."""

    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Describes how Llama 3 stretches the low rotary frequencies to reach a longer context."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_context: int


@dataclass(frozen=True)
class YarnScaling:
    """Describes YaRN (Peng et al. 2023), which stretches the low frequencies and sharpens attention."""

    factor: float
    original_context: int
    fast_cycles: float
    """A frequency with more cycles than this in the original context is kept."""
    slow_cycles: float
    """A frequency with fewer cycles than this in the original context is divided by the whole factor."""
    truncate: bool
    """Whether the ramp between those two begins and ends at whole dimensions."""
    amplitude: float
    """Multiplies the cosines and the sines."""


@dataclass(frozen=True)
class Rope:
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    head_share: float = 1
    """RoPE treats this leading share of a head as if it were the whole head, and leaves the rest as it is."""
    frequency_share: float = 1
    """Only this share of the frequencies, the highest, rotate. The others are 0."""


def rope_section(config: ConfigFile) -> ConfigFile:
    """Returns RoPE's settings, for a model in which all layers have the same."""
    # transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling.
    section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    outer = {key: value for key, value in config.values.items() if key in ("rope_theta", "partial_rotary_factor")}
    return section.with_defaults(outer)


def read_rope(section: ConfigFile, context: int, may_be_partial: bool = False) -> Rope:
    """Returns the RoPE that these settings describe. `context` is the model's max_position_embeddings."""
    kind = section.values.get("rope_type", section.values.get("type", "default"))
    if kind not in ROPE_TYPES:
        raise PacelineError(
            f"model.name={section.name} scales RoPE by '{kind!s:.60}'; paceline implements only "
            f"{', '.join(ROPE_TYPES[1:])}. Use the model without RoPE scaling."
        )
    section = section.with_defaults({"original_max_position_embeddings": context})
    theta = section.number("rope_theta")
    share = section.number("partial_rotary_factor", default=1)
    if share > 1:
        raise section.bad_value("partial_rotary_factor", "at most 1")
    if kind == "proportional":
        return Rope(theta, LinearScaling(section.number("factor", default=1)), frequency_share=share)
    if not may_be_partial:
        section.require({"partial_rotary_factor": 1.0})
    if kind == "linear":
        return Rope(theta, LinearScaling(section.number("factor")), share)
    if kind == "llama3":
        return Rope(theta, _read_llama3(section), share)
    if kind == "yarn":
        return Rope(theta, _read_yarn(section, context), share)
    return Rope(theta, None, share)


def _read_llama3(section: ConfigFile) -> Llama3Scaling:
    return Llama3Scaling(
        factor=section.number("factor"),
        low_freq_factor=section.number("low_freq_factor"),
        high_freq_factor=section.number("high_freq_factor"),
        original_context=section.size("original_max_position_embeddings"),
    )


def _read_yarn(section: ConfigFile, context: int) -> YarnScaling:
    if section.number("rope_theta") <= 1:
        raise section.bad_value("rope_theta", "greater than 1")
    original_context = section.size("original_max_position_embeddings")
    factor = section.number("factor", default=context / original_context)

    def sharpening(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    amplitude = sharpening(1)
    if section.get("mscale") and section.get("mscale_all_dim"):
        amplitude = sharpening(section.number("mscale")) / sharpening(section.number("mscale_all_dim"))
    return YarnScaling(
        factor=factor,
        original_context=original_context,
        fast_cycles=section.number("beta_fast", default=32),
        slow_cycles=section.number("beta_slow", default=1),
        truncate=section.with_defaults({"truncate": True}).flag("truncate"),
        amplitude=section.number("attention_factor", default=amplitude),
    )
