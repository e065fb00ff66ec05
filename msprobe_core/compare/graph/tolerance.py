"""How much error rounding explains. docs/diagnosis.md gives the reasons for the numbers."""

import math
from collections.abc import Mapping

from msprobe_core.compare.graph.nodes import Node, Observation
from msprobe_core.compare.pair.run import Side
from msprobe_core.numerics.dtypes import is_float, roundoff
from msprobe_core.ops.traits import Trait, traits_of

_GAIN = {"tensors": 5.0, "fingerprints": 6.0, "statistics": 20.0}
"""How many times its inputs' error a healthy call may show. Estimates add their own scatter."""
_OPAQUE_GAIN = 1.5  # further, for code that was not recorded and may be several ops
_SUMMED_GAIN = 2.0  # further, for a weight's gradient: a sum over the batch of terms with both signs
_BACKGROUND_GAIN = 2.5
_FLOAT32 = 1e-5  # sums of up to a million float32 terms, in another order
_APPROXIMATED = 1e-4  # libraries' tanh, erf and exp differ by up to about 5e-5
_FINGERPRINT = 1e-6  # stored in float32
_FEW_JUMPS = 0.05  # float32 puts at most one or two elements of a tensor on the other side of a jump
_UNSEEN = (
    0.45  # unrecorded code, a loss above all, may magnify without bound; a factor of two, an error of 0.5, still counts
)
_TF32 = 2.0**-11
_NOISE_GAIN = 4.0  # one second run is one sample of the noise
_FLOAT16_STEP = 2.0**-24  # the spacing of float16's subnormal numbers


class Tolerance:
    """Judges each observation of two runs as it is made."""

    def __init__(self, target: Side, golden: Side, exact: bool, noise: Mapping[str, float]) -> None:
        self.exact = exact
        self._target = target
        self._noise = noise
        environments = [side.dump.environment for side in (target, golden)]
        tf32 = _TF32 * any(environment.get("tf32") for environment in environments)
        self.roundoff = max(target.precision.roundoff, golden.precision.roundoff, tf32)
        self.is_coarse = self.roundoff > _FLOAT32
        self.is_lenient = self.is_coarse or bool(noise)
        """Whether large errors can be healthy."""
        self._same_platform = target.dump.framework == golden.dump.framework and (
            environments[0].get("device") == environments[1].get("device")
        )
        self._underflows = "float16" in (target.precision.compute, golden.precision.compute)
        # What a run of several ops adds: four roundings' worth; float64 leaves room as float32 does.
        self.base = 4 * self.roundoff if self.is_coarse else _FLOAT32 * self.roundoff / roundoff("float32")
        self._ceiling = 3 * self.base if self.is_coarse else _APPROXIMATED

    def judge(self, seen: Observation, magnification: float = 1.0) -> None:
        """Set what the observation may show, and what it hands on."""
        leaf, relation = seen.leaf, seen.difference.relation
        op = self._target.op(seen.call)
        if not self.exact:
            seen.rounding = self._rounding(seen, op)
            seen.allowed = seen.rounding * magnification
            if seen.error > seen.allowed:
                self._allow_more(seen, op)
        elif seen.inherited or seen.background:
            seen.rounding = seen.allowed = math.inf
        if seen.role == "result" and seen.error:
            is_choice = (
                Trait.CHOOSING in traits_of(op) and not is_float(leaf.dtype) and relation != "shape" and not self.exact
            )
            seen.excused = seen.excused or is_choice or Trait.UNINITIALISED in traits_of(op)
        if seen.error and (seen.excused or not is_float(leaf.dtype)):
            seen.level = 1.0  # one changed index selects a wholly different value
        elif relation in ("mask", "unknown"):
            seen.level = max(seen.error, seen.inherited)
        else:
            seen.level = seen.error
            if seen.role == "state" and len(leaf.shape) > 1:
                # Weights that have drifted in training set the level of the noise, whatever the dtype.
                self._ceiling = max(self._ceiling, min(30 * seen.error, 0.1))
            elif seen.background < seen.error <= self._ceiling and seen.role != "state":
                seen.background = seen.error

    def _rounding(self, seen: Observation, op: str) -> float:
        if seen.role == "weight":  # loaded, not computed: only its storage rounds
            storage = max(roundoff(leaf.dtype) for leaf in (seen.target, seen.golden) if leaf is not None)
            return max(1.5 * storage, _FLOAT32 / 2)
        if seen.role == "state":
            return 3 * math.sqrt(self.base)
        method = seen.difference.method
        gain, own = _GAIN[method], self.base
        if seen.role == "result" and seen.call.kind == "api":
            own = own / 2 if self.is_coarse else own
            approximated = Trait.APPROXIMATED in traits_of(op)
        else:
            gain *= _OPAQUE_GAIN
            approximated = not self._same_platform or Trait.APPROXIMATED in traits_of(op)
        if approximated and self.roundoff >= roundoff("float32"):
            own = max(own, _APPROXIMATED)
        if seen.phase == "backward" and seen.of_weight:
            gain *= _SUMMED_GAIN
        floor = 0.0 if method == "tensors" else _FINGERPRINT
        return max(gain * seen.inherited, _BACKGROUND_GAIN * seen.background) + max(own, floor)

    def _allow_more(self, seen: Observation, op: str) -> None:
        """The rarer reasons for a large error in a healthy run."""
        leaf = seen.leaf
        if seen.golden is not None and self._noise:
            seen.allowed += _NOISE_GAIN * self._noise.get(seen.golden.row, 0.0)
        if seen.target is None or seen.golden is None or seen.role in ("weight", "state"):
            return
        if self._underflows and (norm := max(seen.target.norm, seen.golden.norm)):
            seen.allowed += 4 * _FLOAT16_STEP * math.sqrt(leaf.size) / norm
        bridge = seen.bridge()
        passed = {node.op for node in bridge if node.lone is not None}
        passed |= {op} if seen.role != "passed" else set()
        opaque = any(node.opaque for node in bridge)
        if not self.is_coarse and self._may_be_rough(seen, passed):
            seen.allowed = max(seen.allowed, _APPROXIMATED + seen.rounding)
        perturbed = max(seen.inherited, seen.background)
        # A share e of the values lies within e of a jump, and each of those then differs wholly: an error of √e.
        jumps = 3 * math.sqrt(perturbed) + (2 / math.sqrt(leaf.size or 1) if perturbed else 0.0)
        if seen.phase == "backward":
            if _any_has(passed, Trait.KINKED) or opaque:
                most = math.inf if _any_has(passed, Trait.KINKED) else _UNSEEN
                most = most if self.is_coarse else max(_FEW_JUMPS, min(most, 3 * math.sqrt(perturbed)))
                is_loss = opaque and seen.scope is None and self.is_coarse and perturbed
                seen.allowed = max(seen.allowed, _UNSEEN if is_loss else min(jumps, most))
        elif not is_float(leaf.dtype) or _any_has(passed, Trait.STEPPED | Trait.CHOOSING):
            self._allow_choice(seen, passed, jumps)

    def _may_be_rough(self, seen: Observation, passed: set[str]) -> bool:
        """Whether unpaired ops may be one run's own tanh, exp or the like. GELU's tanh form is another function."""
        edge = (up for node in seen.bridge() if node.lone for up in node.upstream if isinstance(up, Observation))
        near = passed | {self._target.op(up.call) for up in edge if up.role == "result"}
        return _any_has(near, Trait.APPROXIMATED) and "gelu" not in near and self.roundoff >= roundoff("float32")

    def _allow_choice(self, seen: Observation, passed: set[str], jumps: float) -> None:
        discrete = not is_float(seen.leaf.dtype)
        blurred = self.is_coarse and max(seen.inherited, seen.background) > 0
        if discrete and (blurred or _any_has(passed, Trait.CHOOSING)):
            seen.excused = blurred or seen.difference.relation != "shape"
        elif seen.error <= jumps and (discrete or blurred or _any_has(passed, Trait.STEPPED)):
            seen.excused = True


def unjudged(upstream: list[Node]) -> Node:
    """A node after which any error is explained."""
    node = Node(upstream)
    node.level = 1.0
    return node


def _any_has(ops: set[str], traits: Trait) -> bool:
    return any(traits_of(op) & traits for op in ops)
