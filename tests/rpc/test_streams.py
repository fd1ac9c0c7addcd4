"""Streams, remote objects, and both through a relay."""

import asyncio
import gc
import itertools
import threading
import weakref

import pytest
import torch

import aiotensor as at
from tests.rpc import served
from tests.rpc.waiting import logged, until


@pytest.fixture(params=["direct", "relayed"])
async def target(request, peer, local):
    return peer if request.param == "direct" else await local(peer)


def generators(steps):
    """One generator of each kind. Each reuses its output, and takes a while to clean up."""

    def plain(n):
        output = torch.zeros(1)
        try:
            for i in range(n):
                steps.append(i)
                yield output.fill_(i)
        finally:
            steps.append("closed")

    async def asynchronous(n):
        inner = plain(n)
        try:
            for item in inner:
                yield item
        finally:
            await asyncio.sleep(0.02)
            inner.close()

    service = at.Service()
    service.expose(plain)
    service.expose(asynchronous)
    service.expose(at.offload(plain), name="offloaded")
    return service


KINDS = ["plain", "asynchronous", "offloaded"]


@pytest.mark.parametrize("kind", KINDS)
async def test_items_arrive_in_order_as_they_were_yielded(local, kind):
    async with at.rpc_stream(await local(generators([])), kind, 300) as items:
        assert [item.item() async for item in items] == list(range(300))


@pytest.mark.parametrize("kind", KINDS)
async def test_a_generator_stays_within_its_window_and_exit_awaits_its_cleanup(local, kind):
    steps = []
    peer = await local(generators(steps))
    async with at.rpc_stream(peer.with_options(window=4), kind, 10**9) as items:
        await until(lambda: len(steps) == 4)
        await anext(items), await anext(items)
        await until(lambda: len(steps) == 6)
        await asyncio.sleep(0.02)
    assert steps == [0, 1, 2, 3, 4, 5, "closed"]


async def test_large_items_take_more_of_the_window(local):
    made = []

    def large():
        for i in itertools.count():
            made.append(i)
            yield torch.full((2 << 20,), i, dtype=torch.int32)

    async with at.rpc_stream(await local(large), large) as items:
        await until(lambda: len(made) == 2)
        await asyncio.sleep(0.05)
        assert len(made) == 2
        assert [(await anext(items))[-1].item() for _ in range(4)] == [0, 1, 2, 3]


async def test_the_timeout_is_for_each_wait(local):
    async def slowing():
        for pause in [0.06] * 5 + [60]:
            await asyncio.sleep(pause)
            yield pause

    peer = (await local(slowing)).with_options(timeout=0.25, window=1)
    async with at.rpc_stream(peer, slowing) as items:
        await asyncio.sleep(0.3)
        assert [await anext(items) for _ in range(5)] == [0.06] * 5
        with pytest.raises(at.DeadlineExceeded):
            await anext(items)


async def test_a_cancelled_read_loses_nothing(local):
    go = asyncio.Event()

    async def gated():
        await go.wait()
        yield 1

    items = await at.rpc_stream(await local(gated), gated)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(items), 0.01)
    go.set()
    assert [item async for item in items] == [1]
    await asyncio.create_task(items.aclose())


async def test_errors_come_after_the_items_before_them(local):
    def raises():
        yield 1
        raise KeyError("k")

    def unsendable():
        yield 1
        yield threading.Lock()

    def dirty():
        try:
            yield from itertools.count(1)
        finally:
            raise OSError("in cleanup")

    def not_one():
        return [1]

    peer = await local(raises, unsendable, dirty, not_one)
    for fn, error in (raises, KeyError), (unsendable, at.CodecError):
        async with at.rpc_stream(peer, fn) as items:
            assert await anext(items) == 1
            with pytest.raises(error):
                await anext(items)
    with pytest.raises(OSError, match="in cleanup"):
        async with at.rpc_stream(peer, dirty) as items:
            await anext(items)
    with pytest.raises(TypeError, match="use rpc_call"):
        await anext(at.rpc_stream(peer, not_one))


async def test_each_generator_has_its_own_state(local):
    def modes(enabled):
        with torch.set_grad_enabled(enabled):
            for _ in range(5):
                yield torch.is_grad_enabled()

    peer = (await local(modes)).with_options(window=1)
    async with at.rpc_stream(peer, modes, False) as off, at.rpc_stream(peer, modes, True) as on:
        for _ in range(5):
            assert (await anext(off), await anext(on)) == (False, True)
            assert torch.is_grad_enabled()


async def test_a_stream_ends_with_its_reader(target, peer):
    async with at.rpc_stream(target, "count", 10**9) as items:
        assert await anext(items) == 0
    assert await at.rpc_call(peer, "take_log") == ["closed"]
    async for _ in at.rpc_stream(target, "count", 10**9):
        break
    await logged(peer, "closed")


async def test_a_stream_that_is_cut_short_says_so(start_server):
    server = start_server()
    async with at.connect(server.address) as peer:
        unread = at.rpc_stream(peer, "count", 10**9)
        await anext(unread)
    with pytest.raises(at.PeerLost, match="closed"):
        await anext(unread)
    async with at.connect(server.address) as peer, at.rpc_stream(peer, "count", 10**9) as items:
        await anext(items)
        server.kill()
        with pytest.raises(at.PeerLost) as lost:
            async for _ in items:
                pass
        assert lost.value.maybe_ran


async def test_a_remote_object_keeps_state_until_it_is_closed(target):
    async with at.remote(target, served.Counter, 1) as one, at.remote(target, "Counter") as two:
        assert await at.rpc_call(one, served.Counter.add, n=2) == 3
        assert await at.rpc_call(two.with_options(timeout=5), "get") == 0
        async with at.rpc_stream(one, "upto") as items:
            assert [item async for item in items] == [0, 1, 2]
        assert await at.rpc_call(target, "counters") == 2
    assert await at.rpc_call(target, "counters") == 0
    with pytest.raises(at.PeerLost, match="closed"):
        await at.rpc_call(one, "add")


@pytest.mark.parametrize("how", ["dropped", "disconnected", "cancelled"])
async def test_a_remote_object_that_nobody_can_reach_is_freed_with_no_collection(local, how):
    objects = []

    class Cache:
        def __init__(self):
            objects.append(weakref.ref(self))
            if how == "cancelled":
                creating.cancel()

        @at.offload
        def touch(self):
            pass

    peer = await local(Cache)
    gc.disable()
    try:
        creating = asyncio.create_task(at.remote(peer, Cache))
        await asyncio.wait([creating])
        if how != "cancelled":
            await at.rpc_call(creating.result(), "touch")
        if how == "dropped":
            creating = None
        elif how == "disconnected":
            await peer.aclose()
        await until(lambda: objects[0]() is None)
    finally:
        gc.enable()


async def test_each_remote_object_has_a_lane_and_may_be_built_off_the_loop(local):
    barrier = threading.Barrier(2, timeout=20)

    class Model:
        @at.offload
        def __init__(self, size):
            if size < 0:
                raise ValueError("a negative size")
            self.built_on = threading.current_thread()

        @at.offload
        def meet(self):
            barrier.wait()
            return self.built_on is not threading.main_thread()

    peer = await local(Model, limits=at.Limits(max_objects=2))
    with pytest.raises(ValueError, match="negative"):
        await at.remote(peer, Model, -1)
    async with at.remote(peer, Model, 1) as one, at.remote(peer, Model, 1) as two:
        assert (
            await asyncio.gather(at.rpc_call(one, "meet"), at.rpc_call(two, "meet")) == [True] * 2
        )


async def test_a_relay_passes_on_errors_cancellation_and_whether_a_call_ran(start_server, local):
    server = start_server()
    async with at.connect(server.address) as inner:
        front = await local(inner)
        assert "shift" in (await front.describe())["exposed"]
        with pytest.raises(ValueError, match="a bad value"):
            await at.rpc_call(front, "fail", "plain")
        with pytest.raises(at.AuthError, match="did you mean"):
            await at.rpc_call(front, "ecoh")
        call = at.rpc_call(front, "sleep", 60)
        await logged(front, "sleeping")
        call.cancel()
        await logged(front, "cancelled")
        for name, maybe_ran in ("die", True), ("echo", False):
            with pytest.raises(at.PeerLost) as lost:
                await at.rpc_call(front, name)
            assert lost.value.maybe_ran is maybe_ran
            server.join()


async def test_an_offloaded_item_is_captured_before_another_stream_overwrites_it(local):
    output = torch.zeros(4)

    @at.offload
    def repeat(value):
        for _ in range(50):
            yield output.fill_(value)

    async def read(value):
        return {int(item[0]) async for item in at.rpc_stream(peer, "repeat", value)}

    peer = await local(repeat)
    assert await asyncio.gather(read(1), read(2), read(3)) == [{1}, {2}, {3}]


async def test_a_reader_that_leaves_early_never_sees_the_error_of_a_later_item(local):
    async def brittle():
        yield 1
        await asyncio.sleep(0)
        raise ValueError("the second item")

    peer = await local(brittle)
    for steps in range(8):
        async with at.rpc_stream(peer, "brittle") as items:
            assert await anext(items) == 1
            for _ in range(steps):
                await asyncio.sleep(0)


async def test_closing_a_remote_object_frees_it_on_a_full_server(local):
    built = weakref.WeakSet()

    class Thing:
        def __init__(self):
            built.add(self)

    async def hold():
        await asyncio.Event().wait()

    peer = await local(Thing, hold, limits=at.Limits(max_calls=1))
    async with at.remote(peer, "Thing"):
        holding = at.rpc_call(peer, "hold")
    await until(lambda: not built)
    holding.cancel()
