"""Substitute values and write weights in MindSpore."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.common._grad_function import _Function

from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.experiments import Experiments, OnGradient
from msprobe_mindspore import cells, seeding
from msprobe_mindspore.internals import NativeTensor, executor, tracking


class _Replacement:
    """One argument that MindSpore does not look into, as it would into an array or a tuple."""

    def __init__(self, values: Array, on_gradient: OnGradient) -> None:
        self.values, self.on_gradient = values, on_gradient


class _MindSporeSubstitute(_Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, replacement: _Replacement) -> Any:
        ctx.on_gradient = replacement.on_gradient
        return _tensor(replacement.values, tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, None]:
        values = ctx.on_gradient(gradient)
        return gradient if values is None else _tensor(values, gradient.dtype), None


class RuntimeExperiments(Experiments):
    """What MindSpore and MindTorch have in common."""

    generator_types = (ms.Generator,)

    def tensor(self, values: Array, beside: Any = None) -> Any:
        return _tensor(values, ms.bfloat16 if values.dtype.name == "bfloat16" else None)

    def substitute(self, tensor: Any, values: Array, on_gradient: OnGradient) -> Any:
        return _MindSporeSubstitute.apply(tensor, _Replacement(values, on_gradient))

    def write(self, weight: Any, values: Array) -> None:
        source = _tensor(values, weight.dtype)
        if isinstance(weight, ms.Parameter):
            weight.set_data(source)
        else:
            weight.assign_value(source)

    def differentiate(
        self, run: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[Any]
    ) -> Sequence[Any | None]:
        failures: list[BaseException] = []

        def loss(_: Any, *given: Any) -> Any:
            try:
                value = run(*given)
            except BaseException as error:  # if it left through `grad`, the program's next `grad` would count as nested
                failures.append(error)
                value = None
            return ms.Tensor(0.0) if value is None else value

        # Given one position and not several, MindSpore would return a gradient and not a tuple of them.
        spare = ms.Tensor(0.0)
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        with tracking(True):
            gradients = ms.grad(loss, tuple(range(len(inputs) + 1)), trained or None)(spare, *inputs)
        if failures:
            raise failures[0]
        of_inputs, of_trained = gradients if trained else (gradients, ())
        by_id = dict(zip(map(id, trained), of_trained))
        return [*(of_inputs[1:] if inputs else ()), *(by_id.get(id(parameter)) for parameter in parameters)]

    @contextmanager
    def preserving(self, model: Any) -> Iterator[None]:
        state = ms.get_rng_state()
        try:
            yield
        finally:
            ms.set_rng_state(state)

    def laid_out(self, tensor: Any, strides: Sequence[int], original: Any) -> Any:
        """MindSpore has no general view, so this keeps the order of the axes, and not the gaps of a slice."""
        if isinstance(original, NativeTensor):
            strides = NativeTensor.stride(original)
        order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
        if order == sorted(order) or min(strides) <= 0:
            return tensor
        stored = ms.mint.permute(tensor, tuple(order)).contiguous()
        return ms.mint.permute(stored, tuple(np.argsort(order).tolist()))

    def tracking(self) -> AbstractContextManager[Any]:
        return tracking(True)

    def seed(self, seed: int) -> None:
        seeding.seed_generators(seed)

    def without_dropout(self) -> AbstractContextManager[Any]:
        return seeding.without_dropout()


class MindSporeExperiments(RuntimeExperiments):
    def call_outermost(self, module: Any, isolated: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """A Cell that was given to `grad` opens the graph itself, and `grad` finds that by the program's arguments."""
        if not module.requires_grad or executor.grad_flag():
            return isolated()
        executor.set_grad_flag(True)
        executor.new_graph(module, *args, **kwargs)
        output = isolated()
        executor.end_graph(module, output, *args, **kwargs)
        return output

    def constants(self, module: Any) -> Collection[str]:
        return cells.other_state(module).keys() - (module._buffers.keys() - module._non_persistent_buffers_set)


class MindTorchExperiments(RuntimeExperiments):
    def constants(self, module: Any) -> Collection[str]:
        return module._non_persistent_buffers_set


def _tensor(values: Array, dtype: Any) -> Any:
    """MindSpore does not know NumPy's bfloat16, and may share an array's memory."""
    plain = np.array(values, np.float32 if values.dtype.name == "bfloat16" else None, order="C")
    return ms.Tensor(plain, dtype=dtype)
