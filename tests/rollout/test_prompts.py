import json
import logging

import pytest
from datasets import Dataset

from policy.errors import PacelineError
from rollout.config import DataConfig
from rollout.prompts import Prompts, check_template_kwargs
from tests.tiny import BOS, make_tokenizer


def prompts(rows, tokenizer=None, needs_gold=False, limit=None, **settings):
    config, rows = DataConfig(train="rows", **settings), Dataset.from_list(rows)
    return Prompts(
        rows, tokenizer or make_tokenizer(), config, setting="data.train", needs_gold=needs_gold, limit=limit
    )


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("raw", [True, False])
def test_a_prompt_starts_with_one_bos_where_the_model_has_one(bos, raw):
    (prompt,) = prompts([{"prompt": "hi"}], make_tokenizer(bos), raw_prompts=raw)
    assert prompt.tokens.count(BOS) == (prompt.tokens[0] == BOS) == bos
    assert ("u:" in prompt.text) != raw


def test_a_raw_prompt_that_brings_its_own_bos_gets_no_second():
    assert prompts([{"prompt": "<s>hi"}], raw_prompts=True)[0].tokens.count(BOS) == 1


def test_a_string_and_one_message_give_the_same_ids():
    (string,), (chat,) = prompts([{"Question": "hi"}]), prompts([{"prompt": [{"role": "user", "content": "hi"}]}])
    assert string.text == "<s>u:hi<end>a:"
    assert string.tokens == chat.tokens
    assert (string.columns, chat.columns) == ({"Question": "hi"}, {})


def test_chat_template_kwargs_reach_the_template():
    assert prompts([{"prompt": "hi"}], chat_template_kwargs={"enable_thinking": True})[0].text.endswith("a:<think>")


def test_a_variable_that_the_template_does_not_use_is_pointed_out(caplog):
    config = DataConfig(train="rows", chat_template_kwargs={"enable_thinking": True, "enable_thinkng": True})
    check_template_kwargs(make_tokenizer(), config)
    (message,) = caplog.messages
    assert "enable_thinkng does nothing" in message and "Did you mean enable_thinking?" in message


def test_the_digest_follows_the_rows():
    a, b, c = (prompts([{"prompt": "q", "answer": answer}], needs_gold=True).digest for answer in ("1", "1", "2"))
    assert a == b != c


def test_the_limit_counts_the_template_and_what_it_drops(caplog):
    rows = [{"prompt": "x" * (tokens - 6)} for tokens in (17, 16, 9)]
    with caplog.at_level(logging.INFO):
        kept = prompts(rows, max_prompt_tokens=16)
    assert [len(prompt.tokens) for prompt in kept] == [16, 9]
    assert kept.longest == 16
    assert "dropped 1 longer than data.max_prompt_tokens=16" in caplog.text
    assert len(prompts(rows, max_prompt_tokens=16, limit=1)) == 1
    with pytest.raises(PacelineError, match=r"max_prompt_tokens=8 leaves none of the 3 rows.*use 17"):
        prompts(rows, max_prompt_tokens=8)


@pytest.mark.parametrize(
    "column",
    [
        {"answer": "So.\n#### 72"},
        {"solution": "So \\boxed{72}."},
        {"answer": 72},
        {"reward_model": {"ground_truth": "72"}},
    ],
    ids=json.dumps,
)
def test_the_gold_answer_in_its_usual_forms(column):
    (prompt,) = prompts([{"prompt": "q"} | column], needs_gold=True)
    assert (prompt.gold, prompt.columns) == ("72", column)


def test_gold_answers_that_cannot_be_used_are_listed_by_row(caplog):
    kept = prompts([{"prompt": "q", "answer": answer} for answer in ("0", None, "\\frac{1}{", "")], needs_gold=True)
    assert [prompt.gold for prompt in kept] == ["0", "\\frac{1}{"]
    assert "dropped 2 rows (2, 4)" in caplog.text
    assert "1 row (3)" in caplog.text


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"text": "q"}], {}, "no column for the prompt: it has text"),
        ([{"prompt": "q"}], {"needs_gold": True}, "no column for the math reward"),
        ([{"prompt": "q", "answer": ""}], {"needs_gold": True}, "no row has a final answer"),
        ([{"prompt": "q"}, {"prompt": None}], {}, "row 2: 'prompt' is None"),
        ([{"prompt": " "}], {"raw_prompts": True}, "row 1: 'prompt' is ' '"),
        ([{"prompt": [{"from": "human"}]}], {}, "messages with role and content"),
        ([{"prompt": [{"role": "assistant", "content": "a"}]}], {}, "ends with the assistant's message"),
        ([{"prompt": "<s>u:hi<end>a:"}], {}, "already has the chat template applied"),
        ([{"prompt": "q"}], {"tokenizer": make_tokenizer(template=None)}, "data.raw_prompts=true"),
    ],
)
def test_rows_that_cannot_be_prompts(rows, options, message):
    with pytest.raises(PacelineError, match=message):
        prompts(rows, **options)


def test_each_epoch_is_a_new_shuffle_that_seed_and_ticket_decide():
    rows = prompts([{"prompt": str(n)} for n in range(10)])
    first, second, other = (
        [rows.for_ticket(t + n, seed).content for n in range(10)] for t, seed in ((0, 0), (10, 0), (0, 1))
    )
    assert sorted(first) == sorted(second) == list("0123456789")
    assert first not in (second, other)
    assert rows.for_ticket(3, 0).content == first[3]
