"""Sets of modes as shared values, and quick ways to tell which one a thread is in."""

import threading
import weakref
from collections.abc import Hashable
from functools import cached_property

from aiotensor._internals import fingerprint
from aiotensor._internals.modes import Setter, Values, has_objects, moves, read_values

_RECENT = 8


class Modes:
    """One immutable set of modes. Those that `modes_of` makes from the same values are one object.

    They are equal if they compute alike, which two `with torch.device("cuda")` blocks do.
    """

    def __init__(self, values: Values) -> None:
        self.values = values
        self.plain = values.plain
        self._plans: dict[int, list[Setter]] = {}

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

    def switch_to(self, target: "Modes") -> None:
        """Take this thread, which is in these modes, to `target`."""
        plan = self._plans.get(id(target))
        if plan is None:
            plan = moves(self.values, target.values)
            if target.plain:
                self._plans[id(target)] = plan
        for move in plan:
            move()


# Plain modes are few and live for good, so their ids can be keys. Others hold the user's objects.
_plain: dict[Values, Modes] = {}
_others: weakref.WeakValueDictionary[Hashable, Modes] = weakref.WeakValueDictionary()


def modes_of(values: Values) -> Modes:
    if values.plain:
        return _plain.get(values) or _plain.setdefault(values, Modes(values))
    return _others.setdefault(values.key(), Modes(values))


class CachedModes:
    """What one thread's fingerprint was when it was last seen in some modes.

    Equal bytes mean equal flags and equally deep stacks, but not the same objects on them.
    """

    __slots__ = ("first", "modes", "second")

    def __init__(self, modes: Modes) -> None:
        self.modes = weakref.ref(modes)
        self.first: object = None
        self.second: object = None


class _ThisThread(threading.local):
    parts: tuple[tuple[memoryview, ...], list[CachedModes]] = fingerprint.BLIND, []
    """Blind at first: a collection, which reads the modes, may start inside `__init__`."""

    def __init__(self) -> None:
        self.parts = fingerprint.views(), []


_thread = _ThisThread()


def refresh_views() -> None:
    """Have every thread take up the result of `fingerprint.calibrate`."""
    global _thread
    _thread = _ThisThread()


def read_modes() -> Modes:
    """This thread's modes."""
    (first, second), sightings = _thread.parts
    for sighting in sightings:
        if sighting.first == first and sighting.second == second:
            modes = sighting.modes()
            if modes is not None and (modes.plain or has_objects(modes.values)):
                return modes
    before: tuple[object, object] = bytearray(first), bytearray(second)
    modes = modes_of(read_values())
    # A finalizer or a signal handler may have changed the modes while they were being read.
    if first and before == (first, second):
        sighting = cached_modes_of(modes)
        sighting.first, sighting.second = before
    return modes


def cached_modes_of(modes: Modes) -> CachedModes:
    """This thread's record of `modes`."""
    sightings = _thread.parts[1]
    for sighting in sightings:
        if sighting.modes() is modes:
            return sighting
    sighting = CachedModes(modes)
    if len(sightings) >= _RECENT:
        del sightings[1]  # The first is the thread's usual state.
    sightings.append(sighting)
    return sighting
