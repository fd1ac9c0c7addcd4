"""Blocks on their way out: how each is captured, and which path it takes."""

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
from aiotensor._transport.shared_memory import DEVICE_SIZES, SenderBuffers, Slot
from aiotensor._transport.writer import Wire, counters

Steps: TypeAlias = Generator[asyncio.Future[Any] | None, None, None]
"""Yields a future to wait for, or None to wait for a turn at the socket."""

STAGED_AHEAD = 3
"""Chunks that are copied off the device while the socket takes an earlier one."""


class Ways(NamedTuple):
    """What a link has for getting blocks out."""

    wire: Wire
    slots: SenderBuffers
    staging: memory.Staging
    spinner: Spinner


class Outbound(ABC):
    """One block of a message."""

    _slot: Slot | None = None
    _busy: asyncio.Future[Any] | None = None
    """The last copy that was started. Until it is done, its source and target are held."""

    _borrowed: Borrowed | None = None

    def __init__(self, block: Block, parts: Sequence[Part], copy: bool | None, ways: Ways) -> None:
        self.size = block.size
        self._spans = block.spans
        self._parts = parts
        self._wire, self._slots, self._staging, self._spinner = ways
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
        """Put the block on the wire."""

    def discard(self, _: object = None) -> None:
        """The block won't be sent. Its slot is free once no copy is writing to it."""
        if self._busy is not None and not self._busy.done():
            self._busy.add_done_callback(self.discard)
        elif self._slot is not None:
            self._slots.put(self._slot)
            self._slot = None

    def _check_unchanged(self) -> None:
        """Call this between the last read of the parts and the frame that ends the block."""
        if self._borrowed is not None and self._borrowed.changed():
            raise CodecError(
                f"a tensor of {self.size:,} bytes was changed while copy=False had it borrowed, so "
                "the call was not made: leave it alone until the call settles, or use copy=True"
            )

    def _is_flat(self) -> bool:
        part = self._parts[0]
        return len(self._parts) == 1 and part.nbytes > 0 and part.tensor.is_contiguous()

    def _watch(self, copying: asyncio.Future[Any]) -> asyncio.Future[Any]:
        self._busy = copying
        copying.add_done_callback(_see_error)
        return copying

    def _lend(self, channel: int, nbytes: int) -> bytes:
        slot, self._slot = self._slot, None
        assert slot is not None
        return self._slots.lend(slot, channel, nbytes)

    def _write(self, channel: int, view: memoryview) -> None:
        header = _data_header(channel, len(view))
        if len(view) <= INLINE:
            self._wire.gather(header + view)
        else:
            self._wire.write_view(header, view)


def _data_header(channel: int, nbytes: int) -> bytes:
    counters["socket_bytes"] += nbytes
    return HEADER.pack(nbytes, DATA, 0, 0, channel)


def _see_error(copying: asyncio.Future[Any]) -> None:
    """A discarded block's error has nobody to reach, and need not be logged."""
    if not copying.cancelled():
        copying.exception()


class HostOutbound(Outbound):
    """Into a shared segment if one is free. Else to the socket, uncopied for as long as it may."""

    _rest: memoryview | None = None
    """What the socket has yet to take."""
    _owned = False

    def capture(self) -> None:
        if not self.lazy and self.size > INLINE:
            self._slot = self._slots.take(self.size, False)
        if self._slot is not None:
            self._pack(self._target())

    def at_once(self, channel: int) -> bytes | None:
        return None if self._slot is None else self._lend(channel, self.size)

    def _target(self) -> memoryview:
        self._owned = True
        if self._slot is not None:
            return memoryview(self._slot.memory)[: self.size]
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
        if large and self._slot is None:
            yield None
        if not self._owned:
            if large and self.lazy:
                self._slot = self._slots.take(self.size, False)
            if self._slot is None and self._is_flat():
                self._rest = bytes_of(self._parts[0].tensor)
            elif self.lazy and self.size > CHUNK:
                yield self._watch(packing.off_loop(self._pack, self._target()))
            else:
                self._pack(self._target())
            if self._owned:
                self._check_unchanged()
                self._borrowed = None
        if self._slot is not None:
            self._wire.gather(self._lend(channel, self.size))
        while self._rest:
            chunk, self._rest = self._rest[:CHUNK], self._rest[CHUNK:]
            if self._borrowed is not None and not self._rest:
                self._wire.detach()
                chunk = memoryview(bytes(chunk))
            self._check_unchanged()
            self._write(channel, chunk)
            if self._rest:
                yield None
            elif not self._owned:
                self._wire.detach()
        self._owned, self._parts, self._rest, self._borrowed = True, (), None, None


class DeviceOutbound(Outbound):
    """Captured in stream order, with one copy when a slot is free or the block is small.

    Otherwise it waits in device memory, and leaves in pieces: through slots if the peer grants
    them, else through pinned memory and the socket.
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
        slot = self._slots.take(self.size, True) if self.size > INLINE else None
        try:
            with default_modes():
                if slot is not None:
                    self._pack(slot.memory, stream, clear=False)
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
            # Even after a failure some copies may be enqueued. With no event, the slot is given up.
            for part in self._parts:
                if part.device is not None and part.device != device:
                    backend.order(stream, backend.current_stream(part.device))
            self._captured = stream, backend.record(stream)
            self._slot = slot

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
        return self._slot is not None or self.size <= INLINE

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
            self._wire.gather(self._last_frame(channel))
        elif self._staged is not None:
            yield None
            self._write(channel, self._staged[1][: self.size])
        else:
            self._stream = _device.backend.copy_stream(self._index)
            for start in range(0, self.size, DEVICE_SIZES[-1]):
                yield from self._piece(channel, start, min(start + DEVICE_SIZES[-1], self.size))
        self._source = self._staged = self._borrowed = None

    def _piece(self, channel: int, start: int, end: int) -> Steps:
        self._slot = yield from self._slots.acquire(end - start)
        if self._slot is not None:
            yield self._fetch(self._slot.memory, start, end)
            self._check_unchanged()
            self._wire.gather(self._lend(channel, end - start))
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
        assert self._source is not None
        self._check_unchanged()
        with default_modes():
            _device.backend.copy_bytes(target, 0, self._source, start, end, self._stream)
            return self._watch(fence(self._stream, _device.backend.record(self._stream)))
