"""The order of work on simulated devices: streams, events, and which accesses to memory race.

On a GPU, a missing wait gives a wrong answer only if the timing is unlucky. Here there is no
timing. Each stream, each event and the host has a vector clock, and two accesses to the same bytes
race unless the clock of the later includes the earlier. So a missing wait is found on every run.
"""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from aiotensor._device.interface import Backend, Event
from aiotensor._device.position import Placement, Stream
from aiotensor._device.user_lines import user_line
from aiotensor._errors import DeviceError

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
    recorded_on: set[Stream] = field(default_factory=set)
    """The streams that `record_stream` has named."""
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


_KIND = 20  # torch's number for the "privateuseone" device type


@dataclass(frozen=True)
class SimulatedEvent:
    """A point in a simulated stream."""

    device: int
    clock: Clock


@dataclass(frozen=True)
class SimulatedStream:
    """A simulated stream."""

    sim: "SimulatedStreams"
    key: Stream

    @property
    def device(self) -> torch.device:
        return self.sim.device(self.key[1])

    def record_event(self) -> SimulatedEvent:
        event: SimulatedEvent = self.sim.record(self.key)
        return event

    def wait_event(self, event: SimulatedEvent) -> None:
        self.sim.wait(self.key, event)

    def wait_stream(self, other: "SimulatedStream") -> None:
        self.sim.order(self.key, other.key)

    def synchronize(self) -> None:
        self.sim.synchronize(self.record_event())


class SimulatedStreams(Backend):
    """The half of the simulated backend that orders and finishes work, and knows no memory."""

    name = "simulated"
    type = "privateuseone"
    signal_types = (SimulatedEvent, SimulatedStream)

    def __init__(self, count: int, auto: bool) -> None:
        super().__init__()
        self.auto = auto
        """If true, work finishes as soon as someone asks whether it has."""
        self._default = (0, tuple((0, index, _KIND) for index in range(count)))
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._ids = itertools.count(1)
        self._queues: defaultdict[Stream, Queue] = defaultdict(Queue)
        self._seen_by_host: Clock = {}
        self._found_pending = 0
        self._faulted: set[int] = set()
        self.contexts: dict[int, str] = {}
        """The devices that have been touched, each with the line that first did so."""

    def device_count(self) -> int:
        return len(self._default[1])

    def active_devices(self) -> list[int]:
        # With none yet, `ready()` is still pending, so that a test needs no tensor to see a wait.
        return sorted(self.contexts) or [self.current_device()]

    def check(self) -> None:
        self._check(*self.contexts)

    def _touch(self, device: int) -> None:
        if device not in self.contexts:
            if not 0 <= device < self.device_count():
                raise ValueError(f"there is no simulated device {device}")
            self.contexts[device] = here()

    def placement(self) -> tuple[int, tuple[Stream, ...]]:
        return getattr(self._thread, "placement", self._default)

    def place(self, placement: Placement) -> None:
        before = self.placement()
        placement = placement or self._default
        if [stream[1] for stream in placement[1]] != list(range(self.device_count())):
            raise ValueError(f"a stream is current on a device that is not its own: {placement}")
        self._thread.placement = placement
        for stream in set(placement[1]).difference(before[1]):
            self._became_current(stream)

    def current_device(self) -> int:
        return self.placement()[0]

    def current_stream(self, device: int) -> Stream:
        return self.placement()[1][device]

    def new_stream(self, device: int) -> Stream:
        self._touch(device)
        return (next(self._ids), device, _KIND)

    def public_stream(self, stream: Stream) -> SimulatedStream:
        return SimulatedStream(self, stream)

    def record(self, stream: Stream) -> Event:
        with self._lock:
            return SimulatedEvent(stream[1], dict(self._step(stream).clock))

    def query(self, event: Event) -> bool:
        with self._lock:
            if self.auto:
                self._finish(event.clock)
            late = [key for key, step in event.clock.items() if self._queues[key].finished < step]
            self._check(event.device, *(key[1] for key in late))
            self._found_pending += bool(late)
            if not late:
                merge(self._seen_by_host, event.clock)
            return not late

    def synchronize(self, event: Event) -> None:
        with self._lock:
            self._finish(event.clock)
            self.query(event)

    def wait(self, stream: Stream, event: Event) -> None:
        with self._lock:
            merge(self._step(stream).clock, event.clock)

    def adopt(self, signal: Any) -> tuple[int, Event]:
        event = signal.record_event() if isinstance(signal, SimulatedStream) else signal
        return event.device, event

    def _check(self, *devices: int) -> None:
        for device in self._faulted.intersection(devices):
            raise DeviceError(f"{self.device(device)} faulted (a simulated fault)")

    def _step(self, stream: Stream) -> Queue:
        self._touch(stream[1])
        self._check(stream[1])
        queue = self._queues[stream]
        merge(queue.clock, self._seen_by_host)
        queue.clock[stream] = queue.clock.get(stream, 0) + 1
        return queue

    def _finish(self, clock: Clock) -> None:
        for stream, step in list(clock.items()):
            if stream[1] not in self._faulted:
                queue = self._queues[stream]
                queue.finished = max(queue.finished, step)
                while queue.effects and queue.effects[0][0] <= step:
                    queue.effects.popleft()[1]()
