"""CuPy's per-thread state: its current streams, and the stacks behind `with stream` and `Device`.

Tasks share a thread, so this state is saved and restored with torch's, or one task's `with stream:`
would move another's kernels. CuPy keeps it in lists, held by C-level fields of objects in two
`threading.local`s. `cupy_locals` finds those, and pickling support hands out the lists themselves.
Nothing here imports CuPy, and only a change of device calls CUDA.
"""

import sys
import threading
from collections.abc import Iterator
from itertools import repeat, starmap
from operator import attrgetter, eq
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from aiotensor._internals.cupy_locals import find_locals


class CupyState(NamedTuple):
    streams: tuple[Any, ...] = ()
    """The current stream of each device. Empty, like the next two, if all are the defaults."""
    stream_stacks: tuple[tuple[Any, ...], ...] = ()
    stream_stack_devices: tuple[int, ...] = ()
    device_stack: tuple[int, ...] = ()
    device: int = 0
    """The current device, inside `with Device` or until torch uses CUDA. Otherwise the placement
    tells."""


_DEFAULT = CupyState()


class _Lists(threading.local):
    """CuPy's own lists for this thread, once it has made them."""

    streams: list[Any] | None = None
    stream_stacks: list[list[Any]]
    stream_stack_devices: list[int]
    defaults: list[Any]
    device_stack: list[int] | None = None
    witness: tuple[list[Any], list[Any]] = [True], [False]
    movable = False
    """Whether CuPy may have set a device."""

    def __init__(self) -> None:
        self.witness = [True], [False]


_lists = _Lists()


class _Access:
    def __init__(self, cuda: Any) -> None:
        self.cuda = cuda
        self.stream_local, self.device_local = find_locals(cuda)

    def read(self, with_device: bool) -> CupyState | None:
        stream_holders, device_holders = self.stream_local.__dict__, self.device_local.__dict__
        streams = self._stream_lists() if "tls" in stream_holders else None
        devices = self._device_list() if "_device_stack" in device_holders else None
        movable = devices is not None or len(streams or ()) > 1
        device = self.device() if devices or (with_device and movable) else 0
        if streams and (_lists.stream_stack_devices or streams != _lists.defaults):
            stacks = tuple(map(tuple, _lists.stream_stacks))
            stack_devices = tuple(_lists.stream_stack_devices)
            return CupyState(tuple(streams), stacks, stack_devices, tuple(devices or ()), device)
        if devices or device:
            return CupyState(device_stack=tuple(devices or ()), device=device)
        live: list[Any] = [device_holders if devices is None else devices]
        live += [stream_holders] if streams is None else [streams, _lists.stream_stack_devices]
        witness, _lists.movable = _lists.witness, movable
        witness[0][:], witness[1][:] = live, [each.copy() for each in live]
        return None

    def device(self) -> int:
        try:
            return int(self.cuda.runtime.getDevice())
        except self.cuda.runtime.CUDARuntimeError:  # A forked child can't use its parent's CUDA.
            return 0

    def write(self, state: CupyState) -> None:
        lists = _lists
        if state.device_stack or lists.device_stack:
            self._device_list()[:] = state.device_stack
        if not state.streams and lists.streams is None:
            return
        current = self._stream_lists()
        for index, stream in enumerate(state.streams or lists.defaults):
            stack = lists.stream_stacks[index]
            if current[index].ptr != stream.ptr:
                # Kernels read a third list, of raw pointers. The end of a `with` block sets it
                # to the stream underneath, and unlike `use()` does so for any device.
                stack += (SimpleNamespace(ptr=stream.ptr, device_id=index), None)
                lists.stream_stack_devices.append(index)
                stream.__exit__()
            current[index] = stream
            stack[:] = state.stream_stacks[index] if state.streams else (stream,)
        lists.stream_stack_devices[:] = state.stream_stack_devices

    def _stream_lists(self) -> list[Any]:
        lists = _lists
        if lists.streams is None:
            self.cuda.get_current_stream(0)
            # Fields are pickled in the order of their names.
            devices, streams, stacks = _fields(self.stream_local.tls)
            lists.stream_stack_devices, lists.stream_stacks = devices, stacks
            lists.defaults = [stack[0] for stack in stacks]
            lists.streams = streams
        return lists.streams

    def _device_list(self) -> list[int]:
        if _lists.device_stack is None:
            fresh = self.cuda.device._ThreadLocalStack()
            holder = self.device_local.__dict__.setdefault("_device_stack", fresh)
            (_lists.device_stack,) = _fields(holder)
        return _lists.device_stack


def _fields(holder: Any) -> tuple[list[Any], ...]:
    return holder.__reduce__()[2]  # type: ignore[no-any-return]


_access: _Access | None = None
_finding = threading.RLock()


def witness() -> tuple[list[Any], list[Any]]:
    """This thread's live containers, and copies in the default state. `read` keeps both current.

    While the two are equal, `read(False)` is None.
    """
    return _lists.witness


def default_readings() -> Iterator[bool]:
    """Endless readings, with no Python, of whether the lists of `witness` are equal."""
    return starmap(eq, map(attrgetter("witness"), repeat(_lists)))


def read(with_device: bool) -> CupyState | None:
    """This thread's state; None for the defaults. Call it only if `cupy` is in `sys.modules`."""
    global _access
    live, default = _lists.witness
    if live == default and not (with_device and _lists.movable):
        return None
    if _access is None:
        cuda = getattr(sys.modules["cupy"], "cuda", None)
        if cuda is None:  # Still being imported.
            return None
        with _finding:
            _access = _access or _Access(cuda)
    return _access.read(with_device)


def write(
    source: CupyState | None, target: CupyState | None, placement: tuple[int, Any] | None
) -> None:
    """Take this thread from `source` to `target`. Both came from `read`, on any thread.

    CuPy's device is the driver's, which torch's `placement` moves only to a device that has a
    context. So to leave `with Device` makes that context, as the end of the block would.
    """
    assert _access is not None
    source, target = source or _DEFAULT, target or _DEFAULT
    _access.write(target)
    if placement is not None and not target.device_stack:
        if source.device_stack and source.device != placement[0]:
            torch.cuda.set_device(placement[0])
    elif (source.device or target.device) and _access.device() != target.device:
        _access.cuda.runtime.setDevice(target.device)
