"""Long lists of records travel by column, and arrive as they would one by one."""

import enum
import threading
from dataclasses import dataclass, make_dataclass

import pytest
import torch

from aiotensor import CodecError
from aiotensor._codec import Codec, wire
from aiotensor._codec.small import marked

from .support import carry, check, tree_of
from .test_classes import Color, Counted, Key, Point, Request


@dataclass(slots=True)
class Slotted:
    first: object
    second: object


@dataclass(frozen=True)
class Frozen:
    first: object
    second: object


class Word(enum.StrEnum):
    A = "a"


ALLOW = [Request, Slotted, Frozen, Key]
KINDS = [Request, Point, Slotted, Frozen, lambda first, second: {"a": first, "b": second}]


@pytest.mark.parametrize("make", KINDS)
def test_records_travel_as_a_table_and_stay_shared(make):
    shared = [1]
    rows = [make(shared if n % 2 else Color.RED, Key(str(n))) for n in range(20)]
    assert tree_of(Codec().encode(rows)[0])[-1] == wire.TABLE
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


def test_dicts_that_differ_or_are_shared():
    def rows():
        return [{"a": (n,), "b": n} for n in range(10)]

    for last in {"b": 1, "a": ()}, {"a": ()}, {Word.A: (), "b": 1}, {"a": (), "\ud800": 1}, {}:
        check([*rows(), last], allow=[Word])
    check([*rows(), {"a": ()}, {"b": 1, "a": 2, "c": 3}])
    value = rows()
    value[5]["b"] = value[2]
    arrived = check(value)
    assert arrived[5]["b"] is arrived[2]
    value, inner = rows(), {"a": 1, "b": 2}
    first, second = check(([*range(8), inner], [*value, inner]))
    assert first[-1] is second[-1]
    with pytest.raises(CodecError, match=r"receive.* at value\[10\]\['b'\]"):
        carry([*value, {"a": (), "b": Counted()}])


def test_rows_that_hold_each_other_leave_the_other_shortcuts_on():
    rows = [{"parent": None}]
    rows += [{"parent": rows[0]} for _ in range(8)]
    value = rows, [1.5] * 100
    assert tree_of(Codec().encode(value)[0])[1][-1] == wire.PLAIN
    arrived, _ = check(value)
    assert arrived[8]["parent"] is arrived[0]


def test_a_fields_descriptor_does_not_run():
    cls = make_dataclass("Row", ["a"])
    rows = [cls(n) for n in range(10)]
    cls.a = property(lambda self: "read", lambda self, value: 1 / 0)
    assert [*map(vars, carry(rows, allow=[cls]))] == [{"a": n} for n in range(10)]


def test_a_tower_of_tables_stays_small():
    rows = [Frozen(n, n) for n in range(8)]
    for _ in range(40):
        rows = [Frozen(row, row) for row in rows]
    assert len(Codec().encode(rows)[0]) < 10_000


def test_a_tower_of_tables_takes_bytes_for_each_row():
    rows = [(0,)] * 1000
    for _ in range(20):
        rows = [{"a": row} for row in rows]
    body, _ = Codec().encode(rows)
    assert len(body) > 20 * 1000 and carry(rows) == rows
    tree = tree_of(body)
    tree[-2] = b""
    with pytest.raises(CodecError, match="not as long"):
        Codec().decode(marked(tree), [])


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
