"""How finely two runs compute: the unit roundoff of the runs as a whole, and of each call."""

import math
from collections.abc import Iterable

from msprobe_core.compare.graph.nodes import Graph, Observation
from msprobe_core.compare.measure.patterns import fits
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict import update_constants as u
from msprobe_core.compare.predict.drift import WeightDrift
from msprobe_core.compare.predict.rounding import Computation, rounding
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import roundoff
from msprobe_core.ops.traits import Trait

_TF32_SWITCHES = {"tf32": Trait.PRODUCTS | Trait.ATTENTION, "tf32_conv": Trait.CONVOLUTION, "tf32_rnn": Trait.RECURRENT}


class Precision:
    def __init__(self, graph: Graph) -> None:
        self._pairing = pairing = graph.pairing
        sides = pairing.target, pairing.golden
        self._dtypes = max(side.precision.roundoff for side in sides)
        self._has_float16 = any(side.precision.compute == "float16" for side in sides)
        self._reduced = reduced_ops(sides)
        self.roundoff = max(self._dtypes, c.TF32) if self._reduced else self._dtypes
        self.rounding = rounding(Computation(self.roundoff, is_region=True))
        """What a few ops in a row add to exact inputs."""
        platforms = {(side.dump.framework, str(side.dump.environment.get("device"))) for side in sides}
        self.same_platform = len(platforms) == 1
        self._has_cpu = any(device.lower() == "cpu" for _, device in platforms)
        self.drift = WeightDrift(graph, self.rounding)
        self.weight_drift = min(u.DRIFT_GAIN * self.drift.largest, u.LARGEST_DRIFT_NOISE)
        """The noise that weights make which have drifted apart in earlier steps, whatever the dtype."""
        self.drift_ceiling = max(c.DRIFT_CEILING * self.roundoff, c.LIBRARY, self.weight_drift)

    def of(self, value: Observation) -> float:
        """A dtype that is coarser than its run's counts only if both runs use it here. Else it is a stray cast."""
        if value.role == "output" and value.call.kind == "api":
            ours, theirs = _coarsest(value.call), _coarsest(self._pairing.partner[value.call])
            own = max(min(self._dtypes, max(ours, theirs)), min(ours, theirs))
            return max(own, self.of_products(self._pairing.target.traits(value.call)))
        stored = min(roundoff(leaf.dtype) for leaf in (value.target, value.golden) if leaf)
        inside = min(_inside(value.scope), _inside(value.scope and self._pairing.partner.get(value.scope)))
        return max(self._dtypes, stored, inside, self.of_products(self._pairing.target.traits(value.call)))

    def of_products(self, traits: Trait, is_unseen: bool = False) -> float:
        """The roundoff of ops with these traits, or of unknown ones, where the device reduces their precision."""
        return c.TF32 if self._reduced and (is_unseen or traits & self._reduced) else 0.0

    def storage(self, value: Observation) -> float:
        """The bound for a value that was only stored."""
        stored = 0.0
        for leaf, side in zip((value.target, value.golden), self._pairing.sides):
            # It may have been loaded in its run's dtype, and widened again.
            if leaf is not None and (own := roundoff(leaf.dtype)):
                stored = max(stored, own, roundoff(side.precision.weights) * fits(leaf, side.precision.weights))
        dtypes = {side.precision.weights for side in self._pairing.sides}
        if value.leaf.section == "buffers" and len(dtypes) > 1:  # each run may have computed it in its own dtype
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
    return max(_inside(call), *(roundoff(leaf.dtype) for leaf in call.leaves if leaf.is_tensor))


def _inside(call: Call | None) -> float:
    """The roundoff of the low-precision products in a call's own code; 0 if it has none."""
    return roundoff(call.form.computes_in) if call and call.form.computes_in else 0.0
