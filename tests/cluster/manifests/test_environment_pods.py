"""The CPU pods of the environment role: how many there are, and what they are and are not given."""

import json

import pytest

from cluster.plan.environments import ENVIRONMENT_CPUS
from policy.base.errors import PacelineError
from rollout.sandbox import pool
from tests.manifests import KINDS, cluster_spec, groups, objects, unchecked

RECIPE = "llama3.1-8b-v7x"
TOOLS = "env.tools=python"


def pods(*settings, **flags):
    """Returns the environments' pod template, the most pods of it, and all the other templates."""
    by_name = groups(objects(unchecked(RECIPE, TOOLS, *settings, **flags))[-1])
    template, _, most = by_name.pop("env" if flags.get("kind") == "jobset" else "environments")
    return template, most, {name: other for name, (other, _, _) in by_name.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_they_get_the_files_and_their_own_secret_but_none_of_the_runs_credentials(kind, tmp_path):
    (tmp_path / "requirements.txt").write_text("httpx")
    flags = {"service_account": "run-account", "secret": "run-secret", "volume": "run-claim:/mnt/data"}
    flags |= {"kind": kind, "environment_secret": "tool-secret", "requirements": str(tmp_path / "requirements.txt")}
    pod, _, others = pods(**flags)
    for credential in ("run-account", "run-secret", "run-claim", "HF_TOKEN", "my-bucket", "gcsfuse"):
        assert credential in json.dumps(others["learner"]) and credential not in json.dumps(pod)
    spec = pod["spec"]
    assert [volume["name"] for volume in spec["volumes"]] == ["files", "shm", "packages"] and spec["initContainers"]
    assert "google.com/tpu" not in json.dumps(pod)
    assert "tool-secret" in json.dumps(pod) and "tool-secret" in json.dumps(others["head"])
    assert "tool-secret" not in json.dumps(others["learner"])

    account = objects(unchecked(RECIPE, TOOLS, **flags))[0]
    assert (account["kind"], account["metadata"]["name"]) == ("ServiceAccount", spec["serviceAccountName"])
    assert spec["automountServiceAccountToken"] is False


@pytest.mark.parametrize(
    ("flags", "least", "most"),
    [({}, 1, 12), ({"kind": "raycluster"}, 0, 12), ({"max_environments": 5}, 1, 5), ({"queue": "ours"}, 3, 3)],
)
def test_their_group_grows_unless_it_is_queued_and_the_head_says_how_far(flags, least, most):
    spec = cluster_spec(objects(unchecked(RECIPE, TOOLS, "cluster.environments=3", **flags))[-1])
    group = spec["workerGroupSpecs"][-1]
    assert (group["minReplicas"], group["maxReplicas"]) == (least, most)
    assert spec.get("enableInTreeAutoscaling", False) == (least < most)
    assert spec["headGroupSpec"]["labels"]["paceline/environments"] == str(most)


def test_a_jobset_has_a_pod_for_each_and_replaces_one_that_crashes():
    settings = "rl.prompts_per_step=64", "rl.group_size=8", "rl.max_lag=1", "run_name=" + "n" * 40
    job_set = objects(unchecked(RECIPE, TOOLS, *settings, kind="jobset"))[-1]
    job = job_set["spec"]["replicatedJobs"][-1]
    assert job["replicas"] == 1024 // 256 and job["template"]["spec"]["backoffLimit"] > 0
    command = job["template"]["spec"]["template"]["spec"]["containers"][0]["command"][-1]
    assert f"--num-cpus={ENVIRONMENT_CPUS} " in command and "--labels=paceline/role=environments" in command
    assert len(f"{job_set['metadata']['name']}-{job['name']}-4095-0-abcde") <= 63


def test_their_memory_follows_their_episodes_and_the_sandbox_sees_their_cpu_limit(tmp_path, monkeypatch):
    def limits(*settings, **flags):
        return pods("cluster.environments=1", *settings, **flags)[0]["spec"]["containers"][0]["resources"]["limits"]

    assert limits("env.concurrent_episodes=256") == {"cpu": "4", "memory": "7Gi"}
    assert limits("env.concurrent_episodes=1280")["memory"] == "17Gi"
    assert limits(environment_memory=20)["memory"] == "20Gi"
    (tmp_path / "cpu.max").write_text(f"{limits()['cpu']}00000 100000\n")
    monkeypatch.setattr(pool, "CPU_QUOTA", tmp_path / "cpu.max")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert pool.usable_cores() == ENVIRONMENT_CPUS


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ([], {"environment_secret": "search"}, "--environment-secret is for a run with env.tools"),
        ([], {"max_environments": 2}, "--max-environments is for a run with env.tools"),
        ([TOOLS], {"environment_secret": "hf-secret"}, "the same Secret as --secret"),
        ([TOOLS], {"environment_secret": "Not a name"}, "--environment-secret takes a Kubernetes name"),
        ([TOOLS], {"max_environments": 9, "kind": "jobset"}, "needs a RayJob or RayCluster"),
        ([TOOLS, "cluster.environments=3"], {"max_environments": 2}, r"at least cluster.environments \(3\)"),
        (["env.tools=gs://b/tools.py:f"], {}, "neither the --volume nor the run's bucket"),
        (["env.factory=/mnt/data/game.py:G"], {"volume": "c:/mnt/data"}, "neither the --volume nor the run's bucket"),
    ],
)
def test_what_cannot_work_is_refused(settings, flags, message):
    with pytest.raises(PacelineError, match=message):
        unchecked(RECIPE, *settings, **flags)
