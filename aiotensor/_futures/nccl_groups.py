"""What a process group can tell of its NCCL works, and they can't tell themselves.

Aborting a communicator ends its kernels with no data, and their works then read as completed. The
watchdog notes an error on the group before it aborts, and gives each later work a true verdict.
After any other abort it calls them successes, and with blocking waits there is no watchdog at all.
So a work counts as a success only if its group is found alive *after* the work has completed.
"""

import math
import os
import weakref
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from aiotensor import _device

_TRUE = ("1", "y", "yes", "t", "true")  # As c10d reads its variables.


class _Group:
    """One group's NCCL backend."""

    def __init__(self, group: Any, backend: Any) -> None:
        self._group, self.backend = weakref.ref(group), backend
        setting = os.getenv("TORCH_NCCL_BLOCKING_WAIT") or os.getenv("NCCL_BLOCKING_WAIT", "")
        self.blocking = setting.lower() in _TRUE

    def is_registered(self) -> bool:
        return self._group() in dist.distributed_c10d._world.pg_map

    def has_error(self) -> bool:
        return bool(self.backend.get_error().value)

    def has_ended(self) -> bool:
        """Whether it was aborted or destroyed. During an abort, this waits for the abort's end."""
        devices = _device.backend
        try:
            for device in devices.active_devices():
                with devices.on_device(device):
                    self.backend._comm_ptr()
        except dist.DistBackendError:
            return True
        return not self.is_registered()


_known: weakref.WeakKeyDictionary[Any, _Group | None] = weakref.WeakKeyDictionary()


def _nccl_of(group: Any) -> _Group | None:
    if group not in _known:
        backend = None
        with suppress(RuntimeError, AttributeError):  # It has no backend for these devices.
            backend = group._get_backend(torch.device(_device.backend.type))
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG wraps it.
        _known[group] = _Group(group, backend) if hasattr(backend, "_comm_ptr") else None
    return _known[group]


class Owners:
    """The NCCL groups to which a work that was just issued may belong: `group`, or else any."""

    __slots__ = ("_groups", "_suspects")

    def __init__(self, group: Any = None) -> None:
        groups = {*dist.distributed_c10d._world.pg_map, *_known} if group is None else (group,)
        self._groups = self._suspects = list(filter(None, map(_nccl_of, groups)))
        if len(self._groups) > 1:  # A group that has ended takes no work.
            self._suspects = [each for each in self._groups if not each.has_ended()] or self._groups

    def __bool__(self) -> bool:
        return bool(self._groups)

    def blocking_timeout(self) -> float:
        """Seconds after which the work's `wait` must be called, since nothing else times it out."""
        blocking = (each.backend.options._timeout for each in self._suspects if each.blocking)
        return min((timeout.total_seconds() for timeout in blocking), default=math.inf)

    def watchdog_has_failed(self) -> bool:
        """If so, only its verdict tells whether a completed work has succeeded."""
        return any(each.has_error() and each.is_registered() for each in self._groups)

    def ended_unwatched(self) -> bool:
        """If so, nothing tells whether a completed work has succeeded."""
        return any(
            each.has_ended() and not (each.has_error() and each.is_registered())
            for each in self._suspects
        )
