"""Join a trace's primitives into the ops that the user wrote, such as `gelu` or `softmax`, each with its line."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import jax
from jax.extend import core

from msprobe_jax.marks import LAYER_SCOPE, MODULE_SCOPE, NOTE, TAP


def _folders(*packages: str) -> tuple[str, ...]:
    specs = filter(None, map(importlib.util.find_spec, packages))
    return tuple(os.path.join(folder, "") for spec in specs for folder in spec.submodule_search_locations or ())  # noqa: PTH118


_FUNCTIONS = (*_folders("jax", "optax"), *(f"{folder}linen{os.sep}pooling.py" for folder in _folders("flax")))
"""A call of a function in these files is one op."""
LIBRARIES = _folders("jax", "flax", "optax", "msprobe_jax", "msprobe_core")
_COPYING = ("convert_element_type", "copy", "copy_p", "device_put", "sharding_constraint", "stop_gradient", "name")
_PREPARING = (*_COPYING, "broadcast_in_dim")
_TRANSFORMS = ("scan", "cond", "switch", "while_loop", "fori_loop", "map", "vectorize", "apply_along_axis")


@dataclass(eq=False)
class Operation:
    """Equations that come from one call in the source."""

    equations: list[Any]
    name: str
    source: str
    scope: tuple[str, ...]
    """The module calls around it, within its own jaxpr."""
    is_backward: bool
    """Recomputations count too."""
    inputs: list[Any] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    """The variables that are read elsewhere."""
    results: list[Any] = field(default_factory=list)
    """Those of them that are not only kept for the backward pass."""
    copies: dict[Any, Any] = field(default_factory=dict)
    """The variable of which each output is only a copy or a cast."""

    @property
    def primitives(self) -> dict[str, Any]:
        """Each with its parameters."""
        return {equation.primitive.name: equation.params for equation in self.equations}


def operations_of(jaxpr: Any, is_opened: Callable[[Any], bool]) -> list[Operation]:
    def is_alone(equation: Any) -> bool:
        return equation.primitive in (NOTE, TAP) or is_opened(equation)

    def key(equation: Any) -> tuple[Any, ...]:
        return *_call_site(equation), *_place(equation), id(equation) if is_alone(equation) else None

    equations = [equation for equation in jaxpr.eqns if equation.outvars or is_alone(equation)]  # no debug prints
    found = [
        Operation(list(group), name, source, scope, is_backward)
        for (name, source, _, scope, is_backward, _), group in groupby(equations, key)
    ]
    read = {variable for variable in jaxpr.outvars if isinstance(variable, core.Var)}
    read_forward = set(read)
    for operation in reversed(found):
        made = dict.fromkeys(variable for equation in operation.equations for variable in equation.outvars)
        given = (variable for equation in operation.equations for variable in equation.invars)
        operation.inputs = [*{id(v): v for v in given if isinstance(v, core.Literal) or v not in made}.values()]
        operation.outputs = [variable for variable in made if variable in read]
        operation.results = [variable for variable in made if variable in read_forward]
        variables = [variable for variable in operation.inputs if isinstance(variable, core.Var)]
        read.update(variables)
        read_forward.update(() if operation.is_backward else variables)
        for equation in operation.equations:
            if equation.primitive.name in _COPYING and isinstance(source := equation.invars[0], core.Var):
                operation.copies[equation.outvars[0]] = operation.copies.get(source, source)
        operation.name = operation.name or _name_of(operation.equations)
    return found


def _name_of(equations: list[Any]) -> str:
    """For an operator, and for a function that leaves no frame since it is compiled."""
    main = next((equation for equation in equations if equation.primitive.name not in _PREPARING), equations[0])
    inner = next(core.jaxprs_in_params(main.params), None)
    if inner is not None and main.primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
        return str(inner.debug_info.func_name).strip("_<>")
    return {"max": "maximum", "min": "minimum"}.get(main.primitive.name, main.primitive.name)


def _call_site(equation: Any) -> tuple[str, str, Any]:
    """The outermost public function that it lies in, the user's line, and the place from which that was called."""
    traceback, name, caller = equation.source_info.traceback, "", None
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        if caller is None and code.co_filename.startswith(_FUNCTIONS):
            name = code.co_name.lstrip("_") if _is_public(code.co_name.lstrip("_"), code.co_filename) else name
            continue
        caller = caller or (code, offset)
        if not code.co_filename.startswith(LIBRARIES):
            return name, f"{code.co_filename}:{traceback.code_addr2line(code, offset)}", caller
    return name, "", caller


def _is_public(name: str, file: str) -> bool:
    if name in _TRANSFORMS:
        return False
    is_listed = any(name in vars(package) for package in (jax.numpy, jax.nn, jax.random, jax.lax))
    return is_listed or name == "getitem" or name.endswith("_pool") or (f"{os.sep}losses{os.sep}" in file)


def _place(equation: Any) -> tuple[tuple[str, ...], bool]:
    stack = equation.source_info.name_stack
    scope = tuple(entry.name for entry in stack.stack if entry.name.startswith((MODULE_SCOPE, LAYER_SCOPE)))
    return scope, "transpose(" in (text := str(stack)) or "rematted_computation" in text
