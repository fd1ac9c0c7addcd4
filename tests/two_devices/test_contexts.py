"""A program that uses the second device alone makes no context on the first.

A context on device 0 hides these faults, so each real program has a process of its own.
"""

import asyncio
import contextlib
import gc
import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import aiotensor as at
from aiotensor import _device
from tests.devices import in_fresh_process
from tests.dist.ranks import LOOPBACK
from tests.two_devices.support import REAL, contexts, needs_two, two_devices

STARTS = ["set_device", "with device", "named", "asks first"]
"""How the program comes to device 1. With the last two, device 0 stays current throughout."""


async def uploads(two):
    """The first, so that it finds no context at all."""
    for size in 4, 4 << 20:
        there = await at.to(torch.ones(size), two.device(1))
        assert there.device == two.device(1)
        assert (await at.to(there, "cpu")).sum() == size


async def steps(two):
    async def task():
        with two.on(1):
            for _ in range(4):
                await asyncio.sleep(0)
                assert two.current_device() == 1

    before = two.current_device()
    await asyncio.gather(task(), asyncio.sleep(0.001), task())
    assert two.current_device() == before


async def futures(two):
    await at.ready()
    assert (await at.ready(two.late(1, 1)).ordered()).item() == 1
    assert (await at.ready(two.late(1, 1)).then(torch.neg)).item() == -1
    await at.ready().then(str)
    future = at.Future()
    both = asyncio.gather(future, at.ready(two.late(1, 1)))
    await asyncio.to_thread(future.set_result, two.tensor([1.0], 1))
    await both


async def streams(two):
    x = two.late(1, 1)
    with at.stream(x) as side:
        y = await at.ready(x + 1)
    await asyncio.gather(at.wrap(side), at.wrap(side.record_event()))
    assert y.item() == 2


async def threads(two):
    @at.batched(max_size=4, device=two.device(1))
    @at.offload
    def double(batch):
        return batch * 2

    for size in 4, 1 << 20:
        rows = await asyncio.gather(*(double(torch.ones(size)) for _ in range(8)))
        assert all(row.device == two.device(1) and row[0].item() == 2 for row in rows)
    assert (await at.to_thread(two.late, 3, 1)).item() == 3
    await at.to_thread(int)


async def new_threads(two):
    """Each starts on device 0, as the collector's and a library's do."""
    backend = _device.backend
    stream = backend.current_stream(1)
    event, garbage = backend.record(stream), [await at.to_thread(two.late, 1, 1)]
    for call in (
        backend.check,
        lambda: backend.query(event),
        lambda: backend.synchronize(event),
        lambda: backend.order(backend.new_stream(1), stream),
        lambda: backend.new_stream(1),
        lambda: backend.is_pinned(backend.pinned(12345)),
        lambda: (garbage.clear(), gc.collect(0)),
    ):
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()
        assert two.contexts() == {1}, call.__code__.co_firstlineno


async def torch_futures(two):
    for future in at.ready(two.late(1, 1)), at.to_thread(two.late, 1, 1):
        with two.on(1):
            assert (await at.wrap(future.to_torch().then(lambda done: done.wait() + 1))).item() == 2


async def calls(two):
    service = at.Service()

    @service.expose
    def double(x: torch.Tensor):
        return x * 2

    async with (
        at.serve(service, device=two.device(1)) as server,
        at.connect(server.address, device=two.device(1)) as peer,
    ):
        for size in (4, 1 << 16, 4 << 20) * 3:
            reply = await at.rpc_call(peer, double, two.late(1, 1).expand(size).contiguous())
            assert reply.sum().item() == 2 * size


async def collectives(two):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        await at.dist.barrier()
        assert await at.dist.all_gather_object("x" * 5000) == ["x" * 5000]
        with two.on(1):
            [got] = await at.dist.all_gather_object(two.late(4, 1))
        assert (got.device, got.item()) == (two.device(1), 4)
    finally:
        dist.destroy_process_group()


PARTS = [uploads, steps, futures, streams, threads, new_threads, torch_futures, calls, collectives]


async def program(backend, start):
    with two_devices(backend) as two, contextlib.ExitStack() as stack:
        if start == "set_device":
            two.set_device(1)
        elif start == "with device":
            stack.enter_context(two.on(1))
        elif start == "asks first":  # This starts torch's CUDA, with no context.
            await asyncio.sleep(0, two.current_device())
        for part in PARTS:
            await part(two)
            assert two.contexts() == {1}, part.__name__
            assert two.current_device() == (start in STARTS[:2]), part.__name__


@pytest.mark.parametrize("start", STARTS)
def test_simulated_devices(start, monkeypatch):
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # torch replaces it.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    at.run(program("simulated", start))


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs_two) for name in REAL])
def test_real_devices(backend, start):
    in_fresh_process(program, backend, start)


async def first_use_in_a_task():
    async def task():
        with torch.cuda.device(1):
            for _ in range(4):
                assert torch.ones(1, device="cuda").device.index == 1
                await asyncio.sleep(0)

    async def bystander():
        for _ in range(4):
            await asyncio.sleep(0)
            assert torch.cuda.current_device() == 0

    await asyncio.gather(task(), bystander())
    assert contexts() == {1}
    assert torch.ones(1, device="cuda").device.index == 0


async def a_torch_future_made_before_its_values_device_is_used():
    for device in 1, 0:
        future = at.Future()
        bridged = future.to_torch()
        future.set_result(value := torch.full((4,), 7.0, device=device))
        assert await at.wrap(bridged) is value and bridged.wait() is value
        assert contexts() == {1, device}


async def a_device_is_placed_before_any_is_used():
    """As a job gives each rank its own."""
    backend = _device.backend
    backend.place(backend.with_streams(None, 1, ()))
    await asyncio.sleep(0)
    assert (await at.to_thread(torch.ones, 1, device="cuda")).device.index == 1
    assert contexts() == {1}


async def a_host_program_makes_no_context():
    @at.batched(max_size=4)
    @at.offload
    def double(batch):
        return batch * 2

    torch.cuda.init()
    await asyncio.gather(*map(double, torch.ones(4, 4)), at.ready().then(str))
    await at.wrap(at.ready().to_torch())
    _device.backend.check()
    assert contexts() == set()


@pytest.mark.parametrize(
    "main",
    [
        pytest.param(main, marks=needs_two)
        for main in (
            first_use_in_a_task,
            a_torch_future_made_before_its_values_device_is_used,
            a_device_is_placed_before_any_is_used,
            a_host_program_makes_no_context,
        )
    ],
)
def test_from_the_first_use(main):
    in_fresh_process(main)
