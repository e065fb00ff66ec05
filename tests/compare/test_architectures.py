"""One small model of `python -m benchmarks.architectures`, and the scoring that the benchmark rests on."""

import json
from argparse import Namespace

import pytest

from benchmarks.architectures.pairs import record_pairs
from benchmarks.trials import scoreboard


def score(store, record=record_pairs, match=""):
    args = Namespace(models=["resnet"], levels=["L0"], seed=0, store=store, match=match, verbose=False)
    return scoreboard.run(args, record)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    score(folder, match="healthy")
    return folder


def test_every_fault_is_named_and_every_healthy_pair_is_clear(store, capsys):
    status = score(store, record=None)
    printed = capsys.readouterr().out
    assert status == 0 and "5 of 5 faults named first" in printed, printed


def test_a_wrong_verdict_is_scored_as_a_miss(store, tmp_path, capsys):
    dumps = store / "seed0" / "L0" / "resnet"
    trials = [trial for trial in json.loads((dumps / "trials.json").read_text()) if not trial["is_dropped"]]
    healthy, faulty = trials[0], next(trial for trial in trials if trial["modules"])

    def with_wrong_answers():
        for trial, modules in ((healthy, ["classifier"]), (faulty, []), (faulty, ["elsewhere"])):
            yield trial | {"modules": modules} | {side: str(dumps / trial[side]) for side in ("target", "golden")}

    assert score(tmp_path, lambda *_: list(with_wrong_answers())) == 1
    printed = capsys.readouterr().out
    assert "false all-clear: 1, misplaced: 1" in printed and "false alarm: 1" in printed
