"""What the metrics port says of a server: its health, and its figures for Prometheus.

Both are asked for on the port's threads, and must be given whatever the loops are doing. This
process's figures are read directly. A worker's come by `describe`, for which a scrape waits a
bounded time. The invariant: no old figure is passed off as new. A worker that doesn't answer has
`aiotensor_up` 0, and only what the operating system knows of it.
"""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import accumulate
from math import inf
from typing import Any, Self

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

import aiotensor as at
from aiotensor._commands.metrics_port import MetricsPort
from aiotensor._telemetry import metrics, timings
from aiotensor._telemetry.labels import BATCH_SIZES, BOUNDS
from aiotensor._transport import Address

_PATIENCE = 1.0
"""Seconds for a worker's figures, well within the 10 s that Prometheus gives a scrape."""
_SUFFIXES = {"s": "_seconds", "By": "_bytes"}
_TIMINGS = {
    "calls": ("call_duration", "status", "From the sending of a request to its handler's end"),
    "waits": ("queue_wait", "queue", "How long calls waited for their thread or their batch"),
}

Reports = dict[str, Mapping[str, Any] | None]
"""By the label `worker`: a process's "stats" and "timings", or None if it did not answer."""


class Monitor(Collector):
    """Follows one server, from before its start until after its end."""

    def __init__(self) -> None:
        self.reloads = {"ok": 0, "failed": 0}
        self._server: at.Server | None = None
        self._pool: at.Pool | None = None
        self._asking: concurrent.futures.Future[Reports] | None = None
        self._lock = threading.Lock()

    @contextmanager
    def listening(self, host: str, port: int) -> Iterator[Self]:
        """Time this process's calls, and answer on this port, which `url` then names."""
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        with MetricsPort(Address("tcp", host=host, port=port), registry, self.problem) as opened:
            self.url, timings.on = opened.url, True
            try:
                yield self
            finally:
                timings.on = False

    def serving(self, server: at.Server, service: at.Service, pool: at.Pool | None) -> None:
        """Call this on the server's loop, once it listens."""
        for name, handler in service.handlers.items():
            for each in name, *handler.methods:
                timings.expect(each)
        self._loop = asyncio.get_running_loop()
        self._pool, self._server = pool, server

    def problem(self) -> str | None:
        """Why calls should not be sent here now. Being busy is no reason: the rest are too."""
        if self._server is None:
            return "starting"
        problem = self._server.why_unhealthy()
        return problem if problem or self._pool is None else self._pool.why_unhealthy()

    def collect(self) -> Iterator[Metric]:
        pids = {str(worker.index): worker.pid for worker in self._pool or ()}
        reports: Reports = {"main": None, **dict.fromkeys(pids), **self._workers_reports()}
        reports["main"] = {"stats": metrics.stats(), "timings": timings.snapshot()}
        healthy = self.problem() is None
        yield GaugeMetricFamily("aiotensor_healthy", "Whether /healthz says ok", healthy)
        reloads = CounterMetricFamily("aiotensor_reloads", "SIGHUPs acted on", labels=["outcome"])
        for outcome, count in self.reloads.items():
            reloads.add_metric([outcome], count)
        yield reloads
        up = GaugeMetricFamily("aiotensor_up", "Whether it gave its figures", labels=["worker"])
        for worker, report in reports.items():
            up.add_metric([worker], report is not None)
        yield up
        answers = {worker: report for worker, report in reports.items() if report is not None}
        yield from _stats({worker: report["stats"] for worker, report in answers.items()})
        yield from _timings({worker: report["timings"] for worker, report in answers.items()})
        yield from _processes({"main": os.getpid(), **pids})

    def _workers_reports(self) -> Reports:
        """Scrapes share a round of questions, so they don't pile up behind a blocked loop."""
        if self._pool is None or self._loop.is_closed():
            return {}
        with self._lock:
            if self._asking is None or self._asking.done():
                self._asking = asyncio.run_coroutine_threadsafe(_ask(self._pool), self._loop)
            asking = self._asking
        try:
            return asking.result(2 * _PATIENCE)
        except (TimeoutError, concurrent.futures.CancelledError):
            return {}


async def _ask(pool: at.Pool) -> Reports:
    reports: Reports = {}

    async def ask(worker: at.Worker) -> None:
        with suppress(at.AiotensorError):
            reports[str(worker.index)] = await worker.with_options(timeout=_PATIENCE).describe()

    await asyncio.gather(*map(ask, pool))
    return reports


def _stats(stats: Mapping[str, Mapping[str, Any]]) -> Iterator[Metric]:
    for name, (kind, unit, meaning) in metrics.METRICS.items():
        make = CounterMetricFamily if kind == "total" else GaugeMetricFamily
        suffix = _SUFFIXES.get(unit, "")
        family = make(f"aiotensor_{name.removesuffix(suffix)}{suffix}", meaning, labels=["worker"])
        for worker, values in stats.items():
            if name in values:  # After a reload, a worker may have another version of aiotensor.
                family.add_metric([worker], values[name])
        yield family
    sizes = HistogramMetricFamily("aiotensor_batch_size", "Items in a batch", labels=["worker"])
    for worker, values in stats.items():
        counts = values["batch_sizes"].items()
        buckets = [
            (_as_label(bound), sum(count for size, count in counts if size <= bound))
            for bound in (*BATCH_SIZES, inf)
        ]
        sizes.add_metric([worker], buckets, sum(size * count for size, count in counts))
    yield sizes


def _timings(snapshots: Mapping[str, timings.Snapshot]) -> Iterator[Metric]:
    bounds = [_as_label(bound) for bound in (*BOUNDS, inf)]
    for what, (name, label, meaning) in _TIMINGS.items():
        labels = ["worker", "function", label]
        family = HistogramMetricFamily(f"aiotensor_{name}_seconds", meaning, labels=labels)
        for worker, snapshot in snapshots.items():
            for function, value, (*counts, seconds) in snapshot[what]:
                buckets = list(zip(bounds, accumulate(counts), strict=True))
                family.add_metric([worker, function, value], buckets, seconds)
        yield family


def _as_label(bound: float) -> str:
    return "+Inf" if bound == inf else str(float(bound))


def _processes(pids: Mapping[str, int]) -> Iterable[Metric]:
    """The client library's usual figures of a process: memory, CPU time and descriptors."""
    families: dict[str, Metric] = {}
    for worker, pid in pids.items():
        for own in ProcessCollector(pid=pid.__int__, registry=None).collect():
            family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
            for sample in own.samples:
                family.add_sample(sample.name, {"worker": worker}, sample.value)
    return families.values()
