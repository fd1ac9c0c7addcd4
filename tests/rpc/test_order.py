"""Calls start in the order in which one task, or anyone through one handle, made them."""

import asyncio
import functools
import random
import time

import pytest
import torch

import aiotensor as at
from tests.rpc.waiting import until

SIZES = [0, 100, 20_000, 300_000, 3_000_000]
TCP = {"address": "tcp://127.0.0.1:0", "secret": "a secret for this test"}


def recording_service(log):
    """Every kind of handler, each of which logs its number as it starts."""
    service = at.Service()

    @service.expose
    def plain(number, _):
        log.append(number)

    @service.expose
    async def coroutine(number, _):
        log.append(number)

    @service.expose
    @functools.wraps(plain, assigned=())
    def decorated(number, payload):
        return coroutine(number, payload)

    @service.expose
    def generator(number, _):
        log.append(number)
        yield

    @service.expose
    class Cell:
        def __init__(self, number=None, _=None):
            log.append(number)

        def put(self, x):
            self.x = x

        def get(self):
            return self.x[0].item()

    return service


async def drained(stream):
    return [item async for item in stream]


@pytest.mark.parametrize("route", [{}, TCP], ids=["unix", "tcp"])
@pytest.mark.parametrize("relayed", [False, True])
async def test_one_tasks_calls_of_every_kind_and_size_start_in_order(local, route, relayed):
    log, rng = [], random.Random(0)
    async with (
        at.serve(recording_service(log), **route) as server,
        at.connect(server.address, secret=TCP["secret"]) as direct,
    ):
        peer = await local(direct) if relayed else direct

        def call(number):
            name = rng.choice(["plain", "coroutine", "decorated", "generator", "Cell"])
            to = peer.with_options(copy=rng.random() < 0.7)
            args = name, number, torch.empty(rng.choice(SIZES))
            if name == "generator":
                return drained(at.rpc_stream(to, *args))
            return (at.remote if name == "Cell" else at.rpc_call)(to, *args)

        for _ in range(3):
            await asyncio.gather(*map(call, range(40)))
            assert log == list(range(40))
            log.clear()


async def test_device_arguments_keep_their_place(local, sim_devices):
    log = []
    peer = await local(recording_service(log))
    calls = [
        at.rpc_call(peer, "plain", 0, sim_devices.tensor([1.0])),
        at.rpc_call(peer, "plain", 1, None),
    ]
    await peer.ping()
    sim_devices.auto = True
    await asyncio.gather(*calls)
    assert log == [0, 1]


async def test_all_tasks_calls_through_one_handle_start_in_order(local):
    async def put(x):
        await at.rpc_call(cell, "put", x)

    async with at.remote(await local(recording_service([])), "Cell") as cell:
        await asyncio.gather(put(torch.ones(4_000_000)), put(torch.full((1,), 2.0)))
        assert await at.rpc_call(cell, "get") == 2


async def test_other_tasks_and_pings_overtake_and_a_cancellation_frees_the_way(local, sim_devices):
    log = []
    peer = await local(recording_service(log))
    stuck = at.rpc_call(peer, "plain", "stuck", sim_devices.tensor([1.0]))
    dropped, behind = (at.rpc_call(peer, "plain", name, None) for name in ("dropped", "behind"))

    async def other():
        await at.rpc_call(peer, "plain", "other", None)

    await peer.ping()
    await asyncio.create_task(other())
    stuck.cancel()
    dropped.cancel()
    await behind
    assert log == ["other", "behind"]
    sim_devices.auto = True


async def test_a_refused_call_holds_up_no_other(local):
    log = []
    peer = await local(recording_service(log), limits=at.Limits(max_message_bytes=1 << 20))
    refused = at.rpc_call(peer, "plain", 0, torch.empty(1 << 20))
    await at.rpc_call(peer, "plain", 1, None)
    with pytest.raises(at.CodecError):
        await refused
    assert log == [1]


async def test_a_threads_stream_and_call_start_in_order(local):
    log = []
    address = (await local(recording_service(log))).server.address

    def client():
        with at.connect_sync(address) as peer, peer.stream("generator", 0, torch.empty(4_000_000)):
            peer.call("plain", 1, None)

    await asyncio.to_thread(client)
    await until(lambda: len(log) == 2)
    assert log == [0, 1]


async def test_a_call_that_is_cancelled_while_the_callee_is_held_never_starts(peer):
    held = at.rpc_call(peer, "hold_loop", 0.4)
    time.sleep(0.1)
    at.rpc_call(peer, "note", "cancelled").cancel()
    await held
    assert await at.rpc_call(peer, "take_log") == []
