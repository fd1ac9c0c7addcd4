"""polars' frames and series, as NumPy arrays and lists.

Their own state is Arrow's IPC format, whose reader decompresses whatever a message describes. That
of a lazy frame or an expression may hold pickles, and the names of files to read.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiotensor._codec.adapters.table import (
    FAMILIES,
    Family,
    adapts,
    extends,
    needs_trust,
    one_copy,
    refuse,
)

pl: Any = sys.modules["polars"]

_NUMBERS = {
    *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    *("Float16", "Float32", "Float64", "Boolean", "Date", "Datetime", "Duration", "Time"),
}
"""The dtypes whose physical values NumPy has."""
_TEXTS = {"String", "Categorical", "Enum", "Decimal", "Int128", "UInt128"}
"""The dtypes that are cast to and from strings."""
_ARGUMENTS = {
    "Datetime": ("time_unit", "time_zone"),
    "Duration": ("time_unit",),
    "Decimal": ("precision", "scale"),
    "Array": ("size",),
}


def _cost(*fields: Any) -> Iterator[int]:
    for field in fields:
        yield from one_copy(field)
        if type(field) is list and not {str, type(None)}.issuperset(map(type, field)):
            yield from one_copy(*field)
            yield from (each.estimated_size() for each in field if isinstance(each, pl.Series))


def _series_cost(name: str, kind: str, arguments: Any, valid: Any, values: Any) -> Iterator[int]:
    yield from _cost(name, arguments, valid, values)
    if valid is not None:  # A null takes the room of a whole row, though no values came for it.
        inner = [each.dtype for each in values if isinstance(each, pl.Series)]
        width = arguments[0] if kind == "Array" else 1
        yield valid.size * int(width) * max(sum(map(_least_room, inner)), 1)


def _least_room(dtype: Any) -> int:
    """Bytes for one row. They are within a factor of 16, that of the widest scalar."""
    if isinstance(dtype, pl.Array):
        return int(dtype.size) * _least_room(dtype.inner)
    if isinstance(dtype, pl.Struct):
        return sum(_least_room(field.dtype) for field in dtype.fields)
    return 1


def _pieces(series: Any) -> tuple[Any, ...]:
    """Its name, its dtype's name and arguments, which rows are not null, and their values."""
    dtype = series.dtype
    kind = type(dtype).__name__
    arguments = [getattr(dtype, name) for name in _ARGUMENTS.get(kind, ())]
    if kind == "Enum":
        arguments = dtype.categories.to_list()
    elif kind == "Categorical" and dtype != pl.Categorical():
        refuse(series, "its categories have a name; cast it to an Enum")
    valid = series.is_not_null().to_numpy() if series.null_count() else None
    rows = series if valid is None else series.drop_nulls()
    if kind in _NUMBERS:
        values = [rows.to_physical().to_numpy()]
    elif kind in _TEXTS:
        values = rows.cast(pl.String).to_list()
    elif kind in ("Binary", "Null"):
        values = rows.to_list()
    elif kind == "Struct" and dtype.fields:
        values = rows.struct.unnest().get_columns()
    elif kind in ("List", "Array"):
        lists = rows if kind == "List" else rows.arr.to_list()
        lengths = lists.list.len()
        items = (
            lists.filter(lengths > 0).explode() if lengths.sum() else pl.Series(dtype=dtype.inner)
        )
        values = [lengths.to_numpy(), items]
    else:
        refuse(series, f"its dtype {dtype} has no adapter; cast it to another")
    return series.name, kind, arguments, valid, values


def _rows(kind: str, arguments: list[Any], values: list[Any]) -> Any:
    if kind == "Struct":
        return _frame(pl.DataFrame, values).to_struct()
    if kind in ("List", "Array"):
        return _lists(*values, *arguments)
    if kind not in _NUMBERS | _TEXTS | {"Binary", "Null"}:
        raise ValueError("its dtype is unknown")
    dtype = pl.Enum(arguments) if kind == "Enum" else getattr(pl, kind)(*arguments)
    if kind in _NUMBERS:
        return pl.Series(_flat(*values, kinds="biuf")).cast(dtype)
    if not {str if kind in _TEXTS else bytes}.issuperset(map(type, values)):
        raise ValueError("an item is no string")
    return pl.Series(values, dtype=pl.String if kind in _TEXTS else dtype).cast(dtype)


def _flat(array: Any, *, kinds: str) -> Any:
    if type(array) is not np.ndarray or array.ndim != 1 or array.dtype.kind not in kinds:
        raise ValueError("its values are missing")
    return array.view(np.uint8) != 0 if array.dtype == bool else array  # Rust takes only 0 and 1.


def _lists(lengths: Any, items: Any, width: int | None = None) -> Any:
    lengths = _flat(lengths, kinds="u").astype(np.uint32).astype(np.int64)
    if not isinstance(items, pl.Series) or lengths.sum() != len(items):
        raise ValueError("its lists are not as long as their items are many")
    if width is not None and (lengths != width).any():
        raise ValueError("its rows are not of its width")
    # One group for each list that has items. The others all get the empty one after those.
    filled = lengths > 0
    rows = pl.DataFrame({"row": np.repeat(np.arange(len(lengths)), lengths), "item": items})
    lists = rows.group_by("row", maintain_order=True).agg("item")["item"]
    if not filled.all():
        lists = pl.concat([lists, items.clear().implode()])
        lists = lists.gather(np.where(filled, filled.cumsum() - 1, len(lists) - 1))
    return lists if width is None else lists.list.to_array(width)


@adapts(pl.Series, to_data=_pieces, cost=_series_cost)
def _series(
    cls: Any,
    name: str,
    kind: str,
    arguments: list[Any],
    valid: np.ndarray[Any, Any] | None,
    values: list[Any],
) -> Any:
    if not {str, int, type(None)}.issuperset(map(type, arguments)):
        raise ValueError("an argument of its dtype is no scalar")
    if kind != "Enum" and len(arguments) != len(_ARGUMENTS.get(kind, ())):
        raise ValueError("its dtype has other arguments")
    rows = _rows(kind, arguments, values)
    if valid is not None:
        if _flat(valid, kinds="b").sum() != len(rows):
            raise ValueError("its rows are not as many as its mask says")
        places = pl.Series(valid.cumsum() - 1).scatter(np.flatnonzero(~valid), None)
        rows = rows.gather(places)
    return rows.alias(name)


@adapts(pl.DataFrame, to_data=lambda frame: (frame.get_columns(),), cost=_cost)
def _frame(cls: Any, columns: list[Any]) -> Any:
    # A column of one row would be stretched.
    if not all(isinstance(each, pl.Series) for each in columns) or len(set(map(len, columns))) > 1:
        raise ValueError("its columns are not series of one length")
    return cls({column.name: column for column in columns})


needs_trust(pl.LazyFrame, pl.Expr, why="it may hold code; send the frame that it computes")
FAMILIES.append(Family(extends(pl.DataFrame), lambda cls: cls is pl.Series))
