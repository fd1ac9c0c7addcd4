"""Two things that `logging` offers no hook for: a change of level, and a record on its way out."""

import logging
from collections.abc import Callable

from aiotensor._internals import startup_check

level_listeners: list[Callable[[], object]] = []
"""Called by the thread that sets any level or calls `logging.disable`, under logging's lock.

So a worker can be told before the next call is sent, and calls pay nothing for it.
"""

call_handlers = logging.Logger.callHandlers


def replace_call_handlers(fn: Callable[[logging.Logger, logging.LogRecord], None]) -> None:
    """See every record. A handler on the root would miss some, and turn `basicConfig` off."""
    logging.Logger.callHandlers = fn  # type: ignore[method-assign, assignment]


class _Cache(dict[int, bool]):
    """Every logger's cache of enabled levels is cleared whenever any level changes."""

    def clear(self) -> None:
        super().clear()
        for listener in list(level_listeners):
            listener()


with startup_check("the caches of loggers"):
    _sentinel = logging.getLogger("aiotensor.levels")
    _sentinel._cache = _Cache({-1: False})  # type: ignore[attr-defined]
    _sentinel.setLevel(logging.NOTSET)
    if _sentinel._cache:  # type: ignore[attr-defined]
        raise RuntimeError("a change of level can't be seen")
