"""`aiotensor doctor`: which of aiotensor's features work on this machine.

Where a fast path is missing, aiotensor quietly takes a slower one. So nothing here is inferred from
versions: each feature is used once, and its result is checked. One that the machine lacks is
"unavailable", with the reason. Only one that goes wrong has "failed", and the other checks go on.
"""

import asyncio
import json
import os
import platform
import secrets
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from importlib import import_module
from typing import Literal, NamedTuple

import torch
from rich.text import Text

import aiotensor as at
from aiotensor import _device
from aiotensor._commands.terminal import show
from aiotensor._internals import timer
from aiotensor._transport import segments

_TIMEOUT = 120.0
"""Seconds for one check. A worker's first import of torch may come from a slow disk."""
_ECHOES = 100
"""A generous bound. A shared buffer is asked for by one message, and used by a later one."""
_LARGE = 2 << 20
"""Bytes: enough for a tensor to travel outside its message's frame, through a shared buffer."""
_COLOURS = {"works": "green", "unavailable": "yellow", "failed": "red"}


class Finding(NamedTuple):
    check: str
    status: Literal["works", "unavailable", "failed"]
    detail: str


class _Unavailable(Exception):
    """This machine lacks something, and aiotensor does without it."""


def run(as_json: bool) -> bool:
    """Print the findings, and say whether nothing failed."""
    findings = at.run(examine())
    if as_json:
        print(json.dumps([finding._asdict() for finding in findings], indent=2))
    else:
        rows: list[list[str | Text]] = [
            [check, Text(status, _COLOURS[status]), detail] for check, status, detail in findings
        ]
        show(["Check", "Status", "Detail"], rows)
    return all(finding.status != "failed" for finding in findings)


async def examine() -> list[Finding]:
    async with AsyncExitStack() as stack:
        paths = _Paths(stack)
        checks: dict[str, Callable[[], Awaitable[str]]] = {
            "task-local state": _state,
            "fine timer": _timer,
            "devices": _devices,
            "CuPy": _cupy,
            "worker processes": paths.spawn,
            "inline": paths.inline,
            "shared memory": paths.shared_memory,
            "TCP": paths.tcp,
            "CUDA IPC": paths.device_ipc,
            "pinned staging": paths.staging,
        }
        return [await _try(name, check) for name, check in checks.items()]


async def _try(name: str, check: Callable[[], Awaitable[str]]) -> Finding:
    try:
        async with asyncio.timeout(_TIMEOUT):
            return Finding(name, "works", await check())
    except _Unavailable as reason:
        return Finding(name, "unavailable", str(reason))
    except Exception as error:
        return Finding(name, "failed", f"{type(error).__name__}: {error}")


async def _state() -> str:
    async def keeps(grad: bool) -> bool:
        with torch.set_grad_enabled(grad):
            await asyncio.sleep(0)
            return torch.is_grad_enabled() == grad

    if not all(await asyncio.gather(keeps(False), keeps(True))):
        raise RuntimeError("one task saw another's grad mode")
    return f"Python {platform.python_version()}, torch {torch.__version__}, {platform.platform()}"


async def _timer() -> str:
    fired = asyncio.Event()
    fine = timer.FineTimer(asyncio.get_running_loop(), fired.set)
    try:
        fine.start(1e-4)
        await fired.wait()
        if fine._fd < 0:
            raise _Unavailable("there is no timerfd, so devices are polled in steps of 1 ms")
    finally:
        fine.close()
    return "timerfd"


async def _devices() -> str:
    backend = _device.backend
    if not backend.device_count():
        raise _Unavailable(f"{_why_no_device()}; futures are done as soon as they are set")
    sent = _noise(_LARGE)
    for index in range(backend.device_count()):
        _compare(await at.to(await at.to(sent, index) + 1, "cpu"), sent + 1)
    devices = ", ".join(str(backend.device(index)) for index in range(backend.device_count()))
    return f"the {backend.name} backend awaited a kernel on {devices}"


def _why_no_device() -> str:
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return f"torch {torch.__version__} is built for the CPU alone, so the backend is host"
    if _device.backend.type == "cpu":
        return f"{accelerator.type} has no streams to follow, so the backend is host"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
    try:
        torch.get_device_module(accelerator).init()
    except RuntimeError as error:
        return f"{error}{hidden}"
    return f"torch finds no {accelerator.type} device{hidden}"


async def _cupy() -> str:
    if _device.backend.type != "cuda" or not _device.backend.device_count() or torch.version.hip:
        raise _Unavailable("it is for NVIDIA GPUs, and none is in use")
    try:
        cupy = import_module("cupy")
    except ImportError as error:
        extra = f"aiotensor[cuda{str(torch.version.cuda).partition('.')[0]}]"
        raise _Unavailable(f"{error}; {extra} adds quicker events and CUDA IPC") from None
    if _device.backend.name != "cupy":
        raise _Unavailable(f"CuPy {cupy.__version__} does not suit: install a newer one")
    await at.ready()
    return f"CuPy {cupy.__version__}, with torch built for CUDA {torch.version.cuda}"


class _Paths:
    """Echoes to a worker. The counters of bytes sent tell which path each took."""

    def __init__(self, stack: AsyncExitStack) -> None:
        self._stack = stack
        self._pool: at.Pool | None = None
        self._tcp: at.Peer | None = None

    @property
    def _worker(self) -> at.Pool:
        if self._pool is None:
            raise _Unavailable("not tried, for want of a worker")
        return self._pool

    async def spawn(self) -> str:
        self._pool = await self._stack.enter_async_context(at.spawn(1, _service))
        return f"one started, and answered in {await self._pool.ping() * 1e3:.1f} ms"

    async def inline(self) -> str:
        await _echo(self._worker, _noise(1024))
        return "small tensors, in the frame, over a Unix socket"

    async def shared_memory(self) -> str:
        if await _takes("shared_memory_bytes", self._worker, _noise(_LARGE)):
            return "large tensors on one host, through memfd segments"
        reason = "the worker granted no segment" if segments.available() else "there is no memfd"
        if segments.available():
            try:
                os.close(segments.create(_LARGE)[1])
            except OSError as error:
                reason = f"no segment can be made ({error})"
        raise _Unavailable(f"{reason}; large tensors go through the socket, which works")

    async def tcp(self) -> str:
        secret = secrets.token_hex()
        address = await at.rpc_call(self._worker, _listen, secret)
        self._tcp = await self._stack.enter_async_context(at.connect(address, secret=secret))
        await _echo(self._tcp, _noise(_LARGE))
        return "on loopback, with a secret"

    async def device_ipc(self) -> str:
        if await _takes("device_ipc_bytes", self._worker, await _device_noise()):
            return "device tensors on one host, through shared device buffers"
        reason = "the worker granted no buffer"
        try:
            _held, handle = await at.to_thread(_device.backend.share, _LARGE, 0)
            await at.rpc_call(self._worker, _attach, handle)
        except OSError as error:
            reason = str(error)
        raise _Unavailable(f"{reason}; device tensors go through pinned memory, which works")

    async def staging(self) -> str:
        sent = await _device_noise()
        if self._tcp is None:
            raise _Unavailable("not tried, for want of TCP")
        await _echo(self._tcp, sent)
        return "device tensors over TCP"


def _noise(nbytes: int) -> torch.Tensor:
    return torch.randint(256, (nbytes,), dtype=torch.uint8)


async def _device_noise() -> torch.Tensor:
    if not _device.backend.device_count():
        raise _Unavailable("there is no device")
    return await at.to(_noise(_LARGE), 0)


def _compare(got: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(got, expected):
        raise RuntimeError("a tensor came back changed")


async def _echo(target: at.Target, sent: torch.Tensor) -> None:
    _compare(*await at.to((await at.rpc_call(target, "echo", sent), sent), "cpu"))


async def _takes(counter: str, target: at.Target, sent: torch.Tensor) -> bool:
    before = at.stats()[counter]
    for _ in range(_ECHOES):
        await _echo(target, sent)
        if at.stats()[counter] > before:
            return True
        await asyncio.sleep(0.005)
    return False


# In the worker

_service = at.Service()
_servers: list[at.Server] = []


@_service.expose
def echo(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


async def _listen(secret: str) -> str:
    _servers.append(await at.serve(_service, "tcp://127.0.0.1:0", secret=secret))
    return _servers[-1].address


async def _attach(handle: bytes) -> None:
    await at.to_thread(_device.backend.attach, handle)
