"""When graphs are freed, and what a failure during a backward pass does."""

import asyncio
import gc
import os
import queue
import signal
import sys
import threading
import traceback

import pytest

import aiotensor as at
from aiotensor._rpc.autograd import Pass
from tests.grad import served
from tests.grad.served import sample

NOTHING = 0, 0


@pytest.fixture(autouse=True)
def no_collector():
    """Freeing must not wait for it."""
    gc.disable()
    yield
    gc.enable()


async def until_kept(peer, expected):
    async with asyncio.timeout(20):
        while await at.rpc_call(peer, "kept") != expected:
            await asyncio.sleep(0.005)


async def test_a_graph_lives_as_long_as_any_tensor_that_leads_to_it(peer):
    loss = (await at.rpc_call(peer, "forward", sample())).sum()
    detached = (await at.rpc_call(peer, "forward", sample())).detach()
    await until_kept(peer, (1, 1))
    del loss
    await until_kept(peer, NOTHING)
    assert not detached.requires_grad


async def test_a_graph_ends_with_its_backward(peer):
    reply = await at.rpc_call(peer, "forward", sample())
    await at.backward(reply.sum(), retain_graph=True)
    assert await at.rpc_call(peer, "kept") == (1, 1)
    await at.backward(reply.sum())
    assert await at.rpc_call(peer, "kept") == NOTHING


async def test_dropping_a_reply_frees_the_graphs_behind_it(peer, addresses):
    async with at.connect(addresses[1]) as outer:
        outer = outer.with_options(grad=True)
        reply = await at.rpc_call(outer, "through", addresses[0], "forward", sample())
        await until_kept(peer, (1, 1))
        del reply
        await until_kept(peer, NOTHING)


async def test_replies_that_nobody_reads_keep_nothing(peer):
    for _ in range(50):
        at.rpc_call(peer, "forward", sample())
        at.rpc_call(peer, "forward", sample()).cancel()
    await until_kept(peer, NOTHING)


async def test_a_reply_that_cant_be_sent_or_read_keeps_nothing(training):
    def unsendable(x):
        return x * 2, threading.Lock()

    def too_large(x):
        return x.repeat(1 << 14, 1)

    peer = await training(unsendable, too_large)
    limits = at.Limits(max_message_bytes=1 << 17)
    async with at.connect(peer.server.address, limits=limits) as small:
        for name in "unsendable", "too_large":
            with pytest.raises(at.CodecError):
                await at.rpc_call(small.with_options(grad=True), name, sample())
        await small.ping()
        assert at.stats()["kept_graphs"] == 0


async def test_a_callers_death_frees_its_graphs(peer, addresses, start):
    caller = start(served.hold_a_reply, addresses[0])
    assert caller.said and await at.rpc_call(peer, "kept") == (1, 1)
    caller.kill()
    await until_kept(peer, NOTHING)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("needed", [False, True], ids=["data", "activations"])
async def test_a_callees_death_in_its_backward(peer, start, nested, needed):
    doomed = start(served.serve, 0).said
    x = sample().requires_grad_(needed)
    async with at.connect(doomed) as direct:
        if nested:
            reply = await at.rpc_call(peer, "through", doomed, "dies_in_backward", x)
        else:
            reply = await at.rpc_call(direct.with_options(grad=True), "dies_in_backward", x)
        with pytest.raises(at.PeerLost):
            await at.backward(reply.sum())
    await until_kept(peer, NOTHING)


async def test_one_callees_death_is_an_error_while_another_hangs(start):
    processes, x = [start(served.serve, 0), start(served.serve, 0)], sample()
    async with at.connect(processes[0].said) as first, at.connect(processes[1].said) as second:
        calls = [
            at.rpc_call(first.with_options(grad=True), "forward", x),
            at.rpc_call(second.with_options(grad=True), "hangs_in_backward", x),
        ]
        replies = await asyncio.gather(*calls)
        os.kill(processes[0].pid, signal.SIGSTOP)
        backward = asyncio.create_task(at.backward(sum(replies).sum()))
        while at.stats()["calls_in_flight"] < 2:
            await asyncio.sleep(0.001)
        processes[0].kill()
        with pytest.raises(at.PeerLost):
            await backward


async def test_a_lost_connections_graph_is_not_sought_on_the_next(at_serve):
    def double(x):
        return x * 2

    service = at.Service()
    service.expose(double)
    peer = (await at_serve(service)).with_options(grad=True)
    old = await at.rpc_call(peer, double, sample())
    await at_serve.cut(peer._base)
    new = await at.rpc_call(peer, double, x := sample())
    with pytest.raises(at.PeerLost):
        await at.backward(old.sum())
    await at.backward(new.sum())
    assert x.grad.unique().tolist() == [2]


@pytest.mark.parametrize("how", ["cancelled", "timeout", "error"])
async def test_a_pass_that_ends_early_leaves_no_thread_waiting(training, how):
    inside, may_leave = threading.Event(), threading.Event()

    def pause(gradient):
        inside.set()
        if how == "error":
            raise queue.Empty("not that of the pass's own queue")
        may_leave.wait(20)

    def paused(x):
        (y := x * 2).register_hook(pause)
        return y

    peer, x = await training(paused, trusted=True), sample()
    peer = peer.with_options(timeout=1 if how == "timeout" else None)
    reply = await at.rpc_call(peer, paused, x)
    backward = asyncio.create_task(at.backward(reply.sum()))
    await at.to_thread(inside.wait, 20)
    if how == "cancelled":
        backward.cancel()
    errors = {"cancelled": asyncio.CancelledError, "timeout": at.DeadlineExceeded}
    with pytest.raises(errors.get(how, queue.Empty)):
        await backward
    async with asyncio.timeout(10):
        while any(waits_for_gradients(frame) for frame in sys._current_frames().values()):
            await asyncio.sleep(0.001)
    may_leave.set()
    await peer.ping()
    assert x.grad is None and at.stats()["kept_graphs"] == 0


async def test_no_gradient_is_added_after_a_cancelled_pass_has_raised():
    inside, may_leave = threading.Event(), threading.Event()
    x = sample()
    (y := x * 2).register_hook(lambda _: (inside.set(), may_leave.wait(20), None)[-1])
    backward = asyncio.create_task(at.backward(y.sum()))
    await at.to_thread(inside.wait, 20)
    backward.cancel()
    await asyncio.wait([backward], timeout=0.05)
    may_leave.set()
    assert not backward.done()
    with pytest.raises(asyncio.CancelledError):
        await backward
    assert x.grad is not None


def waits_for_gradients(frame):
    return any(each.f_code is Pass.gradient.__code__ for each, _ in traceback.walk_stack(frame))
