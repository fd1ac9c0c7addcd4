"""A shortcut for what most calls carry: a few scalars and small host tensors, in plain containers.

The general walk numbers each object in case it is mentioned again, and tracks its place for an
error's sake. For a small value that is most of the cost. This walk does neither: it declines at the
first thing that is unusual or met twice, and leaves the value to the general one. What it writes is
made of the same nodes, so a receiver can't tell the two apart.

A batched function only copies its callers' tensors into a batch, and its rows into their replies.
For it `peek_item` and `dump_rows` go between bodies and bytes, and make no tensor for a call.
"""

from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any, Literal

import msgspec
from torch import Tensor

from aiotensor._codec.bulk import BULK
from aiotensor._codec.layouts import DENSE_NAMES
from aiotensor._codec.wire import CALL, INLINE_BUDGET, LIST, TENSOR, TUPLE, Node, dump, skim
from aiotensor._internals.address_space import ADDRESS_SPACE, bytes_of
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


def has_small_rows(batch: Tensor) -> bool:
    """Whether each of a dense tensor's rows has elements, and would go into a body."""
    return 0 < batch.nbytes <= len(batch) * INLINE_BUDGET


def elements_of_rows(batch: Any) -> memoryview | None:
    """The memory of a host tensor that `has_small_rows`, and is nothing but that memory."""
    plain = type(batch) is Tensor and _address_of(batch) and has_small_rows(batch)
    return bytes_of(batch) if plain else None


def dump_rows(like: Tensor, elements: memoryview) -> list[bytes]:
    """A body for each row in `elements`. They are like the rows of `like`, which are small."""
    name, shape = DENSE_NAMES[like.dtype], like.shape[1:]
    starts = range(0, len(elements), step := shape.numel() * like.itemsize)
    return [dump((name, shape, elements[at : at + step], None, TENSOR)) for at in starts]


def _address_of(tensor: Tensor) -> int:
    """Where a tensor's elements lie in row-major order, if it is nothing but those. Otherwise 0."""
    if keys_of(tensor).raw_repr() not in ORDINARY or tensor.requires_grad or tensor.__dict__:
        return 0
    address = tensor.data_ptr()
    # A storage that has been freed starts at address 0.
    placed = address > tensor.storage_offset() * tensor.itemsize
    return address if placed and tensor.is_contiguous() else 0


def _node(value: Any, sizes: dict[int, int], levels: int) -> Node:
    """`sizes` notes each tensor's bytes by its address, and 0 by each container's id."""
    kind = type(value)
    if kind is Tensor:
        address = _address_of(value)
        if not address or address in sizes or not 0 < (nbytes := value.nbytes) <= INLINE_BUDGET:
            return _DECLINED
        sizes[address] = nbytes
        data = ADDRESS_SPACE[address - 1 : address - 1 + nbytes]
        return DENSE_NAMES[value.dtype], value.shape, data, None, TENSOR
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


class _Inline(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """The node of a tensor whose elements are in the body, in row-major order."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
    order: None
    tag: Literal[0]  # TENSOR


_parse_item = msgspec.msgpack.Decoder(tuple[_Inline | dict[str, _Inline], None, Literal[8]]).decode
"""A `CALL` with one argument, and no keyword arguments."""
_data, _traits = attrgetter("data"), attrgetter("dtype", "shape")


class EncodedItem:
    """A call's only argument, a tensor or a dict of them, before it is checked or built.

    Two with equal signatures differ only in their `elements`, which are each tensor's bytes. So
    once one has been built, all that was learned from it holds for the other.
    """

    __slots__ = ("_body", "_decode", "_origin", "elements", "signature")

    def __init__(self, item: Any, decode: Callable[..., Any], body: bytes, origin: str) -> None:
        keys, nodes = (item, item.values()) if type(item) is dict else ((), (item,))
        self.elements: list[Any] = [*map(_data, nodes)]
        self.signature: Hashable = *keys, *map(_traits, nodes), *map(len, self.elements)
        self._decode, self._body, self._origin = decode, body, origin

    def build(self) -> Any:
        """The argument itself. Raises `CodecError`."""
        (item,), _ = self._decode(self._body, (), self._origin)
        return item


def peek_item(body: bytes, decode: Callable[..., Any], origin: str) -> EncodedItem | None:
    """The argument in a call's body, if that has no other and needs no parts."""
    try:
        skim(body)
        return EncodedItem(_parse_item(body)[0], decode, body, origin)
    except (msgspec.DecodeError, ValueError, RecursionError):  # `decode` will say what is wrong.
        return None
