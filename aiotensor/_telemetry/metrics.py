"""`stats`: every figure's name and meaning. Each floor that keeps some adds a source."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from aiotensor._telemetry import lag


class Metric(NamedTuple):
    kind: Literal["level", "total"]
    """A total only grows."""
    unit: str
    """As OpenTelemetry spells it."""
    meaning: str


METRICS = {
    "pending_events": Metric("level", "{event}", "Device events that futures wait for"),
    "oldest_event_age": Metric("level", "s", "How long the oldest of those has been pending"),
    "loop_lag": Metric("level", "s", "How late the event loop last ran a timer"),
    "loop_lag_max": Metric("level", "s", "The worst loop lag of the last minute"),
    "calls_in_flight": Metric("level", "{call}", "Calls and streams made here, not yet answered"),
    "calls_running": Metric("level", "{call}", "Requests whose handlers have yet to end"),
    "calls_served": Metric("total", "{call}", "Requests whose handlers have ended"),
    "streams": Metric("level", "{stream}", "Streams being served"),
    "remote_objects": Metric("level", "{object}", "Objects held for callers"),
    "clients": Metric("level", "{connection}", "Connections being served"),
    "links": Metric("level", "{connection}", "Open connections, in either direction"),
    "inline_bytes": Metric("total", "By", "Sent inside frames, headers included"),
    "socket_bytes": Metric("total", "By", "Sent beside frames, through sockets"),
    "shared_memory_bytes": Metric("total", "By", "Sent through shared memory"),
    "device_ipc_bytes": Metric("total", "By", "Sent through CUDA IPC"),
    "shared_memory_pool_bytes": Metric("level", "By", "Shared memory that peers may write"),
    "device_ipc_pool_bytes": Metric("level", "By", "Device memory that peers may write"),
    "buffer_cache_bytes": Metric("level", "By", "Free private buffers that are kept warm"),
    "pools": Metric("level", "{pool}", "Open worker pools"),
    "workers": Metric("level", "{worker}", "Workers that are ready"),
    "workers_busy": Metric("level", "{worker}", "Workers with a call in flight"),
    "workers_starting": Metric("level", "{worker}", "Workers that are not ready yet"),
    "workers_failed": Metric("level", "{worker}", "Workers that could not be replaced"),
    "worker_restarts": Metric("total", "{worker}", "Workers that were replaced"),
    "batch_queue": Metric("level", "{call}", "Calls that wait for a batch"),
    "batches": Metric("total", "{batch}", "Batches run"),
    "batched_calls": Metric("total", "{call}", "Items in those batches"),
}

sources: list[Callable[[], Mapping[str, Any]]] = [lag.figures]
"""Any thread may call them. A floor that was never imported has nothing to count."""


def stats() -> dict[str, Any]:
    """This process's live figures, by name: numbers, and `batch_sizes`, a count for each size.

    Any thread may call this. Loop lag is measured from the first call on, for as long as calls
    keep coming: a process that never asks is never woken for it.
    """
    figures: dict[str, Any] = {**dict.fromkeys(METRICS, 0), "batch_sizes": {}}
    for source in sources:
        figures.update(source())
    return figures
