"""Debug mode: naming the user's line that made the loop wait for a device, and what to await."""

import ast
import asyncio
import inspect
import logging
import site
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

import torch

from aiotensor._device.frames import users_frames
from aiotensor._internals.modes import hide_from_compiler
from aiotensor._telemetry import blocking
from aiotensor._telemetry.blocking import Cause

_log = logging.getLogger("aiotensor")

_PACKAGE = Path(__file__).parents[1]
_WAITERS = (
    f"{Path(torch.__file__).parent}/",
    blocking.__file__,
    str(_PACKAGE / "_device" / "simulated"),
    __file__,
)
"""Code that waits on its caller's behalf."""
_SCHEDULERS = (f"{_PACKAGE}/", f"{Path(asyncio.__file__).parent}/")
"""Code whose callers have no part in what it runs."""
_LIBRARIES = (
    "<frozen",
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.USER_SITE or "<",
)

_READ = '`await at.to(x, "cpu")`'
_MOVE = "`await at.to(x, device)`"
_DRAIN = "`await at.ready()` for the current stream, or `await at.wrap(stream_or_event)`"
_THREAD = "`await at.to_thread(fn, ...)` or `@at.offload` for the whole call"
_BY_CAUSE: dict[Cause, str] = {
    "synchronize": _DRAIN,
    "wait": "`await at.wrap(work_or_future)`, or for a collective its twin in `at.dist`",
    "pageable": f"{_MOVE}: a copy from pageable memory waits even with non_blocking=True",
}
_BY_CALL = {
    "item": f"`({_READ[1:-1]}).item()`",
    "tolist": f"`({_READ[1:-1]}).tolist()`",
    "numpy": f"`({_READ[1:-1]}).numpy()`",
    "synchronize": _DRAIN,
    **dict.fromkeys(("cpu", "bool", "int", "float", "print", "str", "repr"), _READ),
    **dict.fromkeys(("to", "cuda", "copy_", "tensor", "as_tensor"), _MOVE),
}

_lock = threading.Lock()
_watch = ExitStack()
_loops: list[asyncio.AbstractEventLoop] = []
"""Once for each runtime in debug mode."""
_reported: set[tuple[str, int]] = set()


@contextmanager
def debugging(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Report the waits on `loop`. The last exit in the process leaves torch as it was."""
    with _lock:
        if not _loops:
            _watch.enter_context(blocking.watching(_notice))
        _loops.append(loop)
    try:
        yield
    finally:
        with _lock:
            _loops.remove(loop)
            if not _loops:
                _watch.close()
                _reported.clear()


def _notice(cause: Cause) -> None:
    if asyncio._get_running_loop() not in _loops:
        return
    if not (callers := list(users_frames(_WAITERS, _SCHEDULERS))):
        return  # The wait is aiotensor's own.
    mine = (frame for frame in callers if not frame.f_code.co_filename.startswith(_LIBRARIES))
    frame = next(mine, callers[0])
    place = frame.f_code.co_filename, frame.f_lineno
    if place in _reported:
        return
    _reported.add(place)
    line, called = _source(frame)
    inside = ""
    if frame is callers[0]:
        advice = _BY_CAUSE.get(cause) or _BY_CALL.get(called) or f"{_READ} first, or {_THREAD}"
    else:
        advice, inside = _THREAD, f", inside {callers[0].f_code.co_filename}:{callers[0].f_lineno}"
    _log.warning(
        "%s:%d blocked the event loop, waiting for a device or a peer%s\n%s  Use %s.",
        *place,
        inside,
        line and f"    {line}\n",
        advice,
    )


hide_from_compiler(_notice)
hide_from_compiler(blocking.StandIn.__call__)


def _source(frame: FrameType) -> tuple[str, str]:
    """The line that a frame is on, and the name that it is calling. Either may be empty."""
    info = inspect.getframeinfo(frame)
    line, span = (info.code_context or [""])[0], info.positions
    if span is None or span.lineno != span.end_lineno:
        return line.strip(), ""
    try:
        node = ast.parse(line.encode()[span.col_offset : span.end_col_offset], mode="eval").body
    except (SyntaxError, ValueError):
        return line.strip(), ""
    function = getattr(node, "func", None)
    return line.strip(), getattr(function, "attr", None) or getattr(function, "id", "")
