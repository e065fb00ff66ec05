"""The functions that users ask to have recorded as APIs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.record.backend import Api, Observer
from msprobe_core.record.calls.arguments import signature_of
from msprobe_core.record.patching import patched


class CustomApis:
    """A function is replaced as soon as it is registered, so that a later `from module import f` is recorded too."""

    def __init__(self, observer: Callable[[], Observer | None]) -> None:
        """`observer` gives whoever records API calls at the moment."""
        self._observer = observer
        self._patches: dict[tuple[int, str], ExitStack] = {}

    def register(self, owner: Any, name: str, prefix: str | None) -> None:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        if not isinstance(name, str) or not callable(getattr(owner, name, None)):
            hint = did_you_mean(str(name), dir(owner)) or " Give a module and the name of one of its functions."
            raise MsprobeError(f"register_custom_api: {owner_name} has no function {name!r}.{hint}")
        if not isinstance(prefix, str | None):
            raise MsprobeError(f"register_custom_api: api_prefix must be text, not {prefix!r}.")
        self.restore(owner, name)
        api = Api(prefix or owner_name, name, *signature_of(getattr(owner, name)))

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            observer = self._observer()
            return original(*args, **kwargs) if observer is None else observer.call_api(api, original, args, kwargs)

        patch = self._patches[id(owner), name] = ExitStack()
        patch.enter_context(patched(owner, name, call))

    def restore(self, owner: Any, name: str) -> None:
        if (patch := self._patches.pop((id(owner), name), None)) is not None:
            patch.close()
