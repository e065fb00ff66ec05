"""From two commands to one verdict: trace both, record the step that matters in full, and isolate it if need be."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from msprobe_core.account import Doubt
from msprobe_core.compare.verdict import Verdict
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.run_folder import archive_folder
from msprobe_core.dump.trace import GRADIENT, TraceReader, find_traces
from msprobe_core.errors import MsprobeError
from msprobe_core.report import PAGE
from msprobe_core.report.long_runs import NEEDS_DUMPS, steps_to_record
from msprobe_core.workflow import Comparison, carry_out, compare
from msprobe_core.workflow.long_runs.passes import Passes
from msprobe_core.workflow.long_runs.programs import UserCommand
from msprobe_core.workflow.request import Request
from msprobe_core.workflow.result_folder import staging

_MOST_STEPS = 16  # that are recorded in full where traces cannot be compared
_BY_SIZE_ALONE = ("same_op", "own_code", "directed_error")  # rules that name no difference in the code or the setup
_SETTLED_BY_ISOLATION = ("beyond_bound", "result_differs")


def diagnose(
    target: UserCommand, golden: UserCommand, output: Path, options: list[str], say: Callable[[str], None]
) -> Comparison:
    """`options` go to `msprobe run`. The recordings are left in `runs` of the output folder."""
    with staging(output, ""):  # an earlier verdict must not pass for this one
        runs = output / "runs"
    if runs.exists():
        archive = archive_folder(output, runs.stat().st_mtime, "runs")
        archive.mkdir(parents=True, exist_ok=True)
        runs.rename(archive / "runs")
    runs.mkdir(parents=True)
    passes = Passes({"target": target, "golden": golden}, runs, options, say)
    return carry_out(replace(_decisive_comparison(passes, runs, say), output=output))


def _decisive_comparison(passes: Passes, runs: Path, say: Callable[[str], None]) -> Request:
    golden_trace = passes.trace_golden()
    if not find_traces(golden_trace):
        raise MsprobeError(
            f"The golden program ran no model with weights. See {golden_trace}.log, or use `msprobe run`."
        )
    traces = Request(target=passes.trace_target(golden_trace), golden=golden_trace)
    traced = carry_out(replace(traces, output=runs / "traces")).details
    assert traced.trace is not None
    steps = steps_to_record(traced, traced.trace)
    if not traced.causes and any(doubt.reason in NEEDS_DUMPS for doubt in traced.doubts):
        steps = range(steps[0], min(steps[0] + _MOST_STEPS, traced.trace.last + 1))
    if not steps:
        return traces
    say(
        f"step {traced.causes[0].step} differs: {traced.causes[0].message}"
        if traced.causes
        else "the traces show no cause"
    )
    golden_steps = range(steps.start + traced.trace.golden_offset, steps.stop + traced.trace.golden_offset)
    golden = passes.record("golden", "golden", golden_steps)
    repeats = _holds_traced_gradients(golden, golden_trace)
    if traced.causes and not repeats and (varying := _trace_again(passes, golden_trace, golden_steps)):
        return varying

    amend = partial(_with_traces, traced, steps, runs / "traces" / PAGE)
    dumps = Request(target=passes.record("target", "target", steps), golden=golden, amend=amend)
    recorded = carry_out(dumps).details
    if recorded.causes and not traced.causes and not repeats:
        again = Request(target=passes.record("golden", "golden_again", golden_steps, "again"), golden=golden)
        if carry_out(again).causes:
            return replace(again, amend=_as_variation)
    if _needs_isolation(recorded) and golden_steps == steps:  # isolation finds the golden step by its number
        tensors = passes.record("golden", "golden_tensors", steps, "with its tensors", ["--task", "tensor"])
        isolated = passes.record("target", "isolated", steps, "in isolation", ["--isolate", str(tensors.absolute())])
        dumps = replace(dumps, target=isolated, golden=tensors)
        recorded = carry_out(dumps).details
    # The traces' page shows a cause that only they have seen.
    return traces if traced.causes and recorded.causes[0] is traced.causes[0] else dumps


def _with_traces(traced: Verdict, steps: range, page: Path, verdict: Verdict) -> Verdict:
    """The traces answer for the steps that were not recorded in full, and for the weights' drift before those."""
    assert traced.trace is not None
    if steps[0] > traced.trace.first and not any(cause.rule == "weight" for cause in traced.causes):
        verdict.causes = [cause for cause in verdict.causes if cause.rule != "weight"]
    verdict.causes = verdict.causes or list(traced.causes)
    has_all_steps = len(steps) > traced.trace.last - traced.trace.first
    for doubt in traced.doubts:
        if doubt.reason not in NEEDS_DUMPS:
            verdict.doubts.append(doubt)
        elif not (has_all_steps or verdict.causes):
            message = f"only steps {steps[0]} to {steps[-1]} were compared, since {doubt.message}"
            verdict.doubts.append(Doubt("missing_steps", message, "record later ones with `msprobe run --step`"))
    if traced.trace.clean_until >= traced.trace.first and not any(d.reason in NEEDS_DUMPS for d in traced.doubts):
        clean = f"nothing differs beyond rounding in steps {traced.trace.first} to {traced.trace.clean_until}"
        verdict.notes.append(f"{clean} of the traces; the curves are in {page}")
    return verdict


def _needs_isolation(verdict: Verdict) -> bool:
    if verdict.layout is not None or len({part.step for part in verdict.parts}) > 1:
        return False
    if not verdict.causes:
        return bool(verdict.doubts) and verdict.doubts[0].reason in _SETTLED_BY_ISOLATION
    first = verdict.causes[0]
    return first.rule in _BY_SIZE_ALONE or (first.rule == "loss" and not first.record)


def _holds_traced_gradients(dump: Path, trace: Path) -> bool:
    """Whether the second run of a program has given its optimizers the gradients of the first, to the last digit."""
    traces, found = find_traces(trace), []
    places = find_dumps(dump) if any(dump.glob("step*")) else []
    for place in places:
        with closing(TraceReader(traces[place.rank])) as reader:
            traced = reader.read(place.step).readings[:, GRADIENT, -1] if place.step in reader.places else np.zeros(0)
        norms = [leaf.norm for call in read_dump(place.path).calls for leaf in call.tensors("gradients")]
        found.append(any(norms) and bool(np.isin(np.array(norms, np.float32), traced).all()))
    return bool(found) and all(found)


def _trace_again(passes: Passes, first: Path, steps: range) -> Request | None:
    """The comparison that shows what varies between two runs of the golden program; None if only rounding does."""
    again = passes.trace_golden("golden_again", steps[-1])
    result = compare(again, first, steps=f"0-{steps[-1]}") if find_traces(again) else None
    if result is None or (result.details.trace and result.details.trace.golden_offset):
        raise MsprobeError(
            "The golden program does not repeat itself: its second run began where the first had left off."
            " Keep it from resuming from its own checkpoints."
        )
    return Request(target=again, golden=first, steps=[f"0-{steps[-1]}"], amend=_as_variation) if result.causes else None


def _as_variation(verdict: Verdict) -> Verdict:
    """A difference between two runs of the golden program is nothing to blame the target for."""
    cause = verdict.causes[0]
    message = f"the golden program does not repeat itself: in step {cause.step} of its second run, {cause.message}"
    remedy = "seed all its random generators, also those of its data loader order, and diagnose again"
    verdict.causes, verdict.doubts = [], [Doubt("not_repeatable", message, remedy)]
    if verdict.trace is not None:
        verdict.trace.scripts = None  # there is no step to record next
    return verdict
