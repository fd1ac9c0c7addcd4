"""What a parent tells a new worker, and how the two talk before there is a link."""

import asyncio
import pickle
import socket
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from aiotensor import _device
from aiotensor._codec import Codec
from aiotensor._errors import CodecError
from aiotensor._pool import script, settings
from aiotensor._pool.handle import PoolConfig
from aiotensor._rpc import Service
from aiotensor._rpc.messages import copy_parts
from aiotensor._state import default_modes

_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, eq=False)
class WorkerSpec:
    """A service and its `init` as they were at `spawn`, so that a replacement is like the rest."""

    family: PoolConfig
    argv: list[str]
    package: str | None
    settings: dict[str, Any]
    body: bytes
    parts: list[tuple[Any, bool]]
    """Each part's bytes, and whether they were on a device."""

    @classmethod
    def of(cls, service: Service, init: Callable[[], object] | None, family: PoolConfig) -> Self:
        codec = Codec(trusted=True, max_bytes=sys.maxsize)
        codec.reducer = script.Reducer(codec, parent=True)
        with default_modes():
            try:
                start, held = script.for_workers([service, init])
            except pickle.PicklingError as error:
                raise CodecError(f"can't start the workers: {error}") from error
            body, parts = codec.encode(start)
            kept = [(p.tensor.cpu().numpy(), p.device is not None) for p in copy_parts(parts)]
        package = getattr(sys.modules["__main__"], "__package__", None)
        recipe = cls(family, list(sys.argv), package, settings.read(), body, kept)
        script.keep(recipe, held)
        return recipe

    def open(self, device: int | None) -> tuple[Service, Callable[[], object] | None]:
        """The service and `init`, with their device tensors on `device`. Imports their modules."""
        sys.argv[:] = self.argv
        sys.modules["__main__"].__package__ = self.package
        settings.write(self.settings)
        script.send_to_children_by_value()
        buffers = [
            torch.from_numpy(data).to(_device.backend.device(device))
            if on_device and device is not None
            else memoryview(data)
            for data, on_device in self.parts
        ]
        self.parts.clear()
        codec = Codec(trusted=True, max_bytes=sys.maxsize)
        service, init = codec.decode(self.body, buffers, "spawn")
        return service, init


async def send(sock: socket.socket, value: object) -> None:
    """Only for a socket pair between a parent and its own child."""
    loop, data = asyncio.get_running_loop(), pickle.dumps(value, protocol=5)
    await loop.sock_sendall(sock, _LENGTH.pack(len(data)))
    await loop.sock_sendall(sock, data)


async def receive(sock: socket.socket) -> Any:
    """What the other end gave to `send`. Raises `ConnectionError` if it has hung up."""
    (length,) = _LENGTH.unpack(await _read(sock, _LENGTH.size))
    return pickle.loads(await _read(sock, length))


async def _read(sock: socket.socket, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    rest = memoryview(data)
    while rest:
        if not (got := await asyncio.get_running_loop().sock_recv_into(sock, rest)):
            raise ConnectionResetError("the other process hung up")
        rest = rest[got:]
    return data
