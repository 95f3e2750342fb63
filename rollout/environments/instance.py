"""One episode's view of the user's code: it resets the environment, and calls its tools, `step` and rewards.

This runs in an episode's own process, and each public method is a request that the environment actor may make.
"""

import inspect
import math
import random
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from policy.base.episodes import Failure
from policy.base.errors import PacelineError
from policy.base.redaction import excerpt, known_secrets
from rollout.config import CompatConfig
from rollout.environments.kinds import EnvironmentCode, EnvironmentKind, describe_kind, load_factories, load_tools
from rollout.rewards.calls import LARGEST_SCORE, Arguments, Scores, call_function, call_reward, event_loop, failure_of
from rollout.rewards.functions import by_keyword

SHOWN_CHARACTERS = 80
"""How much of a wrong result an error quotes."""


@dataclass(frozen=True)
class ToolResult:
    content: str | list[dict[str, str]]
    is_error: bool = False


@dataclass(frozen=True)
class StepResult:
    observation: str
    reward: float
    is_done: bool


class Instance:
    def __init__(self, code: EnvironmentCode) -> None:
        self._code = code
        self._factories = load_factories(code)
        self._tools = load_tools(code)
        self._made: dict[str | None, Any] = {}
        """The environments that this process has made. As in TRL, each is reused, and is never closed."""
        self._environment: Any = None
        """The one that the present episode plays in."""

    def describe(self) -> dict[str | None, EnvironmentKind] | Failure:
        kinds = {}
        for name, factory in self._factories.items():
            # Making an instance may need a server that only the run's environments can reach.
            if factory is None or isinstance(factory, type):
                environment_class = factory
            else:
                try:
                    environment_class = type(factory())
                except (Exception, SystemExit) as error:
                    return self._fault(error)
            kinds[name] = describe_kind(self._code, environment_class)
        return kinds

    def reset(self, name: str | None, row: dict[str, Any], seed: int, longest: int) -> str | Failure:
        """Begins an episode, and returns up to `longest` characters that are to be appended to its prompt."""
        factory = self._factories[name]
        try:
            if factory and name not in self._made:
                self._made[name] = factory()
            self._environment = self._made.get(name)
            # The process serves one episode at a time, so even code that uses the global generators is repeatable.
            random.seed(seed)
            np.random.seed(seed)
            if not factory:
                return ""
            reset = self._environment.reset
            if "seed" in inspect.signature(reset).parameters and row.get("seed") is None:
                row = row | {"seed": seed}
            returned = _awaited(by_keyword(reset)(row))
        except (Exception, SystemExit) as error:
            return self._fault(error)
        # Gymnasium's form is (observation, info).
        observation = returned[0] if isinstance(returned, tuple) and returned else returned
        if not isinstance(observation, str | None):
            raise PacelineError(
                f"env.factory: reset returned {excerpt(returned, SHOWN_CHARACTERS)}. It must return the text to "
                "append to the prompt, or None."
            )
        return _as_text(observation or "", longest)

    def call(self, name: str, arguments: dict[str, Any], longest: int) -> ToolResult:
        """Calls a tool. As in TRL, the model is told of an exception, and the episode goes on."""
        try:
            tool = self._tools.get(name) or getattr(self._environment, name)
            result = _awaited(tool(**arguments))
            if _is_list_of_parts(result):
                return ToolResult([{"type": "text", "text": _as_text(part["text"], longest)} for part in result])
            return ToolResult(_as_text(result, longest))
        except (Exception, SystemExit) as error:
            return ToolResult(_as_text({"error": str(error)}, longest), is_error=True)

    def step(self, text: str, longest: int) -> StepResult | Failure:
        try:
            returned = _awaited(self._environment.step(text))
        except (Exception, SystemExit) as error:
            return self._fault(error)
        try:
            observation, reward, is_done = _unpack_step(returned)
        except (TypeError, ValueError):
            raise PacelineError(
                f"env.factory: step returned {excerpt(returned, SHOWN_CHARACTERS)}. It must return (observation, "
                "reward, done), or Gymnasium's five values, with a finite reward. If step is meant as a tool, give it "
                "type hints and a docstring."
            ) from None
        return StepResult(_as_text("" if observation is None else observation, longest), reward, is_done)

    def own_reward(self, name: str) -> Scores | Failure:
        """Returns what `get_reward` gives. `name` is the reward's name."""
        assert self._code.factory
        code = replace(self._code.factory, name=name)

        def get_reward() -> list[Any]:
            return [_awaited(self._environment.get_reward())]

        return call_function(code, get_reward, [{"completions": [None]}], at_once=1, timeout_s=math.inf)[0]

    def reward(
        self, name: str, arguments: Arguments, timeout_s: float, compat: CompatConfig | None
    ) -> Scores | Failure:
        """Calls one of the reward functions that take `environments`, on this episode alone."""
        (code,) = (code for code in self._code.rewards if code.name == name)
        return call_reward(code, [arguments | {"environments": [self._environment]}], 1, timeout_s, compat)[0]

    def _fault(self, error: BaseException) -> Failure:
        assert self._code.factory
        return replace(failure_of(self._code.factory, error), kind="environment")


def _awaited(value: Any) -> Any:
    """Runs an `async` function's call to its end. All of a process's calls share one event loop."""
    if not inspect.isawaitable(value):
        return value

    async def finish() -> Any:
        return await value

    return event_loop().run(finish())


def _unpack_step(returned: Any) -> tuple[Any, float, bool]:
    """Takes (observation, reward, done), the same with an info, or Gymnasium's form, which adds `truncated`."""
    if not isinstance(returned, tuple | list) or len(returned) not in (3, 4, 5):
        raise TypeError
    observation, reward, is_done = returned[:3]
    reward = 0.0 if reward is None else float(reward)
    if not abs(reward) <= LARGEST_SCORE:
        raise ValueError
    is_truncated = len(returned) == 5 and returned[3]
    return observation, reward, bool(is_done or is_truncated)


def _is_list_of_parts(result: Any) -> bool:
    """Returns whether a tool has returned the parts of a message. Any other list is data, and is shown as text."""
    return (
        isinstance(result, list)
        and bool(result)
        and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in result)
    )


def _as_text(value: Any, longest: int) -> str:
    """Returns a value as the model may read it. What the model reads is stored and trained on, so it has no secret."""
    text = known_secrets().redact(str(value))[:longest]
    return text.encode(errors="replace").decode()
