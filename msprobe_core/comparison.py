"""Compare two runs from start to end: plan the work, diagnose each step and rank, judge, and write the results."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.compare.diagnosis import Diagnosis, Rules
from msprobe_core.compare.findings import Findings, condense
from msprobe_core.compare.judging import judge
from msprobe_core.compare.planning import Job, plan
from msprobe_core.compare.verdict import Cause, Coverage, Outcome, Verdict
from msprobe_core.dump.reader import read_dump
from msprobe_core.plugins import Plugins
from msprobe_core.record.config import Selection
from msprobe_core.textfile import replacing

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`."""

    details: Verdict
    """All that verdict.json holds."""
    code: dict[str, str] = field(repr=False)

    @property
    def verdict(self) -> Outcome:
        return self.details.verdict

    @property
    def causes(self) -> list[Cause]:
        return self.details.causes

    @property
    def coverage(self) -> Coverage:
        return self.details.coverage


def compare(
    target: PathLike,
    golden: PathLike,
    output: PathLike | None = None,
    *,
    noise: PathLike | None = None,
    exact: bool = False,
    steps: Any = (),
    ranks: Any = (),
) -> Comparison:
    """Compare two dumps. Each path is a dump.json, a rank folder, a step folder or a whole dump."""
    chosen = Selection.parse(list(steps), "--step"), Selection.parse(list(ranks), "--rank")
    jobs, notes = plan(Path(target), Path(golden), None if noise is None else Path(noise), *chosen)
    first = min(job.target.step for job in jobs)
    verdict = judge([_diagnose(job, exact, first) for job in jobs], notes, exact)
    if output is not None:
        Path(output).mkdir(parents=True, exist_ok=True)
        with replacing(Path(output) / "verdict.json") as partial:
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(verdict), indent=1))
    return Comparison(verdict, {})


def _diagnose(job: Job, exact: bool, first: int) -> Findings:
    noise = None if job.noise is None else read_dump(job.noise.path)
    rules = Rules(exact, noise, as_loaded=job.target.step == 0)
    diagnosis = Diagnosis(read_dump(job.target.path), read_dump(job.golden.path), Plugins(), rules)
    return condense(diagnosis, job.target.step, job.target.rank)
