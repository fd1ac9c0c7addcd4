"""`spawn` and `Pool`: starting the workers, choosing one for each call, and closing down.

Workers come and go, so a call is routed when it is made: to the least busy of those that are
ready, or else into a queue for the first that will be. No call is ever sent twice. However a pool
ends (closed, cancelled, or with its loop), `_destroy` runs, and leaves no process behind.

The supervisors are plain tasks, not a task group: a pool may be opened in one task and closed in
another, or never, and a failed start raises the worker's own error, not an `ExceptionGroup`.
"""

import asyncio
import contextvars
import copy
import operator
import os
import secrets
import sys
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sized
from math import inf
from typing import Any, NoReturn, Self, TypeAlias

import torch

from aiotensor import _device
from aiotensor._errors import CodecError, PeerLost
from aiotensor._futures.entry import running_loop
from aiotensor._pool import pickling
from aiotensor._pool.handle import DeferredPeer, PoolConfig, Worker, Workers, services
from aiotensor._pool.process import Environment
from aiotensor._pool.supervisor import Supervisor, WorkerProcess
from aiotensor._pool.worker import WorkerSpec
from aiotensor._rpc import Caller, Opening, Options, Service, Target
from aiotensor._rpc.client import seconds
from aiotensor._state import capture, default_modes, refuse_mode_decorated_async, start_task
from aiotensor._telemetry import metrics
from aiotensor._transport import Limits

Device: TypeAlias = torch.device | str | int

_CLOSED = "the pool is closed: make calls inside its `async with`, or spawn another"

_open: set["Pool"] = set()
"""Keeps each pool alive until it is closed or its loop ends, even if the user drops it."""
_restarts_of_closed = 0


class Pool(Target):
    """Supervised worker processes. A call to it goes to the least busy; `pool[i]` is one of them.

    `spawn` makes one.
    """

    def __init__(self, service: Service, spec: WorkerSpec, reply_device: Device | None) -> None:
        self._reply_device = reply_device
        self._options = Options(spec.config.timeout)
        self._service = service
        self._spec = spec
        self._loop = running_loop("spawn")
        with default_modes():
            self._state = capture()
            """The torch state that the pool's own tasks start from."""
        self._supervisors: list[Supervisor] = []
        self._tasks: list[asyncio.Task[None]] = []
        self._ready: list[Caller] = []
        """The connection to each ready worker, which is its handle's `_only`."""
        self._turn = 0
        """Rotates through `_ready`, so that equally busy workers take turns."""
        self._waiting: DeferredPeer | None = None
        """Holds the calls made while no worker is ready, for the first that is."""
        self._backlogs: dict[Caller, Sized] = {}
        """Calls that waited and are still in flight, by the worker that took them over.

        They use a connection of their own, so that worker's `Caller.pending` leaves them out.
        """
        self._closing: asyncio.Task[None] | None = None
        """Set once closing begins, and done once `_destroy` has run."""

    def __len__(self) -> int:
        return len(self._supervisors)

    def __getitem__(self, index: int) -> Worker:
        """The process that now has this index. If it is still starting, its calls wait for it."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no worker {index} in a pool of {len(self)}")
        return self._supervisors[index].processes[-1].worker

    def __iter__(self) -> Iterator[Worker]:
        return (supervisor.processes[-1].worker for supervisor in self._supervisors)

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
        timeout = self._spec.config.limits.close_timeout if timeout is None else timeout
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
        if (error := self._no_worker_left()) is not None:
            raise error
        self._waiting = self._waiting or DeferredPeer(
            "a worker of the pool", self._spec.config, self._reply_device
        )
        return self._waiting._route()

    def _load(self, caller: Caller) -> int:
        return len(caller.pending) + len(self._backlogs.get(caller, ()))

    def _changed(self) -> None:
        """A worker became ready, was lost or was given up: update `_ready` and `_waiting`."""
        processes = [
            supervisor.processes[-1] for supervisor in self._supervisors if supervisor.ready
        ]
        ready = {
            caller: process for process in processes if (caller := process.worker._only) is not None
        }
        self._ready = [] if self._closing else list(ready)
        self._backlogs = {c: calls for c, calls in self._backlogs.items() if c in ready}
        if self._waiting is None:
            return
        # The first ready worker takes all the calls that waited.
        for caller, process in ready.items():
            process.peers.append(self._waiting)
            self._waiting._resolve(process.address)
            self._backlogs[caller], self._waiting = self._waiting._pending, None
            return
        if (error := self._no_worker_left()) is not None:
            self._waiting._resolve(error)

    def _no_worker_left(self) -> PeerLost | None:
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

    async def _open(self, devices: list[int | None], environment: Environment) -> Self:
        _open.add(self)
        try:
            for index, device in enumerate(devices):
                supervisor = Supervisor(
                    index, device, environment, self._spec, self._reply_device, self._changed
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
            self._closing = task  # It is done, so a later `aclose` returns at once.
            self._ready = []
            self._destroy()

    def _processes(self) -> list[WorkerProcess]:
        return [process for supervisor in self._supervisors for process in supervisor.processes]

    async def _close(self) -> None:
        """Has no deadline of its own: `_abort` makes each of its steps end."""
        try:
            # Every worker stays until all are idle, since they may be calling each other.
            waiting = [self._waiting.aclose(inf)] if self._waiting else []
            await asyncio.gather(*waiting, *(process.drain(inf) for process in self._processes()))
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.gather(
                *(
                    process.child.end(inf if process.was_ready else 0)
                    for process in self._processes()
                )
            )
        finally:
            self._destroy()

    def _abort(self) -> None:
        """Stop replacing workers, fail every call and kill every process. Safe to repeat."""
        for task in self._tasks:
            task.cancel()
        if self._waiting is not None:
            self._waiting._abort("the pool was closed")
        for process in self._processes():
            process.abort("the pool was closed")

    def _destroy(self) -> None:
        global _restarts_of_closed
        self._abort()
        for process in self._processes():
            process.child.destroy()
        if self in _open:
            _open.remove(self)
            pickling.release(self._spec)
            Workers.close(self._spec.config)
            _restarts_of_closed += self.stats()["worker_restarts"]


def stats() -> dict[str, int]:
    """The sums of `Pool.stats` over this process's pools. Closed pools' restarts still count."""
    names = ("workers", "workers_busy", "workers_starting", "workers_failed", "worker_restarts")
    each = [pool.stats() for pool in list(_open)]
    sums = {name: sum(own[name] for own in each) for name in names}
    sums["worker_restarts"] += _restarts_of_closed
    return {"pools": len(each), **sums}


metrics.sources.append(stats)


def spawn(
    n: int,
    service: Service | None = None,
    *,
    devices: Device | Iterable[Device] | None = None,
    init: Callable[[], object] | None = None,
    device: Device | None = None,
    timeout: float | None = 300,
    limits: Limits | None = None,
) -> Opening[Pool]:
    """Start `n` worker processes. Await it, or use `async with`.

    A worker that dies, is stopped (as by SIGSTOP) or has a device fault is replaced. No call is
    ever sent twice.

    Args:
        service: What the workers expose by name. Any other function or class can be sent to them.
        devices: The workers' devices, assigned in turn. By default every GPU, or else the CPU.
        init: Runs in each worker before it takes calls, and may be async. Handlers start from the
            torch state that it leaves. If it raises, so does this.
        device: Where device tensors in replies arrive, in this process. By default its current one.
        timeout: Seconds for each call, also through a handle that is sent on; None is no limit.
        limits: Bounds on sizes and times, for each worker.
    """
    if not isinstance(n, int) or isinstance(n, bool):
        raise TypeError(f"spawn takes the number of workers first, not a {type(n).__name__}")
    if n < 1:
        raise ValueError(f"a pool needs at least 1 worker, not {n}")
    if not isinstance(service, Service | None):
        raise TypeError(
            f"spawn takes an aiotensor.Service, not a {type(service).__name__}; "
            "a function for each worker to run first goes in init="
        )
    if init is not None:
        if not callable(init):
            if asyncio.iscoroutine(init):
                init.close()
            raise TypeError(f"init= takes a function, as in init=load, not a {type(init).__name__}")
        refuse_mode_decorated_async(init)
    assigned = _assign_devices(devices, n)
    if device is not None:
        _device.backend.index(device)
    config = PoolConfig(secrets.token_hex(8), limits or Limits(), Options(seconds(timeout)).timeout)
    spec = WorkerSpec.of(service or Service(), init, config)
    # A copy, since the workers lack whatever is exposed later: that can't be called by name.
    snapshot = services[config.key] = copy.copy(service or Service())
    threads = str(max(1, torch.get_num_threads() // n))
    environment = Environment(
        {"OMP_NUM_THREADS": threads, **os.environ}, os.getcwd(), list(map(str, sys.path))
    )

    async def start() -> Pool:
        return await Pool(snapshot, spec, device)._open(assigned, environment)

    return Opening("spawn", start())


def _assign_devices(devices: Device | Iterable[Device] | None, n: int) -> list[int | None]:
    """Each worker's device index; None is the CPU."""
    backend = _device.backend
    if devices is None:
        devices = range(backend.device_count()) or "cpu"
    if isinstance(devices, torch.device | str | int):
        devices = [devices]
    indices = [backend.index(device) for device in devices]
    if not indices:
        raise ValueError("devices= is empty: name at least one, or leave it out")
    return [indices[worker % len(indices)] for worker in range(n)]
