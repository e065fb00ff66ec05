"""Of a composite op, mindstudio-probe keeps only the gradient of the last autograd node. We keep the whole op's."""

from functools import partial

import pytest

from tests.compare.verdicts.classifier import classifier, train
from tests.compare.verdicts.runs import (
    CLEAR,
    DIVERGED,
    expect,
    record,
)


@pytest.fixture
def theirs(peer_samples):
    return peer_samples / "26.2.0" / "torch_cross_entropy" / "golden"


def test_the_same_program_recorded_by_each_tool_is_clear_in_either_direction(theirs):
    record("ours", model := classifier(), partial(train, model))
    expect(CLEAR, target="ours", golden=theirs)
    expect(CLEAR, target=theirs, golden="ours")


def test_another_loss_is_still_found(theirs):
    record("target", model := classifier(), partial(train, model, label_smoothing=0.2))
    expect(DIVERGED, at=[""], golden=theirs)


def test_a_wrong_gradient_behind_the_loss_is_still_found(theirs):
    model = classifier()
    model.fc.weight.register_hook(lambda gradient: gradient * 1.5)
    record("target", model, partial(train, model))
    assert expect(DIVERGED, at=["fc"], golden=theirs).causes[0].phase == "backward"
