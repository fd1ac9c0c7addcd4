"""Batched generators."""

import asyncio
import gc

import pytest
import torch

import aiotensor as at
from aiotensor._batching import generators


def as_async(fn):
    async def run(*args):
        generator = fn(*args)
        try:
            for value in generator:
                yield value
                await asyncio.sleep(0)
        finally:
            generator.close()

    return run


KINDS = {"plain": lambda fn: fn, "offloaded": at.offload, "async": as_async}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


async def read(stream):
    rows = []
    try:
        async for row in stream:
            rows.append(row)
    except Exception as error:
        rows.append(type(error))
    return rows


def counting(kind, **options):
    """Counts up to each item, for ever if that is negative; and a log of its steps."""
    log = []

    def count(limits):
        step = 0
        try:
            while True:
                log.append(len(limits))
                yield [StopIteration if step == limit else step for limit in limits]
                step += 1
        finally:
            log.append("closed")

    return at.batched(4, **options)(kind(count)), log


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


@each_kind
async def test_each_caller_gets_a_stream_that_ends_at_its_own_stop(kind):
    count, log = counting(kind)
    streams = [count(limit) for limit in (3, 0, 1)]
    assert [await read(stream) for stream in streams] == [[0, 1, 2], [], [0]]
    await until(lambda: "closed" in log)
    assert log == [3, 3, 3, 3, "closed"]


@each_kind
async def test_an_error_before_the_first_yield_is_isolated_and_a_later_one_is_shared(kind):
    @at.batched(4)
    @kind
    def invert(numbers):
        yield [1 / n for n in numbers]
        yield [KeyError() if n == 2 else n for n in numbers]
        raise OSError

    rows = await asyncio.gather(*(read(invert(n)) for n in (1, 0, 2, 4)))
    assert rows == [[1, 1, OSError], [ZeroDivisionError], [0.5, KeyError], [0.25, 4, OSError]]


@each_kind
async def test_it_waits_for_a_reader_and_ends_when_all_have_gone(kind):
    count, log = counting(kind)
    closed, dropped, cancelled, unstarted = (count(-1) for _ in range(4))
    await unstarted.aclose()
    assert await anext(closed) == 0
    await asyncio.sleep(0.02)
    assert log == [3, 3]
    assert await read(count(2)) == [0, 1]  # A newcomer waits for nobody.
    await until(lambda: "closed" in log)
    await closed.aclose()
    reader = asyncio.create_task(read(cancelled))
    await asyncio.sleep(0.01)
    reader.cancel()
    await asyncio.sleep(0.01)
    assert log.count("closed") == 1
    del dropped
    gc.collect()
    await until(lambda: log.count("closed") == 2)
    assert await read(closed) == []


async def test_a_slow_reader_holds_up_nobody_and_its_rows_are_bounded(monkeypatch):
    monkeypatch.setattr(generators, "_MOST_ROWS", 10)
    count, _ = counting(KINDS["plain"])
    slow, quick = count(50), count(50)
    assert await read(quick) == list(range(50))
    assert await read(slow) == [*range(10), at.Overloaded]


async def test_open_streams_count_against_the_queue():
    count, _ = counting(KINDS["plain"], max_queue=2)
    streams = [count(-1), count(-1)]
    await anext(streams[0])
    assert await read(count(1)) == [at.Overloaded]


@each_kind
async def test_a_reused_buffer_on_its_way_from_a_device(rig, kind):
    buffer = rig.backend.pinned(8).view(torch.float32)

    @at.batched(2, pad=0, device=rig.device)
    @kind
    def add(x):
        for step in range(3):
            yield buffer.copy_(x.sum(1) + step, non_blocking=True)

    streams = [add(torch.ones(n)) for n in range(1, 7)]
    assert await asyncio.gather(*map(read, streams)) == [[n, n + 1, n + 2] for n in range(1, 7)]


async def test_by_rpc_in_the_callers_batch_and_with_its_own_modes(local):
    @at.batched(4, max_wait=60)
    async def modes(names):
        with torch.no_grad():
            for _ in range(2):
                yield [(name, torch.is_grad_enabled()) for name in names]

    peer = await local(modes)

    async def call(name):
        async with at.rpc_stream(peer, modes, name) as stream:
            return await read(stream)

    assert await asyncio.gather(*map(call, "abcd")) == [[(name, False)] * 2 for name in "abcd"]
    assert torch.is_grad_enabled()
    with pytest.raises(TypeError, match="rpc_stream"):
        await at.rpc_call(peer, modes, "a")


async def test_later_calls_in_a_runtime_are_streams_too(at_runtime):
    @at.batched(2, pad=0)
    def sums(x):
        yield x.sum(1)

    for _ in range(3):
        assert await asyncio.gather(*(read(sums(torch.ones(2))) for _ in range(3))) == [[2]] * 3
