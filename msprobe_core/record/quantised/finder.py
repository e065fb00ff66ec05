"""Find the effective weight of a quantised layer, whatever its storage."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from msprobe_core.numerics.dtypes import Array, roundoff
from msprobe_core.quantisation.activations import Steps, steps_of
from msprobe_core.quantisation.grids import may_be_on_grid, rms_of
from msprobe_core.quantisation.layers import Affine, Explanation, QuantisedLayer, explain, shown_by_identity
from msprobe_core.record.backend import HookManager
from msprobe_core.record.calls.module_tree import named_modules
from msprobe_core.record.quantised.replica import Replica
from msprobe_core.record.quantised.storage import StoredWeights


class WeightFinder:
    """Tries the weights that a module may have, the cheapest first, until one explains its output."""

    def __init__(self, hooks: HookManager, module: Any, given: Any, output: Any, steps: Steps | None) -> None:
        self._hooks, self._module, self._steps = hooks, module, steps
        self._given, self._output = (np.asarray(hooks.tensors.to_numpy(tensor)) for tensor in (given, output))
        self._rounding = roundoff(self._output.dtype.name)
        self._stored = StoredWeights(hooks, module)
        self._example, self._copy = given, list[Replica | None]()

    def layer(self) -> tuple[QuantisedLayer, Explanation] | None:
        if not (self._rounding and self._output.size and np.isfinite(self._output).all()):
            return None
        best = None
        for found, may_assume in self._explanations():
            if best is not None and found.residual >= best[1].residual and not found.is_whole:
                continue
            bits = self._bits(found.affine.weight) if may_assume and found.is_whole else 0
            if (layer := QuantisedLayer.of(found.affine.weight, self._given, self._rounding, bits)) is not None:
                layer.inputs, best = found.inputs, (layer, found)
            if found.is_whole:
                break
        return best

    def _replica(self) -> Replica | None:
        if not self._copy:
            self._copy.append(self._hooks.replica(self._module, self._example))
        return self._copy[0]

    def _explanations(self) -> Iterator[tuple[Explanation, bool]]:
        """Each with whether its storage shows that it is quantised."""
        given, output, is_lookup = self._given, self._output, self._given.dtype.kind in "iu"
        unpacked = self._hooks.unpacked_weight(self._module)
        held = [unpacked] if unpacked else list(self._plain_weights())
        is_packed = bool(unpacked or self._stored.codes)
        is_linear = given.ndim > 0 and given.shape[:-1] == output.shape[:-1] and not is_lookup
        fitting = [own for own in held if own.weight.shape[is_lookup] == output.shape[-1] and own.weight.ndim == 2]
        fitting = [own for own in fitting if is_lookup or (is_linear and own.weight.shape[1] == given.shape[-1])]
        for affine in fitting:
            yield self._explain(affine, None), bool(unpacked)
        kernels = [own for own in held if own.weight.ndim > 2]
        if kernels and unpacked and self._hooks.tensors.describe(self._example).get("steps"):
            yield Explanation(unpacked, None, 0.0, True), True
        if (replica := self._replica()) is None:
            yield from ((Explanation(own, None, 0.0, True), bool(unpacked)) for own in kernels)
        elif given.ndim > 2 and not fitting and (convolved := self._convolution(replica)):
            yield convolved, is_packed
        elif is_lookup and not fitting and (table := self._table(replica)) is not None:
            yield self._explain(Affine(table), None), is_packed
        elif is_linear:
            yield from ((self._explain(affine, replica), bool(unpacked)) for affine in fitting)
            if is_packed or self._stored.matrices or self._has_inner_weight():
                yield self._explain(shown_by_identity(replica, given.shape[-1]), replica), is_packed

    def _table(self, replica: Replica) -> Array | None:
        """An embedding's rows. Codes that are not stored in rows may each take one byte, a half or a quarter."""
        width, stored = self._output.shape[-1], self._stored.codes or self._stored.matrices
        largest = max(stored, key=lambda tensor: math.prod(tensor.shape), default=None)
        if largest is None:
            return None
        if len(largest.shape) == 2 and not width % largest.shape[1]:
            return replica(np.arange(largest.shape[0]))
        # On an accelerator, an id beyond the table would end the process.
        for packing in (4, 2, 1) if self._hooks.is_on_host(largest) else ():
            with suppress(IndexError, RuntimeError):
                return replica(np.arange(packing * math.prod(largest.shape) // width))
        return None

    def _has_inner_weight(self) -> bool:
        return any(StoredWeights(self._hooks, inner).matrices for _, inner in named_modules(self._hooks, self._module))

    def _plain_weights(self) -> Iterator[Affine]:
        read = self._hooks.tensors.to_numpy
        bias = self._hooks.parameters(self._module).get("bias")
        for weight in map(read, self._stored.matrices):
            if weight is not None and not self._stored.codes and may_be_on_grid(weight):
                shift = None if bias is None else np.array(read(bias), np.float32)
                turns = (weight, weight.T) if weight.ndim == 2 and self._given.dtype.kind not in "iu" else (weight,)
                yield from (Affine(np.array(own, np.float32, order="C"), shift) for own in turns)

    def _explain(self, affine: Affine, replica: Replica | None) -> Explanation:
        return explain(affine, self._given, self._output, self._rounding, self._steps, replica)

    def _convolution(self, replica: Replica) -> Explanation | None:
        """What follows the convolution in the layer is taken into its weight, if that only scales and shifts."""
        if (seen := replica.convolution()) is None or seen[0].output.shape != seen[1].shape:
            return None
        (used, (weight, bias), product), output = seen
        output = output if self._steps else self._output.astype(np.float32)  # with what its hooks have done
        product, output = (np.moveaxis(own, 1, 0).reshape(own.shape[1], -1) for own in (product, output))
        centred = product - product.mean(axis=1, keepdims=True)
        power = np.square(centred).sum(axis=1)
        factors = np.divide((centred * output).sum(axis=1), power, out=np.ones_like(power), where=power > 0)
        if np.array_equal(product, np.where(output == 0, product, output)):  # at most a ReLU follows
            factors, output = np.ones_like(factors), product
        shift = (output - factors[:, None] * product).mean(axis=1)
        left = rms_of(output - factors[:, None] * product - shift[:, None])
        given, steps, gain = self._given.astype(np.float32), None, 1.0
        if used.shape == given.shape and not np.array_equal(used, given):
            inside = (used > used.min()) & (used < used.max())
            gain = float(used[inside] @ given[inside] / (given[inside] @ given[inside]))
            gain = 1.0 if abs(gain - 1) < 0.2 else gain  # it convolves the codes, and scales afterwards
            steps = steps_of(used / gain)
        bias = shift if bias is None else shift + factors * bias
        affine = Affine(weight * (gain * factors).reshape(-1, *[1] * (weight.ndim - 1)), bias)
        return Explanation(affine, steps, left, left <= (4 * self._rounding + 1e-4) * rms_of(output))

    def _bits(self, weight: Array) -> int:
        """For each weight in storage; 0 if that is more than 8."""
        if not self._stored.codes:
            return 8
        if any(math.prod(matrix.shape) == weight.size for matrix in self._stored.matrices):
            return 0
        arrays = map(self._hooks.tensors.to_numpy, self._stored.codes)
        bits = round(8 * max(0 if array is None else array.nbytes for array in arrays) / weight.size)
        return bits if 2 <= bits <= 8 else 0
