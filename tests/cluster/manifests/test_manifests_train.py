"""A manifest's own files, commands and Ray settings, run on simulated hosts with a tiny model in a bucket."""

import json
import re
import shlex
import sys
import time

import pytest
from typer.testing import CliRunner

from paceline.cli import app
from policy.base.storage import open_path
from tests.hosts import Machines, finish, tpu_variables, wait_for
from tests.manifests import cluster_spec, groups, mount_files, objects, unchecked
from tests.runs import toy_task
from tests.storage import upload

pytestmark = pytest.mark.cluster

WATCH = """
import time, ray
ray.init()
ray.util.placement_group([{"TPU": 4}]).wait(200)
print("holding")
while not (draining := ray._private.state.state.get_draining_nodes()):
    time.sleep(0.1)
print("deadline", *draining.values())
"""
"""A driver that holds the host, as ours does, until it learns of the drain."""


@pytest.fixture
def manifest(tiny, tmp_path, bucket, monkeypatch):
    toy_task(tmp_path / "user", tiny())
    monkeypatch.chdir(tmp_path / "user")
    (tmp_path / "user" / "own.py").write_text(
        "import os, time\n"
        "from rewards import digits\n"
        "def score(completions, completion_ids, trainer_state):\n"
        f"    while trainer_state.global_step == 2 and os.path.exists({str(tmp_path / 'hold')!r}):\n"
        "        time.sleep(0.1)\n"
        "    return digits(completions, completion_ids)"
    )
    settings = f"""model.name={upload(tiny(), f"{bucket}/model")} output_dir={bucket}/runs data.train=rows.jsonl
        rewards.functions=own.py:score rewards.timeout_s=300 cluster.accelerator=v5p cluster.topology=2x2x1
        cluster.samplers=1 rollout.engine=jax rl.prompts_per_step=2 rollout.max_new_tokens=8 steps=3
        checkpoint.every=2"""

    def make(kind, *flags):
        result = CliRunner().invoke(app, ["manifests", *settings.split(), "--image", "image", "--kind", kind, *flags])
        assert result.exit_code == 0, result.stderr
        files, workload = objects(result.stdout)
        pods = {name: pod for name, (pod, _, _) in groups(workload).items() if name != "submitter"}
        return workload, pods, {name: mount_files(files, pod, tmp_path / kind / name) for name, pod in pods.items()}

    return make


def variables(pod):
    return {entry["name"]: entry["value"] for entry in pod["spec"]["containers"][0]["env"] if "value" in entry}


def steps_done(bucket):
    return [json.loads(line)["step"] for line in open_path(f"{bucket}/runs/run/metrics.jsonl").read_text().splitlines()]


def test_a_bare_submit_waits_for_its_host_and_a_retry_resumes_after_a_kill(manifest, bucket, tmp_path):
    cluster, pods, folders = manifest("raycluster")
    job = manifest("rayjob")[0]
    spec = cluster_spec(cluster)
    (tmp_path / "hold").touch()

    def as_kuberay(group, name):
        flags = [f"--{key}={value}" for key, value in group["rayStartParams"].items()]
        return flags, {"labels": group["labels"], "cwd": folders[name], **variables(pods[name])}

    with Machines(RAY_AUTH_MODE=spec["authOptions"]["mode"]) as machines:
        flags, options = as_kuberay(spec["headGroupSpec"], "head")
        head = machines.head(*flags, f"--dashboard-port={machines.dashboard}", **options)
        submit = ["ray", "job", "submit", "--address", f"http://127.0.0.1:{machines.dashboard}", "--"]
        first = machines.start([*submit, "python", "run.py"], PYTHONUNBUFFERED="1")
        wait_for(first, "Waiting for a v5p 2x2x1 slice")
        flags, options = as_kuberay(spec["workerGroupSpecs"][0], "learner")
        machines.tpu_host(*flags, **options, **tpu_variables("v5p", "2x2x1", "learner"))
        wait_for(first, "step 2/3")
        while not open_path(f"{bucket}/runs/run/checkpoints/2/commit_success.txt").exists():
            assert first.poll() is None
            time.sleep(0.1)
        for process in head.children(recursive=True):
            if process.cmdline()[-1:] == ["run.py"]:
                process.kill()
        finish(first, status=1)

        (tmp_path / "hold").unlink()
        assert "after step 2" in finish(machines.start([*submit, *shlex.split(job["spec"]["entrypoint"])]))
    assert steps_done(bucket) == [1, 2, 3]
    assert open_path(f"{bucket}/runs/run/model/model.safetensors").exists()


@pytest.mark.parametrize("kind", ["rayjob", "jobset"])
def test_sigterm_to_a_learners_first_process_drains_its_node_for_most_of_the_grace_period(kind):
    pod = groups(objects(unchecked("llama3.1-8b-v7x", "run_name=run", kind=kind))[1])["learner"][0]
    with Machines() as machines:
        machines.head("--include-dashboard=false")
        if kind == "jobset":
            *shell, script = pod["spec"]["containers"][0]["command"]
            script = script.replace("run-head-0-0.run:6379", machines.address)
            script = re.sub(r"(?<=--object-store-memory=)\d+", "100000000", script)
        else:
            # The command that KubeRay writes. Only if bash hands its process over to Ray does the signal get there.
            start = f"""ray start --address={machines.address} --block --object-store-memory=100000000 """
            shell, script = ["/bin/bash", "-c", "--"], f"ulimit -n 1024; {start} --resources='{{\"TPU\":4}}' "
        host = machines.start([*shell, script], **variables(pod), **tpu_variables("tpu7x", "2x2x1", "learner"))
        wait_for(host, "Ray runtime started")
        watcher = machines.start([sys.executable, "-c", WATCH], RAY_ADDRESS=machines.address, PYTHONUNBUFFERED="1")
        wait_for(watcher, "holding")
        signalled = time.time()
        host.terminate()
        deadline_ms = int(re.search(r"deadline (\d+)", finish(watcher))[1])
        # The pod must fail, or a JobSet would count it as done and not replace it.
        finish(host, status=1)
    assert deadline_ms / 1000 - signalled > 0.9 * pod["spec"]["terminationGracePeriodSeconds"] > 120


def start_pod(machines, pod, folder, **more):
    """Runs the command of a JobSet's pod, with the head's address on this machine."""
    *shell, script = pod["spec"]["containers"][0]["command"]
    script = re.sub(r"[\w-]+-head-0-0\.[\w-]+", "127.0.0.1", script).replace("6379", str(machines.port))
    return machines.start([*shell, script], folder, **variables(pod), **more)


def test_a_jobsets_own_commands_start_ray_and_train(manifest, bucket):
    _, pods, folders = manifest("jobset")
    with Machines() as machines:
        without_token = start_pod(machines, pods["head"], folders["head"], RAY_AUTH_TOKEN="")
        assert "Create the Secret ray-token" in finish(without_token, status=1)
        start_pod(machines, pods["learner"], folders["learner"], **tpu_variables("v5p", "2x2x1", "run-learner-0"))
        assert "worker 0 of run-learner-0" in finish(start_pod(machines, pods["head"], folders["head"]))
    assert steps_done(bucket) == [1, 2, 3]


def test_the_doctors_job_passes_on_its_own_files_and_trains_nothing(manifest, bucket):
    _, pods, folders = manifest("jobset", "--doctor", "data.max_prompt_tokens=56")
    with Machines() as machines:
        start_pod(machines, pods["learner"], folders["learner"], **tpu_variables("v5p", "2x2x1", "learner"))
        assert "passed" in finish(start_pod(machines, pods["head"], folders["head"]))
    assert not open_path(f"{bucket}/runs/run/metrics.jsonl").exists()
