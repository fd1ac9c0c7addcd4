"""How one block of a message's parts is captured, and which path it takes to the peer.

The caller may overwrite its tensors as soon as `send` returns, but sending takes longer, and a copy
costs as much as the sending. So a block is copied once at most where that can be done: straight
into a shared buffer, or only as far as the socket did not take it at once.

The invariant: what arrives is what the parts held at `send`. A block that is read later is either
private to the link, or borrowed and checked for changes before the frame that completes it.

`Outbox.send` calls `capture`, then `at_once`. If the block can't leave at once, it calls `defer`,
starts `steps`, and ends with `stop_borrowing`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from aiotensor import _device
from aiotensor._buffers import memory, packing
from aiotensor._buffers.borrowed import Borrowed, borrow
from aiotensor._codec import Part
from aiotensor._errors import CodecError
from aiotensor._futures.spin import Spinner
from aiotensor._internals.address_space import bytes_of
from aiotensor._state import default_modes
from aiotensor._transport.device_copies import fence
from aiotensor._transport.frames import CHUNK, DATA, HEADER, INLINE, PACK, Block
from aiotensor._transport.shared_memory import DEVICE_SIZES, SenderBuffers, SharedBuffer
from aiotensor._transport.writer import FrameWriter, counters

Steps: TypeAlias = Generator[asyncio.Future[Any] | None, None, None]
"""Yields a future to wait for, or None to wait for a turn at the socket."""

STAGED_AHEAD = 3
"""Chunks that are copied off the device while the socket takes an earlier one. A choice: two
would overlap already, and the third absorbs a late copy."""


class SendContext(NamedTuple):
    """The parts of a link that its outgoing blocks use."""

    writer: FrameWriter
    sender_buffers: SenderBuffers
    staging: memory.Staging
    spinner: Spinner


class Outbound(ABC):
    """One block of a message."""

    _shared: SharedBuffer | None = None
    _busy: asyncio.Future[Any] | None = None
    """The last copy that was started. Until it is done, its source and target are held."""

    _borrowed: Borrowed | None = None

    def __init__(
        self, block: Block, parts: Sequence[Part], copy: bool | None, context: SendContext
    ) -> None:
        self.size = block.size
        self._spans = block.spans
        self._parts = parts
        self._writer, self._sender_buffers, self._staging, self._spinner = context
        self.lazy = copy is None
        """Whether the parts may be read after `send` has returned."""
        # Such a block is one part. Copying a smaller one costs little more than borrowing it.
        if copy is False and block.size > PACK and (borrowed := borrow(parts[0].tensor)):
            self._parts = [Part(borrowed.tensor, parts[0].nbytes, parts[0].device)]
            self._borrowed, self.lazy = borrowed, True

    @abstractmethod
    def capture(self) -> None:
        """The first thing that `send` does."""

    @abstractmethod
    def at_once(self, channel: int) -> bytes | None:
        """In place of `steps`: the whole block's frame, if there is next to nothing to wait for."""

    def defer(self) -> None:  # noqa: B027
        """The block won't leave `at_once`. `send` calls this before anything else is enqueued."""

    def stop_borrowing(self, push: Callable[[], None]) -> None:  # noqa: B027
        """The last thing that `send` does, unless the block is lazy. `push` feeds the socket."""

    @abstractmethod
    def steps(self, channel: int) -> Steps:
        """Send the block."""

    def discard(self, _: object = None) -> None:
        """The block won't be sent. Its shared buffer is free once no copy is writing to it."""
        if self._busy is not None and not self._busy.done():
            self._busy.add_done_callback(self.discard)
        elif self._shared is not None:
            self._sender_buffers.put(self._shared)
            self._shared = None

    def _check_unchanged(self) -> None:
        """Call this between the last read of the parts and the frame that ends the block."""
        if self._borrowed is not None and self._borrowed.changed():
            raise CodecError(
                f"a tensor of {self.size:,} bytes was changed while copy=False had it borrowed, so "
                "the call was not made: leave it alone until the call settles, or use copy=True"
            )

    def _is_flat(self) -> bool:
        """Whether the block is one contiguous tensor, and so needs no packing."""
        part = self._parts[0]
        return len(self._parts) == 1 and part.nbytes > 0 and part.tensor.is_contiguous()

    def _watch(self, copying: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self._busy = copying
        copying.add_done_callback(_retrieve_error)
        return copying

    def _lend(self, channel: int, nbytes: int) -> bytes:
        shared, self._shared = self._shared, None
        assert shared is not None
        return self._sender_buffers.lend(shared, channel, nbytes)

    def _write(self, channel: int, view: memoryview) -> None:
        header = _data_header(channel, len(view))
        if len(view) <= INLINE:
            self._writer.gather(header + view)
        else:
            self._writer.write_view(header, view)


def _data_header(channel: int, nbytes: int) -> bytes:
    counters["socket_bytes"] += nbytes
    return HEADER.pack(nbytes, DATA, 0, 0, channel)


def _retrieve_error(copying: asyncio.Future[Any]) -> None:
    """A discarded block's error has nobody to reach, and need not be logged."""
    if not copying.cancelled():
        copying.exception()


class HostOutbound(Outbound):
    """Copied into a shared buffer if one is free. Else the socket reads the tensor itself."""

    _rest: memoryview | None = None
    """What the socket has yet to take."""
    _owned = False
    """Whether the block no longer depends on the caller's tensors."""

    def capture(self) -> None:
        if not self.lazy and self.size > INLINE:
            self._shared = self._sender_buffers.take(self.size, False)
        if self._shared is not None:
            self._pack(self._target())

    def at_once(self, channel: int) -> bytes | None:
        return None if self._shared is None else self._lend(channel, self.size)

    def _target(self) -> memoryview:
        self._owned = True
        if self._shared is not None:
            return memoryview(self._shared.memory)[: self.size]
        self._rest = memory.cache.take(self.size)
        return self._rest

    def _pack(self, target: memoryview) -> None:
        packing.pack_host(target, self._parts, self._spans)
        self._parts = ()

    def stop_borrowing(self, push: Callable[[], None]) -> None:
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
        large = self.size > INLINE
        if large and self._shared is None:
            yield None
        if not self._owned:
            if large and self.lazy:
                self._shared = self._sender_buffers.take(self.size, False)
            if self._shared is None and self._is_flat():
                self._rest = bytes_of(self._parts[0].tensor)
            elif self.lazy and self.size > CHUNK:
                yield self._watch(packing.off_loop(self._pack, self._target()))
            else:
                self._pack(self._target())
            if self._owned:
                self._check_unchanged()
                self._borrowed = None
        if self._shared is not None:
            self._writer.gather(self._lend(channel, self.size))
        while self._rest:
            chunk, self._rest = self._rest[:CHUNK], self._rest[CHUNK:]
            if self._borrowed is not None and not self._rest:
                self._writer.detach()
                chunk = memoryview(bytes(chunk))
            self._check_unchanged()
            self._write(channel, chunk)
            if self._rest:
                yield None
            elif not self._owned:
                self._writer.detach()
        self._owned, self._parts, self._rest, self._borrowed = True, (), None, None


class DeviceOutbound(Outbound):
    """Captured in stream order, with one copy when a shared buffer is free or the block is small.

    Otherwise it waits in device memory, and leaves in pieces: through shared buffers if the peer
    grants them, else through pinned memory and the socket.
    """

    _staged: memory.Pinned | None = None
    _source: torch.Tensor | None = None
    _captured: tuple[_device.Stream, _device.Event] | None = None
    """The end of the capturing copies, until something waits for it."""

    def capture(self) -> None:
        backend, device = _device.backend, self._parts[0].device
        assert device is not None
        self._index = device
        stream = backend.current_stream(device)
        borrowed, self._borrowed = self._borrowed, None
        shared = self._sender_buffers.take(self.size, True) if self.size > INLINE else None
        try:
            with default_modes():
                if shared is not None:
                    self._pack(shared.memory, stream, clear=False)
                elif self.size <= CHUNK:
                    self._staged = self._staging.take(self.size)
                    self._pack(self._staged[0], stream, clear=True)
                elif self.lazy and self._is_flat():
                    self._source = self._parts[0].tensor.view(-1).view(torch.uint8)
                    self._borrowed = borrowed
                else:
                    with backend.capture_safe():
                        self._source = backend.empty(self.size, device)
                    self._pack(self._source, stream, clear=True)
        finally:
            # Even after a failure some copies may be enqueued. With no event to wait for, the
            # shared buffer is never used again.
            for part in self._parts:
                if part.device is not None and part.device != device:
                    backend.order(stream, backend.current_stream(part.device))
            self._captured = stream, backend.record(stream)
            self._shared = shared

    def _pack(self, target: torch.Tensor, stream: _device.Stream, clear: bool) -> None:
        parts = self._parts
        if clear and (len(parts) > 1 or not parts[0].nbytes):
            target.zero_()  # The gaps may hold another peer's data.
        packing.pack_device(target, parts, self._spans, stream)

    def at_once(self, channel: int) -> bytes | None:
        assert self._captured is not None
        if self._fits_a_frame() and self._spinner.outwait(self._captured[1]):
            return self._last_frame(channel)
        return None

    def defer(self) -> None:
        if self._captured is not None:
            self._watch(fence(*self._captured))
            self._captured = None

    def _fits_a_frame(self) -> bool:
        return self._shared is not None or self.size <= INLINE

    def _last_frame(self, channel: int) -> bytes:
        staged, self._staged = self._staged, None
        if staged is None:
            return self._lend(channel, self.size)
        frame = _data_header(channel, self.size) + staged[1][: self.size]
        self._staging.put(staged)
        return frame

    def steps(self, channel: int) -> Steps:
        yield self._busy
        self._parts = ()
        if self._fits_a_frame():
            self._writer.gather(self._last_frame(channel))
        elif self._staged is not None:
            yield None
            self._write(channel, self._staged[1][: self.size])
        else:
            self._stream = _device.backend.copy_stream(self._index)
            for start in range(0, self.size, DEVICE_SIZES[-1]):
                yield from self._piece(channel, start, min(start + DEVICE_SIZES[-1], self.size))
        self._source = self._staged = self._borrowed = None

    def _piece(self, channel: int, start: int, end: int) -> Steps:
        """Send a range of `_source`: in one shared buffer, or else in pinned chunks.

        `_buffers.transfer` has a pipeline of pinned chunks too. That one blocks a thread, and ends
        in a tensor. This one runs on the loop, at the socket's pace, and may be dropped midway.
        """
        self._shared = yield from self._sender_buffers.acquire(end - start)
        if self._shared is not None:
            yield self._fetch(self._shared.memory, start, end)
            self._check_unchanged()
            self._writer.gather(self._lend(channel, end - start))
            return
        ahead: deque[tuple[asyncio.Future[Any], memoryview]] = deque()
        while start < end or ahead:
            while start < end and len(ahead) < STAGED_AHEAD:
                stop = min(start + CHUNK, end)
                tensor, view = self._staging.take(stop - start)
                ahead.append((self._fetch(tensor, start, stop), view[: stop - start]))
                start = stop
            copying, view = ahead.popleft()
            yield copying
            self._check_unchanged()
            yield None
            self._write(channel, view)

    def _fetch(self, target: torch.Tensor, start: int, end: int) -> asyncio.Future[Any]:
        """Start copying a range of `_source` into `target`."""
        assert self._source is not None
        self._check_unchanged()
        with default_modes():
            _device.backend.copy_bytes(target, 0, self._source, start, end, self._stream)
            return self._watch(fence(self._stream, _device.backend.record(self._stream)))
