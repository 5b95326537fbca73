"""Generated spaces."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_SHAPES = st.lists(st.integers(1, 3), max_size=4).map(tuple)
_DTYPES = ["float16", "float32", "float64", "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int32", "int64"]


@st.composite
def _box(draw):
    dtype, shape = np.dtype(draw(st.sampled_from(_DTYPES))), draw(_SHAPES | st.sampled_from([(16, 18, 2), (17, 16)]))
    bounds = {"f": [(-1, 1), (-np.inf, np.inf), (3, np.inf), (2, 2)], "b": [(0, 1)], "u": [(0, 255)], "i": [(-5, 9)]}
    return spaces.Box(*draw(st.sampled_from(bounds[dtype.kind])), shape, dtype.type)


@st.composite
def _multi_discrete(draw):
    rng, shape = np.random.default_rng(draw(st.integers(0, 99))), draw(_SHAPES.filter(bool))
    return spaces.MultiDiscrete(
        rng.integers(1, 5, shape), draw(st.sampled_from([np.int8, np.int64])), start=rng.integers(-2, 3, shape)
    )


def any_space():
    discrete = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
    binary = st.builds(spaces.MultiBinary, st.integers(1, 4) | _SHAPES.filter(bool))
    keys = st.sampled_from(["a", "b/c", "~1", "#0", "0", "", "forward", "é d"])
    return st.recursive(
        _box() | discrete | binary | _multi_discrete(),
        lambda parts: (
            st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
            | st.dictionaries(keys, parts, min_size=1, max_size=3).map(lambda named: spaces.Dict(list(named.items())))
        ),
        max_leaves=5,
    )
