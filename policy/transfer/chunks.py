"""Cuts a learner rank's shards of a snapshot into chunks, and lists them in a manifest.

The manifest says where each piece lies in its tensor, so neither the learner nor a sampler knows the other's mesh.
"""

import jax
import msgpack
import numpy as np

from policy.snapshot import DeviceSnapshot, unsigned

CHUNK_BYTES = 128 << 20
PINNED_ON = ("gpu",)
"""A GPU copies to pinned host memory many times faster than to any other."""

type Chunk = list[np.ndarray]
"""Pieces of tensors, viewed as unsigned integers, because Ray would copy bfloat16 arrays instead of sharing them."""


class ChunkWriter:
    """Cuts this process's shards of a snapshot into chunks of at most `limit` bytes, made on demand."""

    def __init__(self, snapshot: DeviceSnapshot, limit: int = CHUNK_BYTES) -> None:
        self._chunks: list[list[tuple[jax.Array, int, int]]] = [[]]
        chunk_bytes = 0
        listed = {}
        for name, tensor in snapshot.tensors.items():
            pieces = []
            for shard in tensor.addressable_shards:
                if shard.replica_id != 0:
                    continue
                data = shard.data
                corner = [axis.start or 0 for axis in shard.index]
                row_bytes = data.nbytes // len(data)
                rows_per_piece = max(1, limit // row_bytes)
                for first in range(0, len(data), rows_per_piece):
                    rows = min(rows_per_piece, len(data) - first)
                    if chunk_bytes and chunk_bytes + rows * row_bytes > limit:
                        self._chunks.append([])
                        chunk_bytes = 0
                    place = {"chunk": len(self._chunks) - 1, "slot": len(self._chunks[-1])}
                    pieces.append(place | {"start": [corner[0] + first, *corner[1:]], "shape": [rows, *data.shape[1:]]})
                    self._chunks[-1].append((data, first, rows))
                    chunk_bytes += rows * row_bytes
            about = {"shape": tensor.shape, "dtype": str(tensor.dtype), "checksum": snapshot.checksums[name]}
            listed[name] = about | {"pieces": pieces}
        self.manifest: bytes = msgpack.packb({"version": snapshot.version, "tensors": listed})

    def __len__(self) -> int:
        return len(self._chunks)

    def chunk(self, index: int) -> Chunk:
        """Copies one chunk's pieces from the devices to the host, and returns them."""
        pieces = [
            data if rows == len(data) else data[first : first + rows] for data, first, rows in self._chunks[index]
        ]
        if any(device.platform in PINNED_ON for piece in pieces for device in piece.devices()):
            pieces = jax.device_put(pieces, [piece.sharding.with_memory_kind("pinned_host") for piece in pieces])
        return [piece.view(unsigned(piece.dtype)) for piece in jax.device_get(pieces)]
