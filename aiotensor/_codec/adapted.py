"""Values that travel as other data: those of classes that a user has registered, or that we adapt.

What arrives must not depend on what else the message holds, or on which classes are allowed. So a
class takes the same way inside a pickle as outside one, and only trust decides which way that is.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

from aiotensor._codec.adapters.table import REGISTERED, adapter_of
from aiotensor._codec.classes import ALWAYS_ALLOWED, build_class, find_class, pack_class
from aiotensor._codec.core import (
    PACKERS,
    SCALARS,
    SMALL,
    CodecLike,
    Reader,
    Writer,
    builds,
    describe_type,
    name_of,
)
from aiotensor._codec.wire import ADAPTED, Node, Refusal, has_controls, printable
from aiotensor._errors import AiotensorError

T = TypeVar("T")


def register(cls: type[T], to_data: Callable[[T], Any], from_data: Callable[[Any], T]) -> None:
    """Carry instances of exactly `cls` as `to_data(instance)`, without pickle.

    Both ends must call this; a pool's workers get it from their parent. It also allows `cls`, in
    all of this process's servers and peers. A later call for the same class replaces it.

    Args:
        cls: The class. Its subclasses are not affected.
        to_data: Returns any value that can travel, tensors and other registered classes included.
        from_data: Returns an instance of `cls`. It gets whatever the peer sent, so it must check.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register takes a class, not {cls!r}")
    for name, function in ("to_data", to_data), ("from_data", from_data):
        if not callable(function):
            raise TypeError(f"{name} must be a function, not {function!r}")
    travels = cls in SCALARS or cls in PACKERS or name_of(cls) in ALWAYS_ALLOWED
    if travels and cls not in REGISTERED:
        raise ValueError(f"{name_of(cls)} can't be registered: it has its own form on the wire")
    REGISTERED[cls] = to_data, from_data
    PACKERS[cls] = pack_adapted


def pack_adapted(writer: Writer, value: Any, depth: int) -> Node:
    """The node of an instance whose class is registered, or has an adapter."""
    cls = type(value)
    if writer.codec.trusted:
        if cls in REGISTERED:
            # A worker may have started before the class was registered. A pickle can tell it.
            for_pickle = writer.codec.reducer is not None
        else:
            for_pickle = not _over_pickle(cls)
        if for_pickle:
            raise Refusal(describe_type(cls), "it is for pickle")
    if _by_identity(cls):
        return writer.shared(value, _new, depth)
    return writer.immutable(value, _new, depth, SMALL + 1)  # It may change, so it is numbered.


def _over_pickle(cls: type) -> bool:
    return (adapter := adapter_of(cls)) is not None and adapter.over_pickle


def _by_identity(cls: Any) -> bool:
    return cls.__hash__ in (None, object.__hash__)


def _new(writer: Writer, value: Any, depth: int) -> Node:
    cls = type(value)
    writer.ran_code = True
    data = _to_data(value)
    writer.copied(data)
    node = writer.pack(data, depth)
    return [pack_class(writer, cls), cls in REGISTERED, _by_identity(cls), node, ADAPTED]


def _to_data(value: Any) -> Any:
    cls = type(value)
    adapter: Any = REGISTERED.get(cls) or adapter_of(cls)
    try:
        return adapter[0](value)
    except Refusal:
        raise
    except Exception as error:
        doing = "its to_data" if cls in REGISTERED else "taking it apart"
        raise Refusal(describe_type(cls), f"{doing} raised {error!r:.500}") from error


@builds(ADAPTED)
def _build(reader: Reader, node: Node, depth: int) -> Any:
    name, registered, shared, data = node
    if registered and type(name) is str and find_class(reader, name) is None:
        raise _unregistered(printable(name[:200]).replace("\n", "\\n"), "sender")
    cls = build_class(reader, name, adapted=True)
    if bool(registered) != (cls in REGISTERED) and (registered or not reader.codec.trusted):
        raise _unregistered(name_of(cls), "sender" if registered else "receiver")
    if bool(shared) != _by_identity(cls):
        raise ValueError("an adapted value is numbered wrongly")
    data = reader.build(data, depth)
    value = _from_data(cls, REGISTERED[cls][1], data) if registered else _adapt(reader, cls, data)
    if isinstance(value, BaseException) and not reader.codec.trusted and has_controls(value):
        raise Refusal(describe_type(cls), "its message has control characters")
    if shared:
        reader.made.append(value)
    return value


def _unregistered(name: str, only: str) -> Refusal:
    return Refusal(
        f"an object of type {name}",
        f"only the {only} has registered that type; call at.register for it on both ends",
    )


def _adapt(reader: Reader, cls: type, fields: Any) -> Any:
    adapter = adapter_of(cls)
    if adapter is None or type(fields) is not tuple or len(fields) != len(adapter.kinds):
        raise ValueError(f"the fields of a {name_of(cls)} are missing")
    if not all(map(isinstance, fields, adapter.kinds)):
        raise ValueError(f"a field of a {name_of(cls)} has another type")
    if not reader.codec.trusted:
        for nbytes in adapter.cost(*fields):
            reader.spend(nbytes, cls)
    return _from_data(cls, adapter.from_data, cls, *fields)


def _from_data(cls: type, from_data: Callable[..., Any], *data: Any) -> Any:
    doing = "its from_data" if cls in REGISTERED else "building it"
    try:
        value = from_data(*data)
    except (Refusal, KeyboardInterrupt):
        raise
    except BaseException as error:  # A panic in a library that is written in Rust is no Exception.
        why = printable(f"{doing} raised {error!r:.500}")
        raise Refusal(describe_type(cls), why) from error
    if not isinstance(value, cls):
        raise Refusal(describe_type(cls), f"{doing} returned {describe_type(type(value))}")
    return value


# Between trusted peers


def reduce_adapted(value: Any) -> Any:
    """How an instance is pickled, if its class doesn't take pickle's own way."""
    cls = type(value)
    if cls in REGISTERED:
        return _load_registered, (cls, *REGISTERED[cls], _to_data(value))
    if _over_pickle(cls):
        with suppress(Refusal):
            return _load_adapted, (cls, _to_data(value))
    return NotImplemented


def _load_registered(cls: type, to_data: Any, from_data: Any, data: Any) -> Any:
    if cls not in REGISTERED:  # So that the instance can be sent back.
        register(cls, to_data, from_data)
    return _from_data(cls, from_data, data)


def _load_adapted(cls: type, fields: tuple[Any, ...]) -> Any:
    adapter: Any = adapter_of(cls)
    return adapter.from_data(cls, *fields)


def export_registrations(codec: CodecLike) -> list[bytes]:
    """This process's registrations, for `adopt_registrations` in a worker that it starts.

    The worker may have no use for one that can't be sent or loaded, so that is no error until
    an instance is sent.
    """
    bodies = []
    for cls, functions in REGISTERED.copy().items():
        with suppress(AiotensorError):
            body, parts = codec.encode((cls, *functions))
            if not parts:
                bodies.append(body)
    return bodies


def adopt_registrations(codec: CodecLike, bodies: Iterable[bytes]) -> None:
    for body in bodies:
        with suppress(AiotensorError):
            register(*codec.decode(body, ()))
