"""What the driver tells samplers and scorers. This module does not import JAX, which the driver does not need."""

from dataclasses import dataclass, field

from policy.base.config import Dtype
from policy.base.episodes import Prompt, Tokens
from policy.files.source import ModelSource
from rollout.config import CompatConfig, EnvConfig, RewardsConfig
from rollout.user_code import UserCode


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    """A temperature of 0 is greedy decoding. The logprobs are then those of temperature 1."""
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True)
class Turn:
    """Where an episode with several turns stands."""

    conversation: str
    """A name that no other episode has. An engine keeps the episode's keys and values under it between turns."""
    history: Tokens = ()
    """All that has followed the prompt so far. It counts towards `max_new_tokens`."""


@dataclass(frozen=True)
class Order:
    """All that a sampler needs to make one ticket's group."""

    ticket: int
    prompt: Prompt
    group_size: int
    sampling: Sampling
    seed: tuple[int, ...]
    turn: Turn | None = None
    """If this is set, the order is for one more turn of one episode, and its result holds only that turn."""


@dataclass(frozen=True)
class SamplerSetup:
    engine: str
    model: ModelSource
    dtype: Dtype
    stop_tokens: tuple[int, ...]
    longest_prompt: int
    max_new_tokens: int
    group_size: int
    concurrent_episodes: int
    vllm_memory_fraction: float | None
    seed: int
    """The seed of an engine that cannot seed each request. It differs between samplers and between attempts."""
    device_slice: slice = field(default_factory=lambda: slice(None))
    """Which of the devices that its actor has opened are the sampler's."""
    stop_strings: tuple[str, ...] = ()
    tokenizer: str = ""
    """The tokenizer as JSON. Only stop strings need it."""
    has_turns: bool = False
    """Whether episodes may go on after a reply from their environment."""
    returns_routing: bool = False
    """Whether the engine says which experts it chose. It is never set for a model without experts."""


@dataclass(frozen=True)
class ScorerSetup:
    rewards: RewardsConfig
    tokenizer: str | None
    """The tokenizer as JSON, which loads without transformers. It is None if the episodes bring their text."""
    steps: int
    max_new_tokens: int
    eval_max_new_tokens: int | None = None
    """An evaluation's limit, if it has its own."""
    compat: CompatConfig | None = None
    functions: tuple[UserCode, ...] = ()
    """The reward functions as the driver found them. If this is empty, the scorer reads `rewards.functions` itself."""
    has_async: bool = False
    """Whether any reward function is `async`. A scorer can then work on many groups at once."""
    given_by_environment: tuple[str, ...] = ()
    """The names of the rewards that episodes bring with them from the environment role."""
    code_timeout_s: float = EnvConfig().timeout_s
    """`env.timeout_s`, which limits each run of code for the `unit_tests` reward."""
