"""How a message's parts are laid out in blocks, each of which travels in one piece of memory.

A block costs a buffer, a lease and a frame, so small parts share one, even with large parts between
them, as a model's biases have. Only the parts' sizes are sent. The invariant: the layout follows
from them alone, so both ends work out the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from aiotensor._buffers.memory import MAX_KEPT
from aiotensor._transport.frames import ALIGN, ON_DEVICE, PACK

_REMEMBERED, _MOST_PARTS = 32, 1024
"""How many layouts are kept, and of how many parts at most. A choice: a few MiB in all."""
_LARGEST = 4 * PACK
"""Of a block of several parts. A choice: beside copying so much, a block's own cost is small."""


@dataclass(slots=True)
class Block:
    """Parts that travel in one piece of memory, with zeros in the gaps."""

    size: int
    on_device: bool
    spans: list[tuple[int, int]]
    has_gaps: bool = False
    room: int = _LARGEST
    """The size to which its parts let it grow."""


class Layout(NamedTuple):
    """Messages with equal sizes share one, so it must not be changed."""

    blocks: list[Block]
    """In the order in which they travel. None is empty."""
    sent: list[int] | None
    """The parts' indices, block after block. None if that is their own order."""
    received: list[int] | None
    """The permutation that undoes `sent`."""
    size: int
    """Of all the blocks."""
    nbytes: int
    """Of all the parts."""
    on_device: bool
    """Whether any is a device tensor."""


def lay_out(sizes: Sequence[int]) -> Layout:
    """The layout of parts with these sizes, in which `ON_DEVICE` marks a device tensor's."""
    return _remembered(tuple(sizes)) if len(sizes) <= _MOST_PARTS else _lay_out(sizes)


def _room_beside(size: int, on_device: int) -> int:
    """The largest block that a part may share.

    It must be able to keep that alive, unless it is so small that it is copied out in any case.
    Two over half of `PACK` stay apart, since a socket then reads each where it is.
    """
    if on_device or size > PACK // 2:
        return PACK
    return _LARGEST if size < PACK // MAX_KEPT else MAX_KEPT << (size.bit_length() - 1)


def _lay_out(sizes: Sequence[int]) -> Layout:
    members: dict[int, list[int]] = {}
    blocks: list[Block] = []
    unfilled: dict[int, int] = {}
    for index, size in enumerate(sizes):
        place = size & ON_DEVICE
        size -= place
        number, start, room = unfilled.get(place), 0, _room_beside(size, place)
        if number is not None:
            end = blocks[number].spans[-1][1]
            start = end + -end % ALIGN
        if number is None or start + size > min(room, blocks[number].room):
            number, start = len(blocks), 0
            blocks.append(Block(0, place != 0, []))
            members[number] = []
            if size <= PACK:
                unfilled[place] = number
        block = blocks[number]
        block.room = min(block.room, room)
        block.has_gaps |= start > block.size
        block.size = start + size or 1
        block.spans.append((start, start + size))
        members[number].append(index)
    sent = [index for indices in members.values() for index in indices]
    moved = sent != sorted(sent)
    return Layout(
        blocks,
        sent if moved else None,
        sorted(range(len(sent)), key=sent.__getitem__) if moved else None,
        sum(block.size for block in blocks),
        sum(size & ~ON_DEVICE for size in sizes),
        any(block.on_device for block in blocks),
    )


_remembered = lru_cache(_REMEMBERED)(_lay_out)
