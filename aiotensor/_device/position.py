"""Which streams a value concerns, worked out once for each place and kind of value.

Each time that a future is set or read, the same question comes up: on which streams is this
thread's work on this value? The answer depends only on where the thread is, its `Position`, and on
where the value is, its `Footprint`. There is one object for each of those, so the answer is a
look-up. `Backend.find_streams` gives those that are missing.
"""

from functools import cache
from typing import Any, TypeAlias

Stream: TypeAlias = tuple[int, int, int]
"""A stream as torch names it inside: its id, its device's index, its device's type.

The type is negative for a stream that is not torch's.
"""

Placement: TypeAlias = tuple[int, tuple[Stream, ...]] | None
"""The current device and each device's current stream. None: no device is in use yet."""

POSITIONS = 256
"""How many a backend keeps. A choice: torch deals out 32 streams on each of, usually, 8 devices."""


class Footprint:
    """The devices that have a value's memory or work, and whether CuPy owns any of that memory."""

    __slots__ = ("devices", "foreign")

    def __init__(self, foreign: bool, *devices: int) -> None:
        self.foreign, self.devices = foreign, devices


footprint_of = cache(Footprint)
"""The one `Footprint` of these. Give the devices in rising order, which bounds the cache."""


class Position:
    """A placement, and what is known to follow from it."""

    __slots__ = ("covering", "cupy_is_default", "own", "placement", "states")

    def __init__(self, placement: Placement, cupy_is_default: bool = False) -> None:
        self.placement = placement
        self.cupy_is_default = cupy_is_default
        """If false, CuPy has not been asked."""
        self.own: dict[Footprint, list[Stream]] = {}
        """The working streams of a footprint's devices."""
        self.covering: dict[Footprint, list[Stream]] = {}
        """Those, after the current device's if that is another and has a context."""
        self.states: dict[int, Any] = {}
        """For `_state`: by the serial of some modes, the state that they make up with this."""
