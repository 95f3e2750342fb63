"""The `rollout` and `eval` settings: how answers are sampled, in training and in an evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from policy.base.config import MAX_COUNT, MAX_ENTRIES, MAX_EPISODES, MAX_FLOAT, MAX_TOKENS, Auto, Devices, Section
from rollout.config.values import Text

# vLLM silently raises a lower temperature to this, and the learner would not follow.
MIN_TEMPERATURE = 0.01


class RolloutConfig(Section):
    engine: Literal["auto", "jax", "vllm"] = "auto"
    """`auto` is vLLM on a TPU and the embedded JAX engine elsewhere."""
    max_new_tokens: int = Field(512, ge=1, le=MAX_TOKENS)
    """An answer is cut off at this length. So it is in evaluation, unless `eval.max_new_tokens` is set."""
    temperature: float = Field(1.0, ge=MIN_TEMPERATURE, le=MAX_FLOAT)
    """The sampling temperature in training, which always samples from the whole distribution."""
    stop_strings: list[Text] = Field([], max_length=MAX_ENTRIES)
    """An answer ends with the token that completes one of these."""
    tensor_parallel: Auto | Devices = "auto"
    """The number of devices of each sampler. `auto` is those of one chip, or in `fused` all of the learner's."""
    preferred_tensor_parallel: Devices | None = None
    """With `tensor_parallel=auto`, each sampler gets this many devices, or else the most below it that the hosts and
    the model allow. The MaxText importer sets it."""
    concurrent_episodes: Auto | Annotated[int, Field(gt=0, le=MAX_EPISODES)] = "auto"
    """How many answers a sampler decodes at once. `auto` is a whole step, up to 32 on a CPU, else 256 or what fits."""
    vllm_memory_fraction: float | None = Field(None, gt=0, le=1)
    """The fraction of device memory for vLLM's weights and KV cache. By default the plan chooses up to 0.9."""

    @field_validator("stop_strings", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [value]
        return value or []


class EvalConfig(Section):
    every: int = Field(0, ge=0, le=MAX_COUNT)
    """The number of steps between evaluations. 0 evaluates only before and after training."""
    prompts: int = Field(500, ge=0, le=MAX_COUNT)
    """How many of the first held-out rows to use, of each named set. 0 never evaluates."""
    max_new_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    """An answer is cut off at this length in evaluation. By default it is `rollout.max_new_tokens`."""
    samples: int = Field(1, ge=1, le=4096)
    """The number of answers to each prompt. With several, pass@k and the majority vote's accuracy are reported too."""
    temperature: float = Field(0.0, ge=0, le=MAX_FLOAT)
    """The sampling temperature in evaluation. 0 is greedy decoding."""
    top_k: int = Field(0, ge=0, le=2**31 - 1)
    """Sample among this many likeliest tokens; 0 is off."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if 0 < self.temperature < MIN_TEMPERATURE:
            raise ValueError(f"eval.temperature={self.temperature} is too low. Use 0, or {MIN_TEMPERATURE} and up.")
        if self.temperature == 0 and (self.top_k or self.top_p < 1 or self.samples > 1):
            raise ValueError(
                "eval.samples, eval.top_k and eval.top_p do nothing in greedy decoding. Set eval.temperature too."
            )
        return self
