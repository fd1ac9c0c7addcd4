"""From callers' items to a batch, and from a batch's result to each caller's row."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy
import torch

from aiotensor import _device
from aiotensor._state import neutral


class BadResult(ValueError):
    """A batched function's result has no row for each caller. No smaller batch would cure that."""


class _Compared:
    """An unhashable argument as part of a key."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(type(self.value))

    def __eq__(self, other: Any) -> bool:
        try:
            return self.value is other.value or (self.value == other.value) is True
        except Exception:  # Arrays inside it can't say whether they are equal.
            return False


def equality_key(value: object) -> Hashable:
    """Equal for arguments that may stand for each other. `1`, `1.0` and `True` may not."""
    if isinstance(value, list | tuple):
        return type(value), *map(equality_key, value)
    if isinstance(value, dict):
        return type(value), *map(equality_key, value.items())
    if isinstance(value, torch.Tensor):
        return torch.Tensor, id(value)
    try:
        hash(value)
    except TypeError:
        return type(value), _Compared(value)
    return type(value), value


def item_key(item: object) -> Hashable:
    """Equal for items that can share a batch."""
    if isinstance(item, torch.Tensor):
        return item.shape, item.dtype, item.device, item.layout, item.requires_grad
    return None


def merge(items: list[Any]) -> Any:
    """Tensors stacked, in pinned memory if they may be bound for a device; all else as a list."""
    first, backend = items[0], _device.backend
    if not isinstance(first, torch.Tensor):
        return items
    plain = type(first) is torch.Tensor and first.layout is torch.strided and first.numel() > 0
    if not (plain and first.is_cpu and not first.requires_grad and backend.placement()):
        return torch.stack(items)
    with backend.polling():
        memory = backend.pinned(first.nbytes * len(items))
    return torch.stack(items, out=memory.view(first.dtype).view(len(items), *first.shape))


class Rows:
    """A result cut into rows that own their memory, so that the function may reuse its own.

    Pinned memory may be waiting for a copy from a device: its rows are filled by `finish`.
    """

    def __init__(self, result: object, count: int, name: str) -> None:
        self._count, self._name = count, name
        self._unfilled: list[tuple[Any, Any]] = []
        self.unfilled_bytes = 0
        self.values = self._split(result, "its result")

    def finish(self) -> None:
        """Call this once the device work behind the result is done."""
        if self._unfilled:
            with neutral():
                for row, source in self._unfilled:
                    row[...] = source
            self._unfilled.clear()

    def _split(self, value: Any, where: str) -> Sequence[Any]:
        if isinstance(value, torch.Tensor | numpy.ndarray | list):
            size = "no" if getattr(value, "ndim", 1) == 0 else len(value)
            if size != self._count:
                raise BadResult(
                    f"{self._name} was given a batch of {self._count}, but {where} has {size} rows"
                )
            if isinstance(value, torch.Tensor) and not _device.backend.is_pinned(value):
                return torch.unbind_copy(value)
            return [self._own(row) for row in value]
        if value is None:
            return [None] * self._count
        fields = _fields(value)
        if not fields:
            raise BadResult(
                f"{self._name} must return a row for each caller, but {where} is a "
                f"{type(value).__name__}: return a tensor or a list, or a tuple, dict or dataclass "
                "of those"
            )
        columns = [self._split(field, f"{key!r} of {where}") for key, field in fields.items()]
        rows = zip(*columns, strict=True)
        return [_with_fields(value, dict(zip(fields, row, strict=True))) for row in rows]

    def _own(self, row: Any) -> Any:
        if isinstance(row, torch.Tensor):
            if not _device.backend.is_pinned(row):
                return row.clone()
            owned: Any = torch.empty_like(row)
        elif isinstance(row, numpy.ndarray):
            base = row
            while isinstance(base, numpy.ndarray):
                base = base.base  # type: ignore[assignment]
            if not (isinstance(base, torch.Tensor) and _device.backend.is_pinned(base)):
                return row.copy()
            owned = numpy.empty_like(row)
        elif type(row) in (tuple, list, dict) and _holds_arrays(row):
            fields = _fields(row) or dict(enumerate(row))
            return _with_fields(row, {key: self._own(field) for key, field in fields.items()})
        else:
            return row
        self._unfilled.append((owned, row))
        self.unfilled_bytes += row.nbytes
        return owned


def _holds_arrays(row: Any) -> bool:
    kinds = set(map(type, row.values() if type(row) is dict else row))
    return any(
        issubclass(kind, torch.Tensor | numpy.ndarray | tuple | list | dict) for kind in kinds
    )


def _fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _with_fields(like: Any, fields: dict[Any, Any]) -> Any:
    if isinstance(like, tuple | list):
        return getattr(like, "_make", type(like))(list(fields.values()))
    row = copy.copy(like)
    for key, field in fields.items():
        if isinstance(like, dict):
            row[key] = field
        else:
            object.__setattr__(row, key, field)
    return row
