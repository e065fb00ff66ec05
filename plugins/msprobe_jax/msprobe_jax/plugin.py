"""The entry point. It imports JAX only for a model or a program that uses it."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from msprobe_core.experiment.runner import Runner
from msprobe_core.hookspecs import Backend, hookimpl
from msprobe_core.ops.aliases import PYTORCH
from msprobe_core.ops.traits import Trait
from msprobe_core.registry import ApiRegistry

_NAMES = (
    "matmul:dotgeneral pow:integerpow,power expand:broadcastindim to:convertelementtype,astype,asarray where:selectn"
    " getitem:slice,dynamicslice sigmoid:logistic sum:reducesum detach:stopgradient unsqueeze:expanddims"
    " gather:takealongaxis indexselect:take transpose:moveaxis maxpool2d:maxpool avgpool2d:avgpool"
)
_LOSSES = "softmaxcrossentropy softmaxcrossentropywithintegerlabels sigmoidbinarycrossentropy dotproductattention"
_REMARKS: dict[tuple[str, str, Any], str] = {
    **{(norm, "eps", 1e-6): "1e-06 is Flax's default" for norm in ("layernorm", "groupnorm", "rmsnorm")},
    ("gelu", "approximate", "tanh"): "tanh is the default of Flax and JAX, and approximate=False turns it off",
    ("batchnorm", "momentum", 0.01): "0.01 is Flax's default momentum=0.99, which counts the share that is kept",
    ("conv2d", "padding", "same"): "'SAME' is Flax's default, and with a stride it may pad the end more",
    ("linear", "weight", "transposed"): "Flax's kernel has the inputs first, so it takes PyTorch's weight.T",
    ("adamw", "weight_decay", 1e-4): "0.0001 is optax's default",
}


def runner(model: Any) -> Runner | None:
    bases = {base.__module__ for base in type(model).__mro__}
    if bases.isdisjoint(("flax.linen.module", "flax.nnx.module")):
        return None
    from msprobe_jax.runner import LinenRunner, NnxRunner

    return LinenRunner(model) if "flax.linen.module" in bases else NnxRunner(model)


def watch(steps: Any) -> AbstractContextManager[Any]:
    from msprobe_jax.watch import StepWatcher

    return StepWatcher(steps).installed()


@hookimpl
def msprobe_hook_managers() -> list[Backend]:
    libraries = "flax", "flax.nnx", "optax"
    return [Backend("jax", "jax", watch=watch, runner=runner, libraries=libraries, removes_dropout=True)]


@hookimpl
def msprobe_api_registries() -> list[ApiRegistry]:
    """Layers and optimizers are recorded in PyTorch's terms, so its vocabulary holds too."""
    rows = (row.split(":") for row in _NAMES.split())
    own = ApiRegistry(
        ("jax",),
        ops={spelling: name for name, spellings in rows for spelling in spellings.split(",")},
        arguments={"kernel": "weight", "embedding": "weight"},
        traits=dict.fromkeys(_LOSSES.split(), Trait.EXPONENTIAL | Trait.APPROXIMATED),
        remarks=_REMARKS,
    )
    return [replace(PYTORCH, frameworks=("jax",)), own]
