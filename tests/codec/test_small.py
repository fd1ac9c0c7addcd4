"""The format for small values gives what the general walk gives, or declines."""

import pickle
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from aiotensor import CodecError
from aiotensor._codec import Codec, EncodedItem, codec, dump_rows, elements_of_rows, wire
from aiotensor._codec.small import DECLINED, LEAST_DEPTH, PREFIX, peek_item, small_node

from .support import bits, carry, check, land, picture, sharing, tree_of
from .test_properties import damage, quick, scalars, tensors

values = st.recursive(
    scalars | tensors(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text("ab", max_size=2) | scalars, inner, max_size=3),
        inner.map(lambda item: [item, item]),
        st.tuples(scalars, scalars).map(lambda pair: [*[pair[0]] * 8, pair[1]]),
    ),
    max_leaves=5,
)
calls = st.tuples(st.lists(values, max_size=2).map(tuple), st.dictionaries(st.just("k"), values))


def outcome(value, depth):
    try:
        arrived = carry(value, Codec(max_depth=depth), Codec(max_depth=depth))
    except CodecError as error:
        return str(error)
    return picture(arrived), sharing(arrived)


@settings(quick, max_examples=200)
@given(values | calls, st.sampled_from([LEAST_DEPTH - 1, LEAST_DEPTH, 128]))
def test_it_gives_what_the_general_walk_gives(value, depth):
    short = outcome(value, depth)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec, "small_node", lambda *_: DECLINED)
        patch.setattr(codec, "call_node", lambda *_: DECLINED)
        assert short == outcome(value, depth)


def test_the_receivers_depth_holds():
    with pytest.raises(CodecError, match=r"receive.*max_depth"):
        carry([[[1]]], receiver=Codec(max_depth=1))


@pytest.mark.parametrize("size", [2, 1 << 16])
def test_a_function_mode_sees_nothing_of_encoding(size):
    class Refusing(TorchFunctionMode):
        def __torch_function__(self, func, *_):
            raise AssertionError(func)

    tensor = torch.ones(size)
    expected = Codec().encode_call((tensor,), {})[0]
    with Refusing():
        assert Codec().encode_call((tensor,), {})[0] == expected


@pytest.mark.parametrize("inference", [False, True])
def test_it_takes_the_usual_call(inference):
    with torch.inference_mode(inference):
        call = ([{"ids": torch.arange(5), "mask": torch.ones(2, 3)}], "text"), {"k": (1, None)}
    assert not Codec().encode_call(*call)[0].startswith(PREFIX)
    check(call, max_depth=LEAST_DEPTH)


def test_it_declines_a_tensor_that_is_more_than_its_bytes():
    numbers, marked, freed = torch.tensor([1 + 2j]), torch.ones(2), torch.ones(4)[2:]
    marked.note = "kept"
    freed.untyped_storage().resize_(0)
    lazy = numbers.conj(), numbers.conj().imag, torch._neg_view(torch.ones(3))
    others = torch.ones(2, requires_grad=True), torch.ones(2).to_sparse(), torch.ones(2).to("meta")
    for tensor in (*lazy, *others, marked, freed):
        assert small_node(tensor, [], []) is DECLINED


def test_a_view_with_a_quantized_dtype_is_refused():
    with pytest.raises(CodecError, match="qint8"):
        carry(torch.zeros(4, dtype=torch.int8).view(torch.qint8))


def test_what_is_mentioned_twice_arrives_shared():
    tensor, options = torch.ones(2), {}
    first, second = carry((tensor, tensor))
    assert first is second
    (first,), second = carry(((options,), options))
    assert first is second


@pytest.mark.parametrize("letter", ["a", "é", "🙂", "\ud800"], ids=ascii)
def test_a_long_string_is_a_part(letter):
    def call():
        return (letter * 50_000, torch.ones(20_000)), {"k": [letter * 60_000]}

    body, parts = Codec().encode_call(*call())  # Now only the parts hold the strings.
    assert (len(parts) == 3 and not body.startswith(PREFIX)) or letter == "\ud800"
    assert picture(Codec().decode(body, land(parts))) == picture(call())


def test_tensors_past_the_inline_budget_are_parts():
    halves = [torch.zeros(wire.INLINE_BUDGET // 2 + 1, dtype=torch.uint8) for _ in range(2)]
    for value in halves, (tuple(halves), {}), ((halves[0],), {"k": halves[1]}):
        assert len(Codec().encode(value)[1]) == 1


def test_large_and_device_tensors_are_parts_of_a_small_body(rig):
    host, other = torch.rand(200, 100), rig.tensor(torch.arange(6.0).view(2, 3))
    call = ({"a": other, "b": host},), {"k": other[1] * 2}
    body, parts = Codec().encode_call(*call)
    assert not body.startswith(PREFIX) and host.data_ptr() in [part.address for part in parts]
    (fields,), _ = check(call)
    assert fields["a"].device == other.device and fields["b"].is_cpu
    first, second = check((other, other))
    assert first is second and carry(other.T).stride() == other.T.stride()
    with pytest.raises(CodecError, match="a part is missing"):
        Codec().decode(body, land(parts)[:-1])
    with pytest.raises(CodecError, match="came with"):
        Codec().decode(body, land(parts)[::-1])


def test_a_preamble_goes_first():
    sender = Codec(trusted=True)
    sender.preamble = lambda: pickle.dumps(None)
    assert tree_of(sender.encode([1])[0])[-1] == wire.PREAMBLE
    assert carry([1], sender, Codec(trusted=True)) == [1]


# Between bodies and a batch's bytes


def item_of(*args, **kwargs):
    return Codec().decode_item(Codec().encode((args, kwargs))[0], (), "f")[0][0]


def test_an_item_is_left_encoded_only_if_it_is_all_of_the_call():
    value = {"ids": torch.arange(3), "mask": torch.ones(2, 2)}
    item = item_of(value)
    assert item.elements == [each.numpy().tobytes() for each in value.values()]
    assert picture(item.build()) == picture(value)
    tied, turned = dict.fromkeys("ab", value["ids"]), torch.ones(2, 3).T
    others = item_of(value, 1), item_of(value, k=1), item_of({"n": 1}), item_of([turned])
    for other in (*others, item_of(tied), item_of(turned)):
        assert type(other) is not EncodedItem


def test_items_with_one_signature_are_built_alike():
    """So a damaged item is never taken for a sound one."""
    rng, built, refused = random.Random(0), {}, 0
    for value in (
        torch.ones(2, 2),
        {"a": torch.ones(2, 2)},
        {"a": torch.ones(4).int(), "b": torch.ones(1)},
    ):
        body = Codec().encode(((value,), {}))[0]
        for _ in range(1000):
            damaged = rng.choice(damage(body, rng))
            if type(damaged) is bytes and (item := peek_item(damaged, Codec().decode, "f")):
                try:
                    made = item.build()
                except CodecError:
                    form, refused = None, refused + 1
                else:
                    fields = made if type(made) is dict else {None: made}
                    assert item.elements == [*map(bits, fields.values())]
                    form = [(key, each.dtype, each.shape) for key, each in fields.items()]
                assert built.setdefault(item.signature, form) == form
    assert refused > 20 and len(built) > 20


@pytest.mark.parametrize("shape", [(3,), (3, 5), (1, 2, 4)])
def test_rows_are_encoded_as_each_would_be(shape):
    batch = torch.rand(shape).bfloat16()
    assert dump_rows(batch, elements_of_rows(batch)) == [Codec().encode(row)[0] for row in batch]


def test_other_rows_are_left_to_be_cut():
    large = torch.empty(2, wire.INLINE_BUDGET + 1, dtype=torch.uint8)
    for batch in large, torch.ones(2, 3).T, torch.ones(2, 0), torch.ones(2).requires_grad_(), [1]:
        assert elements_of_rows(batch) is None
