"""Keeps the keys and values of conversations that wait for their environment, in the host's memory.

A slot is thus free while a tool runs, and the next turn computes only what is new. They are kept in pages of one size,
so that a short history takes little room, and so that one compiled program moves any of them. Recurrent layers
have no pages. Their memories are kept whole, as they were at the pages' end.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import jax

from policy.base.episodes import Tokens
from policy.base.routing import Choices
from rollout.engines.embedded.kv_cache import Cache
from rollout.engines.embedded.memories import Memories
from rollout.engines.embedded.slots import Answer
from rollout.engines.embedded.tiling import PAUSED_CACHES, Tiling
from rollout.engines.interface import Request

PAGE_SIZE = 128

type ReadPage = Callable[[int], Cache]
"""Returns the page that begins at a position of a row."""


@dataclass
class PausedPrompt:
    pages: list[Cache]
    routing: list[Choices]
    """The experts of its tokens, if they were asked for. A conversation that begins from these pages reports them."""
    memories: Memories


@dataclass
class Paused:
    tokens: Tokens = ()
    """All that had followed the prompt. The pages begin with the prompt's last token, and end before the last here."""
    pages: list[Cache] = field(default_factory=list)
    prompt: PausedPrompt | None = None
    """A group's conversations share this, and it is freed with the last of them."""
    memories: Memories = field(default_factory=dict)


class PausedConversations:
    def __init__(self, tiling: Tiling, max_new_tokens: int) -> None:
        self.page_size = min(PAGE_SIZE, max_new_tokens)
        self._repeatable = tiling.repeatable
        self._most_tokens = PAUSED_CACHES * tiling.slots * max_new_tokens
        self._most_memories = PAUSED_CACHES * tiling.memory_rows
        self._by_name: dict[str, Paused] = {}
        """The one that has waited longest comes first."""
        self._prompts: WeakValueDictionary[Tokens, PausedPrompt] = WeakValueDictionary()

    def keep(
        self,
        answer: Answer,
        read_prompt: ReadPage,
        read_answer: ReadPage,
        prompt_routing: list[Choices],
        read_prompt_memories: Callable[[], Memories],
        memories: Memories,
    ) -> None:
        """Copies the pages that are new since the conversation's last turn. If room is short, the oldest ones go."""
        request = answer.request
        assert request.conversation
        earlier = self.find(request) or Paused()
        whole_pages = earlier.pages[: len(earlier.tokens) // self.page_size]
        new_pages = self._read(read_answer, len(whole_pages) * self.page_size, answer.length)
        prompt = self.find_prompt(request.prompt)
        if prompt is None:
            pages = self._read(read_prompt, 0, len(request.prompt) - 1)
            prompt = PausedPrompt(pages, prompt_routing, read_prompt_memories())
        self._prompts[request.prompt] = prompt
        self.forget(request.conversation)
        tokens = (*request.sampled, *answer.tokens)
        self._by_name[request.conversation] = Paused(tokens, whole_pages + new_pages, prompt, memories)
        # Computing a history again changes its last bits, so a repeatable engine must never have to.
        while not self._repeatable and self._holds_too_much():
            self.forget(next(iter(self._by_name)))

    def find(self, request: Request) -> Paused | None:
        """Returns what is kept of the request's conversation, if the request goes on from that."""
        paused = self._by_name.get(request.conversation or "")
        if paused and request.sampled[: len(paused.tokens)] == paused.tokens:
            return paused
        return None

    def find_prompt(self, prompt: Tokens) -> PausedPrompt | None:
        return self._prompts.get(prompt)

    def forget(self, conversation: str) -> None:
        self._by_name.pop(conversation, None)

    def clear(self) -> None:
        self._by_name.clear()
        self._prompts.clear()

    def _read(self, read_page: ReadPage, start: int, stop: int) -> list[Cache]:
        return jax.device_get([read_page(at) for at in range(start, stop, self.page_size)])

    def _holds_too_much(self) -> bool:
        memories = sum(bool(kept.memories) for kept in self._by_name.values())
        memories += sum(bool(kept.memories) for kept in self._prompts.values())
        return self._tokens_held() > self._most_tokens or memories > self._most_memories

    def _tokens_held(self) -> int:
        of_answers = sum(len(paused.pages) for paused in self._by_name.values())
        return self.page_size * (of_answers + sum(len(prompt.pages) for prompt in self._prompts.values()))
