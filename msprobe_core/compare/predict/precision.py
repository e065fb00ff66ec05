"""How finely two runs compute: the unit roundoff of the runs as a whole, and of each call."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.measure.patterns import fits
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict import update_constants as u
from msprobe_core.compare.predict.drift import WeightDrift
from msprobe_core.compare.predict.rounding import Computation, jump_bound, result_bound, rounding
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import canonical_dtype, roundoff
from msprobe_core.ops.traits import Trait

_TF32_SWITCHES = {"tf32": Trait.PRODUCTS | Trait.ATTENTION, "tf32_conv": Trait.CONVOLUTION, "tf32_rnn": Trait.RECURRENT}
_FLOOR_GAIN = 3.0  # the floor has the roundings of inputs and weights, and the module adds those of its own ops
_UNMEASURED_ROUNDINGS = 16.0  # without a floor, leaving room for cancellation
_JUMP_ROUNDINGS = 4.0  # how far a module's own ops may have moved a value by the time that it meets a jump


class Rounding(NamedTuple):
    """What rounding explains between two runs."""

    roundoff: float
    same_platform: bool = True

    @classmethod
    def of(cls, target: Side, golden: Side) -> "Rounding":
        sides = target, golden
        platforms = {(side.dump.framework, str(side.dump.environment.get("device"))) for side in sides}
        coarsest = max(target.precision.roundoff, golden.precision.roundoff)
        return cls(max(coarsest, c.TF32) if reduced_ops(sides) else coarsest, len(platforms) == 1)

    @property
    def is_coarse(self) -> bool:
        return self.roundoff > c.FLOAT32

    def bound(self, floor: float | None, has_jumps: bool = False) -> float:
        """`floor` is the golden model's own error where its inputs and weights are rounded."""
        own = rounding(Computation(self.roundoff, is_approximated=floor is None or not self.same_platform))
        smooth = max(own, _UNMEASURED_ROUNDINGS * self.roundoff) if floor is None else _FLOOR_GAIN * floor + own
        return max(smooth, jump_bound(_JUMP_ROUNDINGS * self.roundoff, 0, 0.0)) if has_jumps else smooth

    @property
    def result_ceiling(self) -> float:
        """The most that a measured floor explains of an output. A model that magnifies rounding more hides faults."""
        return min(max(c.MAGNIFIED_GAIN * result_bound(self.roundoff), self.bound(0.0)), c.LARGEST_OUTPUT_ERROR)

    def is_negligible(self, rms: tuple[float, float], scale: float) -> bool:
        """Whether a value and the golden one are zero but for rounding, beside values of the size `scale`."""
        return rms[0] <= math.sqrt(self.roundoff) * scale and rms[1] <= c.SUMMATION * c.FLOAT32 * scale

    def summation(self, terms: int) -> float:
        """Of a sum that is rounded after each term, as some kernels' gradients of norms and embeddings are.

        Its error is a random walk at first. Then the sum outgrows its terms, and loses a part of each.
        """
        return min(self.roundoff * (math.sqrt(terms) + terms / 4), c.UNSEEN_JUMPS)


class Precision:
    def __init__(self, graph: Graph) -> None:
        self._pairing = pairing = graph.pairing
        sides = pairing.target, pairing.golden
        self._dtypes = max(side.precision.roundoff for side in sides)
        self._weights_dtypes = [side.precision.weights for side in sides]
        self._has_float16 = any(side.precision.compute == "float16" for side in sides)
        self._reduced = reduced_ops(sides)
        self._of_ops: dict[Call, float] = {}
        self.roundoff, self.same_platform = Rounding.of(*sides)
        self.rounding = rounding(Computation(self.roundoff, is_region=True))
        """What a few ops in a row add to exact inputs."""
        self._has_cpu = any(str(side.dump.environment.get("device")).lower() == "cpu" for side in sides)
        self.drift = WeightDrift(graph, self.rounding)
        self.weight_drift = min(u.DRIFT_GAIN * self.drift.largest, u.LARGEST_DRIFT_NOISE)
        """The noise that weights make which have drifted apart in earlier steps, whatever the dtype."""
        self.drift_ceiling = max(c.DRIFT_CEILING * self.roundoff, c.LIBRARY, self.weight_drift)
        self.is_quantised = False

    def allow_quantisation(self) -> None:
        """Its noise is of any size, and drifts through a run as rounding does, unless isolation stops it."""
        self.is_quantised = True
        if not self._pairing.target.dump.header.isolated:
            self.drift_ceiling = math.inf

    def of(self, value: Observation) -> float:
        """A dtype that is coarser than its run's counts only if both runs use it here. Else it is a stray cast."""
        call = value.call
        if value.role == "output" and call.kind == "api":
            if call not in self._of_ops:
                self._of_ops[call] = self._of_op(call)
            return self._of_ops[call]
        stored = min(roundoff(leaf.dtype) for leaf in (value.target, value.golden) if leaf)
        inside = min(_inside(value.scope), _inside(value.scope and self._pairing.partner.get(value.scope)))
        return max(self._dtypes, stored, inside, self.of_products(self._pairing.target.traits(call)))

    def _of_op(self, call: Call) -> float:
        ours, theirs = _coarsest(call), _coarsest(self._pairing.partner[call])
        own = max(min(self._dtypes, max(ours, theirs)), min(ours, theirs))
        return max(own, self.of_products(self._pairing.target.traits(call)))

    def of_products(self, traits: Trait, is_unseen: bool = False) -> float:
        """The roundoff of ops with these traits, or of unknown ones, where the device reduces their precision."""
        return c.TF32 if self._reduced and (is_unseen or traits & self._reduced) else 0.0

    def storage(self, value: Observation) -> float:
        """The bound for a value that was only stored."""
        stored, dtypes = 0.0, self._weights_dtypes
        for leaf, dtype in zip((value.target, value.golden), dtypes):
            if leaf is not None and (own := roundoff(leaf.dtype)):
                is_widened = roundoff(dtype) > own and fits(leaf, dtype)  # after it was loaded in its run's dtype
                stored = max(stored, roundoff(dtype) if is_widened else own)
        if value.leaf.section == "buffers" and dtypes[0] != dtypes[1]:  # each run may have computed it in its own
            stored = stored and max(stored, *map(roundoff, dtypes))
        return stored and max(c.STORAGE_ROUNDINGS * stored, c.GAIN * c.RESOLUTION)

    def underflow(self, value: Observation) -> float:
        norm = max(leaf.norm for leaf in (value.target, value.golden) if leaf) if self._has_float16 else 0.0
        return c.REGION_ROUNDINGS * c.FLOAT16_STEP * math.sqrt(value.leaf.size) / norm if norm else 0.0

    def swamping(self, value: Observation, traits: Trait) -> float:
        """A CPU sums the gradient of a norm's weight row by row in that weight's dtype, which loses the later rows."""
        if not (self._has_cpu and value.of_weight and Trait.NORMALISING | Trait.CENTRING in traits):
            return 0.0
        rows = max((leaf.size for leaf in value.call.tensors("output")), default=0) / (value.leaf.size or 1)
        return min(self.of(value) * rows / c.REGION_ROUNDINGS, c.LARGEST_STRETCH)


def reduced_ops(sides: Iterable[Side]) -> Trait:
    """The ops that a device computes in TF32, of those that the runs have."""
    reduced = Trait.NONE
    for side in sides:
        for key, traits in _TF32_SWITCHES.items():
            if side.dump.environment.get(key) and (
                key == "tf32" or any(side.traits(call) & traits for call in side.calls)
            ):
                reduced |= traits
    return reduced


def _coarsest(call: Call) -> float:
    return max(_inside(call), _coarsest_of(tuple([leaf.tensor.dtype for leaf in call.leaves if leaf.is_tensor])))


@lru_cache(maxsize=1024)
def _coarsest_of(spellings: tuple[str, ...]) -> float:
    return max((roundoff(canonical_dtype(spelling)) for spelling in spellings), default=0.0)


def _inside(call: Call | None) -> float:
    """The roundoff of the low-precision products in a call's own code; 0 if it has none."""
    return roundoff(call.form.computes_in) if call and call.form.computes_in else 0.0
