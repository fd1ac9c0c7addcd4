"""`run` and `runtime`: the two ways to make torch's state task-local."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

import uvloop

from aiotensor._futures import fork  # noqa: F401  (it registers its hooks)
from aiotensor._futures.default_executor import DefaultExecutor
from aiotensor._state import hooked_loops, turn_off, turn_on
from aiotensor._state.snapshot import current, switch
from aiotensor._telemetry import metrics, otel

T = TypeVar("T")

metrics.loop_sources.append(lambda: list(hooked_loops))


def run(main: Coroutine[Any, Any, T], *, debug: bool | None = None) -> T:
    """Run `main` on a new uvloop loop, inside a runtime, as `asyncio.run` would.

    The runtime lasts until leftover tasks and generators have ended. The calling thread's state
    is afterwards what it was before.

    `debug` turns on asyncio's debug mode, and logs each line that makes the loop wait for a device.
    By default `AIOTENSOR_DEBUG` decides.
    """
    if not asyncio.iscoroutine(main):
        raise TypeError(f"aiotensor.run() takes a coroutine, as in run(main()), not {main!r}")
    if asyncio._get_running_loop() is not None:
        main.close()
        raise RuntimeError(
            "aiotensor.run() can't be called from a running event loop, as in a notebook; "
            "write `async with aiotensor.runtime(): await main()` there"
        )
    if debug is None and debug_by_environment():
        debug = True
    with current().entered(), contextlib.ExitStack() as stack:
        runner = asyncio.Runner(debug=debug, loop_factory=uvloop.new_event_loop)
        loop = runner.get_loop()
        loop.set_default_executor(DefaultExecutor())
        scheduler = turn_on(loop)
        stack.callback(turn_off, loop)
        stack.enter_context(_observed(loop, debug))

        async def lead() -> T:
            scheduler.leaders[_current_task()] += 1
            return await main

        with runner:
            return runner.run(lead())


@contextlib.asynccontextmanager
async def runtime(*, debug: bool | None = None) -> AsyncIterator[None]:
    """Make state task-local in a loop that someone else runs, for this task and all others.

    Blocks may nest or overlap, and may end in another task than the one that began them.
    Entering yields to the loop once. The last exit leaves the loop as it was, as soon as no
    other task is inside a context.

    `debug` is as for `run`, but leaves asyncio's debug mode to the loop's owner.
    """
    task = _current_task()
    loop, state = task.get_loop(), current()
    scheduler = turn_on(loop)
    scheduler.leaders[task] += 1
    try:
        # This step, and those already scheduled, were scheduled before the loop was hooked.
        await asyncio.sleep(0)
        switch(current(), state)
        with _observed(loop, debug_by_environment() if debug is None else debug):
            yield
    finally:
        scheduler.leaders[task] -= 1
        if not scheduler.leaders[task]:
            del scheduler.leaders[task]
        turn_off(loop)


def _observed(
    loop: asyncio.AbstractEventLoop, debug: bool | None
) -> contextlib.AbstractContextManager[None]:
    otel.publish_metrics()
    if not debug:
        return contextlib.nullcontext()
    from aiotensor._telemetry.debug import debugging

    return debugging(loop)


def debug_by_environment() -> bool:
    value = os.environ.get("AIOTENSOR_DEBUG", "").strip().lower()
    return value not in ("", "0", "false", "no", "off")


def _current_task() -> "asyncio.Task[Any]":
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    if task is None:
        raise RuntimeError(
            "aiotensor.runtime() must be entered in an asyncio task. Start one with "
            "aiotensor.run(main()); trio is not supported, so with anyio use backend='asyncio'"
        )
    return task
