"""Keeping one place in a pool filled."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from aiotensor._codec import Codec
from aiotensor._errors import PeerLost
from aiotensor._pool.handle import Deferred, Gate, Identity, PoolConfig, Worker
from aiotensor._pool.process import Environment, Process
from aiotensor._pool.recipe import WorkerSpec, receive, send
from aiotensor._rpc.peer import Device
from aiotensor._transport.address import private_address

PAUSES = (0.0, 0.25, 0.5, 1.0, 2.0)
"""Before each attempt to start a replacement. If the last one fails too, the place stays empty."""
_EXIT_GRACE = 2.0
"""For a worker that has lost its link to run its exit handlers."""

_log = logging.getLogger("aiotensor")


class WorkerProcess:
    """One process, from its start to its end."""

    def __init__(
        self, index: int, surroundings: Environment, family: PoolConfig, landing: Device
    ) -> None:
        self.process = process = Process(index, surroundings)
        address = private_address(process.cleanup)
        if address.socket_name == address.path:  # A worker that is killed leaves its file.
            process.cleanup.callback(Path(address.path).unlink, missing_ok=True)
        self.address = str(address)
        self.was_ready = False
        identity = Identity(index, process.pid, self.address, family)
        self.worker = Worker(identity, Gate(process.cleanup), landing)
        self.peers: list[Deferred] = [self.worker]
        """The handle, then a peer for the calls that waited for any worker to be ready."""
        self.lost = asyncio.Event()

    async def start(self, recipe: WorkerSpec, device: int | None) -> None:
        """Return once `init` has run and the link is up, or raise why not."""
        process, worker = self.process, self.worker
        with process.killed_if_stopped(recipe.family.limits.heartbeat_timeout):
            try:
                await send(process.control, (recipe, device, self.address))
                answer = await receive(process.control)
            except ConnectionError:
                await process.end(_EXIT_GRACE)
                message = f"{worker._label} {process.fate} before it was ready"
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
        self.process.kill()


class Supervisor:
    """Starts a worker, and another whenever that one is lost."""

    def __init__(
        self,
        index: int,
        device: int | None,
        surroundings: Environment,
        recipe: WorkerSpec,
        landing: Device,
        changed: Callable[[], None],
    ) -> None:
        self._launch = partial(WorkerProcess, index, surroundings, recipe.family, landing)
        self._recipe = recipe
        self._device = device
        self._changed = changed
        self.lives = [self._launch()]
        """Those whose processes may exist. The last is the current one."""
        self.ready = False
        self.restarts = 0
        self.failure: Exception | None = None
        """Why the place is empty for good."""
        self.closing = False

    async def start(self) -> None:
        life = self.lives[-1]
        life.worker._on_loss = partial(self._lost, life)
        await life.start(self._recipe, self._device)
        self.ready = not life.lost.is_set()
        self._changed()

    def _lost(self, life: WorkerProcess) -> None:
        life.lost.set()
        if life is self.lives[-1]:
            self.ready = False
            self._changed()

    async def run(self) -> None:
        """After `start`: return once the place is given up, or nothing more is to be started."""
        while self.failure is None:
            await self.lives[-1].lost.wait()
            if self.closing:
                return
            await self._replace()

    async def _replace(self) -> None:
        label = self.lives[-1].worker._label
        for pause in PAUSES:
            try:
                # It imports torch while the old one ends, and is told what to run only after:
                # two at once may not fit on the device.
                self.lives.append(self._launch())
                await self._bury(self.lives[:-1])
                await asyncio.sleep(pause)
                await self.start()
            except Exception as error:
                failure = error
                lost = PeerLost(f"the replacement for {label} failed to start: {error!r}", False)
                lost.__cause__ = error
                self.lives[-1].worker._resolve(lost)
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
        await self.lives[-1].process.end(_EXIT_GRACE)

    async def _bury(self, lives: list[WorkerProcess]) -> None:
        for life in lives:
            if life.was_ready:
                # One that was told to stop, or has faulted, still answers the calls that it runs.
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._recipe.family.limits.close_timeout):
                        for peer in life.peers:
                            await peer.wait_lost()
            await life.process.end(_EXIT_GRACE)
            if life.was_ready:
                cause = life.worker._gone and life.worker._gone.__cause__
                text = "%s %s, and is being replaced: %s"
                _log.warning(text, life.worker._label, life.process.fate, cause)
            life.abort(f"{life.worker._label} {life.process.fate}")
            self.lives.remove(life)
