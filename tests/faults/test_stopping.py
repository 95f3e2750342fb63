"""Drivers that are killed, stopped and started twice, in processes of their own."""

import json
import signal

import numpy as np
import pytest

from tests.fakes.misbehaving import KilledWhileSaving
from tests.hosts import Machines, finish, status_when, wait_for
from tests.runs import assert_each_step_has_its_own_tickets, episodes, gate, metrics, toy_task, weights
from tests.tiny import assert_trees_close, reference_logprobs, reference_model

pytestmark = pytest.mark.faults

AS_IN_A_RUN = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}


def saved(run):
    return sorted(int(marker.parent.name) for marker in run.glob("checkpoints/*/commit_success.txt"))


def test_however_a_run_is_stopped_it_resumes_to_the_same_bits(tiny, tmp_path):
    run = tmp_path / "run"
    task = *toy_task(tmp_path, tiny()), *gate(tmp_path, 12), "steps=12", "checkpoint.every=2", "eval.prompts=0"
    task = *task, "cluster.placement=fused", "optimizer.learning_rate=0.001", "checkpoint.best=reward/mean"
    with Machines(**AS_IN_A_RUN) as machines:
        head = machines.head()
        # Other samplers, with other neighbours in their batches.
        finish(machines.train(*task, "run_name=unbroken", "cluster.placement=split", "cluster.samplers=2"))

        doomed = type("Doomed", (KilledWhileSaving,), {"notes_folder": str(tmp_path)})
        driver = machines.train(*task, actor_classes={"fused": doomed})
        (tmp_path / "driver").write_text(str(driver.pid))
        finish(driver, status=-signal.SIGKILL)
        assert saved(run) == [2] and (run / "checkpoints" / "4").exists()

        def run_to(step, resumed_after):
            gate(tmp_path, step)
            driver = machines.train(*task)
            status_when(driver, run, lambda status: status["step"] == step)
            assert f"after step {resumed_after}\n" in driver.log.read_text()
            return driver

        driver = run_to(5, resumed_after=2)
        assert f"being trained right now, by process {driver.pid}" in finish(machines.train(*task), status=1)
        driver.terminate()
        assert "Step 5 is saved" in finish(driver, status=143)
        assert saved(run) == [4, 5]

        driver = run_to(7, resumed_after=5)
        driver.send_signal(signal.SIGINT)
        assert "Traceback" not in finish(driver, status=130)

        driver = run_to(9, resumed_after=7)
        # The learner outlives a killed driver by a moment, in which it may or may not finish a save that is under way.
        status_when(driver, run, lambda _: 8 in saved(run))
        driver.kill()
        driver.wait()

        driver = run_to(11, resumed_after=8)
        head.terminate()
        wait_for(driver, "The driver's host is about to be taken away")
        assert "Step 11 is saved" in finish(driver, status=143)

    with Machines(**AS_IN_A_RUN) as machines:
        machines.head()
        gate(tmp_path, 12)
        finish(machines.train(*task))
        before = {file: file.stat().st_mtime_ns for file in (run, *run.rglob("*"))}
        assert "has finished its 12 steps" in finish(machines.train(*task))
        assert {file: file.stat().st_mtime_ns for file in (run, *run.rglob("*"))} == before

    assert_each_step_has_its_own_tickets(run, 12, max_lag=0)
    assert all(row["grad_norm"] > 0 for row in metrics(run))
    assert_trees_close(weights(run), weights(tmp_path / "unbroken"), 0)
    for step in range(1, 13):
        assert episodes(run, f"episodes/{step}") == episodes(tmp_path / "unbroken", f"episodes/{step}")
    assert json.loads((run / "run.json").read_text())["attempts"] == 6

    # best/ has the very weights that sampled the answers of the step with the highest reward.
    top, best = max(metrics(run), key=lambda row: row["reward/mean"]), reference_model(run / "best")
    record = json.loads((run / "best" / "model.safetensors.index.json").read_text())["metadata"]
    assert (record["version"], record["value"]) == (top["step"] - 1, top["reward/mean"]) and record["version"] > 2
    for e in episodes(run, f"episodes/{top['step']}"):
        expected = reference_logprobs(best, e["prompt_tokens"], e["tokens"]).detach()
        np.testing.assert_allclose(e["logprobs"], expected, atol=1e-4)
