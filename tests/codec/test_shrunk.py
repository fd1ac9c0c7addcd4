"""A tensor whose storage was shrunk under it is refused, and never read."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from aiotensor._codec import Codec
from aiotensor._internals.extents import address_of, shortfall

from .support import carry

SHRUNK = "storage was shrunk"


def shrunk(tensor, memory=None, by=4):
    storage = (tensor if memory is None else memory).untyped_storage()
    storage.resize_(max(storage.nbytes() - by, 0))
    return tensor


class Tagged(torch.Tensor):
    pass


class Flattens(torch.Tensor):
    def __tensor_flatten__(self):
        return [], None


class PicklesItself(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return torch.Tensor.__reduce_ex__(self, protocol)


class Wrapper(torch.Tensor):
    """Its own storage says nothing of its elements, and it doesn't name what it wraps."""

    def __new__(cls, **options):
        return torch.Tensor._make_wrapper_subclass(cls, (4,), **options)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


class Unnamed(Wrapper):
    def __tensor_flatten__(self):
        raise NotImplementedError


@dataclasses.dataclass
class Row:
    tensor: torch.Tensor


def in_pieces(make, piece):
    return lambda by: shrunk(tensor := make(), piece(tensor), by)


def whole(make):
    return in_pieces(make, lambda tensor: tensor)


def rows(**layout):
    return torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], **layout)


KINDS = {
    "small": whole(lambda: torch.ones(100)),
    "large": whole(lambda: torch.ones(1 << 16)),
    "scalar": whole(lambda: torch.ones(())),
    "tail": whole(lambda: torch.ones(100)[90:]),
    "stepped": whole(lambda: torch.ones(101)[::2]),
    "transposed": whole(lambda: torch.ones(200, 100).T),
    "expanded": whole(lambda: torch.ones(3).expand(5, 3)),
    "conjugated": whole(lambda: torch.ones(1 << 14, dtype=torch.complex64).conj()),
    "parameter": whole(lambda: torch.nn.Parameter(torch.ones(100))),
    "graph": whole(lambda: torch.ones(100, requires_grad=True) * 2),
    "subclass": whole(lambda: torch.ones(100).as_subclass(Tagged)),
    "flattens": whole(lambda: torch.ones(100).as_subclass(Flattens)),
    "own pickle": whole(lambda: torch.ones(100).as_subclass(PicklesItself)),
    "quantized": whole(lambda: torch.quantize_per_tensor(torch.ones(9), 1.0, 0, torch.qint8)),
    "nested": whole(rows),
    "jagged": in_pieces(lambda: rows(layout=torch.jagged), lambda tensor: tensor.values()),
    "coo": in_pieces(lambda: torch.eye(9).to_sparse(), torch.Tensor.values),
    "csr": in_pieces(lambda: torch.eye(9).to_sparse_csr(), torch.Tensor.col_indices),
}
PLACES = [
    lambda tensor: tensor,
    lambda tensor: ((tensor,), {}),
    lambda tensor: {"a": [tensor]},
    lambda tensor: [*torch.ones(9, 2), tensor],
    lambda tensor: {str(n): each for n, each in enumerate([*torch.ones(9, 2), tensor])},
    lambda tensor: [*map(Row, [*torch.ones(9, 2), tensor])],
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_refused_wherever_it_is(kind):
    assert shortfall(KINDS[kind](0)) is None
    for by in 1, 1 << 30:
        tensor = KINDS[kind](by)
        for place in PLACES:
            for trusted in False, True:
                with pytest.raises(at.CodecError, match=SHRUNK):
                    Codec(trusted=trusted).encode(place(tensor))


def test_a_storage_that_has_a_size_and_no_memory_is_never_read():
    tensor = torch.empty(0).set_(Wrapper().untyped_storage())
    for view in tensor, tensor[1:], tensor[1::2]:
        assert not address_of(view) and "no memory" in shortfall(view)
        for place in PLACES:
            with pytest.raises(at.CodecError, match="no memory"):
                Codec().encode(place(view))


def test_what_the_storage_still_holds_is_sent():
    tensor = torch.arange(100.0)
    head, steps, nothing = tensor[:50], tensor[:51:7], tensor[70:70]
    shrunk(tensor, by=200)
    for view in head, steps, nothing:
        assert torch.equal(carry(view), view)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_unusual_tensor_is_taken_for_a_shrunk_one():
    eye = torch.eye(2)
    unusual = [
        torch.nested.nested_tensor([torch.ones(()), torch.ones(())]),
        torch.nested.nested_tensor([torch.ones(0, 2), torch.ones(3, 2)]).transpose(1, 2),
        torch.masked.masked_tensor(eye, eye > 0),
        torch.masked.masked_tensor(eye.to_sparse(), (eye > 0).to_sparse()),
        torch.quantize_per_tensor(torch.ones(9), 1.0, 0, torch.quint4x2),
        torch.nn.UninitializedParameter(),
        shrunk(eye.to("meta")),
        eye.to_sparse_csr().requires_grad_(),
        torch._efficientzerotensor(3),
        Wrapper(storage_size=0),
        Unnamed(),
    ]
    assert [*map(shortfall, unusual)] == [None] * len(unusual)
    torch.vmap(lambda row: row + (shortfall(row) or 0))(eye)


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 5)), max_size=3),
    st.integers(0, 5),
    st.integers(0, 140),
)
def test_the_check_is_exact(axes, offset, nbytes):
    shape, strides = [size for size, _ in axes], [step for _, step in axes]
    tensor = torch.arange(70, dtype=torch.int16).as_strided(shape, strides, offset)
    fits = not tensor.numel() or 2 * (tensor.max().item() + 1) <= nbytes
    tensor.untyped_storage().resize_(nbytes)
    assert (shortfall(tensor) is None) == fits
    assert address_of(tensor) == (tensor.data_ptr() if fits and tensor.is_contiguous() else 0)


class Freeing:
    """Its state is taken at the cost of another tensor's memory."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __getstate__(self):
        shrunk(self.tensor)
        return {}


@pytest.mark.parametrize("kind", ["small", "large", "transposed", "conjugated"])
@pytest.mark.parametrize("trusted", [False, True])
def test_it_is_refused_if_a_later_objects_code_shrinks_it(kind, trusted):
    tensor = KINDS[kind](0)
    with pytest.raises(at.CodecError, match=r"storage was (shrunk|resized)"):
        Codec(trusted=trusted).encode([tensor, Freeing(tensor)])


def test_a_devices_tensor_is_refused(rig):
    for size in 100, 1 << 16:
        tensor = shrunk(rig.tensor([1.0] * size))
        for value in tensor, [*torch.ones(9, 2), tensor]:
            with pytest.raises(at.CodecError, match=SHRUNK):
                Codec().encode(value)


async def test_it_fails_its_own_call_and_no_other(local):
    def echo(value):
        return value

    def freed(size):
        return shrunk(torch.ones(size))

    peer = await local(echo, freed)
    for size in 100, 1 << 20:
        for target in peer, peer.with_options(copy=False):
            with pytest.raises(at.CodecError, match=SHRUNK):
                await at.rpc_call(target, "echo", freed(size))
        with pytest.raises(at.CodecError, match=SHRUNK):
            await at.rpc_call(peer, "freed", size)
    assert await at.rpc_call(peer, "echo", 1) == 1
