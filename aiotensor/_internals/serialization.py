"""What taking a value apart, or making one again, needs beyond the public interfaces."""

import copyreg
import ctypes
import sys
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aiotensor._internals import startup_check

_HEAP_TYPE, _IMMUTABLE_TYPE, _NO_INSTANCES = 1 << 9, 1 << 8, 1 << 7
"""`Py_TPFLAGS_HEAPTYPE`, `_IMMUTABLETYPE` and `_DISALLOW_INSTANTIATION` in CPython's object.h."""


def is_native(cls: type) -> bool:
    """Whether a class is compiled code, whose instances may hold state that Python can't see."""
    flags = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE | _NO_INSTANCES)
    return flags != _HEAP_TYPE or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


class _Alias:
    """Describes memory to NumPy, and keeps its owner alive."""

    def __init__(self, owner: object, address: int, nbytes: int) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (address, False), "shape": (nbytes,), "typestr": "u1"}


def writable_alias(data: str | bytes | bytearray | memoryview) -> Any:
    """A buffer on the memory of `data`, which it keeps alive and from being resized.

    It only claims to be writable, so that `torch.frombuffer` takes bytes with no copy or warning.
    A string's memory is its UTF-8, which CPython makes once at most, and then keeps with it.
    """
    if isinstance(data, str):
        size = ctypes.c_ssize_t()
        return np.asarray(_Alias(data, _utf8_of(data, size), size.value))
    owner = np.frombuffer(data, np.uint8)
    return np.asarray(_Alias(owner, owner.ctypes.data, len(data)))


def view_base(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of. Nothing public tells."""
    return tensor._base


def clear_cached_sizes(tensor: Tensor) -> None:
    """Drop what torch caches among a wrapper subclass's attributes, as its own pickling does."""
    tensor._clear_non_serializable_cached_data()


# These classes are looked up among the loaded modules: importing them is slow, and if a module
# isn't loaded then no such tensor exists. So tests/codec/test_whole.py checks them, not start-up.


def _is(tensor: Tensor, module: str, name: str) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def is_pending(tensor: Tensor) -> bool:
    """Whether `tensor` stands for the result of a functional collective."""
    return _is(tensor, "_functional_collectives", "AsyncCollectiveTensor")


def is_dtensor(tensor: Tensor) -> bool:
    return _is(tensor, "tensor", "DTensor")


def is_sharded(tensor: Tensor) -> bool:
    return _is(tensor, "_shard.sharded_tensor", "ShardedTensor")


def _check() -> None:
    if not is_native(dict) or is_native(type("Plain", (dict,), {})):
        raise ValueError("a class's flags don't tell whether it is compiled")
    aliases = {bytes(writable_alias(each)) for each in ("é", "é".encode())}
    if len(uninitialized_bytearray(None, 3)) != 3 or aliases != {"é".encode()}:
        raise ValueError("a buffer made through ctypes is wrong")
    with torch.inference_mode(False):  # An inference tensor's views have no base.
        tensor = torch.empty(2, device="cpu")
        if view_base(tensor[1:]) is not tensor or view_base(tensor) is not None:
            raise ValueError("a view's base is wrong")
        clear_cached_sizes(tensor)
        if type(make_subclass(torch.nn.Parameter, tensor)) is not torch.nn.Parameter:
            raise ValueError("a subclass's instance is wrong")


with startup_check("the calls that serialization makes"):
    uninitialized_bytearray = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_char_p, ctypes.c_ssize_t
    )(("PyByteArray_FromStringAndSize", ctypes.pythonapi))
    """Called with `(None, n)`. `bytearray(n)` would write zeros to all its pages."""

    _size = ctypes.POINTER(ctypes.c_ssize_t)
    _utf8_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, _size)(
        ("PyUnicode_AsUTF8AndSize", ctypes.pythonapi)
    )

    make_subclass = Tensor._make_subclass
    """A tensor of a subclass that is no view, with none of that class's code run."""

    PICKLE_CONSTRUCTORS = [
        vars(copyreg)[name] for name in ("__newobj__", "__newobj_ex__", "_reconstructor")
    ]
    """What `object.__reduce_ex__` names to make an instance. Stored pickles name them too."""

    _check()
