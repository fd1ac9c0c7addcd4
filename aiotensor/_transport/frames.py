"""Frames. No I/O. docs/wire.md describes the format.

A socket delivers bytes in arbitrary pieces, from a peer that may be faulty. The invariant: the
parser checks each frame's declared length before it keeps any of the payload, and finds the same
frames however the stream was cut.

The sizes here are part of the protocol: both ends must agree on them.
"""

import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

from aiotensor._errors import CodecError

HEADER = struct.Struct("<IBBHQ")
"""Payload length, frame type, the message's kind, length of its meta, channel."""

MESSAGE, WHOLE, BEGIN, DATA, FILLED, DROP, WANT, GRANT, DENY, RELEASE, RETURN, BEAT = range(12)
MAILBOX, SHARED = 12, 13
"""Frame types. A message is one MESSAGE, WHOLE or SHARED frame, or else BEGIN and then DATA and
FILLED frames until it is complete or DROP cancels it. `shared_memory` explains WANT to RETURN. BEAT
is a heartbeat. MAILBOX asks for a `mailbox`, or with kind 1 answers."""

INLINE = 1 << 16
"""The largest body. Parts and blocks up to this size always go through the socket."""
CHUNK = 1 << 20
"""The largest DATA payload: what a small message may have to wait behind."""
PACK = 1 << 19
"""Parts of up to this size share blocks. It holds `memory.MAX_KEPT` parts of 16 KiB."""
ALIGN = 64
"""Parts begin at multiples of this in a block, as torch aligns its own host tensors."""
MAX_PARTS = 1 << 20
"""Bounds a table of sizes, at 8 MiB."""
OVERHEAD = 512
"""Roughly what keeping track of one part costs, in bytes."""
ON_DEVICE = 1 << 63
"""Set in a part's size if it was a device tensor."""

PIECE = struct.Struct("<QQ")
"""A FILLED payload: the shared buffer's number, and how many bytes it holds."""
PLACE = struct.Struct("<Q?")
"""In a SHARED frame, before the table: the buffer's number, and whether it is passed back."""
_COUNT = struct.Struct("<I")
_unpack_header = HEADER.unpack_from
LONGEST_MESSAGE = 2 * INLINE
_LONGEST = {MESSAGE: LONGEST_MESSAGE, BEGIN: 3 * INLINE + 8 * MAX_PARTS, DATA: CHUNK, GRANT: 1024}
"""By frame type, the longest payload. A meta's 16-bit length keeps it under `INLINE`."""
_LONGEST[WHOLE] = _LONGEST[SHARED] = _LONGEST[BEGIN] + INLINE
_LONGEST |= {FILLED: PIECE.size, DROP: 0, WANT: 0, DENY: 1, RELEASE: 0, RETURN: 0, BEAT: 0}
_LONGEST[MAILBOX] = 8


def damaged(what: str) -> CodecError:
    return CodecError(f"the peer sent a damaged frame: {what}")


def frame(type_: int, channel: int = 0, payload: bytes = b"", kind: int = 0) -> bytes:
    return HEADER.pack(len(payload), type_, kind, 0, channel) + payload


@lru_cache(64)
def _sizes(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}Q")


def _table(sizes: list[int]) -> bytes:
    return _COUNT.pack(count := len(sizes)) + _sizes(count).pack(*sizes)


def begin(kind: int, channel: int, meta: bytes, body: bytes, sizes: list[int]) -> bytes:
    """The frame that opens a message with parts."""
    payload = meta + _table(sizes) + body
    return HEADER.pack(len(payload), BEGIN, kind, len(meta), channel) + payload


def shared(
    kind: int, channel: int, meta: bytes, body: bytes, sizes: list[int], place: bytes
) -> bytes:
    """BEGIN and FILLED in one frame, for a message of one block that is in a segment."""
    payload = meta + place + _table(sizes) + body
    return HEADER.pack(len(payload), SHARED, kind, len(meta), channel) + payload


def whole(kind: int, channel: int, meta: bytes, body: bytes, parts: list[memoryview]) -> bytes:
    """A message with its parts, in one frame."""
    sizes = list(map(len, parts))
    table = _table(sizes)
    length = len(meta) + len(table) + len(body) + sum(sizes)
    return b"".join(
        [HEADER.pack(length, WHOLE, kind, len(meta), channel), meta, table, *parts, body]
    )


def read_whole(payload: bytes | memoryview) -> tuple[bytes, list[memoryview]]:
    """The body, and private copies of the parts, in what follows a WHOLE frame's meta."""
    rest, sizes = read_table(payload)
    parts = []
    for size in sizes:
        if size > len(rest):
            raise damaged("a part is cut short")
        parts.append(memoryview(bytearray(rest[:size])))
        rest = rest[size:]
    return bytes(rest), parts


def read_table(payload: bytes | memoryview, at: int = 0) -> tuple[memoryview, Sequence[int]]:
    """What follows the table of sizes that starts `at` a byte of `payload`, and the sizes."""
    try:
        (count,) = _COUNT.unpack_from(payload, at)
        if not 0 < count <= MAX_PARTS:
            raise damaged(f"a message of {count} parts")
        sizes = _sizes(count).unpack_from(payload, at := at + _COUNT.size)
    except struct.error:
        raise damaged("a table of parts is cut short") from None
    return memoryview(payload)[at + 8 * count :], sizes


class Sink(Protocol):
    """Takes the frames that a `Parser` finds."""

    message: Callable[[tuple[int, int, bytes, bytes, tuple[()]]], None]
    """Takes a MESSAGE frame: its kind, channel, meta and body, and no buffers."""

    def frame(self, type_: int, kind: int, channel: int, meta: bytes, payload: bytes) -> None: ...

    def data_begins(self, channel: int, nbytes: int) -> memoryview:
        """Where the payload of a DATA frame goes."""

    def data_ends(self, channel: int, nbytes: int) -> None: ...


class Parser:
    """Cuts a byte stream into frames. Holds no more than it was fed. Raises `CodecError`."""

    def __init__(self, sink: Sink) -> None:
        self.window: memoryview | None = None
        """Where the next bytes belong. A reader may put them there, and call `filled`."""
        self._sink = sink
        self._data = (0, 0)
        self._rest = bytearray()
        self._need = 0

    @property
    def mid_frame(self) -> bool:
        return self.window is not None or bool(self._rest)

    def filled(self, nbytes: int) -> None:
        assert self.window is not None
        self.window = self.window[nbytes:] or None
        if self.window is None:
            self._sink.data_ends(*self._data)

    def feed(self, data: bytes) -> None:
        at = 0
        if self._rest:
            self._rest += data
            if len(self._rest) < self._need:
                return
            data, self._rest = bytes(self._rest), bytearray()
        elif self.window is not None:
            at = self._fill(self.window, data, 0)
        size, sink = len(data), self._sink
        while (start := at + 16) <= size:
            length, type_, kind, meta_length, channel = _unpack_header(data, at)
            split, end = start + meta_length, start + length
            if not type_ and split <= end <= size and length <= LONGEST_MESSAGE:  # A MESSAGE.
                sink.message((kind, channel, data[start:split], data[split:end], ()))
            elif not meta_length <= length <= _LONGEST.get(type_, -1):
                raise damaged(f"type {type_} with {length} bytes, {meta_length} of them meta")
            elif type_ == DATA:
                if not length:
                    raise damaged("no data")
                self._data = channel, length
                self.window = sink.data_begins(channel, length)
                end = self._fill(self.window, data, start)
            elif end > size:
                self._keep(data[at:], end - at)
            else:
                sink.frame(type_, kind, channel, data[start:split], data[split:end])
            at = end
        if at < size:
            self._keep(data[at:], 16)

    def _keep(self, begun: bytes, need: int) -> None:
        """Hold the start of a header or a frame, until there are `need` bytes."""
        self._rest += begun
        self._need = need

    def _fill(self, window: memoryview, data: bytes, at: int) -> int:
        nbytes = min(len(window), len(data) - at)
        window[:nbytes] = memoryview(data)[at : at + nbytes]
        self.filled(nbytes)
        return at + nbytes
