"""Framing, the handshake and addresses, with no I/O."""

import itertools
import os
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor import AuthError, CodecError, Overloaded
from aiotensor._buffers.memory import MAX_KEPT, size_class
from aiotensor._transport import Address, Limits, handshake
from aiotensor._transport import frames as framing
from aiotensor._transport.blocks import lay_out
from aiotensor._transport.frames import BEAT, DATA, HEADER, MESSAGE, ON_DEVICE, frame
from aiotensor._transport.handshake import Verdict, as_client, as_server

quick = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def converse(client, server, tamper=lambda side, data: data):
    """Each side's result, its error, or None if it is still waiting."""
    sides, inboxes, results = (client, server), [b"", b""], [None, None]
    steps = [next(client), next(server)]
    for side in itertools.islice(itertools.cycle((0, 1)), 40):
        step, reply = steps[side], b""
        if isinstance(step, bytes):
            inboxes[1 - side] += tamper(side, step)
        elif step is not None and len(inboxes[side]) >= step:
            reply, inboxes[side] = inboxes[side][:step], inboxes[side][step:]
        else:
            continue
        try:
            steps[side] = sides[side].send(reply)
        except StopIteration as end:
            steps[side], results[side] = None, end.value
        except (AuthError, Overloaded) as error:
            steps[side], results[side] = None, error
    return results


def test_ends_with_one_secret_learn_each_others_timeout_and_never_send_the_secret():
    sent = []
    results = converse(
        as_client(b"open sesame", 3),
        as_server(b"open sesame", 7),
        lambda _, data: sent.append(data) or data,
    )
    assert results == [7, 3]
    assert b"sesame" not in b"".join(sent)


def test_a_wrong_secret_is_named_at_both_ends_and_earns_no_proof():
    sent = [], []
    results = converse(
        as_client(b"a", 1), as_server(b"b", 1), lambda side, data: sent[side].append(data) or data
    )
    assert all(isinstance(r, AuthError) and "secrets differ" in str(r) for r in results)
    assert sent[1][1:] == [bytes([Verdict.WRONG_SECRET])]


def test_a_server_that_reflects_the_clients_proof_is_refused():
    def impostor():
        yield (yield 47)
        yield b"\0" + (yield 32)
        return 1

    assert "could not prove" in str(converse(as_client(b"a", 1), impostor())[0])


def test_a_recorded_handshake_cannot_be_replayed():
    sent = [], []
    converse(as_client(b"a", 1), as_server(b"a", 1), lambda i, data: sent[i].append(data) or data)
    assert isinstance(converse(iter_of([*sent[0], 999]), as_server(b"a", 1))[1], AuthError)
    assert isinstance(converse(as_client(b"a", 1), iter_of([*sent[1], 999]))[0], AuthError)


def iter_of(steps):
    for step in steps:  # noqa: UP028
        yield step


def test_another_version_is_named_from_its_first_six_bytes():
    future = [handshake.MAGIC + b"\x09\x00", 999]
    for error in (
        converse(iter_of(future), as_server(b"", 1))[1],
        converse(as_client(b"", 1), iter_of(future))[0],
    ):
        assert f"version 9 and this one {handshake.VERSION}" in str(error)


@quick
@given(side=st.integers(0, 1), at=st.integers(0, 78), bit=st.integers(0, 7))
def test_no_flipped_bit_gets_the_client_through(side, at, bit):
    seen = 0

    def flip(sender, data):
        nonlocal seen
        data = bytearray(data)
        if sender == side:
            if 0 <= at - seen < len(data):
                data[at - seen] ^= 1 << bit
            seen += len(data)
        return bytes(data)

    client, _ = converse(as_client(b"a", 1), as_server(b"a", 1), flip)
    assert isinstance(client, AuthError | Overloaded)


class Recorder:
    def __init__(self):
        self.seen = []

    def message(self, fields):
        self.seen.append(fields[:4])

    def frame(self, type_, kind, channel, meta, payload):
        self.seen.append((type_, channel))

    def data_begins(self, channel, nbytes):
        self.data = bytearray(nbytes)
        return memoryview(self.data)

    def data_ends(self, channel, nbytes):
        self.seen.append((channel, bytes(self.data)))


channels, blobs = st.integers(0, 2**64 - 1), st.binary(max_size=40)
frames = st.one_of(
    st.tuples(st.integers(0, 255), channels, blobs, blobs),
    st.tuples(channels, st.binary(min_size=1, max_size=40)),
    st.tuples(st.just(BEAT), channels),
)


def encode(item):
    if len(item) == 4:
        kind, channel, meta, body = item
        return HEADER.pack(len(meta + body), MESSAGE, kind, len(meta), channel) + meta + body
    return frame(DATA, *item) if isinstance(item[1], bytes) else frame(*item)


@quick
@given(items=st.lists(frames, max_size=8), step=st.integers(1, 90))
def test_frames_survive_any_cutting(items, step):
    data, sink = b"".join(map(encode, items)), Recorder()
    parser = framing.Parser(sink)
    for at in range(0, len(data), step):
        parser.feed(data[at : at + step])
    assert sink.seen == items
    assert not parser.mid_frame


@quick
@given(data=st.binary(max_size=100), type_=st.integers(0, 12), length=st.integers(0, 2**32 - 1))
def test_a_declared_length_allocates_nothing_large(data, type_, length):
    tracemalloc.start()
    with suppress(CodecError):
        framing.Parser(Recorder()).feed(HEADER.pack(length, type_, 0, 0, 0) + data)
    with suppress(CodecError):
        framing.read_whole(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * framing.CHUNK


SIZES = st.integers(0, 700_000) | st.integers(0, 260).map(lambda n: n << 10)


@quick
@given(st.lists(st.tuples(SIZES, st.booleans()), min_size=1, max_size=30))
def test_a_plan_keeps_parts_aligned_apart_and_in_small_company(parts):
    blocks, sent, received, *_ = lay_out(
        [size | ON_DEVICE * on_device for size, on_device in parts]
    )
    laid_out = [(b - a, block.on_device) for block in blocks for a, b in block.spans]
    assert laid_out == [parts[index] for index in sent or range(len(parts))]
    assert parts == [laid_out[index] for index in received or range(len(parts))]
    for block in blocks:
        size, spans = block.size, block.spans
        assert block.has_gaps == (sum(end - start for start, end in spans) < spans[-1][1])
        assert all(start % 64 == 0 and end <= size for start, end in spans)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
        if len(spans) > 1 and size > framing.PACK:
            assert not block.on_device
            assert size <= 4 * framing.PACK
            for start, end in spans:  # Only the smallest have to be copied out.
                assert end - start < 16 << 10 or size_class(size) <= MAX_KEPT * (end - start)


@pytest.mark.parametrize(
    ("spelling", "usual"),
    [
        (" TCP://LocalHost:80/\n", "tcp://localhost:80"),
        ("tcp://[0:0:0:0:0:0:0:1]:0", "tcp://[::1]:0"),
        ("UNIX:///tmp/A b/../S#?", "unix:///tmp/S#?"),
        ("unix://s", f"unix://{os.getcwd()}/s"),
        ("unix://@Name", "unix://@Name"),
    ],
)
def test_spellings_of_an_address(spelling, usual):
    assert str(Address.parse(spelling)) == usual
    assert Address.parse(spelling) == Address.parse(usual)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "host:80",
        "http://h:1",
        "tcp://h",
        "tcp://::1:80",
        "tcp://h:99999",
        "tcp://:1",
        "unix://",
    ],
)
def test_a_bad_address_shows_the_forms(text):
    with pytest.raises(ValueError, match="unix://PATH or tcp://HOST:PORT"):
        Address.parse(text)


def test_a_bad_limit_is_named():
    with pytest.raises(ValueError, match="max_connections must be a positive number"):
        Limits(max_connections=0)
