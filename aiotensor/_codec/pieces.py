"""Long plain containers in pieces, which a receiver can join a few at a time.

Parsing a million floats takes tens of milliseconds, and holds the GIL even on a thread. But plain
data needs no class and runs no user's code. So a link may parse it before it delivers the message,
and let its loop turn between pieces. If nobody has, decoding does it all at once.

Such a message's body is `IN_PIECES`. Its last part says where each container's pieces lie in the
other parts, and has the tree, in which a `JOINED` node stands for each container.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, pairwise
from sys import getsizeof
from typing import Annotated, Any, Generic, TypeAlias, TypedDict, TypeVar

import msgspec

from aiotensor._buffers.memory import CACHE_BYTES, MiB, cache
from aiotensor._codec.core import Reader, Writer
from aiotensor._codec.wire import (
    JOINED,
    PIECES,
    REUSED,
    Buffers,
    Node,
    dump,
    parse_long,
    part_of,
    without_collections,
)
from aiotensor._internals.references import contents_of, holders
from aiotensor._internals.serialization import uninitialized_bytearray

IN_PIECES = dump([PIECES])

PIECE_CELLS = 1 << 14
"""Items at all levels that a piece aims at. Of floats that is 512 KiB, so it stays in the cache."""

_LARGEST_BLOCK = 32 * MiB
"""A choice: it bounds what a wrong guess at a container's size takes from the cache."""
_ANCHORS_A_PIECE = 2
"""CPython gets memory in arenas of 1 MiB. A choice: a cell seldom takes over 128 bytes of one."""
_MOST_ANCHORS = CACHE_BYTES // MiB
"""A choice: they keep no more than the cache of host buffers may."""
_LARGEST_IN_ARENA = 512
"""Bytes. `SMALL_REQUEST_THRESHOLD` in CPython's allocator."""
_FREEING_STEPS = 16
"""A choice: each step then takes a fiftieth of the time of parsing."""
_MOST_WAITS = 8
"""A choice: a handler starts some turns after its request, if that waits in line or gets a task."""


class Pieces:
    """One container's pieces, as they are written. They lie in blocks whose pages are there."""

    def __init__(self, max_bytes: int) -> None:
        self.nbytes = 0
        self._largest = min(_LARGEST_BLOCK, max_bytes)
        self._blocks: list[tuple[memoryview, list[int]]] = []

    def add(self, piece: bytearray, expected: float) -> None:
        """`expected` is how many times as much is still to come, with this."""
        self.nbytes += len(piece)
        block, ends = self._blocks[-1] if self._blocks else (memoryview(b""), [0])
        if ends[-1] + len(piece) > len(block):
            guess = min(int(len(piece) * expected * 1.125), self._largest)
            block, ends = cache.take(max(guess, len(piece))), [0]
            self._blocks.append((block, ends))
        ends.append(ends[-1] + len(piece))
        block[ends[-2] : ends[-1]] = piece

    def node(self, writer: Writer) -> Node:
        """Add the blocks to the message."""
        writer.spend(self.nbytes)
        writer.pieces += ([*enumerate((ends for _, ends in self._blocks), len(writer.parts))],)
        writer.parts += [part_of(block[: ends[-1]]) for block, ends in self._blocks]
        return [len(writer.pieces) - 1, JOINED]


_BOUNDED = msgspec.Meta(max_length=4 * PIECE_CELLS)
_Leaf: TypeAlias = int | float | str | bool | None
_Flat: TypeAlias = Annotated[list[_Leaf], _BOUNDED] | dict[str, _Leaf]
_Item = TypeVar("_Item")


class Entries(TypedDict, Generic[_Item]):
    """A piece of a dict. Two lists spare each end the making of a dict that it would drop."""

    keys: Annotated[list[_Leaf], _BOUNDED]
    values: Annotated[list[_Item], _BOUNDED]


def _parser(item: Any) -> Callable[[memoryview], Any]:
    return msgspec.msgpack.Decoder(Annotated[list[item], _BOUNDED] | Entries[item]).decode


_SHALLOW = [_parser(_Leaf), _parser(_Leaf | _Flat)]
"""Parsers for one level and for two. Their types do the work of `skim` and of `levels_in`."""


def levels_in(container: Any) -> int:
    """How deep a list or dict is that has just been parsed."""
    levels, level = 1, container if type(container) is list else contents_of(container)
    while level := contents_of(*level):
        levels += 1
    return levels


def _parse_piece(data: memoryview, least: int) -> tuple[Any, int]:
    """A piece and its levels, or `least` if that is more."""
    for levels in range(least, len(_SHALLOW) + 1):
        with suppress(msgspec.ValidationError):
            return without_collections(_SHALLOW[levels - 1], data), levels
    piece = parse_long(data)
    lists = [piece["keys"], piece["values"]] if type(piece) is dict else [piece]
    if any(type(each) is not list for each in lists):
        raise ValueError("a piece is no container")
    return piece, max(levels_in(lists[-1]), least)


class Joining:
    """The parsing of one message's pieces. It is done once `steps` has ended."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self.tree: Node = None
        self.joined: dict[int, tuple[Any, int]] = {}
        """Each container, and how many levels it has."""
        self.used: list[int] = []
        """The parts that held pieces, and the last."""
        self.anchors: list[object] = []
        """A scalar from each arena that the containers fill, which keeps that arena mapped.

        CPython unmaps an arena as soon as it is empty, and the page faults of mapping it again are
        half the time of parsing. So whoever expects more such messages keeps these for a while.
        """

    def steps(self) -> Iterator[None]:
        buffers: Any = self._buffers
        containers, self.tree = parse_long(buffers[-1])
        for index, blocks in enumerate(containers):
            whole, levels = None, 1
            for data in self._pieces(buffers, blocks):
                yield
                piece, levels = _parse_piece(data, levels)
                whole = type(piece)() if whole is None else whole
                if type(piece) is not type(whole):
                    raise ValueError("a piece is not of its container")
                if type(whole) is list:
                    whole += piece
                else:
                    whole.update(zip(piece["keys"], piece["values"], strict=True))
                if len(self.anchors) < _MOST_ANCHORS:
                    self.anchors += _anchors_in(piece)
            self.joined[index] = whole, levels
        self.used.append(len(buffers) - 1)

    def _pieces(self, buffers: Any, blocks: Node) -> Iterator[memoryview]:
        """No byte is in two pieces, so a message builds no more than its size allows."""
        if not blocks:
            raise ValueError("a container has no pieces")
        for part, ends in blocks:
            if not (self.used[-1] if self.used else -1) < part < len(buffers) - 1 or len(ends) < 2:
                raise ValueError(f"part {part} is missing")
            self.used.append(part)
            for start, end in pairwise(ends):
                if not 0 <= start < end:
                    raise ValueError("pieces overlap")
                yield memoryview(buffers[part])[start:end]


def _anchors_in(piece: Any) -> Iterator[object]:
    items = piece if type(piece) is list else piece["keys"]
    for n in range(_ANCHORS_A_PIECE):
        level = items[(at := len(items) * n // _ANCHORS_A_PIECE) : at + 2]
        while level and not (found := [*islice(filter(_is_in_arena, level), 1)]):
            level = contents_of(*level)[:8]
        if level:
            yield from found


def _is_in_arena(item: Any) -> bool:
    """Whether a parsed item is a scalar that was made for it, and not one that CPython keeps."""
    if type(item) is str:
        return len(item) > 1 and getsizeof(item) <= _LARGEST_IN_ARENA
    return type(item) is float or (type(item) is int and abs(item) > 1024)


class _Parsed(bytearray):
    """A message's last part, which brings along what was parsed ahead."""

    joining: Joining | None = None


def attach(joining: Joining, buffers: Buffers) -> Buffers:
    """The buffers to decode in place of those from which `joining` was made, once it is done."""
    last = _Parsed(buffers[-1])
    last.joining = joining
    return [*buffers[:-1], memoryview(last)]


def read_pieces(reader: Reader) -> Node:
    """The tree of a message in pieces. Its containers go to `reader`."""
    last = getattr(reader.buffers[-1], "obj", None)
    if type(last) is _Parsed and last.joining is not None:
        joining, last.joining = last.joining, None
    else:
        for _ in (joining := Joining(reader.buffers)).steps():
            pass
    for part in joining.used:
        reader.take(part)
    reader.joined = joining.joined
    return joining.tree


def free_in_steps(box: list[Any]) -> Iterator[None]:
    """Empty `box`. A list in it that nobody else holds, or soon will, is freed bit by bit."""
    waits = _MOST_WAITS
    while box:
        if type(box[-1]) is list:
            while waits and holders(box[-1:]) > 1:
                waits -= 1
                yield
            # glibc keeps spare memory by the largest block that it has seen freed, and a list that
            # shrinks hides its size. The next list, which may move as it grows, would fault anew.
            uninitialized_bytearray(None, min(2 * getsizeof(box[-1]), REUSED))
            step = len(box[-1]) // _FREEING_STEPS + 1
            while box[-1] and holders(box[-1:]) == 1:
                del box[-1][-step:]
                yield
        box.pop()
