"""A tensor's elements, in each layout. `tensors` adds its class, attributes and gradient flag.

A strided tensor is copied into the body if it is small and on the host, and is otherwise a part.
Every other layout is a few strided tensors. torch's kernels trust shapes, indices and offsets, so
no tensor is handed out before these have been checked against the bytes that came.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aiotensor import _device
from aiotensor._codec.core import Reader, Writer, builds
from aiotensor._codec.wire import (
    FULL_TENSOR,
    LAYOUT,
    REF,
    TENSOR,
    Node,
    Part,
    Refusal,
    element_count,
)
from aiotensor._errors import CodecError
from aiotensor._internals.address_space import ADDRESS_SPACE, INTEGERS
from aiotensor._internals.extents import address_of, shortfall
from aiotensor._internals.serialization import is_dtensor, is_pending, is_sharded
from aiotensor._tree import find_arrays

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DENSE_NAMES = {dtype: name for name, dtype in DTYPES.items() if not name.startswith("q")}
"""Quantized dtypes are left out: such a tensor is more than its elements."""

_IN_NUMPY = {"bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"}
DENSE = {
    name: (dtype, dtype.itemsize, np.dtype(name) if name in _IN_NUMPY else None)
    for dtype, name in DENSE_NAMES.items()
}
"""By name: a dtype, its size, and NumPy's for it."""
_MOST_IN_NUMPY = 32
"""Dimensions. NumPy 2 takes 64."""


def bare_addresses(values: Iterable[Any]) -> list[int]:
    """Where each one's elements are, if it is a host tensor and nothing but those. Otherwise 0."""
    return [
        address_of(value)
        if type(value) is Tensor and not (value.requires_grad or value.__dict__)
        else 0
        for value in values
    ]


def pack_memory(writer: Writer, tensor: Tensor, address: int) -> Node:
    """The node of a tensor that has an `address_of`, at which the walk has found no other."""
    writer.at[address] = len(writer.numbered)
    writer.numbered.append(tensor)
    source: Node
    if (nbytes := tensor.nbytes) <= writer.room:
        writer.room -= nbytes
        source = ADDRESS_SPACE[(start := address - 1) : start + nbytes]
    else:
        source = len(writer.parts)
        writer.parts.append(Part(tensor, nbytes, None, address))
    return [DENSE_NAMES[tensor.dtype], tensor.shape, source, None, TENSOR]


def pack_dense(
    writer: Writer, tensor: torch.Tensor, share: bool = True, apart: bool = False
) -> Node:
    """The node of a strided tensor that needs no gradient. An identical view is a reference.

    With `apart`, another object for that view arrives as another object, on the same memory.
    """
    dtype = tensor.dtype
    shape = tensor.shape
    nbytes = tensor.nbytes
    device = None
    if type(tensor) is torch.Tensor and (address := address_of(tensor)):
        if share and address not in writer.at:
            return pack_memory(writer, tensor, address)
        simple = placed = True
    else:
        address, device = tensor.data_ptr(), _device.backend.device_of(tensor)
        if device is None and not tensor.is_cpu:
            raise Refusal(f"a tensor on {tensor.device}", "no backend drives it; send its .cpu()")
        _check_storage(tensor)
        simple = tensor.is_contiguous() and not (
            tensor.is_neg() or (dtype.is_complex and tensor.is_conj())
        )
        placed = address > tensor.storage_offset() * dtype.itemsize
    key: Any
    if not (placed and share and nbytes):
        if nbytes and not placed and type(tensor) is torch.Tensor:
            raise Refusal("a tensor", "its storage holds no memory; send a materialized one")
        key = (id(tensor),) if share else object()
    elif simple:
        key = address, dtype, shape, device
    else:
        key = address, dtype, shape, device, tensor.stride(), tensor.is_neg(), tensor.is_conj()
    seen, numbered = writer.seen, writer.numbered
    if simple and device is None and placed and share and nbytes:
        first = numbered[writer.at[address]] if address in writer.at else None
        if first is None or (first.dtype is dtype and first.shape == shape):
            seen, key = writer.at, address
    if (number := seen.get(key)) is not None:
        node = [number, REF]
        if apart and numbered[number] is not tensor:
            return writer.shared(tensor, lambda *_: [node, None, 0, {}, FULL_TENSOR], 0)
        return node

    inline = device is None and nbytes <= writer.room
    order = None
    elements = tensor
    lazy = False
    if not simple:
        elements, order = _in_memory_order(tensor)
        shape = elements.shape
        lazy = tensor.is_conj() or tensor.is_neg()
        if inline:
            elements = _contiguous(_resolved(elements))
            address = elements.data_ptr()
            writer.seen[object()] = elements  # Its memory is read once the tree is whole.
    source: Node
    if inline:
        writer.room -= nbytes
        source = ADDRESS_SPACE[address - 1 : address - 1 + nbytes] if nbytes else b""
    elif lazy:
        source = writer.defer(partial(_resolved, elements), nbytes, device)
    else:
        source = len(writer.parts)
        writer.parts.append(
            Part(elements, nbytes, device, address if simple and device is None else 0)
        )
    seen[key] = len(numbered)
    numbered.append(tensor)
    return [DENSE_NAMES[dtype], shape, source, order, TENSOR]


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    _check_storage(tensor)  # It may have been deferred.
    return tensor.resolve_conj().resolve_neg()


def _in_memory_order(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int] | None]:
    """A contiguous permutation of `tensor` and the one that undoes it, if there is any."""
    strides = tensor.stride()
    dims = sorted(range(len(strides)), key=strides.__getitem__, reverse=True)
    permuted = tensor.permute(dims)
    if not permuted.is_contiguous():
        return tensor, None
    return permuted, sorted(range(len(dims)), key=dims.__getitem__)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    """The same bits in row-major order, as integers: some dtypes have no copy kernel."""
    return tensor.view(INTEGERS.get(tensor.itemsize, tensor.dtype)).contiguous()


def host_tensor(memory: bytearray | memoryview, name: str, shape: Sequence[int]) -> Tensor:
    """A tensor on all of `memory`, which is not empty. No size in `shape` may be negative.

    It is no view, since autograd restricts what is done to those.
    """
    dtype, itemsize, in_numpy = DENSE[name]
    if prod(shape) * itemsize != len(memory):
        raise _other_size(name, shape, len(memory))
    if len(shape) == 1:
        return torch.frombuffer(memory, dtype=dtype)
    # NumPy's way is quicker, and keeps the GIL. But it would let go of a memoryview.
    if in_numpy is not None and type(memory) is bytearray and len(shape) <= _MOST_IN_NUMPY:
        return torch.from_numpy(np.ndarray(shape, in_numpy, memory))
    tensor = torch.frombuffer(memory, dtype=dtype)
    return tensor.resize_(*shape) if shape else tensor.resize_(())  # A list is slower to parse.


def _other_size(name: str, shape: Node, nbytes: int) -> ValueError:
    return ValueError(f"a {name} tensor of shape {shape!r:.80} came with {nbytes} bytes")


def dense_tensor(memory: Any, name: str, shape: Sequence[int]) -> Tensor:
    """`host_tensor`, for memory that may be a device's, or empty."""
    on_host = not isinstance(memory, Tensor)
    if on_host and memory:
        return host_tensor(memory, name, shape)
    dtype, itemsize, _ = DENSE[name]
    if prod(shape) * itemsize != (nbytes := 0 if on_host else memory.nbytes):
        raise _other_size(name, shape, nbytes)
    if on_host:
        return torch.empty(shape, dtype=dtype)
    tensor: Tensor = memory.view(dtype) if nbytes else memory.new_empty(0, dtype=dtype)
    return (tensor if len(shape) == 1 else tensor.view(shape)).detach()


@builds(TENSOR)
def build_dense(reader: Reader, node: Node, depth: int) -> torch.Tensor:
    name, shape, source, order = node
    element_count(shape)
    if type(source) is bytes and source:
        tensor = host_tensor(bytearray(source), name, shape)
    else:
        tensor = dense_tensor(reader.take(source), name, shape)
    if order is not None:
        tensor = tensor.permute(order).detach()
    reader.made.append(tensor)
    return tensor


# Tensors that are not all here: a collective still writes them, or other ranks hold the rest


def finished(pending: Any) -> Tensor:
    """The collective's result. Like any other use, this waits; on a GPU only the stream does."""
    try:
        result: Tensor = pending.trigger_wait()
    except RuntimeError as error:
        # No `Refusal`, which pickle would try again: torch reports a failure only once.
        raise CodecError(f"can't send the result of a collective that failed: {error}") from error
    return result


def _check_storage(tensor: Tensor) -> None:
    if why := shortfall(tensor):
        raise Refusal("a tensor", why)


def check_unmoved(writer: Writer) -> None:
    """After a walk: refuse the value unless its tensors' memory is still where it was found."""
    for address, number in writer.at.items():
        tensor = writer.numbered[number]
        if address_of(tensor) != address and (tensor.data_ptr() != address or shortfall(tensor)):
            raise Refusal("a tensor", "its storage was resized while the value was being encoded")
    for part in writer.parts:
        if not part.address:
            _check_storage(part.tensor)


def check_whole(tensor: Any) -> None:
    """Refuse a tensor of which this process holds only a piece, or a partial sum."""
    if is_dtensor(tensor):
        mesh = tensor.device_mesh
        spread = (
            mesh.size(n) > 1 and not p.is_replicate() for n, p in enumerate(tensor.placements)
        )
        if any(spread) or mesh.get_coordinate() is None:
            raise Refusal(
                f"a DTensor with placements {tensor.placements}",
                "this rank doesn't hold all of it; call .full_tensor() on every rank and send "
                "that, or send .to_local() for this rank's piece",
            )
    elif is_sharded(tensor):
        raise Refusal(
            "a ShardedTensor",
            "this rank doesn't hold all of it; .gather() it, or send its .local_tensor()",
        )
    _check_storage(tensor)


# Other layouts, each as a few strided tensors

_COMPRESSED = {"sparse_csr", "sparse_bsr", "sparse_csc", "sparse_bsc"}
_MKLDNN = "_mkldnn"


def _short(named: object) -> str:
    return str(named).removeprefix("torch.")


def pack_layout(writer: Writer, tensor: Tensor, depth: int) -> Node:
    """The node of a sparse, nested, quantized, MKL-DNN or meta tensor that needs no gradient."""
    _check_storage(tensor)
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
def _build_layout(reader: Reader, node: Node, depth: int) -> Tensor:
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
