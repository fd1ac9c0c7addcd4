"""Handles between a pool's workers and their parent."""

import asyncio
import copy
import functools
import gc
import os
import pickle
import signal
import weakref

import pytest
import torch

import aiotensor as at
from aiotensor._rpc import loans
from tests.handles import served
from tests.handles.served import Log, call, call_kept, count, echo, freed, keep, until

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def settle(pool):
    """Let every notice that is on its way arrive."""
    for _ in range(4):
        await asyncio.gather(*(worker.ping() for worker in pool))


async def test_a_copy_calls_its_home_directly(pool):
    async with at.remote(pool[1], Log) as log:
        before = at.stats()["calls_served"]
        assert await at.rpc_call(pool[0], call, log, "pid") == pool[1].pid
        assert await at.rpc_call(pool[0], call, log, Log.add, "a") == 1
        assert await at.rpc_call(pool[1], call, log, "add", "b") == 2
        assert await at.rpc_call(pool[1], served.items_here, log) == ["a", "b"]
        assert at.stats()["calls_served"] == before
        assert log.home is pool[1] and not log.is_local
        with pytest.raises(RuntimeError, match="lives in another process"):
            await at.rpc_call(pool[0], served.items_here, log)


async def test_handles_travel_inside_any_value_and_stay_one(pool):
    async with at.remote(pool[1], Log) as log:
        for wrap in (lambda x: x), functools.partial(functools.partial, print):
            sent = wrap([log, {log: log}, pool[2], log.with_options(timeout=7)])
            got = await at.rpc_call(pool[0], echo, sent)
            first, mapping, worker, view = got if type(got) is list else got.args[0]
            assert first == log and mapping[log] is first and worker is pool[2]
            assert view._options.timeout == 7 and await at.rpc_call(view, "pid") == pool[1].pid
        await first.aclose()
        with pytest.raises(at.PeerLost, match="closed"):
            await at.rpc_call(first, "pid")
        assert await at.rpc_call(log, "pid") == pool[1].pid
        for clone in copy.copy, copy.deepcopy, pickle.dumps:
            with pytest.raises(at.CodecError, match="only in a call"):
                clone(log)
    with pytest.raises(at.CodecError, match="it is closed"):
        await at.rpc_call(pool[0], echo, log)


async def test_closing_the_owner_frees_the_object_wherever_its_copies_are(pool):
    async with at.remote(pool[1], Log) as log:
        await at.rpc_all(pool, keep, log)
        assert sorted(await at.rpc_all(pool, call_kept, "add", 0)) == [1, 2, 3]
    assert await at.rpc_call(pool[1], count) == 0
    for worker in pool:
        with pytest.raises(at.PeerLost, match="closed"):
            await at.rpc_call(worker, call_kept, "pid")


async def test_a_dropped_owner_lasts_as_long_as_any_copy(pool):
    await at.rpc_call(pool[0], keep, await at.remote(pool[1], Log))
    await at.rpc_call(pool[2], keep, await at.rpc_call(pool[0], served.fetch))
    await at.rpc_call(pool[0], served.forget)
    await settle(pool)
    assert await at.rpc_call(pool[2], call_kept, "add", 0) == 1
    await at.rpc_call(pool[2], served.forget)
    await freed(pool[1])


async def test_a_worker_may_return_what_it_created_in_another(pool):
    log = await at.rpc_call(pool[0], served.create, pool[1])
    await settle(pool)
    assert log.home is pool[1]
    calls = [at.rpc_call(log, "add", n, torch.empty(1 << 20)) for n in range(4)]
    await log.aclose()
    assert await asyncio.gather(*calls) == [1, 2, 3, 4]
    await freed(pool[1])


async def test_a_handle_that_goes_to_and_fro_takes_no_more_loans(pool):
    log = await at.remote(pool[1], Log)
    for _ in range(20):
        log = await at.rpc_call(pool[0], echo, log)
    await settle(pool)
    loans = pool[0]._only.loans
    assert not (loans._lent or loans._offered or loans._by_channel)
    assert await at.rpc_call(log, "add", 0) == 1


async def test_dropping_loans_frees_no_other_object(pool):
    worker = pool[1]
    logs = [await at.remote(worker, Log) for _ in range(20)]
    for _ in range(max(log._object for log in logs)):
        assert await at.rpc_call(worker, echo, logs[0]) == logs[0]
    assert await at.rpc_all(logs, "read") == [[]] * 20


async def test_a_handle_in_a_call_that_never_ran_is_let_go(pool):
    log = await at.remote(pool[1], Log)
    with pytest.raises(at.AuthError):
        await at.rpc_call(pool[0], "missing", log)
    at.rpc_call(pool[0], echo, [log, torch.empty(8 << 20)]).cancel()
    del log
    gc.collect()
    await freed(pool[1])


async def in_order(log, worker):
    calls = []
    for n in range(0, 12, 3):
        calls.append(at.rpc_call(log, "add", n, torch.empty(1 << 21)))
        calls.append(at.rpc_call(log.with_options(timeout=20), "add", n + 1))
        calls.append(at.rpc_call(worker, add_here, log, n + 2))
    await asyncio.gather(*calls)


def add_here(log, item):
    log.local().add(item)


async def test_calls_through_a_copy_keep_their_order_with_those_to_its_worker(pool):
    async with at.remote(pool[1], Log) as log:
        await at.rpc_call(pool[0], in_order, log, pool[1])
        assert await at.rpc_call(log, "read") == list(range(12))


async def test_workers_call_what_their_parent_shares(pool):
    log = Log()
    async with at.share(log) as handle:
        assert await at.rpc_all(pool, call, handle, "pid") == [os.getpid()] * 3
        assert await at.rpc_call(handle, "add", "own") == 1
        assert (await at.rpc_call(pool[0], echo, handle)).local() is log
        await at.rpc_call(pool[0], keep, handle)
    with pytest.raises(at.PeerLost, match="closed"):
        await at.rpc_call(pool[0], call_kept, "pid")
    async with at.remote(pool[0], Log, at.share(log)) as holder:
        del log
        await settle(pool)
        assert await at.rpc_call(holder, "add_to_held", "held") == 2
    await until(lambda: not served.alive)


async def test_a_worker_shares_with_a_worker_and_gives_to_its_caller(pool):
    assert await at.rpc_call(pool[0], served.lend_own, pool[1]) == ["from afar"]
    async with await at.rpc_call(pool[0], served.share_on_a_thread) as log:
        await at.rpc_call(pool[1], keep, log)
        assert await at.rpc_call(pool[1], call_kept, "pid") == pool[0].pid
    assert await at.rpc_call(pool[0], count) == 0
    layer = await at.rpc_call(pool[0], served.share_layer)
    assert set(await at.rpc_call(layer, "state_dict")) == {"weight", "bias"}


async def test_a_served_pool_gives_strangers_objects_but_not_their_librarys_methods(pool):
    async with at.serve(pool) as front:
        async with at.connect(front.address) as peer:
            layer = await at.rpc_call(peer, "share_layer")
            assert await at.rpc_call(layer, "width") == 3
            with pytest.raises(at.AuthError, match="only inherits"):
                await at.rpc_call(layer, "state_dict")
            log = await at.rpc_call(peer, "share_log")
            async with at.remote(peer, "Log", log) as holder:
                del log
                await settle(pool)
                assert await at.rpc_call(holder, "add_to_held", 0) == 1
            made = await at.remote(peer, "Log")
            await at.rpc_call(peer, "keep", made)
        for worker in pool:  # Though one has a copy.
            await freed(worker)


async def test_an_object_that_workers_cannot_reach_is_forwarded(pool):
    async with at.serve(served.service) as server, at.connect(server.address) as peer:
        async with at.connect(server.address, trusted=True) as other:
            for refused in peer, other, pool:
                with pytest.raises(at.CodecError, match="can't be sent"):
                    await at.rpc_call(pool[0], echo, refused)
        async with at.serve(pool[2]) as front, at.connect(front.address) as stranger:
            log = await at.remote(stranger, "Log")
            log._id += 2  # As if its home were another process.
            assert await at.rpc_call(pool[0], call, log, "pid") == pool[2].pid


@pytest.mark.parametrize("ending", ["dropped", "closed"])
async def test_copies_outlive_a_process_that_passed_them_on(forked_workers, monkeypatch, ending):
    monkeypatch.setattr(loans, "_GRACE", 1.0)
    async with at.spawn(3, served.service, devices="cpu", timeout=30) as pool:
        home, middle, last = pool
        owners = [await at.remote(home, Log), at.share(Log()), await at.rpc_call(home, "share_log")]
        await at.rpc_call(middle, keep, owners)
        await at.rpc_call(middle, served.pass_on, last)
        shared = weakref.ref(owners[1].local())
        await at.rpc_call(last, served.call_all_kept, "pid")
        if ending == "dropped":
            owners.clear()
        os.kill(middle.pid, signal.SIGKILL)
        await middle.wait_lost()
        assert await at.rpc_call(last, served.call_all_kept, "add", 0) == [1, 1, 1]
        await asyncio.sleep(loans._GRACE + 0.1)
        assert await at.rpc_call(last, served.call_all_kept, "add", 0) == [2, 2, 2]
        for owner in owners:
            owner._abandon()
        if ending == "dropped":
            await at.rpc_call(last, served.forget)
        await freed(home)
        await until(lambda: shared() is None)


async def test_a_retired_worker_stays_for_its_graphs_and_what_it_shares(forked_workers):
    async with at.spawn(3, served.service, devices="cpu", timeout=30) as pool:
        x = torch.ones(2, requires_grad=True)
        y = await at.rpc_call(pool[1].with_options(grad=True), torch.square, x)
        await at.rpc_call(pool[2], served.share_with, pool[0])
        resizing = asyncio.ensure_future(pool.resize(1))
        await asyncio.wait([resizing], timeout=0.5)
        await at.backward(y.sum())
        assert x.grad.tolist() == [2, 2]
        assert await at.rpc_call(pool[0], call_kept, "add", 0) == 1
        await at.rpc_call(pool[0], served.forget)
        await resizing


async def test_deaths(forked_workers):
    log = Log()
    init = functools.partial(keep, at.share(log))
    async with at.spawn(3, served.service, init=init, devices="cpu", timeout=30) as pool:
        assert await at.rpc_call(pool[2], call_kept, "add", 0) == 1 == len(log.items)
        owner, home, holder = pool
        owned = await at.rpc_call(owner, served.create, home)
        await at.rpc_call(holder, keep, await at.remote(home, Log))
        assert await at.rpc_call(home, count) == 2
        os.kill(owner.pid, signal.SIGKILL)
        await freed(home, 1)
        with pytest.raises(at.PeerLost, match="closed"):
            await at.rpc_call(owned, "pid")
        os.kill(holder.pid, signal.SIGKILL)
        await freed(home)

        await at.rpc_call(pool[0], keep, await at.remote(home, Log))
        assert await at.rpc_call(pool[0], call_kept, "pid") == home.pid
        os.kill(home.pid, signal.SIGKILL)
        await home.wait_lost()
        with pytest.raises(at.PeerLost):
            await at.rpc_call(pool[0], call_kept, "pid")
        assert await at.rpc_call(pool[2], call_kept, "add", 0) == 2  # A replacement has it too.
        address = pool[0]._codec.realm._server.address
    with pytest.raises(at.PeerLost):
        await at.connect(address)
