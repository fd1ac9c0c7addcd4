import asyncio
import threading
import time

import pytest
import torch

import aiotensor as at
from aiotensor._telemetry import metrics
from aiotensor._telemetry.metrics import METRICS
from tests.rpc.waiting import until


def probes():
    loop = asyncio.get_running_loop()
    return [probe for probe in metrics._probes.members() if probe.loop is loop]


async def test_a_kernel_that_runs_too_long_times_out_and_shows_its_age(rig):
    before = at.stats()["pending_events"]
    x = rig.tensor([1.0])
    rig.hold()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(at.ready(x), 0.05)
    young = at.ready(x)
    for values in at.stats(), await asyncio.to_thread(at.stats):
        assert values["pending_events"] == before + 2
        assert values["oldest_event_age"] >= 0.045
    rig.release()
    await young
    assert (at.stats()["pending_events"], at.stats()["oldest_event_age"]) == (0, 0)


async def test_calls_bytes_and_batches_are_counted_and_described():
    service, gate = at.Service(), asyncio.Event()

    @service.expose
    @at.batched(max_size=3)
    async def gated(batch):
        await gate.wait()
        return batch

    before = at.stats()
    async with at.serve(service) as server, at.connect(server.address) as peer:
        calls = [at.rpc_call(peer, gated, torch.zeros(1)) for _ in range(11)]
        await until(lambda: at.stats()["batch_queue"] == 2)
        here, there = at.stats(), (await peer.describe())["stats"]
        assert here.keys() == there.keys() == {*METRICS, "batch_sizes"}
        for name, more in ("calls_running", 11), ("clients", 1), ("links", 2), ("batches", 3):
            assert here[name] == there[name] == before[name] + more
        assert here["calls_in_flight"] == before["calls_in_flight"] + 11
        gate.set()
        await asyncio.gather(*calls)
        await at.rpc_call(peer, gated, torch.zeros(1 << 18))
        after = at.stats()
    sizes = {n: k - before["batch_sizes"].get(n, 0) for n, k in after["batch_sizes"].items()}
    assert {n: k for n, k in sizes.items() if k} == {1: 1, 2: 1, 3: 3}
    assert after["batched_calls"] == before["batched_calls"] + 12
    beside = sum(after[name] - before[name] for name in ("socket_bytes", "shared_memory_bytes"))
    assert beside == 2 << 20 and after["inline_bytes"] > before["inline_bytes"]
    assert after["calls_in_flight"] == before["calls_in_flight"]


async def test_a_served_pool_describes_itself_and_each_worker(shop):
    async with at.connect(shop.address) as peer:
        await asyncio.gather(*(at.rpc_call(peer, "double", torch.ones(1)) for _ in range(4)))
        described = await peer.describe()
    assert (described["stats"]["pools"], described["stats"]["workers"]) == (1, 1)
    [worker] = described["workers"]
    assert worker["batch_sizes"][4] >= 1 and not described["stats"]["batches"]


async def test_a_late_worker_hides_nobody_elses_figures(monkeypatch):
    class Pair(at.Peer):
        def __iter__(self):
            return iter([self, late])

    monkeypatch.setattr("aiotensor._rpc.server._DESCRIBE_TIMEOUT", 0.3)
    async with (
        at.serve(at.Service()) as worker,
        at.Peer(asyncio.Event().wait) as late,
        Pair(worker.address) as pair,
        at.serve(pair) as front,
        at.connect(front.address) as peer,
    ):
        prompt, missing = (await peer.describe())["workers"]
    assert prompt["clients"] >= 2 and missing is None


async def test_loop_lag_shows_a_block_while_it_lasts_and_afterwards():
    at.stats()
    await asyncio.sleep(0)
    seen = []

    def look():
        time.sleep(0.15)
        seen.append(at.stats()["loop_lag"])

    looking = threading.Thread(target=look)
    looking.start()
    looking.join()
    assert seen[0] >= 0.09
    await until(lambda: at.stats()["loop_lag"] < 0.09)
    assert at.stats()["loop_lag_max"] >= seen[0]


async def test_the_loop_is_probed_only_while_somebody_asks(monkeypatch):
    monkeypatch.setattr(metrics, "PROBE_LIFETIME", 0.06)
    async with at.runtime(), at.serve(at.Service()) as server, at.connect(server.address) as peer:
        await peer.ping()
        assert not probes()
        await asyncio.to_thread(at.stats)
        [probe] = probes()
        await until(lambda: not probes())
        ticks = len(probe._samples)
        await asyncio.sleep(3 * metrics.PROBE_PERIOD)
        assert len(probe._samples) == ticks > 1


async def test_another_thread_may_read_while_the_loop_changes_everything(sim_devices):
    sim_devices.auto, done = True, threading.Event()

    def read():
        while not done.wait(0):
            at.stats()

    reading = asyncio.ensure_future(asyncio.to_thread(read))
    try:
        async with at.serve(at.Service()) as server:
            for _ in range(5):
                async with at.connect(server.address):
                    await at.ready()
    finally:
        done.set()
    assert await reading is None
