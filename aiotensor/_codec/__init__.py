"""Values to bytes and tensors, and back. No I/O."""

from aiotensor._codec.codec import Codec
from aiotensor._codec.errors import format_error
from aiotensor._codec.raw import ADDRESS_SPACE, INTEGERS, bytes_of
from aiotensor._codec.registry import register
from aiotensor._codec.wire import MAX_BODY, Part

__all__ = [
    "ADDRESS_SPACE",
    "INTEGERS",
    "MAX_BODY",
    "Codec",
    "Part",
    "bytes_of",
    "format_error",
    "register",
]
