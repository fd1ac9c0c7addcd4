"""What spans and histograms share: functions' names, statuses and the bounds of buckets.

Callers choose the names that they ask for, and each name would be a time series. The invariant: a
name is used only once it is known to be the program's own. Every other counts as `OTHER`.
"""

import asyncio
from typing import Final

from aiotensor._errors import DeadlineExceeded, Overloaded

OTHER: Final = "_OTHER"
"""OpenTelemetry's value for a method that is not recognized."""
BOUNDS: Final = [float(f"{step}e{power}") for power in range(-5, 3) for step in (1, 2.5, 5)]
"""Bucket bounds in seconds, from 10 µs to 500 s: below the quickest call, to past its timeout."""
BATCH_SIZES: Final = [2**power for power in range(13)]
"""Bucket bounds for the items in a batch: the powers of two that people give as `max_size`."""
_MOST_NAMES = 1000
"""A trusted caller may send functions of ever new names. A round number."""

_known: set[str] = set()


def recognize(name: str) -> None:
    """`name` is that of a function of the program's."""
    if len(_known) < _MOST_NAMES:
        _known.add(name)


def label(name: str) -> str:
    return name if name in _known else OTHER


def status_of(error: BaseException | None) -> str:
    if error is None:
        return "OK"
    if isinstance(error, asyncio.CancelledError):
        return "CANCELLED"
    if isinstance(error, DeadlineExceeded):
        return "DEADLINE_EXCEEDED"
    return "OVERLOADED" if isinstance(error, Overloaded) else "ERROR"
