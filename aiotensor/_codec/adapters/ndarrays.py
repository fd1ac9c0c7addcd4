"""NumPy's own subclasses of its array, as the plain arrays that they are views of."""

from typing import Any, TypeAlias

import numpy as np

from aiotensor._codec.adapters.table import (
    FAMILIES,
    VALUE_CLASSES,
    Family,
    adapted_in,
    adapts,
    extends,
    no_copy,
    refuse,
    refuse_additions,
)

Array: TypeAlias = np.ndarray[Any, Any]

_VIEWS = np.recarray, np.matrix


def _plain(array: Any) -> tuple[Any, ...]:
    refuse_additions(array)
    return (np.asarray(array),)


@adapts(*_VIEWS, to_data=_plain, cost=no_copy, covers=_VIEWS.__contains__)
def _view(cls: Any, array: Array) -> Any:
    return array.view(cls)


def _is_maskable(data: Any) -> bool:
    """For records NumPy makes a mask and a fill value as large as the dtype claims to be."""
    return type(data) is np.ndarray and data.dtype.kind in "biufcmM"


def _unmask(array: Any) -> tuple[Any, ...]:
    fill = array.view().fill_value  # Of a view, since reading it for the first time sets it.
    if not _is_maskable(array.data):
        refuse(array, "it masks a subclass, or what is not numbers; send its data and its mask")
    mask = None if array.mask is np.ma.nomask else np.asarray(array.mask)
    return array.data, mask, fill, bool(array.hardmask)


# Its pickle forgets that a mask is hard.
@adapts(
    np.ma.MaskedArray,
    to_data=_unmask,
    covers=lambda cls: cls is np.ma.MaskedArray,
    over_pickle=True,
)
def _masked(cls: Any, data: Array, mask: Array | None, fill: np.generic, hard: bool) -> Any:
    if not _is_maskable(data) or (
        mask is not None and (mask.shape, mask.dtype) != (data.shape, bool)
    ):
        raise ValueError("its mask doesn't fit its data")
    masked = cls(data, np.ma.nomask if mask is None else mask, hard_mask=hard, shrink=False)
    if not np.array_equal(masked.view().fill_value, fill):  # The default may not fit the dtype.
        masked.fill_value = fill
    return masked


FAMILIES.append(Family(extends(np.ndarray), adapted_in("numpy")))
VALUE_CLASSES.append(np.generic)  # As in `dtype=np.float32`.
