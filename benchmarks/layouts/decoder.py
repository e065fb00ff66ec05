"""A decoder that splits itself by hand. An option `fault=PATH` plants a fault in the module at that path."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks.layouts.collectives import exchange

VOCABULARY, WIDTH, HEAD, HEADS, KV_HEADS, HIDDEN, LAYERS, EXPERTS = 96, 32, 6, 8, 4, 80, 4, 4
IGNORED = -100
FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


class Split:
    """Where the values enter and leave the sharded part of a layer."""

    def __init__(self, run, tensor, context):
        self.run, self.tensor, self.context = run, tensor, context
        self.inline = "inline" in run or tensor.size == 1
        """Whether the projections are plain layers, and their parents communicate."""

    def has(self, fault, path):
        return self.run.get(fault) == path

    def enter(self, x, path):
        group = self.tensor
        if group.size == 1:
            return x
        if "sp" in self.run:
            order = -1 if self.has("gathers_backwards", path) else 1
            return exchange(x, lambda x: group.join(x, order=order), group.add_mine)
        return exchange(x, group.keep, group.keep if self.has("no_backward_reduction", path) else group.add)

    def leave(self, x, path):
        group = self.tensor
        if group.size == 1:
            return x
        forward, backward = (group.add_mine, group.join) if "sp" in self.run else (group.add, group.keep)
        if self.has("no_reduction", path):
            forward = group.mine if "sp" in self.run else group.keep
        if self.has("reduces_twice", path):
            x = exchange(x, group.add, group.keep)
        if self.has("averages", path):
            x = x / group.size
        return exchange(x, forward, group.add if self.has("reduces_gradient", path) else backward)

    def column(self, outputs, path):
        outputs //= self.tensor.size
        return nn.Linear(WIDTH, outputs) if self.inline else ColumnParallelLinear(outputs, self, path)

    def row(self, inputs, path):
        inputs //= self.tensor.size
        if self.inline:
            return nn.Linear(inputs, WIDTH, bias=self.tensor.rank == 0 or self.has("bias_everywhere", path))
        return RowParallelLinear(inputs, self, path)


class ColumnParallelLinear(nn.Linear):
    def __init__(self, outputs, split, path):
        super().__init__(WIDTH, outputs)
        self._split, self._path = split, path

    def forward(self, x):
        return super().forward(self._split.enter(x, self._path))


class RowParallelLinear(nn.Linear):
    def __init__(self, inputs, split, path):
        super().__init__(inputs, WIDTH)
        self._split, self._path = split, path

    def forward(self, x):
        if self._split.has("bias_everywhere", self._path):
            return self._split.leave(super().forward(x), self._path)
        return self._split.leave(F.linear(x, self.weight), self._path) + self.bias


class VocabularyParallelEmbedding(nn.Embedding):
    def __init__(self, split):
        super().__init__(VOCABULARY // split.tensor.size, WIDTH)
        self._split = split

    def forward(self, tokens):
        local = tokens - self._split.tensor.rank * self.num_embeddings
        found = super().forward(local % self.num_embeddings)
        if not self._split.has("unmasked", "embed"):
            found = found * ((local >= 0) & (local < self.num_embeddings))[..., None]
        return self._split.leave(found, "embed")


class Rotary(nn.Module):
    def forward(self, positions):
        angles = positions[..., None] * 100 ** (-torch.arange(0, HEAD, 2) / HEAD)
        angles = torch.cat([angles, angles], -1)
        return angles.cos(), angles.sin()


class Sharded(nn.Module):
    """Column-parallel projections, something between them, and a row-parallel one."""

    def __init__(self, split, path, name, sizes, last):
        super().__init__()
        self._split, self._path = split, path
        self._sizes = [size // split.tensor.size for size in sizes]
        self._names = [name] if "fused" in split.run else FUSED[name]
        for one, size in zip(self._names, [sum(sizes)] if "fused" in split.run else sizes):
            self.add_module(one, split.column(size, f"{path}.{one}"))
        self.out = split.row(last, f"{path}.out")

    def forward(self, x, *arguments):
        split = self._split
        x = split.enter(x, self._path) if split.inline else x
        parts = [getattr(self, name)(x) for name in self._names]
        parts = parts[0].split(self._sizes, -1) if len(parts) == 1 else parts
        if split.has("splits_backwards", self._path):
            parts = [*parts[:-2], parts[-1], parts[-2]]
        y = self.out(self.between(*parts, *arguments))
        return split.leave(y, f"{self._path}.out") if split.inline else y


class Attention(Sharded):
    def __init__(self, split, path):
        super().__init__(split, path, "qkv", [HEADS * HEAD, KV_HEADS * HEAD, KV_HEADS * HEAD], HEADS * HEAD)

    def between(self, q, k, v, angles, attend):
        q, k, v = (x.unflatten(-1, (-1, HEAD)) for x in (q, k, v))
        cos, sin = (part[..., None, :].to(q.dtype) for part in angles)
        q, k = (x * cos + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * sin for x in (q, k))
        return attend(self._path, q, k, v).flatten(-2)


class MLP(Sharded):
    def __init__(self, split, path):
        super().__init__(split, path, "gate_up", [HIDDEN, HIDDEN], HIDDEN)
        self.act = nn.SiLU()

    def between(self, gate, up):
        return self.act(gate) * up


class Experts(nn.Module):
    """Each rank holds some of the experts, and numbers them from 0."""

    def __init__(self, split, path):
        super().__init__()
        self._split, self._path = split, path
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS // split.tensor.size))

    def forward(self, x):
        split = self._split
        weights, chosen = self.router(x).softmax(-1).topk(2)
        x, weights = split.enter(x, self._path), split.enter(weights, "")
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts, split.tensor.rank * len(self.experts)):
            *tokens, slot = torch.nonzero(chosen == number, as_tuple=True)
            total = total.index_put(tokens, expert(x[tuple(tokens)]) * weights[(*tokens, slot, None)], accumulate=True)
        return split.leave(total, self._path)


class Layer(nn.Module):
    def __init__(self, split, path):
        super().__init__()
        self._side_by_side = "side_by_side" in split.run
        other_eps = split.has("eps_on_rank_1", f"{path}.norm2") and dist.get_rank() == 1
        self.norm1, self.attn = nn.LayerNorm(WIDTH), Attention(split, f"{path}.attn")
        self.norm2 = nn.LayerNorm(WIDTH, eps=1e-1 if other_eps else 1e-5)
        self.mlp = (Experts if "experts" in split.run else MLP)(split, f"{path}.mlp")

    def forward(self, x, angles, attend):
        if self._side_by_side:
            return x + self.attn(self.norm1(x), angles, attend) + self.mlp(self.norm2(x))
        x = x + self.attn(self.norm1(x), angles, attend)
        return x + self.mlp(self.norm2(x))


def attention(q, k, v, allowed):
    q, k, v = (x.transpose(-2, -3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True).transpose(-2, -3)


class Decoder(nn.Module):
    """The given layers of the model, numbered from 0 unless the run has `global_numbers`."""

    def __init__(self, split, numbers=range(LAYERS)):
        super().__init__()
        self._split, self._numbers = split, numbers
        self.embed = self.norm = self.head = None
        if 0 in numbers:
            self.embed = (
                VocabularyParallelEmbedding(split) if split.tensor.size > 1 else nn.Embedding(VOCABULARY, WIDTH)
            )
        self.rotary = Rotary()
        names = numbers if "global_numbers" in split.run else range(len(numbers))
        self.layers = nn.ModuleDict({str(name): Layer(split, f"layers.{at}") for name, at in zip(names, numbers)})
        if LAYERS - 1 in numbers:
            self.norm, self.head = nn.LayerNorm(WIDTH), split.column(VOCABULARY, "head")

    def forward(self, x, positions=None, attend=None):
        split = self._split
        if positions is None:
            length = x.shape[1] * (split.tensor.size if "sp" in split.run and self.embed is None else 1)
            positions = torch.arange(length).expand(len(x), -1)
        x = x if self.embed is None else self.embed(x)
        angles = self.rotary(positions)
        for layer in self.layers.values():
            x = layer(x, angles, attend or (lambda _, *qkv: self._attend(positions[0], *qkv)))
        if self.head is None:
            return x
        return self.head(split.enter(self.norm(x), "head") if split.inline else self.norm(x))

    def _attend(self, positions, q, k, v):
        context, seen = self._split.context, positions
        if context.size > 1:
            k, v = (exchange(x, context.join, context.add_mine) for x in (k, v))
            seen = context.join(positions, 0)
        return attention(q, k, v, positions[:, None] >= seen)

    def shares(self, whole):
        """For each parameter, its share of each of the whole tensors that it is made of."""
        group, shares = self._split.tensor, {}
        for name, parameter in self.named_parameters():
            *path, last, kind = name.split(".")
            if path:
                path[1] = str(self._numbers[list(self.layers).index(path[1])])
            if "experts" in path:
                last = str(int(last) + group.rank * (EXPERTS // group.size))
            names = [".".join((*path, part, kind)) for part in FUSED.get(last, [last])]
            shape = torch.cat([whole[one] for one in names]).shape
            axes = [axis for axis, size in enumerate(parameter.shape) if size != shape[axis]]
            shares[name] = {one: group.mine(whole[one], axes[0]) if axes else whole[one] for one in names}
        return shares


def whole_weights(experts):
    sizes = {"attn.q": HEADS * HEAD, "attn.k": KV_HEADS * HEAD, "attn.v": KV_HEADS * HEAD}
    sizes |= (
        {f"mlp.experts.{at}": WIDTH for at in range(EXPERTS)} if experts else {"mlp.gate": HIDDEN, "mlp.up": HIDDEN}
    )
    layer = {name: (size, WIDTH) for name, size in sizes.items()} | {"norm1": (WIDTH,), "norm2": (WIDTH,)}
    layer |= {"attn.out": (WIDTH, HEADS * HEAD), "mlp.out": (WIDTH, HIDDEN), "mlp.router": (EXPERTS, WIDTH)}
    shapes = {f"layers.{at}.{name}": shape for at in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embed": (VOCABULARY, WIDTH), "norm": (WIDTH,), "head": (VOCABULARY, WIDTH)}
    random, weights = torch.Generator().manual_seed(0), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=random)
        weights[f"{name}.weight"] = (
            1 + noise / 10 if len(shape) == 1 else noise / shape[1] ** 0.5 * (name != "embed" or 5)
        )
        weights[f"{name}.bias"] = torch.randn(shape[0], generator=random) / 10
    return weights


def load(model, whole):
    split, state = model._split, {}
    for name, parts in model.shares(whole).items():
        first = next(iter(parts))
        path, state[name] = first.rpartition(".")[0], torch.cat(list(parts.values()))
        if split.has("shards_swapped", path) and first.endswith("weight"):
            axis = int(state[name].shape[1] != whole[first].shape[1])
            state[name] = whole[first].chunk(split.tensor.size, axis)[-1 - split.tensor.rank]
        if split.has("chunks_fused", name.rpartition(".")[0]):
            state[name] = split.tensor.mine(torch.cat([whole[one] for one in parts]), 0)
        if split.has("scaled", path) or (split.has("scaled_on_rank_1", path) and dist.get_rank() == 1):
            state[name] = state[name] * 1.05
    model.load_state_dict(state)
    if "output_on_rank_1" in split.run and dist.get_rank() == 1:
        model.get_submodule(split.run.get("output_on_rank_1")).register_forward_hook(lambda _, __, y: 1.1 * y)
    return model.to(getattr(torch, split.run.get("dtype", "float32")))


def summed_loss(logits, labels, split):
    """Cross-entropy over a vocabulary that may be split."""
    group, logits = split.tensor, logits.float()
    if logits.shape[-1] == VOCABULARY:
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    logits = logits - group.add(logits.detach().amax(-1, keepdim=True), dist.ReduceOp.MAX)
    local = labels - group.rank * logits.shape[-1]
    picked = logits.gather(-1, (local % logits.shape[-1])[..., None])[..., 0] * (local // logits.shape[-1] == 0)
    total = exchange(logits.exp().sum(-1), group.keep if "local_softmax" in split.run else group.add, group.keep)
    return ((total.log() - exchange(picked, group.add, group.keep)) * (labels != IGNORED)).sum()
