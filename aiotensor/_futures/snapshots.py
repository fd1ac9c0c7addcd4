"""Keeping a value as it was, while its owner or a function may write to it.

*Data* (containers, tensors and arrays) is copied. Any other object may be there to be written to,
and is passed as it is: a digest then tells whether it has changed.
"""

import copy
import gc
import pickle
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy
import torch

from aiotensor import _device
from aiotensor._errors import AiotensorError
from aiotensor._futures.freshness import is_immutable
from aiotensor._internals.extents import require_elements
from aiotensor._internals.storages import version_of
from aiotensor._tree import ATOMS, OPAQUE, Opaque, Tree, is_dense

AT_A_CALL, AT_A_RUN = 1 << 20, 16 << 20
"""The most bytes that a digest reads at each call, and at each run: about 0.3 ms, and 5 ms."""

ARRAYS = (torch.Tensor, numpy.ndarray)
_FLAT = (list, dict, set, bytearray)
_CONTAINERS = frozenset({*_FLAT, OrderedDict, defaultdict, Counter, deque, frozenset})


@dataclass(slots=True)
class Snapshot:
    value: Any
    shared: list[Any]
    """The mutable objects that it still shares with the original."""
    nbytes: int = 0
    """Of the tensors and arrays that were copied."""


def snapshot(
    value: Any, *, arrays: bool = True, records: bool = False, but: Collection[Any] = ()
) -> Snapshot:
    """A copy of the data in `value`, except of those objects in `but`.

    Args:
        arrays: Whether tensors and arrays count as data.
        records: Whether objects that compare by their contents do, as dataclasses do.
    """
    if type(value) in ATOMS:
        return Snapshot(value, [])
    memo: dict[int, Any] = {id(each): each for each in but}
    seen, pending = set(memo), [value]
    shared, nbytes = [], 0
    while pending:
        part = pending.pop()
        kind = type(part)
        if kind in ATOMS or id(part) in seen:
            continue
        seen.add(id(part))
        is_array = isinstance(part, torch.Tensor | numpy.ndarray)
        if is_array and arrays:
            memo[id(part)] = copy_array(part)
            nbytes += bytes_in(part)
        elif is_immutable(part):
            memo[id(part)] = part
        elif (
            kind in _CONTAINERS
            or isinstance(part, tuple)
            or (records and not is_array and is_record(part))
        ):
            held = gc.get_referents(part)
            if kind in _FLAT and ATOMS.issuperset(map(type, held)):
                memo[id(part)] = part.copy()
            else:
                pending += held
        else:
            memo[id(part)] = part
            shared.append(part)
    try:
        return Snapshot(copy.deepcopy(value, memo), shared, nbytes)
    except MemoryError:
        raise
    except Exception:  # It is too deep, or a record refuses.
        return Snapshot(value, [value])


def is_data(value: object) -> bool:
    """Whether `value` is a tensor, an array, a container or a record."""
    return isinstance(value, torch.Tensor) or is_record(value)


def is_record(value: object) -> bool:
    """Whether `value` is known by its contents, and not by its identity."""
    return type(value).__hash__ is None or (
        type(value).__eq__ is not object.__eq__ and not isinstance(value, torch.Tensor | Opaque)
    )


def copy_array(array: Any) -> Any:
    """A private copy of a tensor or a NumPy array, with a tensor's graph."""
    if not isinstance(array, torch.Tensor):
        return copy.deepcopy(array) if array.dtype.hasobject else array.copy("K")
    require_elements(array)
    with capture_safe(array):
        return array.clone()


def bytes_in(array: Any) -> int:
    """The size of a tensor or an array. That of a sparse or nested tensor counts as none."""
    return int(array.nbytes) if isinstance(array, numpy.ndarray) or is_dense(array) else 0


def pinned_bytes(value: Any) -> int:
    """The size of the host memory in `value` that a copy from a device may still be filling."""
    total = 0
    if _device.backend.placement() is not None:
        for array in Tree(value, ARRAYS).leaves:
            while isinstance(array, numpy.ndarray):
                array = array.base
            if isinstance(array, torch.Tensor) and _device.backend.is_pinned(array):
                total += array.nbytes
    return total


def capture_safe(tensor: torch.Tensor) -> Any:
    """A context in which allocating beside `tensor` leaves other threads' graph captures intact."""
    backend = _device.backend
    return nullcontext() if backend.device_of(tensor) is None else backend.capture_safe()


def digest(value: object, most_bytes: int) -> int | None:
    """A number that changes when `value` does. None if that can't be told, or not cheaply."""
    digester = _Digester(most_bytes)
    try:
        digester.pickler.dump(value)
    except Exception:
        return None
    finally:
        del digester.pickler
    return digester.checksum


class _Digester:
    """A checksum of a pickle, in which a tensor is its version, and code its identity."""

    _FRAME = 80 << 10
    """pickle writes in frames of about 64 KiB. A longer write is one large buffer."""

    def __init__(self, most_bytes: int) -> None:
        self.checksum = 0
        self._bytes_left = most_bytes
        self._frames_left = 4  # Small objects are a hundred times dearer than a buffer's bytes.
        self.pickler = _Pickler(self, protocol=5)

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self._bytes_left -= view.nbytes
        self._frames_left -= view.nbytes < self._FRAME
        if self._bytes_left < 0 or self._frames_left < 0:
            raise OverflowError
        self.checksum = zlib.crc32(view, self.checksum)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if value is tuple:
            return NotImplemented
        if isinstance(value, torch.Tensor):
            version = version_of(value)
            if version is None and not value.is_cpu:
                raise TypeError("nothing tells of writes to an inference tensor")
            if version is None:
                require_elements(value)
            state = value.flatten().view(torch.uint8).numpy() if version is None else version
            return tuple, ([id(value), state],)
        if isinstance(value, Iterator) and not hasattr(value, "__setstate__"):
            raise TypeError("nothing tells how far it has come")
        if isinstance(value, (*OPAQUE, FunctionType)) or type(value).__module__ == "_thread":
            return tuple, ([id(value)],)
        return NotImplemented


class Borrowed:
    """The arrays and records among some objects, whose contents at a call are what it means."""

    def __init__(self, shared: list[Any]) -> None:
        self.values = [each for each in shared if is_data(each)]
        self._digests = self._read()

    def _read(self) -> list[int | None]:
        return [digest(each, AT_A_CALL) for each in self.values]

    def check(self, name: str) -> None:
        """Raise if one of them has changed since."""
        for value, then, now in zip(self.values, self._digests, self._read(), strict=True):
            if then != now:
                raise AiotensorError(
                    f"a {type(value).__name__} that was passed to {name} changed before its batch "
                    "ran: pass a copy, or await the call before changing it"
                )
