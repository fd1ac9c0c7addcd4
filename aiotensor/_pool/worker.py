"""The program that a worker process runs."""

import asyncio
import gc
import inspect
import io
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from types import ModuleType

import torch

from aiotensor import _device
from aiotensor._codec import Codec
from aiotensor._futures.runtime import run
from aiotensor._pool.handle import services
from aiotensor._pool.health import devices_work
from aiotensor._pool.recipe import WorkerSpec, receive, send
from aiotensor._pool.script import Reducer
from aiotensor._rpc import Server, serve
from aiotensor._transport.sockets import track

_CHECK_EVERY = 1.0
"""A fault is looked for whenever a call fails, and this often for those that fail none."""
_SPREAD = 0.5
"""How long a SIGTERM that is sent to every process may take to reach the guard as well."""
_NEVER = 1e9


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
    recipe, device, address = await receive(control)
    try:
        server = await _prepare(recipe, device, address)
    except BaseException as error:
        await send(control, Codec(trusted=True).encode_error(error))
        return
    del recipe
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, loop.call_later, _SPREAD, _terminated, server, guard)
    await send(control, None)
    watcher = asyncio.create_task(_until_dismissed(control))
    watcher.add_done_callback(lambda _: server._stopping.set())
    await server._stopping.wait()
    await server.aclose()


def _terminated(server: Server, guard: socket.socket) -> None:
    """A SIGTERM for every process has reached the parent, which needs workers while it drains."""
    with suppress(BlockingIOError):
        if guard.recv(64):
            return
    server._stopping.set()


async def _prepare(recipe: WorkerSpec, device: int | None, address: str) -> Server:
    """Run `init` in this task, so that handlers start from the state that it leaves."""
    if device:  # Device 0 is current already, and a worker that never uses it needs no context.
        torch.accelerator.set_device_index(device)
    service, init = recipe.open(device)
    services[recipe.family.key] = service
    if init is not None and inspect.isawaitable(result := init()):
        await result
    # A parent that is suspended has not died. If it does die, the guard ends this process.
    limits = replace(recipe.family.limits, heartbeat_timeout=_NEVER)
    server = await serve(
        service, address, trusted=True, device="cpu" if device is None else None, limits=limits
    )
    server._codec.reducer = Reducer(server._codec, parent=False)
    server.healthy = devices_work
    return server


async def _until_dismissed(control: socket.socket) -> None:
    """Return when the parent hangs up or a device faults."""
    hung_up = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(control, 1))
    period = _CHECK_EVERY if _device.backend.device_count() else None
    try:
        while not hung_up.done() and devices_work():
            await asyncio.wait([hung_up], timeout=period)
    finally:
        hung_up.cancel()
