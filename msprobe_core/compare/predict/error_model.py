"""Give each value of the graph its bound, from what made it and the errors of what it was made from."""

import math
from collections.abc import Callable, Iterable

from msprobe_core.compare.graph.code import Code, code_of
from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Terms, Unpaired, Unrecorded
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.angle_tables import angle_tables
from msprobe_core.compare.predict.directions import (
    Direction,
    bias_of,
    direction_of,
    offset_or_factor,
    other_extreme,
    other_norm,
    stretched_sum,
)
from msprobe_core.compare.predict.extremes import impossible_extreme
from msprobe_core.compare.predict.forward import GENERAL, Forecast, forecast, magnification_of
from msprobe_core.compare.predict.gradients import backward_magnification, gradient_forecast
from msprobe_core.compare.predict.jumps import Jumps
from msprobe_core.compare.predict.operation import rms
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.quantised.bounds import Quantisation
from msprobe_core.compare.predict.rounding import Computation, general_gain, jump_bound, result_bound, rounding
from msprobe_core.compare.predict.rows import RowModel
from msprobe_core.compare.predict.ties import is_tie
from msprobe_core.numerics.dtypes import roundoff
from msprobe_core.ops.traits import Trait

_OF_SCORES = Trait.EXPONENTIAL | Trait.ATTENTION

Floor = Callable[[Observation], None]
"""Puts a measured bound in place of an observation's predicted one."""


class ErrorModel:
    def __init__(self, graph: Graph, precision: Precision, exact: bool, floors: Iterable[Floor] = ()) -> None:
        self._graph, self._precision, self._exact, self._floors = graph, precision, exact, list(floors)
        self.quantisation = Quantisation(graph, precision)
        self._grids = self.quantisation or None
        if self._grids:
            precision.allow_quantisation()
        self._tables = angle_tables(graph)
        self._rows, self._jumps = RowModel(precision.rounding), Jumps(graph)
        self.doubtful_gradients: list[Observation] = []
        """Those that only a jump would explain, in unrecorded code that shows no sign of having one."""

    def apply(self) -> None:
        for node in self._graph.nodes:
            node.inherit()
            self._rows.note_padding(node)
            if isinstance(node, Observation):
                self._judge(node)
            elif isinstance(node, Unpaired):
                self._pass_on(node)
                if self._grids:
                    self._grids.pass_on(node)
            elif isinstance(node, Unrecorded) and node.rerouted:
                could_tie = math.sqrt(node.rerouted) <= jump_bound(max(node.inherited, node.drift), 0, 0.0)
                node.carried = 1.0 if could_tie else node.carried
            self._rows.hand_on(node)

    def _pass_on(self, node: Unpaired) -> None:
        side = self._graph.pairing.sides[not node.in_target]
        if side.traits(node.call) & Trait.UNINITIALISED:
            node.carried = 1.0
        elif not (node.gradient or node.leaf).norm:
            # Exact zeros need no allowance: terms that cancel leave noise, not zeros.
            return
        elif node.gradient is not None:
            self._magnify(node, backward_magnification(side, node.call, node.leaf, node.gradient.norm))
        elif node.leaf.section == "output":
            magnification = magnification_of(side, node.call, node.leaf, rms(node.leaf))
            # Scores too large for their dtype to hold a digit, as behind a mask of the wrong sign, are a fault.
            if not (side.traits(node.call) & _OF_SCORES and magnification * roundoff(node.leaf.dtype) >= 1):
                self._magnify(node, magnification)

    def _magnify(self, node: Node, magnification: float) -> None:
        """For a value that was not measured: it may have the error that its call can give it."""
        if magnification > 1:
            node.carried = min(2.0, (node.inherited + self._precision.roundoff) * magnification)

    def _judge(self, value: Observation) -> None:
        mixes_padding = self._rows.mixes_padding(value)
        value.is_hidden = value.difference.relation in ("layout", "unknown") or mixes_padding
        # The common factor of an op that applies or removes the loss scale is that scale.
        has_direction = value.error and value.call not in self._graph.scaling_calls
        direction = direction_of(value, self._graph.loss_scale) if has_direction else Direction()
        magnification = 1.0
        if (fixed := self._fixed_terms(value)) is not None:
            value.set_terms(fixed)
        elif value.error:
            magnification = self._bound_computed(value, direction)
        else:
            value.set_terms(Terms(c.SIMPLE_GAIN * value.inherited, self._precision.rounding / 2))
        if self._grids and not self._exact:
            self._grids.widen(value)
        self._override(value, mixes_padding)
        if not value.is_hidden:
            value.magnified = min(value.magnified, value.error)
        if value.allowed < math.inf:
            for floor in self._floors:
                floor(value)
        if self._exact and not (value.inherited or value.drift) and value.allowed < math.inf:
            value.allowed, value.is_tie = 0.0, False
        if mixes_padding:
            self._magnify(value, magnification)
        elif self._grids and (carried := self._grids.carried_by(value)) is not None:
            value.carried = carried
        else:
            self._hand_on(value, direction)

    def _override(self, value: Observation, mixes_padding: bool) -> None:
        """The values whose error is not their call's doing: padding, unwritten memory, and ties."""
        is_made = value.error and value.role == "output"
        if mixes_padding or (is_made and self._graph.pairing.target.traits(value.call) & Trait.UNINITIALISED):
            value.allowed, value.departure = math.inf, None
        elif value.error and not value.leaf.is_float and value.role in ("output", "passed"):
            value.is_tie = is_tie(self._graph, value, value.inherited)
            if value.is_tie:
                value.allowed = max(value.allowed, value.error)

    def _hand_on(self, value: Observation, direction: Direction) -> None:
        if value.error and not value.leaf.is_float:
            value.carried = 1.0  # one changed index selects a wholly different value
            return
        value.carried = max(value.error, value.inherited) if value.is_hidden else _pooled_error(value)
        value.bias = value.carried if self._rows.has_padding(value) else bias_of(value, direction)
        noise = max(value.error, value.difference.rows.typical if value.difference.rows else 0.0)
        if value.drift < noise <= self._precision.drift_ceiling and value.role != "state" and not value.is_suspect:
            value.drift = noise

    def _fixed_terms(self, value: Observation) -> Terms | None:
        """For values that inherit no error by arithmetic."""
        leaf = value.leaf
        if value.role == "weight":
            return Terms(rounding=self._precision.storage(value))
        if value.role == "state":
            return Terms(self._precision.drift.bound(value))
        if not leaf.is_float and not isinstance(leaf.value, float):
            return Terms(math.inf if value.inherited >= 1 and leaf.is_tensor else 0.0)
        if value in self._tables:
            stored = (roundoff(table.dtype) for table in (value.target, value.golden) if table)
            return Terms(rounding=max(c.GAIN * c.LIBRARY, *stored))
        if not (value.target and value.golden and leaf.is_tensor):
            return Terms(c.SIMPLE_GAIN * max(value.inherited, c.DRIFT_SHARE * value.drift), self._precision.rounding)
        return None

    def _bound_computed(self, value: Observation, direction: Direction) -> float:
        """Returns the magnification."""
        if value.inherited > c.LARGEST_STRETCH:
            self._weigh_unpaired(value)
        code = code_of(self._graph, value)
        found = self._forecast(value)
        how, prediction = self._computation(value, code), found.prediction
        lost = self._precision.underflow(value) + self._precision.swamping(value, code.traits)
        own, spelt_out = rounding(how), 0.0
        for node in code.gap:  # the other run may compute the op in steps, and magnify its own roundings on the way
            if node.carried > node.inherited:
                spelt_out = max(spelt_out, node.carried)
        if prediction.error is None:
            plain = general_gain(how) * max(value.inherited, c.DRIFT_SHARE * value.drift)
            magnified = plain * prediction.magnification
        else:
            magnified = _margin(value, found) * max(prediction.error, spelt_out)
            plain = magnified / prediction.magnification
        cancellation = magnified - plain + own * (prediction.magnification - 1)
        value.set_terms(
            Terms(plain, own, cancellation, self._jumps.term(value, code), lost), prediction.error is not None
        )
        value.follows_jump |= value.terms.jump > 0 or value.inherited >= 1
        is_conditioned = prediction.magnification > 1 or spelt_out > 0
        if not self._rows.has_padding(value) and not value.difference.relation:
            is_free = is_conditioned or how.scatters or 1 in [node.carried for node in value.upstream]
            if prediction.error is not None:
                value.departure = offset_or_factor(value, direction, found, how)
            elif not is_free:
                value.departure = other_norm(value, direction, how)
            elif code.is_gathered and not is_conditioned:
                value.departure = stretched_sum(value, direction)
            value.departure = value.departure or other_extreme(value, direction)
            value.departure = value.departure or impossible_extreme(self._graph, value)
        value.row_peak *= prediction.row_gain
        if value.difference.rows:
            row_bound = self._rows.bound(value, prediction.error is not None) * prediction.magnification
            value.row_allowed = max(row_bound, value.allowed)
        self._note_excuses(value, code, is_conditioned)
        return prediction.magnification

    def _forecast(self, value: Observation) -> Forecast:
        if value.difference.relation == "shape":
            return GENERAL
        if value.phase == "backward" and value.role != "recomputed":
            return gradient_forecast(self._graph, value)
        return forecast(self._graph, value)

    def _computation(self, value: Observation, code: Code) -> Computation:
        """A little drift lies in few elements of a weight and is measured badly, so it counts as an approximation."""
        is_approximated = code.is_approximated or (code.is_unseen and not self._precision.same_platform)
        return Computation(
            roundoff=max(self._precision.of(value), self._precision.of_products(code.traits, code.is_unseen)),
            method=value.difference.method,
            is_region=value.role != "output" or value.call.kind != "api",
            steps=code.steps,
            is_simple=code.is_simple,
            sums=bool(value.inherited or value.drift) or not code.is_simple,
            is_approximated=is_approximated or self._precision.drift.largest > 0,
            scatters=code.is_gathered or value.leaf.size < c.FEW_ELEMENTS,
            is_layer=code.is_layer and value.call.kind == "module" and not value.call.children,
        )

    def _note_excuses(self, value: Observation, code: Code, is_conditioned: bool) -> None:
        """What a cancellation or a jump explains here widens the bound of the results."""
        terms = value.terms
        if value.is_suspect:
            return
        if value.error > terms.smooth and not self._jumps.is_likely(value, code):
            self.doubtful_gradients.append(value)
        if is_conditioned or terms.jump or terms.underflow > terms.rounding:
            # Widen the results' bound only if the operands are within it. Otherwise a fault would widen its own bound.
            limit = result_bound(self._precision.roundoff, value.magnified, value.phase == "backward")
            operands = (operand for operand in value.operands(code.gap) if not self._precision.drift.is_random(operand))
            is_rounding = all(operand.error <= limit or operand.is_hidden for operand in operands)
            if is_rounding or self._precision.drift.is_random(value):
                value.magnified = max(value.magnified, value.error)

    def _weigh_unpaired(self, value: Observation) -> None:
        """An unpaired call's error is relative to its own run's value, which may be far smaller than the other's."""
        assert value.target is not None and value.golden is not None
        norms = [rms(value.target), rms(value.golden) * (self._graph.loss_scale if value.phase == "backward" else 1.0)]
        errors = []
        for node in value.upstream:
            if isinstance(node, Unpaired) and node.carried != 1 and max(norms):
                errors.append(node.carried * norms[not node.in_target] / max(norms))
            else:
                errors.append(node.carried)
        value.inherited = max(errors)


def _pooled_error(value: Observation) -> float:
    """Reordered elements, as after `transpose`, keep their error: a lower estimate of it is lower by chance."""
    if not 0 < value.error < value.inherited or value.difference.method != "fingerprints" or len(value.upstream) != 1:
        return value.error
    source = value.upstream[0]
    if not isinstance(source, Observation) or not _has_same_elements(value, source):
        return value.error
    return math.sqrt((value.error**2 + value.inherited**2) / 2)


def _has_same_elements(value: Observation, source: Observation) -> bool:
    for leaf, earlier in ((value.target, source.target), (value.golden, source.golden)):
        if leaf is None or earlier is None or leaf.size != earlier.size:
            return False
        if not math.isclose(leaf.norm, earlier.norm):
            return False
    return True


def _margin(value: Observation, found: Forecast) -> float:
    """How far a healthy error may exceed its prediction. Most of that is the scatter of the two measurements."""
    margin = c.MARGIN if found.is_sketched or found.prediction.is_elementwise else c.FINGERPRINT_MARGIN
    if value.leaf.size < c.FEW_ELEMENTS:
        return margin * c.SCATTER_GAIN
    return margin
