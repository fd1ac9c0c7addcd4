"""What to ask the callee for, when a call is given a function in place of a name."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from aiotensor._codec import Codec
from aiotensor._rpc.service import Handler, exposed_name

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
        name = None if target._object else exposed_name(fn)
        if self.codec.trusted and not target._object:
            service = target._service
            if name is None or service is None:
                return name
            known = service._handlers.get(name)
            return name if known is not None and known.fn == fn else None
        name = name or getattr(fn, "__name__", None)
        if name is None or name == "<lambda>":
            raise TypeError(
                f"{fn!r} has no name, and only a trusted peer takes a function itself: "
                "expose it, and call it by its name"
            )
        self._allow(getattr(fn, "__func__", fn))
        return name

    def _allow(self, fn: Callable[..., Any]) -> None:
        if (inspect.isfunction(fn) or inspect.isclass(fn)) and fn not in self._allowed:
            Handler(fn).allow_in(self.codec)
            self._allowed.add(fn)
