"""Mixed calls and streams under crashes, stuck workers, floods and reloads. Linux only.

Run: python -m benchmarks.faults [--calls 100000] [--faults 200] [--seed 0]

Requests go to a pool, to single workers, to the pool through a TCP gateway, and to and from a
bystander: a worker that is never harmed, and so shows what losing its peers leaves behind. The seed
fixes the requests and the kinds of fault; where each fault lands is up to the scheduler.
"""

import argparse
import asyncio
import logging
import os
import random
import signal
import tempfile
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch

import aiotensor as at
from benchmarks.fault_service import (
    Ticket,
    cut_a_connection,
    footprint,
    give_weights,
    load,
    pattern,
    service,
)

FAULTS = (
    *("SIGKILL", "cut", "SIGSTOP", "cancel", "cut", "SIGSTOP, then SIGCONT"),
    *("flood", "stuck thread", "stuck loop", "reload or resize"),
)
FLOOD = 300
"""Calls of 256 KiB, all made at once."""
CLIENTS = 48
HUNG = 90.0
"""Seconds after which a request counts as hanging. It may have to wait for several restarts."""
SLACK = {"pooled threads": 6, "resident MiB": 32, "Python blocks": 10_000}
"""How much may stay behind. Every other figure must return exactly."""
LIMITS = at.Limits(heartbeat_timeout=1.0, stuck_timeout=2.0, close_timeout=2.0)
SECRET = os.urandom(16).hex()


@dataclass
class Report:
    outcomes: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    changes: Counter[str] = field(default_factory=Counter)
    restarts: int = 0
    footprints: dict[str, tuple[dict[str, int], dict[str, int]]] = field(default_factory=dict)


class Traffic:
    """Makes requests, checks their answers, and notes which must and must not have run."""

    def __init__(self, report: Report, ledger: Path, seed: int) -> None:
        self.report, self.ledger, self.seed = report, ledger, seed
        self.targets: list[at.Target] = []
        self.pool: at.Pool | None = None
        self.bystander: at.Worker | None = None
        self.started = 0
        self.harmed = False
        """Faults are still to come, so requests go on past their count."""
        self.in_flight: set[asyncio.Task[None]] = set()
        self._runs: list[range] = []
        """By ticket, how many times its handler may have run."""
        self._kept: deque[tuple[torch.Tensor, int, int]] = deque()

    async def make(self, count: int) -> None:
        """Go on until `count` requests have been made."""

        async def client() -> None:
            while self.started < count or self.harmed:
                self.started += 1
                await self._one(random.Random(f"{self.seed} {self.started}"))

        await asyncio.gather(*(client() for _ in range(CLIENTS)))

    async def flood(self, rng: random.Random) -> None:
        """Every other one has a deadline that most can't meet."""
        target = rng.choice(self.targets)

        async def one(hurried: bool) -> None:
            call = self._call(rng, target.with_options(timeout=0.1 if hurried else None), 1 << 16)
            await self._judge(asyncio.create_task(call), "a flood", target, hurried)

        await asyncio.gather(*(one(number % 2 == 0) for number in range(FLOOD)))

    async def _one(self, rng: random.Random) -> None:
        target = rng.choice(self.targets)
        if self.pool is not None and rng.random() < 0.1:
            target = rng.choice(self.ready_workers() or list(self.pool))
        hurried = rng.random() < 0.02
        target = target.with_options(timeout=rng.uniform(0, 0.02) if hurried else None, window=4)
        kind = rng.choices([self._call, self._stream, self._object, self._between], [7, 1, 1, 1])
        task = asyncio.create_task(kind[0](rng, target))
        if rng.random() < 0.02:
            asyncio.get_running_loop().call_later(rng.uniform(0, 0.01), task.cancel)
        await self._judge(task, kind[0].__name__, target, hurried)

    async def _judge(
        self, task: asyncio.Task[None], what: str, target: at.Target, hurried: bool
    ) -> None:
        self.in_flight.add(task)
        late = (at.DeadlineExceeded, at.Overloaded) if hurried else ()
        await asyncio.wait([task], timeout=HUNG)
        self.in_flight.discard(task)
        if not task.done():
            self.report.problems.append(f"a request hangs: {task!r} to {target!r}")
            self.harmed = False  # No more faults: each could cost as long again.
            task.cancel()
        elif task.cancelled() and task.cancelling():
            self.report.outcomes["cancelled"] += 1
        elif task.cancelled():
            self.report.problems.append(f"nobody cancelled {task!r}")
        elif (error := task.exception()) is None:
            self.report.outcomes["right"] += 1
        elif isinstance(error, (at.PeerLost, *late)):
            self.report.outcomes[type(error).__name__] += 1
            await asyncio.sleep(0.01)  # Or requests that fail at once would use up the count.
        else:
            self.report.problems.append(f"{what} to {target!r} raised {error!r}")

    def ready_workers(self) -> list[at.Worker]:
        return [worker for worker in self.pool or () if worker.connected]

    @contextmanager
    def _ticket(self) -> Iterator[Ticket]:
        number = len(self._runs)
        self._runs.append(range(2))
        try:
            yield Ticket(str(self.ledger), number)
        except at.PeerLost as error:
            self._runs[number] = range(1 + error.maybe_ran)
            raise
        except at.Overloaded:
            self._runs[number] = range(1)
            raise
        self._runs[number] = range(1, 2)

    def _check(self, answer: torch.Tensor, start: int, size: int) -> None:
        """Now, and again later: what has arrived must outlast its connection."""
        self._kept.append((answer, start, size))
        for entry in [self._kept[-1]] + ([self._kept.popleft()] if len(self._kept) > 50 else []):
            if not np.array_equal(entry[0], pattern(*entry[1:])):
                self.report.problems.append(f"the {entry[2]} elements from {entry[1]} are wrong")

    async def _call(self, rng: random.Random, target: at.Target, size: int = 0) -> None:
        name = rng.choice(["plain", "plain", "slow", "offloaded", "failing"])
        size = size or _size(rng)
        copy = rng.random() < 0.8
        with self._ticket() as ticket:
            x = pattern(ticket.number, size)
            call = at.rpc_call(target.with_options(copy=copy), name, ticket, x)
            if copy:
                x.numpy().fill(-1)
            try:
                self._check(await call, ticket.number + 1, size)
            except KeyError as error:
                assert (name, error.args) == ("failing", (ticket.number,))

    async def _stream(self, rng: random.Random, target: at.Target) -> None:
        name, count = rng.choice(["items", "offloaded_items"]), rng.randint(1, 12)
        size, wanted, read = _size(rng), rng.choice([count + 1, rng.randint(1, count)]), 0
        with self._ticket() as ticket:
            async with at.rpc_stream(target, name, ticket, count, size) as items:
                async for item in items:
                    self._check(item, ticket.number + read, size)
                    if (read := read + 1) == wanted:
                        break
            assert read == min(count, wanted), f"a stream ended after {read} of {count} items"

    async def _object(self, rng: random.Random, target: at.Target) -> None:
        size = _size(rng)
        with self._ticket() as first:
            holder = await at.remote(target, "Holder", first, pattern(first.number, size))
        for bumps in range(1, rng.randint(2, 4)):
            with self._ticket() as ticket:
                self._check(await at.rpc_call(holder, "bump", ticket), first.number + bumps, size)
        if rng.random() < 0.5:  # The others are dropped.
            await holder.aclose()

    async def _between(self, rng: random.Random, target: at.Target) -> None:
        if not (workers := self.ready_workers()):
            return await self._call(rng, target)
        source, to = rng.sample([self.bystander, *workers], 2)
        source = source.with_options(timeout=target._options.timeout)
        with self._ticket() as ticket:
            assert await at.rpc_call(source, "passed_on", to, ticket, _size(rng))
        return None

    def audit(self) -> None:
        """Once every handler has ended: compare the ledger with what the callers were told."""
        runs = np.bincount(np.fromfile(self.ledger, np.int64), minlength=len(self._runs)).tolist()
        for number, (count, allowed) in enumerate(zip(runs, self._runs, strict=True)):
            if count not in allowed:
                self.report.problems.append(f"ticket {number} ran {count} times, not {[*allowed]}")


def _size(rng: random.Random) -> int:
    """Elements of 4 bytes: up to 1 KiB, 64 KiB, 1 MiB or 16 MiB."""
    return rng.randint(1, rng.choices([1 << 8, 1 << 14, 1 << 18, 1 << 22], [700, 200, 95, 5])[0])


async def _harm(traffic: Traffic, pool: at.Pool, calls: int, faults: int) -> None:
    rng, size = random.Random(traffic.seed), len(pool)
    kinds = [FAULTS[index % len(FAULTS)] for index in range(faults)]
    rng.shuffle(kinds)
    changing: asyncio.Task[None] | None = None
    async with asyncio.TaskGroup() as lasting:  # These go on while the next faults land.
        for index, kind in enumerate(kinds, 1):
            if kind == "reload or resize" and changing is not None:
                await changing
            while traffic.started < index * calls // (faults + 1) or not traffic.ready_workers():
                await asyncio.sleep(0.002)
            if not traffic.harmed:
                break
            starting = [worker for worker in pool if not worker.connected]
            victim = rng.choice((rng.random() < 0.1 and starting) or traffic.ready_workers())
            traffic.report.faults[kind] += 1
            own = random.Random(rng.random())
            if kind == "cancel":
                for task in traffic.in_flight:
                    task.cancel()
            elif kind == "cut":
                cut_a_connection(own, spared=traffic.bystander._route().link)
            elif kind == "flood":
                lasting.create_task(traffic.flood(own))
            elif kind.startswith("stuck"):
                lasting.create_task(
                    _wedge(victim, "wedge" if "thread" in kind else "wedge_the_loop")
                )
            elif kind == "reload or resize":
                changing = lasting.create_task(_change(pool, size, own, traffic.report))
            else:
                await _signal(victim.pid, kind, own)
    traffic.harmed = False


async def _signal(pid: int, kind: str, rng: random.Random) -> None:
    if Path(f"/proc/{pid}").exists():
        os.kill(pid, signal.SIGKILL if kind == "SIGKILL" else signal.SIGSTOP)
    if kind.endswith("SIGCONT"):
        await asyncio.sleep(rng.uniform(0, LIMITS.heartbeat_timeout / 2))
        if Path(f"/proc/{pid}").exists():
            os.kill(pid, signal.SIGCONT)


async def _wedge(worker: at.Worker, name: str) -> None:
    with suppress(at.DeadlineExceeded, at.Overloaded, at.PeerLost):
        await at.rpc_call(worker.with_options(timeout=0.5), name)


async def _change(pool: at.Pool, size: int, rng: random.Random, report: Report) -> None:
    """Another fault may hit a worker that is starting, and so fail the change."""
    kind = rng.choice(["reload", "failing reload", "resize"])
    try:
        if kind == "resize":
            await pool.resize(size + 1 if len(pool) <= size else max(size - 1, 1))
        else:
            await pool.reload(partial(load, 1, rng.randrange(2) if "failing" in kind else None))
    except (FileNotFoundError, at.PeerLost) as error:
        kind += f": {type(error).__name__}"
    report.changes[kind] += 1


@asynccontextmanager
async def _served(served: at.Service | at.Pool, address: str | None) -> AsyncIterator[at.Peer]:
    async with (
        at.serve(served, address, secret=SECRET) as server,
        at.connect(server.address, secret=SECRET, allow=[Ticket]) as peer,
    ):
        yield peer


async def warmed_footprint(directory: str) -> dict[str, int]:
    """After some requests within this process, which load modules and start lasting threads."""
    traffic = Traffic(Report(), Path(directory, f"warm-{os.getpid()}"), seed=0)
    async with _served(service, None) as local, _served(service, "tcp://127.0.0.1:0") as tcp:
        traffic.targets = [local, tcp]
        await traffic.make(600)
    assert not traffic.report.problems, traffic.report.problems
    del traffic, local, tcp
    await asyncio.sleep(0.1)
    return footprint()


async def _left_running(pool: at.Pool) -> dict[str, int]:
    """What still runs in the workers, but for the question itself."""
    left = Counter[str]()
    for worker in pool:
        figures = (await worker.describe())["stats"]
        figures["calls_running"] -= 1
        names = "calls_running", "remote_objects", "streams", "stuck_calls"
        left += Counter({name: figures[name] for name in names})
    return left


async def _under_faults(traffic: Traffic, calls: int, faults: int, workers: int) -> None:
    async with (
        at.spawn(workers, service, devices="cpu", on_start=give_weights, limits=LIMITS) as pool,
        _served(pool, "tcp://127.0.0.1:0") as gateway,
    ):
        traffic.pool, traffic.targets = pool, [pool, pool, gateway]
        traffic.harmed = True
        await asyncio.gather(traffic.make(calls), _harm(traffic, pool, calls, faults))
        traffic._kept.clear()
        left: object = "no answer"
        async for _ in _patience():
            footprint()  # Collects the dropped handles.
            try:
                if not (left := await _left_running(pool)):
                    break
            except at.PeerLost:
                continue  # The last fault is still being dealt with.
        if left:
            traffic.report.problems.append(f"the workers are left with {left}")
        traffic.report.restarts = pool.stats()["worker_restarts"]
    traffic.audit()


async def _patience() -> AsyncIterator[None]:
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        yield
        await asyncio.sleep(0.2)


def _growth(before: dict[str, int], after: dict[str, int]) -> list[str]:
    return [
        f"{name} went from {before[name]} to {after[name]}"
        for name in before
        if after[name] > before[name] + SLACK.get(name, 0)
    ]


def _leftovers() -> set[str]:
    """The processes that this thread has started, and the files that could be ours."""
    children = Path("/proc/thread-self/children").read_text().split()
    places = Path("/dev/shm"), Path(tempfile.gettempdir())
    files = {str(path) for place in places for path in place.glob("aiotensor*")}
    return files | {f"process {pid}" for pid in children}


async def run(calls: int, faults: int, seed: int, workers: int = 3) -> Report:
    """Make `calls` requests under `faults` faults. Whatever is amiss is in `problems`."""
    report, found = Report(), _leftovers()
    asyncio.get_running_loop().set_exception_handler(
        lambda _, context: report.problems.append(f"the loop reported {context}")
    )
    with tempfile.TemporaryDirectory() as directory:
        async with at.spawn(1, service, devices="cpu") as (bystander,):
            warming = at.rpc_call(bystander, warmed_footprint, directory)
            before = {"caller": await warmed_footprint(directory), "bystander": await warming}
            traffic = Traffic(report, Path(directory, "ledger"), seed)
            traffic.bystander = bystander
            await _under_faults(traffic, calls, faults, workers)
            del traffic
            async for _ in _patience():
                after = {
                    "caller": footprint(),
                    "bystander": await at.rpc_call(bystander, footprint),
                }
                grown = [f"{who}: {g}" for who in after for g in _growth(before[who], after[who])]
                if not grown:
                    break
    report.footprints = {who: (before[who], after[who]) for who in before}
    report.problems += grown + [f"{thing} is left" for thing in _leftovers() - found]
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("aiotensor").setLevel(logging.CRITICAL)
    began = time.monotonic()
    report = at.run(run(options.calls, options.faults, options.seed))
    seconds = time.monotonic() - began
    print(f"{report.outcomes.total():,} requests in {seconds:.0f} s: {dict(report.outcomes)}")
    print(f"faults: {dict(report.faults)}; workers replaced: {report.restarts}")
    print(f"changes: {dict(report.changes)}")
    for who, (before, after) in report.footprints.items():
        print(f"{who}:", ", ".join(f"{name} {before[name]} -> {after[name]}" for name in before))
    print(f"{len(report.problems)} problems", *report.problems[:50], sep="\n")
    raise SystemExit(bool(report.problems))


if __name__ == "__main__":
    main()
