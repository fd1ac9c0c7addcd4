"""A shortcut for what most calls carry: a few scalars and small host tensors, in plain containers.

The general walk numbers each object in case it is mentioned again, and tracks its place for an
error's sake. For a small value that is most of the cost. This walk does neither: it declines at the
first thing that is unusual or met twice, and leaves the value to the general one. What it writes is
made of the same nodes, so a receiver can't tell the two apart.
"""

from typing import Any

from torch import Tensor

from aiotensor._codec.bulk import BULK
from aiotensor._codec.layouts import DENSE_NAMES
from aiotensor._codec.wire import CALL, INLINE_BUDGET, LIST, TENSOR, TUPLE, Node, dump
from aiotensor._internals.address_space import ADDRESS_SPACE
from aiotensor._internals.dispatch_keys import ORDINARY, keys_of

_LEVELS = 3
"""Of containers, with a call's arguments as one. A choice: a list of dicts of tensors fits."""
LEAST_DEPTH = _LEVELS + 2
"""The lowest `max_depth` that no small value passes. A call and a tensor take a level each."""
_LONGEST_TEXT = 4096
"""Characters. With `BULK` and `_LEVELS`, repeated strings unfold to a few MiB at worst."""

_NUMBERS = frozenset({type(None), bool, int, float})
_DECLINED: Any = object()


def dump_small(value: Any, is_call: bool) -> bytes | None:
    """The body of `value`, which may be a call's `(args, kwargs)`, or None if it is not small."""
    sizes: dict[int, int] = {}
    if is_call:
        args, kwargs = value
        tree = _node(args, sizes, _LEVELS)
        if tree is _DECLINED or id(kwargs) in sizes:
            return None
        tree[-1] = last = _node(kwargs, sizes, _LEVELS) if kwargs else None
        tree.append(CALL)
    else:
        tree = last = _node(value, sizes, _LEVELS)
    if last is _DECLINED or (len(sizes) > 1 + is_call and sum(sizes.values()) > INLINE_BUDGET):
        return None
    try:
        return dump(tree)
    except (OverflowError, UnicodeEncodeError):  # A long integer, or a lone surrogate.
        return None


def _node(value: Any, sizes: dict[int, int], levels: int) -> Node:
    """`sizes` notes each tensor's bytes by its address, and 0 by each container's id."""
    kind = type(value)
    if kind is Tensor:
        if keys_of(value).raw_repr() not in ORDINARY or value.requires_grad or value.__dict__:
            return _DECLINED
        nbytes = value.nbytes
        if not 0 < nbytes <= INLINE_BUDGET or not value.is_contiguous():
            return _DECLINED
        address, dtype = value.data_ptr(), value.dtype
        # A storage that has been freed starts at address 0.
        if address in sizes or address <= value.storage_offset() * dtype.itemsize:
            return _DECLINED
        sizes[address] = nbytes
        data = ADDRESS_SPACE[address - 1 : address - 1 + nbytes]
        return DENSE_NAMES[dtype], value.shape, data, None, TENSOR
    if kind is tuple or kind is dict or kind is list:
        if not levels or len(value) >= BULK or (identity := id(value)) in sizes:
            return _DECLINED
        sizes[identity] = 0
        if kind is dict:
            fields = {}
            for key, item in value.items():
                if type(key) is not str or len(key) > _LONGEST_TEXT:
                    return _DECLINED
                fields[key] = node = _node(item, sizes, levels - 1)
                if node is _DECLINED:
                    return node
            return fields
        items = []
        for item in value:
            if (node := _node(item, sizes, levels - 1)) is _DECLINED:
                return node
            items.append(node)
        items.append(TUPLE if kind is tuple else LIST)
        return items
    if kind in _NUMBERS or (kind is str and len(value) <= _LONGEST_TEXT):
        return value
    return _DECLINED
