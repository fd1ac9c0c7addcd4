"""What pickle carries exactly arrives exactly between trusted peers, however it is wrapped.

Between other ends it arrives exactly or is refused. Allowing a class changes neither.
"""

import copyreg
import enum
import ipaddress
import json
import pickle
import ssl
import subprocess
import uuid
import weakref
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing._internal.two_tensor import TwoTensor

from aiotensor import CodecError
from aiotensor._codec import Codec

from .support import bits, carry, land
from .test_properties import quick

pytestmark = pytest.mark.filterwarnings("ignore")

FIELDS = ("errno", "filename", "filename2", "name", "value", "code", "lineno", "text", "start")


def portrait(value, seen=None):
    """Equal for two values only if their types, contents, attributes and sharing are."""
    seen = {} if seen is None else seen
    kind = type(value)
    if kind in (int, float, str, bytes, bool) or value is None or isinstance(value, type):
        return kind, repr(value)
    if isinstance(value, enum.Enum):
        return kind, value.name, value.value
    if isinstance(value, np.dtype):
        fields = [portrait(value[name]) for name in value.names or ()]
        return repr(value), value.type, value.metadata, value.isalignedstruct, fields
    if not isinstance(value, tuple | frozenset | np.generic | str | int | float | uuid.UUID):
        if id(value) in seen:
            return "again", seen[id(value)][0]
        seen[id(value)] = len(seen), value
    facts = []
    if isinstance(value, np.ma.MaskedArray):
        return kind, portrait([np.asarray(value), value.mask, value.fill_value])
    if isinstance(value, np.ndarray | np.generic):
        content = value.tolist() if value.dtype.hasobject else value.tobytes()
        facts = [value.dtype, value.shape, value.flags.fnc, content]
    elif isinstance(value, torch.Tensor) and kind is not TwoTensor:
        facts = [str(value.dtype), tuple(value.shape), value.requires_grad, bits(value)]
    elif isinstance(value, BaseException):
        facts = [value.args, str(value), *(getattr(value, name, None) for name in FIELDS)]
        facts.append(getattr(value, "exceptions", None))
    elif isinstance(value, dict):
        facts = [getattr(value, "default_factory", None), *dict.items(value)]
        facts.append(getattr(value, "__dict__", None) is value)
    elif isinstance(value, list | tuple | deque):
        facts = [getattr(value, "maxlen", None), *value]
    elif isinstance(value, set | frozenset):
        facts = sorted(map(repr, value))
    elif isinstance(value, str | int | float):
        facts = [repr(value)]
    facts += sorted(getattr(value, "__dict__", {}).items())
    facts += [getattr(value, slot, "unset") for slot in copyreg._slotnames(kind)]
    return kind, [portrait(fact, seen) for fact in facts]


def dressed(value, **attributes):
    for name, item in attributes.items():
        setattr(value, name, item)
    return value


def noted(error):
    error.add_note("a note")
    return error


class Keywords(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class Slotted(Exception):
    __slots__ = ("detail",)

    def __init__(self, detail):
        self.detail = detail


class Reduced(Exception):
    def __init__(self, first, second):
        super().__init__(first + second)
        self.parts = first, second

    def __reduce__(self):
        return Reduced, self.parts


class Both(KeyError, OSError):
    pass


class Batch(ExceptionGroup):
    def __new__(cls, errors, code):
        return dressed(super().__new__(cls, "batch", errors), code=code)


def holds_itself():
    error = ValueError("loop")
    return dressed(error, me=error)


def shares():
    tensor = torch.arange(50_000.0)
    return dressed(ValueError("bad", tensor), tensor=tensor, rows=[tensor])


ERRORS = {
    "long": lambda: ValueError("é" * 200_000),
    "many arguments": lambda: ValueError(*range(30_000)),
    "long name": lambda: dressed(ValueError(), **{"a" * 100: 1, "not a name": 2}),
    "tensor": shares,
    "array": lambda: dressed(KeyError(1), rows=np.arange(50_000)),
    "cycle": holds_itself,
    "keywords": lambda: noted(Keywords(7, reason="no")),
    "slots": lambda: Slotted([1]),
    "reduce": lambda: noted(Reduced("a", "b")),
    "two bases": lambda: Both("k"),
    "files": lambda: OSError(2, "gone", "a", None, "b"),
    "changed": lambda: dressed(OSError(2, "gone"), filename="later", args=(1,)),
    "blocking": lambda: BlockingIOError(11, "again", 5),
    "syntax": lambda: SyntaxError("bad", ("f.py", 1, 2, "a\tb")),
    "unicode": lambda: UnicodeEncodeError("ascii", "é" * 70_000, 0, 1, "no"),
    "attribute": lambda: AttributeError("no x", name="x"),
    "json": lambda: dressed(noted(json.JSONDecodeError("bad", "{" * 70_000, 3)), request=5),
    "process": lambda: subprocess.CalledProcessError(1, ["ls"], output=bytes(100_000)),
    "ssl": lambda: ssl.SSLError(1, "no"),
    "group": lambda: noted(ExceptionGroup("all", [noted(KeyError(n)) for n in range(200)])),
    "own group": lambda: Batch([Keywords(1, reason="a"), StopIteration(3)], 9),
}


class Unit(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


class SlottedTensor(torch.Tensor):
    __slots__ = ("unit",)


class StatefulTensor(torch.Tensor):
    def __getstate__(self):
        return self.unit * 2

    def __setstate__(self, state):
        self.unit = state // 2


class ReducedTensor(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return reduced_tensor, (self.as_subclass(torch.Tensor), self.unit)


def reduced_tensor(data, unit):
    return dressed(data.as_subclass(ReducedTensor), unit=unit)


class Tally(defaultdict):
    def __init__(self, name):
        super().__init__(int)
        self.name = name


class Doubling(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, 2 * value)


class AttrDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Meters(float):
    def __new__(cls, value, unit):
        return dressed(super().__new__(cls, value * 1000), unit=unit)


class Shifted(namedtuple("Shifted", "x")):
    def __new__(cls, x):
        return super().__new__(cls, x + 1)


@dataclass(unsafe_hash=True)
class Hashed:
    n: int


class Open(enum.IntEnum):
    KNOWN = 1

    @classmethod
    def _missing_(cls, value):
        return dressed(int.__new__(cls, value), _name_=None, _value_=value)

    def __reduce_ex__(self, protocol):
        return Open, (self.value,)


def twice(value):
    return [value, value]


def two_views():
    tensor = torch.ones(3)
    return [tensor, tensor.detach(), tensor]


def empty_keywords():
    shared = {}
    return (shared,), shared


ALIGNED = np.dtype([("a", "u1"), ("b", "f8")], align=True)
TAGGED = np.dtype("f4", metadata={"unit": "m"})

VALUES = {
    **ERRORS,
    "stop": lambda: StopIteration(3),
    "strings": lambda: np.array(["a", "é" * 40], np.dtypes.StringDType()),
    "metadata": lambda: [plain := np.ones(3, "f4"), plain.view(TAGGED), TAGGED],
    "metadata in a field": lambda: np.ones(2, [("a", TAGGED)]),
    "object metadata": lambda: np.array([1, "a"], np.dtype("O", metadata={"vlen": str})),
    "aligned": lambda: [np.zeros(2, ALIGNED), ALIGNED],
    "titles": lambda: np.ones(2, [(("title", "a"), "i4")]),
    "objects in fields": lambda: np.array([(1, "a")], [("n", "i4"), ("o", "O")]),
    "objects by column": lambda: np.array([[1, 2], [3, None]], order="F"),
    "longlong": lambda: [np.longlong(1), np.ones(2, "Q")],
    "masked": lambda: np.ma.array([1.0, 2.0], mask=[0, 1], fill_value=7),
    "matrix": lambda: np.matrix([[1, 2]]),
    "records": lambda: np.rec.array([(1, 2.0)], names="a,b"),
    "array subclass": lambda: dressed(np.ones(20_000).view(Unit), unit="m"),
    "tensor with slots": lambda: dressed(torch.ones(2).as_subclass(SlottedTensor), unit=3),
    "tensor with state": lambda: dressed(torch.ones(2).as_subclass(StatefulTensor), unit=3),
    "tensor with a recipe": lambda: reduced_tensor(torch.ones(2), 3),
    "wrapper": lambda: dressed(TwoTensor(torch.ones(2), torch.zeros(2)), unit="m"),
    "two views": two_views,
    "defaultdict": lambda: Tally("t"),
    "counter": lambda: dressed(Counter("aab"), source="s"),
    "ordered": lambda: dressed(OrderedDict(b=1, a=2), source="s"),
    "setitem": lambda: Doubling(a=1),
    "attribute dict": lambda: AttrDict(a=1),
    "float": lambda: Meters(2, "km"),
    "named tuple": lambda: Shifted(1),
    "hashed": lambda: twice(Hashed(1)),
    "unlisted member": lambda: Open(5),
    "uuid": lambda: uuid.UUID(int=1, is_safe=uuid.SafeUUID.safe),
    "fraction": lambda: Fraction(1, 3),
    "empty keywords": empty_keywords,
}
CLASSES = [
    *(Keywords, Slotted, Reduced, Both, Batch, json.JSONDecodeError, ssl.SSLError, TwoTensor),
    *(subprocess.CalledProcessError, SlottedTensor, StatefulTensor, ReducedTensor, Tally),
    *(Doubling, AttrDict, Meters, Shifted, Hashed, Open, Fraction, np.ndarray),
]
NEED_TRUST = {
    *("cycle", "metadata", "metadata in a field", "object metadata", "titles"),
    *("objects in fields", "array subclass", "unlisted member"),
}


@pytest.mark.parametrize("name", VALUES)
def test_trusted_peers_carry_it_exactly_with_pickle_or_without(name):
    value = VALUES[name]()
    for allow in ([], CLASSES):
        assert portrait(carry(value, trusted=True, allow=allow)) == portrait(value)
        assert portrait(carry([len, value], trusted=True, allow=allow)[1]) == portrait(value)


@pytest.mark.parametrize("name", VALUES)
def test_other_ends_carry_it_exactly_or_refuse(name):
    value = VALUES[name]()
    if name in NEED_TRUST:
        with pytest.raises(CodecError, match=r"can't send.*trusted=True"):
            carry(value, allow=CLASSES)
    else:
        assert portrait(carry(value, allow=CLASSES)) == portrait(value)


@pytest.mark.parametrize("name", ERRORS)
def test_a_raised_exception_arrives_exactly(name):
    for codec in [Codec(trusted=True)] + [Codec(CLASSES)] * (name not in NEED_TRUST):
        try:
            raise ERRORS[name]()
        except Exception as error:
            body, parts = codec.encode_raised(error)
            arrived = codec.decode_error(body, land(parts))
            assert portrait(arrived) == portrait(error)
        assert "raise ERRORS" in str(arrived.__cause__)


samples = st.sampled_from(sorted(VALUES.keys() - {"many arguments", "group"}))
mixtures = st.recursive(
    samples.map(lambda name: VALUES[name]()) | st.text(max_size=3) | st.integers(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        inner.map(twice),
        inner.map(lambda item: [*range(8), item]),
        inner.map(lambda item: deque([item], 2)),
        inner.map(lambda item: defaultdict(list, key=item)),
        inner.map(lambda item: dressed(Keywords(1, reason=""), item=item)),
        inner.map(lambda item: dressed(torch.ones(1), item=item)),
        inner.map(lambda item: [Hashed(item) for _ in range(8)]),
    ),
    max_leaves=4,
)


@settings(quick, max_examples=100)
@given(mixtures, st.booleans())
def test_mixtures_arrive_exactly(value, allowed):
    arrived = carry(value, trusted=True, allow=CLASSES * allowed)
    assert portrait(arrived) == portrait(value)


def test_foreign_dtypes_keep_their_elements_outside_the_pickle():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    for kind in (ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.int4):
        array = np.ones((300, 300), kind)
        value = [array.T, array[::2], kind(1), array.dtype, np.zeros(2, [("a", kind)])]
        assert portrait(carry(value, trusted=True)) == portrait(value)
        assert Codec(trusted=True).encode(array)[1][0].tensor.data_ptr() == array.ctypes.data
        assert portrait(carry(value)) == portrait(value)


def test_pandas():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None], "Int64"),
            "x": [0.5, np.nan],
            "s": ["a", None],
            "c": pd.Categorical(["u", "v"]),
            "t": pd.date_range("2020", periods=2, tz="UTC"),
        }
    )
    frame.attrs["source"] = "s"
    arrived = carry(frame, trusted=True, allow=[pd.DataFrame])
    pd.testing.assert_frame_equal(arrived, frame)
    assert arrived.attrs == frame.attrs


def test_a_mapped_array_and_a_packed_tensor_arrive_as_from_pickle(tmp_path):
    mapped = np.memmap(tmp_path / "m", "i4", "w+", shape=3)
    for trusted in (False, True):
        arrived, _ = carry([mapped, len if trusted else 0], trusted=trusted)
        assert portrait(arrived) == portrait(pickle.loads(pickle.dumps(mapped)))
    packed = torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.quint4x2)
    assert carry(packed, trusted=True).dequantize().tolist() == [1] * 4


# Classes whose recipe says more than their attributes do.


class Named:
    def __reduce__(self):
        return "NAMED"


class Single:
    def __new__(cls):
        return SINGLE


@dataclass
class Interned:
    name: str

    def __new__(cls, name):
        return INTERNED.setdefault(name, object.__new__(cls))

    def __getnewargs__(self):
        return (self.name,)


class LookedUp:
    def __init__(self, name):
        self.name = name


def look_up(name):
    return LOOKED_UP


class Flat:
    def __init__(self, buffer):
        self.buffer, self.head = buffer, buffer[:2]

    def __reduce__(self):
        return Flat, (self.buffer,)


class Outside:
    def __init__(self, secret):
        SECRETS[self] = secret

    def __reduce__(self):
        return Outside, (SECRETS[self],)


class Remembers:
    def __hash__(self):
        return vars(self).setdefault("hash", hash("salted"))

    def __reduce__(self):
        return Remembers, ()


NAMED, SINGLE, INTERNED, LOOKED_UP = Named(), object.__new__(Single), {}, LookedUp("a")
SECRETS = weakref.WeakKeyDictionary()
copyreg.pickle(LookedUp, lambda value: (look_up, (value.name,)))

RECIPES = [
    (NAMED, lambda arrived: arrived is NAMED),
    (SINGLE, lambda arrived: arrived is SINGLE),
    (Interned("a"), lambda arrived: arrived is Interned("a")),
    (LOOKED_UP, lambda arrived: arrived is LOOKED_UP),
    (Flat(torch.zeros(4)), lambda arrived: arrived.head.fill_(1)[0] == arrived.buffer[0]),
    (Flat(np.zeros(4)), lambda arrived: np.shares_memory(arrived.head, arrived.buffer)),
    ({Remembers()}.pop(), lambda arrived: not vars(arrived)),
    (Outside(3), lambda arrived: SECRETS.get(arrived) == 3),
]


@pytest.mark.parametrize(("value", "works"), RECIPES, ids=[type(v).__name__ for v, _ in RECIPES])
def test_a_recipe_that_matters_is_followed_or_refused(value, works):
    for allow in ([], [type(value)]):
        assert works(carry(value, trusted=True, allow=allow))
    with pytest.raises(CodecError, match=r"at value\[0\]: its class pickles.*trusted=True"):
        carry([value], allow=[type(value)])


def test_a_table_does_not_pass_over_a_recipe():
    rows = [Interned(str(n)) for n in range(9)]
    assert carry(rows, trusted=True)[3] is rows[3]
    with pytest.raises(CodecError, match="its class pickles"):
        carry(rows, allow=[Interned])


@dataclass
class Area:
    side: int

    def __post_init__(self):
        self.area = self.side**2

    def __reduce__(self):
        return Area, (self.side,)


def test_a_recipe_that_restates_the_attributes_needs_no_trust():
    network = ipaddress.ip_network("10.0.0.0/8")
    value = [dressed(Area(3), label="a"), network, network.broadcast_address, Fraction(2, 3)]
    assert carry(value, allow=[*map(type, value)]) == value


def test_a_recipes_function_is_not_run_to_check_it(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(CodecError, match="its class pickles"):
        carry(Touches(), allow=[Touches])
    assert not (tmp_path / "ran").exists()


class Link:
    def __init__(self, rest):
        self.rest = rest


def test_allowing_a_class_does_not_limit_its_depth():
    chain = None
    for _ in range(135):
        chain = Link(chain)
    assert type(carry(chain, trusted=True, allow=[Link]).rest) is Link


def test_a_tensordicts_edits_survive_a_second_trip():
    TensorDict = pytest.importorskip("tensordict").TensorDict
    loose = TensorDict({"reward": torch.zeros(2)}, [2])
    arrived = carry(loose.consolidate(), trusted=True, allow=[TensorDict])
    arrived["reward"].fill_(5)
    assert carry(arrived, trusted=True)["reward"].tolist() == [5, 5]
    assert carry(loose, allow=[TensorDict])["reward"].tolist() == [0, 0]


class Expression:
    """As in SymPy: its constructor's arguments are all that it pickles."""

    def __new__(cls, term):
        made = super().__new__(cls)
        made.term = term
        return made

    def __getnewargs__(self):
        return (self.term,)

    def __getstate__(self):
        return None


def test_a_state_that_leaves_out_the_constructors_arguments_is_refused():
    assert carry(Expression(1), trusted=True).term == 1
    with pytest.raises(CodecError, match=r"at\.register"):
        carry(Expression(1), allow=[Expression])
