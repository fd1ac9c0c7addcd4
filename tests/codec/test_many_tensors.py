"""A container of many tensors travels by column, and arrives as it would tensor by tensor."""

import random
import threading
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor import CodecError
from aiotensor._codec import Codec, containers, many_tensors, wire

from .support import carry, check, land, picture, sharing, tree_of
from .test_properties import damage, quick, tensors, use

FORMS = [list, tuple, lambda items: {str(n): item for n, item in enumerate(items)}]


def plain(n):
    return torch.full([(), (3,), (2, 700), (5000,)][n % 4], n + 0.5)


def marked():
    tensor = torch.ones(2)
    tensor.note = "kept"
    return tensor


ODD = [
    lambda items: items[1],
    lambda items: items[2].detach(),
    lambda items: items[2].view(-1),
    lambda items: items[2].view(torch.int32),
    lambda items: items[2].T,
    lambda items: items[3][:5],
    lambda items: items[3][5:],
    lambda items: [items[3], items[-1]],
    lambda items: torch.ones(2, requires_grad=True),
    lambda items: torch.nn.Parameter(items[2]),
    lambda items: torch.tensor([1j]).conj(),
    lambda items: marked(),
    lambda items: None,
]


def outcome(value):
    arrived = carry(value)
    inner = arrived[1].values() if type(arrived[1]) is dict else arrived[1]
    addresses = [each.data_ptr() for each in inner if isinstance(each, torch.Tensor)]
    return picture(arrived), sharing(arrived), [*map(addresses.index, addresses)]


@settings(quick, max_examples=60)
@given(
    st.sampled_from(FORMS),
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from(ODD) | tensors()), max_size=3),
    st.sampled_from([None, 0, 3]),
)
def test_it_gives_what_the_general_walk_gives(form, extras, before):
    originals = [plain(n) for n in range(10)]
    items = [*originals]
    for at, extra in extras:
        items.insert(at, extra(originals) if callable(extra) else extra)
    value = [None if before is None else originals[before], form(items), originals[5]]
    by_column = outcome(value)
    assert by_column[0] == picture(value)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(containers, "pack_tensors", lambda *_: None)
        assert by_column == outcome(value)


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.nbytes - 1)
    return tensor


def past_its_end(like):
    tensor = torch.ones(like.numel() + 1)[1:].view(like.shape)
    tensor.untyped_storage().resize_(like.nbytes)
    return tensor


UNLIKE = [
    *ODD,
    lambda items: items[2] + 1,
    lambda items: items[2].int(),
    lambda items: items[2].T.contiguous().T,
    lambda items: torch.arange(1401.0)[1:].view(2, 700),
    lambda items: items[2].clone().requires_grad_(),
    lambda items: torch._neg_view(items[2].clone()),
    lambda items: items[6],
    lambda items: shrunk(items[2]),
    lambda items: past_its_end(items[2]),
    lambda items: setattr(items[2], "note", "kept") or items[2],
]


def test_a_guard_changes_nothing(monkeypatch):
    def outcome_with(odd):
        items = [plain(n) for n in range(10)]
        items[2] = odd(items)
        try:
            return outcome([None, items])
        except CodecError as error:
            return str(error)

    for odd in UNLIKE:
        monkeypatch.setattr(many_tensors, "_latest", {})
        expected = outcome_with(odd)
        for _ in range(many_tensors._SIGHTINGS):
            Codec().encode(usual := [plain(n) for n in range(10)])
        assert many_tensors._latest[10].are_alike(*usual)
        assert outcome_with(odd) == expected


@pytest.mark.parametrize("form", FORMS)
def test_tied_weights_travel_once_among_the_columns(form):
    items = [plain(n) for n in range(12)]
    body, parts = Codec().encode(form([*items, items[3]]))
    assert tree_of(body)[-1] == wire.TENSORS
    assert [part.address for part in parts] == [t.data_ptr() for t in items if t.nbytes > 4096]


def test_a_state_dict_keeps_its_metadata():
    state = torch.nn.Sequential(*(torch.nn.BatchNorm1d(3) for _ in range(4))).state_dict()
    arrived = check(state)
    assert type(arrived) is OrderedDict and arrived._metadata == state._metadata


def test_a_refusal_has_its_place():
    items = [plain(n) for n in range(9)]
    with pytest.raises(CodecError, match=r"lock at value\['9'\]"):
        carry(FORMS[2]([*items, threading.Lock()]))
    freed = torch.ones(4)[2:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(CodecError, match=r"value\[9\]: its storage holds no memory"):
        carry([*items, freed])


@pytest.mark.parametrize("form", FORMS)
def test_damage_is_a_codec_error_or_another_value(form):
    rng, refused = random.Random(0), 0
    body, parts = Codec().encode(form([*map(plain, range(12)), "other"]))
    buffers = land(parts)
    for _ in range(200):
        for damaged in filter(lambda each: type(each) is bytes, damage(body, rng)):
            try:
                arrived = Codec().decode(damaged, buffers)
            except CodecError:
                refused += 1
            else:
                if type(arrived) in (dict, list, tuple):
                    [*map(use, arrived.values() if type(arrived) is dict else arrived)]
    assert refused > 100
