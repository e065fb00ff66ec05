"""The originals from transformers, and where and in which words each mistake of their ports should be named."""

import re
from typing import NamedTuple

import numpy as np
import torch
import transformers

import msprobe
from benchmarks.first_ports import ports
from benchmarks.first_ports.kits import KITS

_MIXER, _FEED = r"stack\.\d\.mixer", r"stack\.\d\.feed"
MISTAKES = {
    "t5": {
        "scale": (_MIXER, r"scale.* 0\.3536 here and 1 in"),
        "bias": (_MIXER, "bias.*transpose"),
        "mask": (_MIXER, "mask of 0 and 1 is added"),
        "activation": (_FEED, "gelu.*relu"),
        "epsilon": ("last", r"0\.01 here and 1e-06"),
    },
    "llama": {
        "pairs": (_MIXER, "neighbouring features here, and .*halves"),
        "base": (_MIXER, "base is 10000 here and 500 in"),
        "sharing": (_MIXER, "heads 0, 1, 0, 1 here, and 0, 0, 1, 1"),
        "mask": (_MIXER, "up to 1 position ahead here.*causal"),
        "activation": (_FEED, "gelu.*silu"),
    },
    "vit": {
        "scale": (_MIXER, r"scale.* 0\.1768 here and 0\.3536 in"),
        "axis": (_MIXER, "over the queries here"),
        "joining": (_MIXER, r"joined in the order \(batch, head, position"),
        "activation": (_FEED, "sigmoid.*gelu"),
        "epsilon": ("last", r"0\.001 here and 1e-12"),
    },
}


class Score(NamedTuple):
    named: set[str]
    false_causes: list[str]


def original(name, attention="sdpa"):
    """The model and its inputs."""
    torch.manual_seed(0)
    ids = np.random.default_rng(0).integers(ports.VOCABULARY, size=(2, 10))
    sizes = {"hidden_size": ports.WIDTH, "num_hidden_layers": ports.LAYERS, "num_attention_heads": ports.HEADS}
    sizes |= {"intermediate_size": ports.HIDDEN, "initializer_range": 0.2, "attn_implementation": attention}
    if name == "t5":
        sizes = {"d_model": ports.WIDTH, "d_kv": ports.SIZE, "d_ff": ports.HIDDEN, "num_heads": ports.HEADS}
        sizes |= {"relative_attention_num_buckets": ports.BUCKETS, "relative_attention_max_distance": 16}
        config = transformers.T5Config(vocab_size=ports.VOCABULARY, num_layers=ports.LAYERS, dropout_rate=0, **sizes)
        return transformers.T5EncoderModel(config), (ids, np.array([[1] * 10, [1] * 7 + [0] * 3]))
    if name == "llama":
        sizes |= {"num_key_value_heads": ports.KEY_HEADS, "rope_theta": ports.ROTARY_BASE, "use_cache": False}
        return transformers.LlamaModel(transformers.LlamaConfig(vocab_size=ports.VOCABULARY, **sizes)), (ids,)
    config = transformers.ViTConfig(image_size=ports.IMAGE, patch_size=ports.PATCH, **sizes)
    return transformers.ViTModel(config, add_pooling_layer=False), (torch.randn(2, 3, ports.IMAGE, ports.IMAGE),)


def port(name, framework, wrong=()):
    return getattr(ports, name)(KITS[framework](), wrong)


def compare(name, framework, wrong=(), attention="sdpa"):
    model, inputs = original(name, attention)
    call = None, lambda model, *inputs: model(*inputs).last_hidden_state
    return msprobe.compare_models(
        port(name, framework, wrong), model.train(framework == "pytorch"), inputs, copy_weights=True, call=call
    )


def score(name, causes):
    named, false_causes = set(), []
    for cause in causes:
        own = {key: words for key, (module, words) in MISTAKES[name].items() if re.fullmatch(module, cause.module)}
        found = {key for key, words in own.items() if re.search(words, cause.message)}
        named |= found
        if not found:
            false_causes.append(f"{cause.module}: {cause.message}")
    return Score(named, false_causes)
