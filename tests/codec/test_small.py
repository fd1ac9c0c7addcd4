"""The shortcut for small values gives what the general walk gives, or declines."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor import CodecError
from aiotensor._codec import Codec, codec, wire
from aiotensor._codec.small import LEAST_DEPTH, dump_small

from .support import carry, check
from .test_properties import quick, scalars, tensors

values = st.recursive(
    scalars | tensors(),
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(st.text("ab", max_size=2), inner, max_size=3),
        inner.map(lambda item: [item, item]),
    ),
    max_leaves=5,
)
calls = st.tuples(st.lists(values, max_size=2).map(tuple), st.dictionaries(st.just("k"), values))


def outcome(value, depth):
    try:
        body, parts = Codec(max_depth=depth).encode(value)
    except CodecError as error:
        return str(error)
    return body, len(parts)


@settings(quick, max_examples=200)
@given(values | calls, st.sampled_from([LEAST_DEPTH - 1, LEAST_DEPTH, 128]))
def test_it_writes_what_the_general_walk_writes(value, depth):
    short = outcome(value, depth)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(codec, "dump_small", lambda *_: None)
        assert short == outcome(value, depth)


@pytest.mark.parametrize("inference", [False, True])
def test_it_takes_the_usual_call(inference):
    with torch.inference_mode(inference):
        call = ([{"ids": torch.arange(5), "mask": torch.ones(2, 3)}], "text"), {"k": (1, None)}
    assert dump_small(call, True) is not None
    check(call, max_depth=LEAST_DEPTH)


def test_it_declines_a_tensor_that_is_more_than_its_bytes():
    numbers, marked, freed = torch.tensor([1 + 2j]), torch.ones(2), torch.ones(4)[2:]
    marked.note = "kept"
    freed.untyped_storage().resize_(0)
    lazy = numbers.conj(), numbers.conj().imag, torch._neg_view(torch.ones(3))
    others = torch.ones(2, requires_grad=True), torch.ones(2).to_sparse(), torch.ones(2).to("meta")
    for tensor in (*lazy, *others, marked, freed):
        assert dump_small(tensor, False) is None


def test_what_is_mentioned_twice_arrives_shared():
    tensor, options = torch.ones(2), {}
    first, second = carry((tensor, tensor))
    assert first is second
    (first,), second = carry(((options,), options))
    assert first is second


def test_tensors_past_the_inline_budget_are_parts():
    halves = [torch.zeros(wire.INLINE_BUDGET // 2 + 1, dtype=torch.uint8) for _ in range(2)]
    for value in halves, (tuple(halves), {}), ((halves[0],), {"k": halves[1]}):
        assert len(Codec().encode(value)[1]) == 1


def test_a_preamble_goes_first():
    sender = Codec(trusted=True)
    sender.preamble = lambda: pickle.dumps(None)
    assert wire.parse(sender.encode([1])[0])[-1] == wire.PREAMBLE
    assert carry([1], sender, Codec(trusted=True)) == [1]
