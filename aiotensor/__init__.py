"""An asyncio-native tensor runtime. Names load on first use, so this imports no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from aiotensor._errors import (
    AiotensorError,
    AuthError,
    CodecError,
    DeadlineExceeded,
    DeviceError,
    Overloaded,
    PeerLost,
    RemoteError,
)

if TYPE_CHECKING:
    from aiotensor import dist as dist
    from aiotensor._batching.batched import batched as batched
    from aiotensor._buffers.transfer import to as to
    from aiotensor._codec.adapted import register as register
    from aiotensor._futures.future import Future as Future
    from aiotensor._futures.future import ready as ready
    from aiotensor._futures.future import wrap as wrap
    from aiotensor._futures.runtime import run as run
    from aiotensor._futures.runtime import runtime as runtime
    from aiotensor._futures.streams import Context as Context
    from aiotensor._futures.streams import current_context as current_context
    from aiotensor._futures.streams import stream as stream
    from aiotensor._futures.threads import offload as offload
    from aiotensor._futures.threads import to_thread as to_thread
    from aiotensor._pool.handle import Worker as Worker
    from aiotensor._pool.pool import Pool as Pool
    from aiotensor._pool.pool import spawn as spawn
    from aiotensor._rpc.autograd import backward as backward
    from aiotensor._rpc.client import Target as Target
    from aiotensor._rpc.client import rpc_call as rpc_call
    from aiotensor._rpc.fan_out import rpc_all as rpc_all
    from aiotensor._rpc.peer import Peer as Peer
    from aiotensor._rpc.peer import connect as connect
    from aiotensor._rpc.remote import RemoteObject as RemoteObject
    from aiotensor._rpc.remote import remote as remote
    from aiotensor._rpc.server import Server as Server
    from aiotensor._rpc.server import serve as serve
    from aiotensor._rpc.service import Service as Service
    from aiotensor._rpc.sharing import share as share
    from aiotensor._rpc.streaming import RemoteStream as RemoteStream
    from aiotensor._rpc.streaming import rpc_stream as rpc_stream
    from aiotensor._rpc.sync import BlockingPeer as BlockingPeer
    from aiotensor._rpc.sync import BlockingStream as BlockingStream
    from aiotensor._rpc.sync import connect_sync as connect_sync
    from aiotensor._telemetry.metrics import stats as stats
    from aiotensor._transport.limits import Limits as Limits
    from aiotensor.dist._job import Job as Job
    from aiotensor.dist._job import join as join

_HOMES = {
    "BlockingPeer": "_rpc.sync",
    "BlockingStream": "_rpc.sync",
    "Context": "_futures.streams",
    "Future": "_futures.future",
    "Job": "dist._job",
    "Limits": "_transport.limits",
    "Peer": "_rpc.peer",
    "Pool": "_pool.pool",
    "RemoteObject": "_rpc.remote",
    "RemoteStream": "_rpc.streaming",
    "Server": "_rpc.server",
    "Service": "_rpc.service",
    "Target": "_rpc.client",
    "Worker": "_pool.handle",
    "connect": "_rpc.peer",
    "connect_sync": "_rpc.sync",
    "backward": "_rpc.autograd",
    "batched": "_batching.batched",
    "current_context": "_futures.streams",
    "join": "dist._job",
    "offload": "_futures.threads",
    "ready": "_futures.future",
    "register": "_codec.adapted",
    "remote": "_rpc.remote",
    "rpc_all": "_rpc.fan_out",
    "rpc_call": "_rpc.client",
    "rpc_stream": "_rpc.streaming",
    "run": "_futures.runtime",
    "runtime": "_futures.runtime",
    "serve": "_rpc.server",
    "share": "_rpc.sharing",
    "spawn": "_pool.pool",
    "stats": "_telemetry.metrics",
    "stream": "_futures.streams",
    "to": "_buffers.transfer",
    "to_thread": "_futures.threads",
    "wrap": "_futures.future",
}

__all__ = [
    "AiotensorError",
    "AuthError",
    "CodecError",
    "DeadlineExceeded",
    "DeviceError",
    "Overloaded",
    "PeerLost",
    "RemoteError",
]

if not TYPE_CHECKING:
    __all__ += [*_HOMES, "dist"]

    def __getattr__(name: str) -> Any:
        if name == "dist":
            return importlib.import_module("aiotensor.dist")
        if name not in _HOMES:
            raise AttributeError(f"module 'aiotensor' has no attribute {name!r}")
        value = getattr(importlib.import_module(f"aiotensor.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)
