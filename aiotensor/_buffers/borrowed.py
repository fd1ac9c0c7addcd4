"""Reading a large tensor some time after the call that named it, without copying it first.

Meanwhile its owner may write to it, give it other memory, or free its storage. A reader of a
`Borrowed` never touches freed memory, and asks `changed` after its last read: if so, it delivers
nothing. A tensor whose changes could not be seen is not lent at all, and the caller copies it.

`_internals.storage_keeper` is what keeps the memory valid.
"""

from torch import Tensor, UntypedStorage

from aiotensor import _device
from aiotensor._internals.address_space import words_at
from aiotensor._internals.storage_keeper import keeper_of
from aiotensor._internals.storages import held_elsewhere, version_of

_SAMPLES = 64
"""Words of a host tensor that are compared, for a few microseconds. A write through `.data` or
another library leaves the version counter alone, but most such writes cover the whole tensor."""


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
            words = words_at(tensor.data_ptr(), tensor.nbytes // 8)
            self._sample = words[:: len(words) // _SAMPLES | 1]
        self._at_borrowing = self._signature()

    def _signature(self) -> object:
        storage = self._watched.untyped_storage()
        sample = None if self._sample is None else self._sample.tobytes()
        return version_of(self._watched), storage.data_ptr(), storage.nbytes(), sample

    def changed(self) -> bool:
        return self._signature() != self._at_borrowing


def borrow(tensor: Tensor) -> Borrowed | None:
    """Borrow a plain strided tensor. None means: copy it now. Call this in default modes."""
    storage = tensor.untyped_storage()
    if tensor.is_inference() or tensor.is_conj() or tensor.is_neg():
        return None
    if tensor.storage_offset() or tensor.nbytes != storage.nbytes():
        return None  # A write to the rest of the storage, which is no fault, would count too.
    if not storage.resizable() and held_elsewhere([tensor]):
        return None  # NumPy has had it, and may have it still.
    keeper = keeper_of(storage) if tensor.is_cpu else None
    if keeper is None:
        # Device and pinned memory go back to a cache. Any other is some other library's.
        cached = not tensor.is_cpu or _device.backend.is_pinned(tensor)
        if not (cached and storage.resizable()):
            return None
    return Borrowed(tensor, keeper)
