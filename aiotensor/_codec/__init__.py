"""Values to bytes and tensors, and back. No I/O."""

from aiotensor._codec.codec import Codec
from aiotensor._codec.errors import format_error
from aiotensor._codec.registry import register
from aiotensor._codec.wire import MAX_BODY, Part

__all__ = [
    "MAX_BODY",
    "Codec",
    "Part",
    "format_error",
    "register",
]
