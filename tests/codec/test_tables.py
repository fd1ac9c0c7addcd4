"""Long lists of records travel by column, and arrive as they would one by one."""

import threading
from dataclasses import dataclass, make_dataclass

import pytest
import torch

from aiotensor import CodecError
from aiotensor._codec import Codec, wire

from .support import carry, check
from .test_classes import Color, Counted, Key, Point, Request


@dataclass(slots=True)
class Slotted:
    first: object
    second: object


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object


ALLOW = [Request, Slotted, Frozen, Key]
KINDS = [Request, Point, Slotted, Frozen]


@pytest.mark.parametrize("make", KINDS)
def test_records_travel_as_a_table_and_stay_shared(make):
    shared = [1]
    rows = [make(shared if n % 2 else Color.RED, Key(str(n))) for n in range(20)]
    assert wire.parse(Codec().encode(rows)[0])[-1] == wire.TABLE
    table, row, again = check((rows, rows[3], shared), allow=ALLOW)
    assert table == rows and row is table[3] and again == shared
    assert len(set(carry({Key("a"), *(Key(str(n)) for n in range(9))}, allow=ALLOW))) == 10


def test_rows_that_differ_or_hold_each_other():
    rows = [Request(None, torch.tensor(n)) for n in range(10)]
    rows[5].points = rows[2]
    arrived = check(rows, allow=ALLOW)
    assert arrived[5].points is arrived[2]
    rows[5].points, rows[7].more = None, 1
    check(rows, allow=ALLOW)
    arrived = check(rows[:7] * 2, allow=ALLOW)
    assert arrived[0] is arrived[7]


def test_a_tower_of_tables_stays_small():
    rows = [Frozen(n, n) for n in range(8)]
    for _ in range(40):
        rows = [Frozen(row, row) for row in rows]
    assert len(Codec().encode(rows)[0]) < 10_000


@pytest.mark.parametrize(("bad", "verb"), [(threading.Lock(), "send"), (Counted(), "receive")])
def test_a_refusal_has_its_row_and_field(bad, verb):
    rows = [Request(None, bad if n == 6 else n) for n in range(10)]
    with pytest.raises(CodecError, match=rf"can't {verb}.* at value\[6\]\.extra"):
        carry(rows, allow=ALLOW)


@pytest.mark.parametrize("slots", [False, True])
def test_a_changed_class_takes_defaults_or_is_refused(slots):
    def version(*fields):
        return make_dataclass("Row", fields, slots=slots)

    old = version("a")
    rows = [old(n) for n in range(10)]
    new = version("a", ("b", int, 7))
    assert carry(rows, allow=[new]) == [new(n) for n in range(10)]
    with pytest.raises(CodecError, match="no field 'b'"):
        carry(rows, allow=[version("a", "b")])
