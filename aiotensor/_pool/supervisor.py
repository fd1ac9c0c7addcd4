"""Keeping one index of a pool filled with a live worker.

A worker may die, be stopped or lose its device at any time. Its replacement's process starts at
once, so `pool[i]` has a handle whose calls wait for it. But `init` runs only after the old
process has gone, since two models may not fit on the device.
"""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

import anyio

from aiotensor._codec import Codec
from aiotensor._errors import PeerLost
from aiotensor._pool.handle import DeferredPeer, Gate, Identity, PoolConfig, Worker
from aiotensor._pool.process import Environment, GuardedProcess, receive, send
from aiotensor._pool.worker import WorkerSpec
from aiotensor._rpc.peer import Device
from aiotensor._transport.address import private_address

PAUSES = (0.0, 0.25, 0.5, 1.0, 2.0)
"""Seconds before each attempt to start a replacement, doubling. After the last, it is given up."""
_EXIT_GRACE = 2.0
"""Seconds for a worker that has lost its connection to run its exit handlers."""

_log = logging.getLogger("aiotensor")


class WorkerProcess:
    """One worker, from its start to its end: the process, and the handles that call it."""

    def __init__(
        self, index: int, environment: Environment, config: PoolConfig, reply_device: Device
    ) -> None:
        self.child = child = GuardedProcess(index, environment)
        address = private_address(child.cleanup)
        if address.socket_name == address.path:  # A worker that is killed leaves its file.
            child.cleanup.callback(Path(address.path).unlink, missing_ok=True)
        self.address = str(address)
        self.was_ready = False
        identity = Identity(index, child.pid, self.address, config)
        self.worker = Worker(identity, Gate(child.cleanup), reply_device)
        self.peers: list[DeferredPeer] = [self.worker]
        """The handle, then a peer for the calls that waited for any worker to be ready."""
        self.lost = asyncio.Event()

    async def start(self, spec: WorkerSpec, device: int | None) -> None:
        """Return once `init` has run and the connection is up, or raise why not."""
        child, worker = self.child, self.worker
        with child.killed_if_stopped(spec.config.limits.heartbeat_timeout):
            try:
                spec.inherited.count_start(worker.index)
                await send(child.control, (spec, device, self.address))
                answer = await receive(child.control)
            except ConnectionError:
                await child.end(_EXIT_GRACE)
                message = f"{worker._label} {child.exit_reason} before it was ready"
                raise PeerLost(message, maybe_ran=False) from None
            if answer is not None:
                error = Codec(trusted=True).decode_error(answer)
                error.add_note(f"This was raised as {worker._label} started.")
                raise error
            self.was_ready = True
            worker._resolve(self.address)
            if not worker._closed:
                await worker._connect()

    async def drain(self, timeout: float) -> None:
        await asyncio.gather(*(peer.aclose(timeout) for peer in self.peers))

    def abort(self, reason: str) -> None:
        for peer in self.peers:
            peer._abort(reason)
        self.child.kill()


class Supervisor:
    """Starts a worker, and another whenever that one is lost."""

    def __init__(
        self,
        index: int,
        device: int | None,
        environment: Environment,
        spec: WorkerSpec,
        reply_device: Device,
        changed: Callable[[], None],
    ) -> None:
        self._launch = partial(WorkerProcess, index, environment, spec.config, reply_device)
        self._spec = spec
        self._device = device
        self._changed = changed
        self.processes = [self._launch()]
        """Those that may still be running. The last is the current one."""
        self.ready = False
        self.restarts = 0
        self.failure: Exception | None = None
        """Why no worker is started any more."""
        self.closing = False

    async def start(self) -> None:
        process = self.processes[-1]
        process.worker._on_loss = partial(self._lost, process)
        await process.start(self._spec, self._device)
        self.ready = not process.lost.is_set()
        self._changed()

    def _lost(self, process: WorkerProcess) -> None:
        process.lost.set()
        if process is self.processes[-1]:
            self.ready = False
            self._changed()

    async def run(self) -> None:
        """After `start`: return once replacing is given up, or nothing more is to be started."""
        while self.failure is None:
            await self.processes[-1].lost.wait()
            if self.closing:
                return
            await self._replace()

    async def _replace(self) -> None:
        label = self.processes[-1].worker._label
        for pause in PAUSES:
            try:
                # It imports torch while the old one ends, and is told what to run only after:
                # two at once may not fit on the device.
                self.processes.append(self._launch())
                await self._reap(self.processes[:-1])
                await asyncio.sleep(pause)
                await self.start()
            except Exception as error:
                failure = error
                lost = PeerLost(f"the replacement for {label} failed to start: {error!r}", False)
                lost.__cause__ = error
                self.processes[-1].worker._resolve(lost)
                if self.closing:
                    break
                _log.warning("%s", lost)
                if isinstance(error, OSError) and not isinstance(error, PeerLost):
                    await asyncio.sleep(pause)  # There may have been no process to pause for.
            else:
                self.restarts += 1
                return
        else:
            _log.error("%s is not replaced after %d tries", label, len(PAUSES), exc_info=failure)
        self.failure = failure
        self._changed()
        await self.processes[-1].child.end(_EXIT_GRACE)

    async def _reap(self, processes: list[WorkerProcess]) -> None:
        """End lost workers, once they have answered the calls that they still can."""
        for process in processes:
            if process.was_ready:
                # One that was told to stop, or has faulted, still answers the calls that it runs.
                with anyio.move_on_after(self._spec.config.limits.close_timeout):
                    for peer in process.peers:
                        await peer.wait_lost()
            await process.child.end(_EXIT_GRACE)
            if process.was_ready:
                cause = process.worker._gone and process.worker._gone.__cause__
                text = "%s %s, and is being replaced: %s"
                _log.warning(text, process.worker._label, process.child.exit_reason, cause)
            process.abort(f"{process.worker._label} {process.child.exit_reason}")
            self.processes.remove(process)
