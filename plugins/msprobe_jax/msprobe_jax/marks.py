"""Two primitives that compute nothing. In a trace they label a module's values, and the gradients of those."""

import threading
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from msprobe_jax.layers import Layer

Path = tuple[str, ...]
Kind = Literal["call", "gradients", "optimizer", "decay", "clipping", "update"]
UPDATING = ("optimizer", "decay", "clipping", "update")
MODULE_SCOPE, LAYER_SCOPE = "msprobe-module-", "msprobe-layer-"

NOTE = Primitive("msprobe_note")
"""Hands its operands to the recorder. Its results are the operands themselves."""
TAP = Primitive("msprobe_tap")
"""A linear identity, so that the backward pass has one too, on the gradient."""
_TRACING = jax.make_user_context(None)  # keeps marked traces and the program's own apart in JAX's caches


@dataclass(eq=False)
class Site:
    """One call of a module in a trace. In a loop it runs many times."""

    layer: Layer
    method: str = "__call__"
    path: Path | None = ()
    """None inside a transform that has rebuilt the module. Its weights then tell where it belongs."""
    name: Path = ()
    """Its path from the calling module."""
    is_wrapper: bool = False
    """True for the class that a transform of linen puts around a module, and for a method that calls it."""
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def is_tied_head(self) -> bool:
        return self.method == "attend" and self.layer.kind == "Linear"


@dataclass(eq=False)
class Note:
    kind: Kind
    keys: dict[str, list[Hashable]]
    """Those of the operands, section by section."""
    facts: Any = None


class Variables(NamedTuple):
    """Of a module and of all below it."""

    parameters: dict[Path, Any]
    buffers: dict[Path, Any]


def note(kind: Kind, facts: Any = None, **sections: Mapping[Any, Any]) -> list[Any]:
    keys = {section: list(arrays) for section, arrays in sections.items()}
    return NOTE.bind(*chain(*(arrays.values() for arrays in sections.values())), note=Note(kind, keys, facts))


def by_path(tree: Any) -> dict[Path, Any]:
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree) if is_array(leaf)}


def path_of(keys: Any) -> Path:
    """Without the `value` that Flax's boxes and variables add."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys if str(key) != ".value") or ("weight",)


def is_array(value: Any) -> bool:
    """Random keys are left out."""
    is_like = isinstance(value, jax.Array) or type(value).__name__ in ("ndarray", "TypedNdArray")
    return is_like and (jnp.issubdtype(value.dtype, jnp.number) or value.dtype == bool)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """Modules, variables and generators of nnx stay whole."""
    return jax.tree.flatten(tree, lambda node: any(map(_is_nnx_class, type(node).__mro__)))


def _is_nnx_class(kind: type) -> bool:
    return kind.__module__ in ("flax.nnx.pytreelib", "flax.nnx.variablelib")


class Marker(threading.local):
    """Marks module calls while a trace is made for the recorder."""

    def __init__(self, keeps_dropout: bool) -> None:
        self.keeps_dropout, self.is_marking = keeps_dropout, False
        self.running: list[tuple[Any, Site]] = []

    @contextmanager
    def marking(self) -> Iterator[None]:
        self.is_marking = True
        try:
            with _TRACING(self.keeps_dropout):
                yield
        finally:
            self.is_marking = False

    def call(
        self, module: Any, site: Site, read: Callable[[], Variables], func: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        inputs = [leaf for leaf in flatten((args, list(kwargs.values())))[0] if is_array(leaf)]
        parameters, buffers = read()
        tree = {**parameters, **buffers}
        if not all(outer.is_wrapper for _, outer in self.running):
            tree = dict(list(tree.items())[:1])  # one weight tells the module's place in the model
        with jax.named_scope((LAYER_SCOPE if site.layer.op else MODULE_SCOPE) + site.token):
            tapped = {id(x): _tap(x, site, "inputs", place) for place, x in reversed(list(enumerate(inputs)))}
            self.running.append((module, site))
            try:
                result = func(
                    *(tapped.get(id(x), x) for x in args), **{key: tapped.get(id(x), x) for key, x in kwargs.items()}
                )
            finally:
                self.running.pop()
            leaves, structure = flatten(result)
            outputs = [leaf for leaf in leaves if is_array(leaf)]
            if site.is_wrapper or not outputs:
                return result
            after = {path: new for path, new in _own(read().buffers).items() if new is not buffers.get(path)}
            sections = {"parameters": _own(parameters), "buffers": _own(buffers), "buffers_after": after, "tree": tree}
            noted = note("call", site, outputs=dict(enumerate(outputs)), inputs=dict(enumerate(inputs)), **sections)
            traced = (place for place in reversed(range(len(outputs))) if isinstance(outputs[place], jax.core.Tracer))
            tapped = {id(outputs[place]): _tap(noted[place], site, "outputs", place) for place in traced}
        return structure.unflatten([tapped.get(id(leaf), leaf) for leaf in leaves])

    def value_and_grad(self, function: Callable[..., Any], given: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Call the `function` that `jax.value_and_grad` has made of the arguments `given`, and note its gradients."""
        value, gradients = function(*args, **kwargs)
        if not self.running:
            places = given["argnums"]
            weights = args[places] if isinstance(places, int) else tuple(args[place] for place in places)
            loss = {0: value[0] if given["has_aux"] else value}
            name = getattr(given["fun"], "__name__", "function")
            note("gradients", name, loss=loss, weights=by_path(weights), gradients=by_path(gradients))
        return value, gradients


def _own(variables: dict[Path, Any]) -> dict[Path, Any]:
    return {path: array for path, array in variables.items() if len(path) == 1}


def _tap(array: Any, site: Site, section: str, place: int) -> Any:
    if isinstance(array, jax.core.Tracer) and jnp.issubdtype(array.dtype, jnp.inexact):
        return TAP.bind(array, site=site, section=section, place=place, is_gradient=False)
    return array


def _transpose_tap(gradient: Any, _: Any, **params: Any) -> list[Any]:
    return [gradient if type(gradient) is ad.Zero else TAP.bind(gradient, **params | {"is_gradient": True})]


def _batch_note(arrays: Any, axes: Any, **params: Any) -> tuple[Any, Any]:
    """Under `vmap` the mapped axis is shown first, where PyTorch has its batch."""
    arrays = [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes)]
    return NOTE.bind(*arrays, **params), [None if axis is None else 0 for axis in axes]


NOTE.multiple_results = True
NOTE.def_impl(lambda *arrays, **_: arrays)
NOTE.def_abstract_eval(lambda *arrays, **_: arrays)
mlir.register_lowering(NOTE, lambda context, *arrays, **_: arrays)
ad.primitive_jvps[NOTE] = lambda primals, tangents, **params: (NOTE.bind(*primals, **params), tangents)
batching.primitive_batchers[NOTE] = _batch_note
TAP.def_impl(lambda array, **_: array)
TAP.def_abstract_eval(lambda array, **_: array)
mlir.register_lowering(TAP, lambda context, array, **_: [array])
ad.deflinear2(TAP, _transpose_tap)
batching.primitive_batchers[TAP] = lambda xs, axes, **params: (TAP.bind(jnp.moveaxis(xs[0], axes[0], 0), **params), 0)
