"""Batched serving beside hand-written asyncio. Run: python -m benchmarks.serving [TABLE ...]

Needs CUDA. Every contender has the same model and batch limit, and its results are compared with
direct calls'. The contenders take turns, and each figure is the median run, with the worst.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import uvloop

import aiotensor as at
from benchmarks.serving import models
from benchmarks.serving.contenders import Eager, Graphed, as_arrays, capture_all, ours
from benchmarks.serving.load import Run, check, drive
from benchmarks.serving.models import BATCH, DEVICE, Workload
from benchmarks.serving.remote import WAYS, Remote
from benchmarks.tables import header, row

Measure = Callable[[int, float, float], Run]
"""Takes the number of clients, and the seconds to measure and to warm up."""


def with_ours(work: Workload, fn: Any) -> Measure:
    return lambda *load: at.run(drive(fn, work.items, *load))


def by_hand(work: Workload, make: Callable[..., Any], option: Any) -> Measure:
    items = [*map(as_arrays, work.items)]

    async def measure(*load: Any) -> Run:
        return await drive(make(work, option), items, *load)

    return lambda *load: uvloop.run(measure(*load))


def table(title: str, work: Workload, ways: dict[str, Measure], loads: tuple[int, ...]) -> None:
    expected, runs = work.expected(), dict[tuple[str, int], list[Run]]()
    for _ in range(options.runs):
        for clients in loads:
            for name, measure in ways.items():
                run = measure(clients, options.seconds * (0.5 if clients == 1 else 1), options.warm)
                check(run.results, expected)
                runs.setdefault((name, clients), []).append(run)

    def figure(values: list[float], worst: Any, form: str) -> str:
        return f"{statistics.median(values):{form}} ({worst(values):{form}})"

    columns = ["Alone, ms" if each == 1 else f"{each} clients, /s" for each in loads]
    header(title, *columns, f"Ping p99 with {loads[-1]}, ms")
    for name in ways:
        cells = [
            figure([run.latency for run in runs[name, 1]], max, ".3f")
            if clients == 1
            else figure([run.rate for run in runs[name, clients]], min, ",.0f")
            for clients in loads
        ]
        row(name, *cells, figure([run.ping for run in runs[name, loads[-1]]], max, ".1f"))


def warmed(work: Workload) -> Any:
    """`graphs=True`, with the time and memory that its graphs took."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    fn, start, free = ours(work, graphs=True), time.perf_counter(), torch.cuda.mem_get_info()[0]
    at.run(fn.warm_up(*work.items[: 1024 if work.widths else 1]))
    torch.cuda.empty_cache()
    seconds, taken = time.perf_counter() - start, (free - torch.cuda.mem_get_info()[0]) >> 20
    print(f"\n{work.name}: warm_up took {seconds:.1f} s, and {taken} MiB of the device")
    return fn


def sentences(work: Workload, loads: tuple[int, ...], threads: tuple[int, ...]) -> None:
    ways = {
        "aiotensor, `graphs=True`": with_ours(work, warmed(work)),
        "by hand, graphs": by_hand(work, Graphed, capture_all(work)),
    }
    if threads:
        ways["aiotensor, eager"] = with_ours(work, ours(work, graphs=False))
    table(work.name, work, ways | eager_ways(work, threads), loads)


def eager_ways(work: Workload, threads: tuple[int, ...]) -> dict[str, Measure]:
    names = {each: f"{each} in `to_thread`" if each else "on the loop" for each in threads}
    return {f"by hand, eager, {names[each]}": by_hand(work, Eager, each) for each in threads}


def images() -> None:
    work = models.resnet()
    resident, graph = torch.stack(work.items[:BATCH]).to(DEVICE), torch.cuda.CUDAGraph()
    work.model(resident)
    with torch.cuda.graph(graph):
        work.model(resident)

    def ceiling(run: Callable[[], object]) -> str:
        rates = []
        for _ in range(options.runs):
            start = time.perf_counter()
            for _ in range(25):
                run()
            torch.cuda.synchronize()
            rates.append(25 * BATCH / (time.perf_counter() - start))
        return f"{statistics.median(rates):,.0f}/s"

    ways = {
        "aiotensor, `graphs=True`": with_ours(work, warmed(work)),
        "aiotensor, eager": with_ours(work, ours(work, graphs=False)),
    }
    table(work.name, work, ways | eager_ways(work, (1, 2, 3)), (1, 256))
    eager, replayed = ceiling(partial(work.model, resident)), ceiling(graph.replay)
    print(f"\nWith the data already on the device: {eager} eagerly, and {replayed} as a graph")


def remote() -> None:
    servers = {name: Remote(name, options.cudnn) for name in WAYS}
    try:
        work = models.minilm()
        for server in servers.values():
            server.wait()
        ways = {name: server.measure for name, server in servers.items()}
        table(f"{work.name}, by RPC", work, ways, (1, 16, 256))
    finally:
        for server in servers.values():
            server.close()


TABLES = {
    "rpc": remote,  # First, since it forks.
    "minilm": lambda: sentences(models.minilm(), (1, 16, 256), () if options.cudnn else (0, 1, 2)),
    "resnet": images,
    "roberta": lambda: sentences(models.roberta(), (1, 16, 256), () if options.cudnn else (2,)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5, help="that each run measures")
    parser.add_argument("--warm", type=float, default=0.15, help="seconds before each run")
    parser.add_argument(
        "--cudnn",
        action="store_true",
        help="leave cuDNN's attention on, as torch does: it plans anew for each shape",
    )
    options = parser.parse_args()
    torch.backends.cuda.enable_cudnn_sdp(options.cudnn)
    for name, show in TABLES.items():
        if name in (options.tables or TABLES):
            show()
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}")
