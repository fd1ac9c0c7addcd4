"""`Worker`: a handle on one worker, in its parent or in a process that it was sent to.

A handle exists before its worker listens, and may be sent on at once. So its calls wait: in the
parent on an event, and elsewhere on a socket of the parent's (`Gate`). A handle names one process
and never reconnects, since a replacement has none of that process's state.

Any process of the host can reach a worker by its identity, so that is its place in a message, and
the place of the remote objects that live in it.
"""

import asyncio
import functools
import os
import pickle
import socket
from collections.abc import Callable, Sized
from contextlib import suppress
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple
from weakref import WeakValueDictionary

from aiotensor._errors import CodecError, PeerLost
from aiotensor._pool.parent import Gate, ParentServer, wait_at
from aiotensor._pool.pickling import Reducer
from aiotensor._pool.process import INDEX_VARIABLE
from aiotensor._rpc import Caller, Opening, Peer, Server, Service, Target, serve
from aiotensor._rpc.peer import Device
from aiotensor._rpc.realm import Realm
from aiotensor._transport import Address, Limits

__all__ = ["DeferredPeer", "Gate", "Identity", "PoolConfig", "Worker", "Workers", "services"]

_PARENT = -1
"""The index in the identity of a process that serves its shared objects, and is no worker."""
_NEVER = 1e9
"""Seconds, for a timeout that is never to expire: about 30 years."""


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
        self._codec.reducer = Reducer(self._codec, parent=parent)
        self._codec.realm = Workers.of(config, device)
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

    def _process(self, caller: Caller) -> Target:
        return _handles.get(_key(self._address_or_error), self)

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

    It may be an argument or a result of a call to another worker, which then reaches it directly.
    """

    _on_loss: Callable[[], None] | None = None

    def __init__(
        self, identity: Identity, gate: Gate | Address | None, device: Device = None
    ) -> None:
        """`gate` is the `Gate` in the parent, and elsewhere its address until the worker is up."""
        self.index, self.pid, address, config = self._identity = identity
        parent = isinstance(gate, Gate) or INDEX_VARIABLE not in os.environ
        role = "the parent" if self.index == _PARENT else f"worker {self.index}"
        super().__init__(f"{role} (pid {self.pid})", config, device, parent)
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
            await wait_at(self._gate)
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
        if self.index == _PARENT:
            advice = "it serves the objects that it has shared until its pool is closed"
        error = PeerLost(f"{self._label} is gone; {advice}")
        error.__cause__ = caller._refusal
        self._lose(error)

    def _lose(self, error: PeerLost) -> None:
        if self._gone is None:
            self._gone = error
            if self._on_loss is not None:
                self._on_loss()
                del self._on_loss

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Worker):
            return NotImplemented
        return self._identity.address == other._identity.address

    def __hash__(self) -> int:
        return hash(self._identity.address)

    def __reduce__(self) -> tuple[Any, ...]:
        gate = self._gate.address if isinstance(self._gate, Gate) else self._gate
        return _Place(self._identity, gate).__reduce__()

    def __repr__(self) -> str:
        return f"<{self._label}{' (gone)' if self._gone else ''}>"


# A handle that arrives with every call must not open a connection for each.
_handles: WeakValueDictionary[object, Worker] = WeakValueDictionary()


def _key(name: object) -> object:
    return os.getpid(), id(asyncio._get_running_loop()), name


@functools.cache
def _this_host() -> str:
    """Equal for the processes that can reach each other's private sockets."""
    with suppress(OSError):
        return socket.gethostname() + os.readlink("/proc/self/ns/net")
    return socket.gethostname()


def _arrive(identity: Identity, gate: Address | None, host: str) -> Worker:
    if host != _this_host():
        raise CodecError(
            "a pool's worker can't be reached from another host: send a handle on an object in "
            "it, or serve the pool"
        )
    worker = _handles.get(_key(identity.address))
    if worker is None or worker._gone is not None:
        worker = Worker(identity, gate)
        worker._resolve(identity.address)
    return worker


class Workers(Realm):
    """The host's workers and their parents, as one pool's connections see them."""

    _known: ClassVar[WeakValueDictionary[object, "Workers"]] = WeakValueDictionary()
    _own: tuple[object, bytes] | None = None
    """In a worker that serves: its loop's key, and its place."""

    @classmethod
    def of(cls, config: PoolConfig, device: Device = None) -> "Workers | None":
        """The running loop's. `device` is where tensors arrive in the parent."""
        if (loop := asyncio._get_running_loop()) is None:
            return None
        workers = cls._known.setdefault(_key(config.key), cls(loop, config))
        if device is not None:
            workers._device = device
        return workers

    def __init__(self, loop: asyncio.AbstractEventLoop, config: PoolConfig) -> None:
        super().__init__(loop)
        self._config = config
        self._device: Device = None
        self._server: ParentServer | None = None
        self._place = self._own[1] if self._own and self._own[0] == _key(None) else b""

    @classmethod
    def serve_as_worker(cls, server: Server, config: PoolConfig) -> None:
        """This process is a worker, and the objects that it shares are found at `server`."""
        identity = Identity(int(os.environ[INDEX_VARIABLE]), os.getpid(), server.address, config)
        cls._own = _key(None), pickle.dumps(_Place(identity, None))
        server._codec.realm = workers = cls.of(config)
        assert workers is not None
        workers._place = cls._own[1]

    @classmethod
    def close(cls, config: PoolConfig) -> None:
        """The pool has ended."""
        if (workers := cls._known.pop(_key(config.key), None)) is not None:
            workers.kept.clear()
            if workers._server is not None:
                workers._server.close()

    def here(self) -> bytes:
        if not self._place:
            self._server = server = ParentServer(self._serve, self._admit)
            # A parent that is suspended has not died. If it does die, so do its workers.
            limits = replace(self._config.limits, heartbeat_timeout=_NEVER)
            config = self._config._replace(limits=limits)
            identity = Identity(_PARENT, os.getpid(), server.address, config)
            self._place = pickle.dumps(_Place(identity, server.gate.address))
        return self._place

    def _serve(self, address: str) -> Opening[Server]:
        limits = self._config.limits
        return serve(Service(), address, trusted=True, device=self._device, limits=limits)

    def _admit(self, server: Server) -> None:
        server._codec.reducer = Reducer(server._codec, parent=INDEX_VARIABLE not in os.environ)
        server._codec.realm = self

    def place_of(self, target: Target) -> bytes | None:
        return pickle.dumps(target) if isinstance(target, Worker) else None

    def target_at(self, place: bytes) -> Worker:
        worker: Worker = pickle.loads(place)  # Only trusted connections belong to this realm.
        return worker


class _Place(NamedTuple):
    """Unpickles as a `Worker`, and takes no connection to make."""

    identity: Identity
    gate: Address | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.identity, self.gate, _this_host())
