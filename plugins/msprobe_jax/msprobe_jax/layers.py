"""Flax's layers in PyTorch's terms: their names, their settings, and the names and layouts of their weights."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.numerics.dtypes import Array

Layout = Callable[[Array], Array]
"""Turns a weight, or its gradient, into PyTorch's order of elements."""

_NORMS = {"LayerNorm": "layer_norm", "RMSNorm": "rms_norm", "GroupNorm": "group_norm", "BatchNorm": "batch_norm"}
_LABELS = {"kernel": "weight", "embedding": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class Layer(NamedTuple):
    kind: str
    settings: dict[str, Any]
    op: str = ""
    """The one op that it amounts to. Empty for a module whose own ops are recorded."""
    layouts: Mapping[str, Layout] | None = None
    """By Flax's name of a weight. None if the class is not Flax's, so that its weights keep their names."""

    def weight(self, name: str) -> tuple[str, Layout]:
        if self.layouts is None:
            return name, np.asarray
        return _LABELS.get(name, name), self.layouts.get(name, np.asarray)


def uncalled_layer(matrix_axes: int) -> Layer:
    """For a weight whose module has not run, so that only its name tells what it is."""
    return Layer("", {}, layouts={"kernel": np.transpose} if matrix_axes == 2 else {})


def describe(module: Any, method: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Layer:
    def is_training(flag: str) -> bool:
        given = args[1] if args[1:] else kwargs.get(flag)
        return (getattr(module, flag, None) if given is None else given) is not True

    base = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("flax."))
    name = base.__name__
    if name in ("Dense", "Linear"):
        layer = Layer("Linear", {}, "linear", {"kernel": np.transpose})
    elif name in ("DenseGeneral", "LinearGeneral"):
        count = np.size(module.axis)
        layer = Layer("Linear", {}, "linear", {"kernel": partial(_as_matrix, count), "bias": np.ravel})
    elif name == "Embed":
        layer = Layer("Linear", {}, "linear", {}) if method == "attend" else Layer("Embedding", {}, "embedding", {})
    elif name in ("Conv", "ConvTranspose"):
        layer = _convolution(module, name)
    elif name == "BatchNorm":
        settings = {"momentum": round(1 - module.momentum, 12), "training": is_training("use_running_average")}
        layer = Layer(name, {"eps": module.epsilon, **settings}, _NORMS[name], {})
    elif name in _NORMS:
        layer = Layer(name, {"eps": module.epsilon}, _NORMS[name], {})
    elif name == "Dropout":
        layer = Layer(name, {"p": module.rate, "training": is_training("deterministic")}, "dropout", {})
    else:
        plain = {key: value for key, value in vars(module).items() if type(value) in (bool, int, float)}
        return Layer(type(module).__name__, plain)
    is_overridden = getattr(type(module), method).__module__ != base.__module__
    return layer._replace(op="") if is_overridden else layer


def _as_matrix(input_axes: int, kernel: Array) -> Array:
    return kernel.reshape(math.prod(kernel.shape[:input_axes]), -1).T


def _convolution(module: Any, name: str) -> Layer:
    axes = np.size(module.kernel_size)
    padding = module.padding
    if isinstance(padding, str):
        padding = padding.lower()
    elif np.ndim(np.array(padding, object)) == 2 and all(start == end for start, end in padding):
        padding = [start for start, _ in padding]
    settings = {"stride": module.strides or 1, "padding": padding, "dilation": module.kernel_dilation or 1}

    def layout(kernel: Array) -> Array:
        if name == "Conv" or module.transpose_kernel:
            return np.moveaxis(kernel, (-1, -2), (0, 1))
        return np.moveaxis(np.flip(kernel, tuple(range(axes))), (-2, -1), (0, 1))

    op = "conv" if name == "Conv" else "conv_transpose"
    return Layer(f"{name}{axes}d", settings, f"{op}{axes}d", {"kernel": layout})
