"""Types that travel as the plain data which describes them, and that every receiver builds."""

from collections.abc import Callable
from typing import Any, TypeVar

from aiotensor._codec.walk import Reader, Writer, builds, name_of, packs
from aiotensor._codec.wire import REGISTERED, Node, Refusal

T = TypeVar("T")

_FROM_PLAIN: dict[str, tuple[Callable[[Any], Any], type | None]] = {}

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
    cls: type,
    to_plain: Callable[[Any], Any],
    from_plain: Callable[[Any], Any],
    name: str,
    form: type | None = None,
) -> None:
    """`register`, for a type that pickle can carry. `to_plain` makes a new `form`, if given."""
    _FROM_PLAIN[name] = from_plain, form

    def new(writer: Writer, value: Any, depth: int) -> Node:
        plain = to_plain(value)
        writer.copied(plain)
        return [name, writer.pack(plain, depth), REGISTERED]

    packs(cls)(lambda writer, value, depth: writer.immutable(value, new, depth))


@builds(REGISTERED)
def _build(reader: Reader, node: Node, depth: int) -> Any:
    name, plain = node
    if name not in _FROM_PLAIN:
        raise Refusal(f"a {name!r:.200}", "the receiver does not know that type")
    make, form = _FROM_PLAIN[name]
    return make(reader.build(plain, depth) if form is None else reader.fresh(plain, depth, form))
