"""What pydantic's validators put in a model, and the error that they raise.

A model itself needs no adapter: it travels by its `__getstate__`. But its fields hold classes that
its annotations don't name, such as the time zone of a parsed `datetime`.
"""

import ipaddress
import sys
import typing
from collections.abc import Iterator
from typing import Any

from aiotensor._codec.adapters.table import FAMILIES, Family, adapted_in, adapts, one_copy

_ADDRESSES = tuple(
    getattr(ipaddress, f"IPv{version}{kind}")
    for version in (4, 6)
    for kind in ("Address", "Interface", "Network")
)
"""What `IPvAnyAddress` and its like are validated to."""


def _is_member(cls: Any) -> bool:
    return cls in _ADDRESSES or adapted_in("pydantic_core")(cls)


def _errors(error: Any) -> tuple[Any, ...]:
    hide_input = "input_value=" not in str(error)
    lines = [
        (line["type"], line["loc"], line["msg"], line["input"], line.get("ctx"))
        for line in error.errors(include_url=False)
    ]
    return error.title, lines, hide_input, vars(error)


def _errors_cost(title: str, lines: list[Any], *rest: Any) -> Iterator[int]:
    for line in lines:
        if type(line) is not tuple or type(line[1]) is not tuple:
            raise ValueError("a validation error has no place")
        yield from one_copy(*line[:3], *line[1], line[4])


def _adapt(core: Any) -> None:
    known = frozenset(typing.get_args(core.core_schema.ErrorType))

    @adapts(core.TzInfo, to_data=lambda zone: (int(zone.utcoffset(None).total_seconds()),))
    def zone(cls: Any, seconds: int) -> Any:
        return cls(seconds)

    @adapts(core.Url, core.MultiHostUrl, to_data=lambda url: (str(url),))
    def url(cls: Any, text: str) -> Any:
        made = cls(text)
        return made if str(made) == text else cls(text, preserve_empty_path=True)

    def details(kind: str, place: Any, message: str, given: Any, context: Any) -> dict[str, Any]:
        line = {"loc": place, "input": given} | ({"ctx": context} if context else {})
        custom = kind not in known and core.PydanticCustomError(kind, message, context)
        return line | {"type": custom or kind}

    # Its pickle can't be loaded if a validator raised an error of a custom type.
    @adapts(core.ValidationError, to_data=_errors, cost=_errors_cost, over_pickle=True)
    def validation_error(
        cls: Any, title: str, lines: list[Any], hide_input: bool, attributes: dict[str, Any]
    ) -> Any:
        errors = [details(*line) for line in lines]
        error = cls.from_exception_data(title, errors, hide_input=hide_input)
        vars(error).update(attributes)
        return error

    FAMILIES.append(Family(lambda cls: hasattr(cls, "__pydantic_validator__"), _is_member))


if "pydantic_core" in sys.modules:  # pydantic 1 has none, and needs nothing.
    _adapt(sys.modules["pydantic_core"])
