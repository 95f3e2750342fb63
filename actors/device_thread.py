"""The one thread on which an actor uses its devices."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class OnDeviceThread:
    """Calls run one at a time, in order, while the actor's event loop stays free to take and fetch more."""

    def __init__(self) -> None:
        self._device_thread = ThreadPoolExecutor(max_workers=1)

    async def _run[T](self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._device_thread, function, *arguments)
