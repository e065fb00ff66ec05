"""With recording on, a program computes the same bits, draws the same numbers, and frees the same memory."""

import gc
import sys
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.pytorch.models import Tiny, train_tiny
from tests.pytorch.programs import PROGRAMS, mlp

pytestmark = pytest.mark.filterwarnings("ignore")


def assert_identical(ours, plain):
    assert type(ours) is type(plain)
    if isinstance(plain, dict):
        assert_identical(list(ours.items()), list(plain.items()))
    elif isinstance(plain, list | tuple):
        for pair in zip(ours, plain, strict=True):
            assert_identical(*pair)
    elif isinstance(plain, torch.Tensor):
        torch.testing.assert_close(ours, plain, rtol=0, atol=0, equal_nan=True, check_stride=not plain.is_sparse)
        assert (ours.requires_grad, type(ours.grad_fn).__name__) == (plain.requires_grad, type(plain.grad_fn).__name__)
    else:
        assert ours == plain


def outcome(build, around):
    torch.manual_seed(0)
    model, run = build()
    with around(model):
        result = run()
    return result, dict(model.state_dict()), [parameter.grad for parameter in model.parameters()], torch.get_rng_state()


@pytest.mark.parametrize("name", PROGRAMS)
def test_program_is_not_disturbed(recording, name):
    build, expected = PROGRAMS[name]
    plain = outcome(build, nullcontext)
    for config in ({"level": "L0"}, {"task": "tensor"}):
        run = recording(**config)
        assert_identical(outcome(build, run.step), plain)
        run.dump()
    assert set(expected) <= run.calls().keys()


def test_no_activation_lives_longer(recording):
    def lifetimes(around):
        model, seen = mlp(), []
        for layer in model:
            layer.register_forward_hook(lambda _, __, output: seen.append(weakref.ref(output.untyped_storage())))
        with around(model):
            loss = model(torch.randn(3, 4)).sum()
            alive = [[storage() is not None for storage in seen]]
            loss.backward()
            alive.append([storage() is not None for storage in seen])
            model(torch.randn(3, 4))  # a graph that is never passed through
            return [*alive, [storage() is not None for storage in seen]]

    gc.disable()  # memory that waits for the cycle collector counts as kept
    try:
        assert lifetimes(recording().step) == lifetimes(nullcontext)
    finally:
        gc.enable()


def test_memory_does_not_grow_from_step_to_step(recording):
    run, model, blocks = recording(), Tiny(), []
    for _ in range(3):
        for _ in range(10):
            with run.step():
                train_tiny(model)
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    assert blocks[2] - blocks[1] < 100  # one step's records take thousands
    found = weakref.ref(model)
    del model
    assert found() is None


def test_nothing_stays_patched_and_an_unselected_step_patches_nothing(recording):
    def state():
        owners = (nn.Module, torch.Tensor, torch.autograd, torch.autograd.Function.__base__, torch.distributed.Work)
        hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
        modes = torch.overrides._get_current_function_mode_stack()
        return [dict(vars(owner)) for owner in owners], dict(hooks), modes, list(sys.meta_path)

    before, model = state(), Tiny()
    run = recording(step=[0])
    assert state() == before
    with run.step(model):
        train_tiny(model)
        assert state() != before
    with run.step(model):
        assert state() == before


def test_the_programs_own_mode_may_end_while_recording(recording):
    run = recording()
    with torch.overrides.BaseTorchFunctionMode():
        run.debugger.start()
    torch.ones(1)
    run.debugger.step()
    assert list(run.calls()) == ["Torch.ones.0.forward"]
    assert not torch.overrides._get_current_function_mode_stack()
