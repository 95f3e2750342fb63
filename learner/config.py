"""Declares the `rl`, `optimizer`, `learner`, `teacher` and `checkpoint` settings."""

from dataclasses import fields, replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from learner.objective import PRESETS, Aggregation, Algorithm, Baseline, Clipping, Objective, RatioLevel, Scaling
from policy.base.config import MAX_COUNT, MAX_EPISODES, MAX_FLOAT, MAX_TIME, MAX_TOKENS, Auto, Devices, Section

TEACHER_WEIGHT = 1.0


class RLConfig(Section):
    algorithm: Algorithm = "grpo"
    """The preset that decides each `auto` in this group."""
    prompts_per_step: int = Field(8, ge=1, le=1_000_000)
    """The number of prompts in a step, which learns from `prompts_per_step` × `group_size` answers."""
    group_size: int = Field(8, ge=1, le=100_000)
    """The number of answers that are sampled for each prompt. It may be 1 only with a teacher."""
    max_lag: int = Field(0, ge=0, le=1_000_000)
    """How many versions old an episode may be. 0 is on-policy; 1 overlaps sampling with learning."""
    kl_weight: float = Field(0.0, ge=0, le=MAX_FLOAT)
    """The weight of the KL penalty against the starting model. At 0 no reference model is loaded."""
    max_policy_gap: float = Field(0.1, gt=0, le=MAX_FLOAT)
    """The run stops if the sampler's and the learner's logprobs differ by more, on average, for the same weights."""
    passes: int = Field(1, ge=1, le=100_000)
    """How many times a step learns from its episodes."""
    mini_batches: int = Field(1, ge=1, le=1_000_000)
    """Each pass is split into this many updates. A prompt's answers always stay together."""
    aggregation: Auto | Aggregation = "auto"
    """The loss is the mean over tokens, the mean of episodes' means, or sum ÷ (episodes × `rollout.max_new_tokens`)."""
    baseline: Auto | Baseline = "auto"
    """What is subtracted from a reward: the mean of its group, or the mean of the others in its group."""
    advantage_scaling: Auto | Scaling = "auto"
    """Whose standard deviation divides an advantage: its group's, the whole step's, or none."""
    ratio_level: Auto | RatioLevel = "auto"
    """The ratio π / π_old is each token's own, or the geometric mean or the product of those in the episode."""
    clipping: Auto | Clipping = "auto"
    """With `surrogate`, as in PPO, a clipped token has no gradient. With `weight`, its gradient is only limited."""
    clip_low: Auto | Annotated[float, Field(ge=0, le=1)] = "auto"
    """The ratio is clipped at 1 minus this."""
    clip_high: Auto | Annotated[float, Field(ge=0, le=MAX_FLOAT)] = "auto"
    """The ratio is clipped at 1 plus this."""
    dual_clip: float | None = Field(None, gt=1, le=MAX_FLOAT)
    """A token with a negative advantage has no gradient once its ratio is above this. It is verl's `clip_ratio_c`."""
    mask_cut_off: Auto | bool = "auto"
    """Leave answers that reached `rollout.max_new_tokens` out of the loss. They still count in the baseline."""
    max_draws: Auto | Annotated[int, Field(gt=0, le=1_000_000)] = "auto"
    """Dynamic sampling: a prompt whose rewards are all equal is replaced by another, up to this many tries in all."""
    kl_times_ratio: bool = False
    """Multiply the KL term by each token's ratio, which makes its gradient that of KL(π ‖ reference)."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.prompts_per_step * self.group_size > MAX_EPISODES:
            raise ValueError(
                f"rl.prompts_per_step={self.prompts_per_step} times rl.group_size={self.group_size} is over the "
                f"{MAX_EPISODES:,} answers that a step can hold. Lower one of them."
            )
        if self.prompts_per_step % self.mini_batches:
            raise ValueError(
                f"rl.mini_batches={self.mini_batches} does not divide rl.prompts_per_step={self.prompts_per_step}. "
                "Change one of them."
            )
        if self.kl_times_ratio and not self.kl_weight:
            raise ValueError("rl.kl_times_ratio does nothing without a KL term. Set rl.kl_weight too.")
        if self.dual_clip and self.objective.clipping == "weight":
            raise ValueError("rl.dual_clip is for rl.clipping=surrogate. With weight, rl.clip_high caps every ratio.")
        return self

    @property
    def objective(self) -> Objective:
        """The preset of `algorithm`, with every setting that is not `auto` laid over it."""
        given = {part.name: getattr(self, part.name) for part in fields(Objective)}
        return replace(PRESETS[self.algorithm], **{name: value for name, value in given.items() if value != "auto"})


class OptimizerConfig(Section):
    learning_rate: float = Field(1e-6, ge=0, le=MAX_FLOAT)
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate's course after the warm-up. `linear` and `cosine` fall towards 0 at the end of the run."""
    warmup_steps: float = Field(0, ge=0, le=MAX_COUNT)
    """The learning rate rises linearly to its peak over this many steps. A value below 1 is a share of the run."""
    max_grad_norm: float = Field(1.0, ge=0, le=MAX_FLOAT)
    """A larger gradient is scaled down to this global norm. 0 switches clipping off."""
    weight_decay: float = Field(0.0, ge=0, le=MAX_FLOAT)
    """AdamW's weight decay. It applies to all weights but norms and biases."""
    decay_all: bool = False
    """Decay norms and biases too."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay rate of AdamW's running mean of gradients."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """The decay rate of AdamW's running mean of squared gradients."""
    epsilon: float = Field(1e-8, gt=0, le=MAX_FLOAT)
    """The small number that AdamW adds to its denominator."""


class LearnerConfig(Section):
    micro_batch_tokens: Auto | Annotated[int, Field(gt=0, le=MAX_TOKENS)] = "auto"
    """The tokens that each FSDP shard takes at once, at least one episode. Only memory changes; `auto` is what fits."""
    tensor_parallel: Devices = 1
    """The number of devices that split each layer. The learner's other devices form the FSDP axis."""
    expert_parallel: Devices = 1
    """The number of FSDP shards that divide each layer's experts, and exchange tokens instead of those weights."""
    replay_routing: bool = True
    """In a mixture of experts, use the experts that the sampler chose. If false, the learner chooses its own."""
    remat: Auto | bool = "auto"
    """Recompute each layer in the backward pass. It is slower, so `auto` does it only where memory demands."""


class TeacherConfig(Section):
    name: str | None = Field(None, min_length=1)
    """A frozen model to distil from, with the same tokenizer. It is a hub id or a folder, as `model.name` is."""
    weight: float = Field(TEACHER_WEIGHT, gt=0, le=MAX_FLOAT)
    """Each sampled token's advantage gains this times (its logprob under the teacher − under the sampler)."""

    @model_validator(mode="after")
    def _weight_needs_a_teacher(self) -> Self:
        if self.weight != TEACHER_WEIGHT and not self.name:
            raise ValueError("teacher.weight does nothing without a teacher. Set teacher.name too.")
        return self


class CheckpointConfig(Section):
    every: int = Field(50, ge=0, le=MAX_COUNT)
    """The number of steps between checkpoints. The last step is always saved, and with 0 it is the only one."""
    every_minutes: float = Field(0.0, ge=0, le=MAX_TIME)
    """Also save at the end of a step if this many minutes have passed since the last save. 0 switches this off."""
    keep: Literal["all"] | Annotated[int, Field(ge=1, le=MAX_COUNT)] = 2
    """How many of the newest checkpoints are kept, or `all`. An older one stays until a newer has given a finite
    gradient."""
    best: str | None = Field(None, min_length=1, max_length=1000)
    """A score, such as `eval/accuracy`. The version at which it is highest is exported to `best/` in the run folder."""
