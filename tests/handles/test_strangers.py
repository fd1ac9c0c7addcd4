"""Handles outside a pool or a job, where either end may be hostile."""

import asyncio
import dataclasses
import gc
import os
import pickle
import weakref
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from aiotensor._codec import Codec
from aiotensor._codec.core import packs
from aiotensor._codec.small import marked
from aiotensor._codec.wire import CAPTURED, HANDLE, dump
from aiotensor._rpc import loans
from aiotensor._rpc import peer as peers
from aiotensor._rpc.dispatch import Callee
from tests.handles import served
from tests.handles.served import Log, alive, until


class Forged:
    """Travels as the node that it is given."""

    def __init__(self, *node):
        self.node = list(node)


packs(Forged)(lambda writer, forged, depth: forged.node)


@pytest.fixture
async def peer(local):
    yield await local(served.service)
    served.kept.clear()
    gc.collect()
    await until(lambda: not alive)


async def test_a_shared_object_is_called_like_any_other():
    gc.collect()
    links = at.stats()["links"]
    async with at.share(log := Log()) as handle:
        tensor = torch.zeros(2)
        calls = [at.rpc_call(handle, Log.add, tensor.add_(1)) for _ in range(2)]
        assert await asyncio.gather(*calls) == [1, 2]
        assert [item.tolist() async for item in at.rpc_stream(handle, "each")] == [[1, 1], [2, 2]]
        assert handle.local() is log and handle.is_local
        with pytest.raises(at.AuthError):
            await at.rpc_call(handle, "__init__")
        last = at.rpc_call(handle, "add", torch.empty(4 << 20))
    assert await last == 3
    with pytest.raises(at.PeerLost, match="closed"):
        handle.local()
    del log
    await until(lambda: not alive and at.stats()["links"] <= links)


@pytest.mark.parametrize("thing", [Log, print, served.echo, at.share([])])
def test_only_objects_are_shared(thing):
    with pytest.raises(TypeError, match=r"an object whose methods|handle already"):
        at.share(thing)


@pytest.mark.parametrize("name", ["share_log", "share_on_a_thread", "share_later"])
async def test_the_callers_connection_owns_what_a_handler_shares(peer, name):
    async def get(peer):
        result = await at.rpc_call(peer, name)
        return result["log"] if type(result) is dict else result

    async with await get(peer) as log:
        assert await at.rpc_call(log, "add", 1) == 1
        assert await at.rpc_call(peer, "items_here", log) == [1]
    assert not alive
    await get(peer)
    await until(lambda: not alive)
    async with at.connect(peer.server.address) as other:
        await at.rpc_call(other, "keep", await get(other))
        await other.ping()
        assert await at.rpc_call(peer, "call_kept", "add", 1) == 1
    await until(lambda: not alive)


async def test_what_is_shared_in_an_answer_that_nobody_gets_is_freed(peer):
    for steps in range(6):
        call = at.rpc_call(peer, "share_log")
        for _ in range(steps):
            await asyncio.sleep(0)
        call.cancel()
        del call
    for name in "lock", "object":  # One can't be sent, and the other can't be received.
        with pytest.raises(at.CodecError):
            await at.rpc_call(peer, "share_beside", name)
    await at.rpc_call(peer, "share_beside", "huge")
    async with at.rpc_stream(peer, "share_logs", 20) as logs:
        first = await anext(logs)
    await until(lambda: gc.collect() >= 0 and len(alive) == 1)
    assert await at.rpc_call(first, "add", 0) == 1


async def test_each_caller_closes_its_own_handle_on_one_object_and_the_sharer_all(peer):
    async with at.connect(peer.server.address) as other:
        first, second = [await at.rpc_call(each, "share_one") for each in (peer, other)]
        await at.rpc_call(first, "add", 0)
        await first.aclose()
        assert await at.rpc_call(second, "add", 0) == 2
        await at.rpc_call(peer, "close_one")
        with pytest.raises(at.PeerLost, match="closed"):
            await at.rpc_call(second, "add", 0)
        assert not alive


async def test_a_handle_comes_back_from_a_server_and_reaches_other_objects_there(peer):
    async with at.remote(peer, "Log") as log, at.remote(peer, "Log", log) as holder:
        assert await at.rpc_call(holder, "add_to_held", 0) == 1
        async with await at.rpc_call(peer, "echo", log) as again:
            assert await at.rpc_call(again, "add", 0) == 2
        assert await at.rpc_call(log, "add", 0) == 3


async def test_a_blocking_peer_calls_what_it_is_given(peer):
    def use():
        with at.connect_sync(peer.server.address) as blocking:
            with blocking.through(handle := blocking.call("share_log")) as log:
                assert log.with_options(timeout=5).call("add", "a") == 1
                assert list(log.stream("each")) == blocking.call("items_here", handle) == ["a"]
            assert blocking.call("count") == 0

    await asyncio.to_thread(use)


async def test_a_forked_child_never_calls_its_copy_of_a_shared_object():
    async with at.share(Log()) as log:
        if (pid := os.fork()) == 0:
            os._exit(log.is_local)
        assert os.waitpid(pid, 0)[1] == 0 and log.is_local


async def test_what_copies_a_values_tensors_leaves_those_of_a_shared_object(local):
    @at.batched(4)
    def layers(x):
        return [(row, at.share(served.Layer(3, 2))) for row in x]

    peer = await local(layers)
    rows = await asyncio.gather(*(at.rpc_call(peer, "layers", torch.ones(1)) for _ in range(3)))
    assert await at.rpc_all([layer for _, layer in rows], "width") == [3] * 3


@dataclasses.dataclass
class Point:
    x: int


async def test_a_shared_objects_signatures_are_allowed_but_not_its_own_class(local):
    class Plot:
        def draw(self, point: Point) -> int:
            return point.x

    def plot(_: object = None) -> at.RemoteObject[Plot]:
        return at.share(Plot())

    peer = await local(plot)
    assert await at.rpc_call(await at.rpc_call(peer, plot), Plot.draw, Point(3)) == 3
    with pytest.raises(at.CodecError, match="does not allow"):
        await at.rpc_call(peer, plot, Plot())


async def test_a_handle_is_sent_only_on_its_own_connection(peer):
    async with at.connect(peer.server.address) as other, at.remote(peer, "Log") as log:
        for handle in log, at.share([]):
            with pytest.raises(at.CodecError, match="only on the connection that it came from"):
                await at.rpc_call(other, "echo", handle)
        with pytest.raises(ExceptionGroup, match="1 of 2"):
            await at.rpc_all([peer, other], "items_here", log)
        with pytest.raises(at.CodecError, match="only within its pool or job"):
            await at.rpc_call(other, "echo", peer)


async def test_forged_stale_and_foreign_handles_are_refused_and_change_nothing(peer):
    log, given_log = await at.remote(peer, "Log"), await at.rpc_call(peer, "share_log")
    async with at.remote(peer, "Log") as stale:
        pass
    async with at.connect(peer.server.address) as other, at.share(Log()) as private:
        names = [log._object, log._id, log._id | 1, given_log._id, private._id, stale._id, -1]
        for name in names:
            with pytest.raises(at.CodecError, match="never this connection's"):
                await at.rpc_call(other, "echo", Forged("own", 1, name, "Log", HANDLE))
            view = other.with_options()
            view._object = name
            with pytest.raises(at.PeerLost, match="never this connection's") as refused:
                await at.rpc_call(view, "add", 0)
            assert not refused.value.maybe_ran
            other._only.loans.drop(name % 2**64)
        with pytest.raises(at.CodecError, match="it is closed"):
            await at.rpc_call(peer, "echo", Forged("own", 1, stale._object, "Log", HANDLE))
        await other.ping()
        for handle in log, given_log, private:
            assert await at.rpc_call(handle, "read") == []


async def test_neither_end_is_made_to_dial(local, monkeypatch):
    ran = []

    class Place:
        def __reduce__(self):
            return print, ("a place was read",)

    place = pickle.dumps(Place())
    nodes = [
        ["place", place, HANDLE],
        ["place", 0, HANDLE],
        ["copy", 1, 2, "Log", [], place, True, HANDLE],
        ["given", 2**62, "Log", HANDLE],
        [dump(None), [], [1, 0, 0, 0], CAPTURED],
    ]

    def forge(index):
        return Forged(*nodes[index])

    peer = await local(forge, served.echo)
    monkeypatch.setattr(pickle, "loads", ran.append)
    monkeypatch.setattr(peers.Peer, "__init__", ran.append)
    for index, node in enumerate(nodes):
        for request in ("forge", index), ("echo", Forged(*node)):
            with pytest.raises(at.CodecError, match=r"own objects|not given|not for this|only a"):
                await at.rpc_call(peer, *request)
    assert not ran


async def test_what_a_handler_shares_counts_against_max_objects(local):
    peer = await local(served.service, limits=at.Limits(max_objects=2))
    held = [await at.rpc_call(peer, "share_log"), await at.remote(peer, "Log")]
    for name in "share_log", "share_on_a_thread":
        with pytest.raises(at.CodecError, match="max_objects"):
            await at.rpc_call(peer, name)
    with pytest.raises(at.Overloaded, match="max_objects"):
        await at.remote(peer, "Log")
    await held.pop().aclose()
    held.append(await at.rpc_call(peer, "share_log"))
    await peer.aclose()
    await until(lambda: gc.collect() >= 0 and not alive)


async def test_a_flood_of_offers_ends_only_that_connection(local):
    async def flood():
        request = at._rpc.current_request.get()
        for number in range(10):
            request.callee.objects.tell(loans.LENT, number, request.channel)
        await asyncio.Event().wait()

    server = (await local(flood)).server
    async with at.connect(server.address, limits=at.Limits(max_objects=5)) as peer:
        with pytest.raises(at.PeerLost, match="max_objects"):
            await at.rpc_call(peer, "flood")
        await peer.ping()


async def test_many_handles_leave_nothing_behind(peer):
    logs = await asyncio.gather(*(at.rpc_call(peer, "share_log") for _ in range(200)))
    await asyncio.gather(*(at.rpc_call(peer, "echo", log) for log in logs))
    reference = weakref.ref(logs[0]._reference)
    del logs
    await until(lambda: not alive)
    (callee,) = peer.server._callees
    ours = peer._only.loans
    assert not (callee.objects.tables or callee.objects._lent or reference())
    await until(lambda: not (ours._lent or ours._offered or ours._by_channel))


numbers = st.sampled_from([0, 1, 2, 3, -1, 2**62, 2**63, 2**64 - 1])
fields = numbers | st.sampled_from([None, True, 1.5, "Log", "\x1b[2J\n", b"", [], [1], {}])
forms = st.sampled_from(["own", "given", "copy", "place", 0])
nodes = st.one_of(
    st.tuples(st.just("own"), numbers, numbers, fields, st.just(HANDLE)),
    st.tuples(st.just("given"), numbers, fields, st.just(HANDLE)),
    st.builds(
        lambda form, rest, tag: (form, *rest, tag),
        forms,
        st.lists(fields, max_size=6),
        st.sampled_from([HANDLE, CAPTURED]),
    ),
)
notices = st.binary(max_size=20) | st.builds(
    loans.NOTICE.pack, st.integers(0, 9), *[numbers.filter(lambda n: n >= 0)] * 2
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(nodes)
def test_a_codec_with_no_connection_refuses_every_handle(node):
    with pytest.raises(at.CodecError):
        Codec().decode(marked(list(node)), [])


async def test_fuzzed_handles_and_notices_harm_no_other_connection(peer):
    loop, bystander = asyncio.get_running_loop(), await at.remote(peer, "Log")

    async def attempt(steps):
        async with at.connect(peer.server.address, timeout=30) as other:
            own = await at.remote(other, "Log")
            callee = next(c for c in Callee.alive.members() if own._id in _ids(c))
            for from_caller, step in steps:
                if type(step) is bytes:
                    (other._only if from_caller and other._only else callee).tell(
                        loans.LOAN, 0, step
                    )
                    continue
                served.kept["it"] = Forged(*step)
                with suppress(at.PeerLost):  # A damaged notice ends its connection.
                    try:
                        await at.rpc_call(
                            other, *(("echo", Forged(*step)) if from_caller else ("fetch",))
                        )
                    except at.CodecError as error:
                        assert "\x1b" not in str(error)
        assert await at.rpc_call(bystander, "read") == []
        await until(lambda: len(alive) == 1)

    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.tuples(st.booleans(), nodes | notices), max_size=8))
    def fuzz(steps):
        asyncio.run_coroutine_threadsafe(attempt(steps), loop).result()

    await asyncio.to_thread(fuzz)


def _ids(callee):
    return [table.id for table in callee.objects.tables.values()]
