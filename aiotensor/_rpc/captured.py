"""Arguments that are captured once, and sent on several connections.

The value is encoded once, and its tensors are copied once. Within a pool or a job, callees on this
host then read the large ones where they were captured, through `fan_out_memory`. Any other callee
gets them as a message's ordinary parts.

The first message on a connection only *shows* a segment, and the callee says MAPS if it could open
it. So a system that forbids that loses nothing but the speed.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from aiotensor._buffers import memory, packing
from aiotensor._buffers.memory import MAX_KEPT, MiB, size_class
from aiotensor._codec import MAX_BODY, Part
from aiotensor._codec.core import Reader, builds
from aiotensor._codec.small import marked
from aiotensor._codec.wire import CAPTURED, Node, Refusal
from aiotensor._rpc import fan_out_memory
from aiotensor._rpc.caller import Caller
from aiotensor._rpc.fan_out_memory import Segment
from aiotensor._rpc.loans import (
    DROPPED,
    MAPS,
    RETURNED,
    WRITES,
    HandleCodec,
    Loans,
    Objects,
    Returnable,
    bind,
    new_id,
)
from aiotensor._rpc.messages import copy_parts

_SMALLEST = MiB
"""The least that is worth a segment. A choice: copying it takes about as long as a small call."""


class _Recorder(Loans):
    """Notes the handles in a message, to lend them on each connection that takes it."""

    def lend(self, number: int, kept: object) -> None:
        self._lent[number] = kept


class _Block(NamedTuple):
    """Parts that lie in one segment."""

    segment: Segment
    view: memoryview
    spans: list[tuple[int, int, int]]
    """Each part's index in the message, its start and its end."""


class _SegmentLoan(Returnable):
    """Keeps a segment from being written while a callee may read it."""

    def __init__(self, block: _Block) -> None:
        self._block = block
        block.segment.readers += 1

    def returned(self) -> None:
        self._block.segment.readers -= 1


class Capture:
    """One encoding of a call's arguments, which shares no memory with them."""

    def __init__(self, caller: Caller, value: object) -> None:
        self._handles = _Recorder(caller)
        self._body, parts = bind(caller.codec, self._handles).encode(value)
        self._blocks: list[_Block] = []
        placed: dict[int, Part] = {}
        for indices in _groups(parts) if _in_realm(caller) else ():
            if (block := _fill(caller, parts, indices)) is not None:
                self._blocks.append(block)
                for index, start, end in block.spans:
                    tensor = torch.frombuffer(block.view[start:end], dtype=torch.uint8)
                    placed[index] = Part(tensor, end - start)
        self._others = copy_parts([part for i, part in enumerate(parts) if i not in placed])
        others = iter(self._others)
        self._parts = [placed.get(index) or next(others) for index in range(len(parts))]

    def suits(self, caller: Caller) -> bool:
        """Outside a pool or a job, a handle means something on one connection only."""
        return _in_realm(caller) or not self._handles._lent or caller is self._handles.end

    def message_for(self, caller: Caller) -> tuple[bytes, list[Part]]:
        loans, link = caller.loans, caller.link
        for number, kept in self._handles._lent.items():
            loans.lend(number, kept)
        if not self._blocks or link is None or link.address.scheme != "unix" or loans.writes:
            return self._body, self._parts
        blocks = self._blocks if loans.maps else []
        numbers = [new_id() for _ in blocks]
        nodes = [[n, *b.segment.name, b.spans] for n, b in zip(numbers, blocks, strict=True)]
        shown = None if blocks else self._blocks[0].segment.name
        body = marked([self._body, nodes, shown, CAPTURED])
        if len(body) > MAX_BODY:
            return self._body, self._parts
        for number, block in zip(numbers, blocks, strict=True):
            loans.lend(number, _SegmentLoan(block))
        return body, self._others if blocks else self._parts


def _in_realm(end: Any) -> bool:
    return isinstance(end.codec, HandleCodec) and end.codec.realm is not None


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % memory.ALIGN


def _groups(parts: Sequence[Part]) -> list[list[int]]:
    """Host parts that may share a segment: keeping one must keep at most `MAX_KEPT` times it."""
    groups: list[list[int]] = []
    sizes: list[int] = []
    for index in sorted(range(len(parts)), key=lambda index: -parts[index].nbytes):
        if parts[index].device is None and (nbytes := parts[index].nbytes):
            if not groups or size_class(sizes[-1] + _aligned(nbytes)) > MAX_KEPT * nbytes:
                groups.append([])
                sizes.append(0)
            groups[-1].append(index)
            sizes[-1] += _aligned(nbytes)
    return [group for group, size in zip(groups, sizes, strict=True) if size >= _SMALLEST]


def _fill(caller: Caller, parts: Sequence[Part], indices: list[int]) -> _Block | None:
    chosen = [parts[index] for index in indices]
    *starts, size = accumulate((_aligned(part.nbytes) for part in chosen), initial=0)
    if (taken := fan_out_memory.take(caller.loop, size)) is None:
        return None
    spans = [(start, start + part.nbytes) for start, part in zip(starts, chosen, strict=True)]
    packing.pack_host(taken[1], chosen, spans)
    return _Block(*taken, [(index, *span) for index, span in zip(indices, spans, strict=True)])


@builds(CAPTURED)
def _build(reader: Reader, node: Node, depth: int) -> Any:
    codec, objects = reader.codec, getattr(reader.codec, "loans", None)
    if not (isinstance(objects, Objects) and _in_realm(reader) and codec.trusted):
        raise Refusal("shared arguments", "only a pool's or a job's own calls may bring them")
    body, blocks, shown = node
    if shown is not None and fan_out_memory.can_open(*shown):
        objects.tell(MAPS, 0)
    placed: dict[int, memoryview] = {}
    for number, *name, spans in blocks:
        view = fan_out_memory.lease(objects.end.loop, name, partial(_give_back, objects, number))
        objects.take(number, wanted=True)
        placed |= {index: view[start:end] for index, start, end in spans}
    others = iter(reader.buffers)
    count = len(placed) + len(reader.buffers)
    buffers = [placed[index] if index in placed else next(others) for index in range(count)]
    return codec.decode(body, buffers, reader.origin)


def _give_back(objects: Objects, number: int, reusable: bool, written: bool) -> None:
    if written:  # A write to a borrowed page costs ten times a copy of it, so ask for copies.
        objects.tell(WRITES, 0)
    objects.tell(RETURNED if reusable else DROPPED, number)
