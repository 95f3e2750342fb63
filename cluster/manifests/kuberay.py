"""Builds KubeRay's RayJob and RayCluster."""

from importlib.metadata import version

from cluster.manifests.capacity import POOL_LABEL, needs_pool_label
from cluster.manifests.job import EnvironmentPods, Job, Object, Workers
from cluster.manifests.pods import HEAD_OBJECT_STORE, UNPRIVILEGED, environment_pod, head_pod, submitter_pod, worker_pod
from cluster.nodes import ENVIRONMENTS
from cluster.plan.environments import ENVIRONMENT_CPUS

IDLE_S = 180
"""The autoscaler removes a pod that has been idle for this long."""
START_S = 1800
"""The time that a head may take to get a node and pull its image."""


def ray_job(job: Job) -> Object:
    spec = {
        "entrypoint": job.entrypoint,
        # In SidecarMode, a driver that ends before the TPU pods are ready would leave the job waiting with its TPUs.
        "submissionMode": "K8sJobMode",
        "submitterPodTemplate": submitter_pod(job),
        # Each retry gets a new cluster, and resumes from the run folder.
        "backoffLimit": job.retries,
        "shutdownAfterJobFinishes": True,
        "ttlSecondsAfterFinished": 0,
        "preRunningDeadlineSeconds": _longest_wait_s(job),
        "rayClusterSpec": _cluster(job, from_zero=False),
    }
    if job.max_seconds:
        # The deadline holds for one attempt, from when its cluster is made. No retry follows once it has passed.
        spec["activeDeadlineSeconds"] = job.max_seconds
    return {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": job.queued_metadata(), "spec": spec}


def ray_cluster(job: Job) -> Object:
    """Returns a cluster that has TPUs only while a job asks for them, unless Kueue holds it at one size."""
    spec = _cluster(job, from_zero=not job.queue)
    return {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": job.queued_metadata(), "spec": spec}


def _cluster(job: Job, from_zero: bool) -> Object:
    spec: Object = {"rayVersion": version("ray"), "authOptions": {"mode": "token"}}
    groups = [_group(job, workers, from_zero) for workers in job.workers]
    if job.environments:
        groups.append(_environment_group(job, job.environments, from_zero))
    if any(group["minReplicas"] < group["maxReplicas"] for group in groups):
        spec["enableInTreeAutoscaling"] = True
        # By default the autoscaler deletes a pod that has been pending for an hour, whatever the job would wait.
        patience = {"name": "RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S", "value": str(_longest_wait_s(job))}
        spec["autoscalerOptions"] = {
            # Only the second version reads the labels that a placement group asks for.
            "version": "v2",
            "idleTimeoutSeconds": IDLE_S,
            "securityContext": UNPRIVILEGED,
            "env": [patience],
        }
    spec["headGroupSpec"] = {
        "labels": job.head_labels,
        "rayStartParams": {"num-cpus": "0", "object-store-memory": str(HEAD_OBJECT_STORE)},
        "template": head_pod(job),
    }
    spec["workerGroupSpecs"] = groups
    return spec


def _group(job: Job, workers: Workers, from_zero: bool) -> Object:
    """Returns KubeRay's worker group for these pods. Each of its replicas is one whole slice."""
    least = _least_replicas(job, workers.slices, from_zero, workers.essential)
    pod = worker_pod(job, workers)
    if needs_pool_label(workers):
        pod["spec"]["nodeSelector"][POOL_LABEL] = workers.capacity
    return {
        "groupName": workers.role,
        "replicas": least,
        "minReplicas": least,
        "maxReplicas": workers.most,
        "numOfHosts": workers.slice.hosts,
        "labels": workers.labels,
        "rayStartParams": {"object-store-memory": str(workers.needs.object_store)},
        "template": pod,
    }


def _environment_group(job: Job, group: EnvironmentPods, from_zero: bool) -> Object:
    least = _least_replicas(job, group.count, from_zero)
    return {
        "groupName": ENVIRONMENTS,
        "replicas": least,
        "minReplicas": least,
        "maxReplicas": group.most,
        "numOfHosts": 1,
        "labels": group.labels,
        "rayStartParams": {"num-cpus": str(ENVIRONMENT_CPUS), "object-store-memory": str(group.needs.object_store)},
        "template": environment_pod(job, group),
    }


def _least_replicas(job: Job, planned: int, from_zero: bool, essential: int = 1) -> int:
    if from_zero:
        return 0
    if job.queue:
        return planned
    # A RayJob starts only when all its replicas run, so it waits for no more than training needs. The driver asks the
    # autoscaler for the others.
    return essential


def _longest_wait_s(job: Job) -> int:
    return int(60 * job.wait_minutes) + START_S
