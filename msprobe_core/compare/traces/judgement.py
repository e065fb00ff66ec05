"""Join the ranks of two traces into one verdict."""

import math
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from msprobe_core.account import Doubt
from msprobe_core.compare.predict import constants as c
from msprobe_core.compare.traces.course import Course
from msprobe_core.compare.traces.departures import RULES, RankWalk
from msprobe_core.compare.traces.partners import WeightPartners, golden_offset
from msprobe_core.compare.verdict import Cause, Coverage, Part, TracedSteps, Verdict
from msprobe_core.dump.staleness import stale_reason
from msprobe_core.dump.trace import TraceReader
from msprobe_core.errors import MsprobeError
from msprobe_core.record.config import Selection


class TraceComparison:
    """Add each rank, and then `conclude`."""

    def __init__(self, steps: Selection, exact: bool = False) -> None:
        self.verdict = Verdict(causes=[], coverage=Coverage())
        self.courses: dict[int, Course] = {}
        self._selected, self._exact = steps, exact
        self._traced: dict[int, TracedSteps] = {}

    def add_ranks(self, target: dict[int, Path], golden: dict[int, Path], ranks: Selection) -> None:
        """Where the runs have different numbers of ranks, each is taken for a replica of the golden run's first."""
        with ExitStack() as files:
            ours, theirs = (
                {rank: files.enter_context(closing(TraceReader(path))) for rank, path in paths.items()}
                for paths in (target, golden)
            )
            sizes = [self._world_size(traces, ranks, run) for traces, run in ((ours, "target"), (theirs, "golden run"))]
            for rank, trace in ours.items():
                partner = theirs.get(rank if sizes[0] == sizes[1] else min(theirs))
                if rank in ranks and partner is not None and trace.places and partner.places:
                    with np.errstate(all="ignore"):
                        self._add_rank(rank, trace, partner, same_batches=sizes[0] == sizes[1])
        if not self._traced:
            raise MsprobeError("The traces have no step of any rank in common. Check the paths, --step and --rank.")
        if sizes[0] != sizes[1]:
            note = f"the runs have {sizes[0]} and {sizes[1]} ranks, so their batches and losses were not compared"
            self.verdict.notes.append(note)

    def conclude(self) -> Course:
        """Keep the earliest causes: all else follows from them. Returns the course of the rank to show."""
        verdict = self.verdict
        verdict.causes.sort(key=_order)
        verdict.causes = [cause for cause in verdict.causes if _order(cause) == _order(verdict.causes[0])]
        traced = list(self._traced.values())
        rank = verdict.causes[0].rank if verdict.causes else next(iter(self._traced))
        verdict.trace = summary = self._traced[rank]
        summary.clean_until = min(steps.clean_until for steps in traced)
        differences = [steps.first_difference for steps in traced if steps.first_difference is not None]
        summary.first_difference = min(differences, default=None)
        if verdict.causes:
            verdict.doubts = [d for d in verdict.doubts if d.step is None or d.step < verdict.causes[0].step]
        verdict.notes = list(dict.fromkeys(verdict.notes))
        return self.courses[rank]

    def _add_rank(self, rank: int, target: TraceReader, golden: TraceReader, same_batches: bool) -> None:
        headers = [trace.headers[0] for trace in (target, golden)]
        reduces = any(value for h in headers for key, value in h.environment.items() if key.startswith("tf32"))
        roundoff = max(*(header.roundoff for header in headers), c.TF32 if reduces else c.FLOAT32)
        continuity = max((header.continuity for header in headers), key=("smooth", "nonsmooth", "jumps").index)
        offset = golden_offset(target, golden, c.OP_ROUNDINGS * roundoff)
        common = [step for step in target.places if step + offset in golden.places]
        chosen = [step for step in common if step in self._selected]
        if not chosen:
            self._doubt("missing_steps", f"the traces of rank {rank} have no step in common", "trace the same steps")
            return
        partners = WeightPartners(target, golden)
        walk = RankWalk(partners, rank, roundoff, continuity, same_batches)
        course = self.courses[rank] = Course(common[0], chosen[-1], partners.names)
        first_cause = None
        for step in common[: common.index(chosen[-1]) + 1]:  # earlier steps than the chosen ones show what is usual
            ours, theirs = target.read(step), golden.read(step + offset)
            course.add_point(step, *(math.nan if s.held.loss is None else s.held.loss for s in (ours, theirs)))
            cause = walk.compare(ours, theirs, course)
            if cause is None and self._exact and walk.first_difference == step:
                cause = walk.cause("exact", "some bits differ, and --exact demands equal ones")
            if first_cause is None and cause is not None:
                first_cause = cause
                self.verdict.causes.append(cause)
        ends = [chosen[-1] + 1, walk.parted_at, first_cause.step if first_cause else None]
        ends += [doubt.step for doubt in walk.doubts.values()]
        self._traced[rank] = TracedSteps(
            first=common[0],
            last=chosen[-1],
            golden_offset=offset,
            clean_until=min(end for end in ends if end is not None) - 1,
            first_difference=walk.first_difference,
            scripts=(headers[0].script, headers[1].script),
        )
        self.verdict.parts.append(Part(step=chosen[-1], rank=rank, differs=walk.first_difference is not None))
        self.verdict.coverage.paired += walk.compared
        self.verdict.doubts += walk.doubts.values()
        self._account_for_weights(walk, partners)
        self._account_for_steps(target, golden, offset, common)

    def _account_for_weights(self, walk: RankWalk, partners: WeightPartners) -> None:
        if partners.unpaired:
            names = ", ".join(sorted(partners.unpaired)[:3]) + (", ..." if len(partners.unpaired) > 3 else "")
            message = f"some weights are updated in one run only, or have another shape or order there ({names})"
            self._doubt("unpaired_weights", message, "record a step in full, which aligns layouts")
        elif not walk.has_gradients:
            message = "no optimizer's step was seen in both runs, so no gradient and no output was compared"
            self._doubt("no_update", message, "record the steps in full")
        if walk.has_other_batches and not self.verdict.causes:
            self.verdict.notes.append("the batches differ in form, so they count only through the loss and gradients")

    def _account_for_steps(self, target: TraceReader, golden: TraceReader, offset: int, common: list[int]) -> None:
        """The steps before a resumed run began are no doubt: the weights and the state that they left are compared."""
        if offset:
            self.verdict.notes.append(f"step {common[0]} of the target is step {common[0] + offset} of the golden run")
        paired = set(common)
        for trace, shift, other in ((target, 0, "golden run"), (golden, offset, "target")):
            steps = [step - shift for step in trace.places]
            missing = [step for step in steps if step > common[0] and step not in paired and step in self._selected]
            if missing:
                message = f"the {other} lacks {len(missing):,} of the other's steps, from step {missing[0]} on"
                self._doubt("missing_steps", message, "let it run on, or choose steps with --step", missing[0])
            if reason := stale_reason(trace.path, trace.headers[0].started):
                self._doubt("stale_dump", reason)
        is_cut = self._selected.spans and all(span[-1] <= common[-1] for span in self._selected.spans)
        if not (target.has_ended or golden.has_ended or is_cut):
            message = "neither trace has ended: the runs are going on, or were killed"
            self._doubt("unfinished_run", message, "compare again later, or choose steps with --step", common[-1] + 1)
        if target.path.samefile(golden.path):
            self._doubt("same_dump", "the target and the golden run are the same trace", "check the two paths")

    def _world_size(self, traces: dict[int, TraceReader], ranks: Selection, run: str) -> int:
        stated = [int(header.environment.get("world_size", 1)) for t in traces.values() for header in t.headers]
        size = max([*stated, max(traces) + 1])
        missing = [rank for rank in range(size) if rank in ranks and not (rank in traces and traces[rank].places)]
        if missing:
            message = f"the {run} has no traced step of rank {', '.join(map(str, missing[:8]))}"
            self._doubt("missing_ranks", message, "gather all ranks in one folder, or choose some with --rank")
        return size

    def _doubt(self, reason: str, message: str, remedy: str = "", step: int | None = None) -> None:
        doubt = Doubt(reason, message, remedy, step)
        if doubt not in self.verdict.doubts:
            self.verdict.doubts.append(doubt)


def _order(cause: Cause) -> tuple[int, int]:
    return cause.step, list(RULES).index(cause.rule)
