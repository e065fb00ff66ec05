"""All that a call leaves behind: its outputs, what it wrote to its arguments, and the state for the next call."""

import math

import numpy as np

from msprobe_core.account import Doubt
from msprobe_core.compare.predict.precision import Rounding
from msprobe_core.experiment.programs import PassResults
from msprobe_core.experiment.results.checks import Check, ResultKind
from msprobe_core.experiment.results.leaves import Leaves, ResultLeaf
from msprobe_core.experiment.results.outputs import OutputPair, OutputPairing, pair_error
from msprobe_core.experiment.results.seeds import Arrays, random_seeds
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.record.isolation.arrays import arranged, error_and_rms

_NO_OUTPUTS = Doubt("unpaired_output", "neither model returns a value", "return what is to be compared, with `call=`")


class ForwardResults:
    """Paired once, from a survey of each model."""

    def __init__(self, ours: PassResults, theirs: PassResults) -> None:
        self._ours, self._theirs = ours, theirs
        changed = ours.changed | theirs.changed
        outputs = OutputPairing(ours.outputs, theirs.outputs)
        arguments = OutputPairing(_only(ours.arguments, changed), _only(theirs.arguments, changed))
        self.outputs, self.lone_cache = outputs.pairs, outputs.lone_cache
        self._state = [*arguments.pairs, *_state_pairs(_only(ours.state, changed), theirs.state)]
        self.differences = [*outputs.differences, *(f"after the call, {what}" for what in arguments.differences)]
        self.doubts, self.notes = outputs.doubts + arguments.doubts, outputs.notes + arguments.notes
        if not (ours.outputs or theirs.outputs or self._state):
            self.doubts.append(_NO_OUTPUTS)

    def seeds(self) -> tuple[Arrays, Arrays]:
        """The same gradients for the target and the golden model, at the tensors that both return."""
        ours, theirs = self._ours.outputs, self._theirs.outputs
        pairs = [pair for pair in self.outputs if ours[pair.path].is_tensor and theirs[pair.golden_path].is_tensor]
        # A cache's values reach the other outputs, and get their gradients from those.
        pairs = [pair for pair in pairs if not theirs[pair.golden_path].in_cache] or pairs
        shared = {pair.golden_path for pair in pairs}
        arrays = {path: leaf.values for path, leaf in theirs.items() if path in shared and leaf.values is not None}
        golden = random_seeds(arrays, self._theirs.behind_loss)
        target = {
            pair.path: arranged(golden[pair.golden_path], pair.axes, ours[pair.path].shape)
            for pair in pairs
            if pair.golden_path in golden
        }
        return target, golden

    def checks(self, results: PassResults, rounding: Rounding, is_golden: bool = False) -> list[Check]:
        """The errors of a later pass of the target, or of the golden model."""
        ours, theirs = _all_leaves(results), _all_leaves(self._theirs)
        scale = max((_rms(theirs[pair.golden_path]) for pair in self.outputs), default=0.0)
        checks = []
        for pair in (*self.outputs, *self._state):
            golden = theirs[pair.golden_path]
            kind: ResultKind = "state"
            is_discrete = golden.values is not None and not is_float(golden.values.dtype.name)
            if pair.golden_path in self._theirs.outputs:
                kind = "loss" if math.prod(golden.shape) == 1 and not is_discrete else "outputs"
            measured = OutputPair(pair.golden_path, pair.golden_path) if is_golden else pair
            is_negligible = rounding.is_negligible((_rms(ours.get(measured.path, ResultLeaf())), _rms(golden)), scale)
            error = pair_error(measured, ours, theirs)
            checks.append(Check(kind, pair.golden_path, error, is_discrete=is_discrete, is_negligible=is_negligible))
        return checks

    def unrepeated(self, results: PassResults, rounding: Rounding, is_golden: bool) -> str | None:
        """The path of an output that this later pass of a model does not repeat."""
        first = (self._theirs if is_golden else self._ours).outputs
        for path, leaf in first.items():
            has_numbers = leaf.values is not None and leaf.values.size > 0
            if has_numbers and pair_error(OutputPair(path, path), results.outputs, first) > rounding.result_ceiling:
                return path
        return None


def _all_leaves(results: PassResults) -> Leaves:
    return results.outputs | results.arguments | results.state


def _only(leaves: Leaves, paths: set[str]) -> Leaves:
    return {path: leaf for path, leaf in leaves.items() if path in paths}


def _state_pairs(ours: Leaves, theirs: Leaves) -> list[OutputPair]:
    """Two models may keep their state in their own ways. Only one name with one shape means one thing."""
    alike = (path for path, leaf in ours.items() if path in theirs and leaf.shape == theirs[path].shape)
    return [OutputPair(path, path) for path in alike if ours[path].values is not None and 0 not in ours[path].shape]


def _rms(leaf: ResultLeaf) -> float:
    if leaf.values is None or not is_float(leaf.values.dtype.name):
        return 0.0
    return error_and_rms(np.atleast_1d(leaf.values), np.atleast_1d(leaf.values))[1][0]
