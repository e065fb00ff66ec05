"""See the calls of Flax's modules. Linen has an interceptor and paths; nnx has neither, so its methods are patched."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from msprobe_core.record.patching import patched, subclasses
from msprobe_jax.layers import describe
from msprobe_jax.marks import Marker, Path, Site, Variables, by_path

_NOT_STATE = ("params", "intermediates", "perturbations", "losses")


def linen_variables(module: Any) -> Variables:
    collections = dict(module.variables)
    state = (tree for name, tree in collections.items() if name not in _NOT_STATE)
    buffers = {path: array for tree in state for path, array in by_path(tree).items()}
    return Variables(by_path(collections.get("params", {})), buffers)


def nnx_variables(module: Any) -> Variables:
    found = Variables({}, {})
    for path, (variable, is_parameter) in nnx_state(module).items():
        for array in by_path(variable.get_raw_value()).values():
            (found.parameters if is_parameter else found.buffers)[path] = array
    return found


def nnx_state(module: Any) -> dict[Path, tuple[Any, bool]]:
    """Each variable, and whether it is a parameter."""
    from flax import nnx

    return {
        tuple(map(str, path)): (node, isinstance(node, nnx.Param))
        for path, node in nnx.iter_graph(module)
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState | nnx.Intermediate)
    }


def linen_calls(marker: Marker) -> AbstractContextManager[None]:
    from flax import linen

    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        call = partial(_call, marker, module, method)
        if (
            not marker.is_marking
            or not _is_call(type(module), name)
            or module.scope is None
            or module.is_initializing()
        ):
            return call(*args, **kwargs)
        site = Site(
            describe(module, name, args, kwargs), name, module.path, module.path[-1:] or (type(module).__name__,)
        )
        if marker.running:
            caller, outer = marker.running[-1]
            if getattr(caller, "path", None) == module.path and isinstance(caller, type(module)):
                if type(caller) is type(module) and not _takes_over(site, outer):
                    return call(*args, **kwargs)
                outer.is_wrapper, site.path = True, outer.path
            elif outer.path is None or not module.path:  # another model, applied inside this one
                site.path = None
        return marker.call(module, _named(site), partial(linen_variables, module), call, args, kwargs)

    return linen.intercept_methods(intercept)


@contextmanager
def nnx_calls(marker: Marker, outermost: Callable[..., Any] | None = None) -> Iterator[None]:
    """A call of a module outside a marked trace goes through `outermost(method, module, *args, **kwargs)`."""
    from flax import nnx

    def around(name: str, method: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(_call, marker, module, partial(method, module))
        if not marker.is_marking:
            if outermost is None or name != "__call__":
                return call(*args, **kwargs)
            return outermost(partial(around, name, method), call, module, args, kwargs)
        site = Site(describe(module, name, args, kwargs), name)
        caller, outer = marker.running[-1] if marker.running else (None, site)
        if caller is module:
            if not _takes_over(site, outer):
                return call(*args, **kwargs)
            outer.is_wrapper, site.path, site.name = True, outer.path, outer.name
        elif caller is not None:
            inside = nnx.iter_modules(caller) if isinstance(caller, nnx.Module) else ()
            found = next((tuple(map(str, path)) for path, inner in inside if inner is module), None)
            site.name = found or (type(module).__name__,)
            site.path = None if found is None or outer.path is None else outer.path + found
        return marker.call(module, _named(site), partial(nnx_variables, module), call, args, kwargs)

    def patch(kind: type) -> None:
        for name, method in list(vars(kind).items()):
            if inspect.isfunction(method) and _is_call(kind, name):
                undo.enter_context(patched(kind, name, partial(around, name)))

    def init_subclass(_: Any, kind: type, /, **options: Any) -> None:
        super(nnx.Module, kind).__init_subclass__(**options)
        patch(kind)

    with ExitStack() as undo:
        for kind in set(subclasses(nnx.Module)):
            patch(kind)
        if outermost is not None:
            undo.enter_context(patched(nnx.Module, "__init_subclass__", init_subclass))
        yield


def _is_call(kind: type, method: str) -> bool:
    """A model may be entered by any public method of the user's, such as `encode`."""
    home = getattr(getattr(kind, method, None), "__module__", "flax.")
    is_public = not method.startswith("_") and method != "setup" and not home.startswith("flax.")
    return method in ("__call__", "attend") or is_public


def _takes_over(inner: Site, outer: Site) -> bool:
    """A method such as `loss` that calls its own module lies outside it, as in PyTorch."""
    return inner.method == "__call__" != outer.method


def _named(site: Site) -> Site:
    """`Embed.attend` is a linear layer of its own, which shares the table."""
    if site.is_tied_head:
        site.name += (site.method,)
        site.path = None if site.path is None else (*site.path, site.method)
    return site


def _call(marker: Marker, module: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dropout is turned off by its rate, which Flax's `Dropout` and its attention layers read as they run."""
    is_flax = any(kind.__module__.endswith(("stochastic", ".attention")) for kind in type(module).__mro__)
    rates = {name: rate for name, rate in vars(module).items() if name in ("rate", "dropout_rate")}
    if marker.keeps_dropout or not is_flax:
        return method(*args, **kwargs)
    vars(module).update(dict.fromkeys(rates, 0.0))
    try:
        return method(*args, **kwargs)
    finally:
        vars(module).update(rates)
