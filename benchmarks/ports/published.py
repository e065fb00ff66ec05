"""The ports in tiny configurations, each with its original from transformers and a mistake to plant."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import mindspore as ms
import torch
import transformers
from mindspore import nn

VOCABULARY, CLASSES = 96, 10


class Change(NamedTuple):
    description: str
    module: str
    """The path in the port. If the change is made in several places, the first that runs."""
    apply: Callable
    """Takes the port and that module."""


class Port(NamedTuple):
    original: Callable
    port: Callable
    batch: Callable
    """Gives the inputs by the original's keywords, and the labels."""
    fault: Change
    correction: Change | None = None
    """For a port that really differs as published. The benchmark checks that with this it agrees."""
    renamings: tuple[tuple[str, str], ...] = ()
    """Substitutions that turn the name of a weight in the port into the original's."""


def _text(*keywords):
    return {key: torch.randint(3, VOCABULARY, (2, 12)) for key in keywords}, torch.randint(VOCABULARY, (2, 12))


def _images():
    return {"pixel_values": torch.randn(2, 3, 64, 64)}, torch.randint(CLASSES, (2,))


def _built(library, name, **settings):
    return getattr(library, name)(getattr(transformers, name).config_class(**settings))


def _from_mindone(name, settings, fault, keywords=("input_ids",)):
    def port():
        import mindone.transformers  # takes many seconds

        return _built(mindone.transformers, name, **settings)

    return Port(partial(_built, transformers, name, **settings), port, partial(_text, *keywords), fault)


def _resnet():
    from mindcv.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, [1, 1, 1, 1], CLASSES)


def _convnext():
    from mindcv.models.convnext import ConvNeXt

    return ConvNeXt(3, CLASSES, depths=[1, 1, 1, 1], dims=[16, 24, 32, 48])


def _setting(module, name, value):
    return Change(f"{name}={value}", module, lambda _, cell: setattr(cell, name, value))


def _weight(description, module, change):
    return Change(description, module, lambda _, cell: cell.weight.set_data(ms.Tensor(change(cell.weight.asnumpy()))))


def _exact_gelu(port, _):
    for _, cell in port.cells_and_names():
        if isinstance(cell, nn.GELU):
            cell.approximate = "none"


def _padded_pooling(port, _):
    port.max_pool = nn.MaxPool2d(3, 2, pad_mode="pad", padding=1)


def _relu(_, cell):
    cell.construct = ms.ops.relu


_COMMON = {"vocab_size": VOCABULARY, "use_cache": False, "attn_implementation": "eager"}
_TRANSFORMER = _COMMON | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = _TRANSFORMER | {"num_key_value_heads": 2}

PORTS = {
    "qwen2": _from_mindone(
        "Qwen2ForCausalLM",
        _GROUPED,
        _weight("transposed weight", "model.layers.1.self_attn.q_proj", lambda weight: weight.T.copy()),
    ),
    "phi3": _from_mindone(
        "Phi3ForCausalLM", _GROUPED, _setting("model.layers.1.post_attention_layernorm", "variance_epsilon", 1e-3)
    ),
    "gpt2": _from_mindone(
        "GPT2LMHeadModel", _TRANSFORMER, _setting("transformer.h.1.attn", "scale_attn_weights", False)
    ),
    "albert": _from_mindone(
        "AlbertForMaskedLM", _TRANSFORMER | {"embedding_size": 32}, Change("ReLU", "predictions.activation", _relu)
    ),
    "mt5": _from_mindone(
        "MT5ForConditionalGeneration",
        _COMMON | {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4},
        _setting("encoder.block.0.layer.0.SelfAttention", "relative_attention_max_distance", 16),
        ("input_ids", "decoder_input_ids"),
    ),
    "resnet": Port(
        partial(
            _built,
            transformers,
            "ResNetForImageClassification",
            layer_type="basic",
            hidden_sizes=[64, 128, 256, 512],
            depths=[1, 1, 1, 1],
            num_labels=CLASSES,
        ),
        _resnet,
        _images,
        _weight("mirrored kernel", "layer2.0.conv2", lambda weight: weight[..., ::-1].copy()),
        Change("pooling padded on one side only", "max_pool", _padded_pooling),
        (
            (r"^conv1", "resnet.embedder.embedder.convolution"),
            (r"^bn1", "resnet.embedder.embedder.normalization"),
            (r"^layer(\d)", lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers"),
            (r"conv(\d)", lambda match: f"layer.{int(match[1]) - 1}.convolution"),
            (r"bn(\d)", lambda match: f"layer.{int(match[1]) - 1}.normalization"),
            (r"down_sample\.0", "shortcut.convolution"),
            (r"down_sample\.1", "shortcut.normalization"),
            (r"^classifier", "classifier.1"),
        ),
    ),
    "convnext": Port(
        partial(
            _built,
            transformers,
            "ConvNextForImageClassification",
            hidden_sizes=[16, 24, 32, 48],
            depths=[1, 1, 1, 1],
            layer_norm_eps=1e-6,
            layer_scale_init_value=1.0,
            initializer_range=0.2,
            num_labels=CLASSES,
        ),
        _convnext,
        _images,
        Change("ReLU", "feature.5.0.act", _relu),
        Change("GELU approximated with tanh", "feature.1.0.act", _exact_gelu),
        (
            (r"^feature\.0\.0", "convnext.embeddings.patch_embeddings"),
            (r"^feature\.0\.1", "convnext.embeddings.layernorm"),
            (r"^feature\.([246])", lambda match: f"convnext.encoder.stages.{int(match[1]) // 2}.downsampling_layer"),
            (r"^feature\.([1357])", lambda match: f"convnext.encoder.stages.{int(match[1]) // 2}.layers"),
            (r"^norm", "convnext.layernorm"),
            (r"\.norm\.", ".layernorm."),
            (r"gamma_$", "layer_scale_parameter"),
        ),
    ),
}
