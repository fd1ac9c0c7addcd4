"""Tasks with random nested contexts, cancellations and children see what they see alone."""

import asyncio
import contextlib
import sys
from functools import partial

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aiotensor._internals import fingerprint
from aiotensor._state import capture, snapshot, start_task
from aiotensor.testing import SimulatedDevices
from tests.state.support import CONTEXTS, HOSTS, UNDOING, observe

STREAMS = ["stream 0", "stream 1", "stream 2"]
SPAWNERS = {
    "create_task": asyncio.create_task,
    "Task": asyncio.Task,
    "start_task": lambda coro: start_task(coro, capture(), loop=asyncio.get_running_loop()),
}
if sys.version_info >= (3, 12):
    SPAWNERS["eager"] = lambda coro: asyncio.eager_task_factory(asyncio.get_running_loop(), coro)

# A ban on hooks can't be nested with hooks; test_tasks.py covers it.
names = st.sampled_from([*(name for name in CONTEXTS if name != "no hooks"), *UNDOING, *STREAMS])
waits = st.sampled_from([("yield",), ("yield",), ("future",), ("cancel",)])


def nest(inner):
    block = st.tuples(st.just("with"), names, inner)
    child = st.tuples(st.just("child"), st.sampled_from(list(SPAWNERS)), inner)
    catch = st.tuples(st.just("catch"), st.none(), inner)
    return st.lists(block | block | child | catch | waits, min_size=1, max_size=3)


bodies = st.recursive(st.lists(waits, min_size=1, max_size=2), nest, max_leaves=6)
programs = st.lists(st.tuples(st.just("with"), names, bodies), min_size=1, max_size=2)


async def perform(program, log, contexts, spawn):
    """With `spawn` None this never suspends: it is the task running alone, with no loop."""
    for kind, *details in program:
        try:
            if kind == "with":
                with contexts[details[0]]():
                    await perform(details[1], log, contexts, spawn)
            elif kind == "catch":
                await caught(details[1], log, contexts, spawn)
            elif kind == "child":
                log.append(child_log := [])
                child = caught(details[1], child_log, contexts, spawn)
                await child if spawn is None else spawn(details[0], child)
            elif spawn is not None:
                await wait(kind)
            elif kind == "cancel":
                raise asyncio.CancelledError
        finally:
            log.append(observe())


async def caught(*args):
    with contextlib.suppress(asyncio.CancelledError):
        await perform(*args)


async def wait(kind):
    if kind == "yield":
        return await asyncio.sleep(0)
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    wake = asyncio.current_task().cancel if kind == "cancel" else partial(future.set_result, None)
    loop.call_soon(wake)
    return await future


def alone(program, contexts):
    log = []
    with pytest.raises(StopIteration):
        caught(program, log, contexts, None).send(None)
    return log


async def together(tasks, contexts, spawners):
    running, logs = [], [[] for _ in tasks]

    def spawn(how, coro):
        running.append(spawners[how](coro))

    for program, log in zip(tasks, logs, strict=True):
        spawn("create_task", caught(program, log, contexts, spawn))
    while running:
        await running.pop()
    return logs


@pytest.mark.parametrize("host", [*HOSTS, "no runtime", "no fingerprint"])
@settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(programs, min_size=2, max_size=6))
def test_tasks_observe_what_they_observe_alone(host, tasks):
    with SimulatedDevices() as sim, contextlib.ExitStack() as stack:
        contexts = CONTEXTS | UNDOING
        contexts |= {name: partial(sim.use, sim.stream(i % 2)) for i, name in enumerate(STREAMS)}
        run, spawners = HOSTS.get(host, HOSTS["at.run"]), SPAWNERS
        if host == "no runtime":
            run, spawners = asyncio.run, dict.fromkeys(SPAWNERS, SPAWNERS["start_task"])
        if host == "no fingerprint":
            stack.callback(snapshot.refresh_views)
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(fingerprint, "_spans", [])
            snapshot.refresh_views()
        before, expected = observe(), [alone(program, contexts) for program in tasks]
        assert run(together(tasks, contexts, spawners)) == expected
        assert observe() == before
