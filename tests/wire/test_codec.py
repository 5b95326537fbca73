import pickle
import struct
import tracemalloc
from contextlib import suppress

import lz4.frame
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from simmaster.wire import codec
from simmaster.wire.codec import WireError, dumps, is_compressed, loads

dtypes = hnp.boolean_dtypes() | hnp.integer_dtypes() | hnp.unsigned_integer_dtypes() | hnp.floating_dtypes()
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=12))
plain = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(0, 99), inner),
)


def array_map(**changes):
    fields = {"nd": True, "type": "<f4", "kind": b"", "shape": [2], "data": bytes(8), **changes}
    return msgpack.packb({key.encode(): value for key, value in fields.items() if value is not None})


@given(plain)
def test_plain_values_come_back_equal(value):
    assert loads(dumps(value)) == value


@given(arrays, st.booleans())
def test_arrays_keep_their_values_shape_and_dtype(array, transposed):
    array = array.T if transposed else array
    [back] = loads(dumps([array]))
    np.testing.assert_array_equal(back, array)
    assert (back.shape, back.dtype) == (array.shape, array.dtype.newbyteorder("="))
    assert back.flags.writeable


def test_numpy_scalars_become_plain_numbers():
    back = loads(dumps([np.float32(0.5), np.int64(3), np.bool_(True)]))
    assert [(value, type(value)) for value in back] == [(0.5, float), (3, int), (True, bool)]


def test_a_number_that_is_too_large_is_named():
    with pytest.raises(TypeError, match="more than 64 bits"):
        dumps(2**64)


def test_only_messages_over_1_kib_are_lz4_frames():
    small, large = bytes(1000), bytes(1100)
    assert dumps(small) == msgpack.packb(small)
    assert lz4.frame.decompress(dumps(large)) == msgpack.packb(large)
    assert not is_compressed(dumps(large, compress=False))


def test_an_array_is_the_map_that_msgpack_numpy_writes():
    assert dumps(np.zeros(2, np.float32)) == array_map()
    assert loads(array_map(kind=None)).tolist() == [0, 0]
    assert loads(array_map(nd=False, shape=None, data=struct.pack("<f", 1.5))) == np.float32(1.5)


def test_a_frame_that_declares_no_size_is_read():
    assert loads(lz4.frame.compress(msgpack.packb(bytes(10**6)), store_size=False)) == bytes(10**6)


@pytest.mark.parametrize("value", [object(), np.array([None]), np.array(["a"]), np.array([1j])])
def test_objects_are_not_sent(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        dumps(value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "cut short"),
        (b"\xc1", "not msgpack"),
        (pickle.dumps([1]), "not one msgpack value"),
        (dumps(list(range(300)))[:-1], "cut short"),
        (dumps(bytes(5000))[:-5], "LZ4 frame is cut short"),
        (dumps(bytes(5000)) + b"x", "bytes follow"),
        (b"\x04\x22\x4d\x18junkjunkjunk", "damaged"),
        (array_map(type="|O", kind=b"O", data=pickle.dumps(1)), "dtype '|O'"),
        (array_map(shape=[2**40]), "does not fill"),
        (array_map(shape=[-2]), "not a list of sizes"),
        (msgpack.packb(msgpack.ExtType(1, b"")), "extension"),
        (b"\x91" * 5000 + b"\x00", "nested too deeply"),
        (msgpack.packb([[0] * 600_000] * 2), "more than 1,048,576 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_refused_with_its_cause(data, cause):
    with pytest.raises(WireError) as error:
        loads(data)
    assert cause in str(error.value)


@pytest.mark.parametrize("store_size", [True, False])
def test_a_frame_may_not_inflate_past_the_limit(monkeypatch, store_size):
    monkeypatch.setattr(codec, "MAX_MESSAGE_BYTES", 100_000)
    with pytest.raises(WireError, match="limit of 100,000"):
        loads(lz4.frame.compress(msgpack.packb(bytes(200_000)), store_size=store_size))


def test_declared_sizes_allocate_nothing():
    compressor = lz4.frame.LZ4FrameCompressor()
    bombs = [compressor.begin(source_size=200_000_000), (b"\xdc" + struct.pack(">H", 3000)) * 1000]
    tracemalloc.start()
    for bomb in bombs:
        with pytest.raises(WireError):
            loads(bomb)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000


@settings(max_examples=500)
@given(arrays | plain, st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), min_size=1), st.booleans())
def test_damage_gives_a_value_or_a_wire_error_and_harms_no_later_message(value, changes, framed):
    whole = dumps(value, compress=False)
    data = bytearray(lz4.frame.compress(whole) if framed else whole)
    for position, byte in changes:
        data[position % len(data)] = byte
    with suppress(WireError):
        loads(bytes(data))
    np.testing.assert_equal(loads(whole), value)
