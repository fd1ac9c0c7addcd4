"""PIL's images, opened or new.

An image's own `__setstate__` rebuilds it, but allocates whatever size the state claims. So the
state is checked first. It also lacks a palette's alpha, which is added here.
"""

import importlib
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from aiotensor._codec.adapters.table import (
    FAMILIES,
    POINTER,
    Family,
    adapts,
    extends,
    one_copy,
    package_of,
)

Image: Any = importlib.import_module("PIL.Image")

_ONE_BYTE = "1", "L", "P"
"""The modes with one byte for a pixel in memory. The others have two or four."""

_IN_INFO = "iTXt", "IFDRational"
"""The classes that PIL puts in an image's `info`."""


def _has_stock_state(cls: Any) -> bool:
    return package_of(cls.__getstate__) == package_of(cls.__setstate__) == "PIL"


def _take_apart(image: Any) -> tuple[Any, ...]:
    info, mode, size, palette, pixels, *more = image.__getstate__()
    with_alpha = palette is not None and image.palette is not None and image.palette.mode == "RGBA"
    palette = bytes(image.getpalette("RGBA") if with_alpha else palette or ())
    return info, mode, *size, palette, with_alpha, pixels, more


def _cost(info: Any, mode: str, width: int, height: int, *rest: Any) -> Iterator[int]:
    per_pixel = 1 if mode in _ONE_BYTE else 4
    yield abs(height) * (POINTER + per_pixel * abs(width))
    yield from one_copy(rest[0], rest[-1])


@adapts(Image.Image, to_data=_take_apart, cost=_cost, covers=_has_stock_state, over_pickle=True)
def _image(
    cls: Any,
    info: dict[Any, Any],
    mode: str,
    width: int,
    height: int,
    palette: bytes,
    with_alpha: bool,
    pixels: bytes,
    more: list[Any],
) -> Any:
    image = cls.__new__(cls)
    image.__setstate__([info, mode, (width, height), None, pixels, *more])
    if palette:
        image.putpalette(palette, "RGBA" if with_alpha else "RGB")
    return image


def _load(module: str) -> None:
    """PIL imports its plugin for a format only when it opens such a file."""
    if module.startswith("PIL.") and module.endswith("ImagePlugin"):
        Image.init()


def _is_member(cls: type) -> bool:
    if package_of(cls) != "PIL":
        return cls is Fraction  # In an `IFDRational`.
    return issubclass(cls, Image.Image) or cls.__name__ in _IN_INFO


FAMILIES.append(Family(extends(Image.Image), _is_member, _load))
