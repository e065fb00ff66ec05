"""What a worker does for one step of one rank: examine it, and finish its files once the verdict is known."""

import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from msprobe_core.account import Outcome
from msprobe_core.compare.align.jobs import Job
from msprobe_core.compare.align.shapes import OtherShape, other_shape
from msprobe_core.compare.combine.attention import add_attention_reasons
from msprobe_core.compare.combine.diagnosis import Diagnosis, Rules
from msprobe_core.compare.combine.findings import Findings, condense
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.calls import CallReader
from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump
from msprobe_core.dump.stacks import source_lines
from msprobe_core.errors import MsprobeError
from msprobe_core.plugins import Plugins
from msprobe_core.report.beyond_rounding import ObservedColumns
from msprobe_core.report.tables import table
from msprobe_core.report.tables.results import Marks, Settlement
from msprobe_core.report.tables.rows import Outline, TableRows
from msprobe_core.workflow.postprocess import postprocessed

if TYPE_CHECKING:
    from msprobe_core.compare.pair.mapping.files import MappingRule, Mappings
    from msprobe_core.compare.pair.mapping.mapper import Mapper


@dataclass(frozen=True, kw_only=True)
class Order:
    """The input of one worker task."""

    job: Job
    exact: bool
    mappings: "Mappings | None"
    write_mapping: Path | None
    draft: Path | None
    """Where the table goes until the verdict settles its results; None if no files are wanted."""
    with_outline: bool
    with_weights: bool
    """Whether there is another step, against which the weights' updates are judged."""
    config: Path | None = None
    alike: tuple[bool, bool] | None = None
    """Whether the runs have the same ranks, and as many steps. None to compare the dumps whatever their shapes."""


@dataclass
class Examined:
    """The result of one worker task. It holds no tensors."""

    findings: Findings
    code: dict[str, str]
    golden_code: dict[str, str]
    suspects: list[Cause]
    excerpt: bytes = b""
    marks: Marks = field(default_factory=Marks)
    outline: Outline = field(default_factory=list)
    unused: "dict[MappingRule, str]" = field(default_factory=dict)


def examine(order: Order, plugins: Plugins | None = None) -> Examined | OtherShape:
    try:
        with _gc_paused():
            return _examine(order, plugins or Plugins())
    except (MsprobeError, OSError):
        raise
    except Exception as error:  # no check foresees every kind of damage, and it must not cost the other ranks
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise MsprobeError(
            f"{order.job.target.path} and {order.job.golden.path} could not be diagnosed: {error!r:.200} in"
            f" {Path(place.filename).name}, line {place.lineno}. If neither dump is damaged, please report this."
        ) from error


def _diagnose(order: Order, plugins: Plugins, mapper: "Mapper | None") -> Diagnosis | OtherShape:
    job = order.job

    def read(place: Location, run: str, reader: CallReader | None = None) -> Dump:
        return postprocessed(read_dump(place.path, reader), run, order.config)

    rules = Rules(order.exact, as_loaded=job.as_loaded, overrides=mapper)
    if job.whole is not None:
        from msprobe_core.workflow.aligning import diagnose_round

        return diagnose_round(job.whole, read, order.mappings, plugins, rules)
    reader = CallReader()
    target, golden = read(job.target, "target", reader), read(job.golden, "golden", reader)
    alike = None if target.header.isolated else order.alike  # it was given this very golden dump's values
    if alike is not None and (found := other_shape(target, golden, *alike)) is not None:
        return found
    noise, reference = (
        None if place is None else read(place, "golden", reader) for place in (job.noise, job.reference)
    )
    del reader  # the pairing can use the room of its tables
    return Diagnosis(target, golden, plugins, replace(rules, noise=noise, reference=reference))


def _examine(order: Order, plugins: Plugins) -> Examined | OtherShape:
    mapper = None
    if order.mappings is not None:
        from msprobe_core.compare.pair.mapping.mapper import Mapper

        mapper = Mapper(order.mappings)
    if isinstance(diagnosis := _diagnose(order, plugins, mapper), OtherShape):
        return diagnosis
    examined = _summarise(diagnosis, order)
    if order.draft is not None:
        from msprobe_core.report.html.comparison import excerpt

        rows, observed = TableRows(diagnosis.pairing, mapper.rows if mapper else {}), ObservedColumns(diagnosis)
        examined.marks = table.write_draft(order.draft, rows, observed, plugins.metric_columns())
        examined.outline = rows.outline() if order.with_outline else []
        examined.excerpt = excerpt(observed, order.job.target.step, order.job.target.rank)
    if order.write_mapping is not None:
        from msprobe_core.compare.pair.mapping.files import write_mapping

        write_mapping(order.write_mapping, diagnosis.pairing, diagnosis.layout)
    examined.unused = mapper.unused if mapper else {}
    return examined


def _summarise(diagnosis: Diagnosis, order: Order) -> Examined:
    findings = condense(diagnosis, order.job.target.step, order.job.target.rank, order.with_weights)
    if order.job.whole is not None:
        from msprobe_core.compare.combine.aligned import AlignedDiagnosis

        cast(AlignedDiagnosis, diagnosis).complete(findings)
    else:
        add_attention_reasons(findings, diagnosis)
    sources = {candidate.cause.source for candidate in findings.candidates} | {
        weight.source for weight in findings.weights.values()
    }
    golden_sources = {candidate.cause.golden_source for candidate in findings.candidates}
    code = _code(diagnosis.target, sources), _code(diagnosis.golden, golden_sources)
    return Examined(findings, *code, [cause for _, cause in diagnosis.findings])


def _code(dump: Dump, sources: set[str]) -> dict[str, str]:
    """An experiment may go on to blame another line of an isolated run."""
    stacks = {id(call.stack): call.stack for call in dump.calls} if sources else {}
    lines = source_lines({frame for stack in stacks.values() for frame in stack})
    return {source: line for source, line in lines.items() if source in sources or dump.header.isolated}


@contextmanager
def _gc_paused() -> Iterator[None]:
    """A diagnosis makes millions of objects and frees none, so collecting meanwhile only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def finish(
    draft: Path,
    path: Path,
    marks: Marks,
    suspects: list[Cause],
    causes: list[Cause],
    outcome: Outcome,
    xlsx: bool,
    outline: Outline | None,
) -> list[dict[str, Any]]:
    """Write the table at `path`, and its other forms beside it. Returns the causes as `--diff_analyze` lists them."""
    table.settle(draft, path, marks, Settlement(suspects, causes, outcome))
    if xlsx:
        from msprobe_core.report.tables.xlsx import write_xlsx

        write_xlsx(path.with_suffix(".xlsx"), {"Sheet": table.read_rows(path)})
    if outline is None:
        return []
    from msprobe_core.report.tables.diff_analyze import write_records

    return write_records(path.with_suffix(".json"), path, outline, causes)
