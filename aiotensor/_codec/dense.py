"""The elements of strided tensors: what every other tensor is made of."""

import math
from functools import partial
from typing import Any

import torch

from aiotensor import _device
from aiotensor._codec.walk import Reader, Writer, builds
from aiotensor._codec.wire import DRESSED, REF, TENSOR, Node, Part, Refusal
from aiotensor._internals.address_space import ADDRESS_SPACE, INTEGERS

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
DENSE_NAMES = {dtype: name for name, dtype in DTYPES.items() if not name.startswith("q")}
"""Quantized dtypes are left out: such a tensor is more than its elements."""

_DENSE = {name: (dtype, dtype.itemsize) for dtype, name in DENSE_NAMES.items()}


def pack_dense(
    writer: Writer, tensor: torch.Tensor, share: bool = True, apart: bool = False
) -> Node:
    """The node of a strided tensor that needs no gradient. An identical view is a reference.

    With `apart`, another object for that view arrives as another object, on the same memory.
    """
    dtype = tensor.dtype
    shape = tensor.shape
    address = tensor.data_ptr()
    nbytes = tensor.nbytes
    device = None
    if type(tensor) is not torch.Tensor or not tensor.is_cpu:
        device = _device.backend.device_of(tensor)
        if device is None and not tensor.is_cpu:
            raise Refusal(f"a tensor on {tensor.device}", "no backend drives it; send its .cpu()")
    simple = tensor.is_contiguous() and not (
        tensor.is_neg() or (dtype.is_complex and tensor.is_conj())
    )
    key: Any
    placed = address > tensor.storage_offset() * dtype.itemsize
    if not (placed and share and nbytes):
        if nbytes and not placed and type(tensor) is torch.Tensor:
            raise Refusal("a tensor", "its storage holds no memory; send a materialized one")
        key = (id(tensor),) if share else object()
    elif simple:
        key = address, dtype, shape, device
    else:
        key = address, dtype, shape, device, tensor.stride(), tensor.is_neg(), tensor.is_conj()
    seen = writer.seen
    entry = seen.get(key)
    if entry is not None:
        node = [entry[0], REF]
        if apart and entry[1] is not tensor:
            return writer.shared(tensor, lambda *_: [node, None, 0, {}, DRESSED], 0)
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
    source: Node
    if inline:
        writer.room -= nbytes
        source = ADDRESS_SPACE[address - 1 : address - 1 + nbytes] if nbytes else b""
    elif lazy:
        source = writer.defer(partial(_resolved, elements), nbytes, device)
    else:
        source = len(writer.parts)
        writer.parts.append(Part(elements, nbytes, device))
    seen[key] = writer.count, tensor, elements
    writer.count += 1
    return [DENSE_NAMES[dtype], shape, source, order, TENSOR]


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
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


@builds(TENSOR)
def build_dense(reader: Reader, node: Node, depth: int) -> torch.Tensor:
    name, shape, source, order = node
    dtype, itemsize = _DENSE[name]
    memory: Any = bytearray(source) if type(source) is bytes else reader.take(source)
    nbytes = len(memory) if type(memory) is bytearray else memory.nbytes
    flat = shape == [nbytes / itemsize]
    if not flat and element_count(shape) * itemsize != nbytes:
        raise ValueError(f"a {name} tensor of shape {shape!r:.80} came with {nbytes} bytes")
    # No result is a view, since autograd restricts what is done to those.
    tensor: torch.Tensor
    if type(memory) is not bytearray and type(memory) is not memoryview:
        tensor = memory.view(dtype) if nbytes else memory.new_empty(0, dtype=dtype)
        tensor = (tensor if flat else tensor.view(shape)).detach()
    elif not nbytes:
        tensor = torch.empty(shape, dtype=dtype)
    else:
        tensor = torch.frombuffer(memory, dtype=dtype)
        if not flat:
            tensor.resize_(*shape or [()])
    if order is not None:
        tensor = tensor.permute(order).detach()
    reader.made.append(tensor)
    return tensor


def element_count(shape: Node) -> int:
    """The number of elements in a shape that a message declares."""
    if type(shape) is not list or len(shape) > 1024:
        raise ValueError("a shape is missing, or has over 1024 dimensions")
    for size in shape:
        if type(size) is not int or size < 0:
            raise ValueError(f"a shape has the size {size!r:.40}")
    return int(math.prod(shape))
