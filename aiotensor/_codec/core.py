"""The walk over a value: `Writer` for one encoding, `Reader` for one decoding, and their tables.

An object that is mentioned twice must arrive as one. So both sides number shareable objects in
the order in which they are completed: a later mention is a `REF` to a number, and no message can
describe a cycle. What hashes by its contents, as a tuple does, is numbered only if it is large,
and is never a reference inside a key: hashing nested references would take exponential time.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from operator import countOf
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from aiotensor._codec import wire
from aiotensor._codec.wire import (
    INLINE_BUDGET,
    NUMBERED,
    REF,
    REGISTERED,
    Buffers,
    Node,
    Part,
    Refusal,
    TooLarge,
    part_of,
)
from aiotensor._errors import AiotensorError, DeviceError, Overloaded
from aiotensor._state.snapshot import State, current

Packer: TypeAlias = Callable[["Writer", Any, int], Node]
"""Turns a value into its node, given how many more levels may be entered."""

Builder: TypeAlias = Callable[["Reader", Node, int], Any]
"""Turns a node, less its tag, into its value."""

P = TypeVar("P", bound=Packer)
B = TypeVar("B", bound=Builder)

PACKERS: dict[type, Packer] = {}
"""By exact type."""

BASE_PACKERS: dict[type, Packer] = {}
"""By base class, for the types that `PACKERS` lacks. `object` is the last resort."""

BUILDERS: dict[int | None, Builder] = {}
MAP = None
"""The entry for maps, which have no tag."""

_RUN_NO_CLASS = frozenset(
    {MAP, REF, wire.CALL, wire.TUPLE, wire.LIST, wire.DICT, wire.PLAIN, wire.JOINED, wire.ROWS}
    | {wire.TENSOR, wire.TENSORS, wire.BYTES, NUMBERED}
)
"""The usual tags whose builders run no code of a user's, but for what their items do."""

SCALARS = frozenset({type(None), bool, int, float, str})
_CAREFUL_SCALARS = SCALARS - {int, str}
CONTAINERS = frozenset({list, dict})
"""The types of the nodes that are not their own values."""

_TRANSPARENT = CONTAINERS | {tuple, set, frozenset, bytes, torch.Tensor}

SMALL = 32
"""The most items, at all levels, in an immutable value that travels again at each mention."""

_BYTES_AN_ITEM = 128
"""With `SMALL`, text is numbered from 4 KiB, as a bytes object is."""

_LARGEST_KEY = 1 << 20
"""Items in one key, whose shared tuples are written at each mention. A choice: far past any use."""

_PLACEHOLDER = torch.empty(0, device="cpu")

_EXPANSION, _SPARE = 64, 4096
"""Adapters may allocate this many times a message's size, and this many bytes more.

A choice: parsing alone makes an empty dict of 64 bytes out of one byte.
"""

OR_TRUST = "or use trusted=True on both ends"
OR_REGISTER = f"tell both ends how it travels with at.register, {OR_TRUST}"


def packs(*types: type, subclasses: bool = False) -> Callable[[P], P]:
    """Register a packer for these types."""

    def add(packer: P) -> P:
        PACKERS.update(dict.fromkeys(types, packer))
        if subclasses:
            BASE_PACKERS.update(dict.fromkeys(types, packer))
            _packer_of_base.cache_clear()
        return packer

    return add


@lru_cache(maxsize=1024)
def _packer_of_base(cls: Any) -> Packer:
    return next(BASE_PACKERS[base] for base in cls.__mro__ if base in BASE_PACKERS)


def builds(tag: int | None) -> Callable[[B], B]:
    """Register the builder for nodes with this tag."""

    def add(builder: B) -> B:
        BUILDERS[tag] = builder
        return builder

    return add


def name_of(cls: type) -> str:
    """A class's name on the wire. A spawned process knows the main script by another name."""
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return f"{module}.{cls.__qualname__}"


def describe_type(cls: type) -> str:
    """How an error message speaks of an instance."""
    return f"an object of type {name_of(cls).removeprefix('builtins.')}"


class TooDeep(Refusal):
    def __init__(self) -> None:
        super().__init__("a value", "it is nested deeper than max_depth; flatten it")


def machine_fault(error: BaseException | None, doing: str) -> AiotensorError | None:
    """The error to raise if `error` or its cause is a lack of memory, or a device's fault."""
    for _ in range(8):  # Bounded, since causes may form a cycle.
        # torch's host allocator raises a plain RuntimeError.
        host = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
        if host or isinstance(error, MemoryError | torch.OutOfMemoryError):
            return Overloaded(f"there is no memory to {doing}: {error!r:.500}")
        if isinstance(error, DeviceError | torch.AcceleratorError):
            return DeviceError(f"can't {doing}, as the device failed: {error!r:.500}")
        error = None if error is None else error.__cause__
    return None


class Retry(Exception):
    """A shortcut turned out not to be exact for this value: encode it again without any."""


class RetryByRow(Exception):
    """A table failed: encode the value again without tables, but with the other shortcuts."""


class Crossing(Protocol):
    """Joins the graphs on the two sides of a message, for a call with `grad=True`."""

    def depart(self, tensor: torch.Tensor) -> int:
        """Number a tensor that is being sent, and that requires a gradient."""

    def arrive(self, tensor: torch.Tensor, number: int) -> torch.Tensor:
        """`tensor`, with a graph that leads back to the one that had this number."""


class CodecLike(Protocol):
    """What packers and builders use of the `Codec`, which imports them."""

    allowed: dict[str, type]
    families: frozenset[Any]
    trusted: bool
    max_depth: int
    max_bytes: int
    landed: bool
    reducer: Callable[[Any, Any], Any] | None
    crossing: Crossing | None

    def encode(self, value: Any, depth: int | None = None) -> tuple[bytes, list[Part]]: ...

    def decode(
        self, body: bytes | memoryview, buffers: Buffers, origin: str = "", depth: int | None = None
    ) -> Any: ...

    def within(self, max_bytes: int) -> "CodecLike": ...


class Writer:
    """One encoding. The class holds the initial values, which makes an instance cheap."""

    careful = False
    """Whether shortcuts are off."""
    tables = True
    """Whether lists of records may go by column."""
    scalars = SCALARS
    """The types whose values are their own nodes."""
    room = INLINE_BUDGET
    """Bytes that may still be copied into the body."""
    unnumbered: frozenset[int] | set[int] = frozenset()
    """Ids of the containers inside plain data."""
    before_objects: list[Callable[["Writer"], None]] | None = None
    """Each completes `unnumbered` with the containers that nothing but their parents hold.

    Only an object's own code, or the reading of its attributes, can reach one of those again.
    """
    pieces: tuple[Node, ...] = ()
    """For each container that is written in pieces: its parts, and where their pieces end."""
    weight = 0
    """Grows by the items of each immutable value that is written in full."""
    in_key = False
    cells = 0
    """Items of the containers that were taken in bulk."""
    spent = 0
    """Bytes that the walk has copied, and that the message will hold."""
    ran_code = False
    """Whether a user's function has run, which may have freed a tensor that was met before."""
    deferred: list[Callable[[], object]] | None = None

    def __init__(self, codec: CodecLike) -> None:
        self.codec = codec
        self.parts: list[Part] = []
        self.numbered: list[Any] = []
        """The objects, by number. So no id or address is reused during the walk."""
        self.seen: dict[Any, Any] = {}
        """Their numbers by id, or None while they are packed. Other keys hold other things."""
        self.at: dict[int, int] = {}
        """By address, the number of the first contiguous host tensor that begins there."""

    def without_shortcuts(self) -> "Writer":
        """Look at every integer and string, and take no container in bulk."""
        self.careful = True
        self.scalars = _CAREFUL_SCALARS
        return self.without_tables()

    def without_tables(self) -> "Writer":
        self.tables = False
        return self

    def pack(self, value: Any, depth: int) -> Node:
        kind: Any = type(value)
        if kind in self.scalars:
            return value
        if depth < 0:
            raise TooDeep
        if self.before_objects and kind not in _TRANSPARENT:
            self.meet_object()
        packer = PACKERS.get(kind)
        if packer is None:
            packer = _packer_of_base(kind)
        return packer(self, value, depth - 1)

    def meet_object(self) -> None:
        """Call this before asking an object what it holds."""
        actions, self.before_objects = self.before_objects or (), None
        for action in actions:
            action(self)

    def shared(self, value: object, packer: Packer, depth: int, key: object = None) -> Node:
        """The node from `packer` when `value` (or `key`) is first met, and a reference later."""
        if key is None:
            key = id(value)
        seen = self.seen
        if key in seen:
            entry = seen[key]
            if entry is None:
                raise Refusal(
                    describe_type(type(value)), f"it contains itself; break the cycle, {OR_TRUST}"
                )
            return [entry, REF]
        if key in self.unnumbered:
            raise Retry
        seen[key] = None
        node = packer(self, value, depth)
        seen[key] = len(self.numbered)
        self.numbered.append(value)
        return node

    def immutable(self, value: object, packer: Packer, depth: int, size: int = 1) -> Node:
        """`shared`, for a value of `size` items that hashes by its contents."""
        entry = self.seen.get(id(value))
        if entry is not None and not self.in_key:
            return [entry, REF]
        before = self.weight
        self.weight = before + size
        if self.in_key:
            self.spend(size if type(value) in (tuple, frozenset) else 1)
        node = packer(self, value, depth)
        weight = self.weight - before
        if weight <= SMALL:
            return node
        if self.in_key:
            if weight - size > _LARGEST_KEY:
                raise Refusal("a key", "it unfolds to over a million items; use a smaller one")
            return node
        self.seen[id(value)] = len(self.numbered)
        self.numbered.append(value)
        return [node, NUMBERED]

    def spend(self, nbytes: int) -> None:
        """Count a copy that may be far larger than the value itself."""
        self.spent += nbytes
        if self.spent > self.codec.max_bytes:
            raise TooLarge(self.spent)

    def copied(self, contents: object) -> None:
        """Count an immutable value's text, so that a long one is numbered and copied once."""
        if type(contents) is str or type(contents) is bytes:
            self.weight += len(contents) // _BYTES_AN_ITEM
            if self.in_key and len(contents) > _BYTES_AN_ITEM * SMALL:
                self.spend(len(contents))

    def once(self, value: object, to_node: Callable[[Any], Node]) -> Node:
        """The node of a long scalar. It is written at each mention, but worked out only once."""
        key = "scalar", id(value)
        if (entry := self.seen.get(key)) is None:
            entry = self.seen[key] = to_node(value), value
        return entry[0]

    def defer(self, copy: Callable[[], torch.Tensor], nbytes: int, device: int | None) -> int:
        """The index of a part that `copy` makes only once the whole message is known to fit."""
        self.parts.append(part := Part(_PLACEHOLDER, nbytes, device))
        self.once_written(lambda: setattr(part, "tensor", copy()))
        return len(self.parts) - 1

    def once_written(self, action: Callable[[], object]) -> None:
        """Call `action` only if this attempt succeeds, as a value may be walked several times."""
        if self.deferred is None:
            self.deferred = []
        self.deferred.append(action)

    def blob(self, data: bytes | bytearray | memoryview) -> Node:
        """`data` itself if it fits in the body, or else the index of a new part."""
        size = len(data)
        if size <= self.room:
            self.room -= size
            return data
        self.parts.append(part_of(data))
        return len(self.parts) - 1


class Reader:
    """One decoding. Any error but a `Refusal` means that the message is damaged."""

    in_key = False
    height = 0
    """The longest chain of numbered immutable values inside the one that is being built."""
    spent = 0
    """Bytes that adapters and `__setstate__` are reckoned to have allocated."""
    state: State | None = None
    """The thread's, before any class's own code ran: it may leave another device or stream."""
    joined: dict[int, tuple[Any, int]]
    """Of a message in pieces: each container that is yet to be used, and its levels."""

    def __init__(self, codec: CodecLike, buffers: Buffers, origin: str, size: int) -> None:
        self.size = size
        self.codec = codec
        self.buffers: list[Any] = [*buffers]
        self.origin = origin
        self.made: list[Any] = []
        """The numbered objects, by number."""

    @cached_property
    def immutables(self) -> dict[int, int]:
        """The height of each numbered value that hashes by its contents, by id."""
        return {}

    @cached_property
    def checked(self) -> dict[Any, Any]:
        """What checks have found out about values that may be mentioned again."""
        return {}

    def build(self, node: Node, depth: int) -> Any:
        kind = type(node)
        if kind is list:
            tag = node.pop()
        elif kind is dict:
            tag = MAP
        else:
            return node
        if depth < 0:
            raise TooDeep
        if tag not in _RUN_NO_CLASS and self.state is None:
            self.state = current()
        return BUILDERS[tag](self, node, depth - 1)

    def fresh(self, node: Node, depth: int, kind: type) -> Any:
        """A value of exactly `kind` that is no reference, so copying it multiplies nothing."""
        is_reference = type(node) is list and node[-1] == REF
        if is_reference or type(value := self.build(node, depth)) is not kind:
            raise ValueError(f"a {kind.__name__} is missing")
        return value

    def keep(self, values: Iterable[object], outer: int) -> None:
        """Note immutable values that were built since `height` was reset from `outer`.

        References take no depth, and hashing a long enough chain of them overflows the C stack.
        """
        height = self.height + 1
        if height > 2 * self.codec.max_depth + 2:  # A named tuple and its contents are one level.
            raise TooDeep
        self.immutables.update(dict.fromkeys(map(id, values), height))
        self.height = max(outer, height)

    def spend(self, nbytes: int, cls: type) -> None:
        """Count memory that is about to be allocated for a `cls`, on the message's word."""
        self.spent += max(nbytes, 0)
        if self.spent > self.codec.max_bytes:
            why = "once built, the value would pass the limit; raise max_message_bytes"
        elif self.spent > _EXPANSION * self.size + _SPARE:
            why = (
                f"it would take over {_EXPANSION} times the bytes that came; send less, {OR_TRUST}"
            )
        else:
            return
        raise Refusal(describe_type(cls), why)

    def take(self, source: Node) -> Any:
        """The memory that a blob names. Each part is handed out once."""
        if type(source) is bytes:
            return bytearray(source)
        if not 0 <= source < len(self.buffers) or (buffer := self.buffers[source]) is None:
            raise ValueError(f"part {source} is missing")
        self.buffers[source] = None
        return buffer

    def take_many(self, first: int, count: int) -> list[Any]:
        """`take`, for parts in a row that are all on the host."""
        buffers = self.buffers[first : first + count]
        if first < 0 or countOf(map(type, buffers), memoryview) != count:
            raise ValueError(f"some of the {count} parts from {first} on are missing")
        self.buffers[first : first + count] = [None] * count
        return buffers


@builds(REF)
def _build_reference(reader: Reader, node: Node, depth: int) -> Any:
    (number,) = node
    value = reader.made[number]
    if height := reader.immutables.get(id(value)):
        if reader.in_key:
            raise ValueError("a key holds a reference to an immutable value")
        reader.height = max(reader.height, height)
    return value


@builds(NUMBERED)
def _build_numbered(reader: Reader, node: Node, depth: int) -> Any:
    (inner,) = node
    if inner[-1] in (NUMBERED, REF):
        raise ValueError("a value is numbered twice")
    outer, reader.height = reader.height, 0
    value = reader.build(inner, depth + 1)
    reader.keep([value], outer)
    reader.made.append(value)
    return value


# Types that travel as the plain data which describes them, and that every receiver builds


class Description(NamedTuple):
    to_plain: Callable[[Any], Any]
    from_plain: Callable[[Any], Any]
    form: type


DESCRIBED: dict[str, Description] = {}

HANDLES: set[type] = set()
"""The types that keep their own packer inside a pickle too."""


def describe(
    cls: type,
    to_plain: Callable[[Any], Any],
    from_plain: Callable[[Any], Any],
    name: str,
    form: type,
) -> None:
    """Carry instances of exactly `cls` as `to_plain(instance)`, which is a new `form`."""
    DESCRIBED[name] = Description(to_plain, from_plain, form)

    def new(writer: Writer, value: Any, depth: int) -> Node:
        plain = to_plain(value)
        writer.copied(plain)
        return [name, writer.pack(plain, depth), REGISTERED]

    packs(cls)(lambda writer, value, depth: writer.immutable(value, new, depth))


@builds(REGISTERED)
def _build_registered(reader: Reader, node: Node, depth: int) -> Any:
    name, plain = node
    if name not in DESCRIBED:
        raise Refusal(f"a {name!r:.200}", "the receiver does not know that type")
    _, make, form = DESCRIBED[name]
    return make(reader.fresh(plain, depth, form))
