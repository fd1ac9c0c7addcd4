"""How a message names a class, and how the receiver finds it.

An untrusted receiver only looks names up among the classes that it allows: it imports nothing.
"""

import importlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch

from aiotensor import _errors
from aiotensor._codec.walk import Reader, Writer, name_of
from aiotensor._codec.wire import Node, Refusal, printable

_MAIN = "__main__."

ALWAYS_ALLOWED = {
    name_of(cls): cls
    for cls in (
        OrderedDict,
        Counter,
        defaultdict,
        deque,
        SimpleNamespace,
        torch.nn.Parameter,
        torch.nn.UninitializedParameter,
        torch.nn.UninitializedBuffer,
        *(cls for cls in vars(_errors).values() if isinstance(cls, type)),
    )
}


def _loaded(module: str, qualname: str) -> type | None:
    """A class of a module that is already imported. No `__getattr__` runs."""
    found: Any = sys.modules.get(module)
    for step in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    return found if isinstance(found, type) else None


def is_importable(cls: type) -> bool:
    """Whether any process with the same packages finds `cls` by its name."""
    main = cls.__module__ in ("__main__", "__mp_main__")
    return not main and _loaded(cls.__module__, cls.__qualname__) is cls


def pack_class(writer: Writer, cls: type) -> Node:
    """A name. Between trusted peers, a class that can't be imported brings its definition."""
    if writer.codec.trusted and not is_importable(cls):
        return writer.pack(cls, 0)
    return name_of(cls)


def find_class(reader: Reader, name: str) -> type | None:
    """The class called `name`, if this receiver may build it."""
    allowed = reader.codec.allowed
    cls = allowed.get(name) or ALWAYS_ALLOWED.get(name)
    if cls is not None or len(name) > 1000:
        return cls
    steps = name.split(".")
    splits = [(".".join(steps[:n]), ".".join(steps[n:])) for n in range(len(steps) - 1, 0, -1)]
    for module, qualname in splits:
        if reader.codec.trusted and module not in sys.modules:
            with suppress(ImportError):
                importlib.import_module(module)
        cls = _loaded(module, qualname)
        harmless = cls and steps[0] in ("builtins", "torch") and issubclass(cls, BaseException)
        if cls and (reader.codec.trusted or harmless):
            return cls
    # A script is `__main__` to itself, and has its file's name to whoever imports it.
    if name.startswith(_MAIN):
        same = {c for c in allowed.values() if c.__qualname__ == name.removeprefix(_MAIN)}
    else:
        same = {allowed[_MAIN + qualname] for _, qualname in splits if _MAIN + qualname in allowed}
    return same.pop() if len(same) == 1 else None


def build_class(reader: Reader, node: Node, base: type = object) -> Any:
    """The subclass of `base` that `node` names."""
    cls = find_class(reader, node) if type(node) is str else reader.build(node, 0)
    if cls is None and type(node) is str:
        name = printable(node[:200]).replace("\n", "\\n")
        raise Refusal(
            f"an object of type {name}",
            "the receiver can't import that type"
            if reader.codec.trusted
            else f"the receiver does not allow that type; give it allow=[{name.split('.')[-1]}], "
            "or name the type in the function's annotations",
        )
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise ValueError(f"a subclass of {base.__name__} is missing")
    return cls
