"""Whole runs on one Ray cluster of simulated TPU hosts."""

import json
import shutil

import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

from paceline.cli import app
from tests.hosts import Machines, finish, kill_with_descendants, ready, status_when, tpu_variables, wait_for
from tests.runs import episodes, gate, metrics, toy_task
from tests.tiny import assert_trees_close

pytestmark = pytest.mark.cluster

V7X = "cluster.accelerator=tpu7x", "cluster.topology=2x2x1"
V5P = "cluster.accelerator=v5p", "cluster.topology=2x2x4"
# Where along z the v5p slice's workers 0 to 3 lie. The cables need not follow the ids.
Z = 3, 1, 2, 0


@pytest.fixture(scope="module")
def machines():
    with Machines() as machines:
        machines.head()
        # The samplers' host joins first, so that it is not chance that keeps the learner off it.
        machines.tpu_host(labels={"paceline/role": "samplers"}, **tpu_variables("tpu7x", "2x2x1", "spot"))
        # As after a plain `ray start`, which counts each v7x chip twice. Its libtpu refuses the first bounds tried.
        quirks = {"MEGASCALE_NUM_SLICES": "2", "TEST_REFUSED_BOUNDS": "1,2,1"}
        machines.tpu_host(tpus=8, **tpu_variables("tpu7x", "2x2x1", "own"), **quirks)
        for worker, z in enumerate(Z):
            machines.tpu_host(**tpu_variables("v5p", "2x2x4", "big", worker), TEST_CORNER=f"[0, 0, {z}]")
        machines.ray_start(f"--address={machines.address}", "--num-gpus=3", "--num-cpus=1", TEST_HOST="gpus")
        yield machines
        assert not (machines.folder / "outside-hosts").exists()


@pytest.fixture
def task(tiny, tmp_path, machines):
    machines.take_records()
    return *toy_task(tmp_path, tiny()), "rollout.engine=jax", "model.dtype=float32", "eval.prompts=0", "steps=2"


def seats_in_plan(arguments):
    plan = json.loads(CliRunner().invoke(app, ["plan", *arguments, "--json"]).stdout)
    roles = {"LearnerActor": plan["learner"]["ranks"], "SamplerActor": plan["samplers"]["seats"]}
    if plan["teacher"]:
        roles["TeacherActor"] = plan["teacher"]["seats"]
    return sorted((role, seat["host"], seat["chips"]) for role, seats in roles.items() for seat in seats)


def seats_taken(records, hosts):
    return sorted((r["actor"], hosts.index(r["host"]), r["chips"]) for r in records)


def assert_trained(run):
    rows = metrics(run)
    assert [row["step"] for row in rows] == [1, 2]
    assert all(row["policy_gap"] < 1e-4 < row["grad_norm"] for row in rows)


def test_one_host_is_divided_as_planned_and_a_second_job_waits_for_it(machines, task, tmp_path):
    (tmp_path / "gate.py").write_text(
        "import pathlib, time\n"
        "def gate(completions, trainer_state):\n"
        "    while trainer_state.global_step == 1 and not pathlib.Path(__file__).with_name('open').exists():\n"
        "        time.sleep(0.1)\n"
        "    return [sum(map(str.isdigit, text)) for text in completions]"
    )
    first = machines.train(*task, *V7X, f"rewards.functions={tmp_path}/gate.py:gate", "rewards.timeout_s=300")
    wait_for(first, "step 1/2")
    # The samplers' host is free, but is not for a learner.
    output = finish(machines.train(*task, *V7X, "run_name=second", "cluster.wait_minutes=0.15"), status=1)
    assert "Waiting for a tpu7x 2x2x1 slice (1 host of 4 chips), for " in output
    assert "error: Waited 0.15 minutes for a tpu7x 2x2x1 slice" in output and "20 TPUs are free" in output
    (tmp_path / "open").touch()
    assert "worker 0 of own" in finish(first)
    assert_trained(tmp_path / "run")

    records = machines.take_records()
    expected = [("LearnerActor", 0, [0, 1]), ("SamplerActor", 0, [2]), ("SamplerActor", 0, [3])]
    assert seats_taken(records, ["own-0"]) == seats_in_plan([*task, *V7X]) == expected
    assert len({record["TPU_PROCESS_PORT"] for record in records}) == 3
    assert sorted(record["TPU_CHIPS_PER_PROCESS_BOUNDS"] for record in records) == ["1,1,1", "1,1,1", "2,1,1"]
    assert not any("MEGASCALE_NUM_SLICES" in record for record in records)


def test_samplers_in_a_group_of_their_own_are_sent_only_what_changed(machines, task, tiny, tmp_path):
    arguments = *task, *V7X, "cluster.sampler_topology=2x2x1", "cluster.samplers=2", "rollout.tensor_parallel=4"
    # At this rate only the weights nearest to 0 move. The samplers' checksums stop a run that misses one.
    finish(machines.train(*arguments, "optimizer.learning_rate=1e-10"))
    assert_trained(tmp_path / "run")
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny(), tmp_path / "run" / "model"))
    assert any((before[name] != after[name]).any() for name in after)
    assert 0 < metrics(tmp_path / "run")[-1]["sync/bytes"] < 0.1 * sum(tensor.nbytes for tensor in after.values())
    expected = [("LearnerActor", 0, [0, 1, 2, 3]), ("SamplerActor", 1, [0, 1]), ("SamplerActor", 1, [2, 3])]
    assert seats_taken(machines.take_records(), ["own-0", "spot-0"]) == seats_in_plan(arguments) == expected


def test_gpus_go_the_same_way(machines, task, tmp_path):
    finish(machines.train(*task, "cluster.accelerator=gpu", "cluster.learner_chips=2"))
    assert_trained(tmp_path / "run")
    learner, sampler = seats_taken(machines.take_records(), ["gpus"])
    assert (len(learner[2]), sorted(learner[2] + sampler[2])) == (2, [0, 1, 2])


def test_a_gang_on_half_a_slice_equals_one_process_and_resumes_on_one(machines, task, tmp_path):
    task = *task, "checkpoint.every=1", "checkpoint.keep=3", "rl.kl_weight=0.1", "learner.micro_batch_tokens=24"
    arguments = *task, *V5P, "rollout.tensor_parallel=4", "learner.tensor_parallel=2"
    finish(machines.train(*arguments))
    assert_trained(tmp_path / "run")
    records = machines.take_records()
    hosts = [f"big-{Z.index(z)}" for z in range(4)]
    assert seats_taken(records, hosts) == seats_in_plan(arguments)
    ranks = sorted((r for r in records if r["actor"] == "LearnerActor"), key=lambda r: r["rank"])
    assert [(r["host"], r["TPU_WORKER_ID"], r["TPU_PROCESS_BOUNDS"], r["TPU_TOPOLOGY"]) for r in ranks] == [
        ("big-3", "0", "1,1,2", "2x2x2"),
        ("big-1", "1", "1,1,2", "2x2x2"),
    ]
    assert {r["TPU_PROCESS_BOUNDS"] for r in records if r["actor"] == "SamplerActor"} == {"1,1,1"}
    gang, single = tmp_path / "run", tmp_path / "single"
    assert len(list(gang.glob("checkpoints/2/default/weights.up/[0-9]*"))) == 8
    exported = load_file(gang / "model" / "model.safetensors")

    finish(machines.train(*task, "run_name=single", "steps=3", "cluster.placement=fused"))
    assert "after step 2" in finish(machines.train(*task, "steps=3", "cluster.placement=fused"))

    def state(run, step):
        return ocp.PyTreeCheckpointer().restore(
            run / f"checkpoints/{step}/default",
            restore_args={
                part: ocp.RestoreArgs(restore_type=np.ndarray) if part == "count" else dict.fromkeys(keys, as_numpy)
                for part in ("weights", "mu", "nu", "count")
            },
        )

    as_numpy = ocp.RestoreArgs(restore_type=np.ndarray)
    keys = "embedding attention_norm q k v o mlp_norm gate up down final_norm head".split()
    # After one step, Adam's first moment is a tenth of the clipped gradient.
    assert np.abs(state(single, 1)["mu"]["q"]).max() > 1e-4
    assert_trees_close(state(gang, 1)["mu"], state(single, 1)["mu"], 1e-7)
    assert_trees_close(state(gang, 3)["mu"], state(single, 3)["mu"], 1e-5)
    np.testing.assert_allclose(*([row["grad_norm"] for row in metrics(run)] for run in (gang, single)), rtol=1e-3)
    for step in (1, 2, 3):
        assert [e["tokens"] for e in episodes(gang, f"episodes/{step}")] == [
            e["tokens"] for e in episodes(single, f"episodes/{step}")
        ]
    np.testing.assert_array_equal(exported["model.layers.1.mlp.up_proj.weight"], state(gang, 2)["weights"]["up"][1])

    # The gang branches from what one process saved, and exports that as its best version.
    branch = "run_name=branch", f"model.weights={single}/checkpoints/3", "steps=1", "checkpoint.best=reward/mean"
    finish(machines.train(*arguments, *branch))
    (best,) = tmp_path.glob("branch/best/*.safetensors")
    assert_trees_close(load_file(best), load_file(single / "model" / "model.safetensors"), 0)
    assert metrics(tmp_path / "branch")[0]["kl"] == pytest.approx(0, abs=1e-9)


def test_a_rank_that_never_joins_ends_the_attempt_and_frees_the_slice(machines, task, tmp_path):
    hanging = "import ray; ray.init(runtime_env={'env_vars': {'TEST_HANGING_HOST': 'big-1'}})\n"
    impatient = "import cluster.hosts.reservation as p; p.JOIN_S = 25"
    arguments = *task, *V5P, "cluster.samplers=1"
    output = finish(machines.train(*arguments, before=hanging + impatient), status=1)
    assert "did not open their chips within 25 seconds" in output
    shutil.rmtree(tmp_path / "run")

    # Each process sees a folder of its own here, as each host would its own disk.
    (tmp_path / "elsewhere").mkdir()
    apart = f"import os; os.chdir({str(tmp_path / 'elsewhere')!r})"
    output = finish(machines.train(*arguments, "output_dir=/proc/self/cwd/runs", before=apart), status=1)
    assert "The driver and learner rank 0 do not see each other's files" in output


def test_what_can_never_fit_fails_at_once(machines, task):
    output = finish(machines.train(*task, "cluster.accelerator=v6e", "cluster.topology=2x4"), status=1)
    assert "asks for a v6e 2x4 slice (1 host of 8 chips), and the cluster has " in output
    assert all(f"1 host with TPU: {tpus} (TPU-V7X, of a 2x2x1 slice)" in output for tpus in (4, 8))
    assert "Waiting" not in output


def test_a_teacher_takes_a_host_of_the_samplers_group_and_is_replaced_there(machines, task, tiny, tmp_path):
    node = machines.tpu_host(labels={"paceline/role": "samplers"}, **tpu_variables("tpu7x", "2x2x1", "extra"))
    layout = "cluster.sampler_topology=2x2x1", "cluster.samplers=1", "cluster.teacher_chips=2", "rl.max_lag=1"
    arguments = *task, *V7X, *layout, f"teacher.name={tiny('qwen3')}", *gate(tmp_path, 1)
    try:
        driver = machines.train(*arguments)
        (teacher,) = ready(status_when(driver, tmp_path / "run", lambda status: status["step"] == 1), "teacher")
        psutil.Process(teacher["pid"]).kill()
        gate(tmp_path, 2)
        assert "Another takes its place" in finish(driver)
    finally:
        kill_with_descendants(node)
    assert all(row["teacher_kl"] > 0 and row["chips"] == 12 for row in metrics(tmp_path / "run"))

    records = machines.take_records()
    hosts = {record["actor"]: record["host"] for record in records}
    learner, sampler, teacher = seats_in_plan(arguments)
    in_order = ["own-0", hosts["TeacherActor"], hosts["SamplerActor"]]
    assert seats_taken(records, in_order) == [learner, sampler, teacher, teacher]
    assert teacher == ("TeacherActor", 1, [0, 1])
