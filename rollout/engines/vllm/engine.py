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
import jax.numpy as jnp

from policy.base.errors import PacelineError
from policy.parameters import Parameter, by_tensor_name
from policy.sharding import make_mesh, tensor_shardings
from policy.snapshot import Snapshot, checksums
from rollout.engines.interface import Output, Request
from rollout.engines.stop_strings import StopStrings
from rollout.setup import SamplerSetup

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# tpu-inference's Qwen models keep Hugging Face's names. Its Llama does not.
LLAMA_NAMES = {"model.embed.embedding": EMBEDDING, "model.lm_head": HEAD}
LLAMA_SUFFIXES = {"kernel": "weight", "scale": "weight"}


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

        from rollout.engines.vllm.kernel import block_overrides, round_length, unrounded_shape

        self._arch = setup.model.architecture
        self._stop_tokens = setup.stop_tokens
        self._stop_strings = StopStrings(setup.stop_strings, setup.tokenizer) if setup.stop_strings else None
        self._parameters = by_tensor_name(self._arch)
        self.prefilled_tokens = 0
        self._added: list[Request] = []
        self._groups: dict[str, _Group] = {}
        self._latest: dict[int, Any] = {}
        """The newest result of each unfinished request. It is None until the first token."""
        shape = round_length(unrounded_shape(setup, len(devices)))
        for variable, blocks in block_overrides(shape).items():
            os.environ.setdefault(variable, blocks)
        # Ray shows an actor's output on the driver's terminal.
        print("vLLM is compiling the model for each batch size. The first time, this can take minutes.", flush=True)
        started = time.monotonic()
        self._llm = LLM(
            str(setup.model.folder(weights=False)),
            # The first snapshot replaces every tensor, so no sampler downloads the model.
            load_format="dummy",
            hf_overrides=self._arch.config_overrides,
            dtype=setup.dtype,
            seed=setup.seed,
            skip_tokenizer_init=True,
            # This keeps the model's own top-k, top-p and penalties out.
            generation_config="vllm",
            # By default, vLLM's logprobs leave the temperature out.
            logprobs_mode="processed_logprobs",
            enable_prefix_caching=True,
            # With this on, a request that is preempted for lack of KV cache silently goes on from a wrong token.
            async_scheduling=False,
            max_model_len=shape.max_model_len,
            max_num_seqs=shape.max_num_seqs,
            max_num_batched_tokens=shape.max_num_batched_tokens,
            gpu_memory_utilization=setup.vllm_memory_fraction,
            tensor_parallel_size=len(devices),
            additional_config={"sharding": {"sharding_strategy": {"device_indexes": [d.id for d in devices]}}},
        )
        print(f"vLLM is ready after {time.monotonic() - started:.0f} s.", flush=True)
        self._engine = self._llm.llm_engine
        # vLLM's exit hook takes the model for a PyTorch module, and raises.
        self._engine._finalizer.detach()
        self._runner = self._engine.model_executor.driver_worker.model_runner
        self._shardings = tensor_shardings(self._arch, make_mesh(list(self._runner.mesh.devices.flat), len(devices)))

    def add(self, request: Request) -> None:
        self._added.append(request)
        self._latest[request.id] = None

    def step(self) -> list[Output]:
        for _, alike in groupby(self._added, lambda request: (request.prompt, request.sampled, request.sampling)):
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
                    so_far = [*request.sampled, *answer.token_ids]
                    stopped = bool(self._stop_strings.end(so_far, len(so_far) - 1, request.turn_start))
                if stopped or answer.finished():
                    output = self._take(request.id)
                    finished.append(replace(output, finish="stop") if stopped else output)
            if stopped and not result.finished:
                self._engine.abort_request([group.internal_id], internal=True)
            if stopped or result.finished:
                del self._groups[result.request_id]
        return finished

    def forget(self, conversation: str) -> None:
        """The prefix cache serves a conversation's history, and drops what has gone unused for longest by itself."""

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
        # Tensors are replaced one by one, so there is no need to free the KV cache to make room.
        self._llm.collective_rpc("start_weight_update", kwargs={"free_kv_cache": False})
        self._runner.state_leaves = ()
        variables = self._variables()
        # Started without weights, a tied Llama has a second variable for its head.
        twin = variables.pop(HEAD, None) if self._arch.tied else None
        # Tensors are taken in the snapshot's order, because its chunks arrive in that order.
        for name, parameter in self._parameters.items():
            variable = variables[name]
            old = variable.get_value()
            new = snapshot.tensor(name, self._shardings[name])
            new = _to_engine_layout(new, parameter, self._arch.head_size, old.shape)
            variable.set_value(jax.device_put(new, old.sharding).block_until_ready())
        if twin is not None:
            twin.set_value(jax.device_put(variables[EMBEDDING].get_value(), twin.get_value().sharding))
        # The runner executes a cached copy of the leaves; without this it keeps the old weights.
        self._llm.collective_rpc("refresh_model_state_leaves")
        self._llm.collective_rpc("finish_weight_update")

    def checksums(self) -> dict[str, int]:
        executed = jax.tree.unflatten(jax.tree.structure(self._runner.state), self._runner.state_leaves)
        tensors = {name: variable.get_value() for name, variable in self._variables(executed).items()}
        for name, tensor in tensors.items():
            if name in self._parameters and "kv_heads" in self._parameters[name].axes:
                # A KV head that is repeated across devices counts once.
                copies = tensor.shape[-2] // self._arch.kv_heads
                tensors[name] = tensor[..., ::copies, :] if copies > 1 else tensor
        sums = checksums(tensors)
        if self._arch.tied and sums.get(HEAD) == sums[EMBEDDING]:
            del sums[HEAD]
        return sums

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
            detokenize=False,
        )
        name = str(first.id)
        prompt = {"prompt_token_ids": [*first.prompt, *first.sampled]}
        self._groups[name] = _Group(self._engine.add_request(name, prompt, parameters), requests)

    def _variables(self, state: Any = None) -> dict[str, Any]:
        """Returns the variables of `state`, or else of the runner's own state, by their Hugging Face names."""
        found = {}
        for path, variable in (self._runner.state if state is None else state).flat_state():
            if path[0] != "rng":
                name = ".".join(map(str, (*path[:-1], LLAMA_SUFFIXES.get(path[-1], path[-1]))))
                found[LLAMA_NAMES.get(name, name)] = variable
        return found

    def _take(self, request_id: int) -> Output:
        """Returns what the request has drawn so far, and forgets the request."""
        result = self._latest.pop(request_id)
        if result is None:
            return Output(request_id, (), (), None)
        if result.finish_reason not in (None, "stop", "length"):
            raise RuntimeError(f"vLLM ended a request with '{result.finish_reason}'.")
        tokens = tuple(result.token_ids)
        logprobs = tuple(candidates[token].logprob for token, candidates in zip(tokens, result.logprobs, strict=True))
        return Output(request_id, tokens, logprobs, result.finish_reason)


@jax.jit(static_argnums=(1, 2, 3))
def _to_engine_layout(tensor: jax.Array, parameter: Parameter, head_size: int, shape: tuple[int, ...]) -> jax.Array:
    """Converts a tensor from Hugging Face's layout, (out, in), to tpu-inference's `shape`.

    That is (in, out), with an axis of its own for the heads. Heads are padded, and KV heads may be repeated.
    """
    if parameter.key == "embedding":
        return tensor
    tensor = tensor.T
    for axis, name in enumerate(reversed(parameter.axes)):
        if name in ("heads", "kv_heads"):
            tensor = tensor.reshape(*tensor.shape[:axis], -1, head_size, *tensor.shape[axis + 1 :])
            # With more devices than KV heads, each device holds a copy of its head.
            tensor = jnp.repeat(tensor, shape[axis] // tensor.shape[axis], axis=axis)
    return jnp.pad(tensor, [(0, wanted - held) for wanted, held in zip(shape, tensor.shape, strict=True)])
