"""Passes every callback of a loop through its `StateSwitcher`, for as long as a runtime lasts.

A runtime must cover tasks that are already running, and those made with `asyncio.Task(...)`, on a
loop that someone else may own. A task factory misses both. But every step of every task goes
through `loop.call_soon`, the first included. So that method and its kin are shadowed by attributes
of the one loop object. No class or module is changed, and the last exit leaves the loop as it was.

Two kinds of code exit a task's contexts from outside its steps, and are hooked too: the closing of
an abandoned async generator, and the collection of an abandoned task.
"""

import asyncio
import gc
import sys
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextvars import Context
from functools import partial
from types import MethodType
from typing import Any, TypeVar

from aiotensor._internals.modes import hide_from_compiler
from aiotensor._internals.task_steps import (
    C_STEP,
    FINALIZER_HOOK,
    HAS_EAGER_TASKS,
    PYTHON_STEP,
    RUNNING,
    call_site,
    running_task,
    step_now,
)
from aiotensor._state.runner import Isolated, StateRunner, isolate
from aiotensor._state.snapshot import State, capture, current, switch
from aiotensor._state.switcher import StateSwitcher, Task

T = TypeVar("T")

_CALLBACK_POSITIONS = {
    "call_soon_threadsafe": 0,
    "call_at": 1,
    "call_later": 1,
    "add_reader": 1,
    "add_writer": 1,
    "add_signal_handler": 1,
}
"""The loop's other methods that take a callback, and its position among their arguments."""

hooked_loops: dict[asyncio.AbstractEventLoop, "LoopHooks"] = {}
"""The loops that are in a runtime. Outside this module, only read it."""
_lock = threading.Lock()


class LoopHooks:
    """Shadows some methods of one loop for as long as it has users."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.switcher = StateSwitcher(loop)
        self.users = 0
        self._finalize = getattr(loop, FINALIZER_HOOK)
        hooks = self._hooks()
        self._shadowed = {name: vars(loop).get(name) for name in hooks}
        vars(loop).update(hooks)
        self._replace_finalizer(self._finalize, self._finalize_generator)

    def _hooks(self) -> dict[str, Any]:
        loop, switcher, run = self.loop, self.switcher, self.switcher.run
        run_forever, is_running, close_loop = loop.run_forever, loop.is_running, loop.close
        soon, assign = loop.call_soon, switcher.assign
        asked_at: object = None
        """Where `is_running` was last called from: an eager task asks just before `call_soon`."""

        if loop.get_debug():
            # The loop's messages name the callback, and its checks look at it.
            checked_soon = soon

            def soon(run: Any, callback: Any, args: Any, context: Context | None) -> Any:
                if type(callback) is not _Callback:
                    callback = _Callback(run, callback)
                return checked_soon(callback, *args, context=context)

        def call_soon(callback: Any, *args: Any, context: Any = None) -> Any:
            nonlocal asked_at
            kind = type(callback)
            if (
                kind is C_STEP or (kind is MethodType and callback.__func__ is PYTHON_STEP)
            ) and callback.__self__ is not running_task(loop):
                # A task's constructor is calling, so the thread is in the creator's state.
                if asked_at is not None:
                    eager, asked_at = asked_at == call_site(), None
                    if eager:
                        return _start_eagerly(switcher, callback, context)
                assign(callback.__self__, switcher.given or capture())
            return soon(run, callback, args, context=context)

        def close() -> None:
            close_loop()
            if self.users == 0:
                self.remove()

        def resume() -> None:
            if not is_running():
                switcher.resume()
            run_forever()

        def is_running_without_eager_start() -> int:
            nonlocal asked_at
            if asyncio._get_running_loop() is not loop:
                return bool(is_running())
            asked_at = call_site()
            return RUNNING

        hide_from_compiler(call_soon)
        hooks: dict[str, Any] = {
            "call_soon": call_soon,
            "run_forever": resume,
            "close": close,
            FINALIZER_HOOK: self._finalize_generator,
        }
        for name, position in _CALLBACK_POSITIONS.items():
            hooks[name] = partial(_schedule, getattr(loop, name), position, run)
        if HAS_EAGER_TASKS:
            hooks["is_running"] = is_running_without_eager_start
        return hooks

    def remove(self) -> None:
        with _lock:
            if hooked_loops.get(self.loop) is not self:
                return
            del hooked_loops[self.loop]
            if not hooked_loops:
                gc.callbacks.remove(_around_collection)
                _before_collection.clear()
        self.switcher.stop()
        for name, shadowed in self._shadowed.items():
            if shadowed is None:
                vars(self.loop).pop(name, None)
            else:
                setattr(self.loop, name, shadowed)
        self._replace_finalizer(self._finalize_generator, self._finalize)

    @staticmethod
    def _replace_finalizer(old: Any, new: Any) -> None:
        if sys.get_asyncgen_hooks().finalizer == old:
            sys.set_asyncgen_hooks(finalizer=new)

    def _finalize_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        """A generator's open contexts are part of its consumer's state, so they close there."""
        loop, switcher = self.loop, self.switcher
        in_step = switcher.on and not _before_collection and asyncio._get_running_loop() is loop
        consumer = asyncio.current_task() if in_step else None
        if consumer is None or switcher.in_base():
            self._finalize(generator)
        else:
            closing = Isolated(generator.aclose(), _SharedRunner(switcher, consumer))
            loop.call_soon(loop.create_task, closing)


def _schedule(method: Any, position: int, run: Any, /, *args: Any, **options: Any) -> Any:
    """Call one of the loop's methods, with its callback wrapped."""
    if "callback" in options:
        options["callback"] = _Callback(run, options["callback"])
    elif len(args) > position and type(args[position]) is not _Callback:
        args = (*args[:position], _Callback(run, args[position]), *args[position + 1 :])
    return method(*args, **options)


class _Callback:
    """A callback that runs under the switcher, and that the loop's messages still name."""

    __slots__ = ("__wrapped__", "_run")

    def __init__(self, run: Any, callback: Any) -> None:
        self._run, self.__wrapped__ = run, callback

    def __call__(self, *args: Any) -> None:
        self._run(self.__wrapped__, args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class _SharedRunner(StateRunner):
    """Steps that continue a task's state, for as long as that task lives."""

    def __init__(self, switcher: StateSwitcher, task: Task) -> None:
        super().__init__(current())
        self._switcher, self._task = switcher, task

    def step(self, fn: Callable[..., T], /, *args: Any) -> T:
        if self._task.done() or not self._switcher.on:
            return super().step(fn, *args)
        self.state = self._switcher.state_of(self._task)
        try:
            return super().step(fn, *args)
        finally:
            self._switcher.assign(self._task, self.state)


def _start_eagerly(switcher: StateSwitcher, step: Any, context: Context) -> None:
    """Take a task's first step now. Whatever it does to the state, its creator's stays."""
    runner = StateRunner(capture())
    try:
        runner.step(step_now, step.__self__, step, context)
    finally:
        switcher.assign(step.__self__, runner.state)


_before_collection: list[State] = []
"""While a collection runs, the state of the thread that it runs on."""


def _around_collection(phase: str, info: object) -> None:
    """Collecting an abandoned task exits its contexts, in whichever task or thread is running."""
    if phase == "start":
        _before_collection[:] = [current()]
    elif _before_collection:
        before = _before_collection.pop()
        if (now := current()) is not before:
            switch(now, before)


hide_from_compiler(_around_collection)


def turn_on(loop: asyncio.AbstractEventLoop) -> StateSwitcher:
    """Start a runtime on `loop`, or count one more user of it. Call it on the loop's thread."""
    hooks = hooked_loops.get(loop) or LoopHooks(loop)
    hooks.users += 1
    hooks.switcher.when_all_in_base = None
    with _lock:
        if not hooked_loops:
            gc.callbacks.append(_around_collection)
        hooked_loops[loop] = hooks
    return hooks.switcher


def turn_off(loop: asyncio.AbstractEventLoop) -> None:
    """Undo one `turn_on`.

    The hooks outlast their last user while other tasks are inside contexts: those would lose
    their state, and their exits would corrupt the thread's.
    """
    hooks = hooked_loops[loop]
    hooks.users -= 1
    if hooks.users > 0:
        return
    if hooks.switcher.others_differ() and not loop.is_closed():
        hooks.switcher.when_all_in_base = hooks.remove
    else:
        hooks.remove()


def start_task(
    coro: Coroutine[Any, Any, T],
    state: State,
    *,
    loop: asyncio.AbstractEventLoop,
    context: Context | None = None,
) -> "asyncio.Task[T]":
    """A task that starts from `state` and keeps its own, runtime or not. It is never eager."""
    hooks = hooked_loops.get(loop)
    if hooks is None:
        return asyncio.Task(isolate(coro, state), loop=loop, context=context)
    switcher = hooks.switcher
    outer, switcher.given = switcher.given, state
    try:
        return asyncio.Task(coro, loop=loop, context=context)
    finally:
        switcher.given = outer
