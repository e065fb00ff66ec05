"""Run a marked trace. Loops and branches run in Python, and the stretches between them are compiled."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
from jax.extend import core

from msprobe_jax.marks import LAYER_SCOPE, NOTE, TAP
from msprobe_jax.operations import LIBRARIES, Operation, operations_of
from msprobe_jax.values import Event, Item, Scope, TracedOp, Value

_CALLS = ("jit", "remat2", "closed_call", "custom_jvp_call", "custom_vjp_call")
_LONGEST_LOOP = 64  # a longer scan without modules is one op

_take = jax.jit(lambda arrays, index: [array[index] for array in arrays])
_stack = jax.jit(lambda rows: [jnp.stack(column) for column in zip(*rows)])


@dataclass(eq=False)
class Stretch:
    operations: list[Operation]
    is_opened: bool
    """Whether it is one equation, whose jaxpr is run in Python."""
    kept: set[Any] = field(default_factory=set)
    """The variables that are read after it."""
    functions: dict[Any, Callable[..., Any]] = field(default_factory=dict)


class Planner:
    """Keeps what it has learnt of each jaxpr, and what it has compiled."""

    def __init__(self) -> None:
        self._contents: WeakKeyDictionary[Any, frozenset[str]] = WeakKeyDictionary()
        self._stretches: WeakKeyDictionary[Any, list[Stretch]] = WeakKeyDictionary()
        self._compiled: dict[str, Callable[..., Any]] = {}

    def contents(self, jaxpr: Any) -> frozenset[str]:
        """The names of its primitives and dtypes, and the kinds of its notes, at any depth."""
        if jaxpr not in self._contents:
            found = set()
            for equation in jaxpr.eqns:
                found.add(equation.primitive.name)
                found.update(str(getattr(variable.aval, "dtype", "")) for variable in equation.outvars)
                found.update([equation.params["note"].kind] if equation.primitive is NOTE else self.inside(equation))
            self._contents[jaxpr] = frozenset(found)
        return self._contents[jaxpr]

    def inside(self, equation: Any) -> set[str]:
        return {name for inner in core.jaxprs_in_params(equation.params) for name in self.contents(inner)}

    def stretches(self, jaxpr: Any) -> list[Stretch]:
        if jaxpr not in self._stretches:
            operations = operations_of(jaxpr, self._is_opened)
            groups = groupby(operations, lambda own: own if self._is_opened(own.equations[0]) else None)
            stretches = [Stretch(list(group), opened is not None) for opened, group in groups]
            later = {variable for variable in jaxpr.outvars if isinstance(variable, core.Var)}
            for stretch in reversed(stretches):
                stretch.kept = later.intersection(v for operation in stretch.operations for v in operation.outputs)
                later.update(v for operation in stretch.operations for v in operation.inputs if isinstance(v, core.Var))
            self._stretches[jaxpr] = stretches
        return self._stretches[jaxpr]

    def evaluate(self, stretch: Stretch, known: dict[Any, Any], wanted: tuple[Any, ...]) -> Any:
        """The arrays of the `wanted` variables. Equal stretches of other traces share their compilation."""
        given, operations = tuple(known), stretch.operations

        def function(*arrays: Any) -> list[Any]:
            values = dict(zip(given, arrays))
            for equation in (equation for operation in operations for equation in operation.equations):
                inputs = [v.val if isinstance(v, core.Literal) else values[v] for v in equation.invars]
                with equation.ctx.manager:
                    made = equation.primitive.bind(*inputs, **equation.primitive.get_bind_params(equation.params))
                values.update(zip(equation.outvars, made if equation.primitive.multiple_results else [made]))
            return [values[variable] for variable in wanted]

        if wanted not in stretch.functions:
            # It runs only a few times, and on a CPU the compiler's optimisations would take most of the time.
            options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else None
            jitted = jax.jit(function, keep_unused=True, compiler_options=options)
            stretch.functions[wanted] = self._compiled.setdefault(jitted.lower(*known.values()).as_text(), jitted)
        return stretch.functions[wanted](*known.values())

    def _is_opened(self, equation: Any) -> bool:
        name = equation.primitive.name
        if name not in (*_CALLS, "scan", "cond", "while") or equation.params.get("length") == 0:
            return False
        if equation.effects or self.inside(equation) & {NOTE.name, TAP.name}:
            return True
        file = next(core.jaxprs_in_params(equation.params)).debug_info.func_filename
        is_short = name != "while" and equation.params.get("length", 0) <= _LONGEST_LOOP
        return is_short and bool(file) and not file.startswith(LIBRARIES)


class Interpreter:
    """One run of one trace."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.items: list[Item] = []
        """Those that no module call has taken in."""
        self.unseen: set[str] = set()
        """The primitives that hide a module, a gradient or an update, such as `shard_map`."""
        self._calls: dict[Any, list[Event]] = defaultdict(list)

    def run(self, jaxpr: Any, inputs: Sequence[Value], scope: Scope = (), is_backward: bool = False) -> list[Value]:
        constants = [Value(array) for array in getattr(jaxpr, "consts", ())]
        return self.run_open(getattr(jaxpr, "jaxpr", jaxpr), [*constants, *inputs], scope, is_backward)

    def run_open(self, jaxpr: Any, given: Sequence[Value], scope: Scope = (), is_backward: bool = False) -> list[Value]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        for stretch in self._planner.stretches(jaxpr):
            if stretch.is_opened:
                (operation,) = stretch.operations
                (equation,) = operation.equations
                place = scope + operation.scope, is_backward or operation.is_backward
                values.update(zip(equation.outvars, self._open(operation, _read(values, equation.invars), *place)))
            else:
                self._run_stretch(stretch, values, scope, is_backward)
        return _read(values, jaxpr.outvars)

    def _run_stretch(self, stretch: Stretch, values: dict[Any, Value], scope: Scope, is_backward: bool) -> None:
        read = (v for operation in stretch.operations for v in operation.inputs if isinstance(v, core.Var))
        known = {variable: values[variable].array for variable in read if variable in values}
        wanted = []
        for operation in stretch.operations:
            wanted += self._follow(operation, values, scope + operation.scope, is_backward or operation.is_backward)
            wanted += [variable for variable in operation.outputs if variable in stretch.kept]
        missing = {values[v]: v for v in wanted if isinstance(v, core.Var) and values[v].array is None}
        if missing:
            for value, array in zip(missing, self._planner.evaluate(stretch, known, tuple(missing.values()))):
                value.array = array

    def _follow(self, operation: Operation, values: dict[Any, Value], scope: Scope, is_backward: bool) -> list[Any]:
        """Give its outputs their `Value`s, which have no arrays yet. Returns the variables that are recorded."""
        equation = operation.equations[0]
        if equation.primitive in (NOTE, TAP):
            given = _read(values, equation.invars)
            values.update(zip(equation.outvars, given))
            if equation.primitive is NOTE and not is_backward:
                self._add_event(equation.params["note"], given, operation.source, scope)
            elif equation.params.get("is_gradient"):
                self._add_gradient(given[0], scope, **equation.params)
            else:
                return []
            return equation.invars
        self.unseen.update(own.primitive.name for own in operation.equations if NOTE.name in self._planner.inside(own))
        given = _read(values, operation.inputs)
        is_late = is_backward or any(value.is_late for value in given)
        for variable in operation.outputs:
            copied = values.get(operation.copies.get(variable))
            values[variable] = Value(is_late=is_late) if copied is None else Value(None, copied.origin, copied.is_late)
        if is_backward or not operation.results or not _is_shown(scope, is_late):
            return []
        results = _read(values, operation.results)
        self.items.append(TracedOp(operation.name, given, results, operation.source, scope, operation.primitives))
        return [*operation.inputs, *operation.results]

    def _add_event(self, note: Any, given: list[Value], source: str, scope: Scope) -> None:
        operands = iter(given)
        event = Event(note, {name: dict(zip(keys, operands)) for name, keys in note.keys.items()}, source, scope)
        if note.kind == "call":
            event.inside = [item for item in self.items if item.scope[: len(scope)] == scope]
            self.items = [item for item in self.items if item.scope[: len(scope)] != scope]
            self._calls[note.facts, _iterations(scope)].append(event)
            for value in event.section("outputs"):
                value.is_late = False  # a model that runs again after an update begins anew
        self.items.append(event)

    def _add_gradient(self, gradient: Value, scope: Scope, site: Any, section: str, place: int, **_: Any) -> None:
        calls = (call for call in reversed(self._calls[site, _iterations(scope)]))
        if call := next((call for call in calls if (section, place) not in call.gradients), None):
            call.gradients[section, place] = gradient

    def _open(self, operation: Operation, given: list[Value], scope: Scope, is_backward: bool) -> list[Value]:
        (equation,) = operation.equations
        name, params = equation.primitive.name, equation.params
        if name == "scan":
            return self._scan(operation, given, scope, is_backward)
        if name == "cond":
            return self.run(params["branches"][int(given[0].array)], given[1:], scope, is_backward)
        if name != "while":
            return self.run(params.get("jaxpr") or params["call_jaxpr"], given, scope, is_backward)
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = given[end:]
        for index in count():
            if not self.run(params["cond_jaxpr"], given[:start] + carry, (*scope, index), is_backward)[0].array:
                break
            carry = self.run(params["body_jaxpr"], given[start:end] + carry, (*scope, index), is_backward)
        return carry

    def _scan(self, operation: Operation, given: list[Value], scope: Scope, is_backward: bool) -> list[Value]:
        params = operation.equations[0].params
        start, carried, order = params["num_consts"], params["num_carry"], range(params["length"])
        carry, stacked, rows = given[start : start + carried], given[start + carried :], {}

        def add_op(name: str, inputs: list[Value], output: Value) -> None:
            if not is_backward and _is_shown(scope, output.is_late):
                self.items.append(TracedOp(name, inputs, [output], operation.source, scope, {"reshape": {}}))

        for index in reversed(order) if params["reverse"] else order:
            slices = []
            for whole, array in zip(stacked, _take([whole.array for whole in stacked], index)):
                slices.append(Value(array, (whole.origin[0], (*whole.origin[1], index)), whole.is_late))
                add_op("select", [whole], slices[-1])
            made = self.run(params["jaxpr"], given[:start] + carry + slices, (*scope, index), is_backward)
            carry, rows[index] = made[:carried], made[carried:]
        outputs = []
        arrays = _stack([[value.array for value in rows[index]] for index in order])
        for array, *column in zip(arrays, *(rows[index] for index in order)):
            whole, indices = column[0].origin
            is_whole = all(value.origin == (whole, (*indices[:-1], index)) for index, value in enumerate(column))
            # nnx hands each layer's weights back, and they are stacked again.
            outputs.append(Value(array, (whole, indices[:-1]) if is_whole else None, any(v.is_late for v in column)))
            add_op("stack", column, outputs[-1])
        return carry + outputs


def _read(values: dict[Any, Value], variables: Sequence[Any]) -> list[Value]:
    return [Value(v.val, is_literal=True) if isinstance(v, core.Literal) else values[v] for v in variables]


def _iterations(scope: Scope) -> Scope:
    return tuple(entry for entry in scope if isinstance(entry, int))


def _is_shown(scope: Scope, is_late: bool) -> bool:
    """One of Flax's layers is a single op, and an optimizer is judged by the weights that it gives."""
    modules = [entry for entry in scope if isinstance(entry, str)]
    return not modules[-1].startswith(LAYER_SCOPE) if modules else not is_late
