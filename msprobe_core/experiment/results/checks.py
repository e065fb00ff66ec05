"""Hold each result of a plain run to what rounding does to the golden model's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.compare.verdict import Change, Part, Result

ResultKind = Literal["loss", "outputs", "state", "gradients"]

_DRIFT_GAIN = 2.0  # the rounded golden model rounds at the boundaries only, and the target after every op
_CHOICE_GAIN = 3.0  # further, for indices: how many ties a rounding breaks is a matter of chance
_ALL_NOISE = 0.5
_USUAL = 90  # percentile of the drift of like tensors, since one tensor's own may be small by chance


class Check(NamedTuple):
    kind: ResultKind
    name: str
    """Its path or row in the golden model."""
    error: float
    bound: float = 0.0
    is_discrete: bool = False
    is_negligible: bool = False
    """Whether it is zero but for rounding in both models."""
    is_recorded: bool = False
    """Whether it is a gradient that a comparison of dumps sees too."""
    terms: int = 0
    """As for a boundary."""

    @property
    def key(self) -> tuple[ResultKind, str]:
        return self.kind, self.name

    @property
    def is_beyond(self) -> bool:
        return self.error > self.bound

    def __str__(self) -> str:
        subject = {
            "loss": "the loss differs",
            "outputs": f"the outputs differ in {self.name}",
            "state": f"{self.name} differs after the call",
            "gradients": f"the gradient of {self.name} differs",
        }[self.kind]
        return f"{subject} by {self.error:.1e}, where rounding explains at most {self.bound:.1e}"


def bounded(checks: list[Check], rounding: Rounding, drift: Mapping[tuple[ResultKind, str], float]) -> list[Check]:
    """With their bounds. `drift` has the errors that rounding alone gives, by kind and name."""
    known: dict[ResultKind, list[float]] = defaultdict(list)
    for check in checks:
        own = drift.get(check.key, _ALL_NOISE)
        if own < _ALL_NOISE and not check.is_discrete:
            known[check.kind].append(own)
    usual = {kind: float(np.percentile(errors, _USUAL, method="lower")) for kind, errors in known.items()}
    bounds = (_bound(check, rounding, drift.get(check.key, 0.0), usual.get(check.kind, 0.0)) for check in checks)
    return [check._replace(bound=bound) for check, bound in zip(checks, bounds)]


def _bound(check: Check, rounding: Rounding, drift: float, usual: float) -> float:
    if check.is_discrete:
        return min(_DRIFT_GAIN * _CHOICE_GAIN * drift, c.UNSEEN_JUMPS)
    is_gradient = check.kind == "gradients"
    if drift >= _ALL_NOISE and (is_gradient or check.is_negligible):
        return math.inf  # a gradient that rounding changes wholly is judged at its boundary, on the golden values
    bound = rounding.bound(_DRIFT_GAIN * max(drift, usual), is_gradient)
    if not is_gradient:
        return min(bound, rounding.result_ceiling)
    return min(bound, max(drift, usual) + c.UNSEEN_JUMPS) + rounding.summation(check.terms)


def worst_results(checks: Iterable[Check]) -> dict[str, Result]:
    """Of each kind that a verdict shows, the one that uses most of its bound."""
    by_kind: dict[str, list[Check]] = defaultdict(list)
    for check in checks:
        if check.kind != "state" and check.bound < math.inf:
            by_kind[check.kind].append(check)
    worst = {kind: max(members, key=_share) for kind, members in by_kind.items()}
    return {kind: Result(check.error, check.bound) for kind, check in worst.items()}


def note_checks(part: Part, checks: Iterable[Check], differences: Sequence[str]) -> None:
    """For `max_error`. `differences` are those that have no size, such as another shape."""
    for check in checks:
        if check.bound < math.inf and not check.is_negligible:
            name = f"the gradient of {check.name}" if check.kind == "gradients" else check.name
            part.note_change(Change(name, check.error))
    if differences:
        part.unmeasured = differences[0]


def worst_beyond(checks: Iterable[Check]) -> Check | None:
    """A forward result before any gradient."""
    beyond = [check for check in checks if check.is_beyond]
    return max(beyond, key=lambda check: (check.kind != "gradients", _share(check)), default=None)


def _share(check: Check) -> float:
    if check.bound:
        return check.error / check.bound
    return math.inf if check.error else -1.0
