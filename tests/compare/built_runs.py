"""Diagnose two runs of a small NumPy program, which adds its calls to a `DumpBuilder`."""

import numpy as np

from msprobe import DumpBuilder
from msprobe_core.compare.combine.diagnosis import Diagnosis, Rules
from msprobe_core.dump.reader import read_dump
from msprobe_core.plugins import Plugins


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


X, WEIGHT, NOISE = normal(64, 32), normal(32, 32, seed=1) / 6, normal(64, 32, seed=2)


def dump_of(folder, program, **changes):
    """A program may return a function that amends the written `dump.json`, for what only a recorder can note."""
    with DumpBuilder(folder) as builder:
        amend = program(builder, **changes)
    (path,) = folder.rglob("dump.json")
    if amend is not None:
        path.write_text(amend(path.read_text()))
    return read_dump(path)


def diagnose(folder, program, changes, plugins=(), **floors):
    """The program with `changes` against itself without. `floors` has the changes of a `noise` or `reference` run."""
    target, golden = dump_of(folder / "target", program, **changes), dump_of(folder / "golden", program)
    rules = Rules(**{name: dump_of(folder / name, program, **given) for name, given in floors.items()})
    diagnosis = Diagnosis(target, golden, Plugins(plugins), rules)
    assert not diagnosis.doubts
    return diagnosis
