"""The embedded engine: the learner's own decoder, with a KV cache and slots that are refilled as answers end.

Its three programs have one shape each and are compiled at the start, so nothing compiles during a run.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from policy.decoder import Decoder, Weights
from policy.episodes import Finish, Tokens
from policy.parameters import by_tensor_name
from policy.sharding import make_mesh, sharding, tensor_shardings
from policy.snapshot import Snapshot, checksums
from rollout.decoding import Drawn, Slots, decode, prefill
from rollout.engine import Output, Request
from rollout.kv_cache import Cache, cache_sharding, copy_to_slot, empty_cache
from rollout.setup import SamplerSetup

BURST = 8
"""Tokens decoded in one round trip to the device."""
PREFILL_CHUNK = 256


@dataclass
class _Answer:
    request: Request
    uniforms: np.ndarray
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.request.sampled) + len(self.tokens)

    def output(self, finish: Finish | None) -> Output:
        return Output(self.request.id, tuple(self.tokens), tuple(self.logprobs), finish)


class JaxEngine:
    def __init__(self, setup: SamplerSetup, devices: Sequence[jax.Device]) -> None:
        arch, mesh = setup.model.architecture, make_mesh(devices, len(devices))
        length = setup.longest_prompt + setup.max_new_tokens
        self._stop_tokens = setup.stop_tokens
        self._shardings = tensor_shardings(arch, mesh)
        self._weights: Weights = {}
        self._waiting: deque[Request] = deque()
        self._slots: list[_Answer | None] = [None] * setup.concurrent_episodes
        self._cache = empty_cache(arch, mesh, setup.dtype, len(self._slots), length)
        # One more slot, in which prompts are prefilled, and the tokens that it holds.
        self._scratch = empty_cache(arch, mesh, setup.dtype, 1, length)
        self._prefilled: Tokens | None = None
        self._chunk = min(PREFILL_CHUNK, 8 * math.ceil(setup.longest_prompt / 8))

        def run_prefill(cache: Cache, weights: Weights, tokens: jax.Array, start: jax.Array) -> Cache:
            return prefill(Decoder(arch, mesh, setup.dtype, weights), cache, tokens, start)

        def run_decode(cache: Cache, weights: Weights, slots: Slots) -> tuple[Cache, Drawn]:
            return decode(Decoder(arch, mesh, setup.dtype, weights), cache, slots, setup.stop_tokens)

        def compiled(function: Callable[..., Any], outputs: Any, *arguments: Any) -> Callable[..., Any]:
            return jax.jit(function, donate_argnums=0, out_shardings=outputs).lower(*arguments).compile()

        weights = {
            name: jax.ShapeDtypeStruct(parameter.shape, setup.dtype, sharding=self._shardings[name])
            for name, parameter in by_tensor_name(arch).items()
        }
        cached, zero = cache_sharding(arch, mesh), np.int32(0)
        self._prefill = compiled(run_prefill, cached, self._scratch, weights, np.zeros(self._chunk, np.int32), zero)
        self._copy_to_slot = compiled(copy_to_slot, cached, self._cache, self._scratch, zero)
        self._decode = compiled(run_decode, (cached, sharding(mesh)), self._cache, weights, self._describe_slots())

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def step(self) -> list[Output]:
        # Decoding costs the same however few slots are live, so filling them comes first.
        if self._waiting and None in self._slots:
            while self._waiting and None in self._slots:
                self._admit(self._waiting.popleft(), self._slots.index(None))
            # Wait for the prefill, so that requests added meanwhile join the first decode.
            jax.block_until_ready(self._cache)
            return []

        self._cache, drawn = self._decode(self._cache, self._weights, self._describe_slots())
        drawn = jax.device_get(drawn)
        finished = []
        for slot, answer in enumerate(self._slots):
            if answer:
                answer.tokens += drawn.tokens[slot, : drawn.count[slot]].tolist()
                answer.logprobs += drawn.logprobs[slot, : drawn.count[slot]].tolist()
                stopped = answer.tokens[-1] in self._stop_tokens
                if stopped or answer.length == answer.request.sampling.max_new_tokens:
                    finished.append(answer.output("stop" if stopped else "length"))
                    self._slots[slot] = None
        return finished

    def abort(self) -> list[Output]:
        outputs = [answer.output(None) for answer in self._slots if answer]
        outputs += [Output(request.id, (), (), None) for request in self._waiting]
        self._slots = [None] * len(self._slots)
        self._waiting.clear()
        return outputs

    def load_weights(self, snapshot: Snapshot) -> None:
        self._prefilled = None
        # Each tensor replaces its predecessor at once, so the device never holds two models.
        for name, where in self._shardings.items():
            self._weights[name] = snapshot.tensor(name, where)

    def checksums(self) -> dict[str, int]:
        return checksums(self._weights)

    def _admit(self, request: Request, slot: int) -> None:
        # The last token is left to the first decode step, so that only one program draws tokens.
        context = (request.prompt + request.sampled)[:-1]
        if context != self._prefilled:
            padded = np.pad(np.array(context, np.int32), (0, -len(context) % self._chunk))
            for start in range(0, len(context), self._chunk):
                chunk = padded[start : start + self._chunk]
                self._scratch = self._prefill(self._scratch, self._weights, chunk, np.int32(start))
            self._prefilled = context
        self._cache = self._copy_to_slot(self._cache, self._scratch, np.int32(slot))
        uniforms = np.random.default_rng(request.seed).random(request.sampling.max_new_tokens + BURST, np.float32)
        self._slots[slot] = _Answer(request, uniforms)

    def _describe_slots(self) -> Slots:
        size = len(self._slots)
        token, position, left, top_k = np.zeros((4, size), np.int32)
        temperature, top_p = np.ones((2, size), np.float32)
        uniforms = np.zeros((size, BURST), np.float32)
        for slot, answer in enumerate(self._slots):
            if answer:
                request, sampling = answer.request, answer.request.sampling
                token[slot] = (answer.tokens or request.sampled or request.prompt)[-1]
                position[slot] = len(request.prompt) + answer.length - 1
                left[slot] = sampling.max_new_tokens - answer.length
                temperature[slot], top_k[slot], top_p[slot] = sampling.temperature, sampling.top_k, sampling.top_p
                uniforms[slot] = answer.uniforms[answer.length : answer.length + BURST]
        return Slots(token, position, left, temperature, top_k, top_p, uniforms)
