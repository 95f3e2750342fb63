"""`paceline scale` and `paceline status`, on live runs."""

import json
import uuid

import pytest
from typer.testing import CliRunner

from paceline.cli import app
from tests.fakes.sleeping import fixed_latency
from tests.hosts import Machines, finish, ready, status_when
from tests.runs import assert_each_step_has_its_own_tickets, free_port, gate, metrics, toy_task

pytestmark = pytest.mark.faults


def command(*arguments, status=0):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == status, result.output
    return result.output


def test_one_sampler_then_three_then_one(tiny, tmp_path, monkeypatch):
    name = f"run-{uuid.uuid4().hex}"
    run, settings = tmp_path / name, (f"run_name={name}", "steps=12", "eval.prompts=0", "rl.max_lag=1")
    with Machines() as machines:
        machines.head(f"--dashboard-agent-listen-port={free_port()}", f"--dashboard-port={machines.dashboard}")
        driver = machines.train(*toy_task(tmp_path, tiny()), *gate(tmp_path, 3), *settings)

        def wait_until(step, samplers):
            return status_when(driver, run, lambda s: s["step"] == step and len(ready(s, "sampler")) == samplers)

        wait_until(step=3, samplers=1)
        assert "The live runs are: " in command("status", "misspelt", status=1)
        assert "Ask for fewer" in command("scale", name, "samplers=500", status=1)
        assert "Write samplers=N, max_samplers=N, scorers=N or environments=N" in command(
            "scale", name, "steps=3", status=1
        )
        assert "going to 3 samplers and 2 scorers" in command("scale", name, "samplers=3", "scorers=2")
        wait_until(step=3, samplers=3)
        gate(tmp_path, 8)
        status = wait_until(step=8, samplers=3)
        shown = command("status", name)
        assert "step 8/12" in shown and " left" in shown and "Bottleneck: " in shown
        assert all(f"{a['name']} " in shown and a["node"][:8] in shown for a in status["actors"])
        assert len(ready(status, "scorer")) == 2

        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        command("scale", name, "samplers=1", "scorers=1", "--address", f"127.0.0.1:{machines.dashboard}")
        assert "Cannot use Ray's dashboard" in command("status", name, f"--address=127.0.0.1:{free_port()}", status=1)
        wait_until(step=8, samplers=1)
        gate(tmp_path, 12)
        assert "takes its place" not in finish(driver)
    assert [row["samplers"] for row in metrics(run)] == [1] * 3 + [3] * 5 + [1] * 4
    assert_each_step_has_its_own_tickets(run, 12, max_lag=1)
    assert json.loads((run / "run.json").read_text())["attempts"] == 1
    assert "No run called" in command("status", name, status=1)


def test_rays_autoscaler_adds_a_node_for_a_new_sampler(tiny, tmp_path):
    from ray.autoscaler._private.fake_multi_node import node_provider as fake

    provider = {"type": "external", "module": f"{fake.__name__}.FakeMultiNodeProvider"}
    provider |= dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True)
    one_cpu = {"resources": {"CPU": 1, "object_store_memory": 100_000_000}, "node_config": {}}
    types = {"ray.head.default": one_cpu | {"max_workers": 0}}
    types["ray.worker.default"] = one_cpu | {"min_workers": 0, "max_workers": 1}
    config = {"cluster_name": "fake", "max_workers": 1, "provider": provider, "available_node_types": types}
    config |= {"head_node_type": "ray.head.default", "auth": {}, "file_mounts": {}, "cluster_synced_files": []}
    lists = "initialization setup head_setup worker_setup head_start_ray worker_start_ray".split()
    variables = dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), fake.FAKE_HEAD_NODE_ID)
    variables |= dict.fromkeys(("RAY_FAKE_CLUSTER", "RAY_enable_autoscaler_v2", "AUTOSCALER_UPDATE_INTERVAL_S"), "1")

    run = tmp_path / "run"
    with Machines() as machines:
        provider["gcs_address"] = machines.address
        (tmp_path / "fake.yaml").write_text(json.dumps(config | {f"{kind}_commands": [] for kind in lists}))
        flags = "--num-cpus=1", f"--autoscaling-config={tmp_path / 'fake.yaml'}"
        machines.head(*flags, RAY_NODE_TYPE_NAME="ray.head.default", **variables)
        task = *toy_task(tmp_path, tiny()), *gate(tmp_path, 2), "steps=6"
        driver = machines.train(*task, actor_classes=fixed_latency(0.01, 0))
        status_when(driver, run, lambda status: status["step"] == 2)
        # One more than the autoscaler may add. It waits as demand, and holds nothing up.
        command("scale", str(run), "samplers=3")
        status = status_when(driver, run, lambda status: len(ready(status, "sampler")) == 2)
        assert len({sampler["node"] for sampler in ready(status, "sampler")}) == 2
        assert [actor["state"] for actor in status["actors"]].count("pending") == 1
        gate(tmp_path, 7)
        finish(driver)
    assert [row["samplers"] for row in metrics(run)[1:]] == [1, 1, 2, 2, 2, 2]
