"""Random values arrive exactly, and random damage is a `CodecError`."""

import random
import tracemalloc
from collections import OrderedDict, deque
from contextlib import suppress

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aiotensor import CodecError
from aiotensor._codec import Codec, wire
from aiotensor._codec.small import PREFIX, marked

from .support import check, land
from .test_classes import Access, Color, Counted, Key, Point, Request
from .test_plain import VALUES
from .test_tensors import ARRAYS

pytestmark = pytest.mark.filterwarnings("ignore")

ALLOW = [Request, Key, Access, Counted]
quick = settings(derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.complex128]))
    shape = draw(st.lists(st.sampled_from([0, 1, 2, 3, 40]), max_size=3))
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0)).mul(200).to(dtype)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor[::2] if shape and draw(st.booleans()) else tensor


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text("aé🙂\0\ud800", max_size=4),
    st.binary(max_size=4),
)
keys = scalars | st.tuples(scalars) | st.builds(Key, st.just("k")) | st.just(Color.RED)
values = st.recursive(
    keys | st.floats() | tensors() | arrays.arrays(arrays.scalar_dtypes(), (2,)) | st.sets(keys),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(lambda items: [*range(8), *items, *items]),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(deque),
        st.dictionaries(keys, inner, max_size=3),
        st.dictionaries(keys, inner, max_size=3).map(OrderedDict),
        st.lists(inner, max_size=2).map(lambda items: [(*range(40), *items)] * 2),
        st.builds(Request, inner, inner),
        inner.map(lambda item: [Request(n, item if n < 2 else n) for n in range(8)]),
        inner.map(lambda item: [Point(n, item if n < 2 else n) for n in range(8)]),
        st.builds(Point, inner, inner),
    ),
    max_leaves=12,
)


@settings(quick, max_examples=200)
@given(values, st.booleans())
def test_random_values_arrive_exactly(value, trusted):
    check(value, allow=ALLOW, trusted=trusted)


def samples():
    dense = torch.arange(12.0).view(3, 4)
    yield from (value for value in VALUES + ARRAYS if len(Codec().encode(value)[0]) > 3)
    yield from (dense.T, torch.ones(200, 100), torch.nn.Parameter(dense) * 2, dense.to("meta"))
    yield from (dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((1, 2)))
    yield torch.quantize_per_channel(dense, torch.ones(3), torch.zeros(3).long(), 0, torch.qint8)
    yield torch.nested.nested_tensor([dense, dense[:1]], layout=torch.jagged)
    yield [Request([Point(1, Color.RED)], Key("k")), Access.READ, Counted(), OSError(2, "x", "y")]
    yield from ([make(n, Key("k")) for n in range(8)] for make in (Request, Point))
    yield [{"a": (n,), "b": {"c": dense[0] * n}} for n in range(8)]
    yield [tuple(range(40))] * 2
    yield from (tuple(range(64)), {(n,): (n,) * (n % 3) for n in range(64)}, [Color.RED, None] * 4)
    yield from ([*np.arange(8)], [complex(n) for n in range(8)])
    yield ({"a": dense, 1: dense[1].bfloat16()}, [*range(9)]), {"k": (b"b", [dense.sum()])}
    yield [[{"a": n} for n in range(9)], [(n, n) for n in range(9)], dense, dense]


JUNK = [None, -1, 0, 1, 7, 2**31, 2**62, 1.5, "", "O", "int64", b"", b"abcd", [], {}, [0, wire.REF]]


def mutate(tree, rng):
    """The tree with one node replaced, dropped or doubled."""
    if isinstance(tree, bytes) and tree and rng.random() < 0.7:
        at = rng.randrange(len(tree))
        return tree[:at] + rng.randbytes(1) + tree[at + 1 :]
    if isinstance(tree, dict) and tree and rng.random() < 0.8:
        key = rng.choice([*tree])
        return tree | {key: mutate(tree[key], rng)}
    if not isinstance(tree, list) or not tree or rng.random() < 0.1:
        return rng.choice([*JUNK, rng.randrange(wire.RECORDS + 1)])
    at = rng.randrange(len(tree))
    middle = rng.choices([[mutate(tree[at], rng)], [], [tree[at]] * 2], [8, 1, 1])[0]
    return tree[:at] + middle + tree[at + 1 :]


def damage(body, rng):
    """The body with one byte changed, and with one node changed."""
    prefix = PREFIX if body.startswith(PREFIX) else b""
    tree = wire.parse(body.removeprefix(prefix))
    return mutate(body, rng), prefix + wire.dump(mutate(tree, rng))


def use(value):
    """Touch all the memory that a tensor claims to have."""
    if isinstance(value, torch.Tensor) and not value.is_meta:
        with suppress(RuntimeError, TypeError):
            if value.is_nested:
                [row.clone() for row in value.unbind()]
            elif value.numel() < 10**6:
                value.to_dense().clone()


def test_damage_is_a_codec_error_or_another_value(rounds=100, seed=0):
    rng = random.Random(seed)
    codec = Codec(ALLOW)
    refused = tried = 0
    for value in samples():
        body, parts = codec.encode(value)
        buffers = land(parts)
        for cut in rng.sample(range(len(body)), min(len(body), 10)):
            with pytest.raises(CodecError):
                codec.decode(body[:cut], buffers)
        for _ in range(rounds):
            for damaged in damage(body, rng):
                if isinstance(damaged, bytes):
                    tried += 1
                    try:
                        use(codec.decode(damaged, buffers))
                    except CodecError:
                        refused += 1
    assert tried > refused > tried / 4


@settings(quick, max_examples=200)
@given(st.binary(max_size=30))
def test_noise_raises_nothing_else(noise):
    with suppress(CodecError):
        Codec().decode(noise, [])
    assert isinstance(Codec().decode_error(noise), Exception)


def tensor_node(tensor):
    return [str(tensor.dtype)[6:], list(tensor.shape), tensor.numpy().tobytes(), None, wire.TENSOR]


def layout_node(kind, facts, *pieces):
    return [kind, facts, [tensor_node(torch.tensor(piece)) for piece in pieces], wire.LAYOUT]


ONE_PART = ["uint8", [8], 0, None, wire.TENSOR]
BAD = {
    "huge tensor": ["float32", [2**20, 2**10], b"1234", None, wire.TENSOR],
    "negative sizes": ["uint8", [-2, -2], b"1234", None, wire.TENSOR],
    "huge array": [1, "<f8", [2**27], b"", wire.ARRAY],
    "array of pointers": [1, "|O", [1], b"12345678", wire.ARRAY],
    "huge object array": [[2**27], [], wire.OBJECT_ARRAY],
    "huge bytes": [2**30, wire.BYTEARRAY],
    "huge integer": [2**30, wire.BIG_INT],
    "huge list": PREFIX + b"\xdd\x10\0\0\0",
    "huge map": PREFIX + b"\xdf\x10\0\0\0",
    "nested huge lists": PREFIX + b"\xdc\xff\xff" * 500 + bytes(60_000),
    "deep lists": PREFIX + b"\x91" * 60_000 + b"\0",
    "extension": msgspec.msgpack.Ext(1, b""),
    "part used twice": [ONE_PART, ONE_PART, wire.LIST],
    "reference to itself": [[0, wire.REF], wire.LIST],
    "copy of a reference": [
        [1, wire.LIST],
        ["collections.deque", True, None, [0, wire.REF], {}, wire.OBJECT],
        wire.LIST,
    ],
    "reference in a key": [
        [[1, wire.TUPLE], wire.NUMBERED],
        [[0, wire.REF], wire.SET],
        wire.LIST,
    ],
    "colliding keys": [
        *([(n * (2**61 - 1)).to_bytes(10, "little"), wire.BIG_INT] for n in range(2000)),
        wire.SET,
    ],
    "index out of range": layout_node("sparse_coo", [[2], False], [[5]], [1.0]),
    "row out of range": layout_node("sparse_csr", [1, 1], [0, 9], [0], [1.0]),
    "offset out of range": layout_node("jagged", 1, [1.0], [0, 9]),
    "huge small tensor": wire.dump([0, "float32", b"1234", [2**20, 2**10]]),
    "negative small sizes": wire.dump([0, "uint8", b"1234", [-2, -2]]),
    "part of an element": wire.dump([0, "float32", b"12345"]),
    "huge small list": b"\x92\x02\xdd\x10\0\0\0",
    "huge small numbers": b"\x92\x03\xdd\x10\0\0\0",
    "huge small shape": b"\x94\x00\xa4int8\xc4\x01x\xdd\x10\0\0\0",
    "huge small data": b"\x93\x00\xa4int8\xc6\x10\0\0\0",
    "deep small lists": b"\x92\x02\x91" * 20_000 + b"\0",
    "http": b"GET / HTTP/1.1\r\n\r\n",
}


@pytest.mark.parametrize("body", BAD.values(), ids=BAD)
def test_a_false_claim_is_refused_before_anything_large_is_allocated(body):
    body = body if isinstance(body, bytes) else marked(body)
    tracemalloc.start()
    try:
        with pytest.raises(CodecError):
            Codec().decode(body, [memoryview(np.zeros(8, np.uint8))])
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()
