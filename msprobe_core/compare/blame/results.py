"""The results of a run, and the check that they are within what rounding explains: this is what earns `close`."""

import math
from collections import defaultdict
from typing import Literal

from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired
from msprobe_core.compare.pair.run import INPUTS, is_collective, value_of
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.predict.precision import Precision
from msprobe_core.compare.predict.rounding import jump_bound, result_bound
from msprobe_core.compare.verdict import Result
from msprobe_core.dump.records import Call, Leaf
from msprobe_core.ops.traits import Trait

Kind = Literal["outputs", "loss", "gradients", "state"]

_SUBJECTS = {"outputs": "the outputs differ", "loss": "the loss differs"}


def find_results(graph: Graph) -> dict[Observation, Kind]:
    """What the program returns, differentiates or keeps. Anything else that nothing uses is only logged."""
    feeding = _feeding(graph)
    is_whole = all(side.is_whole for side in graph.pairing.sides)
    results: dict[Observation, Kind] = dict.fromkeys(graph.ends, "outputs")
    for leaf, value in graph.at.items():
        kind = _kind_at(graph, leaf, value, feeding, is_whole)
        if kind == "state":
            results.setdefault(value, kind)
        elif kind is not None:
            results[value] = kind
    has_only_ops = not graph.pairing.target.dump.holds("modules")
    for value in graph.observations:
        if value.role == "recomputed":
            results[value] = "state"
        elif (value in graph.weight_gradients or (value.of_weight and has_only_ops)) and _stored_alike(graph, value):
            results[value] = "gradients"
        elif results.get(value) == "outputs" and value.leaf.size == 1 and value.leaf.is_float:
            results[value] = "loss"
    return results


def _kind_at(graph: Graph, leaf: Leaf, value: Observation, feeding: set[Node], is_whole: bool) -> Kind | None:
    """What one of the places at which a value is recorded makes it. None if it is no result there."""
    call = leaf.call
    if call.kind == "debug":
        return "state"
    if value.phase == "backward":
        return "gradients" if leaf.section == "output" and _is_final_gradient(graph, value, call, is_whole) else None
    if leaf.section == "buffers_after" or _is_refused(leaf):
        return "state"
    if leaf.section != "output" or (call.region and graph.pairing.has_updates):
        return None
    if _is_returned(graph, call, value, feeding) or _is_outcome(graph, call, value, feeding):
        return "outputs"
    if not is_whole or (value not in feeding and (is_collective(call) or _updates_kept_tensor(graph, value))):
        return "state"
    return None


def borrowed_gradients(graph: Graph) -> set[Observation]:
    """The gradients of weights whose modules are never called. No record of a module's gradients is paired for them."""
    borrowed = graph.pairing.target.borrowed
    values = graph.observations if borrowed else []
    return {value for value in values if value.subject is not None and value_of(value.subject) in borrowed}


def _is_refused(leaf: Leaf) -> bool:
    """Whether it was given to the innermost call that raised. The run ended there, so nothing can undo its error."""
    call = leaf.call
    return call.raised and leaf.section in INPUTS and not any(child.raised for child in call.children)


def _is_returned(graph: Graph, call: Call, value: Observation, feeding: set[Node]) -> bool:
    """Whether it is the model's output, or that of an outermost module which nothing goes on with."""
    if call not in graph.pairing.target.last_calls:
        return False
    outermost = [call, *call.ancestors()][-1]
    return not outermost.module or value not in feeding


def _feeding(graph: Graph) -> set[Node]:
    """The forward values from which a recorded call computes a later one that is compared."""
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        if (isinstance(node, Observation) and node.phase != "backward") or (type(node) is Unpaired and node in feeding):
            feeding.update(node.upstream)
    side = graph.pairing.target
    inside = (leaf for call in side.calls if call.kind == "module" for leaf in call.tensors(*INPUTS))
    return feeding | {graph.at[leaf] for leaf in inside if leaf in graph.at}


def _is_outcome(graph: Graph, call: Call, value: Observation, feeding: set[Node]) -> bool:
    """Whether it is made outside the model, as the loss, or in a step without gradients as what the step ends in."""
    if call.parent is not None or call.kind != "api" or call.region or value in feeding:
        return False
    return bool(value.call.backward) or not graph.pairing.target.has_backward


def _updates_kept_tensor(graph: Graph, value: Observation) -> bool:
    """Whether it is the new value of a tensor from before the step, such as a running mean or a cache."""
    side, chain = graph.pairing.target, [value]
    if Trait.NORMALISING in side.traits(value.call) and value.leaf.path != "output.0":
        return False  # what a norm saves for its gradient; MindSpore's BatchNorm leaves some of it unwritten
    for link in chain:
        is_older = link.role != "output" and link.target and value_of(link.target) not in side.producers
        if is_older and link is not value and (link.call.kind == "api" or link.role != "passed"):
            return True
        earlier = (up for up in link.upstream if isinstance(up, Observation) and link.role == "output")
        chain += [up for up in earlier if _keeps_shape(up, value) and up not in chain and len(chain) < 16]
    return False


def _keeps_shape(older: Observation, newer: Observation) -> bool:
    """In both runs: `cat` of one weight keeps its shape, but the other run may fuse three weights there."""
    if older.golden is not None and newer.golden is not None and older.golden.shape != newer.golden.shape:
        return False
    return older.leaf.shape == newer.leaf.shape


def _is_final_gradient(graph: Graph, value: Observation, record: Call, is_whole: bool) -> bool:
    """That of the model's input, or a weight's where no `parameters_grad` record has it."""
    side, subject = graph.pairing.target, value.subject
    if not is_whole:
        return True
    if subject is None:
        is_layer = side.traits(value.call) & (Trait.PRODUCTS | Trait.NORMALISING)
        return not side.dump.holds("modules") and bool(is_layer)
    is_given = (record.forward or record).parent is None and value_of(subject) not in side.producers
    return is_given and not value.of_weight and value.golden is not None


def _stored_alike(graph: Graph, gradient: Observation) -> bool:
    """The gradient of a weight that one run keeps transposed is transposed too."""
    weight = graph.at.get(graph.weight_gradients.get(gradient) or gradient.subject or gradient.leaf)
    return weight is None or weight.role == "state" or not weight.is_suspect


def check_results(
    graph: Graph, results: dict[Observation, Kind], precision: Precision, exact: bool, is_measured: bool
) -> tuple[dict[str, Result], list[str]]:
    """The error and the bound of each kind of result, and a sentence for each that is beyond its bound."""
    bounds: dict[Kind, dict[Observation, float]] = defaultdict(dict)
    for value, kind in results.items():
        if value.call in graph.update_ops:
            continue  # the weights that they leave are judged instead
        if not value.is_hidden or value.difference.relation == "layout":
            bounds[kind][value] = 0.0 if exact else _bound(value, kind, precision, is_measured)
    has_ties = any(getattr(node, "is_tie", False) or getattr(node, "rerouted", 0) for node in graph.nodes)
    summary: dict[str, Result] = {}
    beyond = []
    for kind, members in bounds.items():
        worst = max(members, key=lambda value: value.error - members[value])
        checks = [(_SUBJECTS.get(kind, f"{worst.leaf.row} differs"), Result(worst.error, members[worst]))]
        if kind == "gradients":
            summary[kind], stretch = _together(members, graph.loss_scale, _rounding_of_zero(graph))
            # A tie sends a token to another expert, whose own gradient then changes by that token's whole share.
            checks = [("the gradients differ", summary[kind])] if has_ties and not exact else checks
            checks.append(("the norm of all gradients differs", Result(stretch, c.LARGEST_STRETCH)))
        elif kind != "state":
            summary[kind] = Result(max(value.error for value in members), max(members.values()))
        elif worst.call.region:
            continue
        beyond += [
            f"{what} by {result.error:.1e}, where rounding explains at most {result.bound:.1e}"
            for what, result in checks
            if result.error > result.bound
        ]
    return summary, beyond


def _rounding_of_zero(graph: Graph) -> float:
    """The most that is left of gradients which cancel wholly, as those of `softmax(x).sum()` do."""
    passed = (value.golden for value in graph.observations if value.phase == "backward" and value.role != "recomputed")
    return c.SUMMATION * c.FLOAT32 * max((gradient.norm for gradient in passed if gradient), default=0.0)


def _together(bounds: dict[Observation, float], scale: float, zero: float) -> tuple[Result, float]:
    """The error and the bound of all gradients as one vector, and how far the two norms of that are apart."""
    norms = [
        (value.target.norm / scale if value.target else 0.0, value.golden.norm if value.golden else 0.0)
        for value in bounds
    ]
    total = math.hypot(*map(max, norms)) or 1.0
    error = math.hypot(*(max(pair) * value.error for pair, value in zip(norms, bounds))) / total
    bound = math.hypot(*(max(pair) * min(limit, 2.0) for pair, limit in zip(norms, bounds.values()))) / total
    ours, theirs = (math.hypot(*side) for side in zip(*norms))
    return Result(error, bound), abs(ours - theirs) / max(total, zero)


def _bound(value: Observation, kind: Kind, precision: Precision, is_measured: bool) -> float:
    if not value.leaf.is_float and value.leaf.is_tensor:
        size = value.leaf.size or 1
        noise = max(precision.roundoff, value.magnified if precision.is_quantised else 0.0)
        return jump_bound(noise, size, math.sqrt(2 / size)) if value.error else 0.0
    if kind == "state" and value.call.kind != "api":
        return max(value.allowed, result_bound(precision.roundoff))
    is_gradient = kind == "gradients" or (kind == "state" and not value.call.backward and value.scope is None)
    limit = result_bound(max(precision.roundoff, precision.of(value)), value.magnified, is_gradient)
    limit += precision.weight_drift * (c.GRADIENT_GAIN if is_gradient else 1.0)
    is_capped = kind == "outputs" and not (is_measured or precision.is_quantised)
    return min(limit, c.LARGEST_OUTPUT_ERROR) if is_capped else limit
