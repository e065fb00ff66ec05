"""What a step really computed, and how far two steps are apart. Nothing here comes from a dump."""

from contextlib import nullcontext

import torch


def apart(a, b):
    """The norm of the difference over the larger norm. With NaN or Inf it is infinite."""
    larger = max(a.norm(), b.norm())
    if not (a - b).isfinite().all():
        return float("inf")
    return float((a - b).norm() / larger) if larger else 0.0


def take_step(weights, compute, optimizer=None, debugger=None):
    """One step, in which `compute()` gives the loss and the outputs by name. Returns `{result: {name: tensor}}`."""
    before = {name: _copy(weight) for name, weight in weights.items()}
    with debugger or nullcontext():
        loss, outputs = compute()
        loss.backward()
        if optimizer:
            optimizer.step()
    if debugger:
        debugger.close()
    results = {
        "loss": {"loss": _copy(loss)},
        "outputs": {name: _copy(output) for name, output in outputs.items()},
        "gradients": {name: 0 * before[name] if w.grad is None else _copy(w.grad) for name, w in weights.items()},
    }
    if optimizer:
        results["update"] = {name: _copy(weight) - before[name] for name, weight in weights.items()}
    return results


def _copy(tensor):
    return tensor.detach().to(torch.float64, copy=True)


def overall_errors(target, golden):
    """The error of each result, with all its tensors taken as one vector."""

    def joined(tensors):
        return torch.cat([tensor.flatten() for tensor in tensors.values()])

    return {result: apart(joined(target[result]), joined(golden[result])) for result in golden}


def tensor_errors(target, golden):
    return {
        result: {name: apart(target[result][name], tensor) for name, tensor in tensors.items()}
        for result, tensors in golden.items()
    }


def described(errors):
    return ", ".join(f"{result} {error:.1e}" for result, error in errors.items())
