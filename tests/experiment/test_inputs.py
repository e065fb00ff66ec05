"""Each pass is given the inputs as the user made them."""

import threading

import mindspore as ms
import numpy as np
import pytest
import torch
import transformers
from torch import nn

from msprobe import compare_models
from tests.experiment.small import WIDTH, Layer, X, both, compared, data, linear, mlp, scaled_gradient

STRIDED = {
    "transposed": data(WIDTH, 8).T,
    "sliced": data(8, 2 * WIDTH)[:, ::2],
    "expanded": data(1, WIDTH).expand(8, WIDTH),
    "offset": data(9, WIDTH)[1:],
    "windows": data(23).unfold(0, WIDTH, 1),
}


@pytest.mark.parametrize("x", STRIDED.values(), ids=STRIDED)
def test_an_input_keeps_its_strides_in_every_pass(x):
    seen = set()

    def forward(self, given):
        if self.is_target:
            seen.add((given.stride(), given.storage_offset()))
        return self.fc(given)

    assert compared(lambda is_target: Layer(forward, fc=linear(), is_target=is_target), x).verdict == "identical"
    assert seen == {(x.stride(), x.storage_offset())}


@pytest.mark.parametrize("x", [STRIDED["transposed"], STRIDED["transposed"].numpy()])
def test_a_kernel_that_ignores_strides_is_found(x):
    def build(is_target):
        return mlp(), Layer(lambda self, x: x.as_strided(x.shape, (WIDTH, 1)) if is_target else x.contiguous())

    result = compared(lambda is_target: nn.Sequential(*reversed(build(is_target))), x)
    assert result.causes[0].module == "0"


def test_a_mindspore_model_is_given_a_transposed_input_as_one():
    class Cell(ms.nn.Cell):
        def construct(self, x):
            return x * (2 if x.is_contiguous() else 3)

    assert compare_models(Cell(), Layer(lambda self, x: x * 2), X)
    assert compare_models(Cell(), Layer(lambda self, x: x * 2), STRIDED["transposed"]).verdict == "diverged"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("x", [X, X.round()], ids=["fractions", "whole"])
def test_inputs_get_gradients_whatever_the_outer_mode(mode, x):
    def build(factor):
        return Layer(lambda self, x: self.fc(scaled_gradient(x, factor)), fc=linear())

    target, golden = both(lambda is_target: build(1.0 + is_target))
    with mode():
        assert compare_models(target, golden, x.clone()).causes[0].phase == "backward"
        assert compare_models(golden, golden, x.clone()).verdict == "identical"
        assert not torch.is_grad_enabled()


def test_models_that_were_built_in_inference_mode_are_compared_forward():
    with torch.inference_mode():
        result = compared(lambda _: mlp(norm=nn.BatchNorm1d(WIDTH)))
    assert result and "only the forward pass" in str(result)


def test_a_cache_starts_the_same_in_every_pass_and_stays_the_users():
    config = transformers.GPT2Config(vocab_size=50, n_embd=WIDTH, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    target, golden = both(lambda _: transformers.GPT2LMHeadModel(config).eval())
    ids = torch.arange(12).view(2, 6)
    cache = golden(ids).past_key_values
    result = compare_models(target.bfloat16(), golden, {"input_ids": ids[:, :1], "past_key_values": cache})
    assert result.verdict == "close" and cache.get_seq_length() == 6, str(result)


def test_a_generator_a_module_and_a_lock_among_the_inputs():
    def forward(self, x, generator, norm, lock):
        with lock:
            return self.fc(norm(x) + torch.randn(x.shape, generator=generator))

    generator, norm = torch.Generator(), nn.BatchNorm1d(WIDTH, affine=False)
    before = generator.get_state()
    assert compared(lambda _: Layer(forward, fc=linear()), (X, generator, norm, threading.Lock()))
    assert torch.equal(generator.get_state(), before) and not norm.running_mean.any()


@pytest.mark.parametrize("time", [torch.linspace(501, 999, 8).round(), torch.linspace(501, 999, 8)])
@pytest.mark.parametrize("is_rounded", [False, True])
def test_a_timestep_is_not_rounded_unless_the_model_does_it(time, is_rounded):
    def forward(self, x, time):
        time = time.to(x.dtype).float() if is_rounded else time
        return self.fc(x + (time[:, None] * torch.linspace(0.1, 1, WIDTH)).sin().to(x.dtype))

    def build(is_target):
        return Layer(forward, fc=linear()).to(torch.bfloat16 if is_target else torch.float32)

    result = compared(build, (X, time))
    assert result.verdict == ("diverged" if is_rounded else "close"), str(result)


def test_large_values_are_cast_for_a_model_that_needs_it():
    assert compared(lambda is_target: linear().bfloat16() if is_target else linear(), 1000 * X).verdict == "close"


def test_a_sparse_and_a_complex_input():
    def forward(self, adjacency, x):
        assert adjacency.is_sparse
        return torch.sparse.mm(adjacency, self.fc(x.abs())) * x

    inputs = torch.eye(8).to_sparse(), (X + 1j).numpy().astype(np.complex64)
    assert compared(lambda _: Layer(forward, fc=linear()), inputs).verdict == "identical"


def test_a_model_that_hands_its_input_to_numpy():
    def through_numpy(self, x):
        return self.fc(torch.from_numpy(x.numpy()))

    assert compared(lambda _: Layer(through_numpy, fc=linear())).verdict == "identical"
    assert not compared(lambda is_target: Layer(through_numpy if is_target else lambda s, x: s.fc(x), fc=linear()))
