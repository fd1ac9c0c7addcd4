"""Tensors that are not strided arrays of elements, each as a few tensors that are.

torch's kernels trust indices and offsets, so these are checked on arrival.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._codec.dense import DTYPES, build_dense, element_count, pack_dense
from aiotensor._codec.walk import Reader, Writer, builds
from aiotensor._codec.whole import finished, is_pending
from aiotensor._codec.wire import LAYOUT, Node, Refusal
from aiotensor._tree import find_arrays

_COMPRESSED = {"sparse_csr", "sparse_bsr", "sparse_csc", "sparse_bsc"}
_MKLDNN = "_mkldnn"


def _short(named: object) -> str:
    return str(named).removeprefix("torch.")


def pack_layout(writer: Writer, tensor: Tensor, depth: int) -> Node:
    """The node of a sparse, nested, quantized, MKL-DNN or meta tensor that needs no gradient."""
    if tensor.is_quantized:
        writer.spend(tensor.nbytes)  # Its integers are copied, and it may be an `expand`.
    kind, facts, pieces = _take_apart(tensor)
    pieces = [finished(piece) if is_pending(piece) else piece for piece in pieces]
    # Jagged tensors can be combined only if they have one offsets object, so those are shared.
    share = kind == "jagged"
    return [kind, facts, [pack_dense(writer, p, share) for p in pieces], LAYOUT]


def _take_apart(tensor: Any) -> tuple[str, Any, list[Tensor]]:
    kind = _short(tensor.layout)
    if tensor.is_meta and kind == "strided":
        return "meta", [_short(tensor.dtype), tensor.shape, tensor.stride()], []
    if kind == "jagged":
        ragged = next(dim for dim, size in enumerate(tensor.shape) if not isinstance(size, int))
        lengths = [] if tensor.lengths() is None else [tensor.lengths()]
        return kind, ragged, [tensor.values().detach(), tensor.offsets(), *lengths]
    if tensor.is_nested:
        return "nested", _short(tensor.dtype), list(tensor.unbind())
    if kind == "sparse_coo":
        return kind, [tensor.shape, tensor.is_coalesced()], find_arrays(tensor)
    if kind in _COMPRESSED:
        return kind, tensor.shape, find_arrays(tensor)
    if kind == _MKLDNN:
        return kind, None, [tensor.to_dense()]
    if tensor.dtype in (torch.qint8, torch.quint8, torch.qint32):
        dtype, integers = _short(tensor.dtype), tensor.int_repr().contiguous()
        if tensor.qscheme() == torch.per_tensor_affine:
            return "quantized", [dtype, tensor.q_scale(), tensor.q_zero_point()], [integers]
        channels = [tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]
        return "quantized", [dtype, tensor.q_per_channel_axis()], [integers, *channels]
    raise Refusal(f"a {tensor.dtype} tensor of layout {kind}", "send a dense, unquantized copy")


@builds(LAYOUT)
def _build(reader: Reader, node: Node, depth: int) -> Tensor:
    kind, facts, nodes = node
    if kind == "jagged":
        pieces = [reader.build(piece, 0) for piece in nodes]
    else:
        pieces = [build_dense(reader, piece[:-1], depth) for piece in nodes]
    if kind in _COMPRESSED:
        layout = getattr(torch, kind)
        tensor = _sparse(reader, torch.sparse_compressed_tensor, pieces, facts, layout=layout)
    elif kind == "sparse_coo":
        shape, coalesced = facts
        tensor = _sparse(reader, torch.sparse_coo_tensor, pieces, shape, is_coalesced=coalesced)
    elif kind == "jagged":
        tensor = _jagged(reader, facts, *pieces)
    else:
        tensor = _ASSEMBLERS[kind](facts, *pieces)
    reader.made.append(tensor)
    return tensor


def _on_host(reader: Reader, piece: Tensor) -> Tensor:
    """A piece that is already complete is read without waiting for the current stream's kernels."""
    backend = _device.backend
    device = backend.device_of(piece)
    if device is None or not reader.codec.landed:
        return piece.cpu()
    with backend.placed(backend.copy_stream(device)):
        return piece.cpu()


def _sparse(
    reader: Reader, make: Callable[..., Tensor], pieces: list[Tensor], shape: Node, **facts: Any
) -> Tensor:
    element_count(shape)
    *indices, values = pieces
    if any(index.dtype not in (torch.int32, torch.int64) for index in indices):
        raise ValueError("a sparse tensor's indices are not integers")
    if not values.is_cpu:
        # On a device, a failed check is an assertion that ruins the whole process.
        copies = [_on_host(reader, index).contiguous() for index in indices]
        stand_in = torch.empty(values.shape, dtype=values.dtype)
        make(*copies, stand_in, shape, check_invariants=True, **facts)
    indices = [index.contiguous() for index in indices]
    return make(
        *indices, values, shape, device=values.device, check_invariants=values.is_cpu, **facts
    )


def _jagged(
    reader: Reader, ragged: int, values: Tensor, offsets: Tensor, lengths: Tensor | None = None
) -> Tensor:
    key = id(offsets), id(lengths)
    if key not in reader.checked:
        reader.checked[key] = _extent(reader, offsets, lengths), offsets, lengths
    if ragged < 1 or reader.checked[key][0] > values.shape[ragged - 1]:
        raise ValueError("a jagged tensor's rows pass the end of its values")
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=ragged)


def _extent(reader: Reader, offsets: Tensor, lengths: Tensor | None) -> int:
    """How far into its values a jagged tensor's rows reach."""
    starts = _on_host(reader, offsets).long()
    sizes = starts.diff() if lengths is None else _on_host(reader, lengths).long()
    if sizes.dim() == 1 and starts.shape == (len(sizes) + 1,):
        # A sum that overflows is negative.
        bounds = torch.cat([starts, sizes, starts[:-1] + sizes])
        if bounds.min() >= 0:
            return int(bounds.max())
    raise ValueError("a jagged tensor's offsets are not valid")


def _meta(facts: Node) -> Tensor:
    name, shape, strides = facts
    element_count(shape)
    return torch.empty_strided(shape, strides, dtype=DTYPES[name], device="meta")


def _nested(name: str, *rows: Tensor) -> Tensor:
    return torch.nested.nested_tensor(list(rows), dtype=DTYPES[name])


def _quantized(facts: Node, integers: Tensor, *channels: Tensor) -> Tensor:
    name, *rest = facts
    if integers.dtype != {"qint8": torch.int8, "quint8": torch.uint8, "qint32": torch.int32}[name]:
        raise ValueError(f"a {name} tensor came with {integers.dtype} elements")
    quantize: Any = torch.quantize_per_channel if channels else torch.quantize_per_tensor
    zeros = torch.zeros(integers.shape, device=integers.device)
    tensor: Tensor = quantize(zeros, *channels, *rest, DTYPES[name])
    # Quantizing real values again would round them: write the integers themselves.
    integers.new_empty(0).set_(tensor.untyped_storage()).copy_(integers.flatten())
    return tensor


_ASSEMBLERS: dict[str, Callable[..., Tensor]] = {
    "meta": _meta,
    "nested": _nested,
    "quantized": _quantized,
    _MKLDNN: lambda facts, dense: dense.to_mkldnn(),
}
