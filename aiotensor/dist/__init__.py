"""Awaitable collectives, objects on any backend, and async DDP hooks, on torch.distributed."""

from aiotensor.dist._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
)
from aiotensor.dist._ddp import comm_hook
from aiotensor.dist._object_collectives import (
    all_gather_object,
    broadcast_object,
    gather_object,
    scatter_object,
)

__all__ = [
    "all_gather",
    "all_gather_object",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "broadcast_object",
    "comm_hook",
    "gather",
    "gather_object",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "scatter_object",
    "send",
]
