"""Putting messages together from frames, and keeping each channel's in order.

The frames of different channels interleave, and a message's bytes may still be on their way to a
device when its last frame has come. The invariant: a message is delivered only when all its parts
are complete, and never before an earlier message of its channel.

A message that is too large, or finds no memory, is refused alone. A frame that makes no sense
raises `CodecError`, which ends the link.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, TypeAlias

import torch

from aiotensor._buffers import memory
from aiotensor._errors import CodecError, DeviceError, Overloaded
from aiotensor._transport import frames
from aiotensor._transport.blocks import Block, lay_out
from aiotensor._transport.device_copies import ReceiveDevice, copy_error
from aiotensor._transport.frames import (
    BEGIN,
    DENY,
    DROP,
    FILLED,
    GRANT,
    PLACE,
    RELEASE,
    RETURN,
    SHARED,
    WANT,
    WHOLE,
)
from aiotensor._transport.limits import Limits
from aiotensor._transport.sender_buffers import SenderBuffers
from aiotensor._transport.shared_memory import BufferSpec, ReceiverBuffers, SharedBuffer

Buffer: TypeAlias = memoryview | torch.Tensor
Arrival: TypeAlias = tuple[int, int, bytes, bytes, Sequence[Buffer] | Exception | bool]
"""Kind, channel, meta, body, and the buffers or why there are none.

In place of the buffers, True says that the message has begun and will arrive later, and False that
its sender has dropped it.
"""


@dataclass(slots=True, eq=False)
class _Incoming:
    kind: int
    channel: int
    meta: bytes
    body: bytes
    buffers: list[Buffer]
    blocks: list[Block]
    """Those not yet wholly here, the next one last."""
    order: list[int] | None = None
    """Where each part is among `buffers`, if the blocks don't hold them in order."""
    nbytes: int = 0
    device: int | None = None
    wait_until: float = 0.0
    """Until this time, its copy to the device is waited for in place."""
    filled: int = 0
    """Bytes received of the next block: into `view` on the host, or `targets` on a device."""
    view: memoryview | None = None
    targets: Sequence[torch.Tensor] = ()
    copies: int = 0
    """Device copies that are still running."""
    error: Exception | None = None


class Inbox:
    """The parser's sink. Whole messages collect in `arrivals`."""

    tells_beginnings = False
    """Whether `arrivals` also reports messages that have begun, or were dropped."""
    most_arriving = inf
    """Bytes half received, past which a message is refused: its sender has ignored its credit."""
    message: Callable[[Any], None]
    mailbox_frame: Callable[[bool, bytes], None]

    def __init__(
        self,
        limits: Limits,
        sender_buffers: SenderBuffers,
        staging: memory.Staging,
        receiver_buffers: ReceiverBuffers,
        receive_device: ReceiveDevice,
        copy_done: Callable[[], None],
    ) -> None:
        self.arrivals: deque[Arrival] = deque()
        self.held: dict[int, deque[_Incoming]] = {}
        """By channel: a message whose device copies are running, and those that came after it."""
        self._limits, self._most_bytes = limits, limits.max_message_bytes
        self._sender_buffers = sender_buffers
        self._staging = staging
        self._receiver_buffers = receiver_buffers
        self._receive_device = receive_device
        self._copy_done = copy_done
        self._arriving: dict[int, _Incoming] = {}
        self.arriving_bytes = 0
        self._staged: memory.Pinned | None = None
        self._choose_way()

    def _choose_way(self) -> None:
        """A MESSAGE frame needs no look, unless it may be too large, or have to be held."""
        direct = not self.held and self._most_bytes >= frames.LONGEST_MESSAGE
        self.message = self.arrivals.append if direct else self._check_message

    def _check_message(self, arrival: Arrival) -> None:
        kind, channel, meta, body, _ = arrival
        self._finish(_Incoming(kind, channel, meta, body, [], [], error=self._too_large(len(body))))

    def frame(self, type_: int, kind: int, channel: int, meta: bytes, payload: bytes) -> None:
        if type_ in (SHARED, WHOLE):
            body, outcome = self.unpack(type_, payload)
            if not self.held:
                self.arrivals.append((kind, channel, meta, body, outcome))
            elif isinstance(outcome, list):
                self._finish(_Incoming(kind, channel, meta, body, outcome, []))
            else:
                self._finish(_Incoming(kind, channel, meta, body, [], [], error=outcome))
        elif type_ == BEGIN:
            self._begin(kind, channel, meta, payload)
        elif type_ == FILLED:
            if len(payload) != frames.PIECE.size:
                raise frames.damaged("a shared buffer's number is cut short")
            (self._passed_back if kind else self._filled)(channel, *frames.PIECE.unpack(payload))
        elif type_ == RELEASE:
            self._sender_buffers.released(channel, retired=bool(kind))
        elif type_ == DROP:
            if channel in self._arriving:
                self._forget(channel)
                self._tell(kind, channel, b"", False)
        elif type_ == WANT:
            self._receiver_buffers.wanted(BufferSpec(bool(kind), channel))
        elif type_ == GRANT:
            number = int.from_bytes(payload[:8], "little")
            self._sender_buffers.granted(number, BufferSpec(bool(kind), channel), payload[8:])
        elif type_ == DENY:
            self._sender_buffers.denied(BufferSpec(bool(kind), channel), any(payload))
        elif type_ == RETURN:
            self._receiver_buffers.returned(channel)
        elif type_ == frames.MAILBOX:
            self.mailbox_frame(bool(kind), payload)

    @property
    def has_news(self) -> bool:
        """Whether `arrivals` has more than a beginning, which matters only to later ones."""
        arrivals = self.arrivals
        return len(arrivals) > 1 or (bool(arrivals) and arrivals[0][4] is not True)

    def _too_large(self, nbytes: int) -> CodecError | None:
        if nbytes <= (limit := self._most_bytes):
            return None
        return CodecError(
            f"a message of {nbytes:,} bytes is over the receiver's "
            f"Limits.max_message_bytes of {limit:,}"
        )

    def unpack(
        self, type_: int, payload: bytes | memoryview
    ) -> tuple[bytes, list[Any] | CodecError]:
        """A WHOLE or SHARED frame's body, and its buffers or why there are none."""
        if type_ == WHOLE:
            body, parts = frames.read_whole(payload)
            return body, self._too_large(len(body) + sum(map(len, parts))) or parts
        rest, sizes = frames.read_table(payload, PLACE.size)
        number, passed_back = PLACE.unpack_from(payload)
        blocks, _, _, size, nbytes, on_device = lay_out(sizes)
        if on_device or len(blocks) > 1:
            raise frames.damaged("a shared buffer that does not suit its block")
        if passed_back:
            view = self._sender_buffers.passed_back(number, size)
        else:
            view = self._receiver_buffers.lease(self._receiver_buffers.claim(number, size), size)
        parts = [view] if nbytes and len(sizes) == 1 else memory.split(view, blocks[0].spans)
        return bytes(rest), self._too_large(len(rest) + nbytes) or parts

    def _begin(self, kind: int, channel: int, meta: bytes, payload: bytes) -> None:
        if channel in self._arriving:
            raise frames.damaged("a message began inside another of its channel")
        body, sizes = frames.read_table(payload)
        blocks, _, order, laid_out, nbytes, on_device = lay_out(sizes)
        message = _Incoming(kind, channel, meta, bytes(body), [], blocks[::-1], order)
        message.error = self._too_large(len(body) + nbytes)
        # A message costs memory from its first frame, whatever it declares.
        message.nbytes = laid_out + frames.OVERHEAD * len(sizes) + len(meta) + len(body)
        total, limit = self.arriving_bytes + message.nbytes, self._limits.max_queued_bytes
        if not message.error and self._arriving and total > limit:
            message.error = Overloaded(
                f"{total:,} bytes on their way are over the receiver's "
                f"Limits.max_queued_bytes of {limit:,}"
            )
        elif not message.error and self.arriving_bytes > self.most_arriving:
            message.error = Overloaded("the sender has more on its way than the receiver allowed")
        if message.error:
            self._finish(message)
            return
        if on_device:
            message.device = device = self._receive_device.device()
            if device is not None and len(blocks) == 1:
                message.wait_until = self._receive_device.hurry(device, blocks[0])
        self._arriving[channel] = message
        self.arriving_bytes = total
        self._tell(kind, channel, meta, True)

    # Pieces. Those of a refused or dropped message are passed over.

    def _expecting(self, channel: int, nbytes: int) -> _Incoming | None:
        """The unfinished message that the next `nbytes` belong to, if it is still wanted."""
        message = self._arriving.get(channel)
        if message is not None and message.filled + nbytes > message.blocks[-1].size:
            raise frames.damaged("more bytes than were declared")
        return message

    def data_begins(self, channel: int, nbytes: int) -> memoryview:
        if message := self._expecting(channel, nbytes):
            block = message.blocks[-1]
            try:
                if block.on_device and message.device is not None:
                    self._staged = self._staging.take(nbytes)
                    return self._staged[1][:nbytes]
                if message.view is None:
                    message.view = memory.cache.take(block.size)
                return message.view[message.filled : message.filled + nbytes]
            except (MemoryError, RuntimeError, DeviceError) as error:
                self._refuse(message, error)
        return memory.cache.take(nbytes)

    def data_ends(self, channel: int, nbytes: int) -> None:
        staged, self._staged = self._staged, None
        if message := self._arriving.get(channel):
            if staged is None:
                self._advance(message, nbytes)
            else:
                self._copy_to_device(message, staged, nbytes)

    def _filled(self, channel: int, number: int, nbytes: int) -> None:
        shared = self._receiver_buffers.claim(number, nbytes)
        message = self._expecting(channel, nbytes)
        if message is None:
            self._receiver_buffers.release(shared)
            return
        block = message.blocks[-1]
        if shared.spec.on_device and block.on_device and message.device is not None:
            self._copy_to_device(message, shared, nbytes)
        elif not block.on_device and nbytes == block.size:
            message.view = self._receiver_buffers.lease(shared, nbytes)
            self._advance(message, nbytes)
        else:
            raise frames.damaged("a shared buffer that does not suit its block")

    def _passed_back(self, channel: int, number: int, nbytes: int) -> None:
        """The next block is in a buffer that this end has filled and lent."""
        view = self._sender_buffers.passed_back(number, nbytes)
        if message := self._expecting(channel, nbytes):
            if message.blocks[-1].on_device or nbytes != message.blocks[-1].size:
                raise frames.damaged("a shared buffer that does not suit its block")
            message.view = view
            self._advance(message, nbytes)

    def _copy_to_device(
        self, message: _Incoming, source: SharedBuffer | memory.Pinned, nbytes: int
    ) -> None:
        """Start copying a piece to the device. `source` is given back when that is done."""
        device, targets, at, block = (
            message.device,
            message.targets,
            message.filled,
            message.blocks[-1],
        )
        assert device is not None
        tensor = source.memory if isinstance(source, SharedBuffer) else source[0]
        copied = partial(self._copied, message, source)
        try:
            message.targets, done = self._receive_device.copy_out(
                device, block, targets, tensor, at, nbytes, copied, message.wait_until
            )
        except (MemoryError, RuntimeError, DeviceError) as error:
            if isinstance(source, SharedBuffer):
                self._receiver_buffers.release(source)
            self._refuse(message, error)
            return
        if not done:
            message.copies += 1
        elif isinstance(source, SharedBuffer):
            self._receiver_buffers.release(source)
        else:
            self._staging.put(source)
        self._advance(message, nbytes)

    def _copied(
        self, message: _Incoming, source: SharedBuffer | memory.Pinned, fault: DeviceError | None
    ) -> None:
        message.copies -= 1
        if fault is not None:
            message.error = fault
        if message.channel in self.held:
            self._release_held(message.channel)
        if isinstance(source, SharedBuffer):
            self._receiver_buffers.release(source, self._copy_done)
        else:
            self._staging.put(source)
            self._copy_done()

    def _advance(self, message: _Incoming, nbytes: int) -> None:
        """Count a piece, which may complete its block, and the message."""
        message.filled += nbytes
        if message.filled < message.blocks[-1].size:
            return
        block, view = message.blocks.pop(), message.view
        if view is None:
            message.buffers += message.targets
        else:
            message.buffers += memory.split(view, block.spans)
        message.filled, message.view, message.targets = 0, None, ()
        if not message.blocks:
            if message.order is not None:
                message.buffers = [message.buffers[index] for index in message.order]
            self._forget(message.channel)
            self._finish(message)

    def _forget(self, channel: int) -> None:
        if message := self._arriving.pop(channel, None):
            self.arriving_bytes -= message.nbytes

    def _refuse(self, message: _Incoming, error: Exception) -> None:
        message.error = copy_error(error, "receiver")
        self._forget(message.channel)
        self._finish(message)

    # Order

    def _tell(self, kind: int, channel: int, meta: bytes, coming: bool) -> None:
        if self.tells_beginnings:
            self.arrivals.append((kind, channel, meta, b"", coming))

    def _finish(self, message: _Incoming) -> None:
        """Deliver a message whose frames are all here, or hold it behind device copies."""
        if message.copies or message.channel in self.held:
            self.held.setdefault(message.channel, deque()).append(message)
            self._choose_way()
        else:
            self._arrive(message)

    def _release_held(self, channel: int) -> None:
        queue = self.held[channel]
        while queue and not queue[0].copies:
            self._arrive(queue.popleft())
        if not queue:
            del self.held[channel]
            self._choose_way()

    def _arrive(self, message: _Incoming) -> None:
        result, arrivals = message.error or message.buffers, self.arrivals
        if arrivals and arrivals[-1][4] is True and arrivals[-1][1] == message.channel:
            arrivals.pop()  # Nothing came between its beginning and its end.
        arrivals.append((message.kind, message.channel, message.meta, message.body, result))

    def close(self) -> None:
        self._arriving.clear()
        self.arriving_bytes = 0
        self.held.clear()
        self.arrivals.clear()
        self.message = self.arrivals.append  # The other way is a cycle.
        self._staged = None
