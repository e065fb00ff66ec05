"""What the monitor keeps of a tensor during a step, and the value of each op."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from msprobe_core.monitor.access import Framework
from msprobe_core.numerics.summary import Summary
from msprobe_core.record.backend import HookManager
from msprobe_core.record.guard import Guard, WarnOnce

_MOST_ROWS = 1_000_000  # in one step: some 500 MB, which only a step that never ends can reach


class Sample:
    """One row of output."""

    __slots__ = ("call_id", "derived", "dtype", "kind", "micro", "name", "ops", "shape", "stage", "summary", "values")

    def __init__(self, kind: str, stage: int, name: str, micro: int | None, call_id: int, ops: Sequence[str]) -> None:
        self.kind = kind
        self.stage = stage
        self.name = name
        self.micro = micro
        """None where the row stands for the whole step."""
        self.call_id = call_id
        """Its place in the order of collection."""
        self.ops = ops
        self.shape: tuple[int, ...] | None = None
        self.dtype: str | None = None
        self.summary: Any = None
        """A `Summary`, an accelerator's token until `Sampler.resolve`, or None where there are no values."""
        self.derived: dict[str, Any] | None = None
        """By op: the summary of another tensor, whose mean is the op's value."""
        self.values: dict[str, float] = {}

    def tag(self, rank: int) -> str:
        return f"{self.stage}:{self.name}{'' if self.micro is None else f':{self.micro}'}/rank{rank}/{self.kind}"


class Sampler:
    """Collects the samples of the present step. It keeps no tensor."""

    def __init__(self, hooks: HookManager, framework: Framework, ops: Sequence[str], eps: float) -> None:
        self.hooks = hooks
        self.framework = framework
        self.guard = Guard(hooks, self._report_failure)
        """Active in a recorded step."""
        self.guarded = self.guard.run
        self.rows: dict[tuple[str, int, str, int | None], Sample] = {}
        self._tensors = hooks.tensors
        self._ops = ops
        self._eps = eps
        self.calls = 0
        """How many samples this step has taken."""
        self.warn_once = WarnOnce()
        self.losses: dict[str, str] = {}
        """By kind, the first failure that has cost values."""

    def begin_step(self) -> None:
        self.rows, self.calls = {}, 0

    def _report_failure(self, error: Exception) -> None:
        self._lose(type(error).__name__, f"some values are lost ({_briefly(error)})")

    def _lose(self, kind: str, loss: str) -> None:
        self.losses.setdefault(kind, loss)
        self.warn_once(kind, f"{loss}. Training goes on.")

    def take(
        self, kind: str, stage: int, name: str, value: Any, micro: int | None = None, ops: Sequence[str] | None = None
    ) -> Sample:
        """Sample a tensor now. Anything else gives a row without values. It is written only if given to `keep`."""
        sample = Sample(kind, stage, name, micro, self.calls, self._ops if ops is None else ops)
        self.calls += 1
        if isinstance(value, self._tensors.type):
            value = self.framework.local(value)
            entry, sample.summary = self._tensors.read(value)
            sample.shape, sample.dtype = entry["shape"], entry["dtype"]
            if "zeros" in sample.ops and sample.summary is not None:
                sample.derived = {"zeros": self._tensors.summarise(abs(self.framework.floats(value)) < self._eps)}
        return sample

    def take_features(self, kind: str, stage: int, name: str, features: dict[str, Any], micro: int | None) -> None:
        """Keep a row with the mean of each of `features`."""
        sample = self.take(kind, stage, name, None, micro, list(features))
        sample.derived = {op: self._tensors.summarise(tensor) for op, tensor in features.items()}
        self.keep([sample])

    def keep(self, samples: Iterable[Sample]) -> None:
        """A later sample of the same thing replaces the earlier one."""
        if len(self.rows) > _MOST_ROWS:
            self._lose("endless", "the optimizer given to set_monitor does not step, so samples are dropped")
            return
        for sample in samples:
            self.rows[sample.kind, sample.stage, sample.name, sample.micro] = sample

    def resolve(self, samples: Sequence[Sample]) -> None:
        """Fill in the samples' values, with one wait for the device."""
        tokens = [found for sample in samples if _is_token(found := sample.summary)]
        tokens += [
            found for sample in samples if sample.derived for found in sample.derived.values() if _is_token(found)
        ]
        fetched = dict(zip(map(id, tokens), self._tensors.fetch(tokens))) if tokens else None
        for sample in samples:
            if fetched:
                sample.summary = fetched.get(id(sample.summary), sample.summary)
                if sample.derived:
                    sample.derived = {op: fetched.get(id(found), found) for op, found in sample.derived.items()}
            sample.values = _values(sample)


def _briefly(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def _is_token(summary: Any) -> bool:
    return summary is not None and type(summary) is not Summary


def _values(sample: Sample) -> dict[str, float]:
    known: dict[str, float] = {}
    if sample.summary is not None:
        known = statistics(sample.summary, math.prod(sample.shape or ()))
        if not sample.shape:
            known["id"] = known["mean"]
    if sample.derived:
        known.update({op: statistics(found, 1)["mean"] for op, found in sample.derived.items() if found is not None})
    return {op: known.get(op, math.nan) for op in sample.ops}


def statistics(summary: Summary, count: int) -> dict[str, float]:
    """The ops over all `count` elements, NaN and Inf included."""
    high, low, mean, norm = summary.overall(count)
    return {"min": low, "max": high, "mean": mean, "norm": norm, "nans": summary.nan}
