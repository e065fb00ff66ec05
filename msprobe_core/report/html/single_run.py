"""report.html for one dump: its structure, its magnitudes, and where NaN or Inf first appears."""

import math
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.nonfinite import Origin, first_nonfinite, trace_nonfinite, unseen_values
from msprobe_core.compare.pair.estimate import is_masked
from msprobe_core.compare.pair.run import Side
from msprobe_core.compare.pair.vocabulary import Vocabulary
from msprobe_core.compare.verdict import Cause
from msprobe_core.dump.locations import Location
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump
from msprobe_core.plugins import Plugins
from msprobe_core.report.html.cards import cards_of
from msprobe_core.report.html.cause_details import CauseContext, lone_context
from msprobe_core.report.html.excerpts import Label, Place, is_full, label, within_budget
from msprobe_core.report.html.run_data import RunData
from msprobe_core.report.html.shell import pack, write_html


class Survey:
    """Reads the dumps of one run, one at a time. If it `stops`, then after the first step that has NaN or Inf."""

    def __init__(self, locations: Sequence[Location], plugins: Plugins, stops: bool = False) -> None:
        self._plugins = plugins
        self._vocabularies: dict[int, Vocabulary] = {}
        self._runs: list[Label] = []
        self._tables: dict[Place, bytes] = {}
        self._outcomes: dict[Place, str] = {}
        self._figures: dict[Place, dict[str, float]] = {}
        self._contexts: dict[tuple[int, str], CauseContext] = {}
        self.records = 0
        self.has_values = False
        self.doubts: list[Doubt] = []
        self.origins: list[Origin] = []
        """Where NaN or Inf is made in the first step that has any, the earliest first."""
        self.causes: list[Cause] = []
        """One for each origin."""
        for step, ranks in groupby(sorted(locations), key=lambda location: location.step):
            origins = trace_nonfinite((location.rank, self._read(location)) for location in ranks)
            if not self.origins:
                self.origins, self.causes = origins, [self._cause(origin, step) for origin in origins]
            if stops and origins:
                break

    def write_page(self, path: Path) -> None:
        order = [(cause.step, cause.rank) for cause in self.causes] + list(self._tables)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_html(
            path,
            "single.html.jinja",
            survey=self,
            runs=self._runs,
            outcomes=self._outcomes,
            figures=self._figures,
            tables=within_budget({place: self._tables[place] for place in order}),
            pictures={},
            **cards_of(self.causes, lambda cause: self._contexts[cause.rank, cause.record]),
        )

    def _read(self, location: Location) -> Dump:
        dump, place = read_dump(location.path), (location.step, location.rank)
        vocabulary = self._vocabularies[location.rank] = Vocabulary(self._plugins.api_registries(dump.framework))
        records, doubts = sum(not call.is_frame for call in dump.calls), unseen_values(dump, *place)
        has_nonfinite = bool(first_nonfinite(dump))
        if (has_nonfinite and not self.origins) or not is_full(self._tables):
            table = RunData(Side(dump, vocabulary), dump.calls, dump.calls).table()
            self._tables[place] = pack({"target": table, "step": place[0], "rank": place[1], "records": [records]})
        self._outcomes[place] = "nonfinite" if has_nonfinite else "inconclusive" if doubts else "finite"
        self._figures[place] = _largest_values(dump)
        self._runs = self._runs or [label(dump)]
        self.records += records
        self.has_values |= all(doubt.reason != "no_statistics" for doubt in doubts)
        self.doubts += doubts
        return dump

    def _cause(self, origin: Origin, step: int) -> Cause:
        call = origin.call
        self._contexts[origin.rank, call.name] = lone_context(call, self._vocabularies[origin.rank])
        return Cause(
            step=step,
            rank=origin.rank,
            phase=origin.phase,
            module=call.module,
            record=call.name,
            golden_record=None,
            source=call.source,
            input_error=0.0,
            output_error=0.0,
            row=origin.leaf.row,
            message=origin.message,
        )


def _largest_values(dump: Dump) -> dict[str, float]:
    """The largest finite size among the outputs, and among the gradients."""
    largest: dict[str, float] = {}
    for call in dump.calls:
        kind = "gradients" if call.is_backward else "outputs"
        for leaf in call.tensors("output"):
            if leaf.is_float and not (is_masked(leaf) or leaf.uninitialised):
                sizes = (abs(value) for value in leaf.statistics[:2] if value is not None and math.isfinite(value))
                largest[kind] = max([largest.get(kind, 0.0), *sizes])
    return largest
