"""Hand out the steps and ranks, join what comes back into a verdict, and write the results."""

import time
from collections.abc import Callable, Container, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msprobe_core.compare.align.jobs import Job, Plan, plan
from msprobe_core.compare.combine.findings import Findings
from msprobe_core.compare.combine.judgement import judge
from msprobe_core.compare.verdict import Part, Verdict
from msprobe_core.errors import MsprobeError
from msprobe_core.io.json_output import encode_json
from msprobe_core.plugins import Plugins
from msprobe_core.record.config import Selection
from msprobe_core.report import PAGE
from msprobe_core.report.progress import progress_bar
from msprobe_core.workflow.processes import Outcomes, Result, alongside, run_tasks
from msprobe_core.workflow.request import Request
from msprobe_core.workflow.result_folder import VERDICT, Staging, staging
from msprobe_core.workflow.sizing import count_workers
from msprobe_core.workflow.worker import Examined, Order, examine, finish

if TYPE_CHECKING:
    from msprobe_core.compare.pair.mapping.files import Mappings

Place = tuple[int, int]
Runner = Callable[[Sequence[Callable[[], Any]]], Outcomes[Any]]


def run(request: Request) -> tuple[Verdict, dict[str, str], dict[Place, Path], dict[Place, Sequence[float]]]:
    """The verdict, the text of its source lines, and for each step and rank its table and the errors of its rows."""
    with ExitStack() as stack:
        stage = None if request.output is None else stack.enter_context(staging(request.output, request.suffix))
        jobs, notes, doubts = _plan(request)
        orders = _orders(request, jobs, stage)
        runner: Runner
        if request.scheduler is None:
            workers, plugins = count_workers(jobs, request.workers), Plugins()
            runner = partial(run_tasks, workers=workers)
            if stage is not None:
                import_module("msprobe_core.report.html.comparison")  # once, and not in each forked worker
        else:
            from msprobe_core.workflow.cluster import connect

            cluster = stack.enter_context(connect(request.scheduler))
            cluster.check([place.path.parent for place in jobs[0][:4] if place], stage and stage.folder)
            runner, workers, plugins = cluster.run_tasks, 1, None
        spare_core = workers > len(jobs) == 1
        tasks = [partial(examine, replace(order, fork=spare_core), plugins) for order in orders]
        outcomes = _gather(runner, tasks, "Comparing")
        examined = {job: one for job, one in zip(jobs, outcomes) if isinstance(one, Examined)}
        if not examined:
            raise next(one for one in outcomes if isinstance(one, MsprobeError))
        findings = [
            one.findings if isinstance(one, Examined) else _unread(job, one) for job, one in zip(jobs, outcomes)
        ]
        verdict = judge(findings, _unused_rules(list(examined.values())) + notes, request.exact, doubts)
        tables = {} if stage is None else _write(request, stage, verdict, examined, runner, spare_core)
    sources = {cause.source for cause in verdict.causes}
    code = {at: line for one in examined.values() for at, line in one.code.items() if at in sources}
    return verdict, code, tables, {(job.target.step, job.target.rank): one.errors for job, one in examined.items()}


def _plan(request: Request) -> Plan:
    steps, ranks = Selection.parse(list(request.steps), "--step"), Selection.parse(list(request.ranks), "--rank")
    target, golden, noise, reference = request.target, request.golden, request.noise, request.reference
    if request.scheduler is not None:  # the workers have their own working folders
        target, golden = target.absolute(), golden.absolute()
        noise, reference = noise and noise.absolute(), reference and reference.absolute()
    return plan(target, golden, noise, cast("Container[int]", steps), cast("Container[int]", ranks), reference)


def _orders(request: Request, jobs: list[Job], stage: Staging | None) -> list[Order]:
    mappings = _mappings(request)
    if request.write_mapping is not None and request.write_mapping.exists():
        raise MsprobeError(f"{request.write_mapping} exists, and may hold your edits. Remove it or give another name.")
    if request.write_mapping is not None and not request.write_mapping.parent.is_dir():
        raise MsprobeError(f"There is no folder {request.write_mapping.parent} for the mapping file. Check the path.")
    several_steps = len({job.target.step for job in jobs}) > 1
    return [
        Order(
            job=job,
            exact=request.exact,
            mappings=mappings,
            write_mapping=request.write_mapping.absolute() if request.write_mapping and job is jobs[0] else None,
            draft=stage and _draft(stage, job),
            config=request.config and request.config.absolute(),
            with_outline=request.diff_analyze,
            with_weights=several_steps,
        )
        for job in jobs
    ]


def _mappings(request: Request) -> "Mappings | None":
    sources = request.data_mapping, request.cell_mapping, request.layer_mapping, request.api_mapping
    if all(source is None for source in sources):
        return None
    from msprobe_core.compare.pair.mapping.files import read_mappings

    return read_mappings(*sources)


def _gather(runner: Runner, tasks: Sequence[Callable[[], Result]], doing: str) -> list[Result | MsprobeError]:
    by_position = {}
    with closing(runner(tasks)) as outcomes, progress_bar(doing, len(tasks), forks=True) as advance:
        for position, outcome in outcomes:
            by_position[position] = outcome
            advance()
    return [by_position[position] for position in range(len(tasks))]


def _unread(job: Job, error: MsprobeError) -> Findings:
    part = Part(step=job.target.step, rank=job.target.rank, verdict="inconclusive")
    return Findings(part, notes=[f"not compared. {error}"])


def _unused_rules(examined: list[Examined]) -> list[str]:
    """A rule may be meant for another rank or step, so only those that decided nothing anywhere are reported."""
    unused = [
        f"{rule.place} has no effect: {reason}"
        for rule, reason in examined[0].unused.items()
        if all(rule in one.unused for one in examined)
    ]
    return unused[:2] + [f"{len(unused) - 2} more lines of the mapping files have no effect"] * (len(unused) > 2)


def _draft(stage: Staging, job: Job) -> Path:
    return stage.drafts / f"step{job.target.step}_rank{job.target.rank}"


def _table_name(request: Request, job: Job, several_steps: bool, stamp: str) -> str:
    """As the peer names them, with the step added where there are several."""
    kind = "debug_" * (job.target.path.name == "debug.json")
    step = f"_step{job.target.step}" * several_steps
    rank = f"_rank{job.target.rank}" * (not request.target.is_file())
    return f"{kind}compare_result{request.suffix}{step}{rank}_{stamp}.csv"


def _write(
    request: Request, stage: Staging, verdict: Verdict, examined: dict[Job, Examined], runner: Runner, fork: bool
) -> dict[Place, Path]:
    from msprobe_core.report.html.comparison import write_page

    outcomes = {(part.step, part.rank): part.verdict for part in verdict.parts}
    several_steps = len({step for step, _ in outcomes}) > 1
    names, excerpts, tasks = {}, {}, []
    for job, one in examined.items():
        place = job.target.step, job.target.rank
        names[place], excerpts[place] = _table_name(request, job, several_steps, stage.stamp), one.excerpt
        causes = [cause for cause in verdict.causes if (cause.step, cause.rank) == place]
        files = _draft(stage, job), stage.folder / names[place]
        outline = one.outline if request.diff_analyze else None
        tasks.append(partial(finish, *files, one.suspects, causes, outcomes[place], request.xlsx, outline))
    page = partial(write_page, stage.folder / PAGE, verdict, excerpts)
    entries = []
    for outcome in alongside(page, partial(_gather, runner, tasks, "Writing"), fork):
        if isinstance(outcome, MsprobeError):
            raise MsprobeError(f"A table could not be written. {outcome}")
        entries += outcome
    if request.diff_analyze:
        from msprobe_core.report.tables.diff_analyze import write_causes

        write_causes(stage.folder / f"diff_analyze_{time.time_ns()}.json", entries)
    (stage.folder / VERDICT).write_bytes(encode_json(verdict, indent=1))
    return {place: stage.folder.parent / name for place, name in names.items()}
