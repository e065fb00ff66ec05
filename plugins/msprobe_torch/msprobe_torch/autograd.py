"""PyTorch's autograd graph. Every use of its private API is here."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from msprobe_core.record.backend import Autograd, Edge

_AccumulateGrad = torch._C._functions.AccumulateGrad


class TorchAutograd(Autograd):
    def mark(self) -> Any:
        return (torch._C._autograd._get_sequence_nr(),) if torch.is_grad_enabled() else None

    def edges(self, tensor: Any) -> Sequence[Edge]:
        if not tensor.requires_grad:
            return ()
        node = tensor.grad_fn
        if node is None:
            return (Edge(id(tensor), 0, None),)
        own = Edge(node, tensor.output_nr, node)
        base = tensor._base
        # A write to a view reroutes its gradient through the base. A reshaped base has that gradient whole.
        if base is None or base.grad_fn is None or base.numel() != tensor.numel() or base.dtype != tensor.dtype:
            return (own,)
        if not (tensor.is_contiguous() and base.is_contiguous()):
            return (own,)
        return own, Edge(base.grad_fn, base.output_nr, base.grad_fn, tensor.shape)

    def key(self, node: Any) -> Hashable:
        return id(node.variable) if type(node) is _AccumulateGrad else node

    def is_older(self, node: Any, mark: Any) -> bool:
        return type(node) is _AccumulateGrad or node._sequence_nr() < mark[0]

    def add(self, a: Any, b: Any) -> Any:
        return a.detach() + b.detach()

    def watch_parameter(self, parameter: Any, callback: Callable[[Any], None]) -> Callable[[], None] | None:
        if not parameter.requires_grad or not parameter.is_leaf or torch.is_inference_mode_enabled():
            return None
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
        return torch._C._current_graph_task_id() != -1
