"""Estimate how far from the reference a correct kernel may be on one call. Costly estimates are made on demand."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from msprobe_core.check.calls.cases import RecordedCall
from msprobe_core.check.criteria.tolerance import Noise, differences
from msprobe_core.check.reference.operators import Operators, OperatorTrial, Results
from msprobe_core.numerics.dtypes import Array, is_float, roundoff
from msprobe_core.ops.names import kernel_name
from msprobe_core.ops.traits import Trait, traits_of

Pick = Callable[[Results], Array | None]

# The order of a float32 sum of 10^5 terms, or a fast exp or erf, costs up to some 100 roundings.
_ORDER = 128
_TF32 = 2.0**-11
_DRAWS = 3
_MOST_EXCUSED = 16  # roundings
_RESIDUE = 8  # roundings of a typical element: the terms that cancel are several times the result


class Reference:
    """One call in high precision, and further runs that measure its rounding noise."""

    def __init__(
        self, operators: Operators, trial: OperatorTrial, case: RecordedCall, result_dtypes: list[str]
    ) -> None:
        self._operators = operators
        self._name = kernel_name(case.op)
        floats = [dtype for dtype in result_dtypes if "float" in dtype]
        self._dtype = floats[0] if floats and floats[0] == result_dtypes[0] else None
        self._trial = trial = self._after_autocast(trial) if Trait.SINGLE_SUM in traits_of(self._name) else trial
        given = [array.dtype.name for array in trial.inputs.values() if is_float(array.dtype.name)]
        self._fine = _ORDER * roundoff("float64" if set(given + floats) <= {"float64", "complex128"} else "float32")
        if "float32" in floats and _allows_tf32(case, self._name):
            self._fine = _TF32
        self._result_unit = max(map(roundoff, floats), default=0.0)
        self._work = max([self._fine, *(roundoff(dtype) for dtype in given + floats if "float8" not in dtype)])
        self._wide = "float32" if floats and min(map(roundoff, floats + given)) > roundoff("float32") else "float64"
        self._perturbed: list[Results | None] = []
        before = operators.random_state()
        self.results = self._run_wide()
        self.is_random = operators.random_state() != before

    def _after_autocast(self, trial: OperatorTrial) -> OperatorTrial:
        """A sum whose result is narrower than its inputs was given them rounded to that dtype."""
        dtype = self._dtype
        if dtype is None or "dtype" in trial.arguments.kwargs:
            return trial
        wider = {path: array for path, array in trial.floats().items() if roundoff(array.dtype.name) < roundoff(dtype)}
        return replace(trial, inputs={**trial.inputs, **{path: array.astype(dtype) for path, array in wider.items()}})

    def _run_wide(self) -> Results:
        try:
            return self._trial.run(self._operators, self._wide)
        except (RuntimeError, TypeError):
            if self.native is None:
                raise
            return self.native  # the op exists in its own dtypes only

    @cached_property
    def native(self) -> Results | None:
        """The call on the CPU in the dtypes of the record; None if the CPU has no such kernel."""
        try:
            return self._trial.run_as_recorded(self._operators, self._dtype)
        except (RuntimeError, TypeError):
            return None

    def noises(self, pick: Pick, tested: Array, is_gradient: bool) -> Iterator[Noise]:
        """Ever more complete estimates of the noise of one result, the cheapest first."""
        expected = pick(self.results)
        assert expected is not None
        single_step = bool(traits_of(self._name) & (Trait.SINGLE_SUM | Trait.EXACT))
        unit = max(roundoff(tested.dtype.name), self._result_unit if is_gradient else 0.0)
        noise = Noise(max(self._fine, unit if single_step else 2 * unit))
        yield noise
        squares = np.nan_to_num(np.square(np.abs(expected), dtype=np.float64), posinf=0.0)
        typical = float(squares.mean())
        if is_gradient and not single_step:
            # Fused backward kernels leave a residue where terms cancel exactly, as in a causal attention's first row.
            noise.residue = _RESIDUE * self._work * typical**0.5
        # The algorithm's own error in this precision: twice the error of the CPU's kernel.
        known = 4 * _squared_change(self.native, pick, expected)
        yield replace(noise, variance=known)
        if Trait.EXACT in traits_of(self._name) and not is_gradient:
            return
        # The call's conditioning: the effect of rounding each input. Between the steps of a sum nothing is rounded.
        amount, total = self._fine if single_step else max(self._fine, 2 * self._work), np.zeros(expected.shape)
        for draw in range(_DRAWS):
            perturbed = self._perturb(draw, amount)
            total += _squared_change(perturbed, pick, expected)
            changes = total / (draw + 1)
            # The allowance for ill conditioning in half precision is capped, since a kernel can use float32 inside.
            most = np.maximum(
                (_MOST_EXCUSED * self._work) ** 2 * (squares + typical), changes * (self._fine / amount) ** 2
            )
            yield replace(noise, variance=known + np.minimum(changes, most))

    def shared_rounding(self, dtype: str) -> float:
        """The factor that all elements may share: two constants are rounded, or two operands are truncated."""
        return 2 * max(self._work, roundoff(dtype))

    def correct_results(self, pick: Pick) -> list[Array]:
        """One result of the runs that `noises` has made."""
        expected = pick(self.results)
        assert expected is not None
        found = [pick(results) for results in (self.native, *self._perturbed) if results is not None]
        return [other for other in found if other is not None and other.shape == expected.shape]

    def _perturb(self, draw: int, amount: float) -> Results | None:
        """The reference again, with each float input and incoming gradient moved by a random share of itself."""
        generator = np.random.default_rng(draw)

        def moved(array: Array | None) -> Array | None:
            if array is None or not is_float(array.dtype.name):
                return array
            shares = (generator.random(array.shape, np.float32) - 0.5) * (12**0.5 * amount)
            with np.errstate(all="ignore"):
                wide = array.astype(self._wide) if "float" in array.dtype.name else array
                result = np.asarray(wide + wide * shares)
            return np.where(np.isfinite(result), result, wide)

        if draw == len(self._perturbed):
            trial = self._trial
            inputs = {
                path: array for path, array in zip(trial.inputs, map(moved, trial.inputs.values())) if array is not None
            }
            trial = replace(trial, inputs=inputs, incoming=lambda *part: moved(self._trial.incoming(*part)))
            try:
                self._perturbed.append(trial.run(self._operators, self._wide))
            except (RuntimeError, TypeError):  # a probability has left [0, 1]
                self._perturbed.append(None)
        return self._perturbed[draw]


def _squared_change(results: Results | None, pick: Pick, expected: Array) -> Array:
    other = None if results is None else pick(results)
    if other is None or other.shape != expected.shape:
        return np.zeros(expected.shape)
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.square(differences(other, expected)), posinf=0.0))


def _allows_tf32(case: RecordedCall, name: str) -> bool:
    """Accelerators round float32 to 11 bits in convolutions by default, and in matrix products on request."""
    if str(case.environment.get("device", "")).startswith("cpu"):
        return False
    has_products = Trait.MATRIX_PRODUCT in traits_of(name) or name == "einsum" or "attention" in name
    if "conv" in name:
        return case.environment.get("tf32_conv") is not False
    return has_products and case.environment.get("tf32") is True
