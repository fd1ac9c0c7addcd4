"""Received values are private memory across a fork, and nothing shared is inherited."""

import asyncio
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import aiotensor as at
from tests.fork.support import child, descriptors, in_child
from tests.transport.peers import until

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

SIZE = 100_000
service = at.Service()
service.expose(lambda x: x, name="echo")


def segments():
    """The addresses of each mapping of a segment, and whether it is shared."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    fields = [line.split() for line in lines if "memfd:aiotensor" in line]
    return {range(*(int(end, 16) for end in f[0].split("-"))): f[1][3] == "s" for f in fields}


@pytest.fixture
async def peer():
    async with at.serve(service) as server, at.connect(server.address) as peer:
        yield peer


async def in_a_segment(peer, value):
    for _ in range(50):
        reply = await at.rpc_call(peer, "echo", value)
        if any(np.asarray(reply).ctypes.data in span for span in segments()):
            return reply
    raise AssertionError("no reply came in shared memory")


def extremes(values):
    return [(float(x.min()), float(x.max())) for x in values]


@pytest.mark.parametrize("ones", [torch.ones, np.ones])
async def test_parent_and_child_do_not_see_each_others_writes(peer, ones):
    kept = [await in_a_segment(peer, ones(SIZE)) for _ in range(4)]
    kept[0] += 1  # Before the fork, so both see it.

    def write_and_read():
        kept[1] += 10
        return extremes(kept)

    for times in 1, 2:  # The second fork finds them private already.
        with child(write_and_read) as result:
            kept[2] += 100
            seen = result()
        assert seen == [(2, 2), (11, 11), (100 * times - 99,) * 2, (1, 1)]
        assert extremes(kept) == [(2, 2), (1, 1), (100 * times + 1,) * 2, (1, 1)]


async def test_the_childs_values_outlast_the_parents_and_its_later_traffic(peer):
    kept = [await in_a_segment(peer, torch.ones(SIZE))]
    with child(lambda: extremes(kept)) as result:
        kept.clear()
        for value in range(2, 8):
            reply = await in_a_segment(peer, torch.full((SIZE,), value))
            assert extremes([reply]) == [(value, value)]
            reply.zero_()
        assert result() == [(1, 1)]


async def test_a_child_has_only_the_segments_of_its_values_and_those_privately(peer):
    await asyncio.gather(*(in_a_segment(peer, torch.ones(SIZE * n)) for n in (1, 2, 4)))
    kept = [await in_a_segment(peer, torch.ones(SIZE))]
    await asyncio.sleep(0)

    def look():
        before = list(segments().values())
        kept.clear()
        return before, segments(), [each for each in descriptors() if "memfd:aio" in each]

    assert in_child(look) == ([False], {}, [])


async def test_frequent_forks_do_not_use_up_the_pool(peer):
    for _ in range(20):
        kept = await in_a_segment(peer, torch.ones(SIZE))
        in_child(int)
        del kept
    await peer.ping()
    assert at.stats()["shared_memory_pool_bytes"] <= 4 * (512 << 10)
    await until(lambda: len(segments()) <= 12)


async def test_forks_on_another_thread_while_values_arrive(peer):
    kept, stop = [], threading.Event()

    def fork_and_scribble():
        while not stop.is_set():
            if not (pid := os.fork()):
                try:
                    for array in kept:
                        array[:] = -1
                finally:
                    os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0

    forks = at.to_thread(fork_and_scribble)
    try:
        for value in range(60):
            kept.append(await at.rpc_call(peer, "echo", np.full(SIZE // 4, value)))
    finally:
        stop.set()
    await forks
    assert extremes(kept) == [(value, value) for value in range(60)]
