"""Quantised nodes as layers that take and give floats, with the weights that their codes stand for."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from msprobe_core.numerics.dtypes import Array
from msprobe_core.record.building.quantised import Quantiser, Steps
from msprobe_onnx.graph import FileGraph, attributes

_PLACES = {  # of the weight's scale, its zero point and the bias among the inputs
    "MatMulInteger": (None, 3, None),
    "ConvInteger": (None, 3, None),
    "DynamicQuantizeMatMul": (2, 3, 4),
    "MatMulIntegerToFloat": (3, 5, 6),
    "MatMulNBits": (2, 3, 5),
}


class IntegerLayer(NamedTuple):
    kind: str
    nodes: list[NodeProto]
    """The one that gives its result comes last."""
    input: str
    codes: str
    bias: str
    weight: Callable[[], Array]
    quantiser: Quantiser


def integer_layer(graph: FileGraph, node: NodeProto, array: Callable[[str], Any]) -> IntegerLayer | None:
    """None unless the node multiplies by stored codes, or looks them up."""

    def floats(codes: str, scale: str, zero_point: str = "") -> Array:
        return (array(codes).astype(np.float32) - (array(zero_point) if zero_point else 0)) * array(scale)

    def dequantiser(name: str) -> NodeProto | None:
        return next((reader for reader in graph.readers[name] if reader.op_type == "DequantizeLinear"), None)

    if node.op_type == "Gather" and node.input[0] in graph.stored:
        if (last := dequantiser(node.output[0])) is None or array(last.input[1]).size > 1:
            return None
        (table, ids), grid = node.input, last.input[1:]
        return IntegerLayer("Embedding", [node, last], ids, table, "", lambda: floats(table, *grid), Quantiser(8))
    if node.op_type not in _PLACES or node.input[1] not in graph.stored:
        return None
    given, codes, nodes = node.input[0], node.input[1], [node]
    scale, zero_point, bias = ([*node.input, *[""] * 6][place] if place else "" for place in _PLACES[node.op_type])
    if node.op_type == "MatMulNBits":
        settings = attributes(node)
        quantiser = Quantiser(settings["bits"], Steps.dynamic(8) if settings.get("accuracy_level") == 4 else None)
        weight = partial(_unpacked, settings, array, codes, scale, zero_point)
        return IntegerLayer("Linear", nodes, given, codes, bias, weight, quantiser)
    quantiser = Quantiser(8, Steps.dynamic(8))
    if rounding := graph.maker(node, "DynamicQuantizeLinear"):
        given, nodes = rounding.input[0], [node, rounding, node]
    elif rounding := dequantiser(given):  # it takes the codes that were looked up in a table
        given, quantiser = rounding.output[0], Quantiser(8)
    if not scale:  # the integer result is converted, and multiplied by the product of the two scales
        cast = graph.only_reader(node, "Cast")
        last = graph.only_reader(cast, "Mul")
        if not (rounding and cast and last and (scales := graph.maker(last, "Mul"))):
            return None
        scale = next(name for name in scales.input if name not in (*rounding.input, *rounding.output))
        nodes += [cast, scales, last]
    if node.op_type == "ConvInteger":
        return IntegerLayer("Conv", nodes, given, codes, bias, lambda: floats(codes, scale, zero_point), quantiser)
    return IntegerLayer("Linear", nodes, given, codes, bias, lambda: floats(codes, scale, zero_point).T, quantiser)


def static_steps(node: NodeProto, array: Callable[[str], Any]) -> Steps | None:
    """Those of a QuantizeLinear with one scale."""
    scale, codes = array(node.input[1]), array(node.output[0])
    if scale.size > 1 or not np.isfinite(scale) or codes.dtype.kind not in "iu":
        return None
    zero_point = array(node.input[2]).item() if node.input[2:] and node.input[2] else 0
    return Steps.of_integers(scale.item(), zero_point, np.iinfo(codes.dtype).min, np.iinfo(codes.dtype).max)


def _unpacked(settings: dict[str, Any], array: Callable[[str], Any], codes: str, scale: str, zero_point: str) -> Array:
    """MatMulNBits has a row for each output, in blocks with their own scales, and the first code in the low bits."""
    bits, rows = settings["bits"], settings["N"]

    def split(packed: Array) -> Array:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return (packed.reshape(rows, -1, 1) >> shifts & 2**bits - 1).reshape(rows, -1).astype(np.float32)

    scales = array(scale).reshape(rows, -1, 1)
    zeros: Any = 2 ** (bits - 1)
    if zero_point:
        zeros = array(zero_point)
        zeros = split(zeros) if zeros.dtype == np.uint8 else zeros.reshape(rows, -1)
        zeros = zeros[:, : scales.shape[1], None]
    blocks = split(array(codes)).reshape(rows, -1, settings["block_size"])
    return ((blocks - zeros) * scales).reshape(rows, -1)[:, : settings["K"]]
