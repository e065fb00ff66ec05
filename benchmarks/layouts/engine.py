"""Serve a model of transformers with the conventions of vLLM's model code, or by its own continuous batching."""

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY = 500
LARGEST_ROUNDING = 0.02  # of the logits in bfloat16; these runs have no update
PROMPTS, NEW_TOKENS, SHARED, CHUNK, LONGEST = (12, 11, 5), 4, 8, 9, 16


def tiny_model(family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=128,
        initializer_range=0.1,
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model


class Projection(nn.Module):
    """Its shard of one or more matrices. `packed` keeps them where no recorder can read them, as a CPU kernel does."""

    def __init__(self, run, *layers, axis=0):
        super().__init__()
        shards = [layer.weight.detach().chunk(run.ranks, axis)[dist.get_rank()] for layer in layers]
        self.matrix, self.reduces = [torch.cat(shards)], axis == 1
        self.weight = nn.Parameter(self.matrix[0].new_empty(0) if "packed" in run else self.matrix[0], False)

    def forward(self, x):
        y = functional.linear(x, self.matrix[0])
        if self.reduces:
            dist.all_reduce(y)
        return y, None


class PaddedEmbedding(nn.Module):
    def __init__(self, run, layer):
        super().__init__()
        table = functional.pad(layer.weight.detach(), (0, 0, 0, -VOCABULARY % 64))
        self.weight = nn.Parameter(table.chunk(run.ranks)[dist.get_rank()], False)

    def forward(self, ids):
        own = ids.long() - dist.get_rank() * len(self.weight)
        is_own = (own >= 0) & (own < len(self.weight))
        rows = functional.embedding(own * is_own, self.weight) * is_own[:, None]
        dist.all_reduce(rows)
        return rows


class AddingNorm(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(layer.weight.detach().clone(), False), layer.variance_epsilon

    def forward(self, x, residual=None):
        total = x if residual is None else x + residual
        normed = functional.rms_norm(total, x.shape[-1:], self.weight, self.variance_epsilon)
        return normed if residual is None else (normed, total)


class GatedActivation(nn.Module):
    def forward(self, both):
        gate, up = both.chunk(2, -1)
        return functional.silu(gate) * up


class PagedAttention(nn.Module):
    """`slots` says where each token of the call lies in the cache."""

    def forward(self, q, k, v):
        if not hasattr(self, "cache"):
            self.cache = [k.new_zeros(2, len(PROMPTS) * LONGEST, *k.shape[1:])]
        (cache,), slots = self.cache, self.slots[0]
        cache[0, slots], cache[1, slots] = k, v
        every = torch.arange(cache.shape[1])
        mask = (every >= slots[:, None] // LONGEST * LONGEST) & (every <= slots[:, None])
        heads = (x.transpose(0, 1) for x in (q, *cache))
        return functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1).flatten(1)


class SelfAttention(nn.Module):
    def __init__(self, run, layer):
        super().__init__()
        self.qkv_proj = Projection(run, layer.q_proj, layer.k_proj, layer.v_proj)
        self.attn, self.o_proj = PagedAttention(), Projection(run, layer.o_proj, axis=1)
        self.widths = [part.out_features // run.ranks for part in (layer.q_proj, layer.k_proj, layer.v_proj)]
        self.head_dim, self.has_norms = layer.head_dim, hasattr(layer, "q_norm")
        if self.has_norms:
            self.q_norm, self.k_norm = AddingNorm(layer.q_norm), AddingNorm(layer.k_norm)

    def forward(self, positions, hidden_states):
        q, k, v = (x.unflatten(1, (-1, self.head_dim)) for x in self.qkv_proj(hidden_states)[0].split(self.widths, 1))
        if self.has_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        angles = positions[:, None, None] / 1e4 ** (torch.arange(0, self.head_dim, 2) / self.head_dim)
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in (q.chunk(2, -1), k.chunk(2, -1)))
        return self.o_proj(self.attn(q, k, v))[0]


class GatedMlp(nn.Module):
    def __init__(self, run, layer):
        super().__init__()
        self.gate_up_proj = Projection(run, layer.gate_proj, layer.up_proj)
        self.act_fn, self.down_proj = GatedActivation(), Projection(run, layer.down_proj, axis=1)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_up_proj(x)[0]))[0]


class EngineLayer(nn.Module):
    def __init__(self, run, layer):
        super().__init__()
        self.self_attn, self.mlp = SelfAttention(run, layer.self_attn), GatedMlp(run, layer.mlp)
        self.input_layernorm = AddingNorm(layer.input_layernorm)
        self.post_attention_layernorm = AddingNorm(layer.post_attention_layernorm)

    def forward(self, positions, x, residual):
        x, residual = (self.input_layernorm(x), x) if residual is None else self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(positions=positions, hidden_states=x), residual)
        return self.mlp(x), residual


class Backbone(nn.Module):
    def __init__(self, run, model):
        super().__init__()
        self.embed_tokens, self.norm = PaddedEmbedding(run, model.embed_tokens), AddingNorm(model.norm)
        self.layers = nn.ModuleList(EngineLayer(run, layer) for layer in model.layers)

    def forward(self, input_ids, positions):
        x, residual = self.embed_tokens(input_ids), None
        for layer in self.layers:
            x, residual = layer(positions, x, residual)
        return self.norm(x, residual)[0]


class LogitsOutside(nn.Module):
    def forward(self, head, hidden_states):
        shard = functional.linear(hidden_states, head.weight)
        shards = [torch.empty_like(shard) for _ in range(dist.get_world_size())]
        dist.all_gather(shards, shard)
        return torch.cat(shards, 1)[:, :VOCABULARY]


class ServedModel(nn.Module):
    def __init__(self, run, original):
        super().__init__()
        self.model, self.logits_processor = Backbone(run, original.model), LogitsOutside()
        self.lm_head = PaddedEmbedding(run, original.lm_head)

    def forward(self, input_ids, positions):
        return self.model(input_ids, positions)


@torch.no_grad()
def run(run, recording):
    original = tiny_model(run.get("model", "llama"))
    texts = _texts(run, original)
    original.to(getattr(torch, run.get("dtype", "float32")))
    model = ServedModel(run, original).eval() if "served" in run else original
    if "scaled" in run:
        model.get_submodule(run.get("scaled")).register_forward_hook(_scale_output)
    with recording(model=model):
        if "served" in run:
            logits = _serve(run, model, texts)
        elif "continuous" in run:
            logits = _batch_continuously(model, texts)
        else:
            passes = (model(text[None], use_cache=False).logits[0] for text in texts)
            logits = {(request, at): row for request, rows in enumerate(passes) for at, row in enumerate(rows)}
    places = torch.tensor([request * LONGEST + position for request, position in logits])
    return {
        "logits": (places[:, None] * VOCABULARY + torch.arange(VOCABULARY), torch.stack([*logits.values()]).float())
    }


def _scale_output(module, inputs, output):
    return (output[0] * 1.25, *output[1:]) if isinstance(output, tuple) else output * 1.25


def _texts(run, model):
    """Prompts, of which two begin alike, and the likeliest tokens after them."""
    random = torch.Generator().manual_seed(1)
    prompts = [torch.randint(2, VOCABULARY, (length,), generator=random) for length in PROMPTS]
    prompts[1][:SHARED] = prompts[0][:SHARED]
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    return [model.generate(prompt[None], **options)[0] for prompt in prompts[: 1 if "one" in run else None]]


def _schedule(run, texts):
    """For each call, the requests and their positions. The second request comes later, and may find its prefix."""
    if "prefill" in run:
        yield [(0, range(len(texts[0])))]
        return
    done = [0, SHARED * ("prefix" in run), 0]
    while waiting := [request for request, text in enumerate(texts) if done[request] < len(text) - 1]:
        work = []
        for request in waiting if done[0] else waiting[::2]:
            start = done[request]
            done[request] = max(start + 1, min(start + CHUNK, PROMPTS[request]))
            work.append((request, range(start, done[request])))
        yield work


def _serve(run, model, texts):
    logits, attentions = {}, [layer.self_attn.attn for layer in model.model.layers]
    for number, work in enumerate(_schedule(run, texts)):
        positions = torch.tensor([position for _, span in work for position in span])
        for attention in attentions:
            attention.slots = [torch.tensor([request * LONGEST + at for request, span in work for at in span])]
            if number == 1 and "prefix" in run:
                source = 2 * LONGEST if run.get("prefix") == "wrong" else 0
                attention.cache[0][:, LONGEST : LONGEST + SHARED] = attention.cache[0][:, source : source + SHARED]
        if number == 3 and "lost_slot" in run:
            for attention in attentions[int(run.get("lost_slot") or 1) :]:
                attention.cache[0][:, 2] = 0
        ids = torch.cat([texts[request][span.start : span.stop] for request, span in work]).int()
        hidden = model.forward(ids, positions) if "forward" in run else model(input_ids=ids, positions=positions)
        last = torch.tensor([len(span) for _, span in work]).cumsum(0) - 1
        rows = model.logits_processor(model.lm_head, hidden[last - int(number == 0 and "wrong_rows" in run)])
        logits.update(zip([(request, span[-1]) for request, span in work], rows))
    return logits


def _batch_continuously(model, texts):
    """The first logits count. They follow a prompt, whose length tells the request."""
    found = []

    def keep(module, args, kwargs, output):
        if "logits_to_keep" in kwargs:  # a first call only measures the cache
            found.extend(zip(kwargs["position_ids"][0, kwargs["logits_to_keep"]].tolist(), output.logits[0]))

    model.register_forward_hook(keep, with_kwargs=True)
    prompts = [text[:-NEW_TOKENS].tolist() for text in texts]
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16)
    model.generate_batch(prompts, generation, batching, progress_bar=False)
    position, row = found[0]
    return {(PROMPTS.index(position + 1), position): row}
