"""Pools: reuse, bounds, fallbacks, and what is left afterwards."""

import asyncio
import gc
import mmap
import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from aiotensor import PeerLost
from aiotensor._buffers import memory, packing
from aiotensor._internals import memory_maps
from aiotensor._transport import segments, shared_memory, stats
from tests.transport.peers import (
    ECHO_KEPT,
    KEEP,
    Echo,
    KiB,
    MiB,
    noise,
    raw,
    segments_mapped,
    until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd and /proc")


def is_shared(tensor):
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:aiotensor" in line]
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in spans)


async def shared_reply(client, tensor):
    for _ in range(50):
        if is_shared(reply := (await client.echo(tensor))[0]):
            return reply
    raise AssertionError("no reply came in shared memory")


async def test_segments_are_reused_and_hold_no_descriptor_or_file(net):
    client = await net.connect(net.server())
    files, descriptors = os.listdir("/dev/shm"), len(os.listdir("/dev/fd"))
    tensors = [noise(MiB), *[noise(16 * KiB, seed) for seed in range(64)]]
    await client.warm(*tensors)
    for _ in range(50):
        assert all(map(torch.equal, await client.echo(*tensors), tensors))
    assert 0 < (await client.metrics())["shared_memory_pool_bytes"] <= 8 * MiB
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert not [name for name in set(os.listdir("/dev/shm")) - set(files) if "aiotensor" in name]


async def test_a_lease_lasts_as_long_as_any_view(net):
    client = await net.connect(net.server())
    view = (await shared_reply(client, noise(MiB, 1))).detach()[5:].numpy()
    for _ in range(10):
        await client.echo(noise(MiB, 2))
    net.servers[0].kill()
    await client.lost
    assert (view == noise(MiB, 1)[5:].numpy()).all()


@pytest.mark.parametrize(
    "view_of",
    [
        lambda buffer: np.ndarray(4, np.uint8, buffer),
        lambda buffer: np.ndarray(4, np.uint8, buffer[4:])[1:].T,
        lambda buffer: np.frombuffer(buffer, np.uint8)[1:],
        lambda buffer: np.asarray(buffer).view(np.int16),
        lambda buffer: np.from_dlpack(np.ndarray(4, np.uint8, buffer)),
        lambda buffer: torch.from_numpy(np.ndarray(4, np.uint8, buffer)),
        lambda buffer: torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage(),
        lambda buffer: memoryview(np.ndarray(4, np.uint8, buffer))[1:],
    ],
)
def test_a_lease_ends_with_its_last_view_whoever_made_that(view_of):
    ended = []
    view = view_of(memory.lease(np.zeros(64, np.uint8), 16, lambda: ended.append(True)))
    assert not ended
    del view
    assert ended == [True]


def few_descriptors_and_a_small_pool():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    shared_memory.LINK_BUFFERS = 140


async def test_a_receiver_that_keeps_everything_wedges_nobody(net):
    client = await net.connect(net.server(prepare=few_descriptors_and_a_small_pool))
    descriptors = len(os.listdir("/dev/fd"))
    for value in range(300):
        await client.echo(torch.full((20 * KiB,), value, dtype=torch.int32), kind=KEEP)
    assert (await client.metrics())["shared_memory_pool_bytes"] == 140 * 128 * KiB
    assert len(os.listdir("/dev/fd")) <= descriptors
    kept = await client.echo(kind=ECHO_KEPT)
    assert [t.view(torch.int32).unique().tolist() for t in kept] == [[v] for v in range(300)]


def no_descriptors_left():
    """Once the link is up, neither a new segment nor a received one finds a descriptor."""
    received = Echo.message_received

    def exhaust(*args):
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        received(*args)

    Echo.message_received = exhaust


async def test_with_no_segment_to_be_had_the_socket_carries_everything(net):
    client = await net.connect(net.server(prepare=no_descriptors_left))
    await client.echo()
    before, tensor = stats(), noise(2 * MiB)
    for _ in range(4):
        (reply,) = await client.echo(tensor)
        assert torch.equal(reply, tensor)
        assert not is_shared(reply)
    assert stats()["shared_memory_bytes"] == before["shared_memory_bytes"]
    assert stats()["shared_memory_pool_bytes"] == before["shared_memory_pool_bytes"]


async def test_a_python_built_without_memfd_create_still_shares_memory(net, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    client = await net.connect(await net.listen(None, Echo))
    assert is_shared(await shared_reply(client, noise(MiB)))


def test_a_segment_cannot_shrink_and_one_that_can_is_refused():
    _, sealed = segments.create(MiB)
    loose = memory_maps.create_memfd(b"loose")
    os.ftruncate(loose, MiB)
    with pytest.raises(PermissionError):
        os.ftruncate(sealed, 1)
    for descriptor, size in (loose, MiB), (sealed, 2 * MiB):
        with pytest.raises(OSError, match="not sealed at its size"):
            segments.attach(descriptor, size)
        os.close(descriptor)


@pytest.fixture
def no_older_segments():
    """An error that an earlier test caught may hold one, in a cycle with its traceback."""
    gc.collect()


@pytest.mark.usefixtures("no_older_segments")
async def test_idle_pools_give_memory_back_while_a_kept_tensor_lives(net, monkeypatch):
    monkeypatch.setattr(memory, "IDLE", 0.05)
    client = await net.connect(await net.listen(None, Echo))
    kept = await shared_reply(client, noise(4 * MiB))
    assert stats()["shared_memory_pool_bytes"]
    await until(lambda: not stats()["shared_memory_pool_bytes"] and segments_mapped() == 1)
    await until(lambda: not stats()["buffer_cache_bytes"])
    await client.warm(noise(4 * MiB, 1))
    assert torch.equal(kept, noise(4 * MiB))
    del kept
    await until(lambda: not segments_mapped())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_a_buffer_leased_across_a_fork_is_never_reused(net):
    client = await net.connect(net.server())
    expected = noise(MiB, 1).numpy().tobytes()
    kept = (await shared_reply(client, noise(MiB, 1))).numpy()
    wait, go = os.pipe()
    if not (pid := os.fork()):
        status = 1
        try:
            os.read(wait, 1)
            with pytest.raises(PeerLost, match="parent process"):
                client.send()
            client.link.abort()
            status = int(kept.tobytes() != expected)
        finally:
            os._exit(status)
    del kept
    for _ in range(3):
        await asyncio.gather(*(client.echo(noise(MiB, 2)) for _ in range(4)))
    os.write(go, b"!")
    assert os.waitpid(pid, 0)[1] == 0
    assert await client.echo() == []
    os.close(wait)
    os.close(go)


async def test_with_no_thread_to_be_had_copies_run_here_and_only_once(net, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    sender, receiver = await net.pair()
    monkeypatch.setattr(packing, "_helpers", helpers := ThreadPoolExecutor(4))
    monkeypatch.setattr(packing, "THREADS", 4)
    tensor, runs = noise(8 * MiB).clone(), []
    with monkeypatch.context() as exhausted:
        exhausted.setattr(threading.Thread, "start", refuse)
        for copy in True, True, False:
            sender.send(tensor, copy=copy)
            assert torch.equal((await receiver.tensors())[0], tensor)
        await packing.off_loop(runs.append, "once")
    helpers.submit(int).result()  # Its thread first takes whatever was left queued.
    assert runs == ["once"]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.usefixtures("no_older_segments")
async def test_a_kill_mid_transfer_leaves_nothing(net, address, warm):
    server = net.server(address)
    descriptors = len(os.listdir("/dev/fd"))
    client, tensor = await net.connect(server), torch.ones(16 * MiB, dtype=torch.uint8)
    if warm and address is None:
        await client.warm(tensor)
    for channel in range(4):
        client.send(tensor, channel=channel, copy=False)
    await client.next()
    server.process.kill()
    assert isinstance((await client.lost).__cause__, OSError)
    while not isinstance(item := client.queue.get_nowait(), PeerLost):
        assert torch.equal(item[4][0], tensor)
    await until(lambda: not segments_mapped())
    assert len(os.listdir("/dev/fd")) <= descriptors
    assert stats()["shared_memory_pool_bytes"] == stats()["links"] == 0


async def test_a_large_tensor_costs_one_extra_copy_a_side(net, address):
    client = await net.connect(net.server(address))
    before = (await client.metrics())["peak"]
    await client.echo(torch.ones(96 * MiB, dtype=torch.uint8))
    assert (await client.metrics())["peak"] - before < 2.2 * 96 * MiB


@pytest.mark.parametrize("size", [60 * KiB, 9 * MiB])
@pytest.mark.parametrize("copy", [True, False])
async def test_strided_views_of_any_size_keep_every_bit(net, size, copy):
    sender, receiver = await net.pair()
    data = noise(2 * size)
    for view in [
        data[::2],
        data.view(torch.bfloat16).view(3, -1)[:, 1::2],
        data.view(torch.complex128).view(-1, 8).T[::2],
        data[: size // 5].expand(1, 5, -1),
    ]:
        sender.send(view, copy=copy)
        assert torch.equal((await receiver.tensors())[0], raw(view))


async def test_a_large_block_finds_the_buffer_whose_release_is_still_unread(net):
    sender, receiver = await net.pair()
    tensor = noise(4 * MiB)
    for _ in range(2):
        await until(lambda: not sender.link._sender_buffers.awaited)
        sender.send(tensor)
        kept = await receiver.tensors()
    await asyncio.sleep(0)
    del kept
    receiver.link._receiver_buffers._announce()
    receiver.send(body=b"behind the release")
    before = stats()["shared_memory_bytes"]
    sender.send(tensor)
    assert stats()["shared_memory_bytes"] - before == 4 * MiB
    assert (await sender.next())[3] == b"behind the release"
    assert torch.equal((await receiver.tensors())[0], tensor)


@pytest.mark.skipif(not hasattr(mmap, "MADV_NOHUGEPAGE"), reason="needs Linux")
@pytest.mark.parametrize("slow", [False, True])
def test_new_buffers_do_without_huge_pages_after_a_slow_one(monkeypatch, slow):
    monkeypatch.setattr(memory, "_SLOW_TOUCH", -1 if slow else 100)
    cache = memory._Cache()
    first, second = cache._allocate(4 * MiB), cache._allocate(4 * MiB)
    assert type(first.base) is np.ndarray
    assert (type(second.base) is not np.ndarray) == slow
    assert (len(second), second.flags.writeable) == (4 * MiB, True)
    assert second.ctypes.data % memory.ALIGN == 0
