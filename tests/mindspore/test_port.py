"""A network in PyTorch against its MindSpore port, with one mistake at a time and no mapping file."""

import mindspore as ms
import pytest
import torch
from mindspore import nn

import msprobe.pytorch
from msprobe import compare
from tests.mindspore.nets import sample, train

IMAGES = sample(2, 2, 6, 6)
# For each mistake: the layer that has it, and that layer.
MISTAKES = {
    "convolution padding": ("mix", lambda: nn.Conv2d(4, 4, 3, has_bias=True)),
    "convolution bias": ("stem", lambda: nn.Conv2d(2, 4, 3, pad_mode="pad", padding=1)),
    "slope": ("leaky", nn.LeakyReLU),
    "pool stride": ("pool", lambda: nn.MaxPool2d(2)),
    "epsilon": ("norm", lambda: nn.LayerNorm((4,))),
    "approximation": ("gelu", nn.GELU),
    "transposed weight": ("dense", lambda: nn.Dense(4, 4)),
    "axis": ("softmax", lambda: nn.Softmax(0)),
}


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn
        self.features = layers.Sequential(
            layers.Conv2d(2, 4, 3, padding=1), layers.LeakyReLU(), layers.Conv2d(4, 4, 3), layers.MaxPool2d(2)
        )
        self.head = layers.Sequential(layers.LayerNorm(4), layers.GELU(), layers.Linear(4, 4), layers.Softmax(1))

    def forward(self, x):
        return (self.head(self.features(x).mean((2, 3))) ** 2).sum()


class Port(nn.Cell):
    def __init__(self, original, mistake=None):
        super().__init__()
        layers = {
            "stem": nn.Conv2d(2, 4, 3, pad_mode="pad", padding=1, has_bias=True),
            "leaky": nn.LeakyReLU(0.01),
            "mix": nn.Conv2d(4, 4, 3, pad_mode="valid", has_bias=True),
            "pool": nn.MaxPool2d(2, 2),
            "norm": nn.LayerNorm((4,), epsilon=1e-5),
            "gelu": nn.GELU(approximate=False),
            "dense": nn.Dense(4, 4),
            "softmax": nn.Softmax(1),
        }
        if mistake:
            layers[MISTAKES[mistake][0]] = MISTAKES[mistake][1]()
        for (name, layer), source in zip(layers.items(), [*original.features, *original.head]):
            for parameter, weight in zip(layer.trainable_params(), source.parameters()):
                turned = mistake == "transposed weight" and weight.shape == (4, 4)
                parameter.set_data(ms.Tensor((weight.T if turned else weight).detach().numpy().copy()))
            setattr(self, name, layer)

    def construct(self, x):
        x = self.pool(self.mix(self.leaky(self.stem(x)))).mean((2, 3))
        return (self.softmax(self.dense(self.gelu(self.norm(x)))) ** 2).sum()


@pytest.fixture(scope="module", params=["L0 statistics", "L0 tensor", "mix statistics"])
def golden(request, tmp_path_factory):
    level, task = request.param.split()
    folder, model = tmp_path_factory.mktemp("golden"), Original()
    with msprobe.pytorch.PrecisionDebugger(dump_path=folder, level=level, task=task, model=model):
        model(torch.tensor(IMAGES.asnumpy())).backward()
    return folder, level, task


@pytest.mark.parametrize("mistake", [None, *MISTAKES])
def test_the_first_cause_is_the_layer_with_the_mistake(record, golden, mistake):
    folder, level, task = golden
    port = Port(Original(), mistake).set_train()
    result = compare(record(lambda: train(port, IMAGES), port, level, task).folder, folder)
    if mistake is None:
        assert result.verdict == "close", result.causes
    else:
        assert result.verdict == "diverged"
        assert (result.causes[0].module, result.causes[0].phase) == (MISTAKES[mistake][0], "forward"), result.causes


def test_a_stopped_gradient_is_blamed_on_the_code_that_stops_it(record, golden):
    class Stopping(Port):
        def construct(self, x):
            x = self.pool(self.mix(self.leaky(self.stem(x)))).mean((2, 3))
            return (self.softmax(self.dense(ms.ops.stop_gradient(self.gelu(self.norm(x))))) ** 2).sum()

    folder, level, task = golden
    port = Stopping(Original()).set_train()
    causes = compare(record(lambda: train(port, IMAGES), port, level, task).folder, folder).causes
    assert (causes[0].module, causes[0].phase) == ("", "backward"), causes
