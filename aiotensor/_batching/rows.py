"""From callers' items to a batch, and from a batch's result to each caller's row."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch

from aiotensor import _device
from aiotensor._futures.snapshots import (
    ARRAYS,
    Snapshot,
    capture_safe,
    copy_array,
    pinned_bytes,
    snapshot,
)
from aiotensor._internals.address_space import bytes_of, memmove
from aiotensor._internals.storages import held_elsewhere
from aiotensor._state import default_modes
from aiotensor._tree import ATOMS, Tree, is_dense


class BadResult(ValueError):
    """A batched function's result has no row for each caller. No smaller batch would cure that."""


class ItemBuffers:
    """Where host tensors are captured. Large buffers are reused while their batcher is busy."""

    _REUSED_FROM = 32 << 10
    """glibc hands a batch of such blocks back, and faulting them in costs more than the copy."""
    _MOST_SPARE = 256 << 20

    def __init__(self) -> None:
        self._spare: dict[tuple[torch.dtype, int], list[torch.Tensor]] = {}
        self._spare_bytes = 0

    def capture(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A copy of a plain host tensor's elements, in one dimension. None for any other tensor."""
        plain = type(tensor) is torch.Tensor and tensor.is_cpu and is_dense(tensor)
        if not (plain and tensor.is_contiguous() and (nbytes := tensor.nbytes)):
            return None
        if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
            return None
        if nbytes < self._REUSED_FROM:
            # This keeps the GIL: getting it back from a launching thread costs more than the copy.
            return torch.frombuffer(bytearray(bytes_of(tensor)), dtype=tensor.dtype)
        if spare := self._spare.get((tensor.dtype, nbytes)):
            flat = spare.pop()
            self._spare_bytes -= nbytes
        else:
            flat = tensor.new_empty(tensor.numel())
        memmove(flat.data_ptr(), tensor.data_ptr(), nbytes)
        return flat

    def give_back(self, flat: torch.Tensor) -> None:
        """No run will use this result of `capture` again."""
        if (nbytes := flat.nbytes) >= self._REUSED_FROM:
            if self._spare_bytes + nbytes > self._MOST_SPARE:
                self._spare, self._spare_bytes = {}, 0
            self._spare.setdefault((flat.dtype, nbytes), []).append(flat)
            self._spare_bytes += nbytes


def listed(items: list[Snapshot], private: Sequence[bool]) -> list[Any]:
    """Copies of items. One that is `private` was not looked into at its call, and is now."""
    copies = []
    for item, is_private in zip(items, private, strict=True):
        copied = snapshot(item.value, records=is_private)
        if is_private:
            item.shared = copied.shared
        copies.append(copied.value)
    return copies


def stacked(items: list[torch.Tensor], shape: torch.Size) -> torch.Tensor:
    """A batch of tensors of `shape`, which may be flat. It is pinned if a device is in use."""
    first, backend = items[0], _device.backend
    plain = type(first) is torch.Tensor and is_dense(first) and first.numel() > 0
    if not (plain and first.is_cpu and not first.requires_grad):
        with capture_safe(first):
            return torch.stack(items)
    if backend.placement() is None:
        batch = first.new_empty(len(items), *shape)
    else:
        with backend.capture_safe():
            memory = backend.pinned(first.nbytes * len(items))
        batch = memory.view(first.dtype).view(len(items), *shape)
    if len({item.shape for item in items}) > 1:
        items = [item.reshape(shape) for item in items]
    torch.stack(items, out=batch.view(len(items), *items[0].shape))
    return batch


class Rows:
    """A result cut into rows that own their memory, so that the function may reuse its own.

    Memory is copied at once, unless it is pinned: that may be waiting for a copy from a device.
    """

    def __init__(
        self, result: object, count: int, name: str, fresh: bool = False, own: Sequence[Any] = ()
    ) -> None:
        """`own` are the objects that the callers passed, and that may come back as they are."""
        self._count, self._name, self._fresh, self._own = count, name, fresh, own
        self.shares_objects = False
        """Whether some row holds an object that is no data, and that the function may have kept."""
        self.pinned_bytes = 0
        self._aliases: list[torch.Tensor] = []
        self._untraceable = False
        self._rows = self._split(result, "its result")

    def borrows(self) -> bool:
        """Whether the function may have kept pinned memory that is yet to be copied.

        Ask once the result itself has been dropped.
        """
        return not self._fresh and (self._untraceable or held_elsewhere(self._aliases))

    def finish(self) -> Sequence[Any]:
        """The rows. Call it once the device work behind the result is done."""
        with default_modes():
            rows = self._rows()
        self._rows, self._aliases, self.pinned_bytes = lambda: rows, [], 0
        self._untraceable = False
        return rows

    def _split(self, value: Any, where: str) -> Callable[[], Sequence[Any]]:
        if isinstance(value, torch.Tensor | numpy.ndarray | list):
            size = "no" if getattr(value, "ndim", 1) == 0 else len(value)
            if size != self._count:
                raise BadResult(
                    f"{self._name} was given a batch of {self._count}, but {where} has {size} rows"
                )
            copy_rows: Any = _unbind if isinstance(value, torch.Tensor) else self._copy_each
            if pinned := pinned_bytes(value):
                self.pinned_bytes += pinned
                if isinstance(value, torch.Tensor) and not value.requires_grad:
                    self._aliases.append(value := value.detach())
                else:
                    self._untraceable = True
                return lambda: copy_rows(value)
            rows = copy_rows(value)
            return lambda: rows
        if value is None:
            return lambda: [None] * self._count
        fields = _fields(value)
        if not fields:
            raise BadResult(
                f"{self._name} must return a row for each caller, but {where} is a "
                f"{type(value).__name__}: return a tensor or a list, or a tuple, dict or dataclass "
                "of those"
            )
        columns = {key: self._split(field, f"{key!r} of {where}") for key, field in fields.items()}
        blank = _with_fields(value, dict.fromkeys(fields))
        return lambda: [
            _with_fields(blank, dict(zip(columns, row, strict=True)))
            for row in zip(*(column() for column in columns.values()), strict=True)
        ]

    def _copy_each(self, value: Any) -> list[Any]:
        if ATOMS.issuperset(map(type, value)):
            return list(value)
        rows = list(value)
        reused = not self._fresh or len(set(map(id, rows))) < len(rows)
        return [self._copy(row, reused) for row in rows]

    def _copy(self, row: Any, reused: bool) -> Any:
        """Row by row, since two callers may have been given the same tensor or list."""
        tree = Tree(row, ARRAYS)
        copies = {id(array): copy_array(array) for array in tree.leaves}
        row = tree.rebuild(copies) if copies else row
        if not reused:
            return row
        copied = snapshot(row, records=True, but=[*self._own, *copies.values()])
        self.shares_objects |= bool(copied.shared)
        return copied.value


def _unbind(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    with capture_safe(tensor):
        return torch.unbind_copy(tensor)  # type: ignore[func-returns-value, return-value]


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _with_fields(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, tuple):
        return getattr(like, "_make", type(like))(list(fields.values()))
    row = copy.copy(like)
    for key, field in fields.items():
        if isinstance(like, dict):
            row[key] = field
        else:
            object.__setattr__(row, key, field)
    return row
