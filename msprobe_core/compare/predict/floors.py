"""Bounds that are measured: from a second golden run, or from one in higher precision."""

from msgspec.structs import replace

from msprobe_core.compare.graph.nodes import Graph, Observation, Terms
from msprobe_core.compare.measure.ruler import Ruler
from msprobe_core.compare.predict import constants as c
from msprobe_core.dump.records import Leaf


class NoiseFloor:
    def __init__(self, second: Graph) -> None:
        """`second` has the golden run as its target, and the second golden run as its golden one."""
        self._second = second

    def __call__(self, value: Observation) -> None:
        if value.golden is not None and (noise := self._second.at.get(value.golden)):
            if value.departure and value.departure.size <= value.departure.bound + c.NOISE_GAIN * noise.error:
                value.departure = None
            value.terms = replace(value.terms, measured=c.NOISE_GAIN * noise.error)
            value.allowed += c.NOISE_GAIN * noise.error
            value.tolerated += c.NOISE_GAIN * noise.error
            value.magnified = max(value.magnified, noise.error)


class ReferenceFloor:
    """Judges a tensor by how far it is from the reference, beside how far the golden run's is."""

    def __init__(self, graph: Graph, precise: Graph) -> None:
        """`precise` has the golden run as its target, and the reference as its golden one."""
        target, golden = graph.pairing.target, graph.pairing.golden
        self._precise = precise
        self._ruler = Ruler(target.dump, precise.pairing.golden.dump)
        self._scale = graph.loss_scale * precise.loss_scale
        self._roundoff = target.precision.roundoff
        self._coarser = max(1.0, self._roundoff / golden.precision.roundoff)
        self.distances: dict[Observation, tuple[float, float]] = {}
        """From the reference: that of the target's tensor, and that of the golden one."""

    def __call__(self, value: Observation) -> None:
        golden = self._precise.at.get(value.golden) if value.golden else None
        reference: Leaf | None = golden.golden if golden else None
        if golden is None or reference is None or value.target is None or value.difference.relation or not value.error:
            return
        ours = self._ruler.measure(value.target, reference, self._scale if value.phase == "backward" else 1.0).error
        self.distances[value] = ours, golden.error
        # One tensor may be near the reference by chance, so those that it is made from count too.
        near = (up.error for up in golden.upstream if isinstance(up, Observation) and up.error < c.LARGEST_OUTPUT_ERROR)
        floor = max(golden.error, max(near, default=0.0)) * self._coarser
        limit = c.REFERENCE_GAIN * floor + self._roundoff + c.GAIN * c.RESOLUTION
        measured = value.error * limit / ours if ours else value.error
        # Scaling the golden run's error up to a coarser dtype is an estimate again, so it only widens the bound.
        is_comparable = self._coarser == 1 and value.role in ("output", "passed") and not value.is_tie
        value.allowed = measured if is_comparable else max(measured, value.allowed)
        if is_comparable:
            value.terms, value.departure = Terms(measured=measured), None
        value.tolerated = min(value.tolerated, value.allowed)
        value.magnified = max(value.magnified, floor) if ours <= limit else value.magnified
