"""Two classes of layer give unrelated results from one square weight, which they store the other way round."""

from msprobe_core.compare.rules.case import Case, Reason


def untransposed_weight(case: Case) -> Reason | None:
    value, layer, pairing = case.value, case.value.scope, case.graph.pairing
    if layer not in pairing.partner or value.error < 0.5 or value.phase != "forward":
        return None
    assert layer is not None
    if pairing.target.op(layer) == pairing.golden.op(pairing.partner[layer]):
        return None
    for leaf in layer.tensors("parameters"):
        weight = case.graph.at.get(leaf)
        if weight and not weight.is_suspect and len(leaf.shape) == 2 and leaf.shape[0] == leaf.shape[1]:
            return Reason(f"its square {leaf.label} is the golden one as it is, and may need transposing")
    return None
