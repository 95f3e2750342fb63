"""Takes snapshots through the chunks in which they travel between processes."""

from concurrent.futures import Future

from policy.transfer.assembly import HostSnapshot
from policy.transfer.chunks import ChunkWriter


def cut(snapshot, limit=4096):
    """Returns the snapshot's manifest and chunks."""
    writer = ChunkWriter(snapshot, limit)
    return writer.manifest, [writer.chunk(index) for index in range(len(writer))]


def arrived(chunk):
    future = Future()
    future.set_result(chunk)
    return future


def assembled(manifest, chunks, shardings, last=None):
    return HostSnapshot([(manifest, list(map(arrived, chunks)))], shardings, last)


def load_through_chunks(sampler, snapshot):
    sampler.load(assembled(*cut(snapshot), sampler.shardings))
