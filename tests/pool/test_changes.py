"""`on_start`, `check`, `start_timeout`, `resize` and `reload`."""

import asyncio
import importlib
import os
import signal
from contextlib import asynccontextmanager
from functools import partial

import pytest

import aiotensor as at
from tests.pool import served
from tests.pool.support import running, until

pytestmark = pytest.mark.usefixtures("forked_workers")


async def give_weights(worker):
    await asyncio.sleep(0.02)
    await at.rpc_call(worker, "put", "weights", "today's")


@asynccontextmanager
async def traffic(pool):
    """Calls all along. Each must succeed, and find what `on_start` brought."""
    going, answers = True, []

    async def client(seconds):
        while going:
            answers.append(await at.rpc_call(pool, "get", "weights", seconds))

    clients = asyncio.gather(*map(client, [0.001, 0.01, 0.05]))
    try:
        yield
    finally:
        going = False
        await clients
    assert set(answers) == {"today's"}


async def versions(pool):
    return [await at.rpc_call(worker, "get", "version") for worker in pool]


async def test_no_call_reaches_a_replacement_before_on_start_has_returned():
    started, go, weights = [], asyncio.Event(), 1

    async def on_start(worker):
        started.append(worker)
        await go.wait()
        await at.rpc_call(worker, "put", "weights", weights)

    go.set()
    async with at.spawn(2, served.service, on_start=on_start) as pool:
        assert sorted(started, key=lambda worker: worker.index) == list(pool)
        go.clear()
        weights = 2
        os.kill(pool[0].pid, signal.SIGKILL)
        await until(lambda: len(started) == 3)
        direct = at.rpc_call(pool[0], "get", "weights")
        passed_on = at.rpc_call(pool[1], "forward", pool[0], "get", "weights")
        assert {await at.rpc_call(pool, "pid") for _ in range(4)} == {pool[1].pid}
        go.set()
        assert await asyncio.gather(direct, passed_on) == [2, 2]
        assert await at.rpc_call(started[-1], "pid") == pool[0].pid


@pytest.mark.parametrize("fails", [False, True])
async def test_an_update_during_a_reload_reaches_the_worker_that_serves_afterwards(fails):
    given, updated = asyncio.Event(), asyncio.Event()

    async def on_start(worker):
        await at.rpc_call(worker, "put", "weights", 1)
        given.set()
        await updated.wait()
        if reloading and fails:
            raise OSError("the trainer is away")

    reloading = None
    updated.set()
    async with at.spawn(1, served.service, on_start=on_start) as pool:
        given.clear(), updated.clear()
        reloading = asyncio.gather(pool.reload(), return_exceptions=True)
        await given.wait()
        update = at.rpc_all(pool, "put", "weights", 2)
        assert await at.rpc_call(pool, "get", "weights") == 1
        updated.set()
        await update
        assert await at.rpc_call(pool, "get", "weights") == 2
        assert isinstance((await reloading)[0], OSError) == fails


async def cancelled_wait(worker):
    (future := asyncio.Future()).cancel()
    await future


@pytest.mark.parametrize(
    ("on_start", "error"),
    [
        (lambda worker: at.rpc_call(worker, divmod, 1, 0), ZeroDivisionError),
        (cancelled_wait, RuntimeError),
    ],
)
async def test_a_failing_on_start_fails_spawn(on_start, error):
    with pytest.raises(error):
        await at.spawn(1, on_start=on_start)


@pytest.mark.parametrize("step", ["init", "on_start"])
async def test_a_start_that_hangs_is_ended(step, tmp_path):
    (flag := tmp_path / "flag").write_text("wait")
    hooks = {"init": partial(served.load_unless, flag), "on_start": lambda _: asyncio.Future()}
    with pytest.raises(at.DeadlineExceeded, match="start_timeout"):
        await at.spawn(1, limits=at.Limits(start_timeout=0.3), **{step: hooks[step]})


async def test_a_worker_whose_check_fails_or_hangs_is_replaced(caplog):
    limits = at.Limits(stuck_timeout=0.4)
    spawning = at.spawn(4, served.service, on_start=give_weights, check=served.check, limits=limits)
    async with spawning as pool:
        *sick, well = pool
        for worker, trouble in zip(sick, ["raises", "hangs", "blocks"], strict=True):
            await at.rpc_call(worker, "put", "trouble", trouble)
        await until(lambda: pool.stats()["worker_restarts"] == 3)
        assert not any(running(worker.pid) for worker in sick)
        assert await at.rpc_call(well, "get", "checks") >= 1
    for text in "the model gives NaN", "it has not returned", "has been held":
        assert text in caplog.text
    assert "before on_start" not in caplog.text


async def test_a_check_does_not_hold_being_busy_against_a_worker():
    limits = at.Limits(stuck_timeout=0.3, close_timeout=0.1)
    async with at.spawn(1, served.service, check=served.check_on_the_thread, limits=limits) as pool:
        await asyncio.gather(*(at.rpc_call(pool, "occupy", seconds) for seconds in (1.7, 0.3)))
        assert await at.rpc_call(pool, "get", "checks") >= 1
        assert pool.stats()["worker_restarts"] == 0


async def test_resizing_loses_no_call():
    init = partial(served.load_version, 1, fails_in=3)
    async with at.spawn(1, served.service, init=init, on_start=give_weights) as pool, traffic(pool):
        await pool.resize(3)
        assert [worker.index for worker in pool] == [0, 1, 2] and pool.stats()["workers"] == 3
        with pytest.raises(FileNotFoundError):
            await pool.resize(5)
        assert len(pool) == pool.stats()["workers"] == 3

        first, _, last = pool
        passed_on = at.rpc_call(first, "forward", last, "get", "version", 0.2)
        await pool.resize(1)
        assert await passed_on == 1
        assert list(pool) == [first] and not running(last.pid)
        assert pool.stats()["worker_restarts"] == 0
        for size, error in (0, ValueError), (1.5, TypeError):
            with pytest.raises(error):
                await pool.resize(size)
    with pytest.raises(at.PeerLost, match="pool is closed"):
        await pool.resize(2)


async def test_reloading_loses_no_call_and_a_failure_keeps_the_old_version(caplog):
    init = partial(served.load_version, 1)
    async with at.spawn(2, served.service, init=init, on_start=give_weights) as pool:
        async with traffic(pool):
            old = list(pool)
            with pytest.raises(FileNotFoundError, match="no such checkpoint"):
                await pool.reload(partial(served.load_version, 2, fails_in=0))
            assert list(pool) == old
            with pytest.raises(FileNotFoundError):
                await pool.reload(partial(served.load_version, 2, fails_in=1))
            assert await versions(pool) == [1, 1]

            await asyncio.gather(pool.reload(partial(served.load_version, 3)), pool.reload())
            assert await versions(pool) == [3, 3]
            assert not any(running(worker.pid) for worker in old)

            first = pool[0]
            reloading = asyncio.create_task(pool.reload(partial(served.load_version, 4)))
            await until(lambda: pool[0] is not first and pool[0].connected)
            reloading.cancel()
            await pool.resize(2)  # It waits its turn.
            assert await versions(pool) == [3, 3]
        assert not caplog.records

        os.kill((killed := pool[0]).pid, signal.SIGKILL)
        await until(lambda: pool[0] is not killed)
        assert await versions(pool) == [3, 3]


async def test_a_retired_worker_finishes_its_streams_and_serves_objects_that_are_in_use():
    async with at.spawn(1, served.service, limits=at.Limits(close_timeout=0.3)) as pool:
        old, tally, read = pool[0], await at.remote(pool, "Tally"), []
        async for number in at.rpc_stream(pool.with_options(window=2), "count", 10):
            if not read:
                await pool.reload()  # It can't wait for this very stream.
            read.append(number)
        assert read == list(range(10)) and pool[0] is not old
        assert await at.rpc_call(tally, "add", 2) == 2
        await until(lambda: not running(old.pid))


async def test_a_reload_cures_a_pool_that_cannot_start_and_closing_ends_one(tmp_path):
    flag, runs = tmp_path / "flag", tmp_path / "flag.runs"
    async with at.spawn(1, served.service, init=partial(served.load_unless, flag)) as pool:
        flag.write_text("wait")
        os.kill(pool[0].pid, signal.SIGKILL)
        await until(lambda: runs.read_text() == "xx")
        waiting = [at.rpc_call(to, "get", "version") for to in (pool, pool[0])]
        await pool.reload(partial(served.load_version, 2))
        assert await asyncio.gather(*waiting) == [2, 2]

        reloading = asyncio.create_task(pool.reload(partial(served.load_unless, flag)))
        await until(lambda: runs.read_text() == "xxx")
    with pytest.raises(at.PeerLost, match="pool is closed"):
        await reloading


async def test_a_reload_imports_modules_afresh(tmp_path, monkeypatch):
    source = "import aiotensor as at\nservice = at.Service()\n@service.expose\ndef f(): return {}\n"
    (file := tmp_path / "reloaded_app.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    async with at.spawn(1, importlib.import_module("reloaded_app").service) as pool:
        file.write_text(source.format(22))
        await pool.reload()
        assert await at.rpc_call(pool, "f") == 22
