"""MindSpore's autograd graph. Every use of the private API of its nodes is here."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mindspore as ms
import numpy as np

from msprobe_core.numerics.dtypes import canonical_dtype, is_float
from msprobe_core.record.backend import Autograd, Edge
from msprobe_mindspore.internals import NativeTensor, await_graph, executor

_NODE_METHODS = ("_unique_id", "_sequence_nr", "is_leaf", "next_functions", "register_hook", "register_prehook")
_EXECUTOR_METHODS = ("queue_backward_final_callback", "get_current_autodiff_engine_id")


def has_gradient_hooks() -> bool:
    """Whether this MindSpore's autograd nodes can be told apart and hooked."""
    node = getattr(ms.Parameter(ms.Tensor(np.zeros(1, np.float32)), name="probe"), "_grad_node", None)
    return all(hasattr(node, name) for name in _NODE_METHODS) and all(hasattr(executor, n) for n in _EXECUTOR_METHODS)


class MindSporeAutograd(Autograd):
    def __init__(self) -> None:
        self._newest = -1
        self._watched: dict[object, tuple[Any, Callable[[Any], None], Any]] = {}

    def mark(self) -> Any:
        # MindSpore does not tell its count of nodes, but the newest one that a recorded tensor led to is near enough.
        return (self._newest,) if executor.requires_grad() else None

    def edges(self, tensor: Any) -> Sequence[Edge]:
        await_graph(tensor)
        node = tensor._grad_node
        if node is None:
            return ()
        is_leaf = node.is_leaf()
        if not is_leaf:
            self._newest = max(self._newest, node._sequence_nr())
        if not is_float(canonical_dtype(str(tensor.dtype))):  # MindSpore gives nodes to masks and indices too
            return ()
        return (Edge(node._unique_id(), 0, None) if is_leaf else Edge(node._unique_id(), tensor._output_index, node),)

    def key(self, node: Any) -> Hashable:
        return node._unique_id()

    def is_older(self, node: Any, mark: Any) -> bool:
        return node.is_leaf() or node._sequence_nr() <= mark[0]

    def add(self, a: Any, b: Any) -> Any:
        with ms._no_grad():
            return NativeTensor.add(a, b)

    def hook_node(self, node: Any, hook: Callable[..., None]) -> None:
        if "bprop_builder" not in node.name():
            node.register_hook(hook)
            return
        # The node of compiled code gives its hooks only the gradients that were asked for, without their places.
        children = [child for child, _ in node.next_functions]
        tracked = [slot for slot, child in enumerate(children) if child is not None]
        computed = [slot for slot in tracked if not children[slot].is_leaf()]
        count = len(children)

        def placed(gradients: Sequence[Any], _: Any) -> None:
            slots = next((slots for slots in (range(count), tracked, computed) if len(slots) == len(gradients)), ())
            by_slot = dict(zip(slots, gradients))
            hook([by_slot.get(slot) for slot in range(count)])

        node.register_hook(placed)

    def watch_parameter(self, parameter: Any, callback: Callable[[Any], None]) -> Callable[[], None] | None:
        if not parameter._requires_grad:
            return None
        key = object()
        self._watched[key] = (parameter, callback, parameter.register_hook(callback))
        return lambda: self._watched.pop(key)[2].remove()

    @contextmanager
    def unhooked(self) -> Iterator[None]:
        """Take the hooks off the parameters for a while, since the compiler would build them into its graph."""
        watched, self._watched = self._watched, {}
        for _, _, handle in watched.values():
            handle.remove()
        try:
            yield
        finally:
            for key, (parameter, callback, _) in watched.items():
                self._watched[key] = (parameter, callback, parameter.register_hook(callback))

    def after_backward(self, callback: Callable[[], None]) -> None:
        if self.in_backward():
            executor.queue_backward_final_callback(callback)

    def in_backward(self) -> bool:
        return executor.get_current_autodiff_engine_id() != -1
