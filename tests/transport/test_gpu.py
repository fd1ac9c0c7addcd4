"""The device paths between real processes on a real GPU."""

import asyncio
import multiprocessing
from importlib.util import find_spec

import pytest
import torch

from aiotensor import PeerLost, _device
from aiotensor._transport import stats
from tests.transport.peers import ECHO_AND_EXIT, Collector, KiB, MiB, connect, noise, processes, raw

pytestmark = pytest.mark.gpu
needs_ipc = pytest.mark.skipif(find_spec("cupy") is None, reason="CUDA IPC needs CuPy")


def mixture(seed):
    return [
        noise(KiB + 1, seed).cuda(),
        noise(0).cuda(),
        noise(6 * KiB, seed).view(torch.bfloat16).view(3, -1).cuda().T,
        noise(30 * KiB, seed),
        noise(MiB, seed).cuda(),
        noise(8 * MiB, seed).view(torch.float32).cuda()[::2],
        noise(70 * MiB, seed).cuda(),
    ]


async def check(client, arrives_on="cuda"):
    """Echo from a side stream, behind a slow kernel, and overwrite at once. Returns IPC bytes."""
    before = stats()["device_ipc_bytes"]
    for seed in range(3):
        sources = mixture(seed)
        expected = [raw(source) for source in sources]
        tensors = [torch.zeros_like(source) for source in sources]
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            for tensor, source in zip(tensors, sources, strict=True):
                tensor.copy_(source)
            client.send(*tensors)
            for tensor in tensors:
                tensor.zero_()
        received = await client.tensors()
        assert [t.device.type for t in received] == [arrives_on] * 3 + ["cpu"] + [arrives_on] * 3
        assert all(map(torch.equal, [t.cpu() for t in received], expected))
        torch.cuda.synchronize()
    return stats()["device_ipc_bytes"] - before


async def check_lone_tensors(client):
    """These leave inside `send` if their copy is quick, and later if a kernel is ahead of it."""
    for size in KiB, MiB:
        tensor = torch.empty(size, dtype=torch.uint8, device="cuda")
        for value in range(1, 20):
            if value % 8 == 0:
                torch.cuda._sleep(5_000_000)
            client.send(tensor.fill_(value))
            tensor.zero_()
            (received,) = await client.tensors()
            assert received.shape == (size,)
            assert (received == value).all()


@needs_ipc
async def test_ipc_with_expandable_segments_and_a_sender_that_exits(net, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    server = net.server(context=multiprocessing.get_context("spawn"))
    client = await net.connect(server)
    assert await check(client) > 3 * 70 * MiB
    assert (await client.metrics())["device_ipc_bytes"] > 3 * 70 * MiB
    await check_lone_tensors(client)
    await check(await net.connect(server, device="cpu"), arrives_on="cpu")
    (tensor,) = await client.echo(noise(8 * MiB).cuda(), kind=ECHO_AND_EXIT)
    server.process.join()
    assert torch.equal(tensor.cpu(), noise(8 * MiB))


async def test_tcp_stages_through_pinned_memory(net):
    assert await check(await net.connect(net.server("tcp://127.0.0.1:0"))) == 0


def refuse_ipc():
    def refuse(*args):
        raise OSError("not permitted")

    _device.backend.share = _device.backend.attach = refuse


async def test_refused_ipc_falls_back(net):
    client = await net.connect(net.server(prepare=refuse_ipc))
    assert await check(client) == 0
    assert (await client.metrics())["device_ipc_bytes"] == 0


@needs_ipc
async def test_the_receiver_is_killed_mid_copy(net):
    server = net.server()
    client, tensor = await net.connect(server), noise(64 * MiB).cuda()
    await client.warm(tensor, path="device_ipc_bytes")
    await client.metrics()
    torch.cuda._sleep(1_000_000_000)
    client.send(tensor)  # Its copy into the receiver's buffer runs after the receiver is dead.
    server.kill()
    with pytest.raises(PeerLost):
        await client.next()
    torch.cuda.synchronize()
    assert torch.equal(tensor.cpu(), noise(64 * MiB))


def flood(address):
    async def main():
        client, tensor = await connect(address), noise(64 * MiB).cuda()
        while True:
            client.send(tensor)
            await client.link.flushed(1)

    asyncio.run(main())


@needs_ipc
async def test_the_sender_is_killed_mid_copy(net):
    expected, verdicts = noise(64 * MiB).cuda(), []
    enough = asyncio.Event()

    class Checker(Collector):
        def message_received(self, kind, channel, meta, body, buffers):
            self.last = buffers[0]
            verdicts.append(torch.equal(self.last, expected))
            if len(verdicts) == 20:
                enough.set()

    listener = await net.listen(None, Checker)
    sender = processes.Process(target=flood, args=(listener.address,))
    sender.start()
    try:
        await asyncio.wait_for(enough.wait(), 60)
        assert stats()["device_ipc_pool_bytes"]
    finally:
        sender.kill()
        sender.join()
    await net.accepted[0].lost
    assert all(verdicts)
    assert torch.equal(net.accepted[0].last, expected)
