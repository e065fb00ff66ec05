"""Updates that no optimizer's hook sees, and gradients from `torch.func`, are judged by what goes in and comes out."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from tests.compare.verdicts.models import mlp
from tests.compare.verdicts.runs import CLEAR, DIVERGED, NOT_CLEAR, X, Y, apart, both, expect, joined, record

EVERY_LEVEL = pytest.mark.parametrize("level", ["L0", "L1", "mix"])


def loss_of(model):
    return F.mse_loss(model(X.to(next(model.parameters()).dtype)).float(), Y)


def with_optimizer(model, rate, wrap=lambda step: step):
    update = wrap(torch.optim.SGD(model.parameters(), rate).step)
    return lambda: (model.zero_grad(), loss_of(model).backward(), update())


def by_hand(model, rate):
    def step():
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss_of(model), weights)):
            weight.data -= rate * gradient

    return step


def functional_gradients(model):
    def loss(weights):
        return F.mse_loss(torch.func.functional_call(model, weights, X.to(model.head.weight.dtype)).float(), Y)

    return torch.func.grad(loss)({name: weight.detach() for name, weight in model.named_parameters()})


def with_transform(model, rate):
    def step():
        for name, gradient in functional_gradients(model).items():
            model.get_parameter(name).data.sub_(gradient, alpha=rate)

    return step


def compiled(step):
    torch.compiler.reset()  # after eight compilations of one function, it would run as it is
    return torch.compile(step, backend="eager")


UPDATES = {
    "compiled": partial(with_optimizer, wrap=compiled),
    "by_hand": by_hand,
    "transform": with_transform,
}


def train(make_step, level="mix", steps=1, dtype=torch.float32):
    """`make_step(model, is_target)`. Returns how far the two runs' updates are apart."""

    def run(folder, is_target):
        model = mlp().to(dtype if is_target else torch.float32)
        before = joined(model.parameters())
        record(folder, model, *[make_step(model, is_target)] * steps, level=level)
        return joined(model.parameters()) - before

    return apart(*both(run))


@EVERY_LEVEL
@pytest.mark.parametrize("how", UPDATES)
def test_another_rate_shows_in_the_last_step(how, level):
    assert train(lambda model, is_target: UPDATES[how](model, 0.5 if is_target else 0.1), level) > 0.5
    expect(DIVERGED, says="5 times as far|is 0.5 here and 0.1")


@EVERY_LEVEL
@pytest.mark.parametrize("how", UPDATES)
def test_the_same_update_as_an_optimizers_is_clear(how, level):
    assert train(lambda model, is_target: (UPDATES[how] if is_target else with_optimizer)(model, 0.1), level, 2) < 1e-5
    expect(CLEAR)


@pytest.mark.parametrize("how", UPDATES)
def test_another_rate_than_an_optimizers(how):
    assert train(lambda model, is_target: UPDATES[how](model, 0.11) if is_target else with_optimizer(model, 0.1)) > 0.05
    expect(DIVERGED, says="1.1 times as far.*compiled or written by hand here")


@pytest.mark.parametrize("how", ["by_hand", "transform"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_another_dtype_is_clear(how, dtype):
    assert train(lambda model, _: UPDATES[how](model, 0.1), steps=2, dtype=dtype) < 0.3
    expect(CLEAR)


@pytest.mark.parametrize("level", ["L0", "mix"])
def test_adam_by_hand_under_autocast_is_clear(level):
    def make_step(model, is_target):
        moments = {weight: (torch.zeros_like(weight), torch.zeros_like(weight)) for weight in model.parameters()}

        def step():
            model.zero_grad()
            with torch.autocast("cpu", enabled=is_target):
                loss_of(model).backward()
            for weight, (mean, square) in moments.items():
                mean.lerp_(weight.grad, 0.1)
                square.lerp_(weight.grad**2, 0.01)
                weight.data -= 1e-3 * mean / (square.sqrt() + 1e-8)

        return step

    assert train(make_step, level, steps=2) < 0.2
    expect(CLEAR)


def test_a_forgotten_update_is_not_clear():
    assert train(lambda model, is_target: by_hand(model, 0.0 if is_target else 0.1), "L0") == 1
    expect(NOT_CLEAR)


@EVERY_LEVEL
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_weight_that_is_changed_beside_the_optimizer(when, level):
    def make_step(model, is_target):
        def wrap(step):
            decay = partial(model.fc2.weight.data.mul_, 0.99) if is_target else lambda: None
            return lambda: [action() for action in ((decay, step) if when == "before" else (step, decay))]

        return with_optimizer(model, 0.1, wrap)

    assert train(make_step, level) > 0.01
    expect(DIVERGED, at=["fc2"], says="outside the optimizer's step also changes the weights here")


def test_weights_that_are_loaded_after_the_start_are_not_updated():
    def run(folder, is_target):
        model, other = mlp(), mlp()
        saved = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        model = other if is_target else model
        record(folder, model, lambda: (model.load_state_dict(saved), loss_of(model).backward()))
        return model.fc2.weight.grad

    assert torch.equal(*both(run))
    expect(CLEAR)


@EVERY_LEVEL
def test_a_wrong_gradient_that_a_transform_only_returns(level):
    def run(folder, is_target):
        model = mlp()
        other_half = torch.detach if is_target else torch.clone
        model.fc2.register_forward_hook(lambda _, __, output: output * 0.5 + other_half(output * 0.5))
        return record(folder, model, partial(functional_gradients, model), level=level)["fc2.weight"]

    assert apart(*both(run)) > 0.4
    expect(DIVERGED)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "damage", "says"),
    [
        (
            partial(torch.optim.SGD, momentum=0.9),
            lambda state: state.clear(),
            "momentum_buffer .* missing or zero here",
        ),
        (torch.optim.Adam, lambda state: state.clear(), "missing or zero here"),
        (torch.optim.Adam, lambda state: state["exp_avg_sq"].mul_(100), "exp_avg_sq .* differs"),
        (torch.optim.Adam, lambda state: state["step"].add_(1000), "step .* is 1001 here and 1 in"),
        (torch.optim.Adam, lambda state: None, None),
    ],
)
def test_the_optimizers_state_after_a_resume(kind, damage, says, dtype):
    def make_step(model, is_target):
        optimizer = kind(model.parameters(), lr=0.01)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=is_target and dtype != torch.float32):
                loss_of(model).backward()
            optimizer.step()

        F.mse_loss(model(X.flip(0)), Y).backward()
        optimizer.step()
        for state in optimizer.state.values():
            if is_target:
                damage(state)
        return step

    assert (train(make_step) > 0.15) == bool(says)
    result = expect(DIVERGED if says else CLEAR, says=says or "")
    assert [cause.rule for cause in result.causes] == (["optimizer_state"] if says else [])
