"""The asyncio side of futures: settling, chaining, flattening, cancelling."""

import asyncio
import concurrent.futures
import contextvars
import gc
import os
import threading
import traceback
import weakref

import anyio
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at


async def test_it_is_an_asyncio_future():
    first, second, never = at.Future(), at.ready(2), at.Future()
    assert asyncio.isfuture(first)
    asyncio.get_running_loop().call_soon(first.set_result, 1)
    assert await asyncio.gather(first, second) == [1, 2]
    assert (await asyncio.wait([first, never], timeout=0))[0] == {first}
    with anyio.move_on_after(0) as scope:
        await never
    assert scope.cancelled_caught
    assert never.cancelled()


def test_no_loop_says_what_to_do():
    with pytest.raises(RuntimeError, match=r"aiotensor\.run"):
        at.ready(1)


@pytest.mark.parametrize("fail", [False, True])
async def test_set_from_another_thread(fail):
    future = at.Future()
    setter = future.set_exception if fail else future.set_result
    threading.Thread(target=setter, args=(KeyError("k"),)).start()
    [outcome] = await asyncio.gather(future, return_exceptions=True)
    assert type(outcome) is KeyError
    assert (future.exception() is not None) == fail


async def test_set_twice_is_refused_but_late_after_a_cancel_is_ignored():
    future, cancelled = at.ready(1), at.Future()
    with pytest.raises(asyncio.InvalidStateError):
        future.set_result(2)
    cancelled.cancel()
    cancelled.set_result(1)
    cancelled.set_exception(ValueError())
    assert cancelled.cancelled()


class Own:
    def __init__(self):
        self.me = self


@pytest.mark.parametrize("value", [Own(), lambda: 0, threading.Lock(), Own, at.Future])
async def test_then_may_return_any_object(sim_devices, value):
    sim_devices.auto = True
    assert await at.ready().then(lambda _: value) is value


async def _coroutine(value):
    await asyncio.sleep(0)
    return value


def _finished(future, value):
    future.set_result(value)
    return future


WRAPPERS = [
    at.ready,
    _coroutine,
    lambda value: asyncio.ensure_future(_coroutine(value)),
    lambda value: _finished(concurrent.futures.Future(), value),
    lambda value: _finished(torch.futures.Future(), value),
    lambda value: at.to_thread(lambda: value),
    lambda value: at.ready().then(lambda _: value),
]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(WRAPPERS), max_size=8))
def test_any_nesting_is_flattened(wrappers):
    def nest(value):
        for wrapper in wrappers:
            value = wrapper(value)
        return value

    async def main():
        return await at.ready(7).then(nest)

    assert at.run(main()) == 7


async def test_a_chain_100_000_deep():
    first = last = at.Future()
    for _ in range(100_000):
        last = last.then(lambda n: n + 1)
    first.set_result(0)
    assert await last == 100_000


@pytest.mark.parametrize("ending", ["result", "error", "cancel"])
async def test_futures_returned_30_000_deep(ending):
    bottom = at.Future()

    def descend(n):
        return at.ready(n - 1).then(descend) if n else bottom

    top = descend(30_000)
    if ending == "result":
        bottom.set_result("found")
        assert await top == "found"
    elif ending == "error":
        bottom.set_exception(KeyError)
        with pytest.raises(KeyError):
            await top
    else:
        top.cancel()
        assert bottom.cancelled()


async def test_a_future_that_waits_for_itself_fails():
    parent = at.Future()
    child = parent.then(lambda _: child)
    parent.set_result(None)
    with pytest.raises(TypeError, match="itself"):
        await child


async def test_an_error_skips_callbacks_and_keeps_its_traceback():
    def culprit(_):
        raise LookupError("here")

    ran = []
    with pytest.raises(LookupError, match="here") as caught:
        await at.ready().then(culprit).then(ran.append).then(ran.append)
    assert not ran
    assert "culprit" in "".join(traceback.format_exception(caught.value))


async def test_stop_iteration_does_not_hang_the_awaiter():
    for future in (at.ready(iter(())).then(next), at.to_thread(next, iter(()))):
        with pytest.raises(RuntimeError, match="StopIteration"):
            await future


async def test_an_unseen_error_is_logged_once(logged):
    at.ready(0).then(lambda n: 1 / n).then(print).then(print)
    gc.collect()
    [context] = logged
    assert type(context["exception"]) is ZeroDivisionError
    assert context["exception"].__traceback__ is not None


async def test_cancellation_goes_down_and_inward_but_not_up():
    parent, inner = at.Future(), at.Future()
    child = parent.then(lambda _: inner)
    sibling, grandchild = parent.then(str), child.then(str)
    parent.then(pytest.fail).cancel()
    parent.set_result(1)
    child.cancel()
    assert inner.cancelled()
    assert grandchild.cancelled()
    assert (await parent, await sibling) == (1, "1")


@pytest.mark.parametrize("started", [False, True])
async def test_cancellation_reaches_an_async_callback(started, recwarn):
    events = []

    async def callback(_):
        try:
            await asyncio.Event().wait()
        finally:
            events.append("cleaned up")

    child = at.ready().then(callback)
    if started:
        await asyncio.sleep(0)
    child.cancel()
    for _ in range(3):
        await asyncio.sleep(0)
    gc.collect()
    assert events == ["cleaned up"] * started
    assert not [warning for warning in recwarn if "never awaited" in str(warning.message)]


async def test_cancelling_an_ordered_wait_cancels_the_future():
    future = at.Future()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future.ordered(), 0.001)
    assert future.cancelled()


async def test_a_callback_has_the_modes_and_variables_of_whoever_attached_it():
    variable, future = contextvars.ContextVar("variable"), at.Future()
    variable.set("attacher")
    with torch.no_grad():
        child = future.then(lambda _: (torch.is_grad_enabled(), variable.get()))
    variable.set("setter")
    future.set_result(None)
    assert torch.is_grad_enabled()
    assert await child == (False, "attacher")


async def test_a_task_with_no_variables_yet_resumes_in_its_own_context():
    variable = contextvars.ContextVar("variable")

    async def set_after_awaiting():
        await at.to_thread(int)
        variable.set("kept")
        await asyncio.sleep(0)
        return variable.get(None)

    assert await asyncio.create_task(set_after_awaiting(), context=contextvars.Context()) == "kept"


class Client:
    """Like a peer, or a database pool: awaiting it connects it, and gives it back."""

    awaited = 0

    def __await__(self):
        self.awaited += 1
        assert self.awaited < 10
        yield
        return self


async def test_flattening_ends_at_what_awaits_to_itself():
    client = Client()
    assert await at.wrap(client) is client
    assert await at.ready().then(lambda _: client) is client
    assert await at.ready().then(lambda _: _coroutine(client)) is client


@pytest.mark.parametrize("wrapper", WRAPPERS)
async def test_an_event_that_is_refused_deep_inside_fails_the_future(
    sim_devices, monkeypatch, wrapper
):
    def refuse(event):
        raise ValueError("never recorded")

    sim_devices.auto = True
    monkeypatch.setattr(sim_devices, "adopt", refuse)
    child = at.ready().then(lambda _: wrapper(sim_devices.stream().record_event()))
    with pytest.raises(ValueError, match="never recorded"):
        await asyncio.wait_for(child, 3)


async def test_then_names_a_context_of_the_wrong_kind():
    with pytest.raises(TypeError, match="current_context"):
        at.ready().then(print, context=contextvars.Context())


async def test_a_parent_lets_go_of_a_cancelled_child():
    parent, callback = at.Future(), lambda _: None
    child, sibling = parent.then(callback), parent.then(str)
    references = weakref.ref(child), weakref.ref(callback)
    child.cancel()
    del child, callback
    assert [reference() for reference in references] == [None, None]
    parent.set_result(1)
    assert await sibling == "1"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_callbacks_run_in_a_process_that_a_callback_forked(sim_devices):
    def fork(_):
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]
        ran = []
        try:
            future = at.Future(loop=asyncio.new_event_loop())
            future._set_host_result(None)
            future.then(ran.append)
        finally:
            os._exit(not ran)

    sim_devices.auto = True
    assert await at.ready().then(fork) == 0
