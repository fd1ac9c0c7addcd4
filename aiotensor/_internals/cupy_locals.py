"""Finding the two `threading.local`s in which CuPy keeps its current streams and device.

To give each task its own `with stream:` blocks, their stack must be swapped, and not only the
current stream: the end of a block pops that stack. CuPy has no call for it, and the locals that
hold it are C-level variables, which Python can't name.

So they are found by planting. Every live `threading.local` gets a marked stand-in for CuPy's
holder, CuPy is made to use its holder, and the mark that it used tells which local is its own.
This happens once in a process, and every local is then exactly as it was.

The search is also the check that CuPy still works this way. It runs at the first use of CuPy's
state and not at import, since it asks CuPy for a stream, and that may start CUDA.
"""

import contextlib
import gc
import sys
import threading
from collections.abc import Iterator
from typing import Any

from aiotensor._errors import AiotensorError


def find_locals(cuda: Any) -> tuple[Any, Any]:
    """The locals of the streams and of the device. `cuda` is the module `cupy.cuda`."""
    objects = gc.get_objects()
    if not any(each is cuda.stream.Event for each in objects):  # CuPy predates a `gc.freeze()`.
        gc.unfreeze()
        objects = gc.get_objects()
        gc.freeze()
    candidates = [each for each in objects if type(each) is threading.local]
    try:
        with _planted(candidates, "tls", cuda.stream._ThreadLocal, fields=3):
            stream_local = cuda.get_current_stream(0)
        with _planted(candidates, "_device_stack", cuda.device._ThreadLocalStack, 1) as marks:
            with contextlib.suppress(TypeError):  # It pops the mark, which is no device number.
                cuda.Device(0).__exit__()
            device_local = candidates[marks.index([])]
        candidates.index(stream_local)
    except Exception as error:
        raise AiotensorError(
            f"CuPy {sys.modules['cupy'].__version__} has changed the internals that task-local "
            f"state relies on ({error!r}). Install CuPy 13.6 to 14, or a newer aiotensor."
        ) from error
    return stream_local, device_local


@contextlib.contextmanager
def _planted(candidates: list[Any], name: str, kind: Any, fields: int) -> Iterator[list[Any]]:
    """Only this thread sees the stand-ins, and no finalizer runs on it meanwhile."""
    marks = [[candidate] for candidate in candidates]
    saved = [dict(candidate.__dict__) for candidate in candidates]
    collecting = gc.isenabled()
    gc.disable()
    try:
        for candidate, mark in zip(candidates, marks, strict=True):
            holder = kind.__new__(kind)
            holder.__setstate__((mark,) * fields)
            setattr(candidate, name, holder)
        yield marks
    finally:
        for candidate, attributes in zip(candidates, saved, strict=True):
            candidate.__dict__.pop(name, None)
            candidate.__dict__.update(attributes)
        if collecting:
            gc.enable()
