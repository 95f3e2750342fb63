"""The learner trains on what was sampled, and only reads what the environment wrote."""

from dataclasses import replace

import numpy as np
import pytest

from learner.examples import Example, mini_batch
from learner.gap import compare
from learner.objective import Objective
from learner.packing import pack
from policy.attention import row_shape
from policy.base.episodes import Episode, Group, Prompt, Segment

PROMPT = Prompt((1, 2, 3), "", "")
EPISODE = Episode(range(10, 32), [-1.0] * 22, 0, "stop", segments=(Segment(5, 0), Segment(13, None), Segment(4, 1)))
GROUP = Group(0, PROMPT, (EPISODE,))


def test_five_sampled_thirteen_given_and_four_sampled_make_nine_targets():
    assert (len(EPISODE.mask), EPISODE.mask.sum()) == (22, 9)
    (batch,) = pack([Example(GROUP, EPISODE, 1.0)], row_shape("xla", 64, 32, 32), rows=1)
    real = batch.targets.real[0]
    assert batch.targets.token[0][real].tolist() == [10, 11, 12, 13, 14, 28, 29, 30, 31]
    assert batch.tokens[0][batch.targets.source[0][real]].tolist() == [3, 10, 11, 12, 13, 27, 28, 29, 30]


@pytest.mark.parametrize("aggregation", ["token_mean", "sequence_mean"])
def test_masked_tokens_are_not_in_the_denominator(aggregation):
    part = mini_batch([GROUP], [[1.0]], Objective(aggregation=aggregation), longest=64)
    assert part.examples[0].factor / part.total == pytest.approx(1 / 9)


def test_the_gap_is_placed_at_the_positions_that_each_version_sampled():
    example = Example(GROUP, EPISODE, 1.0, measured=-1.0 - np.arange(9))
    later = compare(example, version=1)
    assert (later.positions.tolist(), later.gaps.tolist()) == ([21, 22, 23, 24], [5, 6, 7, 8])


def test_episodes_share_a_prompt_in_a_row_only_if_its_ids_are_equal():
    short = Episode((8, 9), (-1.0, -1.0), 0, "stop")
    episodes = short, short, replace(short, prompt=Prompt((1, 2, 4), "", ""))
    group = Group(0, PROMPT, episodes)
    (batch,) = pack([Example(group, one, 1.0) for one in episodes], row_shape("xla", 64, 32, 32), rows=1)
    assert batch.tokens[0][:10].tolist() == [1, 2, 3, 8, 8, 1, 2, 4, 8, 0]
