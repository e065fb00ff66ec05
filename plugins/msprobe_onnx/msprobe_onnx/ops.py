"""The nodes of one run as the ops that PyTorch would have run, with their weights in PyTorch's layout."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.building.quantised import Quantiser
from msprobe_onnx.execution import Values, is_numeric
from msprobe_onnx.graph import FileGraph, attributes, reads
from msprobe_onnx.quantised import integer_layer, static_steps

_PREPARING = (
    "Constant",
    "Identity",
    "Cast",
    "CastLike",
    "Transpose",
    "Reshape",
    "Unsqueeze",
    "DequantizeLinear",
    "QuantizeLinear",
)
_FEW = 8  # numbers in a shape or a list of axes
_CLAMPED = 2e-7  # converters give this much to a constant that is too small for float16, so its value tells nothing
_PARAMETER_NAME = re.compile(r"(\w+\.)*[a-z_]*(weight|bias)\w*|(\w+\.)+[a-zA-Z]\w*")
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}  # where ONNX has each of PyTorch's
_WITH_WEIGHT_AND_BIAS = (
    "Gemm MatMul Conv FusedConv ConvTranspose PRelu Attention LayerNormalization SimplifiedLayerNormalization"
    " RMSNormalization InstanceNormalization GroupNormalization"
)
_ROLES = {
    **dict.fromkeys(_WITH_WEIGHT_AND_BIAS.split(), ("weight", "bias")),
    **dict.fromkeys(_GATES, ("weight_ih", "weight_hh", "bias")),
    "BatchNormalization": ("weight", "bias", "running_mean", "running_var"),
}
_BITS = {TensorProto.INT8: 8, TensorProto.UINT8: 8, TensorProto.INT4: 4, TensorProto.UINT4: 4}
_WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool")
_SECOND_OPERANDS = {"Add": "other", "Sub": "other", "Mul": "other", "Div": "other", "Pow": "exponent", "Where": "other"}


@dataclass(frozen=True)
class StoredWeight:
    name: str
    """In the file."""
    read: Callable[[], Array]


Operand = str | float | StoredWeight
"""Text is the name of a value."""


@dataclass(eq=False)
class GraphOp:
    kind: str
    nodes: list[NodeProto]
    """The one that it is named after comes first."""
    operands: dict[str, Operand]
    """By PyTorch's names for them."""
    outputs: list[str]
    weights: dict[str, StoredWeight] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    quantiser: Quantiser = field(default_factory=Quantiser)

    @property
    def inputs(self) -> list[str]:
        return [operand for operand in self.operands.values() if isinstance(operand, str)]

    def extend(self, node: NodeProto) -> None:
        self.nodes.append(node)
        self.outputs = [*node.output]


class OpFinder:
    def __init__(self, graph: FileGraph, values: Values) -> None:
        self.graph, self._values = graph, values
        self.fixed = {name: name for name in graph.stored if name not in values}
        """Weights, constants and sizes, each with the name of the stored tensor that it is prepared from."""
        for node in graph.nodes:
            if self._is_fixed(node):
                source = self.fixed.get(node.input[0]) if node.input and node.op_type in _PREPARING else None
                self.fixed.update({name: source or name for name in node.output})

    def array(self, name: str) -> Any:
        return self._values[name] if name in self._values else self.graph.read(name)

    def ops(self) -> list[GraphOp]:
        """In the order of their ends."""
        nodes = [node for node in self.graph.nodes if node.output[0] not in self.fixed]
        finders = self._written_norm, self._integer_layer, self._layer, self._softmax
        ops = [self._take_rounding(op) for node in nodes for find in finders if (op := find(node))]
        taken = {id(node) for op in ops for node in op.nodes}
        for node in nodes:
            if id(node) not in taken:
                ops.append(self._take_rounding(self._op(node)))
                taken.update(map(id, ops[-1].nodes))
        roundings = (op for op in ops if op.kind == "QuantizeLinear" and op.inputs[0] not in self.graph.makers)
        rounded_inputs = {op.outputs[0]: op for op in roundings}
        for op in ops:  # a layer that reads a rounded input of the model is taken to round it itself
            if op.quantiser.bits and op.inputs and (rounding := rounded_inputs.get(op.inputs[0])):
                op.operands, op.quantiser = rounding.operands, op.quantiser._replace(input=rounding.quantiser.output)
        places = {name: place for place, node in enumerate(nodes) for name in node.output}
        return sorted(ops, key=lambda op: places[op.nodes[0].output[0] if op.kind == "Embedding" else op.outputs[0]])

    def _is_fixed(self, node: NodeProto) -> bool:
        if node.op_type in ("Shape", "Size"):
            return True
        if not all(name in self.fixed for name in reads(node)):
            return False
        result = self._values.get(node.output[0])
        return node.op_type in _PREPARING or (node.op_type != "Range" and _are_few(result))

    def _op(self, node: NodeProto) -> GraphOp:
        op = GraphOp(node.op_type, [node], {}, list(filter(None, node.output)), settings=attributes(node))
        roles, operands = dict(zip(node.input[1:], _ROLES.get(node.op_type, ()))), list[Operand]()
        for place, name in enumerate(reads(node)):
            if name not in self.fixed:
                operands.append(name)
            elif name in roles:
                op.weights[roles[name]] = self._weight(name)
            elif self._is_parameter(name) and node.op_type != "QuantizeLinear":
                operands.append(op.weights.setdefault(self.fixed[name].rpartition(".")[2], self._weight(name)))
            elif not _are_few(array := self.array(name)) or (
                array.dtype == np.float16 and 0 < abs(array).max() < _CLAMPED
            ):
                operands.append(name)
            elif array.size == 1 and node.op_type in _SECOND_OPERANDS:
                operands.append(float(str(array.flat[0])) if array.dtype.kind == "f" else array.item())
            else:
                op.settings[f"operand_{place}"] = array
        if node.op_type in ("Add", "Mul"):
            operands.sort(key=lambda operand: isinstance(operand, int | float))
        labels = ["input", _SECOND_OPERANDS.get(node.op_type, "input.1")]
        op.operands = {labels[place] if place < 2 else f"input.{place}": own for place, own in enumerate(operands)}
        codes = self.graph.stored.get(op.weights["weight"].name) if "weight" in op.weights else None
        if codes and len(codes.dims) > 1 and codes.data_type in _BITS:
            op.quantiser = Quantiser(_BITS[codes.data_type])
        if node.op_type in _GATES:
            op.weights = dict(_by_direction(op.weights, _GATES[node.op_type]))
        if node.op_type in _WINDOWED:
            op.kind += f"{self.array(node.output[0]).ndim - 2}d"
        return op

    def _is_parameter(self, name: str) -> bool:
        stored = self.graph.stored.get(self.fixed[name])
        is_float = stored is not None and stored.data_type in (stored.FLOAT, stored.FLOAT16, stored.DOUBLE)
        return is_float and bool(_PARAMETER_NAME.fullmatch(self.fixed[name]))

    def _weight(self, name: str, shaped: Callable[[Array], Array] = np.asarray) -> StoredWeight:
        return StoredWeight(self.fixed[name], lambda: shaped(self.array(name)))

    def _shape(self, name: str) -> tuple[int, ...]:
        return np.shape(self._values[name]) if name in self._values else tuple(self.graph.stored[name].dims)

    def _layer(self, node: NodeProto) -> GraphOp | None:
        """A lookup in a table, or a product with a matrix and the bias that follows it."""
        if node.op_type == "Gather" and node.input[0] in self.fixed and len(self._shape(node.input[0])) == 2:
            if self.array(node.output[0]).dtype.kind != "f" or attributes(node).get("axis", 0):
                return None
            table = {"weight": self._weight(node.input[0])}
            return GraphOp("Embedding", [node], {"input": node.input[1]}, [*node.output], table)
        if node.op_type not in ("MatMul", "Gemm") or node.input[1] not in self.fixed:
            return None
        op, matrix = self._op(node), node.input[1]
        # Exporters fold the transposition of a linear layer's weight, and give the result a name of their own.
        is_as_stored = matrix in self.graph.stored and self._is_parameter(matrix)
        if len(self._shape(matrix)) == 2 and (op.settings.get("transB") or not is_as_stored):
            op.kind = "Linear"
            op.weights["weight"] = self._weight(matrix, np.asarray if op.settings.get("transB") else np.transpose)
        return self._completed(op)

    def _integer_layer(self, node: NodeProto) -> GraphOp | None:
        layer = integer_layer(self.graph, node, self.array)
        if layer is None:
            return None
        weights = {"weight": StoredWeight(layer.codes, layer.weight)}
        if layer.bias:
            weights["bias"] = self._weight(layer.bias)
        op = GraphOp(layer.kind, layer.nodes, {"input": layer.input}, [*layer.nodes[-1].output], weights)
        op.quantiser = layer.quantiser
        if op.kind == "Conv":
            op.kind, op.settings = f"Conv{len(self._shape(layer.codes)) - 2}d", attributes(node)
        return op if op.kind == "Embedding" else self._completed(op)

    def _completed(self, op: GraphOp) -> GraphOp:
        """With its bias, and the reshapes around a product that takes only matrices."""
        self._take_vector(self._take_rounding(op), "Add", "bias")
        before = self.graph.makers.get(op.inputs[0]) if op.kind == "Linear" and op.inputs else None
        after = self.graph.only_reader(self.graph.makers[op.outputs[0]], "Reshape")
        is_flattened = before and before.op_type == "Reshape" and len(self.graph.readers[before.output[0]]) == 1
        if before and after and is_flattened and self._shape(before.input[0])[:-1] == self._shape(after.output[0])[:-1]:
            op.operands["input"] = before.input[0]
            op.nodes.append(before)
            op.extend(after)
            self._take_vector(op, "Add", "bias")
        return op

    def _take_vector(self, op: GraphOp, kind: str, role: str) -> None:
        """Extend the op by the node after it, if that adds or multiplies by one stored number for each feature."""
        shape = self._shape(op.outputs[0])
        wanted = (1, shape[1], *[1] * len(shape[2:])) if op.kind.startswith("Conv") else shape[-1:]
        if role not in op.weights and (node := self.graph.only_reader(self.graph.makers[op.outputs[0]], kind)):
            for name in node.input:
                if name in self.fixed and self._shape(name) == wanted:
                    op.weights[role] = self._weight(name, np.ravel)
                    op.extend(node)

    def _take_rounding(self, op: GraphOp) -> GraphOp:
        """Extend the op by the pair of nodes that rounds its result to static steps. The pair may be the op."""
        last = self.graph.makers[op.outputs[0]]
        rounding = last if last.op_type == "QuantizeLinear" else self.graph.only_reader(last, "QuantizeLinear")
        back = self.graph.only_reader(rounding, "DequantizeLinear")
        steps = static_steps(rounding, self.array) if rounding and back and len(op.outputs) == 1 else None
        if not (rounding and back and steps):
            return op
        if steps.low == 0 and self.array(rounding.input[0]).min() < 0:  # the quantiser has left a ReLU to these steps
            if rounding is not last:
                return op
            op.kind, op.settings, op.weights = "Relu", {}, {}
        op.extend(rounding)
        op.extend(back)
        op.quantiser = op.quantiser._replace(output=steps)
        return op

    def _softmax(self, node: NodeProto) -> GraphOp | None:
        """An exported attention puts zeros in place of NaN in the rows that are wholly masked."""
        readers = self.graph.readers[node.output[0]] if node.op_type == "Softmax" else []
        if [reader.op_type for reader in readers] != ["IsNaN", "Where"]:
            return None
        op = self._op(node)
        op.extend(readers[0])
        op.extend(readers[1])
        return op if self.graph.only_reader(readers[0], "Where") is readers[1] else None

    def _written_norm(self, root: NodeProto) -> GraphOp | None:
        """A LayerNorm or an RMSNorm that is spelt out, found from its square root."""
        graph, maker = self.graph, self.graph.maker
        add = maker(root, "Add") if root.op_type == "Sqrt" else None
        variance = maker(add, "ReduceMean")
        square = maker(variance, "Pow")
        division = graph.only_reader(root, "Div", "Reciprocal")
        if not (add and variance and square and division):
            return None
        scaled = division if square.input[0] in division.input else graph.only_reader(division, "Mul")
        eps, exponent = self._op(add).operands.get("other"), self._op(square).operands.get("exponent")
        is_by_row = self._shape(root.output[0]) == (*self._shape(square.input[0])[:-1], 1)
        if not (scaled and square.input[0] in scaled.input and eps is not None and exponent == 2 and is_by_row):
            return None
        nodes = [add, scaled, root, variance, square, division]
        op = GraphOp("RMSNorm", nodes, {"input": square.input[0]}, [*scaled.output], settings={"eps": eps})
        if not isinstance(eps, float):
            op.settings.clear()
        centred = maker(square, "Sub")
        if centred and (mean := maker(centred, "ReduceMean")) and mean.input[0] == centred.input[0]:
            op.kind, op.operands, op.nodes = "LayerNorm", {"input": mean.input[0]}, [*nodes, centred, mean]
        inside = {id(node) for node in op.nodes}
        hidden = (node.output[0] for node in op.nodes if node is not scaled)
        if any(id(reader) not in inside for name in hidden for reader in graph.readers[name]):
            return None
        self._take_vector(op, "Mul", "weight")
        self._take_vector(op, "Add", "bias")
        return op


def _by_direction(weights: dict[str, StoredWeight], gates: list[int]) -> Iterator[tuple[str, StoredWeight]]:
    """A recurrent node stacks its two directions, and its two biases."""
    for role, weight in weights.items():
        for stacked, suffix in zip(weight.read(), ("_l0", "_l0_reverse")):
            roles = ("bias_ih", "bias_hh") if role == "bias" else (role,)
            for own, array in zip(roles, np.split(stacked, len(roles))):
                ordered = array.reshape(len(gates), -1)[gates].reshape(array.shape)
                yield own + suffix, StoredWeight(f"{weight.name}_{own}{suffix}", ordered.copy)


def _are_few(value: Any) -> bool:
    return is_numeric(value) and value.ndim <= 1 and value.size <= _FEW
