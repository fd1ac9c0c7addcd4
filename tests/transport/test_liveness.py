"""Heartbeats, polling, forks and exits."""

import asyncio
import os
import signal
import sys
import time

import pytest
import torch
import uvloop

from aiotensor import PeerLost
from aiotensor._futures import spin
from aiotensor._transport import Limits, dial
from tests.transport.conftest import Network
from tests.transport.peers import (
    ECHO_AND_EXIT,
    FORK,
    HOLD_GIL,
    HOLD_LOOP,
    Collector,
    MiB,
    noise,
    processes,
)

QUICK = Limits(heartbeat_timeout=0.4)


async def test_a_stopped_peer_is_found(net, address):
    server = net.server(address)
    client = await net.connect(server, limits=QUICK)
    os.kill(server.pid, signal.SIGSTOP)
    client.send(torch.zeros(32 * MiB, dtype=torch.uint8), copy=False)
    with pytest.raises(PeerLost, match=r"silent for 0\.4 s"):
        await client.next()
    assert client.link.unsent(1)


async def test_held_loops_are_not_deaths(net):
    """The peer's loop is held in the middle of a large frame, and then ours is."""
    client = await net.connect(net.server("tcp://127.0.0.1:0", limits=QUICK), limits=QUICK)
    tensor = noise(24 * MiB)
    client.send(tensor)
    await client.link.flushed(1)
    client.send(kind=HOLD_LOOP, body=b"1")
    assert torch.equal((await client.tensors())[0], tensor)
    await client.next()
    time.sleep(1)
    await asyncio.sleep(0.05)
    assert await client.echo() == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs the peer's CPU clock")
async def test_a_local_peer_that_keeps_the_gil_is_not_dead(net):
    client = await net.connect(net.server(), limits=QUICK)
    assert await client.echo(kind=HOLD_GIL, body=b"1") == []


async def test_closing_with_a_stuck_peer_has_a_deadline(net, address):
    server = net.server(address)
    client = await net.connect(server, limits=Limits(close_timeout=0.1))
    os.kill(server.pid, signal.SIGSTOP)
    client.send(torch.zeros(32 * MiB, dtype=torch.uint8), copy=False)
    client.link.close()
    await asyncio.gather(client.link.drain(), client.link.flushed(1), client.link.wait_closed())
    assert "took too long" in str(client.lost.result())


async def test_a_peer_that_is_gone_fails_the_send_but_its_last_reply_arrives(net):
    server = net.server()
    client = await net.connect(server)
    client.send(kind=ECHO_AND_EXIT, body=b"last words")
    server.process.join()
    with pytest.raises(PeerLost) as caught:
        client.send()
    assert not caught.value.maybe_ran
    assert isinstance(caught.value.__cause__, BrokenPipeError)
    assert (await client.next())[3] == b"last words"
    await client.lost


async def test_a_forked_child_does_not_hide_its_parents_death(net, address):
    server = net.server(address)
    client = await net.connect(server)
    client.send(kind=FORK)
    child = int((await client.next())[3])
    try:
        assert await client.echo() == []
        server.process.kill()
        assert "closed it" in str(await asyncio.wait_for(client.lost, 10))
        with pytest.raises(PeerLost):
            await asyncio.wait_for(net.connect(server), 10)
    finally:
        os.kill(child, signal.SIGKILL)


async def test_a_receiver_that_raises_ends_its_link(net):
    sender, receiver = await net.pair()
    receiver.message_received = lambda *_: 1 / 0
    sender.send()
    assert isinstance((await receiver.lost).__cause__, ZeroDivisionError)
    await sender.lost


CARELESS = """
import asyncio, sys
from tests.transport.conftest import Network
from tests.transport.peers import *
from aiotensor._transport import listen

async def main():
    global client
    listener = await listen("unix://" + sys.argv[1], Echo)
    client = await connect(listener.address)
    await client.warm(noise(8 * MiB))
    client.kept = await client.echo(noise(8 * MiB))
    client.send(noise(32 * MiB), copy=False)

uvloop.run(main())
"""


async def test_a_program_that_closes_nothing_exits_cleanly(tmp_path_factory, pytestconfig):
    path = tmp_path_factory.mktemp("s") / "s"
    program = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CARELESS, path, cwd=pytestconfig.rootpath, stderr=-1
    )
    assert (await program.communicate())[1] == b""
    assert program.returncode == 0
    assert not path.exists()


def abandon_a_loop(address):
    asyncio.run(dial(address, Collector, limits=QUICK))
    time.sleep(30)


async def test_a_link_whose_loop_has_closed_stops_beating(net):
    listener = await net.listen()
    process = processes.Process(target=abandon_a_loop, args=(listener.address,))
    process.start()
    try:
        while not net.accepted:
            await asyncio.sleep(0.005)
        assert "closed it" in str(await asyncio.wait_for(net.accepted[0].lost, 10))
    finally:
        process.kill()
        process.join()


class Clock:
    """Stands in for both the loop and the time."""

    def __init__(self, monkeypatch):
        self.now, self.turn, self.spun = 1.0, None, 0.0
        monkeypatch.setattr(spin, "monotonic", lambda: self.now)
        self.yields, self.away = 0, 0.0
        monkeypatch.setattr(spin, "thread_time", lambda: self.spun)
        monkeypatch.setattr(spin.os, "sched_yield", self.give_way)

    def give_way(self):
        self.yields += 1
        self.now += self.away

    def call_soon(self, callback, context):
        self.turn = callback

    def wait(self, seconds):
        for _ in range(round(seconds / 20e-6)):
            self.now += 20e-6
            if turn := self.turn:
                self.turn, self.spun = None, self.spun + 20e-6
                turn()


@pytest.mark.parametrize(
    ("gap", "shared_core", "low", "high"),
    [(40e-6, False, 0.99, 1.01), (2e-3, False, 0, 0), (40e-6, True, 0, 0.1)],
)
def test_polling_happens_only_where_it_pays(monkeypatch, gap, shared_core, low, high):
    clock = Clock(monkeypatch)
    spinner = spin.Spinner(clock)
    for _ in range(2000):
        spinner.expect()
        while shared_core and clock.turn:
            clock.wait(20e-6)
        clock.wait(gap)
        spinner.heard()
    assert low <= clock.spun / (2000 * gap) <= high
    clock.wait(2 * spin.WINDOW)
    assert clock.turn is None


@pytest.mark.parametrize(
    ("away", "least", "most"),
    [(10e-6, 1900, 2000), (0.0, 1, 450), (3e-3, 1, 4)],
    ids=["a peer", "nobody", "other load"],
)
def test_polling_yields_the_core_to_whoever_gives_it_back(monkeypatch, away, least, most):
    clock = Clock(monkeypatch)
    spinner, clock.away = spin.Spinner(clock), away
    for _ in range(2000):
        spinner.expect()
        clock.wait(20e-6)
        spinner.heard()
    assert least <= clock.yields <= most
    assert spinner.spinning


def test_polling_rests_if_a_peer_on_its_core_is_let_in_only_late(monkeypatch):
    clock = Clock(monkeypatch)
    spinner = spin.Spinner(clock)
    for _ in range(1000):
        spinner.expect()
        for clock.away in 0.0, 0.0, 0.0, 0.0, 0.0, 100e-6:
            clock.wait(20e-6)
        spinner.heard()
    assert clock.spun < 0.1 * 1000 * 120e-6


def test_polling_is_soon_back_after_a_long_time_on_a_shared_core(monkeypatch):
    clock = Clock(monkeypatch)
    spinner = spin.Spinner(clock)
    for seconds, shared_core in (1, True), (0.035, False):
        until = clock.now + seconds
        while clock.now < until:
            spinner.expect()
            while shared_core and clock.turn:
                clock.wait(20e-6)
            clock.wait(100e-6)
            spinner.heard()
    assert clock.turn is not None


async def test_a_new_link_is_not_charged_with_silence_from_before_it(net):
    server = net.server()
    await net.connect(server)
    await asyncio.sleep(0.6)
    client = await net.connect(server, limits=QUICK)
    os.kill(server.pid, signal.SIGSTOP)
    await asyncio.sleep(0.02)
    os.kill(server.pid, signal.SIGCONT)
    assert await client.echo() == []


@pytest.mark.parametrize("run", [uvloop.run, asyncio.run], ids=["uvloop", "asyncio"])
def test_a_peer_that_ends_with_a_message_unread_is_read_to_its_end(run):
    """That is an error to `poll`, on which uvloop calls a reader once and then drops it."""

    async def main():
        net = Network()
        client, server = await net.pair()
        for channel in range(4):
            server.send(channel=channel, body=bytes(40_000))
            server.link._writer.flush()
        client.send(body=b"never read")
        server.link.abort()
        await asyncio.wait_for(client.lost, 3)
        assert [(await client.next())[1] for _ in range(4)] == [0, 1, 2, 3]
        await net.end()

    run(main())
