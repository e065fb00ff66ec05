"""Bugs from public reports, in miniature.

A case runs as "golden", as "bug", and as "twin": a healthy variant that must raise no alarm. `record(model)` wraps one
step. Each case lists the modules that the first cause may name, and a pattern that a useful reason matches.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mindspore as ms
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, Gemma2ForCausalLM, Gemma3ForCausalLM, GPT2LMHeadModel, LlamaForCausalLM

VOCAB, WIDTH = 128, 64


class Case(NamedTuple):
    play: Callable
    modules: list[str]
    reason: str
    framework: str  # of the bug and the twin; the golden run is always PyTorch


CASES: dict[str, Case] = {}


def case(modules, reason, framework="pytorch"):
    def register(play):
        CASES[play.__name__] = Case(play, modules, reason, framework)
        return play

    return register


def tokens(step=0, shape=(4, 32)):
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(step))


def tiny(cls, **settings):
    """A two-layer decoder, with norm weights that have left their initial values."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    usual = {"vocab_size": VOCAB, "num_hidden_layers": 2, "head_dim": 16, "initializer_range": 0.05, "use_cache": False}
    model = cls(cls.config_class(**sizes | usual | settings))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


@case([""], r"clip|unscal|loss scale")
def clip_before_unscale(run, record):
    """Float16 training clips gradients that still carry GradScaler's factor: blame the loop's clipping."""
    model = tiny(LlamaForCausalLM)
    mixed = run != "golden"  # the twin is float16 training done right
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    scaler = torch.amp.GradScaler("cpu", enabled=mixed)
    for step in range(3):
        ids = tokens(step)
        with record(model):
            with torch.autocast("cpu", torch.float16, enabled=mixed):
                loss = model(ids, labels=ids).loss
            scaler.scale(loss).backward()
            if run != "bug":
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@case([""], r"learning rate|\blr\b")
def warmup_off_by_one(run, record):
    """A warm-up of five steps is spread over six: blame the optimizer's learning rate."""
    model = tiny(LlamaForCausalLM)
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-4, fused=run == "twin")  # the twin's optimizer is fused
    warmup = 6 if run == "bug" else 5
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warmup))
    for step in range(3):
        ids = tokens(step)
        with record(model):
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def to_bfloat16(model):
    """As loading in bfloat16 does, this leaves the rotary frequencies in float32."""
    for part in (model.model.embed_tokens, model.model.layers, model.model.norm, model.lm_head):
        part.bfloat16()


def fused_attention(module, query, key, value, attention_mask, scaling, **ignored):
    out = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None


@case(["model.layers.0.self_attn"], r"tanh|soft.?cap")
def soft_cap_dropped(run, record):
    """A fused attention kernel ignores the soft cap of 50 on the scores: blame the first attention."""
    AttentionInterface.register("fused", fused_attention)
    kernel = "fused" if run == "bug" else "eager"
    model = tiny(Gemma2ForCausalLM, attn_implementation=kernel, query_pre_attn_scalar=16).eval()
    for layer in model.model.layers:  # scores with a deviation of about 3, as after training
        layer.self_attn.q_proj.weight.data *= 4
        layer.self_attn.k_proj.weight.data *= 4
    if run == "twin":
        to_bfloat16(model)
    ids = tokens()
    with record(model), torch.no_grad():
        model(ids)


@case(["transformer.wpe", "transformer", ""], r"position|arange|cumsum|\bindices")
def left_padding_positions(run, record):
    """Positions count the padding on the left: blame the position embedding, or the code that feeds it."""
    sizes = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
    kernel = "eager" if run == "twin" else "sdpa"
    model = GPT2LMHeadModel(GPT2LMHeadModel.config_class(**sizes, attn_implementation=kernel)).eval()
    mask = (torch.arange(32) >= torch.tensor([[0], [3], [9], [1]])).long()
    ids = tokens() * mask
    with record(model), torch.no_grad():
        positions = None if run == "bug" else (mask.cumsum(-1) - 1).clamp(min=0)
        model(ids, attention_mask=mask, position_ids=positions)


@case(["model.embed_tokens"], r"embed_scale|8\.5\b|8\.48|factor|0\.998")
def embedding_scale_unrounded(run, record):
    """The embeddings' scale is 8.485 where the original rounds it to bfloat16's 8.5: blame the embedding."""
    model = tiny(Gemma3ForCausalLM, hidden_size=72, query_pre_attn_scalar=16).eval()
    if run == "golden":
        model.model.embed_tokens.embed_scale.fill_(8.5)
    if run == "twin":  # bfloat16 rounds the scale by itself
        to_bfloat16(model)
    ids = tokens()
    with record(model), torch.no_grad():
        model(ids)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, state):
        value, gate = self.project(x).chunk(2, -1)
        keep, hidden, outputs = torch.sigmoid(gate + 2), state, []
        for t in range(len(x)):
            hidden = keep[t] * hidden + (1 - keep[t]) * value[t]
            outputs.append(hidden)
        state.copy_(hidden)
        return self.out(torch.stack(outputs))


class RecurrentModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.mixers = nn.ModuleList(Recurrence() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids, states):
        x = self.embed(ids)
        for index, (norm, mixer) in enumerate(zip(self.norms, self.mixers)):
            x = x + mixer(norm(x), states[index])
        return self.head(x)


@case(["mixers.0", ""], r"state|zero|earlier step|previous step")
def stale_state_slot(run, record):
    """A server reuses a slot of recurrent state without clearing it: blame its first reader, or the serving loop."""
    model = RecurrentModel().eval()
    pool = torch.zeros(4, 2, WIDTH)
    for request in range(2):
        ids = tokens(request, (8,))
        with record(model), torch.no_grad():
            slot = pool[request if run == "twin" else 0]  # the twin takes a fresh slot
            if run == "golden":
                slot.zero_()
            model(ids, slot)


class PatchEmbedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Conv2d(3, WIDTH, 4, stride=4)
        self.table = nn.Parameter(0.2 * torch.randn(1, WIDTH, 6, 6))

    def forward(self, image):
        x = self.project(image)
        x = x + F.interpolate(self.table, size=x.shape[2:], mode="bicubic", align_corners=False)
        return x.flatten(2).transpose(1, 2)


def cubic_matrix(old, new):
    """PyTorch's bicubic resizing along one axis, as a matrix."""
    identity = torch.eye(old)[None, None]
    return F.interpolate(identity, size=(new, old), mode="bicubic", align_corners=False)[0, 0].numpy()


def ported_vision_model(original, own_resize):
    rows, columns = ms.Tensor(cubic_matrix(6, 8)), ms.Tensor(cubic_matrix(6, 10).T.copy())

    class Embedding(ms.nn.Cell):
        def __init__(self):
            super().__init__()
            self.project = ms.nn.Conv2d(3, WIDTH, 4, stride=4, pad_mode="valid", has_bias=True)
            self.table = ms.Parameter(ms.ops.zeros((1, WIDTH, 6, 6)))

        def construct(self, image):
            x = self.project(image)
            if own_resize:
                x = x + ms.ops.matmul(ms.ops.matmul(rows, self.table), columns)
            else:
                x = x + ms.ops.interpolate(self.table, size=x.shape[2:], mode="bicubic", align_corners=False)
            return x.flatten(start_dim=2).swapaxes(1, 2)

    norm, gelu = ms.nn.LayerNorm((WIDTH,), epsilon=1e-5), ms.nn.GELU(approximate=False)
    model = ms.nn.SequentialCell(Embedding(), norm, ms.nn.Dense(WIDTH, 128), gelu, ms.nn.Dense(128, 10))
    weights = original.state_dict()
    for name, parameter in model.parameters_and_names():
        parameter.set_data(ms.Tensor(weights[name.replace("gamma", "weight").replace("beta", "bias")].numpy()))
    return model, ms.Tensor


@case(["0"], r"interpolat|bicubic|resize", framework="mindspore")
def bicubic_kernel_differs(run, record):
    """MindSpore's bicubic resizing of the position table is not PyTorch's: blame the patch embedding, module 0."""
    model = nn.Sequential(PatchEmbedding(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, 10))
    tensor = torch.tensor
    if run != "golden":
        model, tensor = ported_vision_model(model, own_resize=run == "twin")  # the twin resizes with two matrices
    image = tensor(np.random.default_rng(0).standard_normal((2, 3, 32, 40), np.float32))
    with record(model), torch.no_grad():
        model(image)


class DropoutBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH)
        self.drop = nn.Dropout(0.1)

    def forward(self, x):
        return x + self.down(self.drop(F.gelu(self.up(self.norm(x)))))


class DropoutModel(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(DropoutBlock() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


@case(["blocks.1.drop", "blocks.1"], r"recomput|checkpoint|random")
def recomputed_dropout(run, record):
    """Checkpointing draws a new dropout mask when it recomputes: blame the last block, or its dropout."""
    recompute = partial(checkpoint, use_reentrant=False, preserve_rng_state=run == "twin")
    model = DropoutModel((lambda block, x: block(x)) if run == "golden" else recompute)
    ids, labels = tokens(0), tokens(1)
    with record(model):
        F.cross_entropy(model(ids).flatten(0, 1), labels.flatten()).backward()
