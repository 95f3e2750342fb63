"""Lets a weight swap queue several tensors at once, within the device memory that is planned for one."""

from collections import deque

import jax


class UploadWindow:
    """JAX reserves the memory of an upload and of its conversion when they are queued, long before they run.

    Waiting for each tensor would leave the link idle between them, and never waiting would reserve a second model.
    """

    def __init__(self, room: int) -> None:
        """`room` is the most bytes of a device's arrays that may be on their way."""
        self._room = room
        self._queued: deque[jax.Array] = deque()
        self._queued_bytes = 0

    def make_room_for(self, old: jax.Array) -> None:
        """Waits for the oldest uploads, until the array that replaces `old` fits. One array always fits."""
        while self._queued and self._queued_bytes + _device_bytes(old) > self._room:
            self._queued_bytes -= _device_bytes(self._queued.popleft().block_until_ready())

    def add(self, new: jax.Array) -> None:
        self._queued.append(new)
        self._queued_bytes += _device_bytes(new)


def window_for(arrays: list[jax.Array]) -> UploadWindow:
    """Returns a window as large as the largest of the engine's arrays, which is what its memory plan allows."""
    # On the CPU backend, many collectives in flight at once can deadlock.
    is_cpu = jax.default_backend() == "cpu"
    return UploadWindow(0 if is_cpu else max(map(_device_bytes, arrays)))


def _device_bytes(array: jax.Array) -> int:
    return array.addressable_data(0).nbytes
