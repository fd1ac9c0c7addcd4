"""Many requests at once: the loop turns between them, and no deadline or order is lost."""

import asyncio
import socket
import time

import pytest

import aiotensor as at
from aiotensor import _device
from aiotensor._rpc import deadlines, dispatch
from aiotensor._transport import delivery
from tests.rpc.waiting import until


@pytest.fixture
def never_late(monkeypatch):
    monkeypatch.setattr(dispatch, "LATE", 60)


def slow_service(log):
    service = at.Service()

    @service.expose
    def step(number, _=None):
        time.sleep(delivery.SLICE)
        log.append(number)

    return service


async def test_a_ping_passes_requests_that_were_read_with_it(never_late):
    log = []
    async with at.serve(slow_service(log)) as server, at.connect(server.address) as peer:
        calls = [at.rpc_call(peer, "step", n) for n in range(100)]
        await peer.ping()
        assert len(log) < 20
        await asyncio.gather(*calls)
    assert log == [*range(100)]


async def test_a_link_reads_only_so_far_ahead(never_late, monkeypatch):
    monkeypatch.setattr(delivery, "_MOST_AHEAD", 1 << 16)
    log, most = [], 0
    async with at.serve(slow_service(log)) as server, at.connect(server.address) as peer:
        calls = asyncio.gather(*(at.rpc_call(peer, "step", n, "x" * 1900) for n in range(200)))
        await peer.ping()
        (callee,) = (
            c for c in dispatch.Callee.alive.members() if c.link.address.path in server.address
        )
        while not calls.done():
            most = max(most, len(callee.link._inbox.arrivals))
            await asyncio.sleep(0)
    assert log == [*range(200)] and 0 < most < 80


async def test_requests_that_wait_for_their_slice_outlast_the_sockets_end(never_late):
    log = []
    async with at.serve(slow_service(log)) as server, at.connect(server.address) as peer:
        await peer.ping()
        calls = [at.rpc_call(peer, "step", n) for n in range(30)]
        link = peer._route().link
        link._writer.flush()
        link._shutdown(socket.SHUT_WR)
        await asyncio.gather(*calls, return_exceptions=True)
    assert log == [*range(30)]


async def test_a_late_request_meets_a_cancellation_that_is_many_slices_behind(monkeypatch):
    monkeypatch.setattr(delivery, "SLICE", 0)
    log = []
    async with at.serve(slow_service(log)) as server, at.connect(server.address) as peer:
        await peer.ping()
        first, *others = [at.rpc_call(peer, "step", n) for n in range(30)]
        first.cancel()
        peer._route().link._writer.flush()
        time.sleep(2 * dispatch.LATE)
        await asyncio.gather(*others)
    assert log == [*range(1, 30)]


async def test_slices_do_not_make_batches_smaller(never_late, monkeypatch):
    monkeypatch.setattr(delivery, "SLICE", 0)
    service = at.Service()

    @service.expose
    @at.batched(16)
    def size(batch):
        return [len(batch)] * len(batch)

    async with at.serve(service) as server, at.connect(server.address) as peer:
        await peer.ping()
        sizes = await asyncio.gather(*(at.rpc_call(peer, "size", n) for n in range(20)))
    assert sizes == [16] * 16 + [4] * 4


async def test_deadlines_past_the_horizon_fire_in_order(monkeypatch):
    monkeypatch.setattr(deadlines, "_NEAREST", 0.005)
    requests, expired = {}, []

    def expire(deadline):
        assert time.monotonic() >= deadline
        expired.append(requests.pop(next(n for n in requests if requests[n] == deadline)))

    watched = deadlines.Deadlines(asyncio.get_running_loop(), requests, float, expire)
    for delays in [0.01, 0.04, 0.002, 0.02, 0.03], [0.001, 0.02]:
        requests.clear()
        expired.clear()
        now = time.monotonic()
        for channel, delay in enumerate([*delays, float("inf")]):
            requests[channel] = now + delay
            watched.watch(now + delay, channel)
        del requests[0]
        due = sorted(requests.values())[:-1]
        await until(lambda: len(requests) == 1)
        assert expired == due
    watched.close()


@pytest.mark.parametrize("name", ["plain", "awaited"])
def test_each_handler_of_a_slice_starts_on_the_servers_stream(never_late, sim_devices, name):
    """With no runtime, whatever the handler before it, or a task between two slices, has done."""
    backend, service = _device.backend, at.Service()
    other = backend.new_stream(0)
    elsewhere = backend.with_streams(None, 0, [other])

    @service.expose
    def plain():
        found = backend.current_stream(0)
        backend.place(elsewhere)
        return found

    @service.expose
    async def awaited():
        return plain()

    async def main():
        first = backend.current_stream(0)
        async with at.serve(service) as server, at.connect(server.address) as peer:
            for count in 5, 5, 1, 1:
                found = await asyncio.gather(*(at.rpc_call(peer, name) for _ in range(count)))
                assert found == [first] * count
                backend.place(None if backend.current_stream(0) == other else elsewhere)

    try:
        asyncio.run(main())
    finally:
        backend.place(None)
