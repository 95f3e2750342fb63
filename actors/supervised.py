"""The driver's handle on one actor.

A task asks the actor for a heartbeat every second. Once the actor has died, hung or raised an unforeseen error, it is
killed, and every open and later call raises `Lost`. A `PacelineError` is passed on as it is, because another try would
end the same way.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from textwrap import shorten
from typing import Any, Concatenate

from ray.exceptions import ActorDiedError, RayError

from actors.faults import Fault, Lost
from actors.notifier import Notifier
from actors.roles.worker import Worker
from actors.runtime import Reference, Runtime
from learner.saves import DamagedCheckpoint
from policy.base.errors import DiskFull, PacelineError, Unreachable, is_full_disk

log = logging.getLogger("paceline")

HEARTBEAT_S = 1
SILENT_FRACTION = 0.1
"""An actor that does not answer at all is surely not working, so it gets only this fraction of `cluster.hang_minutes`.
One that is still starting gets the whole time, because importing a large library holds up all its threads."""
WATCHING_METHODS = (Worker.locate.__name__, Worker.heartbeat.__name__)

type Method[Actor, **Parameters, Result] = Callable[Concatenate[Actor, Parameters], Awaitable[Result]]


class SupervisedActor[Actor: Worker]:
    def __init__(
        self, name: str, actor_class: type[Actor], runtime: Runtime, options: dict[str, Any], hang_s: float
    ) -> None:
        """Launches the actor with Ray's `options`. Work that stands still for `hang_s` seconds counts as a hang."""
        self.name = name
        self.node: str | None = None
        """The id of the actor's node, or None while it waits for a host."""
        self.pid: int | None = None
        self.has_started = False
        """Whether its `start` method has returned."""
        self.has_been_ready = False
        """Whether it has ever been able to take work. A sampler needs its first weights for that."""
        self.is_leaving = False
        """Whether it gets no more work, and will be dismissed once it has finished what it has."""
        self.fault: Fault | None = None
        """Why the actor is gone, once it is."""
        self.changed = Notifier()
        self._runtime = runtime
        self.handle = runtime.launch(actor_class, options)
        """Another actor can call this one through it."""
        self._open_calls: dict[asyncio.Future[Any], str] = {}
        """The calls that have not returned, with their methods' names."""
        self._watching = asyncio.create_task(self._watch(hang_s))

    @property
    def is_ready(self) -> bool:
        return self.has_been_ready and not self.fault

    @property
    def is_working(self) -> bool:
        """Whether the driver is waiting for the actor to return from a call."""
        return any(method not in WATCHING_METHODS for method in self._open_calls.values())

    def send[**P](self, method: Method[Actor, P, Any], /, *arguments: P.args, **keywords: P.kwargs) -> Reference:
        """Starts a call, and returns a reference to its result that can be passed to other actors."""
        return self._runtime.send(self.handle, method.__name__, *arguments, **keywords)

    async def call[**P, R](self, method: Method[Actor, P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        """Runs a method in the actor, as in `await sampler.call(SamplerActor.sample, order)`."""
        self.check()
        result = asyncio.wrap_future(self.send(method, *arguments, **keywords).future())
        self._open_calls[result] = method.__name__
        try:
            return await result
        except asyncio.CancelledError:
            # `end` cancels the open calls. Any other cancellation is meant for the calling task.
            task = asyncio.current_task()
            if not self.fault or (task and task.cancelling()):
                raise
        except RayError as error:
            self._handle_failure(error)
        finally:
            del self._open_calls[result]
        assert self.fault
        raise Lost(self.fault)

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits until the condition is true, checking it when `changed` is notified. Raises if the actor is lost."""
        await self.changed.until(lambda: self.fault or condition())
        self.check()

    async def watch(self) -> None:
        """Waits for as long as the actor lives, and then raises `Lost`."""
        await self.until(lambda: False)

    def mark_ready(self) -> None:
        self.has_been_ready = True

    def check(self) -> None:
        if self.fault:
            raise Lost(self.fault)

    def end(self, how: str | None = None) -> None:
        """Kills the actor. `how` says what went wrong. Without it, the actor is dismissed as no longer wanted."""
        if self.fault:
            return
        nodes = [self.node] if self.node else []
        self.fault = Fault(f"{self.name} {how or 'left'}", nodes, was_dismissed=how is None)
        self._runtime.kill(self.handle)
        for result in self._open_calls:
            result.cancel()
        self.changed.notify()

    def _handle_failure(self, error: RayError) -> None:
        """Raises an error that would come again. After any other, it ends the actor so that another can try."""
        cause: Any = error
        while inner := getattr(cause, "cause", None):
            cause = inner
        if isinstance(cause, DamagedCheckpoint):
            raise DamagedCheckpoint(*cause.args) from error
        if isinstance(cause, PacelineError) and not isinstance(cause, Unreachable):
            raise PacelineError(*cause.args) from error
        if not self.fault:
            log.debug(f"{self.name} failed.", exc_info=True)
        if is_full_disk(cause):
            raise DiskFull(f"The disk of {self.name} is full.") from error
        self.end(_describe(cause))

    async def _watch(self, hang_s: float) -> None:
        with suppress(Lost):
            self.node, self.pid = await self.call(Worker.locate)
            self.changed.notify()
            while True:
                stalled_s = await self._next_heartbeat(hang_s)
                if stalled_s > hang_s:
                    self.end(f"made no progress for {stalled_s:.0f} seconds (see cluster.hang_minutes).")

    async def _next_heartbeat(self, hang_s: float) -> float:
        """Returns for how long the actor's work has stood still. An actor that stays silent is ended."""
        heartbeat = asyncio.ensure_future(self.call(Worker.heartbeat))
        # Reading the exception keeps asyncio from reporting it, should this task be cancelled first.
        heartbeat.add_done_callback(lambda done: done.cancelled() or done.exception())
        # The seconds are counted and no clock is read: a driver that was itself held up must not blame the actor.
        silent_s = 0
        while not heartbeat.done():
            limit_s = hang_s * SILENT_FRACTION if self.has_been_ready else hang_s
            if silent_s > limit_s:
                self.end(f"gave no sign of life for {silent_s} seconds (see cluster.hang_minutes).")
            await asyncio.sleep(HEARTBEAT_S)
            silent_s += HEARTBEAT_S
        return heartbeat.result()


async def call_all[Actor: Worker, **P, R](
    actors: Sequence[SupervisedActor[Actor]], method: Method[Actor, P, R], /, *arguments: P.args, **keywords: P.kwargs
) -> list[R]:
    """Runs a method in every actor. All calls are sent before any is awaited, since they may wait for each other."""
    return await asyncio.gather(*(actor.call(method, *arguments, **keywords) for actor in actors))


def _describe(cause: BaseException) -> str:
    text = " ".join(str(cause).split())
    if isinstance(cause, ActorDiedError):
        # Ray first lists the actor's ids, and then says why it died.
        text = text.rpartition("The actor is dead because ")[2].rpartition("The actor died because ")[2]
    return f"failed: {type(cause).__name__}: {shorten(text, 400).rstrip('.')}."
