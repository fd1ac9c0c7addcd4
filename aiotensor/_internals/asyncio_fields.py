"""Two fields of asyncio's that every call reads, or that its public methods can't read quietly."""

import asyncio
import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from aiotensor._internals import startup_check

current_task_of: Callable[[asyncio.AbstractEventLoop], "asyncio.Task[Any] | None"]
"""`asyncio.current_task`. Python 3.11 writes that in Python, so this saves each request a frame."""

peek_exception: Callable[["asyncio.Future[Any]"], BaseException | None] = attrgetter("_exception")
"""A done future's error. `exception()` would count as retrieving it, and it would not be logged."""

with startup_check("asyncio's current task and a future's exception"):
    if sys.version_info >= (3, 12):
        current_task_of = asyncio.current_task
    else:
        current_task_of = asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]
    peek_exception(asyncio.Future)  # type: ignore[arg-type]
