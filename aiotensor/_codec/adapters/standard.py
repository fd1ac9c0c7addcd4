"""Compiled classes of the standard library that hold only data. Each must be allowed."""

import array
import io
import re
from collections.abc import Iterator
from typing import Any

from aiotensor._codec.adapters.table import adapts, refuse

_LONGEST_PATTERN = 4096
"""Characters. A choice: compiling takes far more memory and time than the text suggests."""


@adapts(array.array, to_data=lambda items: (items.typecode, items.tobytes()))
def _array(cls: Any, typecode: str, data: bytes) -> Any:
    return cls(typecode, data)


@adapts(io.BytesIO, to_data=lambda file: (file.getvalue(), file.tell(), vars(file)))
def _file(cls: Any, data: bytes, position: int, attributes: dict[str, Any]) -> Any:
    if position > len(data):  # The next write would fill the gap.
        raise ValueError("its position is past its end")
    file = cls(data)
    file.seek(position)
    vars(file).update(attributes)
    return file


def _pattern_source(pattern: re.Pattern[Any]) -> tuple[Any, ...]:
    if len(pattern.pattern) > _LONGEST_PATTERN:
        refuse(pattern, f"it has over {_LONGEST_PATTERN} characters; send its .pattern")
    return pattern.pattern, pattern.flags


def _pattern_cost(source: str | bytes, flags: int) -> Iterator[int]:
    if len(source) > _LONGEST_PATTERN or flags & re.DEBUG:
        raise ValueError("a pattern is too long, or would be printed")
    yield len(source)


@adapts(re.Pattern, to_data=_pattern_source, cost=_pattern_cost)
def _pattern(cls: Any, source: str | bytes, flags: int) -> Any:
    return re.compile(source, flags)
