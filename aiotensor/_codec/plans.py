"""What a class's instances are made of, and how one is made again without its constructor.

A constructor may do anything, and its arguments can't be told from an instance. So an instance is
taken as the built-in value that it extends, and its attributes. A `ClassPlan` works that out once
for each class, and refuses a class whose instances hold more.
"""

import copy
import copyreg
import dataclasses
import enum
import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, MappingView
from functools import lru_cache
from io import IOBase
from itertools import repeat
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from aiotensor._codec.classes import ALWAYS_ALLOWED
from aiotensor._codec.core import OR_REGISTER, SCALARS, describe_type, name_of
from aiotensor._codec.wire import Refusal
from aiotensor._internals.extents import require_elements
from aiotensor._internals.serialization import PICKLE_CONSTRUCTORS, is_native, view_base

# For each base that can be extended: the type of its contents, and how they are copied out.
BASES: dict[type, tuple[type, Callable[[Any], Any]]] = {
    object: (type(None), lambda value: None),
    SimpleNamespace: (type(None), lambda value: None),
    tuple: (tuple, lambda value: tuple(tuple.__iter__(value))),
    list: (list, list.copy),
    deque: (list, lambda value: list(deque.__iter__(value))),
    dict: (dict, lambda value: dict(dict.items(value))),
    defaultdict: (dict, lambda value: dict(dict.items(value))),
    OrderedDict: (dict, lambda value: dict(OrderedDict.items(value))),
    set: (set, lambda value: set(set.__iter__(value))),
    frozenset: (frozenset, lambda value: frozenset(frozenset.__iter__(value))),
    str: (str, str.__str__),
    bytes: (bytes, lambda value: bytes(memoryview(value))),
    int: (int, int.__int__),
    float: (float, float.__float__),
}

IMMUTABLE = (tuple, frozenset, str, bytes, int, float)

_PICKLING = frozenset({"__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__"})
_STOCK = (Counter, torch.Tensor, torch.nn.Parameter)
"""Their `__reduce__` says no more than their contents and attributes do."""


def _remedy(cls: type) -> str:
    if issubclass(cls, Awaitable):
        return "await it, and send its result"
    if issubclass(cls, IOBase):
        return "read it, and send its contents"
    if issubclass(cls, Iterator | MappingView):
        return "send a list of its items"
    return f"send what describes it, {OR_REGISTER}"


def _overrides_pickling(cls: Any, base: type) -> bool:
    """Whether pickle would run code of the class, other than `__setstate__`, to rebuild it."""
    tensor = issubclass(cls, torch.Tensor)
    for owner in cls.__mro__:
        hooks = vars(owner).keys() & ({"__reduce_ex__"} if tensor else _PICKLING)
        if "_fields" in vars(owner):  # Made by `namedtuple`.
            hooks.discard("__getnewargs__")
        if hooks and not is_native(owner) and owner not in _STOCK:
            return name_of(cls) not in ALWAYS_ALLOWED
    if tensor or base in IMMUTABLE or not inspect.isfunction(cls.__new__):
        return False
    try:
        inspect.signature(cls.__new__).bind(cls)
    except TypeError:
        return False
    return True  # It may hand out an instance that it keeps.


class ClassPlan:
    """What is known about a class before any instance is seen."""

    def __init__(self, cls: Any) -> None:
        natives = [base for base in cls.__mro__ if is_native(base)]
        tensor = issubclass(cls, torch.Tensor)
        if cls is object or not (tensor or all(base in BASES for base in natives)):
            raise Refusal(describe_type(cls), f"it is not data; {_remedy(cls)}")
        self._cls = cls
        self.base: Any = natives[0]
        """The built-in class that it extends."""
        self.shared = cls.__hash__ in (None, object.__hash__)
        """It doesn't hash by its contents, so any mention of it may be a reference."""
        self.slots = {
            name: member
            for base in reversed(cls.__mro__)
            if not is_native(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType) and member.__objclass__ is base
        }
        # Those that `dataclass` generates go by position, which a changed class would misread.
        setstate = getattr(cls, "__setstate__", None)
        generated = getattr(setstate, "__module__", None) == "dataclasses"
        self.setstate = None if generated or setstate is torch.Tensor.__setstate__ else setstate
        self.getstate = object.__getstate__ if generated else cls.__getstate__
        is_dataclass = dataclasses.is_dataclass(cls)
        self.fields = dataclasses.fields(cls) if is_dataclass else ()
        self.field_names = {field.name for field in self.fields}
        self.length = len(cls._fields) if self.base is tuple and hasattr(cls, "_fields") else None
        self._overrides = _overrides_pickling(cls, self.base)
        frozen = is_dataclass and cast(Any, cls).__dataclass_params__.frozen
        self.mutable = not frozen and self.base not in IMMUTABLE
        self.is_enum = issubclass(cls, enum.Enum)
        record = (is_dataclass or self.length is not None) and not self.is_enum
        self.record = record
        self.prefers_pickle = name_of(cls) not in ALWAYS_ALLOWED and not record
        self.tabular = (
            record
            and not self.setstate
            and self.getstate is object.__getstate__
            and self.base in (object, tuple)
            and (self.base is tuple) + bool(self.slots) + bool(cls.__dictoffset__) == 1
        )
        """An instance is its items, its slots or its `__dict__`, and nothing else."""

    @property
    def has_reduce(self) -> bool:
        """Whether the class tells pickle how to rebuild it. It may register that at any time."""
        return self._overrides or self._cls in copyreg.dispatch_table


plan_of: Callable[[Any], ClassPlan] = lru_cache(maxsize=1024)(ClassPlan)


def contents_of(value: Any, plan: ClassPlan) -> tuple[Any, Any]:
    """A copy of the built-in value that `value` extends, and what else that base is told."""
    base = plan.base
    setting = None
    if base is deque:
        setting = value.maxlen
    elif base is defaultdict:
        setting = value.default_factory
    elif base is dict and type(value).__dictoffset__:
        setting = vars(value) is value or None  # Its items are its attributes.
    return BASES[base][1](value), setting


# A pickle calls the next three, and may do so before it has completed the class. So they make no
# plan, which would be remembered.


def new_instance(cls: Any, base: Any, contents: Any = None, setting: Any = None) -> Any:
    """An instance with no attributes. No code of the class runs."""
    if base in IMMUTABLE:
        return base.__new__(cls, contents)
    value = base.__new__(cls)
    if contents is not None:
        set_contents(value, base, contents, setting)
    return value


def set_contents(value: Any, base: Any, contents: Any, setting: Any) -> None:
    if base is deque:
        deque.__init__(value, contents, setting)
    elif base is defaultdict:
        defaultdict.__init__(value, setting, contents)
    elif base is OrderedDict:
        deque(map(OrderedDict.__setitem__, repeat(value), contents, contents.values()), maxlen=0)
    else:
        base.__init__(value, contents)
        if setting and base is dict:
            object.__setattr__(value, "__dict__", value)


def set_state(value: Any, state: Any) -> None:
    """Give a new instance what `__getstate__` returned for another."""
    setstate = getattr(type(value), "__setstate__", None)
    if setstate not in (None, torch.Tensor.__setstate__, np.ndarray.__setstate__):
        setstate(value, state)
        return
    attributes, slots = state if type(state) is tuple else (state, {})
    if attributes:
        object.__getattribute__(value, "__dict__").update(attributes)
    for name, item in slots.items():
        object.__setattr__(value, name, item)


def attributes_in(state: Any) -> dict[str, Any]:
    """The `__dict__` and the slots in what `object.__getstate__` returns."""
    attributes: dict[str, Any] = (state[0] or {}) | state[1] if type(state) is tuple else state
    return attributes or {}


def fill(value: Any, plan: ClassPlan, attributes: dict[str, Any]) -> None:
    cls = type(value)
    if plan.getstate is object.__getstate__ and not plan.field_names <= attributes.keys():
        for field in plan.fields:
            if field.init and field.name not in attributes:
                if field.default_factory is not dataclasses.MISSING:
                    attributes[field.name] = field.default_factory()
                elif field.name in plan.slots and field.default is not dataclasses.MISSING:
                    attributes[field.name] = field.default
                elif field.name in plan.slots or not hasattr(cls, field.name):
                    raise differs(cls, f"it has no field {field.name!r}")
    for name, member in plan.slots.items():
        if name in attributes:
            member.__set__(value, attributes.pop(name))
    if attributes:
        if not cls.__dictoffset__:
            raise differs(cls, f"it has the attribute {next(iter(attributes))!r:.60}")
        object.__getattribute__(value, "__dict__").update(attributes)


def differs(cls: type, how: str) -> Refusal:
    return Refusal(
        describe_type(cls), f"the sender's class differs ({how}); use one version on both ends"
    )


# Classes with their own `__reduce__`, on their way to a receiver that takes no pickle
#
# Such a receiver calls no `__reduce__` result: it copies attributes. Often that gives the same, as
# for a `Fraction`. It doesn't for a singleton, a handle, or views that a constructor ties together.
# So the sender compares the two ways, and refuses the value unless they agree.


def _reduce(value: Any) -> Any:
    """What pickle would be told: a global's name, or a function, its arguments and a state."""
    reduce: Any = copyreg.dispatch_table.get(type(value))
    reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    return tuple(list(step) if isinstance(step, Iterator) else step for step in reduced)


def check_reduce(value: Any, plan: ClassPlan) -> None:
    """Refuse `value` unless a copy of its attributes is what pickle would make."""
    why = (
        "its class pickles in a way of its own, and a copy of its attributes would differ; "
        f"send what describes it, {OR_REGISTER}"
    )
    try:
        agree = _agree(value, plan)
    except Exception as error:
        raise Refusal(describe_type(type(value)), why) from error
    if not agree:
        raise Refusal(describe_type(type(value)), why)


def _agree(value: Any, plan: ClassPlan) -> bool:
    cls: Any = type(value)
    # With a finalizer it owns something outside its attributes, which a copy would release.
    if hasattr(cls, "__del__") or isinstance(reduced := _reduce(value), str):
        return False
    state = plan.getstate(value)
    if not isinstance(value, torch.Tensor):
        # `__reduce__` must draw on nothing but what a copy has. That is only the state, unless a
        # `__setstate__` makes more of it.
        remade = plan.setstate is not None and state is not None
        copied = new_instance(cls, plan.base, *contents_of(value, plan))
        fill(copied, plan, dict(attributes_in(object.__getstate__(value) if remade else state)))
        if not same(reduced, _reduce(copied)):
            return False
    make, arguments, *rest = reduced
    if make is cls or make in PICKLE_CONSTRUCTORS or getattr(make, "__self__", None) is cls:
        made = make(*arguments)
        if made is value or type(made) is not cls:
            return False
        copy.copy(_Reduced(lambda: made, *rest))
        return _remade(made, value, plan)
    # Any other function may do anything, so it is not run. It must be given every attribute, and
    # not be a look-up of an object that counts by its identity.
    given = [*arguments, *rest]
    if not any(item is cls for item in given) and cls.__eq__ is object.__eq__:
        return False
    wanted = [state] if plan.setstate else attributes_in(state).values()
    given += [item for each in given if type(each) is dict for item in each.values()]
    return all(any(same(item, other) for other in given) for item in wanted)


class _Reduced:
    """Has `copy.copy` apply a reduction's state and items to what `make` returns."""

    def __init__(self, make: Callable[[], Any], *rest: Any) -> None:
        self._reduced = make, (), *rest

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _remade(made: Any, value: Any, plan: ClassPlan) -> bool:
    """Whether `value` has all that pickle made of it. What it gained since may travel too."""
    tensor = isinstance(value, torch.Tensor)
    if not (tensor or same(contents_of(made, plan), contents_of(value, plan))):
        return False
    if plan.setstate:
        return same(plan.getstate(made), plan.getstate(value))
    new, old = attributes_in(plan.getstate(made)), attributes_in(plan.getstate(value))
    gained = [old[name] for name in old.keys() - new.keys()]
    # A remembered hash is wrong in another process.
    if isinstance(value, Hashable) and any(
        type(item) is int and item == hash(value) for item in gained
    ):
        return False
    return all(name in old and same(item, old[name]) for name, item in new.items())


def same(first: Any, second: Any) -> bool:
    """Whether two values would arrive alike. In doubt, they wouldn't."""
    if first is second:
        return True
    cls = type(first)
    if cls is not type(second) or isinstance(first, type | FunctionType):
        return False
    if cls in SCALARS or cls in (bytes, set, frozenset):
        return bool(first == second or (first != first and second != second))
    if cls in (list, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if cls is dict:
        return same(list(first.items()), list(second.items()))
    # A view that `__reduce__` makes shares memory with another attribute. Sent, it would not.
    if isinstance(first, torch.Tensor):
        require_elements(first)
        require_elements(second)
        views = view_base(first) is not None or view_base(second) is not None
        return not views and first.dtype == second.dtype and torch.equal(first, second)
    if isinstance(first, np.ndarray) and not (first.flags.owndata and second.flags.owndata):
        return False
    try:
        return same(_reduce(first), _reduce(second))
    except (TypeError, RecursionError):  # It can't be pickled, or holds itself.
        return False
