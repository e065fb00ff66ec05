"""MindSpore ports of the encoder and the CNN, with every module renamed, and their training loop."""

import math

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from benchmarks.faults.language import HEADS, LAYERS, TOKENS, VOCABULARY, WIDTH, in_layer
from benchmarks.faults.vision import CHANNELS, CLASSES, STAGES


class Mixer(nn.Cell):
    def __init__(self, changes):
        super().__init__()
        self.axis = -2 if "softmax_axis" in changes else -1
        self.to_query, self.to_key = nn.Dense(WIDTH, WIDTH), nn.Dense(WIDTH, WIDTH)
        self.to_value, self.merge = nn.Dense(WIDTH, WIDTH), nn.Dense(WIDTH, WIDTH)

    def construct(self, hidden, bias):
        projections = (self.to_query, self.to_key, self.to_value)
        q, k, v = (one(hidden).reshape(len(hidden), TOKENS, HEADS, -1).transpose(0, 2, 1, 3) for one in projections)
        scores = ops.matmul(q, k.swapaxes(-1, -2)) * (1 / math.sqrt(WIDTH // HEADS)) + bias
        mixed = ops.matmul(ops.softmax(scores, self.axis), v) * 0.5
        return self.merge(mixed.transpose(0, 2, 1, 3).reshape(len(hidden), TOKENS, WIDTH))


class Unit(nn.Cell):
    def __init__(self, changes):
        super().__init__()
        self.mixer, self.ln_a = Mixer(changes), nn.LayerNorm((WIDTH,), epsilon=1e-5)
        self.widen, self.nonlinearity = nn.Dense(WIDTH, 2 * WIDTH), nn.GELU(approximate="tanh_gelu" in changes)
        self.narrow = nn.Dense(2 * WIDTH, WIDTH)
        self.ln_b = nn.LayerNorm((WIDTH,)) if "default_eps" in changes else nn.LayerNorm((WIDTH,), epsilon=1e-5)

    def construct(self, hidden, bias):
        hidden = self.ln_a(hidden + self.mixer(hidden, bias))
        return self.ln_b(hidden + self.narrow(self.nonlinearity(self.widen(hidden))))


class EncoderPort(nn.Cell):
    def __init__(self, changes):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.units = nn.CellList([Unit(in_layer(changes, index)) for index in range(LAYERS)])
        self.classifier = nn.Dense(WIDTH, VOCABULARY)

    def construct(self, ids):
        hidden = self.words(ids) + self.places(ops.arange(TOKENS))
        bias = (ops.arange(TOKENS) >= TOKENS - 12).astype(ms.float32) * -1e9
        for unit in self.units:
            hidden = unit(hidden, bias)
        return self.classifier(hidden)


class Level(nn.Cell):
    def __init__(self, changes):
        super().__init__()
        self.filter = nn.Conv2d(CHANNELS, CHANNELS, 3, has_bias=True)
        self.scale = nn.BatchNorm2d(CHANNELS, momentum=0.1 if "momentum" in changes else 0.9)
        self.bend = nn.LeakyReLU() if "slope" in changes else nn.LeakyReLU(0.01)
        self.shrink = nn.MaxPool2d(2) if "pool_stride" in changes else nn.MaxPool2d(2, 2)

    def construct(self, maps):
        return self.shrink(maps + self.bend(self.scale(self.filter(maps))))


class CnnPort(nn.Cell):
    def __init__(self, changes):
        super().__init__()
        mode = "same" if "same_padding" in changes else "valid"
        self.entry = nn.Conv2d(3, CHANNELS, 3, pad_mode=mode, has_bias="no_bias" not in changes)
        self.levels = nn.SequentialCell([Level(in_layer(changes, index)) for index in range(STAGES)])
        self.classifier = nn.Dense(CHANNELS, CLASSES)

    def construct(self, images):
        return self.classifier(self.levels(self.entry(images)).mean((2, 3)))


def train_port(reference, batches, changes, debugger):
    """Train the port of a PyTorch model from that model's weights."""
    model = {"Encoder": EncoderPort, "Cnn": CnnPort}[type(reference).__name__](changes).set_train()
    weights = [
        weight for name, weight in reference.named_parameters() if name != "stem.bias" or "no_bias" not in changes
    ]
    for parameter, weight in zip(model.trainable_params(), weights, strict=True):
        values = weight.detach().numpy()
        parameter.set_data(
            ms.Tensor(np.array(values.T if f"transposed:{parameter.name}" in changes else values, order="C"))
        )

    def loss(inputs, labels):
        logits = model(inputs)
        return ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1))

    optimizer = nn.SGD(model.trainable_params(), learning_rate=0.05)
    for inputs, labels in batches:
        debugger.start(model)
        arguments = ms.Tensor(inputs.numpy()), ms.Tensor(labels.numpy().astype(np.int32))
        _, gradients = ms.value_and_grad(loss, None, model.trainable_params())(*arguments)
        debugger.stop()
        optimizer(gradients)
        debugger.step()
