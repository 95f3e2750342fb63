"""Runs vLLM with tpu-inference inside the sampler's process.

tpu-inference has no call that takes weights (`update_weights` does nothing), so the swap writes into the
runner's own state. That ties this file to the release pinned in pyproject.toml. The process must have
called `prepare_for_vllm` first.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import jax
import numpy as np

from policy.base.errors import PacelineError
from policy.base.routing import Choices, choice_dtype
from policy.sharding import make_mesh, tensor_shardings
from policy.snapshot import Snapshot
from rollout.engines.interface import Output, Request
from rollout.engines.stop_strings import StopStrings
from rollout.engines.vllm.cache_size import STATES_PER_EPISODE
from rollout.engines.vllm.flax_weights import FlaxWeights
from rollout.engines.vllm.limits import runs_on_torchax
from rollout.engines.vllm.model_options import model_options
from rollout.engines.vllm.torchax_weights import TorchaxWeights
from rollout.setup import SamplerSetup


@dataclass
class _Group:
    """Requests with the same prompt and sampling, which vLLM gets as one request for several answers."""

    internal_id: str
    members: list[Request]
    is_counted: bool = False
    """Whether its prefill is in `prefilled_tokens`."""


class VllmEngine:
    def __init__(self, setup: SamplerSetup, devices: Sequence[jax.Device]) -> None:
        from vllm import LLM

        from rollout.engines.vllm.kernel import block_overrides, round_lengths, unrounded_shapes

        arch = setup.model.architecture
        self._stop_tokens = setup.stop_tokens
        self._stop_strings = StopStrings(setup.stop_strings, setup.tokenizer) if setup.stop_strings else None
        self.prefilled_tokens = 0
        self._added: list[Request] = []
        self._groups: dict[str, _Group] = {}
        self._latest: dict[int, Any] = {}
        """The newest result of each unfinished request. It is None until the first token."""
        self._expert_dtype = choice_dtype(arch.experts.count) if arch.experts and setup.returns_routing else None
        self._routed_tokens: dict[str, int] = {}
        """How many of each conversation's tokens have had their routing returned since the last weight swap."""
        shapes = round_lengths(unrounded_shapes(setup, len(devices)))
        shape = shapes[0]
        for variable, blocks in block_overrides(*shapes).items():
            os.environ.setdefault(variable, blocks)
        # Ray shows an actor's output on the driver's terminal.
        print("vLLM is compiling the model for each batch size. The first time, this can take minutes.", flush=True)
        started = time.monotonic()
        with model_options(setup.model) as options:
            self._llm = LLM(
                **options,
                dtype=setup.dtype,
                seed=setup.seed,
                skip_tokenizer_init=True,
                # This keeps the model's own top-k, top-p and penalties out.
                generation_config="vllm",
                # By default, vLLM's logprobs leave the temperature out.
                logprobs_mode="processed_logprobs",
                # tpu-inference finds this many of the likeliest tokens at every step, whatever the requests ask for.
                max_logprobs=1,
                enable_prefix_caching=True,
                enable_return_routed_experts=setup.returns_routing,
                # With this on, a request that is preempted for lack of KV cache silently goes on from a wrong token.
                async_scheduling=False,
                max_model_len=shape.max_model_len,
                max_num_seqs=shape.max_num_seqs,
                max_num_batched_tokens=shape.max_num_batched_tokens,
                gpu_memory_utilization=setup.vllm_memory_fraction,
                tensor_parallel_size=len(devices),
                additional_config={
                    "sharding": {"sharding_strategy": {"device_indexes": [d.id for d in devices]}},
                    "custom_mamba_cache_multiplier": STATES_PER_EPISODE,
                },
            )
        print(f"vLLM is ready after {time.monotonic() - started:.0f} s.", flush=True)
        self._engine = self._llm.llm_engine
        # vLLM's exit hook takes the model for a PyTorch module, and raises.
        self._engine._finalizer.detach()
        self._runner = self._engine.model_executor.driver_worker.model_runner
        self.shardings = tensor_shardings(arch, make_mesh(list(self._runner.mesh.devices.flat), len(devices)))
        self._weights: TorchaxWeights | FlaxWeights
        if runs_on_torchax(arch):
            self._weights = TorchaxWeights(self._runner, arch, setup.dtype, self.shardings)
        else:
            self._weights = FlaxWeights(self._runner, arch, self.shardings)

    def add(self, request: Request) -> None:
        self._added.append(request)
        self._latest[request.id] = None

    def step(self) -> list[Output]:
        for _, alike in groupby(self._added, self._what_vllm_is_asked):
            self._submit(list(alike))
        self._added.clear()
        finished = []
        for result in self._engine.step():
            group = self._groups[result.request_id]
            if not group.is_counted:
                group.is_counted = True
                self.prefilled_tokens += len(result.prompt_token_ids) - result.num_cached_tokens
            stopped = False
            for answer in result.outputs:
                request = group.members[answer.index]
                self._latest[request.id] = answer
                # A step adds one token, so only the last one has not been checked.
                if self._stop_strings and answer.token_ids:
                    stopped = bool(self._stop_strings.end(request, answer.token_ids, len(answer.token_ids) - 1))
                if stopped or answer.finished():
                    output = self._take(request.id)
                    if self._expert_dtype is not None:
                        output = replace(output, routing=self._routing(request, answer, group))
                    finished.append(replace(output, finish="stop") if stopped else output)
            if stopped and not result.finished:
                self._engine.abort_request([group.internal_id], internal=True)
            if stopped or result.finished:
                del self._groups[result.request_id]
        return finished

    def forget(self, conversation: str) -> None:
        """The prefix cache serves a conversation's history, and drops what has gone unused for longest by itself."""
        self._routed_tokens.pop(conversation, None)

    def abort(self) -> list[Output]:
        # Given the public id, vLLM would abort a group's answers but remember the group for ever.
        self._engine.abort_request([group.internal_id for group in self._groups.values()], internal=True)
        self._groups.clear()
        self._added.clear()
        return [self._take(request_id) for request_id in list(self._latest)]

    def preempt(self) -> int:
        running = len(self._engine.engine_core.engine_core.scheduler.running)
        # The scheduler preempts as it does when the KV cache is full. Emptying the prefix cache too makes it compute
        # every key and value again. It raises if it cannot.
        self._llm.reset_prefix_cache(reset_running_requests=True)
        return running

    def load_weights(self, snapshot: Snapshot) -> None:
        if not self._llm.reset_prefix_cache():
            raise PacelineError(
                f"The weight swap to version {snapshot.version} failed: vLLM would not drop its prefix cache, and "
                "would have gone on with keys and values of the old weights."
            )
        self._routed_tokens.clear()
        # Tensors are replaced one by one, so there is no need to free the KV cache to make room.
        self._llm.collective_rpc("start_weight_update", kwargs={"free_kv_cache": False})
        self._weights.load(snapshot)
        # The runner executes a cached copy of the leaves; without this it keeps the old weights.
        self._llm.collective_rpc("refresh_model_state_leaves")
        self._llm.collective_rpc("finish_weight_update")

    def checksums(self) -> dict[str, int]:
        return self._weights.checksums()

    def _what_vllm_is_asked(self, request: Request) -> tuple[Any, ...]:
        return request.prompt, request.sampled, request.sampling, self._first_unrouted(request)

    def _submit(self, requests: list[Request]) -> None:
        from vllm import SamplingParams

        first, sampling = requests[0], requests[0].sampling
        # vLLM refuses several greedy answers to one request, and cannot abort just one of several.
        if (sampling.temperature == 0 or self._stop_strings) and len(requests) > 1:
            for request in requests:
                self._submit([request])
            return
        parameters = SamplingParams(
            n=len(requests),
            max_tokens=sampling.max_new_tokens - len(first.sampled),
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            # Only these tokens end an answer, as on the embedded engine.
            stop_token_ids=list(self._stop_tokens),
            ignore_eos=True,
            # A value of 0 should give the chosen token's logprob, but gives none.
            logprobs=1,
            # Otherwise vLLM keeps a dict of objects for each token, which the garbage collector goes through.
            flat_logprobs=True,
            detokenize=False,
            routed_experts_prompt_start=self._first_unrouted(first),
        )
        name = str(first.id)
        prompt = {"prompt_token_ids": [*first.prompt, *first.sampled]}
        self._groups[name] = _Group(self._engine.add_request(name, prompt, parameters), requests)

    def _first_unrouted(self, request: Request) -> int:
        """Returns the position of the request's first token whose routing an earlier turn has not returned."""
        return self._routed_tokens.get(request.conversation, 0) if request.conversation else 0

    def _routing(self, request: Request, answer: Any, group: _Group) -> Choices:
        """Returns the experts that were chosen for a request that has just ended, from `_first_unrouted` on.

        tpu-inference keeps each token's experts beside its keys and values, so a hit in the prefix cache has them too.
        """
        choices = answer.routed_experts
        if not answer.finished():
            # A stop string has ended it. vLLM hands out the experts only for an answer that it has ended itself.
            choices = np.concatenate(
                self._engine.output_processor.request_states[group.internal_id].routed_experts_chunks
            )
        if request.conversation:
            self._routed_tokens[request.conversation] = self._first_unrouted(request) + len(choices)
        return choices.astype(self._expert_dtype)

    def _take(self, request_id: int) -> Output:
        """Returns what the request has drawn so far, and forgets the request."""
        result = self._latest.pop(request_id)
        if result is None:
            return Output(request_id, (), (), None)
        if result.finish_reason not in (None, "stop", "length"):
            raise RuntimeError(f"vLLM ended a request with '{result.finish_reason}'.")
        tokens, flat = tuple(result.token_ids), result.logprobs
        # Each position lists the token that was drawn, and then the likeliest one.
        if tuple(flat.token_ids[start] for start in flat.start_indices) != tokens:
            raise RuntimeError("vLLM returned logprobs for other tokens than it drew.")
        logprobs = tuple(flat.logprobs[start] for start in flat.start_indices)
        return Output(request_id, tokens, logprobs, result.finish_reason)
