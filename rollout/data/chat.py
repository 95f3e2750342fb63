"""Turns a row's string or messages into the text and the ids that the model sees."""

import json
import logging
import re
from collections.abc import Mapping
from datetime import date
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

from policy.base.episodes import Content, Tokens
from policy.base.errors import PacelineError
from rollout.config import DataConfig
from rollout.data.formats import Row
from rollout.data.tools import Tools, as_written, environment_of, tools_of
from rollout.data.turn_marks import TurnMarks

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger("paceline")

TEMPLATE_DATE = date(2024, 7, 26)
"""The date that a chat template gets when it asks for today's. Llama 3's templates fall back on the same one.

With the real date, a run's prompts would change at midnight, and a later evaluation would see other prompts.
"""


type Messages = list[dict[str, Any]]


class TemplateFailed(Exception):
    """The chat template raised an error. It is a program, so that error may be of any type."""


def template_variables(config: DataConfig) -> dict[str, Any]:
    return {"strftime_now": TEMPLATE_DATE.strftime} | config.chat_template_kwargs


class Chat:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        config: DataConfig,
        offered: Mapping[str | None, Tools] | None = None,
    ) -> None:
        """`offered` has the tools of each kind of environment, if the run has any. They replace the rows' own."""
        self.offered = offered
        self.tokenizer = tokenizer
        self.config = config
        self._template_words = set(re.findall(r"\w+", str(tokenizer.chat_template)))

    @cached_property
    def marks(self) -> TurnMarks:
        def render_sample(messages: Messages) -> str:
            try:
                return self.apply_template(self._with_system_prompt(messages), None)
            except TemplateFailed:
                # If the template fails on real rows too, they will say so.
                return ""

        return TurnMarks(self.tokenizer, render_sample)

    def template_uses(self, variable: str) -> bool:
        return variable in self._template_words

    def raw_text(self, content: Content) -> str | None:
        """Returns the prompt's text if the model gets it as it is, and None if it goes through the chat template.

        Other message lists get the template even with `data.raw_prompts`, as in TRL, whose data may have both forms.
        """
        if not self.config.raw_prompts:
            return None
        if isinstance(content, str):
            return content
        text = _only_text(content)
        return text if text is not None and self.marks.is_ready(text) else None

    def tools(self, content: Content, row: Row) -> Tools | None:
        """Returns the row's tools, if the chat template will show them."""
        if self.offered:
            try:
                return self.offered[environment_of(row.columns, self.offered)]
            except ValueError as error:
                raise PacelineError(f"{row}: {error}. Correct the row.") from None
        if self.template_uses("tools") and self.raw_text(content) is None:
            return tools_of(row)
        return None

    def beside_content(self, content: Content, row: Row) -> bytes:
        """Returns whatever decides a prompt's ids besides its content, for digests. Usually that is nothing."""
        # The tools that the run itself offers are in the digest of their code.
        if not self.offered and (tools := self.tools(content, row)):
            return json.dumps(tools, default=str).encode()
        is_raw_message = not isinstance(content, str) and self.raw_text(content) is not None
        return b" (raw)" if is_raw_message else b""

    def render(self, content: Content, row: Row) -> str:
        """Returns the text that the model sees. `row` has the tools, if there are any, and is named in messages."""
        if (raw := self.raw_text(content)) is not None:
            if self.offered:
                raise PacelineError(
                    f"{row}: with data.raw_prompts this prompt gets no chat template, which tools and environments "
                    "need for their replies. Give it as a list of messages, or set data.raw_prompts=false."
                )
            return raw
        if not self.tokenizer.chat_template:
            strings = "as strings" if self.config.raw_prompts else "as strings and set data.raw_prompts=true"
            raise PacelineError(
                "The model has no chat template. Set data.chat_template to a Jinja file or to another model's name, "
                f"or give the prompts {strings}."
            )
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        messages = [as_written(message, row) if "tool_calls" in message else message for message in messages]
        try:
            text = self._render_messages(self._with_system_prompt(messages), self.tools(content, row))
        except TemplateFailed as error:
            raise PacelineError(
                f"{row}: the chat template failed: {error}. Check the row and data.chat_template_kwargs."
            ) from None
        typed = _only_text(messages)
        has_ending = isinstance(content, str) and _ends_like_template(content, text)
        if has_ending or (typed is not None and self.marks.is_templated(typed)):
            raise PacelineError(f"{row} already has the chat template applied. Set data.raw_prompts=true.")
        return text

    def render_messages(self, messages: Messages, tools: Tools | None) -> str:
        """Returns the text that the model sees for messages that are not a row's own, such as an environment's."""
        try:
            return self._render_messages(self._with_system_prompt(messages), tools)
        except TemplateFailed as error:
            raise PacelineError(
                f"The chat template failed: {error}. Check the prompt and data.chat_template_kwargs."
            ) from None

    def encode(self, contents: list[Content], texts: list[str]) -> list[Tokens]:
        """Tokenises the rendered `texts` of many prompts at once, on all cores."""
        backend = self.tokenizer.backend_tokenizer
        bos = self.tokenizer.bos_token
        # tokenizer.json may have been saved with either switched on.
        backend.no_truncation()
        backend.no_padding()
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        tokens = []
        for content, text, encoding in zip(contents, texts, encodings, strict=True):
            # A chat template writes the BOS token itself, where the model has one. A raw prompt may lack it.
            is_raw = self.raw_text(content) is not None
            if is_raw and not (bos and text.startswith(bos)):
                encoding = backend.post_process(encoding)
            tokens.append(tuple(encoding.ids))
        return tokens

    def check_kwargs(self) -> None:
        """Warns of each variable that the template does not use, since a mistyped one would be ignored silently."""
        known = self._template_words
        for name in sorted(self.config.chat_template_kwargs.keys() - known):
            message = f"data.chat_template_kwargs.{name} does nothing: this model's chat template does not use it."
            if similar := get_close_matches(name, known, n=1, cutoff=0.8):
                message += f" Did you mean {similar[0]}?"
            log.warning(message)

    def _with_system_prompt(self, messages: Messages) -> Messages:
        if self.config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages

    def _render_messages(self, messages: Messages, tools: Tools | None) -> str:
        if all(message.get("content") is not None for message in messages):
            return self.apply_template(messages, tools)
        # A message that only calls tools has no content. Some templates show the calls only if it is null. Others
        # fail on a null, or print it as "None", and need an empty text.
        with_empty = [message | {"content": message.get("content") or ""} for message in messages]
        with_null = [{"content": None} | message for message in messages]
        try:
            text = self.apply_template(with_null, tools)
        except TemplateFailed:
            return self.apply_template(with_empty, tools)
        if "None" not in text:
            return text
        other = self.apply_template(with_empty, tools)
        return other if other.replace("None", "") == text.replace("None", "") else text

    def apply_template(self, messages: Messages, tools: Tools | None) -> str:
        """Renders exactly these messages and the generation prompt, or raises `TemplateFailed`."""
        kwargs = template_variables(self.config)
        if tools:
            kwargs["tools"] = tools
        try:
            text = self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **kwargs)
        except Exception as error:
            raise TemplateFailed(" ".join(str(error).split())[:300]) from None
        return str(text)


def _ends_like_template(prompt: str, rendered: str) -> bool:
    """Returns whether a prompt ends with the text that the template puts after it, as one does that has had it."""
    ending = rendered.rpartition(prompt.strip())[2].strip()
    return bool(ending) and prompt.rstrip().endswith(ending)


def _only_text(messages: Messages) -> str | None:
    """Returns the text of a conversation that is just one message of a user."""
    return messages[0]["content"] if len(messages) == 1 and messages[0]["role"] == "user" else None
