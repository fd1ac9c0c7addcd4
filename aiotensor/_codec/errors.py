"""Exceptions, as values and as what a handler raised.

As a value, an exception is exact or refused like any other. One that was raised must arrive
whatever it holds, since a failure to report a failure would hide it. So it travels as a value,
less any attributes that can't, together with a short summary, which stands in if either end still
refuses the value. In a summary, the arguments and each attribute are a message of their own, so
that one which is refused takes nothing else with it. The remote traceback says what was left out.
"""

import copyreg
import sys
import traceback
from asyncio import CancelledError
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, MemberDescriptorType
from typing import Any

from aiotensor._codec.adapted import pack_adapted
from aiotensor._codec.adapters.table import REGISTERED, adapter_of
from aiotensor._codec.classes import build_class, find_class, how_to_allow, pack_class
from aiotensor._codec.containers import build_attributes, pack_attributes
from aiotensor._codec.core import (
    OR_TRUST,
    SCALARS,
    Reader,
    Writer,
    builds,
    describe,
    describe_type,
    name_of,
    packs,
)
from aiotensor._codec.wire import (
    CONTROLS,
    ERROR,
    MAX_BODY,
    RAISED,
    SUMMARY,
    Node,
    Refusal,
    has_controls,
    printable,
)
from aiotensor._errors import AiotensorError, PeerLost, RemoteError
from aiotensor._internals.serialization import is_native
from aiotensor._tree import identity

# Raised in the caller, these would end its generator, or can't be set on a future. So would
# everything that is not an `Exception`: its process would exit, or its task seem cancelled.
_CONTROL_FLOW = (StopIteration, StopAsyncIteration)

SUMMARY_ROOM = MAX_BODY - 4096
"""A summary must fit in a body. The margin is for its names, headers and marks of clipping."""
_TRACE_ROOM = SUMMARY_ROOM * 3 // 8
_TRACE_FIELD, _MISSING_FIELD = 3, 4
"""Indices in the node that `summarize` returns."""
_UNICODE_ERRORS = (UnicodeDecodeError, UnicodeEncodeError, UnicodeTranslateError)

_WORKED_OUT = (BaseExceptionGroup, NameError, AttributeError, ImportError)
"""How these print depends on more than their frames' code: on members, or on what is in scope."""
_MOST_FRAMES, _MOST_STACKS = 64, 256
"""A choice: a few MiB at worst."""
_stacks: dict[tuple[Any, ...], tuple[str, list[CodeType]]] = {}
"""The text of some frames, by their places. It keeps their code, whose identities are in those."""


class RemoteTraceback(Exception):
    """The cause of a remote exception: how it looked where it was raised."""

    __module__ = "aiotensor"


def format_error(error: BaseException) -> str:
    """An exception with its traceback, notes, members and causes, made safe for a log."""
    return printable("".join(traceback.format_exception(error)).rstrip())


def _escape(text: str) -> str:
    return CONTROLS.sub(lambda match: printable(match[0]), text)


class PeerText(str):
    """A string with control characters. It equals the one that was sent, but prints escaped."""

    __slots__ = ()

    def __str__(self) -> str:
        return _escape(str.__str__(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return PeerText, (str.__str__(self),)


describe(PeerText, str.__str__, PeerText, name_of(PeerText), str)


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


def _message(error: BaseException, size: int) -> str:
    with suppress(Exception):
        return _clip(error.message if isinstance(error, BaseExceptionGroup) else str(error), size)
    return "<unprintable>"


def _trace(error: BaseException, size: int = _TRACE_ROOM) -> str:
    with suppress(Exception):
        return _clip("".join(_lines_of(error)), size)
    return "<unprintable>"


def _lines_of(error: BaseException) -> Iterable[str]:
    """`traceback.format_exception`. That parses each frame's source, so its text is remembered."""
    steps, codes, step = [], [], error.__traceback__
    while step is not None:
        codes.append(code := step.tb_frame.f_code)
        steps.append((identity(code), step.tb_lasti, step.tb_lineno))
        step = step.tb_next
    chained = error.__cause__ is not None or error.__context__ is not None
    if chained or isinstance(error, _WORKED_OUT) or not 0 < len(steps) <= _MOST_FRAMES:
        return traceback.format_exception(error)
    key = *steps, getattr(sys, "tracebacklimit", None)
    last = traceback.format_exception_only(error)
    if (stack := _stacks.get(key)) is None:
        stack = "".join(traceback.format_exception(error)[: -len(last)]), codes
        if len(_stacks) >= _MOST_STACKS:
            _stacks.clear()
        _stacks[key] = stack
    return stack[0], *last


def _traceback_text(error: BaseException) -> str | None:
    """The text that stands for a traceback and causes, if there are any."""
    return _trace(error) if error.__traceback__ or error.__cause__ is not None else None


def _set_traceback_text(error: BaseException, trace: str | None) -> None:
    if trace is not None:
        cause = RemoteTraceback(f"\n{printable(trace).rstrip()}")
        BaseException.__setattr__(error, "__cause__", cause)


# What an exception is made of


def _native_base(cls: Any) -> Any:
    while not is_native(cls):
        cls = cls.__base__
    return cls


@lru_cache(maxsize=1024)
def _fields_of(cls: Any) -> dict[str, Any]:
    """Slots, and what built-in classes keep outside `__dict__`, such as `errno`."""
    fields = {
        name: member
        for base in reversed(cls.__mro__)
        if base not in (BaseException, BaseExceptionGroup)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and name != "__weakref__"
        # The object that lacked an attribute may be anything. pickle leaves it behind too.
        if (base, name) != (AttributeError, "obj")
    }
    if issubclass(cls, OSError):
        fields["characters_written"] = vars(OSError)["characters_written"]
    return fields


def _attributes(error: BaseException) -> dict[str, Any]:
    cls: Any = type(error)
    attributes = dict(vars(error))
    for name, field in _fields_of(cls).items():
        with suppress(AttributeError):
            # A built-in field that was never set reads as None, but prints otherwise.
            if (value := field.__get__(error)) is not None or not is_native(field.__objclass__):
                attributes[name] = value
    return attributes


def _group(error: BaseException) -> tuple[Any, ...]:
    return (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()


def _new(cls: Any, *group: Any) -> Any:
    """The class's own constructor is passed over: `args` is seldom what it takes."""
    base = _native_base(cls)
    return base.__new__(cls, *group) if issubclass(cls, BaseExceptionGroup) else base.__new__(cls)


def _fill(error: BaseException, state: tuple[Any, dict[str, Any], str | None]) -> None:
    args, attributes, trace = state
    cls: Any = type(error)
    attributes = dict(attributes)
    if (base := _native_base(cls)) in _UNICODE_ERRORS and "object" in attributes:
        # Their `str` trusts these fields, so the built-in constructor checks them.
        names = ("encoding", "object", "start", "end", "reason")[base is UnicodeTranslateError :]
        if attributes["start"] < 0:
            raise ValueError("a Unicode error starts before its text")
        base.__init__(error, *map(attributes.pop, names))
    vars(BaseException)["args"].__set__(error, args)
    for name, field in _fields_of(cls).items():
        if name in attributes:
            field.__set__(error, attributes.pop(name))
    vars(error).update(attributes)
    _set_traceback_text(error, trace)


@lru_cache(maxsize=1024)
def _overrides_pickling(cls: Any) -> bool:
    hooks = {"__reduce__", "__reduce_ex__", "__setstate__"}
    own = (base for base in cls.__mro__ if base.__module__ != "builtins")
    return any(is_native(base) or not hooks.isdisjoint(vars(base)) for base in own)


def _has_reduce(cls: Any) -> bool:
    return _overrides_pickling(cls) or cls in copyreg.dispatch_table or cls in REGISTERED


def reduce_error(error: BaseException) -> Any:
    """How an exception is pickled. The standard way calls its constructor, with `args`."""
    cls = type(error)
    if not _has_reduce(cls):
        state = error.args, _attributes(error), _traceback_text(error)
        return _new, (cls, *_group(error)), state, None, None, _fill
    reduced = (copyreg.dispatch_table.get(cls) or (lambda error: error.__reduce_ex__(5)))(error)
    if isinstance(reduced, str) or len(reduced) > 3:
        return reduced
    # Most reductions only repeat the constructor's arguments, and forget what was added later.
    added = {k: v for k, v in vars(error).items() if k == "__notes__" or type(v) in SCALARS}
    return *reduced[:2], ((*reduced, None)[2], added, _traceback_text(error)), None, None, _complete


def _complete(error: Any, state: tuple[Any, dict[str, Any], str | None]) -> None:
    own, added, trace = state
    if own is not None:
        error.__setstate__(own)
    if isinstance(error, BaseException):
        vars(error).update(added | vars(error))
        _set_traceback_text(error, trace)


def _rebuild(
    reader: Reader, cls: Any, group: Any, args: Any, attributes: dict[str, Any], message: str
) -> Any:
    """An exception, or None if an untrusted peer's can't be kept from driving a terminal."""
    for group_, args_, attributes_ in _safer_versions((group, args, attributes), message):
        error = _new(cls, *group_)
        _fill(error, (args_, attributes_, None))
        if reader.codec.trusted or not has_controls(error):
            return error
    return None


def _safer_versions(parts: tuple[Any, ...], message: str) -> Iterator[tuple[Any, ...]]:
    """An exception's parts as they are, and then ever less exact but surer to print safely."""
    yield parts
    yield _convert(parts, PeerText, 3)
    group, _, attributes = escaped = _convert(parts, _escape, 3)
    yield escaped
    yield group, (_escape(message),), attributes


def _convert(value: Any, convert: Callable[[str], str], depth: int) -> Any:
    """`value`, with its strings converted if they have control characters."""
    if type(value) is str:
        return convert(value) if CONTROLS.search(value) else value
    if depth and type(value) in (tuple, list):
        return type(value)(_convert(item, convert, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {key: _convert(item, convert, depth - 1) for key, item in value.items()}
    return value


def _remote_error(name: str, message: str) -> RemoteError:
    name = printable(name.removeprefix("builtins."))
    return RemoteError(f"{name}: {printable(message)}" if message else name, name)


def _stand_in(reader: Reader, name: str, message: str) -> RemoteError:
    """For an exception that could not be rebuilt. It says so if allowing its class would help."""
    error = _remote_error(name, message)
    unknown = not reader.codec.trusted and find_class(reader, name) is None
    if unknown and name != name_of(CancelledError):  # That one never crosses.
        remedy = how_to_allow(error.type_name[:200])
        error.add_note(f"The receiver does not allow that type. To catch it as itself, {remedy}.")
    return error


# As a value


@packs(BaseException, subclasses=True)
def _pack(writer: Writer, error: BaseException, depth: int) -> Node:
    cls = type(error)
    if adapter_of(cls):
        return pack_adapted(writer, error, depth)
    if writer.codec.trusted and _has_reduce(cls):
        raise Refusal(describe_type(cls), "it is for pickle")
    if _native_base(cls).__new__ is not _built_in_base(cls).__new__:
        raise Refusal(describe_type(cls), f"it is not data; send its message, {OR_TRUST}")
    return writer.shared(error, _pack_new, depth)


def _built_in_base(cls: Any) -> Any:
    while cls.__module__ != "builtins":
        cls = cls.__base__
    return cls


def _pack_new(writer: Writer, error: BaseException, depth: int) -> Node:
    return [
        name_of(type(error)),
        pack_class(writer, type(error)),
        _message(error, MAX_BODY),
        _traceback_text(error),
        pack_attributes(writer, {"group": _group(error), "args": error.args}, depth + 1),
        pack_attributes(writer, _attributes(error), depth),
        ERROR,
    ]


@builds(ERROR)
def _build(reader: Reader, node: Node, depth: int) -> BaseException:
    name, definition, message, trace, arguments, attributes = node
    if type(name) is not str or type(message) is not str:
        raise ValueError("an exception's text is missing")
    known = type(definition) is not str or find_class(reader, definition)
    cls = build_class(reader, definition, BaseException) if known else None
    if cls and not (reader.codec.trusted or issubclass(cls, Exception)):
        cls = None  # A handler that raised it would end its process.
    arguments = build_attributes(reader, arguments, depth + 1)
    attributes = build_attributes(reader, attributes, depth)
    error = cls and _rebuild(
        reader, cls, arguments["group"], arguments["args"], attributes, message
    )
    if error is None:
        error = _stand_in(reader, name, message)
    _set_traceback_text(error, trace)
    reader.made.append(error)
    return error


# As what was raised


def pack_raised(writer: Writer, error: BaseException, depth: int) -> Node:
    """The summary, and the exception as a message of its own, which takes all the parts."""
    summary = summarize(writer, error, depth)
    scalars = SCALARS.issuperset(map(type, (*error.args, *_attributes(error).values())))
    if scalars and not (summary[_MISSING_FIELD] or _has_reduce(type(error))):
        return summary  # It is exact, as for most exceptions.
    missing: list[str] = []
    try:
        body, parts = writer.codec.encode(error)
    except AiotensorError:
        try:
            body, parts = writer.codec.encode(_trimmed(writer, error, missing))
        except Exception:
            return summary
    writer.parts += parts
    return [summary, body, len(parts), _clip(_left_out(missing), SUMMARY_ROOM // 32), RAISED]


def _trimmed(writer: Writer, error: BaseException, missing: list[str]) -> BaseException:
    """A copy with all the attributes that can travel, however large. The others are `missing`."""
    attributes = _attributes(error)
    for name, value in list(attributes.items()):
        try:
            writer.codec.encode(value)
        except AiotensorError:
            del attributes[name]
            missing.append(name)
    copy: BaseException = _new(type(error), *_group(error))
    _fill(copy, (error.args, attributes, None))
    str(copy)  # One that lacks what its `__str__` needs is of no use.
    return copy


def _left_out(missing: list[str]) -> str:
    return f"Left out, as they could not travel: {', '.join(missing)}" if missing else ""


@builds(RAISED)
def _build_raised(reader: Reader, node: Node, depth: int) -> Any:
    summary, body, count, left_out = node
    buffers = [reader.take(index) for index in range(count)]
    with suppress(AiotensorError):
        error = reader.codec.decode(body, buffers, reader.origin)
        if isinstance(error, BaseException):
            _set_traceback_text(error, summary[_TRACE_FIELD] + left_out)
            return error
    return reader.build(summary, depth)


def summarize(writer: Writer, error: BaseException, depth: int, room: int = SUMMARY_ROOM) -> Node:
    """A node of about `room` bytes at most, which needs no part and holds no reference."""
    cls = type(error)
    members, missing = [], []
    if isinstance(error, BaseExceptionGroup) and depth > 0 and room > 2048:
        room //= 2
        kept = error.exceptions[: room // 512]
        members = [summarize(writer, e, depth - 1, room // len(kept) - 256) for e in kept]
        if len(kept) < len(error.exceptions):
            missing.append(f"{len(error.exceptions) - len(kept)} members")
    left = room // 2

    def separately(what: str, value: Any) -> bytes | None:
        nonlocal left
        with suppress(AiotensorError):
            # Less depth at each level also ends a chain of exceptions that hold each other.
            body, parts = writer.codec.within(max(left - 80, 0)).encode(value, depth // 4 - 1)
            if not parts:
                left -= len(body) + 80
                return body
        missing.append(what)
        return None

    arguments = None if members else separately("args", error.args)
    definition = separately("the class", cls) if writer.codec.trusted else None
    packed = {}
    for name, value in _attributes(error).items():
        # Short enough for the 80 bytes that each attribute is allowed beside its value.
        if not (type(name) is str and name.isidentifier() and len(name) < 20 + 44 * name.isascii()):
            missing.append(repr(name))
        elif (body := separately(name, value)) is not None:
            packed[name] = body
    return [
        _clip(name_of(cls), 200),
        definition,
        _message(error, room // 8),
        _trace(error, room * 5 // 16),
        _clip(", ".join(missing), room // 32),
        arguments,
        packed,
        members,
        SUMMARY,
    ]


@builds(SUMMARY)
def _build_summary(reader: Reader, node: Node, depth: int) -> BaseException:
    name, definition, message, trace, lost, arguments, attributes, members = node
    if {type(name), type(message), type(trace), type(lost)} != {str}:
        raise ValueError("an exception's text is missing")
    group = message, [raisable(reader.build(member, depth)) for member in members]
    missing = [lost] if lost else []

    def separately(what: str, body: bytes | None, default: Any) -> Any:
        try:
            if body is not None:
                return reader.codec.decode(body, (), reader.origin, depth // 4 - 1)
        except AiotensorError:
            missing.append(what)
        return default

    error: Any = None
    with suppress(Exception):
        cls = build_class(reader, separately("the class", definition, name), BaseException)
        state = {
            k: v for k, body in attributes.items() if (v := separately(k, body, node)) is not node
        }
        for args in (group if members else separately("args", arguments, None), (message,)):
            with suppress(Exception):
                candidate = _rebuild(reader, cls, group, args, state, message)
                str(candidate)  # One that lacks what its `__str__` needs is of no use.
                error = candidate
                break
    if error is None:
        error = _stand_in(reader, name, message)
    trace += _left_out(missing)
    _set_traceback_text(error, trace)
    return error  # type: ignore[no-any-return]


def raisable(error: BaseException) -> Exception:
    """What a caller raises for an exception that its handler raised."""
    if not isinstance(error, Exception) or isinstance(error, _CONTROL_FLOW):
        stand_in = _remote_error(name_of(type(error)), _message(error, MAX_BODY))
        stand_in.__cause__ = error.__cause__
        return stand_in
    if isinstance(error, PeerLost):
        # It was about a call that the handler made. The handler itself did run.
        error.maybe_ran = True
    elif isinstance(error, ExceptionGroup):
        for member in error.exceptions:
            raisable(member)
    return error
