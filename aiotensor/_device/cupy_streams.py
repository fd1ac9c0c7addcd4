"""CuPy's streams and arrays as consumers of memory: what `record_stream` does for torch's.

Two things are missing. CuPy's pool has no `record_stream`. And torch's allocator records an event
on each such stream when a tensor is freed, by which time CuPy may have destroyed the stream.

So each device has a *collector*, a stream that lasts. It is made to wait for a consumer's stream
when the memory is freed, or when the user drops that stream, whichever comes first. Memory is then
held back for the collector alone.
"""

import itertools
import os
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import torch
from cupy.cuda import runtime

from aiotensor._device.accelerator import CaptureError, default_stream
from aiotensor._device.interface import Backend, Event
from aiotensor._device.position import Stream
from aiotensor._errors import DeviceError


class CupyStreams:
    """Any thread may call any method, and finalizers do."""

    def __init__(self, backend: Backend) -> None:
        self.freed: deque[tuple[Event, object]] = deque()
        """The memory of arrays that have died, each with the event that it is held until."""
        self._backend = backend
        self._serials = itertools.count(1)
        self._names: dict[int, Stream] = {}
        self._owners: dict[Stream, Any] = {}
        """CuPy's stream objects, kept until the collector has waited for them."""
        self._collectors: dict[int, Stream] = {}
        self._consumers: dict[int, set[Stream]] = {}
        """By the id of a live array or storage."""

    def name(self, theirs: Any, device: int) -> Stream:
        """The backend's name for one of CuPy's streams. A handle may be reused, but no name is."""
        if theirs.ptr == runtime.streamPerThread:  # That handle is another stream on each thread.
            return theirs.ptr, device, -threading.get_native_id()
        if theirs.ptr in (0, runtime.streamLegacy):
            return default_stream(device)
        stream = self._names.get(id(theirs))
        if stream is None:
            self._drop_unused()
            stream = theirs.ptr, device, -next(self._serials)
            self._owners[stream], self._names[id(theirs)] = theirs, stream
        return stream

    def _drop_unused(self) -> None:
        for stream in list(self._owners):
            if sys.getrefcount(self._owners.get(stream)) == 2:  # The dictionary and the argument.
                self._collect(stream)
                self._names.pop(id(self._owners.pop(stream, None)), None)

    def handle(self, stream: Stream) -> int:
        """CUDA's handle for a name. Once its stream is gone, the collector stands for it."""
        if stream in self._owners:
            return stream[0]
        if stream[0] == runtime.streamPerThread:
            return stream[0] if stream[2] == -threading.get_native_id() else 0
        return int(self._backend.public_stream(self._collector(stream[1])).cuda_stream)

    def _collector(self, device: int) -> Stream:
        known = self._collectors.get(device)
        return known or self._collectors.setdefault(device, self._backend.new_stream(device))

    def _collect(self, stream: Stream) -> None:
        owner = self._owners.get(stream)  # This keeps it from being destroyed meanwhile.
        if stream[2] >= 0 or owner is not None:
            with suppress(DeviceError, CaptureError):
                self._backend.order(self._collector(stream[1]), stream)

    def record_stream(self, array: Any, stream: Stream) -> None:
        """`Backend.record_stream`, where CuPy owns the array or the stream."""
        if stream[0] == runtime.streamPerThread:
            # Any thread may free it. The legacy default stream waits for every thread's.
            self._backend.record_stream(array, default_stream(stream[1]))
            return
        if isinstance(array, torch.Tensor):
            self._backend.record_stream(array, self._collector(stream[1]))
            if array.layout is not torch.strided:
                return  # CuPy can't read it.
            holder, memory = array.untyped_storage(), None
        else:
            holder = array if array.base is None else array.base
            memory = holder.data
        consumers = self._consumers.get(id(holder))
        if consumers is None:
            consumers = self._consumers[id(holder)] = set()
            watch = weakref.finalize(holder, self._died, os.getpid(), id(holder), stream[1], memory)
            watch.atexit = False
        if stream not in consumers:
            consumers -= {each for each in list(consumers) if each[2] < 0} - self._owners.keys()
            consumers.add(stream)

    def _died(self, pid: int, holder: int, device: int, memory: object) -> None:
        """For a storage this comes before torch frees the memory."""
        consumers = self._consumers.pop(holder, ())
        if pid != os.getpid():
            return
        with suppress(DeviceError), self._backend.capture_safe():
            for stream in consumers:
                self._collect(stream)
            if memory is not None:
                self.freed.append((self._backend.record(self._collector(device)), memory))
                self.release_freed()

    def release_freed(self) -> None:
        """Give back to CuPy's pool the memory that no stream uses any more."""
        with suppress(IndexError), self._backend.on_active_device():
            while True:
                entry = self.freed.popleft()
                if runtime.eventQuery(entry[0]):
                    self.freed.appendleft(entry)
                    return
