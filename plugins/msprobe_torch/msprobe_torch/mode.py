"""See PyTorch's API calls through a TorchFunctionMode, which needs no list of ops and replaces no function."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from msprobe_core.record.backend import Api, Observer
from msprobe_torch.apis import identify


class ApiMode(TorchFunctionMode):
    def __init__(self, observer: Observer, known: dict[Any, Api | None]) -> None:
        super().__init__()
        self._observer = observer
        self._known = known

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        try:
            api = self._known[func]
        except KeyError:
            api = self._known[func] = identify(func)
        if api is None:
            return func(*args, **(kwargs or {}))
        return self._observer.call_api(api, func, args, kwargs or {})
