"""The pod templates that every kind of job shares, and the ConfigMap that carries the job's files."""

import base64
import math
import re
from dataclasses import dataclass, replace

from cluster.chips import GIB
from cluster.manifests.capacity import cpu_placement, tpu_placement
from cluster.manifests.job import EnvironmentPods, Job, Object, Workers
from cluster.manifests.options import JOB_FOLDER, PACKAGES_FOLDER
from cluster.plan.environments import ENVIRONMENT_CPUS

USER = 1000
"""The id of the user that the Dockerfile creates."""
HEAD_OBJECT_STORE = GIB
LOGS_BYTES = 4 * GIB
SAVE_S = 300
"""The time that a pod gets after SIGTERM, if its loss calls for a checkpoint. A Spot node grants less."""
RAY_EXIT_S = 10
"""The part of that time which is kept for Ray to end its processes."""
KEY_LENGTH = 200
"""The most characters of a path that a ConfigMap's key keeps. Kubernetes allows 253."""
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


@dataclass(frozen=True)
class _Access:
    """What a pod is given besides the job's files."""

    secrets: list[str]
    """Every key of these Secrets becomes a variable."""
    is_trusted: bool
    """Whether the pod also gets the hub's token, the output folder and the volume."""


def files_map(job: Job) -> Object:
    text, binary = {}, {}
    for key, path in _keys(job).items():
        try:
            text[key] = job.files[path].decode()
        except UnicodeDecodeError:
            binary[key] = base64.b64encode(job.files[path]).decode()
    header = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": job.metadata(f"{job.name}-files")}
    config_map: Object = header | {"data": text}
    if binary:
        config_map["binaryData"] = binary
    return config_map


def environment_account(job: Job) -> Object:
    """Returns a service account that has been granted nothing.

    A pod that names no account gets `default`, which may be the run's own. Workload Identity would then give it the
    run's bucket, even with no token mounted.
    """
    header = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": job.metadata(job.environment_account)}
    return header | {"automountServiceAccountToken": False}


def head_pod(job: Job) -> Object:
    """Returns the head's pod. It holds the driver and the job's state, so it always runs on an on-demand node."""
    resources = {"requests": {"cpu": "2", "memory": "8Gi"}, "limits": {"memory": "8Gi"}}
    access = _access_of_the_run(job)
    # The driver's start-up checks import the tools, and reset an environment. The run's own variables win.
    access = replace(access, secrets=[*_access_of_environments(job).secrets, *access.secrets])
    return _pod(job, "head", resources, HEAD_OBJECT_STORE, cpu_placement(), access)


def submitter_pod(job: Job) -> Object:
    """Returns the pod that submits a RayJob and follows its log. KubeRay fills in its command."""
    resources = {"requests": {"cpu": "500m", "memory": "1Gi"}, "limits": {"memory": "1Gi"}}
    container = {"name": "submitter", "image": job.options.image, "resources": resources}
    return _placed(job, container | {"securityContext": UNPRIVILEGED}, cpu_placement())


def worker_pod(job: Job, workers: Workers) -> Object:
    needs, machine = workers.needs, workers.slice.machine
    assert machine
    chips = {"google.com/tpu": str(machine.chips)}
    # Only the chips have a limit, because the pod has its host to itself. Shared memory counts as the pod's memory.
    requests = {
        "cpu": str(machine.cpus // 2),
        "memory": _quantity(needs.memory + _shared_memory(needs.object_store)),
        "ephemeral-storage": _quantity(needs.disk + LOGS_BYTES),
    }
    resources = {"requests": requests | chips, "limits": chips}
    pod = _pod(job, "worker", resources, needs.object_store, tpu_placement(workers), _access_of_the_run(job))
    if workers.role == "learner":
        # On SIGTERM, `ray start --block` marks its node as draining, and the driver saves. By default Kubernetes and
        # Ray each wait for only 30 seconds.
        pod["spec"]["terminationGracePeriodSeconds"] = SAVE_S
        drain = {"name": "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", "value": str(SAVE_S - RAY_EXIT_S)}
        pod["spec"]["containers"][0]["env"].append(drain)
    return pod


def environment_pod(job: Job, group: EnvironmentPods) -> Object:
    """Returns the pod of one environment actor, which has the job's files and none of the run's credentials."""
    needs = group.needs
    memory = _quantity(needs.memory + _shared_memory(needs.object_store))
    if job.options.environment_memory:
        memory = f"{job.options.environment_memory}Gi"
    # The limits protect the node's other pods from a runaway tool. The sandbox also sizes itself by that of the CPU.
    limits = {"cpu": str(ENVIRONMENT_CPUS), "memory": memory}
    resources = {"requests": limits | {"ephemeral-storage": _quantity(needs.disk + LOGS_BYTES)}, "limits": limits}
    pod = _pod(job, "worker", resources, needs.object_store, cpu_placement(), _access_of_environments(job))
    pod["spec"] |= {"serviceAccountName": job.environment_account, "automountServiceAccountToken": False}
    return pod


def _access_of_the_run(job: Job) -> _Access:
    return _Access([job.options.secret], is_trusted=True)


def _access_of_environments(job: Job) -> _Access:
    secret = job.options.environment_secret
    return _Access([secret] if secret else [], is_trusted=False)


def _pod(job: Job, name: str, resources: Object, object_store: int, placement: Object, access: _Access) -> Object:
    options = job.options
    items = [{"key": key, "path": path} for key, path in _keys(job).items()]
    volumes: list[tuple[str, str, Object]] = [
        ("files", JOB_FOLDER, {"configMap": {"name": f"{job.name}-files", "items": items}}),
        ("shm", "/dev/shm", {"emptyDir": {"medium": "Memory", "sizeLimit": _quantity(_shared_memory(object_store))}}),
    ]
    variables = {}
    if access.is_trusted:
        # `$$` is how a value keeps a `$` from Kubernetes' own expansion.
        variables["PACELINE_OUTPUT_DIR"] = job.output_dir.replace("$", "$$")
    variables["RAY_USAGE_STATS_ENABLED"] = "0"
    annotations = {}
    if options.volume and access.is_trusted:
        volumes.append(("volume", options.mount, {"persistentVolumeClaim": {"claimName": options.claim}}))
        # The claim may be for a bucket, which GKE mounts only with this annotation.
        annotations["gke-gcsfuse/volumes"] = "true"
    if job.requirements:
        volumes.append(("packages", PACKAGES_FOLDER, {"emptyDir": {}}))
        variables["PYTHONUSERBASE"] = PACKAGES_FOLDER

    # A Secret is optional, so that without it the job fails with a message and gives its TPUs back. A pod that cannot
    # start would hold them.
    env: list[Object] = [{"name": key, "value": value} for key, value in variables.items()]
    if access.is_trusted:
        # GKE's own guides keep the hub's token in hf_api_token.
        token = {"name": options.secret, "optional": True, "key": "hf_api_token"}
        env.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": token}})
    container = {
        "name": name,
        "image": options.image,
        "workingDir": JOB_FOLDER,
        "env": env,
        "envFrom": [{"secretRef": {"name": secret, "optional": True}} for secret in access.secrets],
        "resources": resources,
        "securityContext": UNPRIVILEGED,
        "volumeMounts": [{"name": volume, "mountPath": path} for volume, path, _ in volumes],
    }
    pod = _placed(job, container, placement)
    pod["metadata"]["annotations"] |= annotations
    pod["spec"]["volumes"] = [{"name": volume} | source for volume, _, source in volumes]
    if job.requirements:
        # A failure here would have the pod made again and again. The driver's import fails instead, and ends the job.
        install = f"pip install --user --constraint /opt/constraints.txt --requirement {job.requirements} || true"
        modest = {"requests": {"cpu": "1", "memory": "1Gi"}}
        pip = container | {"name": "pip", "command": ["sh", "-c", install], "resources": modest}
        pod["spec"]["initContainers"] = [pip]
    return pod


def _placed(job: Job, container: Object, placement: Object) -> Object:
    user = {"runAsNonRoot": True, "runAsUser": USER, "runAsGroup": USER, "fsGroup": USER}
    security = user | {"fsGroupChangePolicy": "OnRootMismatch", "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {
        "restartPolicy": "Never",
        "serviceAccountName": job.options.service_account,
        "securityContext": security,
        **placement,
        "containers": [container],
    }
    annotations = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
    # The label app.kubernetes.io/name is left out. It would replace KubeRay's own, by which the TPU webhook and a
    # RayJob's Service find their pods.
    labels = {"app.kubernetes.io/instance": job.name}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": spec}


def _keys(job: Job) -> dict[str, str]:
    """Returns the path of each file by its key in the ConfigMap. A key allows no slash, and few other signs."""
    paths = {}
    for index, path in enumerate(job.files):
        if re.fullmatch(rf"[A-Za-z][A-Za-z0-9_.-]{{0,{KEY_LENGTH}}}", path):
            paths[path] = path
        else:
            plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", path)[-KEY_LENGTH:]
            paths[f"{index}-{plain}"] = path
    return paths


def _shared_memory(object_store: int) -> int:
    """Returns the size of /dev/shm. It is a tenth larger than the object store, because Ray wants some room there."""
    return object_store + object_store // 10


def _quantity(size: int) -> str:
    return f"{math.ceil(size / GIB)}Gi"
