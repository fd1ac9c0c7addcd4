"""Shortcuts for long containers, where a Python call for each item would be most of the cost.

Beside `plain` and `columns` there are two: rows of tuples, and tables of records. Each gives what
the walk item by item would give. Where it can't be sure of that it declines, or has the value
encoded again if it is too late to decline.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable
from inspect import getattr_static, isdatadescriptor
from itertools import accumulate, chain, count, repeat
from operator import countOf, setitem
from typing import Any

from aiotensor._codec.classes import build_class, pack_class
from aiotensor._codec.core import (
    PACKERS,
    SMALL,
    Packer,
    Reader,
    Retry,
    RetryByRow,
    Writer,
    builds,
)
from aiotensor._codec.plain import may_be_plain, pack_plain
from aiotensor._codec.plans import ClassPlan, differs, fill, plan_of
from aiotensor._codec.wire import (
    JOINED,
    PLAIN,
    ROWS,
    TABLE,
    Node,
    Refusal,
    printable,
    without_collections,
)

BULK = 8
"""The length from which a container is scanned for a shortcut. A scan has a fixed cost."""

_PADDING = 3
"""Bytes that a table carries for each row. A row's dict takes about 200, so it is no larger beside
its bytes than a parsed one. Without them, a table whose column is a table would cost no bytes."""

_SHORT = bytes(range(SMALL + 1))
"""The lengths of the tuples that are not numbered."""
_flatten = chain.from_iterable

_BY_FIRST: dict[type, Packer] = {}
"""Shortcuts, by a base class of a list's first item. Each gives None if it declines."""


def packs_lists_of(*types: type) -> Callable[[Packer], Packer]:
    """Register a shortcut for long lists that begin with an instance of one of these."""

    def add(packer: Packer) -> Packer:
        _BY_FIRST.update(dict.fromkeys(types, packer))
        return packer

    return add


def pack_bulk(writer: Writer, items: Any, depth: int) -> Node | None:
    """The node of a list with the items of a long list or tuple, if any shortcut takes them."""
    if writer.careful:
        return None
    if (node := pack_plain(writer, items, depth)) or depth < 0:
        return node
    for base in type(items[0]).__mro__:
        if base in _BY_FIRST and (node := _BY_FIRST[base](writer, items, depth)):
            return node
    return pack_table(writer, items, depth)


# Rows: a long list of short tuples of plain data, as their lengths and one list of their cells


@packs_lists_of(tuple)
def pack_rows(writer: Writer, rows: Any, depth: int) -> Node | None:
    if countOf(map(type, rows), tuple) < len(rows) or not may_be_plain(rows[0]):
        return None
    try:
        lengths = bytes(map(len, rows))
    except ValueError:
        return None
    if lengths.translate(None, _SHORT) or not (cells := [*_flatten(rows)]):
        return None
    if (node := pack_plain(writer, cells, depth - 1)) is None:
        return None
    if writer.in_key:  # It is written at each mention.
        writer.weight += len(cells)
        writer.spend(len(cells))
    writer.numbered.append(cells)
    return [lengths, node, ROWS]


@builds(ROWS)
def _build_rows(reader: Reader, node: Node, depth: int) -> Any:
    lengths, inner = node
    if type(lengths) is not bytes or inner[-1] not in (PLAIN, JOINED):
        raise ValueError("the lengths or cells of rows are missing")
    cells = reader.fresh(inner, depth, list)
    rows: Iterable[Any]
    if (width := lengths[0]) and width * lengths.count(width) == len(cells) == width * len(lengths):
        rows = zip(*[iter(cells)] * width, strict=True)
    elif sum(lengths) == len(cells):
        bounds = map(slice, accumulate(lengths, initial=0), accumulate(lengths))
        rows = map(tuple(cells).__getitem__, bounds)
    else:
        raise ValueError("rows are not as long as their cells")
    reader.made.append(without_collections(list, rows))
    return reader.made[-1]


# Tables: a long list of like dicts, dataclasses or named tuples, as one list for each field


def pack_table(writer: Writer, rows: list[Any], depth: int) -> Node | None:
    """The node of `rows`, if they are distinct records that have not been met before."""
    cls = type(rows[0])
    if cls is not dict:
        record = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "_fields")
        if not record or cls in PACKERS:
            return None
        writer.meet_object()
    if not writer.tables or writer.in_key or countOf(map(type, rows), cls) < len(rows):
        return None
    ids = dict.fromkeys(map(id, rows))
    if len(ids) < len(rows) or not writer.seen.keys().isdisjoint(ids.keys()):
        return None
    if writer.unnumbered and not writer.unnumbered.isdisjoint(ids):
        raise Retry
    try:
        names, columns = _dict_columns(rows) if cls is dict else _columns(rows, plan_of(cls))
        if not columns:
            return None
        writer.seen |= ids
        name = None if cls is dict else pack_class(writer, cls)
        nodes = [writer.pack(column, depth) for column in columns]
    except (Refusal, AttributeError):
        # Row by row, one row may hold another or leave a slot empty, and an error has its place.
        raise RetryByRow from None
    writer.seen.update(zip(ids, count(len(writer.numbered))))
    writer.numbered += rows
    return [name, names, nodes, bytes(_PADDING * len(rows)), TABLE]


def _columns(rows: list[Any], plan: ClassPlan) -> tuple[list[str] | None, list[list[Any]]]:
    """The attributes' names, or None for tuples. There are no columns if the rows differ."""
    if not plan.tabular or plan.has_reduce:
        return None, []
    if plan.slots:
        return list(plan.slots), [list(map(slot.__get__, rows)) for slot in plan.slots.values()]
    if plan.base is not tuple:
        return _dict_columns(without_collections(list, map(vars, rows)))
    width = tuple.__len__(rows[0])
    if countOf(map(tuple.__len__, rows), width) < len(rows):
        return None, []
    cells = list(_flatten(map(tuple.__iter__, rows)))
    return None, [cells[n::width] for n in range(width)]


def _dict_columns(rows: list[Any]) -> tuple[list[str], list[list[Any]]]:
    names = list(rows[0])
    if countOf(map(len, rows), width := len(names)) < len(rows):
        return names, []
    keys = list(_flatten(rows))
    if countOf(map(type, keys), str) < len(keys) or keys != names * len(rows):
        return names, []
    cells = list(_flatten(map(dict.values, rows)))
    return names, [cells[n::width] for n in range(width)]


@builds(TABLE)
def _build_table(reader: Reader, node: Node, depth: int) -> list[Any]:
    name, names, nodes, padding = node
    cls, plan = (dict, None) if name is None else _row_class(reader, name, names, len(nodes))
    if (names is not None or plan is None) and (
        set(map(type, names)) != {str} or len(names) != len(nodes)
    ):
        raise ValueError("a table's names are missing")
    columns: list[list[Any]] = []
    outer, reader.height = reader.height, 0
    try:
        for column in nodes:
            columns.append(reader.fresh(column, depth + 1, list))
    except Refusal as refusal:
        at = len(columns)
        step = "[{!r:.60}]" if plan is None else ".{:.60}"
        refusal.steps.insert(-1, f"[{at}]" if names is None else printable(step.format(names[at])))
        raise
    if set(map(len, columns)) != {len(padding) / _PADDING}:
        raise ValueError("a table's columns are not as long as it is")
    rows = _rows(cls, plan, names, columns)
    reader.keep(() if plan is None or plan.shared else rows, outer)
    reader.made += *rows, rows
    return rows


def _row_class(reader: Reader, name: Node, names: Node, width: int) -> tuple[Any, ClassPlan]:
    try:
        cls = build_class(reader, name)
        plan = plan_of(cls)
        if plan.base is not (tuple if names is None else object) or not plan.record:
            raise differs(cls, "it is another kind of class")
        if names is None and width != plan.length:
            raise differs(cls, f"it has {width} fields, not {plan.length}")
    except Refusal as refusal:
        refusal.steps.append("[0]")
        raise
    return cls, plan


def _rows(cls: Any, plan: ClassPlan | None, names: Any, columns: list[list[Any]]) -> list[Any]:
    rows: list[Any]
    if plan is None:
        rows = without_collections(
            list, map(dict.copy, repeat(dict.fromkeys(names), len(columns[0])))
        )
        return _filled(rows, setitem, names, columns)
    if names is None:
        cells = zip(*columns, strict=True)
        return without_collections(list, map(tuple.__new__, repeat(cls), cells))
    rows = without_collections(list, map(object.__new__, repeat(cls, len(columns[0]))))
    if plan.tabular and plan.field_names == set(names) and _are_stored(cls, plan, names):
        return _filled(rows, object.__setattr__, map(sys.intern, names), columns)
    for row, values in zip(rows, zip(*columns, strict=True), strict=True):
        fill(row, plan, dict(zip(names, values, strict=True)))
    return rows


def _are_stored(cls: type, plan: ClassPlan, names: list[str]) -> bool:
    """Whether setting these attributes only stores them, and runs no property or descriptor."""
    if plan.slots:
        return all(getattr_static(cls, name, None) is plan.slots.get(name, cls) for name in names)
    return not any(isdatadescriptor(getattr_static(cls, name, None)) for name in names)


def _filled(
    rows: list[Any], store: Callable[..., None], names: Iterable[str], columns: list[list[Any]]
) -> list[Any]:
    for name, column in zip(names, columns, strict=True):
        deque(map(store, rows, repeat(name), column), maxlen=0)
    return rows
