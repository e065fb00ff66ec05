"""`msprobe doctor --device`: check on the user's own accelerator what recording and comparing rely on."""

import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from msprobe_core.numerics import fingerprint
from msprobe_core.numerics.dtypes import Array, numpy_dtype
from msprobe_core.numerics.row_sketch import RESOLUTION, RowSketch
from msprobe_core.numerics.summary import Detail, Summary, summarise
from msprobe_core.record.debugger import Debugger
from msprobe_core.workflow import compare

_TOLERANCE = RESOLUTION  # of a norm


class DeviceTrial(Protocol):
    """What a backend runs on one device."""

    device: str
    description: str
    """The device's product name and the versions of its software."""
    dtypes: Sequence[str]
    models: Sequence[str]

    def summarise(self, array: Array, transposed: bool) -> Summary:
        """In `Detail.ROWS`, on the device. If `transposed`, of a view there whose axes are reversed."""

    def train(self, model: str, device: str, around: Callable[[Any], AbstractContextManager[Any]]) -> list[Array]:
        """The loss, gradients and new weights of one step inside `around(model)`. Every call begins alike."""


class DeviceFinding(NamedTuple):
    status: Literal["ok", "FAILED", "unknown"]
    claim: str
    evidence: str


def check_device(framework: str, trial: DeviceTrial) -> Iterator[DeviceFinding]:
    yield attempt("summaries on the device equal the host's", partial(_check_summaries, trial))
    debugger = type("PrecisionDebugger", (Debugger,), {"framework": framework})
    for model in trial.models:
        with tempfile.TemporaryDirectory(prefix="msprobe-") as folder:
            runs = _Runs(trial, model, debugger, Path(folder))
            yield attempt(f"recording the {model} changes no bit", runs.check_bits)
            yield attempt(f"the {model} is close to the CPU", runs.check_verdict)


def attempt(claim: str, check: Callable[[], tuple[bool | None, str]]) -> DeviceFinding:
    try:
        holds, evidence = check()
    except Exception as error:  # a device can fail in any way, and that is the finding
        return DeviceFinding("FAILED", claim, f"{type(error).__name__}: {error}")
    return DeviceFinding("unknown" if holds is None else "ok" if holds else "FAILED", claim, evidence)


def _samples(dtypes: Sequence[str]) -> Iterator[tuple[str, Array, bool]]:
    """Each with its name, and whether it is to be transposed."""
    generator = np.random.default_rng(0)
    noise = generator.standard_normal((300, 257), np.float32)
    for dtype in dtypes:
        yield dtype, (noise > 0 if dtype == "bool" else noise * 20).astype(numpy_dtype(dtype)), False
    yield "small", noise[:3, :5], True
    yield "transposed", noise, True
    yield "tiny and huge", noise * np.logspace(-28, 30, 300, dtype=np.float32)[:, None], False
    spoilt = np.select([noise > 2, noise > 1, noise < -1], [np.nan, np.inf, -np.inf], noise)
    yield "NaN and Inf", spoilt.astype(np.float32), False
    yield "masked", np.where(noise > 0, np.finfo(np.float32).min, noise), False
    yield "large", generator.standard_normal((2, 1100, 1000), np.float32), False


def _check_summaries(trial: DeviceTrial) -> tuple[bool, str]:
    errors = {
        name: _error(trial.summarise(array, transposed), array.T if transposed else array)
        for name, array, transposed in _samples(trial.dtypes)
    }
    if wrong := [f"{name} by {error:.0e}" for name, error in errors.items() if not error <= _TOLERANCE]:
        return False, f"they differ for: {', '.join(wrong)}"
    return True, f"{len(errors)} tensors, within {max(errors.values()):.0e}"


def _error(found: Summary, array: Array) -> float:
    """The largest difference from the host's summary, as a share of the norm; infinite if an exact part differs."""
    expected = summarise(array, Detail.ROWS)
    if (*found[:2], *found[4:7], found.values) != (*expected[:2], *expected[4:7], expected.values):
        return math.inf
    gaps = [
        abs(found.norm - expected.norm),
        abs(found.mean - expected.mean) * math.sqrt(array.size),
        fingerprint.distance(found.fingerprint, found.norm, expected.fingerprint, expected.norm),
    ]
    errors = [gap / expected.norm for gap in gaps]
    if expected.sketch is not None and found.sketch is not None:
        ours, theirs = (RowSketch.from_stored(sketch, array.shape) for sketch in (found.sketch, expected.sketch))
        errors.append(float(np.max(ours.distances(theirs) / theirs.norms)))
    elif expected.sketch is not None and expected.masked is None:
        return math.inf
    return float(np.max(errors))


class _Runs:
    """One model's steps, plain and recorded."""

    def __init__(self, trial: DeviceTrial, model: str, debugger: type[Debugger], folder: Path) -> None:
        self._train = partial(trial.train, model)
        self._device, self._debugger, self._folder = trial.device, debugger, folder

    def check_bits(self) -> tuple[bool | None, str]:
        plain, again = (self._train(self._device, nullcontext) for _ in range(2))
        recorded = self._record(self._device, "target")
        if _count_different(plain, again):
            return None, "two plain steps differ already"
        changed = _count_different(plain, recorded)
        return not changed, f"{changed} of {len(plain)} results changed"

    def check_verdict(self) -> tuple[bool, str]:
        self._record("cpu", "golden")
        result = compare(self._folder / "target", self._folder / "golden", workers=1)
        causes = "".join(f"; {cause.module or 'the model'}: {cause.message}" for cause in result.causes[:1])
        return bool(result), f"the verdict is {result.verdict}{causes}"

    def _record(self, device: str, name: str) -> list[Array]:
        debugger = self._debugger(dump_path=self._folder / name, level="mix")
        try:
            return self._train(device, lambda model: _recording(debugger, model))
        finally:
            debugger.close()


@contextmanager
def _recording(debugger: Debugger, model: Any) -> Iterator[None]:
    debugger.start(model)
    yield
    debugger.step()


def _count_different(a: Sequence[Array], b: Sequence[Array]) -> int:
    return sum(ours.tobytes() != theirs.tobytes() for ours, theirs in zip(a, b, strict=True))
