"""A seeded sample of `python -m benchmarks.mutants`."""

from argparse import Namespace
from functools import partial

from benchmarks.mutants.pairs import record_mutants
from benchmarks.trials import scoreboard


def test_mutants_are_named_first_and_harmless_ones_are_quiet(tmp_path, capsys):
    args = Namespace(models=["gpt_neox", "sampling"], levels=["mix"], seed=0, store=tmp_path, match="", verbose=False)
    status = scoreboard.run(args, partial(record_mutants, counts=(1, 1)))
    printed = capsys.readouterr().out
    assert status == 0 and "5 of 5 faults named first" in printed, printed
