"""What the ranks of one `join` tell each other through torch's store.

The store has no authentication, so it holds only addresses and counts, and never a pickle. Its
calls block and can't be cancelled, so none is made on the loop, and none waits for a key.
"""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import cache, partial
from ipaddress import ip_address
from typing import Any, NamedTuple, Self, TypeVar

import anyio
import msgspec
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from aiotensor._futures.future import Future
from aiotensor._futures.interop import settle
from aiotensor._futures.timeouts import StallTimer
from aiotensor._futures.work import on_own_thread
from aiotensor._state import capture

T = TypeVar("T")

_LONGEST_PAUSE = 0.25
"""Seconds. A choice: a rank that waits for long asks the store only four times a second."""


class RankAddress(NamedTuple):
    """Where a rank listens: at `local` for the ranks of its host, and at `remote` for the rest."""

    host: str
    local: str
    remote: str | None


def off_loop(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
    """Make a call that may wait for an unreachable store. A cancelled one runs on unheeded."""
    future: Future[T] = Future()
    on_own_thread(partial(capture().call, settle, future, partial(fn, *args, **kwargs)))
    return future


async def answered_within(seconds: float, question: Awaitable[T]) -> T:
    """`wait_for`, counted in steps: however long this loop is held, the store loses only one."""
    with anyio.CancelScope() as scope:
        timer = StallTimer(seconds, scope.cancel)
        try:
            return await question
        finally:
            timer.cancel()
    raise TimeoutError(f"the store did not answer in {seconds:g} s")


def pauses() -> Callable[[], float]:
    """Growing pauses between looks at the store, whose own waits can't be cancelled."""
    steps = (0.002 * 1.5**n for n in range(12))  # From 2 ms to just under the longest.
    return lambda: next(steps, _LONGEST_PAUSE)


def this_host() -> str:
    """Equal for the ranks that share Unix sockets and memory."""
    return os.environ.get("GROUP_RANK") or socket.gethostname()


def own_interface() -> tuple[str, str]:
    """The host to listen on, and the name by which the other hosts reach it."""
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    found = socket.getaddrinfo(master, 9, type=socket.SOCK_DGRAM)  # Any port will do.
    family, kind, _, _, target = min(found, key=lambda each: each[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # This sends nothing: it only picks the route.
        own = str(probe.getsockname()[0])
    if ip_address(own).is_loopback and master.lower() not in ("localhost", target[0]):
        return "0.0.0.0", master  # Debian maps a host's own name to loopback.
    own = f"[{own}]" if ":" in own else own
    return own, own


class JobStore:
    """The store, under keys that no earlier attempt and no other `join` has used."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store, self.rank, self.size = store, rank, size

    @classmethod
    async def open(cls, timeout: timedelta | None) -> Self:
        """Find the store, and meet every other rank there."""
        world: Any = dist.group.WORLD
        if world is not None and (shared := world.get_group_store()) is not None:
            store, rank, size = await off_loop(shared.clone), dist.get_rank(), dist.get_world_size()
        else:
            store, rank, size = await off_loop(_launcher_store, timeout)
        store = PrefixStore("aiotensor", store)
        return cls(PrefixStore(await _agree_on_prefix(store, rank, size), store), rank, size)

    def group_store(self) -> Any:
        """A store for a process group. NCCL blocks on it, so it has a connection of its own."""
        return PrefixStore("group", self.store.clone())

    async def publish(self, entry: RankAddress) -> None:
        await off_loop(self.store.set, f"rank/{self.rank}", msgspec.json.encode(entry))

    async def entry(self, rank: int) -> RankAddress:
        """Where `rank` listens, once it does."""
        return msgspec.json.decode(await _value(self.store, f"rank/{rank}"), type=RankAddress)

    async def all_ready(self) -> None:
        """Return once every rank has called this."""
        if await off_loop(self.store.add, "ready", 1) == self.size:
            await off_loop(self.store.set, "all ready", "")
        else:
            await _value(self.store, "all ready")

    async def mark_gone(self, rank: int) -> None:
        """Record that `rank` has left or died. Any rank may, any number of times."""

        def mark_gone() -> None:
            if self.store.add(f"gone/{rank}", 1) == 1:
                self.store.add("gone", 1)

        await off_loop(mark_gone)

    async def all_gone(self) -> bool:
        return bool(await off_loop(self.store.add, "gone", 0) >= self.size)


@cache
def _launcher_store(timeout: timedelta | None) -> tuple[Any, int, int]:
    """Kept for good: without torchrun this is the server on rank 0, which the others still need."""
    options: dict[str, Any] = {} if timeout is None else {"timeout": timeout}
    found: tuple[Any, int, int] = next(rendezvous("env://", **options))
    return found


async def _value(store: Any, key: str) -> bytes:
    pause = pauses()
    while not await off_loop(store.check, [key]):
        await asyncio.sleep(pause())
    return bytes(await off_loop(store.get, key))


async def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, and hosts don't count restarts alike.

    So each rank draws a ticket, which is new for certain, and rank 0 answers each with its own.
    """
    ticket = await off_loop(store.add, "tickets", 1)
    if rank:
        prefix = (await _value(store, f"answer/{ticket}")).decode()
        await off_loop(store.add, f"{prefix}/answered", 1)
        return prefix
    prefix, answered, pause = str(ticket), max(ticket - size, 0), pauses()
    while await off_loop(store.add, f"{prefix}/answered", 0) < size - 1:
        latest = await off_loop(store.add, "tickets", 0)
        for each in range(answered + 1, latest + 1):
            await off_loop(store.set, f"answer/{each}", prefix)
        if latest == answered:
            await asyncio.sleep(pause())
        answered = latest
    return prefix
