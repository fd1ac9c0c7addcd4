"""Authenticated links between processes, which carry messages and their tensors' bytes."""

from aiotensor._buffers import memory
from aiotensor._transport.address import Address
from aiotensor._transport.connection import Link, Receiver
from aiotensor._transport.heartbeat import heart
from aiotensor._transport.limits import Limits
from aiotensor._transport.listener import Listener, dial, listen
from aiotensor._transport.writer import counters

__all__ = ["Address", "Limits", "Link", "Listener", "Receiver", "dial", "listen", "stats"]

_FIGURES = (
    "links",
    "inline_bytes",
    "socket_bytes",
    "shared_memory_bytes",
    "device_ipc_bytes",
    "shared_memory_pool_bytes",
    "device_ipc_pool_bytes",
)


def stats() -> dict[str, int]:
    """For the whole process: open links, bytes sent by each path, and the pools' sizes."""
    figures = {name: counters[name] for name in _FIGURES}
    framed = counters["framed_bytes"] + sum(link.framed for link in heart.links())
    figures["inline_bytes"] = framed - figures["socket_bytes"]
    figures["buffer_cache_bytes"] = memory.cache.nbytes
    return figures
