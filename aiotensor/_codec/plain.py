"""Python's own containers and scalars."""

from collections import Counter
from gc import get_referents
from itertools import chain, compress, repeat
from operator import is_
from typing import Any

from aiotensor._codec import wire
from aiotensor._codec.walk import MAP, SCALARS, Reader, Retry, TooDeep, Writer, builds, packs
from aiotensor._codec.wire import Node, Refusal

_BULK = 8
"""The length from which a container is worth scanning for the bulk path."""

_LEAVES = SCALARS | {bytes}
_NESTS = frozenset({list, dict})
_PLAIN = _LEAVES | _NESTS
_STR = frozenset({str})
_TUPLE = frozenset({tuple})
_KEY = "[{!r:.60}]"
_flatten = chain.from_iterable


def _only(kind: type, level: list[Any], kinds: set[type]) -> list[Any]:
    if kind not in kinds:
        return []
    if len(kinds) == 1:
        return level
    return list(compress(level, map(is_, map(type, level), repeat(kind))))


def _is_plain(writer: Writer, value: Any, depth: int) -> bool:
    """Whether MessagePack carries `value` exactly: a tree of unshared lists, dicts and leaves.

    It goes level by level, so that every loop runs in C.
    """
    first = next(iter(value.values() if type(value) is dict else value))
    if writer.careful or type(first) not in _PLAIN:
        return False
    inner: set[int] = set()
    level = value if type(value) is list else [*value, *value.values()]
    while not (kinds := set(map(type, level))) <= _LEAVES:
        depth -= 1
        if depth < -1 or not kinds <= _PLAIN:
            return False
        lists, dicts = _only(list, level, kinds), _only(dict, level, kinds)
        expected = len(inner) + len(lists) + len(dicts)
        inner.update(map(id, lists), map(id, dicts))
        if len(inner) != expected or not _LEAVES.issuperset(map(type, _flatten(dicts))):
            return False
        level = [*_flatten(lists), *_flatten(map(dict.values, dicts))]
    if inner:
        if not inner.isdisjoint(writer.unnumbered) or not writer.seen.keys().isdisjoint(inner):
            raise Retry
        if isinstance(writer.unnumbered, set):
            writer.unnumbered |= inner
        else:
            writer.unnumbered = inner
    return True


@builds(wire.PLAIN)
def _build_plain(reader: Reader, node: Node, depth: int) -> Any:
    (value,) = node
    if type(value) not in _NESTS:
        raise ValueError("a bulk node holds no container")
    # The collector's view of a new list or dict is its items, and it has none of a leaf.
    level = value if type(value) is list else get_referents(value)
    while level := get_referents(*level):
        depth -= 1
        if depth < -1:
            raise TooDeep
    reader.made.append(value)
    return value


def pack_items(writer: Writer, items: Any, depth: int) -> list[Node]:
    scalars = writer.scalars
    if len(items) >= _BULK and scalars.issuperset(map(type, items)):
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


def build_items(reader: Reader, nodes: Node, depth: int) -> list[Any]:
    """Replace each of `nodes` by its value."""
    if type(nodes) is not list:
        raise ValueError("a list of nodes is missing")
    if len(nodes) >= _BULK and _NESTS.isdisjoint(map(type, nodes)):
        return nodes
    index = 0
    try:
        for node in nodes:
            if type(node) in _NESTS:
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
            if type(node) in _NESTS:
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


def _check_hashes(keys: list[Any]) -> None:
    """Many keys of one hash would take quadratic time to insert."""
    if len(keys) > 256 and not _STR.issuperset(map(type, keys)):
        hashes = list(map(hash, keys))
        if len(set(hashes)) < len(keys) - 256:
            steps = sum(n * n for n in Counter(hashes).values())
            if steps > 256 * len(keys):
                raise Refusal("a set or dict", "too many of its keys have one hash; use a list")


@packs(tuple)
def _pack_tuple(writer: Writer, value: tuple[Any, ...], depth: int) -> Node:
    node = pack_items(writer, value, depth)
    node.append(wire.TUPLE)
    return node


@builds(wire.TUPLE)
def _build_tuple(reader: Reader, node: Node, depth: int) -> Any:
    return tuple(build_items(reader, node, depth))


def _new_list(writer: Writer, value: list[Any], depth: int) -> Node:
    if len(value) >= _BULK and _is_plain(writer, value, depth):
        return [value, wire.PLAIN]
    if len(value) >= _BULK and depth >= 0 and (rows := _pack_rows(writer, value)):
        return rows
    node = pack_items(writer, value, depth)
    node.append(wire.LIST)
    return node


def _pack_rows(writer: Writer, value: list[Any]) -> Node | None:
    """The node of a list of equally long tuples of scalars, if `value` is one."""
    if _TUPLE.issuperset(map(type, value)) and len(set(map(len, value))) == 1:
        cells = list(_flatten(value))
        if cells and writer.scalars.issuperset(map(type, cells)):
            return [len(value[0]), cells, wire.ROWS]
    return None


@builds(wire.ROWS)
def _build_rows(reader: Reader, node: Node, depth: int) -> Any:
    width, cells = node
    if not 0 < width <= len(cells):
        raise ValueError("rows are wider than all their cells")
    if depth < 0 or not _NESTS.isdisjoint(map(type, cells)):
        raise TooDeep
    reader.made.append(list(zip(*[iter(cells)] * width, strict=True)))
    return reader.made[-1]


@builds(wire.LIST)
def _build_list(reader: Reader, node: Node, depth: int) -> Any:
    reader.made.append(build_items(reader, node, depth))
    return node


def _new_dict(writer: Writer, value: dict[Any, Any], depth: int) -> Node:
    if len(value) >= _BULK and _is_plain(writer, value, depth):
        return [value, wire.PLAIN]
    if not writer.careful and _STR.issuperset(map(type, value)):
        return _pack_fields(writer, value, depth, _KEY)
    try:
        keys = pack_items(writer, value, depth)
    except Refusal as refusal:
        refusal.steps.append(".keys()")
        raise
    return [keys, list(_pack_fields(writer, value, depth, _KEY).values()), wire.DICT]


@builds(MAP)
def _build_map(reader: Reader, node: Node, depth: int) -> Any:
    reader.made.append(_build_fields(reader, node, depth, _KEY))
    return node


@builds(wire.DICT)
def _build_dict(reader: Reader, node: Node, depth: int) -> Any:
    keys, values = node
    _check_hashes(build_items(reader, keys, depth))
    value = dict(zip(keys, values, strict=True))
    if len(value) != len(keys):
        raise Refusal("a dict", "two of its keys arrive as one; use other keys")
    return _build_map(reader, value, depth)


def _new_set(writer: Writer, value: set[Any] | frozenset[Any], depth: int) -> Node:
    return [*pack_items(writer, value, depth), wire.SET if type(value) is set else wire.FROZENSET]


@builds(wire.SET)
def _build_set(reader: Reader, node: Node, depth: int) -> Any:
    _check_hashes(build_items(reader, node, depth))
    reader.made.append(set(node))
    return reader.made[-1]


@builds(wire.FROZENSET)
def _build_frozenset(reader: Reader, node: Node, depth: int) -> Any:
    _check_hashes(build_items(reader, node, depth))
    return frozenset(node)


def _new_bytes(writer: Writer, value: bytes | bytearray, depth: int) -> Node:
    return [writer.blob(value), wire.BYTES if type(value) is bytes else wire.BYTEARRAY]


@packs(bytes)
def _pack_bytes(writer: Writer, value: bytes, depth: int) -> Node:
    return value if len(value) <= wire.MAX_INLINE else writer.shared(value, _new_bytes, depth)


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
packs(frozenset)(_new_set)


@packs(*_NEW)
def _pack_mutable(writer: Writer, value: Any, depth: int) -> Node:
    return writer.shared(value, _NEW[type(value)], depth)


@packs(int)
def _pack_int(writer: Writer, value: int, depth: int) -> Node:
    if -(1 << 63) <= value < 1 << 64:
        return value
    return [value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True), wire.BIG_INT]


@builds(wire.BIG_INT)
def _build_int(reader: Reader, node: Node, depth: int) -> Any:
    (data,) = node
    return int.from_bytes(memoryview(data), "little", signed=True)


@packs(str)
def _pack_str(writer: Writer, value: str, depth: int) -> Node:
    try:
        value.encode()
    except UnicodeEncodeError:
        return [value.encode(errors="surrogatepass"), wire.ROUGH_STR]
    return value


@builds(wire.ROUGH_STR)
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
        node += writer.pack(kwargs, depth - 1) if kwargs else None, wire.CALL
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
