"""Defines the base class of every group of settings, and the `model` group."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

type Auto = Literal["auto"]
type Dtype = Literal["float32", "bfloat16"]

# Every number in the settings has an upper bound, far above what any run needs. These bounds are shared.
MAX_COUNT = 2**63 - 1
"""The bound on a count that costs nothing by itself, for which a user may give a huge number to mean all or never."""
MAX_FLOAT = 3e38
"""The bound on a number that takes part in float32 arithmetic, where a larger one would be infinite."""
MAX_TIME = 1e9
"""The bound on a number of seconds or minutes."""
MAX_TOKENS = 2**24
"""The bound on a number of tokens that one device must hold."""
MAX_EPISODES = 2**22
"""The bound on the number of episodes in one step."""
MAX_ENTRIES = 10_000
"""The bound on the length of a list."""
type Count = Annotated[int, Field(gt=0, le=MAX_COUNT)]
type Devices = Annotated[int, Field(gt=0, le=4096)]
"""A number of devices, hosts or actors."""


def unless_auto[T](value: T | Auto, default: T) -> T:
    """Returns the value, or `default` if the value is `auto`."""
    return default if value == "auto" else value


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


ALL_LINEAR = "all-linear"
"""This is PEFT's name for all of the layers' projections."""


@dataclass(frozen=True)
class Lora:
    rank: int
    alpha: float
    targets: tuple[str, ...] = (ALL_LINEAR,)

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


LORA_ALPHA = 32.0


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A Hugging Face hub id, or a folder in that format, which may be on `gs://`."""
    weights: str | None = None
    """Weights to start from in place of `model.name`'s: a Hugging Face folder, another run's `checkpoints/<step>`, or
    MaxText's Llama 3.1 checkpoint."""
    dtype: Auto | Dtype = "auto"
    """The precision of compute, sampling and the export. `auto` is bfloat16 on accelerators, float32 on a CPU."""
    lora_rank: int = Field(0, ge=0, le=1024)
    """Train LoRA adapters of this rank, and freeze the rest. 0 trains all weights."""
    lora_alpha: float = Field(LORA_ALPHA, gt=0, le=MAX_FLOAT)
    """An adapter's output is multiplied by `lora_alpha` ÷ `lora_rank`."""
    lora_targets: list[str] = Field([ALL_LINEAR], max_length=MAX_ENTRIES)
    """The projections that get an adapter, by PEFT's names, such as `q_proj,v_proj`. `all-linear` is all of them."""

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("lora_targets")
    @classmethod
    def _in_order(cls, targets: list[str]) -> list[str]:
        """Sorts the names, so that a resume does not take another order for a change."""
        if not targets or "" in targets:
            raise ValueError(f"model.lora_targets lacks a name. Write {ALL_LINEAR}, or names such as q_proj,v_proj.")
        return sorted(set(targets))

    @model_validator(mode="after")
    def _options_need_adapters(self) -> Self:
        if self.lora_targets != [ALL_LINEAR] and not self.lora_rank:
            raise ValueError("model.lora_targets does nothing without adapters. Set model.lora_rank too.")
        if self.lora_alpha != LORA_ALPHA and not self.lora_rank:
            raise ValueError("model.lora_alpha does nothing without adapters. Set model.lora_rank too.")
        return self

    @property
    def lora(self) -> Lora | None:
        return Lora(self.lora_rank, self.lora_alpha, tuple(self.lora_targets)) if self.lora_rank else None


def as_list(value: Any) -> Any:
    """Returns a list for a single number or for text with commas, and any other value as it is."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value
