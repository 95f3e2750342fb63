"""A JobSet that starts Ray by itself, for clusters without KubeRay. The head's process is the driver."""

import json
import shlex

from cluster.manifests.job import EnvironmentPods, Job, Object, Workers
from cluster.manifests.kuberay import START_S
from cluster.manifests.pods import HEAD_OBJECT_STORE, SAVE_S, environment_pod, head_pod, worker_pod
from cluster.plan.environments import ENVIRONMENT_CPUS

TOKEN_SECRET = "ray-token"
MAKE_TOKEN = f"openssl rand -hex 32 | kubectl create secret generic {TOKEN_SECRET} --from-file=auth_token=/dev/stdin"
PORT = 6379
REPLACE_IF_DISRUPTED = {
    "rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
}
"""A pod that is preempted or evicted, or whose node vanishes, is replaced while the driver waits."""
ENVIRONMENT_JOB = "env"
"""A pod's name holds this, the JobSet's name and two indices, and may have only 63 characters."""
ENVIRONMENT_CRASHES = 100
"""An environment's pod is replaced after so many crashes, as when a tool uses up its memory. One more fails its Job."""


def job_set(job: Job) -> Object:
    # All pods are deleted before any is made again, so that no host of an old attempt joins a new one.
    failure_policy: Object = {"maxRestarts": job.retries, "restartStrategy": "BlockingRecreate"}
    if job.max_seconds:
        out_of_time = {"name": "outOfTime", "action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]}
        failure_policy["rules"] = [out_of_time]
    groups = [_head(job), *(_workers(job, workers) for workers in job.workers)]
    if job.environments:
        groups.append(_environments(job, job.environments))
    spec = {
        "network": {"enableDNSHostnames": True},
        # When the head ends, well or badly, JobSet deletes the other Jobs.
        "successPolicy": {"operator": "All", "targetReplicatedJobs": ["head"]},
        "failurePolicy": failure_policy,
        "replicatedJobs": groups,
    }
    return {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": job.queued_metadata(), "spec": spec}


def _head(job: Job) -> Object:
    start = _ray_start(["--head", f"--port={PORT}", "--num-cpus=0"], HEAD_OBJECT_STORE, job.head_labels)
    pod = _running(job, head_pod(job), [start, f"RAY_ADDRESS=auto exec {job.entrypoint}"])
    # The driver is the pod's first process, so it gets the SIGTERM, and saves.
    pod["spec"]["terminationGracePeriodSeconds"] = SAVE_S
    replicated = _replicated("head", pod, 1, 1)
    if job.max_seconds:
        # A JobSet has no deadline of its own, but it fails with its head.
        replicated["template"]["spec"]["activeDeadlineSeconds"] = job.max_seconds
    return replicated


def _workers(job: Job, workers: Workers) -> Object:
    # Ray may count a v7x chip twice.
    chips = f"--resources={json.dumps({'TPU': workers.slice.chips_per_host})}"
    pod = _running(job, worker_pod(job, workers), _joining(job, chips, workers.needs.object_store, workers.labels))
    # GKE gives a pod its place in the slice, but no name for the slice, which Ray needs.
    own_job = {"fieldRef": {"fieldPath": "metadata.labels['batch.kubernetes.io/job-name']"}}
    pod["spec"]["containers"][0]["env"].append({"name": "TPU_NAME", "valueFrom": own_job})
    replicated = _replicated(workers.role, pod, workers.slices, workers.slice.hosts)
    # Any failure of a pod that is no disruption restarts the whole JobSet.
    replicated["template"]["spec"]["podFailurePolicy"] = REPLACE_IF_DISRUPTED
    if workers.slice.hosts > 1:
        # A node pool of several hosts is one slice, so each Job must have a pool to itself.
        exclusive = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
        replicated["template"]["metadata"] = {"annotations": exclusive}
    return replicated


def _environments(job: Job, group: EnvironmentPods) -> Object:
    lines = _joining(job, f"--num-cpus={ENVIRONMENT_CPUS}", group.needs.object_store, group.labels)
    replicated = _replicated(ENVIRONMENT_JOB, _running(job, environment_pod(job, group), lines), group.count, 1)
    replicated["template"]["spec"] |= {"backoffLimit": ENVIRONMENT_CRASHES, "podFailurePolicy": REPLACE_IF_DISRUPTED}
    return replicated


def _joining(job: Job, resource_flag: str, object_store: int, labels: dict[str, str]) -> list[str]:
    """Returns the lines of shell with which a pod waits for the head, and then joins it."""
    address = f"--address={job.name}-head-0-0.{job.name}:{PORT}"
    wait = f"timeout {START_S} bash -c 'until ray health-check {address} 2>/dev/null; do sleep 5; done'"
    return [wait, f"exec {_ray_start([address, '--block', resource_flag], object_store, labels)}"]


def _ray_start(flags: list[str], object_store: int, labels: dict[str, str]) -> str:
    listed = ",".join(f"{key}={value}" for key, value in labels.items())
    return shlex.join(["ray", "start", *flags, f"--object-store-memory={object_store}", f"--labels={listed}"])


def _running(job: Job, pod: Object, lines: list[str]) -> Object:
    """Makes the pod run these lines of shell, with Ray's token in its environment, and returns it."""
    pod["metadata"]["labels"] = job.metadata()["labels"]
    container = pod["spec"]["containers"][0]
    check = f': "${{RAY_AUTH_TOKEN:?is unset. Create the Secret {TOKEN_SECRET}, with the key auth_token.}}"'
    container["command"] = ["bash", "-c", "\n".join(["set -e", check, *lines, ""])]
    token = {"secretKeyRef": {"name": TOKEN_SECRET, "key": "auth_token", "optional": True}}
    added = [{"name": "RAY_AUTH_MODE", "value": "token"}, {"name": "RAY_AUTH_TOKEN", "valueFrom": token}]
    container["env"] = [*container["env"], *added]
    return pod


def _replicated(name: str, pod: Object, replicas: int, pods: int) -> Object:
    spec = {"completionMode": "Indexed", "parallelism": pods, "completions": pods, "backoffLimit": 0, "template": pod}
    return {"name": name, "replicas": replicas, "template": {"spec": spec}}
