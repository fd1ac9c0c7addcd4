"""The value types of Python, torch and NumPy that every receiver builds."""

import datetime as dt
from collections.abc import Callable
from decimal import Decimal
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

import numpy as np
import torch

from aiotensor._codec.registry import describe
from aiotensor._codec.walk import name_of
from aiotensor._codec.wire import Refusal


def _add(cls: Any, form: type, to_plain: Callable[[Any], Any], make: Any = None) -> None:
    describe(cls, to_plain, make or cls, name_of(cls), form)


def _add_record(cls: Any, *fields: str, make: Any = None) -> None:
    """A class whose constructor takes these attributes, in order."""
    _add(
        cls,
        tuple,
        lambda value: tuple(getattr(value, field) for field in fields),
        lambda plain: (make or cls)(*plain),
    )


def _range(start: int, stop: int, step: int) -> range:
    if step.bit_length() > 4096:  # A range divides by its step, in quadratic time.
        raise ValueError("a range's step has over 4096 bits")
    return range(start, stop, step)


def _zone_key(zone: ZoneInfo) -> str:
    if zone.key is None:
        raise Refusal("a ZoneInfo", "it was read from a file; use ZoneInfo(key)")
    return zone.key


def _folded(cls: Any) -> Callable[..., Any]:
    return lambda *fields: cls(*fields[:-1], fold=fields[-1])


_DATE = "year", "month", "day"
_TIME = "hour", "minute", "second", "microsecond", "tzinfo", "fold"

_add_record(complex, "real", "imag")
_add_record(range, "start", "stop", "step", make=_range)
_add_record(slice, "start", "stop", "step")
_add_record(type(...))
_add_record(dt.date, *_DATE)
_add_record(dt.time, *_TIME, make=_folded(dt.time))
_add_record(dt.datetime, *_DATE, *_TIME, make=_folded(dt.datetime))
_add_record(dt.timedelta, "days", "seconds", "microseconds")
_add(dt.timezone, tuple, lambda zone: zone.__getinitargs__(), lambda plain: dt.timezone(*plain))
_add(ZoneInfo, str, _zone_key)
_add(
    UUID,
    tuple,
    lambda uuid: (uuid.bytes, SafeUUID(uuid.is_safe).value),
    lambda plain: UUID(bytes=plain[0], is_safe=SafeUUID(plain[1])),
)
for _cls in (Decimal, PosixPath, PurePosixPath, PureWindowsPath, torch.device):
    _add(_cls, str, str)

_add(np.str_, str, lambda text: "".join(str.__iter__(text)))
_add(np.bytes_, str, lambda data: bytes.hex(data), lambda text: np.bytes_(bytes.fromhex(text)))
_add(torch.Size, tuple, tuple)

for _kind in (torch.dtype, torch.layout, torch.memory_format, torch.qscheme):
    _constants = {str(value): value for value in vars(torch).values() if type(value) is _kind}
    _add(_kind, str, str, _constants.__getitem__)

for _result in torch.return_types.all_return_types:
    _add(_result, tuple, tuple)
