"""Where received device tensors go, and the copies that take them there."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from aiotensor import _device
from aiotensor._errors import DeviceError
from aiotensor._state import capture, default_modes
from aiotensor._transport.fence import Watch
from aiotensor._transport.frames import Block


class ReceiveDevice:
    """Made at `listen` or `dial`, whose device and streams it remembers. Creates no context."""

    def __init__(self, device: torch.device | str | int | None) -> None:
        self._chosen = device is not None
        self._index = None if device is None else _device.backend.index(device)
        with default_modes():
            self._state = capture()
        self.placement = self._state.placement
        self._streams: dict[int, _device.Stream] = {}

    def device(self) -> int | None:
        """The index of the device for tensors that are arriving, or None for host memory."""
        backend = _device.backend
        if self._chosen:
            index = self._index
        elif placement := self.placement or backend.placement():
            index = placement[0]
        else:
            index = 0 if backend.device_count() else None
        if index is not None and index not in self._streams:
            # This makes the device's context, without which their bytes get no pinned memory.
            with suppress(DeviceError, RuntimeError):  # `copy_out` meets it again.
                self._streams[index] = backend.copy_stream(index)
        return index

    def copy_out(
        self,
        device: int,
        block: Block,
        targets: Sequence[torch.Tensor],
        source: torch.Tensor,
        at: int,
        nbytes: int,
        copied: Callable[[DeviceError | None], None],
    ) -> Sequence[torch.Tensor]:
        """Copy `nbytes` of `source`, the block's bytes from `at`, into a tensor for each part.

        Returns those `targets`, which the first piece makes. `source` must live until `copied`.
        """
        backend = _device.backend
        stream = self._streams.get(device)
        if stream is None:
            stream = self._streams[device] = backend.copy_stream(device)
        with default_modes():
            if not at:
                with backend.capture_safe(), backend.placed(stream):
                    targets = [backend.empty(end - start, device) for start, end in block.spans]
            stop = at + nbytes
            for target, (start, end) in zip(targets, block.spans, strict=True):
                low, high = max(start, at), min(end, stop)
                if low < high:
                    backend.copy_bytes(target, low - start, source, low - at, high - at, stream)
            # All that can wait comes after this: the device needs a while to turn to this process.
            event = backend.record(stream)
            if not at:
                self._state.call(_keep_for_current_stream, targets, device)
        Watch(stream, event, copied)
        return targets


def _keep_for_current_stream(targets: Sequence[torch.Tensor], device: int) -> None:
    backend = _device.backend
    stream = backend.current_stream(device)
    for target in targets:
        backend.record_stream(target, stream)
