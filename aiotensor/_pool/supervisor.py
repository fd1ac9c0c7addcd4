"""Keeping one index of a pool filled with a live worker.

A worker may die, be stopped or lose its device at any time. Its replacement's process starts at
once, so `pool[i]` has a handle whose calls wait for it. But `init` runs only after the old
process has gone, since two models may not fit on the device.

A supervisor never gives up, since what keeps a worker from starting, such as a store of weights
that is down, may pass. Meanwhile it has a `failure`, and calls don't wait for it.
"""

import asyncio
import logging
from itertools import count

from aiotensor._errors import DeadlineExceeded, PeerLost
from aiotensor._pool.handle import Worker
from aiotensor._pool.worker_process import Shared, Version, WorkerProcess

PAUSES = (0.0, 0.25, 0.5, 1.0, 2.0, 5.0)
"""Seconds before each attempt to start a replacement. The last holds for all later ones."""

_log = logging.getLogger("aiotensor")


class Supervisor:
    """Starts a worker, and another whenever that one is lost."""

    def __init__(
        self, index: int, device: int | None, version: Version, shared: Shared, exposed: bool
    ) -> None:
        self.index, self.device, self.version = index, device, version
        self._shared = shared
        self.current = WorkerProcess(index, version, shared, exposed)
        self._starting: list[WorkerProcess] = []
        self.failure: Exception | None = None
        """Why the latest attempt has failed, while they keep failing."""
        self._task: asyncio.Task[None] | None = None

    @property
    def worker(self) -> Worker:
        """`pool[index]`. From its `on_start` on that is any successor, so it misses no update."""
        return next((each for each in self._starting if each.initialised), self.current).worker

    async def start(self) -> None:
        """Start the first worker, or raise why not."""
        await self._start(self.current)
        self._install(self.current)

    async def renew(self, version: Version) -> "asyncio.Task[None]":
        """Start a worker beside the current one, and retire that. Gives the task that ends it."""
        new = WorkerProcess(self.index, version, self._shared)
        await self._start(new)
        self.version = version
        for other in self.current, *self._starting:
            other.give_way_to(new)
        ending = self.retire()
        self._install(new)
        return ending

    def retire(self) -> "asyncio.Task[None]":
        """Replace the current worker no more, and end it once it is idle."""
        if self._task is not None:
            self._task.cancel()
        return self.current.retire()

    def _install(self, process: WorkerProcess) -> None:
        self.current, self.failure = process, None
        self._task = self._shared.start_task(self._replace_when_lost())
        self._shared.changed()

    async def _start(self, process: WorkerProcess) -> None:
        self._starting.append(process)
        try:
            await process.start(self.device)
        except BaseException as error:
            process.give_way_to(self.current)
            if isinstance(error, Exception):
                process.admitted = False
                process.worker._resolve(failed_to_start(process.worker._label, error))
            process.retire()
            raise
        finally:
            self._starting.remove(process)

    async def _replace_when_lost(self) -> None:
        await self.current.lost.wait()
        label, last = f"the replacement for {self.current.worker._label}", self.current
        for attempt in count():
            if self._shared.closing:
                return
            pause, ending = PAUSES[min(attempt, len(PAUSES) - 1)], last.end()
            try:
                # It imports torch while the old one ends, and is told what to run only after.
                last = WorkerProcess(self.index, self.version, self._shared)
                self.current = last if self.failure is None else self.current
                await self._after(ending, pause, last)
                await self._start(last)
            except Exception as error:
                self._failed(label, error, first=not attempt)
                if ending is last.end():  # There was no process to pause for.
                    await asyncio.sleep(pause)
            else:
                self._shared.restarts += 1
                self._install(last)
                return

    async def _after(self, ending: "asyncio.Task[None]", pause: float, new: WorkerProcess) -> None:
        try:
            await asyncio.wait([ending])
            await asyncio.sleep(pause)
        except asyncio.CancelledError:
            new.retire()
            raise

    def _failed(self, label: str, error: Exception, first: bool) -> None:
        """Calls wait out one failure, which may be bad luck, unless it has taken long."""
        if self.failure is None and first and not isinstance(error, DeadlineExceeded):
            if not self._shared.closing:
                _log.warning("%s", failed_to_start(label, error))
                return
        elif repr(error) != repr(self.failure) and not self._shared.closing:
            _log.error("%s can't start, and is tried again until it does", label, exc_info=error)
        self.failure = error
        self._shared.changed()


def failed_to_start(label: str, error: Exception) -> PeerLost:
    lost = PeerLost(f"{label} failed to start: {error!r}", maybe_ran=False)
    lost.__cause__ = error
    return lost
