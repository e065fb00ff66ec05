"""All that one seed decides: a model, how it is trained and recorded, and a fault whose size is left open."""

import random
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional as F

from benchmarks.properties.models import random_model
from benchmarks.trials.planting import IN_GRADIENT, IN_OUTPUT, corrupted_weight
from benchmarks.trials.true_results import take_step
from msprobe import compare
from msprobe.pytorch import PrecisionDebugger

PRECISIONS = (  # of the target and of the golden run
    ("float32", "float32"),
    ("float32", "float64"),
    ("bfloat16", "float32"),
    ("bfloat16", "bfloat16"),
    ("float16", "float32"),
    ("autocast", "float32"),
)
FAULTS = IN_OUTPUT | IN_GRADIENT | {"corrupted_weight": corrupted_weight}


class Run(NamedTuple):
    dump: Path
    results: dict
    original_paths: dict[str, str]
    """For each module's path in this run, the one that it had before the rewrites."""


class Scenario:
    def __init__(self, seed, folder):
        draw = random.Random(f"scenario {seed}")
        self.seed, self._folder, self._runs = seed, folder, 0
        self.precision, self.golden_precision = PRECISIONS[seed % len(PRECISIONS)]
        self.level = draw.choice(("mix", "mix", "L0"))
        self.has_update = draw.random() < 0.5
        self.fault = draw.choice(list(FAULTS))
        modules = dict(random_model(seed)[0].named_modules())
        places = [path for path, module in modules.items() if not isinstance(module, torch.nn.Sequential)]
        if self.fault == "corrupted_weight":
            places = [path for path in places if hasattr(modules[path], "weight")]
        self.place = draw.choice(places)
        self.target, self.compared = cache(self._target), cache(self._compared)
        self.golden = self.record(self.golden_precision)

    def __str__(self):
        precisions = f"{self.precision} against {self.golden_precision}"
        return f"seed {self.seed} ({precisions} at {self.level}, {self.fault} in {self.place})"

    def _target(self, size, *rewrites):
        return self.record(self.precision, size, rewrites)

    def _compared(self, size, *rewrites, exact=False):
        return compare(self.target(size, *rewrites).dump, self.golden.dump, exact=exact, workers=1)

    def record(self, precision, size=0, rewrites=(), level=None, task="statistics"):
        model, x, labels = random_model(self.seed)
        dtype = torch.float32 if precision == "autocast" else getattr(torch, precision)
        model, x = model.to(dtype), x.to(dtype) if x.is_floating_point() else x
        paths, weights = {module: path for path, module in model.named_modules()}, dict(model.named_parameters())
        faulty = model.get_submodule(self.place)
        for rewrite in rewrites:
            rewrite(model)
        if size:
            FAULTS[self.fault](faulty, size)

        def compute():
            with torch.autocast("cpu", enabled=precision == "autocast"):
                logits = model(x)
            return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten()), {"logits": logits}

        self._runs += 1
        dump = self._folder / f"seed{self.seed}" / f"run{self._runs}"
        debugger = PrecisionDebugger(task=task, dump_path=dump, level=level or self.level, model=model)
        optimizer = torch.optim.SGD(model.parameters(), 0.5) if self.has_update else None
        results = take_step(weights, compute, optimizer, debugger)
        return Run(dump, results, {path: paths.get(module, path) for path, module in model.named_modules()})
