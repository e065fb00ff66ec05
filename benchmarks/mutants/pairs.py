"""Record the mutants of one program beside its golden runs. What a mutant does is measured without msprobe."""

import copy
import math
import random

import torch
import transformers

from benchmarks.mutants.programs import program_of
from benchmarks.mutants.slips import Source
from benchmarks.trials.scoreboard import Trial
from benchmarks.trials.true_results import overall_errors
from msprobe.pytorch import PrecisionDebugger

FAULTS, HARMLESS = 4, 1  # of each program in each setting
NO_EFFECT, LEAST_EFFECT = 1e-6, 1e-3  # a mutant between the two has no right verdict
BEYOND_DRIFT = 2  # a fault in bfloat16 must move the results by so many times what that dtype does


def effect_of(results, truth):
    def shapes(found):
        return {result: [tensor.shape for tensor in tensors.values()] for result, tensors in found.items()}

    return max(overall_errors(results, truth).values()) if shapes(results) == shapes(truth) else math.inf


class Mutants:
    def __init__(self, name, seed, level, folder):
        self._name, self._seed, self._level, self._folder = name, seed, level, folder
        self._program = program_of(name, seed)
        self._models = {dtype: self._program.subject.build("eager") for dtype in ("float32", "bfloat16")}
        for stored in self._models["bfloat16"].state_dict(keep_vars=True).values():  # rotary frequencies are not
            stored.data = stored.data.bfloat16() if stored.is_floating_point() else stored.data
        self._source = Source(self._program.file, copy.deepcopy(self._models["float32"]), self._program.run)
        self._truth = self._run(self._models["float32"])

    def _run(self, model, dump=None):
        model = copy.deepcopy(model)
        debugger = dump and PrecisionDebugger(dump_path=self._folder / dump, level=self._level, model=model)
        return self._program.run(model, debugger)

    def _effect(self, slip, dtype):
        """In float32. None if the mutant fails there or in `dtype`."""
        try:
            with self._source.holding(slip):
                effects = [effect_of(self._run(self._models[own]), self._truth) for own in sorted({dtype, "float32"})]
        except Exception:
            return None
        return effects[-1]

    def trials(self, counts):
        for variant in dict.fromkeys(golden for _, golden in self._program.settings.values()):
            self._run(self._program.subject.build(variant), variant)
        return [trial for setting in self._program.settings for trial in self._of_setting(setting, *counts)]

    def _of_setting(self, setting, faults, harmless):
        dtype, golden = self._program.settings[setting]
        least = max(LEAST_EFFECT, BEYOND_DRIFT * effect_of(self._run(self._models[dtype]), self._truth))
        slips = self._source.slips
        wanted = {True: faults, False: harmless}
        for number, slip in enumerate(random.Random(f"{self._name} {self._seed} {setting}").sample(slips, len(slips))):
            if not wanted[True]:
                return
            effect = self._effect(slip, dtype)
            if effect is None or NO_EFFECT < effect < least or not wanted[is_fault := effect >= least]:
                continue
            wanted[is_fault] -= 1
            with self._source.holding(slip):
                self._run(self._models[dtype], dump := f"{setting}{number}")
            name, truth = f"{self._name} {setting} {slip}", f"the results change by {effect:.1e}"
            yield Trial(name, dump, golden, slip.modules if is_fault else [], truth, source=slip.source)


def record_mutants(name, seed, level, folder, counts=(FAULTS, HARMLESS)):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    return Mutants(name, seed, level, folder).trials(counts)
