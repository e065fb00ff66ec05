"""Reach gradients before DDP or FSDP reduces them. The monitor's every use of PyTorch's private API is here."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msprobe_core.monitor.access import OnGradient
from msprobe_core.record.patching import patched

_FSDP_GROUP_MODULES = (
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
    "torch.distributed._composable.fsdp._fsdp_param_group",  # before PyTorch 2.6
)


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """`DTensor.to_local` would add a node to the graph."""
    return getattr(tensor, "_local_tensor", tensor)


def is_sharded(parameter: Any) -> bool:
    if is_distributed(parameter):
        return not all(placement.is_replicate() for placement in parameter.placements)
    return getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)


@contextmanager
def after_accumulation(parameter: Any, callback: Callable[[Any], None]) -> Iterator[None]:
    """Call back ahead of the parameter's other hooks: DeepSpeed's reduces the gradient and frees it."""
    with parameter.register_post_accumulate_grad_hook(callback) as handle:
        hooks = getattr(parameter, "_post_accumulate_grad_hooks", None) or {}
        for key in [key for key in hooks if key != handle.id]:
            hooks[key] = hooks.pop(key)  # the engine goes by the order of insertion, and ignores `move_to_end`
        yield


@contextmanager
def before_reduce_scatter(parameters: Sequence[Any], callback: OnGradient) -> Iterator[set[int]]:
    """FSDP2 accumulates into whole copies of the parameters, whose gradients it takes away in `post_backward`.

    Yields the ids of the parameters met there. FSDP2 runs their own accumulation hooks only after the reduction.
    """
    met: set[int] = set()
    modules = [sys.modules[name] for name in _FSDP_GROUP_MODULES if name in sys.modules]
    group_class = next((module.FSDPParamGroup for module in modules if hasattr(module, "FSDPParamGroup")), None)
    if not (parameters and hasattr(group_class, "post_backward")):
        yield met
        return
    wanted = set(map(id, parameters))

    def post_backward(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        for held in getattr(group, "fsdp_params", ()):
            parameter = getattr(held, "sharded_param", None)
            gradient = getattr(getattr(held, "_unsharded_param", None), "grad", None)
            if gradient is not None and id(parameter) in wanted:
                met.add(id(parameter))
                earlier = getattr(held, "unsharded_accumulated_grad", None)
                callback(parameter, gradient if earlier is None else earlier + gradient)
        return original(group, *args, **kwargs)

    with patched(group_class, "post_backward", post_backward):
        yield met
