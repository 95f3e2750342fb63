"""The learner: holds the weights, and turns one step's groups into the next version.

Over several hosts, every rank gets all groups, packs them alike, and puts its own rows on its devices.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import batched, islice
from statistics import fmean
from typing import cast

import jax
import numpy as np

from learner.advantages import advantages
from learner.checkpoint import Checkpoints
from learner.examples import MiniBatch, mini_batch
from learner.gradient import Program, Sums, accumulate, measure
from learner.lora import export_adapter
from learner.optimizer import State, learning_rate
from learner.packing import MicroBatch, pack, tighten
from learner.programs import Programs
from learner.setup import LearnerSetup, Update
from policy.attention import choose_kernel, row_shape
from policy.decoder import Weights
from policy.episodes import Group
from policy.errors import PacelineError
from policy.huggingface import export, load_weights
from policy.parameters import parameters
from policy.sharding import make_mesh, place, sharding
from policy.snapshot import DeviceSnapshot
from policy.storage import open_path

type Moved = Callable[[], None]
"""Called at each micro-batch."""


@dataclass(frozen=True)
class Gradient:
    arrays: Weights
    sums: Sums
    old: list[jax.Array]
    """log π_old of each micro-batch."""


class Learner:
    def __init__(self, setup: LearnerSetup, devices: Sequence[jax.Device], compile_ahead: bool = False) -> None:
        """`compile_ahead` compiles all that a step may need while the weights load and the first step is sampled."""
        self.setup, self.version, self._objective = setup, setup.start, setup.rl.objective
        self.arch = setup.model.architecture
        self.mesh = make_mesh(devices, setup.tensor_parallel)
        self.kernel = choose_kernel(self.mesh, self.arch, setup.dtype)
        if setup.checkpoints:
            self.checkpoints = Checkpoints(open_path(setup.checkpoints), setup.keep)
        self._programs = Programs(self.arch, self.mesh, setup.dtype, setup.optimizer, setup.lora)
        learns = setup.start < setup.steps
        self._compiling = self._start_compiling() if compile_ahead and learns else []
        self.state = self._first_state() if learns else cast(State, {"weights": self._only_weights()})
        # From the starting model on a resume too, or the KL would return to 0 at each restart.
        needed = setup.lora or (setup.rl.kl_weight and learns)
        self.reference = load_weights(setup.model, self.mesh, setup.dtype) if needed else None

    def learn(self, groups: Sequence[Group], moved: Moved = lambda: None) -> Update:
        step, rl = self.version + 1, self.setup.rl
        while self._compiling:
            self._compiling.pop().result()
        by_group = advantages(groups, self._objective)
        rate = learning_rate(self.setup.optimizer, step, self.setup.steps)
        parts = self.mini_batches(groups, by_group)
        # The first update measures its own π_old as it goes. For the others it must be done before the weights move.
        olds = [[], *(self._measure(part, moved) for part in parts[1:])]
        sums, losses, norms, optimizer_s = [], [], [], 0.0
        for index, part in list(enumerate(parts)) * rl.passes:
            gradient = self.gradient(part, olds[index], moved)
            self._check_policy_gap(gradient.sums, step)
            began = time.monotonic()
            self.state, norm = jax.block_until_ready(self._programs.apply(self.state, gradient.arrays, rate))
            optimizer_s += time.monotonic() - began
            olds[index] = gradient.old
            sums.append(gradient.sums)
            losses.append(float(gradient.sums.loss) / part.total)
            norms.append(float(norm))
            # Or the next update's gradient would lie beside this one.
            del gradient
        self.version = step

        summed = Sums(*np.sum(sums, axis=0))
        tokens = max(1, int(summed.tokens))
        metrics = {
            "loss": fmean(losses),
            "grad_norm": fmean(norms),
            "policy_gap": float(summed.gap) / tokens,
            "learning_rate": rate,
            "update_skipped": int((~np.isfinite(norms)).sum()),
            "tokens/trained": int(summed.tokens) // rl.passes,
        }
        # A CPU keeps no such figure.
        if memory := self.mesh.local_devices[0].memory_stats():
            metrics["memory/learner"] = memory["peak_bytes_in_use"]
        metrics |= {"kl": float(summed.kl) / tokens} if rl.kl_weight else {}
        metrics |= {"clipped": float(summed.clipped) / tokens} if len(norms) > 1 else {}
        useful = {id(example.episode) for part in parts for example in part.useful}
        computed = [[len(e.tokens) for e in group.episodes if id(e) in useful] for group in groups]
        return Update(metrics, by_group, computed, optimizer_s)

    def mini_batches(self, groups: Sequence[Group], by_group: Sequence[Sequence[float]]) -> list[MiniBatch]:
        size, setup = len(groups) // self.setup.rl.mini_batches, self.setup
        parts = zip(batched(groups, size), batched(by_group, size), strict=True)
        return [mini_batch(*part, self._objective, self.version, setup.max_new_tokens) for part in parts]

    def gradient(self, part: MiniBatch, old: Sequence[jax.Array] = (), moved: Moved = lambda: None) -> Gradient:
        """Without `old`, π_old is the learner as it is."""
        arrays, sums, used = self._programs.zeros(), [Sums(*np.zeros(len(Sums._fields)))], []
        for index, (program, batch) in enumerate(self._micro_batches(part, moved)):
            batch = batch._replace(targets=batch.targets._replace(old=old[index])) if old else batch
            arrays, own, logprobs = accumulate(
                program, arrays, self.state["weights"], self.reference, batch, part.total
            )
            # The host packs one micro-batch ahead and no more, so that queued work holds no memory.
            jax.block_until_ready(sums[-1])
            sums.append(own)
            used += [logprobs] * (self.setup.rl.passes > 1)
        return Gradient(arrays, Sums(*np.array(jax.device_get(sums), np.float64).sum(axis=0)), used)

    def snapshot(self) -> DeviceSnapshot:
        tensors, sums = self._programs.unstack(self.state["weights"], self.reference if self.setup.lora else None)
        sums = jax.device_get(sums)
        checksums = {
            name: int(value)
            for p in parameters(self.arch)
            for name, value in zip(p.names, np.atleast_1d(sums[p.key]), strict=True)
        }
        # In the table's order, in which samplers ask for them. jit has sorted them by name.
        return DeviceSnapshot(self.version, {name: tensors[name] for name in checksums}, checksums)

    def save(self) -> None:
        self.checkpoints.save(self.version, self.state)

    def export(self, folder: str | None) -> None:
        """One rank names the folder, and writes it. The others only hand over their shards."""
        path = open_path(folder) if folder else None
        if self.setup.lora:
            export_adapter(self.setup.model, self.setup.lora, self.state["weights"], path and path / "adapter")
        export(self.setup.model, self.snapshot(), path)

    def _first_state(self) -> State:
        setup, programs = self.setup, self._programs
        if setup.start:
            return self.checkpoints.restore(setup.start, programs.state_like())
        if setup.lora:
            weights = programs.new_adapters(self.arch, setup.lora, setup.seed)
        else:
            weights = load_weights(setup.model, self.mesh, "float32")
        count = place(np.zeros((), np.int32), sharding(self.mesh))
        return State(weights=weights, mu=programs.zeros(), nu=programs.zeros(), count=count)

    def _only_weights(self) -> Weights:
        if self.setup.start:
            return self.checkpoints.restore_weights(self.setup.start, self._programs.state_like()["weights"])
        return load_weights(self.setup.model, self.mesh, self.setup.dtype)

    def _measure(self, part: MiniBatch, moved: Moved) -> list[jax.Array]:
        old: list[jax.Array] = []
        for program, batch in self._micro_batches(part, moved):
            jax.block_until_ready(old[-2:-1])
            old.append(measure(program, self.state["weights"], self.reference, batch))
        return old

    def _micro_batches(self, part: MiniBatch, moved: Moved) -> Iterator[tuple[Program, MicroBatch]]:
        """The same each time."""
        longest = max((len(e.group.prompt.tokens) + len(e.episode.tokens) for e in part.examples), default=1)
        program, rows = self._program(longest), self.mesh.shape["fsdp"]
        # Where nothing adds to the gradient, one micro-batch still runs, to measure policy_gap.
        examples = tighten(part.useful, program.shape) if part.useful else part.examples
        for batch in islice(pack(examples, program.shape, rows), None if part.useful else 1):
            moved()
            yield program, place(batch, sharding(self.mesh, ["rows"], [rows]))

    def _program(self, longest_present: int) -> Program:
        setup, objective = self.setup, self._objective
        shape = row_shape(self.kernel, setup.micro_batch_tokens, setup.longest_episode, longest_present)
        return Program(self.arch, self.mesh, setup.dtype, shape, setup.temperature, objective, setup.remat, setup.lora)

    def _start_compiling(self) -> list[Future[jax.stages.Compiled]]:
        """JAX keeps the results, and finds them when the programs are called."""
        shapes = dict.fromkeys(self._program(1 << n) for n in range(self.setup.longest_episode.bit_length() + 1))
        lowered = [*map(self._programs.lower_gradient, shapes), self._programs.lower_update()]
        lowered += map(self._programs.lower_measure, shapes if self.setup.rl.mini_batches > 1 else ())
        compilers = ThreadPoolExecutor()
        compiling = [compilers.submit(program.compile) for program in lowered]
        compilers.shutdown(wait=False)
        return compiling

    def _check_policy_gap(self, sums: Sums, step: int) -> None:
        gap, limit = float(sums.on_policy_gap) / max(1, int(sums.on_policy_tokens)), self.setup.rl.max_policy_gap
        if not gap <= limit:
            raise PacelineError(
                f"Step {step} stopped before its update: policy_gap is {gap:.3g}, over rl.max_policy_gap={limit:g}. "
                "Sampler and learner disagree about the same weights, so the gradient would be wrong. The engine may "
                "hold a tensor in the wrong layout: check that its packages are those in constraints.txt. "
                "If the gap is near the limit and model.dtype is bfloat16, it may be rounding: raise the limit."
            )
