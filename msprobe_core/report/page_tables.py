"""The columns from which the page's script draws the tree, the chart and a call's details.

A step may have 100,000 records, so this only flattens them; `assets/model.js` does the rest, on demand.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from msprobe_core.compare.diagnosis import Diagnosis
from msprobe_core.compare.evidence import Node
from msprobe_core.compare.side import Side, content_of, value_of
from msprobe_core.compare.vocabulary import Vocabulary
from msprobe_core.dump.model import Call, Leaf

Table = dict[str, Any]
_Key = TypeVar("_Key", bound=Hashable)


class Run:
    """The records of one dump, their tensors and their settings. Rows refer to each other by position; -1 is none."""

    def __init__(self, side: Side) -> None:
        self._side = side
        self._calls = side.dump.calls
        self._leaves_of = [[leaf for leaf in call.leaves if leaf.is_tensor] for call in self._calls]
        self.leaves = [leaf for leaves in self._leaves_of for leaf in leaves]

    def table(self) -> Table:
        return {"records": self._records(), **self._tensors(), **self._stacks(), **self._settings()}

    def _records(self) -> Table:
        calls, repeats = self._calls, self._side.repeats
        parents = {call: parent for parent, calls in self._side.children.items() for call in calls}
        return {
            "name": [call.name for call in calls],
            "op": _pooled(call.op for call in calls),
            "kind": _pooled(call.kind for call in calls),
            "module": _pooled(call.module for call in calls),
            "source": _pooled(call.body.get("source", "") for call in calls),
            "parent": _places(parents.get(call, call.parent) for call in calls),
            "forward": _places(repeats.get(call.forward, call.forward) if call.forward else None for call in calls),
            "backward": [int(call.is_backward) for call in calls],
            "recomputed": [call.index for call in repeats],
            "firstLeaf": [0, *accumulate(map(len, self._leaves_of))],
            "argumentNames": _pooled(tuple(call.body.get("arg_names", ())) for call in calls),
            "gradientOf": [call.body.get("gradient_of", 0) for call in calls],
        }

    def _tensors(self) -> Table:
        keys = [leaf.entry.get("origin") or (content_of(leaf), leaf.dtype, *leaf.shape) for leaf in self.leaves]
        distinct = dict(zip(keys, self.leaves))
        places = {key: place for place, key in enumerate(distinct)}
        entries = [leaf.entry for leaf in distinct.values()]
        finite = [entry.get("finite", entry) for entry in entries]
        producers = self._side.producers
        made = (producers.get(value_of(leaf)) for leaf in distinct.values())
        high, low, mean, norm = (_column([one.get(key) for one in finite]) for key in ("Max", "Min", "Mean", "Norm"))
        odd = np.flatnonzero(~np.isfinite(high + low) | [("nonfinite" in entry) for entry in entries]) if keys else ()
        leaves = list(distinct.values())
        return {
            "leaves": {"path": _pooled(leaf.path for leaf in self.leaves), "tensor": [places[key] for key in keys]},
            "tensors": {
                "type": _pooled((entry["dtype"], *entry["shape"]) for entry in entries),
                "max": _rounded(high),
                "min": _rounded(low),
                "mean": _rounded(mean),
                "norm": _rounded(norm),
                "producer": [leaf.call.index if leaf else -1 for leaf in made],
                "nonfinite": {int(place): text for place in odd if (text := _nonfinite(leaves[place]))},
            },
        }

    def _stacks(self) -> Table:
        stacks = {id(call.stack): call.stack for call in self._calls if call.stack}
        places = {key: place for place, key in enumerate(stacks)}
        frames: dict[str, int] = {}
        return {
            "stackOf": [places.get(id(call.stack), -1) for call in self._calls],
            "stacks": [[frames.setdefault(str(line), len(frames)) for line in stack] for stack in stacks.values()],
            "frames": list(frames),
        }

    def _settings(self) -> Table:
        known: dict[str, int] = {}
        pool: list[dict[str, tuple[str, str]]] = []
        places = [-1] * len(self._calls)
        for call, tensors in zip(self._calls, self._leaves_of):
            body = call.body
            if call.is_backward or (
                len(tensors) == len(call.leaves) and not ("settings" in body or "defaults" in body)
            ):
                continue
            plain = [(leaf.path, leaf.entry.get("value")) for leaf in call.leaves if not leaf.is_tensor]
            key = repr((call.prefix, call.op, len(tensors), body.get("settings"), body.get("defaults"), plain))
            if key not in known:
                known[key] = len(pool)
                pool.append(settings_of(self._side.vocabulary, call))
            places[call.index] = known[key]
        return {"settings": {"pool": pool, "at": places}}


def settings_of(vocabulary: Vocabulary, call: Call) -> dict[str, tuple[str, str]]:
    """By canonical name: the call's own name for each argument or setting, and its value as text."""
    return {name: (own, _shown(value)) for name, (own, value) in vocabulary.settings(call).items()}


def comparison_table(diagnosis: Diagnosis) -> Table:
    pairing, observations = diagnosis.pairing, diagnosis.observations
    target, golden = Run(pairing.target), Run(pairing.golden)
    places: dict[object, int] = {seen: place for place, seen in enumerate(observations)}
    golden_places: dict[Leaf | None, int] = {leaf: place for place, leaf in enumerate(golden.leaves)}
    partners = {leaf: other for call in pairing.partner for leaf, other in pairing.leaves(call)}
    at = diagnosis.trace.at
    level, downstream = _rounding_and_fallout(diagnosis)
    return {
        "target": target.table(),
        "golden": golden.table(),
        "partner": _places(map(pairing.partner.get, diagnosis.target.calls)),
        "leafPartner": [golden_places.get(partners.get(leaf), -1) for leaf in target.leaves],
        "leafObservation": [places.get(at.get(leaf), -1) for leaf in target.leaves],
        "observations": {
            "call": [seen.call.index for seen in observations],
            "error": _rounded(_column([seen.error for seen in observations])),
            "inherited": _rounded(_column([seen.inherited for seen in observations])),
            "allowed": _rounded(_column([seen.allowed for seen in observations])),
            "nature": _pooled((seen.phase, seen.role, *seen.difference[1:]) for seen in observations),
            "lacking": {places[seen]: 1 for seen in observations if seen.target is None or seen.golden is None},
            "downstream": [int(seen in downstream) for seen in observations],
        },
        "rounding": _rounded(_column([level]))[0],
        "findings": [(places[finding.seen], cause.record) for finding, cause in diagnosis.findings],
        "objections": {call.index: [one.message for one in found] for call, found in diagnosis.objections.items()},
    }


def _rounding_and_fallout(diagnosis: Diagnosis) -> tuple[float, set[Node]]:
    """The error that rounding alone reaches in this step, and all that is computed from a real difference."""
    tolerance, observations = diagnosis.tolerance, diagnosis.observations
    base = 0.0 if tolerance.exact else tolerance.base
    pending: list[Node] = [finding.seen for finding, _ in diagnosis.findings]
    pending += [seen for seen in observations if seen.error > base and (seen.excused or seen.role == "state")]
    reached = set(pending)
    while pending:
        for node in pending.pop().downstream:
            if node not in reached:
                reached.add(node)
                pending.append(node)
    healthy = max((seen.background for seen in observations if seen not in reached), default=0.0)
    return (0.0 if tolerance.exact else max(base, healthy)), reached


def _pooled(values: Iterable[_Key]) -> Table:
    """A column with few distinct values."""
    pool: dict[_Key, int] = {}
    at = [pool.setdefault(value, len(pool)) for value in values]
    return {"pool": list(pool), "at": at}


def _places(calls: Iterable[Call | None]) -> list[int]:
    return [-1 if call is None else call.index for call in calls]


def _column(values: Sequence[float | None]) -> Any:
    return np.array(values, dtype=np.float64)


def _rounded(values: Any) -> list[float]:
    """Five significant digits, which is one more than the page shows and a third of the text."""
    with np.errstate(all="ignore"):
        shift = 4 - np.floor(np.log10(np.abs(values)))
        scale = 10.0 ** np.clip(shift, 0, 300)
        return np.where(np.isfinite(shift), np.round(values * scale) / scale, values).tolist()


def _nonfinite(leaf: Leaf) -> str:
    counts = leaf.entry.get("nonfinite", {})
    names = {"nan": "NaN", "posinf": "+Inf", "neginf": "−Inf"}
    held = [kind for kind in names if kind in leaf.nonfinite]
    return ", ".join(f"{counts[kind]:,} {names[kind]}" if kind in counts else names[kind] for kind in held)


def _shown(value: Any) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return repr(float(f"{value:.7g}"))  # one framework may hold a setting in float32
    text = repr(value)
    return text if len(text) <= 200 else text[:200] + "…"
