"""The outputs on which a module's effect and a plan's error are measured."""

import math

import numpy as np

from msprobe_core.experiment.costs.own_errors import squared
from msprobe_core.experiment.results.leaves import Leaves
from msprobe_core.experiment.results.outputs import OutputPair, has_fills
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.masks import FILL


class GoldenOutput:
    """A floating output of the golden model. Masked elements, such as logits of -inf, do not count."""

    def __init__(self, pair: OutputPair, values: Array) -> None:
        self.pair = pair
        values = values.astype(np.promote_types(values.dtype, np.float32), copy=False)
        self.values, self._counts = values, np.isfinite(values)
        if has_fills(values):
            self._counts &= values > FILL
        self.norm = math.sqrt(squared(self.counted(values)))

    def counted(self, values: Array) -> Array:
        """In the golden shape, with zeros for the elements that do not count."""
        values = values.reshape(self.values.shape)
        return values if self._counts.all() else np.where(self._counts, values, 0)

    def relative_difference(self, outputs: Leaves) -> Array:
        """Of a run of the target, over the golden norm. Infinite if that has lost the output or changed its size."""
        values = outputs[self.pair.path].values if self.pair.path in outputs else None
        if values is None or values.size != self.values.size:
            return np.full_like(self.values, np.inf)
        if self.pair.axes:
            values = values.reshape(self.values.transpose(self.pair.axes).shape).transpose(np.argsort(self.pair.axes))
        with np.errstate(all="ignore"):
            return self.counted(values.reshape(self.values.shape).astype(self.values.dtype) - self.values) / self.norm

    def error(self, outputs: Leaves) -> float:
        """Infinite for NaN too."""
        error = math.sqrt(squared(self.relative_difference(outputs)))
        return error if math.isfinite(error) else math.inf


def golden_outputs(pairs: list[OutputPair], leaves: Leaves) -> list[GoldenOutput]:
    """All that both models return, but for a cache and the user's `loss`."""
    outputs = []
    for pair in pairs:
        leaf = leaves.get(pair.golden_path)
        if leaf is None or leaf.values is None or leaf.in_cache or pair.golden_path == "loss":
            continue
        if "float" in leaf.values.dtype.name:
            outputs.append(GoldenOutput(pair, leaf.values))
    return [output for output in outputs if output.norm]
