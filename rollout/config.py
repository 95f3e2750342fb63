"""The `data`, `rewards`, `env`, `rollout`, `eval` and `compat` settings."""

import importlib.util
import os
import re
import warnings
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from policy.base.config import (
    MAX_COUNT,
    MAX_ENTRIES,
    MAX_EPISODES,
    MAX_FLOAT,
    MAX_TIME,
    MAX_TOKENS,
    Auto,
    Count,
    Devices,
    Section,
    as_list,
)
from policy.base.errors import PacelineError
from policy.base.metric_names import can_name_a_source
from policy.base.redaction import SHORTEST_SECRET
from rollout.user_code import Kind, UserCode

# vLLM silently raises a lower temperature to this, and the learner would not follow.
MIN_TEMPERATURE = 0.01
# Placeholders have double braces, since prompts are full of LaTeX: \boxed{answer} must not give the answer away.
PLACEHOLDER = re.compile(r"\{\{\s*+([^{}]*[^{}\s])\s*\}\}")
THOUGHT_THEN_ANSWER = r"<think>((?!</?think>).)*</think>((?!</?think>).)+"
CREDENTIAL = re.compile(r"(?i)(^|_)(api_?key|secret|password|(access|api|auth|bearer|hf)_(token|key))$|^token$")
"""Matches the name of an argument that holds a secret, but not `answer_key` or `stop_token`."""
WITH_GOLD = ("math", "exact", "json")
"""The built-in rewards that compare an answer with the row's own, which is called the gold answer."""
UNIT_TESTS = "unit_tests"
"""The built-in reward that runs the model's code."""

type Text = Annotated[str, Field(min_length=1)]
type Weight = Annotated[float, Field(ge=-MAX_FLOAT, le=MAX_FLOAT)]
type Sources = list[Text] | dict[str, list[Text]]
"""Places that hold rows, either all together or by name."""

MOST_SOURCES = 256
"""A setting's rows may have this many names, each of which has its own metrics."""
SOURCE_NAME = re.compile(r"\w[\w./+@-]{0,99}")


def parse_reward(entry: str) -> UserCode:
    """Parses one entry of `rewards.functions`."""
    return UserCode.parse("rewards.functions", entry)


def _by_name(setting: str, mapping: Any, read_entry: Callable[[Any], Any]) -> Any:
    """Reads each entry of a setting that maps names to values. An entry that is null is left out."""
    if not isinstance(mapping, dict):
        return mapping
    for name, value in mapping.items():
        if value is None and ":" in str(name):
            raise ValueError(f"{setting} has a name with a colon and no value. Put a space after the colon.")
    return {str(name): read_entry(value) for name, value in mapping.items() if value is not None}


def _places(value: Any) -> Any:
    # The name of an existing file is not split, even if it has commas.
    if isinstance(value, str) and os.path.exists(value):
        return [value]
    return as_list(value or [])


def _check_named_places(setting: str, named: dict[str, Any]) -> None:
    if len(named) > MOST_SOURCES:
        raise ValueError(f"{setting} has {len(named):,} names. Give at most {MOST_SOURCES}.")
    for name, places in named.items():
        if not (SOURCE_NAME.fullmatch(name) and can_name_a_source(name)):
            raise ValueError(
                f"{setting} cannot have a source called {name!r:.110}, since the name becomes a part of the metrics' "
                "names. Use letters, digits and . / _ -, and neither of the words rewards and logged."
            )
        if not (isinstance(places, list) and places and all(isinstance(one, str) and one for one in places)):
            raise ValueError(f"{setting}.{name} should name files, folders or hub data sets. Give one, or a list.")


class DataConfig(Section):
    train: Sources = Field([], max_length=MAX_ENTRIES)
    """The hub ids, files, globs or folders to train on. Their rows are mixed. Paths may be on `gs://`. It may also
    map names to these, as in `data.train.math=math.jsonl`."""
    eval: Sources = Field([], max_length=MAX_ENTRIES)
    """The held-out rows to evaluate on, in the same forms as `data.train`. Each named set gets its own figures."""
    weights: dict[str, Annotated[float, Field(ge=0, le=MAX_FLOAT)]] = Field({}, max_length=MOST_SOURCES)
    """The ratio in which the named sources of `data.train` are drawn, as in `data.weights.math=3`. A source that is
    left out has the weight 1. Without any weights, all rows are equally likely."""
    eval_fraction: float = Field(0.0, ge=0, lt=1)
    """The fraction of the distinct prompts in `data.train` to hold out. Use it in place of `data.eval`."""
    subset: str | None = None
    """The configuration to load from a hub data set or folder."""
    train_split: str = "train"
    """The split of a hub data set or folder to train on."""
    eval_split: str = "test"
    """The split of a hub data set or folder to evaluate on."""
    prompt_column: str | None = None
    """The prompt's column, by default `prompt`, `question`, `problem` or `messages`. `info.text` names a nested one."""
    answer_column: str | None = None
    """The answer's column, by default `answer`, `solution`, `expected_answer`, `ground_truth` or `reward_model`."""
    transform: str | None = None
    """A `file.py:function` that takes each row as a dict, and returns the row to use, or None to drop it."""
    system_prompt: str | None = None
    """A system message for each prompt that has none."""
    template: str | None = None
    """The user's message, in which `{{prompt}}` stands for the row's prompt and `{{name}}` for any column."""
    max_prompt_tokens: int = Field(1024, ge=1, le=MAX_COUNT)
    """Rows with a longer prompt, chat template included, are dropped and counted."""
    max_rows: Count | None = None
    """Train on only this many rows, which `seed` chooses at random."""
    drop_duplicates: bool = False
    """Keep only the first row of each prompt."""
    chat_template: Text | None = None
    """A chat template in place of the model's own: a file, another model's hub id or folder, or the Jinja text."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as Qwen3's `enable_thinking`."""
    raw_prompts: bool = False
    """Give strings to the model as they are, without the chat template, and likewise one already templated message."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, dict):
            return _places(value)
        setting = f"data.{info.field_name}"
        named = _by_name(setting, value, _places)
        _check_named_places(setting, named)
        return named or []

    @field_validator("weights", mode="before")
    @classmethod
    def _weights_by_name(cls, value: Any) -> Any:
        if not isinstance(value, dict | None):
            raise ValueError("data.weights gives each weight by its source's name. Write data.weights.NAME=3.")
        return _by_name("data.weights", value or {}, lambda weight: weight)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError(
                "data.eval and data.eval_fraction both give held-out rows. Set data.eval=null, or drop the fraction."
            )
        if self.template is not None and not PLACEHOLDER.search(self.template):
            raise ValueError(
                "data.template would make every prompt the same. Put {{prompt}} in it, with double braces."
            )
        if found := re.search(r"(\\[a-z]{3,})\{\{(?!\{)", self.template or ""):
            raise ValueError(
                f"data.template has {found[0]}, as a Python format string would. Here single braces are text and "
                f"double ones name a column: write {found[1]}{{...}}, and {{{{prompt}}}} for the prompt."
            )
        if self.system_prompt and self.raw_prompts:
            raise ValueError(
                "data.system_prompt needs the chat template, and data.raw_prompts is on. Use data.template."
            )
        return self

    @property
    def parsed_transform(self) -> UserCode | None:
        return UserCode.parse("data.transform", self.transform) if self.transform else None

    def places(self, setting: str) -> dict[str | None, list[str]]:
        """Returns what `data.train` or `data.eval` names, by the source's name, or under None if it gives none.

        The names are sorted, so that the order in which they were written changes nothing in a run.
        """
        sources = self.train if setting == "data.train" else self.eval
        if isinstance(sources, list):
            return {None: sources}
        return {name: sources[name] for name in sorted(sources)}

    def weight_of(self, source: str | None) -> float:
        return self.weights.get(source or "", 1.0)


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
        return _by_name("rewards.sources", value or {}, as_list)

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


class RolloutConfig(Section):
    engine: Literal["auto", "jax", "vllm"] = "auto"
    """`auto` is vLLM on a TPU and the embedded JAX engine elsewhere."""
    max_new_tokens: int = Field(512, ge=1, le=MAX_TOKENS)
    """An answer is cut off at this length. So it is in evaluation, unless `eval.max_new_tokens` is set."""
    temperature: float = Field(1.0, ge=MIN_TEMPERATURE, le=MAX_FLOAT)
    """The sampling temperature in training, which always samples from the whole distribution."""
    stop_strings: list[Text] = Field([], max_length=MAX_ENTRIES)
    """An answer ends with the token that completes one of these."""
    tensor_parallel: Auto | Devices = "auto"
    """The number of devices of each sampler. `auto` is those of one chip, or in `fused` all of the learner's."""
    preferred_tensor_parallel: Devices | None = None
    """With `tensor_parallel=auto`, each sampler gets this many devices, or else the most below it that the hosts and
    the model allow. The MaxText importer sets it."""
    concurrent_episodes: Auto | Annotated[int, Field(gt=0, le=MAX_EPISODES)] = "auto"
    """How many answers a sampler decodes at once. `auto` is a whole step, up to 32 on a CPU, else 256 or what fits."""
    vllm_memory_fraction: float | None = Field(None, gt=0, le=1)
    """The fraction of device memory for vLLM's weights and KV cache. By default the plan chooses up to 0.9."""

    @field_validator("stop_strings", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [value]
        return value or []


class EvalConfig(Section):
    every: int = Field(0, ge=0, le=MAX_COUNT)
    """The number of steps between evaluations. 0 evaluates only before and after training."""
    prompts: int = Field(500, ge=0, le=MAX_COUNT)
    """How many of the first held-out rows to use, of each named set. 0 never evaluates."""
    max_new_tokens: int | None = Field(None, ge=1, le=MAX_TOKENS)
    """An answer is cut off at this length in evaluation. By default it is `rollout.max_new_tokens`."""
    samples: int = Field(1, ge=1, le=4096)
    """The number of answers to each prompt. With several, pass@k and the majority vote's accuracy are reported too."""
    temperature: float = Field(0.0, ge=0, le=MAX_FLOAT)
    """The sampling temperature in evaluation. 0 is greedy decoding."""
    top_k: int = Field(0, ge=0, le=2**31 - 1)
    """Sample among this many likeliest tokens; 0 is off."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if 0 < self.temperature < MIN_TEMPERATURE:
            raise ValueError(f"eval.temperature={self.temperature} is too low. Use 0, or {MIN_TEMPERATURE} and up.")
        if self.temperature == 0 and (self.top_k or self.top_p < 1 or self.samples > 1):
            raise ValueError(
                "eval.samples, eval.top_k and eval.top_p do nothing in greedy decoding. Set eval.temperature too."
            )
        return self


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except (Exception, SystemExit):
        # To find a.b, Python imports a, which may be missing or may fail in any way.
        return False


class CompatConfig(Section):
    module: str | None = None
    """A module that calls `data.transform` and the rewards as another trainer does. The MaxText importer sets it."""
    settings: dict[str, Any] = {}
    """The values that `compat.module` passes on to those functions."""
    context: dict[str, Any] = {}
    """More such values. Unlike `compat.settings`, these may change in a resume."""

    def wrap(self, kind: Literal["transform", "reward"], function: Any, **arguments: Any) -> Any:
        """Wraps a user's function in the module's `transform` or `reward`, if a module is set."""
        if not self.module:
            return function
        try:
            wrapper = getattr(importlib.import_module(self.module), kind)
        except (Exception, SystemExit) as error:
            raise PacelineError(
                f"compat.module={self.module} gives no function `{kind}`: {type(error).__name__}: {error}. Check the "
                "name."
            ) from error
        return wrapper(function, settings=self.context | self.settings, **arguments)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.settings or self.context) and not self.module:
            raise ValueError("compat.settings and compat.context are for compat.module. Set that too.")
        if self.module and not _is_installed(self.module):
            raise ValueError(f"compat.module={self.module} is not installed. Check the name.")
        return self
