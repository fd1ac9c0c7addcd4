"""pyarrow's tables, arrays and types, as their buffers.

Arrow's own IPC format would be shorter to use, but its reader decompresses and unfolds whatever a
message describes. Here the buffers are kept as they came, and each array is validated in full.
"""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from aiotensor._codec.adapters.table import (
    FAMILIES,
    POINTER,
    Family,
    adapted_in,
    adapts,
    one_copy,
    refuse,
)

pa: Any = sys.modules["pyarrow"]

_ARGUMENTS = {
    "Decimal128Type": ("decimal128", "precision", "scale"),
    "Decimal256Type": ("decimal256", "precision", "scale"),
    "DictionaryType": ("dictionary", "index_type", "value_type", "ordered"),
    "DurationType": ("duration", "unit"),
    "FixedSizeBinaryType": ("binary", "byte_width"),
    "FixedSizeListType": ("list_", "value_field", "list_size"),
    "LargeListType": ("large_list", "value_field"),
    "ListType": ("list_", "value_field"),
    "MapType": ("map_", "key_field", "item_field", "keys_sorted"),
    "StructType": ("struct",),
    "Time32Type": ("time32", "unit"),
    "Time64Type": ("time64", "unit"),
    "TimestampType": ("timestamp", "unit", "tz"),
    "DataType": ("type_for_alias",),
}
"""By a type's class: the function that makes it, and the attributes that are its arguments."""


def _cost(*fields: Any) -> Iterator[int]:
    """Arrow spells a type out to compare it, with each field as often as it is mentioned."""
    pending = list(fields)
    while pending:
        item = pending.pop()
        yield POINTER
        yield from one_copy(item)
        if isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, dict):
            pending += item.items()
        elif isinstance(item, pa.Field):
            pending += item.name, item.type
        elif isinstance(item, pa.DataType):
            pending += _inner_types(item), getattr(item, "tz", None)


def _inner_types(kind: Any) -> list[Any]:
    if isinstance(kind, pa.DictionaryType):
        return [kind.index_type, kind.value_type]
    return [kind.field(n) for n in range(kind.num_fields)]


def _all(kind: type, items: list[Any]) -> list[Any]:
    """pyarrow would convert anything else, or take None for a null pointer."""
    if not all(isinstance(item, kind) for item in items):
        raise ValueError(f"a {kind.__name__} is missing")
    return items


def _type_arguments(kind: Any) -> tuple[Any, ...]:
    name = type(kind).__name__
    if name not in _ARGUMENTS or str(kind).endswith("_view"):
        refuse(kind, f"the type {kind} has no adapter; cast to another")
    if name == "DataType":
        return ([str(kind)],)
    return (
        _inner_types(kind)
        if name == "StructType"
        else [getattr(kind, each) for each in _ARGUMENTS[name][1:]],
    )


@adapts(pa.DataType, to_data=_type_arguments, cost=_cost)
def _type(cls: Any, arguments: list[Any]) -> Any:
    make = getattr(pa, _ARGUMENTS[cls.__name__][0])
    if cls is pa.StructType:
        return make(_all(pa.Field, arguments))
    if any(each is None for each in arguments[: 1 if cls is pa.TimestampType else None]):
        raise ValueError("an argument is missing")
    return make(*arguments)


@adapts(
    pa.Field,
    to_data=lambda field: (field.name, field.type, field.nullable, field.metadata),
    cost=_cost,
)
def _field(
    cls: Any, name: str, kind: pa.DataType, nullable: bool, metadata: dict[bytes, bytes] | None
) -> Any:
    return pa.field(name, kind, nullable, metadata)


@adapts(pa.Schema, to_data=lambda schema: (list(schema), schema.metadata), cost=_cost)
def _schema(cls: Any, fields: list[Any], metadata: dict[bytes, bytes] | None) -> Any:
    return pa.schema(_all(pa.Field, fields), metadata)


def _buffers(array: Any) -> tuple[Any, ...]:
    kind = array.type
    _type_arguments(kind)
    if isinstance(kind, pa.DictionaryType):
        return kind, len(array), [], [array.indices, array.dictionary]
    if array.offset or array.nbytes < array.get_total_buffer_size():
        array = pa.concat_arrays([array])  # What a slice leaves out stays here.
    if isinstance(kind, pa.StructType):
        children = [array.field(n) for n in range(kind.num_fields)]
    else:
        children = [array.values] if kind.num_fields else []
    own = array.buffers()[: kind.num_buffers]
    return (
        kind,
        len(array),
        [None if b is None else np.frombuffer(b, np.uint8) for b in own],
        children,
    )


@adapts(pa.Array, to_data=_buffers)
def _array(
    cls: Any, kind: pa.DataType, length: int, buffers: list[Any], children: list[Any]
) -> Any:
    # Arrow ends the process if a child is of another type than its parent says.
    expected = [getattr(each, "type", each) for each in _inner_types(kind)]
    if [child.type for child in _all(pa.Array, children)] != expected or length < 0:
        raise ValueError("its children are not those of its type")
    if isinstance(kind, pa.DictionaryType):
        array = pa.DictionaryArray.from_arrays(*children, ordered=kind.ordered)
    else:
        if any(
            b is not None and (type(b) is not np.ndarray or b.dtype != np.uint8) for b in buffers
        ):
            raise ValueError("a buffer is not bytes")
        if isinstance(kind, pa.MapType) and (
            children[0].null_count or children[0].field(0).null_count
        ):
            raise ValueError("a map has a null key")
        wrapped = [None if each is None else pa.py_buffer(each) for each in buffers]
        array = pa.Array.from_buffers(kind, length, wrapped, children=children)
    array.validate(full=True)
    return array


@adapts(pa.ChunkedArray, to_data=lambda array: (array.type, array.chunks))
def _chunked(cls: Any, kind: pa.DataType, chunks: list[Any]) -> Any:
    return pa.chunked_array(_all(pa.Array, chunks), kind)


@adapts(
    pa.Table, pa.RecordBatch, to_data=lambda table: (table.schema, table.columns, table.num_rows)
)
def _table(cls: Any, schema: pa.Schema, columns: list[Any], rows: int) -> Any:
    _all(pa.ChunkedArray if cls is pa.Table else pa.Array, columns)
    if [column.type for column in columns] != schema.types:  # It would cast them.
        raise ValueError("its columns are not those of its schema")
    table = cls.from_arrays(columns, schema=schema)
    if table.num_rows != rows:
        raise ValueError("it has rows that no column holds")
    return table


FAMILIES.append(Family(adapted_in("pyarrow"), adapted_in("pyarrow")))
