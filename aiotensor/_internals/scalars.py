"""Whether a long list holds only scalars, in a third of the time that asking each its type takes.

msgspec's `to_builtins` copies a list in C. It keeps an item that is exactly a scalar, and refuses
or replaces any other but the empty tuple. So the copy has the very same items only if all are
scalars, and comparing the two arrays of pointers tells that. msgspec does not promise which objects
it keeps, so each kind that it knows is tried at start-up. A version that keeps others is not asked.
"""

import datetime as dt
import enum
import struct
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import numpy as np

from aiotensor._internals import startup_check
from aiotensor._internals.address_space import ADDRESS_SPACE, ADDRESSED_BYTES

_POINTER = struct.Struct("P")
_ITEMS_AT = list.__basicsize__ - 2 * _POINTER.size
"""A `PyListObject` ends with the address of its items, and how many there is room for."""
_EMPTY_TUPLE = _POINTER.pack(id(()))
_TELLING = 3
"""The byte of a pointer that seldom agrees between the interpreter's own objects and new ones."""


def _pointers(items: list[Any]) -> slice:
    start = _POINTER.unpack_from(ADDRESS_SPACE, id(items) + _ITEMS_AT - 1)[0] - 1
    return slice(start, start + _POINTER.size * len(items))


def are_scalars(items: list[Any]) -> bool:
    """Whether each is exactly a number, a string, `bytes` or None. False may be wrong.

    No other thread may have the list, which is not empty. Any containers in it are copied at each
    mention, so the caller must know that they unfold to a bounded size.
    """
    return _KEEPS_ONLY_SCALARS and _are_kept(items)


def _are_kept(items: list[Any]) -> bool:
    try:
        copied = msgspec.to_builtins(items, builtin_types=(bytes,))
    except Exception:
        return False
    pointers: bytes = ADDRESSED_BYTES[_pointers(items)]
    if not pointers.startswith(ADDRESS_SPACE[_pointers(copied)]):
        return False
    suspect = _EMPTY_TUPLE[_TELLING] in pointers[_TELLING :: _POINTER.size]
    return not suspect or pointers.rfind(_EMPTY_TUPLE) < 0  # `find` is five times slower.


def _keeps_only_scalars() -> bool:
    scalars = [None, True, 1 << 40, 0.5, "text", b"bytes"]
    if ADDRESSED_BYTES[_pointers(scalars)] != struct.pack("6P", *map(id, scalars)):
        raise ValueError("a list's items are not where they were looked for")
    bases: Any = int, float, str, bytes
    new_enum: Any = enum.Enum
    others: list[Any] = [
        *(type("Subclass", (base,), {})() for base in bases),
        *(new_enum("Choice", {"A": base()}, type=base).A for base in bases),
        *(kind() for kind in (tuple, list, dict, set, frozenset, bytearray, Decimal, dt.time)),
        *(np.float64(), np.str_(), np.bytes_(), dt.date.min, dt.datetime.min, dt.timedelta()),
        *((1,), UUID(int=0), memoryview(b""), msgspec.Raw(), msgspec.msgpack.Ext(0, b"")),
    ]
    return not any(_are_kept([*scalars, each]) for each in others)


with startup_check("reading a list's items by their address"):
    _KEEPS_ONLY_SCALARS = _keeps_only_scalars()
