"""Put into words what the two tensors of an observation show: a factor, a transpose, a cast, a NaN."""

from functools import cached_property

from msprobe_core.compare.graph.forward import ForwardTrace
from msprobe_core.compare.graph.nodes import Observation
from msprobe_core.compare.measure import patterns
from msprobe_core.compare.pair.estimate import estimate, is_masked
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.similarity import agree
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.numerics.dtypes import roundoff


class Symptoms:
    """Each method gives a clause of a cause's message, or nothing."""

    def __init__(self, trace: ForwardTrace, loss_scale: float) -> None:
        self._trace = trace
        self._pairing = trace.pairing
        self._loss_scale = loss_scale

    def untied(self, seen: Observation) -> str:
        """A weight that one run shares between two layers gets the gradients of both."""
        weight = self._trace.at.get(seen.subject) if seen.of_weight and seen.subject else None
        if weight is None or weight.target is None or weight.golden is None:
            return ""
        ours, theirs = _owners(weight.target, self._pairing.target), _owners(weight.golden, self._pairing.golden)
        if (len(ours) > 1) == (len(theirs) > 1):
            return ""
        owners, where = (ours, "here") if len(ours) > 1 else (theirs, "in the golden run")
        return f"{' and '.join(owners[:2])} share their {weight.target.label} only {where}"

    def unturned(self, seen: Observation) -> str:
        """Two classes of layer that give unrelated results from one square weight store it the other way round."""
        layer = seen.scope
        if layer is None or seen.error < 0.5 or layer.op == self._pairing.partner[layer].op or seen.phase != "forward":
            return ""
        for leaf in layer.tensors("parameters"):
            weight = self._trace.at.get(leaf)
            if weight and not weight.is_suspect and len(leaf.shape) == 2 and leaf.shape[0] == leaf.shape[1]:
                return f"its square {leaf.label} is the golden one as it is, and may need transposing"
        return ""

    def cast(self, seen: Observation) -> str:
        """A dtype that is coarser than the golden tensor's, and than that of the rest of its run."""
        if seen.target is None or seen.golden is None:
            return ""
        between = (leaf for node in seen.bridge() if node.lone for leaf in node.lone.tensors("output"))
        coarsest = max((seen.target, *between), key=lambda leaf: roundoff(leaf.dtype))
        if roundoff(coarsest.dtype) <= roundoff(seen.golden.dtype) or seen.error > 20 * roundoff(coarsest.dtype):
            return ""
        return f"it is rounded to {coarsest.dtype} here and stays {seen.golden.dtype} in the golden run"

    def difference(self, seen: Observation, brief: bool = False) -> str:
        """What the numbers show. With `brief`, nothing unless they show a pattern."""
        target, golden = seen.target, seen.golden
        if target is None or golden is None:
            return ""
        what = _subject(seen)
        scale = self._loss_scale if seen.phase == "backward" else 1.0
        noise = self._trace.tolerance.base + 2 * seen.background
        if seen.difference.relation == "shape":
            return f"{what} has shape {target.shape} here and {golden.shape} in the golden run"
        if is_masked(target) and is_masked(golden) and seen.difference.relation and seen.phase == "forward":
            return f"{what} is masked in other places than the golden one"
        if seen.difference.relation == "nonfinite":
            here = bool(target.nonfinite - golden.nonfinite) or not golden.nonfinite - target.nonfinite
            kinds = "NaN" if "nan" in (target if here else golden).nonfinite else "Inf"
            return f"{kinds} first appears in {what} {'here' if here else 'in the golden run'}"
        if not target.norm or not golden.norm:
            return f"{what} is all zeros {'in the golden run' if target.norm else 'here'}"
        if seen.role == "weight" and (twin := self._other_weight(target, golden)):
            return f"{what} holds the values of the golden run's {twin}"
        if patterns.is_transposed(target, golden, self._trace.ruler, noise):
            return f"{what} is transposed"
        if patterns.is_permutation(target, golden, seen.error, noise):
            square = len(target.shape) == 2 and target.shape[0] == target.shape[1] and not target.data_name
            return f"{what} has the same values in another order{', perhaps transposed' * square}"
        if target.size == 1 and seen.phase == "backward":
            return f"{what} is {target.norm / golden.norm / scale:.4g} times the golden one"
        if target.size == 1 and None not in (value := target.statistics[0], other := golden.statistics[0]):
            return f"{what} is {value:.6g} here and {other:.6g} in the golden run"
        # An offset moves both extremes alike, which is the stricter test, unless they are one.
        offset = patterns.constant_offset(target, golden, seen.error)
        factor = patterns.constant_factor(target, golden, seen.error)
        if offset is not None and (factor is None or golden.statistics[0] != golden.statistics[1]):
            return f"{what} is the golden one plus {offset:.4g}"
        if factor is not None:
            about = "about " * (factor > 0 and estimate(target, golden, factor).error > noise)
            return f"{what} is {about}{factor / scale:.4g} times the golden one"
        if seen.role in ("weight", "state"):
            cast = self.cast(seen) if target.dtype != golden.dtype else ""
            if not cast and (dtype := patterns.stored_in(target, golden, seen.error)):
                return f"{what} is the golden one rounded to {dtype}, as by a checkpoint in that dtype"
            return cast.replace("it ", f"{what} ", 1) or f"{what} differs from the golden one"
        if brief:
            return ""
        return f"{what} differs by {seen.error:.1e}, where inputs and rounding explain at most {seen.allowed:.1e}"

    def _other_weight(self, target: Leaf, golden: Leaf) -> str:
        if target.statistics[0] == target.statistics[1] or agree(target, golden):
            return ""
        twins = (leaf for leaf in self._golden_weights if leaf.shape == target.shape and agree(target, leaf))
        return next((f"{leaf.call.module}.{leaf.label}".lstrip(".") for leaf in twins), "")

    @cached_property
    def _golden_weights(self) -> list[Leaf]:
        return [leaf for call in self._pairing.golden.calls for leaf in call.tensors("parameters") if leaf.fingerprint]


def named(call: Call) -> str:
    return call.op.rpartition(".")[2].strip("_") if call.kind == "api" else call.module or call.op


def _owners(weight: Leaf, side: Side) -> list[str]:
    """The modules that hold this very tensor. Without an origin, equal values would pass for it."""
    origin = weight.origin
    held = (leaf for call in side.calls for leaf in call.tensors("parameters"))
    return list(dict.fromkeys(named(leaf.call) for leaf in held if origin and leaf.origin == origin))


def _subject(seen: Observation) -> str:
    leaf = seen.subject or seen.leaf
    has_name = leaf.section != "output" and leaf.label != leaf.path
    name = leaf.label if has_name else "the output" if leaf.section == "output" else "the input"
    if seen.call.kind == "debug":
        name = seen.leaf.row
    elif name == "input" or (seen.role == "passed" and seen.scope is not seen.call and seen.phase == "forward"):
        name = "the value"
    return f"the gradient of {name.replace('the value', 'the input')}" if seen.phase == "backward" else name
