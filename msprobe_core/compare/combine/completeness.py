"""Whether two dumps show the same work, and all of it. If not, finding no cause is no all-clear."""

import math
from collections.abc import Iterator

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.unpaired_results import unpaired_results
from msprobe_core.compare.pair.leaves import gradient_of
from msprobe_core.compare.pair.run import INPUTS, Side, value_of
from msprobe_core.compare.predict.constants import GRADIENT_GAIN
from msprobe_core.compare.predict.rounding import result_bound
from msprobe_core.dump.records import Call, Dump, Leaf
from msprobe_core.dump.schema import UNOBSERVED_UPDATE
from msprobe_core.ops.traits import Trait

_ENOUGH_COVERED = 0.5  # of one run's calls; the other run may have made extra passes
_SAME_WORK = "record the same work in both"


def missing_work(diagnosis: Diagnosis) -> list[Doubt]:
    """What is missing, and what would settle it."""
    runs = ("target", diagnosis.pairing.target), ("golden run", diagnosis.pairing.golden)
    found = [
        Doubt("incomplete_dump", f"the {name.split()[0]} dump is incomplete: {problem}")
        for name, side in runs
        for problem in side.dump.problems
    ]
    found += [
        Doubt("unseen_code", f"in the {name}, {message}", remedy)
        for name, side in runs
        for message, remedy in side.dump.header.doubts
    ]
    if not diagnosis.methods:
        why = _why_nothing(diagnosis.target, diagnosis.golden)
        return [*found, Doubt("nothing_compared", f"no tensor could be compared: {why}")]
    if (covered := _covered(diagnosis)) < _ENOUGH_COVERED:
        return [*found, Doubt("few_pairs", f"only {covered:.0%} of the calls could be paired", "see --write_mapping")]
    for (name, side), (_, other) in zip(runs, reversed(runs)):
        if (raised := _raised(side)) and not _raised(other):
            message = f"{raised.name} raised an exception in the {name}, which cut the step short"
            found.append(Doubt("raised", message, "record it again"))
        elif diagnosis.pairing.has_updates and not _has_optimizer(side):
            continue  # as with `torch.func`: its gradients show in how its weights move
        elif other.has_backward and not side.has_backward and side.is_whole and _prepares_gradients(side, other):
            message = f"the {name} has no backward pass, so the gradients are unchecked"
            found.append(Doubt("no_backward_pass", message, _SAME_WORK))
        elif _lacks_update(side, other) and side.has_backward and side.is_whole and side.dump.header.format:
            message = f"the {name} makes no optimizer step, so the update is unchecked"
            found.append(Doubt("no_update", message, _SAME_WORK))
    return found or unpaired_results(diagnosis) or _unchecked_gradients(diagnosis)


def _raised(side: Side) -> Call | None:
    """A call whose exception left the model. One that the model itself caught is part of its work."""
    return next(
        (call for call in side.calls if call.raised and not any(not ancestor.raised for ancestor in call.ancestors())),
        None,
    )


def _prepares_gradients(side: Side, other: Side) -> bool:
    """False for inference, and for a port whose forward pass is tried first: those are whole without gradients."""
    is_port = side.dump.framework != other.dump.framework
    outputs = (leaf for call in side.children.get(None, ()) for leaf in side.last_inside(call).tensors("output"))
    return any(
        leaf.requires_grad is not False if leaf.size == 1 else leaf.requires_grad and not is_port for leaf in outputs
    )


def _updates(side: Side) -> list[Call]:
    return [call for call in side.dump.calls if call.kind == "optimizer" and not call.form.skipped]


def _has_optimizer(side: Side) -> bool:
    return any(call.op != UNOBSERVED_UPDATE for call in _updates(side))


def _lacks_update(side: Side, other: Side) -> bool:
    """A dump that did not watch its weights cannot show an update by hand."""
    is_expected = _has_optimizer(other) or (bool(_updates(other)) and side.dump.header.watches_weights)
    return is_expected and not _updates(side)


def _unchecked_gradients(diagnosis: Diagnosis) -> list[Doubt]:
    """Weights without a partner, such as fused ones, must at least have gradients of one norm when taken together."""
    sides = diagnosis.pairing.sides
    if (
        not all(side.is_whole and side.has_backward and side.dump.header.format for side in sides)
        or sides[0].dump.level != sides[1].dump.level
    ):
        return []
    gradients = [{value_of(leaf): leaf for leaf in _weight_gradients(side)} for side in sides]
    if diagnosis.pairing.has_updates and not all(gradients):
        return []  # `autograd.grad` accumulates into no weight, and the update is judged instead
    pairs = [
        (value.target, value.golden)
        for value in diagnosis.observations
        if value.of_weight and value.difference.relation != "shape"
    ]
    compared = [{value_of(leaf) for pair in pairs if (leaf := pair[which])} for which in (0, 1)]
    left = [[leaf for value, leaf in found.items() if value not in own] for found, own in zip(gradients, compared)]
    ours, theirs = (math.hypot(*(leaf.norm for leaf in leaves)) for leaves in left)
    ours, whole = ours / diagnosis.graph.loss_scale, math.hypot(*(leaf.norm for leaf in gradients[1].values()))
    precision = diagnosis.precision
    bound = result_bound(precision.roundoff, is_gradient=True) + GRADIENT_GAIN * precision.weight_drift
    if abs(ours - theirs) <= bound * max(ours, theirs) + precision.rounding * whole:
        return []
    example = max(left[ours < theirs], key=lambda leaf: leaf.norm).row
    message = (
        f"the gradients without a partner, such as {example}, have a norm of {ours:.3g} here and {theirs:.3g} in the"
        " golden run"
    )
    return [Doubt("unpaired_gradients", message, "check which weights each run trains")]


def _weight_gradients(side: Side) -> Iterator[Leaf]:
    for record in side.dump.calls:
        if record.kind == "parameters_grad":
            yield from record.tensors("output")
        elif not side.dump.holds("modules") and record.forward and Trait.CAST not in side.traits(record):
            weights = {leaf.path for leaf in record.forward.tensors(*INPUTS) if side.is_weight(leaf)}
            yield from (leaf for leaf in record.tensors("output") if gradient_of(leaf) in weights)


def _why_nothing(*dumps: Dump) -> str:
    if any(dump.header.task == "structure" for dump in dumps):
        return "the task structure records none, so see the unpaired calls"
    if not all(dump.calls for dump in dumps):
        return "a dump has no records"
    levels = {dump.level for dump in dumps}
    return "the levels have no calls in common" if len(levels) > 1 else "no call has a partner with values"


def _covered(diagnosis: Diagnosis) -> float:
    """The share of calls that are paired, or have no weights and lie inside such a call, in the better covered run."""
    pairing = diagnosis.pairing
    shares = []
    for side, paired in ((pairing.target, pairing.partner), (pairing.golden, pairing.reverse)):
        covered: set[Call | None] = set()
        for call in reversed(side.calls):
            if (call in paired and call.leaves) or (call.parent in covered and not call.form.parameters):
                covered.add(call)
        with_data = [call for call in side.calls if call.leaves]
        # Ops around a model, as those of a loss scale, may outnumber its modules.
        with_data = [call for call in with_data if call.kind == "module" or call.parent is not None] or with_data
        shares.append(sum(call in covered for call in with_data) / len(with_data) if with_data else 1.0)
    return max(shares)
