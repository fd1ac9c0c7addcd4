"""What callers and callees say to each other.

The transport carries messages of a kind, a channel, a small `meta`, a body, and parts (the
memory of large or device tensors). This module gives the kinds their meaning:

    the caller opens a channel with   the callee answers on it with
    CALL, CREATE, RELEASE,            one REPLY, ERROR or EXPIRED
        PING, DESCRIBE
    STREAM                            any number of ITEMs, then END, ERROR or EXPIRED

Each request has a channel of its own. The caller numbers them upward and never reuses one, so a
late message about a request that is over finds nothing, and is dropped. The kinds are ordered:
up to CREATE they run a user's code, up to RELEASE they keep program order, up to DESCRIBE they
are requests.

A message that can't be sent at once must not see later writes to its tensors: the helpers at the
end give it private copies.
"""

import struct
from collections.abc import Sequence
from typing import Final, NamedTuple, TypeAlias

import msgspec
import torch

from aiotensor import _device
from aiotensor._buffers.packing import private_copy
from aiotensor._codec import Codec, Part
from aiotensor._errors import AiotensorError, Overloaded
from aiotensor._state import default_modes
from aiotensor._transport.frames import OVERHEAD

Body: TypeAlias = bytes | memoryview
Buffers: TypeAlias = Sequence[memoryview | torch.Tensor]

# Requests. The meta is a RequestHeader. The body is (args, kwargs), and then the function itself
# if it has no name.
CALL: Final = 0
STREAM: Final = 1
CREATE: Final = 2
RELEASE: Final = 3
PING: Final = 4
DESCRIBE: Final = 5

# From the caller, about a request that it has made.
CANCEL: Final = 6  # Not answered. Also frees the channel's object or graph.
STOP: Final = 7  # Like CANCEL, but answered by END or ERROR once the generator has cleaned up.
CREDIT: Final = 8  # The meta is a COUNT: so much of the stream's window is free again.
CLOCK: Final = 9  # The meta is a TIME: the caller's clock, replacing what was known of it.

# From the callee.
REPLY: Final = 10
ERROR: Final = 11  # The meta is RAN, NOT_RUN or CLEANUP.
EXPIRED: Final = 12
ITEM: Final = 13  # The meta is a PLACE: the item's index, and how much of the window it takes.
END: Final = 14  # The meta is a COUNT of the items sent.
DRAINING: Final = 15  # No request on a channel above this message's will ever start.

# Backpressure, on channel 0: see `credit`.
ASK: Final = 16  # From the caller. The meta is a DEMAND.
ROOM: Final = 17  # From the callee. The meta is a SUPPLY.

# From either end, about a handle that travels: `loans.LOAN`, which is 32.

# What a CALL has to do with gradients: its header's `grad`, if that is not 0.
FORWARD: Final = 1  # The callee keeps the call's graph, until a BACKWARD or a CANCEL names it.
BACKWARD: Final = 2  # The arguments are that call's channel, gradients, `retain_graph` and a depth.

RAN: Final = b""
NOT_RUN: Final = b"\0"
"""The handler never started, so the call is safe to make again."""
CLEANUP: Final = b"\1"
"""Raised by a generator that had been told to stop."""

COUNT: Final = struct.Struct("<Q")
TIME: Final = struct.Struct("<d")
PLACE: Final = struct.Struct("<QQ")
DEMAND: Final = struct.Struct("<BQQ?")
"""A lane; all that has been sent in it; what the first held request needs, or 0; and whether that
request has a higher priority than the one before it."""
SUPPLY: Final = struct.Struct("<BQ")
"""A lane, and the most that may have been sent in it, in all."""

CALLS, BYTES = range(2)
"""The lanes of credit."""
FIRST_CREDIT: Final = 512, 1 << 20
"""By lane: what a new connection may send unasked. A choice: most never send more at once."""
SMALL: Final = 2048
"""A request of up to so many bytes takes no credit for them. Tracking one costs about as much."""
PART_BYTES: Final = OVERHEAD
"""What each part adds to a request's bytes."""

WINDOW_UNIT: Final = 256 << 10
"""An item takes one place in its stream's window, and one more for each so many bytes.

So the default window of 64 holds about 16 MiB of large items, and not 64 of them.
"""


class RequestHeader(msgspec.Struct, array_like=True, gc=False):
    """The meta of a request. Trailing fields may be left out."""

    name: str | None
    """None if the function itself travels, in the body."""
    sent: float
    """The caller's monotonic clock when it made the request."""
    timeout: float
    object: int = 0
    """The channel that created the remote object to call; 0 for the service."""
    window: int = 0
    """For a stream: how many items may be sent before the first CREDIT."""
    task: int = 0
    """Requests with equal numbers and priorities start in the order in which they were made."""
    trace: dict[str, str] | None = None
    priority: int = 0
    grad: int = 0


encode_header: Final = msgspec.msgpack.Encoder().encode
"""Takes a tuple of `RequestHeader`'s fields, which is quicker to build."""

decode_header: Final = msgspec.msgpack.Decoder(RequestHeader).decode


def undelivered(error: Exception) -> Exception:
    """The error for an answer that was dropped. `Overloaded` would say that nothing had run."""
    if not isinstance(error, Overloaded):
        return error
    dropped = AiotensorError(f"the handler ran, but its answer was dropped: {error}")
    dropped.__cause__ = error
    return dropped


_HOST_BUFFERS = frozenset({memoryview})


class Captured(NamedTuple):
    """An encoded value that shares no memory with its owner."""

    body: bytes
    parts: list[Part]


def capture_value(codec: Codec, value: object, copy: bool) -> Captured:
    """Encode `value` for a later send. Without `copy`, nobody else may hold it."""
    with default_modes():
        body, parts = codec.encode(value)
        return Captured(body, copy_parts(parts) if copy else parts)


def copy_parts(parts: Sequence[Part]) -> list[Part]:
    """Private copies, each made on its device's current stream. Call it in `default_modes`."""
    return [Part(private_copy(part), part.nbytes, part.device) for part in parts]


def record_current_streams(buffers: Sequence[object]) -> None:
    """Make the device memory among a message's buffers safe to use and free on these streams."""
    backend = _device.backend
    for buffer in buffers:
        if type(buffer) is not memoryview and (device := backend.device_of(buffer)) is not None:
            backend.record_stream(buffer, backend.current_stream(device))


def on_device(buffers: Sequence[object]) -> bool:
    """Whether any of a received message's buffers is device memory."""
    return not _HOST_BUFFERS.issuperset(map(type, buffers))
