"""A layer computes the wrong function."""

import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from transformers import Qwen2ForCausalLM, Qwen3MoeForCausalLM

from benchmarks.public_bugs.models import VOCABULARY, WIDTH, cast_weights, decoder, tokens

HEADS, GROUPS, STATE = 8, 2, 8


class StateSpaceMixer(nn.Module):
    def __init__(self, to_heads):
        super().__init__()
        self.to_heads = to_heads
        self.sizes = [WIDTH, WIDTH, GROUPS * STATE, GROUPS * STATE, HEADS]
        self.in_proj, self.out_proj = nn.Linear(WIDTH, sum(self.sizes)), nn.Linear(WIDTH, WIDTH)
        self.rate = nn.Parameter(torch.linspace(0.1, 1, HEADS))

    def forward(self, hidden):
        gate, x, write, read, interval = self.in_proj(hidden).split(self.sizes, -1)
        write, read = (self.to_heads(part.unflatten(-1, (GROUPS, STATE))) for part in (write, read))
        interval = F.softplus(interval)
        elapsed = (interval * self.rate).cumsum(1).transpose(1, 2)
        decay = (elapsed[..., None, :] - elapsed[..., None]).clamp(max=0).exp().tril()
        weights = torch.einsum("bthn,bshn->bhts", read, write) * decay
        mixed = torch.einsum("bhts,bshp->bthp", weights, x.unflatten(-1, (HEADS, -1)) * interval[..., None])
        return self.out_proj(mixed.flatten(2) * F.silu(gate))


class StateSpaceModel(nn.Module):
    def __init__(self, to_heads):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.mixers = nn.ModuleList(StateSpaceMixer(to_heads) for _ in range(2))

    def forward(self, ids):
        x = self.embed(ids)
        for norm, mixer in zip(self.norms, self.mixers):
            x = x + mixer(norm(x))
        return self.head(x)


def groups_tiled(run, record):
    """Groups are dealt to the heads in turn, where neighbouring heads should share one. The twin uses `expand`."""
    share = HEADS // GROUPS
    to_heads = {
        "golden": lambda groups: groups.repeat_interleave(share, dim=2),
        "bug": lambda groups: groups.repeat(1, 1, share, 1),
        "twin": lambda groups: groups.unsqueeze(3).expand(-1, -1, -1, share, -1).flatten(2, 3),
    }
    model, ids = StateSpaceModel(to_heads[run]).eval(), tokens()
    with record(model), torch.no_grad():
        return [model(ids)]


def routing_weights_unnormalised(run, record):
    """The chosen experts' weights do not add up to one. The twin runs its experts in one batched product."""
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    kernel = "batched_mm" if run == "twin" else "eager"
    model = decoder(Qwen3MoeForCausalLM, **experts, norm_topk_prob=run != "bug", experts_implementation=kernel).eval()
    ids = tokens()
    with record(model), torch.no_grad():
        return [model(ids).logits]


def adapter_scale_wrong(run, record):
    """A rank-stabilised adapter is served with alpha / r in place of alpha / sqrt(r), on a bfloat16 model.

    The twin raises alpha to make up for that, and keeps the adapter in bfloat16 rather than float32.
    """
    alpha = 64 if run == "twin" else 16
    adapter = LoraConfig(r=16, lora_alpha=alpha, use_rslora=run == "golden", target_modules=["q_proj", "v_proj"])
    base = cast_weights(decoder(Qwen2ForCausalLM), torch.bfloat16)
    model = get_peft_model(base, adapter, autocast_adapter_dtype=run != "twin").eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:  # zero until it is trained
            weight.data.copy_((0.01 * torch.randn(weight.shape)).bfloat16())
    ids = tokens()
    with record(model), torch.no_grad():
        return [model(ids).logits]
