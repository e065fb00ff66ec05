"""A tiny framework on NumPy: tensors, four ops, modules and reverse-mode gradients. It knows nothing of msprobe."""

import itertools

import numpy as np

ticks = itertools.count()

# For each op: its function, and its inputs' gradients from its output's gradient and its inputs.
OPS = {
    "add": (np.add, lambda grad, a, b: (grad, grad)),
    "mul": (np.multiply, lambda grad, a, b: (grad * b, grad * a)),
    "matmul": (np.matmul, lambda grad, a, b: (grad @ b.T, a.T @ grad)),
    "sum": (np.sum, lambda grad, a: (np.full_like(a, grad),)),
}


def apply(op, *inputs):
    """Every op goes through here."""
    function, derivative = OPS[op]
    arrays = [getattr(value, "array", value) for value in inputs]
    output = Tensor(function(*arrays))
    sources = [getattr(value, "node", None) for value in inputs]
    if any(sources):
        output.node = Node(sources, lambda grad: derivative(grad, *arrays))
    return output


class Node:
    """One op in the graph, or a parameter if it has no `derivative`. Hooks see the gradients that pass through it."""

    def __init__(self, sources=(), derivative=None):
        self.next_functions = [(source, 0) for source in sources]
        self.derivative = derivative
        self.tick = next(ticks)
        self.prehooks, self.hooks = [], []
        self.register_prehook, self.register_hook = self.prehooks.append, self.hooks.append


class Tensor:
    def __init__(self, array):
        self.array = np.asarray(array)
        self.node = None

    def __add__(self, other):
        return apply("add", self, other)

    def __mul__(self, other):
        return apply("mul", self, other)

    def __matmul__(self, other):
        return apply("matmul", self, other)

    def sum(self):
        return apply("sum", self)


class Parameter(Tensor):
    def __init__(self, array):
        super().__init__(array)
        self.node = Node()


class Module:
    def __call__(self, *args, **kwargs):
        return self.forward(*args, **kwargs)


def gradients(loss, parameters):
    pending, found = {loss.node: np.ones_like(loss.array)}, {}
    while pending:
        node = max(pending, key=lambda node: node.tick)  # the newest has received all of its gradient
        found[node] = arriving = Tensor(pending.pop(node))
        for hook in node.prehooks:
            hook([arriving])
        leaving = [Tensor(grad) for grad in node.derivative(arriving.array)] if node.derivative else []
        for hook in node.hooks:
            hook(leaving, [arriving])
        for (source, _), grad in zip(node.next_functions, leaving):
            if source is not None:
                pending[source] = pending.get(source, 0) + grad.array
    return [found[parameter.node] for parameter in parameters]
