"""The learner holds the weights, and makes their next version from one step's groups.

Over several hosts, every rank gets all groups, packs them alike, and puts its own rows on its devices.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import batched, chain
from statistics import fmean
from typing import cast

import jax
import numpy as np

from learner.advantages import advantages
from learner.branch import starting_weights
from learner.checkpoint import Checkpoints
from learner.examples import Example, MiniBatch, mini_batch
from learner.gap import Compared, compare, find_disagreement, gap_metrics
from learner.gradient import Program, Sums, accumulate, measure
from learner.lora import export_adapter
from learner.optimizer import State, learning_rate
from learner.packing import MicroBatch, pack, tighten, unpack
from learner.programs import Programs
from learner.recheck import LEAST_RECHECKED, recheck_row_tokens, worth_rechecking
from learner.replay import Load, load_metrics, routed_by
from learner.setup import LearnerSetup, Update, rows_per_shard
from policy.attention import choose_kernel, row_shape
from policy.base.config import Dtype
from policy.base.episodes import Group
from policy.base.errors import PacelineError
from policy.base.metric_names import Metric
from policy.base.storage import open_path
from policy.decoder import Weights
from policy.files.huggingface import export
from policy.parameters import parameters
from policy.sharding import make_mesh, place, sharding
from policy.snapshot import DeviceSnapshot

type Moved = Callable[[], None]
"""The learner calls this at each micro-batch and each part of the export, so the driver can tell work from a hang."""


@dataclass(frozen=True)
class Gradient:
    arrays: Weights
    sums: Sums
    measured: list[Example]
    """The examples that ran, each with its log π_old."""
    loads: list[Load]
    """The load on the experts in each micro-batch. It is empty for a dense model."""


class Learner:
    def __init__(self, setup: LearnerSetup, devices: Sequence[jax.Device], compile_ahead: bool = False) -> None:
        """`compile_ahead` compiles all that a step may need while the weights load and the first step is sampled."""
        self.setup, self.version, self._objective = setup, setup.start, setup.rl.objective
        self.arch = setup.model.architecture
        self.mesh = make_mesh(devices, setup.tensor_parallel, setup.expert_parallel)
        self.kernel = choose_kernel(self.mesh, self.arch, setup.dtype)
        if setup.checkpoints:
            self.checkpoints = Checkpoints(open_path(setup.checkpoints))
        self._programs = Programs(self.arch, self.mesh, setup.dtype, setup.optimizer, setup.lora)
        self._compiling = self._start_compiling() if compile_ahead and setup.trains else []
        self.state = self._first_state() if setup.trains else cast(State, {"weights": self._only_weights()})
        # From the starting model on a resume too, or the KL would return to 0 at each restart.
        needed = setup.lora or (setup.rl.kl_weight and setup.trains)
        self.reference = self._starting_weights(setup.dtype) if needed else None
        self._earlier: dict[int, Weights] = {}
        """The last `rl.max_lag` versions before the newest, in `model.dtype`."""

    def learn(self, groups: Sequence[Group], moved: Moved = lambda: None) -> Update:
        """Takes one step on the groups, which makes the next version, and returns the step's metrics."""
        step = self.version + 1
        rl = self.setup.rl
        while self._compiling:
            self._compiling.pop().result()
        by_group = advantages(groups, self._objective)
        rate = learning_rate(self.setup.optimizer, step, self.setup.steps)
        parts = self.mini_batches(groups, by_group)
        # The first update measures its own π_old as it goes. For the others it must be done before the weights move.
        measured = [[], *(self._measure_part(part, moved) for part in parts[1:])]
        sums, losses, norms, loads = [], [], [], []
        optimizer_s = 0.0
        for update_number in range(rl.passes * len(parts)):
            index = update_number % len(parts)
            part = parts[index]
            gradient = self.gradient(part, measured[index], moved)
            measured[index] = gradient.measured
            if update_number == 0:
                checked = self._check_policy_gap(list(chain.from_iterable(measured)), moved)
                self._keep_this_version()
            began = time.monotonic()
            self.state, norm = jax.block_until_ready(self._programs.apply(self.state, gradient.arrays, rate))
            optimizer_s += time.monotonic() - began
            sums.append(gradient.sums)
            loads += gradient.loads
            losses.append(float(gradient.sums.loss) / part.total)
            norms.append(float(norm))
            # Otherwise the devices would hold this gradient and the next update's at the same time.
            del gradient
        self.version = step

        summed = Sums(*np.sum(sums, axis=0))
        tokens = max(1, int(summed.tokens))
        metrics: dict[str, float] = {
            Metric.LOSS: fmean(losses),
            Metric.GRAD_NORM: fmean(norms),
            Metric.POLICY_GAP: float(summed.gap) / tokens,
            **checked,
            Metric.LEARNING_RATE: rate,
            Metric.UPDATE_SKIPPED: int(np.count_nonzero(~np.isfinite(norms))),
            Metric.TRAINED_TOKENS: int(summed.tokens) // rl.passes,
        }
        # A CPU keeps no such figure.
        if memory := self.mesh.local_devices[0].memory_stats():
            metrics[Metric.LEARNER_MEMORY] = memory["peak_bytes_in_use"]
        if rl.kl_weight:
            metrics[Metric.KL] = float(summed.kl) / tokens
        if len(norms) > 1:
            metrics[Metric.CLIPPED] = float(summed.clipped) / tokens
        if self.arch.experts and loads:
            metrics |= load_metrics(loads, self.arch.experts.chosen, self.setup.replays)
        useful = {id(example.episode) for part in parts for example in part.useful}
        computed = [[len(e.tokens) for e in group.episodes if id(e) in useful] for group in groups]
        return Update(metrics, by_group, computed, optimizer_s)

    def mini_batches(self, groups: Sequence[Group], by_group: Sequence[Sequence[float]]) -> list[MiniBatch]:
        """Splits a step's groups into the mini-batches of one pass. `by_group` has their advantages."""
        size = len(groups) // self.setup.rl.mini_batches
        parts = zip(batched(groups, size), batched(by_group, size), strict=True)
        return [
            mini_batch(*part, self._objective, self.setup.max_new_tokens, self.setup.teacher_weight) for part in parts
        ]

    def gradient(self, part: MiniBatch, measured: Sequence[Example] = (), moved: Moved = lambda: None) -> Gradient:
        """Returns the gradient of one update, summed over its micro-batches.

        `measured` are the part's examples with their log π_old. Without them, π_old is the learner's current policy.
        """
        program, examples, least = self._work_of(part)
        arrays = self._programs.zeros()
        sums = [Sums(*np.zeros(len(Sums._fields)))]
        logprobs, real, loads = [], [], []
        for batch, is_real in self._micro_batches(program, measured or examples, moved, least):
            arrays, own, old, load = accumulate(
                program, arrays, self.state["weights"], self.reference, batch, part.total
            )
            # The host packs one micro-batch ahead and no more, so that queued work holds no memory.
            jax.block_until_ready(sums[-1])
            sums.append(own)
            logprobs.append(old)
            real.append(is_real)
            if load is not None:
                loads.append(load)
        summed = Sums(*np.array(jax.device_get(sums), np.float64).sum(axis=0))
        return Gradient(arrays, summed, _with_logprobs(examples, logprobs, real), jax.device_get(loads))

    def snapshot(self) -> DeviceSnapshot:
        """Returns the newest version as samplers take it: in `model.dtype`, tensor by tensor and with checksums."""
        tensors, sums = self._programs.unstack(self.state["weights"], self.reference if self.setup.lora else None)
        sums = jax.device_get(sums)
        checksums = {
            name: int(value)
            for p in parameters(self.arch)
            for name, value in zip(p.names, np.atleast_1d(sums[p.key]), strict=True)
        }
        # jit has sorted the tensors by name. This restores the table's order, in which samplers ask for them.
        return DeviceSnapshot(self.version, {name: tensors[name] for name in checksums}, checksums)

    def save(self) -> None:
        self.checkpoints.save(self.version, self.state)

    def export(self, folder: str | None, moved: Moved = lambda: None) -> None:
        """Writes the model in Hugging Face's format.

        One rank passes the folder, and writes it. The others pass None, and only hand over their shards.
        """
        path = open_path(folder) if folder else None
        if self.setup.lora:
            export_adapter(self.setup.model, self.setup.lora, self.state["weights"], path and path / "adapter")
        export(self.setup.model, self.snapshot(), path, moved)

    def _first_state(self) -> State:
        setup, programs = self.setup, self._programs
        if setup.start:
            return self.checkpoints.restore(setup.start, programs.state_like())
        if setup.lora:
            weights = programs.new_adapters(self.arch, setup.lora, setup.seed)
        else:
            weights = self._starting_weights("float32")
        count = place(np.zeros((), np.int32), sharding(self.mesh))
        return State(weights=weights, mu=programs.zeros(), nu=programs.zeros(), count=count)

    def _only_weights(self) -> Weights:
        setup = self.setup
        if not setup.start:
            return self._starting_weights(setup.dtype)
        weights = self.checkpoints.restore_weights(setup.start, self._programs.state_like()["weights"])
        # Adapters are merged in float32. Any other weight is only passed on, so its master copy can go, one at a time.
        if not setup.lora:
            for key in weights:
                weights[key] = weights[key].astype(setup.dtype).block_until_ready()
        return weights

    def _starting_weights(self, dtype: Dtype) -> Weights:
        return starting_weights(self.setup.model, self.mesh, dtype)

    def _measure(
        self, program: Program, weights: Weights, examples: Sequence[Example], moved: Moved, least: int
    ) -> list[Example]:
        """Measures the examples in order, and stops after the micro-batch in which it has done `least` of them."""
        logprobs: list[jax.Array] = []
        real = []
        for batch, is_real in self._micro_batches(program, examples, moved, least):
            jax.block_until_ready(logprobs[-2:-1])
            logprobs.append(measure(program, weights, self.reference, batch))
            real.append(is_real)
        return _with_logprobs(examples, logprobs, real)

    def _measure_part(self, part: MiniBatch, moved: Moved) -> list[Example]:
        program, examples, least = self._work_of(part)
        return self._measure(program, self.state["weights"], examples, moved, least)

    def _work_of(self, part: MiniBatch) -> tuple[Program, list[Example], int]:
        """Returns an update's program, its examples in the order of packing, and how many of them have to run."""
        program = self._program(max(map(_length, part.examples), default=1))
        if part.useful:
            return program, list(tighten(part.useful, program.shape)), len(part.useful)
        # Where nothing adds to the gradient, one micro-batch of the longest episodes still runs, for the check.
        return program, sorted(part.examples, key=_length, reverse=True), 1

    def _micro_batches(
        self, program: Program, examples: Sequence[Example], moved: Moved, least: int
    ) -> Iterator[tuple[MicroBatch, np.ndarray]]:
        """Yields each micro-batch on the devices, with a mask on the host that says which of its targets are real."""
        rows = program.rows
        packed = 0
        for batch in pack(examples, program.shape, rows, program.unrouted):
            moved()
            yield place(batch, sharding(self.mesh, ["rows"], [rows])), batch.targets.real
            packed += int(np.count_nonzero(batch.spans.prompt_length))
            if packed >= least:
                return

    def _program(self, longest_present: int) -> Program:
        setup, platform = self.setup, self.mesh.devices.flat[0].platform
        rows = rows_per_shard(self.arch, platform, setup.micro_batch_tokens, setup.longest_episode)
        tokens = setup.micro_batch_tokens // rows
        shape = row_shape(self.kernel, tokens, setup.longest_episode, longest_present, setup.longest_group)
        return Program(
            self.arch,
            self.mesh,
            setup.dtype,
            shape,
            setup.temperature,
            self._objective,
            setup.remat,
            setup.lora,
            replays=setup.replays,
            rows_per_shard=rows,
            has_teacher=bool(setup.teacher_weight),
        )

    def _recheck_program(self) -> Program:
        setup, longest = self.setup, self.setup.longest_episode
        shape = row_shape(self.kernel, recheck_row_tokens(setup.micro_batch_tokens, longest), longest, longest)
        return replace(self._program(longest), shape=shape, rows_per_shard=1)

    def _start_compiling(self) -> list[Future[jax.stages.Compiled]]:
        """Compiles the programs in threads. JAX keeps the results, and finds them when the programs are called."""
        powers_of_two = [2**exponent for exponent in range(self.setup.longest_episode.bit_length() + 1)]
        shapes = dict.fromkeys(map(self._program, powers_of_two))
        lowered = [*map(self._programs.lower_gradient, shapes), self._programs.lower_update()]
        if self.setup.rl.mini_batches > 1:
            lowered += map(self._programs.lower_measure, shapes)
        if self.setup.rl.max_lag:
            lowered += [self._programs.lower_keep(), self._programs.lower_recheck(self._recheck_program())]
        compilers = ThreadPoolExecutor()
        compiling = [compilers.submit(program.compile) for program in lowered]
        compilers.shutdown(wait=False)
        return compiling

    def _check_policy_gap(self, measured: Sequence[Example], moved: Moved) -> dict[str, float]:
        """Returns the gap's metrics, or raises if the sampler's logprobs are not the learner's.

        `measured` are the step's examples, with their logprobs under the newest version.
        """
        limit = self.setup.rl.max_policy_gap
        compared = [compare(example, self.version) for example in measured]
        for version, weights in self._earlier.items():
            suspects = [routed_by(example, version) for example in worth_rechecking(measured, version, limit)]
            rechecked = self._measure(self._recheck_program(), weights, suspects, moved, LEAST_RECHECKED)
            compared += [compare(example, version) for example in rechecked]
        self._judge(compared)
        return gap_metrics(compared)

    def _judge(self, compared: Sequence[Compared]) -> None:
        limit = self.setup.rl.max_policy_gap
        if where := find_disagreement(compared, limit):
            raise PacelineError(
                f"Step {self.version + 1} stopped before its update: policy_gap is {where}, which is over "
                f"rl.max_policy_gap={limit:g}. Sampler and learner disagree about the same weights, so the gradient "
                "would be wrong. Check that the engine's packages are those in constraints.txt, and run `paceline "
                "doctor` with the same settings. If the gap is near the limit and model.dtype is bfloat16, it may be "
                "rounding: raise the limit."
            )

    def _keep_this_version(self) -> None:
        """Keeps a copy of the weights before they move, since the next `rl.max_lag` steps may have their episodes."""
        if max_lag := self.setup.rl.max_lag:
            self._earlier.pop(self.version - max_lag, None)
            self._earlier[self.version] = self._programs.keep(self.state["weights"])


def _length(example: Example) -> int:
    return len(example.prompt) + len(example.episode.tokens)


def _with_logprobs(examples: Sequence[Example], logprobs: list[jax.Array], real: list[np.ndarray]) -> list[Example]:
    """Returns the examples that ran, with their logprobs. `logprobs` and `real` have an entry for each micro-batch."""
    at_targets = [values[is_real] for values, is_real in zip(jax.device_get(logprobs), real, strict=True)]
    return unpack(examples, np.concatenate(at_targets)) if at_targets else []
