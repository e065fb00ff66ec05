"""Record the healthy and the faulty pairs of one architecture. Which faults count is decided without msprobe."""

import random
from statistics import median

import torch
import transformers

from benchmarks.architectures.faults import draw_fault, places_for_faults, watch_outputs
from benchmarks.architectures.subject import Subject
from benchmarks.trials.scoreboard import Trial
from benchmarks.trials.true_results import described, overall_errors, tensor_errors
from msprobe.pytorch import PrecisionDebugger

# The dtypes of the target and of the golden run, for each fault.
FAULTY_PAIRS = (*[("float32", "float32")] * 2, *[("bfloat16", "float32")] * 2, ("bfloat16", "bfloat16"))
# A change too small to matter still rounds everything behind it anew, which alone gives up to twice the drift.
BEYOND_DRIFT = 3
# The healthy run of each dtype drifts from this one.
MORE_PRECISE = {"float32": "float64", "bfloat16": "float32"}


def drift_of(results, precise, dtype):
    """Of each tensor; no less than is usual for its kind, since one tensor can be near by chance."""
    # A loss is a long sum in float32, and has no like to take a median of.
    roundoff = max(torch.finfo(dtype).eps / 2, 2 * torch.finfo(torch.float32).eps)
    return {
        result: {name: max(error, median(errors.values()), roundoff) for name, error in errors.items()}
        for result, errors in tensor_errors(results, precise).items()
    }


def largest_change(faulty, healthy, drift):
    """The tensor that the fault changes most beside its drift: the ratio, the change and the name."""
    return max(
        (error / drift[result][name], error, f"{result}[{name}]")
        for result, errors in tensor_errors(faulty, healthy).items()
        for name, error in errors.items()
    )


class Pairs:
    def __init__(self, name, seed, level, folder):
        self._name, self._level, self._folder = name, level, folder
        self._subject, self._draw = Subject(name, seed), random.Random(f"{name} {seed}")
        self._results = {variant: self._run(variant) for variant in ("float64", "float32", "bfloat16")}
        self._model = self._subject.build("float32")
        outputs = watch_outputs(self._model)
        self._subject.step(self._model, "float32")
        self._places = places_for_faults(self._model, outputs)

    def _run(self, variant, fault=None, dump=None):
        model = self._subject.build(variant)
        if fault:
            fault.plant(model)
        debugger = dump and PrecisionDebugger(dump_path=self._folder / dump, level=self._level, model=model)
        return self._subject.step(model, variant, debugger)

    def healthy(self):
        self._run("float32", dump="float32")
        others = ["eager"] * self._subject.has_other_attention + self._draw.choice([[], ["autocast"], ["float64"]])
        for variant in ("bfloat16", *others):
            errors = overall_errors(self._run(variant, dump=variant), self._results["float32"])
            yield Trial(f"{self._name} {variant}/float32 healthy", variant, "float32", [], described(errors))

    def faulty(self, number, dtype, golden):
        """Faults are drawn until one counts."""
        healthy = self._results[dtype]
        drift = drift_of(healthy, self._results[MORE_PRECISE[dtype]], getattr(torch, dtype))
        counts = False
        while not counts:
            fault, dump = draw_fault(self._draw, self._places, dtype), f"fault{number}"
            results = self._run(dtype, fault)
            ratio, change, tensor = largest_change(results, healthy, drift)
            if counts := ratio > BEYOND_DRIFT:
                self._run(dtype, fault, dump)
            overall = described(overall_errors(results, self._results[golden]))
            truth = f"{overall}; the fault changes {tensor} by {change:.1e}, {ratio:.1f} times its drift"
            name = f"{self._name} {dtype}/{golden} {fault}"
            yield Trial(name, dump, golden, fault.modules_to_blame(self._model), truth, is_dropped=not counts)


def record_pairs(name, seed, level, folder):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    pairs = Pairs(name, seed, level, folder)
    return [*pairs.healthy(), *(trial for n, dtypes in enumerate(FAULTY_PAIRS) for trial in pairs.faulty(n, *dtypes))]
