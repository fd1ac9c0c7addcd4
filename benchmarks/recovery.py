"""A pool under steady load, while one of its workers is stuck, and while it reloads and resizes.

Run: python -m benchmarks.recovery [--changes 20] [--rate 200] [--stuck-timeout 3]

Calls arrive on a schedule, whatever the replies do, and every answer is checked. The settings are
the defaults, but for `stuck_timeout`, whose 300 s would only make the wait longer.
"""

import argparse
import asyncio
import logging
import statistics
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle
from time import monotonic

import aiotensor as at
from benchmarks.fault_service import give_weights, load, service

DEADLINE = 2.0
"""Seconds for each call under the stuck worker, so that one that is sent to it fails."""


@dataclass
class Outcome:
    made: float
    seconds: float = 0.0
    pid: int = 0
    problem: str = ""


@asynccontextmanager
async def steady_load(target: at.Target, rate: float) -> AsyncIterator[list[Outcome]]:
    outcomes: list[Outcome] = []

    async def one(number: int) -> None:
        outcomes.append(outcome := Outcome(monotonic()))
        try:
            echoed, outcome.pid, _, given = await at.rpc_call(target, "infer", number)
            outcome.problem = "wrong" if echoed != number else "" if given else "before on_start"
        except at.AiotensorError as error:
            outcome.problem = type(error).__name__
        outcome.seconds = monotonic() - outcome.made

    async def offer() -> None:
        began = monotonic()
        for number in count():
            await asyncio.sleep(began + number / rate - monotonic())
            calls.create_task(one(number))

    async with asyncio.TaskGroup() as calls:
        offering = calls.create_task(offer())
        yield outcomes
        offering.cancel()


def summary(outcomes: list[Outcome]) -> tuple[str, int]:
    """A line about these calls, and how many of them failed."""
    problems = Counter(outcome.problem for outcome in outcomes if outcome.problem)
    times = [1e3 * outcome.seconds for outcome in outcomes]
    text = f"{len(outcomes):,} calls, {problems.total()} failed {dict(problems) or ''}".rstrip()
    latency = f"median {statistics.median(times):.1f} ms, worst {max(times):.0f} ms"
    return f"{text}; {latency}", problems.total()


async def until(condition: Callable[[], object]) -> None:
    while not condition():
        await asyncio.sleep(0.01)


async def wedge(worker: at.Worker, name: str) -> float:
    """Give the time at which the call's caller has gone."""
    with suppress(at.DeadlineExceeded):
        await at.rpc_call(worker.with_options(timeout=0.5), name)
    return monotonic()


async def one_of_four_stuck(rate: float, stuck_timeout: float) -> int:
    limits, failures = at.Limits(stuck_timeout=stuck_timeout), 0
    pool = await at.spawn(4, service, devices="cpu", on_start=give_weights, limits=limits)
    async with pool:
        for what, name in ("thread", "wedge"), ("loop", "wedge_the_loop"):
            stuck = pool[0]
            async with steady_load(pool.with_options(timeout=DEADLINE), rate) as outcomes:
                await asyncio.sleep(0.5)
                gone = await wedge(stuck, name)
                async with asyncio.timeout(2 * stuck_timeout + 60):
                    await until(lambda stuck=stuck: pool[0] is not stuck and pool[0].connected)
                replaced = monotonic() - gone
                await asyncio.sleep(0.5)
            later, failed = summary([each for each in outcomes if each.made >= gone])
            print(f"One of four workers has a stuck {what}")
            print(f"  before its caller went: {summary([o for o in outcomes if o.made < gone])[0]}")
            print(f"  after its caller went: {later}")
            print(f"  its replacement was ready {replaced:.1f} s later ({stuck_timeout=:g})")
            failures += failed
        began = await wedge(pool[1], "wedge")
    print(f"Closing a pool with a stuck thread took {monotonic() - began:.1f} s")
    return failures


async def changes_under_load(rate: float, changes: int) -> int:
    spawning = at.spawn(2, service, devices="cpu", init=partial(load, 0, 3), on_start=give_weights)
    times: dict[str, list[float]] = {}
    version = failures = 0
    async with spawning as pool, steady_load(pool, rate) as outcomes:
        # No version's `init` works in worker 3.
        plan = cycle(["grow", "shrink", "reload", "bad reload", "bad grow", "bad at the second"])
        for number, kind in zip(range(1, changes + 1), plan, strict=False):
            size, began, raised = len(pool), monotonic(), False
            try:
                if kind in ("grow", "shrink", "bad grow"):
                    await pool.resize(wanted := {"grow": 3, "shrink": 2, "bad grow": 4}[kind])
                    size = wanted
                else:
                    fails_in = {"reload": 3, "bad reload": 0, "bad at the second": 1}[kind]
                    await pool.reload(partial(load, number, fails_in))
                    version = number
            except FileNotFoundError:
                raised = True
            times.setdefault(kind, []).append(monotonic() - began)
            versions = [answer[2] for answer in await at.rpc_all(pool, "infer", 0)]
            if raised != kind.startswith("bad") or versions != size * [version]:
                print(f"  {kind} left versions {versions}, not {size * [version]}; {raised=}")
                failures += 1
    text, failed = summary(outcomes)
    print(f"{changes} reloads and resizes, served by {len({o.pid for o in outcomes})} processes")
    print(f"  {text}")
    for kind, seconds in times.items():
        print(f"  {len(seconds)} x {kind}: median {statistics.median(seconds):.1f} s")
    return failures + failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changes", type=int, default=20)
    parser.add_argument("--rate", type=float, default=200, help="calls a second")
    parser.add_argument("--stuck-timeout", type=float, default=3)
    options = parser.parse_args()
    logging.getLogger("aiotensor").setLevel(logging.CRITICAL)
    failures = at.run(one_of_four_stuck(options.rate, options.stuck_timeout))
    failures += at.run(changes_under_load(options.rate, options.changes))
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
