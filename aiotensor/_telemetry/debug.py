"""Debug mode: naming the user's line that made the loop wait for a device, and what to await.

No one source tells of every wait, so there are three:

- torch's sync debug mode, for the waits inside CUDA operations, such as `item()`.
- A profile function on the loop's thread (`sys.setprofile`), for what that misses: explicit waits,
  and "non-blocking" copies from pageable memory. `sys.monitoring` would need Python 3.12.
- Wrappers around CuPy's `synchronize` methods. Those are Cython functions, whose calls Python does
  not show to a profile function.

Watching never changes what a call does, and nothing of torch's is replaced: tensor subclasses and
the compiler keep tables of its methods. The last exit leaves the process as it was.
"""

import ast
import asyncio
import functools
import inspect
import logging
import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType, MethodType
from typing import Any, Literal, TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from aiotensor import _device
from aiotensor._device.user_lines import users_frames
from aiotensor._internals.modes import hide_from_compiler
from aiotensor._internals.sync_debug import sync_debug_mode

Cause: TypeAlias = Literal["operation", "synchronize", "wait", "pageable"]

_log = logging.getLogger("aiotensor")

_PACKAGE = Path(__file__).parents[1]
_WAITERS = (
    f"{Path(torch.__file__).parent}/",
    str(_PACKAGE / "_internals" / "sync_debug.py"),
    str(_PACKAGE / "testing" / "_simulated"),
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
_process_wide = ExitStack()
"""Undoes what the first runtime in debug mode set up for all threads."""
_loops: list[asyncio.AbstractEventLoop] = []
"""Once for each runtime in debug mode."""
_reported: set[tuple[str, int]] = set()


@contextmanager
def debugging(loop: asyncio.AbstractEventLoop) -> Iterator[None]:
    """Report the waits on `loop`. Enter it on the thread that runs the loop."""
    with _lock:
        if not _loops:
            _process_wide.enter_context(_watching_libraries())
        _loops.append(loop)
    try:
        with _watching_this_thread():
            yield
    finally:
        with _lock:
            _loops.remove(loop)
            if not _loops:
                _process_wide.close()
                _reported.clear()


# Reporting a wait


def _notice(cause: Cause) -> None:
    """Log the user's line, once. Called on the thread that waits, inside the call that does."""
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


# Noticing a wait

_TORCH_SYNCHRONIZE = [
    inspect.unwrap(function).__code__
    for function in (
        torch.cuda.synchronize,
        torch.accelerator.synchronize,
        torch.cuda.Stream.synchronize,
        torch.cuda.Event.synchronize,
    )
]
# pybind11 wraps each method; a profile function is shown the function inside.
_FUTURE_WAIT = vars(torch.Future)["wait"].__func__
_WORK_WAIT = (
    vars(torch.distributed.Work)["wait"].__func__ if torch.distributed.is_available() else None
)
_COPIES = ("to", "cuda", "copy_")

_STAGED_BYTES = 1 << 20
"""The driver takes a smaller pageable copy into its own buffer, and returns."""
_STAGED_ELEMENTS = _STAGED_BYTES // torch.complex128.itemsize
"""No copy of so few elements is larger than that, whatever the dtype of its source."""


class _CallWatcher:
    """One thread's profile function. Only that thread can remove it, so it removes itself."""

    def __init__(self) -> None:
        self.users = 0
        self._copy_check = _CopyCheck()
        self._copying: FrameType | None = None
        """The frame whose copy is under way, inside `_copy_check`."""

    def on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if not self.users:
            sys.setprofile(None)
        elif event == "call":
            if frame.f_code.co_name == "synchronize":
                _on_synchronize(frame)
        elif event == "c_call":
            if function is _WORK_WAIT or (function is _FUTURE_WAIT and _may_be_pending(frame)):
                _notice("wait")
            elif function.__name__ in _COPIES and self._copying is None:
                # A profile function isn't shown a C function's arguments, but a function mode is.
                # Left on, a mode would be part of every task's state, and turn off torch's fast
                # paths. So it is entered for this one call.
                tensor = function.__self__
                if _is_ordinary(tensor) and tensor.numel() > _STAGED_ELEMENTS:
                    self._copying = frame
                    self._copy_check.__enter__()  # type: ignore[no-untyped-call]
        elif frame is self._copying:
            self._copying = None
            self._copy_check.__exit__(None, None, None)  # type: ignore[no-untyped-call]


def _watcher_here() -> _CallWatcher | None:
    owner = getattr(sys.getprofile(), "__self__", None)
    return owner if isinstance(owner, _CallWatcher) else None


@contextmanager
def _watching_this_thread() -> Iterator[None]:
    watcher = _watcher_here() or _CallWatcher()
    watcher.users += 1
    if sys.getprofile() is None:
        sys.setprofile(watcher.on_event)
    elif watcher is not _watcher_here():
        _log.warning("A profiler is running, so debug mode sees only the waits inside operations.")
    try:
        yield
    finally:
        watcher.users -= 1


def _stop_watching_in_child() -> None:
    """A forked child, such as a `DataLoader`'s worker, runs no loop of its parent's."""
    if _watcher_here():
        sys.setprofile(None)


os.register_at_fork(after_in_child=_stop_watching_in_child)


def _on_synchronize(frame: FrameType) -> None:
    if frame.f_code in _TORCH_SYNCHRONIZE:
        _notice("synchronize")
    elif frame.f_code is getattr(_device.backend.synchronize, "__code__", None):
        _notice("operation")  # Every wait for a simulated device ends there.


def _may_be_pending(caller: FrameType) -> bool:
    """A future that is done, as in its own callback, holds nobody up.

    A profile function isn't told whose `wait` is being called, so this judges by the futures among
    the caller's variables. In `torch.futures.Future.wait`, that is `self` alone.
    """
    futures = [each for each in caller.f_locals.values() if issubclass(type(each), torch.Future)]
    return not futures or not all(future.done() for future in futures)


def _is_ordinary(tensor: object) -> bool:
    """Not a subclass, whose own code would run if it were asked anything."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter, _device.backend.tensor_type)


class _CopyCheck(TorchFunctionMode):
    """Notices a large copy from pageable memory to a device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        source = args[1] if func.__name__ == "copy_" and len(args) > 1 else args[0]
        backend = _device.backend
        if (
            _is_ordinary(source)
            and _is_ordinary(result)
            and source.is_cpu
            and source.layout is torch.strided
            and backend.device_of(result) is not None
            and source.numel() * source.element_size() > _STAGED_BYTES
            and not backend.is_pinned(source)
        ):
            _notice("pageable")
        return result


@contextmanager
def _watching_libraries() -> Iterator[None]:
    with ExitStack() as stack:
        if (cupy := sys.modules.get("cupy")) is not None:
            for owner in (cupy.cuda.Event, cupy.cuda.Stream, cupy.cuda.ExternalStream):
                if hasattr(owner, "synchronize"):
                    stack.enter_context(_wrapping_synchronize(owner))
        if sys.version_info[:2] == (3, 12):
            stack.enter_context(_monitoring_waits())
        if _device.backend.type == "cuda":
            stack.enter_context(sync_debug_mode(functools.partial(_notice, "operation")))
        yield


def _on_call(code: object, offset: int, called: Any, first_argument: object) -> None:
    if type(called) is MethodType:
        called = called.__func__
    if called is _WORK_WAIT or (called is _FUTURE_WAIT and _may_be_pending(sys._getframe(1))):
        _notice("wait")


@contextmanager
def _monitoring_waits() -> Iterator[None]:
    """Early releases of Python 3.12 don't show pybind11's methods to a profile function."""
    monitoring = vars(sys)["monitoring"]
    # Ids 3 and 4 are set aside for no kind of tool.
    tool = next(each for each in (4, 3, 5, 2, 1, 0) if monitoring.get_tool(each) is None)
    monitoring.use_tool_id(tool, "aiotensor")
    monitoring.register_callback(tool, monitoring.events.CALL, _on_call)
    monitoring.set_events(tool, monitoring.events.CALL)
    try:
        yield
    finally:
        monitoring.set_events(tool, 0)
        monitoring.register_callback(tool, monitoring.events.CALL, None)
        monitoring.free_tool_id(tool)


@contextmanager
def _wrapping_synchronize(owner: Any) -> Iterator[None]:
    original, inherited = owner.synchronize, "synchronize" not in vars(owner)

    @functools.wraps(original)
    def noticing(*args: Any, **kwargs: Any) -> Any:
        _notice("synchronize")
        return original(*args, **kwargs)

    owner.synchronize = noticing
    try:
        yield
    finally:
        if inherited:
            del owner.synchronize
        else:
            owner.synchronize = original


hide_from_compiler(_notice)
hide_from_compiler(_on_call)
hide_from_compiler(_CallWatcher.on_event)
hide_from_compiler(_CopyCheck.__torch_function__)
