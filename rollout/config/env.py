"""The `env` settings: the tools and the environment that reply to the model."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from policy.base.config import MAX_EPISODES, MAX_TIME, Auto, Count, Section, as_list
from rollout.config.values import Text
from rollout.user_code import UserCode


class EnvConfig(Section):
    tools: list[Text] = Field([], max_length=1000)
    """The tools that the model may call. Each is `file.py:function`, `package.module:function` or the built-in
    `python`."""
    factory: Text | None = None
    """A `file.py:Class` of which each episode gets an instance. It has `reset`, and either tools as its methods or
    `step(text)`. It may also be a function that returns an instance, or a dict of these by the `environment` column."""
    max_turns: Count | None = None
    """An episode ends after this many of the model's turns. If this is unset, only `rollout.max_new_tokens` ends it."""
    timeout_s: float = Field(30.0, gt=0, le=MAX_TIME)
    """The most seconds that one call of a tool, `reset` or `step`, or one run of code in the sandbox, may take."""
    retries: int = Field(2, ge=0, le=20)
    """How many times an episode begins again after a fault of its environment, before it is left out."""
    call_format: Literal["auto", "hermes"] = "auto"
    """How the model writes a call. `auto` follows the chat template, and `hermes` is JSON in `<tool_call>` tags."""
    concurrent_episodes: Auto | Annotated[int, Field(gt=0, le=MAX_EPISODES)] = "auto"
    """The most episodes that are open at once in the whole run, in whole groups. `auto` is all that `rl.max_lag`
    allows, up to 256 for each environment actor."""

    @field_validator("tools", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return as_list(value or [])

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [code.name for code in self.parsed_tools]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"env.tools has two tools named {twice[0]}. Rename or remove one.")
        return self

    @property
    def has_turns(self) -> bool:
        """Whether anything may reply to the model."""
        return bool(self.tools or self.factory)

    @property
    def parsed_tools(self) -> tuple[UserCode, ...]:
        return tuple(UserCode.parse("env.tools", entry) for entry in self.tools)

    @property
    def parsed_factory(self) -> UserCode | None:
        return UserCode.parse("env.factory", self.factory) if self.factory else None
