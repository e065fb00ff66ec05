"""Summarise tensors on their accelerator, and fetch many results with one wait."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, canonical_dtype, numpy_dtype
from msprobe_core.numerics.piecewise import combine
from msprobe_core.numerics.row_format import pieces, sketch_width
from msprobe_core.numerics.summary import Detail, Summary, plan_detail, summarise
from msprobe_torch.accelerator import reductions

DTYPES = frozenset(
    getattr(torch, name) for name in "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
)
"""Few devices have arithmetic for the others."""

_NCHW, _NHWC, _ND, _NCDHW = 0, 1, 2, 30
_BASE_OF_PRIVATE_FORMAT = {3: _NCHW, 4: _NCHW, 32: _NCDHW, 33: _NCDHW}  # those of convolutions; NZ's is ND


class CapturingError(MsprobeError):
    """A stream that captures a graph stores operations without running them, and a wait for it ends the capture."""


@dataclass(eq=False)
class _Token:
    shape: tuple[int, ...]
    detail: Detail
    results: list[Any]
    """On the device: those of all the pieces, or a copy of a tensor that has none."""
    pieces: list[reductions.Reduced]

    @property
    def nbytes(self) -> int:
        return sum(result.nbytes for result in self.results)

    def summary(self, on_host: dict[int, Array]) -> Summary:
        if not self.pieces:
            return summarise(on_host[id(self.results[0])], self.detail)
        sums = [piece.on_host([on_host[id(result)] for result in piece.results]) for piece in self.pieces]
        if self.detail is not Detail.ROWS:
            sums = [piece._replace(linear=None) for piece in sums]
        return combine(sums, sum(piece.size for piece in self.pieces), sketch_width(self.shape))


class DeviceSummaries:
    def __init__(self) -> None:
        self._reducer = reductions.Reducer()
        self._events: dict[Any, Any] = {}
        """By stream, an event that follows its latest summary."""

    def begin(self, tensor: Any, detail: Detail = Detail.NONE) -> _Token:
        """A small tensor is copied, which is one operation, and summarised on the host once it is fetched."""
        tensor, shape = in_base_format(tensor).detach(), tuple(tensor.shape)
        token = _Token(shape, detail, [], [])
        if tensor.numel() < reductions.FEWEST or plan_detail(shape, tensor.is_floating_point(), Detail.ROWS)[0]:
            token.results.append(tensor.clone(memory_format=torch.contiguous_format))
        else:
            start, width = 0, sketch_width(shape)
            for piece in pieces(tensor, reductions.PIECE):
                token.pieces.append(self._reducer.reduce(piece, start, width, detail))
                token.results += token.pieces[-1].results
                start += piece.numel()
        self._mark_stream(tensor.device)
        return token

    def fetch(self, tokens: Sequence[_Token]) -> list[Summary]:
        by_device = defaultdict(list)
        for result in (result for token in tokens for result in token.results):
            by_device[result.device].append(result)
        for device in by_device:
            refuse_capture(device)
        # Waiting for the whole device could wait for a receive whose sender needs this process to go on.
        for event in list(self._events.values()):
            event.synchronize()
        on_host: dict[int, Array] = {}
        for results in by_device.values():
            on_host.update(zip(map(id, results), _to_host(results)))
        return [token.summary(on_host) for token in tokens]

    def _mark_stream(self, device: Any) -> None:
        module = getattr(torch, device.type, None)
        if module is not None and hasattr(module, "current_stream"):  # else the device has a single queue
            stream = module.current_stream(device)
            if stream not in self._events:
                self._events[stream] = module.Event()
            self._events[stream].record(stream)


def is_capturing(device: Any) -> bool:
    """Whether this thread's stream is capturing a graph."""
    asks = getattr(getattr(torch, device.type, None), "is_current_stream_capturing", None)
    return asks is not None and bool(asks())


def refuse_capture(device: Any) -> None:
    if is_capturing(device):
        raise CapturingError(
            f"a graph is being captured on {device}, so tensors have no values, and its replays cannot be seen."
            " Run eagerly to record them, for example with --enforce-eager or --disable-cuda-graph"
        )


def in_base_format(tensor: Any) -> Any:
    """A view of a tensor in one of an NPU's private formats, such as NZ, would show its tiles as they are stored."""
    if tensor.device.type != "npu":
        return tensor
    torch_npu = sys.modules["torch_npu"]
    stored_as = int(torch_npu.get_npu_format(tensor))
    if stored_as in (_NCHW, _NHWC, _ND, _NCDHW):
        return tensor
    return torch_npu.npu_format_cast(tensor, _BASE_OF_PRIVATE_FORMAT.get(stored_as, _ND))


def _to_host(tensors: Sequence[Any]) -> list[Array]:
    """With one copy, whatever their dtypes."""
    joined = torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors]).cpu().numpy()
    parts = np.split(joined, np.cumsum([tensor.nbytes for tensor in tensors])[:-1])
    return [
        part.copy().view(numpy_dtype(canonical_dtype(str(tensor.dtype)))).reshape(tensor.shape)
        for part, tensor in zip(parts, tensors)
    ]
