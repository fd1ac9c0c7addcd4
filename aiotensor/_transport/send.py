"""Messages with parts on their way out: in order within a channel, in turns between channels.

A large message takes long to send, and must not hold up the others. So each is a generator of
steps, which yields when it needs a *turn* at the socket or must wait for a copy. A turn is one DATA
frame, given once the socket has taken the one before, so little can queue ahead of a small message.

Messages that take turns all end late, and the receiver holds them all half received. So beyond a
few of like length, a callee's wait in that length's *line*. A request can't: its first frame keeps
its place in program order.

The invariant: a message arrives whole or not at all. One that fails or is withdrawn after its first
frame is followed by DROP, and the link lives on.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import monotonic
from traceback import clear_frames
from typing import Any, NoReturn

from aiotensor._buffers import packing
from aiotensor._codec import Part
from aiotensor._errors import CodecError, DeviceError, Overloaded
from aiotensor._transport import frames
from aiotensor._transport.device_copies import copy_error
from aiotensor._transport.limits import Limits
from aiotensor._transport.outbound import Copy, Outbound, SendContext, Steps, sizes_of
from aiotensor._transport.send_blocks import at_once, capture, frames_of
from aiotensor._transport.spill import Spill, Spilled
from aiotensor._transport.writer import counters

SLICE = 500e-6
"""Seconds of sending or receiving after which the loop's other work runs. A choice: well under
the millisecond that is the step of uvloop's timers."""
_FEW = 4
"""Messages that take turns while others of like length are in line. Any few would do."""
_QUICK, _PATIENCE = 3e9, 500e-6
"""Bytes a second from which a socket is fed in place of a copy, and the seconds by which it may
fall behind. Choices: half of what loopback takes, and the time of a few DATA frames."""
_FAILURES = MemoryError, RuntimeError, CodecError, DeviceError, asyncio.CancelledError
"""What fails one message, and leaves the link alive."""


@dataclass(slots=True, eq=False)
class _Outgoing:
    kind: int
    channel: int
    opening: bytes
    """The first frame, which is the only one if there are no blocks."""
    blocks: Sequence[Outbound | Spilled]
    nbytes: int
    line: "_Line"
    steps: Steps | None = None
    """Set while this is the message that its channel is sending."""


class _Line(deque[_Outgoing]):
    """Messages within a factor of four in length, that have yet to begin."""

    turning = 0
    """Those that have begun, and wait for a turn. At least `_FEW`, unless the line is empty."""


class Outbox:
    """One link's unsent messages, in a queue for each channel."""

    def __init__(
        self,
        limits: Limits,
        context: SendContext,
        progress: Callable[[], None],
        failed: Callable[[int, int, Exception], None],
        shares_cores: bool,
    ) -> None:
        """`shares_cores` says that the threads of a large copy would take the peer's core."""
        self._shares_cores = shares_cores
        self.channels: dict[int, deque[_Outgoing]] = {}
        self.nbytes = 0
        """Of memory."""
        self.spill = Spill(context.writer)
        self.lines_up = False
        self._lines: defaultdict[int, _Line] = defaultdict(_Line)
        self._limits = limits
        self._context = context
        self._writer = context.writer
        self._progress = progress
        self._failed = failed
        self._loop = asyncio.get_running_loop()
        self._turns: deque[_Outgoing] = deque()
        self._next_turn_at = 0
        """The next turn comes once the socket has taken this many bytes in all."""
        self._due = False

    def send(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: bytes,
        parts: Sequence[Part],
        copy: Copy,
    ) -> bool:
        """Returns whether the whole message went to the socket in one write."""
        nbytes = self._measure(body, parts)
        if self.nbytes or self._writer.blocked:
            queued = self.nbytes + self._writer.queued - self._writer.written
            if queued + nbytes > self._limits.max_queued_bytes:
                raise overloaded(queued, self._limits)
        first = channel not in self.channels
        blocks: list[Outbound] = []
        rest = b"" if first else None  # What follows `opening`, if it can all leave now.
        if not parts:
            length = len(meta) + len(body)
            opening = frames.HEADER.pack(length, frames.MESSAGE, kind, len(meta), channel)
            opening += meta + body
        elif nbytes - len(body) <= frames.INLINE and all(map(_is_on_host, parts)):
            views = [packing.elements_of(part.tensor) for part in parts]
            opening = frames.whole(kind, channel, meta, body, views)
        elif first and self._is_one_turn(parts, nbytes - len(body)):
            self._write_through(frames_of(kind, channel, meta, body, parts), nbytes - len(body))
            return True
        else:
            sizes = sizes_of(parts)
            try:
                capture(blocks, sizes, parts, copy, self._context)
                if first and len(blocks) == 1 and (place := blocks[0].place()):
                    opening = frames.shared(kind, channel, meta, body, sizes, place)
                else:
                    opening = frames.begin(kind, channel, meta, body, sizes)
                    rest = at_once(blocks, channel) if first else None
            except BaseException as error:
                for outgoing in blocks:
                    outgoing.defer()
                    outgoing.discard()
                _raise_copy_error(error)
        if rest is not None:
            self._writer.write_message(opening + rest)
            return True
        for outgoing in blocks:
            outgoing.defer()
        held = nbytes + len(meta) + frames.OVERHEAD
        message = _Outgoing(kind, channel, opening, blocks, held, self._line_for(nbytes))
        queue = self.channels.setdefault(channel, deque())
        try:
            self._enqueue(queue, message)
            if eager := [outgoing for outgoing in blocks if outgoing.borrows()]:
                if self._shares_cores:
                    self._feed(message)
                if queue and queue[-1] is message:
                    for outgoing in eager:
                        outgoing.stop_borrowing(self._push)
                    self._writer.detach()
        except BaseException as error:
            if queue and queue[-1] is message:
                self._drop(queue.pop())
                if not queue:
                    del self.channels[channel]
            _raise_copy_error(error)
        return False

    def _is_one_turn(self, parts: Sequence[Part], nbytes: int) -> bool:
        """Whether the socket is the parts' only way, and will most likely take them all now."""
        if nbytes > frames.CHUNK or self._context.sender_buffers.shares:
            return False
        return not (self._writer.blocked or self._turns) and all(map(_is_on_host, parts))

    def _write_through(self, each: Iterable[tuple[bytes, bytes | memoryview]], nbytes: int) -> None:
        try:
            self._writer.write_views(*chain.from_iterable(each))
        except (MemoryError, RuntimeError) as error:
            _raise_copy_error(error)
        finally:
            self._writer.detach()
        counters["socket_bytes"] += nbytes

    def _feed(self, message: _Outgoing) -> None:
        """Hold the loop to send a message, for as long as that is nearly as quick as copying it."""
        writer, turns, until = self._writer, self._turns, monotonic() + _PATIENCE
        while len(turns) == 1 and turns[0] is message and not writer.error:
            before = writer.written
            self._push()
            until += (writer.written - before) / _QUICK
            if (now := monotonic()) > until:
                return
            until = min(until, now + _PATIENCE)

    def send_by_disk(
        self, kind: int, channel: int, meta: bytes, body: bytes, parts: Sequence[Part], spare: int
    ) -> None:
        nbytes = self._measure(body, parts)
        try:
            spilled = self.spill.write(kind, channel, meta, body, parts, spare)
        except (MemoryError, RuntimeError) as error:
            _raise_copy_error(error)
        message = _Outgoing(kind, channel, b"", [spilled], frames.OVERHEAD, self._line_for(nbytes))
        self._enqueue(self.channels.setdefault(channel, deque()), message)

    def _line_for(self, nbytes: int) -> _Line:
        return self._lines[nbytes.bit_length() // 2]

    def _joins_line(self, message: _Outgoing) -> bool:
        """For the first of its channel, before it begins."""
        line = message.line
        if joins := self.lines_up and bool(message.blocks) and (bool(line) or line.turning >= _FEW):
            line.append(message)
        return joins

    def _enqueue(self, queue: deque[_Outgoing], message: _Outgoing) -> None:
        queue.append(message)
        self.nbytes += message.nbytes
        if len(queue) == 1 and not self._joins_line(message):
            self._advance(message)
            self.pump()

    def _measure(self, body: bytes, parts: Sequence[Part]) -> int:
        """A message's size. Raises `CodecError` if it is over a limit."""
        if len(body) > frames.INLINE:
            raise CodecError(f"a body of {len(body):,} bytes is over {frames.INLINE:,}")
        if len(parts) > frames.MAX_PARTS:
            raise CodecError(f"one message can hold {frames.MAX_PARTS:,} tensors: split it")
        nbytes = len(body)
        for part in parts:
            nbytes += part.nbytes
        if nbytes > self._limits.max_message_bytes:
            raise CodecError(
                f"a message of {nbytes:,} bytes is over the sender's "
                f"Limits.max_message_bytes of {self._limits.max_message_bytes:,}"
            )
        return nbytes

    def pump(self) -> None:
        """Give turns while the socket takes them."""
        writer, until = self._writer, monotonic() + SLICE
        while self._turns and writer.written >= self._next_turn_at and not writer.error:
            if monotonic() > until:
                if not self._due:
                    self._due = True
                    self._loop.call_soon(self._continue)
                return
            line = (message := self._turns.popleft()).line
            line.turning -= 1
            if message.steps is not None:
                self._advance(message)
            while line and line.turning < _FEW:
                if (message := line.popleft()).blocks:  # Otherwise it has been dropped.
                    self._advance(message)
            if writer.blocked:
                self._next_turn_at = writer.queued

    def _push(self) -> None:
        self._writer.flush()
        self.pump()

    def _continue(self) -> None:
        self._due = False
        self._progress()

    def _steps(self, message: _Outgoing) -> Steps:
        self._writer.gather(message.opening)
        for block in message.blocks:
            yield from block.steps(message.channel)

    def _advance(self, message: _Outgoing, awaited: asyncio.Future[Any] | None = None) -> None:
        """Run the channel until it has to wait."""
        queue = self.channels[message.channel]
        while True:
            message.steps = message.steps or self._steps(message)
            try:
                if awaited is not None:
                    awaited.result()
                awaited = next(message.steps)
            except StopIteration:
                self._writer.write(b"")
                if self._writer.error:
                    message.steps = None
                    return  # It stays listed as unsent.
                self.nbytes -= message.nbytes
            except _FAILURES as error:
                clear_frames(error.__traceback__)  # They hold the parts.
                self._drop(message)
                cause = copy_error(error, "sender")
                self._loop.call_soon(self._failed, message.kind, message.channel, cause)
            else:
                if awaited is None:
                    self._turns.append(message)
                    message.line.turning += 1
                    return
                if not awaited.done():
                    awaited.add_done_callback(partial(self._resume, message))
                    return
                continue
            message.steps = awaited = None
            queue.popleft()
            if not queue:
                del self.channels[message.channel]
                return
            if self._joins_line(message := queue[0]):
                return

    def _resume(self, message: _Outgoing, awaited: asyncio.Future[Any]) -> None:
        if message.steps is not None:
            self._advance(message, awaited)
            self._progress()

    def _drop(self, message: _Outgoing) -> None:
        self.nbytes -= message.nbytes
        if message.steps is not None:
            message.steps = None
            self._writer.detach()
            self._writer.signal(frames.frame(frames.DROP, message.channel))
        for block in message.blocks:
            block.discard()
        message.blocks, message.opening = (), b""

    def withdraw(self, channel: int) -> bool:
        """Drop a channel's messages. Those of one frame count as sent, so they go now."""
        for message in (queue := self.channels.pop(channel, deque())):
            if message.blocks:
                self._drop(message)
            else:
                self.nbytes -= message.nbytes
                self._writer.write(message.opening)
        for line in self._lines.values():
            if len(line) > 2 * len(self.channels):
                live = [message for message in line if message.blocks]
                line.clear()
                line += live
        return bool(queue)

    def close(self) -> None:
        """Drop every message. `channels` keeps its keys, to tell which were cut short."""
        self._turns.clear()
        while self._lines:
            self._lines.popitem()[1].clear()
        for queue in self.channels.values():
            while queue:
                message = queue.pop()
                message.steps = None
                self._drop(message)


def _raise_copy_error(error: BaseException) -> NoReturn:
    if isinstance(error, MemoryError | RuntimeError):
        raise copy_error(error, "sender") from error
    raise error


def _is_on_host(part: Part) -> bool:
    return part.device is None


def overloaded(queued: int, limits: Limits) -> Overloaded:
    return Overloaded(
        f"{queued:,} bytes are waiting for the peer to read them, and "
        f"Limits.max_queued_bytes is {limits.max_queued_bytes:,}"
    )
