"""Copying a msgspec struct's class, for a receiver that can't import it.

cloudpickle makes an empty class and then sets its attributes. But a struct's fields, defaults and
options are fixed when its class is made, so that copy would have none.
"""

import functools
from typing import Any

import msgspec

_OPTIONS = (
    *("array_like", "cache_hash", "dict", "eq", "forbid_unknown_fields", "frozen", "gc"),
    *("omit_defaults", "order", "repr_omit_defaults", "tag", "tag_field", "weakref"),
)


def struct_maker(cls: Any) -> Any:
    """What cloudpickle is to call in place of the metaclass of `cls`."""
    names = cls.__struct_fields__
    defaults = dict(zip(names[::-1], cls.__struct_defaults__[::-1], strict=False))
    fields = []
    for name, encoded in zip(names, cls.__struct_encode_fields__, strict=True):
        default = defaults.get(name, msgspec.NODEFAULT)
        made = type(default).__module__ == "msgspec._core" and hasattr(default, "factory")
        setting = ("default_factory", default.factory) if made else ("default", default)
        if name in cls.__annotations__:
            fields.append((name, encoded, *setting))
    options = {name: getattr(cls.__struct_config__, name) for name in _OPTIONS}
    options["kw_only"] = any(name not in cls.__match_args__ for name, *_ in fields)
    checks = "__post_init__" in vars(cls)
    return functools.partial(_make, type(cls), tuple(fields), tuple(options.items()), checks)


def _make(
    meta: Any, fields: Any, options: Any, checks: bool, name: str, bases: Any, body: Any
) -> Any:
    # The true annotations come with the other attributes, and msgspec reads them only later.
    body["__annotations__"] = dict.fromkeys((field[0] for field in fields), Any)
    for field, encoded, setting, default in fields:
        body[field] = msgspec.field(name=encoded, **{setting: default})
    if checks:  # msgspec keeps the one that it finds now.
        body["__post_init__"] = lambda self: type(self).__post_init__(self)
    return meta(name, bases, body, **dict(options))
