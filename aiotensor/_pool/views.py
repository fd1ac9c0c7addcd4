"""How `shallow` takes tensors and arrays apart: as memory, and views of that memory.

Views that share memory in the parent must share it in a worker, whenever each of them arrives. So
a storage, or an array that owns its elements, is an object of its own, and a view only refers to
it. New contents are written into the memory that the worker has, where every view sees them.
"""

import functools
import io
import pickle
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, UntypedStorage

from aiotensor._codec.arrays import is_cupy_array
from aiotensor._internals.attachments import gradient_hooks, set_gradient_hooks
from aiotensor._internals.extents import require_elements
from aiotensor._internals.serialization import make_subclass, view_base


class Leaf(NamedTuple):
    """Marks a value that the codec carries beside the pickle."""

    value: Any


def bytes_of(memory: Any) -> Tensor:
    """All of a storage, or of a contiguous array."""
    if isinstance(memory, np.ndarray):
        return torch.from_numpy(_array_bytes(memory))
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def _array_bytes(array: Any) -> Any:
    return array.reshape(-1, order="A").view(np.uint8)


def is_memory(obj: object) -> bool:
    return type(obj) is UntypedStorage or type(obj) is np.ndarray


def span(obj: Any) -> range | None:
    """The addresses of an array or storage that may share them with one of the other kind."""
    if (
        type(obj) is np.ndarray
        and obj.flags.forc
        and _owner(obj) is obj
        and not obj.dtype.hasobject
    ):
        return range(obj.ctypes.data, obj.ctypes.data + obj.nbytes)
    if type(obj) is UntypedStorage and obj.device.type == "cpu" and not obj.resizable():
        return range(obj.data_ptr(), obj.data_ptr() + obj.nbytes())
    return None


def reduce_alias(obj: Any, memory: Any, offset: int) -> tuple[Any, ...]:
    """For an array or a storage that lies `offset` bytes into `memory`."""
    if type(obj) is UntypedStorage:
        return _storage_in, (memory, offset, obj.nbytes())
    return _array_in, (memory, offset, obj.shape, obj.strides, obj.dtype, obj.flags.writeable)


def reduce_storage(storage: UntypedStorage) -> tuple[Any, ...]:
    data = bytes_of(storage)
    return _storage, (Leaf(data[:0]),), Leaf(data), None, None, _fill_storage


def _owner(array: Any) -> Any:
    base = array.base
    return base if type(base) is np.ndarray and base.flags.forc and array.size else array


def reduce_array(array: Any) -> tuple[Any, ...]:
    if (owner := _owner(array)) is not array:
        return reduce_alias(array, owner, array.ctypes.data - owner.ctypes.data)
    order = "F" if array.flags.fnc else "C"
    state = Leaf(array), array.flags.writeable
    return np.empty, (array.shape, array.dtype, order), state, None, None, _fill_array


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements are just what its storage holds."""
    cls: Any = type(tensor)
    if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__ or tensor.layout != torch.strided:
        return False
    special = tensor.is_nested or tensor.is_quantized or tensor.is_meta
    return not (special or tensor.is_neg() or tensor.is_conj())


def reduce_tensor(tensor: Any) -> Any:
    cls: Any = type(tensor)
    if cls.__reduce_ex__ not in (Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__):
        return NotImplemented
    if not is_dense(tensor):
        return identity, (Leaf(tensor),)
    require_elements(tensor)
    place = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if tensor.is_leaf:
        view = tensor.untyped_storage(), tensor.dtype, *place
        autograd = tensor.requires_grad, _grad_dtype(tensor), gradient_hooks(tensor)
        state = view, autograd, tuple(vars(tensor).items())
        return _tensor, (cls,), state, None, None, _fill_tensor
    base = view_base(tensor)
    if base is not None and base.is_leaf and base.dtype is tensor.dtype:
        return _view_with_grad, (base, *place)
    return identity, (Leaf(tensor),)


def gradient_of(tensor: Tensor) -> dict[str, Tensor]:
    """Its `.grad`, by name. That is no part of its contents, since both ends may assign to it."""
    if not tensor.is_leaf or (grad := tensor.grad) is None:
        return {}
    # Assigning to `.data` may leave one behind that no longer fits, and that torch would refuse.
    fits = grad.dtype == (_grad_dtype(tensor) or grad.dtype) and grad.device == tensor.device
    return {"grad": grad} if fits and (tensor.is_nested or grad.shape == tensor.shape) else {}


def _grad_dtype(tensor: Tensor) -> torch.dtype | None:
    """None allows any. In torch 2.9 it can't be chosen."""
    return getattr(tensor, "grad_dtype", tensor.dtype)


def bytes_to_hash(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return _array_bytes(leaf if leaf.flags.forc else leaf.copy())
    if is_cupy_array(leaf):
        return pickle.dumps(leaf)
    require_elements(leaf)
    if is_dense(leaf) and leaf.dtype is torch.uint8 and leaf.is_contiguous():
        # Not `numpy()`, after which a storage can never be resized.
        return np.from_dlpack(leaf.cpu()) if leaf.numel() else b""
    file = io.BytesIO()
    torch.save(leaf.detach(), file, pickle_module=cloudpickle)
    return file.getvalue()


# What shells and contents call


def identity(obj: object) -> object:
    return obj


def _storage(like: Tensor) -> UntypedStorage:
    return like.new_empty(0).untyped_storage()


def _fill_storage(storage: UntypedStorage, data: Tensor) -> None:
    if storage.nbytes() != data.numel():
        storage.resize_(data.numel())
    # Handlers may have other streams than this thread's, before the write and after it.
    synchronize = functools.partial(torch.get_device_module(data.device).synchronize, data.device)
    synchronize()
    bytes_of(storage).copy_(data)
    synchronize()


def _storage_in(memory: Any, offset: int, nbytes: int) -> UntypedStorage:
    return torch.from_numpy(_array_bytes(memory)[offset : offset + nbytes]).untyped_storage()


def _array_in(memory: Any, offset: int, shape: Any, strides: Any, dtype: Any, writes: bool) -> Any:
    data = _array_bytes(memory) if type(memory) is np.ndarray else bytes_of(memory).numpy()
    array = np.ndarray(shape, dtype, data, offset, strides)
    array.flags.writeable &= writes
    return array


def _fill_array(array: Any, state: tuple[Any, bool]) -> None:
    array.flags.writeable = True
    array[...], array.flags.writeable = state


def _tensor(cls: type[Tensor]) -> Tensor:
    return make_subclass(cls, torch.empty(0))


def _fill_tensor(tensor: Any, state: tuple[Any, Any, Any]) -> None:
    (storage, dtype, shape, strides, offset), (requires_grad, grad_dtype, hooks), attributes = state
    tensor.requires_grad = False
    empty = torch.empty(0, dtype=dtype, device=storage.device)
    tensor.data = empty.set_(storage, offset, shape, strides)
    tensor.requires_grad = requires_grad
    if _grad_dtype(tensor) != grad_dtype:
        tensor.grad, tensor.grad_dtype = None, grad_dtype
    set_gradient_hooks(tensor, hooks)
    tensor.__dict__ = dict(attributes)


def _view_with_grad(base: Tensor, *place: Any) -> Tensor:
    with torch.enable_grad():
        return base.as_strided(*place)
