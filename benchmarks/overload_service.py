"""The servers and the misbehaving clients of `benchmarks.overload`. Each is a process of its own.

The work sleeps, as a thread that waits for a device does, so that capacity doesn't depend on how
many cores the clients leave.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

import aiotensor as at
from aiotensor._internals.container import container_memory

MiB = 1 << 20
CALL, BATCH, BATCH_SIZE, WORKERS = 0.01, 0.04, 8, 2
"""Seconds for one call and for one batch; items in a batch; workers in a pool."""
DEADLINE = 0.5
SECRET = "a secret for this benchmark"

service = at.Service()


@service.expose
def plain(number: int, payload: object = None) -> int:
    time.sleep(CALL)
    return number + 1


offloaded = service.expose(at.offload(plain), name="offloaded")


@service.expose
@at.batched(max_size=BATCH_SIZE)
@at.offload
def batched(numbers: list[int]) -> list[int]:
    time.sleep(BATCH)
    return [number + 1 for number in numbers]


@service.expose
def quick(number: int) -> int:
    return number + 1


@service.expose
def make(nbytes: int) -> torch.Tensor:
    return torch.ones(nbytes, dtype=torch.uint8)


@service.expose
async def make_later(nbytes: int) -> torch.Tensor:
    await asyncio.sleep(5 * CALL)  # All have started before the first has a reply.
    return make(nbytes)


service.expose(at.offload(make), name="make_offloaded")
service.expose(at.offload(quick), name="quick_offloaded")


@service.expose
@at.offload(concurrency=1)
def hold(seconds: float, payload: object = None) -> None:
    time.sleep(seconds)


@service.expose
@at.offload
def started_at() -> float:
    now = time.monotonic()
    time.sleep(CALL / 10)
    return now


@service.expose
async def count(stop: int) -> AsyncIterator[int]:
    for number in range(stop):
        yield number


def serve(pipe: Connection, pool: bool = False, tcp: bool = False, cap: int = 0) -> None:
    """With `cap`, the server takes that for its container's memory. Nothing enforces it."""
    torch.set_num_threads(1)
    if cap:
        real = os.sysconf
        pages = cap // real("SC_PAGE_SIZE")
        os.sysconf = lambda name: pages if name == "SC_PHYS_PAGES" else real(name)
        container_memory.cache_clear()  # Importing aiotensor has already asked.
        assert at.Limits().max_buffered_bytes <= cap // 8

    async def main() -> None:
        async with AsyncExitStack() as stack:
            served: Any = service
            if pool:
                served = await stack.enter_async_context(at.spawn(WORKERS, service))
            address = "tcp://127.0.0.1:0" if tcp else None
            server = await stack.enter_async_context(at.serve(served, address, secret=SECRET))
            pipe.send(server.address)
            await server.serve_forever()

    at.run(main())


def serve_grpc(pipe: Connection, tuned: bool) -> None:
    """One thread does the work. Tuned, it takes only as many calls as fit in half a deadline."""
    import grpc
    import uvloop

    thread = ThreadPoolExecutor(1)

    async def call(request: bytes, context: Any) -> bytes:
        return b"%d" % await asyncio.wrap_future(thread.submit(plain, int(request)))

    async def main() -> None:
        most = round(DEADLINE / CALL / 2) if tuned else None
        server = grpc.aio.server(maximum_concurrent_rpcs=most)
        methods = {"call": grpc.unary_unary_rpc_method_handler(call)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("bench", methods)])
        address = f"ipv4:127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        pipe.send(address)
        await server.wait_for_termination()

    uvloop.run(main())


def misbehave(pipe: Connection, address: str, how: str, seconds: float) -> None:
    """Says when it begins, and then how many of its own probes went unanswered."""
    torch.set_num_threads(1)

    async def main() -> None:
        peer = await at.connect(address, secret=SECRET)
        payload, calls = torch.ones(4 * MiB, dtype=torch.uint8), []
        lending, probing = peer.with_options(copy=False), peer.with_options(timeout=5)
        probes: list[asyncio.Future[Any]] = []
        pipe.send(None)
        began = time.monotonic()
        if how == "expired":
            calls.append(at.rpc_call(peer, "hold", 2 * seconds))
        if how.startswith("make"):
            calls += [at.rpc_call(peer, how, 4 * MiB) for _ in range(500)]
            await asyncio.sleep(0)
            time.sleep(seconds)
        while (elapsed := time.monotonic() - began) < seconds:
            while len(calls) < 300 * elapsed:  # 1.2 GiB a second, whatever the replies do
                if how == "flood":
                    calls.append(at.rpc_call(lending, "offloaded", 0, payload))
                else:
                    calls.append(at.rpc_call(lending.with_options(timeout=0.1), "hold", 0, payload))
            probes += map(asyncio.ensure_future, (probing.ping(), probing.describe()))
            await asyncio.sleep(0.05)
        answers = await asyncio.gather(*probes, return_exceptions=True)
        pipe.send(sum(isinstance(answer, Exception) for answer in answers))
        for call in calls:
            if not call.cancel():
                call.exception()
        with suppress(at.PeerLost):
            await peer.aclose(0)

    at.run(main())
