"""`slice` and `request_id`: record only part of each activation, and all of each weight."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from msprobe_core.dump.entries import Entry
from msprobe_core.errors import MsprobeError
from msprobe_core.record.backend import Api

_STATE = ("parameters", "buffers")
_WEIGHT_ARGUMENTS = ("weight", "bias", "running_mean", "running_var")


class Slice(msgspec.Struct):
    dim: int = 0
    begin: int = 0
    end: int | None = None
    size: int | None = None
    """If given, only an axis of this length is cut."""


class Slicer:
    def __init__(self, slices: Sequence[Slice], request_id: str | None) -> None:
        self.is_needed = bool(slices) or request_id is not None
        self._configured = self._slices = list(slices)
        self._request_id = request_id
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By id: buffers, and what ops have made from weights alone, such as a transpose or a cast."""
        self._inputs: dict[str, dict[str, bool]] = {}
        """By forward record of this step and by path: whether the tensor is a weight."""

    def schedule(self, tokens: Any) -> bool:
        """Take the number of tokens of each request, in the order of the batch. False if ours is not among them."""
        self._slices = self._configured
        if tokens is None or self._request_id is None:
            return True
        if not isinstance(tokens, Mapping) or not all(hasattr(count, "__index__") for count in tokens.values()):
            raise MsprobeError(f"scheduled_tokens must give a number of tokens for each request, not {tokens!r:.80}.")
        ids, counts = list(map(str, tokens)), list(map(int, tokens.values()))
        if self._request_id not in ids:
            return False
        index = ids.index(self._request_id)
        self._slices = [*self._configured, Slice(0, sum(counts[:index]), sum(counts[: index + 1]), sum(counts))]
        return True

    def begin_step(self) -> None:
        self._inputs.clear()

    def cut(self, name: str, body: Entry, api: Api | None, tensor: Any, path: str) -> Any:
        """The part to record of the tensor at `path` of a record."""
        is_weight = self._is_weight(name, body, api, tensor, path)
        if "forward" not in body:
            self._inputs.setdefault(name, {})[path] = is_weight
            if is_weight:
                self._weights[id(tensor)] = tensor
        if is_weight or hasattr(tensor, "placements"):  # slicing a distributed tensor would communicate
            return tensor
        shape, index = tensor.shape, [slice(None)] * len(tensor.shape)
        for entry in self._slices:
            if -len(shape) <= entry.dim < len(shape) and entry.size in (None, shape[entry.dim]):
                index[entry.dim] = slice(entry.begin, entry.end)
        if all(part == slice(None) for part in index):
            return tensor
        return (tensor.detach() if hasattr(tensor, "detach") else tensor)[tuple(index)]

    def _is_weight(self, name: str, body: Entry, api: Api | None, tensor: Any, path: str) -> bool:
        if path.startswith(_STATE) or ".parameters_grad" in name or name.startswith("Optimizer.") or body.get("region"):
            return True
        side, _, index = path.partition(".")
        if "forward" in body:  # a gradient is cut if its tensor was
            slot = body["gradient_of"][side][int(index)] or ""
            return self._inputs.get(body["forward"], {}).get(slot, _is_named_weight(api, slot))
        if side == "output" and api is not None and (given := self._inputs.get(name)):
            return all(given.values())
        owners = tensor, getattr(tensor, "_base", None)
        is_parameter = any(kind.__name__ == "Parameter" for owner in owners for kind in type(owner).__mro__)
        return is_parameter or id(tensor) in self._weights or _is_named_weight(api, path)


def _is_named_weight(api: Api | None, path: str) -> bool:
    side, _, key = path.partition(".")
    names = dict(enumerate(api.arg_names)) if api and side == "input" and key.isdecimal() else {}
    return (names.get(int(key)) if names else key) in _WEIGHT_ARGUMENTS
