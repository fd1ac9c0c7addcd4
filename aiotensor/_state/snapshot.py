"""A thread's whole state (modes, device, streams) as a value, and running code in one."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, ParamSpec, TypeVar

from aiotensor import _device
from aiotensor._device import Backend, Placement
from aiotensor._internals import cupy_state
from aiotensor._internals.cupy_state import CupyState
from aiotensor._state.modes import Modes, read_modes

P = ParamSpec("P")
T = TypeVar("T")

_modules = sys.modules


class State:
    """Modes, device and streams. Immutable; any thread may use it, any number of times."""

    __slots__ = ("backend", "cupy", "modes", "placement")

    def __init__(
        self, modes: Modes, backend: Backend, placement: Placement, cupy: CupyState | None
    ) -> None:
        self.modes = modes
        self.backend = backend
        self.placement = placement
        self.cupy = cupy

    def placed(self, placement: Placement) -> "State":
        """The same modes, on another device or other streams."""
        return State(self.modes, _device.backend, placement, self.cupy)

    def in_modes(self, modes: Modes) -> "State":
        """The same device and streams, in other modes."""
        return State(modes, self.backend, self.placement, self.cupy)

    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `fn` in this state, then restore the thread's, whatever `fn` did to it."""
        outer = current()
        try:
            if outer is not self:
                switch(outer, self)
            return fn(*args, **kwargs)
        finally:
            if (now := current()) is not outer:
                switch(now, outer)

    def entered(self) -> AbstractContextManager[None]:
        """`call` for a block, which must not await."""
        return _Entered(self)


class _Entered:
    __slots__ = ("inner", "outer")

    def __init__(self, inner: State) -> None:
        self.inner = inner

    def __enter__(self) -> None:
        self.outer = outer = current()
        if outer is not self.inner:
            try:
                switch(outer, self.inner)
            except BaseException:
                self.__exit__()
                raise

    def __exit__(self, *exc_info: Any) -> None:
        if (now := current()) is not self.outer:
            switch(now, self.outer)


_last = State(read_modes().default_modes or read_modes(), _device.backend, None, None)


def current() -> State:
    """This thread's state, exactly. Often the very object that the last call returned."""
    global _last
    backend = _device.backend
    placement = backend.placement()
    cupy = cupy_state.read(placement is None) if "cupy" in _modules else None
    modes = read_modes()
    last = _last
    if last.modes is modes and last.placement == placement and last.backend is backend and not cupy:
        return last
    state = State(modes, backend, placement, cupy)
    if modes.plain and not cupy:  # Otherwise this would keep the user's objects alive.
        _last = state
    return state


def capture() -> State:
    """The caller's state, for a child to start from: autocast's weight cache is off."""
    state = current()
    inherited = state.modes.inherited
    return state if inherited is None else state.in_modes(inherited)


def switch(source: State, target: State) -> None:
    """Take this thread, which is in `source`, to `target`."""
    if source.modes is not target.modes:
        source.modes.switch_to(target.modes)
    switch_devices(source, target)


_default_placement: tuple[Backend | None, Placement] = (None, None)


def switch_devices(source: State, target: State) -> None:
    """`switch`, but for the modes. A placement of another backend counts as the default one."""
    global _default_placement
    backend = _device.backend
    old = source.placement if source.backend is backend else None
    new = target.placement if target.backend is backend else None
    if old != new:
        if new is not None:
            backend.move(old, new)
        elif _default_placement != (backend, old):
            backend.place(None)
            _default_placement = (backend, backend.placement())
    if source.cupy or target.cupy:
        cupy_state.write(source.cupy, target.cupy, new)


def device_move(source: State, target: State) -> Callable[[], None]:
    """`switch_devices`, prepared for many uses."""
    if source.backend is target.backend and target.placement and not (source.cupy or target.cupy):
        return partial(target.backend.move, source.placement, target.placement)
    return partial(switch_devices, source, target)


class _Neutral:
    __slots__ = ("inner", "outer")

    def __init__(self, outer: Modes, inner: Modes) -> None:
        self.outer, self.inner = outer, inner

    def __enter__(self) -> None:
        self.outer.switch_to(self.inner)

    def __exit__(self, *exc_info: Any) -> None:
        self.inner.switch_to(self.outer)


class _AlreadyNeutral:
    # Calls into C alone. The exit returns "", which is false.
    __enter__: Any = staticmethod(type(None))
    __exit__ = staticmethod("".format)


_ALREADY_NEUTRAL: Any = _AlreadyNeutral()


def default_modes() -> AbstractContextManager[None]:
    """torch's default modes, on the same device and streams, for aiotensor's own work.

    Enter it at once. The block must not await, nor leave a mode changed.
    """
    modes = read_modes()
    return _ALREADY_NEUTRAL if modes.default_modes is None else _Neutral(modes, modes.default_modes)
