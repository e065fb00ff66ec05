"""The results of a run, and the check that they are within what rounding explains: this is what earns `close`."""

import math
from collections import defaultdict
from typing import Literal

from msprobe_core.compare.blame import constants as c
from msprobe_core.compare.blame.bound import jump_bound, result_bound
from msprobe_core.compare.blame.precision import Precision
from msprobe_core.compare.graph.nodes import Graph, Node, Observation, Unpaired, Unrecorded
from msprobe_core.compare.pair.run import INPUTS, is_collective, value_of
from msprobe_core.compare.verdict import Result
from msprobe_core.dump.records import Call
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.ops.traits import Trait

Kind = Literal["outputs", "loss", "gradients", "state"]


def find_results(graph: Graph) -> dict[Observation, Kind]:
    """What the program returns, differentiates or keeps. Anything else that nothing uses is only logged."""
    side = graph.pairing.target
    feeding = _feeding(graph)
    is_whole = side.is_whole and graph.pairing.golden.is_whole
    results: dict[Observation, Kind] = dict.fromkeys(graph.ends, "outputs")
    for leaf, value in graph.at.items():
        call = leaf.call
        if value.phase == "backward" and call.kind != "debug":
            if leaf.section == "output" and _is_final_gradient(graph, value, is_whole):
                results[value] = "gradients"
        elif leaf.section == "buffers_after" or call.kind == "debug":
            results.setdefault(value, "state")
        elif leaf.section != "output" or (call.region and graph.pairing.has_updates):
            continue
        elif (call in side.last_calls and (not _outermost(call).module or value not in feeding)) or (
            call.parent is None and call.kind == "api" and not call.region and _is_outcome(graph, value, feeding)
        ):
            results[value] = "outputs"
        elif not is_whole or (value not in feeding and (is_collective(call) or _updates_kept_tensor(graph, value))):
            results.setdefault(value, "state")
    for value in graph.observations:
        if value.role == "recomputed":
            results[value] = "state"
        elif (value in graph.weight_gradients or (value.of_weight and side.dump.level == "L1")) and _stored_alike(
            graph, value
        ):
            results[value] = "gradients"
        elif results.get(value) == "outputs" and value.leaf.size == 1 and is_float(value.leaf.dtype):
            results[value] = "loss"
    return results


def _outermost(call: Call) -> Call:
    return (call.ancestors() or [call])[-1]


def _feeding(graph: Graph) -> set[Node]:
    """The forward values from which a recorded call computes a later one that is compared."""
    feeding: set[Node] = set()
    for node in reversed(graph.nodes):
        if (isinstance(node, Observation) and node.phase != "backward") or (type(node) is Unpaired and node in feeding):
            feeding.update(node.upstream)
    side = graph.pairing.target
    inside = (leaf for call in side.calls if call.kind == "module" for leaf in call.tensors(*INPUTS))
    return feeding | {graph.at[leaf] for leaf in inside if leaf in graph.at}


def _is_outcome(graph: Graph, value: Observation, feeding: set[Node]) -> bool:
    """For a value made outside the model: the loss, or in a step without gradients whatever the step ends in."""
    if not graph.pairing.target.has_backward:
        return value not in feeding
    return bool(value.call.backward) and value not in feeding


def _updates_kept_tensor(graph: Graph, value: Observation) -> bool:
    """Whether it is the new value of a tensor from before the step, such as a running mean or a cache."""
    side, chain = graph.pairing.target, [value]
    for link in chain:
        is_older = link.role != "output" and link.target and value_of(link.target) not in side.producers
        if is_older and link is not value and (link.call.kind == "api" or link.role != "passed"):
            return True
        earlier = (up for up in link.upstream if isinstance(up, Observation) and link.role == "output")
        chain += [up for up in earlier if up.leaf.shape == value.leaf.shape and up not in chain and len(chain) < 16]
    return False


def _is_final_gradient(graph: Graph, value: Observation, is_whole: bool) -> bool:
    """That of the model's input, or a weight's where no `parameters_grad` record has it."""
    side, subject = graph.pairing.target, value.subject
    if not is_whole:
        return True
    if subject is None:
        is_layer = side.traits(value.call) & (Trait.PRODUCTS | Trait.NORMALISING)
        return side.dump.level == "L1" and bool(is_layer)
    is_given = subject.call.parent is None and value_of(subject) not in side.producers
    return is_given and not value.of_weight and value.golden is not None


def _stored_alike(graph: Graph, gradient: Observation) -> bool:
    """The gradient of a weight that one run keeps transposed is transposed too."""
    weight = graph.at.get(graph.weight_gradients.get(gradient) or gradient.subject or gradient.leaf)
    return weight is None or weight.role == "state" or not weight.is_suspect


def check_results(
    graph: Graph, results: dict[Observation, Kind], precision: Precision, exact: bool, is_measured: bool
) -> tuple[dict[str, Result], list[str]]:
    """The error and the bound of each kind of result, and a sentence for each kind that is beyond its bound."""
    ties = [one for one in graph.nodes if getattr(one, "is_tie", False) or (type(one) is Unrecorded and one.rerouted)]
    by_kind: dict[str, list[tuple[Observation, float]]] = defaultdict(list)
    for value, kind in results.items():
        if not value.is_hidden or value.difference.relation == "layout":
            by_kind[kind].append((value, 0.0 if exact else _bound(value, kind, precision, is_measured)))
    summary, beyond = {}, []
    for kind_name, members in by_kind.items():
        worst, limit = max(members, key=lambda one: one[0].error - one[1])
        if kind_name == "gradients":
            weights = [
                max(one.leaf.norm / graph.loss_scale, one.golden.norm if one.golden else 0.0) for one, _ in members
            ]
            total = math.hypot(*weights) or 1.0
            error = math.hypot(*(weight * one.error for weight, (one, _) in zip(weights, members))) / total
            summary[kind_name] = Result(
                error, math.hypot(*(w * min(b, 2.0) for w, (_, b) in zip(weights, members))) / total
            )
        elif kind_name != "state":
            summary[kind_name] = Result(max(one.error for one, _ in members), max(bound for _, bound in members))
        # A tie sends a token to another expert, whose own gradient then changes by that token's whole share.
        if ties and kind_name == "gradients" and not exact:
            if summary[kind_name].error > summary[kind_name].bound:
                beyond.append(_beyond("the gradients differ", summary[kind_name].error, summary[kind_name].bound))
        elif worst.error > limit and (kind_name != "state" or worst.call.region is None):
            what = f"the {kind_name} differ" if kind_name == "outputs" else f"{worst.leaf.row} differs"
            beyond.append(_beyond("the loss differs" if kind_name == "loss" else what, worst.error, limit))
    return summary, beyond


def _beyond(what: str, error: float, bound: float) -> str:
    return f"{what} by {error:.1e}, where rounding explains at most {bound:.1e}"


def _bound(value: Observation, kind: Kind, precision: Precision, is_measured: bool) -> float:
    if not is_float(value.leaf.dtype) and value.leaf.is_tensor:
        size = value.leaf.size or 1
        return jump_bound(precision.roundoff, size, math.sqrt(2 / size)) if value.error else 0.0
    if kind == "state" and value.call.kind != "api":
        return max(value.allowed, result_bound(precision.roundoff))
    is_gradient = kind == "gradients" or (kind == "state" and value.call.backward == [] and value.scope is None)
    limit = result_bound(max(precision.roundoff, precision.of(value)), value.magnified, is_gradient)
    limit += precision.weight_drift * (c.GRADIENT_GAIN if is_gradient else 1.0)
    return min(limit, c.LARGEST_OUTPUT_ERROR) if kind == "outputs" and not is_measured else limit
