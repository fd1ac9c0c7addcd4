"""Where received device tensors go, and the copies that take them there."""

import torch

from aiotensor import _device
from aiotensor._state import neutral
from aiotensor._transport.fence import Fence
from aiotensor._transport.framing import Block


class Landing:
    """Made at `listen` or `dial`, whose device and streams it remembers. Creates no context."""

    def __init__(self, device: torch.device | str | int | None) -> None:
        self._chosen = device is not None
        self._index = None if device is None else _device.backend.index(device)
        self._placement = _device.backend.placement()
        self._streams: dict[int, _device.Stream] = {}

    def device(self) -> int | None:
        """The device's index, or None for host memory."""
        if self._chosen:
            return self._index
        if placement := self._placement or _device.backend.placement():
            return placement[0]
        return 0 if _device.backend.device_count() else None

    def copy_out(
        self,
        device: int,
        block: Block,
        targets: list[torch.Tensor],
        source: torch.Tensor,
        at: int,
        nbytes: int,
    ) -> Fence:
        """Copy `nbytes` of `source`, the block's bytes from `at`, into a tensor for each part.

        `targets` is filled in for the first piece. `source` must live until the result is done.
        """
        backend = _device.backend
        stream = self._streams.get(device)
        if stream is None:
            stream = self._streams[device] = backend.copy_stream(device)
        user = self._placement[1][device] if self._placement else backend.current_stream(device)
        with neutral(), backend.polling():
            if not targets:
                with backend.placed(stream):
                    targets += [backend.empty(end - start, device) for start, end in block.spans]
                for target in targets:
                    backend.keep(target, user)
            for target, (start, end) in zip(targets, block.spans, strict=True):
                low, high = max(start, at), min(end, at + nbytes)
                if low < high:
                    backend.copy_bytes(target, low - start, source, low - at, high - at, stream)
            return Fence(stream)
