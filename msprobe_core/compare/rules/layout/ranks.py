"""Which ranks are at fault for an assembled tensor: this one, all that hold it, or one of several."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from msprobe_core.compare.align.merge.assembly import Share
from msprobe_core.compare.align.merge.merger import Merger
from msprobe_core.compare.rules.layout.blamed import Blamed
from msprobe_core.compare.verdict import Cause
from msprobe_core.numerics.dtypes import Array

THIS_RANK, ALL_OF_THESE, ONE_OF_THESE = "this rank", "all of these", "one of these"


def first_wrong(blamed: Blamed, version: int | None = None) -> Share:
    """The piece of the lowest rank among those that may be off, in one version or in any."""
    shares = _suspects(blamed) if version is None else _suspects_in(blamed, version)
    return min(shares, key=lambda share: share.piece.rank)


def with_ranks(cause: Cause, blamed: Blamed) -> Cause:
    shares = _suspects(blamed)
    ranks = sorted({share.piece.rank for share in shares})
    row = first_wrong(blamed).rows[0]
    share_rows = len({share.piece.rank for share in shares if row in share.rows}) > 1
    is_certain = not blamed.assembly.is_folded and (not share_rows or _is_computed_alike(blamed))
    return _naming(cause, ranks, is_certain, blamed.merger)


def with_ranks_of_settings(cause: Cause, merger: Merger) -> Cause:
    """For a setting of the optimizer."""
    ranks = merger.builders[0].ranks_set_otherwise(merger.builders[1])
    return _naming(replace(cause, rank=ranks[0]), ranks, is_certain=True, merger=merger) if ranks else cause


def _naming(cause: Cause, ranks: list[int], is_certain: bool, merger: Merger) -> Cause:
    every = merger.runs[0].outlines
    if len(every) == 1:
        return cause
    listed = ", ".join(map(str, ranks))
    if len(ranks) == 1:
        at_fault, words = THIS_RANK, f"only on rank {listed}"
    elif is_certain:
        at_fault, words = ALL_OF_THESE, "on all ranks" if len(ranks) == len(every) else f"on ranks {listed} alike"
    else:
        at_fault, words = ONE_OF_THESE, f"ranks {listed} share these rows, and any or all may be at fault"
    evidence: dict[str, Any] = {"ranks": ranks, "at_fault": at_fault}
    return replace(cause, message=f"{cause.message}; {words}", evidence=cause.evidence | evidence)


def _suspects(blamed: Blamed) -> list[Share]:
    """Of partial sums, those that the difference follows, or else all. Of copies, those that are not right."""
    assembly = blamed.assembly
    versions = list(range(len(assembly.versions)))
    if assembly.chosen is None:
        terms = [assembly.join(version).features for version in assembly.versions]
        versions = [at for at in versions if _are_parallel(terms[at], _difference(blamed))] or versions
    elif len(blamed.copies) > 1:
        copies = [assembly.join(version) for version in assembly.versions]
        versions = [at for at in versions if at == assembly.chosen or not blamed.is_right(copies[at])]
    return [share for version in versions for share in _suspects_in(blamed, version)]


def _suspects_in(blamed: Blamed, version: int) -> list[Share]:
    assembly = blamed.assembly
    shares = [share for share in assembly.versions[version] if blamed.departing[share.rows].any()]
    if len({share.column for share in shares}) > 1:  # a row does not show which of its columns are off
        parts = [assembly.join([share]).features for share in shares]
        shares = [share for share, part in zip(shares, parts) if _are_parallel(part, _difference(blamed))] or shares
    return shares or assembly.versions[0]


def _is_computed_alike(blamed: Blamed) -> bool:
    """Whether ranks that hold copies each made their own. Else a reduction may have spread one rank's error."""
    assembly, module = blamed.assembly, blamed.module
    if assembly.chosen is None or blamed.merged.is_gradient or any(share.column for share in assembly.versions[0]):
        return False
    if blamed.is_weight:
        return True
    is_layer = module is not None and not module.children and blamed.label == "its output"
    weights = [weight.pieces for weight in module.weights.values()] if module and is_layer else []
    return bool(weights) and all(piece.agrees_with(pieces[0]) for pieces in weights for piece in pieces)


def _difference(blamed: Blamed) -> Array:
    return (blamed.actual - blamed.expected).features


def _are_parallel(first: Array, second: Array) -> bool:
    """More so than not: a shard that was replaced is at 45° to the difference, and one that was scaled is in line."""
    return bool(abs(np.vdot(first, second)) > 0.6 * np.linalg.norm(first) * np.linalg.norm(second))
