"""A MindSpore port differs from its PyTorch original."""

import torch
from torch import nn

from benchmarks.public_bugs.models import WIDTH

PATCH, HEADS, FEATURES = 48, 4, 32


class QuickGELU(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.qkv, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.ln_2, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256), nn.Linear(256, WIDTH)
        self.activation = QuickGELU()

    def forward(self, x):
        query, key, value = self.qkv(self.ln_1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT * (WIDTH // HEADS) ** -0.5).softmax(-1)
        x = x + self.out((weights @ value).transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.ln_2(x))))


class ImageEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Linear(PATCH, WIDTH), nn.Linear(WIDTH, FEATURES)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, patches):
        return self.project(self.blocks(self.embed(patches)).mean(1))


def ported_encoder(original, has_quick_gelu):
    import mindspore as ms  # only after the fork, as its threads would not survive one
    from mindspore.nn import GELU, Cell, Dense, LayerNorm, SequentialCell

    class QuickGELU(Cell):
        def construct(self, x):
            return x * ms.ops.sigmoid(1.702 * x)

    class Block(Cell):
        def __init__(self):
            super().__init__()
            self.ln_1, self.ln_2 = LayerNorm((WIDTH,), epsilon=1e-5), LayerNorm((WIDTH,), epsilon=1e-5)
            self.qkv, self.out = Dense(WIDTH, 3 * WIDTH), Dense(WIDTH, WIDTH)
            self.up, self.down = Dense(WIDTH, 256), Dense(256, WIDTH)
            self.activation = QuickGELU() if has_quick_gelu else GELU()

        def construct(self, x):
            heads = self.qkv(self.ln_1(x)).reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
            scores = ms.ops.matmul(heads[0], heads[1].swapaxes(-1, -2)) / (WIDTH // HEADS) ** 0.5
            x = x + self.out(ms.ops.matmul(ms.ops.softmax(scores, -1), heads[2]).swapaxes(1, 2).reshape(x.shape))
            return x + self.down(self.activation(self.up(self.ln_2(x))))

    class ImageEncoder(Cell):
        def __init__(self):
            super().__init__()
            self.embed, self.project = Dense(PATCH, WIDTH), Dense(WIDTH, FEATURES)
            self.blocks = SequentialCell(Block(), Block())

        def construct(self, patches):
            return self.project(self.blocks(self.embed(patches)).mean(1))

    model, weights = ImageEncoder(), original.state_dict()
    for name, parameter in model.parameters_and_names():
        parameter.set_data(ms.Tensor(weights[name.replace("gamma", "weight").replace("beta", "bias")].numpy().copy()))
    return model, ms.Tensor


def quick_gelu_replaced(run, record):
    """A port of CLIP uses the stock GELU where the weights were trained with QuickGELU. The twin is the right port."""
    model, patches = ImageEncoder().eval(), torch.randn(2, 16, PATCH)
    if run != "golden":
        model, tensor = ported_encoder(model, has_quick_gelu=run == "twin")
        patches = tensor(patches.numpy())
    with record(model), torch.no_grad():
        features = model(patches)
    return [features.numpy().copy()]
