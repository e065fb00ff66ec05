"""A small Llama with random weights. It stands in for `from_pretrained`, and needs no download."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

SIZE = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}


def load():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(LlamaConfig(**SIZE, initializer_range=0.1, eos_token_id=None)).eval()
