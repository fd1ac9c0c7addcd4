"""All of a pool's workers: starting them, changing their number or version, and ending them.

A change loses no call, since a worker is first taken out of the routing and ends only once it is
idle. Changes happen one at a time, and one that fails or is cancelled is undone. Every process is
in `Shared.processes` and every task in `_tasks`, so `destroy` leaves nothing behind.

These are plain tasks, not a task group: a pool may be opened in one task and closed in another, or
never, and a failed start raises the worker's own error, not an `ExceptionGroup`.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from math import inf
from typing import Any
from weakref import WeakSet

from aiotensor._errors import PeerLost
from aiotensor._futures.entry import on_loop
from aiotensor._internals.log_hooks import level_listeners
from aiotensor._pool import pickling
from aiotensor._pool.handle import Worker
from aiotensor._pool.logs import LogSettings
from aiotensor._pool.supervisor import Supervisor
from aiotensor._pool.worker_process import Shared, Version, WorkerProcess
from aiotensor._rpc.peer import Device
from aiotensor._state import capture, default_modes, start_task

CLOSED = "the pool is closed: make calls inside its `async with`, or spawn another"

_log = logging.getLogger("aiotensor")


class WorkerSet:
    """`devices` are dealt to the workers in turn. `changed` is told of all that affects routing."""

    def __init__(
        self,
        version: Version,
        devices: list[int | None],
        reply_device: Device,
        on_start: Callable[[Worker], object] | None,
        changed: Callable[[], None],
    ) -> None:
        self.version = version
        self.supervisors: list[Supervisor] = []
        """Replaced, and never changed in place, so that any thread may read it."""
        self.shared = Shared(reply_device, on_start, self._start_task, changed, size=0)
        self._devices = devices
        self._patience = min(version.spec.config.limits.close_timeout, 1e9)
        self._loop = asyncio.get_running_loop()
        with default_modes():
            self.state = capture()
            """The torch state that the pool's own tasks start from."""
        self._tasks: set[asyncio.Task[Any]] = set()
        self._specs = WeakSet([version.spec])
        self._turn = asyncio.Lock()
        self._change: asyncio.Task[None] | None = None
        self._log_settings: LogSettings | None = None

    @property
    def processes(self) -> list[WorkerProcess]:
        return list(self.shared.processes)

    def _start_task(self, coroutine: Coroutine[Any, Any, Any]) -> "asyncio.Task[Any]":
        task = start_task(coroutine, self.state, loop=self._loop, context=contextvars.Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard, context=contextvars.Context())
        return task

    def _levels_changed(self) -> None:
        on_loop(self._loop, self._send_levels)

    def _send_levels(self) -> None:
        if (settings := LogSettings.now()) != self._log_settings:
            self._log_settings = settings
            for process in self.processes:
                process.channel.send("levels", settings)

    # Changes

    async def open(self, n: int) -> None:
        level_listeners.append(self._levels_changed)
        await self._grow(n, exposed=False)

    async def resize(self, n: int) -> None:
        await self._in_turn(lambda: self._resize(n))

    async def reload(self, next_version: Callable[[Version], Version]) -> None:
        await self._in_turn(lambda: self._reload(next_version(self.version)))

    async def _in_turn(self, change: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """A change has a task of its own, so that it can be undone after its caller has gone."""
        await self._turn.acquire()
        try:
            if self.shared.closing:
                raise PeerLost(CLOSED, maybe_ran=False)
            task = self._change = self._start_task(change())
        except BaseException:
            self._turn.release()
            raise
        task.add_done_callback(self._change_ended)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            task.cancel()
            raise
        if task.cancelled():
            raise PeerLost(CLOSED, maybe_ran=False)
        task.result()

    def _change_ended(self, task: "asyncio.Task[None]") -> None:
        self._change = None
        self._turn.release()
        if not task.cancelled():
            task.exception()  # Its caller may have gone.

    async def _resize(self, n: int) -> None:
        if n <= (before := len(self.supervisors)):
            await self._outlast(self._shrink(n))
            return
        try:
            await self._grow(n, exposed=True)
        except BaseException:
            if not self.shared.closing:
                await self._outlast(self._shrink(before))
            raise

    async def _grow(self, n: int, exposed: bool) -> None:
        """New workers have their places from the start, so a call to each in turn misses none."""
        self.shared.size, before = n, len(self.supervisors)
        for index in range(before, n):
            device = self._devices[index % len(self._devices)]
            supervisor = Supervisor(index, device, self.version, self.shared, exposed)
            self.supervisors = [*self.supervisors, supervisor]
        starts = [self._start_task(each.start()) for each in self.supervisors[before:]]
        try:
            await asyncio.gather(*starts)
        except BaseException:
            for start in starts:
                start.cancel()
            raise

    def _shrink(self, n: int) -> "list[asyncio.Task[None]]":
        self.supervisors, leaving = self.supervisors[:n], self.supervisors[n:]
        self.shared.size = n
        self.shared.changed()
        return [supervisor.retire() for supervisor in leaving]

    async def _reload(self, version: Version) -> None:
        self._specs.add(version.spec)
        try:
            endings = await self._renew(version)
        except BaseException:
            if not self.shared.closing:
                undoing = self._start_task(self._undo())
                while not undoing.done():
                    with suppress(asyncio.CancelledError):  # Only closing stops it.
                        await asyncio.wait([undoing])
            raise
        self.version = version
        self.shared.changed()
        await self._outlast(endings)

    async def _renew(self, version: Version) -> "list[asyncio.Task[None]]":
        """One at a time, so that the devices need room for only one worker more."""
        endings: list[asyncio.Task[None]] = []
        for supervisor in self.supervisors:
            if supervisor.version is not version:
                await self._outlast(endings)
                endings = [await supervisor.renew(version)]
        return endings

    async def _undo(self) -> None:
        try:
            await self._outlast(await self._renew(self.version))
        except Exception as error:
            text = "a reload has failed, and some workers can't go back: they keep the new version"
            _log.error(text, exc_info=error)

    async def _outlast(self, endings: "Collection[asyncio.Task[None]]") -> None:
        """Not for ever: a retired worker may have a stream that only the caller here can end."""
        if endings:
            await asyncio.wait(endings, timeout=self._patience)

    # Ending

    def begin_closing(self) -> None:
        self.shared.closing = True
        if self._change is not None:
            self._change.cancel()

    async def close(self) -> None:
        """Has no deadline of its own: `abort` makes each of its steps end."""
        # Every worker stays until all are idle, since they may be calling each other.
        await asyncio.gather(*(process.drain(inf) for process in self.processes))
        while self._tasks:
            self._cancel_tasks()
            await asyncio.wait(self._tasks)
        await asyncio.gather(*(each.stop(inf if each.admitted else 0) for each in self.processes))

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    def abort(self) -> None:
        """Stop replacing workers, fail every call and kill every process. Safe to repeat."""
        self.shared.closing = True
        self._cancel_tasks()
        for process in self.processes:
            process.abort("the pool was closed")

    def destroy(self) -> None:
        self.abort()
        with suppress(ValueError):
            level_listeners.remove(self._levels_changed)
        for process in self.processes:
            process.child.destroy()
        for spec in list(self._specs):
            pickling.release(spec)
        self._specs.clear()
