"""`Worker`: a handle on one worker, in its parent or in a process that it was sent to.

A handle exists before its worker listens, and may be sent on at once. So its calls wait: in the
parent on an event, and elsewhere on a socket of the parent's (`Gate`). A handle names one process
and never reconnects, since a replacement has none of that process's state.
"""

import asyncio
import os
import socket
from collections.abc import Callable, Sized
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from aiotensor._errors import PeerLost
from aiotensor._pool.pickling import Reducer
from aiotensor._pool.process import INDEX_VARIABLE
from aiotensor._rpc import Caller, Peer, Service
from aiotensor._rpc.peer import Device
from aiotensor._transport import Address, Limits
from aiotensor._transport.address import bind_unix, private_address
from aiotensor._transport.sockets import track


class PoolConfig(NamedTuple):
    """What the workers of one pool have in common."""

    key: str
    limits: Limits
    timeout: float


services: WeakValueDictionary[str, Service] = WeakValueDictionary()
"""By `PoolConfig.key`, for the pools that this process has spawned or works in."""


class Identity(NamedTuple):
    """What a handle is made from, in any process."""

    worker_index: int
    pid: int
    address: str
    config: PoolConfig


class Gate:
    """While a worker starts, other processes wait for it in this socket's backlog.

    Nothing is ever accepted. Closing the gate, or dying, hangs up on them all.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        own = cleanup.enter_context(ExitStack())
        self.address = private_address(own)
        sock = own.enter_context(track(socket.socket(socket.AF_UNIX)))
        bind_unix(sock, self.address, own)
        sock.listen(4096)
        self.close = own.close


async def _wait_at(gate: Address) -> None:
    loop = asyncio.get_running_loop()
    with track(socket.socket(socket.AF_UNIX)) as sock, suppress(OSError):
        await loop.sock_connect(sock, gate.socket_name)
        await loop.sock_recv(sock, 1)


class DeferredPeer(Peer):
    """A trusted peer for one worker. Calls wait until its address is known."""

    def __init__(self, label: str, config: PoolConfig, device: Device, parent: bool = True) -> None:
        super().__init__(
            self._locate,
            trusted=True,
            device=device,
            timeout=config.timeout,
            limits=config.limits,
            reconnect=False,
            service=services.get(config.key, Service()),
            label=label,
        )
        codec = self._names.codec
        codec.reducer = Reducer(codec, parent=parent)
        self._address_or_error: str | PeerLost | None = None
        self._known = asyncio.Event()

    def _resolve(self, address: str | PeerLost) -> None:
        """Give the address, or the error for the calls that wait. Only the first call counts."""
        if self._address_or_error is None:
            self._address_or_error = address
            self._known.set()

    async def _locate(self) -> str:
        await self._known.wait()
        if not isinstance(self._address_or_error, str):
            raise self._address_or_error  # type: ignore[misc]
        return self._address_or_error

    async def _connect(self) -> None:
        """Unlike `open`, this is not bounded by the timeout for calls."""
        self._route()
        if tasks := self._dialling():
            await asyncio.wait(tasks)
        if self._endpoints[0].error is not None:
            raise self._failure()

    @property
    def _pending(self) -> Sized:
        """The calls in flight, as they change. There is only ever one connection."""
        return next((caller.pending for caller in self._callers), ())

    def _abort(self, reason: str) -> None:
        self._resolve(PeerLost(reason, maybe_ran=False))
        for caller in list(self._callers):
            caller.abort(reason)


class Worker(DeferredPeer):
    """One process of a pool: `pool[i]`. Once that process is gone, calls raise `PeerLost`.

    It may be passed in a call to another worker, which then reaches this one directly.
    """

    _on_loss: Callable[[], None] | None = None

    def __init__(
        self, identity: Identity, gate: Gate | Address | None, device: Device = None
    ) -> None:
        """`gate` is the `Gate` in the parent, and elsewhere its address until the worker is up."""
        self.index, self.pid, address, config = self._identity = identity
        parent = isinstance(gate, Gate) or INDEX_VARIABLE not in os.environ
        super().__init__(f"worker {self.index} (pid {self.pid})", config, device, parent)
        self._gate = gate
        self._gone: PeerLost | None = None
        _handles[_key(address)] = self

    def _resolve(self, address: str | PeerLost) -> None:
        super()._resolve(address)
        if isinstance(self._gate, Gate):
            self._gate.close()
            self._gate = None
        if not isinstance(address, str):
            self._lose(address)

    async def _locate(self) -> str:
        if isinstance(self._gate, Address):
            await _wait_at(self._gate)
            self._gate = None
        return await super()._locate()

    def _route(self) -> Caller:
        if self._only is not None:
            return self._only
        if self._gone is not None:
            raise PeerLost(str(self._gone), maybe_ran=False) from self._gone.__cause__
        return super()._route()

    def _retired(self, caller: Caller) -> None:
        super()._retired(caller)
        advice = f"while its pool is open, pool[{self.index}] is its replacement"
        error = PeerLost(f"{self._label} is gone; {advice}")
        error.__cause__ = caller._refusal
        self._lose(error)

    def _lose(self, error: PeerLost) -> None:
        if self._gone is None:
            self._gone = error
            if self._on_loss is not None:
                self._on_loss()
                del self._on_loss

    def __reduce__(self) -> tuple[Any, ...]:
        gate = self._gate
        return _arrive, (self._identity, gate.address if isinstance(gate, Gate) else gate)

    def __repr__(self) -> str:
        return f"<{self._label}{' (gone)' if self._gone else ''}>"


# A handle that arrives with every call must not open a connection for each.
_handles: WeakValueDictionary[object, Worker] = WeakValueDictionary()


def _key(address: str) -> object:
    return os.getpid(), id(asyncio._get_running_loop()), address


def _arrive(identity: Identity, gate: Address | None) -> Worker:
    worker = _handles.get(_key(identity.address))
    if worker is None or worker._gone is not None:
        worker = Worker(identity, gate)
        worker._resolve(identity.address)
    return worker
