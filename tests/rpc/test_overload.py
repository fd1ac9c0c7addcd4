"""A server that gets more than it can do: priority, early refusal and backpressure.

Both ends are in this process, on real sockets, so a test can see what the server holds. Work waits
at a gate, and a client that doesn't read is one whose socket the loop has stopped watching.
"""

import asyncio
import contextlib
import random
import select
import threading
import time
import weakref
from types import SimpleNamespace

import numpy
import pytest
import torch

import aiotensor as at
from aiotensor._futures import triage
from aiotensor._internals.container import container_memory
from aiotensor._rpc import budget
from aiotensor._transport import connection, listener
from tests.rpc.waiting import until

MiB = 1 << 20
SMALL = at.Limits(max_buffered_bytes=12 * MiB)
NO_DISK = at.Limits(max_buffered_bytes=12 * MiB, max_spilled_bytes=0)


class Work:
    """A service whose offloaded functions note their numbers as they start."""

    def __init__(self):
        self.started, self.gate, self.service = [], threading.Event(), at.Service()
        expose = self.service.expose

        @expose
        @at.offload
        def note(number, payload=None):
            self.started.append(number)
            self.gate.wait()
            return number

        @expose
        async def nested(number):
            return await note(number)

        @expose
        def echo(value):
            return value

    async def occupied(self, peer):
        """A call that has the thread, until the gate opens."""
        call = at.rpc_call(peer, "note", "first")
        await until(lambda: self.started)
        self.started.clear()
        return call


@pytest.fixture(autouse=True)
def no_reserve(monkeypatch):
    """However slow the machine is, nobody has waited in vain unless a test says so."""
    monkeypatch.setattr(budget, "_IDLE", 1000)


@pytest.fixture
def work():
    work = Work()
    yield work
    work.gate.set()


def callees(peer):
    return list(peer.server._callees)


def holds(peer):
    """Bytes of requests and replies in the server."""
    return sum(
        each.holds()[1] + each.link.arriving_bytes + each.link.unsent_bytes
        for each in callees(peer)
    )


async def running(peer, count):
    await until(lambda: sum(len(each.running) for each in callees(peer)) == count)


async def settled(peer):
    """Wait until the server has said that it has no room."""
    await until(lambda: peer.server._budget.waiting and peer.server._budget._period > 0.01)


@contextlib.contextmanager
def not_reading(peer):
    reader = peer._route().link._reader
    reader._callback, reader._may_poll = None, False
    reader._sleep()
    asyncio.get_running_loop().remove_reader(reader._fd)
    try:
        yield
    finally:
        reader.watch()


# Priority


async def test_a_priority_call_behind_1000_starts_next_and_each_priority_keeps_order(local, work):
    peer = await local(work.service)
    calls = [await work.occupied(peer), at.rpc_call(peer.with_options(priority=-1), "note", "low")]
    calls += [at.rpc_call(peer, "note", n) for n in range(1000)]
    urgent = peer.with_options(priority=3)
    calls += [at.rpc_call(urgent, "note", "direct"), at.rpc_call(urgent, "nested", "nested")]
    await running(peer, len(calls))
    await peer.ping()
    work.gate.set()
    await asyncio.gather(*calls)
    assert work.started == ["direct", "nested", *range(1000), "low"]


async def test_priority_is_inherited_by_calls_to_other_servers_unless_they_set_one(local, work):
    backend = await local(work.service)
    relay = await local(backend)

    async def forward(number, priority=None):
        return await at.rpc_call(relay.with_options(priority=priority), "note", number)

    urgent = (await local(forward)).with_options(priority=1)
    calls = [await work.occupied(backend), at.rpc_call(backend, "note", "plain")]
    calls += [at.rpc_call(urgent, "forward", "reset", 0), at.rpc_call(urgent, "forward", "kept")]
    await running(backend, 4)
    work.gate.set()
    await asyncio.gather(*calls)
    assert work.started == ["kept", "plain", "reset"]


@pytest.mark.parametrize("priority", [1.5, "high", 2**63])
async def test_a_priority_is_a_whole_number(local, work, priority):
    with pytest.raises(ValueError, match="priority must be"):
        (await local(work.service)).with_options(priority=priority)


async def test_a_result_that_passed_another_tasks_call_is_not_overwritten_by_it(local, work):
    buffer = torch.zeros(1)
    fill = at.offload(buffer.fill_)

    @work.service.expose
    async def late_reader(number):
        result = fill(number)
        await until(lambda: buffer.item() == 1)
        return (await result).item()

    peer = await local(work.service)
    calls = [await work.occupied(peer), at.rpc_call(peer, "late_reader", 1)]
    calls.append(at.rpc_call(peer.with_options(priority=1), "late_reader", 2))
    await running(peer, 3)
    await peer.ping()
    work.gate.set()
    assert await asyncio.gather(*calls) == ["first", 1, 2]


async def test_connections_take_turns_at_a_thread(local, work):
    peer = await local(work.service)
    calls = [await work.occupied(peer), *(at.rpc_call(peer, "note", n) for n in range(20))]
    await running(peer, 21)
    async with at.connect(peer.server.address) as other:
        calls += [at.rpc_call(other, "note", name) for name in "ab"]
        await running(peer, 23)
        work.gate.set()
        await asyncio.gather(*calls)
    assert work.started == [0, "a", 1, "b", *range(2, 20)]


# Deadlines


@pytest.mark.parametrize("how", ["direct", "awaited", "gathered", "plain"])
async def test_calls_that_would_be_late_are_refused_and_never_run(local, how):
    ran = []

    def plain(number):
        ran.append(number)
        time.sleep(0.005)

    direct = at.offload(plain)

    async def awaited(number):
        await direct(number)

    async def gathered(number):
        await asyncio.gather(direct(number))

    service = at.Service()
    service.expose(locals()[how], name="work")
    peer = (await local(service)).with_options(timeout=5)
    calls = [at.rpc_call(peer, "work", n) for n in range(1500)]  # Half as much again as fits.
    with pytest.raises(at.Overloaded, match="more calls than it can do in time"):
        await asyncio.gather(*calls)
    assert await calls[0] is None
    refused = {n for n, call in enumerate(calls) if not call.cancel() and call.exception()}
    assert refused.isdisjoint(ran)


async def test_a_gather_with_a_long_timeout_may_have_its_slow_calls_first(local, monkeypatch):
    monkeypatch.setattr(triage, "_PERIOD", 0.0001)
    peer = await local(at.offload(time.sleep))
    costs = [0.05] * 5 + [0] * 3000  # The first ones suggest 150 s in all.
    monkeypatch.setattr(triage, "_ENOUGH", 3)
    await asyncio.gather(*(at.rpc_call(peer.with_options(timeout=60), "sleep", n) for n in costs))


async def test_under_a_long_timeout_late_calls_are_refused_near_their_end(local, monkeypatch):
    monkeypatch.setattr(triage, "_LONG", 1)
    monkeypatch.setattr(triage, "_MARGIN", 0.4)
    peer = (await local(at.offload(time.sleep))).with_options(timeout=1)
    calls = [at.rpc_call(peer, "sleep", 0.01) for _ in range(200)]
    with pytest.raises(at.Overloaded):
        await calls[-1]
    await asyncio.gather(*calls, return_exceptions=True)


async def test_shielded_work_and_calls_with_time_enough_are_not_refused(local):
    nap = at.offload(time.sleep)

    async def shielded():
        await asyncio.shield(nap(0.002))

    async def direct():
        await nap(0.002)

    peer = await local(shielded, direct)
    hurried = peer.with_options(timeout=0.2)
    ahead = [at.rpc_call(peer, "direct") for _ in range(150)]
    late = [at.rpc_call(hurried, "shielded"), at.rpc_call(hurried, "direct")]
    errors = await asyncio.gather(*late, return_exceptions=True)
    assert type(errors[0]) is at.DeadlineExceeded
    assert isinstance(errors[1], at.Overloaded | at.DeadlineExceeded)
    await asyncio.gather(*ahead)


async def test_a_cancelled_call_lets_go_of_its_arguments_while_the_thread_is_held(work):
    hold = at.offload(lambda _: work.gate.wait())
    first, argument = hold(None), torch.ones(1)
    call, alive = hold(argument), weakref.ref(argument)
    del argument
    call.cancel()
    assert alive() is None
    work.gate.set()
    await first


async def test_probes_are_answered_at_the_limit_of_calls(local, work):
    peer = await local(work.service, limits=at.Limits(max_calls=1))
    call = await work.occupied(peer)
    assert await peer.ping() > 0
    assert (await peer.describe())["stats"]["calls_running"] == 1
    call.cancel()


# Floods


@pytest.mark.parametrize("size", [30_000, MiB, 20 * MiB])
async def test_a_flood_waits_at_its_caller_and_arrives_as_it_was_sent(local, work, size):
    @work.service.expose
    @at.offload
    def first_of(x):
        work.gate.wait()
        return x[0].item()

    peer = await local(work.service, limits=SMALL)
    x, count = torch.empty(size // 4), 60 * MiB // size
    calls = [at.rpc_call(peer, "first_of", x[:1].fill_(n).expand_as(x)) for n in range(count)]
    await settled(peer)
    assert holds(peer) <= max(9 * MiB, size + MiB)
    assert at.stats()["calls_held"] >= count // 2

    # Nothing else waits for it: probes, another task's small call, or another client's call.
    assert await peer.ping() > 0
    assert "stats" in await peer.describe()
    assert await asyncio.create_task(call_soon(peer, "echo", 1)) == 1
    async with at.connect(peer.server.address) as other:
        assert len(await at.rpc_call(other, "echo", torch.ones(10_000))) == 10_000

    work.gate.set()
    assert await asyncio.gather(*calls) == list(range(count))
    assert peer.server._budget.totals[1] <= 2 * max(12 * MiB, size + MiB)


async def call_soon(*args):
    return await at.rpc_call(*args)


async def test_many_clients_share_one_budget_and_leave_nothing_in_it(local, work):
    peer = await local(work.service, limits=SMALL)
    x = torch.ones(MiB // 2)
    async with contextlib.AsyncExitStack() as stack:
        peers = [
            await stack.enter_async_context(at.connect(peer.server.address)) for _ in range(12)
        ]
        calls = [at.rpc_call(each, "note", n, x) for each in peers for n in range(4)]
        await settled(peer)
        assert holds(peer) <= 15 * MiB
        work.gate.set()
        assert await asyncio.gather(*calls) == [0, 1, 2, 3] * 12
    await until(lambda: len(callees(peer)) == 1)
    assert peer.server._budget.totals == [0, 0]


async def test_small_calls_wait_too_and_all_succeed(local, work):
    peer = await local(work.service, limits=at.Limits(max_buffered_bytes=2 * MiB))
    calls = [at.rpc_call(peer, "note", n) for n in range(3000)]
    await settled(peer)
    assert len(callees(peer)[0].running) < 1024
    work.gate.set()
    await asyncio.gather(*calls)
    assert work.started == list(range(3000))


async def test_held_calls_keep_order_and_priority_and_end_as_calls_that_never_ran(local, work):
    peer = await local(work.service, limits=SMALL)
    x, lent = torch.ones(MiB // 2), torch.ones(MiB // 2)
    calls = [await work.occupied(peer), *(at.rpc_call(peer, "note", n, x) for n in range(8))]
    await settled(peer)
    cancelled = at.rpc_call(peer, "note", "cancelled", x)
    changed = at.rpc_call(peer.with_options(copy=False), "note", "changed", lent)
    calls.append(at.rpc_call(peer, "note", "small"))
    lent.add_(1)
    cancelled.cancel()
    with pytest.raises(at.DeadlineExceeded, match=r"no room for it.*not sent"):
        await at.rpc_call(peer.with_options(timeout=0.01), "note", "expired", x)
    there = len(callees(peer)[0].running)
    calls.append(at.rpc_call(peer.with_options(priority=1), "note", "urgent", x))
    await running(peer, there + 1)
    work.gate.set()
    await asyncio.gather(*calls)
    with pytest.raises(at.CodecError, match="copy=False"):
        await changed
    assert work.started == ["urgent", *range(8), "small"]


@pytest.mark.parametrize("timeout", [0, 0.05])
async def test_a_held_call_has_not_run_when_its_server_closes(local, work, timeout):
    peer = await local(work.service, limits=SMALL)
    calls = [at.rpc_call(peer, "note", n, torch.ones(MiB)) for n in range(4)]
    await settled(peer)
    await asyncio.create_task(call_soon(peer, "echo", 1))  # A later channel has started.
    await peer.server.aclose(timeout)
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [errors[0].maybe_ran, errors[-1].maybe_ran] == [True, False]


async def test_closing_an_object_follows_its_held_calls_of_any_priority(local, work):
    @work.service.expose
    class Thing:
        def size(self, x):
            return len(x)

    peer = await local(work.service)
    async with at.remote(peer, "Thing") as thing:
        call = at.rpc_call(thing.with_options(priority=-1), "size", torch.ones(MiB))
    assert await call == MiB


async def test_calls_that_wait_for_each_other_get_more_room(local, monkeypatch):
    monkeypatch.setattr(budget, "_ENOUGH", MiB)
    monkeypatch.setattr(budget, "_IDLE", 0.01)
    barrier = asyncio.Barrier(20)

    async def meet(x):
        await barrier.wait()

    peer, x = await local(meet), torch.ones(MiB // 4)
    assert await asyncio.gather(*(at.rpc_call(peer, "meet", x) for _ in range(20))) == [None] * 20


@pytest.mark.parametrize("clients", [1, 5])
async def test_calls_that_wait_for_each_other_get_the_reserve(local, monkeypatch, clients):
    monkeypatch.setattr(budget, "_IDLE", 0.01)
    barrier = asyncio.Barrier(5)

    async def meet(x):
        await barrier.wait()

    peer = await local(meet, limits=SMALL)
    async with contextlib.AsyncExitStack() as stack:
        opening = (at.connect(peer.server.address, timeout=10) for _ in range(clients))
        peers = [await stack.enter_async_context(each) for each in opening]
        calls = [at.rpc_call(peers[n % clients], "meet", torch.ones(MiB)) for n in range(5)]
        assert await asyncio.gather(*calls) == [None] * 5


async def test_a_stream_that_is_larger_than_the_budget_can_be_fed(local, monkeypatch):
    monkeypatch.setattr(budget, "_IDLE", 0.01)
    queue = asyncio.Queue()

    async def train(data):
        while True:
            yield await queue.get()

    def feed(x):
        queue.put_nowait(len(x))

    peer = await local(train, feed, limits=SMALL)
    async with (
        at.rpc_stream(peer, "train", torch.ones(8 * MiB)) as items,
        at.connect(peer.server.address) as other,
    ):
        await running(peer, 1)
        for each in peer, other, peer:
            await at.rpc_call(each.with_options(timeout=10), "feed", torch.ones(MiB))
            assert await anext(items) == MiB


async def test_the_reserve_has_an_end_and_leaves_others_their_shares(local, work, monkeypatch):
    monkeypatch.setattr(budget, "_IDLE", 0.01)
    peer = await local(work.service, limits=SMALL)
    calls = [at.rpc_call(peer, "note", n, torch.ones(MiB // 4)) for n in range(40)]
    await running(peer, 24)
    await asyncio.sleep(0.1)
    assert holds(peer) <= 25 * MiB
    async with at.connect(peer.server.address, timeout=10) as other:
        assert len(await at.rpc_call(other, "echo", torch.ones(MiB // 2))) == MiB // 2
    work.gate.set()
    assert await asyncio.gather(*calls) == list(range(40))


@pytest.mark.parametrize("seed", range(3))
async def test_any_mix_of_calls_ends_and_leaves_nothing_in_the_budget(local, monkeypatch, seed):
    monkeypatch.setattr(budget, "_IDLE", 0.005)
    choose = random.Random(seed).choice

    async def nap(seconds, x):
        await asyncio.sleep(seconds)
        return len(x)

    async def call(peer):
        await asyncio.sleep(choose([0, 0.01, 0.05]))
        x = torch.ones(choose([1, 1000, 50_000, 200_000, 900_000]))
        sent = at.rpc_call(peer.with_options(priority=choose([0, 1])), "nap", choose([0, 0.02]), x)
        await asyncio.sleep(choose([0, 0.01]))
        if not (choose([True, False, False]) and sent.cancel()):
            assert await sent == len(x)

    server = (await local(nap, limits=at.Limits(max_buffered_bytes=2 * MiB))).server
    async with contextlib.AsyncExitStack() as stack:
        opening = (at.connect(server.address, timeout=30) for _ in range(3))
        peers = [await stack.enter_async_context(each) for each in opening]
        await asyncio.gather(*(call(choose(peers)) for _ in range(80)))
    await until(lambda: server._budget.totals == server._budget.borrowed == [0, 0])


async def test_a_long_gather_comes_in_windows_and_asks_once_for_each(local, work, monkeypatch):
    monkeypatch.setattr(budget, "_MOST_CALLS", 64)
    asks, asked = [], budget.Account.asked
    monkeypatch.setattr(budget.Account, "asked", lambda *args: asks.append(asked(*args)))
    peer = await local(work.service)
    await asyncio.gather(*(at.rpc_call(peer, "echo", n) for n in range(3000)))
    assert 30 < len(asks) < 120


async def test_large_calls_to_a_server_with_room_seldom_ask(local, work, monkeypatch):
    asks, asked = [], budget.Account.asked
    monkeypatch.setattr(budget.Account, "asked", lambda *args: asks.append(asked(*args)))
    peer = await local(work.service, limits=at.Limits(max_buffered_bytes=1024 * MiB))
    for _ in range(50):
        await at.rpc_call(peer, "echo", torch.ones(MiB // 8))
    assert len(asks) <= 3


async def test_an_idle_clients_credit_goes_to_one_that_needs_it(local, work, monkeypatch):
    monkeypatch.setattr(budget, "_IDLE", 0.01)
    work.gate.set()
    peer = await local(work.service, limits=SMALL)
    await at.rpc_call(peer, "note", 0, torch.ones(MiB))
    work.gate.clear()
    async with at.connect(peer.server.address) as other:
        calls = [at.rpc_call(other, "note", n, torch.ones(MiB // 4)) for n in range(7)]
        await running(peer, 7)
        work.gate.set()
        await asyncio.gather(*calls)
    assert await at.rpc_call(peer, "note", 1, torch.ones(MiB)) == 1


async def test_a_caller_that_ignores_its_credit_is_refused(local, work):
    peer = await local(work.service, limits=SMALL)
    peer._route().queue._bytes.left = 1 << 40
    calls = [at.rpc_call(peer, "note", n, torch.ones(MiB)) for n in range(16)]
    with pytest.raises(at.Overloaded, match="allowed"):
        await calls[-1]
    assert holds(peer) < 64 * MiB
    work.gate.set()
    await asyncio.gather(*calls, return_exceptions=True)


# A client that doesn't read


def reply(number):
    return torch.from_numpy(numpy.full(MiB // 4, number, "float32"))


@pytest.mark.parametrize("how", ["plain", "coroutine", "offloaded", "generator"])
async def test_handlers_wait_for_a_client_that_is_not_reading(local, how):
    made = []

    def plain(number):
        made.append(number)
        return reply(number)

    async def coroutine(number):
        return plain(number)

    def slowly(number):
        time.sleep(0.001)  # The loop has its turn, and sees the reply before.
        return plain(number)

    def generator(number):
        yield plain(number)

    async def read(items):
        async with items:
            return await anext(items)

    offloaded, service = at.offload(slowly), at.Service()
    service.expose(locals()[how], name="make")
    peer = await local(service, limits=SMALL)
    with not_reading(peer):
        if how == "generator":
            calls = [read(at.rpc_stream(peer, "make", n)) for n in range(40)]
        else:
            calls = [at.rpc_call(peer, "make", n) for n in range(40)]
        await settled(peer)
        assert holds(peer) <= 24 * MiB
        assert at.stats()["clients_backed_up"] == 1
        async with at.connect(peer.server.address) as other:
            if how != "generator":
                assert torch.equal(await at.rpc_call(other, "make", -1), reply(-1))
                made.remove(-1)
    assert all(map(torch.equal, await asyncio.gather(*calls), map(reply, range(40))))
    assert made == list(range(40))


async def test_with_no_disk_replies_are_dropped_before_they_fill_the_server(local):
    barrier = asyncio.Barrier(40)

    async def make(number):
        await barrier.wait()
        return reply(number)

    peer = await local(make, limits=NO_DISK)
    with not_reading(peer):
        calls = [at.rpc_call(peer, "make", n) for n in range(40)]
        await settled(peer)
        assert holds(peer) <= 27 * MiB
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(each) for each in outcomes} == {torch.Tensor, at.AiotensorError}
    assert any("ran, but its answer was dropped" in str(each) for each in outcomes)


async def test_a_client_that_is_reading_may_fall_further_behind(local, monkeypatch):
    monkeypatch.setattr(budget, "_READING", 1)
    barrier = asyncio.Barrier(40)

    async def make(number):
        await barrier.wait()
        return reply(number)

    peer = await local(make, limits=NO_DISK)
    replies = await asyncio.gather(*(at.rpc_call(peer, "make", n) for n in range(40)))
    assert all(map(torch.equal, replies, map(reply, range(40))))


async def test_clients_that_trickle_share_one_allowance_of_waiting(local, monkeypatch):
    """Each takes one reply well within the patience, and so would be waited for every time."""
    monkeypatch.setattr(budget, "_QUICK", 1 << 40)
    monkeypatch.setattr(listener, "_UNIX_BUFFER", MiB // 4)
    barrier, waited = asyncio.Barrier(120), []

    async def make(number):
        await barrier.wait()
        return reply(number)

    def trickle(*_):
        waited.append(budget._PATIENCE / 10)
        time.sleep(waited[-1])
        for peer in peers:
            while select.select([(reader := peer._route().link._reader)._fd], [], [], 0)[0]:
                reader.read()
        return [True]

    first = await local(make, limits=NO_DISK)
    async with at.connect(first.server.address) as second:
        peers, poll = (first, second), SimpleNamespace(register=lambda *_: None, poll=trickle)
        monkeypatch.setattr(connection, "select", SimpleNamespace(poll=lambda: poll, POLLOUT=0))
        calls = [at.rpc_call(peer, "make", n) for peer in peers for n in range(60)]
        await asyncio.gather(*calls, return_exceptions=True)
    assert 0 < sum(waited) <= 1.5 * budget._PATIENCE


async def test_a_client_that_reads_keeps_its_replies_beside_one_that_does_not(local, monkeypatch):
    monkeypatch.setattr(budget, "_PATIENCE", 10)
    barriers = {count: asyncio.Barrier(count) for count in (1, 30)}

    async def make(number, count, nbytes=MiB):
        await barriers[count].wait()
        return torch.full((nbytes,), number, dtype=torch.uint8)

    async def client():
        async with at.connect(peer.server.address) as other:
            return await asyncio.gather(*(at.rpc_call(other, "make", n, 30) for n in range(30)))

    peer = await local(make, limits=NO_DISK)
    with not_reading(peer):
        unread = at.rpc_call(peer, "make", 0, 1, 60 * MiB)
        await until(lambda: holds(peer) > 50 * MiB)
        replies = await asyncio.to_thread(asyncio.run, client())
    assert [each.unique().item() for each in replies] == [*range(30)]
    await unread


async def test_a_client_that_reads_gets_all_that_one_turn_makes(local, monkeypatch):
    monkeypatch.setattr(budget, "_PATIENCE", 10)
    barrier, held = asyncio.Barrier(100), []

    async def make(number):
        await barrier.wait()
        held.append(holds(peer))
        return reply(number)

    async def client():
        async with at.connect(peer.server.address) as other:
            calls = [at.rpc_call(other, "make", n) for n in range(100)]
            await asyncio.sleep(0)
            time.sleep(0.2)
            return await asyncio.gather(*calls)

    peer = await local(make, limits=NO_DISK)
    replies = await asyncio.to_thread(asyncio.run, client())
    assert all(map(torch.equal, replies, map(reply, range(100))))
    assert max(held) <= 51 * MiB


@pytest.mark.parametrize("how", ["plain", "asynchronous"])
async def test_a_paused_stream_does_not_keep_its_last_item(local, how):
    made = []

    def make():
        made.append(weakref.ref(item := reply(0)))
        return item

    def plain():
        while True:
            yield make()

    async def asynchronous():
        while True:
            yield make()

    peer = await local(plain, asynchronous)
    async with at.rpc_stream(peer.with_options(window=1), how):
        await until(lambda: made and not any(each() is not None for each in made))


async def test_a_client_that_leaves_without_reading_leaves_nothing(local):
    peer = await local(reply, limits=SMALL)
    with not_reading(peer):
        calls = [at.rpc_call(peer, "reply", n) for n in range(40)]
        await settled(peer)
        callees(peer)[0].abort("the test is over")
        await until(lambda: not callees(peer))
    await asyncio.gather(*calls, return_exceptions=True)
    assert (peer.server._budget.totals, peer.server._budget.unsent) == ([0, 0], 0)


# The container


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        ("0::/", {"memory.max": "2147483648\n"}, 2 << 30),
        (
            "0::/a/b",
            {"a/b/memory.max": "max\n", "a/memory.max": "1000", "memory.max": "9999"},
            1000,
        ),
        ("0::/a", {"a/memory.max": "3000", "a/memory.high": "2000"}, 2000),
        ("4:cpu,memory:/docker/x\n0::/", {"memory/memory.limit_in_bytes": "4096\n"}, 4096),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        ("nonsense", {"memory.max": ""}, None),
    ],
)
def test_the_containers_memory_is_its_least_limit(tmp_path, cgroup, files, expected):
    files = {"proc/self/cgroup": cgroup} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    machine = container_memory(tmp_path / "nothing")
    assert container_memory(tmp_path) == (expected or machine)
    assert at.Limits().max_buffered_bytes == container_memory() // 8
