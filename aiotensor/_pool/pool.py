"""A pool of workers: routing, and closing down."""

import asyncio
import contextvars
import operator
from collections.abc import Coroutine, Iterator, Sized
from math import inf
from typing import Any, NoReturn, Self, TypeAlias

import torch

from aiotensor._errors import CodecError, PeerLost
from aiotensor._futures.entry import running_loop
from aiotensor._pool import script
from aiotensor._pool.handle import Deferred, Worker
from aiotensor._pool.process import Environment
from aiotensor._pool.recipe import WorkerSpec
from aiotensor._pool.supervisor import Supervisor, WorkerProcess
from aiotensor._rpc import Caller, Options, Service, Target
from aiotensor._state import capture, default_modes, start_task
from aiotensor._telemetry import metrics

Device: TypeAlias = torch.device | str | int

_CLOSED = "the pool is closed: make calls inside its `async with`, or spawn another"

_open: set["Pool"] = set()
"""A pool lives until it is closed or its loop ends, whether or not the user still holds it."""
_restarts_of_closed = 0


class Pool(Target):
    """Supervised worker processes. A call to it goes to the least busy; `pool[i]` is one of them.

    `spawn` makes one.
    """

    def __init__(self, service: Service, recipe: WorkerSpec, landing: Device | None) -> None:
        self._landing = landing
        self._options = Options(recipe.family.timeout)
        self._service = service
        self._recipe = recipe
        self._loop = running_loop("spawn")
        with default_modes():
            self._state = capture()
        self._supervisors: list[Supervisor] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._ready: list[Caller] = []
        self._turn = 0
        self._lobby: Deferred | None = None
        """Holds the calls made while no worker is ready, for the first that is."""
        self._backlogs: dict[Caller, Sized] = {}
        """What is still in flight from former lobbies, by the worker that took each over."""
        self._closing: asyncio.Task[None] | None = None

    def __len__(self) -> int:
        return len(self._supervisors)

    def __getitem__(self, index: int) -> Worker:
        """The process that now has this place. If it is still starting, its calls wait for it."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no worker {index} in a pool of {len(self)}")
        return self._supervisors[index].lives[-1].worker

    def __iter__(self) -> Iterator[Worker]:
        return (supervisor.lives[-1].worker for supervisor in self._supervisors)

    def pick(self) -> Worker:
        """The worker that a call made now would go to; if none is ready, one that is starting."""
        if self._ready:
            caller = self._route()
            return next(worker for worker in self if worker._only is caller)
        return min(self, key=lambda worker: (worker._gone is not None, worker.load))

    def stats(self) -> dict[str, int]:
        """How many workers are ready, busy, starting and given up, and how many were replaced."""
        failed = sum(supervisor.failure is not None for supervisor in self._supervisors)
        return {
            "workers": len(self._ready),
            "workers_busy": sum(self._load(caller) > 0 for caller in self._ready),
            "workers_starting": 0 if self._closing else len(self) - len(self._ready) - failed,
            "workers_failed": failed,
            "worker_restarts": sum(supervisor.restarts for supervisor in self._supervisors),
        }

    async def aclose(self, timeout: float | None = None) -> None:
        """Take no new calls, let those in flight finish, and have the workers exit.

        Whatever is left after `timeout` seconds is killed. The default is `limits.close_timeout`;
        0 closes abruptly, as does cancelling this.
        """
        if self._closing is not None and self._closing.done():
            return
        self._check_loop()
        timeout = self._recipe.family.limits.close_timeout if timeout is None else timeout
        if self._closing is None:
            self._closing = self._start(self._close())
            self._ready = []
            for supervisor in self._supervisors:
                supervisor.closing = True
        try:
            if timeout > 0:
                await asyncio.wait([self._closing], timeout=min(timeout, 1e9))
        finally:
            self._abort()
        await asyncio.shield(self._closing)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self.aclose(None if kind is None else 0)

    def __reduce__(self) -> NoReturn:
        raise CodecError("a pool can't be sent or copied: send one worker, pool[i], or list(pool)")

    def __repr__(self) -> str:
        state = "closed" if self._closing else f"{len(self._ready)} ready"
        return f"<Pool of {len(self)} workers, {state}>"

    # Routing

    def _route(self) -> Caller:
        if ready := self._ready:
            self._turn = turn = (self._turn + 1) % len(ready)
            caller = ready[turn]
            if caller.pending or (self._backlogs and self._backlogs.get(caller)):
                return min(ready[turn:] + ready[:turn], key=self._load)
            return caller
        if self._closing is not None:
            raise PeerLost(_CLOSED, maybe_ran=False)
        self._check_loop()
        if (error := self._hopeless()) is not None:
            raise error
        self._lobby = self._lobby or Deferred(
            "a worker of the pool", self._recipe.family, self._landing
        )
        return self._lobby._route()

    def _load(self, caller: Caller) -> int:
        return len(caller.pending) + len(self._backlogs.get(caller, ()))

    def _changed(self) -> None:
        lives = [supervisor.lives[-1] for supervisor in self._supervisors if supervisor.ready]
        ready = {caller: life for life in lives if (caller := life.worker._only) is not None}
        self._ready = [] if self._closing else list(ready)
        self._backlogs = {c: calls for c, calls in self._backlogs.items() if c in ready}
        if self._lobby is None:
            return
        for caller, life in ready.items():
            life.peers.append(self._lobby)
            self._lobby._resolve(life.address)
            self._backlogs[caller], self._lobby = self._lobby._pending, None
            return
        if (error := self._hopeless()) is not None:
            self._lobby._resolve(error)

    def _hopeless(self) -> PeerLost | None:
        failures = [supervisor.failure for supervisor in self._supervisors]
        if None in failures:
            return None
        error = PeerLost(
            f"the pool has no worker left: a replacement raised {failures[0]!r}", False
        )
        error.__cause__ = failures[0]
        return error

    def _check_loop(self) -> None:
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError(
                "this pool belongs to another event loop, thread or process: spawn one here, "
                "or serve it and connect to that"
            )

    # Starting and ending

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return start_task(coroutine, self._state, loop=self._loop, context=contextvars.Context())

    async def _open(self, devices: list[int | None], surroundings: Environment) -> Self:
        _open.add(self)
        try:
            for index, device in enumerate(devices):
                supervisor = Supervisor(
                    index, device, surroundings, self._recipe, self._landing, self._changed
                )
                self._supervisors.append(supervisor)
            self._tasks = [self._start(supervisor.start()) for supervisor in self._supervisors]
            await asyncio.gather(*self._tasks)
        except BaseException:
            await self.aclose(0)
            raise
        self._tasks = [self._start(supervisor.run()) for supervisor in self._supervisors]
        for task in self._tasks:
            task.add_done_callback(self._supervision_ended, context=contextvars.Context())
        return self

    def _supervision_ended(self, task: asyncio.Task[None]) -> None:
        if task.cancelled() and self._closing is None:  # The loop is ending.
            self._closing = task
            self._ready = []
            self._destroy()

    def _lives(self) -> list[WorkerProcess]:
        return [life for supervisor in self._supervisors for life in supervisor.lives]

    async def _close(self) -> None:
        """Has no deadline of its own: `_abort` makes each of its steps end."""
        try:
            # Every worker stays until all are idle, since they may be calling each other.
            lobby = [self._lobby.aclose(inf)] if self._lobby else []
            await asyncio.gather(*lobby, *(life.drain(inf) for life in self._lives()))
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.gather(
                *(life.process.end(inf if life.was_ready else 0) for life in self._lives())
            )
        finally:
            self._destroy()

    def _abort(self) -> None:
        for task in self._tasks:
            task.cancel()
        if self._lobby is not None:
            self._lobby._abort("the pool was closed")
        for life in self._lives():
            life.abort("the pool was closed")

    def _destroy(self) -> None:
        global _restarts_of_closed
        self._abort()
        for life in self._lives():
            life.process.destroy()
        if self in _open:
            _open.remove(self)
            script.release(self._recipe)
            _restarts_of_closed += self.stats()["worker_restarts"]


def stats() -> dict[str, int]:
    """The sums of `Pool.stats` over this process's pools. Closed pools' restarts still count."""
    names = ("workers", "workers_busy", "workers_starting", "workers_failed", "worker_restarts")
    each = [pool.stats() for pool in list(_open)]
    sums = {name: sum(own[name] for own in each) for name in names}
    sums["worker_restarts"] += _restarts_of_closed
    return {"pools": len(each), **sums}


metrics.sources.append(stats)
