"""Exceptions. They travel on a best effort: a failure to report a failure would hide it.

Arguments and attributes are each a small message of their own, so that one which can't be sent
or may not be built is left out and takes nothing else with it.
"""

import traceback
from contextlib import suppress
from typing import Any

from aiotensor._codec.names import build_class
from aiotensor._codec.walk import Reader, Writer, builds, name_of, packs
from aiotensor._codec.wire import ERROR, MAX_BODY, Node, printable
from aiotensor._errors import CodecError, PeerLost, RemoteError

# Raised in the caller, these would end its generator, or can't be set on a future. So would
# everything that is not an `Exception`: its process would exit, or its task seem cancelled.
_CONTROL_FLOW = (StopIteration, StopAsyncIteration)


class RemoteTraceback(Exception):
    """The cause of a remote exception: how it looked where it was raised."""

    __module__ = "aiotensor"


def _clip(text: str, size: int) -> str:
    """`text` in about `size` bytes of UTF-8, cut in the middle if need be."""
    data = text.encode(errors="backslashreplace")
    if len(data) > size:
        data = b"%b [%d bytes left out] %b" % (
            data[: size // 2],
            len(data) - size,
            data[-size // 2 :],
        )
    return data.decode(errors="ignore")


def _built_in_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ == "builtins")


def pack_error(
    writer: Writer, error: BaseException, depth: int, room: int = MAX_BODY - 4096
) -> Node:
    """A node of about `room` bytes at most, which needs no part and holds no reference."""
    cls = type(error)
    message = trace = "<unprintable>"
    with suppress(Exception):
        message = str(error)
    with suppress(Exception):
        trace = "".join(traceback.format_exception(error))
    members = []
    if isinstance(error, BaseExceptionGroup) and depth > 0 and room > 2048:
        message = error.message
        room //= 2
        kept = error.exceptions[: room // 512]
        members = [pack_error(writer, e, depth - 1, room // len(kept) - 256) for e in kept]
    left = room // 2

    def aside(value: Any) -> bytes | None:
        nonlocal left
        with suppress(CodecError):
            # Less depth at each level also ends a chain of exceptions that hold each other.
            body, parts = writer.codec.encode(value, depth // 4 - 1)
            if not parts and len(body) + 80 <= left:
                left -= len(body) + 80
                return body
        return None

    arguments = None if members else aside(_built_in_base(cls).__reduce__(error)[1])
    definition = aside(cls) if writer.codec.trusted else None
    attributes = dict(vars(error))
    if isinstance(error, ImportError):
        attributes |= {"name": error.name, "path": error.path}
    packed = {
        name: body
        for name, value in attributes.items()
        if type(name) is str and name.isidentifier() and len(name) < 20 + 44 * name.isascii()
        if (body := aside(value)) is not None
    }
    return [
        _clip(name_of(cls), 200),
        definition,
        _clip(message, room // 8),
        _clip(trace, room * 3 // 8),
        arguments,
        packed,
        members,
        ERROR,
    ]


packs(BaseException, subclasses=True)(pack_error)


@builds(ERROR)
def _build(reader: Reader, node: Node, depth: int) -> BaseException:
    name, definition, message, trace, arguments, attributes, members = node
    if {type(name), type(message), type(trace)} != {str}:
        raise ValueError("an exception's text is missing")
    members = [reader.build(member, depth) for member in members]

    def aside(body: bytes | None, default: Any) -> Any:
        with suppress(CodecError):
            if body is not None:
                return reader.codec.decode(body, (), reader.origin, depth // 4 - 1)
        return default

    error: Any = None
    with suppress(Exception):
        cls = build_class(reader, aside(definition, name), Exception)
        state = {key: v for key, body in attributes.items() if (v := aside(body, node)) is not node}
        for args in ((message, members) if members else aside(arguments, None), (message,)):
            with suppress(Exception):
                error = error or _rebuild(cls, args, dict(state))
    if error is None or isinstance(error, _CONTROL_FLOW):
        name = printable(name.removeprefix("builtins."))
        error = RemoteError(f"{name}: {printable(message)}" if message else name, name)
    error.__cause__ = RemoteTraceback(f"\n{printable(trace).rstrip()}")
    return error  # type: ignore[no-any-return]


def _rebuild(cls: Any, args: tuple[Any, ...], attributes: dict[str, Any]) -> Any:
    """The class's own constructor is passed over: `args` is seldom what it takes."""
    base = _built_in_base(cls)
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    if isinstance(error, ImportError):
        error.name, error.path = attributes.pop("name", None), attributes.pop("path", None)
    vars(error).update(attributes)
    if isinstance(error, PeerLost):
        # It was about a call that the handler made. The handler itself did run.
        error.maybe_ran = True
    str(error)  # One that lacks what its `__str__` needs is of no use.
    return error
