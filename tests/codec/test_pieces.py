"""Long plain data travels in pieces, and arrives as it would item by item."""

import datetime as dt
import enum
import gc
import random
import struct
import sys
from contextlib import suppress
from decimal import Decimal
from uuid import UUID

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor import CodecError
from aiotensor._codec import Codec, plain, wire
from aiotensor._codec.pieces import IN_PIECES, Joining, attach, free_in_steps

from .support import carry, check, land, picture, sharing
from .test_properties import mutate, quick, scalars


class Half(float, enum.Enum):
    ONE = 0.5


class One(enum.IntEnum):
    ONE = 1


class Word(enum.StrEnum):
    ONE = "one"


class Real(float):
    __slots__ = ()


class Text(str):
    __slots__ = ()


class OneRow:
    """Its state is something that only `rows` holds."""

    def __init__(self, rows):
        self.rows = rows

    def __getstate__(self):
        return {"row": self.rows[5]}


ALLOW = [Half, One, Word, Real, Text, OneRow]


@pytest.fixture
def tiny(monkeypatch):
    """A few items make a piece."""
    for name, value in {"_LONG": 4, "PIECE_CELLS": 6, "_GROWTH": 2, "MAX_BODY": 0}.items():
        monkeypatch.setattr(plain, name, value)


def in_pieces(value):
    return Codec().encode(value)[0] == IN_PIECES


LONG = {
    "floats": lambda: [n / 3 for n in range(20_000)],
    "records": lambda: [{"id": n, "name": f"row {n}", "score": n / 3} for n in range(3000)],
    "tokens": lambda: [list(range(n, 9 * n)) for n in range(100)],
    "vocabulary": lambda: {f"word {n}": n for n in range(8000)},
    "by number": lambda: {n: [b"x" * 20, {None: [n]}] for n in range(3000)},
    "one long item": lambda: [*range(9), [1.5] * 200_000],
    "long values": lambda: {n: str(n) * (n // 3000 * 50_000) for n in range(3020)},
    "long strings": lambda: [*["a"] * 3000, *(str(n) * 300_000 for n in range(4))],
}


@pytest.mark.parametrize("make", LONG.values(), ids=LONG)
def test_long_data_travels_in_pieces(make):
    value = make()
    body, parts = Codec().encode(value)
    assert body == IN_PIECES
    joining = Joining(buffers := land(parts))
    assert len([*joining.steps()]) > 1
    assert Codec().decode(body, attach(joining, buffers)) == carry(value) == value


def test_every_bit_of_a_float_arrives(tiny):
    bits = [0x7FF0000000000001, 0xFFF8000000000123, 1 << 63, 1, 0x7FF0 << 48, 0xFFF0 << 48] * 3
    value = [*struct.unpack("18d", struct.pack("18Q", *bits))]
    assert in_pieces([value, set()]) and check([value, set()])


IMPOSTORS = [
    *(Half.ONE, One.ONE, Word.ONE, Real(1), Text("a"), np.float64(1), np.int64(1), np.str_("a")),
    *(True, None, 2**64, "\ud800", Decimal(1), dt.date(2020, 1, 2), dt.timedelta(1), UUID(int=1)),
    *((), (1,), set(), frozenset(), [], {}, b"", bytearray(b"a"), np.ones(1), 1j),
]


@pytest.mark.parametrize("odd", IMPOSTORS, ids=lambda odd: type(odd).__name__)
def test_an_item_that_messagepack_would_change_is_noticed(tiny, odd):
    for usual in 1, 1.5, "a":
        for at in 6, 7:
            items = [odd if n == at else usual for n in range(12)]
            check([items, set()], allow=ALLOW)
            check([[[usual] * 40 + items, *range(7)], set()], allow=ALLOW)
            check([{"a": n, "b": item} for n, item in enumerate(items)], allow=ALLOW)
    with suppress(TypeError):  # It may not be a key.
        for usual in 1, "a":
            check([{"a": usual} if n != 9 else {odd: usual} for n in range(12)], allow=ALLOW)
            check(dict.fromkeys([*"bcdefghij", odd], usual), allow=ALLOW)


@pytest.mark.parametrize("odd", [msgspec.Raw(wire.dump(1.5)), msgspec.msgpack.Ext(1, b"")])
def test_messagepacks_own_objects_are_refused(tiny, odd):
    with pytest.raises(CodecError, match=r"can't send.*value\[9\]"):
        carry([*[1.5] * 9, odd])


trees = st.recursive(
    scalars | st.just(()),
    lambda inner: st.one_of(
        st.lists(inner, max_size=10),
        st.dictionaries(st.text("ab", max_size=3) | st.integers(0, 3), inner, max_size=10),
    ),
    max_leaves=8,
)


def containers_in(value):
    if type(value) in (list, dict):
        yield value
        for item in value.values() if type(value) is dict else value:
            yield from containers_in(item)


@settings(quick, max_examples=50)
@given(st.lists(trees, min_size=8, max_size=10), st.randoms(use_true_random=True), st.booleans())
def test_pieces_keep_types_and_sharing(tiny, items, rng, as_dict):
    items = carry(items)  # Nothing else holds its containers.
    for _ in range(rng.choice([0, 0, 1, 2])):
        inner = [*containers_in(items)][1:]
        items.insert(rng.randrange(8), rng.choice(inner or [0]))
        del inner
    value = [dict(enumerate(items)) if as_dict else items]
    del items
    if rng.random() < 0.3:
        value.insert(rng.randrange(2), rng.choice([*containers_in(value[0])]))
    arrived = carry(value)
    assert (picture(arrived), sharing(arrived)) == (picture(value), sharing(value))


@pytest.mark.parametrize("form", [list, lambda rows: dict(enumerate(rows))])
def test_rows_that_all_have_a_second_holder_arrive_shared(tiny, form):
    rows = form([[n] for n in range(12)])
    held = [rows[n] for n in range(12) if n != 5]
    arrived, fifth = carry([rows, rows[5]])
    assert fifth is arrived[5] and len(held) == 11


def test_a_row_that_an_object_gives_as_its_state_arrives_shared(tiny):
    rows = [[n] for n in range(12)]
    arrived, one = carry((rows, OneRow(rows)), allow=ALLOW)
    assert one.row is arrived[5]


def test_depth_is_bounded_at_both_ends(tiny):
    value = [[[[n]]] for n in range(12)]
    assert in_pieces(value) and check(value, max_depth=3)
    for ends in (Codec(max_depth=2), Codec()), (Codec(), Codec(max_depth=1)):
        with pytest.raises(CodecError, match="max_depth"):
            carry(value, *ends)


def test_encoding_leaves_nothing_for_the_collector():
    value = LONG["records"]()
    gc.collect(0)
    Codec().encode(value)
    assert gc.collect(0) == 0


def test_no_other_code_finds_the_collector_off():
    found = set()
    sys.setprofile(lambda *_: found.add(gc.isenabled()))  # It runs wherever another thread could.
    try:
        assert wire.parse_long(b"\x91\x90") == [[]]
    finally:
        sys.setprofile(None)
    assert found == {True}
    with pytest.raises(msgspec.DecodeError):
        wire.without_collections(wire.parse, b"\x91")
    assert gc.isenabled()


def decode(containers, tree, *blocks):
    last = wire.dump([containers, tree])
    return Codec().decode(IN_PIECES, [memoryview(bytearray(each)) for each in (*blocks, last)])


@pytest.mark.parametrize(
    ("containers", "tree", "block"),
    [
        ([[[0, [0, 1]], [0, [0, 1]]]], [0, wire.JOINED], b"\x90"),
        ([[[0, [0, 1, 0, 1]]]], [0, wire.JOINED], b"\x90"),
        ([[[0, [0, 1]]]], [[0, wire.JOINED], [0, wire.JOINED], wire.LIST], b"\x90"),
        ([[[0, [0, 1]]]], [0, wire.BYTES], b"\x90"),
        ([[[0, [0, 1, 2]]]], [0, wire.JOINED], b"\x90\x80"),
        ([[[0, [0, 1]]]], [0, wire.JOINED], b"\x01"),
        ([[[0, [0, 5]]]], [0, wire.JOINED], b"\xdd\x10\0\0\0"),
        ([[]], [0, wire.JOINED], b"\x90"),
    ],
)
def test_no_byte_is_used_twice_and_no_false_length_believed(containers, tree, block):
    assert decode([[[0, [0, 1]]]], [0, wire.JOINED], b"\x90") == []
    with pytest.raises(CodecError, match="damaged"):
        decode(containers, tree, block)


def changed(block, rng):
    at = rng.randrange(len(block))
    return block[:at] + rng.randbytes(1) + block[at + 1 :]


def test_damage_is_a_codec_error_or_another_value(tiny):
    rng, refused = random.Random(0), 0
    value = [[{"a": [n], "b": 1.5} for n in range(9)], dict.fromkeys(range(9)), set()]
    *blocks, last = map(bytes, land(Codec().encode(value)[1]))
    for _ in range(300):
        containers, tree = wire.parse(last)
        try:
            if rng.random() < 0.5:
                decode(containers, tree, *(changed(block, rng) for block in blocks))
            else:
                decode(mutate(containers, rng), tree, *blocks)
        except CodecError:
            refused += 1
    assert refused > 50


def test_a_list_that_is_let_go_a_little_later_is_freed_in_steps_too():
    held = [[1] * 100]
    steps = free_in_steps(box := [*held])
    next(steps), next(steps), held.clear(), next(steps)
    assert 0 < len(box[0]) < 100


def test_only_a_list_that_nobody_holds_is_emptied():
    kept = [1] * 100
    box = [[2] * 100, kept]
    assert len([*free_in_steps(box)]) > 1
    assert not box and kept == [1] * 100
