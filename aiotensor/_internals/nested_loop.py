"""Running a second event loop on a thread whose own loop is in the middle of a step.

DDP calls its hooks inside `backward()`, which a task may have called, and an `async def` hook needs
a loop that turns meanwhile. asyncio allows a thread one running loop and, from Python 3.14 on, one
running task. So both are set aside, and are put back however the block ends.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from aiotensor._internals import startup_check


@contextmanager
def outside_running_loop() -> Iterator[None]:
    """In the block, this thread has no running loop and no running task."""
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    if task is not None:
        _leave_task(task.get_loop(), task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if task is not None:
            _enter_task(task.get_loop(), task)


with startup_check("asyncio's running loop and task"):
    _enter_task, _leave_task = asyncio._enter_task, asyncio._leave_task
    with outside_running_loop():
        assert asyncio._get_running_loop() is None
