"""Encoding a value now, for a message that can only be sent later."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from aiotensor import _device
from aiotensor._codec import Part


class Captured(NamedTuple):
    """An encoded value that shares no memory with its owner."""

    body: bytes
    parts: list[Part]


def copy_parts(parts: Sequence[Part]) -> list[Part]:
    """Private copies, those on a device made on its current stream. Call it in neutral modes."""
    return [Part(_copy(part), part.nbytes, part.device) for part in parts]


def _copy(part: Part) -> torch.Tensor:
    if part.device is None:
        # NumPy asks for huge pages, so that its fresh memory is several times quicker to fill.
        memory = torch.from_numpy(np.empty(part.nbytes, np.uint8))
    else:
        memory = _device.backend.empty(part.nbytes, part.device)
    if part.nbytes:
        memory.view(part.tensor.dtype).view(part.tensor.shape).copy_(part.tensor)
    return memory


def keep_for_current_streams(buffers: Sequence[object]) -> None:
    """Make the device memory among a message's buffers safe to use and free on these streams."""
    backend = _device.backend
    for buffer in buffers:
        if type(buffer) is not memoryview and (device := backend.device_of(buffer)) is not None:
            backend.keep(buffer, backend.current_stream(device))


def on_device(buffers: Sequence[object]) -> bool:
    return any(type(buffer) is not memoryview for buffer in buffers)
