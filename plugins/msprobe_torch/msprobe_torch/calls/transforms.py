"""Report the gradients that `torch.func` computes. Its backward passes have no records, since they take no hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch._functorch import eager_transforms

from msprobe_core.record.backend import Api, Observer
from msprobe_core.record.patching import patched
from msprobe_torch.calls.compiled_regions import is_tracing

_GRADIENTS = Api("Func", "gradients")


def transforms_reported_to(observer: Observer) -> AbstractContextManager[None]:
    """`grad`, `vjp`, `jacrev` and `hessian` all differentiate through one function."""

    def differentiate(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        gradients = original(*args, **kwargs)
        if not is_tracing():
            # They are the call's inputs too, so that a comparison takes them to come from all the code before.
            observer.call_api(_GRADIENTS, lambda *given: given, tuple(gradients), {})
        return gradients

    return patched(eager_transforms, "_autograd_grad", differentiate)
