"""Carries a message as a transport would, and compares values exactly."""

import enum
import struct
from collections import deque

import numpy as np
import torch

from aiotensor._codec import MAX_BODY, Codec, wire
from aiotensor._codec.small import PREFIX

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def flat_bytes(tensor):
    """A private copy of a tensor's elements, in row-major order, as flat uint8."""
    if not tensor.numel():
        return tensor.new_empty(0, dtype=torch.uint8)
    same_bits = tensor.view(_INTEGERS.get(tensor.itemsize, tensor.dtype))
    copy = same_bits.clone(memory_format=torch.contiguous_format)
    return copy.as_strided([copy.numel()], [1]).view(torch.uint8)


def land(parts, to_host=False):
    buffers = []
    for part in parts:
        assert not (part.tensor.requires_grad or part.tensor.is_conj() or part.tensor.is_neg())
        flat = flat_bytes(part.tensor)
        assert len(flat) == part.nbytes
        on_host = part.device is None or to_host
        buffers.append(memoryview(bytearray(flat.cpu().numpy())) if on_host else flat)
    return buffers


def carry(value, sender=None, receiver=None, origin="", to_host=False, **both):
    body, parts = (sender or Codec(**both)).encode(value)
    assert type(body) is bytes and len(body) <= MAX_BODY
    return (receiver or Codec(**both)).decode(memoryview(body), land(parts, to_host), origin)


def tree_of(body):
    """The node of a body that the general walk wrote."""
    assert body.startswith(PREFIX)
    return wire.parse(body[1:])


def size_of(value, **options):
    body, parts = Codec(**options).encode(value)
    return len(body) + sum(part.nbytes for part in parts)


def bits(tensor):
    plain = tensor.detach().cpu().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    return flat_bytes(plain).numpy().tobytes()


def picture(value):
    """Something that is equal for two values only if their types, order and bits are."""
    kind = type(value)
    if isinstance(value, enum.Enum):
        return value
    if isinstance(value, torch.Tensor):
        return kind, value.dtype, value.shape, value.requires_grad, bits(value)
    if isinstance(value, np.ndarray | np.generic):
        content = picture(value.tolist()) if value.dtype.hasobject else value.tobytes()
        return kind, value.dtype, value.shape, content
    if kind in (float, complex):
        return kind, struct.pack("dd", value.real, value.imag)
    attributes = picture(vars(value)) if kind.__dictoffset__ else None
    if isinstance(value, dict):
        return kind, [(picture(k), picture(v)) for k, v in value.items()], attributes
    if isinstance(value, list | tuple | deque):
        return kind, [picture(item) for item in value], attributes
    if isinstance(value, set | frozenset):
        return kind, sorted(repr(picture(item)) for item in value), attributes
    return kind, attributes or value


def sharing(value, numbers=None):
    """Which of the lists, dicts and tensors in plain containers are one object."""
    numbers = {} if numbers is None else numbers
    if not isinstance(value, list | dict | tuple | torch.Tensor):
        return None
    if id(value) in numbers:
        return numbers[id(value)]
    if not isinstance(value, tuple):
        numbers[id(value)] = len(numbers)
    if isinstance(value, torch.Tensor):
        return value.stride()
    return [sharing(item, numbers) for item in (value.values() if type(value) is dict else value)]


def check(value, **options):
    arrived = carry(value, **options)
    assert picture(arrived) == picture(value)
    return arrived
