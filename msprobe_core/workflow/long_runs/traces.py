"""`msprobe compare` on two traces."""

from contextlib import ExitStack
from pathlib import Path

from msprobe_core.compare.combine.outcomes import derive_outcomes
from msprobe_core.compare.traces.course import Course
from msprobe_core.compare.traces.judgement import TraceComparison
from msprobe_core.compare.verdict import Verdict
from msprobe_core.dump.trace import find_traces
from msprobe_core.errors import MsprobeError
from msprobe_core.io.json_output import encode_json
from msprobe_core.record.config import Selection
from msprobe_core.report import PAGE
from msprobe_core.workflow import Comparison
from msprobe_core.workflow.request import Request
from msprobe_core.workflow.result_folder import VERDICT, staging

_OF_DUMPS = """noise reference max_error data_mapping cell_mapping layer_mapping api_mapping write_mapping config xlsx
diff_analyze"""


def compare_traces(request: Request) -> Comparison:
    with ExitStack() as stack:
        stage = None if request.output is None else stack.enter_context(staging(request.output, request.suffix))
        comparison = TraceComparison(Selection.parse(list(request.steps), "--step"), request.exact)
        comparison.add_ranks(*_files(request), Selection.parse(list(request.ranks), "--rank"))
        course, verdict = comparison.conclude(), comparison.verdict
        verdict = request.amend(verdict) if request.amend else verdict
        derive_outcomes(verdict)
        if stage is not None:
            write_result(stage.folder, verdict, course, request.target, request.golden)
    return Comparison(verdict, {}, {}, request)


def write_result(folder: Path, verdict: Verdict, course: Course, target: Path, golden: Path) -> None:
    from msprobe_core.report.html.long_runs import write_page

    write_page(folder / PAGE, verdict, course, (target.absolute().name, golden.absolute().name))
    (folder / VERDICT).write_bytes(encode_json(verdict, indent=1))


def _files(request: Request) -> tuple[dict[int, Path], dict[int, Path]]:
    target, golden = find_traces(request.target), find_traces(request.golden)
    if not (target and golden):
        traced, other = (request.target, request.golden) if target else (request.golden, request.target)
        raise MsprobeError(f"{traced} is a trace and {other} is not. Check the path, or record both with --task trace.")
    for option in _OF_DUMPS.split():
        if getattr(request, option):
            raise MsprobeError(f"--{option} is for dumps, and these are traces. Leave it out.")
    return target, golden
