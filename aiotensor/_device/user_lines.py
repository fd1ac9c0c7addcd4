"""Which of the user's lines is running, for reports in tests and in debug mode.

A race or a wait is noticed deep inside aiotensor or torch, but only the user's line is worth
naming. So the stack is walked outwards, past code that acts for its caller. The walk stops at a
loop or a thread pool: the line that started those did not ask for this.
"""

import asyncio
import concurrent.futures.thread
import contextlib
import inspect
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType

import torch

_PACKAGE, _ASYNCIO = Path(__file__).parents[1], Path(asyncio.__file__).parent
_ON_THEIR_BEHALF = (
    f"{_PACKAGE}/",
    f"{Path(torch.__file__).parent}/",
    f"{_ASYNCIO}/",
    contextlib.__file__,
)
_DISPATCHERS = (
    str(_PACKAGE / "_state" / "switcher.py"),
    str(_ASYNCIO / "events.py"),
    str(_ASYNCIO / "runners.py"),
    concurrent.futures.thread.__file__,
)
"""Whoever called these has no part in what they run."""


def users_frames(passed: tuple[str, ...], ends: tuple[str, ...]) -> Iterator[FrameType]:
    """This thread's frames, innermost first, but for those in `passed` and up to one in `ends`.

    Each holds the beginnings of paths. The longest that fits decides.
    """
    here = inspect.currentframe()
    caller = here and here.f_back
    del here  # A frame that held itself would keep its callers' tensors until a collection.
    for frame, _ in traceback.walk_stack(caller):
        known = _longest(frame.f_code.co_filename, passed + ends)
        if known in ends:
            return
        if known is None:
            yield frame


@cache
def _longest(path: str, beginnings: tuple[str, ...]) -> str | None:
    return max(filter(path.startswith, beginnings), key=len, default=None)


def user_line() -> str | None:
    """The innermost line on this thread that is not aiotensor's, torch's or asyncio's."""
    frame = next(users_frames(_ON_THEIR_BEHALF, _DISPATCHERS), None)
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
