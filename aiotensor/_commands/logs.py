"""The log of `aiotensor serve`: its format, its level, and the failures of handlers.

A library leaves logging to its program, and sends a handler's error only to the caller. Here
aiotensor is the program, and its operator has no other way to learn of those errors. But the served
module may set up logging as well, so nothing here installs a handler that would be in its way.

Messages quote callers. The invariant: a line that starts at the margin is the start of a record.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

from aiotensor._codec import format_error
from aiotensor._commands.terminal import printable
from aiotensor._errors import DeadlineExceeded, Overloaded
from aiotensor._telemetry import timings

_FORMAT = "%(asctime)s %(levelname)s %(name)s[%(process)d]: %(message)s"
_MOST_FAILURES = 10
"""Logged in one second. A round number: a flood of bad calls must not fill the disk."""
_LONGEST = 16_000
"""Characters of one traceback, whose message may quote a whole argument. About 200 lines."""

_log = logging.getLogger("aiotensor")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(printable, super().format(record).split("\n")))


@contextmanager
def to_stderr(level: str | None) -> Iterator[None]:
    """Log handlers' failures, and print the records for which the program has no handler."""
    handler, root = logging.StreamHandler(), logging.getLogger()
    handler.setFormatter(_Formatter(_FORMAT))
    before = logging.lastResort, root.level
    logging.lastResort, timings.on_failure = handler, FailureLog()
    root.setLevel(level or logging.INFO)
    try:
        yield
    finally:
        logging.lastResort, timings.on_failure = before[0], None
        root.setLevel(before[1])


class FailureLog:
    """Logs what handlers raise, with the traceback."""

    def __init__(self) -> None:
        self._second_ends = 0.0
        self._count = 0

    def __call__(self, name: str, error: BaseException) -> None:
        if isinstance(error, Overloaded | DeadlineExceeded) or not isinstance(error, Exception):
            _log.debug("%s was refused or cut short: %s", name, type(error).__name__)
            return
        if (now := monotonic()) >= self._second_ends:
            self._second_ends, self._count = now + 1, 0
        self._count += 1
        if self._count <= _MOST_FAILURES:
            text = format_error(error)
            if len(text) > _LONGEST:
                text = f"{text[: _LONGEST // 2]}\n[...]\n{text[-_LONGEST // 2 :]}"
            _log.error("%s failed\n%s", name, text)
        elif self._count == _MOST_FAILURES + 1:
            _log.error("more handlers are failing: at most %d a second are logged", _MOST_FAILURES)
