"""The current device and streams as a value, and side streams.

torch's own stream contexts order nothing, and leave `record_stream` to the user. A block of
`stream` forks from the current stream and joins it again, so what crosses either end is safe.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import torch

from aiotensor import _device
from aiotensor._device import Placement
from aiotensor._futures.device_value import record_value

_outer: ContextVar[tuple[Placement, Any]] = ContextVar("aiotensor outer contexts")
"""What each `with context:` must restore, innermost first. One `Context` may serve many tasks."""


@dataclass(frozen=True, repr=False)
class Context:
    """A device, and a stream for each device. `with context:` makes them current."""

    _placement: Placement

    @property
    def device(self) -> torch.device:
        """The current device, or the CPU if no accelerator was in use."""
        if self._placement is None:
            return torch.device("cpu")
        return _device.backend.device(self._placement[0])

    @property
    def streams(self) -> tuple[Any, ...]:
        """The current stream of each device, by index."""
        if self._placement is None:
            return ()
        return tuple(map(_device.backend.public_stream, self._placement[1]))

    def __enter__(self) -> Self:
        _outer.set((_device.backend.placement(), _outer.get(None)))
        _device.backend.place(self._placement)
        return self

    def __exit__(self, error_type: object, *exc_info: object) -> None:
        # An abandoned generator may be closed in a task that never entered.
        if (entered := _outer.get(None)) is not None:
            _outer.set(entered[1])
            _device.backend.place(entered[0])

    def __repr__(self) -> str:
        return f"Context(device={self.device}, streams={self.streams})"


def current_context() -> Context:
    """The caller's device and streams."""
    return Context(_device.backend.placement())


@contextmanager
def stream(*tensors: object, device: torch.device | str | int | None = None) -> Iterator[Any]:
    """Run a block on a pooled side stream, and yield that stream (None on the CPU).

    The block is ordered after the current stream's work, and that stream's later work after the
    block's. `tensors` are those that cross in: their memory is kept until the block has used it.
    `device` defaults to that of the tensors, then to the current one.
    """
    backend = _device.backend
    crossing = record_value(tensors, covers_stream=False, allowed=None)
    if device is not None:
        index = backend.index(device)
    elif len(crossing.arrays) == 1:
        [index] = crossing.arrays
    else:
        index = backend.current_device() if backend.device_count() else None
    if index is None:
        yield None
        return
    with backend.branch(backend.current_stream(index)) as side, _device.placed(side):
        crossing.hand_over(wait=True)
        yield backend.public_stream(side)
