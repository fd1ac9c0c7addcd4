"""Repeating in a worker what the script did to imported modules: `torch.nn.GELU.forward = mine`.

A worker imports each module afresh, and would compute with the unpatched one. Nothing records an
assignment to a module, so the places are found in two ways. The script's code that has run is read
for stores such as `module.name = ...` and `module.table["key"] = ...`. And the modules are searched
for the script's functions and classes, which finds those of `setattr` and of a notebook's earlier
cells too. A worker gets the value that each place has at `spawn`.

A place that `init` assigns is left to it, or a wrapper would be applied twice.
"""

import dis
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from aiotensor._codec.classes import is_importable
from aiotensor._codec.namespace import MAIN, codes_in, is_scripts, namespace
from aiotensor._internals.backend_settings import other_state
from aiotensor._internals.frame_locals import locals_of

_NOT_REPEATED = ("sys.", "os.environ", "torch.backends.", "aiotensor.", *MAIN)
"""These describe one process, or reach a worker in another way."""
_LOADS = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_CODE = {FunctionType, staticmethod, classmethod, property, functools.partial}


class Place(NamedTuple):
    """A module or a class, and the way from it: attributes' names, and keys in tuples of one."""

    root: Any
    steps: tuple[Any, ...]

    def __str__(self) -> str:
        root = self.root
        name = f"{root.__module__}.{root.__qualname__}" if isinstance(root, type) else root.__name__
        return name + "".join(f".{s}" if type(s) is str else f"[{s[0]!r}]" for s in self.steps)

    def get(self) -> Any:
        if len(self.steps) == 1:  # As it is stored: a `staticmethod` stays one.
            return vars(self.root)[self.steps[0]]
        return functools.reduce(_follow, self.steps, self.root)


def _assign(root: Any, steps: tuple[Any, ...], value: object) -> None:
    *way, last = steps
    owner = functools.reduce(_follow, way, root)
    if type(last) is str:
        setattr(owner, last, value)
    else:
        owner[last[0]] = value


def _follow(owner: Any, step: Any) -> Any:
    return getattr(owner, step) if type(step) is str else owner[step[0]]


def made_by_script(init: Callable[..., Any] | None) -> dict[str, list[Any]]:
    """For each patch, by the name of its place, the function and arguments that repeat it."""
    while isinstance(init, functools.partial):
        init = init.func
    init = inspect.unwrap(getattr(init, "__func__", init))  # type: ignore[arg-type]
    inits = _Reader()
    if isinstance(init, FunctionType):
        inits.read(init.__code__, init.__globals__)
    codes = {inner for code in inits.seen for inner in codes_in(code)}
    script = _Reader()
    for frame in _running():
        script.read(frame.f_code, {**frame.f_globals, **locals_of(frame)}, frame.f_lasti)
    patches = other_state(_names_used(script.seen), _names_used(codes))
    places = script.places | {str(place): place for place in _holding_scripts_code()}
    for name, place in places.items():
        if name not in inits.places and not name.startswith(_NOT_REPEATED):
            with suppress(Exception):  # The store may be in a branch that was not taken.
                value = place.get()
                if not (type(value) is FunctionType and value.__code__ in codes):
                    patches[name] = [_assign, *place, value]
    return patches


def _names_used(codes: set[CodeType]) -> set[str]:
    return {name for code in codes for name in code.co_names}


def _running() -> list[FrameType]:
    """The script's frames in the main thread and in this one, the innermost first."""
    frames = []
    for thread in dict.fromkeys([threading.get_ident(), threading.main_thread().ident or 0]):
        frame = sys._current_frames().get(thread)
        while frame is not None:
            if frame.f_globals.get("__name__") in MAIN:
                frames.append(frame)
            frame = frame.f_back
    return frames


class _Reader:
    """Finds the places that some code assigns, itself or through the functions that it calls."""

    def __init__(self) -> None:
        self.places: dict[str, Place] = {}
        self.seen: set[CodeType] = set()

    def read(self, code: CodeType, names: Mapping[str, Any], end: int = sys.maxsize) -> None:
        if code in self.seen:
            return
        self.seen.add(code)
        steps = [s for s in dis.get_instructions(code) if s.offset < end]
        steps = [s for s in steps if s.opcode != dis.EXTENDED_ARG]
        for index, step in enumerate(steps):
            if not step.opname.startswith(_LOADS):
                continue
            value = names.get(step.argval[-1] if type(step.argval) is tuple else step.argval)
            if type(value) is FunctionType:
                if _is_called(steps, index) and is_scripts(function := inspect.unwrap(value)):
                    self.read(function.__code__, namespace())
            elif _is_root(value) and (way := _stored(steps[index + 1 : index + 16])):
                with suppress(Exception):
                    place = _nearest(Place(value, way))
                    self.places[str(place)] = place


def _is_called(steps: list[dis.Instruction], index: int) -> bool:
    """A call's operands include a NULL: before the function, or from Python 3.13 after it."""
    beside = index + (1 if sys.version_info >= (3, 13) else -1)
    pushed = 0 <= beside < len(steps) and steps[beside].opname == "PUSH_NULL"
    return pushed or "NULL" in steps[index].argrepr.split()


def _stored(steps: Iterable[dis.Instruction]) -> tuple[Any, ...]:
    """The way to what these instructions assign, from the object that was loaded before them."""
    way: list[Any] = []
    key = None
    for step in steps:
        if key is not None:
            way.append(key)
            key = None
            if step.opname == "STORE_SUBSCR":
                return tuple(way)
            if step.opname != "BINARY_SUBSCR" and step.argrepr != "[]":
                break
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            key = (step.argval,)
        elif step.opname == "LOAD_ATTR":
            way.append(step.argval)
        elif step.opname == "STORE_ATTR":
            return *way, step.argval
        else:
            break
    return ()


def _is_root(value: object) -> bool:
    if issubclass(type(value), type):
        return is_importable(value)  # type: ignore[arg-type]
    return issubclass(type(value), ModuleType) and bool(_names_in(value).get("__spec__"))


def _names_in(module: object) -> dict[str, Any]:
    """Unlike `vars`, this doesn't load a lazy module."""
    return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]


def _nearest(place: Place) -> Place:
    """The same place from the last module or class on the way, which a worker can import."""
    owner = place.root
    for index, step in enumerate(place.steps[:-1]):
        if _is_root(owner := _follow(owner, step)):
            return _nearest(Place(owner, place.steps[index + 1 :]))
    return place


def _holding_scripts_code() -> Iterator[Place]:
    """The attributes of modules, and of their classes, that are the script's code."""
    for module_name, module in sys.modules.copy().items():
        if module_name in MAIN or not _is_root(module):
            continue
        for name, value in _names_in(module).copy().items():
            if type(value) in _CODE:
                if _is_scripts_code(value):
                    yield Place(module, (name,))
            elif issubclass(type(value), type):
                home = vars(value).get("__module__")
                if home == module_name:
                    for attribute, member in vars(value).copy().items():
                        if type(member) in _CODE and _is_scripts_code(member) and _is_root(value):
                            yield Place(value, (attribute,))
                elif home in MAIN and name.isidentifier():  # Not pydantic's `Model[int]`.
                    yield Place(module, (name,))


def _is_scripts_code(value: Any) -> bool:
    if type(value) is not FunctionType:
        inner = {property: "fget", functools.partial: "func"}.get(type(value), "__func__")
        value = getattr(value, inner)
    return is_scripts(value)
