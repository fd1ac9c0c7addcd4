"""One authenticated connection, which carries messages both ways.

A `Link` owns a socket and joins the pieces that use it:

    send -> Outbox -> FrameWriter -> socket -> FrameReader -> Inbox -> Delivery -> Receiver

A small message with no parts takes a shorter way, past the `Outbox`, and if it is read alone, past
the `Inbox`. A link can end at any moment and from either side: by `close`, a socket
error, a damaged frame, or silence. The invariant: every ending goes through `_release`, which frees
everything, and the receiver hears of it once, after its last message.
"""

import asyncio
import logging
import select
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from aiotensor._buffers import packing
from aiotensor._buffers.memory import Staging
from aiotensor._codec import Part
from aiotensor._errors import PeerLost
from aiotensor._futures.spin import Spinner
from aiotensor._transport.address import Address
from aiotensor._transport.delivery import Delivery, Receiver
from aiotensor._transport.device_copies import ReceiveDevice
from aiotensor._transport.frames import HEADER, INLINE, MESSAGE
from aiotensor._transport.heartbeat import PeerMonitor, heartbeats
from aiotensor._transport.limits import Limits
from aiotensor._transport.outbound import Copy, SendContext
from aiotensor._transport.reader import FrameReader
from aiotensor._transport.receive import Inbox
from aiotensor._transport.send import Outbox, overloaded
from aiotensor._transport.sender_buffers import SenderBuffers
from aiotensor._transport.shared_memory import ReceiverBuffers
from aiotensor._transport.sockets import Socket
from aiotensor._transport.writer import FrameWriter

CONGESTED = 8 << 20
"""Unsent bytes, on disk too, past which `drain` waits. A choice: eight of the largest frames."""
PILED_UP = 1 << 20
"""Unsent bytes past which a link says so after each message. A choice: the largest DATA frame."""

_pack = HEADER.pack


def _shares_cores(sock: Socket) -> bool:
    """Whether the peer is on this host, and the helpers of a large copy would take its core."""
    if isinstance(sock, socket.socket) and 1 < packing.THREADS == packing.CORES:
        with suppress(OSError):
            return sock.family == socket.AF_UNIX or sock.getpeername()[0] == sock.getsockname()[0]
    return False


class Link:
    """Made by `listen` and `dial`. All methods belong to the loop's thread."""

    _piled_up: Callable[[], None] | None = None

    def __init__(
        self,
        sock: Socket,
        address: Address,
        limits: Limits,
        receive_device: ReceiveDevice,
        peer_pid: int = 0,
    ) -> None:
        self.address = address
        self.closed = False
        """Whether `send` refuses: the link is closing or lost."""
        self.placement = receive_device.placement
        """On these streams, the device tensors that arrive are safe to use and to free."""
        self._sock = sock
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._local = local = address.scheme == "unix"
        self._small = min(INLINE, limits.max_message_bytes)
        self._writer = writer = FrameWriter(sock, self._progress)
        self._sender_buffers = sender_buffers = SenderBuffers(writer, local, self._read_release)
        self._receiver_buffers = ReceiverBuffers(writer, local, receive_device)
        spinner = Spinner.of(self._loop)
        context = SendContext(writer, sender_buffers, self._receiver_buffers, Staging(), spinner)
        self._outbox = Outbox(
            limits, context, self._progress, self._send_failed, _shares_cores(sock)
        )
        self._inbox = Inbox(
            limits,
            sender_buffers,
            context.staging,
            self._receiver_buffers,
            receive_device,
            self._copy_done,
        )
        self.expect = spinner.expect
        """Hint that a reply is due soon, so that the loop polls briefly."""
        self.delivery = Delivery(self._inbox, writer, self.expect, self._mishandled)
        self._monitor = PeerMonitor(limits.heartbeat_timeout, peer_pid)
        self._reader = FrameReader(
            sock,
            self._inbox,
            self.delivery,
            writer,
            sender_buffers,
            self._monitor,
            self._small,
            self._hung_up,
            self._lose,
        )
        self._error: PeerLost | None = None
        self._ended = False
        self._deadline: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._drainers = asyncio.Lock()
        self._gone = asyncio.Event()

    def start(self, accept: "Callable[[Link], Receiver]", peer_timeout: float) -> None:
        try:
            heartbeats.add(self, min(peer_timeout, self._limits.heartbeat_timeout))
            self.delivery.receiver = accept(self)
        except BaseException:
            self._release()
            raise
        self._reader.watch()

    # Sending

    def send(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: bytes,
        parts: Sequence[Part] = (),
        copy: Copy = True,
    ) -> None:
        """Queue a message. What arrives is what its parts hold now.

        With `copy` they are captured. With False, large ones are borrowed until the message is out
        or withdrawn, and `send_failed` tells if one has changed. None promises that nobody else
        can reach them, so they are read as late as suits. A `Given` is True, but memory
        that nobody else holds need not be copied.

        Raises `PeerLost`, `Overloaded`, `CodecError` or `DeviceError`; then it won't arrive.
        """
        if self.closed:
            raise self._refusal()
        writer = self._writer
        if parts or len(body) > self._small or channel in self._outbox.channels:
            self._receiver_buffers.gather_releases()
            try:
                if self._outbox.send(kind, channel, meta, body, parts, copy) and writer.error:
                    raise self._refusal()
            finally:
                writer.soon()
            self._report_pile()
            return
        if writer.blocked:
            if writer.queued - writer.written > self._limits.max_queued_bytes:
                raise overloaded(writer.queued - writer.written, self._limits)
            self._report_pile()
        data = _pack(len(meta) + len(body), MESSAGE, kind, len(meta), channel) + meta + body
        if writer.burst_ends or writer.mailbox is None:
            writer.write(data)
        else:
            writer.post(data)
        if writer.error:
            raise self._refusal()

    def send_by_disk(
        self, kind: int, channel: int, meta: bytes, body: bytes, parts: Sequence[Part], spare: int
    ) -> None:
        """`send`, with the message kept on disk until it leaves: see `Spill.write`."""
        if self.closed:
            raise self._refusal()
        self._outbox.send_by_disk(kind, channel, meta, body, parts, spare)

    @property
    def spilled_bytes(self) -> int:
        return self._outbox.spill.nbytes

    def account(self, piled_up: Callable[[], None], most_arriving: int) -> None:
        """Have `send` call `piled_up`, which must send nothing, while much is unsent."""
        self._piled_up, self._inbox.most_arriving = piled_up, most_arriving
        self._outbox.lines_up = True

    def _report_pile(self) -> None:
        if self._piled_up is not None and self.unsent_bytes > PILED_UP:
            self._piled_up()

    def _refusal(self) -> PeerLost:
        self.closed = True  # After a failed write, so that a sender of many stops at the first.
        error = PeerLost(str(self._error or f"the link to {self.address} is closed"), False)
        error.__cause__ = (self._error and self._error.__cause__) or self._writer.error
        return error

    def withdraw(self, channel: int) -> bool:
        """Drop the channel's unsent parts, and end their borrowing. Returns whether it had any."""
        if channel not in self._outbox.channels or self._ended:
            return False
        self._loop.call_soon(self._progress)
        return self._outbox.withdraw(channel)

    def unsent(self, channel: int) -> bool:
        """Whether the channel has a message that can't have reached the peer."""
        return channel in self._outbox.channels

    @property
    def unsent_bytes(self) -> int:
        writer = self._writer
        return 0 if self._ended else self._outbox.nbytes + writer.queued - writer.written

    @property
    def unsent_channels(self) -> int:
        return len(self._outbox.channels)

    @property
    def arriving_bytes(self) -> int:
        """Of the messages that are half received."""
        return self._inbox.arriving_bytes

    @property
    def congested(self) -> bool:
        on_disk = self.spilled_bytes if self._outbox.channels else 0  # An error may hold a file.
        return self.unsent_bytes + on_disk > CONGESTED

    async def flushed(self, channel: int) -> None:
        """Wait until the channel's parts are no longer borrowed."""
        await self._until(lambda: not self.unsent(channel))

    async def drain(self) -> None:
        """Wait until the link is not congested, or is lost.

        Waiters wake one by one, since each is about to send and may congest it again.
        """
        async with self._drainers:
            await self._until(lambda: not self.congested)

    def push(self, patience: float) -> int:
        """Hold the loop until the socket has room, or for `patience` seconds. Then fill it.

        Gives the bytes that it took: none if it is still full, or the rest waits for a device.
        """
        writer, before = self._writer, self._writer.written
        if writer.blocked:
            room = select.poll()
            room.register(self._sock.fileno(), select.POLLOUT)
            room.poll(1000 * patience)
        writer.flush()
        self._outbox.pump()
        return writer.written - before

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._ended or condition()):
            self._changed.clear()
            await self._changed.wait()

    def _send_failed(self, kind: int, channel: int, error: Exception) -> None:
        if not self._ended:
            self.delivery.receiver.send_failed(kind, channel, error)

    def _progress(self) -> None:
        """Bytes have left, or the socket has room: send more, and finish closing if that is due."""
        if self._ended:
            return
        writer = self._writer
        self._outbox.pump()
        writer.soon()
        self._changed.set()
        if not self._outbox.channels:
            self.expect()
        if writer.error:
            # Replies may still wait in the socket: the reader ends the link after the last.
            self.closed = True
            self._shutdown(socket.SHUT_WR)
        elif self.closed and not self._outbox.channels and writer.written >= writer.queued:
            if self._local:
                self._lose("it was closed at this end")
            else:
                # Closing a TCP socket with unread data would discard what it has yet to send.
                writer.close()
                self._shutdown(socket.SHUT_WR)

    def _shutdown(self, how: int) -> None:
        with suppress(OSError):
            self._sock.shutdown(how)

    # Receiving

    def _read_release(self) -> bool:
        return self._reader.read_release()

    def _copy_done(self) -> None:
        """A copy to a device is done, which may complete messages, or the link's end."""
        if self._inbox.arrivals:
            self.delivery.hand_over(last=self._error is not None)
        if self._error and not self._inbox.held:
            self._lose("")

    def _mishandled(self, error: BaseException) -> None:
        self._writer.flush()  # The earlier messages' answers, and that of a handler which exits.
        self._lose(f"a message could not be handled: {error!r}", error)
        if not isinstance(error, Exception):
            raise error
        logging.getLogger("aiotensor").debug("dropped %s", self.address, exc_info=error)

    # Heartbeats

    @property
    def framed(self) -> int:
        return self._writer.queued

    def beat(self, elapsed: float) -> None:
        if self._loop.is_closed():
            self._release()
            return
        self._writer.beat()
        if self._monitor.is_missing(elapsed):
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._check_silence)

    def _check_silence(self) -> None:
        """The silence may be our own: a blocked loop reads nothing."""
        if self._monitor.overdue and not self._error:
            self._reader.read()
        if self._monitor.overdue and not self._error:
            self._lose(
                f"it has been silent for {self._limits.heartbeat_timeout:g} s "
                "(Limits.heartbeat_timeout): it is stopped or cut off",
                TimeoutError("no heartbeat"),
            )

    def disown(self) -> None:
        self.closed = self._ended = True
        self._reader.disown()
        self._error = PeerLost(f"the link to {self.address} belongs to the parent process")
        self._gone = asyncio.Event()
        self._gone.set()
        self._receiver_buffers.disown()

    # Ending

    def close(self) -> None:
        """Send what is queued, then end the link; after `Limits.close_timeout`, abort it."""
        if not self.closed:
            self.closed = True
            self._deadline = self._loop.call_later(
                self._limits.close_timeout, self.abort, "closing it took too long"
            )
            self._writer.flush()
            self._progress()

    def abort(self, reason: str = "it was aborted at this end") -> None:
        """End the link now. What is unsent is lost."""
        self._lose(reason)

    async def wait_closed(self) -> None:
        await self._gone.wait()

    def _hung_up(self, cause: OSError | None) -> None:
        """The peer is gone. Messages still being copied to a device are delivered first."""
        if self._deadline is not None and cause is None:
            self._set_error("it was closed at this end", None)
        cause = cause or ConnectionResetError("the connection reached its end")
        cut = " in the middle of a frame" if self._reader.parser.mid_frame else ""
        self._set_error(f"the peer closed it{cut}, or died ({cause})", cause)
        self._reader.stop()
        self._copy_done()

    def _set_error(self, reason: str, cause: BaseException | None) -> None:
        """Record why the link ends. The first reason stands."""
        self.closed = True
        if self._error is None:
            self._error = PeerLost(f"the link to {self.address} is lost: {reason}")
            self._error.__cause__ = cause

    def _lose(self, reason: str, cause: BaseException | None = None) -> None:
        """End the link now, and tell the receiver on the loop's next turn."""
        if self._ended:
            return
        self._set_error(reason, cause)
        if self._loop.is_closed():
            self._release()
            return
        self._release()
        if self._deadline is not None:
            self._deadline.cancel()
        self._changed.set()
        self._loop.call_soon(self._report_loss)

    def _release(self) -> None:
        self.closed = self._ended = True
        self._reader.stop()
        heartbeats.remove(self)
        self._writer.close()
        self._sock.close()
        self._reader.parser.window = None
        for part in self._sender_buffers, self._outbox, self._inbox, self._receiver_buffers:
            part.close()

    def _report_loss(self) -> None:
        assert self._error is not None
        self._gone.set()
        self._piled_up = None  # What it holds need not wait for the cycle collector.
        self.delivery.close().link_lost(self._error)
