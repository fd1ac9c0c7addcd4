"""A value of an object collective as two runs of bytes, one in host memory and one on a device.

A call between peers sends each tensor as a buffer of its own. A collective can't: each buffer would
be a round. So the sender copies all parts into one run, which is also its snapshot of the value,
and the receiver takes them apart so that keeping one tensor doesn't keep the memory of the rest.
"""

import mmap
import struct
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np
import torch

from aiotensor import _device
from aiotensor._buffers import memory, packing
from aiotensor._codec import Codec, Part
from aiotensor._device import Event
from aiotensor._errors import CodecError
from aiotensor._internals.address_space import bytes_of
from aiotensor._internals.extents import require_elements
from aiotensor._internals.memory_maps import discard_pages
from aiotensor._tree import Tree

_ALIGN = 16  # The size of the widest element, a complex128.
_MAPPED = 32 << 20
"""From this size on, glibc's `malloc` always maps fresh pages, and each would fault."""
_LENT = 256 << 10
"""A part of this size stays where it arrived. A choice: its partial end pages are then 3% of it."""
_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[bytes, list[tuple[int, bool]], bool]).decode


def host_bytes(nbytes: int) -> memoryview:
    """Private memory with unknown content.

    Much of it is mapped in one call, since faults cost more than the copy. NumPy's huge pages can
    be quicker still, but are several times slower in a virtual machine that hands them back.
    """
    if nbytes < _MAPPED:
        return np.empty(nbytes, np.uint8).data
    return memoryview(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)))


def _starts(at: int, sizes: Iterable[int]) -> list[int]:
    """Where each part begins, and last where they end. Any dtype may begin at any of these."""
    return [*accumulate((size + -size % _ALIGN for size in sizes), initial=at + -at % _ALIGN)]


class Payload:
    """A snapshot of a value.

    `host` is a manifest and then the host parts; `device` is the device parts, complete when
    `packed` fires. Tensors on a `foreign` type of device travel as host tensors.
    """

    __slots__ = ("device", "host", "packed")

    def __init__(self, codec: Codec, value: Any, foreign: str | None) -> None:
        foreign_tensors: list[torch.Tensor] = []
        if foreign is not None:
            tree = Tree(value)
            moved = {id(t): _moved(t, "cpu") for t in tree.leaves if t.device.type == foreign}
            if foreign_tensors := list(moved.values()):
                value = [tree.rebuild(moved), foreign_tensors]
        body, parts = codec.encode(value)
        layout = [(part.nbytes, part.device is not None) for part in parts]
        manifest = _encode((body, layout, bool(foreign_tensors)))
        self.host = memoryview(bytearray(_LENGTH.pack(len(manifest)) + manifest))
        self.device: torch.Tensor | None = None
        self.packed: Event = None
        if on_host := [part for part in parts if part.device is None]:
            self._pack_host(on_host)
        if on_device := [part for part in parts if part.device is not None and part.nbytes]:
            self._pack_device(on_device)

    @property
    def sizes(self) -> tuple[int, int]:
        return len(self.host), 0 if self.device is None else len(self.device)

    def _pack_host(self, parts: Sequence[Part]) -> None:
        head, at = self.host, len(self.host)
        *starts, end = _starts(at, [part.nbytes for part in parts])
        self.host = host = host_bytes(end)
        host[:at] = head
        spans = [(start, start + part.nbytes) for start, part in zip(starts, parts, strict=True)]
        packing.pack_host(host, parts, spans, at)
        host[spans[-1][1] :] = bytes(end - spans[-1][1])

    def _pack_device(self, parts: Sequence[Part]) -> None:
        backend, device = _device.backend, parts[0].device
        assert device is not None
        *starts, end = _starts(0, [part.nbytes for part in parts])
        self.device = backend.empty(end, device).zero_()
        spans = [(start, start + part.nbytes) for start, part in zip(starts, parts, strict=True)]
        stream = backend.current_stream(device)
        packing.pack_device(self.device, parts, spans, stream)
        self.packed = backend.record(stream)


class ReceivedPayload:
    """A payload's host bytes, at the receiver, which owns them."""

    def __init__(self, host: torch.Tensor, skip: int, origin: str) -> None:
        self._tensor, self._skip, self._origin = host, skip, origin
        self._host = data = bytes_of(host)[skip:]
        try:
            self._at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
            self._body, self._layout, self._has_foreign = _decode(data[_LENGTH.size : self._at])
        except (struct.error, msgspec.DecodeError) as error:
            raise CodecError(f"{origin} is damaged: {error}") from None
        self.uses_device = any(on_device for _, on_device in self._layout)

    def open(self, codec: Codec, device: torch.Tensor, foreign: str | None) -> Any:
        """The value. Keeping one of its tensors doesn't keep the memory of the rest."""
        buffers = self._buffers(device, lend=foreign is None) if self._layout else []
        value = codec.decode(self._body, buffers, self._origin)
        if not self._has_foreign:
            return value
        value, tensors = value
        return Tree(value).rebuild({id(t): _moved(t, foreign or "cpu") for t in tensors})

    def _buffers(self, device: torch.Tensor, lend: bool) -> list[memoryview | torch.Tensor]:
        """Large host parts stay where they arrived, and give their pages back when freed."""
        buffers: list[memoryview | torch.Tensor] = []
        runs: Any = self._host, bytes_of(device) if device.is_cpu else device
        starts = [
            iter(_starts(at, [nbytes for nbytes, where in self._layout if where == on_device]))
            for on_device, at in enumerate((self._at, 0))
        ]
        base = self._tensor.data_ptr() + self._skip
        edges = [base]
        for nbytes, on_device in self._layout:
            start = next(starts[on_device])
            source = runs[on_device][start : start + nbytes]
            if len(source) != nbytes:
                raise CodecError(f"{self._origin} is damaged: a part is cut short")
            if not isinstance(source, memoryview):
                buffers.append(source.clone())
            elif lend and not on_device and nbytes >= _LENT:
                edges += base + start, base + start + nbytes
                rest = self._tensor.numpy()[self._skip + start :]
                buffers.append(memory.lease(rest, nbytes, partial(discard_pages, *edges[-2:])))
            else:
                buffers.append(copy := host_bytes(nbytes))
                packing.copy(copy, source)
        if len(edges) > 1:
            edges.append(base + len(self._host))
            for low, high in zip(edges[::2], edges[1::2], strict=True):
                discard_pages(low, high)
        return buffers


def _moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    require_elements(tensor)
    moved = tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(moved, tensor.requires_grad)
    return moved.requires_grad_(tensor.requires_grad and tensor.is_leaf)
