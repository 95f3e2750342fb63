"""Rewards, tools, environments and data sets that a script passes to `train`. The settings call them `python:NAME`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, get_type_hints

from paceline.runs.function_identity import describe_for_model, describe_function, written_methods
from paceline.settings.config import Config
from paceline.settings.keys import config_from, flatten
from policy.base.errors import PacelineError
from rollout.config import parse_reward
from rollout.rewards.functions import takes_environments
from rollout.user_code import OBJECT_PREFIX, Kind, UserCode

type Reward = str | Callable[..., Any]
type Tool = str | Callable[..., Any]
type Factory = str | Callable[[], Any] | Mapping[str, Callable[[], Any]]
type Rows = Iterable[Mapping[str, Any]]
type NamedRows = dict[str, Rows]


@dataclass(frozen=True)
class ScriptObjects:
    functions: tuple[UserCode, ...] = ()
    """The script's own rewards, tools and factory, each with its pickle."""
    rows: dict[str, Rows] = field(default_factory=dict)
    """The script's data sets, by the key of the setting, or of the named entry, that each replaces."""

    def fill_in(self, code: UserCode) -> UserCode:
        """Returns the script's record for a `python:NAME` of the settings, and any other record as it is."""
        for function in self.functions:
            if function.setting == code.setting and str(function) == str(code):
                return function
        return code


def take_objects(
    config: Config,
    rewards: Reward | Sequence[Reward] | None,
    weights: Sequence[float] | None,
    correctness: Reward | Sequence[Reward] | None,
    rows: Mapping[str, Rows | NamedRows | None],
    tools: Tool | Sequence[Tool] | None = None,
    factory: Factory | None = None,
) -> tuple[Config, ScriptObjects]:
    """Returns the settings with `train`'s keyword arguments applied, and the objects that those settings now name."""
    changes, data_sets = _take_data_sets(rows)

    listed = [rewards] if isinstance(rewards, str) or callable(rewards) else list(rewards or [])
    records = _with_distinct_names([_record_for(reward) for reward in listed])
    if rewards is not None:
        changes["rewards.functions"] = [str(code) for code in records]
    if weights is not None:
        changes["rewards.weights"] = list(weights)
    if correctness:
        judges = [correctness] if isinstance(correctness, str) or callable(correctness) else correctness
        chosen = [records[listed.index(judge)] if judge in listed else _record_for(judge) for judge in judges]
        changes["rewards.correctness"] = ",".join(code.name for code in chosen)

    own: list[tuple[UserCode, Any]] = [
        (replace(code, content=_pickled(reward), description=describe_function(reward)), reward)
        for code, reward in zip(records, listed, strict=True)
        if callable(reward)
    ]
    if tools is not None:
        listed_tools = [tools] if isinstance(tools, str) or callable(tools) else list(tools)
        tool_records = [_for_environments("env.tools", tool) for tool in listed_tools]
        changes["env.tools"] = [str(code) for code in tool_records]
        own += [(code, tool) for code, tool in zip(tool_records, listed_tools, strict=True) if code.content]
    if factory is not None:
        factory_record = _for_environments("env.factory", factory)
        changes["env.factory"] = str(factory_record)
        if factory_record.content:
            own.append((factory_record, factory))
        if rewards is None and "functions" not in config.rewards.model_fields_set:
            changes["rewards.functions"] = []
    if changes:
        config = config_from(flatten(config.model_dump()) | changes)
    return config, ScriptObjects(_with_one_pickle_for_episodes(own), data_sets)


def _with_one_pickle_for_episodes(own: list[tuple[UserCode, Any]]) -> tuple[UserCode, ...]:
    """Pickles together all objects that run in an episode's process, and returns the records of all objects.

    Each pickle has its own copy of the script's variables, so a tool would otherwise not see what `reset` has set.
    """
    records = [code for code, _ in own]
    if all(code.setting == "rewards.functions" for code in records):
        return tuple(records)
    in_episodes = [
        index for index, code in enumerate(records) if code.setting != "rewards.functions" or takes_environments(code)
    ]
    content = _pickled([own[index][1] for index in in_episodes])
    for position, index in enumerate(in_episodes):
        records[index] = replace(records[index], content=content, position=position)
    return tuple(records)


def _take_data_sets(rows: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Rows]]:
    """Returns the settings that the script's data sets replace, with their new values, and the data sets by key."""
    entry = f"{OBJECT_PREFIX}dataset"
    changes: dict[str, Any] = {}
    data_sets: dict[str, Rows] = {}
    for setting, given in rows.items():
        if _are_named_rows(given):
            changes[setting] = dict.fromkeys(given, entry)
            data_sets |= {f"{setting}.{name}": data_set for name, data_set in given.items()}
        elif isinstance(given, str | Mapping):
            raise PacelineError(
                f"This {type(given).__name__} cannot be the rows of {setting}. Pass one split, such as "
                "dataset['train'], or a plain dict that maps each source's name to one. Paths go in the settings."
            )
        elif given is not None:
            changes[setting] = entry
            data_sets[setting] = given
    if "data.eval" in changes:
        changes["data.eval_fraction"] = 0
    return changes, data_sets


def _are_named_rows(given: Any) -> bool:
    """Tells a dict of sources from one of columns, and from one of splits, whose test rows are not for training."""
    if type(given) is not dict or not given or "train" in given:
        return False
    for rows in given.values():
        if isinstance(rows, str | Mapping) or not isinstance(rows, Iterable):
            return False
        if isinstance(rows, Sequence) and rows and not isinstance(rows[0], Mapping):
            return False
    return True


def _record_for(reward: Reward) -> UserCode:
    if isinstance(reward, str):
        return parse_reward(reward)
    return parse_reward(_entry_for(reward))


def _entry_for(code: Any) -> str:
    # A partial is named after its function, and a callable object after its class.
    function = getattr(code, "func", code)
    name = getattr(function, "__name__", type(function).__name__)
    return OBJECT_PREFIX + re.sub(r"\W", "", name)


def _for_environments(setting: str, code: Tool | Factory) -> UserCode:
    """Returns the record of a tool or a factory."""
    if isinstance(code, str):
        return UserCode.parse(setting, code)
    if not (callable(code) or (setting == "env.factory" and isinstance(code, Mapping))):
        raise PacelineError(f"{setting} cannot be a {type(code).__name__}. Pass a function or a class, uncalled.")
    _resolve_type_hints(code)
    content = _pickled(code, "A tool or an environment cannot be sent to the environment actors")
    return replace(UserCode.parse(setting, _entry_for(code)), content=content, description=describe_for_model(code))


def _resolve_type_hints(code: Any) -> None:
    """Replaces hints that are written as text by their types. A pickle lacks the script's names that they spell."""
    if isinstance(code, Mapping | type):
        for part in (code if isinstance(code, Mapping) else written_methods(code)).values():
            _resolve_type_hints(part)
    else:
        # A hint that cannot be resolved is reported when the tool is described.
        with suppress(NameError, TypeError, AttributeError):
            code.__annotations__ = get_type_hints(code, include_extras=True)


def _with_distinct_names(records: list[UserCode]) -> list[UserCode]:
    """Numbers the objects that have the same name, as two lambdas or two partials of one function do."""
    distinct = []
    for number, code in enumerate(records, 1):
        if code.kind is Kind.OBJECT and records.count(code) > 1:
            distinct.append(replace(code, name=f"{code.name}_{number}"))
        else:
            distinct.append(code)
    return distinct


def _pickled(function: Any, problem: str = "A reward function cannot be sent to the scorers") -> bytes:
    import cloudpickle

    try:
        return cloudpickle.dumps(function)
    except Exception as error:
        raise PacelineError(
            f"{problem}: {error}. Let it make its clients and locks at its first call, or put it in a file and pass "
            "'file.py:function'."
        ) from error
