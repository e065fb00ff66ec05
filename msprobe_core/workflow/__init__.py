"""Compare two runs from start to end: plan the work, diagnose each step and rank, judge, and write the results.

This module is light: a training script imports it along with the debugger.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msprobe_core.account import Doubt, Outcome, is_clear
from msprobe_core.compare.verdict import Cause, Coverage, Verdict
from msprobe_core.errors import MsprobeError
from msprobe_core.report import PAGE
from msprobe_core.workflow.request import PathLike, Request

if TYPE_CHECKING:
    import pandas

    from msprobe_core.compare.combine.layers import Layer
    from msprobe_core.report.html.comparison import InlinePage
    from msprobe_core.report.precision_plan import PrecisionPlan

__all__ = ["Comparison", "compare"]

_NO_MODELS = (
    "A precision plan is checked by running the models with some modules exchanged, so it needs both as modules of"
    " PyTorch or MindSpore, in this process. Give those to `msprobe.compare_models`. Without them, `layers()`"
    " estimates the `effect` of the modules that the runs show."
)


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare` and `compare_models`. Printing it shows the verdict.

    It is true only for `identical` and `close`, so `assert result, result` is a whole test.
    """

    details: Verdict
    """All that verdict.json holds: as attributes, and by key as plain JSON values."""
    code: dict[str, str]
    """The text of each cause's source line, by `file:line`, as the dump has it."""
    tables: dict[tuple[int, int], Path]
    """The CSV file of each step and rank; empty without an output folder."""
    _request: Request = field(compare=False)
    _errors: Mapping[tuple[int, int], Sequence[float]] = field(default_factory=dict, compare=False)
    _layers: Sequence[Layer] = field(default=(), compare=False)
    _planner: Callable[[float, Iterable[Any] | None], PrecisionPlan] | None = field(default=None, compare=False)
    _golden_code: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def verdict(self) -> Outcome:
        return self.details.verdict

    @property
    def causes(self) -> list[Cause]:
        return self.details.causes

    @property
    def doubts(self) -> list[Doubt]:
        return self.details.doubts

    @property
    def coverage(self) -> Coverage:
        return self.details.coverage

    def rows(self) -> pandas.DataFrame:
        """The rows of all tables, with their `step`, `rank` and `error`. Without the files, it compares again."""
        from msprobe_core.report.tables.dataframe import read_frame

        if self.details.trace is not None:
            raise MsprobeError("A comparison of traces has no rows. Record a step in full, and compare that.")
        with self._written() as result:
            return read_frame(result.tables, result._errors)

    def report(self) -> InlinePage:
        """The whole page, for a notebook to show. Without the files, it compares again."""
        from msprobe_core.report.html.comparison import InlinePage

        with self._written() as result:
            assert result._request.output is not None
            return InlinePage(result._request.output / PAGE)

    @property
    def _has_files(self) -> bool:
        """False too once a later comparison has taken the output folder."""
        return bool(self.tables) and all(path.is_file() for path in self.tables.values())

    @contextmanager
    def _written(self) -> Iterator[Comparison]:
        if self._has_files:
            yield self
            return
        # A cluster writes where it can read, which the temporary folder of this machine need not be.
        with tempfile.TemporaryDirectory(prefix="msprobe-") as folder:
            plain = replace(self._request, xlsx=False, diff_analyze=False, write_mapping=None, scheduler=None)
            yield carry_out(replace(plain, output=Path(folder)))

    def layers(self) -> pandas.DataFrame:
        """Each module's own error beside the error at its output, the worst first.

        `effect` is the error that the module alone gives the model's outputs.
        `basis` is `isolated` where the module ran on the golden inputs, and `estimated` where it did not.
        """
        from msprobe_core.report.tables.dataframe import layers_frame

        return layers_frame(self._layers)

    def precision_plan(self, max_error: float, batches: Iterable[Any] | None = None) -> PrecisionPlan:
        """The modules to keep as in the golden model, in few bytes, so that the outputs are within `max_error`.

        `batches` take the place of the comparison's inputs. Each is like `inputs`, and the error is met on each.
        The models run again, as they are now, and are left unchanged.
        """
        from msprobe_core.report.html.comparison import add_plan
        from msprobe_core.report.precision_plan import write_precision_plan

        if self._planner is None:
            raise MsprobeError(_NO_MODELS)
        plan = self._planner(max_error, batches)
        if self._request.output is not None:
            write_precision_plan(self._request.output, plan)
            if self._has_files:
                add_plan(self._request.output / PAGE, plan)
        return plan

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy holds no models."""
        return vars(self) | {"_planner": None}

    def __bool__(self) -> bool:
        return is_clear(self.verdict)

    def __str__(self) -> str:
        from msprobe_core.report.terminal import verdict_text

        return verdict_text(self.details, self._request.output, self.code)

    def __repr__(self) -> str:
        if self.causes:
            cause = self.causes[0]
            return f"<Comparison: {self.verdict}, first cause in {cause.module!r}: {cause.message!r}>"
        if self.doubts:
            return f"<Comparison: {self.verdict}, first doubt: {str(self.doubts[0])!r}>"
        return f"<Comparison: {self.verdict}>"

    def _repr_html_(self) -> str:
        from msprobe_core.report.html.comparison import verdict_html

        return verdict_html(self.details, self.code, self._golden_code)


def compare(
    target: PathLike,
    golden: PathLike,
    output: PathLike | None = None,
    *,
    noise: PathLike | None = None,
    reference: PathLike | None = None,
    exact: bool = False,
    max_error: float | None = None,
    steps: int | str | Iterable[int | str] = (),
    ranks: int | str | Iterable[int | str] = (),
    data_mapping: PathLike | Mapping[str, str] | None = None,
    cell_mapping: PathLike | None = None,
    layer_mapping: PathLike | None = None,
    api_mapping: PathLike | None = None,
    write_mapping: PathLike | None = None,
    config: PathLike | None = None,
    xlsx: bool = False,
    diff_analyze: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
) -> Comparison:
    """Compare two dumps. Each path is a dump.json, a rank folder, a step folder or a whole dump.

    The keywords are the options of `msprobe compare`. Nothing is printed, and without `output` no result is written.
    Bad input raises `MsprobeError`.
    """
    request = Request(
        target=Path(target),
        golden=Path(golden),
        output=None if output is None else Path(output),
        noise=None if noise is None else Path(noise),
        reference=None if reference is None else Path(reference),
        exact=exact,
        max_error=max_error,
        steps=[steps] if isinstance(steps, int | str) else list(steps),
        ranks=[ranks] if isinstance(ranks, int | str) else list(ranks),
        data_mapping=data_mapping,
        cell_mapping=cell_mapping,
        layer_mapping=layer_mapping,
        api_mapping=api_mapping,
        write_mapping=None if write_mapping is None else Path(write_mapping),
        config=None if config is None else Path(config),
        xlsx=xlsx,
        diff_analyze=diff_analyze,
        workers=workers,
        scheduler=scheduler,
    )
    return carry_out(request)


def carry_out(request: Request) -> Comparison:
    from msprobe_core.dump.trace import find_traces

    if find_traces(request.target) or find_traces(request.golden):
        from msprobe_core.workflow.long_runs.traces import compare_traces

        return compare_traces(request)
    from msprobe_core.workflow.coordinator import run

    return run(request)
