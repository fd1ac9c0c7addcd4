"""From a batch's result to each caller's row.

A result is taken apart into *columns*, each of which has a row for each caller: a tensor, a list, a
pandas `Series`. Whatever holds columns, such as a mapping, a tuple or a dataclass, is made again
around each caller's rows. Every row owns its memory, so the function may reuse its own, and a kept
row neither pins its batch nor shows another caller's data.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy
import torch

from aiotensor._batching.collate import mapping_like
from aiotensor._codec import dump_rows, elements_of_rows
from aiotensor._futures.snapshots import ARRAYS, capture_safe, copy_array, pinned_bytes, snapshot
from aiotensor._internals.extents import require_elements
from aiotensor._internals.pytree import copy_rows, registered_node
from aiotensor._internals.storages import held_elsewhere
from aiotensor._rpc.messages import Captured
from aiotensor._state import default_modes
from aiotensor._tree import ATOMS, Tree, is_dense

Build: TypeAlias = Callable[[Sequence[Sequence[Any]]], Sequence[Any]]
"""Is given the rows of each column, and gives each caller's result."""


class BadResult(ValueError):
    """A batched function's result has no row for each caller. No smaller batch would cure that."""


class Columns(NamedTuple):
    values: list[Any]
    build: Build


def columns_of(result: object, count: int, name: str) -> Columns:
    """Take a result apart. Its `build` holds none of the columns."""
    values: list[Any] = []
    return Columns(values, _split(result, count, name, "its result", values))


def is_one_column(build: Build) -> bool:
    """Whether the result was a column itself, so that `build` gives its rows as they are."""
    return type(build) is itemgetter


def _split(
    value: Any, count: int, name: str, where: str, values: list[Any], in_tuple: bool = False
) -> Build:
    if value is None:
        return lambda columns: [None] * (len(columns[0]) if columns else count)
    # A tuple of tuples of numbers could as well have a tuple for each caller.
    size = None if in_tuple and type(value) is tuple else _rows_in(value, count)
    if size is not None:
        if size != count:
            raise BadResult(f"{name} was given a batch of {count}, but {where} has {size} rows")
        values.append(value)
        return itemgetter(len(values) - 1)
    fields, remake = _fields(value)
    if not fields:
        raise BadResult(
            f"{name} must return a row for each caller, but {where} is a {type(value).__name__}: "
            "return a tensor or a sequence, or a mapping, tuple, dataclass or registered pytree of "
            "those"
        )
    parts = [
        _split(each, count, name, f"{key!r} of {where}", values, isinstance(value, tuple))
        for key, each in fields.items()
    ]
    return lambda columns: [
        remake(row, index)
        for index, row in enumerate(zip(*[part(columns) for part in parts], strict=True))
    ]


def _is_tensordict(value: Any) -> bool:
    return isinstance(getattr(value, "batch_size", None), torch.Size) and len(value.batch_size) > 0


def _is_cache(value: Any) -> bool:
    """Whether `value` is one of the key-value caches of `transformers`."""
    return hasattr(value, "batch_select_indices")


def _rows_in(value: Any, count: int) -> int | str | None:
    """How many rows `value` has, if it is a column."""
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return len(value) if value.ndim else "no"
    if isinstance(value, list) or _is_tensordict(value):
        return len(value)
    if _is_cache(value):
        return next((len(each) for each in Tree(value).leaves if each.dim() > 1), count)
    if isinstance(value, tuple):  # Numbers and strings can't be columns, so they are rows.
        atoms = type(value) is tuple and any(value is not None for value in value)
        return len(value) if atoms and ATOMS.issuperset(map(type, value)) else None
    if isinstance(value, Mapping | str | bytes | bytearray) or dataclasses.is_dataclass(value):
        return None
    if not isinstance(value, Sequence) and registered_node(value):
        return None
    return len(value) if hasattr(value, "__len__") and hasattr(value, "__getitem__") else None


def _fields(value: Any) -> tuple[Mapping[Any, Any], Callable[[Sequence[Any], int], Any]]:
    """What `value` holds, and a way to make one like it from a caller's rows and number."""
    kind: Any = type(value)
    if isinstance(value, tuple):
        return dict(enumerate(value)), lambda row, _: getattr(kind, "_make", kind)(row)
    if isinstance(value, dict):
        keys, assign = [*value], kind.__setitem__
        fields = dict(value)
    elif isinstance(value, Mapping):
        fields, encodings = dict(value.items()), getattr(value, "encodings", None)
        keys = [*fields]
        if encodings:  # A `BatchEncoding` also holds each row's offsets and words.
            return fields, lambda row, n: kind(dict(zip(keys, row, strict=True)), encodings[n])
        return fields, lambda row, _: mapping_like(kind, dict(zip(keys, row, strict=True)))
    elif node := registered_node(value):
        children, context = node.flatten_fn(value)
        return dict(enumerate(children)), lambda row, _: node.unflatten_fn([*row], context)
    elif dataclasses.is_dataclass(value):
        keys, assign = [field.name for field in dataclasses.fields(value)], object.__setattr__
        fields = {key: getattr(value, key) for key in keys}
    else:
        return {}, lambda row, _: None

    def filled(like: Any, row: Sequence[Any]) -> Any:
        made = copy.copy(like)
        for key, field in zip(keys, row, strict=True):
            assign(made, key, field)
        return made

    blank = filled(value, [None] * len(keys))
    return fields, lambda row, _: filled(blank, row)


class Rows:
    """A result cut into rows.

    Memory is copied at once, unless it is pinned: that may be waiting for a copy from a device.
    """

    def __init__(
        self,
        result: object,
        count: int,
        name: str,
        fresh: bool = False,
        own: Sequence[Any] = (),
        replies: bool = False,
    ) -> None:
        """`own` are the objects that the callers passed, and that may come back as they are.

        With `replies`, each row will only be sent to a remote caller, so it may come encoded.
        """
        self._count, self._fresh, self._own = count, fresh, own
        self.shares_objects = False
        """Whether some row holds an object that is no data, and that the function may have kept."""
        self.pinned_bytes = 0
        self._aliases: list[torch.Tensor] = []
        self._untraceable = False
        columns, self._build = (
            result if type(result) is Columns else columns_of(result, count, name)
        )
        self._replies = replies and is_one_column(self._build)
        self._uncut: dict[int, Any] = {}
        self._cut: list[Sequence[Any]] = []
        for index, column in enumerate(columns):
            if pinned := pinned_bytes(column):
                self.pinned_bytes += pinned
                if isinstance(column, torch.Tensor) and not column.requires_grad:
                    self._aliases.append(column := column.detach())
                else:
                    self._untraceable = True
                self._uncut[index] = column
            self._cut.append(() if pinned else self._rows_of(column))

    def borrows(self) -> bool:
        """Whether the function may have kept pinned memory that is yet to be copied.

        Ask once the result itself has been dropped.
        """
        return not self._fresh and (self._untraceable or held_elsewhere(self._aliases))

    def copy_pinned(self) -> None:
        """Call it once the device work behind the result is done."""
        with default_modes():
            while self._uncut:
                index, column = self._uncut.popitem()
                self._cut[index] = self._rows_of(column)
        self._aliases, self.pinned_bytes, self._untraceable = [], 0, False

    def finish(self) -> Sequence[Any]:
        """Each caller's result, after `copy_pinned`."""
        with default_modes():
            return self._build(self._cut)

    def _rows_of(self, column: Any) -> Sequence[Any]:
        if self._replies and (elements := elements_of_rows(column)):
            return as_replies(column, elements)
        if isinstance(column, torch.Tensor):
            return unbind(column)
        if _is_tensordict(column):
            for leaf in Tree(column).leaves:
                require_elements(leaf)
            return [row.clone() for row in column.unbind(0)]
        if _is_cache(column):
            return _caches(column, self._count)
        if hasattr(column, "iloc") and column.ndim == 2:
            # A data frame's row has one dtype, which would turn its integers into floats.
            frame = column if column.dtypes.nunique() == 1 else column.astype(object)
            return [row.copy() for _, row in frame.iterrows()]
        iterates = isinstance(column, Sequence | numpy.ndarray) or hasattr(column, "iloc")
        rows = [*column] if iterates else [column[index] for index in range(self._count)]
        if ATOMS.issuperset(map(type, rows)):
            return rows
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


def unbind(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """A copy of each row."""
    require_elements(tensor)
    with capture_safe(tensor):
        plain = type(tensor) is torch.Tensor and is_dense(tensor) and not tensor.requires_grad
        if tensor.is_cuda and plain and tensor.numel() and not tensor.is_complex():
            return copy_rows(tensor)
        return torch.unbind_copy(tensor)  # type: ignore[func-returns-value, return-value]


def as_replies(like: torch.Tensor, elements: memoryview) -> list[Captured]:
    """Small rows, encoded for remote callers. That costs less than making each a tensor."""
    return [Captured(body, []) for body in dump_rows(like, elements)]


def _caches(cache: Any, count: int) -> list[Any]:
    """Each row stays a batch of one, which the model can go on from."""
    tree = Tree(cache)
    return [
        tree.rebuild(
            {
                id(each): copy_array(each[row : row + 1] if each.dim() > 1 else each)
                for each in tree.leaves
            }
        )
        for row in range(count)
    ]
