"""Whole runs, on one real Ray head."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch

from paceline import PacelineError, load_config, train
from tests.families import load_family, write_family
from tests.runs import assert_each_step_has_its_own_tickets, episodes, metrics, toy_task, weights
from tests.tiny import assert_trees_close, make_tokenizer, reference_logprobs, reference_model

COLUMNS = {"step", "reward/mean", "loss", "grad_norm", "policy_gap", "lag/max", "samplers", "tokens/generated", "mfu"}
COLUMNS |= {f"time/{phase}" for phase in ("step", "sample", "score", "learn", "sync", "swap")} | {"sync/bytes"}
FIELDS = {
    "ticket",
    "version",
    "prompt",
    "prompt_tokens",
    "text",
    "tokens",
    "logprobs",
    "finish",
    "reward",
    "rewards",
    "advantage",
}
VLLM = pytest.mark.vllm


@pytest.fixture
def task(tiny, tmp_path):
    return toy_task(tmp_path, tiny())


def assert_learned(result):
    before, *steps = result.metrics
    assert fmean(row["reward/mean"] for row in steps[:2]) < 0.3
    assert fmean(row["reward/mean"] for row in steps[-2:]) > 0.7
    assert before["eval/reward"] < 0.5 < 0.9 < steps[-1]["eval/reward"]
    assert max(row["policy_gap"] for row in steps) < 1e-4


def test_split_learns_with_a_learner_on_four_devices_and_samplers_on_two(ray_head, task, tmp_path, capsys):
    layout = "cluster.learner_chips=4", "learner.tensor_parallel=2", "rollout.tensor_parallel=2", "cluster.samplers=2"
    rewards = f"rewards.functions={tmp_path}/rewards.py:digits,{tmp_path}/rewards.py:starts_with_digit"
    rest = "rewards.weights=1,0", "rewards.correctness=starts_with_digit", "cluster.scorers=2", "eval.prompts=5"
    arguments = *task, *layout, rewards, *rest, "steps=14", "eval.every=5", "checkpoint.every=4", "checkpoint.keep=3"
    result = ray_head.train(*arguments)
    assert_learned(result)

    run, rows = Path(result.folder), result.metrics
    assert rows == metrics(run)
    assert [row["step"] for row in rows] == list(range(15))
    assert all(row.keys() >= COLUMNS and row["lag/max"] == 0 and row["samplers"] == 2 for row in rows[1:])
    assert [row["step"] for row in rows if "eval/accuracy" in row] == [0, 5, 10, 14]
    assert rows[-1]["eval/accuracy"] == 1
    assert sorted(int(folder.name) for folder in (run / "checkpoints").iterdir()) == [8, 12, 14]
    assert load_config(str(run / "config.yaml")) == load_config(*arguments)
    assert b"reward/mean" in next((run / "tensorboard").iterdir()).read_bytes()
    assert "step 14/14" in (run / "logs" / "attempt-1.log").read_text()
    shown = capsys.readouterr().out
    assert "2 prompts × 8 answers = 16 episodes" in shown
    assert shown.count("\nstep ") == 14

    tokenizer = make_tokenizer()
    for step in range(1, 15):
        recorded = episodes(run, f"episodes/{step}")
        assert [(e["ticket"], e["version"]) for e in recorded] == [(2 * step - 2 + i // 8, step - 1) for i in range(16)]
        assert rows[step]["tokens/generated"] == sum(len(e["tokens"]) for e in recorded)
        assert all(e.keys() >= FIELDS and e["prompt"] == tokenizer.decode(e["prompt_tokens"]) for e in recorded)
    first = episodes(run, "episodes/1")
    assert len({tuple(e["tokens"]) for e in first}) == 16
    assert any(token >= len(tokenizer) for e in first for token in e["tokens"])

    # The export is the model that the last evaluation measured.
    final, exported = episodes(run, "eval/14"), reference_model(result.model)
    assert [e["version"] for e in final] == [14] * 5
    for e in final:
        expected = reference_logprobs(exported, e["prompt_tokens"], e["tokens"]).detach()
        np.testing.assert_allclose(e["logprobs"], expected, atol=1e-4)


def test_fused_learns(ray_head, task):
    result = ray_head.train(*task, "cluster.placement=fused", "steps=14", "rollout.temperature=0.8")
    assert_learned(result)
    assert "eval/accuracy" not in result.metrics[-1]


def test_a_restart_finds_its_programs_compiled_and_a_step_can_be_traced(ray_head, task, tmp_path):
    task, cache = (*task, "eval.prompts=0"), tmp_path / ".compiled"
    # Every program, however quickly it compiles, and in the place that the run chooses.
    everything = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_COMPILATION_CACHE_DIR": ""}
    ray_head.train(*task, "steps=1", **everything)
    compiled = set(cache.iterdir())
    assert {"jit_accumulate", "jit_run_decode"} <= {file.name.partition("-")[0] for file in compiled}
    result = ray_head.train(*task, "steps=6", "trace_steps=3", **everything)
    assert set(cache.iterdir()) == compiled

    (traces,) = Path(result.folder, "tensorboard", "plugins", "profile").iterdir()
    assert traces.name == "step-3"
    assert b"accumulate" in (traces / "learner-0.xplane.pb").read_bytes()
    assert b"run_decode" in (traces / "sampler-0.xplane.pb").read_bytes()
    assert all(row["mfu"] is None and row["flops/sample"] > 0 for row in result.metrics)


def test_max_lag_overlaps_sampling_and_is_never_exceeded(ray_head, task):
    result = ray_head.train(
        *task, "rl.max_lag=2", "cluster.learner_hosts=2", "cluster.learner_chips=2", "steps=6", "eval.prompts=0"
    )
    lags = [row["lag/max"] for row in result.metrics]
    assert lags[0] == 0 and max(lags) == 2
    assert result.metrics[0]["policy_gap"] < 1e-4 < max(row["policy_gap"] for row in result.metrics)
    assert all(row["policy_gap/checked"] < 1e-4 < row["policy_gap/tokens"] for row in result.metrics)
    for e in episodes(result.folder, "episodes/6"):
        assert e["segments"][0][1] == e["version"] and sum(length for length, _ in e["segments"]) == len(e["tokens"])
    tickets = [e["ticket"] for step in range(1, 7) for e in episodes(result.folder, f"episodes/{step}")]
    assert tickets == [ticket for ticket in range(12) for _ in range(8)]
    assert not list(Path(result.folder, "eval").iterdir())


@pytest.mark.faults
def test_a_run_that_failed_and_was_resumed_equals_an_unbroken_one(ray_head, task, tmp_path, monkeypatch, capsys):
    task = *task, f"rewards.functions={tmp_path}/rewards.py:digits_until_broken", "steps=5", "checkpoint.every=3"
    task = *task, "rl.kl_weight=0.1", "optimizer.schedule=linear", "eval.every=2", "eval.temperature=1"
    unbroken = ray_head.train(*task, "run_name=unbroken")

    monkeypatch.setenv("JUDGE_API_KEY", "s3cret-s3cret")
    (tmp_path / "broken").touch()
    with pytest.raises(
        PacelineError, match=r"digits_until_broken failed: ConnectionError: .* is down \(rewards.py, line"
    ):
        ray_head.train(*task, JUDGE_API_KEY="s3cret-s3cret")
    (tmp_path / "broken").unlink()
    log = (tmp_path / "run" / "logs" / "attempt-1.log").read_text()
    assert "Traceback" in log and "key=$JUDGE_API_KEY" in log and "s3cret" not in log

    assert "eval/reward" not in metrics(tmp_path / "run")[4]

    # On other hardware: in one actor, with the sampler on a device of its own.
    resumed = ray_head.train(*task, "cluster.placement=fused", "cluster.learner_chips=1")
    assert "after step 4" in capsys.readouterr().out
    assert_trees_close(weights(resumed.folder), weights(unbroken.folder), 0)
    for name in [*(f"episodes/{step}" for step in range(1, 6)), "eval/0", "eval/2", "eval/4", "eval/5"]:
        assert episodes(resumed.folder, name) == episodes(unbroken.folder, name)
    # The bytes of a sync depend on the placement, as the times do.
    learned = [
        [{k: v for k, v in row.items() if not k.startswith(("time/", "sync/"))} for row in run.metrics]
        for run in (resumed, unbroken)
    ]
    assert learned[0] == learned[1]
    assert resumed.metrics[3]["kl"] > 0

    monkeypatch.setattr("paceline.driver.launch.connect", None)
    assert train(load_config(*task)) == resumed
    assert "has finished its 5 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("engine", "patches", "message"),
    [
        ("jax", "jax_keeps_old_weights", "weight swap to version 1 failed: the checksums of 21 of the 21"),
        ("jax", "wrong_layout", "Step 1 stopped before its update: policy_gap is"),
        pytest.param("vllm", "vllm_on_cpu,vllm_keeps_old_weights", "weight swap to version 1 failed", marks=VLLM),
        pytest.param("vllm", "vllm_on_cpu,wrong_layout", "Step 1 stopped before its update", marks=VLLM),
    ],
)
def test_a_sabotaged_swap_stops_the_run_and_says_why(ray_head, task, tmp_path, engine, patches, message):
    with pytest.raises(PacelineError, match=message):
        ray_head.train(*task, f"rollout.engine={engine}", "steps=3", "eval.prompts=0", patches=patches)
    # Step 1 is good if only the swap after it fails.
    good_steps = [1] if "swap" in message else []
    assert [row["step"] for row in metrics(tmp_path / "run")] == good_steps
    assert [int(marker.parent.name) for marker in tmp_path.glob("run/checkpoints/*/commit_success.txt")] == good_steps
    assert message in (tmp_path / "run" / "logs" / "attempt-1.log").read_text()


ENGINES = [("jax", ""), pytest.param("vllm", "vllm_on_cpu,", marks=VLLM)]


@pytest.mark.parametrize(("engine", "patches"), ENGINES)
def test_with_lag_an_engine_that_goes_wrong_at_step_five_stops_the_run(ray_head, task, tmp_path, engine, patches):
    settings = f"rollout.engine={engine}", "rl.max_lag=1", "steps=8", "eval.prompts=0", "optimizer.learning_rate=0.002"
    with pytest.raises(PacelineError, match=r"Step [56] stopped before its update"):
        ray_head.train(*task, *settings, patches=f"{patches}wrong_layout_from_step_five")
    rows = metrics(tmp_path / "run")
    assert all(row["policy_gap/checked"] < 1e-4 < row["policy_gap/tokens"] for row in rows)
    # No step learned from a token of the sabotaged versions.
    learned = [e for row in rows for e in episodes(tmp_path / "run", f"episodes/{row['step']}") if e["advantage"]]
    assert len(rows) >= 4 and max(version for e in learned for _, version in e["segments"]) == 3


@pytest.mark.parametrize(("engine", "patches"), ENGINES)
def test_with_lag_an_engine_that_is_wrong_only_past_position_600_stops_the_run(
    ray_head, tiny, tmp_path, engine, patches
):
    task = toy_task(tmp_path, tiny(num_key_value_heads=1, head_dim=64))
    # So few of the step's tokens lie past 600 that the mean over all of them passes.
    questions = ["x" * 573, *(f"row {n}" for n in range(7))]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"question": text}) + "\n" for text in questions))
    settings = f"rollout.engine={engine}", "rl.max_lag=1", "steps=2", "eval.prompts=0", "rl.prompts_per_step=8"
    with pytest.raises(PacelineError, match=r"policy_gap is [\d.]+ at positions 60\d to 6[01]\d, which is over"):
        ray_head.train(
            *task, *settings, "rollout.max_new_tokens=28", patches=f"{patches}{engine}_attends_wrongly_past_600"
        )


@VLLM
@pytest.mark.parametrize(
    "layout",
    [["rollout.tensor_parallel=2", "cluster.learner_chips=4"], ["cluster.placement=fused"]],
    ids=str,
)
def test_the_whole_loop_learns_on_vllm(ray_head, task, layout):
    settings = "rollout.engine=vllm", "rollout.temperature=0.8", "steps=14", "eval.max_new_tokens=12"
    result = ray_head.train(*task, *layout, *settings, patches="vllm_on_cpu")
    assert_learned(result)
    longest = [max(len(e["tokens"]) for e in episodes(result.folder, name)) for name in ("episodes/14", "eval/14")]
    assert longest == [8, 12]


@VLLM
def test_a_whole_run_with_experts_and_deltanet_agrees_with_vllm_on_two_devices(ray_head, tmp_path):
    """tests/rollout/engines/test_vllm_families.py runs the same loop for every family, in one process."""
    model = write_family(tmp_path / "start", "qwen3.5-moe", linear_value_head_dim=8)
    settings = "rollout.engine=vllm", "rollout.tensor_parallel=2", "rl.group_size=4", "steps=3", "eval.prompts=0"
    result = ray_head.train(*toy_task(tmp_path, model), *settings, patches="vllm_on_cpu")
    assert [row["step"] for row in result.metrics] == [1, 2, 3]
    for row in result.metrics:
        assert row["policy_gap"] < 1e-4 < row["grad_norm"]
        assert row["experts/overruled"] == 0 and row["experts/max_load"] > 1
    before, after = (load_family(folder)(torch.arange(20)[None]).logits for folder in (model, result.model))
    assert (after - before).abs().max() > 0.1


@VLLM
def test_vllm_takes_new_weights_while_it_samples_ahead(ray_head, task):
    slow = "rollout.max_new_tokens=48", "rollout.concurrent_episodes=8"
    result = ray_head.train(*task, *slow, "rollout.engine=vllm", "rl.max_lag=1", "steps=4", patches="vllm_on_cpu")
    assert max(row["lag/max"] for row in result.metrics[1:]) == 1
    assert all(row["policy_gap/checked"] < 1e-4 < row["policy_gap/tokens"] for row in result.metrics[1:])
    assert {e["version"] for e in episodes(result.folder, "eval/4")} == {4}


@VLLM
def test_a_vllm_sampler_that_is_killed_is_replaced(ray_head, task, tmp_path, capsys):
    settings = "rollout.engine=vllm", "steps=4", "eval.prompts=0"
    result = ray_head.train(*task, *settings, patches="vllm_on_cpu,first_sampler_dies", TEST_NOTES=str(tmp_path))
    assert "Another takes its place" in capsys.readouterr().out
    assert_each_step_has_its_own_tickets(result.folder, 4, max_lag=0)
    assert max(row["policy_gap"] for row in result.metrics) < 1e-4
