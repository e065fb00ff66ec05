"""`slice` and `request_id`: record only part of each activation, and all of each weight."""

import re
import traceback
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from msprobe_core.dump.entries import Entry
from msprobe_core.errors import MsprobeError
from msprobe_core.record.backend import Api

_STATE = ("parameters", "buffers")
_WEIGHT_ARGUMENTS = ("weight", "bias", "running_mean", "running_var")
_VLLM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")  # vLLM makes each request's id unique with it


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
        self._has_found_request = False
        self._other_request: str | None = None
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """By id: buffers, and what ops have made from weights alone, such as a transpose or a cast."""
        self._inputs: dict[str, dict[str, bool]] = {}
        """By forward record of this step and by path: whether the tensor is a weight."""

    def schedule(self, tokens: Any) -> bool:
        """Take the number of tokens of each request. False if ours is not among them."""
        self._slices = self._configured
        if tokens is None or self._request_id is None:
            return True
        if not isinstance(tokens, Mapping) or not all(hasattr(count, "__index__") for count in tokens.values()):
            raise MsprobeError(f"scheduled_tokens must give a number of tokens for each request, not {tokens!r:.80}.")
        order = _batch_order(tokens)
        ids, counts = list(map(str, order)), [int(tokens[request]) for request in order]
        if self._request_id not in ids:
            ids = [_VLLM_SUFFIX.sub("", request) for request in ids]
        if self._request_id not in ids:
            self._other_request = self._other_request or next(iter(ids), None)
            return False
        self._has_found_request = True
        index = ids.index(self._request_id)
        self._slices = [*self._configured, Slice(0, sum(counts[:index]), sum(counts[: index + 1]), sum(counts))]
        return True

    def complaints(self) -> list[str]:
        if self._has_found_request or self._other_request is None:
            return []
        return [f"`request_id` {self._request_id!r} was in no batch. The first had the id {self._other_request!r}."]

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


def _batch_order(tokens: Mapping[Any, Any]) -> list[Any]:
    """vLLM's runner passes the scheduler's dict, and lays the tokens out in the order of its own `input_batch`."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_varnames[:1] == ("self",):
            batch = getattr(frame.f_locals.get("self"), "__dict__", {}).get("input_batch")
            requests = getattr(batch, "req_ids", None)
            if isinstance(requests, list) and set(requests) == tokens.keys():
                return requests
    return list(tokens)


def _is_named_weight(api: Api | None, path: str) -> bool:
    side, _, key = path.partition(".")
    names = dict(enumerate(api.arg_names)) if api and side == "input" and key.isdecimal() else {}
    return (names.get(int(key)) if names else key) in _WEIGHT_ARGUMENTS
