from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from rollout.data.mixture import locate, schedule_for


def sources_of(weights, first, count):
    schedule = schedule_for(weights)
    return [locate(schedule, ticket)[0] for ticket in range(first, first + count)]


def test_the_order_of_a_run_never_changes():
    assert "".join(sources_of({"a": 3, "b": 1}, 0, 8)) == "aabaaaba"
    assert sources_of({"b": 0.1, "a": 0.3}, 0, 8) == sources_of({"a": 3, "b": 1}, 0, 8)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=7), st.integers(0, 10**18))
def test_whole_weights_hold_exactly_in_any_stretch_as_long_as_their_sum(numbers, first):
    weights = dict(zip("abcdefg", numbers, strict=False))
    assert Counter(sources_of(weights, first, sum(numbers))) == weights


@given(st.lists(st.floats(1e-3, 1e3), min_size=2, max_size=7), st.integers(0, 10**9), st.integers(1, 64))
def test_any_weights_hold_closely_in_any_stretch(numbers, first, count):
    weights = dict(zip("abcdefg", numbers, strict=False))
    drawn = Counter(sources_of(weights, first, count))
    limit = 1 if len(weights) == 2 else 2.5
    assert all(abs(drawn[name] - count * weight / sum(numbers)) < limit for name, weight in weights.items())


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=5))
def test_a_tickets_position_is_the_count_of_its_sources_earlier_tickets(numbers):
    schedule, earlier = schedule_for(dict(zip("abcde", numbers, strict=False))), Counter()
    for ticket in range(60):
        name, position = locate(schedule, ticket)
        assert position == earlier[name]
        earlier[name] += 1
