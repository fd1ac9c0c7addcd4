"""Telling, from inside `loop.call_soon`, that a task is being created.

asyncio has no hook for a new task: a task factory misses `asyncio.Task(...)`. But every task's
constructor passes its first step to `loop.call_soon`, so this module says what a step looks like.
A step whose task is not the running one is a first step, since a task schedules its later steps
from inside the one before.

An eager task (Python 3.12) would take its first step in the constructor, unseen. It does so only
if `loop.is_running()` returns the very object `True`. Given `RUNNING`, which is as true to everyone
else, it calls `call_soon` like any other task, and the hook can take that step with `step_now`.
"""

import asyncio
import sys
from collections.abc import Callable
from contextvars import Context
from typing import Any

from aiotensor._internals import startup_check

HAS_EAGER_TASKS = sys.version_info >= (3, 12)
RUNNING = 1

FINALIZER_HOOK = "_asyncgen_finalizer_hook"
"""The loop's method that closes abandoned async generators. `run_forever` installs it anew each
time, so `sys.set_asyncgen_hooks` alone would not last."""


def call_site() -> object:
    """The instruction that called the caller. Two calls from one C constructor share it."""
    frame = sys._getframe(1).f_back
    return frame and (id(frame), frame.f_code, frame.f_lasti)


def step_now(task: "asyncio.Task[Any]", step: Callable[[], object], context: Context) -> None:
    """Take the first step of `task` inside its creator's, as an eager start does."""
    loop = task.get_loop()
    creator = running_task(loop)
    _register_task(task)
    if creator is not None:
        _leave_task(loop, creator)
    try:
        context.run(step)
    finally:
        if creator is not None:
            _enter_task(loop, creator)


class _RecordingLoop:
    """As much of a loop as a task's constructor uses."""

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> int:
        return RUNNING

    def call_soon(self, callback: Any, *, context: Context) -> None:
        self.scheduled = callback


def _first_step(task_class: Any, **options: bool) -> Any:
    loop, coroutine = _RecordingLoop(), asyncio.sleep(0)
    try:
        task = task_class(coroutine, loop=loop, name="aiotensor's start-up check", **options)
    finally:
        coroutine.close()
    task._log_destroy_pending = False
    step = vars(loop).pop("scheduled")
    if step.__self__ is not task:
        raise RuntimeError("a task's step does not name its task")
    return step


with startup_check("asyncio's task steps"):
    _tasks: Any = asyncio.tasks
    _register_task = _tasks._register_task
    _enter_task, _leave_task = _tasks._enter_task, _tasks._leave_task
    getattr(asyncio.BaseEventLoop, FINALIZER_HOOK)

    running_task: Callable[[asyncio.AbstractEventLoop], asyncio.Task[Any] | None] = (
        asyncio.current_task if HAS_EAGER_TASKS else _tasks._current_tasks.get
    )
    """`asyncio.current_task`, without the Python frame that it has on 3.11: each step calls it."""

    C_STEP: Any = type(_first_step(_tasks._CTask))
    """The type of a step of the usual task, which is written in C."""
    PYTHON_STEP: object = _first_step(_tasks._PyTask).__func__
    """The method that is a step of the task written in Python, which nest_asyncio installs."""
    if HAS_EAGER_TASKS:
        _first_step(_tasks._CTask, eager_start=True)
