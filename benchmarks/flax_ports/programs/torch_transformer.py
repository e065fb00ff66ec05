"""A language model with a tied head. It trains with clipping, a warm-up and AdamW, and is evaluated after each step."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.flax_ports.programs.data import HEADS, LAYERS, LENGTH, TOKENS, VOCABULARY, WIDTH

INPUTS = TOKENS[0, :, :-1]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v = (fc(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for fc in (self.q_proj, self.k_proj, self.v_proj))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.o_proj(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn, self.ln_2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.fc1, self.fc2, self.drop = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(3 * WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.drop(self.fc2(F.gelu(self.fc1(self.ln_2(x)))))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.h = nn.ModuleList(Block() for _ in range(LAYERS))
        self.ln_f, self.lm_head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.lm_head.weight = self.wte.weight

    def forward(self, ids):
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1]))
        for block in self.h:
            x = block(x)
        return self.lm_head(self.ln_f(x))


def build():
    torch.manual_seed(0)
    model = Transformer()
    for name, weight in model.named_parameters():
        nn.init.normal_(weight, mean=float("ln" in name and "weight" in name), std=0.15)
    return model


def train(model):
    matrices, vectors = ([weight for weight in model.parameters() if weight.ndim == axes] for axes in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0}], lr=3e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 300)
    for tokens in torch.from_numpy(TOKENS[:2]):
        optimizer.zero_grad()
        F.cross_entropy(model.train()(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            model.eval()(torch.from_numpy(TOKENS[2])[:, :-1]).argmax(-1)
