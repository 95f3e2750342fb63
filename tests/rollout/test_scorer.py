from contextlib import closing

import pytest

from policy.episodes import Episode, Group, Prompt
from policy.errors import PacelineError
from rollout.config import RewardsConfig
from rollout.rewards import call_reward, check_arguments, load_reward
from rollout.scorer import Scorer
from rollout.setup import ScorerSetup
from tests.tiny import EOS, make_tokenizer

REWARDS = """
import asyncio, os
from sibling_of_rewards import HALF

def spy(log_extra, log_metric, trainer_state, **arguments):
    log_metric("step", trainer_state.global_step / trainer_state.max_steps)
    log_extra("seen", [dict(zip(arguments, row, strict=True)) for row in zip(*arguments.values(), strict=True)])
    return [HALF] * len(arguments["prompts"])

async def only_digits(completions, **_):
    await asyncio.sleep(0)
    return [int(text) if text.isdigit() else None for text in completions]

def moody(completions):
    while completions[0] == "loop":
        pass
    if completions[0] == "crash":
        os._exit(7)
    return [1 / len(text) for text in completions]

def returns(completions, value):
    return value
"""
TOKENIZER = make_tokenizer()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "sibling_of_rewards.py").write_text("HALF = 0.5")
    (folder / "rewards.py").write_text(REWARDS)
    return folder / "rewards.py"


def scorer(*functions, **settings):
    config = RewardsConfig(functions=list(functions), **settings)
    return closing(Scorer(ScorerSetup(config, TOKENIZER.backend_tokenizer.to_str(), steps=10)))


def group_of(*answers, content="q", text="", gold="36"):
    tokens = [(*TOKENIZER.encode(a, add_special_tokens=False), EOS) if isinstance(a, str) else a for a in answers]
    episodes = tuple(Episode(ids, (0.0,) * len(ids), 0, "stop") for ids in tokens)
    return Group(0, Prompt((1,), text, content, gold, {"level": 3}), episodes)


def rewards(group):
    return [episode.reward for episode in group.episodes]


def test_functions_are_called_as_trl_calls_them(file):
    a, b, conversation = *TOKENIZER.convert_tokens_to_ids(["a", "b"]), [{"role": "user", "content": "q"}]
    with scorer(f"{file}:spy") as s:
        # Two ids where the tokenizer would make one, and an id that it does not have.
        plain = s.score(group_of((a, b, 120, EOS)), step=4)
        chat = s.score(group_of("x", content=conversation), step=4)
    assert plain.episodes[0].tokens == (a, b, 120, EOS)
    seen = {"prompts": "q", "completions": "ab", "completion_ids": [a, b, 120, EOS], "level": 3}
    assert plain.episodes[0].extra == {"seen": seen}
    assert plain.logged == (("step", 0.4),)
    assert chat.episodes[0].extra["seen"]["prompts"] == conversation
    assert chat.episodes[0].extra["seen"]["completions"] == [{"role": "assistant", "content": "x"}]


def test_weights_and_none(file):
    with scorer("math", f"{file}:only_digits", weights=[2, 0.5]) as s:
        scored = s.score(group_of("36", "10", "so 36"), 0)
    assert rewards(scored) == [20, 5, 2]
    assert scored.episodes[2].rewards == {"math": 1, "only_digits": None}
    with scorer(f"{file}:only_digits") as s:
        assert rewards(s.score(group_of("no", "0"), 0)) == [None, 0]


def test_math_sees_the_answer_alone_and_knows_a_thought_that_the_prompt_opened():
    with scorer("math") as s:
        assert rewards(s.score(group_of("", text="Write \\boxed{36}"), 0)) == [0]
        assert rewards(s.score(group_of("36", "a</think>36", text="a:<think>\n"), 0)) == [0, 1]
        assert rewards(s.score(group_of("\\boxed{0.5}", "\\boxed{\\frac12}", gold="1/2"), 0)) == [1, 1]


@pytest.mark.parametrize(
    ("answer", "kind", "summary"),
    [("loop", "timeout", "timeout_s=2"), ("crash", "error", "exit code 7"), ("", "error", "ZeroDivisionError")],
)
def test_a_failure_is_never_a_score_and_the_next_group_works(file, answer, kind, summary):
    with scorer("math", f"{file}:moody", timeout_s=2) as s:
        failed, after = s.score(group_of(answer, "36"), 0), s.score(group_of("36"), 0)
    assert rewards(failed) == [None, None]
    assert [(failure.function, failure.kind) for failure in failed.failures] == [("moody", kind)]
    assert summary in failed.failures[0].summary
    assert rewards(after) == [1.5]


def test_a_power_tower_costs_only_its_own_episode():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["\\boxed{9^{9^{9^{9}}}}"])
    config = RewardsConfig(timeout_s=2)
    with closing(Scorer(ScorerSetup(config, tokenizer.backend_tokenizer.to_str(), 1))) as s:
        scored = s.score(group_of("36", (len(tokenizer) - 1,), "35"), 0)
    assert rewards(scored) == [1, None, 0]
    assert [failure.kind for failure in scored.failures] == ["timeout"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1.0], "1 scores for 2"),
        (1.0, "returned 1.0"),
        ("12", "returned '12'"),
        (["a", 1], "a"),
        ([1, 1e999], "infinite"),
    ],
)
def test_a_result_of_the_wrong_form_names_the_function(file, value, message):
    with pytest.raises(PacelineError, match=f"rewards.py:returns .*{message}"):
        call_reward(f"{file}:returns", {"completions": ["a", "b"], "value": value})


def test_nan_means_no_score(file):
    assert call_reward(f"{file}:returns", {"completions": "ab", "value": [float("nan"), True]}).values == [None, 1]


def test_a_function_that_cannot_be_called_is_refused_by_name(file, tmp_path):
    (tmp_path / "broken.py").write_text("x = 1\nimport no_such_module")
    for entry, message in [
        ("maths", r"neither built in \(math\)"),
        (f"{file}:mody", "Did you mean moody"),
        (f"{tmp_path}/gone.py:f", "no file .*gone.py"),
        (f"{tmp_path}/broken.py:f", "no_such_module.*broken.py, line 2"),
    ]:
        with pytest.raises(PacelineError, match=message):
            load_reward(entry)
    with pytest.raises(PacelineError, match=r"needs an argument 'value', but data\.eval has no such column"):
        check_arguments(f"{file}:returns", ["level"], "data.eval")


def test_logprobs_of_another_length_are_refused():
    with pytest.raises(ValueError, match="2 tokens but 1 logprobs"):
        Episode((5, 6), (0.0,), 0, "stop")
