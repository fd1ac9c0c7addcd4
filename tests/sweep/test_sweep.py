"""What arrives is the receiver's alone: each kind of value, at each size, by each way.

Only a view of each value is kept while later traffic passes, and it is compared at the end.
"""

import asyncio
import itertools
import ssl
import tracemalloc
from contextlib import asynccontextmanager
from functools import partial
from importlib.util import find_spec

import pytest
import pytest_asyncio
import torch
import torch.distributed as dist

import aiotensor as at
from tests.dist.ranks import in_group, in_job
from tests.fork.conftest import one_thread  # noqa: F401  (OpenMP is slow on a busy host)
from tests.sweep import served
from tests.sweep.served import SECRET, TRUST
from tests.sweep.sweeping import (
    COLLECTIVE_SIZES,
    DEVICE_SIZES,
    HUGE,
    SIZES,
    check_what_small_parts_keep,
    sweep,
)

in_the_module = pytest.mark.asyncio(loop_scope="module")
needs_cupy = pytest.mark.skipif(find_spec("cupy") is None, reason="CUDA IPC needs CuPy")
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, needs_cupy])
each_place = pytest.mark.parametrize("place", ["host", CUDA])
each_link = pytest.mark.parametrize("link", ["unix", "tcp", "tls"])
each_interface = pytest.mark.parametrize("interface", ["call", "stream", "object", "batch"])


@asynccontextmanager
async def echo_by(interface, target):
    async def stream(*args):
        [item] = [item async for item in at.rpc_stream(target, "stream", *args)]
        return item

    async def batch(value, *_):
        return (await asyncio.gather(*(at.rpc_call(target, "rows", value) for _ in range(2))))[0]

    if interface == "object":
        async with at.remote(target, "Object") as remote:
            yield partial(at.rpc_call, remote, "call")
    else:
        yield {"stream": stream, "batch": batch}.get(
            interface, partial(at.rpc_call, target, "call")
        )


async def sweep_calls(target, link, interface, place, sizes=None):
    pooled = "shared_memory" if place == "host" else "device_ipc"
    path = pooled if link == "unix" else "socket"
    sizes = sizes or (SIZES if place == "host" else DEVICE_SIZES)
    async with echo_by(interface, target) as echo:
        await sweep(
            echo, place, sizes, target, path, interface != "batch", every_view=interface == "call"
        )
        if place == "host":
            await check_what_small_parts_keep(echo)


def connect(servers, link):
    addresses, authority = servers
    context = ssl.create_default_context(cadata=authority) if link == "tls" else None
    return at.connect(addresses[link], secret=SECRET, ssl=context, timeout=60, **TRUST)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pool():
    async with at.spawn(
        1, served.service, init=partial(torch.set_num_threads, 1), timeout=60
    ) as pool:
        yield pool


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def servers(pool):
    """They run in the pool's worker, which saves starting another process."""
    yield await at.rpc_call(pool, served.start_servers)
    await at.rpc_call(pool, served.stop_servers)


@in_the_module
@each_place
@each_link
@each_interface
async def test_a_server(servers, link, interface, place):
    async with connect(servers, link) as peer:
        await at.rpc_call(peer, "finish")  # A test that failed may have left some.
        await sweep_calls(peer, link, interface, place)


@in_the_module
@each_place
async def test_a_pool(pool, place):
    await at.rpc_call(pool, "finish")
    await sweep_calls(pool, "unix", "call", place)


@in_the_module
@pytest.mark.parametrize("place", [CUDA])
async def test_values_larger_than_a_device_buffer(pool, place):
    await at.rpc_call(pool, "finish")
    await sweep_calls(pool, "unix", "call", place, HUGE)


@pytest.mark.parametrize(
    ("link", "interface"),
    [("unix", "call"), ("unix", "stream"), ("tcp", "object"), ("tls", "batch")],
)
async def test_simulated_devices(sim_devices, link, interface):
    """Their memory can't leave the process, so the server is in this one."""
    sim_devices.auto = True
    served.finish()
    try:
        async with connect(await served.start_servers(), link) as peer:
            await sweep_calls(peer, link, interface, "simulated")
    finally:
        await served.stop_servers()


@each_place
async def test_the_rows_of_a_local_batch(place):
    async def row(value, *_):
        return (await asyncio.gather(served.rows(value), served.rows(value)))[0]

    await sweep(row, place, SIZES)


async def call_the_other_rank(rank, size, place):
    dist.init_process_group("gloo")  # NCCL takes no two ranks on one GPU.
    async with at.join(served.service, device=None if place == "host" else 0) as job:
        if rank == 0:
            await sweep_calls(job[1], "unix", "call", place)
    return rank


@each_place
def test_a_job(place):
    assert in_job(call_the_other_rank, 2, place) == [0, 1]


async def exchange_objects(place, rank, size, _):
    """Both ranks make the same values, and each keeps what the other sent."""
    other, turns = 1 - rank, itertools.count()

    async def broadcast(value):
        return [await at.dist.broadcast_object(value, src, **TRUST) for src in (0, 1)][other]

    async def all_gather(value):
        return (await at.dist.all_gather_object(value, **TRUST))[other]

    async def gather(value):
        return [await at.dist.gather_object(value, dst, **TRUST) for dst in (0, 1)][rank][other]

    async def scatter(value):
        return [await at.dist.scatter_object([value] * 2, src, **TRUST) for src in (0, 1)][other]

    def echo(value, *_):
        return (broadcast, all_gather, gather, scatter)[next(turns) // 2 % 4](value)

    await sweep(echo, place, COLLECTIVE_SIZES)
    # For good: to stop it beside Gloo's threads can crash CPython (python/cpython#128679).
    tracemalloc.start()
    await check_what_small_parts_keep(echo)
    return rank


@each_place
def test_object_collectives(place):
    assert in_group(partial(exchange_objects, place), 2) == [0, 1]
