"""Errors that keep no tensors alive.

A traceback holds its frames, and they hold their variables, closures and callers: after an
out-of-memory error, the very activations that filled the device. `traceback.clear_frames` leaves
the last two, and closes a coroutine that is merely suspended. So a delivered error gets stand-in
frames, which know the file, the function and the line, and nothing else.
"""

from collections.abc import Iterator
from types import FrameType, FunctionType, TracebackType
from typing import Any

_MARK = "__aiotensor_stand_in__"


def drop_frames(error: BaseException) -> None:
    """Replace the frames of `error`, of its causes and of its members. It prints as before."""
    pending: list[Any] = [error]
    seen = set()
    while pending:
        each = pending.pop()
        if each is None or id(each) in seen:
            continue
        seen.add(id(each))
        entry = each.__traceback__
        if entry is not None and _MARK not in entry.tb_frame.f_globals:
            # A frozen dataclass refuses assignment.
            BaseException.with_traceback(each, _without_frames(entry))
        pending += each.__cause__, each.__context__
        if isinstance(each, BaseExceptionGroup):
            pending += each.exceptions


def _without_frames(entry: TracebackType | None) -> TracebackType | None:
    places = []
    while entry is not None and _MARK not in entry.tb_frame.f_globals:
        places.append((entry.tb_frame, entry.tb_lineno))
        entry = entry.tb_next
    for frame, line in reversed(places):
        entry = TracebackType(entry, _stand_in(frame), -1, line or 0)
    return entry


def _template() -> Iterator[None]:
    yield


def _stand_in(frame: FrameType) -> FrameType:
    """The frame of a generator that never starts has no caller."""
    real = frame.f_code
    code = _template.__code__.replace(
        co_filename=real.co_filename,
        co_name=real.co_name,
        co_qualname=real.co_qualname,
        co_firstlineno=real.co_firstlineno,
    )
    names = {name: frame.f_globals.get(name) for name in ("__name__", "__loader__", "__spec__")}
    stand_in: FrameType = FunctionType(code, {**names, _MARK: True})().gi_frame
    return stand_in
