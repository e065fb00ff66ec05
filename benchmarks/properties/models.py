"""Randomly built models, and the rewrites that leave their mathematics as it is."""

import random
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F

VOCABULARY, HEADS = 40, 2
ACTIVATIONS = (nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh, nn.Softplus)


class Block(nn.Module):
    """A residual branch behind a norm."""

    def __init__(self, width, draw):
        super().__init__()
        self.norm = draw.choice((nn.LayerNorm, nn.RMSNorm))(width, eps=1e-5)

    def forward(self, x):
        return x + self.branch(self.norm(x))


class FeedForward(Block):
    def __init__(self, width, draw):
        super().__init__(width, draw)
        self.up, self.act, self.down = nn.Linear(width, 48), draw.choice(ACTIVATIONS)(), nn.Linear(48, width)

    def branch(self, x):
        return self.down(self.act(self.up(x)))


class Gated(FeedForward):
    def __init__(self, width, draw):
        super().__init__(width, draw)
        self.gate = nn.Linear(width, 48, bias=False)

    def branch(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class Attention(Block):
    def __init__(self, width, draw):
        super().__init__(width, draw)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.is_causal = draw.random() < 0.7

    def attend(self, q, k, v):
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if self.is_causal:
            scores = scores + torch.full(scores.shape[-2:], torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
        return scores.softmax(-1) @ v

    def branch(self, x):
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


class Convolution(Block):
    def __init__(self, width, draw):
        super().__init__(width, draw)
        self.conv, self.act = nn.Conv1d(width, width, 3, padding=1), draw.choice(ACTIVATIONS)()

    def branch(self, x):
        return self.act(self.conv(x.mT).mT)


class Experts(Block):
    def __init__(self, width, draw):
        super().__init__(width, draw)
        self.router, self.experts = nn.Linear(width, 4), nn.Linear(width, 4 * width)

    def branch(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        answers = self.experts(x).unflatten(-1, (4, -1)).take_along_dim(chosen[..., None], -2)
        return (answers * shares[..., None]).sum(-2)


def random_model(seed):
    """A model, its input and the labels."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    width, shape = draw.choice((16, 24, 32)), (draw.randint(1, 3), draw.randint(4, 12))
    if draw.random() < 0.5:
        embed, x = nn.Embedding(VOCABULARY, width), torch.randint(VOCABULARY, shape)
    else:
        embed, x = nn.Linear(10, width), torch.randn(*shape, 10)
    kinds = draw.choices((FeedForward, Gated, Attention, Convolution, Experts), k=draw.randint(1, 4))
    blocks = nn.Sequential(*(kind(width, draw) for kind in kinds))
    model = nn.Sequential(OrderedDict(embed=embed, blocks=blocks, head=nn.Linear(width, VOCABULARY)))
    return model, x, torch.randint(VOCABULARY, shape)


def _each(model, kind):
    return [module for module in model.modules() if isinstance(module, kind)]


def commuted(model):
    for block in _each(model, Block):
        block.forward = lambda x, block=block: block.branch(block.norm(x)) + x


def spelled_out(model):
    for layer in _each(model, nn.Linear):
        if layer.bias is not None:
            layer.forward = lambda x, layer=layer: x @ layer.weight.T + layer.bias.to(x.dtype)


def fused(model):
    for block in _each(model, Attention):
        block.attend = lambda *qkv, block=block: F.scaled_dot_product_attention(*qkv, is_causal=block.is_causal)


def regrouped(model):
    model.blocks = nn.Sequential(nn.Sequential(*model.blocks[:2]), nn.Identity(), *model.blocks[2:])


def renamed(model):
    for module in list(model.modules()):
        children = dict(module.named_children())
        module._modules = {f"part_{name[::-1]}": child for name, child in children.items()}
        vars(module).update(children)  # its code still finds them


def logged(model):
    def log(block, inputs):
        inputs[0].detach().float().abs().max().item()

    for block in _each(model, Block):
        block.register_forward_pre_hook(log)


SPELLINGS = (commuted, spelled_out, fused, regrouped)
