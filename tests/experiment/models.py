"""A small transformer in PyTorch, and faults to plant in it."""

import torch
from torch import nn

WIDTH, WORDS = 32, 50
IDS = torch.randint(WORDS, (2, 12), generator=torch.Generator().manual_seed(0))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, mask):
        scores = self.q(x) @ self.k(x).transpose(1, 2) * WIDTH**-0.5 + mask
        return self.out(scores.softmax(-1) @ self.v(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        layers = nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(inplace=True), nn.Linear(2 * WIDTH, WIDTH), nn.Dropout(0.1)
        self.mlp = nn.Sequential(*layers)

    def forward(self, x, mask):
        x = x + self.attention(self.norm1(x), mask=mask)
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self, depth=2, seed=0):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.tokens = nn.Embedding(WORDS, WIDTH)
            self.blocks = nn.ModuleList(Block() for _ in range(depth))
            self.head = nn.Linear(WIDTH, WORDS, bias=False)
            self.head.weight = self.tokens.weight
            for parameter in self.parameters():  # so that no two norms are alike
                parameter.data += 0.1 * torch.randn_like(parameter)

    def forward(self, ids):
        x = self.tokens(ids)
        mask = torch.full((ids.shape[1],) * 2, torch.finfo(x.dtype).min, dtype=x.dtype).triu(1)
        for block in self.blocks:
            x = block(x, mask)
        return {"logits": self.head(x)}


class Renamed(nn.Module):
    """The same function with other names, classes and nesting, and defined in another order."""

    def __init__(self, depth=2):
        super().__init__()
        self.project = nn.Linear(WIDTH, WORDS, bias=False)
        self.stack = nn.ModuleList(RenamedLayer() for _ in range(depth))
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.project.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.stack:
            x = layer(x)
        return self.project(x)


class RenamedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.shrink, self.grow = nn.Linear(2 * WIDTH, WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.mix, self.values, self.keys, self.queries = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.after, self.before = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        normed = self.before(x)
        q, k, v = self.queries(normed), self.keys(normed), self.values(normed)
        x = x + self.mix(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
        return x + self.shrink(self.grow(self.after(x)).relu())


def distort(model, path, size):
    """Add fixed noise to a module's output, out of the recorder's sight, as a faulty kernel would."""

    def hook(module, args, output):
        with torch._C.DisableTorchFunction():
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
            return output + (size * output.detach().float().norm() * noise / noise.norm()).to(output.dtype)

    model.get_submodule(path).register_forward_hook(hook)
    return model
