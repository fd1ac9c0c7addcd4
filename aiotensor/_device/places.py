"""Which of the user's lines is running, for reports in tests."""

import asyncio
import concurrent.futures.thread
import contextlib
import sys
import traceback
from pathlib import Path

import torch

_PACKAGE, _ASYNCIO = Path(__file__).parents[1], Path(asyncio.__file__).parent
_ON_THEIR_BEHALF = (
    f"{_PACKAGE}/",
    f"{Path(torch.__file__).parent}/",
    f"{_ASYNCIO}/",
    contextlib.__file__,
)
_DISPATCHERS = {
    str(_PACKAGE / "_state" / "scheduler.py"),
    str(_ASYNCIO / "events.py"),
    str(_ASYNCIO / "runners.py"),
    concurrent.futures.thread.__file__,
}
"""Whoever called these has no part in what they run."""


def user_line() -> str | None:
    """The innermost line on this thread that is not aiotensor's, torch's or asyncio's."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = frame.f_code.co_filename
        if path in _DISPATCHERS:
            break
        if not path.startswith(_ON_THEIR_BEHALF):
            return f"{path}:{line}"
    return None
