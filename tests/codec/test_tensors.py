import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from aiotensor import CodecError
from aiotensor._codec import Codec, layouts
from aiotensor._codec.layouts import DENSE_NAMES

from .support import bits, carry, check, land, size_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VIEWS = {
    "first row": lambda x: x[:1],
    "every other": lambda x: x[::2],
    "column": lambda x: x[:, 1],
    "transposed": lambda x: x.T,
    "sliced and transposed": lambda x: x[::2].T,
    "expanded": lambda x: x[0].expand(3, -1),
    "0-d": lambda x: x[1, 1],
    "empty": lambda x: x[:0],
    "empty and transposed": lambda x: x[:0].T,
    "conjugate": lambda x: torch.complex(x, x).conj(),
    "negative": lambda x: torch.complex(x, x).conj().imag,
}


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("rows", [4, 800], ids=["inline", "part"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_only_the_visible_elements_travel(view, rows):
    tensor = view(torch.randn(rows, 64))
    arrived = check(tensor)
    assert size_of(tensor) < tensor.nbytes + 64
    assert arrived.untyped_storage().nbytes() == tensor.nbytes
    assert arrived._base is None


@pytest.mark.parametrize("dtype", DENSE_NAMES, ids=str)
def test_every_dtype_is_bit_exact(dtype):
    for rows in (4, 2048):
        noise = torch.randint(2 if dtype is torch.bool else 256, (rows, 64), dtype=torch.uint8)
        tensor = noise.view(dtype)
        check([tensor, tensor[::2], tensor.T, tensor[0, 0]])


@pytest.mark.parametrize("side", [4, 64])
def test_dense_strides_are_kept(side):
    image = torch.randn(2, 3, side, side)
    for tensor in (image.contiguous(memory_format=torch.channels_last), image.permute(2, 0, 3, 1)):
        assert check(tensor).stride() == tensor.stride()


def test_neither_side_sees_the_others_write():
    sent = torch.ones(8)
    body, parts = Codec().encode(sent)
    sent.zero_()
    borrowed = bytearray(body)
    arrived = Codec().decode(memoryview(borrowed), land(parts))
    borrowed[:] = bytes(len(body))
    assert arrived.add_(1).tolist() == [2] * 8 and not sent.any()
    sent.resize_(1000)  # Encoding leaves the sender's storage as it was.


def test_a_part_is_borrowed_and_its_buffer_is_kept():
    sent = torch.ones(300, 300)
    body, parts = Codec().encode(sent.T)
    assert parts[0].tensor.data_ptr() == sent.data_ptr()
    buffers = land(parts)
    arrived = Codec().decode(body, buffers)
    assert arrived.data_ptr() == np.frombuffer(buffers[0], np.uint8).ctypes.data


def test_many_small_tensors_become_parts():
    tensors = {str(n): torch.randn(1024) for n in range(200)}
    check(tensors)
    assert 150 < len(Codec().encode(tensors)[1]) < 200


def test_tied_weights_travel_once_and_arrive_shared():
    model = nn.Sequential(nn.Embedding(100, 100), nn.Linear(100, 100), nn.BatchNorm1d(100))
    model[1].weight = model[0].weight
    state = check(model.state_dict())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert state._metadata == model.state_dict()._metadata
    assert size_of(model.state_dict()) < 1.2 * model[0].weight.nbytes
    model.load_state_dict(state)

    weight = model[0].weight
    first, second, data = check([weight, weight, weight.data])
    assert first is second and data.data_ptr() == first.data_ptr()


def test_other_views_of_one_storage_arrive_apart():
    x = torch.randn(4, 4, dtype=torch.complex64)
    arrived = check([x, x.T, x[:2], x.view(16), x.view(torch.int64), x.conj()])
    assert len({tensor.data_ptr() for tensor in arrived}) == 6


def test_temporary_tensors_are_not_mistaken_for_each_other():
    rows = [torch.full((2, 4), n)[:, ::2] for n in range(50)]
    check(rows + [row.double().requires_grad_() for row in rows])


def test_a_leaf_keeps_requires_grad():
    leaf, frozen = check([torch.ones(2, 2, requires_grad=True), nn.Parameter(torch.ones(2), False)])
    leaf.sum().backward()
    assert leaf.is_leaf and leaf.grad.tolist() == [[1, 1], [1, 1]] and not frozen.requires_grad


@pytest.mark.parametrize("trusted", [False, True])
def test_backward_through_a_sent_graph_names_the_call(trusted):
    result = torch.ones(2, 2, requires_grad=True) * 2
    arrived, _ = carry([result, len if trusted else 0], origin="classify", trusted=trusted)
    arrived.mul_(2)
    assert arrived.tolist() == [[4, 4], [4, 4]]
    with pytest.raises(RuntimeError, match="came from classify"):
        arrived.sum().backward()


def test_an_inference_tensor_arrives_as_a_normal_one():
    with torch.inference_mode():
        sent = torch.ones(2, 2)
    assert not check(sent).is_inference()


def test_a_subclass_and_attributes_are_kept():
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.unit = ("m", 1)
    assert check(tagged, allow=[Tagged]).unit == ("m", 1)
    assert check(nn.Parameter(tagged), allow=[Tagged]).is_leaf
    with pytest.raises(CodecError, match=r"allow=\[Tagged\]"):
        carry(tagged)
    assert isinstance(carry(nn.Buffer(torch.ones(2))), nn.Buffer)
    assert type(carry(nn.LazyLinear(2).weight)) is nn.UninitializedParameter


def test_a_wrapper_subclass_travels_as_its_inner_tensors():
    arrived = carry(TwoTensor(torch.ones(2), torch.zeros(2)), allow=[TwoTensor])
    assert (type(arrived), arrived.a.tolist(), arrived.b.tolist()) == (TwoTensor, [1, 1], [0, 0])


def test_results_of_torch_functions_keep_their_type():
    assert check(torch.randn(3, 4).topk(2)).indices.shape == (3, 2)


@pytest.mark.parametrize(
    ("layout", "block"),
    [
        (torch.sparse_coo, None),
        (torch.sparse_csr, None),
        (torch.sparse_csc, None),
        (torch.sparse_bsr, (2, 2)),
        (torch.sparse_bsc, (2, 2)),
    ],
    ids=str,
)
def test_sparse_layouts(layout, block):
    for dense in (torch.randn(4, 6).relu(), torch.zeros(4, 6)):
        sent = dense.to_sparse(layout=layout, blocksize=block)
        first, second, leaf = carry([sent, sent, sent.clone().requires_grad_()])
        assert first is second and first.layout == layout and leaf.requires_grad
        assert torch.equal(first.to_dense(), dense)


def test_an_uncoalesced_tensor_stays_so():
    arrived = carry(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2**40,)))
    assert not arrived.is_coalesced() and arrived._values().tolist() == [2, 3]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout):
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    sent = torch.nested.nested_tensor(rows, layout=layout)
    first, second = carry([sent, sent * 2])
    assert first.layout == layout
    assert [bits(row) for row in (second - first).unbind()] == [bits(row) for row in rows]


def test_shared_offsets_are_checked_once(monkeypatch):
    checks = []
    extent = layouts._extent
    monkeypatch.setattr(layouts, "_extent", lambda *args: checks.append(1) or extent(*args))
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(1)], layout=torch.jagged)
    arrived = carry([jagged * n for n in range(5)])
    assert len(checks) == 1
    assert (arrived[1] + arrived[4]).values().tolist() == [5, 5, 5]


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32], ids=str)
def test_quantized_tensors(dtype):
    real = torch.randn(3, 4)
    scales, zeros = torch.tensor([0.1, 0.2, 0.3]), torch.tensor([1, 2, 3])
    for sent in (
        torch.quantize_per_tensor(real, 1e-9 if dtype is torch.qint32 else 0.1, 3, dtype).T,
        torch.quantize_per_channel(real, scales, zeros, 0, dtype),
    ):
        arrived = carry(sent)
        assert (arrived.dtype, arrived.qscheme()) == (dtype, sent.qscheme())
        assert torch.equal(arrived.int_repr(), sent.int_repr())
        assert torch.equal(arrived.dequantize(), sent.dequantize())


def test_meta_and_mkldnn_tensors():
    meta = carry(torch.empty(2**30, 4, device="meta").T)
    assert meta.is_meta and meta.shape == (4, 2**30) and meta.stride() == (1, 4)
    if torch.backends.mkldnn.is_available():
        arrived = carry(torch.eye(2).to_mkldnn())
        assert arrived.is_mkldnn and torch.equal(arrived.to_dense(), torch.eye(2))


def test_tensors_that_cannot_travel_are_named():
    with pytest.raises(CodecError, match="quint4x2"):
        carry(torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.quint4x2))
    freed = torch.ones(100)
    view = freed[50:]
    freed.untyped_storage().resize_(0)
    for tensor in (freed, view):
        with pytest.raises(CodecError, match="holds no memory"):
            carry(tensor)


def test_simulated_device_tensors_are_parts():
    from aiotensor.testing import SimulatedDevices

    with SimulatedDevices() as sim:
        sim.auto = True
        sent = sim.tensor([[1.0, 2.0], [3.0, 4.0]], device=1)
        body, parts = Codec().encode([sent, sent, sent.T, sent[:0]])
        assert [(part.device, part.nbytes) for part in parts] == [(1, 16), (1, 16), (1, 0)]
        first, second, transposed, empty = Codec().decode(body, land(parts))
        assert first is second and sim.device_of(first) == sim.device_of(empty) == 1
        assert transposed.cpu().tolist() == [[1, 3], [2, 4]]


ARRAYS = [
    np.arange(6.0).reshape(2, 3),
    np.arange(60_000).reshape(200, 300).T,
    np.arange(10)[::-2],
    np.broadcast_to(np.arange(3), (10_000, 3)),
    np.frombuffer(bytes(100_000), np.uint8),
    np.array(3, ">i2"),
    np.empty((0, 3)),
    np.array(["a", "bc"]),
    np.array([1, 2], "m8[ms]"),
    np.ones(2, [("a", "i4", (2,)), ("b", [("c", "f8")])]),
    np.array([[None, (1,)], ["a", 2**70]], object),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: f"{array.dtype}{array.shape}")
def test_numpy_arrays(array):
    with warnings.catch_warnings(action="error"):
        first, second = check([array, array])
    assert first is second and first.flags.writeable and first.flags.aligned
    assert first.flags.fnc == array.flags.fnc


def test_an_array_subclass_needs_trust():
    class Own(np.ndarray):
        pass

    with pytest.raises(CodecError, match=r"Own.*asarray"):
        carry(np.ones(2).view(Own))
    assert type(carry(np.ones(2).view(Own), trusted=True)) is Own
