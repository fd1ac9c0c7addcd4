"""What torch.distributed knows of its process groups, and tells only in private calls.

Without these, a collective that was overtaken or aborted would read as a success with wrong data.
They only read: none issues an operation or changes a group.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from aiotensor._internals import startup_check


def registered_groups() -> Collection[Any]:
    """The groups that have not been destroyed. A `Work` doesn't name its own, so all are asked."""
    return dist.distributed_c10d._world.pg_map


def sequence_counters(group: Any) -> list[Callable[[], int]]:
    """For each of a group's backends that can tell: how many operations it has been given.

    A count that has moved shows that one of torch's functions came between two of ours.
    """
    counters = {}
    for backend in _backends_of(group):
        with suppress(RuntimeError):
            backend._get_sequence_number_for_group()
            counters[backend.name()] = backend._get_sequence_number_for_group
    return list(counters.values())


def compares_calls(group: Any) -> bool:
    """Whether issuing a collective blocks until every rank has, to see that they agree.

    torch wraps a group's backends in that check under `TORCH_DISTRIBUTED_DEBUG=DETAIL`.
    """
    return any(hasattr(backend, "wrapped_pg") for backend in _backends_of(group))


def _backends_of(group: Any) -> list[Any]:
    backends = []
    for kind in getattr(group, "_device_types", ()):  # A bare backend has none.
        with suppress(RuntimeError):
            backends.append(group._get_backend(kind))
    return backends


def nccl_backend(group: Any, device_type: str) -> Any:
    """The group's backend for these devices, if that is NCCL. Otherwise None."""
    backend = None
    with suppress(RuntimeError, AttributeError):  # It has no backend for these devices.
        backend = group._get_backend(torch.device(device_type))
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it.
    return backend if hasattr(backend, "_comm_ptr") else None


def require_communicator(backend: Any) -> None:
    """Raise `DistBackendError` if NCCL's communicator for the current device was aborted."""
    backend._comm_ptr()


def timeout_of(backend: Any) -> timedelta:
    """How long an NCCL backend lets a collective take."""
    timeout: timedelta = backend.options._timeout
    return timeout


def source_rank(work: Any) -> int:
    """The group rank that a finished receive from any rank came from."""
    return int(work._source_rank())


def _check() -> None:
    """Making a group would open sockets, so only the classes are looked at."""
    c10d: Any = torch._C._distributed_c10d
    len(registered_groups())
    wanted = [
        (c10d.ProcessGroup, "_device_types"),
        (c10d.ProcessGroup, "_get_backend"),
        (c10d.Backend, "_get_sequence_number_for_group"),
        (c10d.Work, "_source_rank"),
    ]
    if dist.is_nccl_available():
        wanted += (c10d.ProcessGroupNCCL, "_comm_ptr"), (c10d.ProcessGroupNCCL.Options, "_timeout")
    for owner, name in wanted:
        getattr(owner, name)


if dist.is_available():
    with startup_check("torch.distributed's process groups"):
        _check()
