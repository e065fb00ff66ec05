"""`effect` and `precision_plan` against one measured pass for each layer. Downloads the models once.

python -m benchmarks.precision_plans [--models distilgpt2 smollm2 resnet] [--formats int4 int8 bfloat16 float16]
                                     [--shares 0.5 0.25] [--full-greedy] [--dumps]

The measurements use plain PyTorch, with the layers exchanged for real. A plan's limit is a share of the target's error.
"""

import argparse
import copy
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from transformers.pytorch_utils import Conv1D

import msprobe
from benchmarks.experiments import NAMES, load
from msprobe.pytorch import PrecisionDebugger
from msprobe_core.experiment.costs.hybrid import HybridRun
from msprobe_core.experiment.trial import Trial

FORMATS = ("int4", "int8", "bfloat16", "float16")
GROUP = 64


def rounded(weight, form):
    """Its first axis is that of the outputs. int4 has groups along the rest, and int8 a scale for each output."""
    if "float" in form:
        return weight.to(getattr(torch, form)).float()
    rows = weight.reshape(len(weight), -1)
    if form == "int4" and rows.shape[1] % GROUP == 0:
        rows = rows.reshape(-1, GROUP)
    step = rows.abs().amax(1, keepdim=True).clamp_min(1e-12) / (7 if form == "int4" else 127)
    return ((rows / step).round() * step).reshape(weight.shape)


def with_rounded_layers(golden, form):
    """The target, and the paths of its rounded layers. It shares all other weights, and leaves a tied head alone."""
    target = copy.deepcopy(golden, {id(weight): weight for weight in golden.parameters()})
    layers = (torch.nn.Linear, torch.nn.Conv2d, Conv1D)
    paths = [path for path, module in target.named_modules() if isinstance(module, layers) and path != "lm_head"]
    for module in map(target.get_submodule, paths):
        weight = module.weight.detach()
        weight = rounded(weight.T, form).T if isinstance(module, Conv1D) else rounded(weight, form)
        module.weight = torch.nn.Parameter(weight.contiguous(), requires_grad=False)
    return target, paths


class Measurements:
    def __init__(self, target, golden, inputs, paths):
        self.target, self.golden, self.inputs, self.paths = target, golden, inputs, paths
        self.expected = self.logits(golden)
        self.error_keeping = cache(lambda kept: self.error(target, golden, kept))

    def logits(self, model):
        with torch.no_grad():
            return model(**self.inputs).logits

    def error(self, model, other, paths):
        """Of the model, with the other one's layers at these paths."""
        own = {path: model.get_submodule(path) for path in paths}
        for path in paths:
            model.set_submodule(path, other.get_submodule(path))
        error = float((self.logits(model) - self.expected).norm() / self.expected.norm())
        for path, module in own.items():
            model.set_submodule(path, module)
        return error

    def effects(self):
        return pd.Series({path: self.error(self.golden, self.target, [path]) for path in self.paths})

    def size(self, paths):
        return sum(weight.nbytes for path in paths for weight in self.golden.get_submodule(path).parameters())

    def greedy(self, effects, limit):
        """The bytes kept if layers are added by their measured effect for each byte, with a run after each."""
        order = sorted(self.paths, key=lambda path: -(effects[path] ** 2) / self.size([path]))
        prefixes = (frozenset(order[:count]) for count in range(len(order) + 1))
        return self.size(next(kept for kept in prefixes if self.error_keeping(kept) <= limit))

    def full_greedy(self, limit):
        """The same, with every remaining layer measured again at each step."""
        kept = frozenset()
        while (error := self.error_keeping(kept)) > limit:
            rest = (path for path in self.paths if path not in kept)
            worth = {path: (error**2 - self.error_keeping(kept | {path}) ** 2) / self.size([path]) for path in rest}
            kept |= {max(worth, key=worth.get)}
        return self.size(kept)


@contextmanager
def timing(owner, name):
    """Gives the CPU seconds of each call of a method."""
    method, seconds = getattr(owner, name), []

    def timed(*args):
        start = time.process_time()
        result = method(*args)
        seconds.append(time.process_time() - start)
        return result

    with mock.patch.object(owner, name, timed):
        yield seconds


def spearman(layers, measured):
    return layers.set_index("module").effect[measured.index].rank().corr(measured.rank())


def from_dumps(target, golden, inputs, level):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name, model in (("target", target), ("golden", golden)):
            debugger = PrecisionDebugger(dump_path=str(Path(folder, name)), level=level)
            debugger.start(model)
            model(**inputs)
            debugger.stop()
            debugger.step()
        return msprobe.compare(Path(folder, "target"), Path(folder, "golden")).layers()


def score(name, form, options):
    golden, inputs = load(name)
    target, paths = with_rounded_layers(golden, form)
    measurements = Measurements(target, golden, inputs, paths)
    with timing(measurements, "effects") as measuring:
        measured = measurements.effects()
    with timing(Trial, "layers") as estimating:
        result = msprobe.compare_models(target, golden, inputs, gradients=False, level="L0")
    layers = result.layers()
    ratio = (layers.set_index("module").effect[paths] / measured).quantile([0.05, 0.5, 0.95])
    print(
        f"{name} {form}: {len(paths)} layers, Spearman {spearman(layers, measured):.3f}, estimate over measurement"
        f" {ratio[0.5]:.2f} ({ratio[0.05]:.2f} to {ratio[0.95]:.2f}), {estimating[0]:.2f} s against"
        f" {measuring[0]:.2f} s ({estimating[0] / measuring[0]:.0%})",
        flush=True,
    )
    for level in ("L0", "L1") if options.dumps else ():
        layers = from_dumps(target, golden, inputs, level)
        known = layers[layers.module.isin(paths)].effect.count()
        print(f"  plain dumps at {level}: {known} layers have an effect, Spearman {spearman(layers, measured):.2f}")
    for share in options.shares:
        limit = share * measurements.error_keeping(frozenset())
        with timing(HybridRun, "outputs") as runs:
            plan = result.precision_plan(limit)
        error = measurements.error_keeping(frozenset(plan.modules))
        line = (
            f"  within {limit:.2e}: {error:.2e} with {len(plan.modules)} modules, {len(runs)} runs in {sum(runs):.0f} s"
        )
        line += f", bytes over greedy {plan.kept_bytes / measurements.greedy(measured, limit):.2f}"
        if options.full_greedy:
            line += f", over full greedy {plan.kept_bytes / measurements.full_greedy(limit):.2f}"
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["int4", "int8"])
    parser.add_argument("--shares", nargs="*", type=float, default=[0.5])
    parser.add_argument("--full-greedy", action="store_true", help="it takes a pass for each layer at each step")
    parser.add_argument("--dumps", action="store_true", help="also score the estimate from plain dumps")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        for form in options.formats:
            score(name, form, options)


if __name__ == "__main__":
    main()
