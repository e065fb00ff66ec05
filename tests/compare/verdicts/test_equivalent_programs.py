"""Two programs for one computation agree again after each difference. None of those is a cause, even beside a fault."""

import pytest
import torch

from tests.compare.verdicts.equivalent_programs import BATCH, FAULTS, LAYERS, LateResidual, SamePadding, Stack, plant
from tests.compare.verdicts.runs import CLEAR, DIVERGED, LEVELS, apart, backward, expect, forward

EACH_LAYER = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.__name__)


def record(layer, level, fault=None, dtype=torch.float32):
    """Returns the modules that may be blamed, and how far the first layer's gradients are apart."""
    modules = []

    def build(is_target):
        model = Stack(layer, is_target)
        if is_target and fault:
            modules.extend(plant(model, fault))
        return model.to(dtype) if is_target else model

    return modules, apart(*(gradients["first.weight"] for gradients in backward(build, BATCH, level)))


@EACH_LAYER
@pytest.mark.parametrize(("level", "dtype"), [("L0", torch.float32), ("mix", torch.bfloat16)])
def test_alone_it_is_no_cause(layer, level, dtype):
    assert record(layer, level, dtype=dtype)[1] < (1e-5 if dtype == torch.float32 else 0.03)
    expect(CLEAR)


@EACH_LAYER
@LEVELS
def test_a_fault_beside_it_is_named_first(layer, level):
    fault = FAULTS[(LAYERS.index(layer) + len(level)) % len(FAULTS)]
    modules, error = record(layer, level, "weight" if layer is LateResidual else fault)
    assert error > 1e-3
    expect(DIVERGED, at=modules)


def test_same_padding_is_not_given_as_the_reason_for_a_fault_in_its_convolution():
    def build(is_target):
        model = SamePadding(is_target)
        if is_target:
            model.conv._conv_forward = lambda *given: 1.3 * torch.nn.Conv1d._conv_forward(model.conv, *given)
        return model

    assert apart(*forward(build, BATCH, "L0")) > 0.01
    expect(DIVERGED, at=["conv"], never_says="padding")
