"""Counts the work that shared prompts cost with the TPU's attention kernel, and checks the gradient through it.

It needs no TPU, and times nothing. The counts come from the real packing and from the tables that the kernel is given.
The gradient comes from the kernel's own code in Pallas's interpreter.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention

from learner.config import RLConfig
from learner.examined import ExaminedLearner
from learner.examples import Example
from learner.packing import MicroBatch, pack
from learner.setup import LearnerSetup
from policy.attention import Kernel, RowShape, packed_lineage, row_shape
from policy.base.episodes import Episode, Group, Prompt
from policy.families.registry import read_architecture
from policy.files.random_model import RandomModel
from policy.splash import BLOCK, Limits, plan_passes

ROW_TOKENS = 8192
COPIES_ROOM = 2
"""The baseline copies the prompt for each answer, into a sequence this many times as long as a row."""
VOCAB = 128
TINY_MODEL = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}


class Case(NamedTuple):
    groups: int
    prompt: int
    answers: int
    answer: int

    @property
    def shape(self) -> RowShape:
        longest = self.prompt + self.answer
        return row_shape("splash", ROW_TOKENS, longest, longest, self.prompt + self.answers * self.answer)


LONG_PROMPT = Case(groups=1, prompt=4096, answers=16, answer=256)
SHORT_PROMPTS = [Case(32, 256, 8, 768), Case(32, 100, 8, 256), Case(32, 100, 16, 256)]


def main() -> None:
    print(
        f"Rows have {ROW_TOKENS:,} tokens. Blocks and idle steps are for one head of one layer, in all three kernels."
    )
    for case in (LONG_PROMPT, *SHORT_PROMPTS):
        print(f"{case.groups} × a prompt of {case.prompt:,} tokens with {case.answers} answers of {case.answer}")
        print(f"  two passes: {_two_passes(case)}")
        print(f"  a copy of the prompt for each answer: {_copies(case)}")

    dense, splash = (_gradient(LONG_PROMPT, kernel) for kernel in ("xla", "splash"))
    error = max(np.linalg.norm(splash[key] - dense[key]) / np.linalg.norm(dense[key]) for key in dense)
    print(f"For the long prompt, each parameter's gradient is within {error:.1e} of the dense mask's, by relative norm")


def _two_passes(case: Case) -> str:
    shape = case.shape
    rows = _rows(case, shape)
    spans = jax.tree.map(lambda *columns: np.concatenate(columns), *(row.spans for row in rows))
    limits = Limits(shape.tokens, shape.longest, shape.longest_group, window=None)
    passes = jax.jit(lambda spans: jax.vmap(partial(plan_passes, limits))(packed_lineage(spans, shape.tokens)))(spans)
    # The forward kernel and that for the queries' gradient read the same table.
    tables = [info.block_mask for one in passes for info in (one.by_query, one.by_query, one.by_key)]
    return _describe(rows, tables)


def _copies(case: Case) -> str:
    """Counts for one plain causal sequence for each episode, in a fixed band as wide as the longest episode."""
    places = COPIES_ROOM * ROW_TOKENS
    # An answer's last token is never an input.
    rows = _rows(case, replace(case.shape, episodes=places // (case.prompt + case.answer - 1)))
    band = splash_attention.LocalMask((places, places), window_size=(case.shape.longest, 0), offset=0)
    sizes = splash_attention.BlockSizes(*[BLOCK] * 8)  # type: ignore[arg-type]
    kernel = splash_attention.make_splash_mha_single_device(splash_attention.MultiHeadMask([band]), block_sizes=sizes)
    tables = [info.block_mask for info in (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)]
    return _describe(rows, tables * len(rows))


def _describe(rows: list[MicroBatch], tables: list) -> str:
    tokens = sum((row.spans.answer_start + row.spans.answer_length).max() for row in rows)
    computed = sum(np.count_nonzero(table) for table in tables)
    idle = sum(table.size for table in tables) - computed
    return f"rows {len(rows)}, tokens through the projections {tokens:,}, blocks {computed:,}, idle steps {idle:,}"


def _rows(case: Case, shape: RowShape) -> list[MicroBatch]:
    examples = [Example(group, episode, 1.0) for group in _groups(case) for episode in group.episodes]
    return list(pack(examples, shape, rows=1))


def _groups(case: Case) -> list[Group]:
    random = np.random.default_rng(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(random.integers(VOCAB, size=count).tolist())

    def episode() -> Episode:
        return Episode(tokens(case.answer), [-np.log(VOCAB)] * case.answer, 0, "length")

    return [
        Group(ticket, Prompt(tokens(case.prompt), "", ""), tuple(episode() for _ in range(case.answers)))
        for ticket in range(case.groups)
    ]


def _gradient(case: Case, kernel: Kernel) -> dict[str, np.ndarray]:
    setup = LearnerSetup(
        RandomModel("tiny", None, read_architecture(TINY_MODEL, "tiny")),
        "float32",
        rl=RLConfig(group_size=case.answers),
        max_new_tokens=case.answer,
        longest_episode=case.prompt + case.answer,
        micro_batch_tokens=ROW_TOKENS,
        remat=True,
    )
    learner = ExaminedLearner(setup, jax.devices()[:1])
    learner.kernel = kernel
    advantages = np.random.default_rng(0).standard_normal((case.groups, case.answers)).tolist()
    (whole,) = learner.mini_batches(_groups(case), advantages)
    return jax.device_get(learner.gradient(whole).arrays)


main()
