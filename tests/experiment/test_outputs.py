"""Whatever a model returns or writes is a result."""

import dataclasses
from collections import OrderedDict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import msprobe
from tests.experiment.small import WIDTH, Layer, X, compared, linear, scaled_gradient

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Cyclic:
    def __init__(self, value):
        self._value, self.owner = value, self


def heads(target, golden):
    def build(is_target):
        returned = target if is_target else golden
        return Layer(lambda self, x: returned(self.a(x), self.b(x)), a=linear(), b=linear())

    return build


def hidden(tensor, factor):
    """Times the factor, in a way that no recorded op shows."""
    with torch._C.DisableTorchFunction():
        return tensor * factor


HOLDERS = {
    "dataclass": Frozen,
    "slots": Slotted,
    "cycle": Cyclic,
    "namespace": lambda b: SimpleNamespace(inner=[deque([b])]),
    "set": lambda b: {b},
    "closure": lambda b: lambda: b,
    "distribution": lambda b: torch.distributions.Normal(b, b.exp()),
    "array": lambda b: b.detach().numpy(),
    "float": lambda b: b.detach().abs().sum().item(),
    "list": lambda b: b.tolist(),
    "count": lambda b: 10**6 + int(b.detach().abs().sum()),
    "string": lambda b: f"{b.detach().abs().sum():.0f}",
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_second_output_counts_in_any_container(hold):
    def golden(a, b):
        return a, hold(hidden(b, 1.0))

    assert compared(heads(golden, golden), level="L0")
    result = compared(heads(lambda a, b: (a, hold(hidden(b, 1.5))), golden), level="L0")
    assert (result.causes[0].module, result.causes[0].phase) == ("", "forward"), str(result)


@pytest.mark.parametrize(
    ("target", "golden", "said"),
    [
        (lambda a, b: (a, b[:-1]), lambda a, b: (a, b), "[7, 16]"),
        (lambda a, b: (a, b[:0]), lambda a, b: (a, b), "[0, 16]"),
        (lambda a, b: {"std": a, "mean": b}, lambda a, b: {"mean": a, "std": b}, "holds what the golden model has in"),
        (lambda a, b: [b, a], lambda a, b: (a, b), "holds what the golden model has in"),
        (lambda a, b: (a + b).detach(), lambda a, b: a + b, "no gradient here"),
        (lambda a, b: (a, b), lambda a, b: (a, b.detach()), "a gradient here and none"),
        (lambda a, b: a, lambda a, b: (a, b), "only the golden model has output.1"),
        (lambda a, b: (a, Slotted(b)), lambda a, b: (a, None), "only the target has output.1.value"),
        (lambda a, b: (a, b.T), lambda a, b: (a, b), "[16, 8]"),
        (lambda a, b: (a, iter([a])), lambda a, b: (a, iter([b])), "cannot be read"),
    ],
)
def test_outputs_that_do_not_match_are_named(target, golden, said):
    result = compared(heads(target, golden))
    assert not result and said in str(result)


@pytest.mark.parametrize(
    "target",
    [
        lambda a, b: {"std": b, "mean": a},
        lambda a, b: (a, b, None),
        Pair,
        lambda a, b: SimpleNamespace(mean=a, std=b, _is_checked=True),
    ],
)
def test_the_container_itself_is_free(target):
    result = compared(heads(target, lambda a, b: {"mean": a, "std": b}))
    assert result, str(result)


def test_a_tensor_that_is_returned_twice_is_healthy_in_bfloat16():
    build = heads(*[lambda a, b: (a, SimpleNamespace(same=a, derived=a.exp() + b))] * 2)
    result = compared(lambda is_target: build(is_target).to(torch.bfloat16 if is_target else torch.float32))
    assert result.verdict == "close", str(result)


def test_a_cache_that_only_one_model_returns_is_noted():
    class KeyCache(SimpleNamespace):
        pass

    result = compared(heads(lambda a, b: a + b, lambda a, b: (a + b, KeyCache(keys=b))))
    assert result and "only the golden model returns a cache" in str(result)


def test_the_fills_of_a_mask_hide_no_other_value():
    def masked(factor):
        return lambda a, b: Slotted(hidden(a, factor).masked_fill(b > 1, -1e9))

    assert compared(heads(masked(1.1), masked(1.0)), gradients=False, level="L0").verdict == "diverged"


def test_an_output_beside_the_loss_gets_a_gradient():
    def returned(factor):
        return lambda a, b: (a.square().mean(), a, scaled_gradient(b, factor))

    assert compared(heads(returned(2.0), returned(1.0))).causes[0].phase == "backward"


@pytest.mark.parametrize("kept_in", ["argument", "attribute"])
def test_what_a_call_keeps_for_the_next_one_is_a_result(kept_in):
    def build(factor):
        def forward(self, x, cache):
            y = self.fc(x)
            (cache if kept_in == "argument" else self).last = hidden(y.detach(), factor)
            return y

        return Layer(forward, fc=linear())

    inputs = X, SimpleNamespace(last=torch.zeros(8, WIDTH))
    assert compared(lambda is_target: build(1.0), inputs).verdict == "identical"
    assert ".last differs after the call" in str(compared(lambda is_target: build(1.0 + is_target), inputs))
    assert not inputs[1].last.any()


@pytest.mark.parametrize("name", ["table", "renamed"])
@pytest.mark.parametrize("fault", [None, "frozen", "doubled"])
def test_the_gradient_of_a_weight_whose_module_is_never_called(name, fault):
    def build(is_target):
        own = name if is_target else "table"
        model = Layer(lambda self, x: self.fc(x) @ getattr(self, own).weight, fc=linear(), **{own: linear()})
        weight = getattr(model, own).weight
        if is_target and fault == "frozen":
            weight.requires_grad_(False)
        if is_target and fault == "doubled":
            weight.register_hook(lambda gradient: 2 * gradient)
        return model

    assert bool(compared(build, level="L0")) == (fault is None)


def test_models_that_return_nothing_are_not_clear():
    result = compared(lambda _: Layer(lambda self, x: self.fc(x).sum().item() * 0 or None, fc=nn.Linear(WIDTH, 1)))
    assert "neither model returns a value" in str(result) and not result


def test_an_array_of_strings_is_compared():
    def labels(shift):
        return lambda a, b: np.array(list("abcdefghijklmnopq"))[a.argmax(-1).numpy() + shift]

    assert compared(heads(labels(0), labels(0))) and not compared(heads(labels(1), labels(0)))


class Encoder(nn.Module):
    """Its head reads only the first token, so the last layer may leave out the others."""

    def __init__(self, prunes):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.head = nn.Linear(8, 8), LastLayer(prunes), nn.Linear(8, 8)

    def forward(self, x):
        return self.head(self.last(self.first(x))[:, 0])


class LastLayer(nn.Module):
    def __init__(self, prunes):
        super().__init__()
        self.add_module("pruned" if prunes else "whole", nn.Linear(8, 8))

    def forward(self, x):
        return self.pruned(x[:, :1]).tanh() if hasattr(self, "pruned") else self.whole(x).tanh()


def test_tokens_that_reach_no_result_may_be_left_out():
    target, golden = (nn.Sequential(OrderedDict([(name, Encoder(name == "port"))])) for name in ("port", "original"))
    result = msprobe.compare_models(target, golden, torch.randn(4, 5, 8))
    assert result, result
