from collections.abc import Sequence

from hypothesis import given
from hypothesis import strategies as st

from rollout.engines.interface import Request
from rollout.engines.stop_strings import StopStrings
from rollout.setup import Sampling
from tests.tiny import VOCAB, make_tokenizer

TOKENIZER = make_tokenizer()
IDS = [*TOKENIZER.convert_tokens_to_ids(["a", "b", "ab", "<end>"]), *[VOCAB - 1] * 4]
STRINGS = "bba", "a<end>"
STOPS = StopStrings(STRINGS, TOKENIZER.backend_tokenizer.to_str())


def request(sampled=(), turn_start=0):
    return Request(0, (1,), Sampling(1, 1.0), (0,), sampled, turn_start=turn_start)


@given(st.lists(st.sampled_from(IDS), min_size=30, max_size=60), st.integers(1, 16), st.integers(0, 29))
def test_checking_a_few_tokens_at_a_time_finds_what_decoding_every_prefix_does(tokens, burst, swap_at):
    ends = range(1, len(tokens) + 1)
    expected = next((end for end in ends if any(s in TOKENIZER.decode(tokens[:end]) for s in STRINGS)), None)
    # A weight swap moves the tokens so far into the request, unless the answer has ended before it.
    swap_at = min(swap_at, (expected or len(tokens)) - 1)
    resumed, drawn = request(tuple(tokens[:swap_at])), tokens[swap_at:]
    found = (STOPS.end(resumed, drawn[: checked + burst], checked) for checked in range(0, len(drawn), burst))
    assert next(filter(None, found), None) == (expected and expected - swap_at)


def test_ids_that_spell_nothing_hide_no_stop_string():
    a, b, *_, nothing = IDS
    assert STOPS.end(request(), [b, b, *[nothing] * 20, a], 22) == 23


def test_a_stop_string_cannot_begin_in_an_earlier_turn():
    a, b, *_ = IDS
    assert [STOPS.end(request((a, b, b), turn_start), [a], 0) for turn_start in (1, 2)] == [1, None]


def test_a_check_reads_no_more_of_a_long_answer_than_of_a_short_one():
    class Counted(Sequence):
        def __init__(self, length):
            self.tokens, self.read = [IDS[0]] * length, 0

        def __len__(self):
            return len(self.tokens)

        def __getitem__(self, at):
            self.read += len(self.tokens[at]) if isinstance(at, slice) else 1
            return self.tokens[at]

    def tokens_read(earlier, length):
        sampled, drawn = Counted(earlier), Counted(length)
        assert STOPS.end(request(sampled), drawn, length - 1) is None
        return sampled.read + drawn.read

    assert tokens_read(0, 16) == tokens_read(0, 8192) == tokens_read(8192, 2) == len("a<end>") + 2
