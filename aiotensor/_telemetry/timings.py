"""How long served calls take, how they end, and how long work waits in queues, by function.

Unlike `stats`, these cost each call something, so they are kept only while `on` is set, and callers
test that first. A call adds one to a bucket, after its reply has gone. Any thread may take a
`snapshot`, and none waits for a loop to do so.
"""

import os
import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextvars import Context
from time import monotonic
from typing import TYPE_CHECKING, Literal, TypeAlias

from aiotensor._telemetry.labels import BOUNDS, label, recognize, status_of
from aiotensor._telemetry.otel import API, modules, recorder

if TYPE_CHECKING:
    from aiotensor._telemetry.spans import Record

Histogram: TypeAlias = list[float]
"""A count for each of `BOUNDS`, one for what is above them, and last the sum of the seconds."""
Snapshot: TypeAlias = dict[str, list[tuple[str, str, Histogram]]]
"""Under "calls": a function, a status, and their histogram. Under "waits", a queue for a status."""

on = False
on_failure: Callable[[str, BaseException], None] | None = None
"""Is told the name and the error of each handler that raises, whether or not `on` is set."""


def _empty() -> Histogram:
    return [0] * (len(BOUNDS) + 2)


_calls: defaultdict[tuple[str, str], Histogram] = defaultdict(_empty)
_succeeded: dict[str, Histogram] = {}
"""Those of `_calls` whose status is OK, by name alone: the only lookup that most calls need."""
_waits: defaultdict[tuple[str, str], Histogram] = defaultdict(_empty)
_lock = threading.Lock()
"""For `_waits`, which worker threads write. Only the serving loop writes `_calls`."""


def _forked() -> None:
    global on
    on = False  # Nobody reads a child's, and another thread may have held the lock.


os.register_at_fork(after_in_child=_forked)


class Timing:
    """One served request. It also holds the request's span, if OpenTelemetry is in use."""

    __slots__ = ("error", "found", "name", "since", "span")

    name: str
    found: bool
    """Its handler is here. A refused or relayed request may have any name."""
    since: float
    error: BaseException | None
    """The first reason why it did not succeed."""
    span: "Record | None"

    def end(self, error: BaseException | None = None) -> None:
        if self.error is not None:
            error = self.error
        if error is not None or (histogram := _succeeded.get(self.name)) is None:
            if self.found or error is None:
                recognize(self.name)
            name = label(self.name)
            histogram = _calls[name, status_of(error)]
            if error is None:
                _succeeded[name] = histogram
        seconds = monotonic() - self.since
        histogram[bisect_left(BOUNDS, seconds)] += 1
        histogram[-1] += seconds
        if self.span is not None:
            self.span.end(error)


def serving(
    name: str, found: bool, since: float, trace: dict[str, str] | None, variables: Context
) -> Timing | None:
    """Begin a request that was sent at `since`. None if nothing would read its timing."""
    if API in modules and (recording := recorder()):
        span = recording.serving(name, trace, variables, found)
    elif on:
        span = None
    else:
        return None
    timing = Timing()  # With no `__init__`, which would be one more call for every request.
    timing.name = name
    timing.found = found
    timing.since = since
    timing.error = None
    timing.span = span
    return timing


def expect(name: str) -> None:
    """Count `name` from zero, so that its first calls show as a rise, even if they are refused."""
    recognize(name)
    _succeeded[label(name)] = _calls[label(name), "OK"]


def waited(queue: Literal["thread", "batch"], name: str, waits: Iterable[float]) -> None:
    """From any thread: calls of the function `name` start now, each after so many seconds."""
    recognize(name)
    with _lock:
        histogram = _waits[label(name), queue]
        for seconds in waits:
            histogram[bisect_left(BOUNDS, seconds)] += 1
            histogram[-1] += seconds


def snapshot() -> Snapshot:
    return {
        what: [(*key, histogram.copy()) for key, histogram in table.copy().items()]
        for what, table in (("calls", _calls), ("waits", _waits))
    }
