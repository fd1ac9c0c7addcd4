"""Calls whose callers have gone, but whose threads, kernels or loops run on."""

import asyncio
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import aiotensor as at
from aiotensor._rpc import streaming
from aiotensor.testing import SimulatedDevices
from tests.pool import served
from tests.pool.support import running, until

LIMITS = at.Limits(stuck_timeout=0.6, close_timeout=0.2)


async def abandon(call, flag):
    await until(flag.exists)
    call.cancel()


@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("name", ["wedge", "wedge_the_loop"])
async def test_a_stuck_worker_gets_no_new_call_and_is_replaced(name, tmp_path, caplog):
    async with at.spawn(2, served.service, limits=LIMITS) as pool:
        stuck, other = pool
        call = at.rpc_call(stuck, name, str(tmp_path / "flag"))
        behind = at.rpc_call(stuck.with_options(timeout=None), "offloaded_pid")
        await abandon(call, tmp_path / "flag")
        calls = [at.rpc_call(pool, "offloaded_pid") for _ in range(20)]
        assert pool.stats()["workers_stuck"] == 1 and pool.pick() is other
        assert set(await asyncio.gather(*calls)) == {other.pid}

        with pytest.raises(at.PeerLost):
            await behind
        assert await at.rpc_call(pool[0], "offloaded_pid") != stuck.pid
        assert not running(stuck.pid)
        assert "stuck_timeout" in caplog.text and "in wedge_the_loop" in caplog.text
        assert pool.stats()["workers_stuck"] == 0


@pytest.mark.usefixtures("forked_workers")
async def test_a_held_loop_is_seen_though_the_connection_of_on_start_has_ended(tmp_path):
    started, flag = [], tmp_path / "flag"
    async with at.spawn(1, served.service, on_start=started.append, limits=LIMITS) as pool:
        await pool.reload()
        await started[-1].aclose()
        stuck = pool[0]
        with pytest.raises(at.DeadlineExceeded):
            await at.rpc_call(stuck.with_options(timeout=0.3), "wedge_the_loop", str(flag))
        await until(lambda: not (flag.exists() and running(stuck.pid)))
        await pool.aclose(0)


@pytest.mark.usefixtures("forked_workers")
async def test_a_worker_that_is_only_slow_stays(tmp_path):
    flag = tmp_path / "flag"
    async with at.spawn(2, served.service, limits=LIMITS) as pool:
        slow, other = pool
        unwanted = at.rpc_call(slow, "hold")
        wanted = at.rpc_call(slow, "wedge_the_loop", str(flag))
        await abandon(unwanted, flag)
        await asyncio.sleep(2 * LIMITS.stuck_timeout)
        flag.unlink()
        await wanted
        await until(lambda: not pool.stats()["workers_stuck"])
        assert {await at.rpc_call(pool, "pid") for _ in range(2)} == {slow.pid, other.pid}


@pytest.mark.usefixtures("forked_workers")
def endless():
    while True:
        yield


async def test_leaving_a_stream_early_does_not_take_its_worker_from_the_next_calls(monkeypatch):
    monkeypatch.setattr(streaming, "_VERDICT", 30)
    async with at.spawn(2) as pool:
        async with at.rpc_stream(pool, endless) as items:
            await anext(items)
        pids = await asyncio.gather(*(at.rpc_call(pool, os.getpid) for _ in range(4)))
        assert set(pids) == {worker.pid for worker in pool}


async def test_a_call_that_another_worker_gave_up_is_seen_and_does_not_delay_closing(tmp_path):
    flag = tmp_path / "flag"
    pool = await at.spawn(2, served.service)
    await abandon(at.rpc_call(pool[0], "forward", pool[1], "wedge", str(flag)), flag)
    await until(lambda: pool.stats()["workers_stuck"] == 1 and pool.pick() is pool[0])
    assert (await pool[1].describe())["stats"]["stuck_calls"] == 1
    await at.rpc_call(pool[0], "pid")
    assert {await at.rpc_call(pool, "offloaded_pid") for _ in range(4)} == {pool[0].pid}
    await pool.aclose(1e6)


def wedged(kind, began, go):
    def wait(*items):
        began.set()
        go.wait()
        return items[0]

    def items(x):
        yield wait(x)

    async def nested(x):
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.wait_for(at.to_thread(wait, x), 100))

    return {
        "offload": at.offload(wait),
        "batched": at.batched(2)(at.offload(wait)),
        "generator": at.offload(items),
        "nested": nested,
    }[kind]


@pytest.mark.parametrize("kind", ["offload", "batched", "generator", "nested"])
async def test_a_server_is_unhealthy_while_a_thread_is_overdue(kind, local, caplog):
    began, go, service = threading.Event(), threading.Event(), at.Service()
    service.expose(wedged(kind, began, go), name="fn")
    peer = await local(service, limits=at.Limits(stuck_timeout=0.1))
    try:
        call = at.rpc_stream(peer, "fn", 1) if kind == "generator" else at.rpc_call(peer, "fn", 1)
        await until(began.is_set)
        assert at.stats()["stuck_calls"] == 0
        call._call.stop() if kind == "generator" else call.cancel()
        await until(lambda: "since its caller went" in (peer.server.why_unhealthy() or ""))
        assert at.stats()["stuck_calls"] == 1 and at.stats()["oldest_stuck_age"] >= 0.1
        assert caplog.text.count("go.wait()") == 1
    finally:
        go.set()
    await until(lambda: peer.server.why_unhealthy() is None)
    assert at.stats()["stuck_calls"] == 0


@pytest.mark.parametrize("wrap", [at.offload, lambda fn: fn], ids=["offloaded", "plain"])
async def test_a_kernel_that_runs_on_is_stuck(wrap, local):
    with SimulatedDevices() as devices:
        launched = threading.Event()

        def launch():
            tensor = devices.tensor([1.0])
            launched.set()
            return tensor

        peer = await local(wrap(launch), limits=at.Limits(stuck_timeout=0.1))
        call = at.rpc_call(peer, "launch")
        await until(lambda: launched.is_set() and at.stats()["pending_events"])
        assert at.stats()["stuck_calls"] == 0
        call.cancel()
        await until(lambda: "since its caller went" in (peer.server.why_unhealthy() or ""))
        devices.advance()
        await until(lambda: not at.stats()["stuck_calls"] and not at.stats()["pending_events"])


async def test_a_graphs_replay_that_runs_on_is_stuck():
    with SimulatedDevices() as devices, devices.use(devices.stream(0)):
        devices.auto = True
        double = at.batched(2, graphs=True)(lambda x: x * 2)
        await double.warm_up(torch.ones(1))
        await until(lambda: not at.stats()["pending_events"])
        devices.auto = False
        call = double(torch.ones(1))
        await devices.until_waited_for()
        assert at.stats()["stuck_calls"] == 0
        call.cancel()
        await until(lambda: at.stats()["stuck_calls"] == 1)
        devices.advance()
        await until(lambda: not at.stats()["stuck_calls"] and not at.stats()["pending_events"])


async def test_a_server_whose_loop_is_held_is_unhealthy(local, caplog):
    server = (await local(served.service, limits=at.Limits(stuck_timeout=0.1))).server
    for _ in range(6000):
        if complaint := server.why_unhealthy():
            break
        threading.Event().wait(0.01)
    assert "loop has been held" in complaint
    assert "in test_a_server_whose_loop_is_held_is_unhealthy" in caplog.text
    await until(lambda: server.why_unhealthy() is None)


async def test_a_peer_routes_around_a_stuck_server(tmp_path):
    flag, quick = tmp_path / "flag", at.Service()
    quick.expose(lambda: "quick", name="offloaded_pid")
    quick.expose(lambda path: None, name="wedge")
    async with (
        at.serve(served.service) as first,
        at.serve(quick) as second,
        at.connect([first.address, second.address]) as peer,
    ):
        calls = [at.rpc_call(peer, "wedge", str(flag)) for _ in range(2)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        try:
            await abandon(asyncio.gather(*calls, return_exceptions=True), flag)
            hurried = peer.with_options(timeout=10)
            assert {await at.rpc_call(hurried, "offloaded_pid") for _ in range(6)} == {"quick"}
        finally:
            flag.unlink()
        await until(lambda: not peer._suspects)


def test_stuck_threads_do_not_keep_a_process_from_exiting():
    script = Path(__file__).parent / "scripts" / "stuck_exit.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stdout) == (3, "3 stuck\nwanted work ended\nexit handler\n")
    assert done.stderr.count("leaves a stuck call") == 3, done.stderr
