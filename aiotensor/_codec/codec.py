"""The codec: limits, the allowed types, and the outermost step of each direction."""

from collections.abc import Callable, Iterable
from typing import Any

from aiotensor._codec import plain, tensors, wire  # noqa: F401
from aiotensor._codec.walk import Reader, Retry, Writer, name_of
from aiotensor._codec.wire import Buffers, Part, Refusal, dump, parse, skim
from aiotensor._errors import CodecError, RemoteError


class Codec:
    def __init__(
        self,
        allow: Iterable[type] = (),
        trusted: bool = False,
        max_depth: int = 100,
        max_bytes: int = 1 << 36,
    ) -> None:
        self.trusted = trusted
        self.max_depth = max_depth
        self.max_bytes = max_bytes
        self._allowed: dict[str, type] = {}
        self.allow_types(allow)

    def allow_types(self, types: Iterable[type]) -> None:
        self._allowed.update({name_of(cls): cls for cls in types})

    def allow_signature(self, fn: Callable[..., Any]) -> None:
        self.allow_types(
            t for t in getattr(fn, "__annotations__", {}).values() if isinstance(t, type)
        )

    def encode(self, value: Any) -> tuple[bytes, list[Part]]:
        try:
            try:
                writer = Writer()
                body = dump(writer.pack(value, self.max_depth))
            except (Retry, OverflowError, UnicodeEncodeError):
                writer = Writer()
                writer.take_care()
                body = dump(writer.pack(value, self.max_depth))
        except Refusal as refusal:
            raise CodecError(f"can't send {refusal.explain()}") from None
        if len(body) > wire.MAX_BODY:
            writer.parts.append(wire.part_of(body))
            body = dump([wire.SPILLED])
        return body, writer.parts

    def decode(self, body: bytes | memoryview, buffers: Buffers, origin: str = "") -> Any:
        try:
            skim(body)
            node = parse(body)
            reader = Reader(buffers, origin, self._allowed, self.trusted)
            if node == [wire.SPILLED]:
                body = reader.take(len(buffers) - 1)
                skim(body)
                node = parse(body)
            return reader.build(node, self.max_depth)
        except Refusal as refusal:
            raise CodecError(f"can't receive {refusal.explain()}") from None
        except Exception as error:
            raise CodecError(f"the message is damaged: {error}") from error

    def encode_error(self, error: BaseException) -> bytes:
        import traceback

        return dump([name_of(type(error)), str(error), "".join(traceback.format_exception(error))])

    def decode_error(self, body: bytes | memoryview) -> BaseException:
        import builtins

        import aiotensor

        name, message, trace = parse(body)
        module, _, short = name.partition(".")
        cls = getattr({"builtins": builtins, "aiotensor": aiotensor}.get(module), short, None)
        error = (
            cls(message)
            if isinstance(cls, type) and issubclass(cls, Exception)
            else RemoteError(f"{name}: {message}", name)
        )
        error.__cause__ = Exception(trace)
        return error
