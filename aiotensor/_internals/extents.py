"""Whether a tensor's storage still holds all the elements that its shape names.

`untyped_storage().resize_` shrinks a storage and leaves its tensors as they were, which is how FSDP
frees a parameter. torch's kernels then read out of bounds, and so would a copy by address.

The invariant: whatever is about to read a user's tensor asks here first, and runs no user's code
before it has read. `borrowed` watches those that are read later.

The public way to a storage's size makes a Python object for the storage, which takes a tenth of a
small tensor's whole encoding. So `address_of` reads two words, whose places are found at start-up.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, strided

from aiotensor._internals import startup_check
from aiotensor._internals.storages import coo_indices, coo_values
from aiotensor._internals.tensor_keys import KEYS, ORDINARY, find_field

SPARSE_PIECES: dict[torch.layout, tuple[Callable[[Tensor], Tensor], ...]] = {
    torch.sparse_coo: (coo_indices, coo_values),
    torch.sparse_csr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_bsr: (Tensor.crow_indices, Tensor.col_indices, Tensor.values),
    torch.sparse_csc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
    torch.sparse_bsc: (Tensor.ccol_indices, Tensor.row_indices, Tensor.values),
}
_ELEMENTS_A_BYTE = {torch.quint4x2: 2, torch.quint2x4: 4}
_NO_DISPATCH = Tensor.__torch_dispatch__
_NO_MEMORY = frozenset({"meta", "xla", "lazy"})
"""Devices whose storages only stand for memory."""


def address_of(tensor: Tensor) -> int:
    """Where a host tensor's elements lie, all of them and in order.

    It is 0 for any other tensor, and for one that has no elements or is more than its memory.
    """
    word = tensor._cdata >> 3
    if KEYS[word] in ORDINARY and tensor.is_contiguous():
        room = _SIZES[_STORAGES[word] >> 3]
        if offset := tensor.storage_offset():
            offset = int(offset) * tensor.itemsize
        # A storage may claim a size and begin at address 0, as one taken from a wrapper does.
        if offset + tensor.nbytes <= room and (address := tensor.data_ptr()) > offset:
            return address
    return 0


def addresses_of(tensors: Sequence[Tensor], sizes: list[int]) -> list[int]:
    """`address_of` each, for ordinary and contiguous host tensors of so many bytes."""
    rooms = [_SIZES[_STORAGES[each._cdata >> 3] >> 3] for each in tensors]
    fill_them = rooms == sizes and not any(map(Tensor.storage_offset, tensors))
    return [*map(Tensor.data_ptr if fill_them else address_of, tensors)]


def shortfall(tensor: Tensor) -> str | None:
    """Why a tensor of any kind can't be read, and what to do about it. None if it can."""
    if type(tensor) is Tensor:
        return None if address_of(tensor) else _shortfall(tensor)
    with _without_overrides():
        return _shortfall(tensor)


def require_elements(tensor: Tensor) -> None:
    """Raise `RuntimeError` if there is a `shortfall`."""
    if why := shortfall(tensor):
        raise RuntimeError(f"can't read a tensor: {why}")


def _shortfall(tensor: Any) -> str | None:
    may_wrap = type(tensor).__torch_dispatch__ is not _NO_DISPATCH
    if may_wrap and (inner := _wrapped_by(tensor)):
        return _first_of(inner)
    if tensor.layout is not strided:
        return _first_of([piece(tensor) for piece in SPARSE_PIECES.get(tensor.layout, ())])
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:  # It wraps another, as inside `vmap`.
        return None
    if may_wrap and _is_stand_in(storage):
        return None
    if not (count := tensor.numel()):
        return None
    if tensor.is_nested:
        places = _nested_places(tensor)
        end = max(map(_end, *[each.tolist() for each in places]))
    elif tensor.is_contiguous():
        end = tensor.storage_offset() + count
    else:
        end = _end(tensor.shape, tensor.stride(), tensor.storage_offset())
    needed, held = end * tensor.itemsize, storage.nbytes()
    ordinary = KEYS[tensor._cdata >> 3] in ORDINARY
    if ordinary and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize:
        held = 0
    if needed <= held:
        return None
    needed = -(-needed // _ELEMENTS_A_BYTE.get(tensor.dtype, 1))
    if needed <= held or storage.device.type in _NO_MEMORY:
        return None
    return (
        f"its storage holds {f'only {held:,} bytes' if held else 'no memory'}, and its elements "
        f"need {needed:,} bytes. The storage was shrunk under it, as FSDP does to a parameter "
        "between uses; use it only while it is materialized"
    )


def _wrapped_by(tensor: Any) -> list[Tensor]:
    """The tensors that a subclass computes on, if it names them."""
    try:
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    except (AttributeError, NotImplementedError):
        return []
    return [each for each in inner if isinstance(each, Tensor)]


def _is_stand_in(storage: Any) -> bool:
    """Whether it is a wrapper's or a fake tensor's. Those take any size from the meta allocator."""
    return bool(storage.resizable() and storage.new().device.type == "meta")


def _first_of(tensors: list[Tensor]) -> str | None:
    return next(filter(None, map(_shortfall, tensors)), None)


def _end(shape: Sequence[int], strides: Sequence[int], offset: int) -> int:
    """The index in its storage after a tensor's last element."""
    if 0 in shape:
        return 0
    return offset + 1 + sum([(size - 1) * step for size, step in zip(shape, strides, strict=True)])


def _nested_places(tensor: Tensor) -> list[Tensor]:
    """Each row's shape, strides and offset."""
    return [read(tensor) for read in _NESTED_PLACES]


def _find() -> tuple[memoryview, memoryview]:
    tensors = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in (0, 24, 1001)]
    storages = [each.untyped_storage() for each in tensors]
    pointers = {t._cdata: s._cdata for t, s in zip(tensors, storages, strict=True)}
    if tensors[1][8:8].data_ptr():
        raise ValueError("a tensor with no elements has an address")
    return find_field(pointers), find_field({each._cdata: each.nbytes() for each in storages})


with startup_check("reading a storage's size"), torch._C._DisableTorchDispatch():
    _without_overrides = torch._C.DisableTorchFunction
    _NESTED_PLACES = [
        getattr(Tensor, f"_nested_tensor_{name}") for name in ("size", "strides", "storage_offsets")
    ]
    with _without_overrides():
        _STORAGES, _SIZES = _find()
