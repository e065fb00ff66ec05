"""Restate a cause found in the assembled dumps: on which rank, at which token, and by which fault of layout."""

from typing import Literal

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
from msprobe_core.compare.rules.layout.blamed import Blamed, LayoutReason, Rule
from msprobe_core.compare.rules.layout.first_token import first_token
from msprobe_core.compare.rules.layout.parallel.same_data import same_data
from msprobe_core.compare.rules.layout.ranks import THIS_RANK, first_wrong, with_ranks, with_ranks_of_settings
from msprobe_core.compare.rules.layout.tokens.log_probs import other_probabilities
from msprobe_core.compare.verdict import Cause
from msprobe_core.numerics.row_sketch import RowSketch

RULES: tuple[Rule, ...] = (*parallel.RULES, *tokens.RULES)
_OF_GRADIENTS = ("received_gradient", "loss_scale")
_OF_THE_LOSS = ("other_loss", "loss_weight")


def explain(alignment: Alignment, cause: Cause, doubts: list[Doubt]) -> tuple[Cause, bool]:
    """The cause, and whether it accounts for the gradients of all weights."""
    if cause.rule == "optimizer_setting":
        return with_ranks_of_settings(cause, alignment.merger), False
    merged = _subject(alignment, cause)
    if merged is None:
        return cause, False
    layouts = alignment.layout.target, alignment.layout.golden
    sides = [Blamed(alignment.merger, merged, which, layouts[which], cause.input_error) for which in (0, 1)]
    share = first_wrong(sides[0])
    evidence = cause.evidence | first_token(sides[0]) | {"rank_record": share.piece.record}
    cause = replace(cause, rank=share.piece.rank, evidence=evidence)
    if merged.module is not None and merged.module.parts and cause.module == merged.module.path:
        cause = replace(cause, module=_part(merged.module, sides[0], share))
    reasons = ((blamed, reason) for blamed in sides for rule in guarded(RULES, doubts) if (reason := rule(blamed)))
    blamed, reason = next(reasons, (sides[0], None))
    if reason is None or (reason.rule == "replicas_disagree" and cause.rule == "setting"):
        return with_ranks(cause, sides[0]), False
    if reason.rule == "replicas_disagree" or (reason.rank is not None and not blamed.which):
        rank = cause.rank if reason.rank is None else reason.rank
        cause, evidence = replace(cause, rank=rank), evidence | {"ranks": [rank], "at_fault": THIS_RANK}
    else:  # the fault is common to the ranks that hold those rows
        share = first_wrong(sides[0], 0)
        cause, evidence = replace(cause, rank=share.piece.rank), evidence | {"rank_record": share.piece.record}
    message = f"in the golden run, {reason.message}" if blamed.which else reason.message
    if "position" in evidence and any(reason.rule == rule.__name__ for rule in tokens.RULES):
        message += f" (first at position {evidence['position']} of sequence {evidence['sequence']})"
    cause = replace(cause, rule=reason.rule, message=message, evidence=evidence | reason.evidence)
    if reason.shown_by is not None:
        shown = Blamed(alignment.merger, reason.shown_by, 0, layouts[0], 0.0)
        cause = with_ranks(replace(cause, rank=first_wrong(shown).piece.rank), shown)
    if reason.rule in _OF_THE_LOSS:
        cause = _at_the_loss(alignment, cause)
    return _moved(alignment, cause, blamed, reason), reason.is_general


def _at_the_loss(alignment: Alignment, cause: Cause) -> Cause:
    target, golden = alignment.merger.runs
    ours = [end.source for outline in target.outlines if outline.rank == cause.rank for end in outline.ends]
    theirs = [end.source for outline in golden.outlines for end in outline.ends]
    return replace(cause, source=ours[0], golden_source=theirs[0]) if ours and theirs else cause


def causes_without_a_tensor(alignment: Alignment) -> list[Cause]:
    if (found := same_data(alignment.merger)) is None:
        return []
    return [_of_the_root(alignment, *found)]


def cause_after_the_model(alignment: Alignment, logits_agree: bool) -> Cause | None:
    """Where the runs make other log-probabilities of their logits."""
    log_probs = alignment.log_probs
    if log_probs is None or (found := other_probabilities(log_probs, logits_agree)) is None:
        return None
    (reason, token), tokens = found, log_probs.tokens
    ours, theirs = (side.choices[side.made_by[token]] for side in log_probs.sides)
    place = {"position": int(tokens.position[token]), "sequence": int(tokens.sequence[token])}
    return replace(
        _of_the_root(alignment, ours.result.rank, reason),
        source=ours.source,
        golden_source=theirs.source,
        input_error=log_probs.logits.error,
        output_error=log_probs.result.error if log_probs.result else 0.0,
        evidence=reason.evidence | place | {"rank_record": ours.result.record},
    )


def _of_the_root(alignment: Alignment, rank: int, reason: LayoutReason) -> Cause:
    ours, theirs = (run.roots[0] for run in alignment.merger.runs)
    return Cause(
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


def _subject(alignment: Alignment, cause: Cause) -> Merged | None:
    """The tensor that a cause is about. For a weight's gradient, it is the one that the optimizer receives."""
    merged = alignment.merged_at(cause.row)
    if merged is not None and not merged.place.startswith("computed"):
        return merged
    if merged is None and cause.rule not in _OF_GRADIENTS:
        return None
    received = [tensor for tensor in alignment.merger.merged.values() if tensor.place.startswith("gradients")]
    owner = merged.module if merged else None
    own = [
        gradient
        for gradient in received
        if gradient.module and (gradient.module is owner or gradient.module.path == cause.module)
    ]
    # A gradient that is mathematically zero has the largest relative error, and the smallest absolute one.
    return max(own or received, key=lambda gradient: RowSketch.distance(*gradient.pair.sketches()), default=None)


def _moved(alignment: Alignment, cause: Cause, blamed: Blamed, reason: LayoutReason) -> Cause:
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


def _part(module: Module, blamed: Blamed, share: Share) -> str:
    """Of projections that were joined, the one whose rows of the weight are off."""
    if not share.axes or blamed.merged.pair.tokens is not None:
        return module.path
    row = share.taken[blamed.departing[share.rows]][0]
    ends = np.cumsum([part.shape[0] for part in share.piece.parts])
    return module.parts[int(np.searchsorted(ends, row, side="right"))].path
