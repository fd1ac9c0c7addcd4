"""The pooled streams on which callbacks launch their kernels.

A callback that follows another on the same stream needs no event to wait for it. But a stream runs
its work in order, so whatever else is on it holds the callback up.

The invariant: a callback stays on its parent's stream only if no other was given that since.
Otherwise it gets the stream that was given out longest ago.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import repeat
from typing import TypeAlias

from aiotensor._device.position import Stream

Taken: TypeAlias = dict[int, Stream]
"""The streams that one callback was given, by device. The object stands for that callback."""


class SideStreams:
    """One device's pool. Any thread may use it."""

    def __init__(self, device: int, streams: Iterable[Stream]) -> None:
        self._device = device
        self._takers: OrderedDict[Stream, Taken | None] = OrderedDict.fromkeys(streams)
        """Each stream's latest, the oldest first."""
        # With no Python between `iter` and `next`, no thread can reorder them in between.
        self._oldest = map(next, map(iter, repeat(self._takers)))

    def take(self, taken: Taken, parents: Taken) -> Stream:
        """A stream for a callback, which is added to its `taken`. `parents` is its parent's."""
        stream = parents.get(self._device)
        if stream is None or self._takers.get(stream) is not parents:
            stream = next(self._oldest)
        self._takers[stream], taken[self._device] = taken, stream
        self._takers.move_to_end(stream)
        return stream
