"""A runtime for static graphs, on NumPy. As in ONNX, values have names, and there are no module objects."""

from typing import NamedTuple

import numpy as np

KERNELS = {"Project": lambda x, weight: x @ weight.T, "Tanh": np.tanh}


class Node(NamedTuple):
    name: str
    """Also that of its result."""
    op: str
    input: str
    weights: dict
    source: str = ""


class Graph:
    def __init__(self, nodes):
        self.nodes = nodes

    def __call__(self, x):
        return self.values({"x": x})[self.nodes[-1].name]

    def values(self, feeds):
        """Every value by name. A node whose result is fed does not run."""
        values = dict(feeds)
        for node in self.nodes:
            if node.name not in values:
                values[node.name] = KERNELS[node.op](values[node.input], **node.weights)
        return values
