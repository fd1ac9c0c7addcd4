"""Bringing a worker's log records to its parent's handlers, at its parent's levels.

A worker follows the parent's levels, so a record that nobody wants is never made. It may also have
handlers of its own, from `init` or from a module that both processes import. They go on working,
except those that the parent has too: each record is written once to each destination.
"""

import logging
import marshal
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from aiotensor._internals.log_hooks import call_handlers, replace_call_handlers
from aiotensor._pool.channel import Channel

_BACKLOG = 16 << 20
"""Bytes of records that may wait for a busy parent. Then logging blocks, as on a full pipe."""

_LOCAL = "torch.__trace"
"""torch's structured trace is a file for each process, and no log."""


class LogSettings(NamedTuple):
    """A parent's, by the name of each logger."""

    levels: dict[str, int]
    destinations: dict[str, set[str]]
    disabled: int

    @classmethod
    def now(cls) -> Self:
        named = list(logging.root.manager.loggerDict.values())
        loggers = [logging.root, *(each for each in named if isinstance(each, logging.Logger))]
        return cls(
            {each.name: each.level for each in loggers if each.level or each is logging.root},
            {each.name: {*map(_destination, each.handlers)} for each in loggers if each.handlers},
            logging.root.manager.disable,
        )

    def wants(self, record: logging.LogRecord) -> bool:
        name = record.name
        while name and name not in self.levels:
            name = name.rpartition(".")[0]
        return record.levelno >= self.levels[name or "root"]


def _destination(handler: logging.Handler) -> str:
    stream = getattr(handler, "stream", None)
    if stream is not None and stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return "the console"
    return str(getattr(handler, "baseFilename", f"{type(handler).__name__} {handler.name}"))


def handle(fields: dict[str, Any], was_handled: bool) -> None:
    """In the parent. A record that the worker's own handlers took needs no last resort."""
    record = logging.makeLogRecord(fields)
    logger = logging.getLogger(record.name)
    if logger.isEnabledFor(record.levelno) and (logger.hasHandlers() or not was_handled):
        logger.handle(record)


class Forwarder:
    """In a worker. It starts with the first `follow`."""

    def __init__(self, channel: Channel, index: int) -> None:
        self._channel, self._name = channel, f"worker-{index}"
        self._parents = LogSettings({}, {}, 0)

    def follow(self, settings: LogSettings) -> None:
        """Make the parent's changes. The levels that it has not changed may be `init`'s."""
        before, self._parents = self._parents, settings
        for name in before.levels.keys() | settings.levels.keys():
            if before.levels.get(name) != settings.levels.get(name):
                logging.getLogger(name).setLevel(settings.levels.get(name, logging.NOTSET))
        if before.disabled != settings.disabled:
            logging.disable(settings.disabled)
        replace_call_handlers(lambda logger, record: self._handle(logger, record))

    def restore_levels(self) -> None:
        """Modules may have set their own as they were imported, which the parent has overruled."""
        for name, level in self._parents.levels.items():
            logging.getLogger(name).setLevel(level)

    def _handle(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        chain, theirs = list(_chain(logger)), self._parents.destinations
        own = [
            handler
            for each in chain
            for handler in each.handlers
            if _destination(handler) not in theirs.get(each.name, ())
        ]
        reaches = chain[-1] is logging.root or any(each.name in theirs for each in chain)
        wanted = reaches and logger.name != _LOCAL and self._parents.wants(record)
        if not (wanted and self._send(record, bool(own))):
            call_handlers(logger, record)
            return
        for handler in own:
            if record.levelno >= handler.level:
                handler.handle(record)

    def _send(self, record: logging.LogRecord, was_handled: bool) -> bool:
        try:
            text = record.exc_text
            if record.exc_info and not text:
                text = logging.Formatter().formatException(record.exc_info)
            fields = vars(record) | {"msg": record.getMessage(), "args": None}
            fields |= {"exc_info": None, "exc_text": text, "processName": self._name}
            plain = {name: _plain(value) for name, value in fields.items()}
        except Exception:  # The worker's own handlers report the faulty call, as ever.
            return False
        sent = self._channel.send("log", plain, was_handled)
        self._channel.wait_for_room(_BACKLOG)
        return sent


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _plain(value: object) -> object:
    """What the parent can load with no import: an `extra` of any other type becomes its text."""
    try:
        if type(copy := marshal.loads(marshal.dumps(value))) is type(value):  # type: ignore[arg-type]
            return copy
    except ValueError:
        pass
    return str(value)
