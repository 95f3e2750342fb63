"""Writes a job's objects as the YAML that `kubectl apply -f -` takes."""

import json
import re

import yaml

from cluster.manifests.job import Job, Object
from cluster.manifests.jobset import job_set
from cluster.manifests.kuberay import ray_cluster, ray_job
from cluster.manifests.kueue import queue_set_up
from cluster.manifests.pods import environment_account, files_map
from policy.base.errors import PacelineError

MOST_BYTES = 250_000
"""`kubectl apply` keeps a JSON copy of each object in an annotation, which may have 256 KiB."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = None
        if "\n" in data:
            style = "|"
        elif re.match(r"[0-9.+]|[yYnN]$", data):
            # kubectl reads some unquoted words as numbers or booleans that PyYAML does not, such as 1e3, y and n.
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)


_Dumper.add_representer(str, _Dumper.represent_str)


def render(job: Job) -> str:
    kind = job.options.kind
    workloads = {"rayjob": ray_job, "raycluster": ray_cluster, "jobset": job_set}
    objects = queue_set_up(job) if kind == "kueue" else [files_map(job), workloads[kind](job)]
    if job.environments and kind != "kueue":
        objects.insert(0, environment_account(job))
    if max(map(_json_bytes, objects)) > MOST_BYTES:
        raise too_large()
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=1000)


def too_large() -> PacelineError:
    return PacelineError(
        f"The files that travel with the job exceed {MOST_BYTES // 1000} kB, all that a manifest can carry. Put data "
        "on gs:// or the --volume and name it there, and give --include only what the rewards read."
    )


def _json_bytes(manifest: Object) -> int:
    """Returns the size of kubectl's JSON copy of an object. Go writes each of <, > and & as an escape of six bytes."""
    return len(re.sub("[<>&]", "." * 6, json.dumps(manifest)))
