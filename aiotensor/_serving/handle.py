"""A handle on one worker, in its parent or in a process that it was sent to."""

import asyncio
import os
from collections.abc import Callable, Sized
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from aiotensor._errors import CodecError, PeerLost
from aiotensor._rpc import Caller, Peer, Service
from aiotensor._serving.process import INDEX_VARIABLE
from aiotensor._serving.script import Reducer
from aiotensor._transport import Limits


class Family(NamedTuple):
    """What the workers of one pool have in common."""

    key: str
    limits: Limits


services: WeakValueDictionary[str, Service] = WeakValueDictionary()
"""By family, for the pools that this process has spawned or works in."""


class Deferred(Peer):
    """A trusted peer for one worker. Calls wait until its address is known."""

    def __init__(self, label: str, family: Family, *, parent: bool = True) -> None:
        super().__init__(
            self._locate,
            trusted=True,
            limits=family.limits,
            reconnect=False,
            service=services.get(family.key, Service()),
            label=label,
        )
        codec = self._names.codec
        codec.reducer = Reducer(codec, parent=parent)
        self._outcome: str | PeerLost | None = None
        self._known = asyncio.Event()

    def _resolve(self, outcome: str | PeerLost) -> None:
        """Give the address, or the error for the calls that wait. The first outcome stands."""
        if self._outcome is None:
            self._outcome = outcome
            self._known.set()

    async def _locate(self) -> str:
        await self._known.wait()
        if not isinstance(self._outcome, str):
            raise self._outcome  # type: ignore[misc]
        return self._outcome

    @property
    def _pending(self) -> Sized:
        """The calls in flight, as they change. There is only ever one connection."""
        return next((caller.pending for caller in self._callers), ())

    def _abort(self, reason: str) -> None:
        self._resolve(PeerLost(reason, maybe_ran=False))
        for caller in list(self._callers):
            caller.abort(reason)


class Worker(Deferred):
    """One process of a pool: `pool[i]`. Once that process is gone, calls raise `PeerLost`.

    It may be passed in a call to another worker, which then reaches this one directly.
    """

    _on_loss: Callable[[], None] | None = None

    def __init__(self, index: int, pid: int, family: Family, *, parent: bool = True) -> None:
        super().__init__(f"worker {index} (pid {pid})", family, parent=parent)
        self.index = index
        self.pid = pid
        self._family = family
        self._gone: PeerLost | None = None

    def _resolve(self, outcome: str | PeerLost) -> None:
        super()._resolve(outcome)
        if isinstance(outcome, str):
            _handles[_place(outcome)] = self
        else:
            self._lose(outcome)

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
        if not isinstance(self._outcome, str):
            raise CodecError(f"{self._label} is not ready: await its ping() before sending it")
        return _arrive, (self._outcome, self.index, self.pid, self._family)

    def __repr__(self) -> str:
        return f"<{self._label}{' (gone)' if self._gone else ''}>"


# A handle that arrives with every call must not open a connection for each.
_handles: WeakValueDictionary[object, Worker] = WeakValueDictionary()


def _place(address: str) -> object:
    return os.getpid(), id(asyncio._get_running_loop()), address


def _arrive(address: str, index: int, pid: int, family: Family) -> Worker:
    worker = _handles.get(_place(address))
    if worker is None or worker._gone is not None:
        worker = Worker(index, pid, family, parent=INDEX_VARIABLE not in os.environ)
        worker._resolve(address)
    return worker
