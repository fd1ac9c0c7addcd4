"""`spawn`: checking its arguments, and fixing what every worker will start from."""

import asyncio
import copy
import os
import secrets
import sys
from collections.abc import Callable, Iterable

import torch

from aiotensor import _device
from aiotensor._pool.handle import PoolConfig, services
from aiotensor._pool.pool import Device, Pool
from aiotensor._pool.process import Environment
from aiotensor._pool.recipe import WorkerSpec
from aiotensor._rpc import Opening, Options, Service
from aiotensor._rpc.client import seconds
from aiotensor._state import refuse_mode_decorated_async
from aiotensor._transport import Limits


def spawn(
    n: int,
    service: Service | None = None,
    *,
    devices: Device | Iterable[Device] | None = None,
    init: Callable[[], object] | None = None,
    device: Device | None = None,
    timeout: float | None = 300,
    limits: Limits | None = None,
) -> Opening[Pool]:
    """Start `n` worker processes. Await it, or use `async with`.

    A worker that dies, is stopped or has a device fault is replaced. No call is ever sent twice.

    Args:
        service: What the workers expose by name. Any other function or class can be sent to them.
        devices: The workers' devices, dealt in turn. By default every GPU, or else the CPU.
        init: Runs in each worker before it takes calls, and may be async. Handlers start from the
            torch state that it leaves. If it raises, so does this.
        device: Where device tensors in replies land, in this process. By default its current one.
        timeout: Seconds for each call, also through a handle that is sent on; None is no limit.
        limits: Bounds on sizes and times, for each worker.
    """
    if not isinstance(n, int) or isinstance(n, bool):
        raise TypeError(f"spawn takes the number of workers first, not a {type(n).__name__}")
    if n < 1:
        raise ValueError(f"a pool needs at least 1 worker, not {n}")
    if not isinstance(service, Service | None):
        raise TypeError(
            f"spawn takes an aiotensor.Service, not a {type(service).__name__}; "
            "a function for each worker to run first goes in init="
        )
    if init is not None:
        if not callable(init):
            if asyncio.iscoroutine(init):
                init.close()
            raise TypeError(f"init= takes a function, as in init=load, not a {type(init).__name__}")
        refuse_mode_decorated_async(init)
    dealt = _deal(devices, n)
    if device is not None:
        _device.backend.index(device)
    family = PoolConfig(secrets.token_hex(8), limits or Limits(), Options(seconds(timeout)).timeout)
    recipe = WorkerSpec.of(service or Service(), init, family)
    # What is exposed later is not in the workers, so it must travel like any other function.
    known = services[family.key] = copy.copy(service or Service())
    threads = str(max(1, torch.get_num_threads() // n))
    surroundings = Environment(
        {"OMP_NUM_THREADS": threads, **os.environ}, os.getcwd(), list(map(str, sys.path))
    )

    async def start() -> Pool:
        return await Pool(known, recipe, device)._open(dealt, surroundings)

    return Opening("spawn", start())


def _deal(devices: Device | Iterable[Device] | None, n: int) -> list[int | None]:
    backend = _device.backend
    if devices is None:
        devices = range(backend.device_count()) or "cpu"
    if isinstance(devices, torch.device | str | int):
        devices = [devices]
    indices = [backend.index(device) for device in devices]
    if not indices:
        raise ValueError("devices= is empty: name at least one, or leave it out")
    return [indices[worker % len(indices)] for worker in range(n)]
