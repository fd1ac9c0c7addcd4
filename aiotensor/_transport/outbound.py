"""What every outgoing block has, on the host or a device, and the order of the calls on it.

The invariant: what arrives is what the parts held at `send`. A block that is read later is either
private to the link, or borrowed and checked for changes before the frame that completes it.

`Outbox.send` calls each block's `capture`, then perhaps `settle`, and then `is_ready`. If all are,
they leave by `only_frame`. Else it calls `defer`, starts `steps`, and ends with `stop_borrowing`.
A message's only block is first asked for its `place`, and if it has one, for nothing more.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias

from aiotensor._buffers import memory, packing
from aiotensor._buffers.borrowed import Borrowed, borrow
from aiotensor._codec import Part
from aiotensor._errors import CodecError
from aiotensor._futures.spin import Spinner
from aiotensor._transport.blocks import Block
from aiotensor._transport.frames import DATA, HEADER, INLINE, ON_DEVICE, PACK
from aiotensor._transport.given import Given
from aiotensor._transport.sender_buffers import SenderBuffers
from aiotensor._transport.shared_memory import ReceiverBuffers, SharedBuffer, filled
from aiotensor._transport.writer import FrameWriter, counters

Steps: TypeAlias = Generator[asyncio.Future[Any] | None, None, None]
"""Yields a future to wait for, or None to wait for a turn at the socket."""

Copy: TypeAlias = bool | Given | None
"""When a message's parts may be read: see `Link.send`."""


class SendContext(NamedTuple):
    """The parts of a link that its outgoing blocks use."""

    writer: FrameWriter
    sender_buffers: SenderBuffers
    receiver_buffers: ReceiverBuffers
    staging: memory.Staging
    spinner: Spinner


class Outbound(ABC):
    """One block of a message."""

    _shared: SharedBuffer | None = None
    _busy: asyncio.Future[Any] | None = None
    """The last copy that was started. Until it is done, its source and target are held."""

    _borrowed: Borrowed | None = None

    def __init__(
        self, block: Block, parts: Sequence[Part], copy: Copy, context: SendContext
    ) -> None:
        self.size = block.size
        self._spans, self._has_gaps = block.spans, block.has_gaps
        self._parts = parts
        self._link = context
        self._given = type(copy) is Given
        self.lazy = copy is None
        """Whether the parts may be read after `send` has returned."""
        # Such a part is a block of its own. Copying a smaller one costs little more than borrowing.
        if copy is False and parts[0].nbytes > PACK and (borrowed := borrow(parts[0].tensor)):
            self._parts = [Part(borrowed.tensor, parts[0].nbytes, parts[0].device)]
            self._borrowed, self.lazy = borrowed, True

    @abstractmethod
    def capture(self, copies: packing.Copies | None) -> bool:
        """The first thing that `send` does. It makes the `copies` that are added, right after.

        True if that is left to `settle`, since the memory is given and may have no other holder.
        """

    @abstractmethod
    def is_ready(self) -> bool:
        """Whether `only_frame` may be called in place of `steps`."""

    @abstractmethod
    def only_frame(self, channel: int) -> bytes:
        """The whole block's frame. It must be sent."""

    def place(self) -> bytes | None:
        """If the block lies in a segment: which, for a SHARED frame. That must be sent."""
        return None

    def capture_now(self) -> None:  # noqa: B027
        """If another block is to `settle`: the given value is about to be dropped."""

    def settle(self, copies: packing.Copies | None) -> None:  # noqa: B027
        """The rest of `capture`, once the given value is dropped."""

    def defer(self) -> None:  # noqa: B027
        """The block won't leave at once. `send` calls this before anything else is enqueued."""

    def borrows(self) -> bool:
        """Whether it has yet to read parts that may change once `send` has returned."""
        return False

    def stop_borrowing(self, push: Callable[[], None]) -> None:  # noqa: B027
        """The last thing that `send` does, if it `borrows`. `push` feeds the socket."""

    @abstractmethod
    def steps(self, channel: int) -> Steps:
        """Send the block."""

    def discard(self, _: object = None) -> None:
        """The block won't be sent. Its shared buffer is free once no copy is writing to it."""
        if self._busy is not None and not self._busy.done():
            self._busy.add_done_callback(self.discard)
        elif self._shared is not None:
            self._link.sender_buffers.put(self._shared)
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
        self._link.sender_buffers.lend(shared)
        return filled(shared, channel, nbytes)

    def _write(self, channel: int, view: memoryview) -> None:
        header = data_header(channel, len(view))
        if len(view) <= INLINE:
            self._link.writer.gather(header + view)
        else:
            self._link.writer.write_views(header, view)


def sizes_of(parts: Sequence[Part]) -> list[int]:
    """For a message's table."""
    return [part.nbytes if part.device is None else part.nbytes | ON_DEVICE for part in parts]


def data_header(channel: int, nbytes: int) -> bytes:
    counters["socket_bytes"] += nbytes
    return HEADER.pack(nbytes, DATA, 0, 0, channel)


def _retrieve_error(copying: asyncio.Future[Any]) -> None:
    """A discarded block's error has nobody to reach, and need not be logged."""
    if not copying.cancelled():
        copying.exception()
