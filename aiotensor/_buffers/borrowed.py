"""Reading a large tensor some time after the call that named it, without copying it first.

Meanwhile its owner may write to it, give it other memory, or free its storage. A reader of a
`Borrowed` never touches freed memory, and asks `changed` after its last read: if so, it delivers
nothing. A tensor whose changes could not be seen is not lent at all, and the caller copies it.

A reference to a storage does not keep its memory, which `resize_` and `share_memory_` replace.
torch has no handle on the memory itself, but a slice of a storage holds its parent, and lets go
of that in place of freeing. So the first borrower hands the allocation to a new storage, the
*keeper*, and leaves the tensor's storage owning it as a slice of the keeper would. The address
stays, the storage behaves as before, and the memory is freed once neither it nor a borrower
holds the keeper.
"""

import os
import threading
from typing import Any

import numpy as np
from torch import Tensor, UntypedStorage

from aiotensor import _device
from aiotensor._internals.storages import held_elsewhere

_SAMPLES = 64
"""Words of a host tensor that are compared, for a few microseconds. A write through `.data` or
another library leaves the version counter alone, but most such writes cover the whole tensor."""


class _Memory:
    """Someone else's 8-byte words, for NumPy."""

    def __init__(self, address: int, count: int) -> None:
        self.__array_interface__ = {"data": (address, False), "shape": (count,), "typestr": "u8"}


def _words(address: int, count: int) -> Any:
    return np.asarray(_Memory(address, count))


def _data_pointer(storage: UntypedStorage) -> Any:
    """The `c10::DataPtr` of a storage, which follows its vtable and reference counts.

    That is the address, and then the *owner*: a deleter and its argument, in either order.
    """
    return _words(storage._cdata + 16, 3)


def _find_deleters() -> tuple[int, int] | None:
    """The deleter of torch's own host memory, and that of a slice. None if the layout is other."""
    whole = UntypedStorage(8, device="cpu")
    found = []
    for storage, argument in (whole, whole.data_ptr()), (whole[4:], whole._cdata):
        address, *owner = _data_pointer(storage).tolist()
        if address != storage.data_ptr() or argument not in owner:
            return None
        found.append(sum(owner) - argument)
    return found[0], found[1]


_DELETERS = _find_deleters()
_handing_over = threading.Lock()
os.register_at_fork(after_in_child=_handing_over._at_fork_reinit)  # type: ignore[attr-defined]


def _keeper_of(storage: UntypedStorage) -> UntypedStorage | None:
    """What keeps the present memory of a host storage. None if torch did not allocate it."""
    if _DELETERS is None:
        return None
    frees, lets_go = _DELETERS
    with _handing_over:
        owner = _data_pointer(storage)[1:]
        words = owner.tolist()
        if lets_go in words:
            keeper: UntypedStorage = UntypedStorage._new_with_weak_ptr(sum(words) - lets_go)
            return keeper
        if frees not in words:
            return None
        keeper = UntypedStorage(1, device="cpu")
        spare = keeper[:]
        keepers, spares = _data_pointer(keeper)[1:], _data_pointer(spare)[1:]
        # The keeper's own byte is freed with the spare.
        owner[:], spares[:], keepers[:] = spares.tolist(), keepers.tolist(), words
        return keeper


class Borrowed:
    """Made by `borrow`. Any thread may read `tensor` and ask `changed`.

    A device's allocator keeps freed memory mapped, so there a reader asks before each copy too.
    """

    def __init__(self, tensor: Tensor, keeper: UntypedStorage | None) -> None:
        self.tensor = self._watched = tensor.detach()
        self._keeper = keeper
        self._sample = None
        if tensor.is_cpu:
            # A slice has an address of its own, which no resizing changes.
            place = tensor.untyped_storage()[:], 0, tensor.shape, tensor.stride()
            self.tensor = tensor.new_empty(0).set_(*place)
            words = _words(tensor.data_ptr(), tensor.nbytes // 8)
            self._sample = words[:: len(words) // _SAMPLES | 1]
        self._at_first = self._look()

    def _look(self) -> object:
        storage = self._watched.untyped_storage()
        sample = None if self._sample is None else self._sample.tobytes()
        return self._watched._version, storage.data_ptr(), storage.nbytes(), sample

    def changed(self) -> bool:
        return self._look() != self._at_first


def borrow(tensor: Tensor) -> Borrowed | None:
    """A loan of a plain strided tensor, or None if it must be copied now. Call in default modes."""
    storage = tensor.untyped_storage()
    if tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.storage_offset() or tensor.nbytes != storage.nbytes():
        return None  # A write to the rest of the storage, which is no fault, would count too.
    if not storage.resizable() and held_elsewhere([tensor]):
        return None  # NumPy has had it, and may have it still.
    keeper = _keeper_of(storage) if tensor.is_cpu else None
    if keeper is None:
        # Device and pinned memory go back to a cache. Any other is some other library's.
        cached = not tensor.is_cpu or _device.backend.is_pinned(tensor)
        if not (cached and storage.resizable()):
            return None
    return Borrowed(tensor, keeper)
