"""What has been read of one step. On an accelerator the numbers stay there until the step ends."""

import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from msprobe_core.dump import trace
from msprobe_core.dump.trace import TracedInput, TracedStep, TracedWeight
from msprobe_core.numerics.dtypes import Array, canonical_dtype, is_float, numpy_dtype
from msprobe_core.numerics.summary import Detail, Summary
from msprobe_core.record import dropout
from msprobe_core.record.backend import Tensors, Update, Weight
from msprobe_core.record.calls.arguments import plain_settings
from msprobe_core.record.calls.module_tree import ParameterPath

_SMALL_INDICES = 16  # below this lie masks and classes

Pending = Summary | Any | None
"""A summary, a token for `Tensors.fetch`, or None for a tensor without values."""


@dataclass
class _WeightReadings:
    description: TracedWeight
    tensor: Any
    before: Pending
    after: Pending
    gradient: Pending = None
    grad_scale: Pending = None
    states: dict[str, Pending] = field(default_factory=dict)


class StepReadings:
    def __init__(self, tensors: Tensors) -> None:
        self.is_scaled = self.has_lost = False
        self.dropout_rates: set[float] = set()
        self._tensors = tensors
        self._tokens: list[Any] = []
        self._fetched: dict[int, Summary] = {}
        self._batch: list[tuple[tuple[int, ...], str, Pending]] = []
        self._losses: list[tuple[Pending, Pending]] = []
        self._groups: list[tuple[dict[str, Any], Pending]] = []
        """Their settings, and their count of steps."""
        self._overflows: list[Pending] = []
        self._weights: dict[str, _WeightReadings] = {}

    def add_input(self, tensor: Any) -> None:
        entry = self._tensors.describe(tensor)
        dtype = canonical_dtype(entry["dtype"])
        _, pending = self._tensors.read_in_detail(tensor, Detail.NONE if is_float(dtype) else Detail.ROWS)
        self._batch.append((tuple(entry["shape"]), dtype, self._awaited(pending)))

    def add_loss(self, loss: Any, scale: Pending) -> None:
        if math.prod(self._tensors.describe(loss)["shape"]) == 1:
            self._losses.append((self.number(loss), scale))

    def add_weight(self, name: str, tensor: Any, group: int = 0) -> _WeightReadings:
        entry, sample = self._tensors.describe(tensor), self._sample(tensor)
        description = TracedWeight(name, tuple(entry["shape"]), canonical_dtype(entry["dtype"]), group)
        self._weights[name] = _WeightReadings(description, tensor, sample, sample)
        return self._weights[name]

    def begin_update(self, update: Update, known: dict[int, ParameterPath]) -> list[str]:
        """Returns the names of its weights. One that is updated twice keeps what its first update was given."""
        names, grad_scale = [], self.number(update.grad_scale)
        self._overflows.append(self.number(update.overflowed))
        for group in update.groups:
            place, counts = len(self._groups), []
            for position, weight in enumerate(group.weights):
                owner = known.get(id(weight.stands_for))
                names.append(name := f"group{place}.{position}" if owner is None else owner.path)
                if name not in self._weights:
                    self._read_given(self.add_weight(name, weight.value, place), weight, grad_scale)
                if weight.state and "step" in weight.state:
                    counts.append(weight.state["step"])
            self._groups.append((plain_settings(group.settings), self.number(counts[0] if counts else None)))
        return names

    def end_update(self, names: list[str]) -> None:
        for name in names:
            self._weights[name].after = self._sample(self._weights[name].tensor)

    def number(self, value: Any) -> Pending:
        return self._awaited(self._tensors.summarise(value)) if isinstance(value, self._tensors.type) else value

    def finish(self) -> tuple[list[TracedWeight], list[str], TracedStep]:
        """The weights, the names of the optimizer's states, and the step. This is the one wait for the device."""
        if self._tokens:
            self._fetched = dict(zip(map(id, self._tokens), self._tensors.fetch(self._tokens)))
        if any(self._value(flag, 0.0) for flag in self._overflows):  # a fused optimizer has skipped the step
            self._weights, self._groups = {}, []
        weights = list(self._weights.values())
        states = sorted({name for weight in weights for name in weight.states})
        rows = [[held.before, held.after, held.gradient, *map(held.states.get, states)] for held in weights]
        readings = self._readings([pending for row in rows for pending in row])
        readings = readings.reshape(len(weights), trace.FIRST_STATE + len(states), trace.READING)
        with np.errstate(all="ignore"):
            readings[:, trace.UPDATE] -= readings[:, trace.WEIGHT]
            readings[:, trace.UPDATE, -1] = np.linalg.norm(readings[:, trace.UPDATE, :-1], axis=1)
            readings[:, trace.GRADIENT] /= np.array([self._value(held.grad_scale, 1.0) for held in weights])[:, None]
            stored = readings.astype(trace.STORED).tobytes()
        losses = [self._value(loss, math.nan) / (self._value(scale, 1.0) or 1.0) for loss, scale in self._losses]
        step = TracedStep(
            loss=sum(losses) if losses else None,
            batch=[self._input(*held) for held in self._batch],
            settings=[self._settings(*group) for group in self._groups],
            scaled=self.is_scaled,
            lost=self.has_lost,
            readings=stored,
            removed_dropout=sorted(self.dropout_rates) if dropout.is_removed() else None,
        )
        return [weight.description for weight in weights], states, step

    def _read_given(self, readings: _WeightReadings, weight: Weight, grad_scale: Pending) -> None:
        self.has_lost |= readings.before is None and 0 not in readings.description.shape
        if weight.gradient is not None:
            readings.gradient, readings.grad_scale = self._awaited(self._tensors.summarise(weight.gradient)), grad_scale
        for name, kept in (weight.state or {}).items():
            if name != "step":
                readings.states[name] = self._sample(kept)

    def _sample(self, tensor: Any) -> Pending:
        return self._awaited(self._tensors.summarise_sample(tensor))

    def _awaited(self, pending: Pending) -> Pending:
        if pending is not None and not isinstance(pending, Summary):
            self._tokens.append(pending)
        return pending

    def _value(self, pending: Pending, default: float) -> float:
        found = self._fetched.get(id(pending), pending)
        if isinstance(found, Summary):
            return found.overall(1)[0]
        return default if found is None else float(found)

    def _settings(self, settings: dict[str, Any], count: Pending) -> dict[str, Any]:
        return settings if count is None else settings | {"step": self._value(count, 0.0)}

    def _readings(self, pending: list[Pending]) -> Array:
        """Zeros for a tensor that is absent, and NaN for one with NaN or Inf."""
        summaries = [self._fetched.get(id(item), item) for item in pending]
        shares = np.frombuffer(b"".join(item.fingerprint if item else bytes(64) for item in summaries), ">f4")
        norms = np.array([(item.norm if item.finite else math.nan) if item else 0.0 for item in summaries])
        return np.column_stack([shares.reshape(-1, 16) * norms[:, None] / 4, norms])

    def _input(self, shape: tuple[int, ...], dtype: str, pending: Pending) -> TracedInput:
        """Token ids could be solved from the projections of a few of them, also where they were cast to floats."""
        summary = self._fetched.get(id(pending), pending)
        if summary is None:
            return TracedInput(shape, 0, b"")
        if summary.values is not None:
            integers = np.frombuffer(summary.values, numpy_dtype(dtype)).astype("<i8")
            return TracedInput(shape, zlib.crc32(integers.tobytes()), b"")
        reading = self._readings([summary._replace(nan=0, posinf=0, neginf=0)])[0]
        if is_float(dtype) and summary.max >= _SMALL_INDICES and float(summary.max).is_integer():
            reading[:-1] = 0
        return TracedInput(shape, None, reading.astype("<f8").tobytes())
