"""What arrives, and in which order."""

import asyncio
import random
import socket
import struct
import tracemalloc

import pytest
import torch
import uvloop
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor import CodecError, Overloaded, PeerLost
from aiotensor._buffers import memory
from aiotensor._transport import Limits, stats
from aiotensor._transport import frames as framing
from aiotensor._transport.frames import DATA, FILLED, ON_DEVICE, PIECE, begin, frame
from tests.transport.conftest import Network
from tests.transport.peers import Echo, KiB, MiB, noise, raw, until

DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.complex128, torch.float8_e4m3fn]
LAYOUTS = [
    lambda t: t.view(-1),
    lambda t: t.T,
    lambda t: t[::2],
    lambda t: t[:1].expand(t.shape),
    lambda t: t[1:, 1],
]


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(DTYPES))
    nbytes = draw(st.sampled_from([0, 100, 20 * KiB, 64 * KiB, 300 * KiB, MiB, 5 * MiB]))
    rows = max(nbytes // dtype.itemsize // 4 + draw(st.integers(-1, 1)), 0)
    flat = noise(rows * 4 * dtype.itemsize, draw(st.integers(0, 9)))
    return draw(st.sampled_from(LAYOUTS))(flat.view(dtype).view(rows, 4))


@pytest.mark.parametrize("path", ["unix", "tcp", "tls"])
@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_random_parts_round_trip(path, new_loop, tls):
    net, before = Network(), stats()

    async def start():
        if path == "tls":
            return await net.connect(await net.listen(TCP, Echo, ssl=tls[0]), ssl=tls[1])
        return await net.connect(net.server(TCP if path == "tcp" else None))

    @settings(derandomize=True, deadline=None, max_examples=15, database=None)
    @given(st.lists(st.lists(tensors(), max_size=5), min_size=1, max_size=3), st.booleans())
    def check(messages, copy):
        async def exchange():
            for channel, message in enumerate(messages):
                client.send(*message, channel=channel, body=b"%d" % channel, copy=copy)
            for _ in messages:
                _, channel, _, body, received = await client.next()
                assert int(body) == channel
                for got, sent in zip(received, messages[channel], strict=True):
                    assert torch.equal(got, raw(sent))
                    assert got.data_ptr() % 16 == 0

        runner.run(exchange())

    with asyncio.Runner(loop_factory=new_loop) as runner:
        try:
            client = runner.run(start())
            check()
        finally:
            runner.run(net.end())
    assert stats()["socket_bytes"] > before["socket_bytes"]
    if path != "unix":
        assert stats()["shared_memory_bytes"] == before["shared_memory_bytes"]


TCP = "tcp://127.0.0.1:0"


@pytest.mark.parametrize("nbytes", [20 * KiB, MiB, 24 * MiB])
async def test_neither_side_sees_the_others_writes(net, address, nbytes):
    sender, receiver = await net.pair(address)
    tensor, kept = torch.empty(nbytes, dtype=torch.uint8), []
    for round_ in range(0, 6, 2):
        for value in round_, round_ + 1:
            sender.send(tensor.fill_(value), channel=round_)
            tensor.fill_(99)
        kept += await receiver.tensors() + await receiver.tensors()
        kept[-1].add_(100)
    assert [(int(t.min()), int(t.max())) for t in kept] == [
        (v, v) for v in (0, 101, 2, 103, 4, 105)
    ]
    assert tensor.untyped_storage().resizable()


async def test_gaps_between_parts_hold_no_old_data(net):
    sender, receiver = await net.pair(TCP)
    for _ in range(2):
        sender.send(*[torch.full((64 * KiB,), 7, dtype=torch.uint8)] * 2)
        await receiver.tensors()
    receiver.message_received = lambda *fields: receiver.queue.put_nowait(bytes(fields[4][0].obj))
    sender.send(*[torch.zeros(60 * KiB + 1, dtype=torch.uint8)] * 2)
    assert not any(await receiver.next())


async def test_small_messages_overtake_large_ones_but_not_on_their_channel(net, address):
    sender, receiver = await net.pair(address)
    sender.send(torch.zeros(48 * MiB, dtype=torch.uint8), channel=1, body=b"large")
    sender.send(channel=1, body=b"after")
    sender.send(channel=2, body=b"small")
    sender.send(noise(20 * KiB), channel=3, body=b"part")
    assert sender.link.congested
    assert sender.link.unsent(1)
    assert not sender.link.unsent(2)
    await sender.link.drain()
    assert not sender.link.congested
    assert [(await receiver.next())[3] for _ in "1234"] == [b"small", b"part", b"large", b"after"]


async def test_a_large_message_is_not_starved_by_small_ones(net, address):
    sender, receiver = await net.pair(address)
    sender.send(torch.zeros(16 * MiB, dtype=torch.uint8), channel=1)
    receiver.message_received = lambda *_: None
    for _ in range(5000):
        while sender.link._writer.queued - sender.link._writer.written < 4 * MiB:
            sender.send(channel=2, body=bytes(60 * KiB))
        await asyncio.sleep(0)
        if not sender.link.unsent(1):
            break
    assert not sender.link.unsent(1)


@pytest.mark.parametrize("strided", [False, True])
async def test_withdrawing_ends_the_borrowing_and_delivers_nothing(net, address, strided):
    sender, receiver = await net.pair(address)
    tensor = torch.zeros(4 * KiB, 12 * KiB, dtype=torch.uint8)
    sender.send(tensor.T if strided else tensor, copy=False)
    sender.send(body=b"queued behind")
    assert sender.link.withdraw(1)
    assert not sender.link.withdraw(1)
    del tensor
    sender.send(noise(MiB), body=b"next")
    assert (await receiver.next())[3] == b"queued behind"
    assert torch.equal((await receiver.tensors())[0], noise(MiB))


async def test_a_borrowed_tensor_is_free_once_flushed(net, address):
    sender, receiver = await net.pair(address)
    for _ in range(3):
        tensor = torch.zeros(16 * MiB, dtype=torch.uint8)
        sender.send(tensor, copy=False)
        await sender.link.flushed(1)
        tensor.fill_(1)
        assert not (await receiver.tensors())[0].any()


async def test_a_lone_message_leaves_inside_send_and_a_burst_shares_writes(net, monkeypatch):
    monkeypatch.setattr("aiotensor._transport.writer.BURST", 60)
    sender, receiver = await net.pair()
    for channel in range(100_000):
        sender.send(channel=channel)
    assert sender.link._writer.written == framing.HEADER.size
    await until(lambda: receiver.queue.qsize() == 100_000)
    assert [receiver.queue.get_nowait()[1] for _ in range(100_000)] == list(range(100_000))


async def test_close_sends_everything_first(net, address):
    sender, receiver = await net.pair(address)
    tensor = noise(12 * MiB)
    receiver.send(tensor)
    sender.send(tensor, copy=False)
    sender.send(body=b"last")
    sender.link.close()
    with pytest.raises(PeerLost) as caught:
        sender.send()
    assert not caught.value.maybe_ran
    assert torch.equal((await receiver.tensors())[0], tensor)
    assert (await receiver.next())[3] == b"last"
    await sender.link.wait_closed()
    assert "closed at this end" in str(sender.lost.result())
    assert "the peer closed it" in str(await receiver.lost)


async def test_size_limits_refuse_one_message(net, address):
    small = Limits(max_message_bytes=MiB)
    sender, receiver = await net.pair(address, Limits(max_message_bytes=8 * MiB))
    with pytest.raises(CodecError, match=r"sender's Limits\.max_message_bytes"):
        sender.send(noise(9 * MiB))
    sender = await net.connect(await net.listen(address, limits=small))
    receiver = net.accepted[-1]
    for _ in range(3):
        sender.send(noise(3 * MiB))
        with pytest.raises(CodecError, match=r"receiver's Limits\.max_message_bytes"):
            await receiver.next()
        sender.send(noise(MiB))
        assert torch.equal((await receiver.tensors())[0], noise(MiB))


async def test_queue_limits_refuse_one_message(net):
    limits, tensor = Limits(max_queued_bytes=40 * MiB), torch.zeros(32 * MiB, dtype=torch.uint8)
    sender, receiver = await net.pair(TCP, limits)
    sender.send(tensor)
    with pytest.raises(Overloaded, match="max_queued_bytes"):
        sender.send(tensor, channel=2)
    sender.send(channel=3)
    assert [(await receiver.next())[1] for _ in "12"] == [3, 1]

    sender = await net.connect(await net.listen(TCP, limits=limits))
    sender.send(tensor, channel=1)
    sender.send(tensor, channel=2)
    with pytest.raises(Overloaded, match=r"receiver's Limits\.max_queued_bytes"):
        await net.accepted[-1].next()
    assert (await net.accepted[-1].next())[1] == 1


async def test_no_memory_fails_one_message(net, monkeypatch):
    def take(nbytes):
        if nbytes > MiB:
            raise MemoryError("none left")
        return memoryview(bytearray(nbytes))

    sender, receiver = await net.pair(TCP)
    tensor = torch.zeros(4 * KiB, 8 * KiB, dtype=torch.uint8)
    monkeypatch.setattr(memory.cache, "take", take)
    with pytest.raises(Overloaded, match="sender has no memory"):
        sender.send(tensor)
    sender.send(tensor.T, copy=False, channel=2)
    with pytest.raises(Overloaded, match="sender has no memory"):
        await sender.next()
    sender.send(tensor, copy=False, channel=3)
    sender.send(body=b"fine", channel=3)
    await sender.link.flushed(3)
    with pytest.raises(Overloaded, match="receiver has no memory"):
        await receiver.next()
    while not receiver.queue.qsize() or isinstance(item := receiver.queue.get_nowait(), Exception):
        await asyncio.sleep(0.001)
    assert item[3] == b"fine"


@pytest.mark.parametrize("sizes", [[1 << 50], [1 << 62] * 2, [(1 << 62) | ON_DEVICE] * 4])
async def test_a_tiny_frame_that_declares_a_huge_tensor(net, sizes):
    sender, receiver = await net.pair()
    sender.link._writer.signal(begin(0, 1, b"", b"", sizes) + frame(DATA, 1, b"x"))
    with pytest.raises(CodecError, match="max_message_bytes"):
        await receiver.next()
    sender.send(body=b"still here")
    assert (await receiver.next())[3] == b"still here"


async def test_a_frame_that_is_cut_short(net):
    sender, receiver = await net.pair()
    sender.link._writer.signal(frame(framing.MESSAGE, 1, b"body")[:-1])
    sender.link.abort()
    with pytest.raises(PeerLost, match="in the middle of a frame"):
        await receiver.next()


async def test_damaged_frames_end_in_a_clear_error_and_no_large_allocation(net):
    good = b"".join(
        [
            frame(framing.WANT, MiB),
            begin(0, 1, b"meta", b"body", [3, 5 | ON_DEVICE, MiB]),
            frame(DATA, 1, b"abc") + frame(DATA, 1, b"defgh"),
            frame(FILLED, 1, PIECE.pack(1, MiB)),
            frame(framing.RELEASE, 1) + frame(framing.RETURN, 1) + frame(framing.DROP, 1),
            frame(framing.MESSAGE, 2, b"body"),
            framing.whole(0, 3, b"", b"body", [memoryview(b"part")]),
        ]
    )
    listener = await net.listen(limits=Limits(max_message_bytes=8 * MiB), device="cpu")
    chance, causes = random.Random(0), set()
    tracemalloc.start()
    try:
        for flips in [0, *[1, 2, 4] * 70]:
            data = bytearray(good)
            for _ in range(flips):
                struct.pack_into("B", data, chance.randrange(len(data)), 1 << chance.randrange(8))
            sender = await net.connect(listener)
            sender.link._writer.signal(bytes(data))
            sender.link.abort()
            cause = (await (receiver := net.accepted.pop()).lost).__cause__
            assert isinstance(cause, CodecError | ConnectionError), cause
            causes.add(type(cause))
            assert flips or receiver.queue.qsize() == 4
            del receiver
        assert tracemalloc.get_traced_memory()[1] < 32 * MiB
    finally:
        tracemalloc.stop()
    assert CodecError in causes


@pytest.mark.parametrize("nbytes", [100 * KiB, MiB])
async def test_what_a_socket_does_not_take_of_a_short_message_is_copied(net, nbytes):
    sender, receiver = await net.pair("tcp://127.0.0.1:0")
    sender.link._sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16 * KiB)
    tensors = [noise(nbytes - 9000), noise(2000, 1)[::2], noise(0), noise(8000, 2)]
    expected = [raw(each) for each in tensors]
    sender.send(*tensors)
    assert sender.link._writer.blocked
    assert not sender.link.unsent(1)
    for each in tensors:
        each.zero_()
    assert [*map(torch.equal, await receiver.tensors(), expected)] == [True] * 4


async def test_a_sender_that_feeds_its_socket_gives_up_when_the_peer_stops_reading(net):
    sender, receiver = await net.pair("tcp://127.0.0.1:0")  # On one loop, so it can't read now.
    sender.link._outbox._shares_cores = True
    sender.send(tensor := noise(24 * MiB))
    tensor.zero_()
    assert (await receiver.tensors())[0].equal(noise(24 * MiB))
