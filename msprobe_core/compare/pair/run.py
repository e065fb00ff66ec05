"""One run's dump, prepared for comparison: its tree of forward calls, its dataflow and the precision it works in."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.numerics.dtypes import is_float, roundoff
from msprobe_core.ops.traits import Trait

INPUTS = ("input", "kwargs")
STATE = ("parameters", "buffers")
RESULTS = ("output", "buffers_after")


def value_of(leaf: Leaf) -> Hashable:
    """Equal for all rows of a dump that hold the same tensor. mindstudio-probe's have only the statistics."""
    return leaf.tensor.origin or content_of(leaf)


def content_of(leaf: Leaf) -> Hashable:
    tensor = leaf.tensor
    return leaf.size, tensor.max, tensor.min, tensor.mean, tensor.norm


def is_idle(call: Call) -> bool:
    """Whether a call may have returned its input itself. Its gradient then includes that of the input's other uses."""
    if not changes_nothing(call):
        return False
    # A parameter that is returned as it is gets no record of its gradient.
    return changes_nothing(call.backward[0]) if call.backward else bool(call.leaves[-1].requires_grad)


def changes_nothing(record: Call) -> bool:
    leaves = record.leaves
    if not leaves or leaves[0].tensor.mean != leaves[-1].tensor.mean or len(record.tensors("output")) != 1:
        return False
    given, made = leaves[0], leaves[-1]
    a, b = given.tensor, made.tensor
    alike = (a.shape, a.fingerprint, a.tally, given.is_tensor) == (b.shape, b.fingerprint, b.tally, made.is_tensor)
    alike = alike and a.max == b.max and a.norm == b.norm  # not in the tuples, where NaN would equal itself
    return alike and given.section in INPUTS and made.section == "output"


def is_collective(call: Call) -> bool:
    return call.kind == "api" and (call.form.group_ranks is not None or call.prefix.endswith("Distributed"))


class RunDtypes(NamedTuple):
    """The dtypes chosen for the whole run."""

    compute: str
    weights: str

    @property
    def roundoff(self) -> float:
        return max(roundoff(self.compute), roundoff(self.weights))


class Side:
    def __init__(
        self, dump: Dump, vocabulary: Vocabulary, with_apis: bool = True, with_outer_apis: bool = False
    ) -> None:
        """Without `with_apis`, `with_outer_apis` still lets the ops outside every module take part."""
        self.dump = dump
        self.vocabulary = vocabulary
        self.op, self.traits = vocabulary.op, vocabulary.traits
        self.sees_every_op = with_apis and bool(dump.header.format) and dump.holds("inner_ops") and self.is_whole
        """Whether nothing is computed between the recorded calls."""
        self.sees_every_gradient = self.sees_every_op and not dump.holds("gradients_of_modules_only")
        self.calls: list[Call] = []
        """The forward calls that take part, in the order of their ends."""
        self.repeats: dict[Call, Call] = {}
        """The first run of each recomputed call."""
        recomputed = []
        inner_ops = _inside_custom_functions(dump.calls) | descendants(
            call for call in dump.calls if call.form.quantised
        )
        for call in dump.calls:
            if call.is_backward or call.kind not in ("api", "module") or call in inner_ops:
                continue
            if call.kind == "api" and not with_apis and not (with_outer_apis and _is_outer(call)):
                continue
            if call.form.is_recompute:
                recomputed.append(call)
            elif not call.form.in_backward:
                self.calls.append(call)
        self.children: dict[Call | None, list[Call]] = defaultdict(list)
        """By parent; the outermost calls stand under None."""
        taking_part = set(self.calls)
        for call in self.calls:
            parent = call.parent
            while parent is not None and parent not in taking_part:
                parent = parent.parent
            self.children[parent].append(call)
        self._fold(recomputed)

    @property
    def is_whole(self) -> bool:
        """Whether a record that is absent shows that the call was not made."""
        return not self.dump.problems and not self.dump.header.filtered

    @cached_property
    def producers(self) -> dict[Hashable, Leaf]:
        """The output in which each value first appears."""
        producers: dict[Hashable, Leaf] = {}
        given: set[Hashable] = set()
        for call in self.calls:
            for leaf in call.leaves:
                if leaf.is_tensor:
                    value = value_of(leaf)
                    if leaf.section not in RESULTS:
                        given.add(value)
                    elif value not in given:
                        producers.setdefault(value, leaf)
        return producers

    @cached_property
    def first_use(self) -> dict[Hashable, int]:
        """The index of the first call that takes each value."""
        return {value_of(leaf): call.index for call in reversed(self.calls) for leaf in call.tensors(*INPUTS)}

    @cached_property
    def borrowed(self) -> dict[Hashable, str]:
        """The path of each weight that an op takes outside the weight's own module."""
        calls = (call for call in self.calls if call.form.weights)
        named = ((leaf, call.form.weights.get(leaf.path)) for call in calls for leaf in call.leaves)
        return {value_of(leaf): path for leaf, path in named if path and ".parameters." not in leaf.origin}

    @cached_property
    def last_calls(self) -> set[Call]:
        """The calls whose outputs are those of the outermost modules."""
        return {self.last_inside(call) for call in self.children.get(None, ()) if call.kind == "module"}

    def last_inside(self, call: Call) -> Call:
        """The call itself, or the last one inside it if it has no recorded tensors, as in a dump of only ops."""
        while not call.leaves and call in self.children:
            call = self.children[call][-1]
        return call

    @cached_property
    def has_backward(self) -> bool:
        return any(call.is_backward for call in self.dump.calls)

    @cached_property
    def precision(self) -> RunDtypes:
        """The dtype of most matrix products and that of most weights. A minority in another dtype is a stray cast."""
        products = [call for call in self.calls if self._multiplies(call)] or self.calls
        compute = _majority(call.form.computes_in or leaf.dtype for call in products for leaf in call.tensors("output"))
        weights = (leaf.dtype for call in products for leaf in call.tensors("parameters"))
        return RunDtypes(compute, _majority(weights, compute))

    def is_weight(self, leaf: Leaf) -> bool:
        """Whether a tensor is a parameter or buffer. In a dump without modules that is told from how an op uses it."""
        call = leaf.call
        if leaf.section in STATE:
            return True
        if call.kind != "api" or self.dump.holds("modules") or value_of(leaf) in self.producers:
            return False
        trained = bool(call.module and leaf.requires_grad) and len(leaf.shape) < 3
        named = self.vocabulary.label(leaf) in ("weight", "bias", "running_mean", "running_var")
        return named or (self.sees_every_op and trained)

    def _multiplies(self, call: Call) -> bool:
        if call.kind == "api":
            return Trait.PRODUCTS in self.traits(call) or call.form.computes_in is not None
        matrices = any(len(leaf.shape) > 1 for leaf in call.tensors("parameters"))
        return matrices and any(leaf.is_float for leaf in call.tensors(*INPUTS))

    def _fold(self, recomputed: list[Call]) -> None:
        """Give the gradients of each recomputed call to its first run, which may have had none."""
        if not recomputed:
            return
        first_runs: dict[Hashable, list[Call]] = defaultdict(list)
        for call in reversed(self.calls):
            first_runs[_identity(call)].append(call)
        for call in recomputed:
            if candidates := first_runs.get(_identity(call)):
                first = self.repeats[call] = candidates.pop()
                first.backward = first.backward or call.backward


def _inside_custom_functions(calls: list[Call]) -> set[Call]:
    """A custom function with a gradient of its own is one op, unless modules or communication are inside it."""
    inner_ops: set[Call] = set()
    for call in calls:
        if call.children and call.kind == "api":
            plain = (child.kind == "api" and not is_collective(child) for child in call.children)
            if all(plain) and all(inner in inner_ops for child in call.children for inner in child.children):
                inner_ops.update(call.children)
    return inner_ops


def descendants(calls: Iterable[Call]) -> set[Call]:
    inside = [child for call in calls for child in call.children]
    for call in inside:
        inside += call.children
    return set(inside)


def _is_outer(op: Call) -> bool:
    return op.region != "optimizer" and all(around.kind != "module" for around in op.ancestors())


def _identity(call: Call) -> Hashable:
    return call.op, call.module, *(content_of(leaf) for leaf in call.tensors(*INPUTS))


def _majority(dtypes: Iterator[str], default: str = "float32") -> str:
    """The least precise float dtype that more than half of the tensors have or fall short of."""
    counts = Counter(filter(is_float, dtypes))
    counted = 0
    for dtype in sorted(counts, key=roundoff, reverse=True):
        counted += counts[dtype]
        if 2 * counted > counts.total():
            return dtype
    return default
