"""Let vLLM sample from a tiny model, with and without faults, and let transformers score what it sampled."""

import os
import tempfile
from contextlib import ExitStack
from unittest.mock import patch

import torch
import transformers
from torch.nn import functional

from benchmarks.engines.cases import FAULTS, HEALTHY
from benchmarks.layouts.engine import VOCABULARY, tiny_model
from msprobe.pytorch import PrecisionDebugger

ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
BLOCK, TEMPERATURE, NEW_TOKENS = 32, 0.7, 4


def record(name, store):
    """Writes `store/name/FAULT/target` and `golden`."""
    os.environ.update(ENVIRONMENT)
    import vllm

    family, dtype = name.split("-")
    original = tiny_model(family)
    with tempfile.TemporaryDirectory() as folder:
        original.save_pretrained(folder)
        original = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        engine = vllm.LLM(
            folder,
            dtype=dtype,
            skip_tokenizer_init=True,
            enforce_eager=True,
            block_size=BLOCK,
            max_model_len=128,
            logprobs_mode="processed_logprobs",
        )
    (model,) = engine.apply_model(lambda model: model)
    sampling = vllm.SamplingParams(temperature=TEMPERATURE, max_tokens=NEW_TOKENS, logprobs=0, seed=0, ignore_eos=True)
    for fault in (HEALTHY, *FAULTS):
        engine.reset_prefix_cache()
        with ExitStack() as undo:
            _plant(fault, model, undo)
            with PrecisionDebugger(dump_path=str(store / name / fault / "target"), level="L0", model=model):
                outputs = engine.generate([{"prompt_token_ids": ids} for ids in _prompts()], sampling, use_tqdm=False)
        assert outputs[1].num_cached_tokens == BLOCK
        with PrecisionDebugger(dump_path=str(store / name / fault / "golden"), level="L0", model=original):
            scores = [_score(original, output) for output in outputs]
        reported = [[next(iter(step.values())).logprob for step in output.outputs[0].logprobs] for output in outputs]
        difference = (torch.tensor(reported) - torch.stack(scores)).abs().max()
        print(f"{name} {fault}: the log-probabilities differ by up to {difference:.1e}", flush=True)


def _prompts():
    """The first two share a block of the cache."""
    random = torch.Generator().manual_seed(1)
    first, second, third = (torch.randint(2, VOCABULARY, (size,), generator=random).tolist() for size in (35, 4, 6))
    return [first, first[:BLOCK] + second, third]


@torch.no_grad()
def _score(model, output):
    ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids]])
    logits = model(ids, use_cache=False).logits[0, -NEW_TOKENS - 1 : -1].float() / TEMPERATURE
    return logits.log_softmax(-1).gather(-1, ids[0, -NEW_TOKENS:, None])[:, 0]


def _plant(fault, model, undo):
    def replace(owner, name, value):
        undo.enter_context(patch.object(owner, name, value))

    def change(tensor, values):
        undo.callback(tensor.data.copy_, tensor.data.clone())
        tensor.data.copy_(values)

    first, second = model.model.layers
    attention = second.self_attn.attn
    if fault == "norm":
        replace(second.post_attention_layernorm, "variance_epsilon", 0.5)
    elif fault == "final_norm":
        norm = model.model.norm.forward
        replace(model.model.norm, "forward", lambda hidden, residual: norm(hidden, torch.zeros_like(residual)))
    elif fault == "attention_scale":
        replace(attention.impl, "scale", 1.5 * attention.impl.scale)
    elif fault == "rotary_base":
        rotary = first.self_attn.rotary_emb
        replace(rotary, "base", 100 * rotary.base)
        change(rotary.cos_sin_cache, rotary._compute_cos_sin_cache())
    elif fault == "activation":
        replace(second.mlp.act_fn, "forward", lambda both: functional.gelu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1])
    elif fault == "norm_weight":
        change(second.input_layernorm.weight, second.input_layernorm.weight.roll(1))
    elif fault == "packed_weight":
        linear = first.mlp.down_proj.cpu_linear
        replace(first.mlp.down_proj, "cpu_linear", lambda x, *rest: linear(x.roll(1, -1), *rest))
    elif fault == "cache":
        undo.callback(attention.register_forward_hook(lambda module, *_: _forget(module)).remove)
    elif fault == "head":
        replace(model.logits_processor, "scale", 1.25)
    elif fault == "sampler":
        from vllm.v1.sample.sampler import Sampler

        divide = Sampler.apply_temperature
        replace(Sampler, "apply_temperature", staticmethod(lambda logits, *rest: divide(divide(logits, *rest), *rest)))


def _forget(attention):
    with torch._C.DisableTorchFunction():
        attention.kv_cache.zero_()
