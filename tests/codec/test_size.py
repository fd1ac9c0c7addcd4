"""A value past the limit is refused before memory is spent on it."""

import tracemalloc
from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pytest
import torch

from aiotensor import CodecError
from aiotensor._codec import Codec, wire

from .support import carry, check, size_of

MiB = 1 << 20
TEXT, DATA = "x" * MiB, bytes(MiB)
N = 300


@dataclass
class Row:
    text: str


class Label(str):
    pass


class Endless:
    def __reduce__(self):
        return list, (), None, (bytes(MiB) for _ in range(N))


def broadcasts(dtype=float):
    return [np.broadcast_to(np.array(n, dtype), 1 << 17) for n in range(N)]


LARGE = {
    "strings": lambda: [TEXT] * N,
    "bytes": lambda: [DATA] * N,
    "short bytes": lambda: [(bytes(4000),)] * 70_000,
    "keys": lambda: [{TEXT: n} for n in range(N)],
    "values": lambda: dict.fromkeys(range(N), TEXT),
    "rows": lambda: [(n, TEXT) for n in range(N)],
    "table": lambda: [Row(TEXT) for _ in range(N)],
    "mixed": lambda: [(), *[[TEXT, ()] for _ in range(N)]],
    "sets": lambda: [{TEXT} for _ in range(N)],
    "surrogates": lambda: ["\ud800" + TEXT] * N,
    "integers": lambda: [1 << 8 * MiB] * N,
    "objects": lambda: np.broadcast_to(np.array(TEXT, object), N),
    "broadcasts": broadcasts,
    "broadcasts in a pickle": lambda: [len, broadcasts()],
    "broadcasts with metadata": lambda: broadcasts(np.dtype(float, metadata={"a": 1})),
    "a broadcast of objects": lambda: np.broadcast_to(np.array(None), N * MiB),
    "a masked broadcast": lambda: np.ma.array(np.broadcast_to(0, N * MiB)),
    "conjugates": lambda: torch.ones(1, dtype=torch.cfloat).conj().expand(1 << 40),
    "a pickle": Endless,
}


def peak_while_refusing(codec, value):
    tracemalloc.start()
    try:
        with pytest.raises(CodecError, match=r"can't send a value of at least.*max_message_bytes"):
            codec.encode(value)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_refusing_takes_little_more_than_a_small_limit(make):
    assert peak_while_refusing(Codec(trusted=True, max_bytes=4 * MiB), make()) < 24 * MiB


@pytest.mark.parametrize("name", ["strings", "table", "surrogates", "integers", "broadcasts"])
def test_refusing_takes_far_less_than_a_large_limit(name):
    assert peak_while_refusing(Codec(max_bytes=256 * MiB), LARGE[name]()) < 80 * MiB


@pytest.mark.parametrize(
    "value", ["é" * 50_000, [1.5] * 50_000, [torch.ones(20_000), "x" * 999], np.ones(50_000)[::2]]
)
def test_the_limit_is_exact(value):
    needed = size_of(value)
    Codec(max_bytes=needed).encode(value)
    with pytest.raises(CodecError, match="limit"):
        Codec(max_bytes=needed - 3).encode(value)


def test_a_value_that_was_measured_and_fits_arrives(monkeypatch):
    monkeypatch.setattr(wire, "_MEASURED_FROM", 1 << 16)
    check({"a": ["🙂" * 100_000] * 9, "b": (DATA, 1.5)})


@pytest.mark.parametrize("value", [Label(TEXT), Decimal("1" * 10_000)], ids=type)
def test_long_text_that_is_copied_travels_once(value):
    assert size_of([value] * N) < 2 * size_of(value)
    assert carry([value] * 2, allow=[Label]) == [value] * 2


def test_a_long_body_keeps_no_spare_room():
    tracemalloc.start()
    try:
        _, parts = Codec().encode([1.5] * 10_000)
        assert tracemalloc.get_traced_memory()[0] < 3 * parts[0].nbytes
    finally:
        tracemalloc.stop()
