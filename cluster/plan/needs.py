"""What a plan needs of each host besides its chips: memory, Ray's object store, and disk."""

from dataclasses import dataclass

from cluster.chips import GIB, Machine, Platform
from cluster.plan.layout import Layout
from cluster.plan.memory import ADAM_MOMENTS, BYTES, MASTER_BYTES
from cluster.plan.workload import Workload
from policy.base.config import Dtype
from policy.base.routing import choice_dtype
from policy.families.architecture import Architecture
from policy.files.source import EXPORT_FILE_BYTES
from policy.parameters import elements, parameters
from policy.transfer.changes import MOST_CHANGES_SHARE
from rollout.engines.limits import EngineLimits, SamplerShape

PROCESS_BYTES = {"cpu": GIB, "gpu": 4 * GIB, "tpu": 12 * GIB}
"""The memory that a learner's, a sampler's or a teacher's process needs for its libraries and the compiler."""
SCORER_BYTES = GIB // 2
EXPORT_FILE_COPIES = 2
"""The export holds the tensors of one file, and the same again while it serialises them."""
SNAPSHOTS = 2
"""The object store holds this many, because one may be on its way while Ray has yet to free the one before."""
STORE_ALLOWANCE = GIB
"""The room for everything else that passes through the object store, such as a step's episodes."""
OTHER_MODULES_SHARE = 0.2
"""An allowance for the encoders of images and sound in a model's files, as a share of its language model."""
DISK_ALLOWANCE = GIB
"""The disk that every host needs, even if it downloads no weights."""
UNKNOWN_MODEL_DISK = 30 * GIB
USABLE_HOST_FRACTION = 0.85
"""The fraction of a machine's memory that a pod can have. The system and Kubernetes keep the rest."""


@dataclass(frozen=True)
class HostNeeds:
    """What one host must have, in bytes."""

    memory: int
    """This does not include the object store."""
    object_store: int
    disk: int


def usable_memory(machine: Machine) -> int:
    return int(USABLE_HOST_FRACTION * machine.memory_gb * 10**9)


def unknown_needs(machine: Machine) -> HostNeeds:
    """Returns a guess at what a host needs, for a model whose size cannot be read."""
    third = usable_memory(machine) // 3
    return HostNeeds(memory=third, object_store=third, disk=UNKNOWN_MODEL_DISK)


def paused_bytes(
    workload: Workload, samplers: int, engine: EngineLimits, slots: int, dtype: Dtype, platform: Platform
) -> int:
    """Returns the memory in which a host's samplers keep the conversations that wait for their environments."""
    if not (samplers and workload.env and workload.env.has_turns):
        return 0
    arch, new_tokens = workload.arch, workload.longest_answer
    # On the host, the keys and values are whole, however many devices a sampler has.
    shape = SamplerShape(
        arch, BYTES[dtype], 1, slots, workload.group_size, workload.longest_prompt, new_tokens, has_turns=True
    )
    return engine.paused_bytes(shape, samplers, workload.open_episodes, on_cpu=platform == "cpu")


def host_needs(
    workload: Workload, layout: Layout, host: int, dtype: Dtype, platform: Platform, paused: int
) -> HostNeeds:
    """`paused` is the host's `paused_bytes`."""
    ranks = len(layout.learner)
    snapshot = elements(workload.arch) * BYTES[dtype]
    memory = _processes_on(layout, host) * PROCESS_BYTES[platform] + paused
    if layout.placement == "split":
        # Each sampler puts the next version together in its host's memory.
        memory += layout.samplers_by_host[host] * snapshot
    disk = DISK_ALLOWANCE
    if host < ranks:
        memory += _staging_bytes(workload, ranks, dtype)
        memory += layout.scorers_on(host, workload.cluster.scorers) * SCORER_BYTES
        disk += _download_bytes(workload)
    if workload.teacher and layout.has_teacher_on(host):
        memory += PROCESS_BYTES[platform] + _loading_bytes(workload.teacher, dtype)
        disk += _file_bytes(workload.teacher)
    if host == 0 and workload.trains:
        # Rank 0 writes the export one file at a time, while the last checkpoint is still being written.
        export_file = min(snapshot, EXPORT_FILE_BYTES)
        memory += EXPORT_FILE_COPIES * export_file
        disk += export_file
    object_store = SNAPSHOTS * _stored_bytes(layout, host, snapshot) + STORE_ALLOWANCE
    if host < ranks:
        object_store += _routing_bytes(workload)
    return HostNeeds(memory, object_store, disk)


def _routing_bytes(workload: Workload) -> int:
    """Returns the most bytes that the sampler's choices of experts take, in the steps that are under way at once."""
    arch = workload.arch
    if not (arch.experts and workload.trains and workload.learner.replay_routing):
        return 0
    prompt_tokens = workload.rl.prompts_per_step * workload.longest_prompt
    tokens = prompt_tokens + workload.episodes * workload.rollout.max_new_tokens
    per_token = arch.layers * arch.experts.chosen * choice_dtype(arch.experts.count).itemsize
    # One copy is the step that the learner was sent. The driver holds that step too, and those that run ahead.
    return (workload.rl.max_lag + 2) * tokens * per_token


def _processes_on(layout: Layout, host: int) -> int:
    """Returns the number of the learner's and the samplers' processes on the host."""
    if layout.placement == "fused":
        return 1 if host == 0 else 0
    learners = 1 if host < len(layout.learner) else 0
    return learners + layout.samplers_by_host[host]


def _staging_bytes(workload: Workload, ranks: int, dtype: Dtype) -> int:
    """Returns the host memory through which one learner rank moves its arrays between files and devices."""
    if workload.learner_holds == "model":
        return _loading_bytes(workload.arch, dtype) // ranks
    weights = elements(workload.arch, lora=workload.model.lora) * MASTER_BYTES
    if workload.learner_holds == "checkpoint":
        # Only the weights are restored, without the optimizer's moments.
        return weights // ranks
    # A whole checkpoint leaves the devices at once, and is then written from the host.
    return (1 + ADAM_MOMENTS) * weights // ranks


def _loading_bytes(arch: Architecture, dtype: Dtype) -> int:
    """A model's own weights are read one parameter at a time, with all its layers."""
    return max(parameter.elements() * (parameter.layers or 1) for parameter in parameters(arch)) * BYTES[dtype]


def _download_bytes(workload: Workload) -> int:
    """Returns the disk that a learner rank needs for the model's own weights."""
    if workload.learner_holds == "checkpoint" and not workload.model.lora:
        return 0
    # Every rank reads a part of each file, and so downloads them all.
    return _file_bytes(workload.arch)


def _file_bytes(arch: Architecture) -> int:
    """Returns the size of a model's files. They are nearly always in bfloat16."""
    size = elements(arch) * BYTES["bfloat16"]
    return size + int(size * OTHER_MODULES_SHARE) if arch.other_modules else size


def _stored_bytes(layout: Layout, host: int, snapshot: int) -> int:
    """Returns how much of one snapshot passes through the host's object store."""
    if layout.placement == "fused":
        return 0
    ranks = len(layout.learner)
    own_part = snapshot // ranks if host < ranks else 0
    # A rank's host also holds the changes that it sends to samplers on other hosts.
    changes = int(MOST_CHANGES_SHARE * own_part) if layout.hosts > 1 else 0
    return changes + (snapshot if layout.samplers_by_host[host] else own_part)
