"""Other libraries' values arrive alike with trust and without, and no damage gets past a check."""

import random
import re
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar
from unittest import mock

import numpy as np
import pydantic
import pytest
import torch

from aiotensor import CodecError, RemoteError
from aiotensor._codec import Codec, wire
from aiotensor._codec.core import name_of
from aiotensor._codec.small import DECLINED, marked

from .libraries import LIBRARIES, Message, Role, Tag, TensorDict, invalid
from .support import carry, land, tree_of
from .test_properties import mutate

pd = pytest.importorskip("pandas")
Image = pytest.importorskip("PIL.Image")

pytestmark = pytest.mark.filterwarnings("ignore")
each_library = pytest.mark.parametrize("library", LIBRARIES)


def annotated(hint, **options):
    def handler(value): ...

    handler.__annotations__["value"] = hint
    codec = Codec(**options)
    codec.allow_signature(handler)
    return codec


@each_library
def test_an_annotation_is_enough_and_changes_nothing(library):
    for hint, value, show in LIBRARIES[library]():
        arrivals = [
            carry([value, value], Codec(), annotated(hint)),
            carry([value, value], trusted=True),
            carry([value, value], annotated(hint, trusted=True), Codec(trusted=True)),
            carry([value, value, len], trusted=True),
        ]
        for first, second, *_ in arrivals:
            assert first is second and type(first) is type(value)
            assert show(first) == show(value)


@each_library
def test_without_an_annotation_the_error_says_what_to_annotate(library):
    for hint, value, _ in LIBRARIES[library]():
        if hint is not int:
            with pytest.raises(CodecError, match=r"at value.*allow=\[.*annotations"):
                carry(value)


def edit(tree, rng):
    """`mutate`, with the fields of tuples as likely to be reached as those of nodes."""
    if isinstance(tree, dict) and tree and rng.random() < 0.9:
        key = rng.choice(list(tree))
        return tree | {key: edit(tree[key], rng)}
    inner = (
        [n for n, item in enumerate(tree) if isinstance(item, list | dict | bytes)]
        if isinstance(tree, list)
        else []
    )
    if inner and rng.random() < 0.8:
        at = rng.choice(inner)
        return [*tree[:at], edit(tree[at], rng), *tree[at + 1 :]]
    return rng.choice(HUGE) if rng.random() < 0.1 else mutate(tree, rng)


HUGE_RANGE = ["builtins.range", [0, 1 << 40, 1, wire.TUPLE], wire.REGISTERED]
HUGE = [
    HUGE_RANGE,
    [name_of(pd.RangeIndex), False, True, [HUGE_RANGE, None, wire.TUPLE], wire.ADAPTED],
    [1, False, "<f8", [0, 1 << 40], b"", wire.ARRAY],
    [1, False, "|V0", [1 << 40], b"", wire.ARRAY],
    1 << 40,
]


@each_library
def test_damage_is_a_codec_error_or_another_value(library, rounds=25, seed=0):
    """A lack of memory is `Overloaded`, which fails this, as does a crash in using the value."""
    rng = random.Random(seed)
    refused = 0
    for hint, value, _ in LIBRARIES[library]():
        codec = annotated(hint)
        body, parts = codec.encode(value)
        for _ in range(rounds):
            damaged = marked(edit(tree_of(body), rng))
            try:
                arrived = codec.decode(damaged, land(parts))
            except CodecError:
                refused += 1
                continue
            if library in ("sparse", "arrow"):
                with suppress(Exception):
                    arrived.tocoo().sum() if library == "sparse" else str(arrived)
    assert refused > rounds


def adapted(cls, *fields):
    return [name_of(cls), False, cls is not pd.Timestamp, [*fields, wire.TUPLE], wire.ADAPTED]


def node(value):
    with mock.patch("aiotensor._codec.codec.small_node", return_value=DECLINED):
        return tree_of(Codec().encode(value)[0])


def image(width, height, pixels):
    return adapted(Image.Image, {}, "RGB", width, height, b"", False, pixels, [wire.LIST])


def nested_twice(levels):
    """Locking it would reach the innermost one 2**levels times."""
    size, names = node(torch.Size()), [wire.LIST]
    tree = adapted(TensorDict, {}, size, names, None, False, False)
    for level in range(levels):
        entries = {"a": tree, "b": [3 * level + 2, wire.REF]}
        tree = adapted(TensorDict, entries, size, names, None, level == levels - 1, False)
    return tree


PIXELS = [bytes(30_000), wire.BYTES]
CLAIMS = {
    "huge image": (image(20_000, 20_000, b"abc"), "times the bytes"),
    "tall image": (image(0, 1 << 30, b""), "times the bytes"),
    "one image many times": (
        [PIXELS, *[image(100, 100, [0, wire.REF])] * 200, wire.LIST],
        "times the bytes",
    ),
    "image as attributes": (
        [
            name_of(Image.Image),
            True,
            None,
            None,
            [node([{}, "L", (1 << 15,) * 2, None, b""])],
            wire.OBJECT,
        ],
        "came as attributes",
    ),
    "stretched series": (
        adapted(pd.Series, HUGE[1], node(np.ones(1)), None, {}, True),
        "Length mismatch",
    ),
    "a range as a state": (
        [name_of(Tag), False, None, None, [HUGE_RANGE], wire.OBJECT],
        "the limit",
    ),
    "huge categories": (
        adapted(pd.Categorical, node(np.ones(1, "i1")), HUGE[1], False),
        "would pass the limit",
    ),
    "unfolding TensorDict": (nested_twice(30), "times the bytes"),
    "a file as a zone": (
        adapted(pd.Timestamp, node(np.datetime64(0, "s")), "dateutil//dev/zero"),
        "building it",
    ),
    "a dtype that is none": ([["numpy.object_"], wire.NUMPY_DTYPE], "no dtype of another"),
    "a dtype that is not imported": (
        [["absent.bfloat16"], wire.NUMPY_DTYPE],
        "import 'absent' there",
    ),
}


@pytest.mark.parametrize(("tree", "why"), CLAIMS.values(), ids=CLAIMS)
def test_a_false_claim_is_refused_before_anything_large_is_allocated(tree, why):
    codec = Codec([Image.Image, pd.DataFrame, TensorDict, Tag])
    body = marked(tree)
    tracemalloc.start()
    try:
        with pytest.raises(CodecError, match=why):
            codec.decode(body, [])
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_sparse_indices_are_checked():
    sparse = pytest.importorskip("scipy.sparse")
    for field, values in ("indices", [0, 99]), ("indptr", [0, 99, 0]):
        matrix = sparse.csr_array(np.eye(2))
        getattr(matrix, field)[:] = values
        with pytest.raises(CodecError, match="building it raised"):
            carry(matrix, allow=[sparse.csr_array])


def test_null_rows_are_charged_for_their_width():
    pl = pytest.importorskip("polars")
    tree = node(pl.Series([None] * 100, dtype=pl.Array(pl.Int64, 2)))
    tree[3][2] = [1 << 20, wire.LIST]
    with pytest.raises(CodecError, match="times the bytes"):
        Codec([pl.Series]).decode(marked(tree), [])


def test_what_holds_code_or_a_file_needs_trust(tmp_path):
    mapped = TensorDict({"a": torch.ones(1)}).memmap(tmp_path)
    with pytest.raises(CodecError, match="stands for a file"):
        carry(mapped, allow=[TensorDict, type(mapped["a"])])
    pl = pytest.importorskip("polars")
    lazy = pl.LazyFrame({"a": [1]})
    with pytest.raises(CodecError, match="may hold code"):
        carry(lazy, allow=[pl.LazyFrame])
    forged = [name_of(pl.LazyFrame), True, None, None, [lazy.__getstate__()], wire.OBJECT]
    with pytest.raises(CodecError, match="came as attributes"):
        Codec([pl.LazyFrame]).decode(marked(forged), [])


def test_a_tensordict_that_is_mapped_with_no_file_arrives_as_a_copy_with_trust():
    sent = TensorDict({"a": torch.arange(3)}, [3]).memmap_()[1:]
    arrived = carry(sent, trusted=True)
    assert type(arrived["a"]) is type(sent["a"]) and arrived["a"].tolist() == [1, 2]
    arrived["a"].zero_()
    assert sent["a"].tolist() == [1, 2]
    with pytest.raises(CodecError, match=r"clone.*trusted=True"):
        carry(sent, allow=[TensorDict])


@pytest.mark.parametrize("options", [{"trusted": True}, {"allow": [pd.DataFrame]}])
def test_frames_that_share_memory_until_written_arrive_apart(options):
    frame = pd.DataFrame({"x": [1.0, 2.0], "n": pd.array([1, 2], "Int64")})
    first, second = carry([frame, frame.reset_index(drop=True)], **options)
    first.iloc[0] = 9
    assert second.iloc[0].tolist() == [1, 1]


def test_an_arrow_slice_leaves_the_rest_behind():
    pa = pytest.importorskip("pyarrow")
    body, parts = Codec().encode(pa.array([["public"], ["secret"]])[:1])
    assert b"public" in body and b"secret" not in body and not parts


def test_a_consolidated_tensordict_arrives_as_from_pickle():
    sent = TensorDict({"reward": torch.zeros(2)}, [2]).consolidate()
    arrived = carry(sent, allow=[TensorDict])
    assert arrived.is_locked == carry(sent, trusted=True).is_locked
    arrived["reward"].fill_(5)
    for options in {"trusted": True}, {"allow": [TensorDict]}:
        assert carry(arrived, **options)["reward"].tolist() == [5, 5]


def test_a_tensordict_follows_its_tensors_to_the_receivers_device():
    sent = TensorDict({"a": torch.ones(2), "n": {"b": torch.ones(2)}}, [2], "cpu")
    tree = marked(node(sent)).replace(b"\xa3cpu", b"\xa6cuda:7")
    assert Codec([TensorDict]).decode(tree, []).device == torch.device("cpu")


def test_a_validation_error_is_raised_as_itself():
    def relay(error, codec):
        body, parts = codec.encode_raised(error)
        return codec.decode_error(body, land(parts))

    error = invalid(role="nobody")
    assert relay(error, Codec([Message])).errors() == error.errors()
    assert "allow=[ValidationError]" in relay(error, Codec()).__notes__[0]
    hostile = pydantic.ValidationError.from_exception_data("\x1b[2J", [])
    assert type(relay(hostile, Codec([Message]))) is RemoteError


def test_a_family_and_a_field_allow_no_more_than_they_must():
    @dataclass
    class Request:
        table: ClassVar[dict[str, Role]]
        frame: pd.DataFrame

    assert set(Codec([Request]).allowed.values()) == {Request, pd.DataFrame}
    for value in Image.Exif(), pd.core.flags.Flags, Role.USER, re.compile("a"):
        with pytest.raises(CodecError):
            carry(value, allow=[Request, Image.Image])


def test_no_library_is_imported_and_a_plugin_is_found():
    body, _ = Codec().encode(LIBRARIES["images"]()[1][1])
    script = f"""
import sys, aiotensor._codec as codec
from PIL import Image
assert codec.Codec([Image.Image]).decode({body!r}, []).format == "PNG"
try:
    codec.Codec([Image.Image]).decode({Codec().encode(pd.Series([1]))[0]!r}, [])
except Exception as error:
    assert "allow=[Series]" in str(error)
print({{"pandas", "pydantic", "scipy", "tensordict", "transformers"}} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr
