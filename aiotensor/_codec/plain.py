"""Plain data: unshared lists, dicts and scalars, which MessagePack's C code carries whole.

That code would also take a tuple, an enum or a shared list, and change it. So the tree is checked
first, level by level, in loops that run in C too. The invariant: what passes arrives as it would
item by item. Anything else is declined, or raises `Retry` if it is too late to decline.

A long container is written in *pieces*. Each is checked while it is in the processor's cache, and
is a value by itself, so that the receiver can let its loop turn between them: see `pieces`.
"""

from collections.abc import Iterable
from functools import partial
from itertools import chain, compress
from operator import countOf
from typing import Any

from aiotensor._codec.core import CONTAINERS, SCALARS, Reader, Retry, TooDeep, Writer, builds
from aiotensor._codec.pieces import PIECE_CELLS, Entries, Pieces, levels_in
from aiotensor._codec.wire import JOINED, MAX_BODY, PLAIN, Node, dump_in
from aiotensor._internals.references import contents_of, holders
from aiotensor._internals.scalars import are_scalars

_LEAVES = SCALARS | {bytes}
_PLAIN = _LEAVES | CONTAINERS
_flatten = chain.from_iterable

_LONG = 2048
"""Cells, which are items at any level, past which pieces are tried. A choice: they cost some tens
of microseconds to begin, and save about 20 ns a cell."""
_PIECE_BYTES = 4 * MAX_BODY
"""What a piece of long strings aims at."""
_PIECE_ROOM = 4 * _PIECE_BYTES
"""An item that takes more is a container or a string to be sent by itself."""
_GROWTH = 16
"""The first piece has so many items, and each has at most so many times those of the one before."""
_FREE_BYTES, _BYTES_A_CELL = 32 << 20, 64
"""Pieces may take so much, and so much for each cell. More may be one string mentioned again and
again, which `dump_within` measures before it is spelled out."""
_WIDEST = 16
"""A choice: the most fields of a dict that are each worth a check of their own."""
_PROBED = 32
"""A choice: the first so many items tell whether a level is worth checking as scalars."""


class _Long(Exception):
    """There are over `_LONG` cells."""


def pack_plain(writer: Writer, value: Any, depth: int) -> Node | None:
    """The node of a list or dict that is not empty, if it is plain. A tuple passes as a list."""
    is_dict = type(value) is dict
    items = value.values() if is_dict else value
    if writer.careful or type(next(iter(items))) not in _PLAIN:
        return None
    if len(value) <= _LONG:
        if is_dict and not _LEAVES.issuperset(map(type, value)):
            return None
        if not _LEAVES.issuperset(map(type, items)):
            scan = _Scan(writer, depth)
            try:
                if not scan.passes([*items], 1, False):
                    return None
            except _Long:
                return _pack_pieces(writer, value, depth)
            scan.commit(value)
        writer.cells += len(value)
        return _whole(value)
    return _pack_pieces(writer, value, depth)


def may_be_plain(items: Iterable[Any]) -> bool:
    return _PLAIN.issuperset(map(type, items))


def _whole(value: Any) -> Node:
    return [[*value] if type(value) is tuple else value, PLAIN]


class _Scan:
    """The check of one container's contents."""

    __slots__ = ("cells", "depth", "inner", "uncounted", "writer")

    def __init__(self, writer: Writer, depth: int) -> None:
        self.writer, self.depth = writer, depth
        self.cells = 0
        self.inner: set[int] = set()
        """Ids of the containers inside it, but for those that only their parents hold."""
        self.uncounted = False
        """Whether there are any of the latter."""

    def passes(self, level: list[Any], copies: int, dumped: bool) -> bool:
        """Whether `level` and all below it are plain. `copies` other containers hold its items.

        If it was `dumped`, as a piece is, then MessagePack has shown it to be of bounded size.
        """
        depth, width = self.depth, 1
        while True:
            self.cells += len(level)
            if dumped:
                level = _beside_scalars(level, width)
            if not level:
                return True
            if (kind := type(level[0])) in _LEAVES and _LEAVES.issuperset(map(type, level)):
                return True
            alike = countOf(map(type, level), kind) == len(level)
            kinds = {kind} if alike else set(map(type, level))
            depth -= 1
            if depth < -1 or not kinds <= _PLAIN:
                return False
            if not kinds <= CONTAINERS:
                level = [*compress(level, map(CONTAINERS.__contains__, map(type, level)))]
            unshared = holders(level) == copies * len(level)
            # Before their items are read, or a shared one would be read again for each holder.
            if not (unshared or self._are_new(level)):
                return False
            if not dumped and self.cells + sum(map(len, level)) > _LONG:
                raise _Long
            self.uncounted |= unshared
            width = len(level[0]) if unshared and kinds == {dict} else 1
            level, copies = contents_of(*level) if unshared else _items_of(level, kinds), 1

    def _are_new(self, containers: list[Any]) -> bool:
        ids = set(map(id, containers))
        expected = len(self.inner) + len(containers)
        self.inner |= ids
        return len(self.inner) == expected and self.writer.seen.keys().isdisjoint(ids)

    def commit(self, value: Any) -> None:
        self.writer.cells += self.cells
        if self.uncounted:
            if self.writer.before_objects is None:
                self.writer.before_objects = []
            self.writer.before_objects.append(partial(_count_inner, value))
        if self.inner:
            _note_unnumbered(self.writer, self.inner)


def _items_of(containers: list[Any], kinds: set[type]) -> list[Any]:
    """The items of lists, and the keys and values of dicts."""
    if dict not in kinds:
        return [*_flatten(containers)]
    dicts = [each for each in containers if type(each) is dict] if list in kinds else containers
    return [*_flatten(containers), *_flatten(map(dict.values, dicts))]


def _beside_scalars(level: list[Any], width: int) -> list[Any]:
    """What is left of rows of `width` items, without those columns that hold only scalars."""
    if _LEAVES.issuperset(map(type, level[:_PROBED])):
        return [] if len(level) <= _PROBED or are_scalars(level) else level
    if not 1 < width <= _WIDEST:
        return level
    return [*_flatten([_beside_scalars(level[at::width], 1) for at in range(width)])]


def _note_unnumbered(writer: Writer, ids: set[int]) -> None:
    if not ids.isdisjoint(writer.unnumbered):
        raise Retry
    if isinstance(writer.unnumbered, set):
        writer.unnumbered |= ids
    else:
        writer.unnumbered = ids


def _count_inner(value: Any, writer: Writer) -> None:
    """Note the id of every container inside one that has passed."""
    level, ids = [value], set[int]()
    while level := [each for each in _items_of(level, {list, dict}) if type(each) in CONTAINERS]:
        ids.update(map(id, level))
    _note_unnumbered(writer, ids.difference(writer.unnumbered))


def _pack_pieces(writer: Writer, value: Any, depth: int) -> Node | None:
    scan, pieces = _Scan(writer, depth), Pieces(writer.codec.max_bytes)
    start, step = 0, _GROWTH
    is_dict = type(value) is dict
    keys, values = ([*value], [*value.values()]) if is_dict else ([], value)
    while start < len(value):
        items = values[start : start + step]
        if type(items) is tuple:
            items = [*items]
        names = keys[start : start + step]
        try:
            piece = dump_in(Entries(keys=names, values=items) if is_dict else items, _PIECE_ROOM)
        except (OverflowError, UnicodeEncodeError, MemoryError):
            raise
        except Exception:  # It is not data, holds itself, or has run a user's code that failed.
            return None
        if piece is None:
            if step == 1:
                return None
            step = 1
            continue
        before = scan.cells
        if not scan.passes(items, 1 + is_dict, True) or (
            is_dict and not scan.passes(names, 2, True)
        ):
            return None
        pieces.add(piece, (len(value) - start) / min(step, len(value) - start))
        most = _FREE_BYTES + _BYTES_A_CELL * (writer.cells + scan.cells)
        if writer.spent + pieces.nbytes > min(most, writer.codec.max_bytes):
            return None
        start += step
        room = min(PIECE_CELLS / (scan.cells - before), _PIECE_BYTES / len(piece), _GROWTH)
        step = max(int(step * room), 1)
    scan.commit(value)
    if pieces.nbytes <= MAX_BODY:
        return _whole(value)
    writer.cells -= scan.cells
    return pieces.node(writer)


@builds(PLAIN)
def _build_plain(reader: Reader, node: Node, depth: int) -> Any:
    (value,) = node
    if type(value) not in CONTAINERS:
        raise ValueError("a bulk node holds no container")
    return _keep(reader, value, levels_in(value), depth)


@builds(JOINED)
def _build_joined(reader: Reader, node: Node, depth: int) -> Any:
    (index,) = node
    return _keep(reader, *reader.joined.pop(index), depth)


def _keep(reader: Reader, value: Any, levels: int, depth: int) -> Any:
    if levels > depth + 2:
        raise TooDeep
    reader.made.append(value)
    return value
