"""NumPy arrays in the format for small values."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from aiotensor import CodecError
from aiotensor._codec import Codec, wire
from aiotensor._codec.small import PREFIX

from .support import carry, picture
from .test_properties import quick

shapes = arrays.array_shapes(min_dims=0, min_side=0, max_side=3)


@quick
@given(arrays.arrays(arrays.scalar_dtypes(), shapes), st.sampled_from([..., "T", "stepped"]))
def test_an_array_arrives_as_by_the_general_walk(array, view):
    array = array.T if view == "T" else array[::2] if view == "stepped" and array.ndim else array
    small, (general, _) = carry(array), carry((array, {1}))
    assert picture(small) == picture(general) == picture(array)
    assert (small.strides, small.dtype.type) == (general.strides, general.dtype.type)
    assert small.flags.writeable and small.flags.aligned and not np.shares_memory(small, array)


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.longlong, np.float16, complex])
def test_the_usual_arrays_are_small(dtype):
    value = {"ids": np.ones((2, 3), dtype), "more": [np.ones((), dtype)]}
    assert not Codec().encode(value)[0].startswith(PREFIX)
    assert carry(value)["ids"].dtype.type is np.dtype(dtype).type


def test_an_array_that_is_mentioned_twice_arrives_shared():
    array = np.ones(3)
    first, other, second = carry([array, np.ones(3), array])
    assert first is second and first is not other


def test_a_dtypes_metadata_is_not_dropped():
    with pytest.raises(CodecError, match="plain dtype"):
        carry(np.ones(2, np.dtype(float, metadata={"unit": "m"})))


@pytest.mark.parametrize(
    "fields", [("O", bytes(8), [1]), ("d", bytes(8), [2]), ("d", bytes(9), [1]), ("d", b"", [-1])]
)
def test_a_false_description_is_refused(fields):
    assert Codec().decode(wire.dump([7, "d", bytes(8), [1]]), []).tolist() == [0.0]
    with pytest.raises(CodecError, match="damaged"):
        Codec().decode(wire.dump([7, *fields]), [])
