"""Change, drop or add any one thing that the results depend on, and the verdict is not clear."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from msprobe import compare_models
from tests.experiment.small import WIDTH, Layer, X, both, compared, data, linear, mlp, scaled_gradient

PARTS = {
    "linear": linear,
    "norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "gelu": nn.GELU,
    "dropout": lambda: nn.Dropout(0.2),
    "residual": lambda: Layer(lambda self, x: x + self.gain * self.inner(x).tanh(), inner=linear(), gain=1.0),
    "table": lambda: Layer(lambda self, x: x + self.table.to(x.dtype), table=data(WIDTH)),
    "attention": lambda: Layer(lambda self, x: self.mix(x, x, x)[0], mix=nn.MultiheadAttention(WIDTH, 2)),
}


def build(seed):
    kinds = random.Random(seed).sample(list(PARTS), 4)
    return both(lambda _: nn.Sequential(linear(), *(PARTS[kind]() for kind in kinds), nn.Tanh(), linear()))


def change_weight(model, generator):
    generator.choice([weight for weight in model.parameters() if weight.ndim == 2]).data[0] *= -1


def change_weight_gradient(model, generator):
    generator.choice([weight for weight in model.parameters() if weight.ndim == 2]).register_hook(lambda g: 1.5 * g)


def freeze_weight(model, generator):
    generator.choice([weight for weight in model.parameters() if weight.ndim == 2]).requires_grad_(False)


def change_output(model, generator):
    generator.choice(model).register_forward_hook(lambda _, args, y: y + 0.3 * y.roll(1, 0))


def change_input_gradient(model, generator):
    generator.choice(model).register_forward_pre_hook(lambda _, args: scaled_gradient(args[0], 0.5))


def cut_gradient(model, generator):
    generator.choice(model).register_forward_hook(lambda _, args, y: y.detach())


def drop_layer(model, generator):
    model[generator.randrange(len(model))] = nn.Identity()


def add_layer(model, generator):
    model.insert(generator.randrange(len(model) + 1), generator.choice([nn.ReLU(), nn.Dropout(0.3), linear()]))


def add_output(model, generator):
    model.register_forward_hook(lambda _, args, y: (y, generator.choice([1.5, 1.5])))


def drop_row(model, generator):
    model.register_forward_hook(lambda _, args, y: y[1:])


def write_to_input(model, generator):
    def hook(module, args, y):
        args[0].data.mul_(2)

    model.register_forward_hook(hook)


CHANGES = [
    *(change_weight, change_weight_gradient, freeze_weight, change_output, change_input_gradient, cut_gradient),
    *(drop_layer, add_layer, add_output, drop_row, write_to_input),
]


def check_change(seed):
    target, golden = build(seed)
    CHANGES[seed % len(CHANGES)](target, random.Random(seed))
    result = compare_models(target.bfloat16() if seed % 2 else target, golden, X, level="mix" if seed % 3 else "L0")
    assert not result, str(result)


def check_twin(seed):
    target, golden = build(seed)
    result = compare_models(target.bfloat16() if seed % 2 else target, golden, X, level="mix" if seed % 3 else "L0")
    assert result.verdict == ("close" if seed % 2 else "identical"), str(result)


@pytest.mark.parametrize("seed", range(2 * len(CHANGES)))
def test_one_change_is_never_clear(seed):
    check_change(seed)


@pytest.mark.parametrize("seed", range(4))
def test_a_twin_is_clear(seed):
    check_twin(seed)


@pytest.mark.parametrize(
    "target",
    [
        nn.Dropout(0.1),
        nn.Dropout(0.5).eval(),
        Layer(lambda self, x: functional.dropout(x, 0.1)),
    ],
)
def test_dropout_is_compared_as_a_setting(target):
    result = compared(lambda is_target: mlp(drop=target if is_target else nn.Dropout(0.5)))
    assert result.verdict == "diverged" and "0.5" in result.causes[0].message


@pytest.mark.parametrize("name", ["fc.bias", "norm.weight", "norm.bias"])
@pytest.mark.parametrize("factor", [1.0, 0.8, 1.3])
def test_a_long_sum_in_bfloat16_excuses_no_factor(name, factor):
    target, golden = both(lambda _: mlp(norm=nn.LayerNorm(WIDTH)))
    target.bfloat16().get_parameter(name).register_hook(lambda gradient: factor * gradient)
    result = compare_models(target, golden, data(2048, WIDTH), level="L0")
    assert [cause.module for cause in result.causes] == ([] if factor == 1 else [name.partition(".")[0]])
    assert bool(result) == (factor == 1)


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1e7), (torch.bfloat16, 300.0)])
def test_a_module_that_magnifies_rounding_hides_no_fault(dtype, gain):
    def build(is_target):
        def forward(self, x):
            with torch._C.DisableTorchFunction():
                return (gain * x.double() + is_target).sin().to(x.dtype)

        return mlp(wave=Layer(forward)).to(dtype)

    cause = compared(build, gradients=False).causes[0]
    assert cause.module == "wave"


def test_a_gradient_that_should_vanish_may_not_be_large():
    def build(is_target):
        model = mlp(norm=nn.BatchNorm1d(WIDTH))
        if is_target:
            model.fc.bias.register_hook(lambda gradient: gradient + 1)
        return model

    assert compared(build, level="L0").causes[0].module == "fc"
