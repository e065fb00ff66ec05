"""Hold a recording to what the program itself saw, under any wrapper of a model. Every rank calls this."""

from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from msprobe.pytorch import PrecisionDebugger
from msprobe_core.dump.reader import read_dump
from tests.monitor.runs import batch

STEPS = 3
PATHS = [f"{layer}.{name}" for layer in (0, 2, 4) for name in ("weight", "bias")]


class Linear(nn.Linear):
    """With a `log`, it keeps each weight as it is used, and each gradient as it is computed."""

    log = path = None

    def forward(self, x):
        used = {"weight": self.weight * 1, "bias": self.bias * 1}
        for name, tensor in used.items() if self.log is not None else ():
            self.log["weights", f"{self.path}.{name}"].append(tensor.detach().clone())
            tensor.register_hook(self.log["gradients", f"{self.path}.{name}"].append)
        return nn.functional.linear(x, used["weight"], used["bias"])


def network(log=None):
    torch.manual_seed(0)
    model = nn.Sequential(Linear(6, 8), nn.ReLU(), Linear(8, 7), nn.Tanh(), Linear(7, 3))
    for path in (0, 2, 4):
        model[path].log, model[path].path = log, path
    return model


def losses(wrap, level=None, log=None, folder=None):
    """`wrap` gives the model to record, and a function that makes one step."""
    model, train = wrap(network(log))
    debugger = PrecisionDebugger(dump_path=folder, level=level, model=model) if level else nullcontext()
    found = []
    for step in range(STEPS):
        with debugger:
            found.append(
                train(lambda model, step=step: model(batch(2 * step + dist.get_rank())).square().mean()).item()
            )
    if level:
        debugger.close()
    return found


def norm(tensor):
    return pytest.approx(float(tensor.double().norm()), rel=1e-5)


def unwrapped(path):
    return path.replace("_fsdp_wrapped_module.", "").removeprefix("module.")


def check(name, wrap, is_sharded=True, has_module_gradients=True):
    log = defaultdict(list)
    expected = losses(wrap, log=log)
    for level in ("L0", "L1", "mix"):
        assert losses(wrap, level, folder=f"{name}_{level}") == expected, level
        dist.barrier()
        for step in range(STEPS):
            ranks = [read_dump(Path(f"{name}_{level}/step{step}/rank{rank}/dump.json")) for rank in range(2)]
            own = ranks[dist.get_rank()]
            assert not own.problems
            if level != "L1":
                check_modules(own, log, step, has_module_gradients)
            check_update(ranks if is_sharded else [own], log, step)
    return own


def check_modules(dump, log, step, has_gradients):
    calls = [call for call in dump.calls if call.op.endswith("Linear")]
    weights = {unwrapped(f"{call.module}.{leaf.label}"): leaf for call in calls for leaf in call.tensors("parameters")}
    assert {path: (leaf.shape, leaf.norm) for path, leaf in weights.items()} == {
        path: (list(log["weights", path][step].shape), norm(log["weights", path][step])) for path in PATHS
    }
    leaves = (leaf for call in calls if call.kind == "parameters_grad" for leaf in call.leaves)
    gradients = {unwrapped(f"{leaf.call.module}.{leaf.path}"): leaf.norm for leaf in leaves}
    assert gradients == {path: norm(log["gradients", path][step]) for path in PATHS if has_gradients}


def check_update(dumps, log, step):
    """Where the ranks hold parts of a tensor, the squares of their norms add up to its own."""
    squares = defaultdict(float)
    for leaf in (leaf for dump in dumps for call in dump.calls if call.kind == "optimizer" for leaf in call.leaves):
        squares[leaf.section, unwrapped(leaf.label)] += leaf.norm**2
    for path in PATHS:
        dist.all_reduce(mean := log["gradients", path][step] / 2)
        assert squares["parameters", path] ** 0.5 == norm(log["weights", path][step]), path
        assert squares["gradients", path] ** 0.5 == norm(mean), path
        if step + 1 < STEPS:
            assert squares["parameters_after", path] ** 0.5 == norm(log["weights", path][step + 1]), path


def with_adam(model):
    optimizer = torch.optim.Adam(model.parameters())

    def train(loss_of):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        optimizer.step()
        return loss

    return model, train
