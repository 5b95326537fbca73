import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from simmaster.policy.cuda.staging import Staging

DTYPES = st.sampled_from(["?", "u1", "u2", "i1", "i8", "f4", "f8"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0))


@given(st.lists(ARRAYS, max_size=4), st.integers(1, 200), st.booleans())
def test_any_views_arrive_whole_in_pieces_of_any_size_and_may_be_reused_at_once(gpu, sent, piece_bytes, is_inferring):
    expected = [array.T.copy() for array in sent]
    with torch.inference_mode(is_inferring):
        staging = Staging(torch.device("cuda"), piece_bytes)
        tensors = staging.upload(tuple(array.T for array in sent))
        for array in sent:
            array.fill(1)
        assert all(tensor.is_cuda for tensor in tensors)
        for array, received in zip(expected, staging.download(tensors), strict=True):
            np.testing.assert_array_equal(received, array)
