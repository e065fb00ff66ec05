"""PyTorch's autograd graph. Every use of its private API is here."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch

from msprobe_core.record.backend import Autograd, Edge
from msprobe_torch.values.unwrapping import is_transformed, unobserved, without_dispatch_modes

_AccumulateGrad = torch._C._functions.AccumulateGrad
_Cast = getattr(torch._C._functions, "ToCopyBackward0", None)
_next_number = torch._C._autograd._get_sequence_nr
_graph_task = torch._C._current_graph_task_id
_edge = partial(tuple.__new__, Edge)  # a named tuple's own constructor is written in Python
_MOST_DOUBTFUL_NODES = 2000  # bounds the walk through a module that uses a tensor with a long history

ENGINE_ENTRY = "_engine_run_backward"
"""The function in `torch.autograd` through which `backward` and `grad` run."""
FUNCTION_BASE = getattr(torch.autograd.function, "_SingleLevelFunction", torch.autograd.Function)
"""Its `apply` is reached even from a `Function.apply` that was bound before recording began."""


class TorchAutograd(Autograd):
    def mark(self) -> Any:
        return (_next_number(),) if torch.is_grad_enabled() and not is_transformed() else None

    def edges(self, tensor: Any) -> Sequence[Edge]:
        if not tensor.requires_grad:
            return ()
        try:
            node = tensor.grad_fn
        except RuntimeError:  # a view whose base was written to in a way that autograd cannot follow
            return ()
        if node is None:
            return (_edge((id(tensor), 0, None, None)),)
        own = _edge((node, tensor.output_nr, node, None))
        base = tensor._base
        # A write to a view reroutes its gradient through the base. A reshaped base has that gradient whole.
        if base is None or (base_node := base.grad_fn) is None or not _is_reshaped(tensor, base):
            return (own,)
        return own, _edge((base_node, base.output_nr, base_node, tensor.shape))

    def key(self, node: Any) -> Hashable:
        return id(node.variable) if type(node) is _AccumulateGrad else node

    def is_older(self, node: Any, mark: Any) -> bool:
        return type(node) is _AccumulateGrad or node._sequence_nr() < mark[0]

    def add(self, a: Any, b: Any) -> Any:
        with unobserved():
            return a + b

    def reshape(self, gradient: Any, shape: Any) -> Any:
        with unobserved():
            return gradient.to(shape) if isinstance(shape, torch.dtype) else gradient.reshape(shape)

    def reused_cast(self, node: Any) -> Edge | None:
        """Autocast casts a weight once, however many ops use it."""
        if type(node) is not _Cast:
            return None
        leaf = getattr(node.next_functions[0][0], "variable", None)
        if leaf is None or not (
            torch.amp.is_autocast_available(kind := leaf.device.type) and torch.is_autocast_enabled(kind)
        ):
            return None
        return Edge(id(leaf), 0, None, leaf.dtype)

    def watch_parameter(self, parameter: Any, callback: Callable[[Any], None]) -> Callable[[], None] | None:
        if not _is_trained(parameter) or not parameter.numel():
            return self.watch_idle_parameter(parameter, callback)
        with without_dispatch_modes(), nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
            node = parameter.view_as(parameter).grad_fn.next_functions[0][0]
        # Ahead of the node's own hooks, where Megatron and DeepSpeed begin to reduce the gradient.
        handle = node.register_prehook(lambda gradients: _report(callback, parameter, gradients[0]))
        return lambda _alive=node: handle.remove()  # type: ignore[misc]

    def watch_idle_parameter(self, parameter: Any, callback: Callable[[Any], None]) -> Callable[[], None] | None:
        """A node would keep the shape that the parameter has now, and refuse the gradient of the gathered one."""
        if not _is_trained(parameter):
            return None
        remove: Callable[[], None] = parameter.register_hook(partial(_report, callback, parameter)).remove
        return remove

    def held_gradient(self, parameter: Any, gradient: Any) -> Any | None:
        """A `main_grad` is reported as a sum already, and a wrapper may keep a shard or another dtype in `grad`."""
        held = parameter.grad
        if held is None or hasattr(parameter, "main_grad"):
            return None
        ours, theirs = ((type(item), item.shape, item.dtype, item.layout, item.device) for item in (held, gradient))
        return held if ours == theirs else None

    def older_than_module(self, mark: Any, inputs: Iterable[Hashable]) -> Callable[[Any, Any], bool]:
        """Each thread numbers its own nodes. An older one of this thread leads to an input only if it is newer than
        that input. So a lower number belongs to another thread, or to a node through which the walk finds nothing."""
        first = min([mark[0], *[key._sequence_nr() for key in inputs if type(key) is not int]])  # type: ignore[attr-defined]
        budget = _MOST_DOUBTFUL_NODES

        def is_older(node: Any, mark: Any) -> bool:
            nonlocal budget
            if type(node) is _AccumulateGrad:
                return True
            number = node._sequence_nr()
            if number >= first:
                return number < mark[0]
            budget -= 1
            return budget < 0

        return is_older

    def after_backward(self, callback: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def backward_pass(self) -> Hashable:
        return _graph_task()

    def in_backward(self) -> bool:
        return _graph_task() != -1


def with_main_grad(parameter: Any, gradient: Any) -> Any:
    """What Megatron's `main_grad` will hold once its hook has added `gradient`; else `gradient` itself."""
    total = getattr(parameter, "main_grad", None)
    if total is None:
        return gradient
    added = getattr(parameter, "grad_added_to_main_grad", False) and not getattr(parameter, "zero_out_wgrad", False)
    if added or gradient is None or gradient is total:
        return total
    with torch._C.DisableTorchFunction(), unobserved():
        return total + gradient


def _report(callback: Callable[[Any], None], parameter: Any, gradient: Any) -> None:
    if hasattr(parameter, "main_grad"):
        with suppress(RuntimeError):  # one of another shape is a shard, which cannot be added to here
            gradient = with_main_grad(parameter, gradient)
    if gradient is not None:
        callback(gradient)


def _is_trained(parameter: Any) -> bool:
    if torch.nn.parameter.is_lazy(parameter) or not parameter.requires_grad or not parameter.is_leaf:
        return False
    return not (torch.is_inference_mode_enabled() or is_transformed() or parameter.is_inference())


def _is_reshaped(view: Any, base: Any) -> bool:
    if type(view) is not torch.Tensor or view.layout is not torch.strided or view.is_nested or base.is_nested:
        return False
    if not (view.is_contiguous() and base.numel() == view.numel() and base.is_contiguous()):
        return False
    return base.dtype is view.dtype and not (view.is_conj() or view.is_neg())
