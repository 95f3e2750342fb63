"""The teacher is a frozen model that gives each sampled token a logprob of its own, for on-policy distillation.

It reads the sampler's ids in rows that are packed as the learner's are, so a group's prompt is computed once a row.
"""

from array import array
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from learner.examples import Example
from learner.gradient import Program, measure
from learner.objective import Objective
from learner.packing import MicroBatch, pack, tighten, unpack
from learner.setup import TeacherLogprobs, TeacherSetup, rows_per_shard
from learner.update import Moved
from policy.attention import choose_kernel, row_shape
from policy.base.episodes import Episode, Group, Prompt
from policy.base.errors import PacelineError
from policy.decoder import Weights
from policy.files.huggingface import load_weights
from policy.files.teacher import naming_the_teacher
from policy.sharding import make_mesh, place, sharding

UNKNOWN_ID_LOGPROB = -20.0
"""A student whose embedding is padded further than the teacher's can sample an id that the teacher lacks. Such an id
gets this logprob in place of minus infinity, which makes the student avoid it and keeps the gradient finite."""


class Teacher:
    def __init__(self, setup: TeacherSetup, devices: Sequence[jax.Device]) -> None:
        """The devices form one FSDP axis: each holds a part of the weights, and computes rows of its own."""
        self.setup = setup
        self.arch = setup.model.architecture
        self.mesh = make_mesh(devices, 1, 1)
        self.kernel = choose_kernel(self.mesh, self.arch, setup.dtype)
        self._weights = self._load_weights()

    def logprobs(self, groups: Sequence[Group], moved: Moved = lambda: None) -> TeacherLogprobs:
        """Returns the logprob of each token of each episode. It is 0 for a token that the environment wrote."""
        examples = [Example(group, one, advantage=0) for group in groups for one in group.episodes if one.tokens]
        measured = {(id(one.group), id(one.episode)): one.measured for one in self._measure(examples, moved)}

        def of_episode(group: Group, episode: Episode) -> Sequence[float]:
            logprobs = np.zeros(len(episode.tokens), np.float32)
            if episode.tokens:
                logprobs[episode.mask] = measured[id(group), id(episode)]
            return array("f", logprobs.tobytes())

        return [[of_episode(group, episode) for episode in group.episodes] for group in groups]

    def warm_up(self) -> None:
        """Reads one episode of the greatest length, so that the first step does not wait for the compiler."""
        prompt = Prompt((0,) * (self.setup.longest_episode - 1), "", "")
        self.logprobs([Group(0, prompt, (Episode((0,), (0.0,), 0, "length"),))])

    def _load_weights(self) -> Weights:
        with naming_the_teacher():
            return load_weights(self.setup.model, self.mesh, self.setup.dtype)

    def _measure(self, examples: list[Example], moved: Moved) -> list[Example]:
        if not examples:
            return []
        program = self._program(max(len(one.prompt) + len(one.episode.tokens) for one in examples))
        examples = list(tighten(examples, program.shape))
        by_row = sharding(self.mesh, ["rows"], [program.rows])
        running: list[tuple[MicroBatch, jax.Array]] = []
        logprobs = []
        for batch in pack(examples, program.shape, program.rows):
            moved()
            # The teacher reads its last id in place of one that it lacks.
            readable = batch._replace(tokens=np.minimum(batch.tokens, self.arch.vocab - 1))
            running.append((batch, measure(program, self._weights, None, place(readable, by_row))))
            # The host packs one micro-batch ahead and no more, so that queued work holds no memory.
            if len(running) > 1:
                logprobs.append(self._at_targets(*running.pop(0)))
        logprobs.append(self._at_targets(*running.pop()))
        return unpack(examples, np.concatenate(logprobs))

    def _at_targets(self, batch: MicroBatch, by_row: jax.Array) -> Float[np.ndarray, " targets"]:
        """Waits for a micro-batch's logprobs, and returns those of its real targets."""
        targets = batch.targets
        logprobs = np.where(targets.token < self.arch.vocab, np.asarray(by_row), UNKNOWN_ID_LOGPROB)[targets.real]
        if not np.isfinite(logprobs).all():
            raise PacelineError(
                f"teacher.name={self.setup.model.name} gives logprobs that are not finite, so its weights are probably "
                "damaged. Copy it again, or use another teacher."
            )
        return logprobs

    def _program(self, longest_present: int) -> Program:
        setup, platform = self.setup, self.mesh.devices.flat[0].platform
        rows = rows_per_shard(self.arch, platform, setup.micro_batch_tokens, setup.longest_episode)
        tokens = setup.micro_batch_tokens // rows
        shape = row_shape(self.kernel, tokens, setup.longest_episode, longest_present, setup.longest_group)
        return Program(
            self.arch, self.mesh, setup.dtype, shape, setup.temperature, Objective(), remat=False, rows_per_shard=rows
        )
