"""Each property takes a scenario and yields a sentence for each violation."""

import random
from itertools import pairwise

from benchmarks.properties.models import SPELLINGS, logged, renamed
from benchmarks.properties.scenario import Scenario
from benchmarks.trials.true_results import overall_errors
from msprobe import compare

GROSS = 1.0
SIZES = (0, 1e-5, 1e-3, 3e-2, GROSS)
SEVERITY = {"identical": 0, "close": 0, "inconclusive": 1, "diverged": 2}


def close_is_within_its_bound(scenario):
    for size in SIZES:
        result = scenario.compared(size)
        if SEVERITY[result.verdict]:
            continue
        for name, error in overall_errors(scenario.target(size).results, scenario.golden.results).items():
            stated = result.details.results.get(name)
            if name == "loss" and scenario.level == "L0":  # it is computed outside every module
                continue
            if result.verdict == "identical" and error:
                yield f"size {size} is identical, but the true error of the {name} is {error:.1e}"
            elif result.verdict == "close" and not (stated and error <= stated.bound):
                yield f"size {size} is close with {stated}, but the true error of the {name} is {error:.1e}"


def a_healthy_pair_is_clear(scenario):
    """Without this, a diagnosis that never says `close` would have all the other properties."""
    if SEVERITY[(result := scenario.compared(0)).verdict]:
        yield f"with no fault it is {result!r}"


def exact_flags_what_the_default_flags(scenario):
    for size in SIZES:
        if SEVERITY[(default := scenario.compared(size)).verdict]:
            exact = scenario.compared(size, exact=True)
            if SEVERITY[exact.verdict] < SEVERITY[default.verdict]:
                yield f"size {size} is {default!r}, but {exact.verdict} with exact"


def a_larger_fault_is_never_judged_more_mildly(scenario):
    for small, large in pairwise(SIZES):
        of_small, of_large = scenario.compared(small), scenario.compared(large)
        if SEVERITY[of_large.verdict] < SEVERITY[of_small.verdict]:
            yield f"size {small} is {of_small!r}, but size {large} is {of_large!r}"


def a_harmless_change_keeps_the_verdict_and_the_first_cause(scenario):
    """A rewrite rounds differently and so may tip a fault that lies at the bound: the fault is absent or gross."""

    def answer(*run):
        result, paths = scenario.compared(*run), scenario.target(*run).original_paths
        return SEVERITY[result.verdict], [paths.get(cause.module, cause.module) for cause in result.causes[:1]]

    for change in (random.Random(scenario.seed).choice(SPELLINGS), renamed, logged):
        for size in (0, GROSS):
            if answer(size, change) != answer(size):
                before, after = scenario.compared(size), scenario.compared(size, change)
                yield f"size {size} is {before!r}, but once {change.__name__} it is {after!r}"


def no_pair_of_dumps_crashes(scenario):
    """A crash is not caught: its traceback says more than a sentence."""
    draw = random.Random(scenario.seed)
    level, task = draw.choice(("L0", "L1", "mix")), draw.choice(("statistics", "tensor"))
    rewritten = scenario.record(scenario.precision, GROSS, (*SPELLINGS, renamed), level, task)
    overflowed = scenario.target(1e38)
    unrelated = Scenario(scenario.seed + 1_000_001, scenario.golden.dump.parent).golden
    for other in (rewritten, overflowed, unrelated):
        for target, golden in ((other, scenario.golden), (scenario.golden, other)):
            result = compare(target.dump, golden.dump, workers=1)
            if other is unrelated and not SEVERITY[result.verdict]:
                yield f"another model is {result.verdict}"


PROPERTIES = (
    close_is_within_its_bound,
    a_healthy_pair_is_clear,
    exact_flags_what_the_default_flags,
    a_larger_fault_is_never_judged_more_mildly,
    a_harmless_change_keeps_the_verdict_and_the_first_cause,
    no_pair_of_dumps_crashes,
)
