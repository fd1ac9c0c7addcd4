"""Tasks that take their first step as they are made, on every Python, in a runtime or not.

A handler that started in the loop's next turn would start late, and a plain function behind it
would have to wait for that turn too. asyncio's eager tasks need Python 3.12, and begin to run
before their maker can hold them. So the one `call_soon` of a task's constructor is intercepted, and
the step that it would have scheduled is taken here.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from typing import Any

from aiotensor._internals.task_steps import running_task, step_now
from aiotensor._state.loop_hooks import hooked_loops
from aiotensor._state.runner import isolate
from aiotensor._state.snapshot import current

_NAME = "aiotensor handler"
"""Python 3.11 would format a numbered one for each."""


class EagerTasks:
    """Makes such tasks on one loop, from its thread."""

    __slots__ = ("_attributes", "_context", "_loop", "_soon", "_step")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._attributes = loop, vars(loop)
        self._context: Context | None = None
        self._step: Any = None

    def start(
        self, coro: Coroutine[Any, Any, None], made: Callable[[Any, Any], None], owner: object
    ) -> None:
        """Call `made(owner, task)`, and take the task's first step.

        It starts from the thread's state, which it may leave changed: the caller restores that.
        """
        loop, attributes = self._loop, self._attributes
        if (hooks := hooked_loops.get(loop)) is None:
            coro = isolate(coro, current())
        self._context = context = copy_context()
        self._soon = shadowed = attributes.get("call_soon")
        attributes["call_soon"] = self._intercept
        try:
            task = asyncio.Task(coro, loop=loop, name=_NAME, context=context)
        finally:
            if shadowed is None:
                del attributes["call_soon"]
            else:
                attributes["call_soon"] = shadowed
            step, self._step, self._context = self._step, None, None
        made(owner, task)
        if running_task(loop) is None:
            context.run(step)
        else:
            step_now(task, step, context)
        if hooks is not None and not task.done():
            hooks.switcher.assign(task, current())

    def _intercept(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if context is self._context:
            self._step = callback
            return None
        # A collection in the constructor has run a finalizer.
        soon = self._soon or type(self._loop).call_soon.__get__(self._loop)
        return soon(callback, *args, context=context)
