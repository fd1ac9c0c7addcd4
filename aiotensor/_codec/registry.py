"""Types that travel as the plain data which describes them, and that every receiver builds."""

from collections.abc import Callable
from typing import Any, TypeVar

from aiotensor._codec.walk import Reader, Writer, builds, name_of, packs
from aiotensor._codec.wire import REGISTERED, Node, Refusal

T = TypeVar("T")

_FROM_PLAIN: dict[str, Callable[[Any], Any]] = {}

HANDLES: set[type] = set()
"""The registered types that keep their registered form inside a pickle too."""


def register(
    cls: type[T],
    to_plain: Callable[[T], Any],
    from_plain: Callable[[Any], T],
    *,
    name: str | None = None,
) -> None:
    """Carry instances of exactly `cls` as `to_plain(instance)`, in every codec of this process.

    `from_plain` gets whatever an authenticated peer sent, so it must check it. Either may raise
    `CodecError` to refuse. Classes registered under one `name` share the last `from_plain`.
    """
    describe(cls, to_plain, from_plain, name or name_of(cls))
    HANDLES.add(cls)


def describe(
    cls: type, to_plain: Callable[[Any], Any], from_plain: Callable[[Any], Any], name: str
) -> None:
    """`register`, for a type that pickle knows how to carry."""
    _FROM_PLAIN[name] = from_plain

    @packs(cls)
    def pack(writer: Writer, value: Any, depth: int) -> Node:
        return [name, writer.pack(to_plain(value), depth), REGISTERED]


@builds(REGISTERED)
def _build(reader: Reader, node: Node, depth: int) -> Any:
    name, plain = node
    if name not in _FROM_PLAIN:
        raise Refusal(f"a {name!r:.200}", "the receiver does not know that type")
    return _FROM_PLAIN[name](reader.build(plain, depth))
