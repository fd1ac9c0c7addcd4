"""NumPy and CuPy arrays, and NumPy's scalars and dtypes."""

import sys
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch.utils.dlpack import from_dlpack

from aiotensor._codec import wire
from aiotensor._codec.dense import element_count
from aiotensor._codec.plain import build_items, pack_items
from aiotensor._codec.walk import OR_TRUST, Reader, Writer, a, builds, packs
from aiotensor._codec.wire import Node, Part, Refusal

_SCALAR, _ROW_MAJOR, _COLUMN_MAJOR, _CUPY = range(4)


def _describe(dtype: Any) -> Node:
    if dtype.kind in "biufcmMSU" and dtype.metadata is None:
        return dtype.str
    if dtype.kind == "V" and not dtype.hasobject and dtype.metadata is None:
        description = wire.parse(wire.dump(dtype_to_descr(dtype)))
        titled = any(len(field) > 2 for field in (dtype.fields or {}).values())
        if not titled and _dtype(description) == dtype:
            return description
    raise Refusal(f"the NumPy dtype {dtype}", f"convert to a plain dtype, {OR_TRUST}")


def _dtype(description: Node) -> Any:
    dtype = descr_to_dtype(description)
    if dtype.hasobject:
        raise ValueError("an array of pointers came as bytes")
    return dtype


@packs(np.dtype, subclasses=True)
def _pack_dtype(writer: Writer, dtype: Any, depth: int) -> Node:
    return ["O" if dtype.kind == "O" else _describe(dtype), wire.NUMPY_DTYPE]


@builds(wire.NUMPY_DTYPE)
def _build_dtype(reader: Reader, node: Node, depth: int) -> Any:
    (description,) = node
    return descr_to_dtype(description)


def _pack_elements(writer: Writer, array: Any, form: int) -> Node:
    description = _describe(array.dtype)
    if array.nbytes > writer.codec.max_bytes:  # Before a broadcast one is spelled out.
        raise writer.codec.too_large("send", array.nbytes)
    flat = array.ravel("F" if form == _COLUMN_MAJOR else "C")
    source = writer.blob(flat.view(np.uint8).data if flat.nbytes else b"")
    return [form, description, array.shape, source, wire.ARRAY]


@packs(np.generic, subclasses=True)
def _pack_scalar(writer: Writer, scalar: Any, depth: int) -> Node:
    return _pack_elements(writer, np.asarray(scalar), _SCALAR)


def _new_array(writer: Writer, array: Any, depth: int) -> Node:
    if array.dtype.kind == "O":
        return [array.shape, pack_items(writer, list(array.flat), depth), wire.OBJECT_ARRAY]
    return _pack_elements(writer, array, _COLUMN_MAJOR if array.flags.fnc else _ROW_MAJOR)


@packs(np.ndarray, subclasses=True)
def _pack_array(writer: Writer, array: Any, depth: int) -> Node:
    if type(array) not in (np.ndarray, np.memmap):
        raise Refusal(a(type(array)), f"send numpy.asarray() of it, {OR_TRUST}")
    view = array.ctypes.data, array.dtype, array.shape, array.strides
    return writer.shared(array, _new_array, depth, view if array.size else None)


@builds(wire.OBJECT_ARRAY)
def _build_object_array(reader: Reader, node: Node, depth: int) -> Any:
    shape, items = node
    if element_count(shape) != len(build_items(reader, items, depth)):
        raise ValueError(f"an array of shape {shape!r:.80} came with {len(items)} items")
    reader.made.append(np.fromiter(items, object, len(items)).reshape(shape))
    return reader.made[-1]


@builds(wire.ARRAY)
def _build_array(reader: Reader, node: Node, depth: int) -> Any:
    form, description, shape, source = node
    dtype = _dtype(description)
    memory = reader.take(source)
    if element_count(shape) * dtype.itemsize != len(memory):
        raise ValueError(f"an array of shape {shape!r:.80} came with {len(memory)} bytes")
    if isinstance(memory, torch.Tensor) and memory.is_cuda and find_spec("cupy"):
        array = _to_cupy(memory, dtype, shape)
    else:
        if isinstance(memory, torch.Tensor):
            memory = memory.cpu().numpy()
        array = np.ndarray(shape, dtype, memory, order="F" if form == _COLUMN_MAJOR else "C")
    if form == _SCALAR:
        return array[()]
    reader.made.append(array)
    return array


def is_cupy_array(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


def pack_cupy(writer: Writer, array: Any, depth: int) -> Node:
    view = "cupy", array.data.ptr, array.dtype, array.shape, array.strides
    return writer.shared(array, _new_cupy, depth, view if array.size else None)


def _new_cupy(writer: Writer, array: Any, depth: int) -> Node:
    """Parts are read on torch's stream, while the sender may next write on CuPy's.

    So the part is a copy, made on CuPy's stream. Each DLPack exchange orders the taker's
    current stream after the giver's.
    """
    import cupy

    description = _describe(array.dtype)
    device = array.device.id
    with torch.cuda.device(device), cupy.cuda.Device(device):
        flat = torch.empty(array.nbytes, dtype=torch.uint8, device=torch.device("cuda", device))
        if array.nbytes:
            alias = cupy.from_dlpack(flat)
            cupy.copyto(cupy.ndarray(array.shape, array.dtype, alias.data), array)
            from_dlpack(alias)
    writer.parts.append(Part(flat, array.nbytes, device))
    return [_CUPY, description, array.shape, len(writer.parts) - 1, wire.ARRAY]


def _to_cupy(flat: torch.Tensor, dtype: Any, shape: list[int]) -> Any:
    import cupy

    device = flat.device.index
    with torch.cuda.device(device), cupy.cuda.Device(device):
        if not len(flat):
            return cupy.empty(shape, dtype)
        # A copy in CuPy's own pool, since torch's would not know the streams that will use it.
        alias = cupy.from_dlpack(flat)
        array = cupy.ndarray(tuple(shape), dtype, alias.data).copy()
        from_dlpack(alias)
        return array
