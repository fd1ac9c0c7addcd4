"""NumPy and CuPy arrays, and NumPy's scalars and dtypes.

Elements travel as bytes only if the dtype is nothing but a layout of them. An array of objects
travels item by item, and no message can turn bytes into pointers.
"""

import copyreg
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from aiotensor._codec import wire
from aiotensor._codec.containers import build_items, pack_items
from aiotensor._codec.core import OR_TRUST, Reader, Writer, builds, describe_type, packs
from aiotensor._codec.plans import set_state
from aiotensor._codec.wire import Node, Refusal, element_count, part_of

_SCALAR, _ROW_MAJOR, _COLUMN_MAJOR, _CUPY = range(4)


def is_plain_dtype(dtype: Any) -> bool:
    """Whether a dtype is NumPy's own, holds no pointers, and has nothing but its layout.

    Its kind doesn't tell: those of other packages, such as bfloat16, borrow NumPy's letters.
    """
    if dtype.metadata is not None or dtype.hasobject or dtype.type.__module__ != "numpy":
        return False
    if dtype.kind != "V":
        return dtype.kind in "biufcmMSU"
    if dtype.subdtype:
        return is_plain_dtype(dtype.base)
    fields = (dtype.fields or {}).values()
    plain = all(len(field) == 2 and is_plain_dtype(field[0]) for field in fields)
    return plain and dtype.type in (np.void, np.record)


def _holds_objects(dtype: Any) -> bool:
    return dtype.kind == "O" and dtype.metadata is None


def _describe(dtype: Any) -> Node:
    if not is_plain_dtype(dtype):
        raise Refusal(f"the NumPy dtype {dtype}", f"convert to a plain dtype, {OR_TRUST}")
    if dtype.subdtype:
        return [_describe(dtype.base), dtype.shape]
    if dtype.names is None:
        # `longlong` is a type of its own, with the size of `int64`.
        return dtype.str[0] + dtype.char if dtype.char in "qQ" else dtype.str
    fields = [[name, _describe(dtype[name]), dtype.fields[name][1]] for name in dtype.names]
    return [fields, dtype.itemsize, dtype.isalignedstruct, dtype.type is np.record]


def _dtype(description: Node) -> Any:
    if type(description) is str:
        dtype = np.dtype(description)
    elif len(description) == 2:
        dtype = np.dtype((_dtype(description[0]), tuple(description[1])))
    else:
        fields, itemsize, aligned, record = description
        layout: Any = {
            "names": [name for name, _, _ in fields],
            "formats": [_dtype(inner) for _, inner, _ in fields],
            "offsets": [offset for _, _, offset in fields],
            "itemsize": itemsize,
        }
        dtype = np.dtype(layout, align=bool(aligned))
        dtype = np.dtype((np.record, dtype)) if record else dtype
    if dtype.hasobject:
        raise ValueError("an array of pointers came as bytes")
    return dtype


@packs(np.dtype, subclasses=True)
def _pack_dtype(writer: Writer, dtype: Any, depth: int) -> Node:
    return ["O" if _holds_objects(dtype) else _describe(dtype), wire.NUMPY_DTYPE]


@builds(wire.NUMPY_DTYPE)
def _build_dtype(reader: Reader, node: Node, depth: int) -> Any:
    (description,) = node
    return np.dtype(object) if description == "O" else _dtype(description)


def _bytes_in_order(array: Any, form: int) -> Any:
    flat = np.asarray(array).ravel("F" if form == _COLUMN_MAJOR else "C")
    return flat.view(np.uint8).data if flat.nbytes else b""


def _pack_elements(writer: Writer, array: Any, form: int) -> Node:
    description = _describe(array.dtype)
    if array.nbytes <= writer.room or array.flags.forc:
        source = writer.blob(_bytes_in_order(array, form))
    else:
        source = writer.defer(
            lambda: part_of(_bytes_in_order(array, form)).tensor, array.nbytes, None
        )
    return [form, type(array) is np.memmap, description, array.shape, source, wire.ARRAY]


@packs(np.generic, subclasses=True)
def _pack_scalar(writer: Writer, scalar: Any, depth: int) -> Node:
    if type(scalar).__module__ != "numpy":
        raise Refusal(
            describe_type(type(scalar)), f"convert it to one of NumPy's own types, {OR_TRUST}"
        )
    if scalar.nbytes > writer.room:
        writer.spend(scalar.nbytes)
    return _pack_elements(writer, np.asarray(scalar), _SCALAR)


def _new_array(writer: Writer, array: Any, depth: int) -> Node:
    by_column = array.flags.fnc
    if not _holds_objects(array.dtype):
        return _pack_elements(writer, array, _COLUMN_MAJOR if by_column else _ROW_MAJOR)
    if not array.flags.forc:  # It may be a broadcast, and is about to be expanded.
        writer.spend(array.nbytes if 0 in array.strides else array.size)
    items = pack_items(writer, list((array.T if by_column else array).flat), depth)
    return [array.shape, by_column, items, wire.OBJECT_ARRAY]


@packs(np.ndarray, subclasses=True)
def _pack_array(writer: Writer, array: Any, depth: int) -> Node:
    if type(array) not in (np.ndarray, np.memmap):
        raise Refusal(describe_type(type(array)), f"send numpy.asarray() of it, {OR_TRUST}")
    view = None
    # Dtypes that differ only in their metadata are equal.
    if array.size and (is_plain_dtype(array.dtype) or _holds_objects(array.dtype)):
        view = type(array), array.ctypes.data, array.dtype, array.shape, array.strides
    return writer.shared(array, _new_array, depth, view)


def reduce_array(array: Any) -> Any:
    """How an array is pickled, so that its elements stay outside and it keeps its attributes."""
    cls, dtype = type(array), array.dtype
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
    stock = all(getattr(cls, hook) is getattr(np.ndarray, hook) for hook in hooks)
    if not stock or cls in copyreg.dispatch_table:
        return NotImplemented
    if cls is not np.ndarray:
        state = None if cls is np.memmap else object.__getstate__(array)
        return np.ndarray.view, (np.asarray(array), cls), state, None, None, set_state
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    return np.ndarray.view, (array.view(f"V{dtype.itemsize}"), dtype)


@builds(wire.OBJECT_ARRAY)
def _build_object_array(reader: Reader, node: Node, depth: int) -> Any:
    shape, by_column, items = node
    if element_count(shape) != len(build_items(reader, items, depth)):
        raise ValueError(f"an array of shape {shape!r:.80} came with {len(items)} items")
    flat = np.fromiter(items, object, len(items))
    reader.made.append(flat.reshape(shape, order="F" if by_column else "C"))
    return reader.made[-1]


@builds(wire.ARRAY)
def _build_array(reader: Reader, node: Node, depth: int) -> Any:
    form, mapped, description, shape, source = node
    dtype = _dtype(description)
    memory = reader.take(source)
    if element_count(shape) * dtype.itemsize != len(memory):
        raise ValueError(f"an array of shape {shape!r:.80} came with {len(memory)} bytes")
    if isinstance(memory, torch.Tensor) and memory.is_cuda and find_spec("cupy"):
        array = _to_cupy(memory, dtype, shape)
    else:
        if isinstance(memory, torch.Tensor):
            memory = memory.cpu().numpy()
        elif type(memory) is memoryview:
            # Given a memoryview, `ndarray` keeps only the object behind it, and ends the export.
            memory = np.frombuffer(memory, np.uint8)
        array = np.ndarray(shape, dtype, memory, order="F" if form == _COLUMN_MAJOR else "C")
        if mapped:  # With no file behind it, as after pickling.
            array = array.view(np.memmap)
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
    description = _describe(array.dtype)
    source = writer.defer(partial(_from_cupy, array), array.nbytes, array.device.id)
    return [_CUPY, False, description, array.shape, source, wire.ARRAY]


def _from_cupy(array: Any) -> torch.Tensor:
    """Parts are read on torch's stream, while the sender may next write on CuPy's.

    So the part is a copy, made on CuPy's stream. Each DLPack exchange orders the taker's
    current stream after the giver's.
    """
    import cupy

    device = array.device.id
    with torch.cuda.device(device), cupy.cuda.Device(device):
        flat = torch.empty(array.nbytes, dtype=torch.uint8, device=torch.device("cuda", device))
        if array.nbytes:
            alias = cupy.from_dlpack(flat)
            cupy.copyto(cupy.ndarray(array.shape, array.dtype, alias.data), array)
            from_dlpack(alias)
    return flat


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
