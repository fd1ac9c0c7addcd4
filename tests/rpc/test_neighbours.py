"""One caller's timeout, cancellation or exit harms no other, and nothing starts after it ended."""

import asyncio
import functools
import sys
import threading
import time

import pytest

import aiotensor as at
from tests.rpc.waiting import logged, until
from tests.wrappers import WRAPPERS, each_wrapper


async def give_up(peer, how, name, started):
    """Make a call, and end it once its handler has `started()`."""
    call = at.rpc_call(peer.with_options(timeout=0.3 if how == "deadline" else 30), name)
    await until(started)
    if how == "cancel":
        call.cancel()
    with pytest.raises(at.DeadlineExceeded if how == "deadline" else asyncio.CancelledError):
        await call
    await peer.ping()


@pytest.fixture
async def slow(local):
    """Ways to make a future that gives 1 once `slow.go` is set."""
    go = threading.Event()

    async def coroutine():
        await until(go.is_set)
        return 1

    def blocking():
        return int(go.wait(30))

    def bare(make):
        future = make()
        setting = asyncio.ensure_future(coroutine())
        setting.add_done_callback(lambda _: future.done() or future.set_result(1))
        return future

    peer = await local(coroutine)
    makers = {
        "task": lambda: asyncio.ensure_future(coroutine()),
        "asyncio": lambda: bare(asyncio.Future),
        "ours": lambda: bare(at.Future),
        "thread": lambda: at.to_thread(blocking),
        "then": lambda: at.to_thread(blocking).then(int),
        "then async": lambda: at.ready().then(lambda _: coroutine()),
        "wrap": lambda: at.wrap(coroutine()),
        "call": lambda: at.rpc_call(peer, coroutine),
        "batched": lambda: at.batched(2)(at.offload(lambda items: [blocking()]))(0),
    }
    yield go, makers
    go.set()


KINDS = ["task", "asyncio", "ours", "thread", "then", "then async", "wrap", "call", "batched"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", ["returns", "returns from async", "shields"])
async def test_a_kept_future_survives_its_first_and_only_caller(local, slow, kind, style):
    (go, makers), cache = slow, {}

    def get():
        if not cache:
            cache["future"] = makers[kind]()
        return cache["future"]

    async def returns():
        return get()

    async def shields():
        return await asyncio.shield(get())

    service = at.Service()
    service.expose({"returns": get, "shields": shields}.get(style, returns), name="get")
    peer = await local(service)
    await give_up(peer, "cancel", "get", lambda: cache)
    later = at.rpc_call(peer, "get")
    go.set()
    assert await later == 1


@pytest.mark.parametrize("kind", ["task", "asyncio", "ours", "thread", "call"])
@pytest.mark.parametrize("how", ["cancel", "deadline"])
async def test_a_future_that_two_handlers_await_survives_one(local, slow, kind, how):
    (go, makers), cache, log = slow, {}, []

    async def get():
        log.append("started")
        if not cache:
            cache["future"] = makers[kind]()
        try:
            return await cache["future"]
        finally:
            log.append("ended")

    peer = await local(get)
    leaving = asyncio.ensure_future(give_up(peer, how, "get", lambda: len(log) == 2))
    await until(lambda: log)
    staying = at.rpc_call(peer, get)
    await leaving
    await until(lambda: "ended" in log)
    go.set()
    assert await staying == 1


@pytest.mark.parametrize("link", ["wrap", "ordered", "then"])
async def test_a_shared_future_survives_a_handler_that_reached_it_through_ours(local, slow, link):
    (go, makers), log = slow, []
    shared = makers["task" if link == "wrap" else "ours"]()

    async def staying():
        return await shared

    def leaving():
        log.append("started")
        if link == "then":
            return at.ready().then(lambda _: shared)
        return at.wrap(shared) if link == "wrap" else shared.ordered()

    peer = await local(staying, leaving)
    call = at.rpc_call(peer, staying)
    await give_up(peer, "cancel", "leaving", lambda: log)
    go.set()
    assert await call == 1


@pytest.mark.parametrize("kind", ["task", "thread", "then", "wrap", "call", "batched"])
async def test_a_future_that_only_its_call_holds_is_cancelled_with_it(local, slow, kind):
    outcomes = []

    def get():
        future = slow[1][kind]()
        outcomes.append("made")
        future.add_done_callback(lambda done: outcomes.append(done.cancelled()))
        return future

    await give_up(await local(get), "cancel", "get", lambda: outcomes)
    await until(lambda: len(outcomes) == 2)
    assert outcomes[1] is True


@pytest.mark.parametrize("how", ["cancel", "deadline"])
@pytest.mark.parametrize("what", ["call", "coroutine", "thread", "gather"])
async def test_shield_protects_a_nested_call(local, how, what):
    log, go = [], asyncio.Event()

    async def write():
        log.append("started")
        await go.wait()
        log.append("written")

    inner = await local(write)

    async def nested():
        await at.rpc_call(inner, write)

    def on_thread():
        with at.connect_sync(inner.server.address) as blocking:
            blocking.call(write)

    make = {
        "call": lambda: at.rpc_call(inner, write),
        "coroutine": nested,
        "thread": lambda: at.to_thread(on_thread),
        "gather": lambda: asyncio.gather(at.rpc_call(inner, write)),
    }[what]

    async def shielded():
        await asyncio.shield(make())

    await give_up(await local(shielded), how, "shielded", lambda: log)
    await asyncio.sleep(0.05)
    go.set()
    await until(lambda: "written" in log)


async def test_a_nested_call_that_expired_in_a_held_callees_socket_never_starts(peer, local):
    async def front():
        await at.rpc_call(peer, "note", "late")

    hasty = (await local(front)).with_options(timeout=0.1)
    held = at.rpc_call(peer, "hold_loop", 0.6)
    await asyncio.sleep(0.1)
    with pytest.raises(at.DeadlineExceeded):
        await at.rpc_call(hasty, front)
    await held
    assert await at.rpc_call(peer, "take_log") == []


async def test_a_call_that_a_handler_started_but_had_yet_to_await_is_cancelled(peer, local):
    started = []

    async def front():
        call = at.rpc_call(peer, "sleep", 60)
        started.append(await logged(peer, "sleeping"))
        await asyncio.Event().wait()
        await call

    await give_up(await local(front), "cancel", "front", lambda: started)
    await logged(peer, "cancelled")


@each_wrapper
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("error", [SystemExit(2), KeyboardInterrupt()], ids=["exit", "interrupt"])
async def test_an_exit_on_a_thread_fails_its_call_alone(local, wrapper, batched, error):
    @at.offload
    def run(value):
        if value in ("bad", ["bad"]) or (batched and "bad" in value):
            raise error
        return value

    service = at.Service()
    service.expose(at.batched(4)(wrapper(run)) if batched else wrapper(run), name="run")
    peer = await local(service)
    calls = (at.rpc_call(peer, "run", value) for value in ("good", "bad", "good"))
    before, bad, after = await asyncio.gather(*calls, return_exceptions=True)
    assert (before, after, bad.type_name) == ("good", "good", type(error).__name__)


async def test_an_exit_in_an_offloaded_constructor_or_generator_fails_its_call_alone(local):
    class Exits:
        @at.offload
        def __init__(self):
            sys.exit(2)

    @at.offload
    def items():
        yield sys.exit(2)

    peer = await local(Exits, items)
    with pytest.raises(at.RemoteError, match="SystemExit"):
        await at.remote(peer, Exits)
    with pytest.raises(at.RemoteError, match="SystemExit"):
        await anext(at.rpc_stream(peer, items))
    assert await peer.ping()


async def test_a_call_for_which_no_thread_could_start_never_runs(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    log = []
    note = at.offload(log.append)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        note("failed")
    await note("retried")
    assert log == ["retried"]


@pytest.mark.parametrize("wrapper", ["bare", "plain", "partial", "coroutine"])
@pytest.mark.parametrize("how", ["deadline", "cancel", "held loop"])
async def test_an_item_whose_caller_went_is_taken_out_of_a_waiting_batch(local, wrapper, how):
    seen, go = [], threading.Event()

    @at.batched(2)
    @WRAPPERS[wrapper]
    @at.offload
    def run(items):
        seen.append(items)
        assert go.wait(30)
        return items

    service = at.Service()
    service.expose(run, name="run")
    peer = await local(service)
    calls = [at.rpc_call(peer, "run", "busy")]
    await until(lambda: seen)
    calls.append(at.rpc_call(peer, "run", "patient"))
    leaving = at.rpc_call(peer.with_options(timeout=30 if how == "cancel" else 0.3), "run", "gone")
    await peer.ping()
    await until(lambda: not at.stats()["batch_queue"])
    await peer.ping()
    if how == "cancel":
        leaving.cancel()
    elif how == "held loop":
        time.sleep(0.35)
        go.set()
        time.sleep(0.05)
    await asyncio.gather(leaving, return_exceptions=True)
    await peer.ping()
    go.set()
    assert await asyncio.gather(*calls) == ["busy", "patient"]
    assert seen == [["busy"], ["patient"]]


async def test_a_decorated_call_expires_in_its_lane_while_the_loop_is_held(local):
    log, go = [], threading.Event()

    @at.offload
    def run(name):
        log.append(name)
        assert go.wait(30)

    service = at.Service()
    service.expose(functools.partial(run), name="run")
    peer = await local(service)
    first, late = (at.rpc_call(peer.with_options(timeout=t), "run", t) for t in (30, 0.2))
    await peer.ping()
    time.sleep(0.25)
    go.set()
    time.sleep(0.05)
    await asyncio.gather(first, late, return_exceptions=True)
    assert log == [30]


async def test_a_callers_text_reaches_the_log_escaped(local, caplog):
    async def dirty(text):
        try:
            await asyncio.Event().wait()
        finally:
            raise ValueError(text)

    peer = (await local(dirty)).with_options(timeout=0.1)
    with pytest.raises(at.DeadlineExceeded):
        await at.rpc_call(peer, dirty, "\x1b[2Jcleared")
    await until(lambda: caplog.records)
    assert "\\x1b[2Jcleared" in caplog.records[0].getMessage()
    assert not caplog.records[0].exc_info


@pytest.mark.parametrize("how", ["then", "two", "batched"])
async def test_work_that_an_expired_handler_queued_never_starts(local, how):
    log, go = [], threading.Event()
    work = at.offload(lambda name: log.append(name) if name else go.wait(30))

    async def two():
        first, second = work("first"), work("second")
        return await first, await second

    service = at.Service()
    service.expose(work, name="work")
    handlers = {"then": lambda: work("then").then(str), "two": two}
    batched = at.batched(2)(at.offload(log.extend))
    service.expose(handlers.get(how, lambda: batched("item").then(str)), name="late")
    peer = await local(service)
    busy = at.rpc_call(peer, "work", None)
    with pytest.raises(at.DeadlineExceeded):
        await at.rpc_call(peer.with_options(timeout=0.1), "late")
    await asyncio.sleep(0.05)
    go.set()
    await asyncio.gather(busy, at.rpc_call(peer, "work", "after"))
    assert log == ["after"]
