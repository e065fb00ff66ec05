"""A target that raises often does so well after its mistake. What it did until then can still be compared."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msprobe_core.errors import MsprobeError
from msprobe_core.experiment import passes
from msprobe_core.experiment.programs import Program
from msprobe_core.report.causes import where
from msprobe_core.workflow import carry_out
from msprobe_core.workflow.request import Request


@contextmanager
def explaining_a_crash(target: Program, golden: Program, folder: Path, level: str) -> Iterator[None]:
    try:
        yield
    except MsprobeError as error:
        if error.__cause__ is None or not (earlier := _earlier_causes(target, golden, folder / "crash", level)):
            raise
        raise MsprobeError("\n  ".join([f"{error}\nBefore that, it already differs:", *earlier])) from error.__cause__


def _earlier_causes(target: Program, golden: Program, folder: Path, level: str) -> list[str]:
    target.has_gradients = golden.has_gradients = False
    with suppress(MsprobeError):
        passes.record(golden, folder / "golden", level)
        with suppress(MsprobeError):
            passes.record(target, folder / "target", level)
            return []
        causes = carry_out(Request(target=folder / "target", golden=folder / "golden", workers=1)).causes
        return [f"in {where(cause)}: {cause.message}" for cause in causes]
    return []
