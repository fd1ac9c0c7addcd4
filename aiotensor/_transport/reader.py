"""The reading half of a socket, and of its mailbox.

Most reads bring one message of one frame and nothing else. If nothing earlier is unfinished, that
goes straight to the receiver. All other bytes take the longer way:

    Parser -> Inbox -> Delivery -> Receiver

The invariant: on either way, and from either source, bytes are used in the order of the stream.
"""

import asyncio
import os
import socket
import struct
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from aiotensor._buffers import packing
from aiotensor._codec.pieces import IN_PIECES
from aiotensor._futures.spin import Spinner
from aiotensor._state.snapshot import read_modes
from aiotensor._transport import mailbox, segments
from aiotensor._transport.delivery import Delivery
from aiotensor._transport.frames import (
    HEADER,
    INLINE,
    MAILBOX,
    RELEASE,
    SHARED,
    WHOLE,
    Parser,
    damaged,
    frame,
)
from aiotensor._transport.heartbeat import PeerMonitor
from aiotensor._transport.receive import Inbox
from aiotensor._transport.send import SLICE
from aiotensor._transport.sender_buffers import SenderBuffers
from aiotensor._transport.sockets import Socket, TlsSocket
from aiotensor._transport.writer import FrameWriter

READ = INLINE + 4096
"""Bytes asked of the socket at once: the largest body, with room for its header and meta."""
_SHORT_READ = 1024
"""After a read of fewer bytes the socket is taken to be empty, which saves a system call."""
_STREAMING = 48 << 10
"""After so much of a long message at once, the loop stays awake for the rest: a sender that has to
wake it is slowed by that. A choice: a network that needs no such help brings less at a time."""
ASK_AFTER = 64
"""Reads that spins have caught, before the peer is asked for a mailbox. A choice: making and
mapping one costs about as much as it would have saved on these."""

_unpack = HEADER.unpack_from
_NO_MAILBOX = mailbox.blank()


def _has_parts(type_: int, data: bytes) -> bool:
    """Whether a frame is a whole message with parts, which needs no slices to be parsed."""
    return type_ in (SHARED, WHOLE) and not data.endswith(IN_PIECES)


class FrameReader:
    """Reads one link's frames. It reports the peer's end to `hung_up`, and a fault to `lose`."""

    def __init__(
        self,
        sock: Socket,
        inbox: Inbox,
        delivery: Delivery,
        writer: FrameWriter,
        buffers: SenderBuffers,
        monitor: PeerMonitor,
        largest: int,
        hung_up: Callable[[OSError | None], None],
        lose: Callable[[str, BaseException], None],
    ) -> None:
        """A message of over `largest` bytes is left for the inbox to judge."""
        self.parser = Parser(inbox)
        self._sock, self._fd, self._loop = sock, sock.fileno(), asyncio.get_running_loop()
        self._inbox, self._delivery, self._writer = inbox, delivery, writer
        self._buffers, self._monitor, self._largest = buffers, monitor, largest
        self._hung_up, self._lose = hung_up, lose
        self._spinner = Spinner.of(self._loop)
        self._open = True
        self._clear = False
        """Nothing that was read is unfinished or waiting, so the next frame may go straight on."""
        self._taken = 0
        """Bytes of the stream, in all."""
        self._mailbox = _NO_MAILBOX
        self._polled = self._asked = self._was_asked = False
        unix = isinstance(sock, socket.socket) and sock.family == socket.AF_UNIX
        self._may_poll = unix and mailbox.available()
        self._caught = 0
        inbox.mailbox_frame = self._mailbox_frame

    def watch(self) -> None:
        """On a socket error uvloop calls a reader once and drops it, though more may be unread."""
        if self._open:
            reader = self.read
            self._callback = weakref.ref(reader, self._reader_dropped)
            self._loop.remove_reader(self._fd)
            # A receiver sees to torch's state by itself, so this skips a runtime's hook.
            type(self._loop).add_reader(self._loop, self._fd, reader)

    def _reader_dropped(self, _: object) -> None:
        if self._open and not self._loop.is_closed():
            self._loop.call_soon(self.watch)

    def read(self) -> None:
        """The socket is readable."""
        if self.parser.window is not None or self._delivery.behind:
            self._read_frames(None)
            return
        try:
            sock = self._sock
            data = self._buffers.receive(sock, READ) if self._buffers.awaited else sock.recv(READ)
        except BlockingIOError:
            return
        except OSError as error:
            if self._mailbox.posted[0]:
                self._collect()
            if self._open:
                self._hung_up(error)
            return
        self._use(self._empty_mailbox() + data if self._mailbox.posted[0] else data)

    def _use(self, data: bytes) -> None:
        try:
            length, type_, kind, meta_length, channel = _unpack(data)
        except struct.error:
            self._read_frames(data)
            return
        lone = length + 16 == len(data) and meta_length <= length and self._clear
        plain = _has_parts(type_, data) if type_ else length <= self._largest
        if not (lone and plain) or read_modes().default_modes:
            self._read_frames(data)
            return
        writer, spinner, split = self._writer, self._spinner, 16 + meta_length
        writer.heard_at, writer.burst_ends = spinner.heard(), 0.0
        try:
            if type_:
                self._give_with_parts(type_, kind, channel, data, split)
            else:
                self._delivery.receiver.message_received(
                    kind, channel, data[16:split], data[split:], ()
                )
        except BaseException as error:
            self._delivery.failed(error)
        self._monitor.heard = True
        self._taken += length + 16
        spinner.expect()
        if self._polled:
            self._mailbox.ready[0] = self._taken
        elif spinner.spinning and self._may_poll:
            self._start_polling()

    def _give_with_parts(self, type_: int, kind: int, channel: int, data: bytes, at: int) -> None:
        body, outcome = self._inbox.unpack(type_, memoryview(data)[at:])
        if isinstance(outcome, list):
            self._delivery.receiver.message_received(kind, channel, data[16:at], body, outcome)
        else:
            self._delivery.receiver.message_refused(kind, channel, outcome)

    def _read_frames(self, data: bytes | None) -> None:
        """Feed the parser until a message is whole, the socket is empty, or `SLICE` is up.

        `data` is the first read's, if that has been made.
        """
        parser, sock, inbox, delivery = self.parser, self._sock, self._inbox, self._delivery
        self._clear, until, before, news = False, 0.0, self._taken, False
        if data is None and delivery.behind and delivery.is_full():
            self._monitor.heard = True
            if type(sock) is TlsSocket and sock.pending():
                self._loop.call_soon(self.read)
            return
        try:
            while self._open:
                if data is None and parser.window is not None:
                    if nbytes := sock.recv_into(parser.window):
                        parser.filled(nbytes)
                else:
                    if data is None:
                        buffers = self._buffers
                        data = buffers.receive(sock, READ) if buffers.awaited else sock.recv(READ)
                    if nbytes := len(data):
                        parser.feed(data)
                    data = None
                if not nbytes:
                    self._hung_up(self._writer.error)
                    return
                self._monitor.heard = True
                self._taken += nbytes
                if (news := inbox.has_news) or nbytes < _SHORT_READ:
                    break
                if monotonic() > (until := until or monotonic() + SLICE):
                    break
            if type(sock) is TlsSocket and sock.pending():
                self._loop.call_soon(self.read)
        except BlockingIOError:
            pass
        except OSError as error:
            self._hung_up(error)
            return
        except Exception as error:
            self._lose(str(error), error)
            return
        spinner = self._spinner
        if news or inbox.held:
            self._writer.heard_at = spinner.heard()
            if news and not delivery.behind:
                delivery.hand_over()
        elif self._taken - before >= _STREAMING and packing.CORES > 1:
            spinner.heard()
            spinner.expect()
        busy = delivery.behind or inbox.arrivals or inbox.held or parser.mid_frame
        self._clear = self._open and not busy and type(sock) is not TlsSocket
        if not self._clear:
            return
        if self._polled:
            self._mailbox.ready[0] = self._taken
        elif news and spinner.spinning and self._may_poll:
            self._start_polling()

    def read_release(self) -> bool:
        """Take the socket's next frame if it is a RELEASE. That is safe inside `Link.send`."""
        sock = self._sock
        assert isinstance(sock, socket.socket)
        if not self.parser.mid_frame:
            with suppress(OSError):
                head = sock.recv(HEADER.size, socket.MSG_PEEK)
                if len(head) == HEADER.size and HEADER.unpack(head)[:4] == (0, RELEASE, 0, 0):
                    self.parser.feed(sock.recv(HEADER.size))
                    self._taken += HEADER.size
                    return True
        return False

    # The mailbox

    @property
    def mailboxes(self) -> int:
        """How many the link has mapped, of its own and the peer's."""
        return (self._mailbox is not _NO_MAILBOX) + (self._writer.mailbox is not None)

    def _start_polling(self) -> None:
        """A spin has caught a lone message. More are likely, in both directions."""
        self._caught += 1
        if self._caught == ASK_AFTER:
            self._asked = True
            self._buffers.awaited += 1
            self._writer.signal(frame(MAILBOX))
        box = self._mailbox
        if box is not _NO_MAILBOX and self._spinner.poll(box.posted, self._collect, self._sleep):
            self._polled, box.ready[0] = True, self._taken

    def _empty_mailbox(self) -> bytes:
        box = self._mailbox
        data = box.slot[: box.posted[0]].tobytes()
        box.posted[0] = 0
        return data

    def _collect(self) -> None:
        if self._clear:  # Otherwise the link has ended, or the peer is faulty.
            self._use(self._empty_mailbox())

    def _sleep(self) -> None:
        """The spin is over."""
        self._polled = False
        self._mailbox.close_door()
        if self._mailbox.posted[0]:
            self._collect()

    def _mailbox_frame(self, is_answer: bool, name: bytes) -> None:
        """The peer asks for this end's mailbox, or answers with its own. No name is a refusal."""
        if not self._asked if is_answer else self._was_asked:
            raise damaged("a mailbox that was not asked for, or was asked for twice")
        if is_answer:
            self._asked = False
            self._buffers.awaited -= 1
            if (descriptor := self._buffers.take_descriptor(name)) is not None:
                with suppress(OSError):
                    self._writer.mailbox = mailbox.attach(descriptor)
                os.close(descriptor)
            return
        self._was_asked = True
        self._caught = max(self._caught, ASK_AFTER - 1)  # Once it polls, it counts no more.
        if self._may_poll:
            with suppress(OSError):
                self._mailbox, descriptor = mailbox.create()
                answer = frame(MAILBOX, 0, segments.name_of(descriptor), kind=1)
                self._writer.write_descriptor(answer, descriptor)
                return
        self._writer.signal(frame(MAILBOX, kind=1))

    # Ending

    def stop(self) -> None:
        """Read no more. This belongs to the loop's thread, unless the loop is closed."""
        if self._open:
            self._mailbox.ready[0] = 0
            self.disown()
            if not self._loop.is_closed():
                self._loop.remove_reader(self._fd)

    def disown(self) -> None:
        """`stop`, without a touch to the loop or the mailbox, which may be a parent process's."""
        self._open = self._clear = self._polled = self._may_poll = False
        self._spinner.forget(self._collect)
        self._mailbox, self._writer.mailbox = _NO_MAILBOX, None
