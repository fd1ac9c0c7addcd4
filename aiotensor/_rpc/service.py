"""The functions and classes that a process lets others call."""

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload
from weakref import WeakKeyDictionary, WeakSet

from aiotensor._codec import Codec
from aiotensor._futures.wrapper import is_wrapper
from aiotensor._state import refuse_mode_decorated_async

if TYPE_CHECKING:
    from aiotensor._rpc.directory import ServiceTable

F = TypeVar("F", bound=Callable[..., Any])
Kind: TypeAlias = Literal["function", "coroutine", "generator", "class"]

_exposed_names: WeakKeyDictionary[Callable[..., Any], set[str]] = WeakKeyDictionary()


def exposed_names(fn: Callable[..., Any]) -> Collection[str]:
    """The names under which the services of this process expose `fn`."""
    try:
        return _exposed_names.get(fn, ())
    except TypeError:  # It can't be hashed, or weakly referenced.
        return ()


def _kind_of(fn: Callable[..., Any]) -> Kind:
    if inspect.isclass(fn):
        return "class"
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        return "generator"
    return "coroutine" if inspect.iscoroutinefunction(fn) else "function"


def _is_library(base: type, cls: type) -> bool:
    """Whether `cls` inherits `base` from Python, torch, or an installed package not its own."""
    package = base.__module__.partition(".")[0]
    if base is cls:
        return False
    if package == "torch" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)
    return installed and package != cls.__module__.partition(".")[0]


def _redefines(new: object, old: object) -> bool:
    """Whether a notebook's cell has been run again."""
    first, second = (
        (getattr(fn, "__module__", ""), getattr(fn, "__qualname__", "<")) for fn in (new, old)
    )
    return first == second and first[0] == "__main__" and first[1].isidentifier()


class Handler:
    """Something callable, and how to run it. `sent` means that a trusted caller sent it."""

    relays = False
    """It only passes requests on, so what its errors say of them is true of the original."""

    def __init__(self, fn: Callable[..., Any], sent: bool = False) -> None:
        refuse_mode_decorated_async(fn)
        self._sent = sent
        self.fn = fn
        self.kind = _kind_of(fn)
        self.direct = is_wrapper(fn)

    @cached_property
    def methods(self) -> dict[str, Callable[..., Any]]:
        """A class's public methods. Properties, nested classes and attributes are not."""
        found = {}
        for name, member in self._members().items():
            if not name.startswith("_") and inspect.isroutine(member):
                method = getattr(self.fn, name)
                if callable(method) and not inspect.isclass(method):
                    refuse_mode_decorated_async(method)
                    found[name] = method
        return found

    def _members(self) -> dict[str, Any]:
        """What the class's author wrote. A library's methods were not written for strangers."""
        members: dict[str, Any] = {}
        if isinstance(cls := self.fn, type):
            for base in reversed(cls.__mro__):
                offered = self._sent or not _is_library(base, cls)
                members |= vars(base) if offered else dict.fromkeys(vars(base))
        return dict(sorted(members.items()))

    def allow_in(self, codec: Codec) -> None:
        """Let `codec` build the types that are named in the signatures."""
        if self.kind != "class":
            codec.allow_signature(self.fn)
            return
        for method in (inspect.getattr_static(self.fn, "__init__"), *self.methods.values()):
            # torch's annotations name modules and hooks, which no caller should get to build.
            if not str(getattr(method, "__module__", "")).startswith("torch."):
                codec.allow_signature(method)

    def describe(self) -> dict[str, Any]:
        try:
            signature = str(inspect.signature(self.fn))
        except ValueError:  # Some built-ins have none.
            signature = "(...)"
        return {
            "kind": self.kind,
            "signature": signature,
            "doc": inspect.getdoc(self.fn) or "",
            "methods": {name: Handler(fn).describe() for name, fn in self.methods.items()},
        }


class Service:
    """A set of functions, coroutines, generators and classes that can be called by name."""

    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}
        self._directories: WeakSet[ServiceTable] = WeakSet()

    @overload
    def expose(self, fn: F, /, *, name: str | None = None) -> F: ...
    @overload
    def expose(self, /, *, name: str | None = None) -> Callable[[F], F]: ...
    def expose(self, fn: Callable[..., Any] | None = None, /, *, name: str | None = None) -> Any:
        """Let peers call `fn` as `name`, by default its own. Returns `fn` unchanged.

        A plain function runs on the event loop unless it is offloaded. A future that it returns
        is awaited. Generators are for `rpc_stream`, and classes for `remote`.
        """
        if fn is None:
            return partial(self.expose, name=name)
        if not callable(fn):
            raise TypeError(
                f"expose takes a function or a class, not a {type(fn).__name__}; "
                "to choose the name, write expose(name=...)"
            )
        if name is None:
            name = getattr(fn, "__name__", "")
        if not isinstance(name, str) or name in ("", "<lambda>"):
            raise TypeError(f"{fn!r} has no name: write service.expose(fn, name='...')")
        if (old := self._handlers.get(name)) and old.fn != fn and not _redefines(fn, old.fn):
            raise ValueError(f"{name!r} is already exposed: give one of the two another name=")
        handler = Handler(fn)
        handler.methods  # noqa: B018 - refuses a bad method now, not at its first call
        self._handlers[name] = handler
        for directory in self._directories:
            directory.changed()
        with suppress(TypeError):
            _exposed_names.setdefault(fn, set()).add(name)
        return fn

    @property
    def handlers(self) -> Mapping[str, Handler]:
        return MappingProxyType(self._handlers)

    def name_of(self, fn: Callable[..., Any]) -> str | None:
        handlers = self._handlers
        for name in exposed_names(fn) or handlers:
            if name in handlers and handlers[name].fn == fn:
                return name
        return None

    def allow_in(self, codec: Codec) -> None:
        for handler in self._handlers.values():
            handler.allow_in(codec)

    def describe(self) -> dict[str, dict[str, Any]]:
        """Each exposed name's kind, signature, docstring and methods."""
        return {name: handler.describe() for name, handler in self._handlers.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        # The functions are state, not arguments, as they may refer to the service in turn.
        return Service, (), {name: handler.fn for name, handler in self._handlers.items()}

    def __setstate__(self, functions: dict[str, Callable[..., Any]]) -> None:
        for name, fn in functions.items():
            self.expose(fn, name=name)

    def __repr__(self) -> str:
        return f"<Service of {list(self._handlers)}>"
