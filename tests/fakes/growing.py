"""A sleeping sampler whose answers' length changes from step to step, and which notes how many tokens it has drawn."""

import os
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from policy.base.episodes import Group
from rollout.setup import Order
from tests.fakes.sleeping import SleepingSampler

SPREAD = 0.25
"""A prompt's answers are up to this fraction longer or shorter than is usual in their step."""


class GrowingSampler(SleepingSampler):
    lengths: Sequence[int]
    prompts_per_step: int
    folder: Path

    async def sample(self, order: Order) -> Group:
        usual = self.lengths[order.ticket // self.prompts_per_step]
        length = round(usual * random.Random(order.ticket).uniform(1 - SPREAD, 1 + SPREAD))
        return await super().sample(replace(order, sampling=replace(order.sampling, max_new_tokens=length)))

    def _step(self) -> list[tuple[Order, Group]]:
        finished = super()._step()
        # The count is written after every token, since the process may be killed at any time.
        file = os.open(self.folder / str(os.getpid()), os.O_WRONLY | os.O_CREAT)
        os.write(file, str(self._sampler.tokens_drawn).encode())
        os.close(file)
        return finished


def growing_sampler(lengths: Sequence[int], prompts_per_step: int, folder: Path) -> type:
    """Returns the class for a run whose steps have these usual lengths. `tokens_drawn` reads the folder afterwards."""
    folder.mkdir()
    return type(
        "Growing", (GrowingSampler,), {"lengths": lengths, "prompts_per_step": prompts_per_step, "folder": folder}
    )


def tokens_drawn(folder: Path) -> int:
    return sum(int(file.read_text() or 0) for file in folder.iterdir())
