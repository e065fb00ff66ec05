"""What a first port meets: several faults at once, a crash, and a bias whose gradient is only noise."""

import copy

import mindspore as ms
import mindspore.experimental.optim
import numpy as np
import pytest
import torch
from torch import nn

import msprobe.mindspore
import msprobe.pytorch
from msprobe import MsprobeError, compare, compare_models, copy_weights

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 1, 8, 8)).astype(np.float32)


def models(slope=0.01, stride=2, is_training=True):
    torch.manual_seed(0)
    golden = nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.LeakyReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(),
        nn.Linear(16, 3),
    )  # fmt: skip
    first, second = (ms.nn.Conv2d(width, 4, 3, pad_mode="valid", has_bias=True) for width in (1, 4))
    port = ms.nn.SequentialCell(
        first, ms.nn.LeakyReLU(slope), second, ms.nn.BatchNorm2d(4), ms.nn.MaxPool2d(2, stride), ms.nn.Flatten(),
        ms.nn.Dense(16, 3),
    )  # fmt: skip
    copy_weights(port, golden)
    return port.set_train(is_training), golden


def test_each_of_two_faults_keeps_its_reason_and_no_third_is_claimed():
    result = compare_models(*models(slope=0.9, is_training=False), IMAGES[0])
    assert [(cause.module, cause.rule) for cause in result.causes] == [("1", "setting"), ("3", "setting")]
    assert result.details.complete and "in      3 (forward" in str(result)
    assert compare_models(*models(slope=0.2), IMAGES[0]).details.complete


def test_a_crash_comes_with_the_mistake_that_led_to_it():
    with pytest.raises(MsprobeError, match=r"(?s)failed in 6 .*already differs.*in 4 .*stride is 1 here and 2"):
        compare_models(*models(stride=1), IMAGES[0])
    norm = ms.nn.LayerNorm((4,))
    (gradient,) = ms.grad(lambda x: norm(x).sum(), None, [norm.beta])(ms.ops.ones((2, 4)))
    assert gradient.tolist() == [2.0] * 4


@pytest.mark.parametrize(
    ("optimizer", "said"),
    [
        (lambda weights: ms.experimental.optim.AdamW(weights, 1e-3, weight_decay=0.0), None),
        (lambda weights: ms.nn.AdamWeightDecay(weights, 1e-3, eps=1e-8), "bias_correction is False here"),
    ],
)
def test_two_steps_of_adam(tmp_path, optimizer, said):
    port, golden = models()
    ours, theirs = optimizer(port.trainable_params()), torch.optim.AdamW(golden.parameters(), 1e-3, weight_decay=0.0)
    gradients = ms.grad(lambda x: port(x).square().mean(), None, port.trainable_params())
    for batch in IMAGES:
        with msprobe.mindspore.PrecisionDebugger(dump_path=tmp_path / "target", level="mix", model=port):
            ours(gradients(ms.Tensor(batch)))
    for batch in IMAGES:
        with msprobe.pytorch.PrecisionDebugger(dump_path=tmp_path / "golden", level="mix", model=golden):
            golden.zero_grad()
            golden(torch.from_numpy(batch)).square().mean().backward()
            theirs.step()
    result = compare(tmp_path / "target", tmp_path / "golden")
    assert len(result.details.parts) == 2
    assert said in result.causes[0].message if said else result.verdict == "close"


def test_attention_whose_scores_are_large_is_not_blamed_for_their_rounding():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = nn.Linear(64, 64), nn.Linear(64, 64)
            nn.init.constant_(self.q.bias, 1.5), nn.init.constant_(self.k.bias, 1.5)

        def forward(self, x):
            return (self.q(x) @ self.k(x).T / 8).softmax(-1)

    torch.manual_seed(0)
    golden = Attention()
    assert compare_models(copy.deepcopy(golden).bfloat16(), golden, torch.randn(32, 64)).causes == []


def test_a_stored_run_of_adam_without_bias_correction_equals_a_new_one(tmp_path):
    for side in ("target", "golden"):
        port, _ = models()
        optimizer = ms.nn.AdamWeightDecay(port.trainable_params(), 1e-3)
        with msprobe.mindspore.PrecisionDebugger(dump_path=tmp_path / side, level="mix", model=port):
            optimizer(ms.grad(port, None, port.trainable_params())(ms.Tensor(IMAGES[0])))
    stored = tmp_path / "golden/step0/rank0/dump.json"
    stored.write_text(stored.read_text().replace(',"bias_correction":false', ""))
    # Two outputs of its BatchNorm hold whatever was in their memory.
    assert compare(tmp_path / "target", tmp_path / "golden").verdict in ("identical", "close")
