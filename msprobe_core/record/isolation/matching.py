"""Find the golden partner of each module call while the run goes on.

A comparison of dumps pairs calls with both runs in hand. Here the inputs must be replaced before the call runs. But in
an isolated run healthy values are within rounding of the golden ones, so they identify a call whatever its name.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from msprobe_core.dump.records import Call, Leaf
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, is_float, roundoff
from msprobe_core.numerics.pairwise import AGREE
from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.isolation.arrays import best_layout, relative_error, same_axes
from msprobe_core.record.isolation.calls import IsolatedCall
from msprobe_core.record.isolation.golden import GRADIENT, INPUTS, GoldenRun, Match
from msprobe_core.record.quantised.storage import holds_codes

Arrays = Mapping[str, Array]

_ROUNDINGS = 8  # between a healthy input and the golden one
_FINEST = 1e-3  # and whatever the dtypes say, since a product may run in TF32 or under autocast
_WINDOW = 48  # golden calls on each side of the last partner that are looked at


class IsolationPlan:
    """The golden partner of each value, by row."""

    def __init__(self, matches: Mapping[str, Match] | None = None) -> None:
        self.matches = dict(matches or {})
        self.notes: list[str] = []

    def enter(self, call: IsolatedCall, inputs: Arrays) -> None:
        """A call is about to run."""

    def leave(self, call: IsolatedCall, outputs: Arrays) -> None:
        """It has run."""

    def weight_gradient(self, call: IsolatedCall, name: str, number: int, gradient: Array) -> Match | None:
        return self.matches.get(weight_row(call.place.label, number, name))


def weight_row(label: str, number: int, name: str) -> str:
    return f"{label}.parameters_grad.{number}.{name}"


class Matcher(IsolationPlan):
    """A plan that is made along the way."""

    def __init__(self, golden: GoldenRun, hooks: HookManager) -> None:
        super().__init__()
        self._golden, self._hooks = golden, hooks
        self._position = {call: position for position, call in enumerate(golden.calls)}
        self._by_path: dict[str, list[int]] = defaultdict(list)
        for position, call in enumerate(golden.calls):
            self._by_path[call.module].append(position)
        self._modules: dict[str, tuple[str, int]] = {}
        """Of this run, by path: the class, and the size of all parameters inside."""
        self._packed: dict[str, int] = {}
        """By path, the size of the golden weights that a quantised layer stands for."""
        self._named: set[IsolatedCall] = set()
        """The calls whose names decide."""
        self._siblings: dict[Call, set[str]] = {}
        self._candidates: dict[IsolatedCall, list[Call]] = {}
        self._inputs: dict[IsolatedCall, dict[str, Leaf]] = {}
        self._partner: dict[IsolatedCall, Call] = {}
        self._taken: set[Call] = set()
        self._paired_classes: set[tuple[str, str]] = set()
        """A block that had a partner in one layer has one in the next, however wrong its output is there."""
        self._latest = 0

    def enter(self, call: IsolatedCall, inputs: Arrays) -> None:
        if call.place.path not in self._modules:
            self._describe_modules(call)
        candidates = self._candidates[call] = self._find_candidates(call, inputs)
        if not candidates:
            return
        leaves = self._golden.saved(candidates[0], *INPUTS)
        self._inputs[call] = self._match_values(call, candidates[0], inputs, leaves)
        if inputs and leaves and not {leaf.size for leaf in leaves} & {values.size for values in inputs.values()}:
            self._report_misfit(call, next(iter(inputs.values())), leaves[0])

    def leave(self, call: IsolatedCall, outputs: Arrays) -> None:
        candidates = [other for other in self._candidates.pop(call, ()) if other not in self._taken]
        inputs = self._inputs.pop(call, {})
        if call.place.path in self._packed:
            for weights in (call.weights, call.parent.weights if call.parent else {}):
                weights[call.place.path] = self._packed[call.place.path]
        partner = self._choose(call, candidates, outputs)
        if partner is None:
            return
        self._partner[call] = partner
        self._taken.add(partner)
        self._paired_classes.add((call.kind, partner.op))
        self._latest = self._position[partner]
        # The inputs were matched with those of the likeliest partner, which may be another call on the same values.
        own = {leaf.origin: leaf for leaf in reversed(partner.tensors(*INPUTS))}
        leaves = {path: leaf if leaf.call is partner else own.get(leaf.origin) for path, leaf in inputs.items()}
        leaves |= self._match_values(call, partner, outputs, self._golden.saved(partner, "output"))
        for path, leaf in leaves.items():
            if leaf is not None and leaf.row + GRADIENT in self._golden.leaves:
                axes = self.matches[f"{call.name}.{path}"].axes
                self.matches[f"{call.name}.{path}{GRADIENT}"] = Match(partner.name, leaf.row + GRADIENT, axes)

    def weight_gradient(self, call: IsolatedCall, name: str, number: int, gradient: Array) -> Match | None:
        partner = self._partner.get(call)
        if partner is None:
            return None
        theirs = [leaf.label for leaf in partner.tensors("parameters") if leaf.size == gradient.size]
        ours = [key for key, parameter in call.parameters.items() if math.prod(parameter.shape) == gradient.size]
        if len(ours) != len(theirs) or name not in ours:
            return None
        other = name if set(ours) == set(theirs) else theirs[ours.index(name)]
        row = weight_row(partner.name.rpartition(".forward")[0], number, other)
        if row not in self._golden.leaves:
            return None
        golden = self._golden.load(row)
        error, axes = best_layout(gradient, golden)
        if call.kind != partner.op and golden.ndim == 2 and golden.shape[::-1] == gradient.shape:
            error, axes = min((error, axes), (relative_error(gradient, golden.T), (1, 0)))  # square weights too
        return Match(partner.name, row, axes) if error < AGREE or same_axes(gradient.shape, golden.shape) else None

    def _find_candidates(self, call: IsolatedCall, inputs: Arrays) -> list[Call]:
        """The golden calls that this one may be, the likeliest first."""
        first = self._first_position(call)
        places = self._by_path.get(call.place.path, [])
        namesakes = (self._golden.calls[position] for position in places[bisect_left(places, first) :])
        named = next((other for other in namesakes if self._is_open_to(other, call)), None)
        if named is not None and call.parent is not None and self._has_same_siblings(named):
            self._named.add(call)
            return [named]
        size = self._modules[call.place.path][1]
        near = self._golden.calls[max(first, self._latest - _WINDOW) : max(first, self._latest) + _WINDOW]
        near = [other for other in dict.fromkeys([named, *near]) if other and self._is_open_to(other, call)]
        alike = [other for other in near if bool(self._golden_size(other)) == bool(size) or other is named]
        errors: dict[tuple[str, str], bool] = {}
        fitting = [other for other in alike if self._has_same_input(inputs, other, errors)]
        if call.parent is None:
            outermost = [other for other in self._golden.calls if other.parent is None and other not in self._taken]
            fitting = list(dict.fromkeys(outermost[:1] + fitting))
        if fitting:
            return sorted(fitting, key=lambda other: (abs(self._golden_size(other) - size), other is not named))
        # The code before the call is at fault, or it takes no tensor.
        if named is not None and (named.op == call.kind or self._golden_size(named) == size > 0):
            return [named]
        sizes = {values.size for values in inputs.values()}
        later = (other for other in alike if self._position[other] > self._latest or not self._taken)
        around = self._candidates.get(call.parent) if call.parent else None
        inside = (other for other in later if not around or not set(around).isdisjoint(other.ancestors()))
        heavy = (other for other in inside if self._golden_size(other) == size > 0)
        return [other for other in heavy if sizes & {leaf.size for leaf in other.tensors(*INPUTS)}][:1]

    def _is_open_to(self, other: Call, call: IsolatedCall) -> bool:
        return other not in self._taken and self._golden.holds_sources(other, call.place.path)

    def _first_position(self, call: IsolatedCall) -> int:
        """A partner lies within that of the call around it."""
        if call.parent is None:
            return 0
        around = self._candidates.get(call.parent)
        return min(map(self._position.__getitem__, around)) if around else self._first_position(call.parent)

    def _has_same_siblings(self, named: Call) -> bool:
        """Then names decide, and a layer that is called out of turn is a fault of its parent."""
        if named.parent is None:
            return False
        if named.parent not in self._siblings:
            self._siblings[named.parent] = self._unlike_children(named.parent)
        return self._siblings[named.parent] <= {named.module}

    def _unlike_children(self, parent: Call) -> set[str]:
        """The paths under which this run has no module, or one of another class and size."""
        unlike, children = set(), self._golden.modules_inside(parent)
        for child in children:
            kind, size = self._modules.get(child.module, ("", 0))
            if kind != child.op and not size == self._golden_size(child) > 0:
                unlike.add(child.module)
        # One more layer in a sequence shifts the numbers of those after it.
        paths = {child.module for child in children}
        for stem, _, number in (path.rpartition(".") for path in paths):
            if unlike and number.isdigit() and (after := f"{stem}.{int(number) + 1}".lstrip(".")) not in paths:
                unlike |= {after} & self._modules.keys()
        return unlike

    def _has_same_input(self, inputs: Arrays, other: Call, known: dict[tuple[str, str], bool]) -> bool:
        main = _main(inputs)
        if main is None:
            return False
        values = inputs[main]
        for leaf in self._golden.saved(other, *INPUTS):
            if _may_be(values, leaf):
                if (key := (main, leaf.origin or leaf.row)) not in known:
                    rounding = _ROUNDINGS * max(roundoff(values.dtype.name), roundoff(leaf.dtype))
                    known[key] = best_layout(values, self._golden.load(leaf.row))[0] <= max(rounding, _FINEST)
                if known[key]:
                    return True
        return False

    def _choose(self, call: IsolatedCall, candidates: list[Call], outputs: Arrays) -> Call | None:
        """The one whose output agrees; or one that can only be this call, which is then at fault."""
        if candidates and call in self._named:
            return candidates[0]
        main, size = _main(outputs), sum(call.weights.values())
        ranked: list[tuple[tuple[float, ...], Call]] = []
        for other in candidates:
            error = 2.0 if main is None else self._output_error(outputs[main], other)
            is_named, is_kind = other.module == call.place.path, other.op.lower() == call.kind.lower()
            same_weights = self._golden_size(other) == size
            is_layer = len(call.weights) == 1 and not self._golden.modules_inside(other)
            is_known = (call.kind, other.op) in self._paired_classes
            # A block with several outputs may leave its residual sum to the next one.
            is_block = len(outputs) == 1 and _is_numbered(call.place.path) and _is_numbered(other.module)
            is_sure = same_weights and (is_kind or (size > 0 and (is_named or is_layer or is_known or is_block)))
            agrees = error < (AGREE if same_weights or is_named else _FINEST)
            if is_sure or agrees:
                ranked.append(((min(error, 1.0), not is_named, not is_kind, -len(other.ancestors())), other))
        outermost = candidates[0] if candidates and call.parent is None else None
        return min(ranked, key=lambda ranking: ranking[0])[1] if ranked else outermost

    def _output_error(self, values: Array, other: Call) -> float:
        leaves = (leaf for leaf in self._golden.saved(other, "output") if _may_be(values, leaf))
        return min((best_layout(values, self._golden.load(leaf.row))[0] for leaf in leaves), default=2.0)

    def _match_values(self, call: IsolatedCall, other: Call, arrays: Arrays, leaves: list[Leaf]) -> dict[str, Leaf]:
        """By place if the calls are written alike, else by value. The main tensors are partners in any case."""
        found: dict[str, tuple[Leaf, tuple[int, ...]]] = {}
        if other.op == call.kind and [leaf.path for leaf in leaves] == list(arrays):
            fitting = (leaf for leaf in leaves if _may_be(arrays[leaf.path], leaf))
            found = {leaf.path: (leaf, ()) for leaf in fitting if same_axes(arrays[leaf.path].shape, leaf.tensor.shape)}
        rivals = [
            (*best_layout(values, self._golden.load(leaf.row)), path, place)
            for path, values in arrays.items()
            for place, leaf in enumerate(leaves)
            if path not in found and _may_be(values, leaf)
        ]
        main, golden_main = _main(arrays), min(leaves, key=lambda leaf: not is_float(leaf.dtype), default=None)
        for error, axes, path, place in sorted(rivals):
            leaf = leaves[place]
            is_main = path == main and leaf is golden_main and same_axes(arrays[path].shape, leaf.tensor.shape)
            is_free = path not in found and all(leaf is not taken for taken, _ in found.values())
            if is_free and (error < AGREE or is_main):
                found[path] = leaf, axes
        for path, (leaf, axes) in found.items():
            self.matches[f"{call.name}.{path}"] = Match(other.name, leaf.row, axes)
        return {path: leaf for path, (leaf, _) in found.items()}

    def _report_misfit(self, call: IsolatedCall, values: Array, leaf: Leaf) -> None:
        misfit = (
            f"{call.place.path or call.kind} has an input of shape {list(values.shape)}, and the golden one has"
            f" {leaf.shape}"
        )
        if call.parent is None:
            raise MsprobeError(f"{misfit}. Give both runs batches of the same shape, or record the golden run again.")
        self.notes.append(f"{misfit}, so it was not isolated: compare the code that computes this input")

    def _describe_modules(self, call: IsolatedCall) -> None:
        modules = dict(named_modules(self._hooks, call.place.module(), call.place.path))
        sizes = dict.fromkeys(modules, 0)
        for path, module in modules.items():
            parameters = self._hooks.parameters(module).values()
            own = sum(math.prod(self._hooks.tensors.describe(parameter)["shape"]) for parameter in parameters)
            if (size := self._size_if_packed(path, module, own)) is not None:
                own = self._packed[path] = size
            for around in {path, *(path[:place] for place, letter in enumerate(path) if letter == "."), ""}:
                if around in sizes:
                    sizes[around] += own
        self._modules.update((path, (type(module).__name__, sizes[path])) for path, module in modules.items())

    def _size_if_packed(self, path: str, module: Any, own: int) -> int | None:
        """That of the golden layer of this path, if the module holds codes in place of such weights."""
        golden = self._golden.calls[self._by_path[path][0]] if path in self._by_path else None
        if golden is None or own >= self._golden_size(golden) or self._golden.modules_inside(golden):
            return None
        is_packed = any(holds_codes(self._hooks, inner) for _, inner in named_modules(self._hooks, module))
        return self._golden_size(golden) if is_packed else None

    def _golden_size(self, call: Call) -> int:
        return sum(self._golden.weights(call).values())


def _is_numbered(path: str) -> bool:
    """Whether a module is one of a list, as the blocks of a stack are."""
    return path.rpartition(".")[2].isdigit()


def _main(arrays: Arrays) -> str | None:
    """The path of the first floating tensor, or else of the first one."""
    return next((path for path, values in arrays.items() if is_float(values.dtype.name)), next(iter(arrays), None))


def _may_be(values: Array, leaf: Leaf) -> bool:
    return values.size == leaf.size and is_float(values.dtype.name) == is_float(leaf.dtype)
