"""What the simulated devices know: who did what to which memory, and what is ordered after what.

Order is kept in vector clocks, so a missing wait is found on every run, whatever the timing.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from aiotensor._device.frames import user_line
from aiotensor._device.interface import Stream

Clock = dict[Stream, int]
"""For each stream, how many of its steps come before."""


def here() -> str:
    """Where the running code is, as a report names it."""
    return user_line() or "aiotensor"


def merge(clock: Clock, other: Clock) -> None:
    """Order `clock` after `other`."""
    for stream, step in other.items():
        if step > clock.get(stream, 0):
            clock[stream] = step


def describe(stream: Stream) -> str:
    """A stream's name in a report."""
    return f"stream {stream[0]} of device {stream[1]}"


@dataclass
class Queue:
    """One stream's work."""

    clock: Clock = field(default_factory=dict)
    finished: int = 0
    effects: deque[tuple[int, Callable[[], None]]] = field(default_factory=deque)


@dataclass(frozen=True)
class Access:
    """One read or write of a block."""

    verb: str
    stream: Stream
    step: int
    place: str
    start: int
    stop: int

    def __str__(self) -> str:
        return f"the {self.verb} at {self.place} on {describe(self.stream)}"

    def replaces(self, old: "Access") -> bool:
        """Whether all that races with `old`, which came before, races with this too."""
        covers = self.start <= old.start and old.stop <= self.stop
        return covers and self.stream == old.stream and self.verb in ("write", old.verb)

    def before(self, clock: Clock) -> bool:
        """Whether this is ordered before whoever holds `clock`."""
        return clock.get(self.stream, 0) >= self.step


@dataclass
class Block:
    """One allocation. Once freed it goes straight back to its stream, as in torch's allocator."""

    device: int
    stream: Stream | None
    """None for shared memory, whose release waits for the whole device."""
    kept_for: set[Stream] = field(default_factory=set)
    accesses: list[Access] = field(default_factory=list)

    def access(self, new: Access, clock: Clock) -> list[str]:
        """Note `new`, made at `clock`; return its races."""
        races, still_relevant = [], []
        for old in self.accesses:
            conflicts = "write" in (old.verb, new.verb)
            if not old.before(clock):
                if conflicts and old.start < new.stop and new.start < old.stop:
                    races.append(f"{new} is not ordered after {old}")
            elif new.replaces(old):
                continue
            still_relevant.append(old)
        self.accesses = [*still_relevant, new]
        return races

    def free(self, clock: Clock, place: str) -> list[str]:
        """The races of a reuse at `clock`."""
        return [
            f"the memory freed at {place} may be reused before {access}"
            for access in self.accesses
            if not access.before(clock)
        ]
