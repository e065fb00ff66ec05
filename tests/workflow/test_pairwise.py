import json
import math
import textwrap

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msprobe_core.numerics import pairwise
from msprobe_core.numerics.pairwise import pair_sums, pair_sums_with_numpy

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.int64, np.int8, np.bool_]
LAYOUTS = [
    lambda array: array,
    np.asfortranarray,
    lambda array: np.repeat(array, 2, -1)[..., ::2],
    lambda array: array[::-1].copy()[::-1],
]


@st.composite
def pairs(draw):
    shape = draw(st.sampled_from([(1,), (7,), (3, 5), (2, 1, 513), (1025,), (3, 40, 21), (0, 3)]))
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    base = generator.normal(size=shape) * 5 * (generator.random(shape) > 0.1)
    arrays = []
    for _ in range(2):
        values = base * (1 + generator.normal(size=shape) * draw(st.sampled_from([0, 2e-3, 1])))
        dtype = np.dtype(draw(st.sampled_from(DTYPES)))
        if dtype.kind not in "ib" and draw(st.booleans()):
            values = np.where(generator.random(shape) < 0.3, generator.choice([np.nan, np.inf, -np.inf], shape), values)
        arrays.append(draw(st.sampled_from(LAYOUTS))(values.astype(dtype)))
    return arrays


def test_the_kernel_is_built():
    assert pairwise._pairwise is not None


@given(pairs())
def test_both_paths_give_the_same_numbers(pair):
    native, portable = pair_sums(*pair), pair_sums_with_numpy(*pair)
    assert native[:4] == pytest.approx(portable[:4], rel=1e-11, abs=1e-9)
    assert native[4:] == portable[4:]


@given(pairs(), st.sampled_from([pair_sums, pair_sums_with_numpy]))
def test_the_numbers_are_those_of_float64(pair, measure):
    both = list(zip(*(array.astype(np.float64).ravel().tolist() for array in pair)))
    finite = [(a, b) for a, b in both if math.isfinite(a) and math.isfinite(b)]
    odd = [(a, b) for a, b in both if not math.isfinite(a + b) and str(a) != str(b)]
    sums = measure(*pair)
    terms = [(a * a, b * b, a * b, (a - b) ** 2) for a, b in finite]
    assert sums[:4] == pytest.approx([math.fsum(term[k] for term in terms) for k in range(4)], rel=1e-11, abs=1e-9)
    assert (sums.mismatched, sums.unaligned) == (len(odd), sum(abs(a) != abs(b) for a, b in odd))
    assert sums.largest == max((abs(a - b) for a, b in finite), default=0)
    relative = [abs((a - b) / b) if b else math.inf if a else 0 for a, b in finite] + [0] * (len(both) - len(finite))
    if math.inf not in relative:
        assert sums.largest_relative == pytest.approx(max(relative, default=0), rel=1e-6)
    for within, bound in ((sums.within_1, 0.001), (sums.within_5, 0.005)):
        assert sum(r < bound * 0.9999 for r in relative) <= within <= sum(r < bound * 1.0001 for r in relative)


@pytest.mark.parametrize("measure", [pair_sums, pair_sums_with_numpy])
def test_tiles_and_other_shapes_keep_the_order_of_the_elements(measure, monkeypatch):
    a = np.random.default_rng(0).normal(size=(37, 53)).astype(np.float32)
    monkeypatch.setattr(pairwise, "_TILE_BYTES", 512)
    for b in (np.asfortranarray(a), a.reshape(-1), a.astype(">f4")):
        sums = measure(a, b)
        assert (sums.dd, sums.within_1) == (0, a.size)
        assert sums.ab == pytest.approx((a.astype(float) ** 2).sum())


def test_a_complex_element_counts_as_its_two_parts():
    sums = pair_sums(np.array([3 + 4j], np.complex64), np.array([3 + 0j], np.complex64))
    assert (sums.aa, sums.bb, sums.dd, sums.largest) == (25, 9, 16, 4)


def test_memory_does_not_grow_with_a_tensor(python, tmp_path):
    shape = (1 << 13, 1 << 14)
    for side, value in (("target", 2.0), ("golden", 1.0)):
        (tmp_path / side / "dump_tensor_data").mkdir(parents=True)
        # All but the first element is a hole in the file.
        np.lib.format.open_memmap(tmp_path / side / "dump_tensor_data/x.npy", "w+", np.float32, shape)[0, 0] = value
        entry = {"type": "torch.Tensor", "dtype": "torch.float32", "shape": shape, "data_name": "x.npy"}
        entry.update(Max=value, Min=0.0, Mean=value / math.prod(shape), Norm=value)
        dump = {"task": "tensor", "level": "L0", "data": {"Module.a.A.forward.0": {"output": [entry]}}}
        (tmp_path / side / "dump.json").write_text(json.dumps(dump))
    script = """
        import msprobe
        (cause,) = msprobe.compare("target", "golden", "out", workers=1).causes
        assert (cause.method, cause.output_error) == ("tensors", 0.5)
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    assert int(python("-c", textwrap.dedent(script)).stdout) < 350_000  # KiB; the two files hold 1 GiB
