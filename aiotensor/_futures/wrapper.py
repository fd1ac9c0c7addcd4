"""What `offload` and `batched` share: standing in for a function or a method."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any


class Wrapper:
    """Binds and pickles as the function that it replaces would."""

    def __init__(self, fn: Callable[..., Any], *settings: Any) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._settings = fn, settings
        self._name: str = getattr(fn, "__name__", type(fn).__name__)
        self._is_method = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._is_method = True
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (type(self), (self._fn, *self._settings))
