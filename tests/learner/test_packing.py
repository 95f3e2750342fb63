from hypothesis import given
from hypothesis import strategies as st

from learner.examples import Example
from learner.packing import pack, tighten
from policy.attention import RowShape, row_shape
from policy.base.episodes import Episode, Group, Prompt


def examples_of(groups):
    examples = []
    for ticket, (prompt, answers) in enumerate(groups):
        episodes = tuple(Episode(tuple(a), tuple(-float(t) for t in a), 0, "stop") for a in answers)
        group = Group(ticket, Prompt(tuple(prompt), "", ""), episodes)
        examples += [Example(group, episode, float(len(examples) + i)) for i, episode in enumerate(episodes)]
    return examples


def test_the_end_of_sequence_token_counts_though_it_is_also_the_pad():
    (batch,) = pack(examples_of([([7, 2, 8], [[5, 6, 2], [2]])]), row_shape("xla", 8, 8, 8), rows=1)
    assert batch.tokens[0].tolist() == [7, 2, 8, 5, 6, 0, 0, 0]
    assert batch.targets.token[batch.targets.real].tolist() == [5, 6, 2, 2]
    assert batch.targets.source[batch.targets.real].tolist() == [2, 3, 4, 2]


tokens = st.lists(st.integers(0, 9), min_size=1, max_size=8)


@given(
    groups=st.lists(st.tuples(tokens, st.lists(tokens, min_size=1, max_size=6)), min_size=1, max_size=5),
    shape=st.builds(RowShape, st.just("xla"), st.integers(16, 50), st.integers(1, 9), st.just(16), st.integers(16, 99)),
    rows=st.integers(1, 3),
)
def test_every_episode_can_be_read_back_in_order_with_its_own_advantage(groups, shape, rows):
    examples, read = examples_of(groups), []
    for batch in pack(examples, shape, rows):
        assert batch.tokens.shape == (rows, shape.tokens)
        spans = batch.spans
        assert (spans.answer_start + spans.answer_length - spans.prompt_start).max() <= shape.longest_group
        for row in range(rows):
            at = 0
            for start, length, answer_start, answer_length in zip(
                *(column[row] for column in batch.spans), strict=True
            ):
                if length:
                    inputs = [*range(start, start + length), *range(answer_start, answer_start + answer_length)]
                    own = [column[row, at : at + answer_length + 1].tolist() for column in batch.targets]
                    at += answer_length + 1
                    assert batch.positions[row, inputs].tolist() == list(range(len(inputs)))
                    assert own[0] == inputs[length - 1 :]
                    read.append((batch.tokens[row, inputs].tolist(), own[1], own[2], set(own[3])))
            assert batch.targets.real[row].sum() == at
    assert read == [
        ([*e.group.prompt.tokens, *e.episode.tokens[:-1]], [*e.episode.tokens], [*e.episode.logprobs], {e.advantage})
        for e in examples
    ]


def test_short_answers_fill_what_long_ones_leave():
    examples, shape = examples_of([([1], [[5] * n for n in (3, 3, 3, 7, 7, 7)])] * 2), row_shape("xla", 10, 10, 10)
    tight = list(tighten(examples, shape))
    assert sorted(tight, key=lambda example: example.advantage) == examples
    assert (len(list(pack(examples, shape, 1))), len(list(pack(tight, shape, 1)))) == (8, 6)
