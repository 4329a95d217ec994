import contextlib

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
    assert (len(parameters.tensors), list(received)) == (1, list(sections))
    for name, array in sections.items():
        np.testing.assert_array_equal(received[name], array, strict=True)


@given(st.integers(0, 50), st.binary(min_size=1, max_size=3))
def test_damage_is_refused_or_read_as_plain_numbers(place, noise):
    packed = pack({"a": np.ones(3, np.float32), "b": np.array(2)}).tobytes()
    with contextlib.suppress(MalformedError):
        sections = unpack(packed[:place] + noise + packed[place + len(noise) :])
        assert all(array.dtype.kind in "biuf" for array in sections.values())


@pytest.mark.parametrize(
    "header",
    [b'{"a":["O",1]}', b'{"a":["<f4",-1]}', b'{"a":["<f4",1000000000000]}', b"[]", b'{"a":1}'],
)
def test_a_header_cannot_ask_for_objects_or_for_more_than_was_sent(header):
    with pytest.raises(MalformedError):
        unpack(len(header).to_bytes(4, "little") + header + bytes(32))
