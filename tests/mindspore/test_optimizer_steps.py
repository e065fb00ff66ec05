"""What the frame of an optimizer's step holds, and the margins of ops that choose."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import amp, nn, ops
from mindspore.experimental import optim

from msprobe.mindspore import PrecisionDebugger
from tests.mindspore.nets import read, sample

PATHS = ["0.weight", "0.bias", "1.gamma", "1.beta"]
OPTIMIZERS = {
    "plain": lambda weights: nn.Adam(weights, 0.5, weight_decay=0.25),
    "grouped": lambda weights: nn.SGD([{"params": weights[:2], "weight_decay": 0.25}, {"params": weights[2:]}], 0.5),
    "experimental": lambda weights: optim.SGD(
        [{"params": weights[:2], "weight_decay": 0.25}, {"params": weights[2:]}], 0.5
    ),
}


def norms(tensors):
    return pytest.approx([np.linalg.norm(tensor.asnumpy()) for tensor in tensors], rel=1e-5)


@pytest.mark.parametrize(("kind", "level"), [("plain", "L0"), ("grouped", "L1"), ("experimental", "mix")])
def test_weights_and_gradients_on_both_sides_of_the_step(tmp_path, kind, level):
    net, scaler = nn.SequentialCell(nn.Dense(4, 3), nn.LayerNorm([3])), amp.StaticLossScaler(8)
    weights = net.trainable_params()
    optimizer, before = OPTIMIZERS[kind](weights), norms(weights)
    with PrecisionDebugger(dump_path=tmp_path, level=level, model=net):
        gradients = ms.grad(lambda x: scaler.scale((net(x) * x[:, :3]).sum()), None, weights)(sample(2, 4))
        optimizer(gradients)
    dump = read(tmp_path)
    frame = dump.calls[-1]
    assert dump.header.loss_scale == 8 and not dump.problems
    assert [(group.settings["weight_decay"], list(group.parameters)) for group in frame.groups] == [
        (0.25, PATHS[:2]),
        (0, PATHS[2:]),
    ]
    for section, expected in (("parameters", before), ("gradients", norms(gradients))):
        assert [leaf.label for leaf in frame.tensors(section)] == PATHS
        assert [leaf.norm for leaf in frame.tensors(section)] == expected
    assert [leaf.norm for leaf in frame.tensors("parameters_after")] == norms(weights) != before
    assert not any(leaf.origin.startswith("Optimizer") for leaf in frame.tensors("parameters", "gradients"))


def test_a_scaler_still_compiles(tmp_path):
    scaler = amp.DynamicLossScaler(4, 2, 10)

    @ms.jit
    def scaled(x):
        return scaler.scale(x)

    with PrecisionDebugger(dump_path=tmp_path, level="L0"):
        assert scaled(ms.Tensor(2.0)) == 8


def test_margins(tmp_path):
    x = ms.Tensor([[0.0, 8, 7], [5, 1, 9]])
    with PrecisionDebugger(dump_path=tmp_path):
        ops.argmax(x, 1), x.argmax(axis=1), ops.Argmax(axis=1)(x), ops.max(x, 1), ops.topk(x, 1), ops.TopK()(x, 1)
        ops.sort(x)
    assert [call.margins for call in read(tmp_path).calls] == [(1, 4)] * 7
