"""`batched`: a function of a batch that is called with one item.

A call joins its `Batcher` (`queue`), which groups like calls and starts a `Batch` (`batch`). That
merges the items and cuts the result (`rows`), and on an error finds who caused it (`isolation`).
Each caller gets what a call with its item alone would have given.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Awaitable, Callable
from functools import partial
from types import MethodType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, overload

import torch
from torch import Tensor

from aiotensor._batching.batch import BatchedCall, Options
from aiotensor._batching.isolation import OUT_OF_MEMORY
from aiotensor._batching.queue import Batcher
from aiotensor._errors import DeviceError, Overloaded
from aiotensor._futures.future import Future
from aiotensor._futures.threads import queued_work
from aiotensor._futures.wrapper import Finish, Wrapper
from aiotensor._state import refuse_mode_decorated_async
from aiotensor._telemetry.otel import API, modules, recorder

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")


class Batched(Wrapper):
    """A function whose calls join a queue."""

    def __init__(
        self, fn: Callable[..., Any], max_size: int, max_wait: float, max_queue: int, device: Any
    ) -> None:
        super().__init__("batched", fn, max_size, max_wait, max_queue, device)
        refuse_mode_decorated_async(fn)
        inner = inspect.unwrap(fn)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(
                f"{self._name} is a generator, but batched needs one result for a batch"
            )
        self._options = Options(self._name, max_size, max_wait, max_queue, device)
        self._batchers: dict[tuple[Any, int], Batcher] = {}
        """By loop, and by the id of a method's object. Each leaves when it is idle."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._call_directly(args, kwargs, None)

    def _call_directly(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], finish: Finish | None
    ) -> Future[Any]:
        call, skipped = BatchedCall(loop=self._callers_loop()), self._is_method_call(args)
        if len(args) <= skipped:  # The item is given by name.
            bound = inspect.signature(self._fn).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
            if len(args) <= skipped:
                raise TypeError(f"{self._name} needs an item to batch as its first argument")
        key = (call.get_loop(), id(args[0]) if skipped else 0)
        batcher = self._batchers.get(key)
        if batcher is None:
            fn = MethodType(self._fn, args[0]) if skipped else self._fn
            on_idle = partial(self._batchers.pop, key, None)
            batcher = self._batchers[key] = Batcher(self._options, fn, key[0], on_idle)
        if API in modules and (recording := recorder()):
            call._span = recording.current()
        if finish is None and (adopt := queued_work.get()):
            adopt(call)
        try:
            batcher.add(call, args[skipped], args[skipped + 1 :], kwargs, finish is not None)
        except (Overloaded, DeviceError, *OUT_OF_MEMORY) as error:
            call.set_exception(error)
        return call


class _Decorator(Protocol):
    """A function of a batch becomes a function of an item."""

    @overload
    def __call__(
        self, fn: Callable[Concatenate[Tensor, P], Tensor | Awaitable[Tensor]], /
    ) -> Callable[Concatenate[Tensor, P], Future[Tensor]]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[list[T], P], Tensor | Awaitable[Tensor]], /
    ) -> Callable[Concatenate[T, P], Future[Tensor]]: ...
    @overload
    def __call__(
        self, fn: Callable[Concatenate[list[T], P], list[R] | Awaitable[list[R]]], /
    ) -> Callable[Concatenate[T, P], Future[R]]: ...
    @overload
    def __call__(self, fn: Callable[..., Any], /) -> Callable[..., Future[Any]]: ...


def batched(
    max_size: int,
    max_wait: float = 0,
    *,
    max_queue: int = 1 << 17,
    device: torch.device | str | int | None = None,
) -> _Decorator:
    """Merge concurrent calls on their first argument: tensors stack, anything else is listed.

    The function returns a row for each caller: a tensor or list, or a tuple, dict or dataclass of
    those. If it raises, it runs again on parts of the batch, until the error is left with the
    callers that cause it. The data in a call's arguments is captured at the call.

    A batch that isn't full waits up to `max_wait` seconds, and while one like it is running. Past
    `max_queue` waiting calls, a call fails with `Overloaded`. With `device`, the batch is copied
    there while the one before it runs. A cancelled call leaves the queue, but not a started batch.
    """
    if callable(max_size):
        raise TypeError("batched needs a size: write @batched(max_size=64)")
    for name, number in (("max_size", max_size), ("max_queue", max_queue)):
        if not isinstance(number, int) or number < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {number!r}")
    if not 0 <= max_wait < math.inf:
        raise ValueError(f"max_wait must be a number of seconds from 0 up, not {max_wait!r}")
    return lambda fn: Batched(fn, max_size, max_wait, max_queue, device)
