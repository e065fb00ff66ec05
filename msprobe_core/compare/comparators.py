"""Rules applied to each pair of calls, beside the comparison of their tensors."""

import math
from dataclasses import dataclass, replace
from typing import Any, Protocol

from msprobe_core.compare.pair.pairing import Pairing
from msprobe_core.compare.pair.vocabulary import Settings
from msprobe_core.dump.names import UNKNOWN_CLASS
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.io.free_text import conceal_sequence, same_text
from msprobe_core.numerics.dtypes import Array, roundoff
from msprobe_core.ops.arguments import DEFINING, DEFINING_IN_TRAINING, WITHOUT_EFFECT
from msprobe_core.ops.traits import Trait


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


@dataclass(frozen=True)
class SettingDifference(Objection):
    name: str = ""
    """The canonical name."""
    values: tuple[Any, Any] = None, None

    @property
    def is_weak(self) -> bool:
        """The mode differs between frameworks by default, and a size left at None was given in another way."""
        return self.name == "training" or (None in self.values and not any(value is True for value in self.values))

    @property
    def is_numeric(self) -> bool:
        return all(type(value) in (int, float) for value in self.values)


class SettingsComparator:
    """Objects to differing arguments, settings and module classes."""

    def objections(self, pair: CallPair) -> list[Objection]:
        target, golden, pairing = pair.target, pair.golden, pair.pairing
        found: list[Objection] = []
        if _plain_values(target) != _plain_values(golden):
            rank = next((len(leaf.shape) for leaf, _ in pair.tensors), 0)
            rank += pairing.target.op(target) in ("unsqueeze", "stack")  # their `dim` is an axis of the result
            ours, theirs = pairing.target.vocabulary.settings(target), pairing.golden.vocabulary.settings(golden)
            found += [
                difference
                if not difference.decisive or _is_read(pair, difference)
                else replace(difference, decisive=False)
                for difference in with_remarks(pair, setting_differences({**_kernel_size(pair), **ours}, theirs, rank))
            ]
        are_classes = target.kind != "api" and UNKNOWN_CLASS not in (target.op, golden.op)
        if are_classes and pairing.target.op(target) != pairing.golden.op(golden) and not _has_modules(target):
            found.append(Objection(f"it is {target.op} here and {golden.op} in the golden run", decisive=False))
        return found


def setting_differences(ours: Settings, theirs: Settings, rank: int) -> list[SettingDifference]:
    """The most telling first. `rank` is the number of axes that a `dim` counts among."""
    training = all(side.get("training", side.get("train", ("", True)))[1] for side in (ours, theirs))
    found = []
    ours, theirs = _with_explicit_padding(ours, theirs), _with_explicit_padding(theirs, ours)
    for name, (spelling, value) in ours.items():
        other = theirs.get(name, (name, value))[1]
        if name in WITHOUT_EFFECT or _is_concealed_twin(value, other):
            continue
        if not _equal(_normal(name, value, rank), _normal(name, other, rank)):
            defining = name in DEFINING or (training and name in DEFINING_IN_TRAINING)
            what = f"argument {spelling.partition('.')[2]}" if spelling.startswith("input.") else spelling
            what = "the constant" if what == "other" else what
            message = f"{what} is {_shown(value)} here and {_shown(other)} in the golden run"
            found.append(
                SettingDifference(message, defining and _both_chosen(name, value, other), name, (value, other))
            )
    return sorted(found, key=lambda difference: (not difference.decisive, difference.is_weak))


def with_remarks(pair: CallPair, differences: list[SettingDifference]) -> list[SettingDifference]:
    """Each says so if one of its values is a framework's default that ports are known to trip over."""
    found = []
    for difference in differences:
        sides = zip(pair.pairing.sides, (pair.target, pair.golden), difference.values)
        remarks = "".join(side.vocabulary.remark(call, difference.name, value) for side, call, value in sides)
        found.append(replace(difference, message=difference.message + remarks))
    return found


def _with_explicit_padding(settings: Settings, others: Settings) -> Settings:
    """`"valid"` is 0, and `"same"` half of an odd kernel. With a stride it is something else, and stays as it is."""
    spelling, padding = settings.get("padding", ("", None))
    if padding == "valid":
        return {**settings, "padding": (spelling, 0)}
    if padding != "same":
        return settings
    kernel, stride, dilation = (
        _normal(name, {**others, **settings}.get(name, ("", default))[1], 0)
        for name, default in (("kernel_size", None), ("stride", 1), ("dilation", 1))
    )
    sizes = kernel if isinstance(kernel, list) else [kernel]
    if stride != 1 or type(dilation) is not int or not all(type(size) is int and size % 2 for size in sizes):
        return settings
    return {**settings, "padding": (spelling, [dilation * (size // 2) for size in sizes])}


def _is_read(pair: CallPair, difference: SettingDifference) -> bool:
    """An op reads its arguments and a framework's layer its settings. Any other attribute may be left unused."""
    calls = pair.target, pair.golden
    if pair.target.kind != "module" or all(side.traits(call) for side, call in zip(pair.pairing.sides, calls)):
        return True
    # Only a small change of `eps` hides in rounding. Other settings show in the values or in an op's arguments.
    if difference.name != "eps" or any(map(_has_modules, calls)):
        return False
    return all(
        not side.sees_every_op
        or any(_equal(value, given) for op in call.children for _, given in side.vocabulary.settings(op).values())
        for side, call, value in zip(pair.pairing.sides, calls, difference.values)
    )


def _kernel_size(pair: CallPair) -> Settings:
    """A convolution op has it only as the shape of its weight."""
    tensors = pair.tensors
    if pair.target.kind != "api" or Trait.CONVOLUTION not in pair.pairing.target.traits(pair.target) or not tensors[1:]:
        return {}
    return {"kernel_size": ("kernel_size", tensors[1][0].shape[2:])}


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


def _is_concealed_twin(a: Any, b: Any) -> bool:
    """Whether they are equal, but for digests in one where the other, from a released dump, has the text."""
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_concealed_twin, a, b))
    if isinstance(a, str) or isinstance(b, str):
        first, second = (conceal_sequence(value) if isinstance(value, list) else value for value in (a, b))
        return isinstance(first, str) and isinstance(second, str) and same_text(first, second)
    return a == b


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
