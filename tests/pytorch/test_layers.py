"""A built-in layer shares its readings and gradients with the op inside it, unless the program can come between."""

import copy
import ctypes
import functools
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F

LAYERS = {
    "linear": (nn.Linear(4, 3), [(2, 5, 4)]),
    "convolution": (nn.Conv1d(2, 3, 2), [(1, 2, 5)]),
    "padded convolution": (nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), [(1, 2, 5)]),
    "batch norm": (nn.BatchNorm1d(4), [(3, 4)]),
    "in place": (nn.ReLU(inplace=True), [(6,)]),
    "idle": (nn.Dropout(0.0), [(6,)]),
    "no op": (nn.Identity(), [(6,)]),
    "view": (nn.Flatten(), [(2, 3, 2)]),
    "two inputs": (nn.Bilinear(3, 2, 2), [(4, 3), (4, 2)]),
    "two outputs": (nn.MaxPool1d(2, return_indices=True), [(1, 2, 6)]),
    "recurrent": (nn.GRU(3, 2), [(4, 3)]),
}


def module_records(recording, layer, shapes, wanting):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=wanting) for shape in shapes]
    with recording().step(layer) as run:
        output = layer(*(one * 2 for one in inputs))
        output = output[0] if isinstance(output, tuple) else output
        for _ in range(2 * output.requires_grad):
            output.square().sum().backward(retain_graph=True)
    return {
        call.name: (call.body.get("gradient_of"), [(leaf.path, leaf.entry | {"origin": ""}) for leaf in call.leaves])
        for call in run.dump().calls
        if call.kind == "module"
    }


@pytest.mark.parametrize("wanting", [True, False], ids=["inputs want gradients", "inputs want none"])
@pytest.mark.parametrize("name", LAYERS)
def test_sharing_changes_no_record(recording, name, wanting):
    layer, shapes = LAYERS[name]
    hooked = copy.deepcopy(layer)
    hooked.register_forward_hook(lambda *_: None)
    shared = module_records(recording, copy.deepcopy(layer), shapes, wanting)
    assert shared
    assert shared == module_records(recording, hooked, shapes, wanting)


def poke(tensor, value):
    ctypes.c_float.from_address(tensor.data_ptr()).value = value


def around_relu(relu, x, *args, **kwargs):
    poke(x, 5)
    output = relu(x, *args, **kwargs)
    poke(output, 9)
    return output


@contextmanager
def hooks(layer, monkeypatch):
    layer.register_forward_pre_hook(lambda _, args: poke(args[0], 5))
    layer.register_forward_hook(lambda _, args, output: poke(output, 9))
    yield


@contextmanager
def global_hooks(layer, monkeypatch):
    with (
        nn.modules.module.register_module_forward_pre_hook(lambda _, args: poke(args[0], 5)),
        nn.modules.module.register_module_forward_hook(lambda _, args, output: poke(output, 9)),
    ):
        yield


@contextmanager
def replaced_function(layer, monkeypatch):
    monkeypatch.setattr(F, "relu", lambda x, inplace: around_relu(torch.relu, x))
    yield


@contextmanager
def replaced_forward(layer, monkeypatch):
    forward = nn.ReLU.forward
    wrapped = functools.wraps(forward)(lambda self, x: around_relu(functools.partial(forward, self), x))
    monkeypatch.setattr(nn.ReLU, "forward", wrapped)
    yield


@contextmanager
def another_mode(layer, monkeypatch):
    class Poking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return around_relu(func, *args, **kwargs) if func is F.relu else func(*args, **(kwargs or {}))

    with Poking():
        yield


@pytest.mark.parametrize("between", [hooks, global_hooks, replaced_function, replaced_forward, another_mode])
def test_a_write_between_a_layer_and_its_op_is_seen(recording, monkeypatch, between):
    layer, x = nn.ReLU(), torch.zeros(8)
    with recording().step(layer) as run, between(layer, monkeypatch):
        layer(x)
    op, module = ([leaf.entry["Max"] for leaf in call.leaves if leaf.is_tensor] for call in run.dump().calls)
    assert (module, op) == ([0, 9], [5, 5])
