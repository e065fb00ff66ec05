"""PyTorch's names for ONNX's operators and attributes."""

from typing import Any

from msprobe_core.ops.traits import Trait
from msprobe_core.registry import ApiRegistry

FRAMEWORK = "onnxruntime"
# An exporter moves values in other steps than the original does. With their own names, these pair only between files.
_MOVES = ("reshape", "flatten", "slice", "gather", "expand", "squeeze", "unsqueeze")


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split(":") for pair in text.split())


def _windowed(settings: dict[str, Any]) -> dict[str, Any]:
    """`pads` has the beginnings of all axes, and then their ends."""
    pads = settings.get("padding", [])
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return {**settings, "padding": begins} if begins and begins == ends else settings


REGISTRY = ApiRegistry(
    frameworks=(FRAMEWORK,),
    ops={kind: f"onnx{kind}" for kind in _MOVES}
    | _pairs(
        "gemm:addmm fusedmatmul:matmul concat:cat cast:to castlike:to quantizelinear:to"
        " layernormalization:layernorm simplifiedlayernormalization:rmsnorm rmsnormalization:rmsnorm"
        " batchnormalization:batchnorm batchnorm1d:batchnorm batchnorm2d:batchnorm batchnorm3d:batchnorm"
        " instancenormalization:instancenorm groupnormalization:groupnorm fastgelu:gelu swish:silu clip:clamp"
        " reducemean:mean reducesum:sum reducemax:amax reducemin:amin max:maximum min:minimum equal:eq"
        " averagepool1d:avgpool1d averagepool2d:avgpool2d globalaveragepool:adaptiveavgpool2d"
    ),
    arguments=_pairs("epsilon:eps axis:dim strides:stride pads:padding dilations:dilation group:groups"),
    traits={f"onnx{kind}": Trait.REARRANGING for kind in _MOVES},
    conventions={
        **dict.fromkeys("conv1d conv2d conv3d maxpool1d maxpool2d avgpool1d avgpool2d".split(), _windowed),
        "batchnorm": lambda settings: {
            "eps": settings.get("eps", 1e-5),
            "training": bool(settings.get("training_mode")),
        },
        "leakyrelu": lambda settings: {"negative_slope": settings.get("alpha", 0.01)},
        "gelu": lambda settings: {"approximate": "none", **settings},
        "fastgelu": lambda settings: {"approximate": "tanh"},
    },
)
