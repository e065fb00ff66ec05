"""Compile one module as the user compiled the model, or only through the first stages of that."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType
from typing import Any

import torch

from msprobe_core.record.experiments import Compiler, SavedCall, Stage
from msprobe_core.record.patching import patched
from msprobe_core.record.values.nested import argument_tensors

_BACKENDS = {"graph capture": "eager", "backward graph": "aot_eager"}
_RECOMPILATIONS = 1024  # past its limit, which is 8, dynamo runs a function eagerly and hides what compiling does


class TorchCompiler(Compiler):
    def __init__(self, decorate: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        self._decorate = decorate

    def compile(self, module: Any, last_stage: Stage = "code generator") -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return module._call_impl(*args, **kwargs)

        # Dynamo keeps what it compiles with the code object. With one of its own, nothing outlives the function.
        fresh = FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
        decorate = torch.compile(backend=_BACKENDS[last_stage]) if last_stage in _BACKENDS else self._decorate
        return torch._dynamo.config.patch(recompile_limit=_RECOMPILATIONS)(decorate(fresh))

    def save_call(self, args: Any, kwargs: Any) -> SavedCall:
        saved, has_gradients = _copy((args, kwargs)), torch.is_grad_enabled()
        devices = {tensor.device.type for tensor in argument_tensors(args, kwargs, torch.Tensor).values()}
        casts = {device: torch.get_autocast_dtype(device) for device in devices if torch.is_autocast_enabled(device)}

        @contextmanager
        def again() -> Iterator[tuple[Any, Any]]:
            with torch.set_grad_enabled(has_gradients), ExitStack() as modes:
                for device, dtype in casts.items():
                    modes.enter_context(torch.autocast(device, dtype))
                yield _copy(saved)

        return again


def _copy(arguments: Any) -> Any:
    def detached(_: Any, tensor: Any, memo: dict[int, Any]) -> Any:
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    with patched(torch.Tensor, "__deepcopy__", detached):  # PyTorch's own refuses tensors that are inside a graph
        return copy.deepcopy(arguments)


@contextmanager
def running_eagerly(model: Any) -> Iterator[list[tuple[Any, Compiler]]]:
    """For modules that were given to `torch.compile`, and those whose `compile` method was called."""
    found: list[tuple[Any, Compiler]] = []
    with ExitStack() as undo:
        for module in model.modules():
            if type(module).__name__ == "OptimizedModule":
                found.append((module._orig_mod, TorchCompiler(module.dynamo_ctx)))
                name, eager = "forward", module._orig_mod._call_impl
            elif module._compiled_call_impl is not None:
                context = inspect.getclosurevars(module._compiled_call_impl).nonlocals["self"]
                found.append((module, TorchCompiler(context)))
                name, eager = "_compiled_call_impl", None
            else:
                continue
            undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, eager)
        yield found
