import math

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

from msprobe_core.numerics.dtypes import numpy_dtype

DTYPES = "float16 bfloat16 float32 float64 float8_e5m2 int8 uint8 int16 int32 int64 uint32 bool".split()


@st.composite
def arrays(draw, dtypes=DTYPES):
    """Of any dtype, with permuted, stepped or broadcast axes, and sometimes with NaN, Inf and fill values."""
    dtype, generator = draw(st.sampled_from(dtypes)), np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = [draw(st.sampled_from([1, 2, 7, 31, 33, 64, 251, 300])) for _ in range(draw(st.integers(0, 2)))]
    shape = [draw(st.integers(1, 3))] * draw(st.booleans()) + shape
    values = np.array(generator.standard_normal(shape) * 30)
    if "float" in dtype:
        lowest = max(float(ml_dtypes.finfo(numpy_dtype(dtype)).min), -1e100)
        for special in draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf, -1e4, lowest]), max_size=3)):
            values.flat[generator.integers(values.size)] = special
    else:
        values = np.array(values.astype(np.int64) % 2 if dtype == "bool" else values.astype(np.int64))
    array = values.astype(numpy_dtype(dtype)).transpose(draw(st.permutations(range(len(shape)))))
    array = array[(*(slice(None, None, draw(st.sampled_from([1, 1, 1, 2, -1]))) for _ in shape), ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array
