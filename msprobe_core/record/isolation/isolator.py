"""At each module boundary, measure the value that arrives and put the golden one in its place.

Inputs and outputs are replaced, and so are their gradients. Between two boundaries lies only one module's own code,
so each measured error is that module's alone.
"""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from msprobe_core.dump.isolation import Boundary, Isolation, Kind
from msprobe_core.errors import MsprobeError
from msprobe_core.numerics.dtypes import Array, is_float
from msprobe_core.numerics.loss_scale import guess_loss_scale, stated_loss_scale
from msprobe_core.numerics.masks import FILL
from msprobe_core.numerics.summary import summarise
from msprobe_core.record.backend import Args, HookManager, Kwargs
from msprobe_core.record.calls.module_tree import ModulePath
from msprobe_core.record.experiments import Experiments
from msprobe_core.record.isolation.arrays import arranged, error_and_rms, pattern
from msprobe_core.record.isolation.calls import IsolatedCall
from msprobe_core.record.isolation.golden import GRADIENT, GoldenRun, Match
from msprobe_core.record.isolation.matching import IsolationPlan, weight_row
from msprobe_core.record.values import nested

Replace = Callable[[str, Array, Array], Array | None]
"""Takes a row, the run's values and the golden ones. Returns those to go on with; None leaves the tensor alone."""


def experiments_of(hooks: HookManager, task: str = "substitute values or write weights") -> Experiments:
    if hooks.experiments is None:
        raise MsprobeError(
            f"The {hooks.framework} backend cannot {task}. Record both runs with a plain `msprobe run`, and compare"
            " the dumps with `msprobe compare`."
        )
    return hooks.experiments


class _Swap(NamedTuple):
    original: Any
    substitute: Any
    summary: Any
    """Of the substitute before the call."""


class _CallStack(threading.local):
    def __init__(self) -> None:
        self.calls: list[IsolatedCall] = []


class Isolator:
    def __init__(
        self,
        hooks: HookManager,
        golden: GoldenRun,
        plan: IsolationPlan,
        hidden: Callable[..., Any],
        replace: Replace = lambda row, values, golden: golden,
        loss_scale: float | None = None,
    ) -> None:
        """`hidden(action, *args)` runs the isolator's own work out of a recorder's sight, and may return None.

        Without a `loss_scale`, the first gradient tells it.
        """
        self._hooks, self._experiments = hooks, experiments_of(hooks)
        self._golden, self._plan, self._hidden, self._replace = golden, plan, hidden, replace
        self._stack = _CallStack()
        self._earlier: dict[str, list[tuple[IsolatedCall, Any]]] = defaultdict(list)
        """By label: the calls so far, each with the summary of its first input."""
        self._measured: list[tuple[Boundary, IsolatedCall | None, Any]] = []
        """Each boundary with the call that made the value, and the weight that it is the gradient of."""
        self._users: dict[int, list[IsolatedCall]] = {}
        self._passes: Counter[int] = Counter()
        self._watches = ExitStack()
        self.stated_loss_scale: float | None = None
        """This run's, if its scaler has reported it."""
        self._loss_scale = loss_scale

    def call(self, place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Make a module call in isolation."""
        if self._stack.calls:
            return self._call(place, func, args, kwargs)
        isolated = partial(self._call, place, func, args, kwargs)
        return self._experiments.call_outermost(place.module(), isolated, args, kwargs)

    def _call(self, place: ModulePath, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        entered = self._hidden(self._enter, place, args, kwargs)
        if isinstance(entered, MsprobeError):
            raise entered
        if entered is None:
            return func(*args, **kwargs)
        call, given, swaps = entered
        self._stack.calls.append(call)
        try:
            output = func(*given[0], **given[1])
        finally:
            self._stack.calls.pop()
            self._hidden(self._give_back, given, swaps)
        left = self._hidden(self._leave, call, output, swaps)
        if isinstance(left, MsprobeError):
            raise left
        return output if left is None else left

    def stop_watching(self) -> None:
        self._watches.close()
        self._users = {key: users for key, users in self._users.items() if self._passes[key]}

    def isolation(self) -> Isolation:
        """All that was measured so far."""
        for boundary, maker, weight in self._measured:
            if maker is not None:
                boundary.maker = maker.owner().name
                boundary.isolated = maker.is_isolated and maker.owner().is_isolated
            paths = (user.place.path for user in self._users.get(weight, ()))
            boundary.sharers = [path for path in dict.fromkeys(paths) if maker and path != maker.place.path]
        return Isolation(boundaries=[boundary for boundary, *_ in self._measured], notes=self._plan.notes)

    def _enter(self, place: ModulePath, args: Args, kwargs: Kwargs) -> Any:
        kind = self._hooks.tensors.type
        tensors = nested.argument_tensors(args, kwargs, kind)
        arrays = self._arrays(tensors)
        try:
            call = self._open(place, arrays)
            if call is None:
                return None
            new = self._cross(call, "input", tensors, arrays)
        except MsprobeError as error:
            return error
        swaps = {id(new[path]): _Swap(tensors[path], new[path], self._summary(new[path])) for path in new}
        # In place, because a module may add to a list or a dictionary that its caller reads afterwards.
        return call, nested.map_arguments(args, kwargs, kind, new.get, in_place=True), swaps

    def _open(self, place: ModulePath, arrays: dict[str, Array]) -> IsolatedCall | None:
        earlier = self._earlier[place.label]
        first = next((summarise(values) for values in arrays.values()), None)
        if self._is_recomputing():  # it must be given what its first run was given
            same = [call for call, summary in earlier if summary == first] or [call for call, _ in earlier]
            return same[-1] if same else None
        parent = self._stack.calls[-1] if self._stack.calls else None
        parameters = dict(self._hooks.parameters(place.module()))
        call = IsolatedCall(f"{place.label}.forward.{len(earlier)}", place, parent, parameters)
        call.takes_floats = any(is_float(values.dtype.name) for values in arrays.values())
        earlier.append((call, first))
        self._plan.enter(call, arrays)
        return call

    def _give_back(self, given: tuple[Args, Kwargs], swaps: dict[int, _Swap]) -> None:
        """The caller's containers hold its own tensors again."""

        def original(path: str, tensor: Any) -> Any:
            return swaps[id(tensor)].original if id(tensor) in swaps else tensor

        nested.map_arguments(*given, self._hooks.tensors.type, original, in_place=True)

    def _leave(self, call: IsolatedCall, output: Any, swaps: dict[int, _Swap]) -> Any:
        tensors = nested.output_tensors(output, self._hooks.tensors.type)
        arrays = self._arrays(tensors)
        try:
            if not self._is_recomputing():
                call.weights[call.place.path] = sum(
                    math.prod(parameter.shape) for parameter in call.parameters.values()
                )
                if call.parent is not None:
                    call.parent.weights.update(call.weights)
                call.output_size = max((values.size for values in arrays.values()), default=0)
                self._plan.leave(call, arrays)
                call.is_paired = any(f"{call.name}.{path}" in self._plan.matches for path in arrays)
                self._watch_weights(call)
            new = self._cross(call, "output", tensors, arrays)
        except MsprobeError as error:
            return error
        self._keep_aliases(call, tensors, new, swaps)
        return nested.map_output(output, self._hooks.tensors.type, new.get)

    def _keep_aliases(
        self, call: IsolatedCall, outputs: dict[str, Any], new: dict[str, Any], swaps: dict[int, _Swap]
    ) -> None:
        """The caller sees what the module wrote to an input, and an input that is returned is the caller's own."""
        for original, substitute, summary in swaps.values():
            paths = [path for path, tensor in outputs.items() if tensor is substitute]
            if self._summary(substitute) != summary:
                self._experiments.overwrite(original, new.get(paths[0], substitute) if paths else substitute)
            else:  # unless the golden module does change it
                matches = {path: self._plan.matches.get(f"{call.name}.{path}") for path in paths}
                paths = [path for path, match in matches.items() if match and self._golden.is_input(match.row)]
            new.update(dict.fromkeys(paths, original))

    def _cross(
        self, call: IsolatedCall, kind: Kind, tensors: dict[str, Any], arrays: dict[str, Array]
    ) -> dict[str, Any]:
        """Measure the tensors, and return their substitutes by path. A tensor that is passed twice stays one tensor."""
        rows: dict[int, list[str]] = defaultdict(list)
        for path in arrays:
            rows[id(tensors[path])].append(f"{call.name}.{path}")
        substitutes: dict[int, Any] = {}
        for path, values in arrays.items():
            row, tensor = f"{call.name}.{path}", tensors[path]
            match = self._plan.matches.get(row)
            if match is None or id(tensor) in substitutes or not self._fits(values, match):
                continue
            golden = arranged(self._golden.load(match.row), match.axes, values.shape)
            if not self._can_replace(call, kind, values, match):
                if not np.array_equal(pattern(values), pattern(golden)):
                    (call if kind == "input" else call.parent or call).is_isolated = False
                continue
            if not self._is_recomputing():
                self._measure(call, kind, row, match, values, golden)
            replacement = self._replace(row, values, golden)
            if replacement is not None:
                on_gradient = partial(self._hidden, self._cross_back, call, kind, rows[id(tensor)])
                substitutes[id(tensor)] = self._experiments.substitute(tensor, replacement, on_gradient)
        return {path: substitutes[id(tensor)] for path, tensor in tensors.items() if id(tensor) in substitutes}

    def _can_replace(self, call: IsolatedCall, kind: Kind, values: Array, match: Match) -> bool:
        """Masks and indices inside the model are left to the comparison: two ports may spell them differently."""
        leaf = self._golden.leaves[match.row]
        if not is_float(leaf.dtype):
            # A router's choices must go with its golden weights, and the model must be given the golden tokens.
            return kind == "output" or (call.parent is None and leaf.dtype != "bool")
        high, low = (value or 0.0 for value in leaf.statistics[:2])
        is_masked = leaf.tensor.masked is not None or high <= FILL
        return not (leaf.nonfinite or is_masked or max(high, -low) > float(ml_dtypes.finfo(values.dtype).max))

    def _cross_back(self, call: IsolatedCall, kind: Kind, rows: list[str], gradient: Any) -> Array | None:
        matched = [row + GRADIENT for row in rows if row + GRADIENT in self._plan.matches]
        values = self._hooks.tensors.to_numpy(gradient)
        if len(matched) != 1 or values is None:  # or the golden call has the gradient in several shares
            return None
        match = self._plan.matches[matched[0]]
        if not self._fits(values, match) or self._golden.leaves[match.row].nonfinite:
            return None
        golden = self._scaled(arranged(self._golden.load(match.row), match.axes, values.shape), values)
        self._measure(
            call, "input gradient" if kind == "input" else "output gradient", matched[0], match, values, golden
        )
        return self._replace(matched[0], values, golden)

    def _scaled(self, golden: Array, values: Array) -> Array:
        """With this run's loss scale, which shows in the first gradient if no scaler states it."""
        if self._loss_scale is None:
            ours, theirs = (float(np.linalg.norm(abs(array).astype(np.float64))) for array in (values, golden))
            stated = stated_loss_scale(self.stated_loss_scale, self._golden.dump.header.loss_scale)
            self._loss_scale = stated or guess_loss_scale(ours / theirs if theirs else 1.0)
        return golden if self._loss_scale == 1 else golden.astype(np.float32) * self._loss_scale

    def _watch_weights(self, call: IsolatedCall) -> None:
        autograd = self._hooks.autograd
        for name, parameter in call.parameters.items():
            if autograd is not None and call.is_paired and id(parameter) not in self._users:
                arrived = partial(self._hidden, self._weight_gradient, call, name)
                if (remove := autograd.watch_parameter(parameter, arrived)) is not None:
                    self._watches.callback(remove)
                    self._users[id(parameter)] = []
            self._users.get(id(parameter), []).append(call)

    def _weight_gradient(self, call: IsolatedCall, name: str, gradient: Any) -> None:
        key = id(call.parameters[name])
        number, values = self._passes[key], self._hooks.tensors.to_numpy(gradient)
        self._passes[key] += 1
        match = None if values is None else self._plan.weight_gradient(call, name, number, values)
        if match is not None and values is not None and self._fits(values, match):
            golden = self._scaled(arranged(self._golden.load(match.row), match.axes, values.shape), values)
            row = weight_row(call.place.label, number, name)
            self._measure(call, "weight gradient", row, match, values, golden, key)

    def _measure(
        self, call: IsolatedCall, kind: Kind, row: str, match: Match, values: Array, golden: Array, weight: Any = None
    ) -> None:
        error, rms = error_and_rms(values, golden)
        boundary = Boundary(
            kind=kind,
            record=call.name,
            row=row,
            golden_record=match.record,
            golden_row=match.row,
            axes=match.axes,
            discrete=not is_float(values.dtype.name),
            error=error,
            rms=rms,
        )
        if kind == "weight gradient" and (values.ndim < 2 or not call.takes_floats):
            boundary.terms = call.output_size // math.prod(values.shape[-1:])
        self._measured.append((boundary, call.parent if kind in ("input", "output gradient") else call, weight))

    def _fits(self, values: Array, match: Match) -> bool:
        return values.size == self._golden.leaves[match.row].size

    def _arrays(self, tensors: dict[str, Any]) -> dict[str, Array]:
        arrays = {path: self._hooks.tensors.to_numpy(tensor) for path, tensor in tensors.items()}
        return {path: values for path, values in arrays.items() if values is not None and values.size}

    def _summary(self, tensor: Any) -> Any:
        values = self._hooks.tensors.to_numpy(tensor)
        return None if values is None else summarise(values)

    def _is_recomputing(self) -> bool:
        return self._hooks.autograd is not None and self._hooks.autograd.in_backward()
