"""How a message's blocks are captured, and which path a host block takes to the peer.

The caller may overwrite its tensors as soon as `send` returns, but sending takes longer, and a copy
costs as much as the sending. So a block is copied once at most where that can be done: straight
into a shared buffer, or only as far as the socket did not take it at once.

A handler's result is *given*. If nobody else holds its memory, it is private to the link as it is:
the socket reads it in its own time, and a shared buffer that the peer filled goes back uncopied.
"""

import sys
from collections.abc import Callable, Iterator, Sequence

import torch

from aiotensor._buffers import memory, packing
from aiotensor._codec import Part
from aiotensor._futures.freshness import is_fresh
from aiotensor._transport.blocks import lay_out
from aiotensor._transport.frames import CHUNK, DATA, HEADER, INLINE, MESSAGE, PACK, PLACE, begin
from aiotensor._transport.given import Given
from aiotensor._transport.outbound import Copy, Outbound, SendContext, Steps, data_header, sizes_of
from aiotensor._transport.send_device import DeviceOutbound
from aiotensor._transport.shared_memory import SharedBuffer, filled
from aiotensor._transport.writer import counters


def capture(
    blocks: "list[Outbound]",
    sizes: Sequence[int],
    parts: Sequence[Part],
    copy: Copy,
    context: SendContext,
) -> None:
    """Capture a message's parts in `blocks`. After an error, the caller must discard those."""
    layout = lay_out(sizes)
    ordered = parts if layout.sent is None else [parts[index] for index in layout.sent]
    copies: packing.Copies | None = None if layout.size < packing.THREADED else []
    at, unsettled = 0, []
    for block in layout.blocks:
        outbound = DeviceOutbound if block.on_device else HostOutbound
        each: Outbound = outbound(block, ordered[at : (at := at + len(block.spans))], copy, context)
        blocks.append(each)
        if each.capture(copies):
            unsettled.append(each)
    if copies:
        packing.copy_all(copies)
    if unsettled:
        assert isinstance(copy, Given) and isinstance(parts, list)
        if len(unsettled) < len(blocks):
            for each in set(blocks).difference(unsettled):
                each.capture_now()
        del ordered, parts[:]
        copy.drop()
        for each in unsettled:
            each.settle(copies)
        if copies:
            packing.copy_all(copies)


def at_once(blocks: "list[Outbound]", channel: int) -> bytes | None:
    """In place of `steps`: all the blocks' frames, if there is next to nothing to wait for."""
    for block in blocks:
        if not block.is_ready():
            return None
    return b"".join([block.only_frame(channel) for block in blocks])


def frames_of(
    kind: int,
    channel: int,
    meta: bytes,
    body: bytes,
    parts: Sequence[Part],
    download: Callable[[Part], Part] | None = None,
) -> Iterator[tuple[bytes, bytes | memoryview]]:
    """In place of `capture`: a message's frames, each in two pieces, which may borrow the parts.

    Device parts need `download`, which gives any part's elements on the host.
    """
    if not parts:
        yield HEADER.pack(len(meta) + len(body), MESSAGE, kind, len(meta), channel) + meta, body
        return
    layout, at = lay_out(sizes := sizes_of(parts)), 0
    yield begin(kind, channel, meta, body, sizes), b""
    ordered = parts if layout.sent is None else [parts[index] for index in layout.sent]
    for block in layout.blocks:
        members = ordered[at : (at := at + len(block.spans))]
        if download is not None:
            members = [*map(download, members)]
        if len(members) == 1 and members[0].nbytes and members[0].tensor.is_contiguous():
            view = packing.elements_of(members[0].tensor)
        else:
            packing.pack_host(view := memory.cache.take(block.size), members, block.spans)
        for start in range(0, block.size, CHUNK):
            chunk = view[start : start + CHUNK]
            yield HEADER.pack(len(chunk), DATA, 0, 0, channel), chunk


class HostOutbound(Outbound):
    """Copied into a shared buffer if one is free. Else the socket reads the tensor itself."""

    _rest: memoryview | None = None
    """What the socket has yet to take."""
    _owned = False
    """Whether the block no longer depends on the caller's tensors."""
    _passed: SharedBuffer | None = None
    """The peer's own buffer, which holds the block already."""
    _lease: memory.Lease | None = None
    """Until `settle`, in place of given parts: the received buffer in which they lie."""

    def capture(self, copies: packing.Copies | None) -> bool:
        if self.size <= INLINE:
            self._pack(self._target())
        elif self._given and self._claim_lease():
            return True
        elif not self.lazy and not self._fill_shared(copies):
            return self._given and self._owns_its_memory()
        return False

    def _claim_lease(self) -> bool:
        """Whether the parts lie in a received buffer, just as they would in the block."""
        # Beside a short copy, finding out that the handler has kept them takes long.
        if self.size < packing.THREADED and self._link.receiver_buffers.claims.skips():
            return False
        first = self._parts[0].address
        if (lease := memory.claim(first, self.size)) is None:
            return False
        for part, (start, end) in zip(self._parts, self._spans, strict=True):
            if part.address != first + start and start < end:
                return False
        self._lease, self._parts = lease, ()
        return True

    def _fill_shared(self, copies: packing.Copies | None) -> bool:
        self._shared = shared = self._link.sender_buffers.take(self.size, False)
        if shared is None:
            return False
        self._owned = True
        # `copies` keeps nothing alive, so the parts stay until `defer`.
        packing.pack_host(shared.memory.data[: self.size], self._parts, self._spans, 0, copies)
        return True

    def _owns_its_memory(self) -> bool:
        """Whether it is one large tensor of torch's own, which keeps little more than itself."""
        if self.size <= PACK or not self._is_flat():
            return False
        storage = self._parts[0].tensor.untyped_storage()
        return storage.resizable() and storage.nbytes() < 2 * self.size

    def capture_now(self) -> None:
        if not self._owned:
            self._pack(self._target())

    def settle(self, copies: packing.Copies | None) -> None:
        if self._lease is None:
            self._adopt_if_fresh()
            return
        private = self._look_at_lease()
        if self._passed is None and not self._fill_shared(copies) and private is not None:
            self._rest, self._owned, self._parts = private, True, ()

    def _look_at_lease(self) -> memoryview | None:
        """Take its buffer back, or else make the parts again. Gives the block if it is private."""
        unused = sys.getrefcount(self._lease) == 2  # The attribute, and the argument.
        lease, self._lease = self._lease, None
        assert lease is not None
        claims = self._link.receiver_buffers.claims
        (claims.caught if unused else claims.missed)()
        if unused:
            if self._has_gaps:
                packing.zero_gaps(lease.view(), self._spans)
            self._passed = self._link.receiver_buffers.take_back(lease)
            if self._passed is not None:
                self._owned = True
                return None
        view = lease.view()[: self.size]
        if unused or not self._has_gaps:
            self._spans = [(0, self.size)]
        self._parts = [_part_in(view, *span) for span in self._spans]
        return view if unused else None

    def _adopt_if_fresh(self) -> None:
        """Have the socket read the block's one tensor in its own time, if nobody else can."""
        box = [self._parts[0].tensor]
        self._parts = ()
        if is_fresh(box):
            # Detached, so that the tensor itself dies, and no weak reference leads to it.
            self._rest, self._owned = memory.bytes_keeping(box[0].detach()), True
        else:
            self._parts = [Part(box[0], self.size)]

    def place(self) -> bytes | None:
        if (buffer := self._passed or self._shared) is None:
            return None
        if not (passed_back := buffer is self._passed):
            self._link.sender_buffers.lend(buffer)
        self._passed = self._shared = None
        counters["shared_memory_bytes"] += self.size
        return PLACE.pack(buffer.number, passed_back)

    def is_ready(self) -> bool:
        return self.size <= INLINE or self._shared is not None or self._passed is not None

    def only_frame(self, channel: int) -> bytes:
        passed, self._passed = self._passed, None
        if passed is not None:
            return filled(passed, channel, self.size, passed_back=True)
        if self._shared is not None:
            return self._lend(channel, self.size)
        assert self._rest is not None
        return data_header(channel, self.size) + self._rest

    def defer(self) -> None:
        if self._owned:
            self._parts = ()

    def discard(self, _: object = None) -> None:
        super().discard()
        passed, self._passed = self._passed, None
        if passed is not None:
            self._link.receiver_buffers.release(passed)

    def _target(self) -> memoryview:
        self._owned = True
        if self._shared is not None:
            view: memoryview = self._shared.memory.data
            return view[: self.size]
        self._rest = memory.cache.take(self.size)
        return self._rest

    def _pack(self, target: memoryview) -> None:
        packing.pack_host(target, self._parts, self._spans)
        self._parts = ()

    def borrows(self) -> bool:
        return not (self._owned or self.lazy)

    def stop_borrowing(self, push: Callable[[], None]) -> None:
        if not self._owned and self._rest is None:
            push()  # The socket may have taken the blocks before this one meanwhile.
        if self._owned:
            return
        if self._rest is None:
            self._pack(self._target())
        elif borrowed := self._rest:

            def sent() -> int:
                push()
                return len(borrowed) - len(self._rest or b"")

            private = memory.cache.take(len(borrowed))
            packing.copy(private, borrowed, sent)
            if self._rest:
                self._rest = private[-len(self._rest) :]
            self._owned, self._parts = True, ()

    def steps(self, channel: int) -> Steps:
        if not self.is_ready():
            yield None
        if not self._owned:
            if self.lazy:
                self._shared = self._link.sender_buffers.take(self.size, False)
            if self._shared is None and self._is_flat():
                self._rest = memory.bytes_keeping(self._parts[0].tensor)
            elif self.lazy and self.size > CHUNK:
                yield self._watch(packing.off_loop(self._pack, self._target()))
            else:
                self._pack(self._target())
            if self._owned:
                self._check_unchanged()
                self._borrowed = None
        if self._shared is not None or self._passed is not None:
            self._link.writer.gather(self.only_frame(channel))
        while self._rest:
            chunk, self._rest = self._rest[:CHUNK], self._rest[CHUNK:]
            if self._borrowed is not None and not self._rest:
                self._link.writer.detach()
                chunk = memoryview(bytes(chunk))
            self._check_unchanged()
            self._write(channel, chunk)
            if self._rest:
                yield None
            elif not self._owned:
                self._link.writer.detach()
        self._owned, self._parts, self._rest, self._borrowed = True, (), None, None


def _part_in(view: memoryview, start: int, end: int) -> Part:
    if start == end:
        return Part(torch.empty(0, device="cpu"), 0)
    return Part(torch.frombuffer(view[start:end], dtype=torch.uint8), end - start)
