"""What is mutated: an architecture's own file, the training script or the sampling loop.

`run(model, debugger)` returns the true results, as `{result: {name: tensor}}`.
"""

import copy
import inspect
from contextlib import nullcontext

import torch

from benchmarks.architectures import batches
from benchmarks.architectures.subject import Subject
from benchmarks.mutants import sampling, training

_STEPS = 2


class ModelStep:
    """The target spells out its attention. Each setting names the target's dtype and the golden run's variant."""

    settings = {"alike": ("float32", "eager"), "fused": ("float32", "float32"), "bfloat16": ("bfloat16", "float32")}

    def __init__(self, name, seed):
        self.subject = Subject(name, seed)
        self.file = inspect.getsourcefile(type(self.subject.build("eager")))

    def run(self, model, debugger=None):
        dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
        results = copy.deepcopy(self.subject).step(model, dtype, debugger)  # a mutant may write into its batch
        results.pop("update", None)  # Adam makes a full step of a gradient that is only noise
        if (is_token := self.subject.attention_mask) is not None:  # what padded positions hold is no result
            for output in results["outputs"].values():
                output *= is_token[..., None]
        return results


class Script:
    settings = {"alike": ("float32", "eager"), "fused": ("float32", "float32")}

    def __init__(self, seed):
        self.subject, self._seed = Subject("qwen3", seed), seed

    def run(self, model, debugger=None):
        torch.manual_seed(self._seed)
        steps = self._steps(model)
        for _ in range(_STEPS):
            with debugger or nullcontext():
                results = next(steps)
        if debugger:
            debugger.close()
        return {result: {result: tensor.detach().double()} for result, tensor in results.items()}


class Training(Script):
    file = training.__file__

    def _steps(self, model):
        data = [[batches.padded_text() for _ in range(2)] for _ in range(_STEPS)]
        optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9)
        return (self._update(model, optimizer, step, both) for step, both in enumerate(data))

    def _update(self, model, optimizer, step, both):
        training.update(model, optimizer, [(batch["input_ids"], batch["attention_mask"]) for batch in both], step)
        return {}

    def run(self, model, debugger=None):
        before = {name: weight.detach().double() for name, weight in model.named_parameters()}
        super().run(model, debugger)
        return {"update": {name: weight.detach().double() - before[name] for name, weight in model.named_parameters()}}


class Sampling(Script):
    file = sampling.__file__

    def _steps(self, model):
        return self._extensions(
            model.eval(), batches.text(6, 4)["input_ids"], torch.Generator().manual_seed(self._seed)
        )

    def _extensions(self, model, ids, generator):
        while True:
            with torch.no_grad():
                ids, log_probs = sampling.extend(model, ids, generator)
            yield {"tokens": ids, "log_probs": log_probs}


def program_of(name, seed):
    scripts = {"training": Training, "sampling": Sampling}
    return scripts[name](seed) if name in scripts else ModelStep(name, seed)
