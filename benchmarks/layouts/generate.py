"""Pass the same texts through a model of transformers: padded, packed, one by one, in chunks or by `generate`."""

from functools import cache

import torch
from transformers import AutoModelForCausalLM, DynamicCache, GPT2Config, LlamaConfig, Phi3Config

PAD, LENGTHS, NEW_TOKENS, CHUNK, LONGEST = 0, (9, 5, 7), 4, 5, 16
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"vocab_size": 128, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.15}
SHAPE = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 4}


@cache
def _build(name, dtype):
    torch.manual_seed(0)
    if name == "smollm2":
        return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=getattr(torch, dtype)).eval()
    if name == "gpt2":
        config = GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=32, **SMALL)
    else:
        config = (Phi3Config if name == "phi3" else LlamaConfig)(
            num_key_value_heads=2, rms_norm_eps=1e-6, **SHAPE, **SMALL
        )
    model = AutoModelForCausalLM.from_config(config).eval()
    if name == "phi3":  # Llama with fused projections
        state = _build("llama", "float32").state_dict()
        parts = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
        names = {key: key.split(".")[-2] for key in model.state_dict()}
        sources = {key: [key.replace(last, part) for part in parts.get(last, [last])] for key, last in names.items()}
        model.load_state_dict({key: torch.cat([state[part] for part in found]) for key, found in sources.items()})
    return model.to(getattr(torch, dtype))


@cache
def _texts(name, other):
    """Prompts, with what the model makes of them in float32."""
    random = torch.Generator().manual_seed(int(other))
    prompts = [torch.tensor([1, *torch.randint(2, 128, (length - 1,), generator=random)]) for length in LENGTHS]
    if name == "smollm2":
        prompts = [
            torch.tensor(ids) for ids in ([504, 3575, 282, 4649, 314, 7042, 28, 284, 260], [6403, 1980, 253, 655])
        ]
    tokens, mask = _padded(prompts, "left")
    new = _generate(_build(name, "float32"), tokens, mask).sequences[:, -NEW_TOKENS:]
    return [torch.cat(pair) for pair in zip(prompts, new)]


def _generate(model, tokens, mask, **options):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, **options}
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    return model.generate(tokens, attention_mask=mask, pad_token_id=PAD, **lengths, **options)


def _padded(texts, side):
    pad = torch.nn.utils.rnn.pad_sequence
    return pad(texts, True, PAD, side), pad([torch.ones_like(text) for text in texts], True, 0, side)


def run(run, recording):
    name = run.get("model", "llama")
    model = _build(name, run.get("dtype", "float32"))
    texts = list(enumerate(_texts(name, "other_data" in run)))[: 1 if "one" in run else None]
    texts = texts[:: -1 if "reversed" in run else 1]
    places = [number * LONGEST + torch.arange(len(text)) for number, text in texts]
    arrange = next(ARRANGEMENTS[key] for key in ARRANGEMENTS if key in run)
    debugger, scale = recording(model=model), 1.05 if "scaled" in run else 1.0
    scaled = model.get_submodule(run.get("scaled", "lm_head")).register_forward_hook(lambda _, __, y: y * scale)
    if scale == 1:
        scaled.remove()
    with torch.no_grad():
        debugger.start()
        logits = arrange(run, model, [text for _, text in texts], debugger)
        debugger.stop()
        debugger.step()
    scaled.remove()
    rows = [(place, row) for where, found in zip(places, logits) for place, row in zip(where, found) if row is not None]
    width = len(rows[0][1])
    where = torch.stack([place * width + torch.arange(width) for place, _ in rows])
    return {"logits": (where, torch.stack([row for _, row in rows]).float())}


def padded(run, model, texts, _):
    tokens, mask = _padded(texts, run.get("padded"))
    options = {} if "no_mask" in run else {"attention_mask": mask}
    if "no_positions" not in run:
        options["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0) + ("position_offset" in run)
    return [row[real.bool()] for row, real in zip(model(tokens, use_cache=False, **options).logits, mask)]


def single(run, model, texts, _):
    return [model(text[None], use_cache=False).logits[0] for text in texts]


def packed(run, model, texts, _):
    positions = torch.cat([torch.arange(len(text)) for text in texts])[None]
    options = {"position_ids": torch.arange(positions.shape[1])[None] if "no_restart" in run else positions}
    if "one_document" in run:
        options["attention_mask"] = torch.ones_like(positions)
    return model(torch.cat(texts)[None], use_cache=False, **options).logits[0].split([len(text) for text in texts])


def chunks(run, model, texts, debugger):
    """The prompts in chunks and then token by token, with a cache."""
    tokens, mask = _padded(texts, "left")
    positions, cached, logits = (mask.cumsum(1) - 1).clamp(min=0), DynamicCache(), []
    prompt = tokens.shape[1] - NEW_TOKENS
    starts = [*range(0, prompt, CHUNK if run.get("chunks") != "whole" else prompt), *range(prompt, tokens.shape[1])]
    for start, stop in zip(starts, [*starts[1:], tokens.shape[1]]):
        if start and "step_each" in run:
            debugger.stop()
            debugger.step()
            debugger.start()
        given, decoding = positions[:, start:stop], start >= prompt
        given = given + (decoding and "position_offset" in run) - given[:, :1] * ("restarts" in run)
        if start == prompt and "cache_rows_swapped" in run:
            cached.reorder_cache(torch.arange(len(texts)).flip(0))
        if start == prompt + 1 and "stale_slot" in run:
            cached.layers[1].keys[:, :, -1] = cached.layers[1].keys[:, :, -2]
        seen = torch.ones_like(mask) if decoding and "forgets_mask" in run else mask
        inputs = {"attention_mask": seen[:, :stop], "position_ids": given, "past_key_values": cached}
        logits.append(model(tokens[:, start:stop], **inputs).logits)
    return [row[real.bool()] for row, real in zip(torch.cat(logits, 1), mask)]


def generated(run, model, texts, _):
    tokens, mask = _padded([text[:-NEW_TOKENS] for text in texts], "left")
    options = {"cache_implementation": "static", "disable_compile": True} if "static" in run else {}
    torch.manual_seed(3)
    options |= {"do_sample": True, "temperature": 0.3} if "samples" in run else {"use_cache": "no_cache" not in run}
    output = _generate(model, tokens, torch.ones_like(mask) if "no_mask" in run else mask, **options)
    logits = []
    for text, made, rows in zip(texts, output.sequences, torch.stack(output.logits, 1)):
        common = int((made[-NEW_TOKENS:] == text[-NEW_TOKENS:]).cumprod(0).sum())
        logits.append([None] * (len(text) - NEW_TOKENS - 1) + list(rows[: common + 1]))
    return logits


ARRANGEMENTS = {one.__name__: one for one in (padded, single, packed, chunks, generated)}
