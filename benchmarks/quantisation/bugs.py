"""Plant one bug in a quantised model. Each function returns the path of the module, or None if it has no place."""

import torch
from torch import nn
from torch.ao.nn import quantized as nnq

from benchmarks.quantisation.layers import Packed


def _is_ao(layer):
    return callable(getattr(type(layer), "weight", None))


def _with_codes(model):
    modules = model.named_modules()
    return [path for path, own in modules if isinstance(own, Packed) or _is_ao(own) or _torchao_weight(own) is not None]


def _torchao_weight(layer):
    weight = layer._parameters.get("weight")
    return weight if hasattr(weight, "qdata") and not weight.qdata.is_floating_point() else None


def _change(model, random, codes=lambda codes: codes, scales=None):
    """`codes` changes a matrix of integers, and `scales` a vector."""
    if not (paths := _with_codes(model)):
        return None
    layer = model.get_submodule(path := random.choice(paths))

    def changed(held):
        limits = torch.iinfo(held.dtype)
        return codes(held.flatten(1).int()).clamp(limits.min, limits.max).to(held.dtype).view_as(held)

    def rescaled(held):
        return held if scales is None else scales(held.flatten()).view_as(held)

    if isinstance(layer, Packed):
        before, layer.scales = layer.scales, rescaled(layer.scales)
        layer.pack(changed(layer.codes()).clamp(max=2**layer.bits - 1))
        return None if scales and torch.equal(before, layer.scales) else path
    if (weight := _torchao_weight(layer)) is not None:
        weight.qdata.copy_(changed(weight.qdata))
        weight.scale.copy_(rescaled(weight.scale))
        return path
    weight = layer.weight()
    if weight.qscheme() is torch.per_tensor_affine:
        if scales:
            return None
        weight = torch._make_per_tensor_quantized_tensor(changed(weight.int_repr()), weight.q_scale(), 0)
    else:
        grid = rescaled(weight.q_per_channel_scales()), weight.q_per_channel_zero_points()
        weight = torch._make_per_channel_quantized_tensor(changed(weight.int_repr()), *grid, 0)
    layer.set_weight_bias(weight, layer.bias())
    return path


def zero_point(model, random):
    return _change(model, random, lambda codes: codes + 1)


def misplaced_scales(model, random):
    return _change(model, random, scales=lambda scales: scales.roll(1))


def wrong_factor(model, random):
    """The quantiser divides by one number of levels, and the kernel by another."""
    return _change(model, random, scales=lambda scales: scales * 8 / 7)


def swapped_codes(model, random):
    return _change(model, random, lambda codes: codes.reshape(-1, 2).flip(1).view_as(codes))


def clipped_activations(model, random):
    """As after calibrating on inputs that were too small."""
    modules = model.named_modules()
    static = [(path, own) for path, own in modules if isinstance(getattr(own, "_activations", None), tuple)]
    if static:
        path, layer = random.choice(static)
        layer._activations = tuple(end / 8 for end in layer._activations)
        return path
    kinds = nnq.Linear, nnq.Conv2d, torch.ao.nn.intrinsic.quantized.ConvReLU2d
    if static := [(path, own) for path, own in model.named_modules() if type(own) in kinds]:
        path, layer = random.choice(static)
        layer.scale /= 8
        return path
    return None


def epsilon(model, random):
    norms = [
        (path, own, name)
        for path, own in model.named_modules()
        for name in vars(own)
        if name.endswith(("eps", "epsilon"))
    ]
    if not norms:
        return None
    path, norm, name = random.choice(norms)
    setattr(norm, name, 1e-3)
    return path


def activation(model, random):
    modules = model.named_modules()
    paths = [path for path, own in modules if type(own).__name__.removesuffix("Activation").endswith("LU")]
    if not paths:
        return None
    is_gelu = "GELU" in type(model.get_submodule(path := random.choice(paths))).__name__
    model.set_submodule(path, nn.SiLU() if is_gelu else nn.GELU())
    return path


def norm_weight(model, random):
    """A tenth of a norm's channels are 20% too large."""
    norms = [path for path, own in model.named_modules() if "Norm" in type(own).__name__]
    if not norms:
        return None
    model.get_submodule(path := random.choice(norms)).weight.data[::10] *= 1.2
    return path


BUGS = {
    zero_point: ("zero point",),
    misplaced_scales: ("scales",),
    wrong_factor: ("scales",),
    swapped_codes: ("order",),
    clipped_activations: ("clipped",),
    epsilon: ("eps",),
    activation: ("silu", "gelu"),
    norm_weight: ("weight",),
}
"""Each with the words of which a true reason has one."""
