"""Each program must see the same of `at.Future` as of `asyncio.Future`."""

import asyncio
import contextvars
import gc
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at

variable = contextvars.ContextVar("variable", default="unset")


def told(fn, *args):
    try:
        return fn(*args)
    except BaseException as error:
        return type(error), () if isinstance(error, asyncio.InvalidStateError) else error.args


def plain(text):
    return re.sub(r"0x[0-9a-f]+", "", text)


async def reprs(kind):
    pending, finished, failed, cancelled = (kind() for _ in range(4))
    pending.add_done_callback(print)
    finished.set_result([1] * 100)
    failed.set_exception(KeyError("k"))
    failed.exception()
    cancelled.cancel()
    return [plain(repr(each)) for each in (pending, finished, failed, cancelled)]


async def where_it_was_made_in_debug_mode(kind):
    asyncio.get_running_loop().set_debug(True)
    return repr(kind())


async def unretrieved_errors(kind):
    logged = []
    asyncio.get_running_loop().set_exception_handler(
        lambda _, context: logged.append((context["message"], repr(context["exception"])))
    )
    for look in lambda _: None, kind.exception, kind.result, kind.cancel:
        future = kind()
        future.set_exception(KeyError("k"))
        told(look, future)
        del future
        gc.collect(0)
    return logged


async def cancel_messages(kind):
    direct, through_a_task = kind(), kind()

    async def wait(future):
        try:
            await future
        except asyncio.CancelledError as error:
            return error.args

    tasks = [asyncio.create_task(wait(each)) for each in (direct, through_a_task)]
    await asyncio.sleep(0)
    direct.cancel("first")
    tasks[1].cancel("second")
    return await asyncio.gather(*tasks), told(through_a_task.result)


async def callbacks_contexts(kind):
    future, seen = kind(), []
    variable.set("at the add")
    future.add_done_callback(lambda _: seen.append(variable.get()))
    future.add_done_callback(lambda _: seen.append(variable.get()), context=contextvars.Context())
    variable.set("at the set")
    future.set_result(None)
    seen.append("none at once")
    await asyncio.sleep(0)
    return seen


async def a_subclass(kind):
    seen = []

    class Mine(kind):
        def __init__(self, name):
            super().__init__()
            self.name = name

        def cancel(self, msg=None):
            seen.append((self.name, msg))
            return super().cancel(msg)

    finished, cancelled = Mine("finished"), Mine("cancelled")
    asyncio.get_running_loop().call_soon(finished.set_result, StopIteration)
    waiting = asyncio.gather(cancelled)
    waiting.cancel("why")
    await asyncio.wait([waiting])
    waiting.exception()
    return await finished, repr(finished), seen, asyncio.isfuture(finished)


async def resumed_too_early(kind):
    steps = kind().__await__()
    next(steps)
    return told(next, steps)


@pytest.mark.parametrize("run", [asyncio.run, at.run])
@pytest.mark.parametrize(
    "program",
    [
        reprs,
        where_it_was_made_in_debug_mode,
        unretrieved_errors,
        cancel_messages,
        callbacks_contexts,
        a_subclass,
        resumed_too_early,
    ],
)
def test_a_program_sees_the_same(run, program):
    expected = run(program(asyncio.Future))
    assert expected and run(program(at.Future)) == expected


STEPS = ["result", "exception", "cancel", "set", "fail", "add", "remove", "turn", "done"]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 2)), max_size=12))
def test_any_sequence_of_calls_sees_the_same(steps):
    async def program(kind):
        future, seen = kind(), []
        callbacks = [lambda _, n=n: seen.append(f"callback {n}") for n in range(3)]
        for step, n in steps:
            if step == "turn":
                await asyncio.sleep(0)
            elif not (step in ("set", "fail") and future.cancelled()):  # A documented difference.
                call = {
                    "cancel": (future.cancel, n),
                    "set": (future.set_result, n),
                    "fail": (future.set_exception, KeyError(n)),
                    "add": (future.add_done_callback, callbacks[n]),
                    "remove": (future.remove_done_callback, callbacks[n]),
                }.get(step) or (getattr(future, step),)
                seen.append(repr(told(*call)))
        await asyncio.sleep(0)
        told(future.exception)
        return seen

    assert asyncio.run(program(at.Future)) == asyncio.run(program(asyncio.Future))


def test_it_is_set_at_once_before_its_loop_runs():
    with asyncio.Runner() as runner:
        finished, failed = (at.Future(loop=runner.get_loop()) for _ in range(2))
        finished.set_result(1)
        failed.set_exception(KeyError)
        assert finished.result() == 1 and type(failed.exception()) is KeyError


async def test_a_cancel_message_reaches_children_sources_and_wrappers():
    parent, source, inner = at.Future(), asyncio.Future(), asyncio.Future()
    early, wrapper = parent.then(print), at.wrap(inner)
    parent.cancel("why")
    at.wrap(source).cancel("why")
    inner.cancel("why")
    await asyncio.sleep(0)
    for future in early, parent.then(print), source, wrapper:
        assert told(future.result) == (asyncio.CancelledError, ("why",))


async def test_no_future_has_a_public_attribute_that_the_manual_lacks():
    service = at.Service()
    service.expose(abs)
    async with at.serve(service) as server, at.connect(server.address) as peer:
        futures = [
            at.ready(),
            at.to_thread(int),
            at.batched(2)(lambda batch: batch)(torch.ones(1)),
            at.rpc_call(peer, "abs", -1),
        ]
        for future in futures:
            added = {name for name in dir(future) if name[0] != "_"} - set(dir(asyncio.Future))
            assert added == {"ordered", "then", "to_torch", "context", "devices"}
        await asyncio.gather(*futures)
