"""Small Cells, and ways to look at their dumps."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump


def sample(*shape, seed=0):
    return ms.Tensor(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def read(folder, index=0):
    dump = read_dump(find_dumps(folder)[index].path)
    assert dump.problems == []
    return dump


def by_name(dump):
    return {call.name: call for call in dump.calls}


def apis(dump):
    """The forward API records, without their numbers."""
    return [f"{call.prefix}.{call.op}" for call in dump.calls if call.kind == "api" and not call.is_backward]


def bits(tensors):
    return [tensor.asnumpy().tobytes() for tensor in tensors]


def train(net, *inputs):
    """The loss and the gradients of the weights."""
    loss, gradients = ms.value_and_grad(net, None, net.trainable_params())(*inputs)
    return [loss, *gradients]


class Gate(nn.Cell):
    """Takes a tensor by keyword, uses its input twice and returns a dict: all that backward hooks get wrong."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Dense(4, 4)

    def construct(self, x, other=None):
        a, b = ops.split(ops.cat([self.fc(x), x * other], 1), 4, 1)
        return {"y": ops.tanh(a) * b + x}


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        ms.set_seed(0)
        self.norm, self.gate, self.dropout = nn.LayerNorm((4,)), Gate(), nn.Dropout(p=0.25)

    def construct(self, x):
        hidden = self.norm(x)
        gated = self.gate(hidden, other=ops.sin(hidden))["y"]
        return (self.gate(self.dropout(gated), other=hidden)["y"] * hidden).sum()
