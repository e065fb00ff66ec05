"""`msprobe run`: record each call of the program in a second pass, and give the program the results of its own.

A step ends with optax's update. Without an optimizer it ends with the gradients, or lasts until a function runs again.
"""

import inspect
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from msprobe_core.record.automatic.reported import ReportedSteps
from msprobe_core.record.patching import patched
from msprobe_jax.functions import finished
from msprobe_jax.gap import gap_between
from msprobe_jax.interpreter import Interpreter, Planner
from msprobe_jax.marks import UPDATING, Marker, flatten
from msprobe_jax.modules import linen_calls, nnx_calls
from msprobe_jax.report import StepReport
from msprobe_jax.updates import optax_steps, with_returned_weights
from msprobe_jax.values import Item, Value, events_in

_PRODUCTS = {"dot_general", "conv_general_dilated"}
_REPORT = "report this, with the script"


class MarkedTrace(NamedTuple):
    jaxpr: Any
    arrays: list[Any]
    """Its constants and its inputs."""
    name: str
    donates: bool = False


class StepWatcher:
    def __init__(self, steps: ReportedSteps) -> None:
        self._steps, self._marker, self._planner = steps, Marker(steps.keeps_dropout), Planner()
        self._untraced, self._lock, self._thread = get_opaque_trace_state(), threading.RLock(), threading.local()
        self._number, self._is_updated = -1, True
        self._has_optimizer, self._calls_per_step, self._updates = False, 1, 0
        self._ran: set[Hashable] = set()
        self._report: StepReport | None = None
        self._known: dict[int, tuple[Any, Value]] = {}
        """The arrays that this step's calls have taken and given, by their ids."""
        self._pending: list[Item] = []

    @contextmanager
    def installed(self) -> Iterator[None]:
        self._steps.after_import("flax", self._linen)
        self._steps.after_import("flax.nnx", self._nnx)
        self._steps.after_import("optax", partial(optax_steps, self._marker, self._watched, self._expect_optimizer))
        with ExitStack() as undo:
            undo.enter_context(patched(jax, "jit", self._jit))
            undo.enter_context(patched(jax, "pmap", self._transform))
            undo.enter_context(patched(jax, "grad", partial(self._gradient, jax.value_and_grad, False)))
            undo.enter_context(patched(jax, "value_and_grad", partial(self._gradient, jax.value_and_grad, True)))
            undo.callback(self._flush)
            yield

    @contextmanager
    def _linen(self) -> Iterator[None]:
        from flax import linen

        self._linen_thread = threading.current_thread()
        with linen_calls(self._marker), patched(linen.Module, "apply", partial(self._call_eagerly, None)):
            yield

    @contextmanager
    def _nnx(self) -> Iterator[None]:
        from flax import nnx

        with nnx_calls(self._marker, self._call_nnx), ExitStack() as undo:
            for name in ("grad", "value_and_grad"):
                undo.enter_context(patched(nnx, name, self._transform))
            yield

    def _jit(self, jit: Callable[..., Any], /, *function: Any, **options: Any) -> Any:
        if not function:
            return partial(self._jit, jit, **options)
        jitted = jit(*function, **options)

        def trace(args: Any, kwargs: Any) -> MarkedTrace:
            traced, static = jitted.trace(*args, **kwargs), jitted._jit_info
            places = {place % len(args) for place in static.static_argnums if place < len(args)}
            args = [arg for place, arg in enumerate(args) if place not in places]
            kwargs = {name: arg for name, arg in kwargs.items() if name not in static.static_argnames}
            arrays = [*traced.jaxpr.consts, *jax.tree.leaves((args, kwargs))]
            donates = bool(static.donate_argnums or static.donate_argnames)
            return MarkedTrace(traced.jaxpr.jaxpr, arrays, traced.fun_name, donates)

        @wraps(jitted, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return self._observe(jitted, partial(trace, args, kwargs), partial(jitted, *args, **kwargs))

        vars(call).update({name: getattr(jitted, name) for name in ("lower", "trace", "eval_shape", "clear_cache")})
        return call

    def _transform(self, transform: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        if not args and options.keys().isdisjoint(("f", "fun")):  # a decorator with options
            return partial(self._transform, transform, **options)
        return self._watched(transform(*args, **options))

    def _gradient(self, value_and_grad: Any, with_value: bool, original: Any, /, *args: Any, **options: Any) -> Any:
        plain, given = original(*args, **options), inspect.signature(original).bind(*args, **options)
        given.apply_defaults()

        @wraps(plain)
        def call(*inputs: Any, **keywords: Any) -> Any:
            if not self._marker.is_marking:
                return plain(*inputs, **keywords)
            both = value_and_grad(*args, **options)
            value, gradients = self._marker.value_and_grad(both, given.arguments, *inputs, **keywords)
            if with_value:
                return value, gradients
            return (gradients, value[1]) if given.arguments["has_aux"] else gradients

        is_of_nnx = type(given.arguments["fun"]).__module__.startswith("flax.nnx.transforms")  # it can run only once
        return call if is_of_nnx else self._watched(call)

    def _watched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return wraps(function)(lambda *args, **kwargs: self._call_eagerly(None, function, *args, **kwargs))

    def _call_nnx(self, marked: Any, real: Any, module: Any, args: Any, kwargs: Any) -> Any:
        return self._call_eagerly(partial(real, *args, **kwargs), marked, module, *args, **kwargs)

    def _call_eagerly(self, real: Callable[[], Any] | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Objects of nnx change as they run, so the second pass gets copies."""

        def trace() -> MarkedTrace:
            leaves, structure = flatten((args, kwargs))
            places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]

            def run(*arrays: Any) -> Any:
                given = dict(enumerate(leaves)) | dict(zip(places, arrays))
                own = structure.unflatten(map(_cloned, given.values()))
                return _arrays_in(function(*own[0], **own[1]))

            arrays = [leaves[place] for place in places]
            closed = jax.make_jaxpr(run)(*arrays)
            return MarkedTrace(closed.jaxpr, [*closed.consts, *arrays], getattr(function, "__name__", "function"))

        return self._observe(tuple(map(type, args[:1])), trace, real or partial(function, *args, **kwargs))

    def _observe(self, key: Hashable, trace: Callable[[], MarkedTrace], real: Callable[[], Any]) -> Any:
        if getattr(self._thread, "is_busy", False) or get_opaque_trace_state() != self._untraced:
            return real()
        self._thread.is_busy = True
        try:
            marked, failure = self._trace(trace)
            contents = frozenset({"call"}) if marked is None else self._planner.contents(marked.jaxpr)
            is_update = not contents.isdisjoint(UPDATING)
            is_plain_model = bool(contents & _PRODUCTS) and "flax" not in sys.modules and not is_update
            is_pass = is_plain_model or bool(contents & {"call", "gradients"})
            if not is_pass and not is_update:
                return real()
            with self._lock:
                if is_pass:
                    self._begin_pass(key)
                if is_update:
                    self._updates += "update" in contents
                    self._has_optimizer, self._is_updated = True, self._updates % self._calls_per_step == 0
                elif "gradients" in contents and not self._has_optimizer:
                    self._is_updated = True
                if self._report is not None and marked is None:
                    self._report.dump.add_doubt(f"a call could not be traced again ({failure})", "put it under jax.jit")
                if self._report is None or marked is None:
                    return real()
                return self._record(self._report, marked, real)
        finally:
            self._thread.is_busy = False

    def _trace(self, trace: Callable[[], MarkedTrace]) -> tuple[MarkedTrace | None, str]:
        """A function that draws numbers in Python as it is traced gets the same ones both times."""
        states = random.getstate(), np.random.get_state()
        try:
            with self._marker.marking(), self._linen_on_this_thread():
                return trace(), ""
        except Exception as error:  # if the mistake is the program's, its own call raises it
            return None, _first_line(error)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])

    def _linen_on_this_thread(self) -> AbstractContextManager[Any]:
        is_missing = getattr(self, "_linen_thread", threading.current_thread()) is not threading.current_thread()
        return linen_calls(self._marker) if is_missing else ExitStack()

    def _begin_pass(self, key: Hashable) -> None:
        self._flush()
        if self._is_updated or (key in self._ran and not self._has_optimizer):
            dump, self._number = self._steps.begin(), self._number + 1
            self._report = None if dump is None else StepReport(dump, self._number == 0)
            self._ran, self._known, self._is_updated = set(), {}, False
            if dump is not None:
                dump.environment.update(version=jax.__version__, device=jax.default_backend())
        self._ran.add(key)

    def _expect_optimizer(self, calls_per_step: int) -> None:
        self._has_optimizer, self._calls_per_step = True, max(calls_per_step, self._calls_per_step)

    def _record(self, report: StepReport, marked: MarkedTrace, real: Callable[[], Any]) -> Any:
        effects = {type(effect).__name__ for effect in marked.jaxpr.effects}
        if lasting := [name for name in effects if "Debug" not in name]:
            report.dump.add_doubt(
                f"{marked.name} has side effects ({lasting[0]}), so it was not run again", "move them out of it"
            )
            return real()
        interpreter = Interpreter(self._planner)
        try:
            inputs = self._values_of(marked)
            outputs = interpreter.run_open(marked.jaxpr, inputs)
        except Exception as error:
            report.dump.add_doubt(f"the second pass of {marked.name} failed ({_first_line(error)})", _REPORT)
            return real()
        result = real()
        try:
            arrays = _arrays_in(result)
            if gap := gap_between(outputs, arrays, self._planner.contents(marked.jaxpr)):
                remedy = "look for a callback or other state that changes, and else for a fault of XLA"
                report.dump.add_doubt(
                    f"{marked.name} gave other results than the pass that was recorded: {gap}", remedy
                )
            for name in interpreter.unseen:
                report.dump.add_doubt(f"the modules inside {name} cannot be seen", "record it on one device, with jit")
            for value, array in zip(outputs, arrays):
                self._known.setdefault(id(array), (array, value))
                value.array = np.array(array) if value.is_late and value.array.dtype == np.float32 else value.array
            items = finished(interpreter.items, inputs, outputs, marked.name)
            self._pending += with_returned_weights(items, outputs)
            if events_in(self._pending, "update") or not events_in(self._pending, "gradients", *UPDATING):
                self._flush()
        except Exception as error:
            report.dump.add_doubt(f"{marked.name} could not be recorded ({_first_line(error)})", _REPORT)
        return result

    def _values_of(self, marked: MarkedTrace) -> list[Value]:
        """An array that is given twice, such as one vector of ones for all norms, stands for two weights."""
        values, seen = [], set()
        for array in marked.arrays:
            is_shared = isinstance(array, jax.Array) and id(array) not in seen
            value = self._known.setdefault(id(array), (array, Value(array)))[1] if is_shared else Value(array)
            seen.add(id(array))
            if isinstance(array, jax.Array | np.ndarray):
                value.array = array.copy() if marked.donates or isinstance(array, np.ndarray) else array
            values.append(value)
        return values

    def _flush(self) -> None:
        items, self._pending = self._pending, []
        if self._report is not None and items:
            try:
                self._report.add(items)
            except Exception as error:
                self._report.dump.add_doubt(f"a call could not be recorded ({_first_line(error)})", _REPORT)


def _cloned(leaf: Any) -> Any:
    nnx = sys.modules.get("flax.nnx")
    return nnx.clone(leaf) if nnx is not None and isinstance(leaf, nnx.Pytree | nnx.Variable) else leaf


def _arrays_in(result: Any) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.120}"
