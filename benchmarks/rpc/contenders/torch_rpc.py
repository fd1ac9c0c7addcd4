"""torch.distributed.rpc, its futures awaited from the loop."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from torch.distributed import rpc

from benchmarks.rpc.contenders import Client, Setup
from benchmarks.rpc.handlers import HANDLERS

_NAMES = "caller", "callee"


def _join(setup: Setup, rank: int) -> None:
    # By default the store listens on every interface, and the rest on the host name's.
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{setup.folder}/store",
        # The default, shared memory, spins on a core in each process.
        _transports=["uv"] if setup.tuned or setup.link == "tcp" else None,
        _channels=["mpt_uv", "basic"] if setup.link == "tcp" else None,
    )
    if setup.link == "cuda":
        options.set_device_map(_NAMES[1 - rank], {0: 0})
    rpc.init_rpc(_NAMES[rank], rank=rank, world_size=2, rpc_backend_options=options)


def serve(setup: Setup) -> None:
    _join(setup, 1)
    threading.Event().wait()


@asynccontextmanager
async def connect(setup: Setup) -> AsyncIterator[Client]:
    _join(setup, 0)
    loop = asyncio.get_running_loop()
    callee = rpc.get_worker_info("callee")

    async def call(name: str, value: Any) -> Any:
        done = loop.create_future()
        reply = rpc.rpc_async(callee, HANDLERS[name], (value,))
        reply.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set_result, None))
        await done
        return reply.wait()  # This also orders the current stream after the reply.

    yield Client(call)
    rpc.shutdown(graceful=False)
