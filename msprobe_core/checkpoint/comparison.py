"""The account of two checkpoints: each entry and file is compared, left out for a reason, or a doubt."""

import filecmp
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from msprobe_core.account import Doubt, Outcome, outcome_of
from msprobe_core.checkpoint.contents import Checkpoint
from msprobe_core.checkpoint.findings import WeightFinding
from msprobe_core.checkpoint.measures import difference
from msprobe_core.checkpoint.names import pair_by_name
from msprobe_core.checkpoint.one_sided import leave_out_spare, reason_to_lack
from msprobe_core.checkpoint.packed import unpack_codes
from msprobe_core.checkpoint.pairing import pair_weights
from msprobe_core.checkpoint.quantised import apply_scales
from msprobe_core.checkpoint.relations import WORST_FIRST, Relation

# Values that tell when, where and with what a file was written. A conversion changes them, and the model ignores them.
_PROVENANCE = re.compile(
    r"(\w*_)?(version|path|dir|dtype|time|timestamp|date|device|revision|hash|seed)|use_cache|training|inference_mode"
    r"|architectures|model_type|gradient_checkpointing|_?attn_implementation\w*"
)


@dataclass
class CheckpointComparison:
    target: Checkpoint
    golden: Checkpoint
    """What is left out of each is in its `left_out`."""
    findings: list[WeightFinding]
    """One for every weight, and for every value that differs. The worst comes first."""
    doubts: dict[str, Doubt]
    """By the name of the entry or the file."""

    @property
    def faults(self) -> list[WeightFinding]:
        return [finding for finding in self.findings if finding.is_fault]

    @property
    def outcome(self) -> Outcome:
        differs = any(finding.relation.status != "equal" for finding in self.findings)
        return outcome_of(self.faults, self.doubts, differs)


def compare_checkpoints(target: Checkpoint, golden: Checkpoint) -> CheckpointComparison:
    leave_out_spare(target, golden)
    leave_out_spare(golden, target)
    apply_scales(target, golden)
    unpack_codes(target, golden)
    unpack_codes(golden, target)
    doubts = dict(_unread(target, golden, "target")) | dict(_unread(golden, target, "golden"))
    doubts |= _compare_opaque_files(target, golden)
    _leave_out_plain_files(target, golden)
    findings = _without_excused(pair_weights(target.weights, golden.weights), target, golden)
    findings = _with_replicas(_with_replicas(findings, target, "target"), golden, "golden")
    findings += _compare_values(target, golden)
    return CheckpointComparison(target, golden, sorted(findings, key=_severity), doubts)


def _unread(side: Checkpoint, other: Checkpoint, label: str) -> Iterator[tuple[str, Doubt]]:
    for name, cause in side.unread.items():
        message = f"the {label} checkpoint's {name} cannot be compared: {cause}"
        yield name, Doubt("unread_entry", message, "save the whole model as plain tensors")
    for partner in pair_by_name(side.unread, other.weights.keys() - side.weights.keys()).values():
        other.leave_out(partner, "its counterpart cannot be read")


def _compare_opaque_files(target: Checkpoint, golden: Checkpoint) -> dict[str, Doubt]:
    """A file of an unknown format can only be compared byte for byte."""
    doubts = {}
    for name in sorted({*target.opaque_files, *golden.opaque_files}):
        ours, theirs = target.opaque_files.get(name), golden.opaque_files.get(name)
        if ours is None or theirs is None:
            how = f"only the {'golden' if ours is None else 'target'} checkpoint has it"
        elif _has_same_bytes(ours, theirs):
            how = ""
        else:
            how = "its bytes differ"
        if how:
            remedy = "save it as safetensors, or give the paths of the files to compare"
            doubts[name] = Doubt("unread_file", f"the format of {name} is not known, and {how}", remedy)
    return doubts


def _leave_out_plain_files(target: Checkpoint, golden: Checkpoint) -> None:
    """Saving a model again rewrites most of them, so a difference is told and is no fault."""
    for name in sorted({*target.plain_files, *golden.plain_files}):
        sides = [side for side in (target, golden) if name in side.plain_files]
        differs = len(sides) == 2 and not _has_same_bytes(target.plain_files[name], golden.plain_files[name])
        for side in sides:
            side.leave_out(name, "not weights, but the two files differ" if differs else "not weights")


def _has_same_bytes(first: Path, second: Path) -> bool:
    filecmp.clear_cache()  # its cache would trust a file whose size and time are unchanged
    return filecmp.cmp(first, second, shallow=False)


def _without_excused(findings: list[WeightFinding], target: Checkpoint, golden: Checkpoint) -> list[WeightFinding]:
    kept = []
    for finding in findings:
        side, other = (target, golden) if finding.target else (golden, target)
        name, is_alone = finding.target or finding.golden, not (finding.target and finding.golden)
        if is_alone and (reason := reason_to_lack(name, side.weights[name], other)):
            side.leave_out(name, reason)
        else:
            kept.append(finding)
    return kept


def _with_replicas(findings: list[WeightFinding], side: Checkpoint, label: str) -> list[WeightFinding]:
    drifted = {
        name
        for name, weight in side.weights.items()
        if any(other.shape != weight.shape or not difference(other, weight).is_zero for other in weight.replicas)
    }
    relation = Relation("differs", f"the {label} checkpoint's shards hold different copies of it")
    return [
        finding._replace(relation=relation) if drifted & set(getattr(finding, label).split(" + ")) else finding
        for finding in findings
    ]


def _compare_values(target: Checkpoint, golden: Checkpoint) -> Iterator[WeightFinding]:
    """Most formats cannot hold numbers and text, so one that only one side has is no fault."""
    pairs = pair_by_name(target.values, golden.values)
    for side, paired in ((target, set(pairs)), (golden, set(pairs.values()))):
        for name in [name for name in side.values if name not in paired]:
            side.leave_out(name, "not a tensor, and the other side lacks it")
    for name, other in pairs.items():
        ours, theirs = target.values[name], golden.values[other]
        if _is_same_value(ours, theirs):
            continue
        if _PROVENANCE.fullmatch(re.split(r"[./]", name)[-1]):
            target.leave_out(name, "a note of how the file was written")
            golden.leave_out(other, "a note of how the file was written")
        elif all(isinstance(value, int | float | None) for value in (ours, theirs)):
            yield WeightFinding(
                name, other, Relation("differs", f"it is {ours} here and {theirs} in the golden checkpoint")
            )
        else:  # text may be a secret
            yield WeightFinding(name, other, Relation("differs", "it is not a tensor, and has another value"))


def _is_same_value(ours: object, theirs: object) -> bool:
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same_value, ours, theirs))
    return ours == theirs or (ours != ours and theirs != theirs)  # NaN


def _severity(finding: WeightFinding) -> tuple[int, float]:
    status, _, measured = finding.relation
    is_measured = status == "differs" and measured and not measured.nonfinite
    return WORST_FIRST.index(status), -(measured.relative if measured and is_measured else float("inf"))
