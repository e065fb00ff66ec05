"""The vocabularies of PyTorch and MindSpore. They stand in the core so that it compares their dumps on its own."""

from collections.abc import Callable
from typing import Any

from msprobe_core.registry import ApiRegistry

Settings = dict[str, Any]


def _aliases(**spellings: str) -> dict[str, str]:
    return {spelling: name for name, others in spellings.items() for spelling in others.split()}


_COMMON_OPS = _aliases(
    add="radd iadd",
    sub="isub subtract",
    mul="rmul imul multiply",
    div="truediv itruediv idiv divide truedivide",
    pow="ipow",
    neg="negative",
    matmul="mm bmm",
    cat="concat concatenate",
    reshape="view viewas reshapeas flatten unflatten",
    transpose="permute swapaxes swapdims movedim t mt",
    expand="expandas broadcastto",
    split="chunk splitwithsizes tensorsplit",
    to="float half bfloat16 double type typeas",
    silu="swish",
    layernorm="nativelayernorm",
    batchnorm="batchnorm1d batchnorm2d batchnorm3d syncbatchnorm",
    maskedfill="maskedfillscalar",
    crossentropy="crossentropyloss",
)
_COMMON_ARGUMENTS = _aliases(
    eps="epsilon variance_epsilon layer_norm_eps layer_norm_epsilon norm_eps rms_norm_eps",
    dim="axis",
    keepdim="keepdims keep_dims",
)


def _renamed(**old_names: str) -> Callable[[Settings], Settings]:
    new_names = {old: new for new, old in old_names.items()}
    return lambda settings: {new_names.get(name, name): value for name, value in settings.items()}


_ARITHMETIC = dict.fromkeys(("add", "sub", "mul", "div"), _renamed(other="input.1"))
_ADAM = dict.fromkeys(("adam", "adamw"), lambda settings: {"bias_correction": True, **settings})

PYTORCH = ApiRegistry(
    frameworks=("pytorch", "mindtorch"),
    ops=_COMMON_OPS,
    arguments=_COMMON_ARGUMENTS,
    # mindstudio-probe's dumps do not name positional arguments. These are the ones that ports get wrong.
    conventions={
        "layernorm": _renamed(eps="input.4"),
        "groupnorm": _renamed(eps="input.4"),
        "rmsnorm": _renamed(eps="input.3"),
        "batchnorm": _renamed(training="input.5", momentum="input.6", eps="input.7"),
        "leakyrelu": _renamed(negative_slope="input.1"),
        "softmax": _renamed(dim="input.1"),
        "dropout": _renamed(p="input.1", training="input.2"),
        **_ARITHMETIC,
        **_ADAM,
    },
)


def _gelu(settings: Settings) -> Settings:
    approximate = settings.get("approximate")
    return {**settings, "approximate": "tanh" if approximate else "none"} if isinstance(approximate, bool) else settings


def _dropout(settings: Settings) -> Settings:
    if settings.get("p") is None and isinstance(settings.get("keep_prob"), float):
        return {**settings, "p": 1 - settings["keep_prob"]}
    return settings


def _windowed(settings: Settings) -> Settings:
    """`pad_mode` decides the padding, unless it is `pad`."""
    mode = str(settings.get("pad_mode", "pad")).lower()
    return settings if mode == "pad" else {**settings, "padding": 0 if mode == "valid" else mode}


MINDSPORE = ApiRegistry(
    frameworks=("mindspore",),
    ops={
        **_COMMON_OPS,
        **_aliases(
            linear="dense",
            add="addext",
            sub="subext",
            div="realdiv",
            mul="muls",
            matmul="batchmatmul matmulext",
            to="cast astype",
            transpose="transposeext transposeview transposeextview",
            unsqueeze="expanddims",
            mean="reducemean meanext",
            sum="reducesum sumext",
            layernorm="layernormext",
            gelu="geluext",
            sequential="sequentialcell",
            detach="stopgradient",
            adamw="adamweightdecay",
        ),
    },
    arguments={
        **_COMMON_ARGUMENTS,
        **_aliases(
            weight="gamma embedding_table w",
            bias="beta",
            running_mean="moving_mean",
            running_var="moving_variance",
            input="x input_x logits",
            groups="group",
            lr="learning_rate",
            nesterov="use_nesterov",
            training="is_training",
            stride="strides",
        ),
    },
    conventions={
        **_ARITHMETIC,
        **_ADAM,
        "adamweightdecay": lambda settings: {**settings, "bias_correction": False},
        "gelu": _gelu,
        "dropout": _dropout,
        "leakyrelu": _renamed(negative_slope="alpha"),
        **dict.fromkeys(("conv1d", "conv2d", "conv3d", "maxpool1d", "maxpool2d", "avgpool1d", "avgpool2d"), _windowed),
    },
)
