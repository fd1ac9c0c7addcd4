"""`stats`: every figure's name and meaning. Each floor that keeps some adds a source."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from aiotensor._observe import lag


class Figure(NamedTuple):
    kind: Literal["level", "total"]
    """A total only grows."""
    unit: str
    """As OpenTelemetry spells it."""
    meaning: str


FIGURES = {
    "pending_events": Figure("level", "{event}", "Device events that futures wait for"),
    "oldest_event_age": Figure("level", "s", "How long the oldest of those has been pending"),
    "loop_lag": Figure("level", "s", "How late the event loop last ran a timer"),
    "loop_lag_max": Figure("level", "s", "The worst loop lag of the last minute"),
    "calls_in_flight": Figure("level", "{call}", "Calls and streams made here, not yet answered"),
    "calls_running": Figure("level", "{call}", "Requests whose handlers have yet to end"),
    "calls_served": Figure("total", "{call}", "Requests whose handlers have ended"),
    "streams": Figure("level", "{stream}", "Streams being served"),
    "remote_objects": Figure("level", "{object}", "Objects held for callers"),
    "clients": Figure("level", "{connection}", "Connections being served"),
    "links": Figure("level", "{connection}", "Open connections, in either direction"),
    "inline_bytes": Figure("total", "By", "Sent inside frames, headers included"),
    "socket_bytes": Figure("total", "By", "Sent beside frames, through sockets"),
    "shared_memory_bytes": Figure("total", "By", "Sent through shared memory"),
    "device_ipc_bytes": Figure("total", "By", "Sent through CUDA IPC"),
    "shared_memory_pool_bytes": Figure("level", "By", "Shared memory that peers may write"),
    "device_ipc_pool_bytes": Figure("level", "By", "Device memory that peers may write"),
    "buffer_cache_bytes": Figure("level", "By", "Free private buffers that are kept warm"),
    "pools": Figure("level", "{pool}", "Open worker pools"),
    "workers": Figure("level", "{worker}", "Workers that are ready"),
    "workers_busy": Figure("level", "{worker}", "Workers with a call in flight"),
    "workers_starting": Figure("level", "{worker}", "Workers that are not ready yet"),
    "workers_failed": Figure("level", "{worker}", "Workers that could not be replaced"),
    "worker_restarts": Figure("total", "{worker}", "Workers that were replaced"),
    "batch_queue": Figure("level", "{call}", "Calls that wait for a batch"),
    "batches": Figure("total", "{batch}", "Batches run"),
    "batched_calls": Figure("total", "{call}", "Items in those batches"),
}

sources: list[Callable[[], Mapping[str, Any]]] = [lag.figures]
"""Any thread may call them. A floor that was never imported has nothing to count."""


def stats() -> dict[str, Any]:
    """This process's live figures, by name: numbers, and `batch_sizes`, a count for each size.

    Any thread may call this. Loop lag is measured from the first call on, for as long as calls
    keep coming: a process that never asks is never woken for it.
    """
    figures: dict[str, Any] = {**dict.fromkeys(FIGURES, 0), "batch_sizes": {}}
    for source in sources:
        figures.update(source())
    return figures
