"""msgspec's structs. They are compiled, so unlike other classes they need their constructor."""

from typing import Any

import msgspec

from aiotensor._codec.adapters.table import FAMILIES, Family, adapts, extends


def _fields(struct: Any) -> tuple[Any, ...]:
    return msgspec.structs.asdict(struct), getattr(struct, "__dict__", None)


def _has_stock_pickling(cls: Any) -> bool:
    own = cls.__reduce__, cls.__reduce_ex__
    return own == (msgspec.Struct.__reduce__, msgspec.Struct.__reduce_ex__)


@adapts(msgspec.Struct, to_data=_fields, covers=_has_stock_pickling, over_pickle=True)
def _struct(cls: Any, fields: dict[str, Any], attributes: dict[str, Any] | None) -> Any:
    struct = cls(**fields)
    if hasattr(cls, "__post_init__"):  # It has run once already, at the sender.
        for name, value in fields.items():
            msgspec.structs.force_setattr(struct, name, value)
    if attributes:
        vars(struct).update(attributes)
    return struct


@adapts(msgspec.UnsetType, to_data=lambda unset: ())
def _unset(cls: Any) -> Any:
    return msgspec.UNSET


FAMILIES.append(Family(extends(msgspec.Struct), extends(msgspec.UnsetType)))
