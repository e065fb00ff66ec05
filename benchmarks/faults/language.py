"""A decoder, with dense or routed MLPs, and an encoder. `changes` names what differs from the reference spelling."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WIDTH, HEADS, TOKENS, VOCABULARY, LAYERS = 64, 4, 48, 200, 4


def in_layer(changes, index):
    """`name@2` applies to layer 2 only, and a bare name to every layer."""
    return {name.partition("@")[0] for name in changes if "@" not in name or name.endswith(f"@{index}")}


class WrongSilu(torch.autograd.Function):
    """Right forward; its backward forgets a term."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return F.silu(x)

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.sigmoid(context.saved_tensors[0])


class RMSNorm(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.eps = 1e-5 if "default_eps" in changes else 1e-6
        self.fused = "fused_norm" in changes

    def forward(self, x):
        if self.fused:
            return F.rms_norm(x, (WIDTH,), self.weight, self.eps)
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Rotary(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        size = WIDTH // HEADS
        base = 500_000 if "rope_base" in changes else 10_000
        self.register_buffer("inv_freq", base ** (-torch.arange(0, size, 2) / size), persistent=False)

    def forward(self, positions):
        if "rope_under_autocast" in self.changes:
            angles = positions.float()[:, None] @ self.inv_freq[None, :]
        else:
            angles = positions.float()[:, None] * self.inv_freq.float()[None, :]
        angles = torch.cat([angles, angles], -1).float()
        return angles.cos(), angles.sin()


class Attention(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH, bias="no_bias" not in changes)

    def rotate(self, x, cos, sin):
        if "rope_interleaved" in self.changes:
            turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        else:
            first, second = x.chunk(2, -1)
            turned = torch.cat([-second, first], -1)
        return x * cos.to(x.dtype) + turned * sin.to(x.dtype)

    def forward(self, x, cos, sin):
        changes, batch = self.changes, len(x)
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).view(batch, TOKENS, HEADS, 3, -1).unbind(3))
        if "key_first" in changes:
            k, q = self.rotate(k, cos, sin), self.rotate(q, cos, sin)
        else:
            q, k = self.rotate(q, cos, sin), self.rotate(k, cos, sin)
        if "detached_value" in changes:
            v = v.detach()
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True) if "sdpa" in changes else self.eager(q, k, v)
        if "heads_not_merged" not in changes:
            mixed = mixed.transpose(1, 2)
        return self.out(mixed.reshape(batch, TOKENS, WIDTH))

    def eager(self, q, k, v):
        changes = self.changes
        scale = (WIDTH if "scale_by_width" in changes else q.shape[-1]) ** -0.5
        if "scale_first" in changes:
            scores = (q * scale) @ k.transpose(-1, -2)
        else:
            scores = q @ k.transpose(-1, -2)
            scores = scores if "no_scale" in changes else scores * scale
        future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(2 if "mask_off_by_one" in changes else 1)
        scores = scores.masked_fill(future, torch.finfo(scores.dtype).min if "finfo_mask" in changes else -math.inf)
        return scores.softmax(-2 if "softmax_axis" in changes else -1) @ v


class Gated(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.gate, self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        changes = self.changes
        gate, up = self.gate(x), self.up(x)
        if "gate_and_up_swapped" in changes:
            gate, up = up, gate
        activated = WrongSilu.apply(gate) if "wrong_backward" in changes else F.silu(gate)
        hidden = up * activated if "commuted" in changes else activated * up
        if "stray_cast" in changes:
            hidden = hidden.bfloat16().float()
        if "nan" in changes:
            hidden = hidden * torch.sqrt(up)
        if "doubled_gradient" in changes:
            hidden.register_hook(lambda gradient: 2 * gradient)
        if "scratch" in changes:
            hidden = torch.empty_like(hidden).copy_(hidden)
        if "logging" in changes:
            self.largest = hidden.detach().abs().max()
        return self.down(hidden) * 1.02 if "two_percent" in changes else self.down(hidden)


class Mixture(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.router = nn.Linear(WIDTH, 4, bias=False)
        self.experts = nn.ModuleList(Gated(set()) for _ in range(4))

    def forward(self, x):
        tokens = x.reshape(-1, WIDTH)
        shares, chosen = self.router(tokens).float().softmax(-1).topk(2, largest="worst_experts" not in self.changes)
        if "not_renormalised" not in self.changes:
            shares = shares / shares.sum(-1, keepdim=True)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            mixed = mixed.index_add(0, rows, (expert(tokens[rows]) * shares[rows, slots, None]).to(x.dtype))
        return mixed.view_as(x)


class DecoderLayer(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.norm1, self.attn = RMSNorm(changes - {"default_eps"}), Attention(changes)
        self.norm2, self.mlp = RMSNorm(changes), (Mixture if "routed" in changes else Gated)(changes)

    def forward(self, x, cos, sin):
        normed = self.norm1(x)
        x = (normed if "residual_after_norm" in self.changes else x) + self.attn(normed, cos, sin)
        return self.mlp(self.norm2(x)) if "no_residual" in self.changes else x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.embed, self.rotary = nn.Embedding(VOCABULARY, WIDTH), Rotary(changes)
        self.layers = nn.ModuleList(DecoderLayer(in_layer(changes, index)) for index in range(LAYERS))
        self.norm, self.head = RMSNorm(changes & {"fused_norm"}), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        cos, sin = self.rotary(torch.arange(TOKENS) + ("positions_from_one" in self.changes))
        for layer in self.layers:
            if self.changes & {"checkpoint", "reentrant_checkpoint"}:
                x = checkpoint(layer, x, cos, sin, use_reentrant="reentrant_checkpoint" in self.changes)
            else:
                x = layer(x, cos, sin)
        return self.head(self.norm(x))


class SelfAttention(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.changes = changes
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, padding):
        order = "kvq" if "key_first" in self.changes else "qkv"
        parts = {name: getattr(self, name)(x).view(len(x), TOKENS, HEADS, -1).transpose(1, 2) for name in order}
        scores = parts["q"] @ parts["k"].transpose(-1, -2) / math.sqrt(WIDTH // HEADS)
        if "no_padding_mask" not in self.changes:
            scores = scores + padding
        mixed = (scores.softmax(-1) @ parts["v"]).transpose(1, 2)
        # Reshaping what is not contiguous makes a copy, and then the in-place op changes only the copy.
        mixed = mixed if "lost_in_place" in self.changes else mixed.contiguous()
        mixed.reshape(len(x), TOKENS, WIDTH).mul_(0.5)
        return self.out(mixed.reshape(len(x), TOKENS, WIDTH))


class EncoderLayer(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.attn, self.norm1 = SelfAttention(changes), nn.LayerNorm(WIDTH)
        self.fc1 = nn.Linear(WIDTH, 2 * WIDTH)
        self.act = nn.ReLU() if "relu" in changes else nn.GELU("tanh" if "tanh_gelu" in changes else "none")
        self.drop = nn.Dropout(0.1 if "dropout" in changes else 0.0)
        self.fc2 = nn.Linear(2 * WIDTH, WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH, eps=1e-12 if "default_eps" in changes else 1e-5)
        self.extra = nn.Identity() if "identity" in changes else nn.Tanh() if "extra_tanh" in changes else None

    def forward(self, x, padding):
        x = self.norm1(x + self.attn(x, padding))
        x = x if self.extra is None else self.extra(x)
        return self.norm2(x + self.fc2(self.drop(self.act(self.fc1(x)))))


class Encoder(nn.Module):
    def __init__(self, changes):
        super().__init__()
        self.embed, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.layers = nn.ModuleList(EncoderLayer(in_layer(changes, index)) for index in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, ids):
        x = self.embed(ids) + self.position(torch.arange(TOKENS))
        padding = (torch.arange(TOKENS) >= TOKENS - 12).to(x.dtype) * -1e4
        for layer in self.layers:
            x = layer(x, padding)
        return self.head(x)
