"""Restate a cause found in the assembled dumps: on which rank, at which token, and by which fault of layout."""

from typing import Any, Literal

import numpy as np
from msgspec.structs import replace

from msprobe_core.account import Doubt
from msprobe_core.compare.align.alignment import Alignment
from msprobe_core.compare.align.match.modules import record_name
from msprobe_core.compare.align.merge.assembly import Share
from msprobe_core.compare.align.merge.merger import Merged
from msprobe_core.compare.align.structure.run import Module
from msprobe_core.compare.rules.case import guarded
from msprobe_core.compare.rules.layout import parallel, tokens
from msprobe_core.compare.rules.layout.blamed import Blamed, Reason, Rule
from msprobe_core.compare.rules.layout.parallel.same_data import same_data
from msprobe_core.compare.verdict import Cause
from msprobe_core.numerics.dtypes import Array
from msprobe_core.numerics.row_sketch import RowSketch

RULES: tuple[Rule, ...] = (*parallel.RULES, *tokens.RULES)
_OF_GRADIENTS = ("received_gradient", "loss_scale")


def explain(alignment: Alignment, cause: Cause, doubts: list[Doubt]) -> tuple[Cause, bool]:
    """The cause, and whether it accounts for the gradients of all weights."""
    merged = _subject(alignment, cause)
    if merged is None:
        return cause, False
    layouts = alignment.layout.target, alignment.layout.golden
    sides = [Blamed(alignment.merger, merged, which, layouts[which], cause.input_error) for which in (0, 1)]
    share = _first_wrong(sides[0], sides[0].assembly.chosen or 0)
    evidence = cause.evidence | _position(sides[0]) | {"rank_record": share.piece.record}
    cause = replace(cause, rank=share.piece.rank, evidence=evidence)
    if merged.module is not None and merged.module.parts and cause.module == merged.module.path:
        cause = replace(cause, module=_part(merged.module, sides[0], share))
    reasons = ((blamed, reason) for blamed in sides for rule in guarded(RULES, doubts) if (reason := rule(blamed)))
    blamed, reason = next(reasons, (sides[0], None))
    if reason is None or (reason.rule == "replicas_disagree" and cause.rule == "setting"):
        return _with_other_ranks(cause, sides[0]), False
    if reason.rule != "replicas_disagree":  # the fault is common to the ranks that hold those rows
        share = _first_wrong(sides[0], 0)
        cause, evidence = replace(cause, rank=share.piece.rank), evidence | {"rank_record": share.piece.record}
    message = "in the golden run, " * blamed.which + reason.message
    if "position" in evidence and any(reason.rule == rule.__name__ for rule in tokens.RULES):
        message += f" (first at position {evidence['position']} of sequence {evidence['sequence']})"
    cause = replace(cause, rule=reason.rule, message=message, evidence=evidence | reason.evidence)
    return _moved(alignment, cause, blamed, reason), reason.is_general


def causes_without_a_tensor(alignment: Alignment) -> list[Cause]:
    if (found := same_data(alignment.merger)) is None:
        return []
    (rank, reason), (ours, theirs) = found, (run.roots[0] for run in alignment.merger.runs)
    cause = Cause(
        rank=rank,
        phase="forward",
        module="",
        record=record_name(ours),
        golden_record=record_name(theirs),
        source=ours.calls[0].source,
        golden_source=theirs.calls[0].source,
        input_error=0.0,
        output_error=0.0,
        message=reason.message,
        rule=reason.rule,
        evidence=reason.evidence,
    )
    return [cause]


def _subject(alignment: Alignment, cause: Cause) -> Merged | None:
    """The tensor that a cause is about. For a weight's gradient, it is the one that the optimizer receives."""
    merged = alignment.merged_at(cause.row)
    if merged is not None and not merged.place.startswith("computed"):
        return merged
    if merged is None and cause.rule not in _OF_GRADIENTS:
        return None
    received = [one for one in alignment.merger.merged.values() if one.place.startswith("gradients")]
    owner = merged.module if merged else None
    own = [one for one in received if one.module and (one.module is owner or one.module.path == cause.module)]
    # A gradient that is mathematically zero has the largest relative error, and the smallest absolute one.
    return max(own or received, key=lambda one: RowSketch.distance(*one.pair.sketches()), default=None)


def _moved(alignment: Alignment, cause: Cause, blamed: Blamed, reason: Reason) -> Cause:
    if reason.is_general:
        return replace(cause, module="")
    pairs = [(ours, other.module) for ours, other in alignment.merger.counterparts.items()]
    if (found := next((pair for pair in pairs if pair[blamed.which] is reason.module), None)) is None:
        return cause
    phase: Literal["forward", "backward"] = "backward" if blamed.merged.is_gradient else "forward"
    record, golden_record = (record_name(module, phase) for module in found)
    source, golden_source = (module.calls[0].source for module in found)
    places = {"record": record, "golden_record": golden_record, "source": source, "golden_source": golden_source}
    return replace(cause, phase=phase, module=found[0].path, **places)


def _first_wrong(blamed: Blamed, version: int) -> Share:
    """The piece of the lowest rank among those that may be off."""
    return min(_suspects(blamed, version), key=lambda share: share.piece.rank)


def _suspects(blamed: Blamed, version: int) -> list[Share]:
    assembly = blamed.assembly
    shares = [share for share in assembly.versions[version] if blamed.departing[share.rows].any()]
    if len({share.column for share in shares}) > 1:  # a row does not show which of its columns are off
        difference = (blamed.actual - blamed.expected).features.ravel()
        parts = [assembly.join([share]).features.ravel() for share in shares]
        shares = [share for share, part in zip(shares, parts) if _are_parallel(part, difference)] or shares
    return shares or assembly.versions[0]


def _with_other_ranks(cause: Cause, blamed: Blamed) -> Cause:
    """Where ranks hold columns or partial sums of the rows that are off, any of them may be at fault."""
    chosen = blamed.assembly.chosen
    versions = range(len(blamed.assembly.versions)) if chosen is None else [chosen]
    shares = [share for version in versions for share in _suspects(blamed, version)]
    row = next(share.rows[0] for share in shares if share.piece.rank == cause.rank)
    ranks = sorted({share.piece.rank for share in shares if row in share.rows})
    if len(ranks) < 2:
        return cause
    message = f"{cause.message}; ranks {', '.join(map(str, ranks))} share these rows, and any or all may be at fault"
    return replace(cause, message=message, evidence=cause.evidence | {"ranks": ranks})


def _are_parallel(one: Array, other: Array) -> bool:
    """More so than not: a shard that was replaced is at 45° to the difference, and one that was scaled is in line."""
    return bool(abs(one @ other) > 0.6 * np.linalg.norm(one) * np.linalg.norm(other))


def _position(blamed: Blamed) -> dict[str, Any]:
    common, departing = blamed.merger.tokens, blamed.departing_tokens
    if not len(departing) or common.unit != "token":
        return {}
    first = departing[common.position[departing].argmin()]
    return {"position": int(common.position[first]), "sequence": int(common.sequence[first])}


def _part(module: Module, blamed: Blamed, share: Share) -> str:
    """Of projections that were joined, the one whose rows of the weight are off."""
    if not share.axes or blamed.merged.pair.tokens is not None:
        return module.path
    row = share.taken[blamed.departing[share.rows]][0]
    ends = np.cumsum([part.shape[0] for part in share.piece.parts])
    return module.parts[int(np.searchsorted(ends, row, side="right"))].path
