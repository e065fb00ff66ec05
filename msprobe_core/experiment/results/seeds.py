"""The gradients that the outputs are given where the user names no loss."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from msprobe_core.experiment.models import LiveModel
from msprobe_core.numerics.dtypes import Array, is_float, numpy_dtype
from msprobe_core.record.backend import Autograd

Arrays = dict[str, Array]


def random_seeds(outputs: Arrays, behind_loss: frozenset[str] = frozenset()) -> Arrays:
    """A gradient for each output. A scalar that comes first is the loss, and gives those behind it their gradients.

    Random, since a plain sum has no gradient through a softmax or a normalisation. The scale suits float16.
    """
    floating = {path: values for path, values in outputs.items() if is_float(values.dtype.name) and values.size}
    generator, seeds = np.random.default_rng(0), Arrays()
    has_loss = False
    for path, values in floating.items():
        if values.size == 1 and not seeds:
            seeds[path], has_loss = np.ones(values.shape, np.float32), path in behind_loss
        elif not (has_loss and path in behind_loss):
            seeds[path] = np.asarray(generator.standard_normal(values.shape, np.float32) * values.size**-0.25)
    return seeds


def outputs_behind_loss(model: LiveModel, tensors: Mapping[str, Any]) -> frozenset[str]:
    """If the first floating output is a scalar: its path, and those of the others that it is computed from."""
    floating = [tensor for tensor in tensors.values() if is_float(model.dtype_of(tensor))]
    autograd = model.hooks.autograd
    if not floating or any(size != 1 for size in floating[0].shape) or autograd is None:
        return frozenset()
    behind = _nodes_behind(autograd, floating[0])
    return frozenset(path for path, tensor in tensors.items() if any(e.key in behind for e in autograd.edges(tensor)))


def projection(model: LiveModel, tensors: Mapping[str, Any], seeds: Arrays) -> Any:
    """A real scalar whose gradients for the outputs are the seeds."""
    terms = []
    for path, seed in seeds.items():
        if path in tensors and tuple(tensors[path].shape) == seed.shape:
            dtype = model.dtype_of(tensors[path])
            term = (tensors[path] * model.experiments.tensor(seed.astype(numpy_dtype(dtype)), tensors[path])).sum()
            terms.append(term.abs() if "complex" in dtype else term)
    return sum(terms[1:], terms[0]) if terms else None


def _nodes_behind(autograd: Autograd, tensor: Any) -> dict[Hashable, Any]:
    pending = [edge.node for edge in autograd.edges(tensor)]
    found: dict[Hashable, Any] = {}
    while pending:
        node = pending.pop()
        if node is not None and autograd.key(node) not in found:
            found[autograd.key(node)] = node
            pending += [child for child, _ in node.next_functions]
    return found
