"""A precision plan: as data, as text, and as precision_plan.json in the result folder."""

import json
from pathlib import Path

import msgspec

from msprobe_core.io.atomic import write_file
from msprobe_core.io.json_output import encode_json
from msprobe_core.io.phrases import counted, first_of

PRECISION_PLAN = "precision_plan.json"

_MOST_NAMED = 2


class PlanStep(msgspec.Struct, frozen=True):
    """One point of the trade between error and size."""

    added: list[str]
    """The modules that are kept from this step on. The first step has none: it is the target as it is."""
    kept_bytes: int
    """Of the golden weights of all that is kept so far."""
    error: float | None
    """Of the outputs, in a run with all that kept: the largest over the batches. None if they hold NaN or Inf."""


class PrecisionPlan(msgspec.Struct, frozen=True, kw_only=True):
    """The result of `precision_plan`. Printing it shows the steps, and the list to paste."""

    max_error: float
    error: float
    """That of the last step, which is within `max_error`."""
    modules: list[str]
    """The target's paths of the modules to keep as in the golden model. The empty path is the whole model."""
    kept_bytes: int
    total_bytes: int
    """Of all the golden weights."""
    batches: int
    steps: list[PlanStep]

    def __str__(self) -> str:
        on_batches = f" on each of {self.batches} batches" if self.batches > 1 else ""
        outcome = f"the outputs are {self.error:.1e} off at most{on_batches}, within {self.max_error:.1e}"
        lines = [f"Keep {self.subject()} as in the golden model: {outcome}", "", "    Error       Kept  Share  Added"]
        for step in self.steps:
            error = "NaN, Inf" if step.error is None else f"{step.error:.1e}"
            share = step.kept_bytes / (self.total_bytes or 1)
            added = first_of([path or "the whole model" for path in step.added], _MOST_NAMED)
            lines.append(f"{error:>9}  {_size(step.kept_bytes):>9}  {share:>5.0%}  {added}".rstrip())
        return "\n".join([*lines, "", f"modules = {json.dumps(self.modules, ensure_ascii=False)}"])

    def subject(self) -> str:
        if self.modules == [""]:
            return "everything"
        return counted(len(self.modules), "module") if self.modules else "nothing"


def write_precision_plan(folder: Path, plan: PrecisionPlan) -> None:
    write_file(folder / PRECISION_PLAN, encode_json(plan, indent=1))


def _size(count: int) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
