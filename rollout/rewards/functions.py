"""Loads a reward function, and finds out which arguments it takes."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import Enum, auto
from types import CodeType
from typing import Any

from policy.base.errors import PacelineError
from rollout.rewards.built_in import BUILT_IN
from rollout.rewards.verl_form import FOR_ONE, FOR_SEVERAL, TRUTH_COLUMNS
from rollout.user_code import Kind, UserCode

type Reward = Callable[..., Any]

ALWAYS_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
ENVIRONMENTS = "environments"
"""The argument under which a reward function gets the live environments."""


class Form(Enum):
    """The convention by which a function is called."""

    TRL = auto()
    """It takes `completions`, and a list for each column."""
    VERL = auto()
    """It takes one answer, as `solution_str`."""
    VERL_BATCH = auto()
    """It takes `solution_strs`, as verl's `batch` reward manager passes them."""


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
    return _asks_for(load_reward(code), ENVIRONMENTS)


def form_of(function: Reward) -> Form:
    """Tells a function's convention by the name under which it asks for the answers."""
    names = inspect.signature(function).parameters
    if "completions" in names or "completion_ids" in names:
        return Form.TRL
    if "solution_strs" in names:
        return Form.VERL_BATCH
    if "solution_str" in names:
        return Form.VERL
    # A function with only `**kwargs` may look either name up.
    if _asks_for(function, "solution_str") and not _asks_for(function, "completions"):
        return Form.VERL
    return Form.TRL


def by_keyword(function: Reward) -> Callable[[Mapping[str, Any]], Any]:
    """Returns a wrapper that takes a mapping of arguments, and passes on those that the function accepts."""
    accepted = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values())

    def call(arguments: Mapping[str, Any]) -> Any:
        return function(**{name: value for name, value in arguments.items() if takes_all or name in accepted})

    return call


def check_arguments(code: UserCode, columns: Collection[str], setting: str, keywords: Collection[str] = ()) -> None:
    """Refuses a function that needs a column which the data set in `setting` lacks.

    `keywords` are the names in `rewards.kwargs`.
    """
    if code.kind is Kind.BUILT_IN and code.name in BUILT_IN:
        return
    needed = [
        parameter.name
        for parameter in parameters_of(code)
        if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        and parameter.default is parameter.empty
        and parameter.name not in keywords
    ]
    form = form_of(load_reward(code))
    if form is not Form.TRL:
        _check_verl_arguments(code, needed, FOR_ONE if form is Form.VERL else FOR_SEVERAL, columns, setting)
        return
    available = (*ALWAYS_PASSED, *columns)
    for name in needed:
        if name == ENVIRONMENTS and name not in available:
            raise PacelineError(f"{code.setting}: {code} takes `environments`, and the run has no env.factory.")
        if name not in available:
            raise PacelineError(
                f"{code.setting}: {code} needs an argument '{name}', but {setting} has no such column. "
                f"It may take {', '.join(available)}."
            )


def check_keywords(functions: Collection[UserCode], keywords: Collection[str]) -> None:
    """Refuses a name in `rewards.kwargs` that none of the user's functions takes."""
    if not keywords:
        return
    parameters = [one for code in functions if code.kind is not Kind.BUILT_IN for one in parameters_of(code)]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return
    if unused := set(keywords) - {parameter.name for parameter in parameters}:
        raise PacelineError(
            f"rewards.kwargs has {min(unused)}, and none of your reward functions takes such an argument. Correct its "
            "name, or remove it."
        )


def _check_verl_arguments(
    code: UserCode, needed: list[str], passed: tuple[str, ...], columns: Collection[str], setting: str
) -> None:
    for name in needed:
        if name not in passed:
            raise PacelineError(
                f"{code.setting}: {code} needs an argument '{name}', and a function in verl's form gets only "
                f"{', '.join(passed)}. Set rewards.kwargs.{name}, or read the value from the row's extra_info."
            )
        if name.startswith("ground_truth") and not any(column in columns for column in TRUTH_COLUMNS):
            raise PacelineError(
                f"{code.setting}: {code} needs {name}, but {setting} has no column called "
                f"{' or '.join(TRUTH_COLUMNS)}. Name the right one in data.answer_column."
            )


def _asks_for(function: Reward, name: str) -> bool:
    """Returns whether the function has an argument of this name, or spells it out as if to look it up in `**kwargs`."""
    if name in inspect.signature(function).parameters:
        return True
    inner: Any = inspect.unwrap(function)
    inner = getattr(inner, "func", inner)
    body = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    return body is not None and name in _constants(body)


def _constants(code: CodeType) -> Iterator[object]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _constants(constant)
        else:
            yield constant
