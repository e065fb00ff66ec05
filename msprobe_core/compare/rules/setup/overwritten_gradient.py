"""A backward kernel writes its result into its incoming gradient, which another call still needs."""

from msprobe_core.compare.graph.nodes import Unpaired
from msprobe_core.compare.locate.site import Site
from msprobe_core.compare.measure.patterns import differ_alike
from msprobe_core.compare.pair.run import content_of
from msprobe_core.compare.rules.case import Case, Reason, named
from msprobe_core.dump.records import Call

_MOST_RECORDS = 5000  # that are looked at before the spoilt gradient


def overwritten_gradient(case: Case) -> Reason | None:
    value = case.value
    if value.phase != "backward" or value.role != "passed" or value.target is None or value.golden is None:
        return None
    now = value.target.call.index
    for record in case.graph.pairing.target.dump.calls[max(0, now - _MOST_RECORDS) : now]:
        kernel = record.forward
        if kernel is not None and _is_custom(case, kernel) and _has_spoilt(case, record):
            message = f"the backward of {named(kernel)} writes into its incoming gradient"
            return Reason(
                f"{message}, which {named(value.call)} still needs", {"spoilt": value.leaf.row}, Site.of(kernel)
            )
    return None


def _is_custom(case: Case, call: Call) -> bool:
    """The framework's own ops and layers do no such thing."""
    side = case.graph.pairing.target
    return call not in side.children and (call.prefix == "Function" or not side.traits(call))


def _has_spoilt(case: Case, record: Call) -> bool:
    """Whether the blamed gradient is off by just what the kernel changed, or an op in it wrote into a part of that."""
    value, side = case.value, case.graph.pairing.target
    assert value.target is not None and value.golden is not None
    # A kernel that only the target has changes the gradients that follow from its result anyway.
    follows_from_it = any(isinstance(node, Unpaired) and node.call is record.forward for node in value.gap())
    changes = ((sent, incoming) for incoming in record.tensors("input") for sent in record.tensors("output"))
    blamed = value.target, value.golden
    if not follows_from_it and any(differ_alike(blamed, change, case.scale) for change in changes):
        return True
    shares = {content_of(up.target) for up in value.operands(value.gap()) if up.target}
    shared = shares.intersection(map(content_of, record.tensors("input")))
    earlier = side.dump.calls[max(0, record.index - _MOST_RECORDS) : record.index] if shared else []
    writes = (op for op in earlier if op.in_backward and op.module == record.module and _is_in_place(op))
    return any(content_of(op.leaves[0]) in shared for op in writes if op.leaves)


def _is_in_place(op: Call) -> bool:
    return op.op.startswith("__i") or (op.op.endswith("_") and not op.op.endswith("__"))
