"""The state of one encoding and of one decoding, and the tables that they dispatch on.

Both sides number shareable objects in the order in which they are completed, so a later
mention is a `REF` to a number and no message can describe a cycle.
"""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from aiotensor._codec.wire import (
    INLINE_BUDGET,
    MAX_INLINE,
    REF,
    Buffers,
    Node,
    Part,
    Refusal,
    part_of,
)

Packer: TypeAlias = Callable[["Writer", Any, int], Node]
"""Turns a value into its node, given how many more levels may be entered."""

Builder: TypeAlias = Callable[["Reader", Node, int], Any]
"""Turns a node, less its tag, into its value."""

P = TypeVar("P", bound=Packer)
B = TypeVar("B", bound=Builder)

PACKERS: dict[type, Packer] = {}
"""By exact type. The entry for `object` takes every type that has none."""

BUILDERS: dict[int | None, Builder] = {}
MAP = None
"""The entry for maps, which have no tag."""

SCALARS = frozenset({type(None), bool, int, float, str})
_CAREFUL_SCALARS = SCALARS - {int, str}


def packs(*types: type) -> Callable[[P], P]:
    def add(packer: P) -> P:
        PACKERS.update(dict.fromkeys(types, packer))
        return packer

    return add


def builds(tag: int | None) -> Callable[[B], B]:
    def add(builder: B) -> B:
        BUILDERS[tag] = builder
        return builder

    return add


def name_of(cls: type) -> str:
    """A class's name on the wire. A spawned process knows the main script by another name."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def too_deep() -> Refusal:
    return Refusal("a value", "it is nested deeper than the limit; flatten it")


class Retry(Exception):
    """A shortcut turned out not to be exact for this value: encode it again, carefully."""


class Writer:
    """One encoding. The class holds the initial values, which makes an instance cheap."""

    trusted = False
    careful = False
    scalars = SCALARS
    """The types whose values are their own nodes."""
    room = INLINE_BUDGET
    count = 0
    """How many objects are numbered."""
    unnumbered: frozenset[int] | set[int] = frozenset()
    """Ids of the containers inside `PLAIN` nodes."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        # Entries hold their object, so that no id or address is reused during the walk.
        self.seen: dict[Any, tuple[int, object] | None] = {}

    def take_care(self) -> None:
        """Look at every integer and string, and take no container in bulk."""
        self.careful = True
        self.scalars = _CAREFUL_SCALARS

    def pack(self, value: Any, depth: int) -> Node:
        kind = type(value)
        if kind in self.scalars:
            return value
        if depth < 0:
            raise too_deep()
        return (PACKERS.get(kind) or PACKERS[object])(self, value, depth - 1)

    def shared(self, value: object, packer: Packer, depth: int) -> Node:
        """The node from `packer` when `value` is first met, and a reference after that."""
        key = id(value)
        seen = self.seen
        if key in seen:
            entry = seen[key]
            if entry is None:
                raise Refusal(
                    f"a {name_of(type(value))}",
                    "it contains itself; break the cycle, or use trusted=True on both ends",
                )
            return [entry[0], REF]
        if key in self.unnumbered:
            raise Retry
        seen[key] = None
        node = packer(self, value, depth)
        seen[key] = self.count, value
        self.count += 1
        return node

    def blob(self, data: bytes | bytearray) -> Node:
        """`data` itself if it fits in the body, or else the index of a new part."""
        size = len(data)
        if size <= MAX_INLINE and size <= self.room:
            self.room -= size
            return data
        self.parts.append(part_of(data))
        return len(self.parts) - 1


class Reader:
    """One decoding. Any error but a `Refusal` means that the message is damaged."""

    __slots__ = ("allowed", "buffers", "made", "origin", "trusted")

    def __init__(
        self, buffers: Buffers, origin: str, allowed: dict[str, type], trusted: bool
    ) -> None:
        self.buffers: list[Any] = [*buffers]
        self.origin = origin
        self.allowed = allowed
        self.trusted = trusted
        self.made: list[Any] = []

    def build(self, node: Node, depth: int) -> Any:
        kind = type(node)
        if kind is list:
            if depth < 0:
                raise too_deep()
            return BUILDERS[node.pop()](self, node, depth - 1)
        if kind is dict:
            if depth < 0:
                raise too_deep()
            return BUILDERS[MAP](self, node, depth - 1)
        return node

    def take(self, source: Node) -> Any:
        """The memory that a blob names. Each part is handed out once, so nothing multiplies."""
        if type(source) is bytes:
            return bytearray(source)
        buffer = self.buffers[source]
        if buffer is None or source < 0:
            raise ValueError(f"part {source} is used twice")
        self.buffers[source] = None
        return buffer

    def find(self, name: str) -> Any:
        """The allowed class called `name`."""
        cls = self.allowed.get(name)
        if cls is None:
            short = name.rpartition(".")[2]
            raise Refusal(
                f"a {name!r:.200}",
                f"the receiver does not allow that type; give it allow=[{repr(short)[1:-1]:.80}], "
                "or name the type in the function's annotations",
            )
        return cls


@builds(REF)
def _build_reference(reader: Reader, node: Node, depth: int) -> Any:
    (number,) = node
    return reader.made[number]
