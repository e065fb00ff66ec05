"""Predict the error of a forward value: find the op that made it and its operands, and ask that op's family."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.predict.constants import LEAST_GAIN
from msprobe_core.compare.predict.families import family_of, matrix_product, mean_gain, moving
from msprobe_core.compare.predict.operation import Family, Operand, Operation, Prediction, crest, excess, rms
from msprobe_core.compare.predict.update_constants import ALIGNED_GAIN
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

_MOVES = Trait.REARRANGING | Trait.CAST
_OPERANDS = (*INPUTS, "parameters")
_LARGEST_ROW_SHARE = 0.25  # of the squared error
_MOMENTUM = 0.1  # the usual share of a batch in a running mean
_Nodes = Sequence[Node | None]
"""Those of a call's float operands."""


class Forecast(Struct, frozen=True, gc=False):
    """A prediction, with what it was made from."""

    prediction: Prediction
    family: Family | None = None
    operation: Operation | None = None
    is_sketched: bool = False
    """Whether the result and its main operand were measured from many rows, which scatters little."""

    def bias(self) -> float:
        """The common factor or offset that the operands' own give the result."""
        assert self.family is not None and self.operation is not None
        operands = [
            replace(operand, error=operand.bias, row_error=0.0, worst_row=0.0) for operand in self.operation.operands
        ]
        return self.family(replace(self.operation, operands=operands)).error or 0.0


GENERAL = Forecast(Prediction())


def forecast(graph: Graph, value: Observation) -> Forecast:
    """From the larger of the two tensors, so that a wrong one of zeros is not taken for a cancellation."""
    assert value.target is not None and value.golden is not None
    size = max(rms(value.target), rms(value.golden))
    if value.leaf.section == "buffers_after" and (given := _floats(value.call)):
        # A running mean of values that are centred on zero is what a cancellation left.
        return Forecast(Prediction(None, excess(_MOMENTUM * rms(given[0]), size)))
    if value.role != "passed":
        return _of_own_call(graph, value, size)
    found = _of_shorter_spelling(graph, value, size)
    if (
        found is GENERAL and value.scope is value.call
    ):  # a layer that the table knows, written as several ops in one run
        return Forecast(Prediction(None, magnification_of(graph.pairing.target, value.call, value.target, size)))
    return found


def _of_own_call(graph: Graph, value: Observation, size: float) -> Forecast:
    call, side = value.call, graph.pairing.target
    leaves = _floats(call)
    nodes = [graph.at.get(leaf) for leaf in leaves]
    found = _ask(side, call, value.leaf, size, nodes)
    is_one_op = side.op(call) == graph.pairing.golden.op(graph.pairing.partner[call])
    is_main = value.leaf.path == "output.0" or found.family is moving
    if not (is_one_op and is_main and are_measured(value, nodes)):
        return Forecast(Prediction(None, found.prediction.magnification))
    are_sketched = _has_rows(value) and _has_rows(nodes[-2 if side.op(call) == "addmm" else 0])
    return replace(found, is_sketched=are_sketched and not _has_few_directions(value, found))


def _has_few_directions(value: Observation, found: Forecast) -> bool:
    """Whether a weight magnifies few directions and one row holds much of the error, which then scatters widely.

    That is so in a language model's logits, at the first token.
    """
    operation = found.operation
    if found.family is not matrix_product or operation is None or len(operation.operands) < 2:
        return False
    if mean_gain(operation) >= LEAST_GAIN:
        return False
    rows, count = value.difference.rows, math.prod(value.leaf.tensor.shape[:-1])
    return rows is not None and rows.gross**2 > _LARGEST_ROW_SHARE * count * value.error**2


def _of_shorter_spelling(graph: Graph, value: Observation, size: float) -> Forecast:
    """Two implementations of a function magnify error alike. If one is a single op, its family tells how much."""
    for which, leaf in enumerate((value.target, value.golden)):
        assert leaf is not None
        tip = next((node for node in value.upstream if _holds(node, leaf, which == 0)), None)
        source = _before_moves(graph, tip)
        if isinstance(source, Observation) and source.target is not None and are_measured(value, [source]):
            operand, is_in_place = operand_of(source.target, source, ""), source is tip
            operation = Operation("", [operand if is_in_place else _steadied(operand, source)], result_of(leaf, size))
            return Forecast(replace(moving(operation), is_elementwise=is_in_place), moving, operation)
        if isinstance(source, Unpaired) and source.call.kind == "api" and source.leaf.path == "output.0":
            given = [_node_read_by(graph, source, operand) for operand in _floats(source.call)]
            found = _ask(graph.pairing.sides[which], source.call, leaf, size, given)
            measured = [_before_moves(graph, node) for node in given]
            if found.prediction.error is not None and are_measured(value, measured):
                return found
    return GENERAL


def _node_read_by(graph: Graph, reader: Unpaired, operand: Leaf) -> Node | None:
    """A value may be paired once more after this call, and that node has no error yet."""
    earlier = (node for node in reader.upstream if _holds(node, operand, reader.in_target))
    return next(earlier, None) or graph.values[not reader.in_target].get(value_of(operand))


def _holds(node: Node, leaf: Leaf, in_target: bool) -> bool:
    """Whether the node is that of a run's tensor."""
    if isinstance(node, Unpaired):
        return node.in_target == in_target and value_of(node.leaf) == value_of(leaf)
    own = (node.target if in_target else node.golden) if isinstance(node, Observation) else None
    return own is not None and value_of(own) == value_of(leaf)


def _before_moves(graph: Graph, node: Node | None) -> Node | None:
    while isinstance(node, Unpaired) and len(node.upstream) == 1:
        if not graph.pairing.sides[not node.in_target].traits(node.call) & _MOVES:
            break
        node = node.upstream[0]
    return node


def are_measured(value: Observation, operands: _Nodes) -> bool:
    """Whether the operands' errors are known well, and no other error, such as that of an index, reaches the value."""
    is_explained = value.role == "passed"
    for node in operands:
        if not (isinstance(node, Observation) and _is_measured(node)):
            return False
        is_explained = is_explained or value.inherited <= node.carried
    return is_explained and bool(operands) and _is_measured(value)


def _is_measured(value: Observation) -> bool:
    difference = value.difference
    return not (value.is_hidden or difference.relation) and difference.method != "statistics"


def _has_rows(value: Node | None) -> bool:
    if not isinstance(value, Observation):
        return False
    return value.difference.method == "tensors" or bool(value.difference.rows and value.difference.rows.are_many)


def magnification_of(side: Side, call: Call, result: Leaf, size: float) -> float:
    """That of a call in one run alone. `size` is the root mean square of its result."""
    return _ask(side, call, result, size).prediction.magnification


def _ask(side: Side, call: Call, result: Leaf, size: float, nodes: _Nodes = ()) -> Forecast:
    op = side.op(call)
    family = side.vocabulary.family(op) or family_of(op, side.traits(call))
    if family is None or not size:
        return GENERAL
    operation = operation_of(side, call, result, size, nodes)
    if not operation.operands:
        return GENERAL
    prediction = family(operation)
    if prediction.error is not None and not prediction.is_elementwise and nodes:
        operation = replace(operation, operands=list(map(_steadied, operation.operands, nodes)))
        prediction = family(operation)
    return Forecast(prediction, family, operation)


def _steadied(operand: Operand, node: Node | None) -> Operand:
    """A fingerprint can show half of an error by chance. The rows before it then tell more."""
    if _has_rows(node):
        return operand
    return replace(operand, error=max(operand.error, min(operand.row_error, 2 * operand.error)))


def operation_of(side: Side, call: Call, result: Leaf, size: float, nodes: _Nodes = ()) -> Operation:
    leaves = _floats(call)
    names = ("input" if leaf is call.leaves[0] else side.vocabulary.label(leaf) for leaf in leaves)
    operands = list(map(operand_of, leaves, nodes or [None] * len(leaves), names))
    return Operation(side.op(call), operands, result_of(result, size))


def operand_of(leaf: Leaf, node: Node | None, name: str) -> Operand:
    shape, size, mean = leaf.tensor.shape, rms(leaf), leaf.mean
    if node is None:
        return Operand(shape, size, mean, name=name)
    is_drift = isinstance(node, Observation) and node.role == "state" and len(shape) > 1
    error = node.carried * ALIGNED_GAIN if is_drift else node.carried
    return Operand(shape, size, mean, error, node.row_error, node.row_peak, node.bias, name, crest(leaf, size))


def result_of(leaf: Leaf, size: float) -> Operand:
    return Operand(leaf.tensor.shape, size, crest=crest(leaf, size))


def _floats(call: Call) -> list[Leaf]:
    return [leaf for leaf in call.leaves if leaf.section in _OPERANDS and leaf.is_float and 0 not in leaf.tensor.shape]
