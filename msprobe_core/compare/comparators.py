"""Rules applied to each pair of calls, beside the comparison of their tensors."""

import math
from dataclasses import dataclass
from typing import Any, Protocol

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import Array, roundoff


@dataclass(frozen=True)
class CallPair:
    """A forward call or an optimizer step of the target run, and the same one in the golden run."""

    target: Call
    golden: Call
    pairing: Pairing

    @property
    def tensors(self) -> list[tuple[Leaf, Leaf]]:
        return [pair for pair in self.pairing.leaves(self.target) if pair[0].is_tensor]

    def load(self, target: Leaf, golden: Leaf) -> tuple[Array, Array]:
        """The values of two tensors that have a `data_name`."""
        return self.pairing.target.dump.load(target), self.pairing.golden.dump.load(golden)


@dataclass(frozen=True)
class Objection:
    """Something that differs between two calls."""

    message: str
    """A clause such as `eps is 1e-07 here and 1e-05 in the golden run`."""
    decisive: bool = True
    """Whether it is a fault even if the error is within rounding. Otherwise it only explains an error."""


class Comparator(Protocol):
    def objections(self, pair: CallPair) -> list[Objection]:
        """What is wrong with the pair, if anything. This runs for every pair, so the usual case should be quick."""


# Settings that change the function being computed, however little that shows on one batch in low precision.
_DEFINING = frozenset(
    "eps approximate negative_slope label_smoothing temperature theta rope_theta base scale scaling is_causal"
    " lr betas weight_decay nesterov dampening other".split()
)
_DEFINING_IN_TRAINING = frozenset(("momentum", "p", "dropout_p"))
_WITHOUT_EFFECT = frozenset(
    "inplace dtype device layout memory_format non_blocking copy foreach fused capturable async_op requires_grad"
    " pin_memory _stacklevel initial_lr has_bias".split()
)


class SettingsComparator:
    """Objects to differing arguments, settings and module classes, and to a parameter that one run lacks."""

    def objections(self, pair: CallPair) -> list[Objection]:
        target, golden = pair.target, pair.golden
        found = [] if _plain_values(target) == _plain_values(golden) else self._settings(pair)
        if target.kind != "api":
            if target.record.parameters or golden.record.parameters:
                found += self._lone_parameters(pair)
            if pair.pairing.target.op(target) != pair.pairing.golden.op(golden) and not _has_modules(target):
                found.append(Objection(f"it is {target.op} here and {golden.op} in the golden run", decisive=False))
        return found

    def _settings(self, pair: CallPair) -> list[Objection]:
        ours = pair.pairing.target.vocabulary.settings(pair.target)
        theirs = pair.pairing.golden.vocabulary.settings(pair.golden)
        training = all(side.get("training", side.get("train", ("", True)))[1] for side in (ours, theirs))
        rank = next((len(leaf.shape) for leaf, _ in pair.tensors), 0)
        rank += pair.pairing.target.op(pair.target) in ("unsqueeze", "stack")  # their `dim` is an axis of the result
        found = []
        for name, (spelling, value) in ours.items():
            other = theirs.get(name, (name, value))[1]
            if name not in _WITHOUT_EFFECT and not _equal(_normal(name, value, rank), _normal(name, other, rank)):
                defining = name in _DEFINING or (training and name in _DEFINING_IN_TRAINING)
                what = f"argument {spelling.partition('.')[2]}" if spelling.startswith("input.") else spelling
                what = "the constant" if what == "other" else what
                message = f"{what} is {_shown(value)} here and {_shown(other)} in the golden run"
                # The mode differs between frameworks by default, and a size left at None was given in another way.
                weak = name == "training" or (None in (value, other) and True not in (value is True, other is True))
                found.append((weak, Objection(message, defining and _both_chosen(name, value, other))))
        return [objection for _, objection in sorted(found, key=lambda item: (not item[1].decisive, item[0]))]

    def _lone_parameters(self, pair: CallPair) -> list[Objection]:
        paired = {leaf for leaves in pair.tensors for leaf in leaves}
        return [
            Objection(f"{leaf.label} exists {where}", decisive=False)
            for call, other, where in (
                (pair.golden, pair.target, "only in the golden run"),
                (pair.target, pair.golden, "only here"),
            )
            if _has_modules(call) or not _has_modules(other)  # else they may be in the other's submodules
            for leaf in call.tensors("parameters")
            if leaf not in paired and leaf.norm
        ]


def _has_modules(call: Call) -> bool:
    return any(child.kind == "module" for child in call.children)


def _plain_values(call: Call) -> Any:
    return call.settings, call.defaults, [leaf.plain for leaf in call.leaves if leaf.plain]


def _normal(name: str, value: Any, rank: int) -> Any:
    """One form for `3` and `(3, 3)`, and for `-1` and the last axis."""
    if isinstance(value, list) and value and all(item == value[0] for item in value):
        value = value[0]
    if name == "dim" and type(value) is int and rank:
        return value % rank
    return value.lower() if isinstance(value, str) else value


def _equal(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float):
        # One framework may hold a setting in float32; two fill values of a mask do the same job.
        return math.isclose(a, b, rel_tol=1e-6) or max(a, b) <= -1e4 or (a != a and b != b)
    return a == b


def _both_chosen(name: str, *values: Any) -> bool:
    """False where a value may only stand for the other: None for a computed default, or a limit of the dtype."""
    if None in values:
        return name == "eps"
    limits = [2 * roundoff(dtype) for dtype in ("float32", "float16", "bfloat16")]
    return not all(isinstance(value, float) and (value in limits or abs(value) < 1e-30) for value in values)


def _shown(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)[:80]
