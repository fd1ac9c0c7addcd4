"""Coroutines and steps of work that carry a state of their own, with or without a runtime.

A generator that is advanced on worker threads, or a handler on a loop with no runtime, may be
suspended inside `with torch.no_grad()`. Its state is applied before each step and taken off after
it, so the thread is always left as it was found, and the work resumes as it left off.
"""

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import torch

from aiotensor._state.snapshot import State, current, switch

T = TypeVar("T")


class StateRunner:
    """A state that lasts from one step of some work to the next, on any one thread at a time."""

    __slots__ = ("state",)

    def __init__(self, state: State) -> None:
        self.state = state

    def step(self, fn: Callable[..., T], /, *args: Any) -> T:
        """Run `fn` where the last step left off, then restore the thread's state."""
        outer = current()
        try:
            if outer is not self.state:
                switch(outer, self.state)
            return fn(*args)
        finally:
            self.state = now = current()
            if now is not outer:
                switch(now, outer)


class Isolated(Coroutine[Any, Any, T]):
    """A coroutine, each of whose steps runs through a `StateRunner`."""

    __slots__ = ("_inner", "_runner")

    def __init__(self, awaitable: Awaitable[T], runner: StateRunner) -> None:
        self._runner = runner
        self._inner: Any = awaitable if hasattr(awaitable, "send") else _await(awaitable)

    def send(self, value: Any = None, /) -> Any:
        return self._runner.step(self._inner.send, value)

    __next__ = send

    def throw(self, *error: Any) -> Any:
        return self._runner.step(self._inner.throw, *error)

    def close(self) -> None:
        self._runner.step(self._inner.close)

    def __await__(self) -> Any:
        return self

    __iter__ = __await__

    def __getattr__(self, name: str) -> Any:
        # Task reprs, `Task.get_stack` and anyio look at `cr_*` and the name.
        return getattr(self._inner, name)

    def __del__(self) -> None:
        # Left to Python, its open contexts would exit in the state of whoever dropped it.
        if getattr(self._inner, "cr_suspended", False):
            self.close()


async def _await(awaitable: Awaitable[T]) -> T:
    return await awaitable


def isolate(awaitable: Awaitable[T], state: State) -> Coroutine[Any, Any, T]:
    """`awaitable` as a coroutine that starts from `state`, and keeps its changes to itself."""
    return Isolated(awaitable, StateRunner(state))


_MODE_DECORATORS = (
    torch.no_grad,
    torch.enable_grad,
    torch.set_grad_enabled,
    torch.inference_mode,
    torch.autocast,
)


def refuse_mode_decorated_async(fn: Callable[..., Any]) -> None:
    """Raise TypeError if a torch mode decorates an `async def`: it ends before the body starts."""
    mode: object = None
    layer: Any = fn
    while hasattr(layer, "__wrapped__"):
        mode = _mode_of(layer) or mode
        layer = layer.__wrapped__
    if mode and (inspect.iscoroutinefunction(layer) or inspect.isasyncgenfunction(layer)):
        kind = next(each for each in _MODE_DECORATORS if isinstance(mode, each))
        arguments = "..." if kind in (torch.autocast, torch.set_grad_enabled) else ""
        call, name = f"torch.{kind.__name__}({arguments})", getattr(layer, "__name__", "fn")
        raise TypeError(
            f"@{call} does nothing on the async function {name!r}: the mode ends before its body "
            f"starts. Enter the mode inside it:\n\n"
            f"    async def {name}(...):\n        with {call}:\n            ..."
        )


def _mode_of(wrapper: Any) -> object:
    """torch's wrappers close over the mode, or over its bound `clone`."""
    if not getattr(wrapper, "__globals__", {}).get("__name__", "").startswith("torch."):
        return None
    for value in inspect.getclosurevars(wrapper).nonlocals.values():
        mode = getattr(value, "__self__", value)
        if isinstance(mode, _MODE_DECORATORS):
            return mode
    return None
