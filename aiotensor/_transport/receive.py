"""Putting messages together from frames, and keeping each channel's in order."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch

from aiotensor._buffers import memory
from aiotensor._errors import CodecError, DeviceError, Overloaded
from aiotensor._transport import frames
from aiotensor._transport.device_copies import ReceiveDevice, explain
from aiotensor._transport.frames import BEGIN, DENY, DROP, GRANT, RELEASE, RETURN, SLOT, WANT
from aiotensor._transport.limits import Limits
from aiotensor._transport.shared_memory import ReceiverBuffers, SenderBuffers, Slot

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
    blocks: list[frames.Block]
    """Those not yet wholly here, the next one last."""
    nbytes: int = 0
    device: int | None = None
    filled: int = 0
    """Of the next block, which is gathered in `view` on the host or `targets` on a device."""
    view: memoryview | None = None
    targets: Sequence[torch.Tensor] = ()
    copies: int = 0
    """Device copies that are still running."""
    error: Exception | None = None


class Inbox:
    """The parser's sink. Whole messages collect in `arrivals`."""

    tells_beginnings = False

    def __init__(
        self,
        limits: Limits,
        slots: SenderBuffers,
        staging: memory.Staging,
        grants: ReceiverBuffers,
        landing: ReceiveDevice,
        landed: Callable[[], None],
    ) -> None:
        self.arrivals: deque[Arrival] = deque()
        self.held: dict[int, deque[_Incoming]] = {}
        """By channel: a message whose device copies are running, and those that came after it."""
        self._limits = limits
        self._slots = slots
        self._staging = staging
        self._grants = grants
        self._landing = landing
        self._landed = landed
        self._arriving: dict[int, _Incoming] = {}
        self._arriving_bytes = 0
        self._staged: memory.Pinned | None = None

    def message(self, kind: int, channel: int, meta: bytes, body: bytes) -> None:
        if self.held or len(body) > self._limits.max_message_bytes:
            error = self._too_large(len(body))
            self._finish(_Incoming(kind, channel, meta, body, [], [], error=error))
        else:
            self.arrivals.append((kind, channel, meta, body, ()))

    def frame(self, type_: int, kind: int, channel: int, meta: bytes, payload: bytes) -> None:
        if type_ == frames.WHOLE:
            body, parts = frames.read_whole(payload)
            error = self._too_large(len(body) + sum(map(len, parts)))
            self._finish(_Incoming(kind, channel, meta, body, list(parts), [], error=error))
        elif type_ == BEGIN:
            self._begin(kind, channel, meta, payload)
        elif type_ == SLOT:
            if len(payload) != frames.PIECE.size:
                raise frames.damaged("a slot's number is cut short")
            self._slot(channel, *frames.PIECE.unpack(payload))
        elif type_ == RELEASE:
            self._slots.released(channel, retired=bool(kind))
        elif type_ == DROP:
            if channel in self._arriving:
                self._forget(channel)
                self._tell(kind, channel, b"", False)
        elif type_ == WANT:
            self._grants.wanted((bool(kind), channel))
        elif type_ == GRANT:
            number = int.from_bytes(payload[:8], "little")
            self._slots.granted(number, (bool(kind), channel), payload[8:])
        elif type_ == DENY:
            self._slots.denied((bool(kind), channel), any(payload))
        elif type_ == RETURN:
            self._grants.returned(channel)

    def _too_large(self, nbytes: int) -> CodecError | None:
        if nbytes <= (limit := self._limits.max_message_bytes):
            return None
        return CodecError(
            f"a message of {nbytes:,} bytes is over the receiver's "
            f"Limits.max_message_bytes of {limit:,}"
        )

    def _begin(self, kind: int, channel: int, meta: bytes, payload: bytes) -> None:
        if channel in self._arriving:
            raise frames.damaged("a message began inside another of its channel")
        body, sizes = frames.read_table(payload)
        message = _Incoming(kind, channel, meta, bytes(body), [], frames.plan(sizes)[::-1])
        nbytes = len(body) + sum(sizes) % frames.ON_DEVICE
        laid_out, on_device = 0, False
        for block in message.blocks:
            laid_out += block.size
            on_device |= block.on_device
        message.error = self._too_large(laid_out if laid_out >= frames.ON_DEVICE else nbytes)
        # A message costs memory from its first frame, whatever it declares.
        message.nbytes = laid_out + frames.OVERHEAD * len(sizes) + len(meta) + len(body)
        total, limit = self._arriving_bytes + message.nbytes, self._limits.max_queued_bytes
        if not message.error and self._arriving and total > limit:
            message.error = Overloaded(
                f"{total:,} bytes on their way are over the receiver's "
                f"Limits.max_queued_bytes of {limit:,}"
            )
        if message.error:
            self._finish(message)
            return
        if on_device:
            message.device = self._landing.device()
        self._arriving[channel] = message
        self._arriving_bytes = total
        self._tell(kind, channel, meta, True)

    # Pieces. Those of a refused or dropped message are passed over.

    def _expecting(self, channel: int, nbytes: int) -> _Incoming | None:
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
                self._land(message, staged, nbytes)

    def _slot(self, channel: int, number: int, nbytes: int) -> None:
        slot = self._grants.claim(number, nbytes)
        message = self._expecting(channel, nbytes)
        if message is None:
            self._grants.release(slot)
            return
        block = message.blocks[-1]
        if slot.shape[0] and block.on_device and message.device is not None:
            self._land(message, slot, nbytes)
        elif not slot.shape[0] and not block.on_device and nbytes == block.size:
            message.view = self._grants.lease(slot, nbytes)
            self._advance(message, nbytes)
        else:
            raise frames.damaged("a slot that does not suit its block")

    def _land(self, message: _Incoming, source: Slot | memory.Pinned, nbytes: int) -> None:
        assert message.device is not None
        tensor = source.memory if isinstance(source, Slot) else source[0]
        block, copied = message.blocks[-1], partial(self._copied, message, source)
        try:
            message.targets = self._landing.copy_out(
                message.device, block, message.targets, tensor, message.filled, nbytes, copied
            )
        except (MemoryError, RuntimeError, DeviceError) as error:
            if isinstance(source, Slot):
                self._grants.release(source)
            self._refuse(message, error)
            return
        message.copies += 1
        self._advance(message, nbytes)

    def _copied(
        self, message: _Incoming, source: Slot | memory.Pinned, fault: DeviceError | None
    ) -> None:
        message.copies -= 1
        if fault is not None:
            message.error = fault
        if message.channel in self.held:
            self._pass_on(message.channel)
        if isinstance(source, Slot):
            self._grants.release(source, self._landed)
        else:
            self._staging.put(source)
            self._landed()

    def _advance(self, message: _Incoming, nbytes: int) -> None:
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
            self._forget(message.channel)
            self._finish(message)

    def _forget(self, channel: int) -> None:
        if message := self._arriving.pop(channel, None):
            self._arriving_bytes -= message.nbytes

    def _refuse(self, message: _Incoming, error: Exception) -> None:
        message.error = explain(error, "receiver")
        self._forget(message.channel)
        self._finish(message)

    # Order

    def _tell(self, kind: int, channel: int, meta: bytes, coming: bool) -> None:
        if self.tells_beginnings:
            self.arrivals.append((kind, channel, meta, b"", coming))

    def _finish(self, message: _Incoming) -> None:
        if message.copies or message.channel in self.held:
            self.held.setdefault(message.channel, deque()).append(message)
        else:
            self._arrive(message)

    def _pass_on(self, channel: int) -> None:
        queue = self.held[channel]
        while queue and not queue[0].copies:
            self._arrive(queue.popleft())
        if not queue:
            del self.held[channel]

    def _arrive(self, message: _Incoming) -> None:
        outcome, arrivals = message.error or message.buffers, self.arrivals
        if arrivals and arrivals[-1][4] is True and arrivals[-1][1] == message.channel:
            arrivals.pop()  # Nothing came between its beginning and its end.
        arrivals.append((message.kind, message.channel, message.meta, message.body, outcome))

    def close(self) -> None:
        self._arriving.clear()
        self.held.clear()
        self.arrivals.clear()
        self._staged = None
