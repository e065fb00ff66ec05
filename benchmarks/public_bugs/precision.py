"""A cast to bfloat16 does more harm than rounding."""

from contextlib import nullcontext
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from transformers import LlamaForCausalLM

from benchmarks.public_bugs.models import WIDTH, decoder, tokens

CHANNELS = 16


class Sinusoid(nn.Module):
    def forward(self, timestep):
        angles = timestep.float()[:, None] * 10000 ** -(torch.arange(WIDTH // 2) / (WIDTH // 2))
        return torch.cat([angles.cos(), angles.sin()], -1)


class ModulatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.modulation, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU("tanh"), nn.Linear(128, WIDTH))

    def forward(self, x, time):
        shift, scale, gate = self.modulation(F.silu(time))[:, None].chunk(3, -1)
        return x + gate * self.mlp(self.norm(x) * (1 + scale) + shift)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.sinusoid = Sinusoid()
        self.time = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH))
        self.embed, self.out = nn.Linear(CHANNELS, WIDTH), nn.Linear(WIDTH, CHANNELS)
        self.blocks = nn.ModuleList(ModulatedBlock() for _ in range(2))
        for weight in self.parameters():
            if weight.ndim == 2:  # keeps the variance, so that the timestep matters as it does after training
                nn.init.kaiming_normal_(weight)

    def forward(self, latents, timestep):
        x, time = self.embed(latents), self.time(self.sinusoid(timestep).to(latents.dtype))
        for block in self.blocks:
            x = block(x, time)
        return self.out(x)


def timestep_rounded(run, record):
    """A bfloat16 sampler casts the timestep too, so 998.39 becomes 1000. The twin runs wholly in float32."""
    dtype = torch.float32 if run == "twin" else torch.bfloat16
    model, latents = Denoiser().bfloat16().to(dtype).eval(), torch.randn(2, 32, CHANNELS).bfloat16().to(dtype)
    schedule, velocities = (998.39, 937.5, 833.33), []
    for now, then in pairwise(schedule):
        timestep = torch.full((len(latents),), now)
        with record(model), torch.no_grad():
            velocities.append(model(latents, timestep.to(dtype) if run == "bug" else timestep))
            latents = latents + (then - now) / 1000 * velocities[-1]
    return velocities


def autocast_keeps_old_weights(run, record):
    """One autocast block around the whole loop keeps using the weights that it cast in the first step.

    The twin has that block too, with its cache off, and eager attention.
    """
    model = decoder(LlamaForCausalLM, attn_implementation="eager" if run == "twin" else "sdpa")
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    autocast = torch.autocast("cpu", torch.bfloat16, cache_enabled=run != "twin")
    around_loop, around_forward = (nullcontext(), autocast) if run == "golden" else (autocast, nullcontext())
    with around_loop:
        for step in range(3):
            ids = tokens(step)
            with record(model):
                with around_forward:
                    output = model(ids, labels=ids)
                output.loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    return [output.logits]
