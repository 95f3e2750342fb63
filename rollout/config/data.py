"""The `data` settings: which rows a run reads, and how they become prompts."""

import os
import re
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from policy.base.config import MAX_COUNT, MAX_ENTRIES, MAX_FLOAT, Count, Section, as_list
from policy.base.metric_names import can_name_a_source
from rollout.config.values import Text, read_by_name
from rollout.user_code import UserCode

# Placeholders have double braces, since prompts are full of LaTeX: \boxed{answer} must not give the answer away.
PLACEHOLDER = re.compile(r"\{\{\s*+([^{}]*[^{}\s])\s*\}\}")
MOST_SOURCES = 256
"""A setting's rows may have this many names, each of which has its own metrics."""
SOURCE_NAME = re.compile(r"\w[\w./+@-]{0,99}")

type Sources = list[Text] | dict[str, list[Text]]
"""Places that hold rows, either all together or by name."""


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
        named = read_by_name(setting, value, _places)
        _check_named_places(setting, named)
        return named or []

    @field_validator("weights", mode="before")
    @classmethod
    def _weights_by_name(cls, value: Any) -> Any:
        if not isinstance(value, dict | None):
            raise ValueError("data.weights gives each weight by its source's name. Write data.weights.NAME=3.")
        return read_by_name("data.weights", value or {}, lambda weight: weight)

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
