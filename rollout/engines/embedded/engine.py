"""The embedded engine: the learner's own decoder, with a KV cache and slots that are refilled as answers end.

All its programs are compiled at the start, so nothing compiles during a run.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from policy.base.episodes import Tokens
from policy.base.routing import Choices
from policy.decoder import Decoder, Weights
from policy.parameters import by_tensor_name
from policy.sharding import make_mesh, sharding, tensor_shardings
from policy.snapshot import Snapshot, checksums
from rollout.engines.embedded.decoding import Drawn, Kept, Tile, decode, prefill
from rollout.engines.embedded.kv_cache import Cache, Reading, cache_sharding, empty_cache, keep, read_page, write_page
from rollout.engines.embedded.memories import MemoryRows
from rollout.engines.embedded.paused import Paused, PausedConversations
from rollout.engines.embedded.slots import Answer, Slots
from rollout.engines.embedded.tiling import PREFILL_CHUNK, choose_tiling
from rollout.engines.interface import Output, Request
from rollout.engines.stop_strings import StopStrings
from rollout.setup import SamplerSetup

PREFILL_STEP = 8
"""If every prompt is shorter than `PREFILL_CHUNK`, a chunk is the longest prompt, rounded up to a multiple of this."""
SHORT_CHUNK = 16
"""On a CPU, a tool's result of up to two such chunks is prefilled in them. Padding to a whole chunk would cost more."""


class JaxEngine:
    def __init__(self, setup: SamplerSetup, devices: Sequence[jax.Device]) -> None:
        arch = setup.model.architecture
        mesh = make_mesh(devices, len(devices))
        on_cpu = devices[0].platform == "cpu"
        tiling = choose_tiling(
            on_cpu,
            setup.concurrent_episodes,
            setup.group_size,
            setup.longest_prompt,
            setup.max_new_tokens,
            setup.has_turns,
        )
        self._tiling = tiling
        self._stop_tokens = setup.stop_tokens
        self._stop_strings = StopStrings(setup.stop_strings, setup.tokenizer) if setup.stop_strings else None
        self.shardings = tensor_shardings(arch, mesh)
        self._weights: Weights = {}
        self._waiting: deque[Request] = deque()
        self._drawn_before_preemption: dict[int, Output] = {}
        self._slots = Slots(tiling)
        self._prompts = empty_cache(arch, mesh, setup.dtype, tiling.prompts, setup.longest_prompt)
        self._answers = empty_cache(arch, mesh, setup.dtype, tiling.slots, setup.max_new_tokens)
        self._scratch = empty_cache(arch, mesh, setup.dtype, 1, setup.longest_prompt + setup.max_new_tokens)
        """Every prefill writes into this one row, from which the result is copied to the other two caches."""
        self._memories = MemoryRows(arch, mesh, setup.dtype, tiling)
        self._prefilled: Tokens | None = None
        """The prompt that the scratch row holds."""
        self._returns_routing = setup.returns_routing
        self._prefilled_routing: list[Choices] = []
        self._prompt_routing: dict[int, list[Choices]] = {}
        """These two have the experts of the prompt in the scratch row, and of that in each row of `_prompts`."""
        self._chunk = min(PREFILL_CHUNK, PREFILL_STEP * math.ceil(setup.longest_prompt / PREFILL_STEP))
        self._short_chunk = min(SHORT_CHUNK, self._chunk) if on_cpu and setup.has_turns else self._chunk
        self._paused = PausedConversations(tiling, setup.max_new_tokens)
        self.prefilled_tokens = 0
        self._compile(setup, mesh)

    def _compile(self, setup: SamplerSetup, mesh: Mesh) -> None:
        """Compiles every program that the engine will run, several at a time."""
        arch, tiling = setup.model.architecture, self._tiling

        def run_prefill(
            kept: Kept, weights: Weights, tokens: jax.Array, start: jax.Array, count: jax.Array, row: jax.Array
        ) -> tuple[Kept, jax.Array | None]:
            return prefill(Decoder(arch, mesh, setup.dtype, weights), kept, tokens, start, count, row)

        def run_decode(span: int, kept: Kept, prompts: Cache, weights: Weights, tile: Tile) -> tuple[Kept, Drawn]:
            decoder = Decoder(arch, mesh, setup.dtype, weights)
            sharing = (tiling.prompts, tiling.members) if tiling.in_place(len(tile.token)) else None
            reading = Reading(sharing, tiling.rows_at_once(span))
            return decode(decoder, kept, prompts, tile, setup.stop_tokens, span, reading, setup.returns_routing)

        weights = {
            name: jax.ShapeDtypeStruct(parameter.shape, setup.dtype, sharding=self.shardings[name])
            for name, parameter in by_tensor_name(arch).items()
        }
        cached = cache_sharding(arch, mesh)
        zero = np.int32(0)
        with ThreadPoolExecutor() as compilers:

            def compiled(function: Callable[..., Any], outputs: Any, *arguments: Any) -> Future[Any]:
                lowered = jax.jit(function, donate_argnums=0, out_shardings=outputs).lower(*arguments)
                return compilers.submit(lowered.compile)

            memories = self._memories.arrays
            state = ((self._answers, memories), self._prompts, weights)
            outputs = ((cached, self._memories.shardings), sharding(mesh))
            decodes = {
                (width, span): compiled(partial(run_decode, span), outputs, *state, self._slots.describe({}, width))
                for width, span in product(tiling.widths, tiling.spans)
            }
            scratch = (self._scratch, memories)
            prefills = {
                size: compiled(run_prefill, outputs, scratch, weights, np.zeros(size, np.int32), zero, zero, zero)
                for size in {self._chunk, self._short_chunk}
            }
            keep_prompt = compiled(keep, cached, self._prompts, self._scratch, zero, zero)
            keep_answer = compiled(keep, cached, self._answers, self._scratch, zero, zero)
            if setup.has_turns:
                self._compile_paging(cached)
        self._decode = {shape: program.result() for shape, program in decodes.items()}
        self._prefill = {size: program.result() for size, program in prefills.items()}
        self._keep_prompt = keep_prompt.result()
        self._keep_answer = keep_answer.result()

    def _compile_paging(self, cached: list[NamedSharding | None]) -> None:
        """Compiles the programs that move a paused conversation's keys and values to the host and back."""
        zero = np.int32(0)
        read = jax.jit(partial(read_page, self._paused.page_size), out_shardings=cached)
        self._read_prompt = read.lower(self._prompts, zero, zero).compile()
        self._read_answer = read.lower(self._answers, zero, zero).compile()
        page = jax.device_get(self._read_answer(self._answers, zero, zero))
        write = jax.jit(write_page, donate_argnums=0, in_shardings=(cached, cached, None), out_shardings=cached)
        self._write_page = write.lower(self._scratch, page, zero).compile()

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> list[Output]:
        """Prefills the waiting requests that there is room for. If there are none, it decodes one tile."""
        before = len(self._waiting)
        while self._waiting and (admitted := self._slots.admit(self._waiting[0])):
            self._waiting.popleft()
            self._fill_caches(*admitted)
        if len(self._waiting) < before or not self._slots.live:
            # Wait for the prefill, so that requests added meanwhile join the first decode.
            jax.block_until_ready(self._scratch)
            return []

        answers, width, span = self._slots.next_tile()
        tile = self._slots.describe(answers, width)
        kept, drawn = self._decode[width, span](
            (self._answers, self._memories.arrays), self._prompts, self._weights, tile
        )
        self._answers, self._memories.arrays = kept
        drawn = jax.device_get(drawn)
        tokens, logprobs, counts = drawn.tokens.tolist(), drawn.logprobs.tolist(), drawn.count.tolist()
        finished = []
        for row, answer in answers.items():
            length = answer.length
            stopped = self._extend(answer, tokens[row][: counts[row]], logprobs[row][: counts[row]])
            if drawn.routing is not None:
                # A view would keep the whole tile's array alive.
                answer.routing.append(drawn.routing[row, : answer.length - length].copy())
            if stopped or answer.length == answer.request.sampling.max_new_tokens:
                finished.append(self._with_earlier_tokens(answer.output("stop" if stopped else "length")))
                # A stop string is found only after its burst, when a memory has taken in the tokens that follow it.
                memory_is_ahead = bool(self._memories.arrays) and answer.length - length < counts[row]
                if stopped and answer.request.conversation and not memory_is_ahead:
                    self._pause(answer)
                self._slots.release(answer)
        return finished

    def forget(self, conversation: str) -> None:
        self._paused.forget(conversation)

    def abort(self) -> list[Output]:
        outputs = [answer.output(None) for answer in self._slots.live.values()]
        outputs += [Output(request.id, (), (), None) for request in self._waiting]
        self._slots = Slots(self._tiling)
        self._waiting.clear()
        return [self._with_earlier_tokens(output) for output in outputs]

    def preempt(self) -> int:
        running = list(self._slots.live.values())
        # The oldest answer ends up at the front of the queue.
        for answer in reversed(running):
            request = answer.request
            self._drawn_before_preemption[request.id] = self._with_earlier_tokens(answer.output(None))
            self._waiting.appendleft(replace(request, sampled=(*request.sampled, *answer.tokens)))
        self._forget_caches()
        return len(running)

    def load_weights(self, snapshot: Snapshot) -> None:
        self._forget_caches()
        # Each tensor replaces its predecessor at once, so the device never holds two models.
        for name, where in self.shardings.items():
            self._weights[name] = snapshot.tensor(name, where)

    def checksums(self) -> dict[str, int]:
        return checksums(self._weights)

    def _extend(self, answer: Answer, tokens: list[int], logprobs: list[float]) -> bool:
        """Adds the tokens to the answer, up to any stop string. Returns whether a stop string or token has ended it."""
        checked = len(answer.tokens)
        answer.tokens += tokens
        answer.logprobs += logprobs
        end = self._stop_strings.end(answer.request, answer.tokens, checked) if self._stop_strings else None
        if end is not None:
            del answer.tokens[end:], answer.logprobs[end:]
        return end is not None or answer.tokens[-1] in self._stop_tokens

    def _forget_caches(self) -> None:
        """Marks every row of the caches as free, so that none of their keys and values is used again."""
        self._slots = Slots(self._tiling)
        self._prefilled = None
        self._paused.clear()

    def _with_earlier_tokens(self, output: Output) -> Output:
        """Takes what the request drew before it was preempted, and puts that in front of the output."""
        earlier = self._drawn_before_preemption.pop(output.id, None)
        if earlier is None:
            return output
        return replace(output, tokens=earlier.tokens + output.tokens, logprobs=earlier.logprobs + output.logprobs)

    def _pause(self, answer: Answer) -> None:
        """Copies what is cached of a conversation to the host, so that its slot is free until the next turn."""
        self._paused.keep(
            answer,
            read_prompt=lambda start: self._read_prompt(self._prompts, np.int32(answer.prompt), np.int32(start)),
            read_answer=lambda start: self._read_answer(self._answers, np.int32(answer.slot), np.int32(start)),
            prompt_routing=self._prompt_routing[answer.prompt],
            read_prompt_memories=partial(self._memories.read, self._memories.of_prompt(answer.prompt)),
            memories=self._memories.read(answer.slot),
        )

    def _fill_caches(self, answer: Answer, new_prompt: bool) -> None:
        """Caches the answer's prompt if it is new, and any tokens that the answer has already."""
        # The last token is left to the first decode step, so that only one program draws tokens.
        prompt, sampled = answer.request.prompt, answer.request.sampled
        paused = self._paused.find(answer.request) or Paused()
        memories = self._memories
        if (new_prompt or sampled) and prompt != self._prefilled:
            if kept := self._paused.find_prompt(prompt):
                self._restore_from(0, kept.pages)
                memories.write(kept.memories, memories.scratch)
                self._prefilled_routing = kept.routing
            else:
                memories.copy(memories.blank, memories.scratch)
                self._prefilled_routing = self._prefill_from(0, prompt[:-1], self._chunk, memories.scratch)
            self._prefilled = prompt
        if new_prompt:
            self._prompts = self._keep_prompt(self._prompts, self._scratch, np.int32(answer.prompt), np.int32(0))
            memories.copy(memories.scratch, memories.of_prompt(answer.prompt))
            self._prompt_routing[answer.prompt] = self._prefilled_routing
        if paused.memories:
            memories.write(paused.memories, answer.slot)
        else:
            memories.copy(memories.of_prompt(answer.prompt), answer.slot)
        # A conversation's earlier turns have reported the experts of all that was kept from them.
        if not paused.tokens:
            answer.routing += self._prompt_routing[answer.prompt]
        if sampled:
            start = len(prompt) - 1
            self._restore_from(start, paused.pages)
            rest = (prompt[-1:] + sampled[:-1])[len(paused.tokens) :]
            chunk = self._short_chunk if len(rest) <= 2 * self._short_chunk else self._chunk
            answer.routing += self._prefill_from(start + len(paused.tokens), rest, chunk, answer.slot)
            self._answers = self._keep_answer(self._answers, self._scratch, np.int32(answer.slot), np.int32(start))
        if memories.arrays and self._stop_strings and answer.request.conversation:
            # If a stop string leaves the memory ahead of the turn's end, the next turn goes on from here instead.
            self._pause(answer)

    def _restore_from(self, start: int, pages: Sequence[Cache]) -> None:
        for number, page in enumerate(pages):
            self._scratch = self._write_page(self._scratch, page, np.int32(start + number * self._paused.page_size))

    def _prefill_from(self, start: int, tokens: Tokens, chunk: int, memory_row: int) -> list[Choices]:
        """Computes the tokens into the scratch row and a row of memories. Returns their experts, if asked for."""
        self.prefilled_tokens += len(tokens)
        padded = np.pad(np.array(tokens, np.int32), (0, -len(tokens) % chunk))
        routing = []
        for at in range(0, len(tokens), chunk):
            part, count = padded[at : at + chunk], min(chunk, len(tokens) - at)
            where = np.int32(start + at), np.int32(count), np.int32(memory_row)
            kept, choices = self._prefill[chunk]((self._scratch, self._memories.arrays), self._weights, part, *where)
            self._scratch, self._memories.arrays = kept
            routing.append(choices)
        if not (self._returns_routing and routing):
            return []
        return [np.concatenate(jax.device_get(routing))[: len(tokens)]]
