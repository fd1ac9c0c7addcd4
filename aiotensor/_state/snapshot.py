"""A thread's whole state (modes, device, streams) as a value, and running code in one.

torch keeps this state for each thread, but aiotensor's work belongs to tasks, and moves between
threads. So the state is read into a `State`, which can be applied anywhere, any number of times.

Reading happens at every call and every new task, so it must be cheap. There is one `Modes` object
for each set of values, so that `is` compares them, and each thread remembers its fingerprint in the
modes that it was lately in, so that torch is seldom asked. A `State` is seldom made either: the
modes keep those that they were lately part of.
"""

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, ParamSpec, TypeVar

from aiotensor import _device
from aiotensor._device import Backend, Placement, Stream
from aiotensor._internals import cupy_state, fingerprint
from aiotensor._internals.cupy_state import CupyState
from aiotensor._internals.modes import Setter, Values, has_objects, read_values, setters

P = ParamSpec("P")
T = TypeVar("T")

_modules = sys.modules
_serials = itertools.count()

_CACHED_MODES = 8
"""Fingerprints that a thread remembers. Not tuned, but small: they are searched in turn."""
_CACHED_STATES = 256
"""For each set of modes. A choice: torch deals out 32 streams on each of, usually, 8 devices."""


# Modes


class Modes:
    """One immutable set of modes. Those that `modes_of` makes from the same values are one object.

    They are equal if they compute alike, which two `with torch.device("cuda")` blocks do.
    """

    def __init__(self, values: Values) -> None:
        self.values = values
        self.plain = values.plain
        self.serial = next(_serials)
        self._plans: dict[int, list[Setter]] = {}
        """The setters that lead to other modes, by the serial of those."""
        self.states: dict[Placement, State] = {}
        """Empty unless they are plain: a cycle would keep the user's objects alive."""

    @cached_property
    def _key(self) -> Hashable:
        return self.values.key(devices_by_value=True)

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Modes) and self._key == other._key

    @cached_property
    def inherited(self) -> "Modes | None":
        """What a child starts from, if that differs.

        A child never leaves the autocast block that it inherits, so nothing would ever drop the
        weights that it cached.
        """
        if not self.values.in_autocast:
            return None
        modes = modes_of(self.values._replace(nesting=1, weight_cache=False))
        return None if modes is self else modes

    @cached_property
    def default_modes(self) -> "Modes | None":
        """torch's default modes, if these differ."""
        modes = modes_of(Values(self.values.dtypes))
        return None if modes is self else modes

    def plan(self, target: "Modes") -> list[Setter]:
        """What takes a thread that is in these modes to `target`."""
        plan = self._plans.get(target.serial)
        if plan is None:
            plan = setters(self.values, target.values)
            if target.plain:
                self._plans[target.serial] = plan
        return plan


# Plain modes are few and live for good, so plans for them are kept. Others hold the user's objects.
_plain: dict[Values, Modes] = {}
_others: weakref.WeakValueDictionary[Hashable, Modes] = weakref.WeakValueDictionary()


def modes_of(values: Values) -> Modes:
    if values.plain:
        return _plain.get(values) or _plain.setdefault(values, Modes(values))
    return _others.setdefault(values.key(), Modes(values))


class CachedModes:
    """What one thread's fingerprint was when it was last seen in some modes.

    Equal bytes mean equal flags and equally deep stacks, but not the same objects on them.
    `first` and `second` are copies of the fingerprint's two views.
    """

    __slots__ = ("first", "modes", "plain", "second")

    def __init__(self, modes: Modes) -> None:
        self.modes = weakref.ref(modes)
        self.plain = modes if modes.plain else None
        self.first: object = None
        self.second: object = None


class _ThisThread(threading.local):
    parts: tuple[tuple[memoryview, ...], list[CachedModes]] = fingerprint.BLIND, []
    """Blind at first: a collection, which reads the modes, may start inside `__init__`."""

    def __init__(self) -> None:
        self.parts = fingerprint.views(), []


_thread = _ThisThread()


def refresh_views() -> None:
    """Have every thread ask for the fingerprint's views again, as tests without one need."""
    global _thread
    _thread = _ThisThread()


def read_modes() -> Modes:
    """This thread's modes."""
    (first, second), cache = _thread.parts
    for cached in cache:
        if cached.first == first and (cached.second == second or _recounted(cached.second, second)):
            if cached.plain:
                return cached.plain
            modes = cached.modes()
            if modes is not None and has_objects(modes.values):
                return modes
    before: tuple[object, object] = bytearray(first), bytearray(second)
    modes = modes_of(read_values())
    # A finalizer or a signal handler may have changed the modes while they were being read.
    if first and before == (first, second):
        cached = cached_modes_of(modes)
        cached.first, cached.second = before
    return modes


def _recounted(copy: Any, view: memoryview) -> bool:
    """Whether they differ only in autograd's count of nodes, which every forward pass moves."""
    if type(copy) is not bytearray:
        return False
    copy[fingerprint.counter] = view[fingerprint.counter]
    return copy == view


def cached_modes_of(modes: Modes) -> CachedModes:
    """This thread's record of `modes`."""
    cache = _thread.parts[1]
    for cached in cache:
        if cached.modes() is modes:
            return cached
    cached = CachedModes(modes)
    if len(cache) >= _CACHED_MODES:
        del cache[1]  # The first is the thread's usual state.
    cache.append(cached)
    return cached


# Modes, device and streams together


class State:
    """Modes, device and streams. Immutable; any thread may use it, any number of times."""

    __slots__ = ("_on", "_plans", "backend", "cupy", "modes", "placement", "serial")

    def __init__(
        self, modes: Modes, backend: Backend, placement: Placement, cupy: CupyState | None
    ) -> None:
        self.modes = modes
        self.backend = backend
        self.placement = placement
        self.cupy = cupy
        self.serial: int | None = None
        """Only a state that holds no object of the user's has one, and is kept."""
        self._on: dict[Stream, State] = {}
        self._plans: dict[int | None, list[Setter]] = {}
        """The setters that lead to other states, by the serial of those."""

    def on(self, stream: Stream) -> "State":
        """The same, with a stream from `new_stream`, and its device, current."""
        state = self._on.get(stream)
        if state is None:
            around = self.placement if self.backend is _device.backend else None
            state = self.placed(_device.backend.with_streams(around, stream[1], [stream]))
            if around is not None:  # Otherwise the other streams were this thread's.
                if len(self._on) >= _CACHED_STATES:
                    self._on.clear()
                self._on[stream] = state
        return state

    def placed(self, placement: Placement) -> "State":
        """The same modes, on another device or other streams."""
        return _state_of(self.modes, _device.backend, placement, self.cupy)

    def in_modes(self, modes: Modes) -> "State":
        """The same device and streams, in other modes."""
        return _state_of(modes, self.backend, self.placement, self.cupy)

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

    def prepare_test(self) -> Callable[[], bool]:
        """A quick test of whether the thread that calls it is in this state."""
        return StateTest(self).holds


def _state_of(
    modes: Modes, backend: Backend, placement: Placement, cupy: CupyState | None
) -> State:
    if cupy or not modes.plain:
        return State(modes, backend, placement, cupy)
    state = modes.states.get(placement)
    if state is None or state.backend is not backend:
        if len(modes.states) >= _CACHED_STATES:
            modes.states.clear()
        state = modes.states[placement] = State(modes, backend, placement, None)
        state.serial = next(_serials)
    return state


def same_state(one: State, other: State) -> bool:
    return one is other or (one.modes is other.modes and same_devices(one, other))


def same_devices(one: State, other: State) -> bool:
    return (
        one.placement == other.placement and one.backend is other.backend and one.cupy == other.cupy
    )


class StateTest:
    """What one thread's fingerprint, streams and CuPy's lists are when it is in some state."""

    __slots__ = ("answer", "backend", "cached", "cupy", "objects", "readings", "state", "views")

    def __init__(self, state: State) -> None:
        self.state, self.backend = state, state.backend
        self.objects = None if state.modes.plain else state.modes.values
        """The modes, if they hold objects, which the fingerprint doesn't tell apart."""
        self.refresh()

    def refresh(self) -> None:
        """Bring it up to date, if it has failed on a thread that is in its state."""
        state = self.state
        self.views, self.cached = _thread.parts[0], cached_modes_of(state.modes)
        self.readings, self.answer = self.backend.prepare_test(state.placement)
        settled = state.cupy is None and state.placement is not None
        self.cupy = cupy_state.witness() if settled else None
        """Two lists that are equal only if CuPy is as it should be."""

    def holds(self) -> bool:
        cached, (first, second) = self.cached, self.views
        if (
            self.views is _thread.parts[0]  # A loop may have moved, and those be of freed memory.
            and cached.first == first
            and cached.second == second
            and _device.backend is self.backend
            and next(self.readings) == self.answer
            and (self.objects is None or has_objects(self.objects))
            and ("cupy" not in _modules or self.has_its_cupy())
        ):
            return True
        if same := same_state(current(), self.state):
            self.refresh()
        return same

    def has_its_cupy(self) -> bool:
        return cupy_state.read(not self.state.placement) == self.state.cupy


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


def current() -> State:
    """This thread's state, exactly. Equal states are nearly always one object."""
    here, modes = _device.backend.here(), read_modes()
    if (
        not here.cupy_is_default
        and "cupy" in _modules
        and (cupy := cupy_state.read(here.placement is None))
    ):
        return State(modes, _device.backend, here.placement, cupy)
    state: State | None = here.states.get(modes.serial)
    if state is None:
        state = _state_of(modes, _device.backend, here.placement, None)
        if modes.plain:
            here.states[modes.serial] = state
    return state


def capture() -> State:
    """The caller's state, for a child to start from: autocast's weight cache is off."""
    state = current()
    inherited = state.modes.inherited
    return state if inherited is None else state.in_modes(inherited)


def switch(source: State, target: State) -> None:
    """Take this thread, which is in `source`, to `target`."""
    plan = source._plans.get(target.serial)
    if plan is None:
        plan = _plan(source, target)
    for setter in plan:
        setter()


def _plan(source: State, target: State) -> list[Setter]:
    plan = [] if source.modes is target.modes else source.modes.plan(target.modes)
    if not same_devices(source, target):
        plan = [*plan, *device_setters(source, target)]
    if source.serial is not None and target.serial is not None:  # A plan may hold them both.
        if len(source._plans) >= _CACHED_STATES:
            source._plans.clear()
        source._plans[target.serial] = plan
    return plan


_default_placement: tuple[Backend | None, Placement] = (None, None)
"""What the backend last reported after `place(None)`: from there, nothing need be done."""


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


def device_setters(source: State, target: State) -> list[Setter]:
    """`switch_devices`, prepared for many uses."""
    if source.backend is target.backend and target.placement and not (source.cupy or target.cupy):
        return target.backend.prepare_move(source.placement, target.placement)
    return [partial(switch_devices, source, target)]


class _InModes:
    __slots__ = ("inner", "outer")

    def __init__(self, outer: Modes, inner: Modes) -> None:
        self.outer, self.inner = outer, inner

    def __enter__(self) -> None:
        for setter in self.outer.plan(self.inner):
            setter()

    def __exit__(self, *exc_info: Any) -> None:
        for setter in self.inner.plan(self.outer):
            setter()


class _NoChange:
    """A context manager that does nothing, and unlike `nullcontext` runs no Python to do it."""

    # The exit returns "", which is false, so exceptions pass.
    __enter__: Any = staticmethod(type(None))
    __exit__ = staticmethod("".format)


_NO_CHANGE: Any = _NoChange()


def default_modes() -> AbstractContextManager[None]:
    """torch's default modes, on the same device and streams, for aiotensor's own work.

    Enter it at once. The block must not await, nor leave a mode changed.
    """
    modes = read_modes()
    return _NO_CHANGE if modes.default_modes is None else _InModes(modes, modes.default_modes)
