"""Backward records hold a call's own gradients."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.pytorch.models import Lambda


class Branching(nn.Module):
    """Its modules share inputs, work in place, and return views or what they were given."""

    def __init__(self):
        super().__init__()
        self.first, self.act, self.same = nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Identity()
        self.left, self.right, self.norm = nn.Linear(4, 4), nn.Bilinear(4, 4, 4), nn.LayerNorm(4)
        self.flat = nn.Flatten()

    def forward(self, x):
        y = self.same(self.act(self.first(x)))
        return self.flat(self.norm(self.left(y) + self.right(y, x) + y))


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_gradients_equal_those_of_the_module_replayed_alone(recording, level):
    torch.manual_seed(0)
    model = Branching()
    with recording(task="tensor", level=level).step(model) as run:
        (model(torch.randn(2, 3, 4, requires_grad=True)) * torch.randn(2, 12)).sum().backward()
    for path, module in model.named_children():
        label, alone = f"Module.{path}.{type(module).__name__}", copy.deepcopy(module)
        alone.zero_grad()
        rows = [leaf.row for leaf in run.calls()[f"{label}.forward.0"].tensors("input")]
        inputs = [run.tensor(row).requires_grad_() for row in rows]
        alone(*(given.clone() for given in inputs)).backward(run.tensor(f"{label}.backward.0.input.0"))
        for index, given in enumerate(inputs):
            assert torch.equal(run.tensor(f"{label}.backward.0.output.{index}"), given.grad), label
        for name, parameter in alone.named_parameters():
            assert torch.equal(run.tensor(f"{label}.parameters_grad.0.{name}"), parameter.grad), label


def test_parameter_gradients_per_accumulation_and_from_main_grad(recording):
    model = nn.Linear(1, 1)
    model.bias.main_grad = torch.zeros(1)
    accumulator = torch.autograd.graph.get_gradient_edge(model.bias).node
    accumulator.register_hook(lambda _, gradients: model.bias.main_grad.add_(gradients[0]) is None or None)
    with recording().step(model) as run:
        for value in (2.0, 5.0):
            model(torch.tensor([value])).backward()
    records = [run.calls()[f"Module.Linear.parameters_grad.{number}"].body for number in range(2)]
    assert [(body["weight"][0]["Max"], body["bias"][0]["Max"]) for body in records] == [(2, 1), (5, 2)]


def test_weights_of_a_module_that_is_never_called_have_gradients(recording):
    model = Lambda(lambda self, x: self.attention(x, x, x)[0].sum(), attention=nn.MultiheadAttention(4, 1))
    with recording(level="L0").step(model) as run:
        model(torch.ones(3, 4)).backward()
    name = "Module.attention.out_proj.NonDynamicallyQuantizableLinear.parameters_grad.0"
    assert run.calls()[name].body["bias"][0]["Max"] == 3


class Recompute(torch.autograd.Function):
    """Checkpointing as Megatron does it."""

    @staticmethod
    def forward(context, module, x):
        context.module, context.x = module, x.detach()
        return module(x)

    @staticmethod
    def backward(context, gradient):
        x = context.x.requires_grad_()
        with torch.enable_grad():
            output = context.module(x)
        torch.autograd.backward(output, gradient * 1)
        return None, x.grad


CHECKPOINTS = {
    "reentrant": lambda module, x: checkpoint(module, x, use_reentrant=True),
    "not reentrant": lambda module, x: checkpoint(module, x, use_reentrant=False),
    "custom function": Recompute.apply,  # bound before recording begins
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recomputation_is_marked(recording, kind):
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model = Lambda(lambda self, x: CHECKPOINTS[kind](self.block, x), block=block)
    with recording().step(model) as run:
        model(torch.ones(2, 4, requires_grad=True)).sum().backward()
    calls = run.calls()
    for name in ("Module.block.1.Tanh.forward.{}", "Torch.tanh.{}.forward"):
        assert [calls[name.format(number)].body.get("is_recompute") for number in range(2)] == [None, True]
    assert sum(call.op == "Tanh" and call.is_backward for call in calls.values()) == 1


def test_custom_function_and_the_calls_inside_it(recording):
    model = Lambda(
        lambda self, x: self.wrapper(x), wrapper=Lambda(lambda self, x: Recompute.apply(self.inner, x), inner=nn.Tanh())
    )
    x = torch.ones(2, requires_grad=True)
    with recording(task="tensor").step(model) as run:
        model(x).sum().backward()
    calls = run.calls()
    assert calls["Module.wrapper.inner.Tanh.forward.0"].parent.name == "Function.Recompute.0.forward"
    assert calls["Function.Recompute.0.forward"].body["arg_names"] == ["module", "x"]
    assert calls["Function.Recompute.0.backward"].body["gradient_of"]["output"] == ["input.1"]
    assert torch.equal(run.tensor("Function.Recompute.0.backward.output.0"), x.grad)
    in_backward = calls["Tensor.__mul__.0.forward"]
    assert (in_backward.body["in_backward"], in_backward.module) == (True, "wrapper")


@pytest.mark.parametrize("shared_with_main_thread", [False, True])
def test_a_module_that_hands_work_to_another_thread(recording, shared_with_main_thread):
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            tripled = pool.submit(lambda: x * 2 * 1.5).result()
        return tripled + x if shared_with_main_thread else tripled

    model, x = nn.Sequential(nn.Identity(), Lambda(forward)), torch.ones(2, requires_grad=True).neg().neg().neg()
    with recording(level="L0").step(model) as run:
        model(x).sum().backward()
    (gradient,) = run.calls()["Module.1.Lambda.backward.0"].tensors("output")
    assert gradient.tensor.max == 3 + shared_with_main_thread


def test_weights_are_read_after_the_hooks_that_gather_them(recording):
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.empty(0)
    model.register_forward_pre_hook(lambda module, _: setattr(module.weight, "data", torch.full((2, 2), 3.0)))
    with recording(level="L0").step(model) as run:
        model(torch.ones(2)).sum().backward()
    (weight,) = run.calls()["Module.Linear.forward.0"].tensors("parameters")
    (gradient,) = run.calls()["Module.Linear.parameters_grad.0"].leaves
    assert (weight.shape, weight.tensor.max, gradient.shape) == ([2, 2], 3, [2, 2])
    assert len(model._forward_pre_hooks) == 1


def test_each_use_of_a_weight_that_autocast_casts_once_has_its_own_share(recording):
    layer, batches, run = nn.Linear(4, 4), torch.randn(2, 3, 4), recording(task="tensor")
    with run.step(layer):
        with torch.autocast("cpu", torch.bfloat16):
            loss = sum(layer(batch).sum() for batch in batches)
        loss.backward()
    for number, batch in enumerate(batches):
        record = run.calls()[f"Functional.linear.{number}.backward"]
        share = run.tensor(f"{record.name}.output.{record.gradient_of['output'].index('input.1')}")
        torch.testing.assert_close(share, batch.sum(0).expand(4, 4), rtol=2e-2, atol=2e-2)
