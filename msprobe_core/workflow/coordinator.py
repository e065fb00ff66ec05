"""Hand out the steps and ranks, join what comes back into a verdict, and write the results."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from msprobe_core.account import Doubt
from msprobe_core.compare.align.jobs import Job, Plan, plan, plan_assembled
from msprobe_core.compare.align.shapes import OtherShape
from msprobe_core.compare.combine.findings import Findings
from msprobe_core.compare.combine.judgement import judge
from msprobe_core.compare.combine.layers import Layer, ranked
from msprobe_core.compare.combine.max_error import apply_max_error
from msprobe_core.compare.combine.outcomes import derive_outcomes
from msprobe_core.compare.verdict import Part, Verdict
from msprobe_core.errors import CannotAlign, MsprobeError
from msprobe_core.io.json_output import encode_json
from msprobe_core.io.portable_paths import with_portable_paths
from msprobe_core.plugins import Plugins
from msprobe_core.record.config import Selection
from msprobe_core.report import PAGE
from msprobe_core.report.progress import progress_bar
from msprobe_core.report.tables.layers import write_layers
from msprobe_core.workflow import Comparison
from msprobe_core.workflow.processes import Outcomes, Result, run_tasks
from msprobe_core.workflow.request import Request
from msprobe_core.workflow.result_folder import VERDICT, Staging, staging
from msprobe_core.workflow.sizing import count_workers
from msprobe_core.workflow.worker import Examined, Order, examine, finish

if TYPE_CHECKING:
    from msprobe_core.compare.pair.mapping.files import Mappings

Place = tuple[int, int]
Results = dict[Job, Examined | OtherShape | MsprobeError]
Runner = Callable[[Sequence[Callable[[], Any]]], Outcomes[Any]]


def run(request: Request) -> Comparison:
    with ExitStack() as stack:
        stage = None if request.output is None else stack.enter_context(staging(request.output, request.suffix))
        planned = _plan(request, plan)
        jobs, mappings = planned.jobs, _mappings(request)
        _check_mapping_path(request.write_mapping)
        runner: Runner
        if request.scheduler is None:
            runner, plugins = partial(run_tasks, workers=count_workers(jobs, request.workers)), Plugins()
            if stage is not None and len(jobs) > 1:
                import_module("msprobe_core.report.html.comparison")  # once, and not in each forked worker
        else:
            from msprobe_core.workflow.cluster import connect

            cluster = stack.enter_context(connect(request.scheduler))
            cluster.check([place.path.parent for place in jobs[0][:4] if place], stage and stage.folder)
            runner, plugins = cluster.run_tasks, None

        def compare_jobs(some: list[Job], every: list[Job], alike: tuple[bool, bool] | None) -> Results:
            orders = (_order(request, mappings, stage, job, every) for job in some)
            tasks = [partial(examine, replace(order, alike=alike), plugins) for order in orders]
            return dict(zip(some, _gather(runner, tasks, "Comparing")))

        (_, notes, doubts, *_), outcomes = _compare(request, planned, compare_jobs)
        examined = {job: outcome for job, outcome in outcomes.items() if isinstance(outcome, Examined)}
        if not examined and not any(isinstance(outcome, CannotAlign) for outcome in outcomes.values()):
            raise next(outcome for outcome in outcomes.values() if isinstance(outcome, MsprobeError))
        findings = [
            outcome.findings if isinstance(outcome, Examined) else _unread(job, outcome)
            for job, outcome in outcomes.items()
        ]
        verdict = judge(findings, _unused_rules(list(examined.values())) + notes, request.exact, doubts)
        verdict = request.amend(verdict) if request.amend else verdict
        _shorten_paths(verdict)
        if request.max_error is not None:
            apply_max_error(verdict, float(request.max_error))
        derive_outcomes(verdict)
        first_step = min((job.target.step for job in examined), default=0)
        in_dumps = (layer for found in findings if found.part.step == first_step for layer in found.layers)
        layers = ranked([*in_dumps, *request.more_layers])
        tables = {} if stage is None else _write(request, stage, verdict, layers, examined, runner)
    sources = {cause.source for cause in verdict.causes}
    code = {at: line for result in examined.values() for at, line in result.code.items() if at in sources}
    errors = {(job.target.step, job.target.rank): result.marks.errors for job, result in examined.items()}
    golden_code = {at: line for result in examined.values() for at, line in result.golden_code.items()}
    return Comparison(verdict, code, tables, request, errors, layers, _golden_code=golden_code)


def _shorten_paths(verdict: Verdict) -> None:
    """A message about a file that cannot be read names that file."""
    verdict.notes = list(map(with_portable_paths, verdict.notes))
    verdict.doubts = [
        msgspec.structs.replace(doubt, message=with_portable_paths(doubt.message)) for doubt in verdict.doubts
    ]


def _compare(
    request: Request, planned: Plan, compare_jobs: Callable[[list[Job], list[Job], tuple[bool, bool] | None], Results]
) -> tuple[Plan, Results]:
    """Rank by rank, unless a worker finds the runs to be of different shape and aligning them bears that out."""
    outcomes = compare_jobs(planned.jobs, planned.jobs, (planned.same_ranks, planned.same_steps))
    unlike = {job: outcome for job, outcome in outcomes.items() if isinstance(outcome, OtherShape)}
    if not unlike:
        return planned, outcomes
    assembled = _plan(request, plan_assembled)
    aligned = compare_jobs(assembled.jobs, assembled.jobs, None)
    is_needed = any(isinstance(result, Examined) and result.findings.needs_layout for result in aligned.values())
    if is_needed or any(reason.is_certain for reason in unlike.values()):
        return assembled, aligned
    again = [job for job in planned.jobs if job in unlike or (job is planned.jobs[0] and request.write_mapping)]
    return planned, outcomes | compare_jobs(again, planned.jobs, None)


def _plan(request: Request, planner: Callable[..., Plan]) -> Plan:
    steps, ranks = Selection.parse(list(request.steps), "--step"), Selection.parse(list(request.ranks), "--rank")
    target, golden, noise, reference = request.target, request.golden, request.noise, request.reference
    if request.scheduler is not None:  # the workers have their own working folders
        target, golden = target.absolute(), golden.absolute()
        noise, reference = noise and noise.absolute(), reference and reference.absolute()
    return planner(target, golden, noise, steps, ranks, reference)


def _check_mapping_path(path: Path | None) -> None:
    if path is not None and path.exists():
        raise MsprobeError(f"{path} exists, and may hold your edits. Remove it or give another name.")
    if path is not None and not path.parent.is_dir():
        raise MsprobeError(f"There is no folder {path.parent} for the mapping file. Check the path.")


def _order(request: Request, mappings: "Mappings | None", stage: Staging | None, job: Job, jobs: list[Job]) -> Order:
    return Order(
        job=job,
        exact=request.exact,
        mappings=mappings,
        write_mapping=request.write_mapping.absolute() if request.write_mapping and job is jobs[0] else None,
        draft=stage and _draft(stage, job),
        config=request.config and request.config.absolute(),
        with_outline=request.diff_analyze,
        with_weights=jobs[0].target.step != jobs[-1].target.step,
    )


def _mappings(request: Request) -> "Mappings | None":
    sources = request.data_mapping, request.cell_mapping, request.layer_mapping, request.api_mapping
    if all(source is None for source in sources) and not request.unpaired_layers:
        return None
    from msprobe_core.compare.pair.mapping.files import read_mappings

    return replace(read_mappings(*sources), unpaired_layers=frozenset(request.unpaired_layers))


def _gather(runner: Runner, tasks: Sequence[Callable[[], Result]], doing: str) -> list[Result | MsprobeError]:
    by_position = {}
    with closing(runner(tasks)) as outcomes, progress_bar(doing, len(tasks), forks=True) as advance:
        for position, outcome in outcomes:
            by_position[position] = outcome
            advance()
    return [by_position[position] for position in range(len(tasks))]


def _unread(job: Job, error: object) -> Findings:
    part = Part(step=job.target.step, rank=job.target.rank)
    if isinstance(error, CannotAlign):
        return Findings(part, doubts=[Doubt("not_aligned", str(error))])
    return Findings(part, doubts=[Doubt("unreadable", f"not compared. {error}")])


def _unused_rules(examined: list[Examined]) -> list[str]:
    """A rule may be meant for another rank or step, so only those that decided nothing anywhere are reported."""
    unused = [
        f"{rule.place} has no effect: {reason}"
        for first in examined[:1]
        for rule, reason in first.unused.items()
        if all(rule in result.unused for result in examined)
    ]
    if len(unused) > 2:
        unused[2:] = [f"{len(unused) - 2} more lines of the mapping files have no effect"]
    return unused


def _draft(stage: Staging, job: Job) -> Path:
    return stage.drafts / f"step{job.target.step}_{'assembled' if job.whole else job.target.rank}"


def _table_name(request: Request, job: Job, several_steps: bool, stamp: str) -> str:
    """As mindstudio-probe names them, with the step added where there are several."""
    kind = "debug_" if job.target.path.name == "debug.json" else ""
    step = f"_step{job.target.step}" if several_steps else ""
    rank = f"_rank{job.target.rank}" if not request.target.is_file() and job.whole is None else ""
    return f"{kind}compare_result{request.suffix}{step}{rank}_{stamp}.csv"


def _write(
    request: Request,
    stage: Staging,
    verdict: Verdict,
    layers: list[Layer],
    examined: dict[Job, Examined],
    runner: Runner,
) -> dict[Place, Path]:
    from msprobe_core.report.html.comparison import write_page

    outcomes = {(part.step, part.rank): part.verdict for part in verdict.parts}
    several_steps = len({step for step, _ in outcomes}) > 1
    names, excerpts, tasks = {}, {}, []
    for job, result in examined.items():
        place = job.target.step, job.target.rank
        names[place], excerpts[place] = _table_name(request, job, several_steps, stage.stamp), result.excerpt
        causes = [cause for cause in verdict.causes if verdict.part_of(cause) == place]
        files = _draft(stage, job), stage.folder / names[place]
        outline = result.outline if request.diff_analyze else None
        tasks.append(
            partial(finish, *files, result.marks, result.suspects, causes, outcomes[place], request.xlsx, outline)
        )
    suspects = [candidate.cause for result in examined.values() for candidate in result.findings.candidates]
    write_page(stage.folder / PAGE, verdict, excerpts, layers, suspects, request.names)
    write_layers(stage.folder, layers)
    entries = []
    for outcome in _gather(runner, tasks, "Writing"):
        if isinstance(outcome, MsprobeError):
            raise MsprobeError(f"A table could not be written. {outcome}")
        entries += outcome
    if request.diff_analyze:
        from msprobe_core.report.tables.diff_analyze import write_causes

        write_causes(stage.folder / f"diff_analyze_{time.time_ns()}.json", entries)
    (stage.folder / VERDICT).write_bytes(encode_json(verdict, indent=1))
    return {place: stage.folder.parent / name for place, name in names.items()}
