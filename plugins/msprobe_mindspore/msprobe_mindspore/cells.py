"""What a Cell holds: its parameters, its other state and its settings."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import mindspore as ms
from mindspore import nn, ops

from msprobe_mindspore.optimizers import OPTIMIZERS

_WRAPPER_MODULES = (
    "mindspore.nn.wrap.cell_wrapper", "mindspore.nn.wrap.loss_scale", "mindspore.train.amp", "mindspore.boost",
    "mindspore.common.recompute",
)  # fmt: skip
_WEIGHTS = frozenset(("weight", "bias", "gamma", "beta", "embedding_table"))
# What MindSpore's own layers note for themselves, or use only to make their first weights.
_INTERNAL_ATTRIBUTES = frozenset(
    """activation_flag ascend_910b_target average bias_init beta_init gamma_init is_expand k_is_v moving_mean_init
    moving_var_init parallel_mode q_is_k reduce shp_flat use_pad weight_init""".split()
)


def is_builtin(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("mindspore.")


def children(cell: Any) -> Iterator[tuple[str, Any]]:
    return ((name, child) for name, child in cell.name_cells().items() if not isinstance(child, OPTIMIZERS))


def is_wrapper(cell: Any) -> bool:
    """Whether MindSpore itself put the Cell around a model, to train it or to recompute it."""
    return type(cell).construct.__module__.startswith(_WRAPPER_MODULES)


def unwrap(cell: Any) -> Any:
    """The network inside the Cells with which MindSpore adds a loss and an optimizer to it."""
    while is_wrapper(cell) and (inner := cell._cells.get("network", cell._cells.get("_backbone"))) is not None:
        cell = inner
    return cell


def own_parameters(cell: Any) -> dict[str, Any]:
    """A compiled Cell has those of the Cells inside it too, since these are never called from Python."""
    own = _direct_parameters(cell)
    if cell._cells and _is_compiled(cell):
        for path, inner in cell.cells_and_names():
            if path and not isinstance(inner, OPTIMIZERS):
                own.update((f"{path}.{name}", value) for name, value in _direct_parameters(inner).items())
    return own


def _direct_parameters(cell: Any) -> dict[str, Any]:
    # A ParameterTuple, such as a training wrapper's `weights`, adds other Cells' parameters under their dotted names.
    return {name: value for name, value in cell._params.items() if value is not None and "." not in name}


def _is_compiled(cell: Any) -> bool:
    compiled = hasattr(cell.construct, "__wrapped_by_jit__") or ms.get_context("mode") == ms.GRAPH_MODE
    return compiled and os.environ.get("MS_JIT") != "0"


def is_weight(name: str, parameter: Any) -> bool:
    """MindSpore keeps running statistics and masks as frozen parameters; a frozen weight is still a weight."""
    return parameter.requires_grad or name.rpartition(".")[2] in _WEIGHTS


def other_state(cell: Any) -> dict[str, Any]:
    """The registered buffers, and the tensors that a user's Cell keeps as plain attributes."""
    attributes = {} if is_builtin(type(cell).construct) else vars(cell)
    return {name: value for name, value in (*cell._buffers.items(), *attributes.items()) if type(value) is ms.Tensor}


def cell_settings(cell: Any) -> dict[str, Any]:
    attributes = vars(cell)
    builtin = is_builtin(type(cell).construct)
    hidden = _hidden_attributes(builtin)
    settings = {name: value for name, value in attributes.items() if name not in hidden}
    if builtin and len(cell._primitives) == 1 and not cell._params and not _has_public_values(settings):
        # A layer such as Softmax only wraps one primitive, which alone knows the axis.
        (primitive,) = cell._primitives.values()
        settings.update(primitive_settings(primitive))
    return settings


def _has_public_values(settings: dict[str, Any]) -> bool:
    return any(
        name[0] != "_" and name != "training" and not isinstance(value, ops.Primitive)
        for name, value in settings.items()
    )


def primitive_settings(primitive: Any) -> dict[str, Any]:
    """The arguments that the primitive was made with."""
    return {name: value for name, value in vars(primitive).get("init_attrs", {}).items() if name != "name"}


@cache
def _hidden_attributes(builtin: bool) -> frozenset[str]:
    every_cell = {*vars(nn.Cell()), "enable_tuple_broaden", "sequence_modified"} - {"training"}
    return frozenset(every_cell | _INTERNAL_ATTRIBUTES if builtin else every_cell)
