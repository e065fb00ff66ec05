"""How much of its bound each value of the healthy pairs uses, by the kind of code that made it.

    python -m benchmarks.architectures -k healthy --store DIR
    python -m benchmarks.headroom DIR

A share near 1 is a false alarm in waiting; one far below it is a fault that could be found.
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.trials.scoreboard import Trial
from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.graph.code import code_of
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.numerics.dtypes import is_float
from msprobe_core.plugins import Plugins


def shares(diagnosis):
    """The kind of each bound, and the share of it that is used."""
    for value in (one for one in diagnosis.observations if not one.call.region):  # updates have bounds of their own
        # Where a value is undone later, as two spellings of a mask are, exceeding the bound is no alarm.
        if value.error and is_float(value.leaf.dtype) and value.allowed < math.inf and not value.difference.relation:
            code = code_of(diagnosis.graph, value)
            kind = "unrecorded code" if code.is_unseen else "simple ops" if code.is_simple else "other ops"
            yield "weights" if value.role == "weight" else f"{value.phase}, {kind}", value.error / value.allowed
            if value.row_allowed < math.inf:
                yield "worst rows", value.worst_row / value.row_allowed
    for kind, result in diagnosis.errors.items():
        if result.bound:
            yield f"results, {kind}", result.error / result.bound


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    plugins, used = Plugins(), defaultdict(list)
    for listing in sorted(parser.parse_args().store.rglob("trials.json")):
        for trial in msgspec.json.decode(listing.read_bytes(), type=list[Trial]):
            if not trial.modules:
                dumps = (read_dump(find_dumps(listing.parent / run)[0].path) for run in (trial.target, trial.golden))
                for kind, share in shares(Diagnosis(*dumps, plugins)):
                    used[kind].append(share)
    print(f"{'bound':32}{'values':>8}{'median':>8}{'99.9%':>8}{'beyond':>8}")
    for kind, found in sorted(used.items()):
        beyond = sum(share > 1 for share in found)
        print(f"{kind:32}{len(found):8}{np.median(found):8.2f}{np.quantile(found, 0.999):8.2f}{beyond:8}")


if __name__ == "__main__":
    main()
