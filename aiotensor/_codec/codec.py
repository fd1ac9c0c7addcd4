"""`Codec`: the limits, the allowed classes, and the outermost step of each direction.

Encoding tries the fastest way first: as a small value, with shortcuts for long containers, without
tables, without any shortcut, and between trusted peers by pickle. Whatever goes wrong comes out as
an error that says whose fault it is: the value's, the machine's, a user's function's, or, only if
none of those, a damaged message's.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import attrgetter
from typing import Any

from aiotensor._codec import (
    objects,  # noqa: F401  (it fills the dispatch tables)
)
from aiotensor._codec.adapters.table import Family, families_of
from aiotensor._codec.classes import classes_in, signature_hints
from aiotensor._codec.containers import pack_call
from aiotensor._codec.core import (
    Crossing,
    Packer,
    Reader,
    Retry,
    RetryByRow,
    TooDeep,
    Writer,
    machine_fault,
    name_of,
)
from aiotensor._codec.errors import pack_raised, raisable, summarize
from aiotensor._codec.layouts import check_unmoved
from aiotensor._codec.pickled import pack_pickled
from aiotensor._codec.pieces import IN_PIECES, read_pieces
from aiotensor._codec.small import (
    ARGUMENT_LEVELS,
    DECLINED,
    LEAST_DEPTH,
    MARK,
    PREFIX,
    SMALL_CALL,
    build_small,
    call_node,
    marked,
    parse_small,
    peek_item,
    small_node,
)
from aiotensor._codec.wire import (
    INLINE_BUDGET,
    MAX_BODY,
    PREAMBLE,
    SPILLED,
    Buffers,
    Node,
    Part,
    Refusal,
    TooLarge,
    dump,
    dump_within,
    has_controls,
    parse,
    parse_long,
    part_of,
    printable,
    skim,
)
from aiotensor._errors import AiotensorError, CodecError
from aiotensor._state import default_modes
from aiotensor._state.snapshot import current, switch

NO_ARGUMENTS = dump((SMALL_CALL, ()))
NONE = dump(None)
_SPILLED = dump([SPILLED])
_pack_any, _nbytes = Writer.pack, attrgetter("nbytes")
_ERROR_DEPTH = 128
"""The default `max_depth`. An error must arrive even where the user has set a lower one."""


class Codec:
    """Turns values into a body and parts, and back. Any thread may use one at any time.

    `allow` lists the classes that `decode` may build. `trusted` adds pickle, in both directions.
    `landed` promises that the copies into device buffers have finished, and are not just ordered
    before the current streams' later work.
    """

    reducer: Callable[[Any, Any], Any] | None = None
    """Has the last word on how an object is pickled, given it and cloudpickle's answer.

    With one, the definition of a script's class always decides over the receiver's own copy.
    """
    preamble: Callable[[], bytes] | None = None
    """Gives a pickle that the receiver is to load before the value, or no bytes."""
    crossing: Crossing | None = None

    def __init__(
        self,
        allow: Iterable[type] = (),
        trusted: bool = False,
        max_depth: int = 128,
        max_bytes: int = 16 << 30,
        landed: bool = False,
    ) -> None:
        if not isinstance(trusted, bool):  # "false" is true, and would let pickles in.
            raise TypeError(f"trusted must be True or False, not {trusted!r}")
        self.landed = landed
        self.trusted = trusted
        self.max_depth = max_depth
        self.max_bytes = max_bytes
        self.allowed: dict[str, type] = {}
        self.families: frozenset[Family] = frozenset()
        self.allow_types(allow)

    def allow_types(self, types: Iterable[type] | type) -> None:
        """Allow these classes, and those in the annotations of their fields."""
        types = (
            [types]
            if isinstance(types, type | str) or not isinstance(types, Iterable)
            else [*types]
        )
        for cls in types:
            if not isinstance(getattr(cls, "__origin__", cls), type):
                raise TypeError(f"allow takes classes, not {cls!r}")
        self._allow(types)

    def allow_signature(self, fn: Callable[..., Any]) -> None:
        """Allow the classes in the annotations of a function."""
        self._allow(signature_hints(fn))

    def _allow(self, hints: Iterable[Any]) -> None:
        classes = classes_in(hints)
        # Replaced whole, since another thread may be iterating over them.
        self.allowed = self.allowed | {name_of(cls): cls for cls in classes}
        self.families |= families_of(classes)

    def encode(self, value: Any, depth: int | None = None) -> tuple[bytes, list[Part]]:
        """A body of at most `MAX_BODY` bytes, and the borrowed parts that travel beside it.

        Unlike decoding, it may be called in any of torch's modes.
        """
        if value is None:
            return NONE, []
        if type(value) is tuple and len(value) == 2:
            args, kwargs = value
            if type(args) is tuple and type(kwargs) is dict:
                return self.encode_call(args, kwargs, depth)
        parts: list[Part] = []
        return self._encode(small_node(value, [], parts), parts, value, _pack_any, depth)

    def encode_call(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], depth: int | None = None
    ) -> tuple[bytes, list[Part]]:
        """`encode((args, kwargs))`."""
        parts: list[Part] = []
        if len(args) == 1 and not kwargs:  # The usual call, without `call_node`'s loop.
            node = small_node(args[0], [kwargs], parts, ARGUMENT_LEVELS)
            small = node if node is DECLINED else (SMALL_CALL, (node,))
        elif args or kwargs or (self.preamble and self.preamble()):
            small = call_node(args, kwargs, parts)
        else:
            return NO_ARGUMENTS, parts
        return self._encode(small, parts, (args, kwargs), pack_call, depth)

    def _encode(
        self, small: Node, parts: list[Part], value: Any, packer: Packer, depth: int | None
    ) -> tuple[bytes, list[Part]]:
        if depth is None:
            depth = self.max_depth
        if small is not DECLINED and depth >= LEAST_DEPTH:
            try:
                body = dump(small)
            except (OverflowError, UnicodeEncodeError):  # A long integer, or a lone surrogate.
                pass
            else:
                room = self.max_bytes - sum(map(_nbytes, parts)) if parts else self.max_bytes
                if MAX_BODY >= len(body) <= room and not (self.preamble and self.preamble()):
                    return body, parts
        with default_modes():
            try:
                return self._write(Writer(self), packer, value, depth)
            except Exception as error:
                return self._encode_again(value, packer, depth, error)

    def _write(
        self, writer: Writer, packer: Packer, value: Any, depth: int
    ) -> tuple[bytes, list[Part]]:
        tree = packer(writer, value, depth)
        if writer.ran_code:
            check_unmoved(writer)
        parts = writer.parts
        size = len(PREFIX) + (sum(map(_nbytes, parts)) if parts else 0)
        if self.preamble is not None and (preamble := self.preamble()):
            tree = [preamble, tree, PREAMBLE]
        if writer.pieces:
            tree = [writer.pieces, tree]
        body = dump_within(tree, self.max_bytes, size, writer.cells, INLINE_BUDGET - writer.room)
        if writer.deferred:
            for action in writer.deferred:
                action()
        if len(body) >= MAX_BODY or writer.pieces:
            parts.append(part_of(body))
            return IN_PIECES if writer.pieces else _SPILLED, parts
        return PREFIX + body, parts

    def _encode_again(
        self, value: Any, packer: Packer, depth: int, error: Exception
    ) -> tuple[bytes, list[Part]]:
        """After `error`: without shortcuts if one of them failed, then by pickle if allowed."""
        if isinstance(error, RetryByRow):
            try:
                return self._write(Writer(self).without_tables(), packer, value, depth)
            except Exception as again:
                error = again
        # MessagePack finds the integers and strings that it can't hold only as it writes them.
        if isinstance(error, Retry | OverflowError | UnicodeEncodeError):
            try:
                return self._write(Writer(self).without_shortcuts(), packer, value, depth)
            except Exception as again:
                error = again
        final = isinstance(error, TooDeep | TooLarge | CodecError) or machine_fault(error, "")
        if self.trusted and not final:
            try:
                return self._write(Writer(self).without_shortcuts(), pack_pickled, value, depth)
            except Exception as again:
                error = again
        if fault := machine_fault(error, "encode a value"):
            raise fault from error
        if isinstance(error, TooLarge):
            raise self._too_large("send", error.size) from None
        if isinstance(error, Refusal):
            raise CodecError(f"can't send {error.explain()}") from error.__cause__
        if isinstance(error, CodecError):
            raise error
        raise CodecError(f"can't send the value: {type(error).__name__}: {error}") from error

    def decode(
        self,
        body: bytes | memoryview,
        buffers: Buffers,
        origin: str = "",
        depth: int | None = None,
    ) -> Any:
        """The value of a message. It may keep `buffers`, but not `body`."""
        if body == NONE:
            return None
        size = len(body)
        if buffers:
            size += sum(map(_nbytes, buffers))
        if size > self.max_bytes:
            raise self._too_large("receive", size)
        if depth is None:
            depth = self.max_depth
        try:
            if body == NO_ARGUMENTS:
                return (), {}
            if body[0] != MARK and not (buffers and body in (_SPILLED, IN_PIECES)):
                return build_small(parse_small(body), buffers and [*reversed(buffers)], depth)
            reader = Reader(self, buffers, origin, size)
            if buffers and body == _SPILLED:
                tree = parse_long(reader.take(len(buffers) - 1))
            elif buffers and body == IN_PIECES:
                tree = read_pieces(reader)
            else:
                skim(body := body[1:])
                tree = parse(body)
            try:
                return reader.build(tree, depth)
            finally:
                if reader.state is not None and (now := current()) is not reader.state:
                    switch(now, reader.state)
        except CodecError:
            raise
        except Exception as error:
            failure, cause = _explain(error, origin)
        # Outside the handler, so that the peer's text is not shown unescaped as the context.
        try:
            raise failure from None if cause is None or has_controls(cause) else cause
        finally:
            del failure, cause  # The traceback holds this frame, and so would hold them.

    def decode_item(self, body: bytes | memoryview, buffers: Buffers, origin: str) -> Any:
        """`decode` for a call. Where it can, this leaves the one argument an `EncodedItem`."""
        within = len(body) <= self.max_bytes and self.max_depth >= LEAST_DEPTH
        if within and not buffers and (item := peek_item(bytes(body), self.decode, origin)):
            return (item,), {}
        return self.decode(body, buffers, origin)

    def _too_large(self, verb: str, size: int) -> CodecError:
        return CodecError(
            f"can't {verb} a value of at least {size:,} bytes: the limit is {self.max_bytes:,}; "
            "send it in pieces, or raise max_message_bytes"
        )

    def within(self, max_bytes: int) -> "Codec":
        """This codec, with another limit on size."""
        return self._with(max_bytes=max_bytes)

    def across(self, crossing: Crossing) -> "Codec":
        """This codec, for the two messages of one call that keeps its graph."""
        return self._with(crossing=crossing)

    def _with(self, **changes: Any) -> "Codec":
        other = object.__new__(type(self))
        other.__dict__ = self.__dict__ | changes
        for name in getattr(self, "__slots__", ()):  # A subclass's.
            setattr(other, name, getattr(self, name))
        return other

    def encode_raised(self, error: BaseException) -> tuple[bytes, list[Part]]:
        """`encode`, for an exception that the receiver is to raise. This never fails."""
        with suppress(Exception):
            return self._write(Writer(self), pack_raised, error, _ERROR_DEPTH)
        return self._summary(error), []

    def encode_error(self, error: BaseException) -> bytes:
        """`encode_raised` with no parts: an exception that needs any is cut down to a summary."""
        body, parts = self.within(MAX_BODY).encode_raised(error)
        return self._summary(error) if parts else body

    def _summary(self, error: BaseException) -> bytes:
        try:
            return marked(summarize(Writer(self), error, _ERROR_DEPTH))
        except Exception:
            stand_in = CodecError(f"an exception of type {name_of(type(error))} can't be sent")
            return marked(summarize(Writer(self), stand_in, _ERROR_DEPTH))

    def decode_error(self, body: bytes | memoryview, buffers: Buffers = ()) -> BaseException:
        """What `encode_raised` or `encode_error` was given, or an error that says why not."""
        try:
            error = self.decode(body, buffers, depth=_ERROR_DEPTH + 2)
        except AiotensorError as failure:
            return failure
        if isinstance(error, BaseException):
            return raisable(error)
        return CodecError("an error reply is damaged")


def _explain(error: Exception, origin: str) -> tuple[AiotensorError, BaseException | None]:
    """The error to raise for one that decoding met, and its cause."""
    message = printable(origin) or "a message"
    if fault := machine_fault(error, f"decode {message}"):
        return fault, error
    if isinstance(error, Refusal):
        return CodecError(f"can't receive {error.explain(origin)}"), error.__cause__
    text = printable(f"{type(error).__name__}: {error!s:.300}")
    if function := _users_function(error):
        return CodecError(f"can't receive {message}: {function} raised {text}"), error
    if isinstance(error, RecursionError):
        return CodecError(f"can't receive {TooDeep().explain(origin)}"), None
    return CodecError(f"{message} is damaged: {text}"), None


_LIBRARIES = sys.stdlib_module_names | {"aiotensor", "torch", "numpy", "cupy"}
"""The packages that the codec itself calls on what a message says."""


def _users_function(error: BaseException) -> str | None:
    """The name of the user's function that `error` came out of, such as a `__setstate__`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package == "__main__" or package not in _LIBRARIES:
            return frame.f_code.co_qualname
    return None
