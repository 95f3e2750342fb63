"""Loads the user's tools and environment factories, and finds out what each kind of environment offers.

An environment has one of two forms. In TRL's, its public methods are tools. In the text form, which games use, each of
the model's turns goes to `step(text)`.
"""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_origin, get_type_hints

from policy.base.errors import PacelineError
from rollout.data.tools import Tools
from rollout.sandbox.tool import PYTHON_SCHEMA
from rollout.user_code import Kind, UserCode

PYTHON = "python"
"""The name of the built-in tool."""
NO_TOOLS = ("reset", "get_reward")
"""As in TRL, these public methods are not tools."""

type Factory = Callable[[], Any]


@dataclass(frozen=True)
class EnvironmentCode:
    """All of a user's code that runs in the environment role."""

    tools: tuple[UserCode, ...] = ()
    factory: UserCode | None = None
    rewards: tuple[UserCode, ...] = ()
    """The reward functions that take `environments`."""

    @property
    def own_tools(self) -> list[UserCode]:
        return [code for code in self.tools if code.kind is not Kind.BUILT_IN]

    @property
    def has_python(self) -> bool:
        """Whether the model may call the built-in `python` tool."""
        return len(self.own_tools) < len(self.tools)

    @property
    def needs_processes(self) -> bool:
        return bool(self.own_tools or self.factory)


@dataclass(frozen=True)
class EnvironmentKind:
    """What the episodes of one factory are offered."""

    tools: Tools
    """The JSON schemas of `env.tools`, and then those of the environment's methods."""
    takes_text: bool = False
    """Whether the environment has the text form."""
    reward_name: str | None = None
    """The name of the environment's class, if the environment gives a reward."""
    has_get_reward: bool = False
    """Without `get_reward`, an environment of the text form gives the sum of its steps' rewards."""

    @property
    def tool_names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.tools]


type Kinds = dict[str | None, EnvironmentKind]
"""The keys are those of a dict of factories. Any other run has the one key None."""


def load_tools(code: EnvironmentCode) -> dict[str, Callable[..., Any]]:
    """Returns the user's own tools, by the names under which the model calls them."""
    return {tool.name: tool.load() for tool in code.own_tools}


def load_factories(code: EnvironmentCode) -> dict[str | None, Factory | None]:
    if not code.factory:
        return {None: None}
    loaded: Any = code.factory.load()
    if not isinstance(loaded, Mapping):
        return {None: loaded}
    if not loaded or not all(isinstance(name, str) and callable(factory) for name, factory in loaded.items()):
        raise PacelineError(f"env.factory: {code.factory} must map each name, as text, to a class or a function.")
    return dict(loaded)


def check_built_in(code: UserCode) -> None:
    if code.kind is Kind.BUILT_IN and str(code) != PYTHON:
        raise PacelineError(f"{code.setting}: {code} is neither the built-in {PYTHON} nor file.py:function.")


def describe_kind(code: EnvironmentCode, environment_class: type | None) -> EnvironmentKind:
    """Describes what an instance of this class offers, together with `env.tools`."""
    functions = load_tools(code)
    tools = [
        _schema(tool.name, functions[tool.name], f"env.tools: {tool}") if tool.name in functions else PYTHON_SCHEMA
        for tool in code.tools
    ]
    if environment_class is None:
        return EnvironmentKind(tools)

    class_name = environment_class.__name__
    methods = dict(inspect.getmembers(environment_class, inspect.isfunction))
    if "reset" not in methods:
        raise PacelineError(f"env.factory: {class_name} has no method reset. Add `def reset(self, **row)`.")
    has_get_reward = "get_reward" in methods
    if "step" in methods and not _is_a_tool(methods["step"]):
        return EnvironmentKind(tools, takes_text=True, reward_name=class_name, has_get_reward=has_get_reward)
    for name, method in methods.items():
        if name in functions or (name == PYTHON and code.has_python):
            raise PacelineError(f"env.tools has a tool named {name}, and {class_name} has such a method. Rename one.")
        if name not in NO_TOOLS and not name.startswith("_"):
            owner = f"env.factory: {class_name}.{name}, which is a tool since its name does not begin with _,"
            tools.append(_schema(name, method, owner))
    return EnvironmentKind(tools, reward_name=class_name if has_get_reward else None, has_get_reward=has_get_reward)


def _is_a_tool(step: Callable[..., Any]) -> bool:
    """Returns whether a method called `step` is a tool. Its return hint decides, and else whether it has a schema."""
    # Hints may be text, which names types that only a type checker imports.
    returned = None
    with suppress(NameError):
        returned = get_type_hints(step).get("return")
    returned = get_origin(returned) or returned
    if isinstance(returned, type) and issubclass(returned, tuple | str):
        return issubclass(returned, str)
    try:
        _schema("step", step, "")
    except PacelineError:
        return False
    return True


def _schema(name: str, function: Callable[..., Any], owner: str) -> dict[str, Any]:
    """Returns the JSON schema that transformers makes from the function's type hints and docstring."""
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:
        raise PacelineError(
            f"{owner} cannot be described to the model: {str(error).rstrip('.')}. A tool is a function with a type "
            "hint for each argument, and a docstring that lists them under `Args:`."
        ) from None
    schema["function"]["name"] = name
    return schema
