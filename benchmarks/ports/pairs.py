"""Record an original and its port with the same weights. Whether they agree is decided without msprobe."""

import re

import mindspore as ms
import numpy as np
import torch
from torch.nn import functional as F

import msprobe.mindspore
import msprobe.pytorch
from benchmarks.ports.cpu_kernels import use_classic_ops
from benchmarks.ports.published import PORTS
from benchmarks.trials.scoreboard import Trial
from benchmarks.trials.true_results import described, overall_errors, take_step

# Rounding in float32 moves the results of these models by up to 2e-5, and the smallest real difference by 5e-4.
AGREEMENT = 1e-4
_WEIGHT_NAMES = (
    (r"\.(gamma|embedding_table)$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"\.moving_mean$", ".running_mean"),
    (r"\.moving_variance$", ".running_var"),
)


def to_torch(tensor):
    return torch.tensor(tensor.asnumpy(), dtype=torch.float64)


class Pair:
    def __init__(self, port, seed, level, folder):
        self._port, self._level, self._folder = port, level, folder
        torch.manual_seed(seed)
        self._inputs, self._labels = port.batch()
        original = port.original().eval()
        for value in original.state_dict().values():
            if value.ndim == 1:  # norms and biases leave their initial ones and zeros, as in training
                value += 0.1 * torch.randn_like(value)
        self._state = original.state_dict()

        def compute():
            logits = original(**self._inputs).logits
            return F.cross_entropy(logits.flatten(0, -2), self._labels.flatten()), {"logits": logits}

        debugger = msprobe.pytorch.PrecisionDebugger(dump_path=folder / "original", level=level, model=original)
        self._golden = take_step(dict(original.named_parameters()), compute, debugger=debugger)

    def _original_name(self, name):
        for pattern, replacement in (*self._port.renamings, *_WEIGHT_NAMES):
            name = re.sub(pattern, replacement, name)
        return name

    def errors(self, dump, *changes):
        """Record the port with these changes, and return the true error of each result."""
        model = self._port.port().set_train(False)
        weights = {self._original_name(name): weight for name, weight in model.parameters_and_names()}
        for name, weight in weights.items():
            weight.set_data(ms.Tensor(np.array(self._state[name].numpy())))
        for change in changes:
            change.apply(model, dict(model.cells_and_names())[change.module])
        inputs = {name: ms.Tensor(value.numpy()) for name, value in self._inputs.items()}
        labels = ms.Tensor(self._labels.int().flatten().numpy())

        def compute():
            logits = model(inputs["pixel_values"]) if "pixel_values" in inputs else model(**inputs)[0]
            return ms.ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels), logits

        trained = self._golden["gradients"]
        step = ms.value_and_grad(compute, None, [weights[name] for name in trained], has_aux=True)
        debugger = msprobe.mindspore.PrecisionDebugger(dump_path=self._folder / dump, level=self._level, model=model)
        with debugger:
            (loss, logits), gradients = step()
        debugger.close()
        results = {"loss": {"loss": to_torch(loss)}, "outputs": {"logits": to_torch(logits)}}
        return overall_errors(results | {"gradients": dict(zip(trained, map(to_torch, gradients)))}, self._golden)


def record_pairs(name, seed, level, folder):
    torch.set_num_threads(1)
    use_classic_ops()
    port = PORTS[name]
    pair, corrections = Pair(port, seed, level, folder), [port.correction] if port.correction else []

    def trial(dump, difference, changes):
        errors = pair.errors(dump, *changes)
        title = f"{name} {dump}" + (f": {difference.description} in {difference.module}" if difference else "")
        if (max(errors.values()) > AGREEMENT) != bool(difference):
            raise SystemExit(f"{title}: the true errors contradict the expected answer: {described(errors)}")
        return Trial(title, dump, "original", [difference.module] if difference else [], described(errors))

    return [
        trial("published", port.correction, []),
        *(trial("corrected", None, [correction]) for correction in corrections),
        trial("faulty", port.fault, [*corrections, port.fault]),
    ]
