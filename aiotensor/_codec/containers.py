"""Python's own containers and scalars, item by item, and the arguments of a call.

MessagePack alone would turn a tuple into a list, copy a list that is mentioned twice, and reject
a long integer. These nodes keep types and sharing. When an item is refused, each container adds
its index or key to the error, which so names the item's place.
"""

from collections import Counter
from contextlib import suppress
from typing import Any

from torch import Tensor

from aiotensor._codec import wire
from aiotensor._codec.bulk import BULK, pack_bulk
from aiotensor._codec.core import CONTAINERS, MAP, Reader, Writer, builds, packs
from aiotensor._codec.many_tensors import build_tensors, pack_tensors
from aiotensor._codec.plain import pack_plain
from aiotensor._codec.wire import Node, Refusal

_LONG = 4096
"""The length past which a bytes object is worth numbering, and may be a part: one page."""

_MANY = 64
"""The length from which other containers take a list's shortcuts. A choice: past `SMALL`, so that
such a tuple is numbered, and enough to repay a scan that fails."""

_STR = frozenset({str})
_KEY = "[{!r:.60}]"


def pack_items(writer: Writer, items: Any, depth: int) -> list[Node]:
    scalars = writer.scalars
    if len(items) >= BULK and scalars.issuperset(map(type, items)):
        writer.cells += len(items)
        return list(items)
    pack = writer.pack
    nodes = []
    try:
        for item in items:
            nodes.append(item if type(item) in scalars else pack(item, depth))
    except Refusal as refusal:
        refusal.steps.append(f"[{len(nodes)}]")
        raise
    return nodes


def _pack_spliced(writer: Writer, items: Any, depth: int) -> list[Node] | None:
    """In place of the nodes of many items: one for a list of them, if that has a shortcut."""
    if len(items) < _MANY:
        return None
    # A key's tuple is not numbered, so what only it holds may yet be met again.
    if writer.in_key or type(items) not in (list, tuple):
        items = [*items]
    if (node := pack_bulk(writer, items, depth)) is None:
        return None
    writer.numbered.append(items)
    return [[node, wire.SPLICED]]


def _spliced(nodes: Node) -> Node | None:
    """The list's node, if `nodes` came from `_pack_spliced`."""
    if len(nodes) == 1 and type(only := nodes[0]) is list and only[-1] == wire.SPLICED:
        return only[0]
    return None


def pack_many(writer: Writer, items: Any, depth: int) -> list[Node]:
    """`pack_items`, with the shortcuts of a list."""
    return _pack_spliced(writer, items, depth) or pack_items(writer, items, depth)


def build_items(reader: Reader, nodes: Node, depth: int) -> list[Any]:
    """Replace each of `nodes` by its value."""
    if type(nodes) is not list:
        raise ValueError("a list of nodes is missing")
    if whole := _spliced(nodes):
        if whole[-1] == wire.LIST:  # That would nest, and take no depth.
            raise ValueError("a list is spliced into a list")
        nodes[:] = reader.fresh(whole, depth + 1, list)
        return nodes
    if len(nodes) >= BULK and CONTAINERS.isdisjoint(map(type, nodes)):
        return nodes
    index = 0
    try:
        for node in nodes:
            if type(node) in CONTAINERS:
                nodes[index] = reader.build(node, depth)
            index += 1
    except Refusal as refusal:
        refusal.steps.append(f"[{index}]")
        raise
    return nodes


def _pack_fields(writer: Writer, fields: Any, depth: int, step: str) -> Node:
    """The node of a dict's values, under its keys as they are."""
    scalars = writer.scalars
    pack = writer.pack
    nodes = {}
    try:
        for key, item in fields.items():
            nodes[key] = item if type(item) in scalars else pack(item, depth)
    except Refusal as refusal:
        refusal.steps.append(step.format(key))
        raise
    return nodes


def _build_fields(reader: Reader, nodes: Node, depth: int, step: str) -> Any:
    """Replace each value of the dict `nodes` by what it stands for."""
    try:
        for key, node in nodes.items():
            if type(node) in CONTAINERS:
                nodes[key] = reader.build(node, depth)
    except Refusal as refusal:
        refusal.steps.append(wire.printable(step.format(key)))
        raise
    return nodes


def pack_attributes(writer: Writer, attributes: dict[str, Any], depth: int) -> Node:
    if not _STR.issuperset(map(type, attributes)):
        raise Refusal("an object", "the name of one of its attributes is not a string")
    return _pack_fields(writer, attributes, depth, ".{:.60}")


def build_attributes(reader: Reader, node: Node, depth: int) -> dict[str, Any]:
    if type(node) is not dict or not _STR.issuperset(map(type, node)):
        raise ValueError("an object's attributes are missing")
    _build_fields(reader, node, depth, ".{:.60}")
    return node


def _pack_keys(writer: Writer, keys: Any, depth: int) -> list[Node]:
    outer, writer.in_key = writer.in_key, True
    nodes = pack_many(writer, keys, depth)
    writer.in_key = outer
    return nodes


def _build_keys(reader: Reader, keys: Node, depth: int) -> None:
    """`build_items`, for values that are about to be hashed."""
    if type(keys) is list and CONTAINERS.isdisjoint(map(type, keys)):
        return
    # Of MessagePack's own scalars, under 256 have any one hash.
    are_scalars = (whole := _spliced(keys)) and whole[-1] in (wire.PLAIN, wire.JOINED)
    outer, reader.in_key = reader.in_key, True
    build_items(reader, keys, depth)
    reader.in_key = outer
    # Many keys of one hash would take quadratic time to insert. Allow 256 probes a key, on average.
    if len(keys) > 256 and not (are_scalars or reader.codec.trusted):
        hashes = list(map(hash, keys))
        if len(set(hashes)) < len(keys) - 256:
            steps = sum(n * n for n in Counter(hashes).values())
            if steps > 256 * len(keys):
                raise Refusal("a set or dict", "too many of its keys have one hash; use a list")


def _pack_tensors(writer: Writer, value: Any, depth: int) -> Node | None:
    """The node of a long container, if it begins with a tensor and `pack_tensors` takes it."""
    first = next(iter(value.values() if type(value) is dict else value))
    if type(first) is not Tensor or depth < 0 or writer.careful:
        return None
    return pack_tensors(writer, value, lambda others: _pack_fields(writer, others, depth, _KEY))


@builds(wire.TENSORS)
def _build_tensors(reader: Reader, node: Node, depth: int) -> Any:
    return build_tensors(reader, node, depth, lambda rest: _build_fields(reader, rest, depth, _KEY))


def _new_tuple(writer: Writer, value: tuple[Any, ...], depth: int) -> Node:
    if len(value) >= BULK and (tensors := _pack_tensors(writer, value, depth)):
        return tensors
    node = (pack_items if len(value) < _MANY else pack_many)(writer, value, depth)
    node.append(wire.TUPLE)
    return node


@builds(wire.TUPLE)
def _build_tuple(reader: Reader, node: Node, depth: int) -> Any:
    return tuple(build_items(reader, node, depth))


def _new_list(writer: Writer, value: list[Any], depth: int) -> Node:
    if len(value) >= BULK and (
        whole := _pack_tensors(writer, value, depth) or pack_bulk(writer, value, depth)
    ):
        return whole
    node = pack_items(writer, value, depth)
    node.append(wire.LIST)
    return node


@builds(wire.LIST)
def _build_list(reader: Reader, node: Node, depth: int) -> Any:
    reader.made.append(build_items(reader, node, depth))
    return node


def _new_dict(writer: Writer, value: dict[Any, Any], depth: int) -> Node:
    if len(value) >= BULK and (plain := pack_plain(writer, value, depth)):
        return plain
    is_map = not writer.careful and _STR.issuperset(map(type, value))
    if is_map and len(value) >= BULK and (tensors := _pack_tensors(writer, value, depth)):
        return tensors
    if is_map and len(value) < _MANY:
        return _pack_fields(writer, value, depth, _KEY)
    try:
        keys = _pack_keys(writer, value, depth)
    except Refusal as refusal:
        refusal.steps.append(".keys()")
        raise
    try:
        return [keys, pack_many(writer, value.values(), depth), wire.DICT]
    except Refusal as refusal:
        _name_key(refusal, [*value])
        raise


def _name_key(refusal: Refusal, keys: list[Any]) -> None:
    """Its last step is an index among a dict's values."""
    with suppress(ValueError, IndexError):
        refusal.steps[-1] = wire.printable(_KEY.format(keys[int(refusal.steps[-1][1:-1])]))


@builds(MAP)
def _build_map(reader: Reader, node: Node, depth: int) -> Any:
    reader.made.append(_build_fields(reader, node, depth, _KEY))
    return node


@builds(wire.DICT)
def _build_dict(reader: Reader, node: Node, depth: int) -> Any:
    keys, values = node
    _build_keys(reader, keys, depth)
    try:
        value = dict(zip(keys, build_items(reader, values, depth), strict=True))
    except Refusal as refusal:
        _name_key(refusal, keys)
        raise
    if len(value) != len(keys):
        raise Refusal("a dict", "two of its keys arrive as one; use other keys")
    reader.made.append(value)
    return value


def _new_set(writer: Writer, value: set[Any] | frozenset[Any], depth: int) -> Node:
    return [*_pack_keys(writer, value, depth), wire.SET if type(value) is set else wire.FROZENSET]


@builds(wire.SET)
def _build_set(reader: Reader, node: Node, depth: int) -> Any:
    _build_keys(reader, node, depth)
    reader.made.append(set(node))
    return reader.made[-1]


@builds(wire.FROZENSET)
def _build_frozenset(reader: Reader, node: Node, depth: int) -> Any:
    _build_keys(reader, node, depth)
    return frozenset(node)


def _new_bytes(writer: Writer, value: bytes | bytearray, depth: int) -> Node:
    return [writer.blob(value), wire.BYTES if type(value) is bytes else wire.BYTEARRAY]


@packs(bytes)
def _pack_bytes(writer: Writer, value: bytes, depth: int) -> Node:
    return value if len(value) <= _LONG else writer.shared(value, _new_bytes, depth)


@builds(wire.BYTES)
def _build_bytes(reader: Reader, node: Node, depth: int) -> Any:
    (source,) = node
    reader.made.append(bytes(memoryview(reader.take(source))))
    return reader.made[-1]


@builds(wire.BYTEARRAY)
def _build_bytearray(reader: Reader, node: Node, depth: int) -> Any:
    (source,) = node
    reader.made.append(bytearray(memoryview(reader.take(source))))
    return reader.made[-1]


_NEW: dict[type, Any] = {list: _new_list, dict: _new_dict, set: _new_set, bytearray: _new_bytes}


@packs(tuple, frozenset)
def _pack_immutable(writer: Writer, value: Any, depth: int) -> Node:
    packer = _new_tuple if type(value) is tuple else _new_set
    return writer.immutable(value, packer, depth, len(value))


@packs(*_NEW)
def _pack_mutable(writer: Writer, value: Any, depth: int) -> Node:
    return writer.shared(value, _NEW[type(value)], depth)


@packs(int)
def _pack_int(writer: Writer, value: int, depth: int) -> Node:
    if -(1 << 63) <= value < 1 << 64:
        return value
    return writer.once(value, _int_node)


def _int_node(value: int) -> Node:
    return [value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True), wire.BIG_INT]


@builds(wire.BIG_INT)
def _build_int(reader: Reader, node: Node, depth: int) -> Any:
    (data,) = node
    return int.from_bytes(memoryview(data), "little", signed=True)


@packs(str)
def _pack_str(writer: Writer, value: str, depth: int) -> Node:
    if value.isascii():
        return value
    return writer.once(value, _str_node)


def _str_node(value: str) -> Node:
    try:
        value.encode()
    except UnicodeEncodeError:
        return [value.encode(errors="surrogatepass"), wire.SURROGATE_STR]
    return value


@builds(wire.SURROGATE_STR)
def _build_str(reader: Reader, node: Node, depth: int) -> Any:
    (data,) = node
    return bytes.decode(data, errors="surrogatepass")


def pack_call(writer: Writer, call: tuple[tuple[Any, ...], dict[str, Any]], depth: int) -> Node:
    """A whole message of the form `(args, kwargs)`, in one node."""
    args, kwargs = call
    step = "[0]"
    try:
        node = pack_items(writer, args, depth - 2)
        step = "[1]"
        mentioned = kwargs or id(kwargs) in writer.seen or id(kwargs) in writer.unnumbered
        node += writer.pack(kwargs, depth - 1) if mentioned else None, wire.CALL
    except Refusal as refusal:
        refusal.steps.append(step)
        raise
    return node


@builds(wire.CALL)
def _build_call(reader: Reader, node: Node, depth: int) -> Any:
    kwargs = node.pop()
    step = "[0]"
    try:
        args = tuple(build_items(reader, node, depth - 1))
        step = "[1]"
        return args, {} if kwargs is None else reader.build(kwargs, depth)
    except Refusal as refusal:
        refusal.steps.append(step)
        raise
