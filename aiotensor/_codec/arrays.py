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
from aiotensor._codec.adapted import pack_adapted
from aiotensor._codec.adapters.table import adapter_of
from aiotensor._codec.classes import find_class, is_importable
from aiotensor._codec.containers import build_items, pack_many
from aiotensor._codec.core import (
    OR_REGISTER,
    OR_TRUST,
    SCALARS,
    Reader,
    Writer,
    builds,
    describe_type,
    name_of,
    packs,
)
from aiotensor._codec.plans import set_state
from aiotensor._codec.wire import Node, Refusal, element_count, part_of

_SCALAR, _ROW_MAJOR, _COLUMN_MAJOR, _CUPY = range(4)

_STRING_OPTIONS = "coerce", "na_object"
_USER_DEFINED = 2
"""A value of `dtype.isbuiltin`."""
_NOT_JUST_BITS = 0x07
"""`NPY_ITEM_REFCOUNT`, `NPY_LIST_PICKLE` and `NPY_ITEM_IS_POINTER`, in NumPy's ndarraytypes.h."""


def is_plain_dtype(dtype: Any) -> bool:
    """Whether a dtype holds no pointers, and has nothing but its layout.

    Its kind doesn't tell: those of other packages, such as bfloat16, borrow NumPy's letters.
    """
    if dtype.metadata is not None or dtype.hasobject:
        return False
    if dtype.type.__module__ != "numpy":
        return _is_foreign(dtype) and is_importable(dtype.type)
    if dtype.kind != "V":
        return dtype.kind in "biufcmMSU"
    if dtype.subdtype:
        return is_plain_dtype(dtype.base)
    fields = (dtype.fields or {}).values()
    plain = all(len(field) == 2 and is_plain_dtype(field[0]) for field in fields)
    return plain and dtype.type in (np.void, np.record)


def _is_foreign(dtype: Any) -> bool:
    """Whether another package has added this dtype to NumPy, as so many bits for each element."""
    return bool(dtype.isbuiltin == _USER_DEFINED and not dtype.flags & _NOT_JUST_BITS)


def _holds_objects(dtype: Any) -> bool:
    return dtype.kind == "O" and dtype.metadata is None


def _describe(dtype: Any) -> Node:
    if not is_plain_dtype(dtype):
        raise Refusal(f"the NumPy dtype {dtype}", f"convert to a plain dtype, {OR_TRUST}")
    if _is_foreign(dtype):
        return [name_of(dtype.type)]
    if dtype.subdtype:
        return [_describe(dtype.base), dtype.shape]
    if dtype.names is None:
        # `longlong` is a type of its own, with the size of `int64`.
        return dtype.str[0] + dtype.char if dtype.char in "qQ" else dtype.str
    fields = [[name, _describe(dtype[name]), dtype.fields[name][1]] for name in dtype.names]
    return [fields, dtype.itemsize, dtype.isalignedstruct, dtype.type is np.record]


def _dtype(reader: Reader, description: Node) -> Any:
    if type(description) is str:
        dtype = np.dtype(description)
    elif len(description) == 1:
        dtype = _foreign_dtype(reader, description[0])
    elif len(description) == 2:
        dtype = np.dtype((_dtype(reader, description[0]), tuple(description[1])))
    else:
        fields, itemsize, aligned, record = description
        layout: Any = {
            "names": [name for name, _, _ in fields],
            "formats": [_dtype(reader, inner) for _, inner, _ in fields],
            "offsets": [offset for _, _, offset in fields],
            "itemsize": itemsize,
        }
        dtype = np.dtype(layout, align=bool(aligned))
        dtype = np.dtype((np.record, dtype)) if record else dtype
    if dtype.hasobject:
        raise ValueError("an array of pointers came as bytes")
    return dtype


def _foreign_dtype(reader: Reader, name: str) -> Any:
    scalar = find_class(reader, name)
    if scalar is None:
        package = name.partition(".")[0]
        raise Refusal(
            f"the NumPy dtype {name!r:.200}",
            f"the receiver has not imported it; import {package!r:.100} there",
        )
    if not (issubclass(scalar, np.generic) and _is_foreign(dtype := np.dtype(scalar))):
        raise ValueError(f"{name!r:.200} is no dtype of another package")
    return dtype


@packs(np.dtype, subclasses=True)
def _pack_dtype(writer: Writer, dtype: Any, depth: int) -> Node:
    return ["O" if _holds_objects(dtype) else _describe(dtype), wire.NUMPY_DTYPE]


@builds(wire.NUMPY_DTYPE)
def _build_dtype(reader: Reader, node: Node, depth: int) -> Any:
    (description,) = node
    return np.dtype(object) if description == "O" else _dtype(reader, description)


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
    if type(scalar) is not scalar.dtype.type:
        raise Refusal(
            describe_type(type(scalar)), f"convert it to one of NumPy's own types, {OR_TRUST}"
        )
    if scalar.nbytes > writer.room:
        writer.spend(scalar.nbytes)
    return _pack_elements(writer, np.asarray(scalar), _SCALAR)


def _new_array(writer: Writer, array: Any, depth: int) -> Node:
    by_column = array.flags.fnc
    strings = _string_options(array.dtype)
    if strings is None and not _holds_objects(array.dtype):
        return _pack_elements(writer, array, _COLUMN_MAJOR if by_column else _ROW_MAJOR)
    if not array.flags.forc:  # It may be a broadcast, and is about to be expanded.
        writer.spend(array.nbytes if 0 in array.strides else array.size)
    items = pack_many(writer, list((array.T if by_column else array).flat), depth)
    return [array.shape, by_column, strings, items, wire.OBJECT_ARRAY]


def _string_options(dtype: Any) -> dict[str, Any] | None:
    """The arguments of a `StringDType`, if this is one and they are scalars."""
    if dtype.kind != "T":
        return None
    options = {name: getattr(dtype, name) for name in _STRING_OPTIONS if hasattr(dtype, name)}
    return options if SCALARS.issuperset(map(type, options.values())) else None


@packs(np.ndarray, subclasses=True)
def _pack_array(writer: Writer, array: Any, depth: int) -> Node:
    cls: Any = type(array)
    if cls is not np.ndarray and cls is not np.memmap:
        if adapter_of(cls):
            return pack_adapted(writer, array, depth)
        raise Refusal(describe_type(cls), f"send numpy.asarray() of it, {OR_REGISTER}")
    # By identity, and not by address: pandas' frames share views only until one is written to.
    return writer.shared(array, _new_array, depth)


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
    shape, by_column, strings, items = node
    if element_count(shape) != len(build_items(reader, items, depth)):
        raise ValueError(f"an array of shape {shape!r:.80} came with {len(items)} items")
    flat: Any = np.fromiter(items, object, len(items))
    if strings is not None:
        if not SCALARS.issuperset(map(type, [*items, *strings.values()])):
            raise ValueError("an array of strings came with other items")
        flat = flat.astype(np.dtypes.StringDType(**strings))
    reader.made.append(flat.reshape(shape, order="F" if by_column else "C"))
    return reader.made[-1]


@builds(wire.ARRAY)
def _build_array(reader: Reader, node: Node, depth: int) -> Any:
    form, mapped, description, shape, source = node
    dtype = _dtype(reader, description)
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
