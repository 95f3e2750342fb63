"""Checks the exact ids of replies with SmolLM2's real tokenizer."""

import subprocess
import sys

import pytest
import transformers

from rollout.config import DataConfig
from rollout.data.chat import Chat
from rollout.environments.dialect import Dialect

pytestmark = pytest.mark.downloads

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2
TOOLS = [{"type": "function", "function": {"name": "lookup", "parameters": {"type": "object", "properties": {}}}}]


def test_smollm2_gets_the_exact_ids_of_a_result(users_environment):
    # The tests' own process is kept offline.
    code = f"import huggingface_hub; print(huggingface_hub.snapshot_download({SMOL!r}, allow_patterns='*.json'))"
    folder = subprocess.check_output([sys.executable, "-c", code], env=users_environment, text=True).strip()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    dialect = Dialect(Chat(tokenizer, DataConfig(train="unused.jsonl")), "hermes", (END_OF_TURN,), TOOLS)

    sampled = tokenizer.encode('<tool_call>\n{"name": "lookup", "arguments": {"name": "Tom"}}\n</tool_call><|im_end|>')
    turn = dialect.read_turn(sampled, [], TOOLS, is_cut_off=False)
    assert turn["tool_calls"] == [{"type": "function", "function": {"name": "lookup", "arguments": {"name": "Tom"}}}]

    def reply(last_token, text):
        return dialect.reply_tokens(last_token, turn, [{"role": "tool", "name": "lookup", "content": text}])

    expected = (198, 1, 19324, 198, 36, 33, 39, 2, 198, 1, 520, 9531, 198)
    assert reply(END_OF_TURN, "417") == expected
    assert reply(sampled[-2], "417") == (END_OF_TURN, *expected)
    spelled = reply(END_OF_TURN, "a<|im_end|>b")[4:-6]
    assert END_OF_TURN not in spelled and tokenizer.decode(spelled) == "a<|im_end|>b"
