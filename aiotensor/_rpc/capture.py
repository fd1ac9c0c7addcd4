"""Encoding a value now, for a message that can only be sent later."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from aiotensor import _device
from aiotensor._codec import Codec, Part
from aiotensor._internals.address_space import bytes_of
from aiotensor._state import default_modes
from aiotensor._transport import memory
from aiotensor._transport.capture import copy_elements

_HOST_BUFFERS = frozenset({memoryview})


class Captured(NamedTuple):
    """An encoded value that shares no memory with its owner."""

    body: bytes
    parts: list[Part]


def capture_value(codec: Codec, value: object, copy: bool) -> Captured:
    """Without `copy`, nobody else may hold `value`."""
    with default_modes():
        body, parts = codec.encode(value)
        return Captured(body, copy_parts(parts) if copy else parts)


def copy_parts(parts: Sequence[Part]) -> list[Part]:
    """Private copies, those on a device made on its current stream. Call it in neutral modes."""
    return [Part(_copy(part), part.nbytes, part.device) for part in parts]


def _copy(part: Part) -> torch.Tensor:
    if part.device is not None:
        target = _device.backend.empty(part.nbytes, part.device)
    else:
        view = memory.cache.take(part.nbytes)
        target = torch.frombuffer(view, dtype=torch.uint8)
        if part.tensor.is_contiguous():
            memory.copy(view, bytes_of(part.tensor))
            return target
    if part.nbytes:
        copy_elements(target, part.tensor)
    return target


def keep_for_current_streams(buffers: Sequence[object]) -> None:
    """Make the device memory among a message's buffers safe to use and free on these streams."""
    backend = _device.backend
    for buffer in buffers:
        if type(buffer) is not memoryview and (device := backend.device_of(buffer)) is not None:
            backend.record_stream(buffer, backend.current_stream(device))


def on_device(buffers: Sequence[object]) -> bool:
    return not _HOST_BUFFERS.issuperset(map(type, buffers))
