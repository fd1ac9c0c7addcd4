"""A shorter format for what most calls carry: a few scalars, tensors and arrays, in containers.

The general walk numbers each object in case it is mentioned again, and tracks its place for an
error's sake. For a small value that is most of the cost. This walk does neither: it declines at the
first thing that is unusual or met twice, and leaves the value to the general one.

A small body is a tree whose arrays begin with their tags. That lets msgspec check every
type and length as it parses, and copy a tensor's elements straight into the memory that it keeps.

A batched function only copies its callers' tensors into a batch, and its rows into their replies.
For it `peek_item` and `dump_rows` go between bodies and bytes, and make no tensor for a call.
"""

from collections.abc import Callable
from contextlib import suppress
from operator import countOf
from typing import Annotated, Any, TypeAlias

import msgspec
from msgspec import Meta, Struct
from numpy import dtype as numpy_dtype
from numpy import ndarray
from torch import Tensor, frombuffer, strided
from torch.overrides import has_torch_function_unary

from aiotensor import _device
from aiotensor._codec.bulk import BULK
from aiotensor._codec.core import TooDeep
from aiotensor._codec.layouts import DENSE_NAMES, bare_addresses, dense_tensor, host_tensor
from aiotensor._codec.wire import INLINE_BUDGET, MOST_DIMENSIONS, Node, Part, dump, part_of
from aiotensor._internals.address_space import ADDRESS_SPACE, bytes_of
from aiotensor._internals.extents import address_of, shortfall
from aiotensor._state import default_modes
from aiotensor._tree import identity

MARK = 0xC1
"""MessagePack never uses this byte. It begins the *other* bodies, so that a small one is written
and parsed with no copy to add or drop it."""
PREFIX = bytes([MARK])
_TENSOR, _TUPLE, _LIST, _SCALARS, _BYTES, SMALL_CALL, _PART, _ARRAY, _TEXT = range(9)

_LEVELS = 3
"""Of containers, with a call's arguments as one. A choice: a list of dicts of tensors fits."""
ARGUMENT_LEVELS = _LEVELS - 1
LEAST_DEPTH = _LEVELS + 2
"""The lowest `max_depth` that no small value passes. A call and a tensor take a level each."""
_MOST = 32
"""Containers and tensors, past which no container is begun. Each is compared with all before it."""
_LONGEST = 4096
"""Characters, bytes, or scalars in a list. With `BULK` and `_MOST`, repeated strings unfold to a
few MiB at worst."""

_NUMBER_TYPES = frozenset({type(None), bool, int, float})
_ARRAY_DTYPES = {code: numpy_dtype(code) for code in "?bBhHiIlLqQefdFD"}
"""NumPy's booleans and numbers, by their one-letter codes."""
DECLINED: Any = object()
_name_of = DENSE_NAMES.get


# Writing


def call_node(args: tuple[Any, ...], kwargs: dict[str, Any], parts: list[Part]) -> Node:
    """`small_node`, for a call."""
    if len(args) >= BULK:
        return DECLINED
    seen: list[Any] = []
    nodes = []
    for value in args:
        if (node := small_node(value, seen, parts, ARGUMENT_LEVELS)) is DECLINED:
            return node
        nodes.append(node)
    if not kwargs:
        for other in seen:
            if other is kwargs:
                return DECLINED
        return SMALL_CALL, nodes
    node = small_node(kwargs, seen, parts)
    return node if node is DECLINED else (SMALL_CALL, nodes, node)


def small_node(value: Any, seen: list[Any], parts: list[Part], levels: int = _LEVELS) -> Node:
    """The node of `value`, or `DECLINED`. `seen` has the containers so far, and tensors' addresses.

    The node borrows the memory of small host tensors. Others are added to `parts`.
    """
    kind = type(value)
    if kind is Tensor:
        if has_torch_function_unary(value):  # A mode would be told of each question below.
            with default_modes():
                return small_node(value, seen, parts)
        if value.requires_grad or value.__dict__:
            return DECLINED
        if not (address := address_of(value)):
            return _device_node(value, seen, parts)
        if address in seen or not (name := _name_of(value.dtype)):
            return DECLINED
        seen.append(address)
        if (nbytes := value.nbytes) > _LONGEST and not _takes_room(nbytes, seen):
            parts.append(Part(value, nbytes, None, address))
            return _PART, name, value.shape
        data = ADDRESS_SPACE[(start := address - 1) : start + nbytes]
        if value.ndim == 1:
            return _TENSOR, name, data
        return _TENSOR, name, data, value.shape
    if kind is dict or kind is tuple or kind is list:
        if not levels or len(seen) > _MOST:
            return DECLINED
        for other in seen:
            if other is value:
                return DECLINED
        seen.append(value)
        if len(value) >= BULK:
            return (_SCALARS, value) if kind is list and _are_scalars(value) else DECLINED
        if kind is dict:
            fields = {}
            for key, item in value.items():
                if not (len(key) <= _LONGEST if type(key) is str else type(key) is int):
                    return DECLINED
                fields[key] = node = small_node(item, seen, parts, levels - 1)
                if node is DECLINED:
                    return node
            return fields
        nodes = []
        for item in value:
            if (node := small_node(item, seen, parts, levels - 1)) is DECLINED:
                return node
            nodes.append(node)
        return _TUPLE if kind is tuple else _LIST, nodes
    if kind in _NUMBER_TYPES or (kind is str and len(value) <= _LONGEST):
        return value
    if kind is bytes and len(value) <= _LONGEST:
        return _BYTES, value
    if kind is str and len(value) > INLINE_BUDGET:
        with suppress(UnicodeEncodeError):
            parts.append(part_of(value))
            return (_TEXT,)
    if kind is ndarray:
        return _array_node(value, seen)
    if kind is _device.backend.tensor_type:
        with default_modes():
            return _device_node(value, seen, parts)
    return DECLINED


def _takes_room(nbytes: int, seen: list[Any]) -> bool:
    """Whether a tensor still fits in the body. If so, `seen` gets its place there, as a range."""
    start = 0
    for other in seen:
        if type(other) is range:
            start = other.stop
    if fits := start + nbytes <= INLINE_BUDGET:
        seen.append(range(start, start + nbytes))
    return fits


def _are_scalars(items: list[Any]) -> bool:
    """Whether a list is not too long, and has only numbers or only strings."""
    if len(items) > _LONGEST:
        return False
    if type(items[0]) is not str:
        return _NUMBER_TYPES.issuperset(map(type, items))
    return countOf(map(type, items), str) == len(items) and sum(map(len, items)) <= INLINE_BUDGET


def _array_node(array: Any, seen: list[Any]) -> Node:
    """The node of a small array of numbers that lie in order."""
    dtype, key = array.dtype, identity(array)  # In `seen`, an array would be compared by element.
    # Another byte order, or metadata, makes a dtype another object.
    if _ARRAY_DTYPES.get(code := dtype.char) is not dtype or key in seen:
        return DECLINED
    if not (0 < array.nbytes <= INLINE_BUDGET and array.flags.c_contiguous):
        return DECLINED
    seen.append(key)
    return _ARRAY, code, array.data, array.shape


def _device_node(tensor: Tensor, seen: list[Any], parts: list[Part]) -> Node:
    """The node of a tensor that is nothing but its elements, in order, on the backend's device."""
    device = _device.backend.device_of(tensor)
    if device is None or tensor.layout is not strided or tensor.is_nested or tensor.requires_grad:
        return DECLINED
    dtype = tensor.dtype
    if dtype not in DENSE_NAMES or dtype.is_complex or tensor.is_neg():
        return DECLINED
    try:
        address, nbytes = tensor.data_ptr(), tensor.nbytes
    except RuntimeError:  # It wraps another, as inside `vmap`.
        return DECLINED
    placed = address > tensor.storage_offset() * dtype.itemsize
    if not (nbytes and placed and tensor.is_contiguous()) or address in seen or shortfall(tensor):
        return DECLINED
    seen.append(address)
    parts.append(Part(tensor, nbytes, device))
    return _PART, DENSE_NAMES[dtype], tensor.shape


def marked(tree: Node) -> bytes:
    """The body of one of the general walk's trees."""
    return PREFIX + dump(tree)


def has_small_rows(batch: Tensor) -> bool:
    """Whether each of a dense tensor's rows has elements, and would go into a body."""
    return 0 < batch.nbytes <= len(batch) * INLINE_BUDGET


def elements_of_rows(batch: Any) -> memoryview | None:
    """The memory of a host tensor that `has_small_rows`, and is nothing but that memory."""
    plain = bare_addresses([batch])[0] and has_small_rows(batch)
    return bytes_of(batch) if plain else None


def dump_rows(like: Tensor, elements: memoryview) -> list[bytes]:
    """A body for each row in `elements`. They are like the rows of `like`, which are small."""
    name, shape = DENSE_NAMES[like.dtype], like.shape[1:]
    starts = range(0, len(elements), step := shape.numel() * like.itemsize)
    last = () if len(shape) == 1 else (shape,)
    body = dump((_TENSOR, name, elements[:step], *last))
    end, rows = len(body) - sum(len(dump(each)) for each in last), bytes(elements)
    head, tail = body[: end - step], body[end:]
    return [head + rows[at : at + step] + tail for at in starts]


# Reading. msgspec checks a declared length against its bound before it allocates anything.


class _Node(Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    pass


_Size: TypeAlias = Annotated[int, Meta(gt=0)]
_Shape: TypeAlias = Annotated[tuple[_Size, ...], Meta(max_length=MOST_DIMENSIONS)]
_FEW = Meta(max_length=BULK - 1)


class _Tensor(_Node, tag=_TENSOR):
    dtype: str
    data: bytearray
    shape: _Shape | None = None
    """None for one dimension."""


class _Array(_Node, tag=_ARRAY):
    dtype: str
    data: bytearray
    shape: _Shape


class _Part(_Node, tag=_PART):
    """A tensor whose elements are the message's next part."""

    dtype: str
    shape: _Shape


class _Tuple(_Node, tag=_TUPLE):
    items: "Annotated[list[_Value], _FEW]"


class _List(_Tuple, tag=_LIST):
    pass


class _Scalars(_Node, tag=_SCALARS):
    items: Annotated[list[int | float | bool | str | None], Meta(max_length=_LONGEST)]


class _Bytes(_Node, tag=_BYTES):
    items: bytes


class _Text(_Node, tag=_TEXT):
    """A string whose UTF-8 is the message's next part."""


def _value_type(levels: int) -> Any:
    """An alias can't mention itself, so maps inside maps are spelled out."""
    value: Any = _Tensor | _Array | _Part | _Tuple | _List | _Scalars | _Bytes | _Text
    value |= int | float | bool | str | None
    return value | Annotated[dict[str | int, _value_type(levels - 1)], _FEW] if levels else value  # type: ignore[misc]


_Value: Any = _value_type(_LEVELS)


class _Call(_Node, tag=SMALL_CALL):
    args: Annotated[list[_Value], _FEW]
    kwargs: Annotated[dict[str | int, _Value], _FEW] | None = None


parse_small = msgspec.msgpack.Decoder(_Call | _Value).decode
_DTYPES = {name: dtype for dtype, name in DENSE_NAMES.items()}
_NODE_TYPES = frozenset({_Tensor, _Array, _Part, _Tuple, _List, _Scalars, _Bytes, _Text, dict})


def build_small(node: Any, parts: Any, depth: int) -> Any:
    """The value of a parsed node. `parts` are those not yet used, the next one last.

    Anything that this raises but `TooDeep` means damage.
    """
    kind = type(node)
    if kind is _Tensor and depth >= 0:
        if node.shape is None:  # torch refuses no bytes, and part of an element.
            return frombuffer(node.data, dtype=_DTYPES[node.dtype])
        return host_tensor(node.data, node.dtype, node.shape)
    if kind is _Call:
        if len(node.args) == 1 and node.kwargs is None:
            return (build_small(node.args[0], parts, depth - 2),), {}
        args = []
        for item in node.args:
            args.append(build_small(item, parts, depth - 2))
        if node.kwargs is None:
            return tuple(args), {}
        return tuple(args), build_small(node.kwargs, parts, depth - 1)
    if kind not in _NODE_TYPES:
        return node
    if depth < 0:
        raise TooDeep
    if kind is dict:
        for key, item in node.items():
            node[key] = build_small(item, parts, depth - 1)
        return node
    if kind is _Array:
        array: Any = ndarray(node.shape, _ARRAY_DTYPES[node.dtype], node.data)
        if array.nbytes != len(node.data):  # NumPy refuses only too few.
            raise ValueError(f"an array of shape {node.shape!r:.80} came with other bytes")
        return array
    if kind is _Part or kind is _Text:
        if not parts:
            raise ValueError("a part is missing")
        if kind is _Text:
            return str(parts.pop(), "utf-8")
        return dense_tensor(parts.pop(), node.dtype, node.shape)
    if kind is _Scalars or kind is _Bytes:
        return node.items
    items = []
    for item in node.items:
        items.append(build_small(item, parts, depth - 1))
    return items if kind is _List else tuple(items)


class _Unbuilt(_Node, tag=_TENSOR):
    dtype: str
    data: bytes
    shape: _Shape | None = None


class _OneArgument(_Node, tag=SMALL_CALL):
    args: tuple[_Unbuilt | Annotated[dict[str, _Unbuilt], _FEW]]


_parse_item = msgspec.msgpack.Decoder(_OneArgument).decode


class EncodedItem:
    """A call's only argument, a tensor or a dict of them, before it is checked or built.

    Two with equal signatures differ only in their `elements`, which are each tensor's bytes. So
    once one has been built, all that was learned from it holds for the other.
    """

    __slots__ = ("_body", "_decode", "_origin", "elements", "signature")

    def __init__(self, item: Any, decode: Callable[..., Any], body: bytes, origin: str) -> None:
        self._decode, self._body, self._origin = decode, body, origin
        elements: list[Any] = []
        signature: tuple[Any, ...] = ()
        for key, node in item.items() if type(item) is dict else ((None, item),):
            elements.append(node.data)
            signature += key, node.dtype, node.shape, len(node.data)
        self.elements, self.signature = elements, signature

    def build(self) -> Any:
        """The argument itself. Raises `CodecError`."""
        (item,), _ = self._decode(self._body, (), self._origin)
        return item


def peek_item(body: bytes, decode: Callable[..., Any], origin: str) -> EncodedItem | None:
    """The argument in a call's body, if that is small and has no other."""
    try:
        return EncodedItem(_parse_item(body).args[0], decode, body, origin)
    except (msgspec.DecodeError, ValueError, RecursionError):  # It is left to `decode`.
        return None
