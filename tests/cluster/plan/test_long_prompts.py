"""On a TPU, the planner leaves room in a row for a long prompt's answers."""

import pytest

from learner.packing import pack
from policy.attention import row_shape
from policy.families.known import KNOWN
from tests.plans import plan, tpus
from tests.policy.test_splash import examples_of


def planned_rows(model, nodes, prompt, *settings):
    """Returns the number of rows that a prompt with 16 answers of 256 tokens takes, in the planner's micro-batch."""
    settings = "rl.group_size=16", "rollout.max_new_tokens=256", *settings
    tokens = plan(nodes, *settings, arch=KNOWN[model], longest_prompt=prompt).sizes.micro_batch_tokens
    shape = row_shape("splash", tokens, prompt + 256, prompt + 256, prompt + 16 * 256)
    return len(list(pack(examples_of([(prompt, [256] * 16)]), shape, rows=1)))


@pytest.mark.parametrize("prompt", [4096, 6000])
@pytest.mark.parametrize(
    ("model", "accelerator", "topology"),
    [
        ("meta-llama/Llama-3.1-8B-Instruct", "tpu7x", "2x2x1"),
        ("Qwen/Qwen3-4B", "tpu7x", "2x2x1"),
        ("Qwen/Qwen3-0.6B", "v6e", "2x4"),
    ],
)
def test_a_long_prompt_and_all_its_answers_share_one_row(model, accelerator, topology, prompt):
    assert planned_rows(model, tpus(accelerator, topology), prompt) == 1


def test_a_row_too_large_for_the_memory_still_keeps_room_for_several_answers():
    assert 1 < planned_rows("Qwen/Qwen3-0.6B", tpus("v6e", "2x4"), 8192, "learner.remat=false") < 8
