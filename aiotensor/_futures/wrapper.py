"""What `offload` and `batched` share: standing in for a function or a method.

Both return an object, since they have state. It must still bind, pickle and report its name as the
function would, also under other decorators, or a method's calls would go to the wrong queue.
"""

import asyncio
import functools
import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeAlias

from aiotensor._futures.entry import running_loop
from aiotensor._futures.executors import at_work

Finish: TypeAlias = Callable[[list[Any], bool], bool]
"""Is given a result in a list, and whether it is fresh. May replace it, and says whether it is
fresh then. It runs in the function's turn."""


class Wrapper:
    """Binds and pickles as the function that it replaces would."""

    def __init__(self, decorator: str, fn: Callable[..., Any], *settings: Any) -> None:
        if isinstance(fn, staticmethod | classmethod):
            raise TypeError(f"write @{type(fn).__name__} above @{decorator}, not below it")
        if not callable(fn):
            raise TypeError(f"{decorator} takes a function, not {type(fn).__name__}")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._settings = fn, settings
        self._name: str = getattr(fn, "__name__", type(fn).__name__)
        self._binds: bool = not isinstance(fn, MethodType) and hasattr(type(fn), "__get__")
        self._classes: set[str] = set()
        """The qualified names of the classes of which it may be a method.

        Under another decorator `__get__` is never called, so where it was defined counts too.
        """
        scope = getattr(fn, "__qualname__", "").rpartition(".")[0]
        if isinstance(fn, Wrapper):
            self._binds, self._classes = fn._binds, fn._classes
        elif self._binds and scope and not scope.endswith("<locals>"):
            self._classes.add(scope)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _call_directly(self, args: tuple[Any, ...], kwargs: dict[str, Any], finish: Finish) -> Any:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not self._binds:
            return self
        self._classes.add((owner or type(instance)).__qualname__)
        return self if instance is None else MethodType(self, instance)

    def _is_method_call(self, args: tuple[Any, ...]) -> bool:
        return bool(self._classes) and is_method_call(self._classes, self._name, args)

    def _callers_loop(self) -> asyncio.AbstractEventLoop:
        if (loop := asyncio._get_running_loop()) is not None:
            return loop
        if threading.get_ident() in at_work:
            raise RuntimeError(
                f"{self._name} gives a future, which an offloaded function can't await: move the "
                "shared work into a plain function, or call both from an `async def`"
            )
        return running_loop(self._name)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self._fn, *self._settings))


def is_method_call(classes: set[str], name: str, args: tuple[Any, ...]) -> bool:
    """Whether the first argument is the method's object, or a class method's class."""
    if not args:
        return False
    bases = type(args[0]).__mro__
    for base in (*args[0].__mro__, *bases) if type in bases else bases:
        if base.__qualname__ in classes:
            return not isinstance(vars(base).get(name), staticmethod)
    return False


def is_wrapper(fn: object, kind: type[Wrapper] = Wrapper) -> bool:
    """Whether `fn` is what `offload` or `batched` returned, or a method bound from that."""
    return isinstance(fn.__func__ if isinstance(fn, MethodType) else fn, kind)


def call_directly(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], finish: Finish) -> Any:
    """Call a function that `is_wrapper`, with no user's code in between.

    That allows two shortcuts. Nobody else holds the arguments, so they need no copy. And a worker
    thread can `finish` the result itself, in place of keeping its turn while the loop does.
    """
    if isinstance(fn, MethodType):
        fn, args = fn.__func__, (fn.__self__, *args)
    return fn._call_directly(args, kwargs, finish)
