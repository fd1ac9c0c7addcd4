"""One authenticated connection, which carries messages both ways."""

import asyncio
import logging
import socket
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Protocol

from aiotensor._buffers.memory import Staging
from aiotensor._codec import Part
from aiotensor._errors import PeerLost
from aiotensor._futures.spin import Spinner
from aiotensor._state import default_modes
from aiotensor._transport.address import Address
from aiotensor._transport.device_copies import ReceiveDevice
from aiotensor._transport.frames import HEADER, INLINE, MESSAGE, RELEASE, Parser
from aiotensor._transport.heartbeat import Pulse, heart
from aiotensor._transport.limits import Limits
from aiotensor._transport.receive import Buffer, Inbox
from aiotensor._transport.send import SLICE, Outbox, overloaded
from aiotensor._transport.send_blocks import Ways
from aiotensor._transport.shared_memory import ReceiverBuffers, SenderBuffers
from aiotensor._transport.sockets import Socket, TlsSocket
from aiotensor._transport.writer import Wire

READ = INLINE + 4096
CONGESTED = 8 << 20

_pack = HEADER.pack


class Receiver(Protocol):
    """The floor above. A link never calls it from inside one of its own public methods.

    Messages and refusals are handed over in torch's default modes.
    """

    def message_received(
        self, kind: int, channel: int, meta: bytes, body: bytes, buffers: Sequence[Buffer]
    ) -> None:
        """`buffers` are the parts: private, complete, and the receiver's to keep."""

    def message_refused(self, kind: int, channel: int, error: Exception) -> None:
        """An incoming message was dropped. The link lives."""

    def send_failed(self, kind: int, channel: int, error: Exception) -> None:
        """An outgoing message failed after `send` returned, and won't arrive. The link lives."""

    def link_lost(self, error: PeerLost) -> None:
        """Called once, last, whoever ended the link."""


class Link:
    """Made by `listen` and `dial`. All methods belong to the loop's thread."""

    _receiver: Receiver

    def __init__(
        self,
        sock: Socket,
        address: Address,
        limits: Limits,
        landing: ReceiveDevice,
        peer_pid: int = 0,
    ) -> None:
        self.address = address
        self.closed = False
        """Whether `send` refuses: the link is closing or lost."""
        self.placement = landing.placement
        """On these streams, the device tensors that arrive are safe to use and to free."""
        self._sock = sock
        self._fd = sock.fileno()
        self._limits = limits
        self._loop = asyncio.get_running_loop()
        self._local = local = address.scheme == "unix"
        self._small = min(INLINE, limits.max_message_bytes)
        self._wire = wire = Wire(sock, self._progress)
        self._slots = slots = SenderBuffers(wire, local, self._read_release)
        self._grants = ReceiverBuffers(wire, local, landing)
        self._spinner = Spinner.of(self._loop)
        ways = Ways(wire, slots, Staging(), self._spinner)
        self._outbox = Outbox(limits, ways, self._progress, self._send_failed)
        self._inbox = Inbox(limits, slots, ways.staging, self._grants, landing, self._landed)
        self._parser = Parser(self._inbox)
        self.expect = self._spinner.expect
        """Hint that a reply is due soon, so that the loop polls briefly."""
        self._pulse = Pulse(limits.heartbeat_timeout, peer_pid)
        self._error: PeerLost | None = None
        self._ended = False
        self._deadline: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._gone = asyncio.Event()

    def start(self, accept: "Callable[[Link], Receiver]", peer_timeout: float) -> None:
        try:
            heart.add(self, min(peer_timeout, self._limits.heartbeat_timeout))
            self._receiver = accept(self)
        except BaseException:
            self._release()
            raise
        self._watch()

    def _watch(self) -> None:
        """On a socket error uvloop calls a reader once and drops it, though more may be unread."""
        if self._error is None:
            reader = partial(self._read)
            self._reader = weakref.ref(reader, self._reader_dropped)
            self._loop.remove_reader(self._fd)
            self._loop.add_reader(self._fd, reader)

    def _reader_dropped(self, _: object) -> None:
        if self._error is None and not self._loop.is_closed():
            self._loop.call_soon(self._watch)

    # Sending

    def send(
        self,
        kind: int,
        channel: int,
        meta: bytes,
        body: bytes,
        parts: Sequence[Part] = (),
        copy: bool | None = True,
    ) -> None:
        """Queue a message. What arrives is what its parts hold now.

        With `copy` they are captured. With False, large ones are borrowed until the message is out
        or withdrawn, and `send_failed` tells if one has changed. None promises that nobody else
        can reach them, so they are read as late as suits.

        Raises `PeerLost`, `Overloaded`, `CodecError` or `DeviceError`; then it won't arrive.
        """
        if self.closed:
            raise self._refusal()
        wire = self._wire
        if parts or len(body) > self._small or channel in self._outbox.channels:
            self._grants.gather_releases()
            try:
                if self._outbox.send(kind, channel, meta, body, parts, copy) and wire.error:
                    raise self._refusal()
            finally:
                wire.soon()
            return
        if wire.blocked and wire.queued - wire.written > self._limits.max_queued_bytes:
            raise overloaded(wire.queued - wire.written, self._limits)
        wire.write(_pack(len(meta) + len(body), MESSAGE, kind, len(meta), channel) + meta + body)
        if wire.error:
            raise self._refusal()

    def _refusal(self) -> PeerLost:
        error = PeerLost(str(self._error or f"the link to {self.address} is closed"), False)
        error.__cause__ = (self._error and self._error.__cause__) or self._wire.error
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
    def congested(self) -> bool:
        return self._outbox.nbytes + self._wire.queued - self._wire.written > CONGESTED

    async def flushed(self, channel: int) -> None:
        """Wait until the channel's parts are no longer borrowed."""
        await self._until(lambda: not self.unsent(channel))

    async def drain(self) -> None:
        """Wait until the link is not congested, or is lost."""
        await self._until(lambda: not self.congested)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (self._ended or condition()):
            self._changed.clear()
            await self._changed.wait()

    def _send_failed(self, kind: int, channel: int, error: Exception) -> None:
        if not self._ended:
            self._receiver.send_failed(kind, channel, error)

    def _progress(self) -> None:
        """Something has left, or room has come."""
        if self._ended:
            return
        wire = self._wire
        self._outbox.pump()
        wire.soon()
        self._changed.set()
        if not self._outbox.channels:
            self.expect()
        if wire.error:
            # Replies may still wait in the socket: the reader ends the link after the last.
            self.closed = True
            self._shutdown(socket.SHUT_WR)
        elif self.closed and not self._outbox.channels and wire.written >= wire.queued:
            if self._local:
                self._lose("it was closed at this end")
            else:
                # Closing a TCP socket with unread data would discard what it has yet to send.
                wire.close()
                self._shutdown(socket.SHUT_WR)

    def _shutdown(self, how: int) -> None:
        with suppress(OSError):
            self._sock.shutdown(how)

    # Receiving

    def tell_beginnings(
        self, begun: Callable[[int, int, bytes], None], dropped: Callable[[int], None]
    ) -> None:
        """Call `begun(kind, channel, meta)` for a message that later ones may overtake.

        That message is then received or refused, or else `dropped(channel)` is called.
        """
        self._begun, self._dropped = begun, dropped
        self._inbox.tells_beginnings = True

    def _read(self) -> None:
        parser, sock = self._parser, self._sock
        until = 0.0
        try:
            while not self._ended:
                if parser.window is not None:
                    if nbytes := sock.recv_into(parser.window):
                        parser.filled(nbytes)
                else:
                    data = (
                        self._slots.receive(sock, READ) if self._slots.awaited else sock.recv(READ)
                    )
                    if nbytes := len(data):
                        parser.feed(data)
                if not nbytes:
                    self._hung_up(self._wire.error)
                    return
                self._pulse.heard = True
                if self._inbox.arrivals or nbytes < 1024:
                    break
                if monotonic() > (until := until or monotonic() + SLICE):
                    break
            if type(sock) is TlsSocket and sock.pending():
                self._loop.call_soon(self._read)
        except BlockingIOError:
            pass
        except OSError as error:
            self._hung_up(error)
            return
        except Exception as error:
            self._lose(str(error), error)
            return
        if self._inbox.arrivals:
            self._spinner.heard()
            self._hand_over()
        elif self._inbox.held:
            self._spinner.heard()

    def _read_release(self) -> bool:
        """Take the socket's next frame if it is a RELEASE. That is safe inside `send`."""
        sock = self._sock
        assert isinstance(sock, socket.socket)
        if not self._parser.mid_frame:
            with suppress(OSError):
                head = sock.recv(HEADER.size, socket.MSG_PEEK)
                if len(head) == HEADER.size and HEADER.unpack(head)[:4] == (0, RELEASE, 0, 0):
                    self._parser.feed(sock.recv(HEADER.size))
                    return True
        return False

    def _landed(self) -> None:
        if self._inbox.arrivals:
            self._hand_over()
        if self._error and not self._inbox.held:
            self._lose("")

    def _hand_over(self) -> None:
        self._wire.burst_ends = 0.0
        try:
            with default_modes():
                self._deliver()
        except BaseException as error:
            self._lose(f"a message could not be handled: {error!r}", error)
            if not isinstance(error, Exception):
                raise
            logging.getLogger("aiotensor").debug("dropped %s", self.address, exc_info=True)
        self.expect()

    def _deliver(self) -> None:
        arrivals, receiver = self._inbox.arrivals, self._receiver
        while arrivals:
            kind, channel, meta, body, buffers = arrivals.popleft()
            if isinstance(buffers, Exception):
                receiver.message_refused(kind, channel, buffers)
            elif buffers is True:
                self._begun(kind, channel, meta)
            elif buffers is False:
                self._dropped(channel)
            else:
                receiver.message_received(kind, channel, meta, body, buffers)

    # Heartbeats

    @property
    def framed(self) -> int:
        return self._wire.queued

    def beat(self, elapsed: float) -> None:
        if self._loop.is_closed():
            self._release()
            return
        self._wire.beat()
        if self._pulse.is_missing(elapsed):
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._check_pulse)

    def _check_pulse(self) -> None:
        """The silence may be our own: a held loop reads nothing."""
        if self._pulse.overdue and not self._error:
            self._read()
        if self._pulse.overdue and not self._error:
            self._lose(
                f"it has been silent for {self._limits.heartbeat_timeout:g} s "
                "(Limits.heartbeat_timeout): it is stopped or cut off",
                TimeoutError("no heartbeat"),
            )

    def disown(self) -> None:
        self.closed = self._ended = True
        self._error = PeerLost(f"the link to {self.address} belongs to the parent process")
        self._gone = asyncio.Event()
        self._gone.set()
        self._grants.disown()

    # Ending

    def close(self) -> None:
        """Send what is queued, then end the link; after `Limits.close_timeout`, abort it."""
        if not self.closed:
            self.closed = True
            self._deadline = self._loop.call_later(
                self._limits.close_timeout, self.abort, "closing it took too long"
            )
            self._wire.flush()
            self._progress()

    def abort(self, reason: str = "it was aborted at this end") -> None:
        """End the link now. What is unsent is lost."""
        self._lose(reason)

    async def wait_closed(self) -> None:
        await self._gone.wait()

    def _hung_up(self, cause: OSError | None) -> None:
        """Messages that are still landing came before the end, so they are delivered first."""
        if self._deadline is not None and cause is None:
            self._explain("it was closed at this end", None)
        cause = cause or ConnectionResetError("the connection reached its end")
        cut = " in the middle of a frame" if self._parser.mid_frame else ""
        self._explain(f"the peer closed it{cut}, or died ({cause})", cause)
        self._loop.remove_reader(self._fd)
        self._landed()

    def _explain(self, reason: str, cause: BaseException | None) -> None:
        self.closed = True
        if self._error is None:
            self._error = PeerLost(f"the link to {self.address} is lost: {reason}")
            self._error.__cause__ = cause

    def _lose(self, reason: str, cause: BaseException | None = None) -> None:
        if self._ended:
            return
        self._explain(reason, cause)
        if self._loop.is_closed():
            self._release()
            return
        self._loop.remove_reader(self._fd)
        self._release()
        if self._deadline is not None:
            self._deadline.cancel()
        self._changed.set()
        self._loop.call_soon(self._report_loss)

    def _release(self) -> None:
        self.closed = self._ended = True
        heart.remove(self)
        self._wire.close()
        self._sock.close()
        self._parser.window = None
        for part in self._slots, self._outbox, self._inbox, self._grants:
            part.close()

    def _report_loss(self) -> None:
        assert self._error is not None
        self._gone.set()
        receiver = self._receiver
        for name in "_receiver", "_begun", "_dropped":
            vars(self).pop(name, None)  # What it holds need not wait for the cycle collector.
        receiver.link_lost(self._error)
