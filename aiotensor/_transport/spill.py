"""Messages that wait on disk, since their reader is slow and the sender's memory is full.

A server can keep a handler from starting, but one that has started will make its reply, whose size
nobody knew. Pausing it would stop all who wait for its locks, and holding the loop would stop all
other clients. So such a reply is *spilled*: its frames are written to a file that has no name, and
are read back as the socket takes them.

The invariant: a message is on disk whole, or `write` raises. A file lasts as long as its messages.
"""

import errno
import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import IO

from aiotensor import _device
from aiotensor._buffers import memory, packing
from aiotensor._codec import Part
from aiotensor._codec.wire import part_of
from aiotensor._errors import CodecError
from aiotensor._futures.fork import close_in_children
from aiotensor._internals import memory_maps
from aiotensor._transport.frames import HEADER
from aiotensor._transport.outbound import Steps
from aiotensor._transport.send_blocks import frames_of
from aiotensor._transport.writer import FrameWriter, counters

_FILE_BYTES = 256 << 20
"""Past this size the next file is begun, so that the disk is given back as the reader gets on.
A choice: the default allowance then takes 128 descriptors."""


def _open() -> IO[bytes]:
    """In the temporary directory, unless that is memory, as `/tmp` often is. Raises `OSError`."""
    causes = []
    for name, directory in ("TMPDIR", None), ("/var/tmp", "/var/tmp"):
        try:
            file = tempfile.TemporaryFile(buffering=0, dir=directory)  # noqa: SIM115
        except OSError as error:
            causes.append(f"{name}: {os.strerror(error.errno or errno.EIO)}")
            continue
        if not memory_maps.is_in_memory(file.fileno()):
            close_in_children(file)  # type: ignore[arg-type]
            return file
        file.close()
        causes.append(f"{name}: it is in memory")
    raise OSError(f"no file could be made on a writable disk ({'; '.join(causes)})")


class _File:
    """Closing frees its pages, which is slow, and so is left to a thread."""

    def __init__(self) -> None:
        self.io, self.size = _open(), 0
        weakref.finalize(self, memory_maps.on_new_thread, self.io.close).atexit = False

    def append(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            written = os.pwrite(self.io.fileno(), view, self.size)
            self.size, view = self.size + written, view[written:]


class Spilled:
    """One message's frames, in place of its blocks."""

    def __init__(self, file: _File, ends: list[int], writer: FrameWriter) -> None:
        """`ends` has where the first frame starts, and then where each ends."""
        self._file, self._ends, self._writer = file, ends, writer
        self.size = ends[-1] - ends[0]

    def steps(self, channel: int) -> Steps:
        for index, end in enumerate(self._ends[1:]):
            yield None
            start = self._ends[index]
            try:
                frame = os.pread(self._file.io.fileno(), end - start, start)
                if len(frame) < end - start:
                    raise OSError(errno.EIO, "the file was cut short")
            except OSError as error:
                raise CodecError(f"a message could not be read back from disk: {error}") from error
            counters["socket_bytes"] += len(frame) - HEADER.size if index else 0
            self._writer.gather(frame)
            self._writer.flush()

    def discard(self) -> None:
        pass


class Spill:
    """One link's files."""

    def __init__(self, writer: FrameWriter) -> None:
        self._writer = writer
        self._files: weakref.WeakValueDictionary[int, _File] = weakref.WeakValueDictionary()
        self._last = 0

    @property
    def nbytes(self) -> int:
        """What they take of the disk."""
        return sum(file.size for file in self._files.values()) if self._last else 0

    def write(
        self, kind: int, channel: int, meta: bytes, body: bytes, parts: Sequence[Part], spare: int
    ) -> Spilled:
        """Capture a message, if the disk has `spare` bytes free. Raises `OSError`."""
        file = self._files.get(self._last)
        if file is None or file.size >= _FILE_BYTES:
            self._last += 1
            file = self._files[self._last] = _File()
        disk = os.fstatvfs(file.io.fileno())
        if spare > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, "this client has used its share of the disk's free space")
        ends = [file.size]
        for pieces in frames_of(kind, channel, meta, body, parts, _on_host):
            for piece in pieces:
                file.append(piece)
            ends.append(file.size)
        return Spilled(file, ends, self._writer)


def _on_host(part: Part) -> Part:
    """This holds the loop until the kernels that make a device's part have ended.

    The copy is not pinned: torch would keep that memory for good, and the disk is slower anyway.
    """
    if part.device is None or not part.nbytes:
        return part
    backend, host = _device.backend, part_of(memory.cache.take(part.nbytes))
    with backend.capture_safe():
        packing.copy_elements(host.tensor, part.tensor)
        backend.synchronize(backend.record(backend.current_stream(part.device)))
    return host
