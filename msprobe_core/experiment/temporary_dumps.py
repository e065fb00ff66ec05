"""Compare the two dumps of an experiment, which lie in a temporary folder for as long as its result lives."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec

from msprobe_core.compare.combine.outcomes import GIVE_A_REFERENCE
from msprobe_core.compare.verdict import Verdict
from msprobe_core.dump.tensors.store import TENSOR_FOLDER
from msprobe_core.experiment.costs.planning import Planner
from msprobe_core.workflow import Comparison, carry_out
from msprobe_core.workflow.request import Request


def record_and_compare(
    record: Callable[[Path, Request], Request], wanted: Request, planner: Planner | None = None
) -> Comparison:
    """`record` writes `target` and `golden` into the folder, and returns the request with what it has to add.

    `wanted` has the user's options, and no dumps yet.
    """
    with ExitStack() as on_failure:
        folder = Path(tempfile.mkdtemp(prefix="msprobe-"))
        on_failure.callback(shutil.rmtree, folder, ignore_errors=True)
        request = record(folder, replace(wanted, target=folder / "target", golden=folder / "golden"))
        result = carry_out(replace(request, amend=partial(_with_own_remedies, request.amend)))
        for tensors in folder.glob(f"*/*/*/{TENSOR_FOLDER}"):
            shutil.rmtree(tensors, ignore_errors=True)
        request = replace(request, amend=partial(_same, result.details), max_error=None)
        result = replace(result, _request=request, _planner=planner)
        weakref.finalize(result, on_failure.pop_all().close)  # `rows` reads the dumps again
    return result


def _with_own_remedies(amend: Callable[[Verdict], Verdict] | None, verdict: Verdict) -> Verdict:
    """An experiment takes no reference run."""
    verdict = amend(verdict) if amend else verdict
    remedy = "layers() shows where the error grows, and both models in higher precision show whether it is rounding"
    verdict.doubts = [
        msgspec.structs.replace(doubt, remedy=remedy) if doubt.remedy == GIVE_A_REFERENCE else doubt
        for doubt in verdict.doubts
    ]
    return verdict


def _same(verdict: Verdict, _: Verdict) -> Verdict:
    """For comparing the dumps again, without the models."""
    return msgspec.structs.replace(verdict, notes=verdict.remarks())
