"""A doubt of an experiment names no option that only the comparison of dumps has."""

from dataclasses import replace
from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.compare.combine.outcomes import BEYOND_BOUND, GIVE_A_REFERENCE
from msprobe_core.experiment.temporary_dumps import record_and_compare
from msprobe_core.workflow.request import Request
from tests.compare.built_runs import X, dump_of


def test_an_experiment_asks_for_no_reference():
    def with_doubt(verdict):
        verdict.doubts.append(Doubt(BEYOND_BOUND, "the outputs differ", GIVE_A_REFERENCE))
        return verdict

    def model(builder):
        builder.add_call("", "Net", X, 2 * X)

    def record(folder, request):
        for name in ("target", "golden"):
            dump_of(folder / name, model)
        return replace(request, amend=with_doubt)

    (doubt,) = record_and_compare(record, Request(target=Path(), golden=Path(), workers=1)).details.doubts
    assert doubt.remedy.startswith("layers()")
