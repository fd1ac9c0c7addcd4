"""Long plain containers, which MessagePack's C code carries whole once they prove exact."""

from gc import get_referents
from itertools import chain, compress, repeat
from operator import is_
from typing import Any

from aiotensor._codec import wire
from aiotensor._codec.walk import LIGHT, NESTS, SCALARS, Reader, Retry, TooDeep, Writer, builds
from aiotensor._codec.wire import Node

BULK = 8
"""The length from which a container is worth scanning."""

_LEAVES = SCALARS | {bytes}
_PLAIN = _LEAVES | NESTS
_TUPLE = frozenset({tuple})
_flatten = chain.from_iterable


def _only(kind: type, level: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    if len(kinds) == 1:
        return level
    return list(compress(level, map(is_, map(type, level), repeat(kind))))


def is_plain(writer: Writer, value: Any, depth: int) -> bool:
    """Whether MessagePack carries `value` exactly: a tree of unshared lists, dicts and leaves.

    It goes level by level, so that every loop runs in C.
    """
    first = next(iter(value.values() if type(value) is dict else value))
    if writer.careful or type(first) not in _PLAIN:
        return False
    inner: set[int] = set()
    cells = 0
    level = value if type(value) is list else [*value, *value.values()]
    while not (kinds := set(map(type, level))) <= _LEAVES:
        depth -= 1
        if depth < -1 or not kinds <= _PLAIN:
            return False
        lists, dicts = _only(list, level, kinds), _only(dict, level, kinds)
        ids = {*map(id, lists), *map(id, dicts)}
        expected = len(inner) + len(lists) + len(dicts)
        inner |= ids
        # Before their items are read, or a shared one would be read again for each holder.
        if len(inner) != expected or not writer.seen.keys().isdisjoint(ids):
            return False
        if not _LEAVES.issuperset(map(type, _flatten(dicts))):
            return False
        cells += len(level)
        level = [*_flatten(lists), *_flatten(map(dict.values, dicts))]
    if inner:
        if not inner.isdisjoint(writer.unnumbered):
            raise Retry
        if isinstance(writer.unnumbered, set):
            writer.unnumbered |= inner
        else:
            writer.unnumbered = inner
    writer.cells += cells + len(level)
    return True


@builds(wire.PLAIN)
def _build_plain(reader: Reader, node: Node, depth: int) -> Any:
    (value,) = node
    if type(value) not in NESTS:
        raise ValueError("a bulk node holds no container")
    # The collector's view of a new list or dict is its items, and it has none of a leaf.
    level = value if type(value) is list else get_referents(value)
    while level := get_referents(*level):
        depth -= 1
        if depth < -1:
            raise TooDeep
    reader.made.append(value)
    return value


def pack_rows(writer: Writer, value: list[Any]) -> Node | None:
    """The node of a list of short, equally long tuples of scalars, if `value` is one."""
    tuples = _TUPLE.issuperset(map(type, value))
    if tuples and len(value[0]) <= LIGHT and len(set(map(len, value))) == 1:
        cells = list(_flatten(value))
        if cells and writer.scalars.issuperset(map(type, cells)):
            writer.cells += len(cells)
            return [len(value[0]), cells, wire.ROWS]
    return None


@builds(wire.ROWS)
def _build_rows(reader: Reader, node: Node, depth: int) -> Any:
    width, cells = node
    if not 0 < width <= len(cells):
        raise ValueError("rows are wider than all their cells")
    if depth < 0 or not NESTS.isdisjoint(map(type, cells)):
        raise TooDeep
    reader.made.append(list(zip(*[iter(cells)] * width, strict=True)))
    return reader.made[-1]
