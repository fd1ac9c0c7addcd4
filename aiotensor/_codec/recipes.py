"""Classes that tell pickle how to rebuild them, on their way to a receiver that takes no pickle.

Such a receiver runs no recipe: it copies attributes. Often that gives the same, as for a
`Fraction`. It doesn't for a singleton, a handle, or views that a constructor ties together. So the
sender compares the two ways, and refuses the value unless they agree.
"""

import copy
import copyreg
from collections.abc import Callable, Hashable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch

from aiotensor._codec.plans import Plan, attributes_in, contents_of, fill, new_instance
from aiotensor._codec.walk import OR_TRUST, SCALARS, describe_type
from aiotensor._codec.wire import Refusal

_CONSTRUCTORS = [vars(copyreg)[name] for name in ("__newobj__", "__newobj_ex__", "_reconstructor")]


def recipe_of(value: Any) -> Any:
    """What pickle would be told: a global's name, or a function, its arguments and a state."""
    reduce: Any = copyreg.dispatch_table.get(type(value))
    recipe = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(recipe, str):
        return recipe
    return tuple(list(step) if isinstance(step, Iterator) else step for step in recipe)


def check_recipe(value: Any, plan: Plan) -> None:
    """Refuse `value` unless a copy of its attributes is what its class's recipe would make."""
    why = (
        "its class pickles in a way of its own, and a copy of its attributes would differ; "
        f"send what describes it, {OR_TRUST}"
    )
    try:
        agree = _agree(value, plan)
    except Exception as error:
        raise Refusal(describe_type(type(value)), why) from error
    if not agree:
        raise Refusal(describe_type(type(value)), why)


def _agree(value: Any, plan: Plan) -> bool:
    cls: Any = type(value)
    # With a finalizer it owns something outside its attributes, which a copy would release.
    if hasattr(cls, "__del__") or isinstance(recipe := recipe_of(value), str):
        return False
    state = plan.getstate(value)
    if not isinstance(value, torch.Tensor):
        # The recipe must draw on nothing but what a copy has.
        copied = new_instance(cls, plan.base, *contents_of(value, plan))
        fill(copied, plan, dict(attributes_in(object.__getstate__(value))))
        if not same(recipe, recipe_of(copied)):
            return False
    make, arguments, *rest = recipe
    if make is cls or make in _CONSTRUCTORS or getattr(make, "__self__", None) is cls:
        made = make(*arguments)
        if made is value or type(made) is not cls:
            return False
        copy.copy(_Recipe(lambda: made, *rest))
        return _remade(made, value, plan)
    # Any other function may do anything, so it is not run. It must be given every attribute, and
    # not be a look-up of an object that counts by its identity.
    given = [*arguments, *rest]
    if not any(item is cls for item in given) and cls.__eq__ is object.__eq__:
        return False
    wanted = [state] if plan.setstate else attributes_in(state).values()
    given += [item for each in given if type(each) is dict for item in each.values()]
    return all(any(same(item, other) for other in given) for item in wanted)


class _Recipe:
    """Has `copy.copy` apply a recipe's state and items to what `make` returns."""

    def __init__(self, make: Callable[[], Any], *rest: Any) -> None:
        self._recipe = make, (), *rest

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


def _remade(made: Any, value: Any, plan: Plan) -> bool:
    """Whether `value` has all that its recipe made. What it gained since may travel too."""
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
    # A view that a recipe makes shares memory with another attribute. Sent, it would not.
    if isinstance(first, torch.Tensor):
        views = first._base is not None or second._base is not None
        return not views and first.dtype == second.dtype and torch.equal(first, second)
    if isinstance(first, np.ndarray) and not (first.flags.owndata and second.flags.owndata):
        return False
    try:
        return same(recipe_of(first), recipe_of(second))
    except (TypeError, RecursionError):  # It can't be pickled, or holds itself.
        return False
