"""Which module and which line is blamed, where the difference shows in another."""

import inspect
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.compare.verdicts.models import chain, in_bfloat16
from tests.compare.verdicts.runs import CLEAR, DIVERGED, LEVELS, apart, backward, data, expect, forward

TOKENS = data(2, 12, 16)


class Parts(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def linears(*names):
    return {name: nn.Linear(16, 16) for name in names}


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{Path(__file__).name}:{first + next(at for at, line in enumerate(lines) if text in line)}"


def attention(mix):
    def build(is_target):
        def run(self, x):
            queries, keys, values = (layer(x)[:, None] for layer in (self.q, self.k, self.v))
            return x + (mix if is_target else F.scaled_dot_product_attention)(queries, keys, values)[:, 0]

        return in_bfloat16(chain(attn=Parts(run, **linears("q", "k", "v")), **linears("head")), is_target)

    return backward(build, TOKENS)


def test_a_detached_softmax_is_blamed_at_its_line():
    def mix(queries, keys, values):
        scores = queries @ keys.mT / 4
        shares = scores.softmax(-1).detach()
        return shares @ values

    assert attention(mix)[1]["attn.q.weight"] is None
    cause = expect(DIVERGED, at=["attn"], says="detach cuts the gradient").causes[0]
    assert cause.source.endswith(line_of(mix, "detach"))


def test_a_detached_maximum_is_no_cause():
    def mix(queries, keys, values):
        scores = queries @ keys.mT / 4
        return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ values

    assert apart(*(gradients["attn.q.weight"] for gradients in attention(mix))) < 0.05
    expect(CLEAR)


def test_attention_that_takes_its_values_for_its_keys():
    gradients = attention(lambda queries, _, values: (queries @ values.mT / 4).softmax(-1) @ values)
    assert gradients[1]["attn.k.weight"] is None
    expect(DIVERGED, at=["attn"], says=r"the output of attn\.k here, and this run never uses it")


def shared_gradient(writes, hook=None):
    def build(is_target):
        class Double(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return 2 * x

            @staticmethod
            def backward(ctx, gradient):
                return gradient.mul_(2) if writes and is_target else 2 * gradient

        def run(self, x):
            x = self.first(x)
            if hook and is_target:
                x.register_hook(hook)
            return self.head(x + self.double_it(self.second(x)))

        return Parts(run, **linears("first", "second", "head"), double_it=Parts(lambda _, x: Double.apply(x)))

    return build


@LEVELS
def test_a_kernel_that_writes_into_a_shared_gradient(level):
    assert apart(*(gradients["first.weight"] for gradients in backward(shared_gradient(True), level=level))) > 0.1
    assert expect(DIVERGED, at=["double_it"]).causes[0].rule == "overwritten_gradient"


def test_a_kernel_that_one_run_has_and_that_returns_another_gradient_overwrites_nothing():
    class Shrink(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: 0.99 * gradient)

    def build(is_target):
        between = Shrink.apply if is_target else lambda x: x
        return Parts(lambda self, x: self.head(between(self.first(x))), **linears("first", "head"))

    backward(build, level="mix")
    (cause,) = expect(DIVERGED).causes
    assert cause.rule != "overwritten_gradient" and "0.99" in cause.message


def test_a_kernel_beside_a_hook_that_changes_the_gradient():
    backward(shared_gradient(False, lambda gradient: 1.5 * gradient))
    assert expect(DIVERGED, at=["first"]).causes[0].rule != "overwritten_gradient"


@pytest.mark.parametrize("wrong", [{"offset": None}, {"gain": 3.0}, {"is_bent": False}], ids=str)
def test_a_wrong_argument_is_the_fault_of_the_module_that_chose_it(wrong):
    def inner(self, x, offset, gain, is_bent):
        x = self.fc(x) * gain
        x = x if offset is None else x + offset
        return x.tanh() if is_bent else x

    def build(is_target):
        def outer(self, x):
            return self.middle(x, **{"offset": x.flip(0), "gain": 2.0, "is_bent": True} | (wrong if is_target else {}))

        middle = Parts(lambda self, x, **given: self.inner(x, **given), inner=Parts(inner, **linears("fc")))
        return chain(outer=Parts(outer, middle=middle), **linears("head"))

    assert apart(*forward(build)) > 0.05
    assert expect(DIVERGED, at=["outer"], says=next(iter(wrong))).causes[0].rule == "wrong_argument"


def test_a_weight_that_its_parent_uses_is_its_owners():
    def build(is_target):
        model = Parts(lambda self, x: F.linear(self.fc(x), self.head.weight), **linears("fc", "head"))
        model.head.weight.data *= 2 if is_target else 1
        return model

    assert apart(*forward(build)) > 0.4
    expect(DIVERGED, at=["head"], says="weight is 2 times")


def test_a_parent_that_takes_the_wrong_weight_is_itself_to_blame():
    def build(is_target):
        def run(self, x):
            return F.linear(x, (self.b if is_target else self.a).weight).tanh() + F.linear(x, self.b.weight)

        return chain(block=Parts(run, **linears("a", "b")))

    assert apart(*forward(build)) > 0.1
    expect(DIVERGED, at=["block"])


def test_a_missing_line_is_pointed_at_where_it_is_missing():
    def build(is_target):
        def run(self, x):
            hidden = self.up(x)
            if not is_target:
                hidden = hidden + x
            width = hidden.shape[-1]
            assert width == 16
            return self.down(hidden)

        return chain(block=Parts(run, **linears("up", "down")))

    assert apart(*forward(build)) > 0.1
    cause = expect(DIVERGED, at=["block"], says=r"`hidden = hidden \+ x`").causes[0]
    assert cause.source.endswith(line_of(build, "hidden + x")) and cause.golden_source == cause.source


def test_memory_that_is_overwritten_hides_no_fault():
    def build(is_target):
        def run(self, x):
            both = torch.full((len(x), 32), 100.0 if is_target else -100.0)
            both[:, :16].copy_(x)
            both[:, 16:].copy_(self.fc(x) * (1.2 if is_target else 1.0))
            return both.tanh()

        return chain(block=Parts(run, **linears("fc")))

    assert apart(*forward(build)) > 0.01
    expect(DIVERGED, at=["block"], says="1.2")
