"""The rules of KubeRay, its TPU webhook, Kueue, JobSet and GKE that an API server does not know."""

import math
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from cluster.manifests.kuberay import START_S
from cluster.manifests.options import object_name
from paceline.cli import app
from policy.base.errors import PacelineError
from tests.examples import EXAMPLES, FOLDER, example
from tests.manifests import CAPACITIES, KINDS, cluster_spec, groups, objects, unchecked
from tests.runs import ROOT

GKE = "cloud.google.com/"
SELF_SCALING = ["cluster.sampler_topology=2x2x1", "cluster.max_samplers=16"]
SNAPSHOT_GIB = {
    "llama3.1-8b-v7x": 15,
    "llama3.1-8b-v7x-scale": 15,
    "llama3.1-70b-v7x": 131,
    "qwen3-4b-v6e": 7.4,
    "qwen3-30b-a3b-v7x": 56.8,
    "qwen3.5-4b-v6e": 7.8,
    "gemma3-4b-v6e": 7.2,
}
RECIPES = list(SNAPSHOT_GIB)
POOLS = {
    "on-demand": {},
    "spot": {"gke-spot": "true"},
    "flex": {"gke-flex-start": "true"},
    "flex-queued": {"gke-flex-start": "true", "gke-queued": "true"},
}


def gib(quantity):
    return int(quantity.removesuffix("Gi"))


def capacities_that_take(pod):
    spec = pod["spec"]
    (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]
    assert {rule["operator"] for rule in term["matchExpressions"]} == {"DoesNotExist"}
    wanted = {key for key in spec.get("nodeSelector", {}) if key.startswith(GKE) and "gke-tpu" not in key}
    avoided = {rule["key"] for rule in term["matchExpressions"]}
    pools = {name: {GKE + key for key in labels} for name, labels in POOLS.items()}
    return [name for name, labels in pools.items() if wanted <= labels and not avoided & labels]


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_pods(recipe, kind, capacity):
    text = unchecked(recipe, kind=kind, capacity=capacity)
    assert "privileged" not in text and not re.search(r"<[A-Za-z_-]+>", text)
    for name, (pod, hosts, _) in groups(objects(text)[1]).items():
        spec = pod["spec"]
        (container,) = spec["containers"]
        assert capacities_that_take(pod) == ["on-demand" if name in ("head", "submitter") else capacity]
        assert spec["securityContext"]["runAsNonRoot"] and spec["restartPolicy"] == "Never"
        assert not container["securityContext"]["allowPrivilegeEscalation"]
        if name == "submitter":
            continue
        (token,) = (variable for variable in container["env"] if variable["name"] == "HF_TOKEN")
        assert token["valueFrom"]["secretKeyRef"]["name"] == "hf-secret"
        if name == "head":
            assert "google.com/tpu" not in container["resources"]["limits"]
            continue
        chips = math.prod(map(int, spec["nodeSelector"][GKE + "gke-tpu-topology"].split("x")))
        assert hosts * int(container["resources"]["limits"]["google.com/tpu"]) == chips
        assert spec["nodeSelector"][GKE + "gke-tpu-accelerator"] == ("tpu7x" if "v7x" in recipe else "tpu-v6e-slice")
        assert {"google.com/tpu", *(GKE + key for key in POOLS[capacity])} == {t["key"] for t in spec["tolerations"]}


@pytest.mark.parametrize("capacity", CAPACITIES)
@pytest.mark.parametrize("kind", ["rayjob", "raycluster"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_kuberay(recipe, kind, capacity):
    workload = objects(unchecked(recipe, kind=kind, capacity=capacity))[1]
    spec, queued = cluster_spec(workload), "kueue.x-k8s.io/queue-name" in workload["metadata"]["labels"]
    assert queued == (capacity == "flex-queued")
    assert spec["authOptions"] == {"mode": "token"} and spec["rayVersion"].startswith("2.61.")
    assert not (queued and spec.get("enableInTreeAutoscaling"))
    for group in spec["workerGroupSpecs"]:
        assert group["groupName"] != "head"
        assert group["minReplicas"] == group["replicas"] <= group["maxReplicas"]
        assert group["minReplicas"] == group["maxReplicas"] or spec["autoscalerOptions"]["version"] == "v2"
        # An idle RayCluster gives its TPUs back.
        assert (group["minReplicas"] == 0) == (kind == "raycluster" and not queued)
        pod = group["template"]["spec"]
        (shared,) = (volume["emptyDir"]["sizeLimit"] for volume in pod["volumes"] if volume["name"] == "shm")
        store = int(group["rayStartParams"]["object-store-memory"]) / 2**30
        assert store < 0.95 * gib(shared) < gib(pod["containers"][0]["resources"]["requests"]["memory"])
        if group is spec["workerGroupSpecs"][-1]:
            snapshot = SNAPSHOT_GIB[recipe]
            # With flex-queued, samplers ask for as much as the learner, whose store also holds the changes it sends.
            changes = 2 * snapshot / 4 if queued and group["groupName"] == "samplers" else 0
            assert 2 * snapshot < store < 2 * snapshot + changes + 3
    if kind == "rayjob":
        job = workload["spec"]
        assert job["submissionMode"] == "K8sJobMode"
        assert (job["shutdownAfterJobFinishes"], job["ttlSecondsAfterFinished"], job["backoffLimit"]) == (True, 0, 5)
        assert job["preRunningDeadlineSeconds"] > (24 * 3600 if capacity == "flex" else 3600)


def test_samplers_scale_alone_and_may_be_spot():
    flags = {"sampler_capacity": "spot", "max_samplers": 30, "retries": 9}
    workload = objects(unchecked("llama3.1-8b-v7x-scale", "cluster.samplers=6", **flags))[1]
    sizes = [(g["minReplicas"], g["replicas"], g["maxReplicas"]) for g in cluster_spec(workload)["workerGroupSpecs"]]
    assert (sizes, workload["spec"]["backoffLimit"]) == ([(1, 1, 1), (1, 1, 8)], 9)
    takers = {name: capacities_that_take(pod) for name, (pod, _, _) in groups(workload).items()}
    assert takers == {"head": ["on-demand"], "learner": ["on-demand"], "samplers": ["spot"], "submitter": ["on-demand"]}


@pytest.mark.parametrize(("flags", "sizes"), [({"max_samplers": 12}, (1, 1, 3)), ({"queue": "ours"}, (3, 3, 3))])
def test_a_rayjob_starts_on_one_host_of_samplers_unless_a_queue_fixes_its_size(flags, sizes):
    spec = cluster_spec(objects(unchecked("llama3.1-8b-v7x-scale", "cluster.samplers=12", **flags))[1])
    samplers = spec["workerGroupSpecs"][1]
    assert (samplers["minReplicas"], samplers["replicas"], samplers["maxReplicas"]) == sizes
    assert spec.get("enableInTreeAutoscaling", False) == ("queue" not in flags)


@pytest.mark.parametrize(("flags", "most_hosts"), [({}, 10), ({"max_samplers": 48}, 12)])
def test_the_autoscaler_may_add_all_the_hosts_that_a_run_scales_to_by_itself(flags, most_hosts):
    spec = cluster_spec(objects(unchecked("llama3.1-8b-v7x-scale", "cluster.max_samplers=40", **flags))[1])
    samplers = spec["workerGroupSpecs"][1]
    assert (samplers["minReplicas"], samplers["maxReplicas"]) == (1, most_hosts) and spec["enableInTreeAutoscaling"]


def test_rays_autoscaler_leaves_a_pod_pending_for_as_long_as_the_job_waits():
    spec = objects(unchecked(RECIPES[0], kind="raycluster", capacity="flex"))[1]["spec"]
    variables = {entry["name"]: entry["value"] for entry in spec["autoscalerOptions"]["env"]}
    program = (
        "from ray.autoscaler.v2.instance_manager.config import InstanceReconcileConfig as Config\n"
        "print(Config().allocate_status_timeout_s)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)) > 24 * 3600


def test_a_jobset_ends_with_its_head_and_restarts_whole():
    spec = objects(unchecked("llama3.1-70b-v7x", kind="jobset", retries=2))[1]["spec"]
    assert spec["successPolicy"]["targetReplicatedJobs"] == ["head"]
    assert spec["failurePolicy"] == {"maxRestarts": 2, "restartStrategy": "BlockingRecreate"}
    head, workers = (job["template"] for job in spec["replicatedJobs"])
    assert head["spec"]["backoffLimit"] == workers["spec"]["backoffLimit"] == 0
    assert "metadata" not in head and "exclusive-topology" in str(workers["metadata"])


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(("capacity", "reservation"), [*((name, None) for name in CAPACITIES), ("on-demand", "ours")])
def test_the_queue_admits_its_job(recipe, capacity, reservation):
    flags = {"capacity": capacity, "reservation": reservation, "namespace": "rl"}
    if capacity != "flex-queued":
        flags["queue"] = "ours"
    workload = objects(unchecked(recipe, **flags))[1]
    found = {
        (o["kind"], o["metadata"]["name"]): o for o in objects(unchecked(recipe, kind="kueue", image=None, **flags))
    }
    local = found["LocalQueue", workload["metadata"]["labels"]["kueue.x-k8s.io/queue-name"]]
    assert local["metadata"]["namespace"] == workload["metadata"]["namespace"] == "rl"
    queue = found["ClusterQueue", local["spec"]["clusterQueue"]]["spec"]
    covered = {name for group in queue["resourceGroups"] for name in group["coveredResources"]}
    (tpus,) = queue["resourceGroups"][1]["flavors"]
    asked, kinds_of_pod = 0, set()
    for name, (pod, hosts, slices) in groups(workload).items():
        spec, requests = pod["spec"], pod["spec"]["containers"][0]["resources"]["requests"]
        assert requests.keys() <= covered
        if name in ("learner", "samplers"):
            from_gke = {key: value for key, value in spec["nodeSelector"].items() if key.startswith(GKE)}
            assert from_gke == found["ResourceFlavor", tpus["name"]]["spec"]["nodeLabels"]
            asked += hosts * slices * int(requests["google.com/tpu"])
            kinds_of_pod.add(str([requests, spec["nodeSelector"], spec["tolerations"], spec["affinity"]]))
    assert tpus["resources"] == [{"name": "google.com/tpu", "nominalQuota": str(asked)}]
    assert ("admissionChecksStrategy" in queue) == (capacity == "flex-queued")
    if capacity == "flex-queued":
        check = found["AdmissionCheck", queue["admissionChecksStrategy"]["admissionChecks"][0]["name"]]
        request = found["ProvisioningRequestConfig", check["spec"]["parameters"]["name"]]
        assert request["spec"]["managedResources"] == ["google.com/tpu"] and len(kinds_of_pod) == 1


def test_jobs_of_different_sizes_get_different_queues():
    sizes = [], ["cluster.sampler_topology=2x2x1"], ["cluster.sampler_topology=2x2x1", "cluster.samplers=999"]
    queues = [objects(unchecked(RECIPES[0], *size, kind="kueue", capacity="flex-queued"))[-1] for size in sizes]
    names = {queue["metadata"]["name"] for queue in queues}
    assert len(names) == 3 and max(map(len, names)) <= 63


def test_each_reservation_gets_a_queue_and_a_flavor_of_its_own():
    names = []
    for reservation in None, "a" * 63, "a" * 62:
        made = objects(unchecked("llama3.1-8b-v7x-scale", kind="kueue", reservation=reservation))
        _, flavor, queue, _ = (one["metadata"]["name"] for one in made)
        names += [flavor, queue]
    assert len(set(names)) == 6 and max(map(len, names)) <= 63


def limits(workload):
    """The retries, the seconds that one attempt may take, and the seconds that Kueue allows for all of them."""
    spec, in_all = workload["spec"], workload["metadata"]["labels"].get("kueue.x-k8s.io/max-exec-time-seconds")
    if workload["kind"] == "JobSet":
        head = spec["replicatedJobs"][0]["template"]["spec"]
        return spec["failurePolicy"]["maxRestarts"], head.get("activeDeadlineSeconds"), in_all
    return spec.get("backoffLimit"), spec.get("activeDeadlineSeconds"), in_all


@pytest.mark.parametrize("kind", ["rayjob", "jobset"])
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (5, None, None)),
        ({"max_hours": 1.5}, (0, 5400, None)),
        ({"max_hours": 1.5, "retries": 0}, (0, 5400, None)),
        ({"max_hours": 1.5, "queue": "ours", "retries": 3}, (3, 5400, "5400")),
        ({"max_hours": 1.5, "capacity": "flex-queued"}, (5, 5400, "5400")),
        ({"doctor": True}, (0, None, None)),
        ({"doctor": True, "retries": 2}, (2, None, None)),
    ],
)
def test_retries_never_stretch_the_hours(kind, flags, expected):
    assert limits(objects(unchecked(RECIPES[0], kind=kind, **flags))[1]) == expected


def test_kueue_caps_a_rayclusters_hours():
    cluster = objects(unchecked(RECIPES[0], kind="raycluster", queue="ours", max_hours=2))[1]
    assert limits(cluster) == (None, None, "7200")


OWN_RECIPE = (
    "model.name=Qwen/Qwen3-4B",
    "data.train=openai/gsm8k",
    "cluster.accelerator=tpu7x",
    "cluster.topology=2x2x1",
)


@pytest.mark.parametrize(
    ("settings", "flags", "minutes"),
    [
        ([], {}, 0),
        ([], {"reservation": "ours"}, 0),
        (["cluster.sampler_topology=2x2x1"], {"sampler_capacity": "spot"}, 0),
        ([], {"capacity": "spot"}, 10),
        ([], {"capacity": "flex"}, 10),
        ([], {"capacity": "flex-queued"}, 10),
        ([], {"max_hours": 3}, 10),
        (["checkpoint.every=20"], {"capacity": "spot"}, 10),
        (["checkpoint.every_minutes=30"], {"capacity": "spot"}, 30),
        (["checkpoint.every_minutes=0"], {"capacity": "spot"}, 0),
    ],
)
def test_a_learner_that_may_end_abruptly_saves_by_the_clock(settings, flags, minutes, caplog):
    recipe = yaml.safe_load(objects(unchecked(*OWN_RECIPE, *settings, **flags))[0]["data"]["paceline-recipe.yaml"])
    assert recipe.get("checkpoint", {}).get("every_minutes", 0) == minutes
    assert ("switches timed checkpoints off" in caplog.text) == ("checkpoint.every_minutes=0" in settings)


@pytest.mark.parametrize("kind", ["rayjob", "jobset"])
def test_the_doctors_job_differs_only_in_its_name_and_its_command(kind):
    flags = {"kind": kind, "capacity": "flex-queued", "retries": 0}
    training, doctor = (unchecked("llama3.1-8b-v7x-scale", **flags, doctor=on) for on in (False, True))
    assert [one["metadata"]["name"] for one in objects(doctor)] == [
        "llama-8b-scale-doctor-files",
        "llama-8b-scale-doctor",
    ]
    command = "paceline doctor paceline-recipe.yaml"
    assert doctor.count(command) == 1
    assert doctor.replace("scale-doctor", "scale").replace(command, "python run.py") == training


@pytest.mark.parametrize(
    ("settings", "flags", "warning", "is_given"),
    [
        (["cluster.topology=2x2x2"], {}, "--node-labels=paceline/capacity=on-demand", True),
        (["cluster.topology=2x2x2"], {"kind": "jobset"}, "--node-labels", False),
        (["cluster.topology=2x2x2"], {"reservation": "ours"}, "--node-labels", False),
        ([], {}, "--node-labels", False),
        ([], {"capacity": "flex", "queue": "ours"}, "waitForPodsReady", True),
        ([], {"capacity": "flex"}, "waitForPodsReady", False),
        ([], {"capacity": "flex-queued"}, "waitForPodsReady", False),
        (["cluster.wait_minutes=20"], {"queue": "ours"}, "waitForPodsReady", False),
        (["wandb_project=ours"], {"secret": "keys"}, "WANDB_API_KEY in the Secret keys", True),
        ([], {}, "WANDB_API_KEY", False),
    ],
)
def test_what_the_cluster_must_provide_is_pointed_out(settings, flags, warning, is_given, caplog):
    unchecked(RECIPES[0], *settings, **flags)
    assert (warning in caplog.text) == is_given


def test_rented_hosts_that_would_idle_are_pointed_out(caplog):
    unchecked(RECIPES[0], "cluster.topology=2x2x4", "cluster.placement=fused", "rl.max_lag=0")
    assert "24 of the 32 devices stay idle" in caplog.text


def test_the_lease():
    annotations = objects(unchecked(RECIPES[0], capacity="flex-queued", lease_hours=2))[1]["metadata"]["annotations"]
    assert annotations == {"provreq.kueue.x-k8s.io/maxRunDurationSeconds": "7200"}


@given(st.lists(st.text(min_size=1, max_size=80) | st.text("ab.-_A1", min_size=1), min_size=2, max_size=2, unique=True))
def test_any_run_name_makes_a_name_of_its_own_that_every_kind_takes(run_names):
    first, second = map(object_name, run_names)
    assert first != second and re.fullmatch("[a-z]([a-z0-9-]*[a-z0-9])?", first)
    assert len(first) <= 47 and len(f"{first}-samplers-999-999-abcde") <= 63


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        ([], {"image": None}, "--image is missing"),
        ([], {"image": "<region>-docker.pkg.dev/p/r/i"}, "--image is not"),
        ([], {"image": "-docker.pkg.dev//paceline:1"}, "--image is not"),
        ([], {"image": ""}, "--image is not"),
        ([], {"namespace": ""}, "--namespace takes"),
        ([], {"secret": "hf_" + "a" * 34}, r"^--secret takes a Kubernetes name: [^_]*$"),
        ([], {"volume": "claim"}, "--volume=claim needs a folder"),
        ([], {"volume": "claim:/job/x"}, "needs a folder of its own"),
        ([], {"lease_hours": 3}, "--lease-hours is for"),
        ([], {"kind": "raycluster", "retries": 3}, "--retries is for"),
        ([], {"kind": "raycluster", "doctor": True}, "--doctor is for a job"),
        ([], {"kind": "kueue", "doctor": True}, "--doctor is for a job"),
        ([], {"max_hours": 0}, "must be above 0"),
        ([], {"max_hours": math.nan}, "must be above 0"),
        ([], {"max_hours": 1e6}, "at most 100000"),
        ([], {"max_hours": 2, "retries": 1}, "each retry starts the clock again"),
        ([], {"max_hours": 2, "kind": "raycluster"}, "cannot end a RayCluster"),
        ([], {"max_hours": 2, "kind": "kueue"}, "not for its queue"),
        ([], {"reservation": "projects/p/reservations/r"}, "name alone"),
        ([], {"reservation": ""}, "name alone"),
        ([], {"reservation": "ours", "capacity": "spot"}, "this job has none"),
        ([], {"sampler_capacity": "spot"}, "Set cluster.sampler_topology"),
        (SELF_SCALING, {"max_samplers": 8}, "at least cluster.max_samplers"),
        (SELF_SCALING, {"queue": "ours"}, "no other job can gain hosts"),
        (["cluster.sampler_topology=2x2x1"], {"max_samplers": 2}, "at least cluster.samplers"),
        (["cluster.sampler_topology=2x2x1"], {"max_samplers": 8, "kind": "jobset"}, "needs a RayJob or RayCluster"),
        (
            ["cluster.sampler_topology=2x2x1"],
            {"capacity": "flex-queued", "sampler_capacity": "spot"},
            "one kind of pod",
        ),
        (["output_dir=null"], {}, "output_dir is not set"),
        (["output_dir=runs"], {}, "would die with the pod"),
        (["output_dir=/mnt/data/../runs"], {"volume": "claim:/mnt/data"}, "would die with the pod"),
        (["output_dir=/mnt/database"], {"volume": "claim:/mnt/data"}, "would die with the pod"),
        (["output_dir=gs://<BUCKET>/runs"], {}, "names no bucket"),
        (["cluster.accelerator=gpu"], {}, "Manifests are for TPUs"),
        (["cluster.accelerator=v5e", "cluster.topology=2x2"], {}, "This change works"),
    ],
)
def test_what_would_fail_in_the_queue_is_refused_here(settings, flags, message):
    with pytest.raises(PacelineError, match=message):
        unchecked(RECIPES[0], *settings, **flags)


def test_the_committed_examples_are_current():
    assert {file.stem: file.read_text() for file in FOLDER.iterdir()} == {name: example(name) for name in EXAMPLES}


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        # The chart holds a Namespace, ray-system by default, and Helm refuses one that exists.
        ("helm install kuberay-tpu-webhook", "--set tpuWebhook.namespace.name=kuberay-tpu-webhook"),
        ("helm install kuberay-operator", f"RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS,env[0].value={START_S}"),
        ("gcloud storage buckets create", "--soft-delete-duration=0"),
        ("gcloud container clusters create", "--addons=GcsFuseCsiDriver"),
    ],
)
def test_the_guide_overrides_the_defaults_that_would_fail_a_run_or_cost_money(command, flag):
    lines = (ROOT / "docs" / "gke.md").read_text().replace("\\\n", "").splitlines()
    (line,) = (line for line in lines if line.startswith(command))
    assert flag in line


def test_the_guides_commands_paste_as_they_are(tmp_path):
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "gke.md").read_text(), re.DOTALL))
    # The other programs do nothing, ours notes its arguments, and an unset variable is an error.
    stubs = "".join(f"{name}() {{ :; }}\n" for name in "gcloud kubectl helm docker ray source".split())
    stubs += 'paceline() { echo "$@" >> calls; }\n'
    subprocess.run(["bash", "-euc", stubs + script], cwd=tmp_path, check=True)
    calls = (tmp_path / "calls").read_text().splitlines()
    assert len(calls) == 8
    live = mock.patch.multiple("paceline.commands.status", scale=mock.DEFAULT, show_status=mock.DEFAULT)
    with mock.patch("paceline.deploy.preflight.check_job"), live:
        for call in calls:
            result = CliRunner().invoke(app, call.split())
            assert result.exit_code == 0, result.stderr
