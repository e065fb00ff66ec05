"""Summarise tensors on their accelerator, and fetch many results with one wait."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.summary import Summary, combine

_CHUNK_ROWS = 1 << 13  # 2M elements: it bounds the working memory, and float32 still counts them exactly


@dataclass(eq=False)
class _Token:
    size: int
    chunks: list[Any]
    """For each chunk, a vector on the device in the form that `combine` takes."""


class DeviceSummaries:
    """It multiplies no matrices, whose precision depends on settings such as TF32 and autocast."""

    def __init__(self) -> None:
        self._signs: dict[tuple[Any, str, int], Any] = {}

    def begin(self, tensor: Any) -> _Token:
        flat, width = tensor.detach().reshape(-1), fingerprint.row_width(tensor.numel())
        # An NPU has no float64, and even turns a float64 tensor into float32.
        dtype = torch.float64 if tensor.is_cuda or tensor.dtype is torch.float64 else torch.float32
        chunks = flat.split(width * _CHUNK_ROWS)
        return _Token(len(flat), [self._reduce(chunk.to(dtype), index, width) for index, chunk in enumerate(chunks)])

    def fetch(self, tokens: Sequence[_Token]) -> list[Summary]:
        alike = defaultdict(list)
        for chunk in (chunk for token in tokens for chunk in token.chunks):
            alike[chunk.device, chunk.dtype].append(chunk)
        on_host: dict[int, list[float]] = {}
        for (device, _), chunks in alike.items():
            if synchronize := getattr(getattr(torch, device.type, None), "synchronize", None):
                synchronize(device)  # some may have been computed on other streams
            on_host.update(zip(map(id, chunks), torch.stack(chunks).cpu().tolist()))
        return [combine(np.array([on_host[id(chunk)] for chunk in token.chunks]), token.size) for token in tokens]

    def _reduce(self, values: Any, index: int, width: int) -> Any:
        counts = torch.stack([values != values, values == math.inf, values == -math.inf]).sum(1, dtype=values.dtype)
        high = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax(0, keepdim=True)
        low = values.nan_to_num(math.inf, math.inf, math.inf).amin(0, keepdim=True)
        # A power of two scales exactly, and keeps sums and squares in range.
        limit = math.frexp(torch.finfo(values.dtype).max)[1] - 2
        scale = torch.maximum(high, -low).clamp(min=0).log2().floor().clamp(-limit, limit).exp2()
        scaled = values.nan_to_num(0, 0, 0) / scale
        rows = torch.nn.functional.pad(scaled, (0, -len(scaled) % width)).view(-1, 1, width)
        by_row = (rows * self._signs_on(values.device, "column", width)).sum(2)
        projections = (self._signs_on(values.device, "row", index)[:, : len(rows), None] * by_row).sum(1)
        sums = [scaled.sum(0, keepdim=True), scaled.square().sum(0, keepdim=True)]
        return torch.cat([high, low, counts, scale, *sums, projections.view(-1)])

    def _signs_on(self, device: Any, axis: str, which: int) -> Any:
        """The signs of the columns of a width, or of the rows of a chunk. Each is sent to the device once."""
        if (device, axis, which) not in self._signs:
            is_row = axis == "row"
            signs = (
                fingerprint.row_signs(which * _CHUNK_ROWS, _CHUNK_ROWS) if is_row else fingerprint.column_signs(which)
            )
            self._signs[device, axis, which] = torch.from_numpy(signs.astype(np.int8)).to(device)
        return self._signs[device, axis, which]
