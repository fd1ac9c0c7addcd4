"""pandas' frames, series, indices, arrays and scalars, as NumPy arrays.

Their pickles hold block managers, and functions to call. Here each is made again by a public
constructor, which is given its dtype so that it infers nothing. pandas stretches a short column to
its index, and a `RangeIndex` takes no room in a message, so lengths are compared first.
"""

import datetime as dt
import sys
from collections.abc import Iterator
from itertools import groupby
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo

import numpy as np

from aiotensor._codec.adapters.table import (
    FAMILIES,
    POINTER,
    Family,
    adapted_in,
    adapts,
    one_copy,
    refuse,
)
from aiotensor._codec.core import name_of

pd: Any = sys.modules["pandas"]
Extension: Any = pd.api.extensions.ExtensionArray

Array: TypeAlias = np.ndarray[Any, Any]
Zone: TypeAlias = dt.timezone | ZoneInfo | str | None

_MANY_STRINGS = 1000
"""From here up, strings stay in Arrow's buffers. A choice: describing those has a fixed cost."""


def _cost(*fields: Any) -> Iterator[int]:
    for field in fields:
        yield from one_copy(field)
        for item in field if type(field) is list else [field]:
            if isinstance(item, pd.Index | Extension):
                yield POINTER * len(item)
            elif item is not field:
                yield from one_copy(item)


def _values(column: Any) -> Any:
    """Of a series or an index. It is a new view, so that no two columns arrive as one array."""
    return column.to_numpy().view() if isinstance(column.dtype, np.dtype) else column.array[:]


def _checked(values: Any, kinds: str = "biufcmMOS", ndim: int = 1) -> Any:
    plain = type(values) is np.ndarray and values.dtype.kind in kinds and values.itemsize
    if not ((plain and values.ndim == ndim) or (isinstance(values, Extension) and "O" in kinds)):
        raise ValueError("its values are missing")
    return values


# Frames and series


def _columns(frame: Any) -> tuple[Any, ...]:
    """Neighbours of one NumPy dtype travel as one array, which is most often a view."""
    runs, start = [], 0
    for dtype, run in groupby(
        frame.dtypes, lambda each: each.str if isinstance(each, np.dtype) else object()
    ):
        stop = start + len(list(run))
        if type(dtype) is str:
            whole = stop - start == frame.shape[1]
            runs.append((frame if whole else frame.iloc[:, start:stop]).to_numpy().view())
        else:
            runs.append(_values(frame.iloc[:, start]))
        start = stop
    return frame.index, runs, frame.columns, frame.attrs, frame.flags.allows_duplicate_labels


def _labelled(made: Any, index: Any, attrs: dict[Any, Any], duplicates: bool) -> Any:
    made.index, made.attrs = index, attrs
    if not duplicates:
        made.flags.allows_duplicate_labels = False
    return made


def _cost_beside_index(index: Any, *fields: Any) -> Iterator[int]:
    return _cost(*fields)


@adapts(pd.DataFrame, to_data=_columns, cost=_cost_beside_index)
def _frame(
    cls: Any,
    index: pd.Index,
    runs: list[Any],
    columns: pd.Index,
    attrs: dict[Any, Any],
    duplicates: bool,
) -> Any:
    if any(len(_checked(run, ndim=2)) != len(index) for run in runs):
        raise ValueError("a column's length is not its index's")
    if sum(run.shape[1] if run.ndim == 2 else 1 for run in runs) != len(columns):
        raise ValueError("its columns are not as many as their labels")
    pieces = [cls(run, dtype=run.dtype, copy=False) for run in runs]
    if len(pieces) > 1:
        frame = pd.concat(pieces, axis=1, ignore_index=True)
    else:
        frame = pieces[0] if pieces else cls(index=index)
    frame.columns = columns
    return _labelled(frame, index, attrs, duplicates)


def _series_fields(series: Any) -> tuple[Any, ...]:
    duplicates = series.flags.allows_duplicate_labels
    return series.index, _values(series), series.name, series.attrs, duplicates


@adapts(pd.Series, to_data=_series_fields, cost=_cost_beside_index)
def _series(
    cls: Any, index: pd.Index, values: Any, name: Any, attrs: dict[Any, Any], duplicates: bool
) -> Any:
    series = cls(_checked(values), dtype=values.dtype, name=name, copy=False)
    return _labelled(series, index, attrs, duplicates)


# Indices


def _index_fields(index: Any) -> tuple[Any, ...]:
    freq = index.freq if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    if freq is not None and not _is_named(freq):
        refuse(index, f"its frequency {freq!r} has no name; set its .freq to None")
    return _values(index), index.name, None if freq is None else freq.freqstr


def _is_named(freq: Any) -> bool:
    try:
        return bool(pd.tseries.frequencies.to_offset(freq.freqstr) == freq)
    except ValueError:
        return False


@adapts(pd.Index, to_data=_index_fields, cost=_cost)
def _index(cls: Any, values: Any, name: Any, freq: str | None) -> Any:
    index = pd.Index(
        _checked(values), dtype=values.dtype, name=name, copy=False, tupleize_cols=False
    )
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        return type(index)(index, freq=freq)
    return index


@adapts(
    pd.RangeIndex, to_data=lambda index: (range(index.start, index.stop, index.step), index.name)
)
def _range_index(cls: Any, steps: range, name: Any) -> Any:
    return cls(steps, name=name)


def _levels(index: Any) -> tuple[Any, ...]:
    return list(index.levels), [codes.view(np.ndarray) for codes in index.codes], list(index.names)


@adapts(pd.MultiIndex, to_data=_levels, cost=_cost)
def _multi_index(cls: Any, levels: list[Any], codes: list[Any], names: list[Any]) -> Any:
    if not all(isinstance(level, pd.Index) for level in levels):
        raise ValueError("a level is no index")
    return cls(levels, [_checked(each, "i") for each in codes], names=names, verify_integrity=True)


# Arrays


@adapts(
    pd.Categorical,
    to_data=lambda array: (array.codes, array.categories, bool(array.ordered)),
    cost=_cost,
)
def _categorical(cls: Any, codes: Array, categories: pd.Index, ordered: bool) -> Any:
    return cls.from_codes(_checked(codes, "i"), categories, ordered)


def _unmask(array: Any) -> tuple[Any, ...]:
    dtype = array.dtype.numpy_dtype
    return array.to_numpy(dtype, na_value=dtype.type(0), copy=True), array.isna()


@adapts(pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray, to_data=_unmask)
def _masked(cls: Any, values: Array, mask: Array) -> Any:
    return cls(_checked(values, "biuf"), _checked(mask, "b"))


def _texts(array: Any) -> tuple[Any, ...]:
    dtype = array.dtype
    if dtype.storage == "pyarrow" and len(array) >= _MANY_STRINGS:
        texts = array.__arrow_array__()
    else:
        texts = array.to_numpy(object, na_value=None).tolist()
    return texts, dtype.storage, dtype.na_value is pd.NA


@adapts(pd.arrays.StringArray, pd.arrays.ArrowStringArray, to_data=_texts)
def _strings(cls: Any, texts: Any, storage: str, missing_is_na: bool) -> Any:
    if type(texts) is list:
        valid = all(issubclass(kind, str | None) for kind in set(map(type, texts)))
    else:
        chunks = storage == "pyarrow" and name_of(type(texts)) == "pyarrow.lib.ChunkedArray"
        valid = chunks and texts.type == "large_string"
    if not valid:
        raise ValueError("an item is no string")
    options = {} if missing_is_na else {"na_value": np.nan}
    return pd.array(texts, pd.StringDtype(storage, **options), copy=False)


def _zone(value: Any) -> Any:
    return getattr(value.tz, "zone", value.tz)  # pandas 2 looks names up with pytz.


def _in_zone(utc: Any, zone: Zone) -> Any:
    if isinstance(zone, str):
        ZoneInfo(zone)  # Else pandas would take the name of any file.
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(zone)


@adapts(
    pd.arrays.DatetimeArray,
    to_data=lambda array: (array.to_numpy(f"M8[{array.unit}]"), _zone(array)),
)
def _datetimes(cls: Any, utc: Array, zone: Zone) -> Any:
    return _in_zone(pd.array(_checked(utc, "M"), copy=False), zone)


@adapts(pd.arrays.TimedeltaArray, to_data=lambda array: (array.to_numpy(),))
def _timedeltas(cls: Any, values: Array) -> Any:
    return pd.array(_checked(values, "m"), copy=False)


@adapts(pd.arrays.PeriodArray, to_data=lambda array: (array.view("i8"), str(array.dtype)))
def _periods(cls: Any, ordinals: Array, dtype: str) -> Any:
    return cls(_checked(ordinals, "i"), dtype=pd.PeriodDtype(dtype))


@adapts(
    pd.arrays.IntervalArray,
    to_data=lambda array: (array.left, array.right, array.closed),
    cost=_cost,
)
def _intervals(cls: Any, left: pd.Index, right: pd.Index, closed: str) -> Any:
    return cls.from_arrays(left, right, closed)


@adapts(pd.arrays.ArrowExtensionArray, to_data=lambda array: (array.__arrow_array__(),))
def _arrow(cls: Any, chunks: Any) -> Any:
    return cls(chunks)  # It takes nothing but pyarrow's arrays.


# Dtypes and scalars


@adapts(pd.api.extensions.ExtensionDtype, to_data=lambda dtype: (pd.array([], dtype),))
def _dtype(cls: Any, empty: Extension) -> Any:
    return empty.dtype


@adapts(pd.Timestamp, to_data=lambda time: (time.asm8, _zone(time)))
def _timestamp(cls: Any, utc: np.datetime64, zone: Zone) -> Any:
    return _in_zone(cls(utc), zone)


@adapts(pd.Timedelta, to_data=lambda span: (span.asm8,))
def _timedelta(cls: Any, span: np.timedelta64) -> Any:
    return cls(span)


@adapts(pd.Period, to_data=lambda period: (period.ordinal, period.freqstr))
def _period(cls: Any, ordinal: int, freq: str) -> Any:
    return cls(ordinal=ordinal, freq=freq)


@adapts(pd.Interval, to_data=lambda interval: (interval.left, interval.right, interval.closed))
def _interval(cls: Any, left: Any, right: Any, closed: str) -> Any:
    return cls(left, right, closed)


@adapts(type(pd.NA), type(pd.NaT), to_data=lambda missing: ())
def _missing(cls: Any) -> Any:
    return pd.NA if cls is type(pd.NA) else pd.NaT


FAMILIES.append(Family(adapted_in("pandas"), adapted_in("pandas", "pyarrow")))
