"""The shortcuts for long containers give what the walk item by item gives."""

import dataclasses
import datetime as dt
import enum
from collections import OrderedDict
from decimal import Decimal

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor import CodecError
from aiotensor._codec import Codec, containers, wire
from aiotensor._codec.core import Writer
from aiotensor._codec.small import marked
from aiotensor._internals import scalars

from .support import carry, check, picture, sharing
from .test_classes import Access, Color, Key, Point
from .test_pieces import IMPOSTORS, tiny  # noqa: F401
from .test_properties import quick

N = 90
ALLOW = [Access, Color, Key, Point]
KINDS = {
    "floats": lambda n: n / 3,
    "strings": str,
    "pairs": lambda n: (n, str(n)),
    "ragged": lambda n: (n,) * (n % 4),
    "members": lambda n: [Color.RED, None, Access.READ][n % 3],
    "float32": np.float32,
    "longlong": np.longlong,
    "dates": lambda n: dt.datetime(2020, 1, 1, fold=n % 2) + dt.timedelta(n),
    "complex": lambda n: complex(n, -0.0),
    "records": lambda n: {"a": n, "b": [n]},
    "tuples of lists": lambda n: (n, [n]),
    "points": lambda n: Point(n, [n]),
}
HASHED = [*KINDS][:-3]
ODD = [
    *(None, (), (1,) * 33, ((1,),), Point(1, 2), Color.RED, np.float64(1), np.int64(1), 2**64),
    *(dt.date.min, dt.datetime(2020, 1, 1, tzinfo=dt.UTC), Key("k"), ("\ud800",), (Decimal(1),)),
]


def by_name(items):
    return {str(n): item for n, item in enumerate(items)}


def as_array(items):
    return np.fromiter(items, object, len(items))


FORMS = [list, tuple, by_name, lambda items: OrderedDict(enumerate(items)), as_array]
KEYED = [set, frozenset, dict.fromkeys, lambda items: {tuple(items): 1}]


def forms_of(kind):
    return FORMS + KEYED if kind in HASHED else FORMS


@pytest.mark.parametrize("kind", KINDS)
def test_no_item_is_packed_by_itself(kind, monkeypatch):
    calls, pack = [], Writer.pack
    monkeypatch.setattr(Writer, "pack", lambda *args: calls.append(1) or pack(*args))
    for form in forms_of(kind):
        calls.clear()
        check(form([*map(KINDS[kind], range(N))]), allow=ALLOW)
        assert len(calls) < N // 2


@settings(quick, max_examples=150)
@given(st.data(), st.sampled_from([*KINDS]), st.sampled_from([3, 4, 5, 128]))
def test_a_shortcut_changes_nothing(tiny, monkeypatch, data, kind, depth):  # noqa: F811
    items = [*map(KINDS[kind], range(N))]
    places = st.integers(0, N - 1)
    for at, odd in data.draw(st.lists(st.tuples(places, st.sampled_from(ODD)), max_size=1)):
        items[at] = odd
    for at, again in data.draw(st.lists(st.tuples(places, places), max_size=1)):
        items[at] = items[again]
    value = [data.draw(st.sampled_from(forms_of(kind)))(items)]
    for again in data.draw(st.lists(st.sampled_from([value[0], items[5]]), max_size=1)):
        value.insert(data.draw(st.integers(0, 1)), again)
    del items

    def outcome():
        try:
            arrived = carry([value, [], set()], allow=ALLOW, max_depth=depth)
        except CodecError as error:
            return "max_depth" in str(error)
        return picture(arrived), sharing(arrived)

    with monkeypatch.context() as patch:
        patch.setattr(containers, "pack_bulk", lambda *_: None)
        patch.setattr(containers, "pack_plain", lambda *_: None)
        expected = outcome()
    assert outcome() == expected


@dataclasses.dataclass(eq=False)
class Holder:
    rows: tuple


def test_a_tuple_in_a_key_shares_what_it_holds(tiny):  # noqa: F811
    rows = tuple([n] for n in range(N))
    keyed, again = carry([{Holder(rows)}, rows], allow=[Holder])
    assert keyed.pop().rows[5] is again[5]


class Other(enum.Enum):
    ONE = 1


@pytest.mark.parametrize(("form", "place"), [(list, "[9]"), (tuple, "[9]"), (by_name, "['9']")])
def test_a_refusal_has_its_place(form, place):
    for usual, odd in (Color.RED, Other.ONE), (Point(1, 2), Point(1, len)):
        items = [odd if n == 9 else usual for n in range(N)]
        with pytest.raises(CodecError) as caught:
            carry(form(items), allow=ALLOW)
        assert f"value{place}" in str(caught.value)


PLAIN = [[1, 2], wire.PLAIN]
FALSE = {
    "rows too long": [b"\2\2", PLAIN, wire.ROWS],
    "rows too short": [b"\0\1", PLAIN, wire.ROWS],
    "rows of nodes": [b"\1", [1, wire.LIST], wire.ROWS],
    "members that are none": [[[1, wire.TUPLE]], b"\0\0", wire.MEMBERS],
    "a splice of a reference": [PLAIN, [[[0, wire.REF], wire.SPLICED], wire.TUPLE], wire.LIST],
    "a splice of a list": [[[1, wire.LIST], wire.SPLICED], wire.LIST],
    "records of another type": ["builtins.range", [b"\2", PLAIN, wire.ROWS], wire.RECORDS],
    "records of nodes": ["builtins.complex", [["1", wire.TUPLE], wire.LIST], wire.RECORDS],
    "numbers in rows": [[1, False, "|u1", [9, 0], b"", wire.ARRAY], wire.NUMPY_SCALARS],
}


@pytest.mark.parametrize("tree", FALSE.values(), ids=FALSE)
def test_a_false_node_is_damage(tree):
    assert Codec().decode(marked([b"\1\1", PLAIN, wire.ROWS]), []) == [(1,), (2,)]
    with pytest.raises(CodecError, match="damaged"):
        Codec().decode(marked(tree), [])


def test_only_exact_scalars_pass_for_them():
    for odd in IMPOSTORS:
        exact = type(odd) in (type(None), bool, int, float, str, bytes)
        assert scalars.are_scalars([1.5, "a", odd, None]) == exact, odd


def test_a_msgspec_that_keeps_other_objects_changes_no_value(monkeypatch):
    monkeypatch.setattr(msgspec, "to_builtins", lambda items, **options: [*items])
    monkeypatch.setattr(scalars, "_KEEPS_ONLY_SCALARS", scalars._keeps_only_scalars())
    check([0.5] * 9000 + [(1, 2)])
