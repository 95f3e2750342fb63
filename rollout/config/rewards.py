"""The `rewards` settings: which functions score which rows, and how they are called."""

import re
import warnings
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from policy.base.config import MAX_FLOAT, MAX_TIME, Auto, Count, Section, as_list
from policy.base.errors import PacelineError
from policy.base.redaction import SHORTEST_SECRET
from rollout.config.values import Text, read_by_name
from rollout.user_code import Kind, UserCode

THOUGHT_THEN_ANSWER = r"<think>((?!</?think>).)*</think>((?!</?think>).)+"
CREDENTIAL = re.compile(r"(?i)(^|_)(api_?key|secret|password|(access|api|auth|bearer|hf)_(token|key))$|^token$")
"""Matches the name of an argument that holds a secret, but not `answer_key` or `stop_token`."""
WITH_GOLD = ("math", "exact", "json")
"""The built-in rewards that compare an answer with the row's own, which is called the gold answer."""
UNIT_TESTS = "unit_tests"
"""The built-in reward that runs the model's code."""

type Weight = Annotated[float, Field(ge=-MAX_FLOAT, le=MAX_FLOAT)]


def parse_reward(entry: str) -> UserCode:
    """Parses one entry of `rewards.functions`."""
    return UserCode.parse("rewards.functions", entry)


class RewardsConfig(Section):
    functions: list[str] = Field(["math"], max_length=1000)
    """Each is `math`, `exact`, `json`, `format`, `length_penalty`, `unit_tests`, `file.py:function` or
    `package.module:function`. With `env.factory` the default is none, as the environment may give the reward."""
    weights: list[Weight] | None = Field(None, max_length=1000)
    """A weight for each function, by default 1. An episode's reward is the weighted sum of the functions' scores."""
    kwargs: dict[str, Any] = {}
    """Further keyword arguments, as verl's `reward_kwargs` are. Each of your own functions gets those that it takes."""
    sources: dict[str, Annotated[list[Text], Field(min_length=1)]] = Field({}, max_length=1000)
    """For a function's name, the named sources that it applies to, as in `rewards.sources.math=gsm8k,aime`. A function
    that is left out applies to all rows."""
    correctness: str | list[str] | None = None
    """The function whose score of 1 counts as right in `eval/accuracy`, by default `math`, `exact`, `json` or
    `unit_tests`. It may be an environment's class. Of several, the first that applies to a prompt decides."""
    marked_only: bool = False
    """`math` and `exact` count only an answer that is marked, as by `\\boxed{}`, and never an unmarked last number."""
    format_pattern: str = Field(THOUGHT_THEN_ANSWER, max_length=100_000)
    """The regular expression that a whole answer must match for the `format` reward."""
    length_buffer: Auto | Count = "auto"
    """`length_penalty` falls from 0 to -1 over this many tokens before `rollout.max_new_tokens`. `auto` is a fifth."""
    timeout_s: float = Field(30.0, gt=0, le=MAX_TIME)
    """A call that takes more than this many seconds is stopped, and counts as failed."""
    retries: int = Field(2, ge=0, le=20)
    """How many times a failed call is retried before its episodes are left unscored."""
    max_failure_rate: float = Field(0.5, ge=0, le=1)
    """The run saves and stops once failed calls leave more than this fraction of the last 100 episodes unscored."""
    max_concurrency: Count | None = None
    """The most calls that may be open at once, in the whole run."""
    per_call: Literal["auto", "group", "episode"] = "auto"
    """What one call of your function gets. `auto` is a group, or one episode in a retry or with `max_concurrency`."""

    @field_validator("functions", "weights", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return as_list(value)

    @field_validator("kwargs")
    @classmethod
    def _without_secrets(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        for name, value in kwargs.items():
            if CREDENTIAL.search(name) and isinstance(value, str) and len(value) >= SHORTEST_SECRET:
                raise ValueError(
                    f"rewards.kwargs.{name} looks like a secret, and the settings are saved with the run. Let the "
                    "function read it from an environment variable."
                )
        return kwargs

    @field_validator("sources", mode="before")
    @classmethod
    def _sources_by_function(cls, value: Any) -> Any:
        if not isinstance(value, dict | None):
            raise ValueError("rewards.sources lists the sources by function. Write rewards.sources.FUNCTION=NAME,NAME.")
        return read_by_name("rewards.sources", value or {}, as_list)

    @field_validator("sources")
    @classmethod
    def _in_order(cls, sources: dict[str, list[str]]) -> dict[str, list[str]]:
        """A resume compares this setting, and must not mind another order."""
        return {function: sorted(set(names)) for function, names in sources.items()}

    @field_validator("correctness", mode="before")
    @classmethod
    def _one_name_or_several(cls, value: Any) -> Any:
        return as_list(value) if isinstance(value, str) and "," in value else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = self.names
        if self.weights is not None and len(self.weights) != len(names):
            raise ValueError(
                f"rewards.weights has {len(self.weights)} entries for {len(names)} functions. Give one for each."
            )
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"rewards.functions has two functions named {twice[0]}. Rename or remove one.")
        if self._meet("json", "math") or self._meet("json", "exact"):
            raise ValueError(
                "rewards.functions has json beside math or exact, but a row's answer is either JSON or text. "
                "Remove one of them, or give each its own sources in rewards.sources."
            )
        for setting, function in ("format_pattern", "format"), ("length_buffer", "length_penalty"):
            if function not in self.functions and getattr(self, setting) != type(self).model_fields[setting].default:
                raise ValueError(f"rewards.{setting} is for the {function} reward. Add that to rewards.functions.")
        if self.marked_only and "math" not in self.functions and "exact" not in self.functions:
            raise ValueError("rewards.marked_only is for the math and exact rewards. Add one to rewards.functions.")
        try:
            re.compile(self.format_pattern)
        except (re.error, ValueError, OverflowError, RecursionError) as error:
            raise ValueError(f"rewards.format_pattern is no regular expression: {error}. Correct it.") from None
        return self

    def _meet(self, one: str, other: str) -> bool:
        """Returns whether two built-in rewards may both apply to a row."""
        if one not in self.functions or other not in self.functions:
            return False
        if one in self.sources and other in self.sources:
            return not set(self.sources[one]).isdisjoint(self.sources[other])
        return True

    def check_sources(self) -> None:
        """Refuses an entry of `sources` for no function. This is no validator, since a script adds its own later."""
        for function in self.sources:
            if function not in self.names:
                choices = f"Use {' or '.join(self.names)}, or set" if self.names else "Set"
                raise PacelineError(
                    f"rewards.sources.{function} names none of rewards.functions. "
                    f"{choices} rewards.sources.{function}=null."
                )

    def applies(self, function: str, source: str | None) -> bool:
        """Returns whether the function with this name scores the rows of this source."""
        return function not in self.sources or source in self.sources[function]

    def for_source(self, source: str | None) -> Self:
        """Returns these settings with only the functions that apply to a source."""
        if not self.sources:
            return self
        kept = [index for index, name in enumerate(self.names) if self.applies(name, source)]
        weights = self.weights and [self.weights[index] for index in kept]
        return self.model_copy(update={"functions": [self.functions[index] for index in kept], "weights": weights})

    @property
    def parsed_functions(self) -> tuple[UserCode, ...]:
        return tuple(map(parse_reward, self.functions))

    @property
    def names(self) -> list[str]:
        return [code.name for code in self.parsed_functions]

    @property
    def has_weight(self) -> bool:
        """Whether any function counts in an episode's reward."""
        return bool(self.functions) if self.weights is None else any(self.weights)

    @property
    def needs_gold(self) -> bool:
        return any(name in self.functions for name in WITH_GOLD)

    def needs_gold_only_elsewhere(self, source: str | None) -> bool:
        """Returns whether the built-in rewards that read a row's answer all apply to other sources than this one."""
        return self.needs_gold and not any(name in self.functions and self.applies(name, source) for name in WITH_GOLD)

    @property
    def has_own(self) -> bool:
        """Whether any function is not built in."""
        return any(code.kind is not Kind.BUILT_IN for code in self.parsed_functions)

    @property
    def chosen_correctness(self) -> list[str]:
        """The names that `rewards.correctness` gives, if it is set."""
        if not self.correctness:
            return []
        return [self.correctness] if isinstance(self.correctness, str) else self.correctness

    @property
    def correctness_names(self) -> list[str]:
        """The names of the rewards that may decide whether an answer is right, in their order of precedence."""
        return self.chosen_correctness or [name for name in (*WITH_GOLD, UNIT_TESTS) if name in self.functions]

    @property
    def correctness_name(self) -> str | None:
        """The first of `correctness_names`, for programs that were written when there could be only one."""
        warnings.warn("correctness_name is now correctness_names, which is a list.", FutureWarning, stacklevel=2)
        return next(iter(self.correctness_names), None)

    def correctness_for(self, source: str | None) -> list[str]:
        """Returns those of `correctness_names` that apply to a source."""
        return [name for name in self.correctness_names if self.applies(name, source)]
