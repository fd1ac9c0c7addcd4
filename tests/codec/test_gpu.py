import numpy as np
import pytest
import torch
from torch import nn

from aiotensor._codec import Codec

from .support import carry, check, land
from .test_tensors import VIEWS

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_cuda_tensor_lands_where_its_part_does(view):
    sent = view(torch.randn(4, 64, device="cuda"))
    assert [part.device for part in Codec().encode(sent)[1]] == [sent.device.index]
    assert check(sent).is_cuda
    assert check(sent, to_host=True).is_cpu


def test_dtypes_ties_and_gradients_on_cuda():
    weight = nn.Parameter(torch.randn(8, 8, device="cuda", dtype=torch.bfloat16))
    value = [weight, weight.data, weight * 2, weight > 0, weight.data.to(torch.float8_e4m3fn)]
    arrived = check(value, origin="f")
    assert arrived[0].data_ptr() == arrived[1].data_ptr()
    with pytest.raises(RuntimeError, match="came from f"):
        arrived[2].sum().backward()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_cuda_tensors(layout):
    dense = torch.randn(4, 6, device="cuda").relu()
    assert torch.equal(carry(dense.to_sparse(layout=layout)).to_dense(), dense)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.jagged], ids=str)
def test_checking_landed_indices_waits_for_no_kernel(layout):
    dense = torch.randn(4, 6, device="cuda").relu()
    if layout is torch.jagged:
        sent = torch.nested.nested_tensor([dense, dense[:1]], layout=layout)
    else:
        sent = dense.to_sparse(layout=layout)
    codec = Codec(landed=True)
    body, parts = codec.encode(sent)
    buffers = land(parts)
    torch.cuda.synchronize()
    codec.decode(body, buffers)
    torch.cuda._sleep(400_000_000)
    arrived = codec.decode(body, buffers)
    assert not torch.cuda.current_stream().query()
    assert arrived.layout is layout
    torch.cuda.synchronize()


def test_a_pickled_module_keeps_its_tensors_on_the_device():
    model = nn.Linear(4, 4).cuda()
    assert torch.equal(carry(model, trusted=True).weight, model.weight)


def test_cupy_arrays():
    cupy = pytest.importorskip("cupy")
    base = cupy.arange(12, dtype="f4").reshape(3, 4)
    for sent in (base, base.T, base[::-2], base[:0], base[1, 1], base > 3):
        first, second = carry([sent, sent])
        assert first is second and type(first) is cupy.ndarray and first.dtype == sent.dtype
        assert np.array_equal(first.get(), sent.get())
        on_host = carry(sent, to_host=True)
        assert type(on_host) is np.ndarray and np.array_equal(on_host, sent.get())


def test_a_cupy_array_is_captured_in_the_order_of_cupys_stream():
    cupy = pytest.importorskip("cupy")
    side = cupy.cuda.Stream(non_blocking=True)
    with side:
        sent = cupy.zeros(1 << 20, "f4")
        for value in (1, 2):  # The first round compiles and allocates, which would synchronize.
            with torch.cuda.stream(torch.cuda.ExternalStream(side.ptr)):
                torch.cuda._sleep(50_000_000)
            sent.fill(value)
            body, parts = Codec().encode(sent)
            sent.fill(-1)
            assert (Codec().decode(body, land(parts)).get() == value).all()
