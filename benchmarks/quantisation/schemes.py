"""Ways to quantise a model soundly. Each takes a copy of the model and its inputs, and returns the quantised one."""

from functools import partial

import torch
from torch import nn
from torch.ao import quantization as ao

from benchmarks.quantisation.layers import Packed, encode, grid_of, in_groups, matrix_of

_HEAD = "lm_head"


def layers_of(model, kinds=("Linear", "Conv1D", "Conv2d")):
    """The output layer of a language model shares its weight with the embedding, and stays as it is."""
    return {path: layer for path, layer in model.named_modules() if type(layer).__name__ in kinds and path != _HEAD}


def inputs_of(model, inputs):
    """What each layer gets, with a column for each channel. A little noise stands for other calibration data."""
    seen = {}

    def note(path, layer, args):
        rows = (args[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else args[0]).flatten(0, -2).float()
        seen[path] = rows * (1 + 0.05 * torch.randn_like(rows))

    hooks = [layer.register_forward_pre_hook(partial(note, path)) for path, layer in layers_of(model).items()]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return seen


def packed(model, inputs, kinds=("Linear", "Conv1D", "Conv2d"), **options):
    seen = inputs_of(model, inputs)
    for path, layer in layers_of(model, kinds).items():
        own = dict(options, seen=seen.get(path))
        if options.get("activations") == "static":
            own["activations"] = min(float(seen[path].min()), 0.0), float(seen[path].max())
        if isinstance(layer, nn.Conv2d) and options.get("rounding") == "compensated":
            own["rounding"] = "nearest"
        model.set_submodule(path, Packed(layer, **own))
    return model


def in_place(model, inputs, dtype=None):
    """Fake quantisation: the layers stay, and their weights are rounded."""
    for layer in layers_of(model).values():
        matrix = matrix_of(layer)
        if dtype is None:
            scales, zeros = grid_of(groups := in_groups(matrix, 32), 4, is_symmetric=False)
            rounded = ((encode(groups, scales, zeros, 4) - zeros) * scales).reshape(matrix.shape)
        else:
            scales = matrix.abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(dtype).max
            rounded = (matrix / scales).to(dtype).float() * scales
        layer.weight.data.copy_(rounded.T if type(layer).__name__ == "Conv1D" else rounded.view_as(layer.weight))
    return model


def smoothed(model, inputs, **options):
    """As SmoothQuant and AWQ do: the large channels of a norm's output are scaled down, and the columns after it up."""
    seen, modules = inputs_of(model, inputs), dict(model.named_modules())
    followers = {
        "ln_1": ["attn.c_attn"],
        "ln_2": ["mlp.c_fc"],
        "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    }
    for path, before in modules.items():
        block, _, name = path.rpartition(".")
        after = [f"{block}.{own}" for own in (["down_proj"] if name == "up_proj" else followers.get(name, []))]
        if after:
            factors = seen[after[0]].abs().amax(0).clamp(min=1e-3).sqrt()
            factors /= factors.median()
            for held in before.parameters():
                held.data /= factors if held.ndim == 1 else factors[:, None]
            for layer in map(modules.get, after):
                layer.weight.data *= factors[:, None] if type(layer).__name__ == "Conv1D" else factors
    return packed(model, inputs, **options)


def convolution_blocks(model):
    return [block for block in model.modules() if hasattr(block, "convolution") and hasattr(block, "normalization")]


def folded(model, inputs, **options):
    for block in convolution_blocks(model):
        block.convolution = nn.utils.fuse_conv_bn_eval(block.convolution, block.normalization)
        block.normalization = nn.Identity()
    return packed(model, inputs, **options)


def as_linear(model):
    """The libraries know only `nn.Linear`."""
    for path, layer in layers_of(model, ("Conv1D",)).items():
        linear = nn.Linear(*layer.weight.shape)
        linear.weight.data, linear.bias = layer.weight.data.T.contiguous(), layer.bias
        model.set_submodule(path, linear)
    return model


def ao_dynamic(model, inputs, config=ao.per_channel_dynamic_qconfig):
    return ao.quantize_dynamic(as_linear(model), dict.fromkeys(layers_of(model, ("Linear",)), config), inplace=True)


def ao_static(model, inputs):
    """Each convolution with its norm and its ReLU, or else each linear layer, gets and gives tensors of int8."""
    for block in convolution_blocks(as_linear(model)):
        names = ["convolution", "normalization"] + ["activation"] * isinstance(getattr(block, "activation", 0), nn.ReLU)
        ao.fuse_modules(block, names, inplace=True)
        block.convolution = ao.QuantWrapper(block.convolution)
    for path, layer in layers_of(model, ("Linear",)).items():
        model.set_submodule(path, ao.QuantWrapper(layer))
    for wrapper in model.modules():
        if isinstance(wrapper, ao.QuantWrapper):
            wrapper.qconfig = ao.get_default_qconfig("x86")
    with torch.no_grad():
        ao.prepare(model, inplace=True)(**inputs)
    return ao.convert(model, inplace=True)


def torchao(model, inputs, name):
    from torchao import quantization as library

    config = {
        "int8": library.Int8WeightOnlyConfig,
        "int4": lambda: library.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=library.PerGroup(32)),
        "dynamic": library.Int8DynamicActivationInt8WeightConfig,
        "float8": library.Float8WeightOnlyConfig,
    }[name]()
    chosen = layers_of(as_linear(model), ("Linear",))
    library.quantize_(model, config, lambda layer, path: path in chosen)
    return model


SCHEMES = {
    "int4": packed,
    "int4-asymmetric": partial(packed, group=32, is_symmetric=False),
    "int4-columns": partial(packed, group=32, by_column=True),
    "int4-clipped": partial(packed, group=0, rounding="clipped"),
    "int4-compensated": partial(packed, is_symmetric=False, rounding="compensated"),
    "int4-smoothed": partial(smoothed, is_symmetric=False),
    "int4-embeddings": partial(packed, kinds=("Linear", "Conv1D", "Embedding")),
    "nf4": partial(packed, rounding="table"),
    "int8-tensor": partial(packed, bits=8, group=None),
    "int8-dynamic": partial(packed, bits=8, group=0, activations="dynamic"),
    "int8-static": partial(packed, bits=8, group=0, activations="static"),
    "int8-smoothed": partial(smoothed, bits=8, group=0, activations="static"),
    "int8-folded": partial(folded, bits=8, group=0),
    "fake-int4": in_place,
    "fake-float8": partial(in_place, dtype=torch.float8_e4m3fn),
    "ao-dynamic": ao_dynamic,
    "ao-tensor": partial(ao_dynamic, config=ao.default_dynamic_qconfig),
    "ao-static": ao_static,
    **{f"torchao-{name}": partial(torchao, name=name) for name in ("int8", "int4", "dynamic", "float8")},
}


def applies(scheme, model):
    is_convolutional = bool(convolution_blocks(model))
    if not is_convolutional:
        return "folded" not in scheme
    needs_linear = scheme.startswith(("torchao", "ao-dynamic", "ao-tensor"))
    return not ("smoothed" in scheme or "embeddings" in scheme or (needs_linear and not layers_of(model, ("Linear",))))
