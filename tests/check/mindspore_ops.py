"""A MindSpore step with built-in layers, classic ops, `mint` and Tensor methods. Usage: CONFIG..."""

import sys

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops

from msprobe.mindspore import PrecisionDebugger


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.image = nn.SequentialCell(nn.Conv2d(2, 4, 3, 2, has_bias=True), nn.BatchNorm2d(4), nn.MaxPool2d(2, 2))
        self.embedding, self.norm, self.head = nn.Embedding(10, 16), nn.LayerNorm((16,)), nn.Dense(16, 10)
        self.activation = nn.GELU()

    def construct(self, images, ids):
        x = self.norm(self.image(images).reshape(4, 16) + self.embedding(ids))
        x = ops.softmax(mint.matmul(x, x.T) / 4, axis=-1) @ self.activation(x)
        x = mint.nn.functional.silu(x) - x.mean(axis=-1, keep_dims=True)
        return ops.cross_entropy(self.head(x), ids)


def step(net):
    generator = np.random.default_rng(0)
    images, ids = ms.Tensor(generator.normal(size=(4, 2, 8, 8)), ms.float32), ms.Tensor([1, 5, 5, 9], ms.int32)
    gradients = ms.grad(net, None, net.trainable_params())(images, ids)
    # Not the loss: its last bit varies between plain runs too.
    return [gradient.asnumpy().tobytes() for gradient in gradients]


if __name__ == "__main__":
    ms.set_seed(0)
    net = Net().set_train()
    plain = step(net)
    for config in sys.argv[1:]:
        debugger = PrecisionDebugger(config)
        debugger.start(net)
        assert step(net) == plain, config
        debugger.close()
