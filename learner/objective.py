"""Defines each algorithm as a row of settings for the one loss in `loss.py`. This module does not import JAX."""

from dataclasses import dataclass, replace
from typing import Literal

type Algorithm = Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo", "rloo"]
type Aggregation = Literal["token_mean", "sequence_mean", "fixed_length"]
type Baseline = Literal["mean", "leave_one_out"]
type Scaling = Literal["group", "batch", "none"]
type RatioLevel = Literal["token", "sequence", "product"]
type Clipping = Literal["surrogate", "weight"]


@dataclass(frozen=True)
class Objective:
    """The settings of the loss. `RLConfig` says what each one means."""

    aggregation: Aggregation = "token_mean"
    baseline: Baseline = "mean"
    advantage_scaling: Scaling = "group"
    ratio_level: RatioLevel = "token"
    clipping: Clipping = "surrogate"
    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float | None = None
    mask_cut_off: bool = False
    max_draws: int = 1
    kl_weight: float = 0.0
    kl_times_ratio: bool = False


# Shao et al. 2024, averaged over the step's tokens as TRL does by default.
GRPO = Objective()
PRESETS: dict[Algorithm, Objective] = {
    "grpo": GRPO,
    # Yu et al. 2025.
    "dapo": replace(GRPO, clip_high=0.28, mask_cut_off=True, max_draws=4),
    # Liu et al. 2025.
    "dr_grpo": replace(GRPO, aggregation="fixed_length", advantage_scaling="none"),
    # Zheng et al. 2025.
    "gspo": replace(GRPO, aggregation="sequence_mean", ratio_level="sequence", clip_low=3e-4, clip_high=4e-4),
    # MiniMax 2025. The weight may lie between 0 and 5.
    "cispo": replace(GRPO, clipping="weight", clip_low=1.0, clip_high=4.0),
    # Ahmadian et al. 2024.
    "rloo": replace(
        GRPO, aggregation="sequence_mean", baseline="leave_one_out", advantage_scaling="none", ratio_level="product"
    ),
}
