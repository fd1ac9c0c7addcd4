"""pydantic's cache of parametrized models, by which `Model[int]` is the same class each time.

A copy of such a class must be in the receiver's cache, or `isinstance(value, Model[int])` is false
there. pydantic is optional, so there is no check at start-up: a change fails the message.
"""

import sys
from collections.abc import Callable
from typing import Any


def generic_parts(cls: type) -> tuple[type, tuple[Any, ...]] | None:
    """`Model` and `(int,)`, for `Model[int]`."""
    metadata = vars(cls).get("__pydantic_generic_metadata__", {})
    return (metadata["origin"], metadata["args"]) if metadata.get("origin") else None


def parametrized(origin: type, arguments: tuple[Any, ...], make: Callable[[], type]) -> type:
    """This process's `origin[arguments]`. If it has none, `make()` is that from now on."""
    cache = sys.modules["pydantic._internal._generics"]
    cls: type | None = cache.get_cached_generic_type_late(origin, arguments, origin, arguments)
    if cls is None:
        cache.set_cached_generic_type(origin, arguments, cls := make(), origin, arguments)
    return cls
