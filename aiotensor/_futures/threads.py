"""Blocking code on worker threads, in the caller's state."""

import asyncio
import contextvars
import functools
import inspect
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from types import MethodType
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from aiotensor._futures.entry import running_loop
from aiotensor._futures.future import Future
from aiotensor._futures.lanes import Lane, lane_of
from aiotensor._futures.wrapper import Wrapper
from aiotensor._state import State, Strand, capture, neutral

P = ParamSpec("P")
T = TypeVar("T")

Around: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

lane_owner: contextvars.ContextVar[object] = contextvars.ContextVar("lane owner", default=None)
"""The service or object whose lane an offloaded function joins when it is called."""

around: contextvars.ContextVar[Around | None] = contextvars.ContextVar("around", default=None)
"""If set, an offloaded function's turn runs `around(fn, args, kwargs)` in place of the call.

For a generator function it is called at once, and returns the generator to step.
"""

_THREADS = max(32, 2 * (os.cpu_count() or 1))
_users = Lane(_THREADS, "thread", offloads=False)
_ours = Lane(_THREADS, "background", offloads=False)
_END = object()


def _submit(
    loop: asyncio.AbstractEventLoop,
    lane: Lane,
    call: Callable[[], T],
    state: State,
    covers_stream: bool = True,
) -> Future[T]:
    future: Future[T] = Future(loop=loop)
    run = contextvars.copy_context().run
    lane.submit(run, _start, future, state.call, _take_turn, future, lane, call, covers_stream)
    return future


def _start(future: Future[Any], fn: Callable[..., None], *args: Any) -> None:
    if not future.cancelled():
        try:
            fn(*args)
        except BaseException as error:
            future.set_exception(error)


def _take_turn(future: Future[T], lane: Lane, call: Callable[[], T], covers_stream: bool) -> None:
    lane.begin_turn()
    try:
        value = call()
    finally:
        lane.end_turn()
    future.set_result(value, covers_stream=covers_stream)


def _call_around(
    hook: Around, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    around.set(None)  # It is for this call alone, not for those that `fn` has a loop make.
    return hook(fn, args, kwargs)


def _require_blocking(fn: object, what: str) -> None:
    if not callable(fn):
        raise TypeError(f"{what} takes a function, not {type(fn).__name__}")
    inner = inspect.unwrap(fn)
    if inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner):
        name = getattr(inner, "__name__", inner)
        raise TypeError(f"{what} is for blocking code, but {name} is async: just await it")


def to_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Run `fn` on a worker thread, in the caller's modes, device, streams and context variables.

    The future covers the kernels that `fn` enqueues. A cancelled call that has started runs on.
    """
    _require_blocking(fn, "to_thread")
    return _submit(
        running_loop("to_thread"), _users, functools.partial(fn, *args, **kwargs), capture()
    )


def background(fn: Callable[..., T], *args: Any) -> Future[T]:
    """aiotensor's own blocking work, in default modes and the caller's streams.

    The future covers only the devices that hold its value.
    """
    with neutral():
        state = capture()
    loop = running_loop("a call on a worker thread")
    return _submit(loop, _ours, functools.partial(fn, *args), state, covers_stream=False)


class _Offloaded(Wrapper):
    """A function whose calls take turns on a lane."""

    def __init__(self, fn: Callable[..., Any], concurrency: int | None) -> None:
        super().__init__("offload", fn, concurrency)
        if isinstance(fn, Wrapper):
            raise TypeError(
                f"{self._name} doesn't block: offload it once, and write any @batched above that"
            )
        _require_blocking(fn, "offload")
        self._concurrency = concurrency
        self._generates = inspect.isgeneratorfunction(inspect.unwrap(fn))
        self._lane = Lane(concurrency or 1, self._name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        lane, hook = self._choose_lane(args), around.get()
        if self._generates:
            generator = self._fn(*args, **kwargs) if hook is None else hook(self._fn, args, kwargs)
            return _iterate(lane, generator, Strand(capture()))
        if hook is None:
            call = functools.partial(self._fn, *args, **kwargs)
        else:
            call = functools.partial(_call_around, hook, self._fn, args, kwargs)
        return _submit(self._callers_loop(), lane, call, capture())

    def _choose_lane(self, args: tuple[Any, ...]) -> Lane:
        if self._concurrency is not None:
            return self._lane
        if self._is_method_call(args):
            return lane_of(args[0])
        owner = lane_owner.get()
        if owner is not None and (lane := lane_of(owner)) is not self._lane:
            # Local calls follow it there, so the function never overlaps with itself.
            lane.after(self._lane)
            self._lane = lane
        return self._lane


async def _iterate(
    lane: Lane, generator: Generator[T, None, Any], strand: Strand
) -> AsyncGenerator[T, None]:
    """Each step takes a turn of its own, and none runs ahead of the consumer."""
    variables, alone = contextvars.copy_context(), threading.Lock()

    def turn(*args: Any) -> None:
        with alone:  # On a lane of several threads, the cleanup could overtake a cancelled step.
            variables.run(strand.step, _take_turn, *args)

    def step(fn: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        lane.submit(_start, future, turn, future, lane, functools.partial(fn, *args), True)
        return future

    try:
        while (item := await step(next, generator, _END)) is not _END:
            yield item
    except BaseException:
        await asyncio.shield(step(generator.close))
        raise


def is_offloaded(fn: object) -> bool:
    """Whether `fn` is what `offload` returned, or a method bound from that."""
    return isinstance(fn.__func__ if isinstance(fn, MethodType) else fn, _Offloaded)


class _Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, fn: Callable[P, Iterator[T]], /
    ) -> Callable[P, AsyncGenerator[T, None]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Callable[P, Future[T]]: ...


@overload
def offload(  # type: ignore[overload-overlap]
    fn: Callable[P, Iterator[T]], /, *, concurrency: int | None = None
) -> Callable[P, AsyncGenerator[T, None]]: ...
@overload
def offload(fn: Callable[P, T], /, *, concurrency: int | None = None) -> Callable[P, Future[T]]: ...
@overload
def offload(*, concurrency: int | None = None) -> _Decorator: ...
def offload(fn: Any = None, /, *, concurrency: int | None = None) -> Any:
    """Make a function run like `to_thread`; a generator becomes an async generator.

    The offloaded functions of one service or object run one at a time in arrival order, and their
    kernels are ordered likewise. With `concurrency`, the function has that many threads of its own.
    A call that is cancelled before its turn never starts; one that has started keeps its turn.
    """
    if concurrency is not None and (not isinstance(concurrency, int) or concurrency < 1):
        raise ValueError(f"concurrency must be a whole number of at least 1, not {concurrency!r}")
    if fn is None:
        return functools.partial(offload, concurrency=concurrency)
    return _Offloaded(fn, concurrency)
