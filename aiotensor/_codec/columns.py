"""Shortcuts for a long list of one kind of small value: enum members, NumPy's numbers, dates.

One by one, each such value takes some microseconds. They fill the columns of tables, so here a
whole list becomes one array, or a few lists of scalars. Anything unusual in it declines.
"""

import datetime as dt
from enum import Enum
from itertools import count
from operator import countOf
from typing import Any

import numpy as np

from aiotensor._codec.bulk import pack_rows, packs_lists_of
from aiotensor._codec.containers import build_items
from aiotensor._codec.core import DESCRIBED, PACKERS, Reader, Writer, builds, name_of
from aiotensor._codec.wire import MEMBERS, NUMPY_SCALARS, RECORDS, ROWS, Node, Refusal
from aiotensor._tree import identity

_NUMBERS = frozenset(np.dtype(code).type for code in "?bhilqBHILQefdFD")
_RECORDS = {name_of(cls): cls for cls in (dt.date, dt.time, dt.datetime, dt.timedelta, complex)}
"""The types that are described by a tuple of a few numbers."""


def _are_members(values: Any) -> bool:
    return all(each is None or issubclass(type(each), Enum) for each in values)


@packs_lists_of(Enum)
def _pack_members(writer: Writer, items: Any, depth: int) -> Node | None:
    """Each member once, and a byte for each item."""
    keys = [*map(identity, items)]
    members = dict(zip(keys, items, strict=True))
    if len(members) > 256 or not _are_members(members.values()):
        return None
    picks = bytes(map(dict(zip(members, count())).__getitem__, keys))
    nodes = []
    try:
        for member in members.values():
            nodes.append(writer.pack(member, depth))
    except Refusal as refusal:
        refusal.steps.append(f"[{picks.index(len(nodes))}]")
        raise
    writer.cells += len(picks) // 8
    return [nodes, picks, MEMBERS]


@builds(MEMBERS)
def _build_members(reader: Reader, node: Node, depth: int) -> list[Any]:
    nodes, picks = node
    try:
        members = build_items(reader, nodes, depth)
    except Refusal as refusal:
        refusal.steps[-1] = f"[{picks.find(int(refusal.steps[-1][1:-1]))}]"
        raise
    if type(picks) is not bytes or not _are_members(members):
        raise ValueError("an enum's members are missing")
    reader.made.append(items := [*map(members.__getitem__, picks)])
    return items


@packs_lists_of(*_NUMBERS)
def _pack_numbers(writer: Writer, items: Any, depth: int) -> Node | None:
    kind = type(items[0])
    if kind not in _NUMBERS or kind in PACKERS or countOf(map(type, items), kind) < len(items):
        return None
    return [writer.pack(np.array(items, kind), depth), NUMPY_SCALARS]


@builds(NUMPY_SCALARS)
def _build_numbers(reader: Reader, node: Node, depth: int) -> list[Any]:
    (inner,) = node
    array = reader.fresh(inner, depth, np.ndarray)
    if array.ndim != 1 or array.dtype.type not in _NUMBERS:
        raise ValueError("a list of NumPy's numbers is missing")
    reader.made.append(items := [*array])
    return items


@packs_lists_of(*_RECORDS.values())
def _pack_records(writer: Writer, items: Any, depth: int) -> Node | None:
    kind = type(items[0])
    if _RECORDS.get(name := name_of(kind)) is not kind or getattr(items[0], "tzinfo", None):
        return None
    if depth < 1 or countOf(map(type, items), kind) < len(items):
        return None
    plain = [*map(DESCRIBED[name].to_plain, items)]
    if (rows := pack_rows(writer, plain, depth)) is None:
        return None
    writer.numbered.append(plain)
    return [name, rows, RECORDS]


@builds(RECORDS)
def _build_records(reader: Reader, node: Node, depth: int) -> list[Any]:
    name, rows = node
    if name not in _RECORDS or rows[-1] != ROWS:
        raise ValueError("the type or fields of a list of records are missing")
    plain = reader.fresh(rows, depth, list)
    reader.made.append(items := [*map(DESCRIBED[name].from_plain, plain)])
    return items
