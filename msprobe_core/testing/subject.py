"""The model that the conformance suite records, built from whichever framework is under test."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from msprobe_core.numerics.dtypes import Array

_RANDOM = np.random.default_rng(0)
INPUT, FIRST, SECOND = (_RANDOM.normal(size=shape).astype(np.float32) for shape in ((3, 4), (4, 4), (4, 4)))
GAIN = 0.5


class Subject(ABC):
    """How to use a framework. Its tensors have to support `@`, `*`, `+` and `.sum()`."""

    framework: ClassVar[str]
    """The name that the backend's plugin gives."""
    module_class: ClassVar[type]
    """The base class of the framework's modules."""
    forward_method: ClassVar[str] = "forward"

    @abstractmethod
    def tensor(self, array: Array) -> Any:
        """A tensor with the array's values and dtype."""

    @abstractmethod
    def parameter(self, array: Array) -> Any:
        """A trainable tensor, which a module takes as its own when it is set as an attribute."""

    @abstractmethod
    def differentiate(self, model: Any, x: Any, parameters: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Run `model(x)` and its backward pass. Returns the loss and the gradients of `parameters`."""

    def module(self, name: str, forward: Callable[..., Any], **attributes: Any) -> Any:
        module = type(name, (self.module_class,), {self.forward_method: forward})()
        for key, value in attributes.items():
            setattr(module, key, value)
        return module

    def model(self) -> Any:
        """Its hidden tensor has three users, `second` runs twice, and one input comes by keyword."""

        def layer(weight: Array) -> Any:
            return self.module("Layer", lambda m, x: x @ m.weight * m.gain, weight=self.parameter(weight), gain=GAIN)

        def forward(model: Any, x: Any) -> Any:
            hidden = model.first(x)
            return (model.second(hidden) * hidden + model.second(x=hidden)).sum()

        return self.module("Model", forward, first=layer(FIRST), second=layer(SECOND))

    def train(self, model: Any) -> list[Any]:
        """One forward and backward pass: the loss, then the gradients of the two weights."""
        loss, gradients = self.differentiate(model, self.tensor(INPUT), [model.first.weight, model.second.weight])
        return [loss, *gradients]


def expected_values() -> dict[str, Array]:
    """What a recording of the model holds, worked out by hand, by row name without the prefix."""
    x, first, second = (array.astype(np.float64) for array in (INPUT, FIRST, SECOND))
    hidden = x @ first * GAIN
    output = hidden @ second * GAIN
    arriving = [hidden, np.ones_like(hidden)]
    shares = [gradient @ second.T * GAIN for gradient in arriving]
    total = shares[0] + shares[1] + output
    return {
        "first.Layer.forward.0.input.0": x,
        "first.Layer.forward.0.parameters.weight": first,
        "first.Layer.forward.0.output.0": hidden,
        "second.Layer.forward.0.output.0": output,
        "second.Layer.forward.1.kwargs.x": hidden,
        "second.Layer.backward.0.input.0": arriving[0],
        "second.Layer.backward.0.output.0": shares[0],
        "second.Layer.backward.1.input.0": arriving[1],
        "second.Layer.backward.1.output.0": shares[1],
        "first.Layer.backward.0.input.0": total,
        "first.Layer.parameters_grad.0.weight": x.T @ total * GAIN,
        "second.Layer.parameters_grad.0.weight": hidden.T @ (arriving[0] + arriving[1]) * GAIN,
    }
