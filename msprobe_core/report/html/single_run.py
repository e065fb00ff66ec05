"""report.html for one dump: its structure, its magnitudes, and where NaN or Inf first appears."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from msprobe_core.compare.combine.nonfinite import Origin, first_nonfinite, trace_nonfinite
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump
from msprobe_core.plugins import Plugins
from msprobe_core.report.html.cards import cards_of
from msprobe_core.report.html.cause_details import CauseContext, lone_context
from msprobe_core.report.html.excerpts import Label, Place, label, within_budget
from msprobe_core.report.html.run_data import RunData
from msprobe_core.report.html.shell import pack, write_html


class Survey:
    """Reads the dumps of one run, one at a time."""

    def __init__(self, locations: Sequence[Location], plugins: Plugins) -> None:
        self._plugins = plugins
        self._vocabularies: dict[int, Vocabulary] = {}
        self._runs: list[Label] = []
        self._tables: dict[Place, bytes] = {}
        self._outcomes: dict[Place, str] = {}
        self._contexts: dict[tuple[int, str], CauseContext] = {}
        self.records = 0
        self.has_values = False
        self.notes: list[str] = []
        self.causes: list[Cause] = []
        """Where NaN or Inf is made in the first step that has any, the earliest first."""
        for step, ranks in groupby(sorted(locations), key=lambda location: location.step):
            origins = trace_nonfinite((location.rank, self._read(location)) for location in ranks)
            self.causes = self.causes or [self._cause(origin, step) for origin in origins]

    def write_page(self, path: Path) -> None:
        order = [(cause.step, cause.rank) for cause in self.causes] + list(self._tables)
        write_html(
            path,
            "single.html.jinja",
            survey=self,
            runs=self._runs,
            outcomes=self._outcomes,
            tables=within_budget({place: self._tables[place] for place in order}),
            **cards_of(self.causes, lambda cause: self._contexts[cause.rank, cause.record]),
        )

    def _read(self, location: Location) -> Dump:
        dump, step, rank = read_dump(location.path), location.step, location.rank
        vocabulary = self._vocabularies[rank] = Vocabulary(self._plugins.api_registries(dump.framework))
        run = RunData(Side(dump, vocabulary), dump.calls, dump.calls)
        records = sum(not call.is_frame for call in dump.calls)
        self._tables[step, rank] = pack({"target": run.table(), "step": step, "rank": rank, "records": [records]})
        self._outcomes[step, rank] = "nonfinite" if first_nonfinite(dump) else "finite"
        self._runs = self._runs or [label(dump)]
        self.records += records
        self.has_values = self.has_values or any(leaf.tensor.max is not None for leaf in run.leaves)
        self.notes += [f"step {step}, rank {rank} is incomplete: {problem}" for problem in dump.problems]
        return dump

    def _cause(self, origin: Origin, step: int) -> Cause:
        call = origin.call
        self._contexts[origin.rank, call.name] = lone_context(call, self._vocabularies[origin.rank])
        return Cause(
            step=step,
            rank=origin.rank,
            phase="backward" if call.is_backward else "optimizer" if call.region else "forward",
            module=call.module,
            record=call.name,
            golden_record=None,
            source=call.source,
            input_error=0.0,
            output_error=0.0,
            row=origin.leaf.row,
            message=origin.message,
        )
