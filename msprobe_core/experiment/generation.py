"""A call that decodes against one that scores the text. Their passes differ, so they are aligned as dumps."""

import shutil
import tempfile
from pathlib import Path

from msprobe_core.dump.records import Dump
from msprobe_core.errors import MsprobeError
from msprobe_core.experiment import passes
from msprobe_core.experiment.programs import Program
from msprobe_core.experiment.temporary_dumps import record_and_compare
from msprobe_core.workflow import Comparison
from msprobe_core.workflow.request import Request


def compare_generation(programs: list[Program], wanted: Request) -> Comparison | None:
    """None unless the calls give their models token ids in other portions. The target runs first."""
    with tempfile.TemporaryDirectory(prefix="msprobe-") as scratch:
        try:
            recorded = {
                name: passes.record(program, Path(scratch, name), "L0").dump
                for program, name in zip(programs, ("target", "golden"))
            }
        except MsprobeError:  # a model failed; the usual experiment meets that again, and explains it
            return None
        ours, theirs = map(_token_counts, recorded.values())
        if not (ours and theirs) or len(ours) == len(theirs) or set(ours) == set(theirs):
            return None

        def move(folder: Path, request: Request) -> Request:
            for name in recorded:
                shutil.move(Path(scratch, name), folder / name)
            return request

        return record_and_compare(move, wanted)


def _token_counts(dump: Dump) -> list[int]:
    """For each call of the model that is given ids."""
    calls = (call for call in dump.calls if call.kind == "module" and call.parent is None and not call.is_backward)
    firsts = (leaf for call in calls for leaf in call.tensors("input", "kwargs") if "input" in leaf.path)
    return [leaf.size for leaf in firsts if not leaf.is_float]
