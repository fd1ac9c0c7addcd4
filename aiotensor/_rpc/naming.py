"""What to ask the callee for, when a call is given a function in place of a name."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from aiotensor._codec import Codec
from aiotensor._rpc.service import Handler, exposed_names

if TYPE_CHECKING:
    from aiotensor._rpc.target import Target


class Names:
    """Also lets a peer's codec build the types in the signatures of the functions that it calls."""

    def __init__(self, codec: Codec) -> None:
        self.codec = codec
        self._allowed: WeakSet[Callable[..., Any]] = WeakSet()

    def of(self, fn: object, target: "Target") -> str | None:
        """The name to send; None if the function itself must travel."""
        if isinstance(fn, str):
            return str.__str__(fn)
        if not callable(fn):
            if inspect.iscoroutine(fn):
                fn.close()
            raise TypeError(
                f"a call takes a name or a function, not a {type(fn).__name__}: "
                "write rpc_call(to, fn, x), not rpc_call(to, fn(x))"
            )
        name: str | None = getattr(fn, "__name__", None)
        if not target._object:
            service = target._service
            exposed = _exposed_as(fn, name) if service is None else service.name_of(fn)
            if self.codec.trusted:
                return exposed
            name = exposed or name
        if name is None or name == "<lambda>":
            raise TypeError(
                f"{fn!r} has no name, and only a trusted peer takes a function itself: "
                "expose it, and call it by its name"
            )
        self._allow(getattr(fn, "__func__", fn))
        return name

    def _allow(self, fn: Callable[..., Any]) -> None:
        if fn not in self._allowed:
            Handler(fn).allow_in(self.codec)
            with suppress(TypeError):  # It can't be weakly referenced.
                self._allowed.add(fn)


def _exposed_as(fn: Callable[..., Any], own: str | None) -> str | None:
    names = exposed_names(fn)
    if own in names:
        return own
    if len(names) > 1:
        raise TypeError(f"{fn!r} is exposed as each of {sorted(names)}: call it by one of them")
    return next(iter(names), None)
