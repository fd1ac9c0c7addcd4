"""Writing a tree of nodes without passing a limit.

A string is written at each mention, so a small value can unfold to any size. Adding the lengths
up first would cost as much as the writing. Instead the tree is written into a buffer that can't
grow, and is measured only once it has overflowed a large one. So a value past the limit is
refused after 64 MiB at most, or a few times its own size.
"""

import ctypes
from itertools import chain
from typing import Any

import msgspec

from aiotensor._codec.wire import MAX_BODY, Node

_GROWTH = 32
"""From one buffer to the next: 64 KiB, 2 MiB, 64 MiB. What overflowed is written again."""

_MEASURED_FROM = MAX_BODY * _GROWTH**2
_WORD, _PARAGRAPH = 32, 512
"""Bytes of room for each item: the larger while that is cheap, so that little is written twice."""

_REUSED = 30 << 20
"""glibc reuses blocks of up to 32 MiB. It maps larger ones anew, with a fault for each page."""

_WIDEST_SCALAR = 9
"""MessagePack's bytes for a float, which no other scalar or header exceeds."""

_TEXTS = frozenset({str, bytes, bytearray, memoryview})

_dump_into = msgspec.msgpack.Encoder().encode_into

# `bytearray(n)` would write zeros to all its pages.
_untouched = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t)(
    ("PyByteArray_FromStringAndSize", ctypes.pythonapi)
)


class TooLarge(Exception):
    """A value would take at least `size` bytes, which is past the limit."""

    def __init__(self, size: int) -> None:
        self.size = size


def dump_within(tree: Node, limit: int, spent: int, cells: int) -> bytes | bytearray:
    """The MessagePack of `tree`, unless that and `spent` bytes are more than `limit`.

    `cells` is a rough count of its items.
    """
    left = limit - spent
    room = MAX_BODY
    if cells:
        room += max(_WORD * cells, min(_PARAGRAPH * cells, _REUSED))
    while left > 0:
        buffer: bytearray = _untouched(None, room if room < left else left)
        try:
            with memoryview(buffer):  # An exported buffer can't be resized.
                _dump_into(tree, buffer)
            # It may wait in a queue, so a copy leaves the spare room behind.
            return bytes(buffer) if 2 * len(buffer) < room <= _MEASURED_FROM else buffer
        except BufferError:
            del buffer
        if room < min(left, _MEASURED_FROM):
            room = min(room * _GROWTH, _MEASURED_FROM)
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
        nests = [item for item in level if isinstance(item, list | dict)]
        level = [*chain.from_iterable(nests)]
        level += chain.from_iterable([nest.values() for nest in nests if type(nest) is dict])
    return items, text
