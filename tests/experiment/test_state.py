"""Each pass starts from the same state, and the models end in it."""

import copy
import itertools
import random
import signal
import sys
from collections import deque
from types import SimpleNamespace

import mindspore as ms
import numpy as np
import pytest
import torch
from torch import nn

from msprobe import compare_models
from tests.experiment.small import WIDTH, Layer, X, both, compared, linear, mlp


def growing_table(stretch):
    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.register_buffer("table", (torch.arange(len(x))[:, None] / stretch).cos(), persistent=False)
        return x * self.table[: len(x)]

    return mlp(rope=Layer(forward, length=1, table=nn.Buffer(torch.ones(1, 1), persistent=False)))


def recurrent(start):
    def forward(self, x):
        self.state = self.cell(x, self.state).detach()
        return self.out(self.state)

    return Layer(forward, cell=nn.GRUCell(WIDTH, WIDTH), out=linear(), state=torch.full((8, WIDTH), start / 4))


def accumulating(start):
    def forward(self, x):
        self.total += x
        self.notes.steps += 1
        self.notes.counts += 1
        self.history.append(x)
        return self.total * len(self.history) / (self.notes.steps * float(self.notes.counts[0]))

    notes = SimpleNamespace(steps=start, counts=np.ones(1))
    return mlp(sums=Layer(forward, total=torch.zeros(8, WIDTH), notes=notes, history=deque()))


def noisy(seed):
    captured = torch.Generator().manual_seed(0)

    def forward(self, x):
        draws = (torch.rand((), generator=generator) for generator in (self.own, captured))
        return x * sum(draws) * self.numpy.random() * self.legacy.rand() * self.python.random()

    numpy = {"numpy": np.random.default_rng(seed), "legacy": np.random.RandomState(0)}
    return mlp(noise=Layer(forward, own=torch.Generator().manual_seed(0), python=random.Random(0), **numpy))


def lazy(size):
    def forward(self, x):
        if self.late is None:
            self.late = linear()
        return self.late(x)

    return mlp(lazy=nn.LazyLinear(WIDTH), norm=nn.LazyBatchNorm1d(eps=0.1 * size), own=Layer(forward, late=None))


def observed(size):
    quantiser = torch.ao.quantization.FakeQuantize.with_args(
        observer=torch.ao.quantization.MovingAveragePerChannelMinMaxObserver,
        qscheme=torch.per_channel_affine,
        quant_min=0,
        quant_max=255 // size**3,
    )
    return mlp(quantise=quantiser())


STATEFUL = [growing_table, recurrent, accumulating, noisy, lazy, observed]


@pytest.mark.parametrize("build", STATEFUL)
def test_state_is_no_rounding_and_is_left_as_it_was(build):
    target, golden = both(lambda _: build(1))
    result = compare_models(target, golden, X)
    assert result and not any(kind.error for kind in result.details.results.values())
    assert compare_models(both(lambda _: build(4))[0], golden, X).verdict == "diverged"
    outputs = []
    for model in (target, golden, both(lambda _: build(1))[0]):
        torch.manual_seed(1)
        outputs.append(model(X))
    assert torch.equal(outputs[0], outputs[2]) and torch.equal(outputs[1], outputs[2])


def test_a_lazy_layer_stays_lazy():
    model = nn.LazyLinear(4)
    assert compare_models(model, model, X)
    assert type(model) is nn.LazyLinear and model.has_uninitialized_params()
    assert model(X[:, :3]).shape == (8, 4)


def test_state_that_cannot_be_restored_is_a_doubt_and_no_cause():
    result = compared(lambda _: mlp(count=Layer(lambda self, x: x * next(self.steps), steps=itertools.count(1))))
    assert result.verdict == "inconclusive" and result.doubts[0].reason == "not_repeatable"


def test_a_mindspore_cell_with_state():
    class Stateful(ms.nn.Cell):
        def __init__(self, start):
            super().__init__()
            self.norm, self.generator = ms.nn.BatchNorm1d(WIDTH), ms.Generator().manual_seed(0)
            self.state, self.steps = ms.Tensor(np.full((8, WIDTH), start, np.float32)), []

        def construct(self, x):
            self.steps.append(1)
            self.state = self.state + self.norm(x) * float(self.generator.initial_seed() + 1)
            self.generator.manual_seed(7)
            self.set_train(False)
            return self.state * len(self.steps)

    target, golden = Stateful(0).set_train(), Stateful(0).set_train()
    assert compare_models(target, golden, X)
    assert compare_models(Stateful(1).set_train(), golden, X).verdict == "diverged"
    assert golden.norm.training and not golden.steps and not golden.norm.moving_mean.asnumpy().any()
    assert np.array_equal(
        golden(ms.Tensor(X.numpy())).asnumpy(), Stateful(0).set_train()(ms.Tensor(X.numpy())).asnumpy()
    )


def run_until(moment, action, strike):
    """Strikes from that call on, among the calls of the functions that change or restore a model."""
    count = 0

    def profile(frame, event, _):
        nonlocal count
        if event == "call" and any(part in frame.f_code.co_filename for part in ("experiment", "seeding", "patching")):
            count += 1
            if count >= moment:
                strike(count == moment)

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("seed", range(8))
def test_ctrl_c_at_any_moment_and_again_during_the_cleanup(seed):
    target, golden = both(lambda _: mlp(norm=nn.BatchNorm1d(WIDTH), state=recurrent(1)))
    target.fc.weight.grad = torch.ones(WIDTH, WIDTH)
    generator = random.Random(seed)

    def state():
        models = [(m.state_dict(), m.state.state, [p.grad for p in m.parameters()]) for m in (target, golden)]
        return copy.deepcopy((models, torch.get_rng_state(), torch.is_grad_enabled()))

    def strike(is_first):
        if is_first or generator.random() < 0.01:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    before, patched = state(), (nn.Module.__call__, nn.functional.dropout)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_until(generator.randrange(1, 9000), lambda: compare_models(target, golden, X, level="L0"), strike)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (nn.Module.__call__, nn.functional.dropout) == patched
