"""Authenticated connections between processes, which carry messages and their tensors' bytes.

A `Link` is one connection. A message has a small body and any number of *parts*, the bytes of its
tensors. Messages of one *channel*, a number that the sender picks, arrive in the order sent.
docs/wire.md describes the protocol.

    listener       `listen` and `dial`, through `address`, `sockets` and `handshake`, make a link
    connection     `Link`: its socket's reader, its closing, and the parts below
    out            `send` orders messages, `send_blocks` and `send_device` capture parts as
                   `outbound` says, `writer` writes frames
    in             `frames` parses, `receive` assembles, `device_copies` uploads
    given          a result that its handler is done with, and that may need no copy
    spill          replies that wait on disk for a slow reader
    blocks         how parts share pieces of memory
    shared_memory  on one host, large parts skip the socket, by `segments` or CUDA IPC; the
                   sender's half is `sender_buffers`
    heartbeat      notices a peer that is stopped or cut off
"""

from aiotensor._buffers import memory
from aiotensor._transport.address import Address
from aiotensor._transport.connection import Link
from aiotensor._transport.delivery import Receiver
from aiotensor._transport.given import Given
from aiotensor._transport.heartbeat import heartbeats
from aiotensor._transport.limits import Limits
from aiotensor._transport.listener import Listener, dial, listen
from aiotensor._transport.outbound import Copy
from aiotensor._transport.writer import counters

__all__ = [
    "Address",
    "Copy",
    "Given",
    "Limits",
    "Link",
    "Listener",
    "Receiver",
    "dial",
    "listen",
    "stats",
]

_COUNTERS = (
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
    metrics = {name: counters[name] for name in _COUNTERS}
    framed = counters["framed_bytes"] + sum(link.framed for link in heartbeats.links())
    metrics["inline_bytes"] = framed - metrics["socket_bytes"]
    metrics["buffer_cache_bytes"] = memory.cache.nbytes
    return metrics
