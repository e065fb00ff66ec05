"""A factor for each channel may be moved between a quantised weight and the layer before it, as AWQ does."""

from collections import defaultdict

import numpy as np

from msprobe_core.checkpoint.findings import WeightFinding, Weights
from msprobe_core.checkpoint.grids import quantised_weight
from msprobe_core.checkpoint.names import numbers
from msprobe_core.checkpoint.relations import Relation
from msprobe_core.numerics.dtypes import Array

_MATCH = 0.3  # of the usual logarithm of a factor: what the noise may leave of two that undo each other
_TAKEN = "it has taken scales from a quantised weight: only a run shows that all layers which read it have them"


def with_moved_scales(findings: list[WeightFinding], target: Weights, golden: Weights) -> list[WeightFinding]:
    """Weights of one block whose factors undo each other are no faults."""
    blocks = defaultdict(list)
    for finding in findings:
        if finding.relation.status in ("differs", "cast") and finding.relation.measured and not finding.fusion:
            blocks[numbers(finding.golden)[:1]].append(finding)
    changed: dict[str, Relation] = {}
    for block in blocks.values():
        if any(finding.is_fault for finding in block):
            changed |= _explain(block, target, golden)
    return [finding._replace(relation=changed.get(finding.target, finding.relation)) for finding in findings]


def _explain(block: list[WeightFinding], target: Weights, golden: Weights) -> dict[str, Relation]:
    factors: dict[str, list[Array]] = {}
    relations: dict[str, Relation] = {}
    matrices = []
    for name, other, relation, _ in block:
        ours, theirs = target[name], golden[other]
        if len(ours.shape) == 1 and relation.status == "differs":
            with np.errstate(all="ignore"):
                factors[name] = [ours.array().astype(np.float32) / theirs.array().astype(np.float32)]
            relations[name] = relation._replace(status="cast", detail=_TAKEN)
        elif (quantised := quantised_weight(ours, theirs)) and (rescaling := quantised.rescaling()):
            power = -1 if "golden" in quantised.words else 1
            factors[name] = [own**power for own in rescaling[:2] if own is not None]
            is_sound, detail = quantised.judged(rescaling.fidelity)
            relations[name] = relation._replace(
                status="cast" if is_sound else "differs", detail=f"{detail}, with moved scales"
            )
            matrices.append(name)

    def is_undone(name: str, own: Array) -> bool:
        matrix = name.removesuffix("bias") + "weight"
        if name != matrix and matrix in matrices:  # a bias has the factors of its matrix's rows
            return any(_undo(own, 1 / other, is_free=len(factors[matrix]) > 1) for other in factors[matrix])
        bias = name.removesuffix("weight") + "bias"
        if bias in target and bias not in factors and name not in matrices and target[bias].array().any():
            return False
        partners = factors.keys() - {name} if name in matrices else matrices
        return any(
            _undo(own, other, is_free=len(factors[name] + factors[partner]) > 2)
            for partner in partners
            for other in factors[partner]
        )

    with np.errstate(all="ignore"):
        return {name: relations[name] for name in factors if all(is_undone(name, own) for own in factors[name])}


def _undo(first: Array, second: Array, is_free: bool) -> bool:
    """`is_free` leaves a common factor open, since a matrix's rows and columns may share one in any way."""
    if first.shape != second.shape:
        return False
    ours, theirs = (np.log(own) - (np.nanmedian(np.log(own)) if is_free else 0.0) for own in (first, second))
    is_known = np.isfinite(ours + theirs)
    if is_known.mean() <= 0.5:
        return False
    return bool(np.percentile(abs(ours + theirs)[is_known], 90) < _MATCH * np.percentile(abs(ours[is_known]), 90))
