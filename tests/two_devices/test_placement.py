"""Each task keeps its device and streams, and values may lie on both devices."""

import asyncio
import concurrent.futures
import contextlib

import anyio
import pytest
import torch

import aiotensor as at
from tests.two_devices.support import BACKENDS, two_devices


@pytest.fixture(params=BACKENDS)
def two(request):
    with two_devices(request.param) as opened:
        yield opened


def where(two):
    return two.current_device(), two.current_stream(0), two.current_stream(1)


@contextlib.contextmanager
def somewhere(two, device):
    """A stream of its own on each device, and `device` current."""
    with two.use(two.stream(device)), two.use(two.stream(1 - device)), two.on(device):
        yield where(two)


async def fails():
    with pytest.raises(ZeroDivisionError):
        await at.to_thread(lambda: 1 / 0)


async def times_out():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(at.Future(), 0.001)


async def iterates():
    @at.offload
    def count():
        yield from range(2)

    assert [each async for each in count()] == [0, 1]


async def in_a_task_group():
    async with anyio.create_task_group() as group:
        group.start_soon(asyncio.sleep, 0)


def awaits(two, device):
    other = 1 - device
    finished = concurrent.futures.Future()
    finished.set_result(None)
    return {
        "sleep(0)": lambda: asyncio.sleep(0),
        "a timer": lambda: asyncio.sleep(0.001),
        "a task": lambda: asyncio.create_task(asyncio.sleep(0)),
        "a task group": in_a_task_group,
        "asyncio's thread": lambda: asyncio.to_thread(int),
        "ready": lambda: at.ready(two.late(1, device)),
        "ready, on the other": lambda: at.ready(two.late(1, other)),
        "ordered": lambda: at.ready(two.late(1, other)).ordered(),
        "then": lambda: at.ready(two.late(1, other)).then(torch.neg),
        "gather": lambda: asyncio.gather(*(at.ready(two.late(1, each)) for each in (0, 1))),
        "shield": lambda: asyncio.shield(at.ready()),
        "a stream": lambda: at.wrap(two.current_stream(other)),
        "an event": lambda: at.wrap(two.current_stream(other).record_event()),
        "another's future": lambda: at.wrap(finished),
        "to": lambda: at.to(two.late(1, device), two.device(other)),
        "to_thread": lambda: at.to_thread(two.set_device, other),
        "a generator": iterates,
        "an error": fails,
        "a timeout": times_out,
    }


def test_every_kind_of_await_keeps_the_device_and_streams(two):
    async def task(device):
        with somewhere(two, device) as here:
            for name, start in awaits(two, device).items():
                await start()
                assert where(two) == here, name

    async def main():
        before = where(two)
        await asyncio.gather(task(1), task(0), task(1))
        assert where(two) == before

    at.run(main())


def test_a_future_restores_its_awaiter_without_a_runtime(two):
    async def task(device):
        two.set_device(device)
        for _ in range(3):
            await at.ready(two.late(1, device))
            assert two.current_device() == device

    async def main():
        await asyncio.gather(task(0), task(1))

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, main()).result()


@pytest.mark.parametrize("device", [0, 1])
def test_a_callback_runs_on_the_device_of_set_and_waits_for_both(two, device):
    def callback(pair):
        return where(two), pair[0] + 1, pair[1] + 1

    async def main():
        future = at.Future()
        with somewhere(two, 1 - device) as attached:
            child = future.then(callback)
        with somewhere(two, device) as produced:
            future.set_result((two.late(1, 0), two.late(2, 1)))
        assert future.context.device == two.device(device)
        assert future.devices == (two.device(0), two.device(1))
        (current, *streams), first, second = await child
        assert current == device and not {*streams} & {*attached[1:], *produced[1:]}
        assert (first.item(), second.item()) == (2, 3)
        assert (await future.then(callback, context=future.context))[0] == produced

    at.run(main())


@pytest.mark.parametrize("wait", [at.Future.ordered, asyncio.shield, asyncio.ensure_future])
def test_a_value_on_both_devices_is_whole_for_any_consumer(two, wait):
    async def task(value, device):
        with somewhere(two, device):
            future = at.ready({"a": two.late(value, 0), "b": [two.late(-value, 1)]})
        with somewhere(two, 1 - device):
            got = await wait(future)
            assert ((got["a"] * 2).item(), (got["b"][0] * 2).item()) == (2 * value, -2 * value)

    async def main():
        await asyncio.gather(*(task(value, value % 2) for value in range(1, 5)))

    at.run(main())


def test_a_value_on_an_undeclared_device_fails_its_future(two):
    async def main():
        future = at.Future(devices=[two.device(0)])
        future.set_result(two.late(1, 1))
        with pytest.raises(ValueError, match="declared"):
            await future

    at.run(main())


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_to_moves_between_the_devices_in_stream_order(two, size):
    async def task(device):
        with somewhere(two, device):
            source = two.late(device + 1, device).expand(size).contiguous()
            moving = at.to({"x": source, "host": torch.ones(size)}, two.device(1 - device))
            source.zero_()
            moved = await moving
            assert {each.device for each in moved.values()} == {two.device(1 - device)}
            back = await at.to(moved, "cpu")
            assert (back["x"].sum(), back["host"].sum()) == (size * (device + 1), size)

    async def main():
        await asyncio.gather(task(0), task(1))

    at.run(main())


def test_threads_and_batches_run_on_their_callers_device(two):
    def make(value):
        return where(two), two.late(value, two.current_device())

    offloaded = at.offload(make)

    @at.batched(max_size=8)
    @at.offload
    def batched(values):
        return two.tensor(values, two.current_device()) * 2

    async def task(value):
        with somewhere(two, device := value % 2) as here:
            for seen, made in await asyncio.gather(at.to_thread(make, value), offloaded(value)):
                assert (seen, made.device, made.item()) == (here, two.device(device), value)
            row = await batched(value)
            assert (row.device, row.item()) == (two.device(device), 2 * value)

    async def main():
        await asyncio.gather(*map(task, range(12)))

    at.run(main())


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_a_call_takes_tensors_of_both_devices_to_the_servers(two, size):
    service = at.Service()

    @service.expose
    def add(a: torch.Tensor, b: torch.Tensor):
        return a + b, str(a.device), two.current_device()

    async def main():
        with two.on(1):
            server = await at.serve(service)
        async with server, at.connect(server.address) as peer:
            for value in range(4):  # Later calls have shared buffers.
                a, b = (two.late(value, device).expand(size).contiguous() for device in (0, 1))
                total, landed, current = await at.rpc_call(peer, add, a, b)
                assert (landed, current, total.device) == (str(two.device(1)), 1, two.device(0))
                assert total.sum().item() == 2 * value * size

    at.run(main())
