import json

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from paceline import RLConfig
from paceline.cli import app
from paceline.metrics.utilisation import FlopsMeter, forward_passes
from policy.files.source import find_model
from policy.flops import forward_flops
from tests.families import load_family, write_family
from tests.tiny import random_groups

SAMPLE = """--model meta-llama/Llama-3.1-8B-Instruct --prompts 1 --group-size 2 --prompt-tokens 256 --answer-tokens 768
    --step-time 6.51 --chips 4""".split()


def mfu(*arguments):
    return CliRunner().invoke(app, ["mfu", *arguments])


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_flops_are_those_that_pytorch_counts(tiny, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(family), attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros((1, 100), dtype=int), logits_to_keep=71)
    counted = {str(operation): flops for operation, flops in counter.get_flop_counts()["Global"].items()}
    # PyTorch multiplies the masked half of attention too.
    expected = counted["aten.mm"] + counted["aten.bmm"] * 101 / 200
    assert forward_flops(find_model(str(tiny(family))).architecture, 30, [71]) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3-moe", "gemma4-experts", "gemma4-small"])
def test_the_products_with_weights_are_those_that_pytorch_counts_for_the_chosen_experts(tmp_path, name):
    model = load_family(write_family(tmp_path, name))
    # This runs each expert on its own tokens, with plain products.
    model.set_experts_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(input_ids=torch.arange(100)[None], logits_to_keep=71)
    arch = find_model(str(tmp_path)).architecture
    attention = sum(kind.mixer.mixing_flops(100) for kind in arch.kinds)
    assert forward_flops(arch, 30, [71]) - attention == counter.get_flop_counts()["Global"][torch.ops.aten.mm]


def test_both_figures_for_a_mixture_of_experts_are_near_those_of_a_dense_model_of_its_active_size():
    def rates(model):
        lines = mfu(*SAMPLE, "--model", model, "--accelerator", "v7x").stdout.splitlines()[1:]
        return np.array([float(line.split()[-3]) for line in lines])

    # Of its 30.5B parameters 3.35B are active, and the dense model has 4.02B.
    np.testing.assert_allclose(rates("Qwen/Qwen3-30B-A3B") / rates("Qwen/Qwen3-4B"), 3.35 / 4.02, rtol=0.1)


def test_a_prompt_counts_once_and_what_the_learner_skips_not_at_all(tiny):
    arch, groups = find_model(str(tiny())).architecture, random_groups(0)[:2]
    assert forward_flops(arch, 30, [1, 1]) - forward_flops(arch, 30, [1]) == 2 * arch.vocab * arch.hidden
    first, second = (forward_flops(arch, len(g.prompt.tokens), [len(e.tokens) for e in g.episodes]) for g in groups)
    lengths, times = [[len(e.tokens) for e in g.episodes] for g in groups], {"time/step": 2, "time/learn": 0.5}
    row = FlopsMeter(arch, forward_passes(RLConfig(), False), 4, 1, 1e-6).of_groups(groups, [lengths[0], []], times)
    assert row["mfu"] == pytest.approx((4 * first + second) / (2 * 4 * 1e6))
    assert row["mfu/learner"] == pytest.approx(3 * first / (0.5 * 1e6))
    row = FlopsMeter(arch, forward_passes(RLConfig(kl_weight=1), False), 4, 1, None).of_groups(groups, lengths, times)
    assert (row["flops/learn"], row["mfu"], row["mfu/learner"]) == (4 * (first + second), None, None)
    assert forward_passes(RLConfig(passes=3, mini_batches=4), lora=True) == 3 * 2 + 0.75


def test_the_gke_samples_own_step():
    ours, theirs = mfu(*SAMPLE, "--accelerator", "v7x").stdout.splitlines()[1:]
    assert theirs.split()[-3:] == ["25.26", "TFLOP/s", "0.27%"]
    # No reference, one prompt for both answers, and no product for the embedding.
    assert ours.split()[-1] == "0.18%"
    assert mfu(*SAMPLE, "--chip-tflops", "2307", "--reference").stdout.splitlines()[1].split()[-1] == "0.23%"


def test_a_run_folder_leaves_out_its_first_step(tmp_path):
    step = {"flops/sample": 1e12, "flops/learn": 3e12, "flops/10nt": 8e12, "chips": 2, "chips/learner": 1}
    rows = [step | {"step": n, "time/step": s, "time/learn": 1, "chip_tflops": None} for n, s in [(1, 99), (2, 2)]]
    (tmp_path / "run.json").write_text('{"format": 1}')
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, [{"step": 0}, *rows])))
    assert [line.split()[-1] for line in mfu(str(tmp_path)).stdout.splitlines()[2:]] == ["-", "-", "-"]
    shown = mfu(str(tmp_path), "--chip-tflops", "10").stdout.splitlines()
    assert [line.split()[-1] for line in shown[2:]] == ["10.00%", "30.00%", "20.00%"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SAMPLE, "still lacks --accelerator"),
        ([*SAMPLE, "--accelerator", "v4"], "is none of v5e"),
        ([*SAMPLE, "--accelerator", "h100", "--step-time", "0"], "still lacks --step-time"),
        (["absent"], "absent is not a run's folder"),
        (["absent", "--chips", "4"], "--chips describes a step by hand"),
    ],
)
def test_bad_input(arguments, message):
    result = mfu(*arguments)
    assert result.exit_code == 1 and message in result.stderr
