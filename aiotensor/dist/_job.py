"""`join`: one rank of a torchrun job, serving and calling the others.

A rank that has finished may still be called, and a rank that has died can't say so. So a rank
serves until the store counts every rank as gone, and keeps a connection to the next live one, whose
death it reports. A rank that fails closes at once: the others may be waiting in a collective.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from functools import partial
from math import inf
from ssl import SSLContext
from typing import Any, Self, TypeAlias

import anyio
import torch.distributed as dist

from aiotensor import _device
from aiotensor._codec.own_code import in_job
from aiotensor._errors import AiotensorError, AuthError, DeadlineExceeded, PeerLost
from aiotensor._futures.entry import running_loop
from aiotensor._rpc import Opening, Peer, Server, Service, ranks_from, serve
from aiotensor._rpc.peer import Device
from aiotensor._state import capture
from aiotensor._transport import Address, Limits
from aiotensor.dist._ordering import queue_of
from aiotensor.dist._ranks import Rank, Ranks
from aiotensor.dist._store import (
    JobStore,
    RankAddress,
    answered_within,
    off_loop,
    own_interface,
    pauses,
    this_host,
)

Tls: TypeAlias = SSLContext | tuple[SSLContext, SSLContext] | bool | None

_log = logging.getLogger("aiotensor")
_LAUNCHED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Job:
    """This process's place in a job. `join` makes one; `job[rank]` is the peer for a rank."""

    rank: int
    size: int
    _store: JobStore

    def __init__(
        self,
        service: Service,
        secret: str | bytes | None,
        ssl: Tls,
        device: Device,
        timeout: float | None,
        limits: Limits,
    ) -> None:
        if not isinstance(service, Service):
            raise TypeError(f"join takes an aiotensor.Service, not a {type(service).__name__}")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._service, self._limits = service, limits
        self._timeout = None if timeout == inf else timeout
        self._secret = os.environ.get("AIOTENSOR_SECRET") if secret is None else secret
        self._server_ssl, self._client_ssl = ssl if isinstance(ssl, tuple) else (ssl, ssl)
        self._common: dict[str, Any] = {
            "secret": self._secret,
            "trusted": True,
            "device": device,
            "limits": limits,
        }
        self._servers: list[Server] = []
        self._peers: dict[int, Peer] = {}
        self._addresses: dict[int, str] = {}
        self._exit = AsyncExitStack()
        self._watched: Peer | None = None
        self._owns_group = False
        self._graceful = False
        self._closed = False

    def __getitem__(self, rank: int) -> Peer:
        peer = self._peers.get(rank)
        if peer is None:
            if rank not in range(self.size):
                raise IndexError(f"there is no rank {rank!r} in a job of {self.size}")
            if self._closed:
                raise PeerLost("this rank has left the job", maybe_ran=False)
            # A collective's thread may be here too.
            peer = self._peers.setdefault(rank, self._peer(rank, reconnect=True))
        return peer

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Peer]:
        return map(self.__getitem__, range(self.size))

    def __repr__(self) -> str:
        return f"<Job, rank {self.rank} of {self.size}{' (left)' if self._closed else ''}>"

    def _peer(self, rank: int, reconnect: bool) -> Peer:
        peer: Rank = self._state.call(
            Rank,
            partial(self._locate, rank),
            ssl=self._client_ssl,
            timeout=self._timeout,
            reconnect=reconnect,
            service=self._service,
            label=f"rank {rank}",
            **self._common,
        )
        peer.rank, peer._codec.reducer, peer._codec.realm = rank, in_job, self._realm
        return peer

    async def _locate(self, rank: int) -> str:
        if rank not in self._addresses:
            try:
                entry = await self._store.entry(rank)
            except RuntimeError as error:
                raise PeerLost(f"can't look up rank {rank}: the store is gone", False) from error
            address = entry.local if entry.host == this_host() else entry.remote
            if address is None:
                raise _needs_secret()
            self._addresses[rank] = address
        return self._addresses[rank]

    # Joining

    async def _open(self) -> Self:
        running_loop("join")
        try:
            async with asyncio.timeout(self._timeout) as scope:
                await self._enter()
        except BaseException:
            await self._close()
            if scope.expired():
                raise DeadlineExceeded(f"not every rank joined in {self._timeout} s") from None
            raise
        return self

    async def _enter(self) -> None:
        starts_group = not dist.is_initialized()
        if starts_group and not all(map(os.environ.get, _LAUNCHED)):
            raise RuntimeError(
                "this process is in no job: start it with `torchrun --nproc-per-node N script.py`, "
                "or call torch.distributed.init_process_group before aiotensor.join"
            )
        self._exit.enter_context(ranks_from(self.__getitem__))
        self._realm = Ranks(lambda: self.rank, self.__getitem__)
        self._exit.enter_context(self._realm)
        if starts_group:
            _choose_device()
        self._state = capture()
        self._exit.push_async_callback(self._disconnect)
        entry = await self._listen()
        timeout = None if self._timeout is None else timedelta(seconds=self._timeout)
        store = self._store = await JobStore.open(timeout)
        self.rank, self.size = store.rank, store.size
        if starts_group:
            await off_loop(_start_group, store, timeout)
        self._owns_group = starts_group
        await store.publish(entry)
        # Made now, while the other end's loop is sure to answer: later it may be held for long.
        self._watched = self._peer((self.rank + 1) % self.size, reconnect=False)
        await self._watched.open()
        await store.all_ready()

    async def _listen(self) -> RankAddress:
        here, everyone = os.environ.get("LOCAL_WORLD_SIZE"), os.environ.get("WORLD_SIZE")
        has_secret = bool(self._secret and self._secret.strip())
        # Another launcher doesn't say, so go by whether the caller has provided for several.
        provided = has_secret and self._server_ssl is not None
        several_hosts = here != everyone if here and everyone else provided
        if several_hosts and not has_secret:
            raise _needs_secret()
        local = await self._serve()
        if not several_hosts:
            return RankAddress(this_host(), local.address, None)
        interface, name = await off_loop(own_interface)
        remote = await self._serve(f"tcp://{interface}:0", ssl=self._server_ssl)
        return RankAddress(
            this_host(), local.address, f"tcp://{name}:{Address.parse(remote.address).port}"
        )

    async def _serve(self, address: str | None = None, **options: Any) -> Server:
        self._servers.append(
            server := await serve(self._service, address, **options, **self._common)
        )
        server._codec.reducer, server._codec.realm = in_job, self._realm
        return server

    # Leaving

    async def aclose(self) -> None:
        """Serve until every rank has left or died, then close. Cancelling this closes at once."""
        if self._closed:
            return
        try:
            with anyio.move_on_after(self._limits.close_timeout):
                pause = pauses()
                while any(peer.load for peer in self._peers.values()):
                    await asyncio.sleep(pause())
            try:
                await self._wait_for_the_others()
            except (RuntimeError, TimeoutError) as error:
                _log.info("rank %d leaves, as the job's store is gone: %r", self.rank, error)
            self._graceful = True
        finally:
            await self._close()

    async def _wait_for_the_others(self) -> None:
        """A rank that has left watches the next live one, so someone sees each death in time."""
        assert self._watched is not None
        ask = partial(answered_within, self._limits.heartbeat_timeout)
        await ask(self._store.mark_gone(self.rank))
        watched, pause = (self.rank + 1) % self.size, pauses()
        while watched != self.rank and not await ask(self._store.all_gone()):
            if self._watched.connected:
                await asyncio.sleep(pause())
                continue
            await ask(self._store.mark_gone(watched))
            await self._watched.aclose(0)
            watched = (watched + 1) % self.size
            self._watched = self._peer(watched, reconnect=False)
            with suppress(AiotensorError):
                await self._watched.open()

    async def _close(self) -> None:
        self._closed = True
        await self._exit.aclose()

    async def _disconnect(self) -> None:
        grace = None if self._graceful else 0
        watched = [] if self._watched is None else [self._watched]
        ends: list[Server | Peer] = [*self._servers, *self._peers.values(), *watched]
        try:
            await asyncio.gather(*(end.aclose(grace) for end in ends))
        finally:
            if self._owns_group and dist.is_initialized():
                with anyio.move_on_after(self._limits.close_timeout):
                    await self._end_group()

    async def _end_group(self) -> None:
        group: Any = dist.group.WORLD
        if self._graceful:
            await queue_of(group).drained()
        else:  # Or NCCL would wait for kernels that the other ranks may never match.
            await off_loop(group.abort)
        del group
        await off_loop(dist.destroy_process_group)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # The others may be in a collective that a failed rank will never call: it must not wait.
        await (self.aclose() if kind is None else self._close())


def _needs_secret() -> AuthError:
    return AuthError(
        "a job on several hosts needs a secret: give every rank the same secret= or "
        "AIOTENSOR_SECRET, and ssl="
    )


def _choose_device() -> None:
    """Give each rank of a host its own device, unless the program has begun to use one."""
    backend = _device.backend
    if backend.placement() is None and backend.device_count() > 1:
        device = int(os.environ.get("LOCAL_RANK", "0")) % backend.device_count()
        backend.place(backend.with_streams(None, device, ()))


def _start_group(store: JobStore, timeout: timedelta | None) -> None:
    kind, backends = _device.backend.type, "gloo"
    native = dist.Backend.default_device_backend_map.get(kind)
    if _device.backend.device_count() and native not in (None, "gloo"):
        backends = f"cpu:gloo,{kind}:{native}"
    dist.init_process_group(backends, None, timeout, store.size, store.rank, store.group_store())


def join(
    service: Service | None = None,
    *,
    secret: str | bytes | None = None,
    ssl: Tls = None,
    device: Device = None,
    timeout: float | None = 300,
    limits: Limits | None = None,
) -> Opening[Job]:
    """Join the torchrun job, so that `rpc_call` takes ranks. Await it, or use `async with`.

    It returns once every rank serves. If there is no default process group, it starts one, and
    ends it at the exit. The exit serves until every rank has left or died; an exception closes at
    once. Ranks trust each other: they may send any function and any picklable object.

    Args:
        service: What this rank exposes by name. Handlers start from the state that is current here.
        secret: Needed on several hosts. By default `AIOTENSOR_SECRET`.
        ssl: Needed on several hosts: a server's and a client's context as a pair, or False to say
            that the network is trusted.
        device: Where device tensors in calls and replies arrive. By default the current device.
        timeout: Seconds for joining, for each call, and for the collectives of a group that this
            starts. None is no limit, and torch's own for the group.
        limits: Bounds on sizes, counts and times.
    """
    service = Service() if service is None else service
    return Opening("join", Job(service, secret, ssl, device, timeout, limits or Limits())._open())
