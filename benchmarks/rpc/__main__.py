"""Run aiotensor beside its peers, on Linux, and write rpc.md, rpc.json and rpc.png."""

import argparse
import asyncio
import sys
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.rpc import report
from benchmarks.rpc.contenders import CONTENDERS, OURS
from benchmarks.rpc.pair import Pair
from benchmarks.rpc.rows import GROUPS, ROWS, Job, MiB, Row

_PATIENCE = 180
"""Seconds for one row, after which its contender counts as hung."""

_CUDA_BUDGET = 45
"""The most seconds for all CUDA rows together, since time on a GPU is dear."""


def parse() -> tuple[argparse.Namespace, list[Row], list[str]]:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.rpc",
        description=__doc__,
        epilog=f"Rows: {', '.join(ROWS)}. Contenders: {', '.join(CONTENDERS)}.",
    )
    usual = [name for name, contender in CONTENDERS.items() if contender.by_default]
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmarks"), help="default: %(default)s")
    add("--rows", nargs="+", metavar="ROW", help="names, patterns, or the groups main, sweep, cuda")
    add("--contenders", nargs="+", metavar="NAME", default=usual, help="names or patterns")
    add("--cuda", action="store_true", help="the CUDA rows in place of main and sweep")
    add("--quick", action="store_true", help="short runs, by default of nothing over 64 MiB")
    add("--seconds", type=float, help="for each row and contender (default: 0.5)")
    add("--repeat", type=int, default=1, help="runs, of which each contender's best counts")
    add("--no-plot", action="store_true", help="do without matplotlib")
    options = parser.parse_args()
    options.seconds = options.seconds or (0.2 if options.quick else 0.5)

    def pick(patterns: list[str], names: list[str], groups: dict[str, list[Row]]) -> list[str]:
        picked = set()
        for pattern in ",".join(patterns).split(","):
            matches = [row.name for row in groups.get(pattern, [])]
            matches += [name for name in names if fnmatch(name, pattern)]
            if not matches:
                parser.error(f"{pattern!r} matches none of: {', '.join([*groups, *names])}")
            picked.update(matches)
        return [name for name in names if name in picked]

    default = ["cuda"] if options.cuda else ["main", "sweep"]
    rows = [ROWS[name] for name in pick(options.rows or default, list(ROWS), GROUPS)]
    if options.quick and not options.rows:
        rows = [row for row in rows if row.job.payload.size <= 64 * MiB]
    return options, rows, pick(options.contenders, list(CONTENDERS), {})


def plan(rows: list[Row], contenders: list[str], seconds: float, out: Path) -> list[Pair]:
    """Contenders take turns at each set of rows, so that they meet the same machine."""
    sets: dict[object, dict[Job, Row]] = defaultdict(dict)
    for row in rows:
        sets[row.job.processes].setdefault(row.job, row)
    pairs = []
    for jobs in sets.values():
        for name in contenders:
            contender = CONTENDERS[name]
            able = [
                row
                for job, row in jobs.items()
                if job.link in contender.links
                and (contender.has_loop or not job.needs_loop)
                and (job.payload.size <= contender.largest or job.measure != "latency")
            ]
            if able:
                pairs.append(Pair(name, able, seconds, out / f"{name}.log"))
    return pairs


async def run(pairs: list[Pair], results: report.Results, budget: float | None = None) -> None:
    """Measure one pair at a time. To fit a budget, all of them load at once beforehand."""
    deadline = time.monotonic() + (budget or 0)
    async with AsyncExitStack() as stack:

        async def start(pair: Pair) -> None:
            stack.push_async_callback(pair.stop)
            await pair.start()

        if budget and pairs:
            for pair in pairs:
                await start(pair)
            await asyncio.wait([pair.ready for pair in pairs], timeout=budget / 2)
        for index, pair in enumerate(pairs):
            limit = float("inf")
            if budget:
                limit = (deadline - time.monotonic()) / (len(pairs) - index)
            else:
                await start(pair)
            async for row, figures in pair.results(_PATIENCE, limit):
                results[row.job][pair.contender].append(figures)
                shown = figures.get("error") or report.show(figures[row.figure], row.unit)
                print(f"{pair.contender:22} {row.name:22} {shown}", file=sys.stderr)
            await pair.stop(grace=1)


def main() -> None:
    options, rows, contenders = parse()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    results: report.Results = defaultdict(lambda: defaultdict(list))
    on_cuda = [row for row in rows if row.job.link == "cuda"]
    on_host = [row for row in rows if row not in on_cuda]
    try:
        for _ in range(options.repeat):
            for some, budget in ((on_host, None), (on_cuda, _CUDA_BUDGET)):
                asyncio.run(run(plan(some, contenders, options.seconds, out), results, budget))
    finally:
        settings = {"seconds": options.seconds, "repeat": options.repeat}
        print(report.write(out, rows, results, settings))
    if not options.no_plot:
        report.plot(out, rows, results)
    if any("error" in run for by_name in results.values() for run in by_name.get(OURS, ())):
        sys.exit(f"{OURS} failed in some rows")


if __name__ == "__main__":
    main()
