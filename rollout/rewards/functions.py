"""Loads a reward function, and finds out which arguments it takes."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType
from typing import Any

from policy.base.errors import PacelineError
from rollout.rewards.built_in import BUILT_IN
from rollout.user_code import Kind, UserCode

type Reward = Callable[..., Any]

ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
ENVIRONMENTS = "environments"
"""The argument under which a reward function gets the live environments."""


def load_reward(code: UserCode) -> Reward:
    """Returns the function, whether it is built in or the user's own."""
    if code.kind is Kind.BUILT_IN:
        if code.name not in BUILT_IN:
            raise PacelineError(
                f"{code.setting}: {code} is neither built in ({', '.join(BUILT_IN)}) nor file.py:function."
            )
        return BUILT_IN[code.name]
    if code.kind is Kind.OBJECT and code.content is None:
        raise PacelineError(
            f"{code.setting}: {code} stands for a script's own function. Pass it as train(config, rewards=[...]), "
            "or write file.py:function."
        )
    return code.load()


def is_async(code: UserCode) -> bool:
    function = load_reward(code)
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def parameters_of(code: UserCode) -> list[inspect.Parameter]:
    return list(inspect.signature(load_reward(code)).parameters.values())


def takes_environments(code: UserCode) -> bool:
    """Returns whether a reward function has the argument `environments`, or looks it up in its `**kwargs`."""
    if code.kind is Kind.BUILT_IN:
        return False
    if any(parameter.name == ENVIRONMENTS for parameter in parameters_of(code)):
        return True
    function: Any = inspect.unwrap(load_reward(code))
    function = getattr(function, "func", function)
    body = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return body is not None and ENVIRONMENTS in _constants(body)


def by_keyword(function: Reward) -> Callable[[Mapping[str, Any]], Any]:
    """Returns a wrapper that takes a mapping of arguments, and passes on those that the function accepts."""
    accepted = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())

    def call(arguments: Mapping[str, Any]) -> Any:
        return function(**{name: value for name, value in arguments.items() if takes_all or name in accepted})

    return call


def check_arguments(code: UserCode, columns: Collection[str], setting: str) -> None:
    """Refuses a function that needs a column which the data set in `setting` lacks."""
    if code.kind is Kind.BUILT_IN and code.name in BUILT_IN:
        return
    available = (*ALWAYS_PASSED, *columns)
    for parameter in parameters_of(code):
        is_named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        if is_named and parameter.default is parameter.empty and parameter.name not in available:
            if parameter.name == ENVIRONMENTS:
                raise PacelineError(f"{code.setting}: {code} takes `environments`, and the run has no env.factory.")
            raise PacelineError(
                f"{code.setting}: {code} needs an argument '{parameter.name}', but {setting} has no such column. "
                f"It may take {', '.join(available)}."
            )


def _constants(code: CodeType) -> Iterator[object]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _constants(constant)
        else:
            yield constant
