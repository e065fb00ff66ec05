"""Padded positions of an output are no result: ports fill them in their own ways, and no loss reads them."""

from dataclasses import replace

import numpy as np

from msprobe_core.compare.measure.rows import real_positions
from msprobe_core.experiment.inputs import Inputs
from msprobe_core.experiment.programs import PassResults
from msprobe_core.experiment.results.outputs import OutputPair
from msprobe_core.experiment.results.seeds import Arrays
from msprobe_core.numerics.dtypes import Array


class OutputPadding:
    def __init__(self, inputs: Inputs) -> None:
        given = (tensor.values for tensor in inputs.tensors.values())
        flags = (values for values in given if values.ndim == 2 and values.dtype.kind in "iub" and values.size)
        masks = (real_positions(values, "") for values in flags if (values.min(), values.max()) == (0, 1))
        self._valid = next((mask for mask in masks if mask is not None), None)

    def seeds(self, seeds: Arrays) -> Arrays:
        """With no gradient for padded positions."""
        return {path: self._filled(seed, np.zeros_like(seed)) for path, seed in seeds.items()}

    def as_in_golden(self, ours: PassResults, theirs: PassResults, pairs: list[OutputPair]) -> PassResults:
        """The target's results, with the golden values at padded positions."""
        outputs = dict(ours.outputs)
        for pair in pairs:
            leaf, golden = outputs[pair.path], theirs.outputs[pair.golden_path].values
            if leaf.values is not None and golden is not None and leaf.shape == golden.shape:
                outputs[pair.path] = leaf._replace(values=self._filled(leaf.values, golden))
        return replace(ours, outputs=outputs)

    def _filled(self, values: Array, padded: Array) -> Array:
        if self._valid is None or values.shape[:-1] != self._valid.shape:
            return values
        return np.where(self._valid[..., None], values, padded.astype(values.dtype))
