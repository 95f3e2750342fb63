"""What the driver tells the learner and the teacher, and what it hears back. The driver needs no JAX to import it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from learner.config import OptimizerConfig, RLConfig
from policy.base.config import Dtype, Lora
from policy.families.architecture import Architecture
from policy.files.source import ModelSource

CPU_ROW_TOKENS = 256
"""The usual length of a row on a CPU. Attention is dense there, so rows must be short."""
CPU_HEAD_CHUNK = 64
ACCELERATOR_HEAD_CHUNK = 1024


def rows_per_shard(arch: Architecture, platform: str, micro_batch_tokens: int, longest_episode: int) -> int:
    """Returns the number of rows into which each FSDP shard's part of a micro-batch is cut.

    It is one, but for a mixture of experts on a CPU. Experts need many tokens at once to repay reading their weights.
    """
    if platform != "cpu" or not arch.experts:
        return 1
    return max(1, micro_batch_tokens // max(CPU_ROW_TOKENS, longest_episode))


def head_chunk(platform: str) -> int:
    """Returns the number of a row's tokens for which the output head computes logits at once.

    Accelerators need large products to stay busy, while a CPU gains more from skipping padding.
    """
    return CPU_HEAD_CHUNK if platform == "cpu" else ACCELERATOR_HEAD_CHUNK


def keeps_logits(arch: Architecture, platform: str, micro_batch_tokens: int) -> bool:
    """Returns whether the learner keeps a micro-batch's logits for the backward pass, in place of computing them again.

    A CPU has more memory to spare than arithmetic. It keeps them if they are no larger than the output head itself.
    """
    return platform == "cpu" and micro_batch_tokens <= arch.hidden


@dataclass(frozen=True)
class LearnerSetup:
    """The fields from `steps` on are for training. Evaluation and the export leave them out."""

    model: ModelSource
    dtype: Dtype
    checkpoints: str | None = None
    lora: Lora | None = None
    tensor_parallel: int = 1
    expert_parallel: int = 1
    start: int = 0
    """The version to begin with: 0 for the model's own weights, else a checkpoint's step."""
    device_slice: slice = field(default_factory=lambda: slice(None))
    """Which of the devices that its actor has opened are the learner's."""
    steps: int = 0
    rl: RLConfig = field(default_factory=RLConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    temperature: float = 1
    max_new_tokens: int = 0
    longest_episode: int = 0
    """The longest prompt plus `rollout.max_new_tokens`."""
    micro_batch_tokens: int = 0
    remat: bool = False
    seed: int = 0
    replay_routing: bool = True
    teacher_weight: float = 0
    """`teacher.weight`, or 0 in a run without a teacher."""

    @property
    def trains(self) -> bool:
        """Whether any step is left to take. If none is, the learner holds only weights, and no optimizer state."""
        return self.start < self.steps

    @property
    def longest_group(self) -> int:
        """The most tokens that a prompt and all its answers can have."""
        return self.longest_episode + (self.rl.group_size - 1) * self.max_new_tokens

    @property
    def replays(self) -> bool:
        """Whether the model has experts, and the learner uses those that the sampler chose."""
        return self.replay_routing and self.model.architecture.experts is not None


@dataclass(frozen=True)
class TeacherSetup:
    model: ModelSource
    dtype: Dtype
    temperature: float
    """The sampling temperature. The teacher's logits are divided by it, as the sampler's are."""
    longest_episode: int
    longest_group: int
    micro_batch_tokens: int
    """The number of tokens that each of its devices takes at once."""


type TeacherLogprobs = list[list[Sequence[float]]]
"""`Episode.teacher_logprobs` for each episode of each group."""


@dataclass(frozen=True)
class Update:
    metrics: dict[str, float]
    advantages: list[list[float]]
    """The advantage of each episode of each group."""
    computed: list[list[int]]
    """For each group, the lengths of the answers that added to the gradient."""
    optimizer_s: float
