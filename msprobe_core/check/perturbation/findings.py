"""The file free_benchmark.csv, which all ranks share, and one rank's ranking of its unstable ops."""

import csv
import io
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from msprobe_core.check.perturbation.rerun import Sensitivity
from msprobe_core.io.cells import as_text, printable
from msprobe_core.io.locks import take_lock

_FILE = "free_benchmark.csv"
_MOST_LINES = 10
# In these modes a sound op moves by about one rounding, which can take single elements near zero over the limit.
_ROUNDING_MODES = ("improve_precision", "add_noise", "bit_noise")
_MOST_PASSED_ON = 4  # times the input's change, or one rounding


class PerturbationFindings:
    def __init__(self, folder: Path, rank: int, mode: str, framework: str) -> None:
        self.probed = 0
        self.failures: Counter[str] = Counter()
        """By op: how many of its calls could not be run again."""
        self._path, self._rank, self._mode = folder / _FILE, rank, mode
        mode_title = "pert_mode" if framework == "pytorch" else "pert_type"
        self._header = ["rank", mode_title, "stage", "step", "api_name", "max_rel", "dtype", "shape", "output_index"]
        self._worst: dict[tuple[str, str, str], tuple[float, str]] = {}
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._passed_on = 0
        self._set_aside_earlier_rows()

    @property
    def found(self) -> bool:
        return bool(self._counts or self._passed_on)

    def add(self, name: str, source: str, stage: str, step: int, readings: list[Sensitivity]) -> None:
        """Note the unstable results of one call."""
        with self._locked(self._path) as file:
            for position, before, change, _ in readings:
                size = "symbol_flipping" if change.flipped else change.ratio - 1
                row = [self._rank, self._mode, stage, step, as_text(name), size, before.dtype, before.shape, position]
                csv.writer(file).writerow(row)
        worst = max(readings, key=lambda reading: reading.amplification)
        if self._mode in _ROUNDING_MODES and worst.amplification <= _MOST_PASSED_ON:
            self._passed_on += 1
            return
        effect = f"changes by {100 * worst.change.relative:.3g}%, an amplification of {worst.amplification:,.1f}"
        effect = effect if math.isfinite(worst.amplification) else "has NaN or Inf in only one of the two runs"
        key = (name.rsplit(".", 2)[0], stage, source)
        self._counts[key] += 1
        self._worst[key] = max(self._worst.get(key, (0.0, "")), (worst.amplification, f"{name} {effect}"))

    def summary(self, fixed: bool) -> str:
        outcome = f"{sum(self._counts.values())} unstable"
        if fixed and self.found:
            outcome += " and fixed"
        lines = [f"rank {self._rank} perturbed {self.probed} calls with {self._mode}: {outcome}."]
        ranked = sorted(self._worst, key=lambda key: -self._worst[key][0])  # ties stay in the order of the run
        for place, key in enumerate(ranked[:_MOST_LINES], 1):
            op, stage, source = key
            where = f" at {source}" if source else ""
            lines.append(f"  {place}. {op}, {stage}{where} (x{self._counts[key]}): {self._worst[key][1]}")
        if self._passed_on:
            lines.append(
                f"  {self._passed_on} more exceed the limit in single elements, but as a whole only by rounding."
            )
        if self.found:
            lines.append(f"  Every call over the limit is in {self._path}.")
        if self.failures:
            lines.append(f"  Could not be run again: {', '.join(self.failures)}.")
        return "\n".join(map(printable, lines))

    def _set_aside_earlier_rows(self) -> None:
        with self._locked(self._path) as file:
            file.seek(0)
            rows = list(csv.reader(io.StringIO(file.read().replace("\0", ""))))[1:]
            if earlier := [row for row in rows if self._is_ours(row)]:
                with self._locked(self._path.parent / "earlier" / _FILE) as archive:
                    csv.writer(archive).writerows(earlier)
                file.truncate(0)
                csv.writer(file).writerows([self._header, *(row for row in rows if not self._is_ours(row))])

    def _is_ours(self, row: Sequence[Any]) -> bool:
        return list(row[:1]) == [str(self._rank)]

    @contextmanager
    def _locked(self, path: Path) -> Iterator[TextIO]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+", encoding="utf-8", errors="replace", newline="") as file:
            take_lock(file)
            if not file.seek(0, io.SEEK_END):
                csv.writer(file).writerow(self._header)
            yield file
