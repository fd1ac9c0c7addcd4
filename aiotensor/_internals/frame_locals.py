"""Reading a running function's variables without keeping them alive.

Before Python 3.13, `frame.f_locals` copies them into a dict that the frame then keeps. A model that
the function deletes later would live on there, until the function returns.
"""

import inspect
import sys
from types import FrameType
from typing import Any

_UNSHARED = 3
"""The references to that dict if nobody holds `locals()`: the frame's, ours and `getrefcount`'s."""


def locals_of(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables. In a profile function it would unbind them."""
    kept, code = frame.f_locals, frame.f_code
    copied = dict(kept)
    is_function = code.co_flags & inspect.CO_OPTIMIZED
    if is_function and type(kept) is dict and sys.getrefcount(kept) == _UNSHARED:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            kept.pop(name, None)
    return copied
