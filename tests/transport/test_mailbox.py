"""A message that skips the socket keeps its place, and is never overlooked."""

import asyncio
import os
import random
from pathlib import Path

import pytest

from aiotensor._errors import PeerLost
from aiotensor._futures import spin
from aiotensor._transport import mailbox, reader, writer
from aiotensor._transport.frames import INLINE, MAILBOX, frame
from tests.transport.peers import noise, until

pytestmark = pytest.mark.skipif(not mailbox.available(), reason="needs memfd and x86")


@pytest.fixture
async def spinner(monkeypatch):
    """One whose spins last until `end_spin`, however busy the machine is."""
    for module in spin, writer:
        monkeypatch.setattr(module, "WINDOW", 60)
    monkeypatch.setattr(spin, "_PAYS_FROM", 0)
    monkeypatch.setattr(spin, "_LONGEST_REST", 0)
    monkeypatch.setattr(reader, "ASK_AFTER", 2)
    spinner = spin.Spinner.of(asyncio.get_running_loop())
    spinner._window = 60
    yield spinner
    spinner._quick = False


async def end_spin(spinner):
    spinner._quick = False
    await asyncio.sleep(0)
    await asyncio.sleep(0)


async def talk_until_polled(one, other):
    """Ends with each of the two polling, and `one` free to post."""
    for _ in range(10):
        for sender, receiver in (one, other), (other, one):
            sender.send()
            await receiver.next()
    assert one.link._reader._polled and other.link._reader._polled


def is_posted(receiver):
    return receiver.link._reader._mailbox.posted[0] != 0


async def test_posted_and_written_messages_arrive_in_their_order(net, spinner):
    ends, dice, posts = await net.pair(), random.Random(0), 0
    await talk_until_polled(*ends)
    for turn in range(300):
        sender, receiver = ends[turn % 2], ends[1 - turn % 2]
        sizes = dice.choices([0, 9, 9, 9, INLINE - 1, INLINE], k=3)
        bodies = [dice.randbytes(size) for size in sizes[: dice.choice([1, 1, 1, 2, 3])]]
        for body in bodies:
            if dice.random() < 0.1:
                sender.link._writer.beat()
            sender.send(*[noise(70_000)] * (dice.random() < 0.05), body=body)
            if dice.random() < 0.7:
                sender.link._writer.flush()  # That ends the burst, as a read would.
        posts += is_posted(receiver)
        sender.link._writer.flush()
        if dice.random() < 0.5:
            receiver.link._reader.read()  # The socket is seen before the spin's next turn.
        assert [(await receiver.next())[3] for _ in bodies] == bodies
        if dice.random() < 0.05:
            await end_spin(spinner)
    assert posts > 30


async def test_an_end_that_is_asked_for_a_mailbox_asks_for_one_too(net, spinner):
    one, other = await net.pair()
    other.link._reader._caught = -1000
    await talk_until_polled(one, other)


@pytest.mark.parametrize("sleeps", ["before the post", "after the post"])
async def test_a_reader_that_falls_asleep_gets_its_message(net, spinner, monkeypatch, sleeps):
    sender, receiver = await net.pair()
    await talk_until_polled(sender, receiver)

    def fall_asleep():
        spinner.forget(receiver.link._reader._collect)
        receiver.link._reader._sleep()

    class Capacity:  # The writer looks at it between reading `ready` and posting.
        def __ge__(self, size):
            fall_asleep()
            return True

    if sleeps == "before the post":
        monkeypatch.setattr(writer, "CAPACITY", Capacity())
    sender.send(body=b"late")
    assert is_posted(receiver)
    if sleeps == "after the post":
        fall_asleep()
    await until(receiver.queue.qsize, timeout=2)  # Less than a heartbeat's period.
    assert (await receiver.next())[3] == b"late"


async def test_a_posted_message_outlasts_its_sender(net, spinner):
    sender, receiver = await net.pair()
    await talk_until_polled(sender, receiver)
    sender.send(body=b"last")
    assert is_posted(receiver)
    sender.link.abort()
    receiver.link._reader.read()
    assert (await receiver.next())[3] == b"last"
    await receiver.lost


async def test_mailboxes_go_with_their_link_and_hold_no_descriptor(net, spinner):
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:mailbox")

    before, ends = mapped(), await net.pair()
    descriptors = len(os.listdir("/proc/self/fd"))
    await talk_until_polled(*ends)
    assert mapped() - before == sum(end.link._reader.mailboxes for end in ends) == 4
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    ends[0].link.abort()
    await ends[1].lost
    assert mapped() == before


async def test_a_peer_that_died_polling_is_not_posted_to_for_long(net, spinner):
    sender, receiver = await net.pair()
    await talk_until_polled(sender, receiver)
    box = receiver.link._reader._mailbox
    ready = box.ready[0]
    receiver.link.abort()
    box.ready[0] = ready
    sender.link._writer.heard_at -= writer.WINDOW
    with pytest.raises(PeerLost) as refusal:
        sender.send()
    assert not refusal.value.maybe_ran
    assert sender.link.closed  # At once, so that held requests are not each tried in turn.


@pytest.mark.parametrize("fault", ["rubbish", "a second request", "an unasked answer"])
async def test_a_faulty_peer_loses_its_link(net, spinner, fault):
    sender, receiver = await net.pair()
    await talk_until_polled(sender, receiver)
    if fault == "rubbish":
        box = sender.link._writer.mailbox
        box.slot[:16], box.posted[0] = b"\xff" * 16, 2**63
    else:
        sender.link._writer.signal(frame(MAILBOX, kind=fault == "an unasked answer"))
    assert "damaged" in str(await receiver.lost)


@pytest.mark.parametrize("nbytes", [INLINE, 4 * INLINE])
async def test_a_message_with_parts_is_posted_with_the_releases_before_it(net, spinner, nbytes):
    ends, posts = await net.pair(), 0
    await talk_until_polled(*ends)
    for turn in range(40):
        sender, receiver = ends[turn % 2], ends[1 - turn % 2]
        sender.send(sent := noise(nbytes, turn))
        posts += is_posted(receiver)
        (got,) = await receiver.tensors()
        assert got.equal(sent)
        del got  # Its RELEASE is due when the answer leaves.
    assert posts > 20
    assert sender.link._sender_buffers._owned.total() <= 3
