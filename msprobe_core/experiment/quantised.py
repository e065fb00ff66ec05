"""What an experiment must know of a quantised model before it isolates the modules. A plain forward pass shows it."""

import math
import shutil
from collections.abc import Collection, Iterable
from copy import copy
from pathlib import Path
from typing import Any, NamedTuple

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.pair.run import INPUTS, Side
from msprobe_core.compare.predict.constants import MAGNIFIED_GAIN
from msprobe_core.compare.predict.quantised.bounds import rounded_output
from msprobe_core.dump.records import Dump
from msprobe_core.experiment import passes
from msprobe_core.experiment.programs import Program
from msprobe_core.experiment.results.checks import Check
from msprobe_core.plugins import Plugins
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.collectors import LiveRecord
from msprobe_core.record.isolation.golden import GoldenRun
from msprobe_core.record.quantised.storage import holds_quantised_weight
from msprobe_core.record.tasks import StatisticsTask

FORWARD_ONLY = "a model is quantised, so only the forward pass was compared"
_LARGEST_ERROR = 2.0


def with_weights(sizes: Collection[int]) -> type[StatisticsTask]:
    """It also saves the effective weights, and those of these sizes, which the other model's may be held to."""

    class WithWeights(passes.BoundaryTensors):
        saves_weights = True
        _size = 0

        def wants(self, record: LiveRecord, row: str) -> bool:
            return super().wants(record, row) or (record.api is None and self._size in sizes)

        def tensor(self, record: LiveRecord, tensor: Any, row: str, produced: bool) -> Any:
            self._size = math.prod(tensor.shape) if ".parameters." in row or ".buffers." in row else 0
            return super().tensor(record, tensor, row, produced)

    return WithWeights


def quantised_sizes(dumps: Iterable[Dump]) -> frozenset[int]:
    """Of the quantised weights, and of the vectors of a norm that may be folded into one."""
    layers = (call.form.quantised for dump in dumps for call in dump.calls)
    return frozenset(size for own in layers if own for size in (math.prod(own.weight.shape), own.weight.shape[0]))


class GridSurvey(NamedTuple):
    own_values: frozenset[str]
    """The origins of the golden values that the target has with other scales."""
    own_inputs: frozenset[str]
    """Those of the values that the target rounds or finishes on their way to a module, which must be seen there."""
    paired: frozenset[str]
    """The golden records that have a partner."""
    noise: float
    """The largest error in a plain run that quantisation explains."""
    has_steps: bool
    """Whether values pass between modules on a grid, so that golden ones cannot take their place exactly."""
    has_moved_scales: bool
    sizes: frozenset[int]
    """Those of the quantised weights."""

    def withhold(self, run: GoldenRun) -> None:
        """The target keeps these values of its own."""
        for row, leaf in list(run.leaves.items()):
            is_unseen = leaf.section in INPUTS or leaf.call.name not in self.paired
            if leaf.origin in self.own_values or (leaf.origin in self.own_inputs and is_unseen):
                del run.leaves[row]

    def widened(self, check: Check, is_on_boundary: bool) -> Check:
        """A cache may hold values with moved scales."""
        is_free = check.is_discrete or (self.has_moved_scales and not is_on_boundary)
        bound = _LARGEST_ERROR if is_free else min(MAGNIFIED_GAIN * self.noise, _LARGEST_ERROR)
        return check._replace(bound=max(check.bound, bound))


def are_stored_differently(programs: Iterable[Program]) -> bool:
    """Whether one model holds a quantised weight where the other does not."""
    found = []
    for model in (program.model for program in programs):
        modules = named_modules(model.hooks, model.module)
        found.append({(path, type(own)) for path, own in modules if holds_quantised_weight(model.hooks, own)})
    return found[0] != found[1]


def rounds_as_it_runs(sides: list[Side]) -> bool:
    """Whether one run has a grid that the other lacks. Fake quantisation shows only in the calls."""
    ours, theirs = ({call.module for call in side.calls if rounded_output(call)} for side in sides)
    return ours != theirs or any(call.form.quantised for side in sides for call in side.calls)


def survey_grids(programs: Iterable[Program], plugins: Plugins, folder: Path, level: str) -> GridSurvey | None:
    """None unless the two models have other grids."""
    target, golden = map(copy, programs)
    target.has_gradients = golden.has_gradients = False
    dumps = [passes.record(target, folder / "target", level, with_weights(())).dump]
    dumps.append(passes.record(golden, folder / "golden", level, with_weights(quantised_sizes(dumps))).dump)
    if sizes := quantised_sizes(dumps[1:]):
        dumps[0] = passes.record(target, folder / "again", level, with_weights(sizes)).dump
    diagnosis = Diagnosis(dumps[0], dumps[1], plugins)
    shutil.rmtree(folder)
    pairing, quantisation = diagnosis.pairing, diagnosis.quantisation
    if not quantisation:
        return None
    moved = {
        (value.target.origin, value.golden.origin)
        for value in diagnosis.observations
        if value in quantisation.moved.values and value.target and value.golden
    }
    pairs = [pair for call in pairing.partner for pair in pairing.leaves(call)]
    rounded = {other.origin for leaf, other in pairs if quantisation.steps_of(leaf) or quantisation.steps_of(other, 1)}
    ours, theirs = ({origins[which] for origins in moved} for which in (0, 1))
    finished = {other.origin for leaf, other in pairs if leaf.origin in ours}
    return GridSurvey(
        own_values=frozenset(theirs),
        own_inputs=frozenset(rounded | finished),
        paired=frozenset(call.name for call in pairing.reverse),
        noise=max(value.magnified for value in diagnosis.observations),
        has_steps=bool(rounded),
        has_moved_scales=bool(moved),
        sizes=quantised_sizes(dumps),
    )
