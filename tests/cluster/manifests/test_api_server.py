"""Manifests against a real API server."""

import json

import pytest

from tests.kubernetes import control_plane
from tests.manifests import CAPACITIES, KINDS, groups, objects, unchecked

pytestmark = pytest.mark.cluster

STRICT = "apply", "--dry-run=server", "--validate=strict", "-f", "-"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as plane:
        plane.install_definitions()
        kubectl = plane.kubectl
        # Pods there must meet the strictest of Kubernetes' security standards.
        assert kubectl("create", "namespace", "y").returncode == 0
        assert kubectl("label", "namespace", "y", "pod-security.kubernetes.io/enforce=restricted").returncode == 0
        yield kubectl


def as_pods(text):
    """The server checks a template far less than a Pod."""
    workloads = [one for one in objects(text) if one["kind"] in ("RayJob", "RayCluster", "JobSet")]
    templates = [template for workload in workloads for template, _, _ in groups(workload).values()]
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": t["metadata"] | {"name": f"p{n}", "namespace": "y"},
            "spec": t["spec"],
        }
        for n, t in enumerate(templates)
    ]
    return "".join(f"\n---\n{json.dumps(pod)}" for pod in pods)


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("kind", [*KINDS, "kueue"])
def test_every_kind_and_capacity_passes_and_so_do_its_pods(kubectl, kind, capacity, tmp_path):
    (tmp_path / "requirements.txt").write_text("httpx")
    everything = {"namespace": "y", "volume": "claim:/mnt/data", "requirements": str(tmp_path / "requirements.txt")}
    if capacity == "on-demand":
        everything["reservation"] = "r" * 63
    if kind != "kueue":
        everything |= {"max_hours": 1.5, "queue": "ours", "doctor": kind != "raycluster"}
    texts = [
        unchecked("llama3.1-8b-v7x", kind=kind, capacity=capacity),
        unchecked("llama3.1-70b-v7x", "run_name=" + "Long_" * 20, kind=kind, capacity=capacity),
        unchecked("llama3.1-8b-v7x-scale", "run_name=n", kind=kind, capacity=capacity, **everything),
    ]
    text = "\n---\n".join(texts)
    result = kubectl(*STRICT, text=text + as_pods(text))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("(server dry run)") == len(objects(text)) + {"kueue": 0, "rayjob": 10}.get(kind, 7)


def test_jobs_with_environments_pass_and_so_do_their_pods(kubectl, tmp_path):
    (tmp_path / "requirements.txt").write_text("httpx")
    flags = {"namespace": "y", "environment_secret": "search", "requirements": str(tmp_path / "requirements.txt")}
    settings = "env.tools=python", "run_name=" + "Long_" * 20
    text = "\n---\n".join(unchecked("llama3.1-8b-v7x", *settings, kind=kind, **flags) for kind in KINDS)
    result = kubectl(*STRICT, text=text + as_pods(text))
    assert (result.returncode, result.stderr) == (0, "")
    # Each kind has three objects and three pods, and a RayJob has its submitter too.
    assert result.stdout.count("(server dry run)") == 3 * 6 + 1


def test_files_arrive_as_they_were_up_to_the_limit(kubectl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sub dir").mkdir()
    content = {"sub dir/ü.txt": "\ufeff  a: $(HOME) ---\r\n\t😀\x85\n\n", "y": "1e3", "empty": "", "big": "x" * 240_000}
    for name, text in content.items():
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "blob").write_bytes(b"\xff\x00")
    text = unchecked("llama3.1-8b-v7x", includes=["."], namespace="y")
    assert kubectl("apply", "-f", "-", text=text).stderr == kubectl(*STRICT, text=as_pods(text)).stderr == ""
    stored = json.loads(kubectl("get", "configmap", "llama-8b-files", "-n", "y", "-o", "json").stdout)
    assert set(content.values()) < set(stored["data"].values()) and stored["binaryData"] == {"blob": "/wA="}


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [("numOfHosts", "numOfHost", "unknown field"), ("- name: shm\n", "- name: shn\n", "Not found")],
)
def test_the_server_does_catch_mistakes(kubectl, right, wrong, message):
    text = unchecked("llama3.1-8b-v7x").replace(right, wrong, 1)
    assert message in kubectl(*STRICT, text=text + (as_pods(text) if "shm" in right else "")).stderr
