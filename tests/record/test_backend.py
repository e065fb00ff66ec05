"""What a backend gets that was written before there were sketches."""

import numpy as np

from msprobe_core.numerics.summary import Detail, summarise
from msprobe_core.record.backend import Tensors


class Arrays(Tensors):
    type = np.ndarray
    copies = 0

    def describe(self, tensor):
        return {"type": "array", "dtype": tensor.dtype.name, "shape": tensor.shape}

    def to_numpy(self, tensor):
        self.copies += 1
        return tensor


class WithAccelerator(Arrays):
    def summarise(self, tensor):
        return "token" if tensor.dtype == np.float16 else summarise(tensor)


def test_host_tensors_get_sketches_and_an_accelerator_is_not_waited_for():
    array = np.arange(60.0).reshape(3, 20)
    for tensors in (Arrays(), WithAccelerator()):
        assert tensors.read_in_detail(array, Detail.ROWS)[1] == summarise(array, Detail.ROWS)
        assert tensors.copies == 1
    assert tensors.read_in_detail(array.astype(np.float16), Detail.ROWS)[1] == "token"
    assert tensors.copies == 1
