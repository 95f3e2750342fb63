"""Puts a snapshot together on a sampler's host, in threads, while the engine goes on generating.

Each thread takes one tensor, and waits for the chunks that hold its pieces. `tensor` waits for that thread alone, so
an idle engine uploads the first tensors while the last are still on their way.
"""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
from jax.sharding import Sharding

from policy.transfer.changes import Changes
from policy.transfer.chunks import Chunk
from policy.transfer.host_tensor import HostTensor

type Arrival = Future[Chunk | list[Changes]]
"""A chunk that may still be on its way. It comes either whole or as its changes since the last version."""


@dataclass(frozen=True)
class _Piece:
    start: list[int]
    shape: list[int]
    chunk: Arrival
    slot: int


@dataclass
class _Listed:
    """What the manifests say about one tensor."""

    shape: list[int]
    dtype: np.dtype
    pieces: list[_Piece] = field(default_factory=list)


class HostSnapshot:
    """Holds a version in the host's own memory. Once it is assembled, it refers to nothing in Ray's object store."""

    def __init__(
        self,
        parts: Sequence[tuple[bytes, Sequence[Arrival]]],
        shardings: Mapping[str, Sharding],
        last: "HostSnapshot | None" = None,
    ) -> None:
        """Starts to assemble the tensors in the order of `shardings`, which says how the engine will ask for them.

        `parts` has a manifest and its chunks from each of the learner's ranks. `last` is the snapshot to which any
        changes apply. It is emptied tensor by tensor, so that the host does not hold two versions.
        """
        listed: dict[str, _Listed] = {}
        self.checksums: dict[str, int] = {}
        for manifest, chunks in parts:
            content = msgpack.unpackb(manifest)
            self.version: int = content["version"]
            for name, entry in content["tensors"].items():
                self.checksums[name] = entry["checksum"]
                tensor = listed.setdefault(name, _Listed(entry["shape"], jnp.dtype(entry["dtype"])))
                for piece in entry["pieces"]:
                    tensor.pieces.append(_Piece(piece["start"], piece["shape"], chunks[piece["chunk"]], piece["slot"]))

        self._tensors: dict[str, Future[HostTensor]] = {}
        threads = ThreadPoolExecutor(thread_name_prefix="assembly")
        for name, where in shardings.items():
            old = last._tensors.pop(name).result() if last else None
            self._tensors[name] = threads.submit(_assemble, name, listed[name], where, old)
        threads.shutdown(wait=False)

    @property
    def assembling(self) -> list[Future[HostTensor]]:
        """A future for each tensor, which is done once the tensor is ready for its upload."""
        return list(self._tensors.values())

    def tensor(self, name: str, sharding: Sharding) -> jax.Array:
        return self._tensors[name].result().upload(sharding)


def _assemble(name: str, listed: _Listed, sharding: Sharding, old: HostTensor | None) -> HostTensor:
    covered = sum(math.prod(piece.shape) for piece in listed.pieces)
    if covered != math.prod(listed.shape):
        raise ValueError(f"The manifest covers {covered} of the {math.prod(listed.shape)} elements of {name}.")
    contents = [piece.chunk.result()[piece.slot] for piece in listed.pieces]
    new = HostTensor(listed.shape, listed.dtype, sharding)
    if any(isinstance(content, Changes) for content in contents):
        assert old is not None, "Changes were sent to a sampler that holds no earlier version."
        new.copy_from(old)
    for piece, content in zip(listed.pieces, contents, strict=True):
        if isinstance(content, Changes):
            new.change(piece.start, piece.shape, content)
        else:
            new.write(piece.start, content)
    return new
