"""Faults of one node or one weight of a file. Each returns False where it does not apply."""

import ast
import re

import numpy as np
from onnx import helper, numpy_helper

WEIGHTED = ("MatMul", "Gemm", "Conv", "LayerNormalization")


def modules_of(node):
    """Those that may be blamed for the node. A convolution with a folded norm stands for both layers."""
    notes = {entry.key: entry.value for entry in node.metadata_props}
    if scopes := notes.get("pkg.torch.onnx.name_scopes"):
        path = ast.literal_eval(scopes)[-2]
    elif node.name.startswith("/"):
        path = re.sub(r"\b(\w+)/(\1\.\d)", r"\2", node.name.rpartition("/")[0][1:]).replace("/", ".")
    else:
        return []
    return [path, path.replace(".normalization", ".convolution")]


def _constant(graph, node, applies):
    """The node's first stored operand to which the test applies, as its place and its values."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {other.output[0]: other.attribute[0].t for other in graph.node if other.op_type == "Constant"}
    for place, name in enumerate(node.input):
        if name in stored and (array := numpy_helper.to_array(stored[name])).dtype.kind == "f" and applies(array):
            return place, array
    return None


def _changing(kinds, applies, change):
    def fault(graph, node):
        found = _constant(graph, node, applies) if node.op_type in kinds else None
        if found is None:
            return False
        place, array = found
        name = node.input[place]
        own = [tensor for tensor in graph.initializer if tensor.name == name]
        if not own or sum(name in other.input for other in graph.node) > 1:
            name = node.input[place] = "planted"
            own = [graph.initializer.add()]
        own[0].CopyFrom(numpy_helper.from_array(np.asarray(change(array.copy()), array.dtype, order="C"), name))
        return True

    return fault


def _setting(kinds, name, value):
    def fault(graph, node):
        if node.op_type not in kinds:
            return False
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])
        return True

    return fault


def _replacing(**kinds):
    def fault(graph, node):
        if node.op_type not in kinds:
            return False
        node.op_type = kinds[node.op_type]
        del node.attribute[:]
        return True

    return fault


def _zeroed_row(array):
    array[len(array) // 2] = 0
    return array


def _is_matrix(array):
    return array.ndim > 1


FAULTS = {
    "a transposed weight": _changing(
        WEIGHTED, lambda a: a.ndim > 1 and a.shape[-1] == a.shape[-2] > 1, lambda a: a.swapaxes(-1, -2)
    ),
    "a zeroed row": _changing(WEIGHTED, _is_matrix, _zeroed_row),
    "a weight 2% too large": _changing((*WEIGHTED, "Gather", "Mul"), lambda a: a.size > 9, lambda a: 1.02 * a),
    "a lost bias": _changing(("Add", "Gemm", "Conv"), lambda a: a.ndim == 1 and a.size > 1, np.zeros_like),
    "a constant 10% too large": _changing(
        ("Mul", "Div", "Add"), lambda a: a.size == 1 and 0.01 < abs(a) < 100, lambda a: 1.1 * a
    ),
    "a written epsilon of 1e-3": _changing(("Add",), lambda a: a.size == 1 and 0 < a < 1e-4, lambda a: a + 1e-3),
    "an epsilon of 1e-3": _setting(("LayerNormalization",), "epsilon", 1e-3),
    "a softmax over another axis": _setting(("Softmax",), "axis", 2),
    "GELU by tanh": _setting(("Gelu",), "approximate", "tanh"),
    "another activation": _replacing(Gelu="Relu", Erf="Tanh", Tanh="Softsign", Relu="LeakyRelu", Sigmoid="HardSigmoid"),
    "a subtraction for an addition": _replacing(Add="Sub"),
}
