"""PyTorch's autograd graph. Every use of its private API is here."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from msprobe_core.record.backend import Autograd, Edge
from msprobe_torch.unwrapping import is_transformed, unobserved, without_dispatch_modes

_AccumulateGrad = torch._C._functions.AccumulateGrad
_next_number = torch._C._autograd._get_sequence_nr
_graph_task = torch._C._current_graph_task_id
_edge = partial(tuple.__new__, Edge)  # a named tuple's own constructor is written in Python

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
            return gradient.reshape(shape)

    def watch_parameter(self, parameter: Any, callback: Callable[[Any], None]) -> Callable[[], None] | None:
        if torch.nn.parameter.is_lazy(parameter) or not parameter.requires_grad or not parameter.is_leaf:
            return None
        if torch.is_inference_mode_enabled() or is_transformed() or parameter.is_inference():
            return None
        with without_dispatch_modes():
            node = torch.autograd.graph.get_gradient_edge(parameter).node

        def accumulated(_: Any, gradients: Sequence[Any]) -> None:
            # Megatron's own hook, which ran before this one, has moved the gradient into `main_grad`.
            gradient = getattr(parameter, "main_grad", None)
            gradient = gradients[0] if gradient is None else gradient
            if gradient is not None:
                callback(gradient)

        handle = node.register_hook(accumulated)
        return lambda _alive=node: handle.remove()  # type: ignore[misc]

    def after_backward(self, callback: Callable[[], None]) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    def in_backward(self) -> bool:
        return _graph_task() != -1


def _is_reshaped(view: Any, base: Any) -> bool:
    if type(view) is not torch.Tensor or view.layout is not torch.strided or view.is_nested or base.is_nested:
        return False
    if not (view.is_contiguous() and base.numel() == view.numel() and base.is_contiguous()):
        return False
    return base.dtype is view.dtype and not (view.is_conj() or view.is_neg())
