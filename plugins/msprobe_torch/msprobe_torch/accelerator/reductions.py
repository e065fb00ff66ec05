"""The operations that summarise a tensor on its device: at most twelve for each piece of 2M elements."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.piecewise import PieceSums
from msprobe_core.numerics.row_format import linear_weights
from msprobe_core.numerics.summary import Detail

PIECE = 1 << 21
"""Elements. It bounds the working memory, and float32 still counts them exactly."""
FEWEST = 4096
"""The elements of the smallest tensor that can be reduced. From here on the fingerprint's rows have one width."""

_COLUMNS = fingerprint.row_width(FEWEST)
_SIGN = 2.0**-14  # so that no sum over the fingerprint's rows in a piece overflows
_SIGNS_AT_ONCE = 1 << 16  # rows
_HAS_FLOAT64 = ("cuda", "cpu")  # by `device.type`: torch_npu's transfer_to_npu makes `is_cuda` true on an NPU
# Squares are summed at three scales, one of which is in range. Usual values overflow at none, which matters because
# an NPU in saturation mode reports every overflow to the loss scaler.
_SCALES = {torch.float32: (2.0**-76, 1.0, 2.0**44), torch.float64: (2.0**-600, 1.0, 2.0**600)}


class Reduced(NamedTuple):
    """A piece whose sums are on the device."""

    start: int
    size: int
    scales: tuple[float, ...]
    """Those of the squares; empty if the rows' norms were taken directly."""
    results: list[Any]

    def on_host(self, results: Sequence[Array]) -> PieceSums:
        extremes, at_most, columns, *rows = (result.astype(np.float64) for result in results)
        numbers, below_inf, neginf = map(int, at_most)
        by_row = np.concatenate(rows)
        norms, linear = by_row[0], by_row[max(len(self.scales), 1) :]
        if self.scales:
            norms = np.zeros_like(norms)
            for scale, squares in zip(self.scales, by_row):
                norms = np.where(squares < np.finfo(results[0].dtype).max, np.sqrt(squares) / scale, norms)
        nonfinite = (self.size - numbers, numbers - below_inf, neginf)
        high, low = float(extremes[0]), -float(extremes[1])
        return PieceSums(self.start, high, low, nonfinite, columns / _SIGN, norms, linear.T if len(linear) else None)


class Reducer:
    """It multiplies matrices only in float64. In float32 their precision depends on settings such as TF32."""

    def __init__(self) -> None:
        self._constants: dict[Hashable, Any] = {}

    def reduce(self, piece: Any, start: int, width: int, detail: Detail) -> Reduced:
        """`piece` begins at element `start` of a tensor whose sketch has rows of `width`."""
        device, size = piece.device, piece.numel()
        dtype = torch.float64 if device.type in _HAS_FLOAT64 or piece.dtype is torch.float64 else torch.float32
        first_row, before = divmod(start, _COLUMNS)
        rows, own = math.ceil((before + size) / _COLUMNS), slice(before, before + size)
        bounds, plus_minus, scales = self._on(device, dtype, _numbers, dtype)

        # The elements and their negatives, padded to whole rows of the fingerprint.
        padded = torch.zeros((2, rows * _COLUMNS), dtype=dtype, device=device)
        both = padded[:, own]
        torch.mul(piece, plus_minus[:2].view(2, *[1] * piece.dim()), out=both.view(2, *piece.shape))
        at_most = (both[0] <= bounds[:, None]).sum(1, dtype=dtype)
        finite = padded[0].nan_to_num(0, 0, 0)
        extremes = padded.nan_to_num_(-math.inf, -math.inf, -math.inf)[:, own].amax(1)
        del padded, both

        block, offset = divmod(first_row, _SIGNS_AT_ONCE)
        signs = self._on(device, torch.float16, _row_signs, block)[:, offset : offset + rows]
        grid, by_row = finite.view(rows, _COLUMNS), finite[own].view(-1, min(width, size))
        length = by_row.shape[1]
        weights = partial(self._on, device, dtype, _row_weights, dtype, (length - 1).bit_length())
        if dtype is torch.float64 and piece.dtype is not torch.float64:  # so no square is out of range
            results = [signs.to(dtype) @ grid, torch.linalg.vector_norm(by_row, dim=1)[None]]
            results += [weights()[3:, :length] @ by_row.T] if detail is Detail.ROWS else []
            return Reduced(start, size, (), [extremes, at_most, *results])
        columns = (signs[:, :, None] * grid).sum(1)
        # A sum's rounding can depend on its shape, and a tensor must get the same norm with a sketch and without.
        products = (scales[:, None] if detail is Detail.NONE else weights()[:, :length])[:, None] * by_row
        products[:3].square_()
        return Reduced(start, size, _SCALES[dtype], [extremes, at_most, columns, products.sum(2)])

    def _on(self, device: Any, dtype: Any, make: Callable[..., Array], *args: Hashable) -> Any:
        """What `make(*args)` gives, sent to the device once."""
        key = (device, make, *args)
        if key not in self._constants:
            self._constants[key] = torch.from_numpy(make(*args)).to(dtype).contiguous().to(device)
        return self._constants[key]


def _numbers(dtype: Any) -> Array:
    return np.array([[math.inf, torch.finfo(dtype).max, -math.inf], [1, -1, 0], _SCALES[dtype]])


def _row_signs(block: int) -> Array:
    """And a row of ones. They reach to the end of any piece that begins in the block."""
    count = _SIGNS_AT_ONCE + PIECE // _COLUMNS + 2
    return np.vstack([fingerprint.row_signs(block * _SIGNS_AT_ONCE, count), np.ones(count)]) * _SIGN


def _row_weights(dtype: Any, bits: int) -> Array:
    return np.vstack([np.outer(_SCALES[dtype], np.ones(1 << bits)), linear_weights(1 << bits).T])
