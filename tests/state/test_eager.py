"""A handler's task takes its first step at once, and is otherwise like any other."""

import asyncio
import contextlib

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
