"""Repeat on an array of labels what a recorded op did to the order of a tensor's elements."""

import math
from typing import Any

import numpy as np

from msprobe_core.dump.records import Call, Dump, Leaf, Node, Plain, Tensor
from msprobe_core.numerics.dtypes import Array


def moved(dump: Dump, call: Call, op: str, given: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
    """An array for each of `shapes`, or none if the op cannot be repeated. An unknown op moves nothing."""
    try:
        arrays = _apply(dump, call, op, given, shapes)
    except (IndexError, TypeError, ValueError):  # arguments in a form that NumPy does not take, or that the dump lacks
        return []
    fits = len(arrays) == len(shapes) and all(array.size == math.prod(shape) for array, shape in zip(arrays, shapes))
    return [array.reshape(shape) for array, shape in zip(arrays, shapes)] if fits else []


def _apply(dump: Dump, call: Call, op: str, given: list[Array], shapes: list[tuple[int, ...]]) -> list[Array]:
    first = given[0]
    numbers = [leaf.value for leaf in call.leaves if type(leaf.value) is int]
    if op == "getitem":
        return [np.asarray(first[_index(dump, call, (call.record.input_args or ())[1])])]
    if op == "transpose" and len(numbers) == 2 and call.op != "permute":
        return [np.moveaxis(first, *numbers) if call.op == "movedim" else first.swapaxes(*numbers)]
    if op == "transpose":
        return [first.transpose(numbers or None)]
    if op in ("stack", "cat"):
        return [(np.stack if op == "stack" else np.concatenate)(given, numbers[0] if numbers else 0)]
    if op == "unbind":
        return list(np.moveaxis(first, numbers[0] if numbers else 0, 0))
    if op == "split":
        axis = next((axis for axis, size in enumerate(shapes[0]) if size != first.shape[axis]), 0)
        return list(np.split(first, np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=int), axis))
    if op in ("roll", "flip", "indexselect"):
        return []
    return [first] * len(shapes)


def _index(dump: Dump, call: Call, node: Node) -> Any:
    """Token ids are concealed. They index the vocabulary, for which the array has one place."""
    if isinstance(node, tuple):
        return tuple(_index(dump, call, item) for item in node)
    if isinstance(node, Tensor):
        values = dump.values(Leaf(call, "", "", node))
        return np.zeros(node.shape, int) if values is None or node.numbers is not None else values
    if isinstance(node, Plain) and node.type == "slice":
        return slice(*node.value)
    if isinstance(node, Plain):
        return ... if node.type == "ellipsis" else node.value
    return None
