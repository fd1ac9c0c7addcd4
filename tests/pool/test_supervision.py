"""Workers that die, stop, fault or can't start, and pools that close."""

import asyncio
import os
import signal
import traceback
from functools import partial

import pytest

import aiotensor as at
from aiotensor._pool import supervisor
from tests.pool import served
from tests.pool.support import children, running, until


@pytest.mark.usefixtures("forked_workers")
async def test_a_killed_worker_is_replaced_while_the_other_takes_its_calls(tmp_path, caplog):
    flag, log = tmp_path / "flag", tmp_path / "log"
    async with at.spawn(2, served.service, init=partial(served.load_unless, flag)) as pool:
        old, other = pool
        assert await at.rpc_call(other, "forward", old, "pid") == old.pid
        child = await at.rpc_call(old, served.start_child)
        tally = await at.remote(old, "Tally")
        call = at.rpc_call(old, served.note_and_hang, str(log))
        await until(log.exists)
        flag.write_text("wait")
        os.kill(old.pid, signal.SIGKILL)

        with pytest.raises(at.PeerLost) as lost:
            await call
        assert lost.value.maybe_ran
        assert pool[0].pid != old.pid
        assert {await at.rpc_call(pool, "pid") for _ in range(4)} == {other.pid}
        assert pool.stats()["workers_starting"] == 1
        assert pool.pick() is other

        waiting = at.rpc_call(pool[0], "inits"), at.rpc_call(other, "forward", pool[0], "pid")
        await other.ping()
        flag.unlink()
        assert await asyncio.gather(*waiting) == [1, pool[0].pid]
        await until(lambda: pool.stats()["worker_restarts"] == 1)
        assert {await at.rpc_call(pool, "pid") for _ in range(2)} == {pool[0].pid, other.pid}

        with pytest.raises(at.PeerLost, match=r"pool\[0\] is its replacement") as lost:
            await at.rpc_call(old, "pid")
        assert not lost.value.maybe_ran
        with pytest.raises(at.PeerLost):
            await at.rpc_call(tally, "add", 1)
        with pytest.raises(at.PeerLost):
            await at.rpc_call(other, "forward", old, "pid")
        assert log.read_text() == "ran\n"
        assert not running(child)
        assert f"worker 0 (pid {old.pid}) was ended by signal 9" in caplog.text

        spared = pool[0]
        flag.write_text("wait")
        call = at.rpc_call(other, asyncio.sleep, 1, "finished")
        await other.ping()
        os.killpg(os.getpgid(spared.pid), signal.SIGTERM)  # As when every process gets one.
        os.kill(other.pid, signal.SIGTERM)
        await until(lambda: pool[1] is not other)
        assert await call == "finished"
        assert await at.rpc_call(spared, "pid") == spared.pid

        doomed = at.rpc_call(spared, "forward", pool[1], "pid")
        await spared.ping()
        os.kill(pool[1].pid, signal.SIGKILL)
        with pytest.raises(at.PeerLost):
            await doomed


async def test_stopped_workers_are_replaced_and_calls_wait_for_one():
    limits = at.Limits(heartbeat_timeout=1)
    async with at.spawn(1, served.service, limits=limits) as pool:
        first = pool[0].pid
        os.kill(first, signal.SIGSTOP)
        with pytest.raises(at.PeerLost, match="silent"):
            await at.rpc_call(pool, "pid")
        second = pool[0].pid
        os.kill(second, signal.SIGSTOP)  # It has no link yet, and so no heartbeat.
        with pytest.raises(at.DeadlineExceeded, match="not sent"):
            await at.rpc_call(pool.with_options(timeout=0.01), "pid")
        pids = await asyncio.gather(*(at.rpc_call(pool, "pid") for _ in range(3)))
        assert pids == 3 * [pool[0].pid]
        assert not running(first) and not running(second)


@pytest.mark.usefixtures("forked_workers")
async def test_a_worker_whose_device_faults_is_replaced():
    async with at.spawn(1, served.service, init=served.load_simulated, devices="cpu") as pool:
        first = pool[0].pid
        with pytest.raises(ZeroDivisionError):
            await at.rpc_call(pool, divmod, 1, 0)
        held = at.rpc_call(pool, asyncio.sleep, 0.05, "finished")
        assert await at.rpc_call(pool, "pid") == first
        with pytest.raises(RuntimeError, match="device-side assert"):
            await at.rpc_call(pool, served.fault, loudly=True)
        second = await at.rpc_call(pool, "pid")
        assert second != first
        assert await held == "finished"

        await at.rpc_call(pool, served.fault, loudly=False)
        await until(lambda: pool[0].pid != second)


@pytest.mark.usefixtures("forked_workers")
async def test_a_failing_init_shows_its_traceback(tmp_path):
    flag = tmp_path / "flag"
    flag.touch()
    with pytest.raises(FileNotFoundError, match="no such checkpoint") as failed:
        await at.spawn(1, init=partial(served.load_unless, flag))
    assert "in load_unless" in "".join(traceback.format_exception(failed.value))
    assert (tmp_path / "flag.runs").read_text() == "x"


@pytest.mark.usefixtures("forked_workers")
async def test_a_worker_that_exits_in_init_is_an_error():
    with pytest.raises(at.PeerLost, match="exited with status 3 before it was ready"):
        await at.spawn(1, init=partial(os._exit, 3))


async def test_a_replacement_that_keeps_failing_fails_calls_until_it_can_start(
    forked_workers, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(supervisor, "PAUSES", (0, 0.01))
    flag = tmp_path / "flag"
    async with at.spawn(1, served.service, init=partial(served.load_unless, flag)) as pool:
        flag.touch()
        os.kill(pool[0].pid, signal.SIGKILL)
        # The loop is held, so the next call is the first to find that the worker is dead.
        forked_workers[0].wait(30)
        for _ in ("a call that waited", "a later one"):
            with pytest.raises(at.PeerLost, match="no such checkpoint") as lost:
                await at.rpc_call(pool, "pid")
            assert not lost.value.maybe_ran
            assert "in load_unless" in "".join(traceback.format_exception(lost.value))
        with pytest.raises(at.PeerLost, match="failed to start"):
            await at.rpc_call(pool[0], "pid")
        await until(lambda: len((tmp_path / "flag.runs").read_text()) > 7)
        assert pool.stats()["workers_failed"] == 1
        assert "FileNotFoundError" in pool.why_unhealthy()
        assert caplog.text.count("in load_unless") == 1

        flag.write_text("wait")  # An attempt that takes long holds up no call.
        for target in pool, pool[0]:
            with pytest.raises(at.PeerLost, match="no such checkpoint"):
                await at.rpc_call(target, "pid")
        flag.unlink()
        await until(lambda: pool.why_unhealthy() is None)
        assert await at.rpc_call(pool, "pid") == pool[0].pid
        assert (pool.stats()["workers_failed"], pool.stats()["worker_restarts"]) == (0, 1)


async def test_cancelling_spawn_ends_its_processes():
    before = children()
    opening = asyncio.ensure_future(at.spawn(2))
    await until(lambda: children() != before)
    opening.cancel()
    with pytest.raises(asyncio.CancelledError):
        await opening
    assert children() == before


async def test_closing_finishes_calls_and_lets_workers_exit(tmp_path):
    pool = await at.spawn(1, served.service)
    await at.rpc_call(pool, served.touch_at_exit, str(tmp_path / "exited"))
    call = at.rpc_call(pool, asyncio.sleep, 0.1, "finished")
    closings = asyncio.gather(pool.aclose(), pool.aclose())
    await asyncio.sleep(0)
    with pytest.raises(at.PeerLost, match="pool is closed") as lost:
        await at.rpc_call(pool, "pid")
    assert not lost.value.maybe_ran
    await closings
    assert await call == "finished"
    assert (tmp_path / "exited").exists()
    with pytest.raises(at.PeerLost):
        await at.rpc_call(pool[0], "pid")
    await pool.aclose()


@pytest.mark.usefixtures("forked_workers")
async def test_closing_kills_what_is_stuck_at_the_deadline():
    pool = await at.spawn(1, served.service, timeout=1e-4)
    for target in pool, pool[0]:
        with pytest.raises(at.DeadlineExceeded):
            await at.rpc_call(target, "hold")
    call = at.rpc_call(pool.with_options(timeout=None), sum, range(10**15))
    await pool.aclose(0.1)
    with pytest.raises(at.PeerLost, match="pool was closed"):
        await call
