"""One worker as its parent sees it, from its start to its end.

    starting --init and on_start return--> admitted --lost, or retired and idle--> ending

Nothing but `on_start` can call a worker before it is admitted. However it ends, `end` runs once,
in a task of the pool's, and the process is in `Shared.processes` until it is gone.
"""

import asyncio
import inspect
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from aiotensor._codec import Codec
from aiotensor._errors import DeadlineExceeded, PeerLost
from aiotensor._futures.timeouts import StallTimer
from aiotensor._pool import logs
from aiotensor._pool.channel import Channel
from aiotensor._pool.handle import DeferredPeer, Gate, Identity, Worker, services
from aiotensor._pool.process import Environment, GuardedProcess
from aiotensor._pool.worker import Hook, WorkerSpec
from aiotensor._rpc import Service
from aiotensor._rpc.caller import Call
from aiotensor._rpc.peer import Device
from aiotensor._rpc.suspicion import Suspicion
from aiotensor._transport.address import private_address

_EXIT_GRACE = 2.0
"""Seconds for a worker that has lost its connection to run its exit handlers."""
_POLL = 0.01
"""Seconds between looks at whether a retired worker's calls are over."""
_NEWS = 1.0
"""Seconds for which word of a held loop is believed: four of the worker's watchdog's looks."""

_log = logging.getLogger("aiotensor")


class Version(NamedTuple):
    """What workers start from, as it was at `spawn` or at a reload."""

    spec: WorkerSpec
    environment: Environment
    service: Service
    """A copy, since the workers lack whatever is exposed later: that can't be called by name."""
    source: Service
    """This, `init` and `check` are the parent's own, from which a reload makes the next version."""
    init: Hook
    check: Hook


@dataclass(eq=False)
class Shared:
    """What all the workers of one pool have of it."""

    reply_device: Device
    on_start: Callable[[Worker], object] | None
    start_task: Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]
    changed: Callable[[], None]
    """To be called when calls may have to be routed differently."""
    size: int
    """How many workers the pool is meant to have, which divide the threads among them."""
    processes: dict["WorkerProcess", None] = field(default_factory=dict)
    restarts: int = 0
    closing: bool = False


class WorkerProcess:
    """The process, and the handles that call it. It imports torch at once, and waits for `start`.

    `exposed` means that users can get `worker` before it is admitted.
    """

    def __init__(self, index: int, version: Version, shared: Shared, exposed: bool = True) -> None:
        self._spec, self._shared = version.spec, shared
        self._limits = (config := version.spec.config).limits
        self.child = child = GuardedProcess(index, version.environment.for_one_of(shared.size))
        try:
            address = private_address(child.cleanup)
            if address.socket_name == address.path:  # A worker that is killed leaves its file.
                child.cleanup.callback(Path(address.path).unlink, missing_ok=True)
            self.address = str(address)
            identity = Identity(index, child.pid, self.address, config)
            services[config.key] = version.service
            # Calls through the public handle wait for `on_start`, which so needs one of its own.
            handles = [
                Worker(identity, Gate(child.cleanup), shared.reply_device)
                for _ in range(2 if exposed and shared.on_start else 1)
            ]
            self.channel = Channel(child.control, self._received, self._hung_up)
            child.cleanup.callback(self.channel.close)
        except BaseException:
            child.destroy()
            raise
        self._first, self.worker = handles[0], handles[-1]
        self.worker._on_loss = self._lose
        self.peers: list[DeferredPeer] = [*reversed(handles)]
        """The public handle, then the other connections that this process has to the worker."""
        self.initialised = self.admitted = self.retired = False
        self.lost = asyncio.Event()
        self._answer: asyncio.Future[bytes | PeerLost | None]
        self._answer = asyncio.get_running_loop().create_future()
        self._idle = False
        self._ending: asyncio.Task[None] | None = None
        self._suspicions: list[Suspicion] = []
        self._stall: StallTimer | None = None
        self._answers = 0
        self._holder = 0, False, -inf
        """The channel of the request that holds its loop, whether it has expired, and when."""
        shared.processes[self] = None

    @property
    def ready(self) -> bool:
        return self.admitted and not self.lost.is_set() and self.worker._only is not None

    def _received(self, kind: str, *args: Any) -> None:
        if kind == "log":
            logs.handle(*args)
        elif kind == "started" and not self._answer.done():
            self._answer.set_result(args[0])
        elif kind == "idle":
            self._idle = True
        elif kind == "held":
            self._holder = args[0], args[1], monotonic()
        # The caller that has gone may have been another worker.
        if kind == "stuck" or (kind == "held" and args[1]):
            for suspicion in self._suspicions:
                if suspicion.caller is self.worker._only:
                    suspicion.raise_doubt()

    def _hung_up(self) -> None:
        if not self._answer.done():
            self._answer.set_result(PeerLost(""))

    def _lose(self) -> None:
        self.lost.set()
        self._shared.changed()

    # Starting

    async def start(self, device: int | None) -> None:
        """Return once it is admitted and connected, or raise why not. Then it must be ended."""
        label, seconds = self.worker._label, self._limits.start_timeout
        try:
            async with asyncio.timeout(min(seconds, 1e9)) as limit:
                await self._run_init(device)
                self.initialised = True
                if self._shared.on_start is not None:
                    await self._run_on_start(self._shared.on_start)
                self.admitted = True
                await self._connect(self.worker)
        except TimeoutError:
            if not limit.expired():
                raise
            step = "on_start" if self.initialised else "init"
            self.child.kill()
            raise DeadlineExceeded(
                f"{label} was not ready in {seconds:g} s (start_timeout): {step} had not returned"
            ) from None
        finally:
            if self.initialised and not self.admitted:
                self.child.kill()  # It listens, and other workers' calls are about to stop waiting.
        self.channel.send("admitted")

    async def _run_init(self, device: int | None) -> None:
        label = self.worker._label
        with self.child.killed_if_stopped(self._limits.heartbeat_timeout):
            self._spec.inherited.count_start(self.worker.index)
            self.channel.send("levels", logs.LogSettings.now())
            self.channel.send("start", self._spec, device, self.address)
            answer = await self._answer
        if isinstance(answer, PeerLost):
            await self.child.end(_EXIT_GRACE)
            raise PeerLost(f"{label} {self.child.exit_reason} before it was ready", False)
        if answer is not None:
            error = Codec(trusted=True).decode_error(answer)
            error.add_note(f"This was raised as {label} started.")
            raise error

    async def _run_on_start(self, on_start: Callable[[Worker], object]) -> None:
        await self._connect(self._first)
        try:
            if inspect.isawaitable(result := on_start(self._first)):
                await result
        except asyncio.CancelledError as error:
            raise RuntimeError("on_start awaited something that was cancelled") from error
        finally:
            # Whatever `on_start` makes of this task's own cancellation, that goes on.
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise asyncio.CancelledError
        if self._first._gone is not None:
            raise PeerLost(f"{self.worker._label} was lost or closed during on_start", False)

    async def _connect(self, handle: Worker) -> None:
        if handle._address_or_error is None:
            handle._resolve(self.address)
            if not handle._closed:
                with self.child.killed_if_stopped(self._limits.heartbeat_timeout):
                    await handle._connect()
            self._watch(handle)

    def take_over(self, peer: DeferredPeer) -> None:
        """Serve the calls that have been waiting in `peer`."""
        self.peers.append(peer)
        peer._resolve(self.address)
        self._watch(peer)

    def give_way_to(self, other: "WorkerProcess") -> None:
        """If this one will never be admitted, the calls that wait for it go to `other`."""
        if self.worker._address_or_error is None and self.worker.load and other.ready:
            self.child.kill()
            other.take_over(self.peers.pop(0))
            self._shared.changed()

    # Stuck calls

    @property
    def stuck_since(self) -> float:
        return min((suspicion.since for suspicion in self._suspicions), default=inf)

    def _watch(self, peer: DeferredPeer) -> None:
        self._suspicions += [Suspicion(caller, self._suspected) for caller in peer._callers]

    def _suspected(self, _: Suspicion) -> None:
        if self.stuck_since == inf and self._stall is not None:
            self._stall.cancel()
            self._stall = None
        elif self.stuck_since < inf and self._stall is None:
            seconds = min(self._limits.stuck_timeout, 1e9)
            self._stall = StallTimer(seconds, self._give_up, self._is_held_in_vain)
        self._shared.changed()

    def _is_held_in_vain(self) -> bool:
        """Whether its loop has been silent since the last look, for no call that is wanted."""
        before, self._answers = self._answers, sum(each.answers for each in self._suspicions)
        if self._answers != before:
            return False
        channel, expired, when = self._holder
        if monotonic() - when > _NEWS:  # No handler holds the loop, or one holds the GIL too.
            return not any(each.has_earlier_calls() for each in self._suspicions)
        return expired or any(channel in each.given_up for each in self._suspicions)

    def _give_up(self) -> None:
        seconds = self._limits.stuck_timeout
        self.abort(f"its loop was held for {seconds:g} s after the caller went (stuck_timeout)")

    # Ending

    def retire(self) -> "asyncio.Task[None]":
        """Let it finish all that it has, however long that takes, and then end it."""
        self.retired = True
        return self.end()

    def end(self) -> "asyncio.Task[None]":
        """End a worker that is lost, retired or never admitted. The task is done once it's gone."""
        if self._ending is None:
            self._ending = self._shared.start_task(self._end(self._calls_in_pool()))
        return self._ending

    def _calls_in_pool(self) -> Callable[[], bool]:
        """Tells whether any call that is now in flight still is. It may hold this one's handle."""
        peers = [peer for process in self._shared.processes for peer in process.peers]
        marks = [(caller.pending, caller._channel) for peer in peers for caller in peer._callers]
        return lambda: any(
            channel <= last and type(call) is Call
            for pending, last in marks
            for channel, call in pending.items()
        )

    async def _end(self, earlier_calls: Callable[[], bool]) -> None:
        label, patience = self.worker._label, self._limits.close_timeout
        if self.admitted and self.retired:
            await _at_most(patience, self._while(earlier_calls))
            await self._while(self._has_calls)
            self.channel.send("retire")
            await self._while(lambda: not self._idle or self._has_calls())
        planned = self.admitted and self.retired and not self.lost.is_set()
        if planned:
            await self.drain(patience)
        elif self.admitted:
            # One that was told to stop, or has faulted, still answers the calls that it runs.
            await _at_most(patience, self._until_disconnected())
        has_answered = self._answer.done() and not self._answer.cancelled()
        await self.stop(patience if planned else _EXIT_GRACE if has_answered else 0)
        if self.admitted and not planned:
            cause = self.worker._gone and (self.worker._gone.__cause__ or self.worker._gone)
            outcome = "" if self.retired else ", and is being replaced"
            _log.warning("%s %s%s: %s", label, self.child.exit_reason, outcome, cause)
        self.abort(f"{label} {self.child.exit_reason}")
        del self._shared.processes[self]

    async def _until_disconnected(self) -> None:
        for peer in self.peers:
            await peer.wait_lost()

    def _has_calls(self) -> bool:
        return any(peer.load for peer in self.peers)

    async def _while(self, condition: Callable[[], bool]) -> None:
        while condition() and not self.lost.is_set():
            await asyncio.sleep(_POLL)

    async def drain(self, timeout: float) -> None:
        await asyncio.gather(*(peer.aclose(timeout) for peer in self.peers))

    async def stop(self, grace: float) -> None:
        """Ask the worker to exit, and kill it after `grace` seconds."""
        self.channel.hang_up()
        await self.child.end(grace)

    def abort(self, reason: str) -> None:
        for peer in self.peers:
            peer._abort(reason)
        self.child.kill()


async def _at_most(seconds: float, wait: Coroutine[Any, Any, None]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(min(seconds, 1e9)):
            await wait
