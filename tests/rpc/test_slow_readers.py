"""Handlers that have started go on making replies, however slowly their client reads."""

import asyncio
import contextlib
import errno
import os
import tempfile
import threading
import time
from math import inf

import pytest
import torch

import aiotensor as at
from aiotensor._buffers import memory
from aiotensor._internals import memory_maps
from aiotensor._rpc import budget
from aiotensor._rpc.messages import REPLY
from aiotensor._transport import spill
from aiotensor.testing import SimulatedDevices
from tests.rpc.test_overload import callees, holds, not_reading
from tests.rpc.waiting import until

KiB, MiB = 1 << 10, 1 << 20
COUNT = 40


def limits(**others):
    return at.Limits(max_buffered_bytes=2 * MiB, **others)


def value(number):
    """Each way in which a reply's bytes can lie: flat, strided, packed, and in its body."""
    base = torch.arange(300 * KiB, dtype=torch.int32) + number
    return [
        base,
        {"strided": base[::2], "small": base[:3], "empty": base[:0], "more": base[: 20 * KiB]},
        str(number) * 20_000,
        base.view(2, -1).T,
    ][number % 4]


def check(got, number):
    expected = value(number)
    if isinstance(expected, str):
        assert got == expected
    else:
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


async def together(local, make=value, **others):
    """A peer whose handlers all end in one turn of the loop."""
    barrier = asyncio.Barrier(COUNT)

    async def late(number):
        await barrier.wait()
        return make(number)

    return await local(late, limits=limits(**others))


async def all_answered(peer):
    await until(lambda: callees(peer)[0].served >= COUNT)


@pytest.mark.parametrize("how", ["coroutine", "nested", "batched", "stream"])
async def test_nothing_is_lost_and_memory_stays_bounded(local, how, monkeypatch):
    monkeypatch.setattr(spill, "_FILE_BYTES", 4 * MiB)
    barrier, gate = asyncio.Barrier(COUNT), threading.Event()
    offloaded = at.offload(value)

    async def coroutine(number):
        await barrier.wait()
        return value(number)

    async def nested(number):
        await barrier.wait()
        return await offloaded(number)

    @at.batched(max_size=2)
    @at.offload
    def batched(numbers):
        gate.wait()
        return [*map(value, numbers)]

    async def stream(number):
        yield await coroutine(number)
        yield number

    async def read(items):
        async with items:
            first, _ = [item async for item in items]
        return first

    peer = await local(locals()[how], limits=limits())
    with not_reading(peer):
        if how == "stream":
            calls = [read(at.rpc_stream(peer, how, n)) for n in range(COUNT)]
        else:
            calls = [at.rpc_call(peer, how, n) for n in range(COUNT)]
        await until(lambda: how != "batched" or len(callees(peer)[0].running) == COUNT)
        gate.set()
        if how == "stream":  # Each pauses after its first item.
            await until(lambda: peer.server._budget.spilled > 16 * MiB)
        else:
            await all_answered(peer)
        assert holds(peer) < 4 * MiB
        assert peer.server._budget.spilled > 16 * MiB
    for number, got in enumerate(await asyncio.gather(*calls)):
        check(got, number)
    await until(lambda: not (peer.server._budget.spilled or callees(peer)[0].backed_up))


@pytest.mark.parametrize("step", [1, 2])
async def test_device_replies_arrive_on_the_device(local, step):
    def make(number):
        return (sim.tensor([float(number)]).repeat(step * 64 * KiB) + 1)[::step]

    with SimulatedDevices(1, auto=True) as sim:
        peer = await together(local, make)
        with not_reading(peer):
            calls = [at.rpc_call(peer, "late", n) for n in range(COUNT)]
            await all_answered(peer)
            assert peer.server._budget.spilled
        for number, call in enumerate(calls):
            assert sim.device_of(got := await call) == 0
            assert got.cpu().unique().tolist() == [number + 1]


async def test_a_thread_waits_for_the_loop_to_spill_its_results(local, monkeypatch):
    barrier, made, ahead, write = asyncio.Barrier(COUNT), [], [], spill.Spill.write

    @at.offload
    def make():
        if not ahead:
            time.sleep(0.005)
        made.append(None)
        return torch.zeros(MiB, dtype=torch.uint8)

    async def nested():
        await barrier.wait()
        return await make()

    def slowly(*args):
        time.sleep(0.003)
        ahead.append(len(made) - callees(peer)[0].served)
        return write(*args)

    monkeypatch.setattr(spill.Spill, "write", slowly)
    monkeypatch.setattr(budget, "_AHEAD", 0)
    peer = await local(nested, limits=limits())
    with not_reading(peer):
        calls = [at.rpc_call(peer, "nested") for _ in range(COUNT)]
        await all_answered(peer)
    await asyncio.gather(*calls)
    assert sorted(ahead)[len(ahead) // 2] <= 4


async def test_a_batch_waits_for_the_loop_once_and_not_for_each_call(local, monkeypatch):
    monkeypatch.setattr(budget, "_AHEAD", 60)
    peer, turns = await together(local), []
    monkeypatch.setattr(budget, "on_loop", lambda _, turned: turns.append(turned()))
    with not_reading(peer):
        calls = [at.rpc_call(peer, "late", n) for n in range(COUNT)]
        await all_answered(peer)
        await asyncio.to_thread(lambda: [callees(peer)[0].check_reading() for _ in range(64)])
    await asyncio.gather(*calls)
    assert len(turns) == 1


async def test_a_stream_with_a_wide_window_pauses_and_does_not_fill_the_disk(local):
    made = []

    def items():
        for number in range(COUNT):
            made.append(number)
            yield torch.zeros(MiB, dtype=torch.uint8)

    peer = await local(items, limits=limits())
    with not_reading(peer):
        stream = at.rpc_stream(peer.with_options(window=10_000), "items")
        await until(lambda: callees(peer)[0].link._drainers.locked() or len(made) == COUNT)
        assert peer.server._budget.spilled
        assert len(made) < 16
    assert len([item async for item in stream]) == COUNT


async def test_a_client_that_never_reads_leaves_room_on_a_small_disk(local, monkeypatch):
    def fstatvfs(_):
        return os.statvfs_result((1, 1, *[60 * MiB - peer.server._budget.spilled] * 8))

    async def several(number):
        await barrier.wait()
        return value(0)

    monkeypatch.setattr(os, "fstatvfs", fstatvfs)
    peer, barrier = await local(several, limits=limits()), asyncio.Barrier(COUNT)
    async with at.connect(peer.server.address) as other:
        with not_reading(peer), not_reading(other):
            flood = [at.rpc_call(peer, "several", n) for n in range(COUNT)]
            await until(lambda: sum(each.served for each in callees(peer)) == COUNT)
            barrier = asyncio.Barrier(7)
            calls = [at.rpc_call(other, "several", n) for n in range(7)]
            await until(lambda: sum(each.served for each in callees(peer)) == COUNT + 7)
        for got in await asyncio.gather(*calls):
            check(got, 0)
    await asyncio.gather(*flood, return_exceptions=True)


@pytest.mark.parametrize("end", ["cancelled", "closed"])
async def test_the_disk_is_given_back(local, end):
    peer = await together(local)
    with not_reading(peer):
        calls = [at.rpc_call(peer, "late", n) for n in range(COUNT)]
        await all_answered(peer)
        files = [file.io for file in callees(peer)[0].link._outbox.spill._files.values()]
        assert files
        if end == "closed":
            callees(peer)[0].abort("the test is over")
        else:
            for call in calls:
                call.cancel()
        await until(lambda: all(file.closed for file in files))
    await asyncio.gather(*calls, return_exceptions=True)
    await until(lambda: not peer.server._budget.spilled)


@pytest.mark.parametrize("cause", ["max_spilled_bytes", "free space", "writable disk"])
async def test_a_reply_that_fits_nowhere_fails_with_the_cause(local, cause, monkeypatch):
    if cause == "free space":
        monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result((1, 1, *[MiB] * 8)))
    elif cause == "writable disk":
        monkeypatch.setattr(memory_maps, "is_in_memory", lambda _: True)
    peer = await together(local, max_spilled_bytes=(3 if "max" in cause else 1000) * MiB)
    with not_reading(peer):
        calls = [at.rpc_call(peer, "late", n) for n in range(COUNT)]
        await all_answered(peer)
        assert peer.server._budget.spilled <= 2 * MiB
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    errors = [each for each in outcomes if isinstance(each, Exception)]
    assert errors
    assert all(cause in str(error) for error in errors)


def test_the_cause_is_given_if_no_file_can_be_made(monkeypatch):
    def refuse(**_):
        raise OSError(errno.EMFILE, "", "/a/private/path")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(OSError, match="TMPDIR: Too many open files;"):
        spill._open()


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="needs a tmpfs")
def test_a_temporary_directory_in_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    with spill._open() as file:
        assert os.fstat(file.fileno()).st_dev == os.stat("/var/tmp").st_dev


async def test_a_client_with_little_room_gets_replies_a_few_at_a_time(local):
    server = (await together(local, lambda n: torch.full((MiB // 2,), n).int())).server
    server._budget.sizes = server._budget.sizes[0], 1000 * MiB
    async with at.connect(server.address, limits=at.Limits(max_queued_bytes=16 * MiB)) as peer:
        replies = await asyncio.gather(*(at.rpc_call(peer, "late", n) for n in range(COUNT)))
    assert [each[-1].item() for each in replies] == [*range(COUNT)]


async def test_long_replies_do_not_hold_up_a_shorter_one(local):
    def zeros(nbytes):
        return torch.zeros(nbytes, dtype=torch.uint8)

    peer = await local(zeros)
    with not_reading(peer):
        calls = [at.rpc_call(peer, "zeros", n) for n in [*[20 * MiB] * 5, 200 * KiB]]
        await until(lambda: callees(peer)[0].served == len(calls))
    await calls[-1]
    assert sum(call.done() for call in calls) == 1
    await asyncio.gather(*calls)


async def test_endless_streams_do_not_hold_up_a_reply_of_their_items_size(local):
    def item():
        return torch.zeros(200 * KiB, dtype=torch.uint8)

    def items():
        while True:
            yield item()

    peer = await local(item, items)
    link = callees(peer)[0].link
    link._sender_buffers._ask_from[False] = inf  # All goes by the socket.
    async with contextlib.AsyncExitStack() as stack:
        with not_reading(peer):
            for _ in range(4):
                await stack.enter_async_context(at.rpc_stream(peer, "items"))
            await until(lambda: link.congested)
            call = at.rpc_call(peer, "item")
            await until(lambda: callees(peer)[0].served)
            (line,) = link._outbox._lines.values()
            assert len(line) == 1
            sent, steps = [], link._outbox._steps
            link._outbox._steps = lambda message: sent.append(message.kind) or steps(message)
        await call
        assert sent[0] == REPLY


async def test_unused_memory_is_given_back_before_and_after_a_flood(local, monkeypatch):
    cached = []
    monkeypatch.setattr(memory_maps, "trim_heaps", lambda: cached.append(memory.cache.nbytes))
    peer = await together(local)
    async with at.connect(peer.server.address) as other:
        with not_reading(other):
            calls = [at.rpc_call(other, "late", n) for n in range(COUNT)]
            await until(lambda: cached)
        await asyncio.gather(*calls)
        cached.clear()
        memory.cache.take(64 * MiB)
    await until(lambda: cached)
    assert cached[0] < 64 * MiB
