"""How msprobe reads tinynet's tensors, observes its calls and follows its gradients."""

from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import tinynet

from msprobe_core.record.backend import Api, Autograd, Edge, HookManager, Tensors
from msprobe_core.record.debugger import Debugger
from msprobe_core.record.patching import patched


class TinyTensors(Tensors):
    type = tinynet.Tensor

    def describe(self, tensor):
        return {"type": "tinynet.Tensor", "dtype": tensor.array.dtype.name, "shape": tensor.array.shape}

    def to_numpy(self, tensor):
        return tensor.array


class TinyAutograd(Autograd):
    def mark(self):
        return next(tinynet.ticks)

    def edges(self, tensor):
        node = tensor.node
        return [] if node is None else [Edge(key=node, slot=0, node=node if node.derivative else None)]

    def key(self, node):
        return node

    def is_older(self, node, mark):
        return node.tick < mark

    def add(self, a, b):
        return tinynet.Tensor(a.array + b.array)

    def watch_parameter(self, parameter, callback):
        def hook(gradients):
            callback(gradients[0])

        parameter.node.register_prehook(hook)
        return partial(parameter.node.prehooks.remove, hook)


class TinyHooks(HookManager):
    framework = "tinynet"
    tensors = TinyTensors()
    autograd = TinyAutograd()

    @contextmanager
    def observe(self, observer, apis):
        def call_module(original, module, /, *args, **kwargs):
            return observer.call_module(module, partial(original, module), args, kwargs)

        def call_op(original, op, /, *inputs):
            return observer.call_api(Api("Tensor", op), partial(original, op), inputs, {})

        with ExitStack() as undo:
            undo.enter_context(patched(tinynet.Module, "__call__", call_module))
            if apis:
                undo.enter_context(patched(tinynet, "apply", call_op))
            yield

    def is_module(self, value):
        return isinstance(value, tinynet.Module)

    def children(self, module):
        return [(name, value) for name, value in vars(module).items() if self.is_module(value)]

    def parameters(self, module):
        return {name: value for name, value in vars(module).items() if isinstance(value, tinynet.Parameter)}

    def library_paths(self):
        return str(Path(tinynet.__file__).parent), str(Path(__file__).parent)

    def environment(self):
        return {"version": "1.0", "device": "cpu"}


class PrecisionDebugger(Debugger):
    framework = "tinynet"
