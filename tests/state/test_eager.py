"""A handler's task takes its first step at once, and is otherwise like any other."""

import asyncio
import contextlib
import time

import pytest
import torch
import uvloop

import aiotensor as at
from aiotensor._state import capture
from aiotensor._state.eager import EagerTasks
from tests.state.support import hold, observe, observe_in

RUNNERS = pytest.mark.parametrize("run", [uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])


def start(coroutine):
    made = []
    capture().call(EagerTasks(asyncio.get_running_loop()).start, coroutine, list.append, made)
    return made[0]


@RUNNERS
@pytest.mark.parametrize("runtime", [at.runtime, contextlib.nullcontext])
def test_it_keeps_the_modes_of_its_first_step_to_itself(run, runtime):
    outside, inside, steps = observe(), observe_in(torch.inference_mode), []

    async def child():
        steps.append(asyncio.current_task())
        return await hold(torch.inference_mode)

    async def main():
        async with runtime():
            before = dict(vars(asyncio.get_running_loop()))
            task = start(child())
            assert steps == [task] and task is not asyncio.current_task()
            assert task in asyncio.all_tasks() and observe() == outside
            assert await task == ([inside] * 3, outside)
            assert vars(asyncio.get_running_loop()) == before

    run(main())


@RUNNERS
@pytest.mark.parametrize("runtime", [at.runtime, contextlib.nullcontext])
def test_a_callback_from_inside_its_constructor_is_not_taken_for_its_step(run, runtime):
    """As a finalizer's would be, if a collection began there."""
    seen = []

    async def main():
        loop = asyncio.get_running_loop()

        def get_debug():
            del loop.get_debug
            loop.call_soon(seen.append, "callback")
            return False

        async def child():
            seen.append("step")

        async with runtime():
            loop.get_debug = get_debug
            await start(child())
            await asyncio.sleep(0)

    run(main())
    assert seen == ["step", "callback"]


async def test_handlers_of_every_kind_start_before_the_next_request_is_decoded():
    service, events = at.Service(), []

    class Noted:
        def __getstate__(self):
            return {"sent": True}

        def __setstate__(self, state):
            events.append("decoded")

    @service.expose
    async def waits(noted):
        events.append("started")
        async with asyncio.timeout(5):
            await asyncio.sleep(0)

    @service.expose
    async def yields(noted):
        events.append("started")
        yield 1

    async with at.serve(service, allow=[Noted]) as server, at.connect(server.address) as peer:
        await peer.ping()
        first, items = at.rpc_call(peer, waits, Noted()), at.rpc_stream(peer, yields, Noted())
        async with items:
            await asyncio.gather(first, at.rpc_call(peer, waits, Noted()), anext(items))
    assert events == ["decoded", "started"] * 3


async def test_a_coroutine_that_is_returned_after_the_deadline_does_not_start(local):
    ran = []

    async def work():
        ran.append("work")

    def late():
        ran.append("late")
        time.sleep(0.15)
        return work()

    peer = await local(late)
    with pytest.raises(at.DeadlineExceeded):
        await at.rpc_call(peer.with_options(timeout=0.1), "late")
    await peer.ping()
    assert "work" not in ran


def test_on_a_loop_that_nests_a_handler_can_run_it():
    """nest_asyncio does more, but this is how it runs a loop from inside a task."""

    class Nesting(asyncio.SelectorEventLoop):
        _nest_patched = True

        def finish(self, future):
            task = asyncio.current_task()
            asyncio.tasks._leave_task(self, task)
            while not future.done():
                self._run_once()
            asyncio.tasks._enter_task(self, task)
            self._ready += [asyncio.Handle(int, (), self)] * 100  # The outer turn has counted some.
            return future.result()

    async def main():
        service, loop = at.Service(), asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context["message"]))
        service.expose(lambda: 1, name="inner")

        @service.expose
        async def outer():
            return loop.finish(at.rpc_call(peer, "inner"))

        async with at.serve(service) as server, at.connect(server.address, timeout=5) as peer:
            return await at.rpc_call(peer, outer)

    errors = []
    with asyncio.Runner(loop_factory=Nesting) as runner:
        assert runner.run(main()) == 1
    assert not errors


async def test_a_handler_that_exits_loses_no_answer_that_was_waiting_for_a_write(
    local, monkeypatch
):
    def leave():
        callee.link._writer.burst_ends = time.monotonic() + 60  # As after an earlier reply.
        raise GeneratorExit

    peer = await local(leave)
    (callee,) = peer.server._callees
    monkeypatch.setattr(asyncio.get_running_loop(), "call_exception_handler", lambda _: None)
    with pytest.raises(at.RemoteError, match="GeneratorExit"):
        await at.rpc_call(peer, "leave")
