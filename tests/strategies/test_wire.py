import contextlib
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from strategies.transport.wire import MalformedError, from_parameters, pack, to_parameters, unpack

DTYPES = st.sampled_from([np.float32, np.float64, np.int64, np.uint8])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0))


@given(st.dictionaries(st.text(max_size=8), ARRAYS, max_size=4))
def test_sections_survive_the_trip_in_one_array(sections):
    parameters = to_parameters(sections)
    received = from_parameters(parameters)
    assert (len(parameters.tensors), list(received)) == (1, sorted(sections))
    for name, array in sections.items():
        np.testing.assert_array_equal(received[name], array, strict=True)


@given(st.integers(0, 140), st.binary(min_size=1, max_size=3))
def test_damage_is_refused_or_read_as_plain_numbers(place, noise):
    packed = pack({"a": np.ones(3, np.float32), "b": np.array(2)})
    with contextlib.suppress(MalformedError):
        sections = unpack(packed[:place] + noise + packed[place + len(noise) :])
        assert all(array.dtype.kind in "biuf" for array in sections.values())


@pytest.mark.parametrize(
    ("kind", "shape", "end"),
    [("O", 1, 8), ("BF16", 4, 8), ("F32", -1, 8), ("F32", 10**12, 4 * 10**12), ("F32", 10**12, 8)],
)
def test_a_header_cannot_ask_for_objects_or_for_more_than_was_sent(kind, shape, end):
    header = json.dumps({"a": {"dtype": kind, "shape": [shape], "data_offsets": [0, end]}}).encode()
    with pytest.raises(MalformedError):
        unpack(len(header).to_bytes(8, "little") + header + bytes(8))
