"""SciPy's sparse arrays and matrices. Their kernels trust the indices, so all are checked."""

import sys
from typing import Any

import numpy as np

from aiotensor._codec.adapters.table import (
    FAMILIES,
    Family,
    adapted_in,
    adapts,
    extends,
    one_copy,
    refuse_additions,
)

sparse: Any = sys.modules["scipy.sparse"]

_SENT_AS = {"lil": "csr", "dok": "coo"}
"""The formats that keep Python objects, and those that take no less room for the same shape."""

_OWN = "coords col data dtype has_canonical_format indices indptr maxprint offsets row rows".split()  # noqa: SIM905

_FORMATS = "bsr", "coo", "csc", "csr", "dia", *_SENT_AS
_CLASSES = [getattr(sparse, f"{name}_{kind}") for name in _FORMATS for kind in ("array", "matrix")]


def _arrays(matrix: Any) -> tuple[Any, ...]:
    refuse_additions(matrix, *_OWN)
    matrix = matrix.asformat(_SENT_AS.get(matrix.format, matrix.format))
    if matrix.format == "coo":
        indices = getattr(matrix, "coords", None) or (matrix.row, matrix.col)
    elif matrix.format == "dia":
        indices = (matrix.offsets,)
    else:
        indices = matrix.indices, matrix.indptr
    return tuple(map(int, matrix.shape)), matrix.data, tuple(indices)


@adapts(*_CLASSES, to_data=_arrays, cost=lambda shape, data, indices: one_copy(data, *indices))
def _matrix(
    cls: Any, shape: tuple[int, ...], data: np.ndarray[Any, Any], indices: tuple[Any, ...]
) -> Any:
    if type(data) is not np.ndarray or not {int}.issuperset(map(type, shape)):
        raise ValueError("its data or its shape is missing")
    if any(type(each) is not np.ndarray or each.dtype not in ("i4", "i8") for each in indices):
        raise ValueError("its indices are not integers")
    name, _, kind = cls.__name__.partition("_")
    sent = _SENT_AS.get(name, name)
    make = getattr(sparse, f"{sent}_{kind}")
    if sent == "coo":
        matrix = make((data, indices), shape=shape)
        _check_range(indices, shape)
    elif sent == "dia":
        matrix = make((data, *indices), shape=shape)
    else:
        columns, starts = indices
        # SciPy's own check skips this if the last start is not positive.
        if (starts[1:] < starts[:-1]).any():
            raise ValueError("its rows overlap")
        matrix = make((data, columns, starts), shape=shape)
        matrix.check_format(full_check=True)
        if columns.dtype == starts.dtype and columns.itemsize > matrix.indices.itemsize:
            matrix.indices, matrix.indptr = columns[: len(matrix.indices)], starts  # Not narrowed.
    return matrix.asformat(name)


def _check_range(indices: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    """The constructor checks them only after it has narrowed them."""
    for each, size in zip(indices, shape, strict=True):
        if each.size and not 0 <= each.min() <= each.max() < size:
            raise ValueError("an index is out of range")


FAMILIES.append(Family(extends(sparse.sparray, sparse.spmatrix), adapted_in("scipy")))
