"""The program that a worker process runs, and the `WorkerSpec` that it starts from.

The worker reads its spec from the control socket, runs `init`, listens, and answers with None or
with the error. It then serves until the parent hangs up, its device faults or it is told to stop.
The spec is fixed at `spawn`, so a replacement starts as the first workers did.
"""

import asyncio
import gc
import inspect
import io
import logging
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Self

import anyio
import torch

from aiotensor import _device
from aiotensor._codec import Codec
from aiotensor._errors import CodecError, DeviceError
from aiotensor._futures.runtime import run
from aiotensor._pool import pickling
from aiotensor._pool.handle import PoolConfig, Workers, services
from aiotensor._pool.inherited import Inherited
from aiotensor._pool.process import INDEX_VARIABLE, receive, send
from aiotensor._rpc import Server, Service, serve
from aiotensor._rpc.loans import HandleCodec
from aiotensor._rpc.messages import copy_parts
from aiotensor._state import default_modes
from aiotensor._transport.sockets import track

_CHECK_EVERY = 1.0
"""Seconds between checks for a device fault that has failed no call. A failed call checks too."""
_SIGTERM_DELAY = 0.5
"""How long a SIGTERM that is sent to every process may take to reach the guard as well."""
_NEVER = 1e9
"""Seconds, for a timeout that is never to expire: about 30 years."""


@dataclass(frozen=True, eq=False)
class WorkerSpec:
    """A service and its `init` as they were at `spawn`, so that a replacement is like the rest."""

    config: PoolConfig
    inherited: Inherited
    body: bytes
    parts: list[tuple[Any, bool]]
    """Each part's bytes, and whether they were on a device."""

    @classmethod
    def of(cls, service: Service, init: Callable[[], object] | None, config: PoolConfig) -> Self:
        codec = HandleCodec(trusted=True, max_bytes=sys.maxsize)
        codec.realm = Workers.of(config)
        codec.reducer = pickling.Reducer(codec, parent=True)
        with default_modes():
            try:
                start, held = pickling.for_workers([service, init])
            except pickle.PicklingError as error:
                raise CodecError(f"can't start the workers: {error}") from error
            body, parts = codec.encode(start)
            kept = [(p.tensor.cpu().numpy(), p.device is not None) for p in copy_parts(parts)]
        spec = cls(config, Inherited(), body, kept)
        pickling.keep(spec, held)
        return spec

    def open(self, device: int | None) -> tuple[Service, Callable[[], object] | None]:
        """The service and `init`, with their device tensors on `device`. Imports their modules."""
        self.inherited.apply(int(os.environ[INDEX_VARIABLE]))
        pickling.send_to_children_by_value()
        buffers = [
            torch.from_numpy(data).to(_device.backend.device(device))
            if on_device and device is not None
            else memoryview(data)
            for data, on_device in self.parts
        ]
        self.parts.clear()
        codec = HandleCodec(trusted=True, max_bytes=sys.maxsize)
        codec.realm = Workers.of(self.config)
        service, init = codec.decode(self.body, buffers, "spawn")
        return service, init


def main(to_parent: int, from_guard: int) -> None:
    sys.modules["__main__"] = ModuleType("__main__")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A worker may be killed at any time.
    with _adopt(to_parent) as control, _adopt(from_guard) as guard, suppress(ConnectionError):
        run(_work(control, guard))


def _adopt(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return track(socket.socket(fileno=descriptor))


async def _work(control: socket.socket, guard: socket.socket) -> None:
    gc.freeze()  # Otherwise each full collection holds the loop for 0.1 s over torch's modules.
    spec, device, address = await receive(control)
    try:
        server = await _prepare(spec, device, address)
    except BaseException as error:
        await send(control, Codec(trusted=True).encode_error(error))
        return
    del spec
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(
        signal.SIGTERM, loop.call_later, _SIGTERM_DELAY, _terminated, server, guard
    )
    await send(control, None)
    watcher = asyncio.create_task(_until_hang_up_or_fault(control))
    watcher.add_done_callback(lambda _: server._stopping.set())
    await server._stopping.wait()
    await server.aclose()


def _terminated(server: Server, guard: socket.socket) -> None:
    """A SIGTERM for every process has reached the parent, which needs workers while it drains."""
    with suppress(BlockingIOError):
        if guard.recv(64):
            return
    server._stopping.set()


async def _prepare(spec: WorkerSpec, device: int | None, address: str) -> Server:
    """Run `init` in this task, so that handlers start from the state that it leaves."""
    if device:  # Device 0 is current already, and a worker that never uses it needs no context.
        torch.accelerator.set_device_index(device)
    service, init = spec.open(device)
    services[spec.config.key] = service
    if init is not None and inspect.isawaitable(result := init()):
        await result
    # A parent that is suspended has not died. If it does die, the guard ends this process.
    limits = replace(spec.config.limits, heartbeat_timeout=_NEVER)
    server = await serve(
        service, address, trusted=True, device="cpu" if device is None else None, limits=limits
    )
    server._codec.reducer = pickling.Reducer(server._codec, parent=False)
    Workers.serve_as_worker(server, spec.config)
    server.healthy = devices_work
    return server


async def _until_hang_up_or_fault(control: socket.socket) -> None:
    """Return when the parent hangs up or a device faults."""
    period = _CHECK_EVERY if _device.backend.device_count() else None
    while devices_work():
        with anyio.move_on_after(period):
            with suppress(OSError):
                await asyncio.get_running_loop().sock_recv(control, 1)
            return


def devices_work() -> bool:
    """False, with the cause logged, once a device has faulted."""
    try:
        _device.backend.check()
    except DeviceError as error:
        logging.getLogger("aiotensor").error("process %d stops serving: %s", os.getpid(), error)
        return False
    return True
