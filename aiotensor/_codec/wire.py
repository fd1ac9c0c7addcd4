"""The format of a message: a body, and large buffers (parts) that travel beside it uncopied.

The body is one MessagePack tree, so that C code writes and parses it. MessagePack has few types,
so each array in the tree, a node, ends with a tag that says what it is. Scalars and maps with
string keys stand for themselves. docs/format.md lists each tag's fields.
"""

import gc
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import call
from typing import Any, NoReturn, TypeAlias, TypeVar

import msgspec
import torch

from aiotensor._internals.serialization import uninitialized_bytearray, writable_alias

T = TypeVar("T")
Node: TypeAlias = Any
Buffers: TypeAlias = Sequence[memoryview | torch.Tensor]

# The numbers are part of the wire protocol: add at the end.
(
    TENSOR,
    TUPLE,
    LIST,
    DICT,
    SET,
    FROZENSET,
    PLAIN,
    REF,
    CALL,
    SPILLED,
    BYTES,
    BYTEARRAY,
    BIG_INT,
    SURROGATE_STR,
    FULL_TENSOR,
    LAYOUT,
    ARRAY,
    OBJECT,
    MEMBER,
    REGISTERED,
    ERROR,
    PICKLE,
    CLASS,
    WRAPPER,
    OBJECT_ARRAY,
    NUMPY_DTYPE,
    ROWS,
    NUMBERED,
    TABLE,
    SUMMARY,
    RAISED,
    PREAMBLE,
    HANDLE,
    CAPTURED,
    ADAPTED,
    PIECES,
    JOINED,
    TENSORS,
    SPLICED,
    MEMBERS,
    NUMPY_SCALARS,
    RECORDS,
) = range(42)

INLINE_BUDGET = 48 << 10
"""The most bytes of tensors, arrays and long bytes objects that are copied into one body.

Three quarters of `MAX_BODY`, which leaves the rest for the tree around them.
"""

MAX_BODY = 64 << 10
"""The longest body of a value. A longer tree travels as the last part."""


MOST_DIMENSIONS = 1024
"""A choice: far past any use."""


class Part(msgspec.Struct, eq=False):
    """A borrowed tensor that travels beside the body, as its elements in row-major order."""

    tensor: torch.Tensor
    nbytes: int
    device: int | None = None
    address: int = 0
    """Where a contiguous host tensor's elements were when it was encoded, or 0 if not known.

    It holds only until the tensor's owner runs again, who may give it other memory.
    """

    def __repr__(self) -> str:
        return f"Part(nbytes={self.nbytes}, device={self.device})"


def part_of(data: str | bytes | bytearray | memoryview) -> Part:
    """A part that borrows `data`, and keeps it from being resized meanwhile.

    That of a string is its UTF-8, so one with a lone surrogate raises `UnicodeEncodeError`.
    """
    if isinstance(data, str) or (memory := memoryview(data)).readonly:
        memory = writable_alias(data)
    return Part(torch.frombuffer(memory, dtype=torch.uint8), len(memory))


class Refusal(Exception):
    """Why one value can't be carried. Each container that it unwinds through adds its step."""

    def __init__(self, what: str, why: str) -> None:
        self.what = what
        self.why = why
        self.steps: list[str] = []

    def explain(self, origin: str = "") -> str:
        source = f" of {printable(origin)}" if origin else ""
        steps = self.steps[::-1]
        if len(steps) > 16:
            steps[8:-8] = ["..."]
        return f"{self.what} at value{''.join(steps)}{source}: {self.why}"


def element_count(shape: Node) -> int:
    """The number of elements in a shape that a message declares."""
    if type(shape) is not list or len(shape) > MOST_DIMENSIONS:
        raise ValueError(f"a shape is missing, or has over {MOST_DIMENSIONS} dimensions")
    count = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise ValueError(f"a shape has the size {size!r:.40}")
        count *= size
    return count


def printable(text: str) -> str:
    """A peer's text with everything escaped that a terminal would act on, but for line ends."""
    return "\n".join(
        line
        if line.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
        for line in text.split("\n")
    )


# What a terminal acts on: C0 but for tabs and line ends, C1 (also as an undecodable byte), and
# the marks that reorder text.
CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\udc80-\udc9f\u202a-\u202e\u2066-\u2069]")


def has_controls(error: BaseException) -> bool:
    """Whether printing `error` would drive a terminal."""
    return any(map(CONTROLS.search, traceback.format_exception(error)))


def _no_extensions(code: int, data: memoryview) -> NoReturn:
    raise ValueError(f"MessagePack extension {code} is not part of the format")


dump = msgspec.msgpack.Encoder().encode
skim = msgspec.msgpack.Decoder(msgspec.Raw).decode
"""Checks, allocating nothing, that every declared length is there. It must precede `parse`."""
parse = msgspec.msgpack.Decoder(ext_hook=_no_extensions).decode


def parse_long(body: bytes | memoryview) -> Node:
    """`skim` and `parse`."""
    skim(body)
    return without_collections(parse, body)


def without_collections(make: Callable[[Any], T], source: Any) -> T:
    """For one C call that makes many containers. The collector would take most of its time.

    From Python 3.12 on it never runs inside such a call. Before, it is turned off and on again with
    no bytecode in between, so that no other thread, signal handler or forked child finds it off.
    """
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return make(source)
    steps: list[Any] = [gc.disable, partial(make, source), gc.enable]
    made: T
    try:
        _, made, _ = map(call, steps)
    except BaseException:
        gc.enable()
        raise
    return made


# Writing a tree without passing a limit
#
# A string is written at each mention, so a small value can unfold to any size. Adding the lengths
# up first would cost as much as the writing. Instead the tree is written into a buffer that can't
# grow, and is measured only once it has overflowed a large one. So a value past the limit is
# refused after 64 MiB at most, or a few times its own size.

_GROWTH = 32
"""From one buffer to the next, with a stop at `REUSED`. What overflowed is written again."""

_LEAST_ROOM, _MEASURED_FROM = MAX_BODY // _GROWTH, MAX_BODY * _GROWTH**2
_CLEARED = 32 << 10
"""A choice: clearing so many bytes costs about as much as the foreign call that spares it."""
_LEAST_PER_ITEM, _MOST_PER_ITEM = 32, 512
"""Bytes of room for each item: the larger while that is cheap, so that little is written twice."""

REUSED = 30 << 20
"""glibc reuses blocks of up to 32 MiB. It maps larger ones anew, with a fault for each page."""

_WIDEST_SCALAR = 9
"""MessagePack's bytes for a float, which no other scalar or header exceeds."""

_TEXTS = frozenset({str, bytes, bytearray, memoryview})

_dump_into = msgspec.msgpack.Encoder().encode_into


class TooLarge(Exception):
    """A value would take at least `size` bytes, which is past the limit."""

    def __init__(self, size: int) -> None:
        self.size = size


def dump_in(tree: Node, room: int) -> bytearray | None:
    """The MessagePack of `tree`, or None if it takes over `room` bytes."""
    buffer = bytearray(room) if room <= _CLEARED else uninitialized_bytearray(None, room)
    try:
        with memoryview(buffer):  # An exported buffer can't be resized.
            _dump_into(tree, buffer)
    except BufferError:
        return None
    return buffer


def dump_within(tree: Node, limit: int, spent: int, cells: int, inline: int) -> bytearray:
    """The MessagePack of `tree`, unless that and `spent` bytes are more than `limit`.

    `cells` is a rough count of its items, and `inline` of the bytes of its tensors.
    """
    left = limit - spent
    room = _LEAST_ROOM + inline
    if cells:
        room += max(_LEAST_PER_ITEM * cells, min(_MOST_PER_ITEM * cells, REUSED))
    while left > 0:
        if (body := dump_in(tree, room if room < left else left)) is not None:
            # It may wait in a queue, so a copy leaves the spare room behind.
            return body[:] if 2 * MAX_BODY < 2 * len(body) < room <= _MEASURED_FROM else body
        if room < min(left, _MEASURED_FROM):
            room = min(room * _GROWTH, REUSED if room < REUSED else _MEASURED_FROM)
            continue
        items, text = _measure(tree)
        if room >= left or items + text > left:
            raise TooLarge(spent + max(items + text, left + 1))
        room = max(2 * room, _WIDEST_SCALAR * items + text)
    raise TooLarge(spent + 1)


def _measure(tree: Node) -> tuple[int, int]:
    """The number of items in a tree, and the sum of the lengths of its strings and binaries."""
    items = text = 0
    level: list[Any] = [tree]
    while level:
        items += len(level)
        text += sum([len(item) for item in level if type(item) in _TEXTS])
        containers = [item for item in level if isinstance(item, list | dict)]
        level = [*chain.from_iterable(containers)]
        level += chain.from_iterable([each.values() for each in containers if type(each) is dict])
    return items, text
