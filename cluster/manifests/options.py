"""Checks the flags of `paceline manifests`. Kubernetes would accept many wrong values, and then wait for ever."""

import glob
import hashlib
import os
import posixpath
import re
from dataclasses import dataclass
from typing import Literal

from policy.base.errors import PacelineError

Kind = Literal["rayjob", "raycluster", "jobset", "kueue"]
Capacity = Literal["on-demand", "spot", "flex", "flex-queued"]

JOB_FOLDER = "/job"
PACKAGES_FOLDER = "/packages"
SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/usr", "/etc", "/bin", "/lib")
HASH_LENGTH = 6
NAME_LENGTH = 40
"""A RayJob's name may have 47 characters, and a JobSet's must leave room for its pods' suffixes in 63."""
MOST_HOURS = 100_000
"""KubeRay and Kueue keep a time limit as seconds in 32 bits."""

_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_IMAGE = (
    r"([a-z0-9.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?"
)


@dataclass(frozen=True)
class Options:
    kind: Kind = "rayjob"
    image: str | None = None
    capacity: Capacity = "on-demand"
    sampler_capacity: Capacity | None = None
    max_samplers: int | None = None
    namespace: str | None = None
    service_account: str = "default"
    secret: str = "hf-secret"
    environment_secret: str | None = None
    environment_memory: int | None = None
    """The memory of an environment's pod, in GiB."""
    max_environments: int | None = None
    volume: str | None = None
    queue: str | None = None
    retries: int | None = None
    lease_hours: int | None = None
    max_hours: float | None = None
    reservation: str | None = None
    doctor: bool = False

    def __post_init__(self) -> None:
        self._check_image()
        self._check_names()
        self._check_volume()
        self._check_flags_apply()
        self._check_max_hours()
        self._check_reservation()

    def _check_image(self) -> None:
        if self.image is None and self.kind != "kueue":
            raise PacelineError("--image is missing. Give the image that you built from the Dockerfile and pushed.")
        if self.image is not None and not re.fullmatch(_IMAGE, self.image, re.ASCII):
            raise PacelineError(
                "--image is not an image's name. Fill in every part, as in "
                "us-central1-docker.pkg.dev/my-project/my-repository/paceline:1."
            )

    def _check_names(self) -> None:
        names = {
            "--namespace": self.namespace,
            "--service-account": self.service_account,
            "--secret": self.secret,
            "--environment-secret": self.environment_secret,
            "--queue": self.queue,
            "--volume": self.volume and self.claim,
        }
        for flag, name in names.items():
            dots = "" if flag in ("--namespace", "--queue") else rf"(\.{_LABEL}){{0,3}}"
            if name is not None and not re.fullmatch(_LABEL + dots, name):
                # The message does not quote the value, because that of --secret may be the token itself.
                raise PacelineError(f"{flag} takes a Kubernetes name: lower-case letters, digits and '-'. Correct it.")

    def _check_volume(self) -> None:
        taken = (*SYSTEM_FOLDERS, JOB_FOLDER, PACKAGES_FOLDER)
        if self.volume and (not re.fullmatch(r"(/[\w.-]+)+", self.mount) or any(_within(self.mount, t) for t in taken)):
            raise PacelineError(f"--volume={self.volume} needs a folder of its own. Write it as my-claim:/mnt/data.")

    def _check_flags_apply(self) -> None:
        if self.environment_secret == self.secret:
            raise PacelineError(
                "--environment-secret names the same Secret as --secret, which would give the run's credentials to the "
                "environments. Put what the tools need in a Secret of its own."
            )
        if self.lease_hours is not None and self.capacity != "flex-queued":
            raise PacelineError("--lease-hours is for --capacity flex-queued. Leave it out.")
        if self.retries is not None and self.kind == "raycluster":
            raise PacelineError("--retries is for a job, and a RayCluster runs none by itself. Leave it out.")
        if self.doctor and self.kind in ("raycluster", "kueue"):
            raise PacelineError(f"--doctor is for a job, and --kind {self.kind} runs none. Use rayjob or jobset.")

    def _check_max_hours(self) -> None:
        if self.max_hours is None:
            return
        if not 0 < self.max_hours <= MOST_HOURS:
            raise PacelineError(f"--max-hours={self.max_hours:g} must be above 0, and at most {MOST_HOURS}.")
        if self.kind == "kueue":
            raise PacelineError("--max-hours is for a job, not for its queue. Give it when you make the job.")
        # Kueue adds up a job's time over all its attempts. KubeRay and JobSet have nothing that does.
        if self.kind == "raycluster" and not self.queued:
            raise PacelineError(
                "--max-hours cannot end a RayCluster outside a queue. Use --kind rayjob, or add --queue."
            )
        if self.retries and not self.queued:
            raise PacelineError(
                f"--max-hours cannot cap a job with --retries={self.retries}, because each retry starts the clock "
                "again. Leave --retries out, or add --queue: Kueue counts the hours of all attempts together."
            )

    def _check_reservation(self) -> None:
        if self.reservation is None:
            return
        if not re.fullmatch(_LABEL, self.reservation):
            raise PacelineError(
                "--reservation takes the reservation's name alone, without its project or zone: lower-case letters, "
                "digits and '-'. Correct it."
            )
        if "on-demand" not in (self.capacity, self.sampler_capacity):
            raise PacelineError(
                f"--reservation is for on-demand hosts, and with --capacity {self.capacity} this job has none. "
                "Leave one of the two out."
            )

    @property
    def queued(self) -> bool:
        """Whether the job waits in one of Kueue's queues."""
        return bool(self.queue) or self.capacity == "flex-queued" or self.kind == "kueue"

    @property
    def has_fixed_size(self) -> bool:
        """Whether no pods can be added. Kueue admits a job of one size, and a JobSet has no autoscaler."""
        return self.kind == "jobset" or self.queued

    @property
    def environment_flags(self) -> list[str]:
        """The flags that were given and apply only to a run with environments."""
        values = {
            "--environment-secret": self.environment_secret,
            "--environment-memory": self.environment_memory,
            "--max-environments": self.max_environments,
        }
        return [flag for flag, value in values.items() if value]

    @property
    def may_end_abruptly(self) -> bool:
        """Whether a preemption or a time limit can end the learner with too little notice for a checkpoint."""
        return self.capacity != "on-demand" or self.max_hours is not None

    @property
    def claim(self) -> str:
        return (self.volume or "").partition(":")[0]

    @property
    def mount(self) -> str:
        return posixpath.normpath((self.volume or "").partition(":")[2])

    def on_volume(self, path: str) -> bool:
        return bool(self.volume) and _within(posixpath.normpath(path), self.mount)

    def out_of_sight(self, path: str) -> bool:
        """Returns whether the path is on the volume, and this machine has nothing at that path."""
        return self.on_volume(path) and not (os.path.exists(path) or glob.glob(path, recursive=True))


def object_name(run_name: str) -> str:
    """Returns a name that Kubernetes accepts for the run's objects. Different runs get different names."""
    if re.fullmatch(rf"[a-z]([a-z0-9-]{{0,{NAME_LENGTH - 2}}}[a-z0-9])?", run_name):
        return run_name
    suffix = f"-{short_hash(run_name)}"
    plain = re.sub(r"[^a-z0-9]+", "-", run_name.lower())
    # A name must begin with a letter.
    plain = re.sub(r"^[^a-z]+", "", plain)
    plain = plain[: NAME_LENGTH - len(suffix)].strip("-")
    return (plain or "run") + suffix


def short_hash(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:HASH_LENGTH]


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")
