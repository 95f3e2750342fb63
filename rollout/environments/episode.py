"""Plays one episode: the model takes a turn, the environment replies, and so on until one of them ends it.

An end that the model caused is scored: it stops calling, runs out of turns or tokens, or makes a call that computes
for too long. Anything else that goes wrong is a `Fault`, for which the model is neither rewarded nor punished.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from policy.base.episodes import Episode, Failure, Finish, Message, Prompt
from policy.base.errors import PacelineError
from rollout.data.columns import NO_PROMPT
from rollout.data.reader import BYTES_PER_TOKEN
from rollout.data.tools import ENVIRONMENT_COLUMN, environment_of
from rollout.environments.instance import StepResult, ToolResult
from rollout.environments.kinds import PYTHON
from rollout.environments.processes import EpisodeProcess, NoReply, StillComputing
from rollout.environments.setup import EnvironmentSetup
from rollout.environments.transcript import Transcript
from rollout.rewards.decoding import AnswerDecoder
from rollout.sandbox.pool import Sandbox
from rollout.sandbox.tool import run_python
from rollout.setup import Order, Turn

type TakeTurn = Callable[[Order], Awaitable[Episode]]
"""Has the ticket's sampler draw one turn."""


class Fault(Exception):
    """The environment has failed, through no doing of the model's."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.failure = failure


class _TooSlow(Exception):
    """A call that the model made was still computing at `env.timeout_s`."""


def fault(culprit: str, summary: str, raised: tuple[str, ...] = ()) -> Fault:
    return Fault(Failure(culprit, "environment", summary, raised=raised))


@contextmanager
def _template_errors_as_faults() -> Iterator[None]:
    """A template may raise on one odd text, which is no reason to stop the run."""
    try:
        yield
    except PacelineError as error:
        raise fault("the chat template", str(error)) from None


class Play:
    """One try at one episode."""

    def __init__(
        self,
        setup: EnvironmentSetup,
        order: Order,
        process: EpisodeProcess | None,
        sandbox: Sandbox,
        decoder: AnswerDecoder,
    ) -> None:
        """`process` is None if the run has none of the user's code to run here."""
        self.name = environment_of(order.prompt.columns, setup.kinds)
        self.kind = setup.kinds[self.name]
        self.transcript = Transcript(order.prompt, has_tools=bool(self.kind.tools))
        self.step_rewards: list[float] = []
        """What `step` has given, in the text form."""
        self.is_game_over = False
        self._setup = setup
        self._order = order
        self._process = process
        self._sandbox = sandbox
        self._decoder = decoder
        self._longest_reply = order.sampling.max_new_tokens * BYTES_PER_TOKEN
        """A reply of this many characters cannot fit, so no more of it is sent here, and it is not tokenised."""

    async def reset(self) -> None:
        """Resets the environment, and appends its first observation to the prompt."""
        if not self._process:
            return
        prompt, longest = self._order.prompt, self._setup.longest_prompt
        row = prompt.columns | {"prompt": prompt.content}
        if self.name is not None:
            row.pop(ENVIRONMENT_COLUMN, None)
        # A group's episodes get one seed, so that an environment which draws its own task draws the same for all.
        seed = int(np.random.SeedSequence(self._order.seed).generate_state(1)[0] >> 1)
        try:
            observation = await self._ask("reset", "reset", self.name, row, seed, longest * BYTES_PER_TOKEN)
        except _TooSlow:
            raise fault("reset", f"it was still computing at env.timeout_s={self._setup.env.timeout_s:g}.") from None
        if observation:
            self.transcript.prompt = self._prompt_with(observation)
        elif prompt.content == NO_PROMPT:
            raise fault("reset", "it returned no text, and the row has no prompt. Name one in data.prompt_column.")

    async def run(self, conversation: str, index: int, take_turn: TakeTurn) -> Finish:
        """Plays the episode with this index in its group to its end, and returns why it ended."""
        dialect, transcript = self._setup.dialect, self.transcript
        order = replace(
            self._order, prompt=Prompt(transcript.prompt.tokens, "", ""), group_size=1, seed=(*self._order.seed, index)
        )
        while True:
            turn = await take_turn(replace(order, turn=Turn(conversation, transcript.tokens) if dialect else None))
            before = transcript.prompt.tokens + transcript.tokens
            transcript.add_turn(turn, self._decoder.text_of(turn.tokens))
            if not dialect:
                return turn.finish
            message = dialect.read_turn(turn.tokens, before, self.kind.tools, is_cut_off=turn.finish == "length")
            transcript.messages.append(message)
            if turn.finish == "length":
                return "length"

            is_last_turn = transcript.turns == self._setup.env.max_turns
            if is_last_turn and "tool_calls" in message:
                return "turns"
            try:
                replies = await self._replies_to(message)
            except _TooSlow:
                return "timeout"
            if not replies:
                return "stop"
            if is_last_turn:
                return "turns"

            if any(len(str(reply["content"])) >= self._longest_reply for reply in replies):
                return "length"
            with _template_errors_as_faults():
                tokens = dialect.reply_tokens(turn.tokens[-1], message, replies)
            # Replies that leave no room for another token would teach nothing, so the episode ends before them.
            if len(transcript.tokens) + len(tokens) >= order.sampling.max_new_tokens:
                return "length"
            transcript.add_replies(tokens, replies)

    async def _replies_to(self, message: Message) -> list[Message]:
        """Returns the environment's replies to a turn. There are none if the turn has ended the episode."""
        if "tool_calls" in message:
            # One after another, since a call may depend on what the one before has done to the environment.
            return [await self._result_of(call["function"]) for call in message["tool_calls"]]
        if not self.kind.takes_text:
            return []
        result: StepResult = await self._ask("step", "step", self.transcript.text, self._longest_reply)
        self.step_rewards.append(result.reward)
        self.is_game_over = result.is_done
        return [] if result.is_done else [{"role": "user", "content": result.observation}]

    async def _result_of(self, call: dict[str, Any]) -> Message:
        name, arguments = call["name"], call["arguments"]
        self.transcript.tool_calls += 1
        if name not in self.kind.tool_names:
            result = ToolResult(str({"error": f"Tool {name} not found."}), is_error=True)
        elif name == PYTHON and self._setup.code.has_python:
            result = ToolResult(*await run_python(self._sandbox, arguments, self._setup.env.timeout_s))
        else:
            try:
                result = await self._ask(f"the tool {name}", "call", name, arguments, self._longest_reply)
            except _TooSlow:
                self.transcript.failed_calls += 1
                raise
        self.transcript.failed_calls += result.is_error
        return {"role": "tool", "name": name, "content": result.content}

    async def _ask(self, culprit: str, method: str, *arguments: Any) -> Any:
        """Runs a method of `Instance`. `culprit` is what a message calls the user's code that it runs."""
        assert self._process
        try:
            result = await self._process.ask(method, *arguments, timeout_s=self._setup.env.timeout_s)
        except StillComputing:
            raise _TooSlow from None
        except NoReply as error:
            if error.was_computing:
                raise _TooSlow from None
            if error.is_timeout:
                raise fault(culprit, f"{error} (see env.timeout_s).", ("TimeoutError",)) from None
            raise fault(culprit, f"{error}.") from None
        if isinstance(result, Failure):
            self._process.spoil()
            raise Fault(replace(result, function=culprit))
        return result

    def _prompt_with(self, observation: str) -> Prompt:
        assert self._setup.dialect
        prompt, longest = self._order.prompt, self._setup.longest_prompt
        messages = [{"role": "user", "content": prompt.content}] if isinstance(prompt.content, str) else prompt.content
        with _template_errors_as_faults():
            text, tokens = self._setup.dialect.encode_prompt(messages, observation, self.kind.tools)
        if len(tokens) > longest:
            raise fault(
                "reset",
                f"with its text the prompt has {len(tokens):,} tokens, and there is room for {longest:,}. Raise "
                "data.max_prompt_tokens.",
            )
        last = messages[-1] | {"content": (messages[-1].get("content") or "") + observation}
        return replace(prompt, tokens=tokens, text=text, content=[*messages[:-1], last])
