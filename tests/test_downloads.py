"""What needs the network: a real model, real data, and the package index."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.runs import BIN, ROOT, episodes, metrics
from tests.tiny import reference_logprobs, reference_model

pytestmark = pytest.mark.downloads

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_the_gsm8k_recipe_trains_smollm2_for_two_steps(users_environment, tmp_path):
    arguments = ["gsm8k", f"model.name={SMOL}", "steps=2", "rl.prompts_per_step=2", "rl.group_size=4", "eval.prompts=4"]
    arguments += ["rollout.max_new_tokens=48", "cluster.accelerator=cpu", f"output_dir={tmp_path}"]
    # For a machine that cannot reach the hub's data sets: a folder with GSM8K's train.jsonl and test.jsonl.
    if folder := os.environ.get("GSM8K_DIR"):
        arguments += [f"data.train={folder}/train.jsonl", f"data.eval={folder}/test.jsonl"]
    result = subprocess.run(
        [sys.executable, "run.py", *arguments], cwd=ROOT, env=users_environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "no final answer" not in result.stdout

    rows = metrics(tmp_path / "gsm8k")
    assert [row["step"] for row in rows if "eval/accuracy" in row] == [0, 2]
    assert rows[1]["policy_gap"] < 1e-4 and rows[2]["policy_gap"] < 1e-4
    for version, model in ((0, SMOL), (2, tmp_path / "gsm8k" / "model")):
        first = episodes(tmp_path / "gsm8k", f"eval/{version}")[0]
        assert "ducks lay 16 eggs" in first["prompt"]
        expected = reference_logprobs(reference_model(model), first["prompt_tokens"], first["tokens"]).detach()
        np.testing.assert_allclose(first["logprobs"], expected, atol=1e-4)


def test_score_prints_what_the_docs_show(users_environment):
    command = [BIN / "paceline", "score", "answers.jsonl", "recipe.yaml"]
    printed = subprocess.check_output(command, cwd=ROOT / "examples" / "own_task", env=users_environment, text=True)
    assert f"```json\n{printed}```" in (ROOT / "docs" / "rewards.md").read_text()


@pytest.mark.parametrize(
    ("platform", "extra"),
    [
        ("aarch64-apple-darwin", None),
        ("aarch64-manylinux_2_35", None),
        ("x86_64-manylinux_2_35", None),
        ("x86_64-manylinux_2_35", "cuda"),
        pytest.param("x86_64-manylinux_2_35", "tpu", marks=pytest.mark.libtpu),
    ],
)
def test_the_pins_resolve(users_environment, platform, extra):
    command = [BIN / "uv", "pip", "compile", "pyproject.toml", "--constraints", "constraints.txt", "--no-annotate"]
    command += ["--python-version", "3.12", "--python-platform", platform]
    command += ["--extra", extra] if extra else ["--only-binary", ":all:"]
    environment = users_environment | {"MACOSX_DEPLOYMENT_TARGET": "14.0"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert ("\ntorch==" in result.stdout) == ("\nvllm-tpu==" in result.stdout) == (extra == "tpu")
