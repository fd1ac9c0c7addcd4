"""Finding the handler for a request, in a service or in a remote object."""

import difflib
from collections.abc import Callable, Collection
from contextvars import Context
from inspect import getattr_static, isfunction
from typing import Any

from aiotensor._codec import Codec
from aiotensor._errors import AuthError
from aiotensor._futures.threads import executor_owner, is_offloaded
from aiotensor._rpc.messages import CALL, CREATE, STREAM
from aiotensor._rpc.service import Handler, Service

_USES = {
    "function": ((CALL, STREAM), "a function: use rpc_call"),
    "coroutine": ((CALL, STREAM), "a function: use rpc_call"),
    "generator": ((STREAM,), "a generator: use rpc_stream"),
    "class": ((CREATE,), "a class: use remote"),
}


class HandlerTable:
    """The handlers at one address, or of one remote object."""

    def __init__(self, context: Context) -> None:
        self.context = context
        """Each handler runs in a copy of this."""
        self.calls: dict[str | None, Handler] = {}
        """What `find` gave for plain calls, where it may be used again."""

    def find(self, kind: int, fn: str | Callable[..., Any]) -> Handler:
        """The handler for a request of this kind. Only a trusted caller's `fn` is not a name."""
        handler = self._named(fn) if isinstance(fn, str) else Handler(fn, sent=True)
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
        context = _with_lane(self.context, _Lane())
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
        """The figures of the processes that do the work, if this one passes it on."""
        return []

    async def release(self) -> None:
        """Called when a remote object's handle is closed."""


class ServiceTable(HandlerTable):
    def __init__(self, context: Context, service: Service, codec: Codec) -> None:
        super().__init__(_with_lane(context, service))
        self._service = service
        self._codec = codec
        self._stale = False
        service.allow_in(codec)
        service._directories.add(self)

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
        self._instance = instance
        self._methods = methods

    def _named(self, name: str) -> Handler:
        if name not in self._methods:
            cls = type(self._instance)
            if not name.startswith("_") and isfunction(getattr_static(cls, name, None)):
                base = next(base for base in cls.__mro__ if name in vars(base))
                raise AuthError(
                    f"{cls.__name__} only inherits {name!r} from a library, so it is not exposed: "
                    f"define it in the class, or write `{name} = {base.__name__}.{name}` there"
                )
            what = f"a public method of {cls.__name__}"
            raise _unknown(name, self._methods, what, "nothing else of it can be reached")
        return Handler(getattr(self._instance, name))

    async def exposed(self) -> dict[str, Any]:
        return {name: self._named(name).describe() for name in self._methods}


class _Lane:
    """Stands for a remote object as a lane's owner, so that no copied context keeps it alive."""


def _with_lane(context: Context, owner: object) -> Context:
    context = context.copy()
    context.run(executor_owner.set, owner)
    return context


def _unknown(name: str, names: Collection[str], what: str, remedy: str) -> AuthError:
    name = name[:100]
    close = difflib.get_close_matches(name, names, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"{remedy}; there are {sorted(names)}"
    return AuthError(f"{name!r} is not {what}: {advice:.1000}")
