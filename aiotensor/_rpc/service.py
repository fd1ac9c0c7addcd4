"""What a process lets others call, and how a name leads to it.

A name from the network must reach only what its author meant to offer. So names are looked up in
tables that were filled in advance, and no other is ever given to `getattr`: a `Service` holds what
was exposed, and a remote object offers the public methods that its class's author wrote.

A `Handler` is one callable. A `HandlerTable` finds handlers for the requests of one server, or of
one remote object. `names` goes the other way, at the caller, from a function to its name.
"""

import difflib
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from contextvars import Context
from functools import cached_property, partial
from inspect import getattr_static, isfunction
from types import MappingProxyType
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar, overload
from weakref import WeakKeyDictionary, WeakSet

from aiotensor._codec import Codec
from aiotensor._errors import AuthError
from aiotensor._futures.threads import executor_owner, is_offloaded
from aiotensor._futures.wrapper import is_wrapper
from aiotensor._rpc.libraries import is_library
from aiotensor._rpc.messages import CALL, CREATE, STREAM
from aiotensor._state import refuse_mode_decorated_async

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


def _redefines(new: object, old: object) -> bool:
    """Whether both have one top-level name in `__main__`, as when a notebook's cell runs again."""
    first, second = (
        (getattr(fn, "__module__", ""), getattr(fn, "__qualname__", "<")) for fn in (new, old)
    )
    return first == second and first[0] == "__main__" and first[1].isidentifier()


def _refuse_batched_above(fn: Callable[..., Any]) -> None:
    """With `@batched` above `@expose`, the bare function would silently take an item for a batch.

    At decoration that looks like making a batched twin. It shows later: the twin has `fn`'s name.
    """
    module = sys.modules.get(getattr(fn, "__module__", ""))
    name = getattr(fn, "__qualname__", "")
    named = getattr(module, "__dict__", {}).get(name, fn)
    if (
        hasattr(named, "warm_up")
        and not hasattr(fn, "warm_up")
        and not exposed_names(named)
        and inspect.unwrap(named, stop=lambda layer: layer is fn) is fn
    ):
        raise TypeError(
            f"{name} was exposed before it was batched, so a call's item would be taken for a "
            "batch: write @service.expose above @batched"
        )


class Handler:
    """Something callable, and how to run it.

    `sent` means that a trusted caller sent `fn` itself, not a name. Such a class also offers the
    methods that it inherits from libraries.
    """

    __slots__ = ("__dict__", "direct", "fn", "is_coroutine", "relays", "takes_encoded")

    def __init__(self, fn: Callable[..., Any], sent: bool = False, relays: bool = False) -> None:
        refuse_mode_decorated_async(fn)
        self._sent = sent
        self.fn = fn
        self.relays = relays
        """It only forwards the request. So its call inherits the deadline, and if that call fails
        with `PeerLost(maybe_ran=False)`, the request has not run either."""
        self.kind = _kind_of(fn)
        self.is_coroutine = self.kind == "coroutine"
        self.direct = is_wrapper(fn)
        """It is offloaded or batched, so `call_directly` can skip copying its arguments, and have
        its result encoded on the thread that makes it."""
        self.takes_encoded: bool = self.direct and getattr(fn, "_takes_encoded", False)
        """It is batched, and may be given an `EncodedItem` in its item's place."""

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
                offered = (
                    self._sent or base is cls or not is_library(base.__module__, cls.__module__)
                )
                # A library's names map to None, so they still hide those that they override.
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

    _exposures: ClassVar[int] = 0
    """How often any service has exposed anything: until that changes, no name does."""

    def __init__(self) -> None:
        self._handlers: dict[str, Handler] = {}
        self._tables: WeakSet[ServiceTable] = WeakSet()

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
        for table in self._tables:
            table.changed()
        with suppress(TypeError):
            _exposed_names.setdefault(fn, set()).add(name)
        Service._exposures += 1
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

    def _check(self) -> None:
        """Call it before the service is served, here or by a pool."""
        for handler in self._handlers.values():
            _refuse_batched_above(handler.fn)

    def __reduce__(self) -> tuple[Any, ...]:
        # The functions are state, not arguments, as they may refer to the service in turn.
        return Service, (), {name: handler.fn for name, handler in self._handlers.items()}

    def __setstate__(self, functions: dict[str, Callable[..., Any]]) -> None:
        for name, fn in functions.items():
            self.expose(fn, name=name)

    def __repr__(self) -> str:
        return f"<Service of {list(self._handlers)}>"


_USES = {
    # A function may be streamed, since it may return an iterable.
    "function": ((CALL, STREAM), "a function: use rpc_call"),
    "coroutine": ((CALL, STREAM), "a function: use rpc_call"),
    "generator": ((STREAM,), "a generator: use rpc_stream"),
    "class": ((CREATE,), "a class: use remote"),
}
"""For each kind of handler: the requests that may run it, and the advice for the others."""


class HandlerTable:
    """The handlers at one address, or of one remote object."""

    id = 0
    """A remote object's name among all those of its process."""

    def __init__(self, context: Context) -> None:
        self.context = context
        """Each handler runs in a copy of this."""
        self.calls: dict[str | None, Handler] = {}
        """A cache of `find` for `CALL`s, by name. None, a sent function's name, always misses."""

    def find(self, kind: int, fn: str | Callable[..., Any]) -> Handler:
        """The handler for a request of this kind. Only a trusted caller's `fn` is not a name."""
        if isinstance(fn, str):
            handler = self.calls.get(fn) or self._named(fn)
        else:
            handler = Handler(fn, sent=True)
        kinds, advice = _USES[handler.kind]
        if kind not in kinds:
            raise TypeError(f"{getattr(fn, '__name__', fn)!r} is {advice}")
        if kind == CALL and isinstance(fn, str):
            self.calls[fn] = handler
        return handler

    def _named(self, name: str) -> Handler:
        raise NotImplementedError

    async def create(
        self, handler: Handler, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> "HandlerTable":
        """Build a remote object."""
        context = _with_executor(self.context, _ExecutorOwner())
        cls: Any = handler.fn
        if is_offloaded(cls.__init__):
            instance = cls.__new__(cls)
            await instance.__init__(*args, **kwargs)
        else:
            instance = cls(*args, **kwargs)
        return ObjectTable(context, instance, handler.methods.keys())

    async def exposed(self) -> dict[str, Any]:
        """What `Service.describe` gives."""
        raise NotImplementedError

    async def workers(self) -> list[dict[str, Any] | None]:
        """The metrics of the processes that do the work, if this one passes it on."""
        return []

    async def release(self) -> None:
        """Called when a remote object's handle is closed."""

    def abandon(self) -> None:
        """Called in place of `release` when its owner has dropped it, or is gone."""

    def public(self) -> "HandlerTable":
        """This remote object, with only the methods that an untrusted caller may call."""
        return self


class ServiceTable(HandlerTable):
    """A service, as one server offers it."""

    def __init__(self, context: Context, service: Service, codec: Codec) -> None:
        super().__init__(_with_executor(context, service))
        self._service = service
        self._codec = codec
        self._stale = False
        """The service has changed, and `codec` does not yet allow its new signatures' types."""
        service._check()
        service.allow_in(codec)
        service._tables.add(self)

    def changed(self) -> None:
        """A service may grow, or have a function replaced, while it is served."""
        self._stale = True
        self.calls.clear()

    def _named(self, name: str) -> Handler:
        handlers = self._service.handlers
        if name not in handlers:
            raise _unknown(name, handlers, "exposed", "put @service.expose on it")
        if self._stale:
            self._service.allow_in(self._codec)
            self._stale = False
        return handlers[name]

    async def exposed(self) -> dict[str, Any]:
        return self._service.describe()


class ObjectTable(HandlerTable):
    """Holds a remote object. No cycle runs through it, so dropping it frees the object at once."""

    def __init__(self, context: Context, instance: object, methods: Collection[str]) -> None:
        super().__init__(context)
        self.instance = instance
        self._methods = methods

    @classmethod
    def of(cls, context: Context, instance: object) -> "ObjectTable":
        """The table for an object that exists already, with all that a trusted caller may call."""
        methods = _method_names(type(instance))[True]
        return cls(_with_executor(context, _ExecutorOwner()), instance, methods)

    def again(self, public: bool) -> "ObjectTable":
        """Another table for the same object, which has no id yet."""
        methods = self._methods
        if public:
            methods = _method_names(type(self.instance))[False].intersection(methods)
        return ObjectTable(self.context, self.instance, methods)

    @cached_property
    def _public(self) -> "ObjectTable":
        return self.again(public=True)

    def public(self) -> "ObjectTable":
        return self._public

    def _named(self, name: str) -> Handler:
        if name not in self._methods:
            cls = type(self.instance)
            if not name.startswith("_") and isfunction(getattr_static(cls, name, None)):
                base = next(base for base in cls.__mro__ if name in vars(base))
                raise AuthError(
                    f"{cls.__name__} only inherits {name!r} from a library, so it is not exposed: "
                    f"define it in the class, or write `{name} = {base.__name__}.{name}` there"
                )
            what = f"a public method of {cls.__name__}"
            raise _unknown(name, self._methods, what, "nothing else of it can be reached")
        return Handler(getattr(self.instance, name))

    async def exposed(self) -> dict[str, Any]:
        return {name: self._named(name).describe() for name in self._methods}


_methods_of: WeakKeyDictionary[type, tuple[frozenset[str], ...]] = WeakKeyDictionary()


def _method_names(cls: type) -> tuple[frozenset[str], ...]:
    """A class's methods: first those for any caller, then those for a trusted one."""
    if (names := _methods_of.get(cls)) is None:
        handlers = Handler(cls), Handler(cls, sent=True)
        names = _methods_of[cls] = tuple(frozenset(each.methods) for each in handlers)
    return names


class _ExecutorOwner:
    """Stands in for a remote object as its `executor_owner`.

    Copies of a context may outlive the object, and would keep it alive if they held it.
    """


def _with_executor(context: Context, owner: object) -> Context:
    """A copy of `context` in which offloaded functions run on `owner`'s worker thread."""
    context = context.copy()
    context.run(executor_owner.set, owner)
    return context


def _unknown(name: str, names: Collection[str], what: str, remedy: str) -> AuthError:
    name = name[:100]  # The caller chose it: bound the search, and the message.
    close = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"{remedy}; there are {sorted(names)}"
    return AuthError(f"{name!r} is not {what}: {advice:.1000}")
